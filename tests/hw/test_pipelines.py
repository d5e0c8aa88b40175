"""Roles, channels, buffers and tensor cores, written by hand and checked against numpy."""

import numpy as np
import pytest
from accuracy import assert_close, exact
from harness import assert_clean, normal, poisoned
from hw_matmul import hw_matmul

import tmajit as tj
from tmajit import hw

pytestmark = pytest.mark.sampled


@tj.kernel
def ring_copy(x, y, *, width, stages, by="warp", fenced=True):
    hw.grid(1)
    source, ring = hw.tensor_map(x, width), hw.channel(stages)
    tiles = ring.shared(width, x.dtype)
    with hw.role(1), hw.elected():
        for i in range(0, x.shape[0], width):
            slot = ring.acquire()
            hw.tma_load(source, tiles[slot], ring.barrier(slot), i)
            ring.publish(slot, source.nbytes)
    with hw.role(2):
        for i in range(0, x.shape[0], width):
            slot = ring.wait()
            tj.store(y, i, tiles[slot].load())
            if fenced:
                hw.fence_proxy()
            if by == "thread":
                hw.sync()
            ring.release(slot, by=by)


@pytest.mark.parametrize(
    ("width", "stages", "by"), [(4, 3, "warp"), (8, 1, "threads"), (8, 4, "thread"), (16, 2, "warp")]
)
def test_tiny_tiles_in_a_ring(run, width, stages, by):
    x, y = normal(128, tj.float32), poisoned(128)
    run(ring_copy, x, y, width=width, stages=stages, by=by)
    np.testing.assert_array_equal(y, x)


@pytest.mark.parametrize("by", ["threads", "warp"])
def test_a_channel_from_threads_to_two_consumers(hopper, by):
    @tj.kernel
    def fan_out(x, y):
        hw.grid(1)
        ring = hw.channel(2)
        tiles = ring.shared(96, tj.float32)
        with hw.role(3):
            for row in range(x.shape[0]):
                slot = ring.acquire()
                tiles[slot].store(tj.load(x[row], 0, 96) * 2)
                ring.publish(slot, by=by)
        for power, warps in ((1, 1), (2, 4)):
            with hw.role(warps):
                for row in range(x.shape[0]):
                    slot = ring.wait()
                    y[power - 1, row] = (tiles[slot].load() ** power).sum()
                    ring.release(slot)

    x, y = normal((5, 96), tj.float32), poisoned((2, 5))
    hopper(fan_out, x, y)
    assert_close(y[0], (2 * exact(x)).sum(1))
    assert_close(y[1], (4 * exact(x) ** 2).sum(1))


@tj.kernel
def count_up(y, steps, *, fence):
    hw.grid(1)
    counts = hw.shared((64, 64), tj.float32)
    counts.store(0)
    for _ in range(steps):
        hw.sync()
        counts.store(counts.load() + 1)
        if fence == "in the loop":
            hw.fence_proxy()
    if fence == "after the loop":
        hw.fence_proxy()
    hw.sync()
    with hw.elected():
        hw.tma_store(hw.tensor_map(y, (64, 64)), counts, (0, 0))
        hw.tma_commit()
        hw.tma_wait()


@pytest.mark.parametrize("steps", [0, 3])
def test_a_fence_on_every_path(hopper, steps):
    y = poisoned((64, 64))
    hopper(count_up, y, steps, fence="after the loop")
    np.testing.assert_array_equal(y, np.full((64, 64), steps))


@pytest.mark.parametrize(("steps", "fence"), [(3, None), (0, "in the loop")])
def test_a_missing_fence_is_a_race_that_names_the_buffer(steps, fence):
    with tj.simulate(), pytest.raises(tj.RaceError, match=r"(?s)counts.*fence"):
        count_up(poisoned((64, 64)), steps, fence=fence)


def test_refilling_a_slot_without_a_fence_is_a_race():
    with tj.simulate(), pytest.raises(tj.RaceError, match=r"(?s)tiles.*fence"):
        ring_copy(normal(64, tj.float32), poisoned(64), width=16, stages=1, fenced=False)


def test_expecting_too_many_bytes_is_a_deadlock_at_the_wait():
    @tj.kernel
    def starved(x):
        hw.grid(1)
        buffer, landed = hw.shared(32, x.dtype), hw.barrier()
        with hw.elected():
            landed.expect(2 * buffer.nbytes)
            hw.tma_load(hw.tensor_map(x, 32), buffer, landed, 0)
        landed.wait(0)

    with tj.simulate(), pytest.raises(tj.DeadlockError, match=r"test_pipelines.py:\d+"):
        starved(normal(32))


