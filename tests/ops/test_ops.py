import math
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
from accuracy import Bounded, assert_close, attention, convolution, exact, product, softmax
from convolution import numpy_im2col
from harness import assert_clean, normal, poisoned

import tmajit as tj
from tmajit import ops
from tmajit.ir.hardware.targets import TARGETS

pytestmark = pytest.mark.sampled


VIEWS = {
    "dense": lambda x: x,
    "transposed": lambda x: np.ascontiguousarray(x.T).T,
    "offset": lambda x: np.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 2)], constant_values=9)[..., 1:-2],
    "reversed": lambda x: np.ascontiguousarray(x[::-1])[::-1],
}


@pytest.mark.parametrize("view", VIEWS)
def test_matmul_takes_any_view(call, view):
    a, b, c = (VIEWS[view](x) for x in (normal((72, 88)), normal((88, 40)), poisoned((72, 40), tj.bfloat16)))
    assert_close(call(ops.matmul, a, b, c, names=["out"]), product(a, b))
    assert view != "offset" or (c.base[:, [0, -2, -1]] == 9).all()


@pytest.mark.parametrize(
    "shapes", [((3, 40, 32), (32, 24)), ((2, 1, 8, 16), (3, 16, 8)), ((64, 0), (0, 64)), ((0, 8), (8, 8))]
)
def test_matmul_batches_and_empty_operands(call, shapes):
    a, b = map(normal, shapes)
    expected = product(a, b)
    assert_close(call(ops.matmul, a, b, poisoned(expected.value.shape), names=["out"]), expected)


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.frompyfunc(math.erf, 1, 1)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_matmul_epilogue(call, name):
    a, b, bias = normal((40, 16)), normal((16, 24)), normal(24)
    c = call(ops.matmul, a, b, bias, poisoned((40, 24)), names=["bias", "out"], activation=name, scale_a=0.5)
    assert_close(c, ACTIVATIONS[name](product(a, b) / 2 + bias))


@pytest.mark.parametrize(("rows", "dtype"), [(1, tj.bfloat16), (19, tj.float16), (9, tj.float8_e4m3fn), (5, tj.int8)])
def test_matmul_of_a_few_rows(run, call, rows, dtype):
    a, w, bias, scale = normal((rows, 528), dtype), normal((200, 528), dtype), normal(200), normal((rows, 1))
    c = call(ops.matmul, a, w.T, bias, scale, poisoned((rows, 200)), names=["bias", "scale_a", "out"])
    assert_close(c, product(a, w.T, run.dot_error(dtype)) * scale + bias)


def test_gelu_into_bfloat16_is_within_its_rounding(call):
    x = np.linspace(-9, 9, 64 * 16).reshape(64, 16).astype(tj.bfloat16)
    identity, out = np.eye(16, dtype=tj.bfloat16), poisoned(x.shape, tj.bfloat16)
    call(ops.matmul, x, identity, out, names=["out"], activation="gelu_tanh")
    x = x.astype(np.float64)
    assert_close(out, Bounded(ACTIVATIONS["gelu_tanh"](x), 2**-12 * abs(x)))  # the hardware's tanh has 11 bits
    call(ops.matmul, x.astype(tj.bfloat16), identity, out, names=["out"], activation="gelu")
    expected = ACTIVATIONS["gelu"](x).astype(np.float64)
    assert_close(out, Bounded(expected, 2**-11 * abs(expected) + 2**-20))


def test_scaled_float8_matmul(run, call):
    a, w = normal((136, 272), tj.float8_e4m3fn), normal((72, 272), tj.float8_e5m2)
    rows, whole = normal((136, 1), tj.float32), np.array(3, np.float32)
    c = call(ops.matmul, a, w.T, rows, whole, poisoned((136, 72)), names=["scale_a", "scale_b", "out"])
    assert_close(c, product(a, w.T, run.dot_error(tj.float8_e5m2)) * rows * 3)


def test_result_is_allocated():
    a = np.arange(64, dtype=np.int8).reshape(8, 8)
    with tj.simulate():
        c = ops.matmul(a, a.T)
    assert c.dtype == np.int32 and (c == a.astype(int) @ a.T.astype(int)).all()


