"""Tiled, multicast, reducing and im2col copies, written by hand and checked against numpy."""

import itertools
import math

import numpy as np
import pytest
from harness import normal, poisoned

import tmajit as tj
from tmajit import hw


def numbered(shape, dtype=np.float32):
    return (1 + np.arange(math.prod(shape)) % 2039).reshape(shape).astype(dtype)


def box_of(x, at, shape, fill=0):
    indices = [np.arange(start, start + extent) for start, extent in zip(at, shape, strict=True)]
    padded = np.pad(x, [(0, 1)] * x.ndim, constant_values=fill)
    return padded[np.ix_(*(np.where((i >= 0) & (i < size), i, size) for i, size in zip(indices, x.shape, strict=True)))]


def written_for_tma(buffer, tile):
    buffer.store(tile)
    hw.fence_proxy()
    hw.sync()


def finish_stores():
    hw.tma_commit()
    hw.tma_wait()


@tj.kernel
def load_box(x, y, *, at, box, evict=None, swizzle=0, l2_promotion=None, element_strides=None, fill_nan=False):
    hw.grid(1)
    source = hw.tensor_map(
        x, box, swizzle=swizzle, l2_promotion=l2_promotion, element_strides=element_strides, fill_nan=fill_nan
    )
    buffer = hw.shared(tj.static(y.shape), x.dtype, swizzle=source.swizzle)
    landed = hw.barrier()
    with hw.elected():
        hw.tma_prefetch(source, at)
        landed.expect(buffer.nbytes)
        hw.tma_load(source, buffer, landed, at, evict=evict)
    landed.wait(0)
    tj.store(y, (0,) * y.ndim, buffer.load())


@tj.kernel
def store_box(x, y, *, at, swizzle=0, op=None, evict=None, blocks=1):
    hw.grid(blocks)
    shape = tj.static(x.shape)
    target = hw.tensor_map(y, (*shape[:-1], swizzle // y.dtype.itemsize or shape[-1]), swizzle=swizzle)
    buffer = hw.shared(shape, y.dtype, swizzle=swizzle)
    written_for_tma(buffer, tj.load(x, (0,) * x.ndim, shape))
    with hw.elected():
        if op:
            hw.tma_reduce(target, buffer, at, op, evict=evict)
        else:
            hw.tma_store(target, buffer, at, evict=evict)
        finish_stores()


RANKS = range(1, 6)
SHAPE, BOX = (3, 2, 4, 5, 40), (2, 1, 3, 4, 32)


@pytest.mark.parametrize("rank", RANKS)
def test_load_of_each_rank_fills_outside_the_tensor(run, rank):
    x, y, at = numbered(SHAPE[-rank:]), poisoned(BOX[-rank:]), (-1, 1, 2, -2, 16)[-rank:]
    run(load_box, x, y, at=at, box=y.shape, evict="first", l2_promotion=128)
    np.testing.assert_array_equal(y, box_of(x, at, y.shape))
    assert run.ran(f"cp.async.bulk.tensor.{rank}d.shared", "cache_hint") == 1
    assert run.ran(f"cp.async.bulk.prefetch.tensor.{rank}d") == 1


@pytest.mark.parametrize("swizzle", [32, 64, 128])
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float64])
def test_a_wide_swizzled_buffer_takes_one_box_per_panel(hopper, swizzle, dtype):
    width = swizzle // np.dtype(dtype).itemsize
    x, y = numbered((20, 3 * width), dtype), np.zeros((12, 3 * width), dtype)
    hopper(load_box, x, y, at=(11, width), box=(12, width), swizzle=swizzle)
    np.testing.assert_array_equal(y, box_of(x, (11, width), y.shape))
    assert hopper.ran("cp.async.bulk.tensor.2d.shared") == 3
    z = np.zeros_like(x)
    hopper(store_box, x[:12], z, at=(10, 0), swizzle=swizzle)
    np.testing.assert_array_equal(z, box_of(x, (-10, 0), z.shape))
    assert hopper.ran("cp.async.bulk.tensor.2d.global") == 3


def test_element_strides_and_nan_fill(run):
    x, y = numbered((7, 8)), np.zeros((4, 8), np.float32)
    run(load_box, x, y, at=(1, 4), box=(10, 8), element_strides=(3, 1), fill_nan=True)
    np.testing.assert_array_equal(y, box_of(x, (1, 4), (10, 8), np.nan)[::3])


