"""The cost of compiling grows in proportion to the program, and what cannot fit is refused quickly."""

import sys
import time
import tracemalloc

import numpy as np
import pytest

import tmajit as tj


def program(x, *, steps):
    for i in tj.tiles(x.shape[0], 128):
        tile = tj.load(x, i, 128)
        for step in tj.unroll(steps):
            tile = (tile * tile + step) * tile - 1
            if x.shape[0] > step + 1000:
                tj.store(x, i, tj.load(x, i, 128) + tile)


def cost(steps):
    """Python calls, which a busy machine does not change as it would a time, and peak bytes."""
    calls = 0

    def count(_frame, event, _argument):
        nonlocal calls
        calls += event == "call"

    tracemalloc.start()
    sys.setprofile(count)
    try:
        tj.kernel(program).compile(np.zeros(128, np.float32), steps=steps, target="sm_90a")
        return np.array([calls, tracemalloc.get_traced_memory()[1]])
    finally:
        sys.setprofile(None)
        tracemalloc.stop()


def test_ten_times_the_program_costs_at_most_about_ten_times_as_much():
    cost(1)  # imports the compiler
    usual, tenfold = cost(3), cost(30)
    assert (usual < tenfold).all() and (tenfold < 13 * usual).all(), tenfold / usual


def huge_copy(x):
    tj.store(x, (0, 0), tj.load(x, (0, 0), (1024, 1024)))


def huge_dot(x):
    tile = tj.load(x, (0, 0), (1024, 64))
    tj.store(x, (0, 0), tj.dot(tile, tile.T))


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("fn", [huge_copy, huge_dot])
def test_a_tile_too_large_for_an_sm_is_refused_within_seconds(fn, target):
    start = time.process_time()
    with pytest.raises(tj.CompileError, match=r"needs \d+"):
        tj.kernel(fn).compile(tj.TensorSpec((4096, 4096), tj.float16), target=target)
    assert time.process_time() - start < 5