@pytest.mark.parametrize(("activation", "expected"), [("gelu_tanh", 48000), (lambda x: x * x, 48000**2)])
def test_an_integer_sum_is_activated_in_float32(activation, expected):
    a, b = np.full((8, 16), 30, np.int8), np.full((16, 8), 100, np.int8)
    with tj.simulate():
        np.testing.assert_array_equal(ops.matmul(a, b, activation=activation), expected)


def test_an_integer_product_keeps_a_fractional_bias():
    a = np.arange(64, dtype=np.int8).reshape(8, 8)
    with tj.simulate():
        c = ops.matmul(a, a.T, bias=np.full(8, 0.5, tj.bfloat16))
    np.testing.assert_array_equal(c, a.astype(int) @ a.T.astype(int) + 0.5)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("shape", "window", "stride", "padding", "dilation"),
    [
        ((2, 9, 10, 72), (3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1)),
        ((1, 12, 12, 3), (7, 7), (2, 2), ((3, 3), (3, 3)), (1, 1)),
        ((2, 7, 9, 3), (2, 3), (1, 1), ((0, 1), (2, 0)), (2, 1)),
        ((2, 31, 5), (4,), (4,), ((1, 3),), (1,)),
        ((3, 30, 16), (3,), (2,), ((4, 0),), (2,)),
        ((1, 4, 5, 4, 8), (2, 1, 2), (1, 2, 1), ((0, 1), (0, 0), (1, 1)), (1, 1, 2)),
    ],
)
def test_conv(call, shape, window, stride, padding, dilation):
    x, w, bias = normal(shape), normal((24, *window, shape[-1])), normal(24)
    patches = numpy_im2col(x, window, stride, padding, dilation)
    expected = np.maximum(convolution(patches, w) + bias, 0)
    axes = zip(shape[1:-1], window, stride, padding, dilation, strict=True)
    sizes = [(size + sum(pads) - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pads, gap in axes]
    out = poisoned((shape[0], *sizes, 24), tj.bfloat16)
    settings = {"stride": stride, "padding": padding, "dilation": dilation}
    call(ops.conv, x, w, bias, out, names=["bias", "out"], activation="relu", **settings)
    assert_close(out.reshape(-1, 24), expected)


def test_conv_into_unevenly_spaced_pixels_of_a_wider_type(call):
    x, w, out = np.full((1, 3, 3, 8), 100, tj.float16), np.full((8, 1, 1, 8), 100, tj.float16), poisoned((1, 3, 4, 8))
    call(ops.conv, x, w, out[:, :, :3], names=["out"])
    assert (out[:, :, :3] == 80000).all() and np.isnan(out[:, :, 3]).all()


def test_a_three_channel_stem_goes_by_tma_and_keeps_an_infinity_to_its_windows():
    x, w = np.ones((1, 16, 16, 3), tj.bfloat16), np.ones((64, 7, 7, 3), tj.bfloat16)
    x[0, 8, 8, 0] = np.inf
    with tj.simulate() as simulation:
        y = ops.conv(x, w, stride=2, padding=3)
    reached = abs(2 * np.arange(8) - 8) <= 3
    np.testing.assert_array_equal(np.isfinite(y[0, :, :, 0]), ~np.outer(reached, reached))
    assert any("im2col" in opcode for opcode in simulation.counts)


def numpy_attention(q, k, v, causal, scale):
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    return attention(q, k, v, scale, np.tri(q.shape[2], k.shape[2], k.shape[2] - q.shape[2]) if causal else True)


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    ("queries", "keys", "dim", "causal", "scale"),
    [
        (380, 380, 64, True, None),
        (70, 400, 128, False, None),
        (200, 50, 40, True, -0.2),
        (1, 130, 32, True, 0),
        (9, 0, 16, False, 1),
    ],
)
def test_attention(call, queries, keys, dim, causal, scale):
    q, k, v = normal((1, 2, queries, dim)), normal((1, 1, keys, dim), seed=1), normal((1, 1, keys, dim), seed=2)
    out = call(ops.attention, q, k, v, poisoned(q.shape, tj.bfloat16), names=["out"], causal=causal, scale=scale)
    assert_close(out, numpy_attention(q, k, v, causal, dim**-0.5 if scale is None else scale))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize(("heads", "queries"), [(4, 1), (7, 1), (1, 1), (3, 5), (8, 20), (2, 70)])
