"""Type rules, elementwise functions, shapes and reductions, against numpy."""

import math

import ml_dtypes
import numpy as np
import pytest
from language.support import ints, normal, traced
from numpy.testing import assert_allclose, assert_array_equal

import tmajit as tj
from tmajit.ir import dtypes


def computed(run, function, *inputs, like):
    """`function` of whole arrays loaded as tiles. Its result must have the shape and dtype of `like`."""
    like = np.asarray(like)
    shapes = tuple(each.shape for each in inputs)

    def kernel(out, x, y):
        result = function(*(tj.load(t, (0,) * t.ndim, shape) for t, shape in zip((x, y), shapes, strict=False)))
        assert (result.shape, result.dtype.name) == (like.shape, like.dtype.name)
        tj.store(out, (0,) * out.ndim, result if result.ndim else result[None])

    out = np.zeros(like.shape or 1, like.dtype)
    run(kernel, out, *[*inputs, None][:2])
    return out.reshape(like.shape)


def check(run, function, *inputs, expected=None, rtol=0):
    with np.errstate(all="ignore"):
        expected = np.asarray(function(*inputs) if expected is None else expected)
    result = computed(run, function, *inputs, like=expected)
    if expected.dtype.kind in "iub":
        assert_array_equal(result, expected)
    else:
        assert_allclose(result.astype(np.float64), expected.astype(np.float64), rtol=rtol)


PROMOTIONS = {
    "i8 + 1": tj.int8,
    "i8 + n": tj.int8,
    "i8 + tj.arange(4)": tj.int8,
    "n * tj.arange(4)": tj.int64,
    "i8 + u8": tj.int16,
    "i8 + i32": tj.int32,
    "u32 + i32": tj.int64,
    "i32 * 0.5": tj.float32,
    "i32 / i32": tj.float32,
    "n / 2": tj.float32,
    "i64 + f16": tj.float16,
    "f16 * scale": tj.float16,
    "f16 * (1 / n)": tj.float16,
    "f16 * tj.rsqrt(n)": tj.float16,
    "f16 * np.float64(2)": tj.float16,
    "np.sqrt(2) * f32": tj.float32,
    "f16 + bf16": tj.float32,
    "e4m3 + bf16": tj.bfloat16,
    "f32 + f64": tj.float64,
    "mask & flag": tj.bool,
    "mask * f16": tj.float16,
    "mask + mask + i8": tj.int8,
    "f16 * tj.where(mask, 1.0, 0)": tj.float16,
    "tj.where(mask, 1.0, 0)": tj.float32,
    "tj.exp(i8)": tj.float32,
    "tj.exp(bf16)": tj.bfloat16,
    "tj.floor(i8)": tj.int8,
    "f16.sum()": tj.float32,
    "f16.cumsum()": tj.float32,
    "f16.max()": tj.float16,
    "u8.sum()": tj.uint32,
    "mask.sum()": tj.int32,
    "f16 + tj.arange(4).astype(tj.float32)": tj.float32,
    "i8 + tj.full(4, 1)": tj.int64,
    "tj.dot(i8[None], i8[:, None])": tj.int32,
    "tj.dot(e4m3[None], e5m2[:, None])": tj.float32,
    "f64[None] @ f64[:, None]": tj.float64,
}


def test_promotion():
    found = {}

    def kernel(n, scale, flag):
        names = {"tj": tj, "np": np, "n": n, "scale": scale, "flag": flag, "mask": tj.zeros(4, tj.bool)}
        for short in ("i8", "u8", "i32", "u32", "i64", "e4m3", "e5m2", "f16", "bf16", "f32", "f64"):
            names[short] = tj.zeros(4, short)
        found.update({expression: eval(expression, names).dtype for expression in PROMOTIONS})

    traced(kernel, 3, 0.5, True)
    assert found == PROMOTIONS


def test_a_weak_operand_computes_in_float32_and_rounds_once(execute):
    x = normal(64, dtype=np.float16)
    expected = (x.astype(np.float32) * np.float32(0.1)).astype(np.float16)
    assert (expected != x * np.float16(0.1)).any()
    check(execute, lambda x: x * 0.1, x, expected=expected)


def test_a_weak_integer_is_compared_by_its_value(evaluate):
    labels = np.array([3], np.uint8)
    check(evaluate, lambda x: (x == tj.arange(512)).sum(), labels, expected=np.int32(1))


SPECIALS = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, -0.9, 2.9, -129.5, 255.9, 460, 17, 19], np.float32)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_floats_become_integers_by_truncating_and_saturating(execute, dtype):
    info = np.iinfo(dtype)
    expected = [0 if math.isnan(x) else int(min(max(x, info.min), info.max)) for x in SPECIALS.tolist()]
    check(execute, lambda x: x.astype(dtype), SPECIALS, expected=np.array(expected, dtype))


