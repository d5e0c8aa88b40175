"""The examples without a dot, against numpy."""

import numpy as np
import pytest
from accuracy import assert_close, exact
from chunked_scan import running_sum
from cross_entropy import cross_entropy, cross_entropy_backward
from harness import assert_clean, normal, poisoned
from histogram import histogram
from layer_norm import layer_norm, layer_norm_backward
from rotary import angles, rotary

import tmajit as tj

pytestmark = pytest.mark.sampled

VOCABULARY = 50257


def assert_vectorised(run):
    """Tiles move 16 bytes at a time, and nothing spills."""
    assert run.ran("ld.global", "v4.b32") and run.ran("st.global", "v4.b32")
    assert not run.ran("global", "b16")
    assert_clean(run.built)


@pytest.mark.parametrize(("width", "dtype"), [(4096, tj.bfloat16), (201, tj.float32)])
def test_layer_norm_and_its_gradients(run, width, dtype):
    x, dy = normal((5, width), dtype) + dtype.dtype.type(3), normal((5, width), dtype, 1)
    weight, bias = normal((2, width), dtype)
    y, dx, means, scales = poisoned(x.shape, dtype), poisoned(x.shape, dtype), poisoned(5), poisoned(5)
    centred, gradient = x - exact(x).mean(1, keepdims=True), exact(dy)
    deviation = np.sqrt((centred**2).mean(1, keepdims=True) + 1e-5)
    normed = centred / deviation
    run(layer_norm, x, weight, bias, y, means, scales, 1e-5)
    assert_close(y, normed * weight + bias)
    if width == 4096:
        assert_vectorised(run)

    dweight, dbias = np.zeros(width, np.float32), np.zeros(width, np.float32)
    run(layer_norm_backward, x, weight, means, scales, dy, dx, dweight, dbias, ROWS=3)
    dnormed = gradient * weight
    correction = dnormed.mean(1, keepdims=True) + normed * (dnormed * normed).mean(1, keepdims=True)
    assert_close(dx, (dnormed - correction) / deviation)
    assert_close(dweight, (gradient * normed).sum(0))
    assert_close(dbias, gradient.sum(0))
    if width == 4096:
        assert_vectorised(run)


@pytest.mark.parametrize("pitch", [VOCABULARY, 50304])
def test_cross_entropy_and_its_gradient_in_place(run, pitch):
    logits = normal((3, pitch))[:, :VOCABULARY]
    logits[0, :5000] = -np.inf
    labels, dlosses = np.array([VOCABULARY - 1, -100, 17]), np.array([1, 1, 0.5], np.float32)
    scores, losses, normalizers = exact(logits), poisoned(3), poisoned(3)
    log_totals, is_label = np.log(np.exp(scores).sum(1)), np.arange(VOCABULARY) == labels[:, None]
    run(cross_entropy, logits, labels, losses, normalizers)
    assert_close(losses, (log_totals - scores[range(3), labels]) * (labels >= 0))
    assert bool(run.ran("ld.global", "v4.b32")) == (pitch % 8 == 0)
    assert_clean(run.built)

    run(cross_entropy_backward, logits, labels, normalizers, dlosses, logits)
    assert_close(logits, (np.exp(scores - log_totals[:, None]) - is_label) * (dlosses * (labels >= 0))[:, None])
    assert_clean(run.built)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_turns_only_its_slice_of_a_fused_projection(run, interleaved):
    fused, positions = normal((3, 48, 128)), np.array([9, 0, 63])
    cos, sin = (function(angles(64, 128)).astype(np.float32) for function in (np.cos, np.sin))
    first, second = (np.s_[::2], np.s_[1::2]) if interleaved else (np.s_[:64], np.s_[64:])
    a, b, others = exact(fused[:, :40, first]), exact(fused[:, :40, second]), fused[:, 40:].copy()
    c, s = cos[positions, None], sin[positions, None]
    run(rotary, fused[:, :40], positions, cos, sin, interleaved=interleaved)
    assert_close(fused[:, :40, first], a * c - b * s)
    assert_close(fused[:, :40, second], b * c + a * s)
    np.testing.assert_array_equal(fused[:, 40:], others)
    assert not run.ran("shared")
    assert_vectorised(run)


def test_histogram_leaves_out_what_is_outside_its_range(run):
    x, counts = np.round(normal(9000, np.float32) * 64) / 64, np.zeros(32, np.int32)
    x[:6] = np.nan, np.inf, -np.inf, 2, -2, np.nextafter(np.float32(2), 0)
    run(histogram, x, counts, -2.0, 2.0)
    np.testing.assert_array_equal(counts, np.histogram(x[x < 2].astype(np.float64), 32, (-2, 2))[0])
    assert_clean(run.built)


@pytest.mark.parametrize("dtype", [tj.float32, tj.bfloat16])
def test_running_sum(run, dtype):
    x, y = normal((2, 9000), dtype), poisoned((2, 9000))
    run(running_sum, x, y)
    assert_close(y, exact(x).summed(lambda terms: terms.cumsum(1)))
    assert_vectorised(run)
