"""Operands that are cast up before a dot reach the tensor cores, and the dot keeps its accuracy."""

import numpy as np
import pytest
from accuracy import assert_close, product
from harness import assert_clean, integers, normal, poisoned

import tmajit as tj

F32, BF16, F16 = tj.float32, tj.bfloat16, tj.float16


@tj.kernel
def cast_up(a, w, c, *, wide=F32, scale=1, BM=64, BN=64):
    for m, n in tj.tiles(c.shape, (BM, BN)):
        acc = tj.zeros((BM, BN), wide)
        for k in range(0, a.shape[1], 64):
            rows, weights = tj.load(a, (m, k), (BM, 64)).astype(wide), tj.load(w, (n, k), (BN, 64)).astype(wide)
            acc += (rows if scale == 1 else rows * scale) @ weights.T
        tj.store(c, (m, n), acc)


# The operands' types, and what explain() says that their dot is.
PAIRS = [
    (BF16, BF16, "one on bfloat16"),
    (F16, tj.float8_e5m2, "one on float16"),
    (BF16, tj.uint8, "one on bfloat16"),
    (tj.int8, tj.int8, "one on int8"),
    (BF16, F16, "2 dots of"),
    (F32, BF16, "3 dots of"),
    (tj.int8, F32, "3 dots of"),
    (F32, F16, "5 dots of"),
]


@pytest.mark.sampled
@pytest.mark.parametrize(("left", "right", "form"), PAIRS, ids=str)
def test_the_product_is_as_accurate_as_written(run, left, right, form):
    a, w = (normal((rows, 128), np.float32) * 30 for rows in (72, 40))
    a, w, c = a.astype(left), abs(w).astype(right), poisoned((72, 40))
    run(cast_up, a, w, c)
    assert_close(c, product(a, w.T, 2.0**-21))
    assert form in run.built.explain() and "without tensor cores" not in run.built.explain()


def test_a_long_float32_sum_is_rounded_and_not_truncated(hopper):
    a, w, c = abs(normal((16, 4096))), abs(normal((8, 4096))), poisoned((16, 8))
    hopper(cast_up, a, w, c, BM=16, BN=8)
    assert_close(c, product(a, w.T, 2.0**-21))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("left", "right"), [(F32, BF16), (F32, F16), (BF16, F16)], ids=str)
def test_infinities_and_nan_land_as_written(run, left, right):
    a, w, c = integers((64, 64), left), integers((64, 64), right, seed=1), poisoned((64, 64))
    a[1, 2], a[2, 3], a[3, 4], w[5, 6], w[6, 2], w[7, 8] = np.inf, -np.inf, np.nan, np.inf, -np.inf, np.nan
    if left is F32:
        a[9], a[10, 1:], w[:, 0] = 0, 0, w[:, 0].clip(-1, 1)
        a[10, 0], a.view(np.uint32)[11, 0] = np.finfo(np.float32).max, 0x7F800001  # a NaN by its last bit
    run(cast_up, a, w, c)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(c, (a.astype(np.float64)[:, None] * w.astype(np.float64)).sum(-1))


def test_integers_that_are_cast_up_stay_exact(hopper):
    a, w = (np.random.default_rng(0).integers(-128, 128, (rows, 128), np.int8) for rows in (72, 40))
    c = np.zeros((72, 40), np.int32)
    hopper(cast_up, a, w, c, wide=tj.int32)
    np.testing.assert_array_equal(c, a.astype(np.int32) @ w.astype(np.int32).T)
    assert hopper.ran(hopper.mma, "s8")


def test_a_constant_factor_is_left_to_the_product(hopper):
    a, w, c = normal((72, 128)), normal((40, 128)), poisoned((72, 40))
    hopper(cast_up, a, w, c, scale=0.3)
    assert_close(c, product(a, w.T) * np.float32(0.3))
    assert "one on bfloat16" in hopper.built.explain()


@pytest.mark.parametrize(
    ("result", "trip"), [(BF16, "issue dot 1, await dot 1'"), (F32, "await dot 1, compute")], ids=str
)
def test_only_a_sum_that_is_rounded_to_16_bits_stays_in_the_tensor_cores(result, trip):
    a, c = (tj.TensorSpec((4096, 4096), dtype) for dtype in (BF16, result))
    built = cast_up.compile(a, a, c, BM=128, BN=256, target="sm_90a")
    assert trip in built.explain()
    assert_clean(built)


