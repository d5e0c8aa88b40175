"""Quantises the linear layers of SmolLM2-135M, generates text, and reports perplexity beside bfloat16's.

    python examples/quantized_llm.py [--format int4] [--group 64] [--blocks N] [--text FILE] [--tokens 24]

This needs PyTorch and transformers, and the model comes from Hugging Face. Without a GPU, the simulator runs the
quantised layers, which takes most of a minute for each of the 30 blocks: try `--blocks 1 --tokens 2`.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tmajit as tj
from tmajit import ops

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "A computer stores a number as"
TEXT = (
    "A language model spends most of its time reading its own weights. For every word that it writes, each weight "
    "must travel from memory to the processor once, and the arithmetic is done long before the next ones arrive. "
    "Storing a weight in four bits instead of sixteen makes that journey four times shorter. The price is a small "
    "error in every weight, and the question is how much the quality of the text suffers from it."
)
LONGEST_TEXT = 2048  # tokens


class QuantizedLinear(torch.nn.Module):
    def __init__(self, linear, format, group):
        super().__init__()
        self.weights, self.bias = ops.quantize(linear.weight.detach(), format, group=group).T, linear.bias

    def forward(self, x):
        return ops.matmul(x, self.weights, bias=self.bias)


def quantize_blocks(blocks, format, group=None):
    """In place. The output layer is not among them, since it shares its weights with the embedding."""
    for parent in list(blocks.modules()):
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.Linear):
                setattr(parent, name, QuantizedLinear(child, format, group))


@torch.no_grad()
def perplexity(model, tokens):
    return model(tokens, labels=tokens).loss.exp().item()


def options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--format", default="int4", choices=["int4", "fp8", "mxfp8", "mxfp4", "nvfp4"])
    parser.add_argument("--group", type=int, help="how many weights share a scale")
    parser.add_argument("--blocks", type=int, help="quantise only this many of the model's first blocks")
    parser.add_argument("--text", type=Path, help="a file whose perplexity to find, in place of one paragraph")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=24, help="how many to generate")
    return parser, parser.parse_args()


def main():
    (parser, chosen), device = options(), "cuda" if torch.cuda.is_available() else "cpu"
    try:
        text = chosen.text.read_text() if chosen.text else TEXT
        tokenizer = AutoTokenizer.from_pretrained(chosen.model)
        model = AutoModelForCausalLM.from_pretrained(chosen.model, dtype=torch.bfloat16).to(device)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, :LONGEST_TEXT].to(device)
    prompt = tokenizer(chosen.prompt, return_tensors="pt").to(device)
    if tokens.shape[1] < 2 or not prompt.input_ids.numel():
        parser.error("the text needs at least two tokens, and the prompt one")

    def report(name):
        print(f"{name}: perplexity {perplexity(model, tokens):.2f} on {tokens.shape[1]} tokens", flush=True)
        if chosen.tokens > 0:
            written = model.generate(**prompt, max_new_tokens=chosen.tokens, do_sample=False)
            print(f"    {tokenizer.decode(written[0])!r}", flush=True)

    report("bfloat16")
    try:
        quantize_blocks(model.model.layers[: chosen.blocks], chosen.format, chosen.group)
    except tj.ArgumentError as error:
        parser.error(str(error))
    report(chosen.format)


if __name__ == "__main__":
    main()
