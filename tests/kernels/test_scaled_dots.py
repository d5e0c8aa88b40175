"""Dots with block scales, dots over a batch, and 4-bit weights that a kernel widens itself."""

import numpy as np
import pytest
from everywhere import run_everywhere  # noqa: F401
from harness import assert_clean, poisoned
from numpy.testing import assert_array_equal

import tmajit as tj

E2M1, E4M3, E5M2, E8M0 = tj.float4_e2m1fn, tj.float8_e4m3fn, tj.float8_e5m2, tj.float8_e8m0fnu


def operand(rng, shape, dtype):
    """As a kernel takes it, and its values, which are few enough bits for every sum to be exact."""
    codes = rng.integers(0, 16, shape, np.uint8)
    values = codes.view(E2M1.dtype).astype(np.float64)
    return (codes[:, ::2] | codes[:, 1::2] << 4 if dtype is E2M1 else values.astype(dtype)), values


def scales_for(rng, values, dtype, block):
    if dtype is None:
        return None, values
    scales = rng.choice([0.5, 1, 2] if dtype is E8M0 else [0.5, 1.5, -1], (len(values), values.shape[1] // block))
    return scales.astype(dtype), values * np.abs(scales).repeat(block, 1)


def tile_of(t, at, shape):
    return tj.load(t.view(E2M1) if t.dtype == tj.uint8 else t, at, shape)


@tj.kernel
def scaled_matmul(a, b, a_scales, b_scales, c, *, BLOCK, BM=64, BN=64, BK=128):
    for m, n in tj.tiles(c.shape, (BM, BN)):
        acc = tj.zeros((BM, BN))
        for k in range(0, b_scales.shape[1] * BLOCK, BK):
            left = None if a_scales is None else tj.load(a_scales, (m, k // BLOCK), (BM, BK // BLOCK))
            right = tj.load(b_scales, (n, k // BLOCK), (BN, BK // BLOCK))
            x, y = tile_of(a, (m, k), (BM, BK)), tile_of(b, (n, k), (BN, BK))
            acc = tj.dot(x, y.T, acc, scale_a=left, scale_b=right)
        tj.store(c, (m, n), acc)


FORMATS = {
    "mxfp4": (E2M1, E2M1, E8M0, E8M0, 32),
    "nvfp4": (E2M1, E2M1, E4M3, E4M3, 16),
    "mxfp8": (E4M3, E5M2, E8M0, E8M0, 32),
    "mixed": (E4M3, E2M1, E8M0, E8M0, 32),
    "weights": (tj.bfloat16, E2M1, None, E8M0, 32),
}


def problem(name, m=40, n=72, k=224):
    left, right, left_scales, right_scales, block = FORMATS[name]
    rng = np.random.default_rng(0)
    (a, x), (b, y) = operand(rng, (m, k), left), operand(rng, (n, k), right)
    (a_scales, x), (b_scales, y) = scales_for(rng, x, left_scales, block), scales_for(rng, y, right_scales, block)
    return (a, b, a_scales, b_scales, poisoned((m, n))), block, x @ y.T


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", FORMATS)
def test_a_scaled_dot_is_exact_on_the_tensor_cores(run, name):
    arrays, block, wanted = problem(name)
    run(scaled_matmul, *arrays, BLOCK=block)
    assert_array_equal(arrays[-1], wanted)
    assert run.ran(run.mma)


@pytest.mark.parametrize("name", FORMATS)
def test_the_reference_applies_the_scales(name):
    arrays, block, wanted = problem(name)
    scaled_matmul.reference(*arrays, BLOCK=block)
    assert_array_equal(arrays[-1], wanted)


def test_a_split_loop_keeps_a_nan_scale_to_its_column(hopper):
    arrays, block, wanted = problem("weights", m=8)
    arrays[3][5, 2], wanted[:, 5] = np.nan, np.nan
    hopper(scaled_matmul, *arrays, BLOCK=block, BM=8, schedule=tj.Schedule(split=2))
    assert_array_equal(arrays[-1], wanted)
    assert len(hopper.built.launches) == 2 and "A from registers" in hopper.built.explain()


@pytest.mark.parametrize(
    ("left", "scales", "message"),
    [
        ((16, 64, tj.float16), (16, 2, E8M0), "`a` must be float4_e2m1fn"),
        ((16, 64, E4M3), (16, 2, tj.float32), "`scale_a` must be float8_e8m0fnu"),
        ((16, 64, E4M3), (2, 16, E8M0), r"shape \(16, 4\) or \(16, 2\)"),
        ((16, 24, E4M3), (16, 1, E8M0), "a multiple of 16, not 24"),
    ],
)
def test_bad_scales_are_refused(left, scales, message):
    @tj.kernel
    def product(c):
        a, factors = (tj.full(each[:2], 1, each[2]) for each in (left, scales))
        tj.store(c, (0, 0), tj.dot(a, tj.zeros((left[1], 16), E4M3), scale_a=factors))

    with pytest.raises(tj.CompileError, match=message):
        product.compile(poisoned((16, 16)))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("right", [(3, 32, 16), (32, 16)])
def test_a_batch_axis_may_come_first(run, right):
    @tj.kernel
    def product(a, b, c):
        left, total = tj.load(a, (0, 0, 0), (3, 24, 32)), tj.load(c, (0, 0, 0), (3, 24, 16))
        tj.store(c, (0, 0, 0), tj.dot(left, tj.load(b, (0,) * b.ndim, right), total))

    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((3, 24, 32), right))
    c = rng.integers(-3, 4, (3, 24, 16)).astype(np.float32)
    wanted = c + a.astype(np.float32) @ b
    run(product, a, b, c)
    assert_array_equal(c, wanted)
    assert run.ran(run.mma)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [tj.bfloat16, tj.float16], ids=str)
def test_nibbles_take_one_subtraction_and_one_product_a_pair(hopper, dtype):
    @tj.kernel
    def product(x, packed, zeros, scales, y):
        acc = tj.zeros((16, 64))
        for k in range(0, x.shape[1], 64):
            levels = tj.load(packed.view(tj.uint4), (0, k), (64, 64)) - tj.load(zeros.view(tj.uint4), 0, 64)[:, None]
            acc += tj.load(x, (0, k), (16, 64)) @ (levels * tj.load(scales, 0, 64)[:, None]).T
        tj.store(y, (0, 0), acc)

    rng = np.random.default_rng(0)
    packed, zeros = rng.integers(0, 256, (64, 64), np.uint8), rng.integers(0, 256, 32, np.uint8)
    x, scales = rng.integers(-3, 4, (16, 128)).astype(dtype), rng.choice([0.5, 3], 64).astype(dtype)
    y = poisoned((16, 64))
    hopper(product, x, packed, zeros, scales, y)
    levels, points = (np.stack([raw & 15, raw >> 4], -1).reshape(64, -1).astype(float) for raw in (packed, zeros))
    assert_array_equal(y, x.astype(float) @ ((levels - points) * scales[:, None].astype(float)).T)
    assert_clean(hopper.built)
    assert "A from registers" in hopper.built.explain() and not hopper.ran("cvt.rn", "f32")
    assert hopper.ran("sub.rn", "x2") < 1.2 * hopper.ran("mul.rn", "x2")
