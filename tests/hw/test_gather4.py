"""Blackwell's four-row copies and paired loads."""

import numpy as np
import pytest
from harness import normal, poisoned, ptxas_log

import tmajit as tj
from tmajit import hw


@pytest.fixture
def blackwell(run):
    if run.target not in ("sm_100a", "sm_103a"):
        pytest.skip("needs Blackwell")
    return run


def rows_of(table, index, col, width):
    padded = np.pad(table, [(0, 1), (0, col + width)])
    return padded[np.where((index >= 0) & (index < len(table)), index, -1), col : col + width]


@tj.kernel
def gather(
    table, index, out, col, *, width, rows_as="scalars", tile_stride=None, swizzle=0, l2_promotion=None, rows=None
):
    hw.grid(1)
    height = tj.static(index.shape[0])
    source = hw.tensor_map_gather4(table, width, height, tile_stride, swizzle, l2_promotion, rows=rows)
    buffer, landed = hw.shared(source.tile_shape, table.dtype, swizzle=source.swizzle), hw.barrier()
    with hw.elected():
        landed.expect(buffer.nbytes)
        if l2_promotion:
            hw.tma_prefetch(source, (0, 1, 2, 3, col))
        if rows_as == "scalars":
            hw.tma_gather4_tile(source, buffer, landed, [index[i] for i in tj.unroll(height)], col, evict="last")
    if rows_as == "tile":
        hw.tma_gather4_tile(source, buffer, landed, tj.load(index, 0, height), col)
    landed.wait(0)
    tj.store(out, (0, 0), buffer.load())


INDEX = np.array([5, 0, 63, 5, -1, 64, 2**32 + 1, 17, 9, 8, 7, 6])


@pytest.mark.parametrize("rows_as", ["scalars", "tile"])
@pytest.mark.parametrize(
    ("swizzle", "l2_promotion", "groups"), [(0, None, 1), (32, 64, 6), (64, 128, 3), (128, 256, 2)]
)
def test_gather_with_each_swizzle(blackwell, swizzle, l2_promotion, groups, rows_as):
    table, out = normal((64, 104), tj.float16), poisoned((12, 96), tj.float16)
    blackwell(gather, table, INDEX, out, 16, width=96, swizzle=swizzle, l2_promotion=l2_promotion, rows_as=rows_as)
    np.testing.assert_array_equal(out, rows_of(table, INDEX, 16, 96))
    assert bool(blackwell.ran("prefetch", "gather4")) == bool(l2_promotion)
    if rows_as == "scalars":
        assert blackwell.ran("cp.async.bulk.tensor.2d", "gather4") == 3 * groups


@pytest.mark.parametrize("rows", [None, 10])
def test_gather_from_flat_memory_with_a_wider_stride(blackwell, rows):
    table, out = normal((64, 48), tj.float32), poisoned((12, 32))
    flat = table.reshape(-1)[:-16]  # the last row needs no padding
    blackwell(gather, flat, INDEX, out, 0, width=32, tile_stride=48, swizzle=64, rows=rows)
    np.testing.assert_array_equal(out, rows_of(table[:rows], INDEX, 0, 32))


def test_a_map_reports_its_column_groups():
    seen = []

    @tj.kernel
    def describe(table, *, report):
        for swizzle in (0, 32, 128):
            source = hw.tensor_map_gather4(table, 96, 8, tile_stride=128, swizzle=swizzle)
            report((source.box_width, source.column_groups, source.tile_shape, source.nbytes))

    describe.compile(normal((4, 128)), report=lambda facts: seen.append(facts), target="sm_100a")
    assert seen == [(96, 1, (8, 96), 768), (16, 6, (8, 96), 128), (64, 2, (8, 128), 512)]


@tj.kernel
def scatter(x, index, table, *, swizzle):
    hw.grid(1)
    target, buffer = hw.tensor_map_gather4(table, 64, swizzle=swizzle), hw.shared((4, 64), x.dtype, swizzle=swizzle)
    buffer.store(tj.load(x, (0, 0), (4, 64)))
    hw.fence_proxy()
    hw.sync()
    with hw.elected():
        hw.tma_scatter4(target, buffer, [index[i] for i in tj.unroll(4)], 8)
        hw.tma_commit()
        hw.tma_wait()


@pytest.mark.parametrize("swizzle", [0, 64])
def test_scatter_skips_what_lies_outside(blackwell, swizzle):
    x, table = normal((4, 64), tj.float16), np.full((64, 64), 9, np.float16)
    expected = table.copy()
    expected[[7, 1, 62], 8:] = x[:3, :56]
    blackwell(scatter, x, np.array([7, 1, 62, 64], np.int32), table, swizzle=swizzle)
    np.testing.assert_array_equal(table, expected)
    assert blackwell.ran("scatter4")


def test_gather_assembles_where_scatter_is_missing():
    built = gather.compile(normal((64, 64)), INDEX, normal((12, 64)), 0, width=64, target="sm_120a")
    assert "gather4" in built.ptx and "registers" in ptxas_log(built.ptx, "sm_120a")


@tj.kernel
def paired(x, y, *, by_rows):
    """Each block of a pair loads its own rows, and both signal the first block's barrier."""
    rank = hw.grid(2, cluster=2)
    buffer, landed = hw.shared((4, 32), x.dtype), hw.barrier()
    with hw.elected():
        if by_rows:
            rows = [4 * rank + i for i in tj.unroll(4)]
            hw.tma_gather4(hw.tensor_map_gather4(x, 32), buffer, landed.remote(0), rows, cta_group=2)
        else:
            hw.tma_load(hw.tensor_map(x, (4, 32)), buffer, landed.remote(0), (4 * rank, 0), cta_group=2)
        if rank == 0:
            landed.expect(2 * buffer.nbytes)
            landed.wait(0)
    hw.sync("cluster")
    tj.store(y, (4 * rank, 0), buffer.load())


@pytest.mark.parametrize("by_rows", [False, True])
def test_a_pair_signals_one_barrier(blackwell, by_rows):
    x, y = normal((8, 32), tj.float32), poisoned((8, 32))
    blackwell(paired, x, y, by_rows=by_rows)
    np.testing.assert_array_equal(y, x)
    assert blackwell.ran("cp.async.bulk.tensor", "cta_group::2", "gather4" * by_rows)
