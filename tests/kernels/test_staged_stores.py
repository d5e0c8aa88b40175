"""Stores that go through the staging ring. Operands are small integers, so the results are numpy's to the bit."""

from itertools import pairwise

import numpy as np
import pytest
from harness import poisoned, small_integers, wide

import tmajit as tj


@tj.kernel
def into_slices(x, starts, y, *, reduce, transposed):
    for batch, piece in tj.tiles((y.shape[0], starts.shape[0] - 1), (1, 1)):
        start, stop = starts[piece], starts[piece + 1]
        for m in range(0, 128, 64):
            tile = tj.load(x, (m, 0), (64, 64)) + piece.astype(x.dtype)
            if transposed:
                tj.store(y[batch].T[:, start:stop], (0, m), tile.T, reduce=reduce)
            else:
                tj.store(y[batch, start:stop], (m, 0), tile, reduce=reduce)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("reduce", [None, "add"])
def test_tma_stores_tiles_that_cross_the_end_of_a_view(run, reduce, transposed):
    starts, x, y = (
        np.array([0, 1, 1, 64, 128, 193, 250, 400]),
        small_integers(128, 64, dtype=tj.float32),
        poisoned((2, 300, 56)),
    )
    y[:] = 5
    run(into_slices, x, starts, y, reduce=reduce, transposed=transposed, schedule=tj.Schedule(plan="tuned"))
    pieces = [x[: min(stop, 300) - start, :56] + piece for piece, (start, stop) in enumerate(pairwise(starts))]
    np.testing.assert_array_equal(y, [np.concatenate(pieces) + 5 * bool(reduce)] * 2)
    assert run.ran("cp.", "bulk.tensor.4d") and (run.on_gpu or not (run.ran("st.global") or run.ran("red.global")))


def test_a_store_to_a_short_view_in_a_rotated_loop(hopper):
    @tj.kernel
    def kernel(a, y, total):
        acc = tj.zeros((64, 64))
        for k in range(0, a.shape[0], 64):
            tile = tj.load(a, (k, 0), (64, 64))
            tj.store(y[:41], (0, k), tj.maximum(tile @ tile, 0))
            acc += tile @ tile.T
        tj.store(total, (0, 0), acc)

    a, y, total = small_integers(320, 64), np.full((64, 320), 9, np.float32), poisoned((64, 64))
    hopper(kernel, a, y, total)
    tiles = wide(a).reshape(5, 64, 64)
    np.testing.assert_array_equal(y[:41], np.maximum(np.hstack(tiles @ tiles), 0)[:41])
    assert (y[41:] == 9).all() and "the loop is rotated" in hopper.built.explain()


@pytest.mark.parametrize("rows", [112, 208])
def test_a_tile_that_no_large_chunk_divides_ends_with_a_short_one(hopper, rows):
    @tj.kernel
    def kernel(a, b, residual, c):
        for m in tj.tiles(c.shape[0], rows):
            acc = tj.load(a, (m, 0), (rows, 64)) @ tj.load(b, (0, 0), (64, 128))
            tj.store(c, (m, 0), acc + tj.load(residual, (m, 0), acc.shape))

    a, b, residual, c = (
        small_integers(400, 64),
        small_integers(64, 128),
        small_integers(400, 128),
        poisoned((400, 128), tj.bfloat16),
    )
    hopper(kernel, a, b, residual, c, sms=1)
    np.testing.assert_array_equal(c, wide(a) @ wide(b) + wide(residual))
    assert hopper.built.ir(after="subtile").count(" send(") < rows // 16
