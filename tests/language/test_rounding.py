"""Digits, casts, remainders and infinities, against exact fractions and numpy."""

import math
import re
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from language.oracle import assert_same, rounded
from numpy.testing import assert_allclose

import tmajit as tj
from tmajit import ops

NARROW = [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
E5M2 = ml_dtypes.float8_e5m2

# Each is run in a kernel and, with numpy for `xp`, in float64. `i` is an arange, `n` a size and `s` an argument.
WEAK_FLOATS = [
    lambda xp, i, n, s: s,
    lambda xp, i, n, s: 1 / n + i * 0.1,
    lambda xp, i, n, s: xp.exp(-i / n) + xp.sqrt(n) * xp.log(s) + xp.sin(0.3),
    lambda xp, i, n, s: 10000 ** (-i / n) + s**3,
    lambda xp, i, n, s: xp.where(i < 2, s, 0.7) + xp.maximum(abs(-s), i / 9),
    lambda xp, i, n, s: (i / 7).sum() + (i * s).cumsum()[::-1] + (i / 3).max(),
    lambda xp, i, n, s: xp.concatenate([i[:3] / 3, xp.stack([s, 0.2, n, 1 / n, s * s])]),
    lambda xp, i, n, s: xp.full(8, 0.1) * xp.broadcast_to(s, (8,)),
    lambda xp, i, n, s: i.astype(xp.int32) / 3 + (i.astype(xp.int8) * s) % 0.3,
    lambda xp, i, n, s: s * 1e300 * 1e-299 + xp.floor(s * 1e12),
    lambda xp, i, n, s: xp.where(s + 1e-12 > s, 1, 0) + (s * 1e10 + i).astype(xp.int64),
]


def weak_floats(x, y, s):
    for row in tj.unroll(len(WEAK_FLOATS)):
        tj.store(y[row], 0, tj.load(x, 0, 8, fill=1) * WEAK_FLOATS[row](tj, tj.arange(8), x.shape[0], s))


def test_weak_floats_keep_their_digits_in_float64(execute_once):
    y = np.zeros((len(WEAK_FLOATS), 8))
    execute_once(weak_floats, np.ones(7), y, 0.1)
    assert_allclose(y, [np.ones(8) * function(np, np.arange(8), 7, 0.1) for function in WEAK_FLOATS], rtol=1e-14)


def test_carried_weak_floats_keep_their_digits(execute_once):
    def kernel(y, step, nearly_one):
        time, line, factor = step, tj.arange(4) / 3, 0.3
        for i in range(y.shape[1]):
            time += 1 / (i + 3)
            if i % 2:
                line = line * time
        if nearly_one != 1:
            factor = step / 7
        tj.store(y[0], 0, line)
        tj.store(y[1], 0, tj.load(y[1], -1, 4, fill=time) + factor)

    y, times = np.zeros((2, 4)), 0.1 + np.cumsum(1 / np.arange(3, 7))
    execute_once(kernel, y, 0.1, 1 + 1e-12)
    assert_allclose(y, [np.arange(4) / 3 * times[1] * times[3], np.array([times[3], 0, 0, 0]) + 0.1 / 7], rtol=1e-14)


def test_an_argument_serves_both_widths_and_a_typed_float32_stays_rounded(execute_once):
    def kernel(x, y, s):
        y[0], y[1], y[2] = x[0] * s, x[0].astype(tj.float64) * s, s.astype(tj.float32)

    y = np.zeros(3)
    execute_once(kernel, np.array([3], np.float32), y, 0.1)
    assert y.tolist() == [np.float32(3) * np.float32(0.1), 3 * 0.1, np.float32(0.1)]


def test_a_float32_kernel_has_no_float64_instruction():
    @tj.kernel
    def kernel(x, y, s):
        decay = 1 / x.shape[0]
        for i in range(0, x.shape[0], 64):
            decay *= s
            if decay > 0.1 and s:
                tj.store(y, i, tj.load(x, i, 64) * tj.exp(tj.arange(64) * decay) + (decay * 8).astype(tj.int32))

    assert "f64" not in kernel.compile(tj.TensorSpec(99, tj.float32), tj.TensorSpec(99, tj.bfloat16), 0.5).ptx


def test_an_argument_is_rounded_to_a_narrow_float_before_any_loop():
    @tj.kernel
    def kernel(x, s):
        for i in tj.tiles(x.shape[0], 64):
            tj.store(x, i, tj.where(tj.load(x, i, 64) > 0, tj.load(x, i, 64), s))

    ptx = kernel.compile(tj.TensorSpec(99, tj.bfloat16), 0.5).ptx
    assert len(re.findall(r"cvt\S*\.f64", ptx)) == 1 and ".f64" not in ptx[ptx.index("tmajit.tile %") :]


def test_a_products_scales_keep_their_digits():
    with tj.simulate():
        eye = np.eye(8)
        assert_same(ops.matmul(eye, eye, scale_a=1 / 3, scale_b=np.full(8, 0.1)), eye * (1 / 3) * 0.1)
        assert_same(ops.matmul(*[eye.astype(np.int8)] * 2, scale_a=0.1, out_dtype=np.float64), eye * 0.1)


@pytest.mark.parametrize("scales", [{"scale_a": 1}, {"scale_a": 4.0, "scale_b": 0.25}])
def test_a_scale_of_one_saturates_like_any_other(scales):
    a = np.array([[2] * 64, [-2] * 64], np.int8)
    with tj.simulate():
        assert ops.matmul(a, a.T, out_dtype=np.int8, **scales).tolist() == [[127, -128], [-128, 127]]


def near_ties(source, count=40):
    """Numbers at, and one place to either side of, the midpoints between neighbours of each narrower float."""
    rng, numbers = np.random.default_rng(0), []
    for target in [*NARROW, np.float32]:
        info = ml_dtypes.finfo(target)
        for _ in range(count):
            digits = 2 * int(rng.integers(0, 2 ** (info.nmant + 1))) + 1
            if source is np.float64:
                exponent = rng.choice([info.minexp, rng.integers(info.minexp, info.maxexp), info.maxexp - 1])
                tie = math.ldexp(digits, int(exponent) - info.nmant - 1) * rng.choice([-1, 1])
                numbers += [math.nextafter(tie, -math.inf), tie, math.nextafter(tie, math.inf)]
            else:
                limits = np.iinfo(source)
                tie = digits << int(rng.integers(0, limits.bits - 1 - digits.bit_length()))
                numbers += [(tie + step) * (-1 if limits.min and digits % 4 == 1 else 1) for step in (-1, 0, 1)]
    if source is np.float64:
        return [*numbers, 0.0, -0.0, 5e-324, -1e-60, 1e300, math.inf, -math.inf, math.nan]
    return [*numbers, limits.min, limits.max]


@pytest.mark.parametrize("source", [np.float64, np.int32, np.uint32, np.int64, np.uint64])
def test_a_cast_rounds_once(execute_once, source):
    def kernel(x, a, b, c, d, e):
        for y in (a, b, c, d, e):
            tj.store(y, 0, tj.load(x, 0, 640).astype(y.dtype))

    numbers = near_ties(source)
    outputs = [np.zeros(len(numbers), target) for target in [*NARROW, np.float32]]
    execute_once(kernel, np.array(numbers, source), *outputs)
    for y in outputs:
        assert_same(y, [rounded(number, y.dtype) for number in numbers])


@pytest.mark.parametrize("dtype", NARROW)
def test_constants_and_arguments_round_once(execute_once, dtype):
    def kernel(y, big, s, *, number):
        y[0], y[1], y[2], y[3] = number, s, s.astype(y.dtype), tj.full((), number).astype(y.dtype)
        tj.store(y, 4, tj.stack([tj.load(y, -1, 1, fill=number)[0], tj.load(y, -1, 1, fill=s)[0]]))
        big[0], big[1] = 2**70 + 2**62 + 1, -(2**70 + 2**62 + 1)

    number = 1 + 2.0 ** -(ml_dtypes.finfo(dtype).nmant + 1) + 2.0**-40
    y, big = np.zeros(6, dtype), np.zeros(2, ml_dtypes.bfloat16)
    execute_once(kernel, y, big, number, number=number)
    assert_same(y, [rounded(number, dtype)] * 6)
    assert_same(big, [2.0**70 + 2.0**63, -(2.0**70 + 2.0**63)])


def test_a_float_stored_in_an_integer_keeps_its_digits(execute_once):
    def kernel(y, s):
        y[0], y[1], y[2] = 16777217.5, s, -1e300

    y = np.zeros(3, np.int64)
    execute_once(kernel, y, 16777217.5)
    assert y.tolist() == [16777217, 16777217, -(2**63)]


def test_fma_rounds_once(execute_once):
    def kernel(x, y):
        y[0] = tj.fma(x[0], x[1], x[2])

    x, y = np.array([1 + 2.0**-12, 1 + 2.0**-12, 2.0**-80], np.float32), np.zeros(1, np.float32)
    execute_once(kernel, x, y)
    a, b, c = map(Fraction, x.tolist())
    assert y[0] == rounded(a * b + c, np.float32)


def divide(x, y, quotients, remainders):
    for i in tj.tiles(x.shape[0], 128):
        quotient, remainder = divmod(tj.load(x, i, 128), tj.load(y, i, 128, fill=1))
        tj.store(quotients, i, quotient)
        tj.store(remainders, i, remainder)


@pytest.mark.parametrize("count", [128, pytest.param(20000, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32, np.float64])
def test_float_remainders_and_quotients_of_any_size(execute_once, dtype, count):
    info = ml_dtypes.finfo(dtype)
    edges = [0, -0.0, 1, -3, 0.1, info.max, -info.tiny, info.smallest_subnormal, math.inf, -math.inf, math.nan]
    pairs = np.array([(a, b) for a in edges for b in edges], dtype).T
    patterns = np.random.default_rng(0).integers(0, 256, (2, count * pairs.itemsize), np.uint8).view(dtype)
    x, y = np.concatenate([pairs, patterns], axis=1)
    quotients, remainders = np.zeros((2, len(x)), dtype)
    execute_once(divide, x, y, quotients, remainders)
    with np.errstate(all="ignore"):
        x, y = x.astype(np.float64), y.astype(np.float64)
        assert_same(quotients, [rounded(each, dtype) for each in (x // y).tolist()])
        assert_same(remainders, [rounded(each, dtype) for each in (x % y).tolist()])
    exact = np.isfinite(x) & np.isfinite(y) & (remainders != 0) & (y != 0)
    fractions = [Fraction(a) % Fraction(b) for a, b in zip(x[exact], y[exact], strict=True)]
    assert_same(remainders[exact], [rounded(each, dtype) for each in fractions])


EXACT_ON_INFINITIES = [
    lambda xp, x, inf: -x,
    lambda xp, x, inf: abs(x),
    lambda xp, x, inf: xp.minimum(x, -x),
    lambda xp, x, inf: xp.maximum(x, inf),
    lambda xp, x, inf: xp.clip(x, -math.inf, 2),
    lambda xp, x, inf: xp.floor(x) + xp.ceil(x) * 1,
    lambda xp, x, inf: x**1,
    lambda xp, x, inf: xp.where(x > 0, x, -math.inf),
    lambda xp, x, inf: xp.where(x > 0, -inf, x),
    lambda xp, x, inf: xp.stack([x.max(), x.min(), inf, -math.inf]),
    lambda xp, x, inf: xp.concatenate([xp.full(2, math.inf, x.dtype), xp.full(2, -inf, x.dtype)]),
]


def test_float8_e5m2_keeps_its_infinities_until_it_is_cast(execute_once):
    def kernel(x, y, rest, inf):
        tile = tj.load(x, 0, 4)
        for row in tj.unroll(len(EXACT_ON_INFINITIES)):
            tj.store(y[row], 0, EXACT_ON_INFINITIES[row](tj, tile, inf))
        tj.store(rest[0], 0, tj.load(x, 2, 4, fill=-math.inf))
        tj.store(rest[1], 0, tj.load(x, 2, 4, fill=inf))
        tj.store(rest[2], 0, tile.astype(tj.float32))
        tj.store(rest[3], 0, tile * 40000)

    x = np.array([math.inf, -math.inf, 2, -1], np.float32)
    y, rest = np.zeros((len(EXACT_ON_INFINITIES), 4), E5M2), np.zeros((4, 4), E5M2)
    execute_once(kernel, x.astype(E5M2), y, rest, math.inf)
    assert_same(y, [function(np, x, math.inf) for function in EXACT_ON_INFINITIES])
    inf, most = math.inf, 57344
    assert_same(rest, [[2, -1, -inf, -inf], [2, -1, inf, inf], [most, -most, 2, -1], [inf, -inf, most, -40960]])


def test_minus_zero_is_less_than_zero(execute_once):
    def kernel(x, y):
        a, b = tj.load(x, 0, 2), tj.load(x, 1, 2)
        tj.store(y[0], 0, tj.concatenate([tj.minimum(a, b), tj.stack([a.min(), b.min(), tj.minimum(0.0, -0.0)])]))
        tj.store(y[1], 0, tj.concatenate([tj.maximum(a, b), tj.stack([a.max(), b.max(), tj.maximum(-0.0, 0.0)])]))
        tj.store(y[2], 0, tj.broadcast_to((-abs(a)).sum(), 5))

    y = np.ones((3, 5), np.float32)
    execute_once(kernel, np.array([0, -0.0, 0], np.float32), y)
    assert_same(y, [[-0.0] * 5, [0.0] * 5, [-0.0] * 5])
