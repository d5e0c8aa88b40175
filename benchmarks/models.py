"""Two real models in bfloat16, with every matmul, convolution, attention and norm through `tmajit.ops`. Needs PyTorch.

python benchmarks/models.py [MODEL ...] [--weights FOLDER] [--batch N] [--compile] [--json FILE]
python benchmarks/models.py --save FOLDER

Each forward pass is written once, over a table of ops. Pooling and ResNet's residual sums are PyTorch's in both tables.
Errors are against the same pass in float32. The published weights come from Hugging Face, unless FOLDER holds them as
MODEL.safetensors; `--save` writes such files, in bfloat16 and with only what is used, for a machine with no network.
"""

import argparse
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import timing
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from tmajit import ops

MOST_ERROR = 1.5  # times PyTorch's own error in bfloat16
BERT_VOCABULARY, COMMON_WORDS = 30522, slice(2000, 3000)
WORD_TABLE = "embeddings.word_embeddings.weight"
HEAD_DIM = 32


class TorchOps:
    """Images are [N, H, W, C] and filters [K, height, width, C], which PyTorch calls channels last."""

    attention = staticmethod(F.scaled_dot_product_attention)

    @staticmethod
    def norm(x, weight, bias, eps):
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps)

    @staticmethod
    def linear(x, w, bias, activation=None, residual=None):
        y = F.linear(x, w, bias) if residual is None else residual + F.linear(x, w, bias)
        return getattr(F, activation)(y) if activation else y

    @staticmethod
    def conv(x, w, bias, stride, activation=None):
        y = F.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), bias, stride, w.shape[1] // 2).permute(0, 2, 3, 1)
        return getattr(F, activation)(y) if activation else y


class TmajitOps:
    norm = staticmethod(ops.layer_norm)

    @staticmethod
    def attention(q, k, v):
        """Writes [batch, length, heads, dim], as PyTorch does, so that joining the heads copies nothing."""
        return ops.attention(q, k, v, out=q.new_empty(q.transpose(1, 2).shape).transpose(1, 2))

    @staticmethod
    def linear(x, w, bias, activation=None, residual=None):
        return ops.matmul(x, w.T, bias=bias, activation=activation, residual=residual)

    @staticmethod
    def conv(x, w, bias, stride, activation=None):
        return ops.conv(x, w, bias=bias, stride=stride, padding=w.shape[1] // 2, activation=activation)


def layer(weights, name):
    return weights[f"{name}.weight"], weights[f"{name}.bias"]


def blocks(weights, marker):
    """The names of the blocks that have this weight, in order. A model cut short runs as far as its weights go."""
    return sorted(name.removesuffix(marker) for name in weights if name.endswith(marker))


def fold_batch_norms(published):
    weights = {name: tensor for name, tensor in published.items() if name.startswith("fc.")}
    for name in (name.removesuffix(".weight") for name, tensor in published.items() if tensor.ndim == 4):
        norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        gain, bias = layer(published, norm)
        gain = gain * (published[f"{norm}.running_var"] + 1e-5).rsqrt()
        weights[f"{name}.weight"] = (published[f"{name}.weight"] * gain[:, None, None, None]).permute(0, 2, 3, 1)
        weights[f"{name}.bias"] = bias - published[f"{norm}.running_mean"] * gain
    return weights


def resnet(table, weights, images):
    x = table.conv(images, *layer(weights, "conv1"), 2, "relu")
    x = F.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1)
    for block in blocks(weights, ".conv2.weight"):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = table.conv(x, *layer(weights, f"{block}.conv1"), 2 if shrinks else 1, "relu")
        y = table.conv(y, *layer(weights, f"{block}.conv2"), 1)
        x = F.relu(y + (table.conv(x, *layer(weights, f"{block}.downsample.0"), 2) if shrinks else x))
    return table.linear(x.mean((1, 2)), *layer(weights, "fc"))


def random_images(batch, side):
    """Coarse shapes with fine noise on top, of the spread that normalised photographs have."""
    shapes = F.interpolate(torch.randn(batch, 3, 7, 7), side, mode="bicubic")
    return (shapes + 0.2 * torch.randn_like(shapes)).permute(0, 2, 3, 1).contiguous()


def fuse_projections(published):
    weights = dict(published)
    for name, part in itertools.product(blocks(published, ".query.weight"), ("weight", "bias")):
        weights[f"{name}.{part}"] = torch.cat([weights.pop(f"{name}.{x}.{part}") for x in ("query", "key", "value")])
    return weights


def minilm(table, weights, tokens):
    """The embeddings of sentences of one length."""
    batch, length = tokens.shape

    def norm(x, name):
        return table.norm(x, *layer(weights, f"{name}.LayerNorm"), 1e-12)

    x = weights[WORD_TABLE][tokens] + weights["embeddings.position_embeddings.weight"][:length]
    x = norm(x + weights["embeddings.token_type_embeddings.weight"][0], "embeddings").flatten(0, 1)
    for block in blocks(weights, ".intermediate.dense.weight"):
        projected = table.linear(x, *layer(weights, f"{block}.attention.self"))
        heads = table.attention(*projected.reshape(batch, length, 3, -1, HEAD_DIM).permute(2, 0, 3, 1, 4))
        joined, name = heads.transpose(1, 2).reshape(x.shape), f"{block}.attention.output"
        x = norm(table.linear(joined, *layer(weights, f"{name}.dense"), residual=x), name)
        y = table.linear(x, *layer(weights, f"{block}.intermediate.dense"), "gelu")
        x = norm(table.linear(y, *layer(weights, f"{block}.output.dense"), residual=x), f"{block}.output")
    return F.normalize(x.reshape(batch, length, -1).mean(1))


