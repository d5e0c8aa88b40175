"""Loops whose lengths come from memory are cut into equal shares of all tiles' trips."""

import numpy as np
import pytest
from harness import poisoned

import tmajit as tj
from tmajit.passes.split import shares

LONGEST = 2**16
IN_SHARES = "split into equal shares"
WORTH_A_CUT = 25  # trips of `recurrences`, whose records take as many bytes as six of them load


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
    alike = {"many alike": np.full((9, 4), 22), "few alike": np.array([[90, 0], [91, 89]])}
    return {"one long": one_long, "many": many, "all empty": np.zeros((2, 2)), "one": np.array([[77]]), **alike}[name]


def longest_part(run, kernel, stops, sms):
    """Checks the results. Returns the trips of each tile's longest part, and the length of the line."""
    starts = np.arange(len(stops), dtype=np.int32) % 3
    x = np.random.default_rng(1).integers(-9, 9, (LONGEST, 40), np.int32)
    y, longest = np.full((*stops.shape, 40), -1, np.int32), np.full((*stops.shape, 2), -1, np.int32)
    run(kernel, x, starts, stops.astype(np.int32), y, longest, sms=sms)
    assert IN_SHARES in run.built.explain()
    expected = np.zeros_like(y)
    for (i, j), stop in np.ndenumerate(stops.astype(int)):
        for t in range(starts[i], stop, 2):
            expected[i, j] = expected[i, j] * 3 + x[t]
    np.testing.assert_array_equal(y, expected)
    assert longest.min() >= 0
    return longest, sum(len(range(starts[i], stop, 2)) + 1 for (i, _), stop in np.ndenumerate(stops.astype(int)))


@pytest.mark.sampled(4)
@pytest.mark.parametrize("sms", [1, 3])
@pytest.mark.parametrize("name", ["one long", "many", "all empty", "one", "many alike", "few alike"])
def test_parts_are_joined_in_order_and_none_is_longer_than_a_share(run, name, sms):
    longest, total = longest_part(run, recurrences, stops_for(name), sms)
    assert longest.max() <= -(-total // (2 * sms)) + WORTH_A_CUT


@pytest.mark.thorough
def test_tiles_of_one_length_are_not_cut_to_save_a_few_trips(hopper):
    """They outnumber the shares, and do not divide among them."""
    longest, _ = longest_part(hopper, recurrences, np.full((1, 23), 20), sms=1)
    assert hopper.on_gpu or (longest == 10).all()


def test_shares_that_are_left_over_join_nothing(hopper):
    """Five tiles get four shares each, and there are four more."""
    longest, _ = longest_part(hopper, recurrences, np.full((1, 5), 40), sms=3)
    assert hopper.on_gpu or (longest == 5).all()


@pytest.mark.thorough
def test_a_loop_that_is_too_long_to_count_keeps_all_its_trips(hopper, monkeypatch):
    monkeypatch.setattr(shares, "_LONGEST", 40)
    longest, _ = longest_part(hopper, tj.kernel(recurrences.fn), stops_for("one long"), sms=1)
    assert longest.max() > 400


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


@tj.kernel
def column_maxima(x, lengths, y, *, clears=False):
    """With the number of the last row that has each."""

    def later_unless_less(first, second):
        return tj.maximum(first[0], second[0]), tj.where(second[0] < first[0], first[1], second[1])

    for b in tj.tiles(lengths.shape[0], 1):

        def trip(t, state):
            return later_unless_less(state, (tj.load(x[t], (0, 0), (32, 128)), t.astype(tj.int32)))

        nothing = tj.full((32, 128), -100, tj.int32), tj.full((32, 128), -1, tj.int32)
        _, rows = tj.fold(trip, nothing, 0, tj.minimum(lengths[b], x.shape[0]), combine=later_unless_less)
        tj.store(y[b], (0, 0, 0), rows.reshape(4, 8, 128))
        if clears:
            lengths[b] = 0


@pytest.mark.sampled(1)
@pytest.mark.parametrize("clears", [False, True])
def test_a_fold_is_joined_in_bands_and_lengths_that_change_are_not_added_up(run, clears):
    x = np.broadcast_to(np.random.default_rng(0).integers(-9, 9, (600, 1, 128), np.int32), (600, 32, 128))
    x, lengths, y = x + np.arange(32, dtype=np.int32)[:, None] * (x % 3), [3, 30, 1], np.zeros((3, 4, 8, 128), np.int32)
    run(column_maxima, x, np.array(lengths, np.int32), y, clears=clears, sms=1)
    assert (IN_SHARES in run.built.explain()) != clears
    assert clears or "i32[8,128] = load" in run.built.launches[1].ir()
    np.testing.assert_array_equal(y.reshape(3, 32, 128), [n - 1 - x[n - 1 :: -1].argmax(0) for n in lengths])
