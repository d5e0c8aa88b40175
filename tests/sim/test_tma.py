"""Tensor copies against plain numpy, for shapes and settings that no recording covers."""

import itertools
import mmap
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sim.snippets import LOAD, MAP_PARAMETER, USE_MAP, copy_in, copy_out, init, run, wait

from tmajit import sim
from tmajit.backends.sim import TensorMap
from tmajit.ir.errors import ArgumentError, KernelFault

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)


def braces(values):
    return "{" + ", ".join(map(str, reversed(values))) + "}"


def swizzle_rows(tile, span):
    """The swizzle as the ISA draws it: in the n-th 128 bytes, chunk c of a row trades places with c ^ n."""
    chunks = np.ascontiguousarray(tile).reshape(-1).view("V16")
    moved = chunks.copy()
    for place in range(len(chunks) if span else 0):
        moved[place ^ (place // 8 % (span // 16))] = chunks[place]
    return moved.view(tile.dtype).reshape(tile.shape)


def load(tensor_map, origin, like, mode="tile", offsets=""):
    body = f"""{USE_MAP} {init(1)} @%first mbarrier.arrive.expect_tx.shared::cta.b64 _, [%bar], {like.nbytes};
        @%first cp.async.bulk.tensor.{len(origin)}d.shared::cluster.global.{mode}.{LOAD}
            [%s], [%map, {braces(origin)}], [%bar] {offsets};
        {wait()} {copy_out(like.nbytes)}"""
    return run(body, tensor_map, out=np.zeros_like(like), parameters=MAP_PARAMETER, block=32)


def store(tensor_map, origin, tile, opcode="cp.async.bulk.tensor", mode="tile"):
    body = f"""{USE_MAP} {copy_in("out", tile.nbytes)}
        @%first {opcode}.{len(origin)}d.global.shared::cta.{mode}.bulk_group [%map, {braces(origin)}], [%s];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    run(body, tensor_map, out=tile, parameters=MAP_PARAMETER, block=32)


def counting(shape, dtype):
    return (np.arange(np.prod(shape)) % 250 + 1).astype(dtype).reshape(shape)


def inside(index, shape):
    return all(0 <= i < size for i, size in zip(index, shape, strict=True))


@st.composite
def boxes(draw, lowest):
    dtype = np.dtype(draw(st.sampled_from(["u1", "f2", "i4", "f8"])))
    swizzle, chunk, outer = draw(st.sampled_from([0, 32, 64, 128])), 16 // dtype.itemsize, draw(st.integers(0, 4))

    def per_axis(low, high):
        return [draw(st.integers(low, high)) for _ in range(outer)]

    width = draw(st.integers(1, 9 * chunk)) if lowest else draw(st.integers(1, 9)) * chunk
    array = counting((*per_axis(1, 4), 10 * chunk), dtype)[..., :width]
    box = [*per_axis(1, 3), (swizzle // 16 or draw(st.integers(1, 5))) * chunk]
    return array, box, swizzle, [*per_axis(1, 2), 1], [*per_axis(lowest, 3), draw(st.integers(lowest, 6)) * chunk]


def indices_of(box, steps, origin):
    return list(itertools.product(*(range(o, o + b, s) for o, b, s in zip(origin, box, steps, strict=True))))


@seeded
@given(boxes(lowest=-2))
def test_tiled_loads(case):
    array, box, swizzle, steps, origin = case
    tile = np.array([array[i] if inside(i, array.shape) else 0 for i in indices_of(box, steps, origin)], array.dtype)
    loaded = load(sim.tiled_map(array, box, swizzle, steps), origin, tile)
    np.testing.assert_array_equal(loaded, swizzle_rows(tile, swizzle))


@seeded
@given(boxes(lowest=0))
def test_tiled_stores(case):
    array, box, swizzle, steps, origin = case
    indices = indices_of(box, steps, origin)
    tile, expected = counting(len(indices), array.dtype)[::-1].copy(), array.copy()
    for index, value in zip(indices, tile, strict=True):
        if inside(index, array.shape):
            expected[index] = value
    store(sim.tiled_map(array, box, swizzle, steps), origin, swizzle_rows(tile, swizzle))
    np.testing.assert_array_equal(array, expected)


@seeded
@given(st.data(), st.integers(1, 3), st.sampled_from([0, 32]))
def test_im2col_loads_are_rows_of_the_convolutions_matrix(data, axes, swizzle):
    def per_axis(low, high):
        return np.array([data.draw(st.integers(low, high)) for _ in range(axes)])

    sizes, before, after, window, stride = (
        per_axis(3, 5),
        per_axis(0, 2),
        per_axis(0, 2),
        per_axis(1, 3),
        per_axis(1, 3),
    )
    x, tap = counting((2, *sizes, 12), np.int32), per_axis(0, 2) % window
    padded = np.pad(x, [(0, 24), *zip(before, after, strict=True), (0, 4)])
    outputs = (sizes + before + after - window) // stride + 1
    taken = [slice(t, t + count * s, s) for t, count, s in zip(tap, outputs, stride, strict=True)]
    first, channel = data.draw(st.integers(0, 2 * outputs.prod() - 1)), data.draw(st.sampled_from([0, 4, 8]))
    expected = padded[:, *taken].reshape(-1, 16)[first : first + 24, channel : channel + 8]
    image, *pixel = np.unravel_index(first, (2, *outputs))
    tensor_map = sim.im2col_map(x, -before, after - window + 1, 8, 24, swizzle, [1, *stride, 1])
    origin = [image, *(np.array(pixel) * stride - before), channel]
    loaded = load(tensor_map, origin, expected.copy(), "im2col", f", {braces(tap)}")
    np.testing.assert_array_equal(loaded, swizzle_rows(expected, swizzle))


def test_im2col_store():
    x, tile = np.zeros((2, 3, 4), np.int32), counting((4, 4), np.int32)
    store(sim.im2col_map(x, [0], [0], 4, 4), [0, 1, 0], tile, mode="im2col_no_offs")
    np.testing.assert_array_equal(x.reshape(6, 4), np.pad(tile, ((1, 1), (0, 0))))


def test_a_zero_stride_repeats_a_row_and_reduces_into_it_repeatedly():
    row = counting(4, np.uint32)
    repeated = TensorMap(row, 2, row.ctypes.data, (4, 3), (0,), (4, 3), (1, 1), 0)
    np.testing.assert_array_equal(load(repeated, [0, 0], np.zeros((3, 4), np.uint32)), [row] * 3)
    store(repeated, [0, 0], np.ones((3, 4), np.uint32), "cp.reduce.async.bulk.tensor", "add")
    assert row.tolist() == [4, 5, 6, 7]


def test_reduction_without_a_map():
    total, part = np.ones(8, np.float16), counting(8, np.float16)
    body = f"""{copy_in("part", 16)} @%first cp.reduce.async.bulk.global.shared::cta.bulk_group.add.noftz.f16
        [%out], [%s], 16; cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"""
    np.testing.assert_array_equal(run(body, part, out=total, parameters=", .param .u64 part", grid=3), 1 + 3 * part)


def test_a_sparse_view_costs_memory_only_for_what_is_touched():
    pitch = 1 << 28
    view = np.ndarray((5, 4), np.int32, mmap.mmap(-1, 5 * pitch), strides=(pitch, 4))
    view[:] = counting((5, 4), np.int32)
    tracemalloc.start()
    loaded = load(sim.tiled_map(view, (5, 4)), [0, 0], np.zeros((5, 4), np.int32))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(loaded, view)
    assert peak < 8 << 20


def test_broken_rules_of_a_copy():
    x, tile = np.zeros((8, 16), np.float32), np.zeros((2, 4), np.float32)
    tensor_map = sim.tiled_map(x, (2, 4))
    with pytest.raises(KernelFault, match="start on 16 bytes"):
        load(tensor_map, [0, 1], tile)
    with pytest.raises(KernelFault, match="rank 3 was given a tensor map of rank 2"):
        load(tensor_map, [0, 0, 0], tile)
    with pytest.raises(KernelFault, match="negative coordinate"):
        store(tensor_map, [-1, 0], tile)
    with pytest.raises(KernelFault, match=r"cannot reduce f32 with \.max"):
        store(tensor_map, [0, 0], tile, "cp.reduce.async.bulk.tensor", "max")
    with pytest.raises(KernelFault, match="out of bounds"):  # the last chunk of a ragged row is written whole
        store(sim.tiled_map(np.zeros(3, np.float32), (4,)), [0], tile[0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: sim.tiled_map(x[:, 1:], (4, 4)), "address on 16 bytes"),
        (lambda x: sim.tiled_map(x[::-1], (4, 4)), "strides from 0"),
        (lambda x: sim.tiled_map(x.reshape(-1, 2), (4, 4)), "strides in multiples of 16"),
        (lambda x: sim.tiled_map(x.T, (4, 4)), "dense last axis"),
        (lambda x: sim.tiled_map(x[:0], (4, 4)), "sizes from 1"),
        (lambda x: sim.tiled_map(x, (257, 4)), "box sizes from 1 to 256"),
        (lambda x: sim.tiled_map(x, (4,)), "box of rank 2"),
        (lambda x: sim.tiled_map(x, (4, 3)), "rows in multiples of 16"),
        (lambda x: sim.tiled_map(x, (4, 16), swizzle=32), "within the swizzle"),
        (lambda x: sim.tiled_map(x, (4, 4), swizzle=16), "a swizzle among"),
        (lambda x: sim.tiled_map(x, (4, 4), element_strides=(9, 1)), "element strides"),
        (lambda x: sim.tiled_map(x, (4, 4), fill_nan=True), "floating-point type"),
        (lambda x: sim.im2col_map(x, [], [], 4, 8), "rank from 3 to 5"),
        (lambda x: sim.im2col_map(x.reshape(2, 2, 2, 16), [-129, 0], [0, 0], 4, 8), "corners from -128 to 127"),
        (lambda x: sim.im2col_map(x.reshape(2, 4, 16), [2], [-2], 4, 8), "at least one pixel"),
        (lambda x: sim.im2col_map(x.reshape(2, 4, 16), [0], [0], 4, 1025), "1024 pixels"),
    ],
)
def test_the_encoders_rules(make, message):
    with pytest.raises(ArgumentError, match=message):
        make(np.zeros((8, 16), np.int32))
