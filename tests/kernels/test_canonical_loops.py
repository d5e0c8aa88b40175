"""Habits from other tile languages and from scalar code cost a loop of dots neither its ring nor its registers."""

import re

import numpy as np
import pytest
from harness import BY_WARPS, assert_clean, integers, poisoned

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


@tj.kernel
def sparse(a, w, c, mask, *, test, nested=False, BM=64, BN=64):
    for m, n in tj.tiles(c.shape, (BM, BN)):
        acc = tj.full((BM, BN), 5.0)
        for k in range(0, a.shape[1], 64):
            if nested and k == 64:
                continue
            if test(mask[m // BM], k // 64):
                acc += tj.load(a, (m, k), (BM, 64)) @ tj.load(w, (n, k), (BN, 64)).T
        tj.store(c, (m, n), acc)


SPARSE = {
    "from memory": {"test": lambda row, j: row[j] != 0},
    "two entries": {"test": lambda row, j: row[j] > row[0]},
    "by the index": {"test": lambda row, j: j % 3 != 1},
    "after a continue": {"test": lambda row, j: row[j] != 0, "nested": True},
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", SPARSE)
def test_dots_under_a_test_that_is_no_range(run, name):
    mask = np.array([[0, 0, 0, 0, 0], [1, 1, 1, 1, 1], [0, 1, 0, 0, 1], [1, 0, 2, 1, 0], [0, 0, 0, 0, 3]], np.int32)
    a, w, c = integers((320, 296), tj.bfloat16), integers((40, 296), tj.bfloat16), poisoned((320, 40))
    run(sparse, a, w, c, mask, sms=2, **SPARSE[name])
    skipped = 1 if "nested" in SPARSE[name] else None
    kept = np.array([[SPARSE[name]["test"](row, j) and j != skipped for j in range(5)] for row in mask])
    np.testing.assert_array_equal(c, 5 + product(a * kept.repeat(64, 0).repeat(64, 1)[:, :296], w))


@pytest.mark.parametrize("name", ["from memory", "after a continue"])
def test_the_next_trip_that_passes_is_sought_while_the_dots_run(name):
    built = sparse.compile(SQUARE, SQUARE, SQUARE, tj.TensorSpec((32, 64), tj.int32), BM=128, BN=256, **SPARSE[name])
    assert "each trip: issue dot 1, compute, await dot 1'" in built.explain()
    assert_clean(built)


@tj.kernel
def rescaled(a, w, c, scales, depth, *, update, BM=64, BN=64):
    for m, n in tj.tiles(c.shape, (BM, BN)):
        acc = tj.full((BM, BN), 5.0)
        for k in range(0, depth, 64):
            first, last = (tj.load(scales[i, k // 64], m, BM)[:, None] for i in (0, 1))
            acc = update(acc, tj.load(a, (m, k), (BM, 64)) @ tj.load(w, (n, k), (BN, 64)).T, first, last)
        tj.store(c, (m, n), acc)


CHANGING_SCALES = {
    "sum divided": lambda acc, p, first, last: (acc * first + p) / last,
    "sum multiplied": lambda acc, p, first, last: last * (p + acc * first),
    "product divided": lambda acc, p, first, last: acc * first + p / last,
}


def check_rescaled(run, update, scales, depth, **tile):
    a, w = (abs(each) for each in operands())
    c = poisoned((72, 40))
    run(rescaled, a, w, c, scales, depth, update=update, **tile)
    expected = np.full(c.shape, 5, np.float32)
    with np.errstate(all="ignore"):
        for k in range(0, depth, 64):
            expected = update(expected, product(a[:, k : k + 64], w[:, k : k + 64]), *scales[:, k // 64, :, None])
    np.testing.assert_allclose(c, expected, rtol=2.0**-20, atol=2.0**-140)


@pytest.mark.sampled
@pytest.mark.parametrize("name", CHANGING_SCALES)
def test_scales_of_any_size_that_change_on_each_trip(run, name):
    scales = np.random.default_rng(0).uniform(0.5, 2, (2, 3, 72)).astype(np.float32)
    odd = [0, -0.0, np.inf, np.nan, 2.0**-140, 2.0**-110, 2.0**110, 3e38]
    scales[0, 1, :8] = scales[1, 1, 8:16] = scales[1, 2, 16:24] = scales[1, 0, 24:32] = scales[0, 1, 24:32] = odd
    for depth in (192, 0):
        check_rescaled(run, CHANGING_SCALES[name], scales, depth)


def test_a_product_with_no_room_beside_its_sum_is_cut(run):
    scales = np.random.default_rng(0).uniform(0.5, 2, (2, 3, 72)).astype(np.float32)
    a, w, c = *(integers((rows, 192), tj.bfloat16) for rows in (72, 200)), poisoned((72, 200))
    run(rescaled, a, w, c, np.round(scales), 192, update=lambda acc, p, first, _: acc + p * first, BM=128, BN=256)
    np.testing.assert_array_equal(c, 5 + product(a * np.round(scales[0]).T.repeat(64, 1), w))
    if run.target not in BY_WARPS:
        assert "the dot is cut into 2" in run.built.explain()
        assert_clean(run.built)


@tj.kernel
def floored(a, w, c, divisor):
    for m in tj.tiles(c.shape[0], 64):
        acc = tj.zeros((64, 40))
        for k in range(0, a.shape[1], 64):
            acc += tj.floor(tj.load(a, (m, k), (64, 64)) @ tj.load(w, (0, k), (40, 64)).T / divisor)
        tj.store(c, (m, 0), acc)


def test_a_quotient_whose_last_bit_matters_is_exact(hopper):
    (a, w), c = operands(64), poisoned((72, 40))
    hopper(floored, a, w, c, 41.0)
    np.testing.assert_array_equal(c, product(a, w) // 41)
    assert "fast_rcp" not in hopper.built.ir("reciprocals")


@tj.kernel
def activated(a, w, c, *, activation):
    for m in tj.tiles(c.shape[0], 64):
        acc = tj.zeros((64, 40))
        for k in range(0, a.shape[1], 64):
            acc += activation(tj.load(a, (m, k), (64, 64)) @ tj.load(w, (0, k), (40, 64)).T, tj.exp)
        tj.store(c, (m, 0), acc)


QUOTIENTS = {
    "silu": lambda s, exp: s / (1 + exp(-s)),
    "tiny divisors": lambda s, exp: s * 2.0**-100 / (s * s * 2.0**-140),
    "huge divisors": lambda s, exp: s * 2.0**100 / (abs(s) * 2.0**121),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", QUOTIENTS)
def test_scores_that_divide_each_other(run, name):
    (a, w), c = operands(128), poisoned((72, 40))
    a[:, 64:], w[:, 64:] = a[:, :64], w[:, :64]
    run(activated, a, w, c, activation=QUOTIENTS[name])
    with np.errstate(all="ignore"):
        expected = 2 * QUOTIENTS[name](product(a[:, :64], w[:, :64]), np.exp)
    np.testing.assert_allclose(c, expected, rtol=2.0**-16 if name == "silu" else 2.0**-21)
    assert "fast_rcp" in run.built.ir("reciprocals")


@tj.kernel
def distances(x, y, c):
    for m, n in tj.tiles(c.shape, (128, 128)):
        acc, left, right = tj.zeros((128, 128)), tj.zeros(128), tj.zeros(128)
        for k in range(0, x.shape[1], 64):
            rows, others = tj.load(x, (m, k), (128, 64)), tj.load(y, (n, k), (128, 64))
            acc += rows @ others.T
            left += (rows.astype(tj.float32) ** 2).sum(1)
            right += (others.astype(tj.float32) ** 2).sum(1)
        tj.store(c, (m, n), left[:, None] + right - 2 * acc)


def test_running_sums_beside_a_dot_change_their_layout_after_the_loop(hopper):
    (x, y), c = operands(), poisoned((72, 40))
    hopper(distances, x, y, c, schedule=tj.Schedule(split=1))
    np.testing.assert_array_equal(c, ((x.astype(np.float32)[:, None] - y.astype(np.float32)) ** 2).sum(-1))
    assert hopper.built.ir("lane_sums").count(" lane_sum(") == 2


@tj.kernel
def in_stretches(a, w, c, *, nested):
    def summed(start, stop):
        part = tj.zeros((128, 256))
        for k in range(start, stop, 64):
            part += tj.load(a, (0, k), (128, 64)) @ tj.load(w, (0, k), (256, 64)).T
        return part

    acc = summed(0, 128)
    if nested:
        for start in range(128, a.shape[1], 128):
            acc += summed(start, start + 128)
    else:
        acc = summed(128, a.shape[1]) + acc
    tj.store(c, (0, 0), acc)


@pytest.mark.parametrize("nested", [False, True])
def test_the_sums_of_several_loops_share_an_accumulator(hopper, nested):
    (a, w), c = operands(328), poisoned((72, 40))
    hopper(in_stretches, a, w, c, nested=nested)
    np.testing.assert_array_equal(c, product(a, w))
    assert_clean(hopper.built)


def test_a_split_of_one_keeps_them_apart_as_smaller_tiles_would():
    with pytest.warns(tj.PerformanceWarning, match="spills"):
        built = in_stretches.compile(*[SQUARE] * 3, nested=False, schedule=tj.Schedule(split=1), target="sm_90a")
    assert built.ir("chain_sums") == built.ir("accumulate")


@tj.kernel
def with_column_sums(a, w, c, sums):
    acc, totals = tj.zeros((128, 64)), tj.zeros(128)
    for k in range(0, a.shape[0], 64):
        rows = tj.load(a, (k, 0), (64, 128))
        acc += rows.T @ tj.load(w, (k, 0), (64, 64))
        totals += rows.astype(tj.float32).sum(0)
    tj.store(c, (0, 0), acc)
    tj.store(sums, 0, totals)


def test_warps_join_their_parts_of_a_running_sum_after_the_loop(run):
    (a, w), c, sums = (np.ascontiguousarray(x.T) for x in operands()), poisoned((72, 40)), poisoned(72)
    run(with_column_sums, a, w, c, sums)
    np.testing.assert_array_equal(c, product(a.T, w.T))
    np.testing.assert_array_equal(sums, a.astype(np.float32).sum(0))
    assert run.built.ir("warp_sums") != run.built.ir("layout")


@tj.kernel
def by_indices(a, w, c, *, step=(1, 1), BM=64, BN=64):
    for m, n in tj.tiles(c.shape, (BM, BN)):
        rows, columns, depths, acc = m + tj.arange(BM), n + tj.arange(BN), tj.arange(64), tj.zeros((BM, BN))
        for k in range(0, a.shape[1], 64):
            left = tj.take(a, (rows[:, None] * step[0], depths[None, :] * step[1]))
            acc += left @ tj.take(w, (columns, tj.arange(64)[:, None] + k))
            depths += 64
        tj.put(c, (rows[:, None], columns), acc)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("step", "read"), [((1, 1), "load"), ((2, 1), "gather"), ((1, 2), "take")])
def test_indices_that_count_through_a_block_are_its_load_or_store(run, step, read):
    (a, w), c = operands(), poisoned((72, 40))
    run(by_indices, a, w, c, step=step)
    np.testing.assert_array_equal(c, product(np.pad(a, 200)[200 :: step[0], 200 :: step[1]][:72, :200], w))
    assert set(re.findall(r"(load|gather|take|put)\(", run.built.ir("block_accesses"))) == {"load", read}
    assert_pipelined(by_indices)