@tj.kernel
def dequantized(a, w, scales, c, *, axis):
    for m in tj.tiles(c.shape[0], 64):
        steps = tj.load(scales, 0, 64)
        weights = tj.load(w, (0, 0), (64, 64)).astype(F32) * (steps[:, None] if axis == 0 else steps)
        tj.store(c, (m, 0), tj.load(a, (m, 0), (64, 64)).astype(F32) @ weights.T)


@pytest.mark.parametrize(("axis", "form"), [(0, "one on bfloat16"), (1, "3 dots of")])
def test_a_scale_is_left_to_the_product_unless_it_changes_along_k(hopper, axis, form):
    a, w, c = integers((64, 64), BF16), integers((64, 64), tj.int8, seed=1), poisoned((64, 64))
    scales = -np.arange(64, dtype=np.float32)
    scales[5] = np.inf if axis == 0 else 5
    hopper(dequantized, a, w, scales, c, axis=axis)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(c, a.astype(np.float32) @ (w * np.expand_dims(scales, 1 - axis)).T)
    assert form in hopper.built.explain() and not np.signbit(c[c == 0]).any()


@tj.kernel
def by_rows(a, w, scales, c, *, constant=None):
    rows = tj.load(a, (0, 0), (16, 16)).astype(F32)
    if scales is not None or constant is not None:
        rows *= tj.load(scales, 0, 16)[:, None] if constant is None else constant
    tj.store(c, (0, 0), rows @ tj.load(w, (0, 0), (16, 16)).astype(F32))


def check_by_rows(run, a, w, scales=None, constant=None):
    c = poisoned((16, 16))
    run(by_rows, a, w, scales, c, constant=constant)
    with np.errstate(all="ignore"):
        rows = a.astype(F32) * np.float32((constant or 1) if scales is None else scales[:, None])
        expected = (rows.astype(np.float64)[:, :, None] * w.astype(np.float64)).sum(1).astype(F32)
    # Tensor cores align a subnormal's terms as if it were the least normal number, and cut off what lies far below.
    largest = float(np.abs(w[np.isfinite(w)]).max()) if a.dtype == F32 else 0
    np.testing.assert_allclose(c, expected, rtol=2.0**-21, atol=2.0**-146 + 2.0**-150 * largest)
    assert "cast up from narrower" in run.built.explain() or (w.dtype, constant) == (F32, -np.inf)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("left", "right"), [(BF16, BF16), (F16, F16), (tj.int8, tj.int8), (F16, F32)], ids=str)
def test_an_infinite_scale_lands_as_written(run, left, right):
    a, w = np.ones((16, 16), left), np.full((16, 16), 3, right)
    a[2, 0], w[:, 1], w[0, 2] = 0, -3, -3
    scales = np.resize(np.array([np.inf, -np.inf, np.inf, np.nan, 0, -0.3, 2.0**-140, 2.0**100], F32), 16)
    check_by_rows(run, a, w, scales)
    check_by_rows(run, a, w, constant=-np.inf)


@pytest.mark.parametrize(("size", "scale"), [(1e25, 1e-30), (1e-25, 1e30)])
def test_a_product_need_not_fit_without_its_scale(hopper, size, scale):
    a = np.full((16, 16), size, BF16)
    check_by_rows(hopper, a, a, np.array([scale, 0] * 8, F32))
    check_by_rows(hopper, a, a, constant=scale)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("right", [BF16, F16], ids=str)
def test_a_float32_of_any_size_keeps_its_bits(run, right):
    a = np.diag(np.float32(4 / 3) * np.exp2([-149, -140, -134, -130, -126, -120, -112, 0, 100, 127] + [-135] * 6))
    w = np.diag([2.0**15] * 9 + [1] * 7) + 0.5
    w[:, 15] = np.inf
    check_by_rows(run, a.astype(F32), w.astype(right))
    check_by_rows(run, np.full((16, 16), -(2.0**-145), F32), w.astype(right))


def test_a_split_of_one_keeps_the_multiply_adds():
    a = tj.TensorSpec((64, 64), BF16)
    assert "without tensor cores" in cast_up.compile(a, a, a, schedule=tj.Schedule(split=1)).explain()
