"""Trains a small GPT on the bytes of a text. Every layer is an op, forward and backward; PyTorch keeps the weights.

    python examples/train_gpt.py [--text FILE] [--steps 200] [--width 256] [--layers 4] [--length 256] [--batch 16]

Without a GPU it runs in the simulator, with sizes to match.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

from tmajit import ops

WORDS, HEAD = 256, 64


def linear(layer, x, **epilogue):
    return ops.matmul(x, layer.weight.T, bias=layer.bias, **epilogue)


def norm(layer, x):
    return ops.layer_norm(x, layer.weight, layer.bias)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        """`x` stays in float32. Autocast rounds the operands of each product."""
        q, k, v = linear(self.qkv, norm(self.first_norm, x)).unflatten(2, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        heads = ops.attention(q, k, v, causal=True).transpose(1, 2).flatten(2)
        x = linear(self.mix, heads, residual=x, out_dtype=x.dtype)
        hidden = linear(self.up, norm(self.second_norm, x), activation="gelu_tanh")
        return linear(self.down, hidden, residual=x, out_dtype=x.dtype)


class GPT(nn.Module):
    def __init__(self, width, layers, length):
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(WORDS, width))
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.blocks, self.last_norm = nn.Sequential(*(Block(width) for _ in range(layers))), nn.LayerNorm(width)

    def forward(self, tokens, targets):
        """The loss. The last layer shares the embedding's weights."""
        x = ops.gather_rows(self.words, tokens.flatten()).unflatten(0, tokens.shape) + self.positions
        with torch.autocast(x.device.type, torch.bfloat16):
            return ops.linear_cross_entropy(norm(self.last_norm, self.blocks(x)), self.words, targets)


def train(loss_of, parameters, text, steps, batch, length):
    """Yields each step's loss."""
    parameters, generator = list(parameters), torch.Generator().manual_seed(0)
    optimizer, data = torch.optim.AdamW(parameters, lr=1e-3), torch.tensor(list(text))
    for _ in range(steps):
        starts = torch.randint(len(data) - length, (batch, 1), generator=generator)
        pieces = data[starts + torch.arange(length + 1)].to(parameters[0].device)
        loss = loss_of(pieces[:, :-1], pieces[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, default=Path(__file__), help="by default, this file")
    sizes = {"steps": (200, 3), "width": (256, HEAD), "layers": (4, 1), "length": (256, 16), "batch": (16, 2)}
    for name, (on_gpu, simulated) in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=on_gpu if device == "cuda" else simulated)
    options = parser.parse_args()
    if min(getattr(options, name) for name in sizes) < 1 or options.width % HEAD:
        parser.error(f"sizes are at least 1, and --width is a multiple of {HEAD}")
    if not options.text.is_file() or len(text := options.text.read_bytes()) <= options.length:
        parser.error(f"--text must be a file of more than {options.length} bytes")
    torch.manual_seed(0)
    model = GPT(options.width, options.layers, options.length).to(device)
    for step, loss in enumerate(train(model, model.parameters(), text, options.steps, options.batch, options.length)):
        print(f"step {step}: loss {loss:.3f}")


if __name__ == "__main__":
    main()