def test_a_map_of_a_view_clips_to_the_view(hopper):
    @tj.kernel
    def through_view(x, y, plane, start):
        hw.grid(1)
        buffer, landed = hw.shared((8, 16), x.dtype), hw.barrier()
        with hw.elected():
            landed.expect(buffer.nbytes)
            hw.tma_load(hw.tensor_map(x[plane, start:6, 8:16], (8, 16)), buffer, landed, (-1, 0))
        landed.wait(0)
        tj.store(y, (0, 0), buffer.load())

    x, y = numbered((3, 10, 32)), poisoned((8, 16))
    hopper(through_view, x, y, 2, 3)
    np.testing.assert_array_equal(y, box_of(x[2, 3:6, 8:16], (-1, 0), (8, 16)))


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("op", [None, "add"])
def test_store_and_reduce_of_each_rank_clip_to_the_tensor(hopper, rank, op):
    x, y, at = numbered(BOX[-rank:]), np.full(SHAPE[-rank:], 9, np.float32), (2, 1, 2, 3, 16)[-rank:]
    evict = ("first", "normal", "last")[rank % 3]
    hopper(store_box, x, y, at=at, op=op, evict=evict)
    placed = box_of(x, [-start for start in at], y.shape)
    np.testing.assert_array_equal(y, 9 + placed if op else np.where(placed, placed, 9))
    assert hopper.ran(f"{'cp.reduce' if op else 'cp'}.async.bulk.tensor.{rank}d.global", op or "") == 1


REDUCTIONS = {
    "add": (np.add, "uint32 int32 uint64 float32 float16 bfloat16"),
    "min": (np.minimum, "uint32 int32 uint64 int64 float16 bfloat16"),
    "max": (np.maximum, "uint32 int32 uint64 int64 float16 bfloat16"),
    "inc": (lambda old, limit: np.where(old >= limit, 0, old + 1), "uint32"),
    "dec": (lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1), "uint32"),
    "and": (np.bitwise_and, "uint32 int64"),
    "or": (np.bitwise_or, "int32 uint64"),
    "xor": (np.bitwise_xor, "int32 uint64"),
}


@pytest.mark.parametrize(("op", "dtype"), [(op, name) for op in REDUCTIONS for name in REDUCTIONS[op][1].split()])
def test_three_blocks_reduce_into_one_tile(hopper, op, dtype):
    rng = np.random.default_rng(0)
    x, y = (rng.integers(0 if dtype[0] == "u" else -7, 8, (4, 32)).astype(getattr(tj, dtype)) for _ in range(2))
    combine = REDUCTIONS[op][0]
    expected = combine(combine(combine(y, x), x), x)
    hopper(store_box, x, y, at=(0, 0), op=op, blocks=3)
    np.testing.assert_array_equal(y, expected)
    assert hopper.ran("cp.reduce.async.bulk.tensor", f".{op}.")


@tj.kernel
def load_at(x, y, step):
    block = hw.grid(y.shape[0])
    buffer, landed = hw.shared(16, x.dtype), hw.barrier()
    with hw.elected():
        landed.expect(buffer.nbytes)
        hw.tma_load(hw.tensor_map(x, 16), buffer, landed, step * block)
    landed.wait(0)
    tj.store(y[block], 0, buffer.load())


def test_a_run_time_coordinate_off_16_bytes_faults_in_the_simulator():
    with tj.simulate(), pytest.raises(tj.KernelFault, match=r"(?s)test_copies.py:\d+: .*16.*hw.tma_load"):
        load_at(numbered((512,), np.float16), np.zeros((4, 16), np.float16), 66)


def test_a_coordinate_beyond_32_bits_lies_outside(hopper):
    x, y = numbered((64,)), poisoned((2, 16))
    hopper(load_at, x, y, 2**32)
    np.testing.assert_array_equal(y, [x[:16], np.zeros(16)])


@tj.kernel
def copy_rows(table, index, out):
    """Hopper's gather: one copy per row, each issued by its own thread."""
    hw.grid(1)
    rows, landed = hw.shared((8, 64), table.dtype, swizzle=128), hw.barrier(8)
    row_map = hw.tensor_map(table, (1, 64), swizzle=128)
    thread = hw.thread_index()
    if thread < 8:
        landed.expect(row_map.nbytes)
        hw.tma_load(row_map, rows[thread], landed, (index[thread], 0))
    landed.wait(0)
    with hw.elected():
        for row in range(8):
            hw.tma_store(hw.tensor_map(out, (1, 64), swizzle=128), rows[row], (7 - row, 0))
        finish_stores()


def test_rows_are_gathered_and_scattered_by_row_copies(run):
    table, index = numbered((64, 64), np.float16), np.array([5, 0, 63, 5, -1, 64, 7, 1])
    out = poisoned((8, 64), np.float16)
    run(copy_rows, table, index, out)
    np.testing.assert_array_equal(out[::-1], [box_of(table, (row, 0), (1, 64))[0] for row in index])
    assert run.ran("cp.async.bulk.tensor.2d.shared") and run.ran("cp.async.bulk.tensor.2d.global")


@tj.kernel
def broadcast(x, y, *, cluster, mask):
    """The last block of each cluster loads for the blocks of the mask, once they have told it that they are ready."""
    block = hw.grid(y.shape[0], cluster=cluster)
    shape = tj.static(x.shape)
    source, buffer = hw.tensor_map(x, shape), hw.shared(shape, x.dtype)
    ready, landed = hw.barrier(mask.bit_count()), hw.barrier()
    receives = (mask >> hw.cluster_rank()) & 1 == 1
    with hw.elected():
        if receives:
            landed.expect(source.nbytes)
            ready.remote(cluster - 1).arrive()
        if hw.cluster_rank() == cluster - 1:
            ready.wait(0)
            hw.tma_load(source, buffer, landed, (0,) * x.ndim, multicast=mask)
    if receives:
        landed.wait(0)
        tj.store(y[block], (0,) * x.ndim, buffer.load())