def test_casts_to_float8_saturate_and_round_to_even(execute):
    expected = np.array([np.nan, 448, -448, 448, -448, -0.875, 3, -128, 256, 448, 16, 20], ml_dtypes.float8_e4m3fn)
    check(execute, lambda x: x.astype(tj.float8_e4m3fn), SPECIALS, expected=expected)


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_dtype_is_loaded_cast_computed_with_and_reduced(execute, dtype):
    def kernel(x, y, copy):
        tile = tj.load(x, 0, 8, fill=1)
        for row, other in enumerate(dtypes.ALL):
            tj.store(y[row], 0, tile.astype(other))
        tj.store(copy, 0, tj.where(tile < tile.max(), tile + tile, tile.min()))

    x = np.array([0, 1, 2, 3, 6, 4, 0], dtype)
    y, copy = np.zeros((len(dtypes.ALL), 8)), np.ones_like(x)
    execute(kernel, x, y, copy)
    exact = x.astype(np.float64)
    assert_array_equal(y, [np.append(exact, 1).astype(other).astype(np.float64) for other in dtypes.ALL])
    assert_array_equal(copy.astype(np.float64), np.where(exact < exact.max(), 2 * exact, 0))


def test_integer_operators(execute):
    x, y = np.array([[-128], [-7], [0], [7], [127]], np.int8), np.array([-3, 0, 1, 2, 5, 9], np.int8)

    def results(x, y, stack, maximum):
        count = maximum(y, 0)
        return stack([x + y, x * y, x // y, x % y, x << count, x >> count, x ^ ~y, abs(x) - y, x**count, -(x**3) | y])

    with np.errstate(all="ignore"):
        expected = results(x, y, np.stack, np.maximum)
    check(execute, lambda x, y: results(x, y, tj.stack, tj.maximum), x, y, expected=expected)


def test_comparisons_with_nan(execute):
    x, y = np.array([[np.nan], [1], [2]], np.float32), np.array([1, np.nan], np.float32)

    def results(x, y, stack):
        return stack([x < y, x <= y, x > y, x >= y, x == y, x != y])

    check(execute, lambda x, y: results(x, y, tj.stack), x, y, expected=results(x, y, np.stack))


def test_float_powers(execute):
    x = np.array([-2, -1, -0.0, 0, 0.5, 1, 10000, np.inf, np.nan], np.float32)[:, None]
    y = np.array([-3, -0.37, 0, 0.5, 2, 7, np.inf, np.nan], np.float32)
    check(execute, lambda x, y: x**y, x, y, rtol=2e-7)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, -2, 0.5, 1.7])
def test_constant_powers(evaluate, exponent):
    check(evaluate, lambda x: x**exponent, np.abs(normal(8)), rtol=3e-7)


FUNCTIONS = {
    "rsqrt": lambda x: x**-0.5,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "log1p", "sqrt", "sin", "cos", "tanh")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "rint", "abs")},
}


def test_math_functions(execute):
    x = np.array([0.01, 0.5, 1.5, 2.5, 7.25], np.float32)
    expected = np.stack([function(x.astype(np.float64)) for function in FUNCTIONS.values()]).astype(np.float32)
    check(execute, lambda x: tj.stack([getattr(tj, name)(x) for name in FUNCTIONS]), x, expected=expected, rtol=1e-5)


def test_selection_passes_nan_on(execute):
    x = np.array([np.nan, -3, 0.5, 4], np.float32)

    def results(x, xp):
        return xp.stack([xp.maximum(x, 1), xp.minimum(1, x), xp.clip(x, -1, 2), xp.where(xp.isnan(x), 9, x)])

    check(execute, lambda x: results(x, tj), x, expected=results(x, np))


def test_integer_helpers(evaluate):
    x = np.array([0, 1, 2, 3, 33, 64, 255], np.uint8)
    check(evaluate, lambda x: tj.cdiv(x, 16), x, expected=np.array([0, 1, 1, 1, 3, 4, 16], np.uint8))
    expected = np.array([1, 1, 2, 4, 64, 64, 256], np.int32)
    check(evaluate, lambda x: tj.next_power_of_2(x.astype(tj.int32)), x, expected=expected)
    assert [tj.next_power_of_2(int(each)) for each in x] == expected.tolist()
    assert (tj.cdiv(7, 2), tj.cdiv(-7, 2), tj.cdiv(7, -2), tj.maximum(3, 4)) == (4, -3, -3, 4)