def test_attention_with_few_queries_and_a_split_context(call, heads, queries, parts):
    q, k, v = normal((1, 2 * heads, queries, 32)), normal((1, 2, 300, 32), seed=1), normal((1, 2, 300, 32), seed=2)
    options = {"names": ["out"], "causal": True, "schedule": tj.Schedule(split=parts)}
    out = call(ops.attention, q, k, v, poisoned(q.shape, tj.bfloat16), **options)
    assert_close(out, numpy_attention(q, k, v, True, 32**-0.5))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_operand_with_unaligned_rows_comes_by_tma(call, transposed):
    a, b = normal((257, 259)).T if transposed else normal((259, 257)), normal((257, 64))
    assert_close(call(ops.matmul, a, b, poisoned((259, 64)), names=["out"]), product(a, b))
    assert "by threads, because" not in ops.matmul.kernel.compile(a, b).explain()


def test_a_copy_of_an_operand_with_very_short_rows_lies_the_other_way(call):
    a, b = normal((648, 2200)), normal((2200, 31))
    assert_close(call(ops.matmul, a, b, poisoned((648, 31)), names=["out"]), product(a, b))
    long = tj.TensorSpec((4096, 65536), tj.bfloat16), tj.TensorSpec((65536, 4), tj.bfloat16)
    assert "load of b: TMA (tiled), swizzle 128" in ops.matmul.kernel.compile(*long).explain()


@pytest.mark.parametrize("size", [2.0**8, 2.0**20, 2.0**60])
@pytest.mark.parametrize("sign", [1, -1])
def test_attention_with_huge_scores(call, size, sign):
    """Small integers times a power of two, so that the scores are exact and only the softmax is on trial."""
    q, k = np.random.default_rng(0).integers(1, 4, (2, 1, 1, 160, 16)) * size
    q, k, v = q[:, :, :16].astype(tj.bfloat16), (sign * k).astype(tj.bfloat16), normal(k.shape)
    out = call(ops.attention, q, k, v, poisoned(q.shape), names=["out"], causal=True, scale=0.3)
    np.testing.assert_allclose(out, numpy_attention(q, k, v, True, 0.3).value, atol=1e-5)


@pytest.mark.sampled(8)
@pytest.mark.parametrize("dtype", [tj.float16, tj.float32])
@pytest.mark.parametrize("dim", [128, 224, 256])
@pytest.mark.parametrize("target", TARGETS)
def test_attention_fits_every_target(target, dim, dtype):
    q = tj.TensorSpec((1, 1, 256, dim), dtype)
    assert f".target {target}" in ops.attention.kernel.compile(q, q, q, target=target).ptx


@pytest.mark.parametrize("dim", [64, 128])
def test_causal_attention_does_not_spill_on_blackwell(dim):
    q = tj.TensorSpec((4, 16, 4096, dim), tj.bfloat16)
    assert_clean(ops.attention.kernel.compile(q, q, q, causal=True, target="sm_100a"))


@pytest.mark.parametrize("gathered", [False, True])
def test_grouped_matmul(call, gathered):
    x, w, offsets = normal((330, 72)), normal((4, 72, 48)), np.array([0, 130, 130, 135, 330], np.int32)
    index = np.random.default_rng(0).integers(0, 330, 330) if gathered else None
    out = call(ops.grouped_matmul, x, w, offsets, index, poisoned((330, 48), tj.bfloat16), names=["index", "out"])
    rows = x[index] if gathered else x
    for weights, (first, end) in zip(w, pairwise(offsets), strict=True):
        assert_close(out[first:end], product(rows[first:end], weights))


@pytest.mark.parametrize("offsets", [(3, 20, 35), (0, 0, 0), (50, 50, 50), (-4, 10, 90)])
def test_rows_outside_all_groups_are_zero_or_untouched(offsets):
    x, w, offsets = np.ones((40, 16), np.float16), np.ones((2, 16, 8), np.float16), np.array(offsets, np.int32)
    covered = ((offsets[0] <= np.arange(40)) & (np.arange(40) < offsets[-1]))[:, None].repeat(8, 1)
    with mock.patch("numpy.empty", lambda shape, dtype: np.full(shape, 7, dtype)):
        np.testing.assert_array_equal(ops.grouped_matmul(x, w, offsets), np.where(covered, 16, 0))
    out = ops.grouped_matmul(x, w, offsets, out=np.full((40, 8), 7, np.float16))
    np.testing.assert_array_equal(out, np.where(covered, 16, 7))


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shape", [(2, 70, 72), (1001,)])
def test_copy(call, view, shape):
    src = VIEWS[view](normal(shape))
    np.testing.assert_array_equal(call(ops.copy, src, poisoned(shape, tj.bfloat16)), src)


