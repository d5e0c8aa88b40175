"""Loops whose lengths come from memory are cut into equal shares of all tiles' trips."""

import numpy as np
import pytest
from harness import poisoned

import tmajit as tj

LONGEST = 2**16
IN_SHARES = "split into equal shares"


@tj.kernel
def recurrences(x, starts, stops, y, longest):
    """h = 3 * h + x[t], which does not commute, and how many trips the longest part made."""

    def then(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1], tj.maximum(first[2], second[2])

    for i, column, j in tj.tiles((stops.shape[0], x.shape[1], stops.shape[1]), (1, 32, 1)):

        def trip(t, state):
            return state[0] * 3, state[1] * 3 + tj.load(x[t], column, 32), state[2] + 1

        nothing = tj.full(32, 1, tj.int32), tj.zeros(32, tj.int32), tj.zeros((), tj.int32)
        _, h, trips = tj.fold(trip, nothing, starts[i], tj.minimum(stops[i, j], x.shape[0]), 2, combine=then)
        tj.store(y[i, j], column, h)
        longest[i, j, column // 32] = trips


def stops_for(name):
    rng = np.random.default_rng(0)
    one_long = np.array([[3, 0], [900, -7], [1, 12]])
    many = rng.integers(-2, 9, (45, 3)) + 400 * (rng.random((45, 3)) < 0.02)
    return {"one long": one_long, "many": many, "all empty": np.zeros((2, 2)), "one": np.array([[77]])}[name]


@pytest.mark.sampled
@pytest.mark.parametrize("sms", [1, 3])
@pytest.mark.parametrize("name", ["one long", "many", "all empty", "one"])
def test_parts_are_joined_in_order_and_none_is_longer_than_a_share(run, name, sms):
    stops = stops_for(name).astype(np.int32)
    starts = np.arange(len(stops), dtype=np.int32) % 3
    x = np.random.default_rng(1).integers(-9, 9, (LONGEST, 40), np.int32)
    y, longest = np.full((*stops.shape, 40), -1, np.int32), np.full((*stops.shape, 2), -1, np.int32)
    run(recurrences, x, starts, stops, y, longest, sms=sms)
    assert IN_SHARES in run.built.explain()
    expected = np.zeros_like(y)
    for (i, j), stop in np.ndenumerate(stops):
        for t in range(starts[i], stop, 2):
            expected[i, j] = expected[i, j] * 3 + x[t]
    np.testing.assert_array_equal(y, expected)
    total = sum(len(range(starts[i], stop, 2)) + 1 for (i, _), stop in np.ndenumerate(stops))
    assert 0 <= longest.min() <= longest.max() <= -(-total // (2 * sms))


def test_no_tiles_leave_nothing_to_share(hopper):
    x, empty = np.zeros((LONGEST, 40), np.int32), np.zeros((0, 2), np.int32)
    y = np.full((1, 2, 40), -1, np.int32)
    hopper(recurrences, x, empty[:, 0], empty, y, np.zeros((1, 2, 2), np.int32))
    assert (y == -1).all()


@tj.kernel
def prefix_products(a, b, depths, c):
    for m, n in tj.tiles(c.shape, (64, 64)):
        acc = tj.full((64, 64), 2.0)
        for k in range(0, tj.minimum(depths[m // 64], a.shape[1]), 64):
            acc += tj.load(a, (m, k), (64, 64)) @ tj.load(b, (k, n), (64, 64))
        tj.store(c, (m, n), tj.maximum(acc, 0))


def test_sums_of_dots_in_shares(run):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(tj.bfloat16) for shape in ((180, 8192), (8192, 72)))
    depths, c = np.array([64, 1280, 0], np.int32), poisoned((180, 72))
    run(prefix_products, a, b, depths, c, sms=6)
    assert IN_SHARES in run.built.explain()
    kept = np.where(np.arange(1280) < depths.repeat(64)[:180, None], a[:, :1280].astype(np.float32), 0)
    np.testing.assert_array_equal(c, np.maximum(kept @ b[:1280].astype(np.float32) + 2, 0))


@pytest.mark.parametrize(("depth", "split", "launches"), [(64, None, 1), (8192, 1, 1), (8192, 4, 2)])
def test_a_short_loop_and_a_given_split_are_not_shared(depth, split, launches):
    a, b, c = (tj.TensorSpec(shape, tj.bfloat16) for shape in ((512, depth), (depth, 64), (512, 64)))
    built = prefix_products.compile(a, b, tj.TensorSpec(8, tj.int32), c, schedule=tj.Schedule(split=split))
    assert len(built.launches) == launches
    assert IN_SHARES not in built.explain()
