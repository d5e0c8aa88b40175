"""The first MLP block of distilgpt2, with its published weights, in two fused kernels.

    python examples/gpt2_mlp.py [--weights model.safetensors] [--tokens 64] [--gpu]

Without --weights, the file comes from Hugging Face. This needs `safetensors`, and for that `huggingface_hub`.
"""

import argparse

import numpy as np
from matmul import gelu, linear
from safetensors import SafetensorError, safe_open

import tmajit as tj

MODEL = "distilbert/distilgpt2"
MOST_ERROR = 2e-3  # four roundings to float16
PARTS = [f"transformer.h.0.mlp.{layer}.{part}" for layer in ("c_fc", "c_proj") for part in ("weight", "bias")]


def load_weights(path=None):
    if path is None:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(MODEL, "model.safetensors")
    with safe_open(path, "np") as file:
        return [file.get_tensor(name).astype(np.float16) for name in PARTS]


def mlp(x, weights, on_gpu=False):
    move = tj.to_device if on_gpu else np.asarray
    w1, b1, w2, b2 = map(move, weights)
    hidden, y = (move(np.empty((len(x), w.shape[1]), np.float16)) for w in (w1, w2))
    linear(move(x), w1, b1, hidden, activation=gelu)
    linear(hidden, w2, b2, y, BN=128)
    return y.to_host() if on_gpu else y


def relative_error(weights, tokens, on_gpu=False):
    """The largest of any element, relative to its size plus the root sum of squares of its terms.

    Against numpy in float64, on inputs like those that the layer norm before the block gives.
    """
    x = np.random.default_rng(0).standard_normal((tokens, len(weights[0]))).astype(np.float16)
    w1, b1, w2, b2 = (array.astype(np.float64) for array in weights)
    hidden = gelu(x @ w1 + b1, np.tanh)
    expected, terms = hidden @ w2 + b2, np.sqrt(hidden**2 @ w2**2 + b2**2)
    return (abs(mlp(x, weights, on_gpu) - expected) / (abs(expected) + terms)).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weights", help="a safetensors file that holds the block's four tensors")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--gpu", action="store_true", help="run on the GPU, not in the simulator")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens is at least 1")
    try:
        weights = load_weights(options.weights)
    except (OSError, SafetensorError) as error:
        parser.error(f"cannot read the weights of {MODEL}: {error}")
    error = relative_error(weights, options.tokens, options.gpu)
    print(f"largest relative error against numpy: {error:.1e}")
    raise SystemExit(not error < MOST_ERROR)


if __name__ == "__main__":
    main()
