"""Small tiles and scalars that a loop combines with its dot's result on every trip."""

import numpy as np
import pytest
from harness import assert_clean, poisoned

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