@pytest.mark.sampled(1)
def test_large_transpose(call):
    src = normal((1032, 1040), tj.float32).T
    np.testing.assert_array_equal(call(ops.copy, src, poisoned(src.shape)), src)


def test_reducing_copy_broadcasts(call):
    src = np.broadcast_to(np.arange(24, dtype=np.int32), (5, 24))
    np.testing.assert_array_equal(call(ops.copy, src, np.ones((5, 24), np.int32), reduce="add"), src + 1)


@pytest.mark.parametrize(("width", "dtype"), [(201, tj.float32), (128, tj.bfloat16)])
def test_rows_by_index(call, width, dtype):
    table, index = normal((30, width), dtype), np.array([4, 4, 29, 30, -1, 0])
    rows = call(ops.gather_rows, table, index, poisoned((6, width), dtype), names=["out"])
    np.testing.assert_array_equal(rows, table[index.clip(0, 29)] * np.array([1, 1, 1, 0, 0, 1])[:, None])
    total = np.zeros_like(table)
    call(ops.scatter_rows, total, index, rows, reduce="add")
    np.testing.assert_array_equal(total, table * np.bincount([4, 4, 29, 0], minlength=30)[:, None])


@pytest.mark.parametrize("shape", [(2, 3, 201), (40,), (2, 40000)])
def test_softmax_and_rms_norm(call, shape):
    x, weight = normal(shape, tj.float32), normal(shape[-1], tj.float32, seed=1)
    assert_close(call(ops.softmax, x, poisoned(shape), names=["out"]), softmax(x))
    expected = x / np.sqrt((exact(x) ** 2).mean(-1, keepdims=True) + 0.1) * weight
    assert_close(call(ops.rms_norm, x, weight, poisoned(shape), names=["out"], eps=0.1), expected)


@pytest.mark.parametrize("pitch", [33003, pytest.param(33008, marks=pytest.mark.thorough)])
def test_softmax_of_many_long_rows_that_start_anywhere_in_place(pitch):
    x = normal((3, pitch), tj.float32)[:, :33003]
    x[0, -1] = x[1, 0] = x[1, -1] = 9
    expected = softmax(x)
    with tj.simulate(sms=1):
        ops.softmax(x, out=x)
    assert_close(x, expected)


A = normal((8, 8))
Q = normal((1, 3, 8, 16))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: ops.matmul(A, normal((9, 8))), "inner sizes differ"),
        (lambda: ops.matmul(A, A.astype(np.float32)), "`b` must be bfloat16"),
        (lambda: ops.matmul(A, A, out=A), "`out` overlaps `a`"),
        (lambda: ops.matmul(A, A, out=poisoned((8, 9))), r"`out` must have shape \(8, 8\)"),
        (lambda: ops.matmul(A, A, activation="swish"), "no activation 'swish'"),
        (lambda: ops.matmul(A, [[1]]), "`b` must be an array"),
        (lambda: ops.matmul(normal((2, 8, 8)), normal((3, 8, 8))), "batch axes"),
        (lambda: ops.conv(Q, normal((4, 5, 5, 16))), "window .* is larger"),
        (lambda: ops.conv(Q, normal((4, 1, 1, 16)), stride=0), "`stride` takes ints of at least 1"),
        (lambda: ops.attention(Q, Q[:, :2], Q[:, :2]), "no multiple of the 2"),
        (lambda: ops.copy(A, A.T), "`dst` overlaps `src`"),
        (lambda: ops.copy(A, A.copy(), reduce="xor"), "cannot be reduced by 'xor'"),
        (lambda: ops.gather_rows(A, A[0]), "`index` must be int32 or int64"),
        (lambda: ops.rms_norm(A, A), r"`weight` must have shape \(8,\)"),
    ],
)
def test_bad_arguments(attempt, message):
    with pytest.raises(tj.ArgumentError, match=message):
        attempt()