REARRANGEMENTS = {
    "transpose": lambda x, xp: x.transpose(1, 2, 0)[0].T,
    "reshape": lambda x, xp: x.reshape(-1, 3).reshape((4, 1, 12)),
    "slices": lambda x, xp: x[::-1, None, 1:, 6:0:-2][..., -1],
    "concatenate": lambda x, xp: xp.concatenate([x, x[:, :1] * 2, x], axis=-2),
    "stack": lambda x, xp: xp.stack([x[0], x[1]], -1),
    "stack scalars": lambda x, xp: xp.stack([x[0, 1, 2], x[1, 0, 0]]),
    "broadcast": lambda x, xp: xp.broadcast_to(x[0, :, :1], (2, 3, 5)),
    "unpack": lambda x, xp: sum(x),
    "arange": lambda x, xp: x * xp.arange(20, -4, -3, dtype=xp.int32),
    "view narrower": lambda x, xp: (x * -1234567).view(xp.int8),
    "view wider": lambda x, xp: (x * -77).astype(xp.int8).view(xp.int64),
    "view as float": lambda x, xp: (x + 0x3F800000).view(xp.float32),
}


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_rearrangements(execute, name):
    x, function = ints(2, 3, 8), REARRANGEMENTS[name]
    check(execute, lambda x: function(x, tj), x, expected=function(x, np))


@pytest.mark.parametrize("method", ["sum", "max", "min", "any", "all", "argmax", "argmin", "cumsum"])
def test_reductions(execute, method):
    x = np.round(normal(3, 5, 6)).astype(np.float64)
    x[1, 2, 3] = x[1, 2, 5] = np.nan
    settings = [{}, {"axis": 0}, {"axis": -1}] + ([] if method == "cumsum" else [{"axis": 1, "keepdims": True}])
    if method in ("sum", "max", "all"):
        settings.append({"axis": (0, 2)})
    shapes = [np.shape(getattr(x, method)(**setting)) for setting in settings]

    def results(x, xp):
        parts = [getattr(x, method)(**setting) for setting in settings]
        assert [part.shape for part in parts] == shapes
        return xp.concatenate([part.reshape(-1) for part in parts])

    check(execute, lambda x: results(x, tj), x, expected=results(x, np))


def test_narrow_sums_do_not_overflow_or_round(execute):
    check(execute, lambda x: x.sum(), np.full(300, 127, np.int8), expected=np.int32(38100))
    check(execute, lambda x: x.sum(), np.ones(301, ml_dtypes.bfloat16), expected=np.float32(301))


@pytest.mark.parametrize(
    ("dtype", "result"),
    [(np.float16, np.float32), (np.float32, np.float32), (np.float64, np.float64), (np.int8, np.int32)],
)
def test_dot_of_any_shape(execute, dtype, result):
    a, b = (np.round(20 * normal(*shape)).astype(dtype) for shape in ((5, 7), (7, 3)))
    product = a.astype(result) @ b.astype(result)
    check(execute, lambda a, b: tj.dot(a, b, a @ b), a, b, expected=2 * product)


@pytest.mark.parametrize(("shape", "dtype"), [((1024,), np.float32), ((3, 384), np.int8)])
def test_a_long_running_sum_in_pieces(execute, shape, dtype):
    def kernel(x, y):
        origin = (0,) * len(shape)
        tj.store(y, origin, tj.load(x, origin, shape).cumsum(-1))

    x, y = np.random.default_rng(0).integers(-100, 100, shape).astype(dtype), np.empty(shape, np.float32)
    if dtype is np.float32:
        x[700] = np.inf  # must not reach the sums before it
    execute(kernel, x, y)
    np.testing.assert_array_equal(y, x.cumsum(-1))


@pytest.mark.parametrize(
    ("shape", "dtype", "length"),
    [((1,), np.int32, 1), ((5, 7), np.int8, 200), ((1000,), np.uint32, 33), ((2, 3, 64), np.int64, 5)],
)
def test_bincount_leaves_out_what_is_outside_its_length(execute, shape, dtype, length):
    rng = np.random.default_rng(0)
    x = (rng.integers(-2, length + 2, shape) + 2**32 * rng.integers(-1, 2, shape)).astype(dtype)
    expected = (x.reshape(-1, 1) == np.arange(length)).sum(0, dtype=np.int32)
    check(execute, lambda x: tj.bincount(x, length), x, expected=expected)


def test_bincount_of_a_scalar_a_broadcast_and_a_product(execute):
    def counts(x, count):
        return count(x[0, 0] * 0 + 2) + count(x[:, :1] + 0 * x) + count(x.max(1)) + count(x @ x.T)

    def numpy_count(x):
        return (np.reshape(x, (-1, 1)) == np.arange(9)).sum(0, dtype=np.int32)

    x = np.random.default_rng(0).integers(-1, 2, (64, 32)).astype(np.int8)
    check(execute, lambda x: counts(x, lambda y: tj.bincount(y, 9)), x, expected=counts(x, numpy_count))
