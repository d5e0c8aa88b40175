"""Programs that once went wrong, most of them shrunken from generated ones."""

import re

import numpy as np
import pytest
from harness import poisoned
from numpy.testing import assert_array_equal

import tmajit as tj

TUNED = tj.Schedule(plan="tuned")


def integers(shape, dtype, seed=0):
    return np.random.default_rng([seed, *np.atleast_1d(shape)]).integers(-3, 4, shape).astype(dtype)


def product(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


def test_no_producer_warp_falls_behind_on_a_ring_that_one_thread_fills():
    @tj.kernel
    def two_rings(a, b, y, first):
        for k in range(0, 64, 2):
            tj.store(y, (k, 0), tj.load(a, (k, 0), (2, 16)))
        tj.store(y, (64, 0), tj.load(b[first:], (-1, 0), (2, 16)))

    a, b = integers((64, 16), tj.float32), integers((8, 16), tj.float32)
    for seed in range(6):  # it takes an order in which one warp is slow
        y = poisoned((66, 16))
        with tj.simulate(seed=seed):
            two_rings(a, b, y, 3, schedule=tj.Schedule(stages=1))
        assert_array_equal(y, [*a, np.zeros(16), b[3]])


@pytest.mark.parametrize("stages", [1, 2])
def test_no_consumer_warp_falls_behind_while_the_dots_are_skipped(run, stages):
    @tj.kernel
    def one_of_many(a, b, y, chosen):
        acc = tj.zeros((64, 16))
        for k in range(40):
            left, right = tj.load(a, (0, 0), (64, 16)), tj.load(b, (k, 0), (16, 16))
            if k == chosen:
                acc = tj.dot(left, right, acc)
        tj.store(y, (0, 0), acc)

    a, b, y = integers((64, 16), tj.float16), integers((64, 16), tj.float16, 1), poisoned((64, 16))
    run(one_of_many, a, b, y, 39, schedule=tj.Schedule(stages=stages))
    assert_array_equal(y, product(a, b[39:55]))


def test_producer_whose_thread_copies_fold_away(run):
    @tj.kernel
    def nested_views(x, y, which, first):
        rows = x[which][first * 16 :][0:]
        tj.store(y, (0, 0), tj.dot(tj.full((64, 16), 1, x.dtype), tj.load(rows, (0, 0), (64, 16)).T))

    x, y = integers((4, 64, 16), tj.bfloat16), poisoned((64, 64))
    run(nested_views, x, y, 2, 1, schedule=TUNED)
    assert_array_equal(y, np.tile(np.pad(x[2, 16:].astype(np.float32).sum(1), (0, 16)), (64, 1)))


def test_roles_agree_on_a_condition_that_depends_on_rounding(run):
    @tj.kernel
    def gated(x, a, y, level):
        acc = tj.zeros((128, 16))
        total = tj.load(x, 0, 1024).sum()
        if total > level:
            acc = tj.dot(tj.load(a, (0, 0), (128, 16)), tj.load(a, (0, 0), (16, 16)), acc)
        tj.store(y, (0, 0), tj.where(total > level, acc, 16))

    for seed in (4, 6):
        x, y = np.random.default_rng(seed).standard_normal(1024).astype(np.float32), poisoned((128, 16))
        run(gated, x, np.ones((128, 16), np.float16), y, float(x.sum(dtype=np.float64)))
        assert_array_equal(y, 16)


def test_ping_pong_with_a_trip_count_from_a_reduction(hopper):
    @tj.kernel
    def counted_sums(counts, x, y):
        for tile in tj.tiles(y.shape[0], 1):
            total = tj.zeros((16, 32))
            for k in range(tj.load(counts[tile], 0, 256).max()):
                total += tj.load(x[k], (0, 0), (16, 32))
            tj.store(y[tile], (0, 0), total)

    trips = [1, 3, 0, 2, 3]
    counts, x, y = np.zeros((5, 256), np.int32), integers((3, 16, 32), tj.float32), poisoned((5, 16, 32))
    counts[:, 200] = trips
    hopper(counted_sums, counts, x, y, schedule=tj.Schedule(pingpong=True), sms=1)
    assert_array_equal(y, [x[:count].sum(0) for count in trips])
    assert "ping-pong" in hopper.built.explain()


def test_gathered_and_scattered_rows_of_48_bytes(run):
    @tj.kernel
    def reverse(x, y):
        tj.scatter(y, tj.arange(8), 0, tj.gather(x, 7 - tj.arange(8), 0, 24))

    x, y = integers((8, 24), tj.float16), poisoned((8, 24), tj.float16)
    run(reverse, x, y, schedule=TUNED)
    assert_array_equal(y, x[::-1])


def test_thin_dot_that_would_not_fit_once_padded(run):
    @tj.kernel
    def row_times_matrix(a, b, y):
        tj.store(y, (0, 0), tj.dot(tj.load(a, (0, 0), (1, 8)), tj.load(b, (0, 0), (8, 576))))

    a, b, y = integers((1, 8), tj.float16), integers((8, 576), tj.float16), poisoned((1, 576))
    run(row_times_matrix, a, b, y)
    assert_array_equal(y, product(a, b))


def test_lanes_rejoin_after_a_compare_and_swap_loop(run):
    @tj.kernel
    def running_minimum(x, y, first):
        for tile in tj.tiles(y.shape[0], 1):
            tj.store(y[tile], (0, 0), tj.load(x, (0, 0), (24, 16)))
            tj.store(y[tile][first:], (0, 0), tj.full((16, 32), -1.0), reduce="min")

    x, y = integers((12, 16), tj.float32), poisoned((4, 12, 16))
    run(running_minimum, x, y, 4, schedule=TUNED, sms=1)
    assert_array_equal(y, [np.concatenate([x[:4], np.minimum(x[4:], -1)])] * 4)
    assert run.ran("atom.relaxed.gpu.global.cas") and run.ran("bar.warp.sync")


def test_warps_stay_whole_through_contended_swaps_and_slow_divisions(hopper):
    """On a GPU, this parts a warp's lanes before a loop as well as within it."""

    @tj.kernel
    def maxima(a, b, y, tiles):
        for m in tj.tiles(128 * tiles, 128):
            acc = tj.zeros((128, 32))
            for k in range(0, 96, 32):
                acc = tj.dot(tj.load(a, (0, k), (128, 32)), tj.load(b, (k, 0), (32, 32)), acc)
            tj.store(y, (m % 240, 0), acc, reduce="max")
            tj.store(y, (16, 0), tj.floor(acc / 3), reduce="max")

    arguments = integers((128, 96), tj.bfloat16), integers((96, 32), tj.bfloat16)
    y, expected, tiles = np.zeros((240, 24), np.uint16), np.zeros((240, 24), np.uint16), 280 if hopper.on_gpu else 2
    maxima.reference(*arguments, expected, tiles)
    hopper(maxima, *arguments, y, tiles, sms=1)
    assert_array_equal(y, expected)
    assert y.any() and not hopper.ran("activemask")


@pytest.mark.parametrize("at", [5 - 2**63, 2**63 - 5, -(2**32), 2**32])
def test_coordinates_at_the_ends_of_int64_reach_nothing(hopper, at):
    @tj.kernel
    def far_away(x, y, at):
        tj.store(y, 0, tj.load(x, at, 12, fill=7))
        tj.store(x, at, tj.zeros(12))

    x, y = np.ones(64, np.float32), poisoned(12)
    hopper(far_away, x, y, at)
    assert_array_equal(x, 1)
    assert_array_equal(y, 7)


@pytest.mark.parametrize(("dtype", "side"), [(tj.int8, 128), (tj.float16, 64), (tj.float32, 64)])
def test_a_transposing_copy_stays_in_registers(hopper, dtype, side):
    @tj.kernel
    def copy(x, y):
        for at in tj.tiles(y.shape, (side, side)):
            tj.store(y, at, tj.load(x, at, (side, side)))

    x, y = integers((144, 80), dtype), np.full((80, 144), 9, dtype)
    hopper(copy, x.T, y)
    assert_array_equal(y, x.T)
    assert hopper.built.program.shared_bytes == 0
    assert hopper.ran("ld.global") == hopper.ran("ld.global.v") and not hopper.ran("st.global.u")


def test_a_cluster_for_a_tiles_loop_that_does_nothing(hopper):
    @tj.kernel
    def never(y):
        for i in tj.tiles(20, 20):
            if i > 2:
                y[1] = 6

    y = np.zeros(2, np.int32)
    hopper(never, y, schedule=tj.Schedule(cluster=(2,)))
    assert not y.any() and "no cluster" in hopper.built.explain()


def test_a_ring_that_tma_and_threads_share_expects_its_bytes_with_an_arrival(hopper):
    """On a GPU, many small blocks start at once, and the arrivals of cp.async have no copies to wait for."""

    @tj.kernel
    def products(x, w, y, tap, steps):
        for m in tj.tiles(y.shape[0], 12):
            acc = tj.zeros((12, 24), tj.float32)
            for k in range(steps):
                patch = tj.load(tj.im2col(x, (1,))[tap], (0, k % 2 * 32 - 16), (12, 32))
                acc = tj.dot(patch, tj.load(w, (0, 0), (32, 24)), acc)
            tj.store(y, (m, 0), acc)

    tiles = 560 if hopper.on_gpu else 4
    x, w = integers((3, 30, 64), tj.float8_e5m2), integers((32, 24), tj.float8_e5m2)
    expected = 2 * (product(x[0, :12, :16], w[16:]) + product(x[0, :12, 16:48], w))
    for _ in range(50 if hopper.on_gpu else 1):
        y = poisoned((12 * tiles, 24))
        hopper(products, x, w, y, 0, 4, schedule=tj.Schedule(stages=3, cluster=(4,)))
        assert_array_equal(y, np.tile(expected, (tiles, 1)))
    assert hopper.ran("cp.async.mbarrier.arrive.noinc") and hopper.ran("im2col")
    assert not hopper.ran("mbarrier.expect_tx")


@pytest.mark.parametrize("plan", ["plain", "tuned"])
def test_an_operand_that_is_made_through_shared_memory_as_it_is_staged(run, plan):
    @tj.kernel
    def unpacked(y):
        for m in tj.tiles(y.shape[0], 16):
            right = tj.full((32, 12), 0x04030201, tj.int32).view(tj.int8).astype(tj.bfloat16)
            tj.store(y, (m, 0), tj.dot(tj.full((16, 32), 1, tj.bfloat16), right))

    y = poisoned((32, 48))
    run(unpacked, y, schedule=tj.Schedule(plan=plan))
    assert_array_equal(y, np.tile([32, 64, 96, 128], (32, 12)))


@pytest.mark.parametrize("trips", [0, 2])
def test_a_store_waits_for_a_load_whose_dots_never_run(run, trips):
    @tj.kernel
    def in_place(x, w, trips):
        left, peak = tj.load(x, (0, 0), (128, 32)), tj.zeros((128, 32))
        for _ in range(trips):
            peak = tj.maximum(peak, tj.dot(left, tj.load(w, (0, 0), (32, 32))))
        tj.store(x, (0, 0), peak)

    x, w = integers((128, 32), tj.float16), integers((32, 32), tj.float16)
    expected = np.maximum(product(x, w), 0) * (trips > 0)
    run(in_place, x, w, trips)
    assert_array_equal(x, expected)


def test_a_store_between_two_dots_of_one_sum_waits_for_the_load_before_it(run):
    @tj.kernel
    def clear_after_use(x, w, y):
        right = tj.load(w, (0, 0), (32, 32))
        acc = tj.dot(tj.load(x, (0, 0), (128, 32)), right)
        tj.store(x, (0, 0), tj.zeros((128, 32)))
        tj.store(y, (0, 0), tj.dot(tj.load(w, (0, 0), (128, 32)), right, acc))

    x, w, y = integers((128, 32), tj.float16), integers((128, 32), tj.float16, 1), poisoned((128, 32))
    expected = product(x + w, w[:32])
    run(clear_after_use, x, w, y)
    assert_array_equal(y, expected)
    assert not x.any()


def test_a_product_in_place_keeps_its_mma_role():
    @tj.kernel
    def in_place(x, w):
        acc = tj.zeros((128, 64))
        for k in range(0, 64, 32):
            acc = tj.dot(tj.load(x, (0, k), (128, 32)), tj.load(w, (k, 0), (32, 64)), acc)
        tj.store(x, (0, 0), acc)

    x, w = integers((128, 64), tj.float16), integers((64, 64), tj.float16)
    expected = product(x, w)
    with tj.simulate(target="sm_100a"):
        in_place(x, w)
    assert_array_equal(x, expected)
    assert "the MMA role issues it" in in_place.compile(x, w, target="sm_100a").explain()


@pytest.mark.parametrize("cluster", [None, (2, 1)])
def test_one_thread_issues_the_dots_of_a_loop_whose_length_is_a_reduction(run, cluster):
    @tj.kernel
    def up_to_the_longest(lengths, a, b, c):
        for m, n in tj.tiles(c.shape, (128, 32)):
            acc = tj.zeros((128, 32))
            for k in range(0, tj.load(lengths, 0, 64).max(), 16):
                acc = tj.dot(tj.load(a, (m, k), (128, 16)), tj.load(b, (k, n), (16, 32)), acc)
            tj.store(c, (m, n), acc)

    a, b, c = integers((256, 128), tj.float16), integers((128, 64), tj.float16), poisoned((256, 64))
    run(up_to_the_longest, np.arange(96, 32, -1, np.int32), a, b, c, schedule=tj.Schedule(stages=2, cluster=cluster))
    assert_array_equal(c, product(a[:, :96], b[:96]))
    assert run.target != "sm_100a" or "the MMA role issues it" in run.built.explain()


def test_no_block_leaves_before_its_peers_release_a_slot_that_no_dot_read(run):
    @tj.kernel
    def peaks(x, w, y, trips):
        for m in tj.tiles(y.shape[0], 128):
            right, peak = tj.load(w, (0, 0), (64, 64)), tj.zeros((128, 64))
            for _ in range(trips):
                peak = tj.maximum(peak, tj.dot(tj.load(x, (m, 0), (128, 64)), right))
            tj.store(y, (m, 0), peak)

    x, w, y = integers((512, 64), tj.float16), integers((64, 64), tj.float16), poisoned((512, 64))
    run(peaks, x, w, y, 0, schedule=tj.Schedule(cluster=(4,)))
    assert not y.any() and run.ran("multicast")


def test_a_product_goes_straight_into_an_atomic(run):
    @tj.kernel
    def added(a, b, y):
        places = tj.arange(64)[:, None], tj.arange(32)
        tj.atomic(y, places, "add", tj.dot(tj.load(a, (0, 0), (64, 16)), tj.load(b, (0, 0), (16, 32))))

    a, b, y = integers((64, 16), tj.float16), integers((16, 32), tj.float16), np.ones((64, 32), np.float32)
    run(added, a, b, y)
    assert_array_equal(y, 1 + product(a, b))


def test_an_operand_decides_whether_another_is_loaded(run):
    @tj.kernel
    def skipping_zeros(a, b, y):
        first = tj.load(b, (0, 0), (16, 16))
        for m in tj.tiles(y.shape[0], 64):
            left = tj.load(a, (m, 0), (64, 16))
            acc = tj.dot(left, first)
            if (left != 0).any():
                acc = tj.dot(left, tj.load(b, (0, 0), (16, 16), evict="last"), acc)
            tj.store(y, (m, 0), acc)

    a, b, y = integers((384, 16), tj.float16), integers((16, 16), tj.float16), poisoned((384, 16))
    a[128:192] = 0
    run(skipping_zeros, a, b, y, schedule=tj.Schedule(stages=2), sms=1)
    assert_array_equal(y, 2 * product(a, b))


def test_an_operand_of_one_dot_decides_whether_another_runs(run):
    @tj.kernel
    def gated(a, b, y):
        for m in tj.tiles(y.shape[0], 128):
            gate, acc = tj.load(b, (m, 0), (16, 32)), tj.zeros((128, 32))
            for k in range(0, 32, 16):
                left, right = tj.load(a, (m, k), (128, 16)), tj.load(b, (k, 0), (16, 32))
                if (gate != 0).any():
                    acc = tj.dot(left, right, acc)
            tj.store(y, (m, 0), acc + tj.dot(tj.full((128, 16), 1, a.dtype), gate))

    a, b, y = integers((640, 32), tj.float16), integers((640, 32), tj.float16, 1), poisoned((640, 32))
    b[256:384] = 0
    run(gated, a, b, y, schedule=tj.Schedule(stages=2), sms=1)
    gates = b.reshape(5, 128, 32)[:, :16].astype(np.float32)
    expected = product(a, b[:32]).reshape(5, 128, 32) * gates.any((1, 2), keepdims=True) + gates.sum(1, keepdims=True)
    assert_array_equal(y, expected.reshape(640, 32))


def test_a_load_that_the_producer_uses_only_transposed(run):
    @tj.kernel
    def gated(a, b, y):
        left, acc = tj.load(a, (0, 0), (16, 64)), tj.zeros((64, 16))
        for k in range(0, b.shape[0], 16):
            if (left.T > 2).any():
                acc = tj.dot(left.T, tj.load(b, (k, 0), (16, 16)), acc)
        tj.store(y, (0, 0), tj.dot(left.T, tj.full((16, 16), 1, a.dtype), acc))

    a, b, y = integers((16, 64), tj.float16), integers((32, 16), tj.float16), poisoned((64, 16))
    run(gated, a, b, y)
    assert_array_equal(y, product(a.T, b[:16] + b[16:] + 1))


@pytest.mark.parametrize("one", [1.0, -1.0])
def test_a_choice_between_one_and_negative_zero_keeps_the_sign(run, one):
    @tj.kernel
    def chosen(x, y):
        tj.store(y, 0, tj.where(tj.load(x, 0, 32) > 0, one, -0.0))

    x, y = integers(32, tj.float32), poisoned(32)
    run(chosen, x, y)
    assert y.tobytes() == np.where(x > 0, one, -0.0).astype(np.float32).tobytes()
    assert not run.ran("selp.f32")  # only ptxas gets that wrong, so the simulator cannot tell


@pytest.mark.parametrize("split", [None, 2])
def test_a_loop_of_dots_that_stores_nothing(hopper, split):
    @tj.kernel
    def forgetful(a, y, *, BM=tj.auto):
        for m in tj.tiles(a.shape[0], BM):
            acc = tj.zeros((BM, 64))
            for k in range(0, a.shape[1], 64):
                acc += tj.load(a, (m, k), (BM, 64)) @ tj.load(a, (k, 0), (64, 64))

    y = np.ones(4, np.float32)
    hopper(forgetful, integers((64, 4096), tj.float16), y, schedule=tj.Schedule(split=split))
    assert (y == 1).all()


def test_sums_that_trade_places_beside_a_computed_operand(run):
    @tj.kernel
    def alternating(x, w, y):
        for m in tj.tiles(y.shape[0], 64):
            first, second = tj.zeros((64, 8)), tj.zeros((64, 8))
            for k in range(0, x.shape[1], 32):
                rows = tj.load(x, (m, k), (64, 32))
                first = tj.dot(rows, tj.full((32, 8), 1, x.dtype), first)
                second = tj.dot(rows, (tj.load(w, (0, k), (8, 32)) + 1).T, second)
                first, second = second, first
            tj.store(y, (m, 0), first - 2 * second)

    x, w, y = integers((64, 160), tj.float16), integers((8, 160), tj.float16), poisoned((64, 8))
    run(alternating, x, w, y, schedule=tj.Schedule(split=1))
    first = second = 0
    for k in range(0, 160, 32):
        rows = x[:, k : k + 32].astype(np.float32)
        first, second = second + rows @ (w[:, k : k + 32] + 1).T, first + rows.sum(1, keepdims=True)
    assert_array_equal(y, first - 2 * second)
    assert run.target != "sm_90a" or not re.search(r"await dot \d'", run.built.explain())


def test_an_address_from_a_reduction_of_two_tiles_is_computed_ahead(blackwell):
    @tj.kernel
    def kernel(x, y, rows):
        for m in tj.tiles(64, 32):
            tile, start = tj.load(x, (0, m), (32, 32)).astype(tj.int32), tj.full((16, 16), m // 32, tj.int32)
            first, _ = tj.reduce((start, start), 0, lambda p, q: (p[0] | q[0], p[1] ^ q[1]))
            tj.scatter(y[m // 32], tj.load(rows, first.max(0), 32), 0, tile)

    x, y = np.arange(32 * 64, dtype=np.uint16).reshape(32, 64), np.zeros((2, 33, 32), np.int32)
    blackwell(kernel, x, y, np.arange(33))
    assert_array_equal([y[0, :32], y[1, 1:]], [x[:, :32], x[:, 32:]])


def test_a_ring_that_is_multicast_shares_no_slots_with_one_that_is_not(hopper):
    @tj.kernel
    def kernel(own, common, y):
        for m in tj.tiles(y.shape[0], 128):
            doubled, acc = tj.load(own, (m, 0), (128, 64)) * 2, tj.zeros((128, 128))
            for k in range(0, common.shape[0], 128):
                acc += doubled @ tj.load(common, (k, 0), (128, 64)).T
            tj.store(y, (m, 0), acc)

    own, common, y = integers((2048, 64), tj.bfloat16), integers((256, 64), tj.bfloat16), poisoned((2048, 128))
    hopper(kernel, own, common, y, schedule=tj.Schedule(cluster=(2,), split=1), sms=2)
    assert "multicast" in hopper.built.explain() and "common|own" not in hopper.built.explain()
    assert_array_equal(y, 2 * product(own, (common[:128] + common[128:]).T))


def test_a_subtracted_operand_may_have_constant_registers(hopper):
    @tj.kernel
    def kernel(a, b, v, y):
        acc = tj.zeros((64, 16))
        for k in range(0, a.shape[1], 16):
            scores = tj.load(a, (0, k), (64, 16)) @ tj.load(b, (k, 0), (16, 64))
            weights = tj.where(k + tj.arange(64)[:, None] <= k + tj.arange(64), scores, 0) - 3
            acc -= weights.astype(v.dtype) @ tj.load(v, (0, k), (64, 16))
        tj.store(y, (0, 0), acc)

    (a, v), b, y = integers((2, 64, 32), tj.float16), integers((32, 64), tj.float16), poisoned((64, 16))
    hopper(kernel, a, b, v, y, schedule=tj.Schedule(plan="plain"))
    terms = [product(np.triu(product(a[:, k : k + 16], b[k : k + 16])) - 3, v[:, k : k + 16]) for k in (0, 16)]
    assert_array_equal(y, -sum(terms))
    assert "right, 1, 1, -1," in hopper.built.ptx


@pytest.mark.parametrize("forgets", [False, True])
@pytest.mark.parametrize("shape", [(8, 64), (16, 32), (128, 64)])
def test_float64_takes_the_large_instruction_only_in_long_plain_sums(hopper, shape, forgets):
    @tj.kernel
    def kernel(a, b, kept, y):
        acc = tj.zeros(shape, tj.float64)
        for k in range(0, a.shape[1], 8):
            acc = tj.where(tj.load(kept, 0, shape[0])[:, None], acc, 0) if forgets else acc
            acc = tj.dot(tj.load(a, (0, k), (shape[0], 8)), tj.load(b, (0, k), (shape[1], 8)).T, acc)
        tj.store(y, (0, 0), acc)

    a, b, y = integers((shape[0], 24), np.float64), integers((shape[1], 24), np.float64), poisoned(shape, tj.float64)
    kept = np.arange(shape[0]) % 3 > 0
    hopper(kernel, a, b, kept, y, schedule=tj.Schedule(plan="plain"))
    assert_array_equal(y, np.where(kept[:, None] | (not forgets), a @ b.T, a[:, 16:] @ b[:, 16:].T))
    assert bool(hopper.ran("m16n8k8")) == (shape[0] == 128 and not forgets)


def test_an_operand_is_loaded_before_its_partners_view_is_made(hopper):
    @tj.kernel
    def kernel(x, w, y):
        for m in tj.tiles(y.shape[0], 64):
            acc, right = tj.zeros((64, 16)), tj.load(w, (0, 0), (64, 16))
            if m < 128:
                acc += tj.load(x.reshape(-1, 64), (m, 0), (64, 64)) @ right
            tj.store(y, (m, 0), acc)

    x, w, y = integers((2, 64, 64), tj.bfloat16), integers((64, 16), tj.bfloat16), poisoned((128, 16))
    hopper(kernel, x, w, y)
    assert_array_equal(y, product(x.reshape(-1, 64), w))