def test_barriers_with_slots_count_phases(hopper):
    @tj.kernel
    def relay(y):
        hw.grid(1)
        box = hw.shared(32, tj.int32)
        full, empty = hw.barrier(32, slots=2)
        with hw.role(1):
            for step in range(y.shape[0]):
                empty.wait(step % 2 ^ 1)
                box.store(tj.arange(32) * step)
                full.arrive()
        with hw.role(1):
            for step in range(y.shape[0]):
                full.wait(step % 2)
                tj.store(y[step], 0, box.load())
                empty.arrive()

    y = np.zeros((5, 32), np.int32)
    hopper(relay, y)
    np.testing.assert_array_equal(y, np.outer(range(5), range(32)))


def test_blocks_hand_over_global_writes_through_a_remote_barrier(hopper):
    @tj.kernel
    def swap(x, y):
        rank = hw.grid(2, cluster=2, warps=1)
        written = hw.barrier(32)
        tj.store(x[rank], 0, tj.arange(32) + 100 * rank)
        written.remote(1 - rank).arrive(cluster=True)
        written.wait(0, cluster=True)
        tj.store(y[rank], 0, tj.load(x[1 - rank], 0, 32))

    x, y = np.zeros((2, 32), np.int32), np.zeros((2, 32), np.int32)
    hopper(swap, x, y)
    np.testing.assert_array_equal(y, [100 + np.arange(32), np.arange(32)])


@pytest.mark.parametrize("swizzle", [0, 32, 128])
def test_views_of_a_buffer(hopper, swizzle):
    @tj.kernel
    def views(x, rows, plane, turned, corner, which):
        hw.grid(1)
        buffer = hw.shared((2, 16, 64), tj.float32, swizzle=swizzle)
        buffer.store(tj.load(x, (0, 0, 0), (2, 16, 64)))
        hw.sync()
        buffer[1].store(tj.full((3, 5), -1, tj.float32), at=(9, 30))
        hw.sync()
        tj.store(rows, (0, 0), buffer[which].split(2)[which].load())
        tj.store(plane, (0, 0), (buffer[1, :, 32:] if swizzle else buffer[1]).load((0, 0 if swizzle else 32), (16, 32)))
        tj.store(turned, (0, 0), buffer[which].T.load())
        tj.store(corner, (0, 0, 0), buffer.load((1, 7, 27), (1, 6, 9)))

    x = normal((2, 16, 64), tj.float32)
    outputs = [poisoned(shape) for shape in [(8, 64), (16, 32), (64, 16), (1, 6, 9)]]
    hopper(views, x, *outputs, 1)
    x[1, 9:12, 30:35] = -1
    for got, expected in zip(outputs, [x[1, 8:], x[1, :, 32:], x[1].T, x[1:, 7:13, 27:36]], strict=True):
        np.testing.assert_array_equal(got, expected)


def test_indices_and_inline_ptx(run):
    @tj.kernel
    def who(y):
        x_index, y_index, z_index = hw.grid((4, 2, 3), cluster=2)
        with hw.role(1):
            pass
        with hw.role(2), hw.elected(per_warp=True):
            count = hw.block_count(0) * 100 + hw.block_count(1) * 10 + hw.block_count(2)
            low, high = hw.asm("mov.b64 {$0, $1}, $2;", count << 32 | hw.cluster_rank(), returns=(tj.int32, tj.int32))
            y[z_index, y_index, x_index, hw.warp_index()] = high * 100 + low * 10 + hw.thread_index() // 32

    y = np.zeros((3, 2, 4, 2), np.int32)
    run(who, y)
    np.testing.assert_array_equal(y, np.broadcast_to(42300 + np.arange(4)[:, None] % 2 * 10 + np.arange(2), y.shape))


def test_one_thread_keeps_program_order_on_scalars(hopper):
    @tj.kernel
    def running_total(x):
        hw.grid(1)
        with hw.elected():
            for i in range(1, x.shape[0]):
                x[i] = x[i] + x[i - 1]

    x = np.arange(6, dtype=np.int32)
    hopper(running_total, x)
    np.testing.assert_array_equal(x, np.arange(6).cumsum())


def test_tile_programs_run_inside_roles(hopper, capsys):
    @tj.kernel
    def both(a, b, product, maxima):
        hw.grid(1)
        with hw.role(4):
            tj.store(product, (0, 0), tj.dot(tj.load(a, (0, 0), (64, 32)), tj.load(b, (0, 0), (32, 24))))
        with hw.role(2):
            tj.store(maxima, 0, tj.load(a, (0, 0), (64, 32)).max(0))
            print("rows", a.shape[0])

    a, b, product, maxima = normal((64, 32)), normal((32, 24)), poisoned((64, 24)), poisoned(32)
    hopper(both, a, b, product, maxima)
    assert_close(product, exact(a) @ b)
    np.testing.assert_array_equal(maxima, a.astype(np.float32).max(0))
    assert capsys.readouterr().out == "rows 64\n"


