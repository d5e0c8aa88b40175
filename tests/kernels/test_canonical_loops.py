"""Habits from other tile languages and from scalar code cost a loop of dots neither its ring nor its registers."""

import numpy as np
import pytest
from harness import assert_clean, poisoned

import tmajit as tj

SQUARE = tj.TensorSpec((4096, 4096), tj.bfloat16)
STEADY = "each trip: issue dot 1, await dot 1', release a+w'"


def operands(depth=200):
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, (rows, depth)).astype(tj.bfloat16) for rows in (72, 40)]


def product(a, w):
    return a.astype(np.float32) @ w.astype(np.float32).T


def assert_pipelined(kernel, *more, **constants):
    schedule = tj.Schedule(cluster=(1, 1))
    built = kernel.compile(SQUARE, SQUARE, SQUARE, *more, BM=128, BN=256, schedule=schedule, **constants)
    assert STEADY in built.explain()
    assert_clean(built)


@tj.kernel
def scaled(a, w, c, alpha, depth, *, update, BM=64, BN=64):
    for m, n in tj.tiles(c.shape, (BM, BN)):
        acc, columns = tj.full((BM, BN), 5.0), (n + tj.arange(BN)).astype(tj.float32)
        for k in range(0, depth, 64):
            acc = update(acc, tj.load(a, (m, k), (BM, 64)) @ tj.load(w, (n, k), (BN, 64)).T, alpha, columns, k)
        tj.store(c, (m, n), acc)


FIXED_FACTORS = {
    "scalar": lambda acc, p, alpha, columns, k: acc + alpha * p,
    "subtracted quotient": lambda acc, p, alpha, columns, k: acc - p / alpha,
    "two factors": lambda acc, p, alpha, columns, k: p * columns * 0.5 + acc,
}
OTHER_UPDATES = {
    "changing factor": lambda acc, p, alpha, columns, k: acc + p * k,
    "sum subtracted": lambda acc, p, alpha, columns, k: p * alpha - acc,
    "square": lambda acc, p, alpha, columns, k: acc + p * p,
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", FIXED_FACTORS | OTHER_UPDATES)
def test_a_sum_of_scaled_products(run, name):
    (a, w), c, update = operands(), poisoned((72, 40), np.float32), (FIXED_FACTORS | OTHER_UPDATES)[name]
    run(scaled, a, w, c, 4.0, 200, update=update)
    expected = 5
    for k in range(0, 200, 64):
        expected = update(expected, product(a[:, k : k + 64], w[:, k : k + 64]), 4, np.arange(40), k)
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("name", FIXED_FACTORS)
def test_a_fixed_factor_leaves_the_loop(name):
    assert_pipelined(scaled, 4.0, 4096, update=FIXED_FACTORS[name])


@pytest.mark.parametrize(("name", "alpha"), [("scalar", np.inf), ("subtracted quotient", 0.0)])
def test_a_factor_does_nothing_to_a_sum_of_no_trips(hopper, name, alpha):
    c = poisoned((72, 40), np.float32)
    hopper(scaled, *operands(), c, alpha, 0, update=FIXED_FACTORS[name])
    assert (c == 5).all()


@tj.kernel
def masked(a, w, c, first, last, *, mask, BM=64, BN=64):
    for m, n in tj.tiles(c.shape, (BM, BN)):
        acc, rows = tj.zeros((BM, BN)), (m + tj.arange(BM))[:, None]
        for k in range(0, a.shape[1], 64):
            kept = mask(rows, (k + tj.arange(64))[None, :], first, last)
            acc += tj.where(kept, tj.load(a, (m, k), (BM, 64)), 0) @ tj.load(w, (n, k), (BN, 64)).T
        tj.store(c, (m, n), acc)


BOUNDS = {
    "end": lambda i, j, first, last: j < last,
    "range": lambda i, j, first, last: (j >= first) & ~(j > last),
    "both axes": lambda i, j, first, last: (i + 1 > first) & (j - 2 <= last),
}
OTHER_MASKS = {
    "diagonal": lambda i, j, first, last: j <= i + first,
    "outside": lambda i, j, first, last: (j < first) | (j > last),
    "doubled": lambda i, j, first, last: 2 * j < last,
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", BOUNDS | OTHER_MASKS)
def test_a_masked_operand(run, name):
    (a, w), c, mask = operands(), poisoned((72, 40), np.float32), (BOUNDS | OTHER_MASKS)[name]
    for first, last in [(3, 131), (-5, 1001), (71, 9), (7, -9)]:
        run(masked, a, w, c, first, last, mask=mask)
        kept = mask(np.arange(72)[:, None], np.arange(200), first, last)
        np.testing.assert_array_equal(c, product(np.where(kept, a, 0), w))


@pytest.mark.parametrize("name", BOUNDS)
def test_a_mask_of_bounds_clips_the_load(name):
    assert_pipelined(masked, 3, 1001, mask=BOUNDS[name])


@tj.kernel
def fetching_ahead(a, w, c, *, ahead=64, BM=64, BN=64):
    for m, n in tj.tiles(c.shape, (BM, BN)):
        acc, rows, weights = tj.zeros((BM, BN)), tj.load(a, (m, 0), (BM, 64)), tj.load(w, (n, 0), (BN, 64))
        for k in range(0, a.shape[1], 64):
            following = tj.load(a, (m, k + ahead), (BM, 64)), tj.load(w, (n, k + ahead), (BN, 64))
            acc += rows @ weights.T
            rows, weights = following
        tj.store(c, (m, n), acc)


@pytest.mark.sampled
@pytest.mark.parametrize("ahead", [64, 32])
def test_operands_that_are_fetched_a_trip_ahead(run, ahead):
    (a, w), c = operands(), poisoned((72, 40), np.float32)
    run(fetching_ahead, a, w, c, ahead=ahead)
    starts = [0, *range(ahead, 192 + ahead, 64)]
    np.testing.assert_array_equal(c, sum(product(a[:, k : k + 64], w[:, k : k + 64]) for k in starts))


def test_fetching_ahead_is_left_to_the_ring():
    assert_pipelined(fetching_ahead)
