"""Small tiles and scalars that a loop combines with its dot's result on every trip."""

import numpy as np
import pytest
from accuracy import assert_close, exact
from harness import assert_clean, integers, normal, poisoned

import tmajit as tj


@tj.kernel
def scaled(a, b, rows, factors, c, *, early=False, tile=(64, 32, 32)):
    BM, BN, BK = tile
    for m in tj.tiles(c.shape[0], BM):
        total = tj.zeros((BM, BN))
        for k in range(0, a.shape[1], BK):
            left, right = tj.load(a, (m, k), (BM, BK)), tj.load(b, (k, 0), (BK, BN))
            if early:
                scale = tj.load(rows[k // BK], m, BM) * factors[k // BK]
                total += tj.dot(left, right) * scale[:, None]
            else:
                total += tj.dot(left, right) * tj.load(rows[k // BK], m, BM)[:, None] * factors[k // BK]
        tj.store(c, (m, 0), total)


def check(run, height, steps=5, tile=(64, 32, 32), **options):
    rng, (_, width, depth) = np.random.default_rng(0), tile
    length = steps * depth
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((height, length), (length, width)))
    rows, factors = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((steps, height), steps))
    c = poisoned((height, width))
    run(scaled, a, b, rows, factors, c, tile=tile, sms=1, **options)
    np.testing.assert_array_equal(c, (a * (rows.T * factors).repeat(depth, 1)) @ b.astype(np.float32))
    return run.built.explain()


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("schedule", [{"stages": 1}, {"stages": 2, "cluster": (2,)}, {"pingpong": True}], ids=str)
def test_scales_arrive_through_a_ring(hopper, early, schedule):
    height = 64 * (280 if hopper.on_gpu else 3) - 4
    explanation = check(hopper, height, early=early, schedule=tj.Schedule(strict=True, **schedule))
    assert "load of rows: TMA" in explanation
    assert_clean(hopper.built)


def test_scales_off_16_bytes_are_no_reason_to_refuse_a_strict_schedule(run):
    assert "load of rows: TMA" not in check(run, 131, schedule=tj.Schedule(strict=True))


def test_scales_leave_the_operands_the_stages_that_a_schedule_asks_for(hopper):
    explanation = check(hopper, 128, steps=2, tile=(128, 64, 32), schedule=tj.Schedule(stages=17))
    assert "channel a+b+rows: 17 stages" in explanation


PAIRED = "two trips are made one"


@tj.kernel
def from_a_step(a, b, scales, c, first):
    for m in tj.tiles(c.shape[0], 128):
        total, last = tj.zeros((128, 32)), tj.zeros((128, 32))
        for step in range(first, scales.shape[1]):
            product = tj.load(a, (m, 16 * step), (128, 16)) @ tj.load(b, (16 * step, 0), (16, 32))
            total, last = total + product * tj.load(scales[:, step], m, 128)[:, None], total
        tj.store(c, (m, 0), total + 1000 * last)


@pytest.mark.parametrize("first", [2, *(pytest.param(x, marks=pytest.mark.thorough) for x in (-1, 3, 5, 6, 7, 9))])
def test_paired_trips_are_each_made_once_in_order(hopper, first):
    rng = np.random.default_rng(0)
    a, b, scales = (rng.integers(-2, 3, shape).astype(np.float32) for shape in ((300, 112), (112, 32), (300, 7)))
    c = poisoned((300, 32))
    hopper(from_a_step, a.astype(np.float16), b.astype(np.float16), scales, c, first, sms=1)
    weights = (np.arange(7) >= first) * np.where(np.arange(7) < 6, 1001, 1)
    np.testing.assert_array_equal(c, (a * (scales * weights).repeat(16, 1)) @ b)
    explanation = hopper.built.explain()
    assert PAIRED in explanation and "take turns" in explanation and "channel a+b+scales" in explanation


@pytest.mark.thorough
@pytest.mark.parametrize(("tile", "stages"), [((128, 192, 32), None), ((128, 32, 32), 3), ((64, 32, 32), None)])
def test_trips_stay_single_without_the_registers_the_stages_or_a_second_warpgroup(hopper, tile, stages):
    assert PAIRED not in check(hopper, 128, tile=tile, schedule=tj.Schedule(stages=stages))


@pytest.mark.thorough
@pytest.mark.parametrize("rows", [slice(None, 300), slice(None, None, -2), slice(40, 200)], ids=str)
def test_a_column_of_scales_may_have_any_stride_and_end_early(run, rows):
    rng = np.random.default_rng(0)
    a, b, scales = (rng.integers(-2, 3, shape).astype(np.float32) for shape in ((300, 48), (48, 32), (600, 3)))
    c, padded = poisoned((300, 32)), np.zeros((300, 3))
    run(from_a_step, a.astype(np.float16), b.astype(np.float16), scales[rows], c, 0)
    padded[: len(scales[rows])] = scales[rows]
    np.testing.assert_array_equal(c, (a * (padded * [1001, 1001, 1]).repeat(16, 1)) @ b)


@tj.kernel
def unrolled(a, b, scales, c, *, steps=1, width=128):
    total = tj.zeros((128, width))
    for first in range(0, scales.shape[1], steps):
        for more in tj.unroll(steps):
            step = first + more
            product = tj.load(a, (0, 32 * step), (128, 32)) @ tj.load(b, (0, 32 * step), (width, 32)).T
            total += product * tj.load(scales[:, step], 0, 128)[:, None] * scales[0, step]
    tj.store(c, (0, 0), total)


def test_a_loop_that_is_unrolled_by_hand_adds_each_product_as_it_comes(hopper):
    a, b = (integers((128, 256), tj.float8_e4m3fn, seed) for seed in (0, 1))
    scales, c = integers((128, 8), np.float32), poisoned((128, 128))
    hopper(unrolled, a, b, scales, c, steps=4)
    np.testing.assert_array_equal(c, (a.astype(np.float32) * (scales * scales[0]).repeat(32, 1)) @ b.T.astype(float))
    assert_clean(hopper.built)


def test_with_a_split_of_one_the_scales_of_other_rows_change_no_bit(hopper):
    """Those past the end are 0, so the warp cannot join its scales."""
    a, b, scales = normal((16, 64)), normal((32, 64)), normal((16, 2), np.float32)
    results = [poisoned((rows, 32)) for rows in (16, 1)]
    for c in results:
        hopper(unrolled, a[: len(c)], b, scales[: len(c)], c, width=32, schedule=tj.Schedule(split=1))
    np.testing.assert_array_equal(results[0][:1], results[1])
    np.testing.assert_allclose(c, (a[:1] * (scales[:1] ** 2).repeat(32, 1)) @ b.T.astype(float), atol=1e-4)


@tj.kernel
def sums_of_exponentials(a, b, tops, sums):
    top, total = tj.load(tops, 0, 64)[:, None], tj.zeros((64, 64))
    for n in range(0, b.shape[0], 64):
        total += tj.exp(tj.load(a, (0, 0), (64, 32)) @ tj.load(b, (n, 0), (64, 32)).T * 0.3 - top)
    tj.store(sums, (0, 0), total)


@pytest.mark.parametrize("neighbour", [1e4, np.inf])
def test_with_a_split_of_one_a_huge_shift_changes_no_bit_of_other_rows(hopper, neighbour):
    a, b, tops = normal((64, 32)), normal((128, 32), seed=1), 5 + normal(64, np.float32)
    usual, beside_huge = poisoned((64, 64)), poisoned((64, 64))
    hopper(sums_of_exponentials, a, b, tops, usual, schedule=tj.Schedule(split=1))
    first, second = (np.exp((exact(a) @ half.T) * 0.3 - tops[:, None]) for half in (b[:64], b[64:]))
    assert_close(usual, first + second)
    tops[0] = neighbour
    hopper(sums_of_exponentials, a, b, tops, beside_huge, schedule=tj.Schedule(split=1))
    np.testing.assert_array_equal(beside_huge[1:], usual[1:])
    assert not beside_huge[0].any()