@tj.kernel
def product(a, b, c, *, warps, swizzle, a_from="rows", b_from="columns"):
    """c = 2 * a @ b, with each operand kept row by row or column by column."""
    hw.grid(1, warps=warps)

    def staged(t, order):
        kept = t if order == "rows" else t.T
        buffer = hw.shared(tj.static(kept.shape), t.dtype, swizzle=swizzle)
        buffer.store(tj.load(kept, (0, 0), buffer.shape))
        return buffer if order == "rows" else buffer.T

    left = tj.load(a, (0, 0), tj.static(a.shape)) if a_from == "registers" else staged(a, a_from)
    right = staged(b, b_from)
    hw.fence_proxy()
    hw.sync()
    acc = hw.wgmma(left, right, precision="tf32")
    tj.store(c, (0, 0), hw.wgmma_wait(hw.wgmma(left, right, acc, precision="tf32")))


@pytest.mark.parametrize(
    ("dtypes", "m", "n", "warps", "swizzle", "a_from", "b_from"),
    [
        ("bfloat16", 64, 8, 4, 128, "rows", "columns"),
        ("float16", 128, 96, 8, 64, "columns", "rows"),
        ("float16", 128, 48, 4, 32, "columns", "rows"),
        ("bfloat16", 128, 64, 8, 128, "registers", "rows"),
        ("float32", 64, 40, 4, 128, "rows", "columns"),
        ("float32", 64, 16, 4, 64, "registers", "columns"),
        ("float8_e4m3fn float8_e5m2", 64, 24, 4, 64, "rows", "columns"),
        ("int8", 192, 24, 12, 32, "rows", "columns"),
        ("uint8", 64, 32, 4, 64, "registers", "columns"),
    ],
)
def test_wgmma(hopper, dtypes, m, n, warps, swizzle, a_from, b_from):
    a_type, b_type = (getattr(tj, name) for name in (dtypes.split() * 2)[:2])
    rng, least = np.random.default_rng(0), 0 if dtypes == "uint8" else -3
    a, b = rng.integers(least, 4, (m, 64)), rng.integers(least, 4, (64, n))
    c = poisoned((m, n))
    hopper(product, a.astype(a_type), b.astype(b_type), c, warps=warps, swizzle=swizzle, a_from=a_from, b_from=b_from)
    np.testing.assert_array_equal(c, 2 * a @ b)
    assert hopper.ran("wgmma.mma_async", f"m64n{n}k")


@pytest.mark.parametrize(
    ("m", "n", "k", "options"),
    [
        (384, 384, 128, {"BN": 128, "STAGES": 2}),  # three rows of tiles, so one block of a pair has nothing to store
        (130, 264, 72, {}),
        (200, 64, 200, {"BN": 64, "CLUSTER": 4, "STAGES": 2}),
        (96, 104, 64, {"BN": 192, "CLUSTER": 1}),
    ],
)
def test_the_hand_written_matmul(hopper, m, n, k, options):
    a, w, c = normal((m, k)), normal((n, k), seed=1), poisoned((m, n), tj.bfloat16)
    hopper(hw_matmul, a, w, c, **options)
    assert_close(c, exact(a) @ w.T)
    assert bool(hopper.ran("multicast::cluster")) == (options.get("CLUSTER") != 1)
    assert hopper.ran("wgmma.mma_async") and hopper.ran("stmatrix") and hopper.ran("setmaxnreg")
    assert_clean(hopper.built)


@pytest.mark.parametrize(("k", "width"), [(64, 256), (192, 192)])
def test_the_hand_written_matmul_sends_what_it_holds_back_however_short_the_loop(hopper, k, width):
    rows = 128 * (280 if hopper.on_gpu else 3) - 8
    a, w, c = normal((rows, k)), normal((width, k), seed=1), poisoned((rows, width), tj.bfloat16)
    hopper(hw_matmul, a, w, c, BN=width, CLUSTER=1, sms=1)
    assert_close(c, exact(a) @ w.T)


def test_the_hand_written_matmul_refuses_a_bad_pitch_after_a_good_call():
    with tj.simulate():
        hw_matmul(normal((96, 64)), normal((104, 64)), poisoned((96, 104), tj.bfloat16), BN=128)
        with pytest.raises(tj.Error, match=r"pitch of `a` along axis 0 to be a multiple of 16 bytes, got 120"):
            hw_matmul(normal((96, 60)), normal((100, 60)), poisoned((96, 100), tj.bfloat16), BN=128)


@pytest.mark.parametrize(
    "use", [lambda x: x + 1, lambda x: x.cumsum(), lambda x: x[3:90], lambda x: tj.take(x, 127 - tj.arange(128))]
)
def test_a_role_cannot_use_a_tile_that_the_whole_block_holds(use):
    @tj.kernel
    def kernel(x, y):
        hw.grid(1, warps=4)
        tile = tj.load(x, 0, 128)
        with hw.role(1):
            tj.store(y, 0, use(tile))

    with pytest.raises(tj.CompileError, match="made outside a role"):
        kernel.compile(normal(128), poisoned(128))
