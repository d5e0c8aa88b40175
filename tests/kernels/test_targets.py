"""Tile programs on each Blackwell target, assembled and simulated."""

import re

import numpy as np
import pytest
from convolution import numpy_im2col
from harness import Runner

import tmajit as tj
from tmajit import hw
from tmajit.backends.cuda import toolkit

pytestmark = pytest.mark.sampled

OTHERS = ["sm_103a", "sm_120a"]
KINDS = {
    tj.float16: "f16",
    tj.bfloat16: "f16",
    tj.float32: "tf32",
    tj.float8_e4m3fn: "f8f6f4",
    tj.float8_e5m2: "f8f6f4",
    tj.int8: "i8",
    tj.uint8: "i8",
    tj.float64: None,
}


def small(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(0 if dtype is tj.uint8 else -4, 5, shape).astype(dtype)


def calls_in(built):
    return re.findall(r"\bCALL\b.*", toolkit.disassemble(toolkit.assemble(built.ptx, built.target).cubin))


@tj.kernel
def one_dot(a, w, c):
    for m, n in tj.tiles(c.shape, (16, 16)):
        rows, columns = tj.load(a, (m, 0), (16, 32)), tj.load(w, (n, 0), (16, 32)).T
        tj.store(c, (m, n), tj.dot(rows, columns, precision="tf32" if a.dtype is tj.float32 else None))


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("sm_100a", tj.int8), ("sm_100a", tj.float32), *((target, dtype) for target in OTHERS for dtype in KINDS)],
    ids=str,
)
def test_a_dot_of_each_type(target, dtype):
    a, w, c = small((20, 32), dtype, 1), small((16, 32), dtype, 2), np.zeros((20, 16), np.float64)
    run = Runner(target)(one_dot, a, w, c)
    np.testing.assert_array_equal(c, a.astype(np.float64) @ w.astype(np.float64).T)
    kind = KINDS[dtype]
    if kind is None or target == "sm_120a":
        assert run.ran("mma.sync")
    elif (kind, target) != ("i8", "sm_103a"):
        assert run.ran(f"kind::{kind}")
    else:
        assert not run.ran("mma") and "without tensor cores" in run.built.explain()


@tj.kernel
def move(table, index, permuted, total, image, patches):
    taps = tj.im2col(image, 2)
    for first in tj.tiles(index.shape[0], 32):
        rows = tj.load(index, first, 32, fill=-1)
        gathered = tj.gather(table, rows, 0, 64)
        tj.scatter(permuted, 63 - rows, 0, gathered)
        tj.store(total, (0, 0), gathered, reduce="add")
        tj.store(patches, (first, 0), tj.load(taps[3], (first, 0), (32, 64)))


@pytest.mark.parametrize("target", OTHERS)
def test_gather_scatter_reduce_and_im2col(target):
    table, image = small((64, 64), tj.float16), small((1, 9, 9, 64), tj.float16, 1)
    index = np.random.default_rng(0).permutation(64).astype(np.int32)
    permuted, total, patches = (np.zeros((rows, 64), np.float16) for rows in (64, 32, 64))
    run = Runner(target)(move, table, index, permuted, total, image, patches, schedule=tj.Schedule(plan="tuned"))
    np.testing.assert_array_equal(permuted, table[::-1])
    np.testing.assert_array_equal(total, table[index[:32]] + table[index[32:]])
    np.testing.assert_array_equal(patches, numpy_im2col(image, (2, 2), (1, 1), [(0, 0)] * 2, (1, 1))[3])
    assert run.ran("gather4") and run.ran("im2col") and run.ran("cp.reduce.async.bulk")
    assert bool(run.ran("scatter4")) == (target == "sm_103a")
    assert not calls_in(run.built)


@tj.kernel
def load_by_hand(table, image, out, *, mode, blocks):
    rank = hw.grid(blocks, cluster=blocks)
    buffer, landed = hw.shared((4, 64), tj.float16), hw.barrier()
    tiles, rows = hw.tensor_map(table, (4, 64)), hw.tensor_map_gather4(table, 64)
    pixels = hw.tensor_map_im2col(image, pixels=4, channels=64)
    with hw.elected():
        landed.expect(buffer.nbytes)
        if mode == "tile":
            hw.tma_load(tiles, buffer, landed, (4 * rank, 0), evict="first")
        elif mode == "im2col":
            hw.tma_load_im2col(pixels, buffer, landed, (0, rank, 0, 0), (0, 0))
        else:
            hw.tma_gather4(rows, buffer, landed, [4 * rank + row for row in range(4)])
    landed.wait(0)
    tj.store(out, (4 * rank, 0), buffer.load())


@pytest.mark.parametrize("blocks", [1, 2])
@pytest.mark.parametrize("mode", ["tile", "im2col", "gather4"])
def test_a_tma_load_on_sm_120a_is_an_instruction(mode, blocks):
    table, out = small((8, 64), tj.float16), np.zeros((4 * blocks, 64), np.float16)
    run = Runner("sm_120a")(load_by_hand, table, table.reshape(1, 2, 4, 64), out, mode=mode, blocks=blocks)
    np.testing.assert_array_equal(out, table[: len(out)])
    assert run.ran("cp.async.bulk.tensor", mode) and not calls_in(run.built)
