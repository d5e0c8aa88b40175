"""The backend's quicker ways to divide and to compute on 16-bit floats give the very bits that numpy does."""

import operator

import numpy as np
import pytest

import tmajit as tj


def assert_same_bits(actual, expected):
    """A NaN's payload is free."""
    is_nan, bits = np.isnan(expected), f"u{expected.itemsize}"
    np.testing.assert_array_equal(np.isnan(actual), is_nan)
    np.testing.assert_array_equal(actual.view(bits)[~is_nan], expected.view(bits)[~is_nan])


@tj.kernel
def divide_rows(x, divisors, y):
    for row in tj.tiles(x.shape[0], 1):
        tj.store(y[row], 0, tj.load(x[row], 0, 1024) / divisors[row])


def near_ties(rng, rows):
    """Fractions whose quotient is within 2**-22 units in the last place of the midpoint of two floats."""
    divisors = rng.integers(2**22, 2**23, rows) * 2 + 1
    divisors[:4] = 2**24 - 1, 2**24 - 3, 2**23 + 1, 2**23 + 3  # whose reciprocals round worst
    tops = np.empty((rows, 1024))
    for row, divisor in enumerate(map(int, divisors)):
        # top * 2**shift = divisor * midpoint + remainder, and the midpoint is odd as the remainder is
        hard = [remainder * pow(2, -shift, divisor) % divisor for shift in (24, 25) for remainder in range(-7, 8, 2)]
        tops[row] = np.resize(hard + [top + divisor for top in hard if top + divisor < 2**24], 1024)
    return tops * 2.0 ** rng.integers(-40, 40, tops.shape), divisors * 2.0 ** rng.integers(-50, 5, rows)


def around_the_limits(rng, rows):
    """Rows of like size, so that whole warps are on either side of each limit."""
    divisors = rng.uniform(1, 2, rows) * 2.0 ** rng.choice([-140, -31, -30, 0, 29, 30, 126], rows)
    quotients = rng.uniform(1, 2, (rows, 1024)) * 2.0 ** rng.choice([-149, -127, -100, -61, -60, 0, 97, 127], (rows, 1))
    return quotients * divisors[:, None], divisors


def specials(rng, rows):
    values = [0, -0.0, np.inf, -np.inf, np.nan, 1e-45, 3.4e38, 1, -3]
    tops = rng.standard_normal((rows, 1024))
    tops[:, 5] = np.resize(values, rows)  # one among ordinary ones
    return tops, np.resize(np.repeat(values, len(values)), rows)


@pytest.mark.parametrize("fractions", [near_ties, around_the_limits, specials])
def test_a_shared_reciprocal_gives_the_rounded_quotient(hopper, fractions):
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        x, divisors = (np.float32(part * rng.choice([-1, 1], part.shape)) for part in fractions(rng, 200))
        expected = x / divisors[:, None]
    y = np.zeros_like(x)
    hopper(divide_rows, x, divisors, y)
    assert_same_bits(y, expected)
    assert hopper.ran("vote.sync")
    if fractions is near_ties and not hopper.on_gpu:  # none was left to a full division
        assert hopper.ran("div.rn") + hopper.ran("rcp.rn") <= hopper.ran("vote.sync")


@pytest.mark.parametrize("dtype", [tj.float16, tj.bfloat16], ids=str)
@pytest.mark.parametrize("operation", [operator.add, operator.sub, operator.mul])
def test_packed_arithmetic_on_every_16_bit_float(hopper, operation, dtype):
    @tj.kernel
    def kernel(x, y, results):
        for i in tj.tiles(x.shape[0], 4096):
            left, right = tj.load(x, i, 4096), tj.load(y, i, 4096)
            tj.store(results[0], i, operation(left, right))
            tj.store(results[1], i, operation(left, right) + left)  # a product must be rounded before the sum

    rng, every = np.random.default_rng(0), np.arange(2**16, dtype=np.uint16)
    nearby = every ^ rng.integers(0, 2**11, 2**16, np.uint16)  # these cancel, and tie
    x, y = np.tile(every, 2).view(dtype), np.concatenate([rng.permutation(every), nearby]).view(dtype)
    results = np.zeros((2, len(x)), dtype)
    hopper(kernel, x, y, results)
    with np.errstate(all="ignore"):
        assert_same_bits(results, np.stack([operation(x, y), operation(x, y) + x]))
    assert hopper.ran("f16x2")


@pytest.mark.parametrize("dtype", [tj.float16, tj.bfloat16], ids=str)
@pytest.mark.parametrize(("source", "mask", "zero"), [(tj.int8, -1, 0), (tj.uint8, 255, 0), (tj.int32, 15, 8)], ids=str)
def test_every_small_integer_becomes_its_16_bit_float(hopper, source, mask, zero, dtype):
    @tj.kernel
    def kernel(x, y):
        tj.store(y, 0, ((tj.load(x, 0, 2048) & mask) - zero).astype(y.dtype))

    x = np.random.default_rng(0).permutation(2048).astype(source)
    y = np.zeros(2048, dtype)
    hopper(kernel, x, y)
    assert_same_bits(y, ((x & mask) - zero).astype(dtype))
    assert "small_to_halves" in hopper.built.ir("pack_halves")


@tj.kernel
def scaled_tanh(x, y, *, scale):
    tj.store(y, (0, 0), tj.tanh(tj.load(x, (0, 0), (40, 200)) * scale))


def test_a_warp_that_needs_only_the_polynomial_of_tanh_gives_the_same_bits(hopper):
    x = np.random.default_rng(0).uniform(-0.62, 0.62, (40, 200)).astype(np.float32)
    x[0, :4], x[20, 150], x[30, :3] = (0, -0.0, 1e-30, -1e-30), -0.63, (np.inf, np.nan, 5)
    expected, actual = np.zeros_like(x), np.zeros_like(x)
    hopper(scaled_tanh, x, expected, scale=1, schedule=tj.Schedule(warps=4))
    everywhere = hopper.ran("ex2")
    hopper(scaled_tanh, x * 32, actual, scale=1 / 32, schedule=tj.Schedule(warps=4))
    assert_same_bits(actual, expected)
    np.testing.assert_allclose(actual, np.tanh(x), rtol=1e-6)
    assert hopper.on_gpu or 0 < hopper.ran("ex2") < everywhere / 2
