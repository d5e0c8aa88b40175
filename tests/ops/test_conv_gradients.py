import math

import numpy as np
import pytest
from ops.against_torch import randn, torch

from tmajit import ops

F = torch.nn.functional


def pairs(padding, count):
    per_axis = padding if isinstance(padding, tuple) else (padding,) * count
    return [each if isinstance(each, tuple) else (each, each) for each in per_axis]


def conv(x, w, bias=None, padding=0, **settings):
    padded = F.pad(x.movedim(-1, 1), [side for pair in reversed(pairs(padding, x.ndim - 2)) for side in pair])
    return getattr(F, f"conv{x.ndim - 2}d")(padded, w.movedim(-1, 1), bias, **settings).movedim(1, -1)


def conv_transpose(x, w, bias=None, **settings):
    theirs = getattr(F, f"conv_transpose{x.ndim - 2}d")
    return theirs(x.movedim(-1, 1), w.movedim(-1, 1), bias, **settings).movedim(1, -1)


# The shapes of `x` and `w`, and the settings.
LAYERS = {
    "strided": ((2, 9, 8, 16), (24, 3, 3, 16), {"stride": 2, "padding": 1}),
    "plain": ((2, 7, 6, 72), (24, 3, 3, 72), {"padding": 1}),
    "pointwise": ((2, 5, 5, 136), (16, 1, 1, 136), {}),
    "shortcut": ((2, 6, 6, 16), (16, 1, 1, 16), {"stride": 2}),
    "patches": ((1, 9, 8, 8), (16, 4, 4, 8), {"stride": 4}),
    "stem": ((1, 12, 12, 3), (32, 7, 7, 3), {"stride": 2, "padding": 3}),
    "lopsided": ((2, 11, 10, 8), (8, 2, 3, 8), {"stride": (3, 2), "padding": ((0, 4), (3, 0)), "dilation": (2, 2)}),
    "dilated": ((3, 30, 16), (8, 3, 16), {"padding": 1, "dilation": 4}),
    "stride and dilation share a factor": ((2, 31, 8), (8, 5, 8), {"stride": 6, "padding": 7, "dilation": 4}),
    "volume": ((1, 4, 5, 4, 8), (8, 2, 1, 2, 8), {"stride": (1, 2, 2), "padding": (1, 0, 1)}),
    "odd channels": ((1, 6, 5, 19), (5, 2, 2, 19), {"stride": (1, 2)}),
    "no images": ((0, 4, 4, 8), (8, 3, 3, 8), {}),
    "depthwise": ((2, 7, 6, 72), (72, 3, 3, 1), {"padding": 1, "groups": 72}),
    "depthwise, strided and doubled": ((1, 7, 6, 12), (24, 3, 3, 1), {"stride": 2, "groups": 12}),
    "narrow groups": ((1, 6, 6, 80), (80, 3, 3, 4), {"padding": 1, "groups": 20}),
    "one output to a group": ((1, 9, 48), (3, 2, 16), {"groups": 3}),
    "odd narrow groups": ((2, 9, 9), (15, 2, 3), {"stride": 2, "groups": 3}),
    "wide groups": ((1, 6, 6, 64), (32, 3, 3, 32), {"stride": 2, "padding": 1, "groups": 2}),
    "odd wide groups": ((2, 9, 60), (216, 2, 20), {"groups": 3}),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", LAYERS)
def test_conv(trial, name):
    x, w, settings = LAYERS[name]
    inputs = {"x": randn(*x, dtype=torch.float16), "w": randn(*w, dtype=torch.float16)}
    trial.check(lambda **given: ops.conv(**given, **settings), lambda **given: conv(**given, **settings), **inputs)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["strided", "depthwise", "wide groups"])
def test_conv_in_float32(trial, name):
    x, w, settings = LAYERS[name]
    inputs = {"x": randn(*x, dtype=torch.float32), "w": randn(*w, dtype=torch.float32)}
    trial.check(lambda **given: ops.conv(**given, **settings), lambda **given: conv(**given, **settings), **inputs)


@pytest.mark.thorough
@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_epilogue(trial, name, activation):
    ours, theirs = getattr(ops, name), {"conv": conv, "conv_transpose": conv_transpose}[name]
    trial.check(
        lambda **given: ours(**given, stride=2, activation=activation),
        lambda **given: getattr(F, activation)(theirs(**given, stride=2)),
        x=randn(1, 16, 6, 5).permute(0, 2, 3, 1),
        w=randn(16, 16, 2, 2, scale=0.2).permute(0, 2, 3, 1),
        bias=randn(16),
    )


TRANSPOSED = {
    "doubling": ((2, 4, 5, 16), (16, 4, 4, 8), {"stride": 2, "padding": 1}),
    "output padding": ((1, 4, 3, 8), (8, 3, 3, 3), {"stride": 2, "padding": 1, "output_padding": (1, 0)}),
    "output padding beyond the stride": ((2, 6, 8), (8, 3, 8), {"dilation": 3, "output_padding": 2}),
    "gaps": ((2, 6, 8), (8, 2, 8), {"stride": 3, "padding": 4, "output_padding": 2}),
    "groups": ((1, 3, 3, 32), (32, 2, 2, 24), {"stride": 2, "groups": 2}),
    "depthwise": ((1, 2, 3, 2, 8), (8, 2, 2, 2, 1), {"stride": 2, "groups": 8}),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", TRANSPOSED)
def test_conv_transpose(trial, name):
    x, w, settings = TRANSPOSED[name]
    trial.check(
        lambda **given: ops.conv_transpose(**given, **settings),
        lambda **given: conv_transpose(**given, **settings),
        x=randn(*x, dtype=torch.float16),
        w=randn(*w, dtype=torch.float16),
        bias=randn(w[-1] * settings.get("groups", 1), dtype=torch.float16),
    )


@pytest.mark.thorough
@pytest.mark.parametrize("channels", [1, 4, 24])
def test_a_nan_stays_in_its_group(trial, channels):
    x, w, upstream = randn(1, 9, 2 * channels), randn(2 * channels, 3, channels), randn(1, 7, 2 * channels)
    x[..., channels:] = w[channels:] = upstream[..., channels:] = math.nan
    y, gradients = trial(lambda x, w: ops.conv(x, w, groups=2), {"x": x, "w": w}, upstream=upstream)
    for each in (y, gradients["x"], gradients["w"].movedim(0, -1)):
        assert each[..., :channels].isfinite().all() and each[..., channels:].isnan().all()


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(150))
def test_the_phases_of_a_random_transpose(seed):
    """Through `reference`, which is quick. The integers make it exact."""
    rng = np.random.default_rng(seed)
    count, groups = rng.integers(1, 3), int(rng.choice([1, 2]))
    sizes, window, stride, dilation = (tuple(rng.integers(1, 5, count).tolist()) for _ in range(4))
    reaches = [
        (size - 1) * step + gap * (taps - 1)
        for size, taps, step, gap in zip(sizes, window, stride, dilation, strict=True)
    ]
    settings = {
        "stride": stride,
        "dilation": dilation,
        "padding": tuple(int(rng.integers(reach // 2 + 1)) for reach in reaches),
        "output_padding": tuple(int(rng.integers(max(pair))) for pair in zip(stride, dilation, strict=True)),
        "groups": groups,
    }
    x, w = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((2, *sizes, 4), (4, *window, 3)))
    expected = conv_transpose(torch.tensor(x).double(), torch.tensor(w).double(), **settings)
    np.testing.assert_array_equal(ops.conv_transpose.kernel.reference(x, w, **settings), expected)