def random_sentences(batch, length):
    return torch.randint(COMMON_WORDS.stop - COMMON_WORDS.start, (batch, length))


class Model(NamedTuple):
    repository: str
    prepare: Callable
    forward: Callable
    inputs: Callable
    size: tuple[int, int]


MODELS = {
    "resnet18": Model("timm/resnet18.a1_in1k", fold_batch_norms, resnet, random_images, (128, 224)),
    "minilm": Model("sentence-transformers/all-MiniLM-L6-v2", fuse_projections, minilm, random_sentences, (128, 256)),
}


def read_weights(name, folder=None):
    """In float32, without what no forward pass reads."""
    if folder is None:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(MODELS[name].repository, "model.safetensors")
    else:
        path = Path(folder, f"{name}.safetensors")
    tensors = load_file(path)
    if len(tensors.get(WORD_TABLE, ())) == BERT_VOCABULARY:
        tensors[WORD_TABLE] = tensors[WORD_TABLE][COMMON_WORDS]
    return {key: each.float() for key, each in tensors.items() if each.is_floating_point() and "pooler" not in key}


def save_weights(published, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: each.bfloat16() if each.ndim > 1 else each for key, each in published.items()}, path)


def forward_passes(model, published, size, device):
    """The result in float32, and a call in bfloat16 for each table."""
    torch.manual_seed(0)
    inputs, prepared = model.inputs(*size).to(device), model.prepare(published)

    def arguments(dtype):
        weights = {key: each.to(device, dtype).contiguous() for key, each in prepared.items()}
        return weights, inputs.to(dtype) if inputs.is_floating_point() else inputs

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = model.forward(TorchOps, *arguments(torch.float32))
    tables, narrow = {"PyTorch": TorchOps, "tmajit": TmajitOps}, arguments(torch.bfloat16)
    return expected, {name: partial(model.forward, table, *narrow) for name, table in tables.items()}


def relative_error(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()


def called_ms(call):
    """From Python and back, so the host's costs count."""
    samples = []
    for _ in range(11):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        samples.append(1000 * (time.perf_counter() - start))
    return statistics.median(samples)


def measure(model, published, size, with_compile):
    expected, calls = forward_passes(model, published, size, "cuda")
    if with_compile:
        calls["torch.compile"] = partial(torch.compile(model.forward), *calls["PyTorch"].args)
    rows = {
        name: {"error": relative_error(call(), expected), "called_ms": called_ms(call)} for name, call in calls.items()
    }
    recordings = {name: timing.Recording(lambda _, call=call: call(), 1) for name, call in calls.items()}
    for name, microseconds in timing.burst(recordings).items():
        rows[name]["graph_ms"] = microseconds / 1000
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}; all by default")
    parser.add_argument(
        "--weights",
        type=Path,
        default=os.environ.get("TMAJIT_MODEL_WEIGHTS"),
        metavar="FOLDER",
        help="read MODEL.safetensors from here; default: $TMAJIT_MODEL_WEIGHTS",
    )
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write the weights here, and run nothing")
    parser.add_argument("--batch", type=int, help="images or sentences at once; at 1, the host's costs decide")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, which is slow to start")
    parser.add_argument("--json", type=Path, help="write all results to this file")
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]!r}; choose from {', '.join(MODELS)}")
    if not options.save and not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")
    try:
        published = {name: read_weights(name, options.weights) for name in options.models or MODELS}
    except (OSError, SafetensorError) as error:
        parser.error(f"cannot read the weights: {error}")
    if options.save:
        for name, weights in published.items():
            save_weights(weights, options.save / f"{name}.safetensors")
        return
    torch.backends.cudnn.benchmark = True
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    print("\n| Model | Ops | Error against float32 | Called, ms | In a CUDA graph, ms |\n|---|---|---|---|---|")
    results = {}
    for name, weights in published.items():
        size = options.batch or MODELS[name].size[0], MODELS[name].size[1]
        results[name] = measure(MODELS[name], weights, size, options.compile)
        for table, row in results[name].items():
            cells = f"{row['error']:.2e} | {row['called_ms']:.2f} | {row['graph_ms']:.2f}"
            print(f"| {name}, {' x '.join(map(str, size))} | {table} | {cells} |", flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    for name, rows in results.items():
        if not rows["tmajit"]["error"] <= MOST_ERROR * rows["PyTorch"]["error"]:
            raise SystemExit(f"{name}: tmajit's error is more than {MOST_ERROR} times PyTorch's")


if __name__ == "__main__":
    main()