@pytest.mark.parametrize(("rank", "cluster", "mask"), [(1, 2, 3), (2, 4, 15), (3, 4, 5), (4, 8, 0xA6), (5, 3, 6)])
def test_multicast_reaches_the_blocks_of_its_mask(run, rank, cluster, mask):
    x, y = numbered(BOX[-rank:]), np.zeros((2 * cluster, *BOX[-rank:]), np.float32)
    run(broadcast, x, y, cluster=cluster, mask=mask, sms=8)
    np.testing.assert_array_equal(y, [x * (mask >> block % cluster & 1) for block in range(2 * cluster)])
    assert run.ran(f"tensor.{rank}d", "multicast::cluster") and run.ran("mbarrier.arrive", "shared::cluster")


@tj.kernel
def patches(x, y, *, window, stride, padding, dilation, swizzle, cluster=1, pair=False):
    """y[tap, pixel, channel]. Within a cluster the first block loads for all, or with `pair` each loads for itself."""
    pixels, channels = 24, tj.static(x.shape[-1])
    block, tap = hw.grid((tj.cdiv(y.shape[1], pixels) * cluster, y.shape[0]), cluster=cluster)
    source = hw.tensor_map_im2col(
        x,
        pixels,
        swizzle // x.dtype.itemsize or channels,
        lower=[-before for before, _ in padding],
        upper=[after - (size - 1) * step for (_, after), size, step in zip(padding, window, dilation, strict=True)],
        stride=stride,
        swizzle=swizzle,
    )
    buffer, landed = hw.shared((pixels, channels), x.dtype, swizzle=swizzle), hw.barrier()
    offsets, rest = [], tap
    for size, step in zip(window[::-1], dilation[::-1], strict=True):
        rest, cell = divmod(rest, size)
        offsets = [cell * step, *offsets]
    first = block // cluster * pixels
    leads, at = hw.cluster_rank() == 0, source.coordinates(first)
    with hw.elected():
        if leads or not pair:
            landed.expect(buffer.nbytes * (2 if pair else 1))
        if pair:
            hw.tma_load_im2col(source, buffer, landed.remote(0), at, offsets, cta_group=2)
        elif leads:
            hw.tma_prefetch(source, at, offsets)
            hw.tma_load_im2col(source, buffer, landed, at, offsets, multicast=2**cluster - 1 if cluster > 1 else None)
    if leads or not pair:
        landed.wait(0)
    hw.sync("cluster")
    if hw.cluster_rank() == cluster - 1:
        tj.store(y[tap], (first, 0), buffer.load())


def expected_patches(x, window, stride, padding, dilation):
    padded = np.pad(x, [(0, 0), *padding, (0, 0)])
    taps = []
    for cells in itertools.product(*map(range, window)):
        axes = zip(cells, window, stride, dilation, padded.shape[1:-1], strict=True)
        cuts = [slice(cell * gap, size - (reach - 1 - cell) * gap, step) for cell, reach, step, gap, size in axes]
        taps.append(padded[:, *cuts].reshape(-1, x.shape[-1]))
    return np.stack(taps)


def check_patches(run, shape, window, stride, padding, dilation, **options):
    x = normal(shape, tj.float16)
    expected = expected_patches(x, window, stride, padding, dilation)
    y = poisoned(expected.shape, tj.float16)
    run(patches, x, y, window=window, stride=stride, padding=padding, dilation=dilation, **options)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(
    ("shape", "window", "stride", "padding", "dilation", "swizzle", "cluster"),
    [
        ((3, 19, 8), (3,), (2,), ((3, 1),), (2,), 0, 1),
        ((2, 5, 7, 16), (2, 3), (1, 2), ((0, 1), (2, 1)), (2, 1), 32, 2),
        ((1, 8, 8, 128), (3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1), 128, 1),
        ((2, 3, 4, 5, 8), (2, 1, 2), (1, 2, 3), ((1, 0), (0, 0), (2, 2)), (1, 1, 3), 0, 1),
    ],
)
def test_im2col_tiles_cross_rows_and_images(hopper, shape, window, stride, padding, dilation, swizzle, cluster):
    check_patches(hopper, shape, window, stride, padding, dilation, swizzle=swizzle, cluster=cluster)
    assert hopper.ran(f"cp.async.bulk.tensor.{len(shape)}d", "im2col", "multicast" * (cluster > 1))
    assert hopper.ran("prefetch.tensor", "im2col")


def test_a_pair_signals_its_im2col_loads_to_one_barrier(run):
    if run.target == "sm_90a":
        pytest.skip("Hopper has no pairs")
    check_patches(run, (1, 5, 6, 16), (2, 2), (1, 1), ((1, 0), (0, 1)), (1, 1), swizzle=32, cluster=2, pair=True)
    assert run.ran("im2col", "cta_group::2")
