"""Forward and backward: convolutions beside cuDNN, and a language model's loss beside compiled PyTorch.

`run.py conv_step` times the first. As a script, or as `run.py loss_step`, this times the second and finds its memory.
"""

import statistics
from functools import partial

import torch
import torch.nn.functional as F
from cases import Case, checked_error, normal

from tmajit import ops

# Batch, side, channels, filters, window and stride.
CONV_STEPS = [
    (128, 56, 64, 64, 3, 1),
    (128, 28, 128, 128, 3, 1),
    (128, 14, 256, 256, 3, 1),
    (128, 56, 128, 128, 3, 2),
    (128, 14, 1024, 256, 1, 1),
]
TOKENS, WIDTH, WORDS = 8192, 4096, 128256
ROUNDS = 10


def gradients(function, inputs, upstream=None):
    leaves = [each.detach().requires_grad_() for each in inputs]
    return torch.autograd.grad(function(*leaves), leaves, upstream)


def cudnn(x, w, **settings):
    return F.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), **settings).permute(0, 2, 3, 1)


def conv_step_case(batch, side, channels, filters, window, stride):
    inputs = normal(batch, side, side, channels), normal(filters, window, window, channels)
    upstream, settings = (
        normal(batch, side // stride, side // stride, filters),
        {"stride": stride, "padding": window // 2},
    )
    theirs, ours = partial(cudnn, **settings), partial(ops.conv, **settings)
    label = f"{batch}, {side}, {channels} to {filters}, {window}x{window}, stride {stride}"
    dx, dw = gradients(theirs, [each.float() for each in inputs], upstream.float())
    checked_error(f"{label}: the filters' gradient", gradients(ours, inputs, upstream)[1], dw)
    contenders = {
        "cuDNN": lambda _: gradients(theirs, inputs, upstream)[0],
        "tmajit": lambda _: gradients(ours, inputs, upstream)[0],
    }
    return Case(label, 6 * upstream.numel() * channels * window**2, "TFLOP/s", 1, lambda: dx, contenders)


def conv_step():
    torch.backends.cudnn.benchmark = True
    return (conv_step_case(*shape) for shape in CONV_STEPS)


def milliseconds_and_peak(step):
    """The peak leaves out what was allocated before, and counts the gradients."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    start.record()
    step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end), torch.cuda.max_memory_allocated() - before


def loss_step():
    inputs = normal(TOKENS, WIDTH), normal(WORDS, WIDTH) * WIDTH**-0.5
    targets = torch.randint(WORDS, (TOKENS,), device="cuda")

    def plain(x, w):
        return F.cross_entropy((x @ w.T).float(), targets)

    losses = {
        "compiled PyTorch": torch.compile(plain),
        "tmajit": partial(ops.linear_cross_entropy, targets=targets),
        "tmajit, recompute": partial(ops.linear_cross_entropy, targets=targets, recompute=True),
    }
    expected = gradients(plain, [each.float() for each in inputs])
    for name, loss in losses.items():
        for found, wanted in zip(gradients(loss, inputs), expected, strict=True):
            if not (error := ((found - wanted).norm() / wanted.norm()).item()) < 0.01:
                raise SystemExit(f"{name} has a gradient that is wrong by {error:.2g} of its norm")
    samples = {name: [] for name in losses}
    for name in [*losses, *reversed(losses)] * ROUNDS:
        samples[name].append(milliseconds_and_peak(partial(gradients, losses[name], inputs)))
    print(f"| {TOKENS} x {WIDTH} x {WORDS} | ms | Peak GiB, with the gradients |\n|---|---|---|")
    for name, taken in samples.items():
        times, peaks = zip(*taken, strict=True)
        print(f"| {name} | {statistics.median(times):.1f} | {max(peaks) / 2**30:.2f} |")


SUITES = [conv_step]

if __name__ == "__main__":
    loss_step()
