"""The laws of register and shared layouts, on sizes that need not be powers of two."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tmajit.ir import layouts
from tmajit.passes.layout.propagation import without_copies

law = settings(max_examples=60, deadline=None, derandomize=True, database=None)

EXTENTS = st.sampled_from([1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 33, 64])
THREADS = st.sampled_from([32, 64, 96, 128, 160, 256])
SHAPES = st.lists(EXTENTS, min_size=1, max_size=3).map(tuple).filter(lambda shape: math.prod(shape) <= 1024)


@st.composite
def tiles(draw):
    """A shape and a register layout, which was not always made for that shape."""
    shape, threads = draw(SHAPES), draw(THREADS)
    made_for = draw(st.just(shape) | st.tuples(*[EXTENTS] * len(shape)))
    minor = draw(st.integers(0, len(shape) - 1))
    choices = [layouts.blocked(made_for, threads, minor, draw(st.sampled_from([1, 2, 4, 8])))]
    if len(shape) > 1:
        choices.append(layouts.crosswise(made_for, threads, (minor, (minor + 1) % len(shape)), (4, 2)))
    if len(shape) == 2:
        choices += [layouts.fragment(128), layouts.fragment(384, run=4), layouts.tensor_memory_fragment(256)]
    return shape, draw(st.sampled_from(choices))


def holdings(shape, layout):
    """Which element each (thread, register) holds. Those past the tile's edge hold nothing."""
    held = {}
    for thread in range(layout.threads):
        first = layout.thread_offset(thread, len(shape))
        for register in layout.registers(shape):
            element = tuple(map(sum, zip(first, register, strict=True)))
            if all(at < extent for at, extent in zip(element, shape, strict=True)):
                held[thread, register] = element
    return held


def flat(index, shape):
    return sum(at * math.prod(shape[axis + 1 :]) for axis, at in enumerate(index))


@law
@given(tiles())
def test_every_element_is_held_once_per_copy(tile):
    shape, layout = tile
    copies = math.prod(digit.size for digit in layout.digits if digit.axis is None)
    assert Counter(holdings(shape, layout).values()) == dict.fromkeys(np.ndindex(shape), copies)
    assert layout.register_count(shape) == len(layout.registers(shape))


@law
@given(tiles())
def test_without_copies_holds_every_element_once(tile):
    shape, layout = tile
    assert sorted(holdings(shape, without_copies(layout, shape[0])).values()) == list(np.ndindex(shape))


@law
@given(tiles(), st.data())
def test_without_an_axis_each_thread_holds_all_of_it(tile, data):
    shape, layout = tile
    axis = data.draw(st.integers(0, len(shape) - 1))
    before, after = holdings(shape, layout), holdings(shape, layout.without(axis))
    for (thread, register), element in before.items():
        for at in (0, shape[axis] - 1):
            moved = (*register[:axis], at, *register[axis + 1 :])
            assert after[thread, moved] == (*element[:axis], at, *element[axis + 1 :])


@law
@given(tiles(), st.data())
def test_a_transpose_moves_no_data(tile, data):
    shape, layout = tile
    axes = data.draw(st.permutations(range(len(shape))))

    def permuted(index):
        return tuple(index[axis] for axis in axes)

    expected = {(thread, permuted(at)): permuted(element) for (thread, at), element in holdings(shape, layout).items()}
    assert holdings(permuted(shape), layout.transposed(axes)) == expected


@settings(law, max_examples=200)
@given(tiles(), st.data())
def test_a_free_reshape_moves_no_data(tile, data):
    shape, layout = tile
    new, rest = [], math.prod(shape)
    for _ in range(data.draw(st.integers(0, 3))):
        new.append(data.draw(st.sampled_from([factor for factor in range(1, rest + 1) if rest % factor == 0])))
        rest //= new[-1]
    new = (*new, rest)

    def flattened(shape, layout):
        return {(thread, flat(at, shape)): flat(x, shape) for (thread, at), x in holdings(shape, layout).items()}

    if reshaped := layout.reshaped(shape, new):
        assert flattened(new, reshaped) == flattened(shape, layout)


@settings(law, max_examples=200)
@given(tiles(), st.data())
def test_a_free_slice_moves_no_data(tile, data):
    shape, layout = tile
    start = tuple(data.draw(st.sampled_from([0, 0, extent // 2, extent // 4, extent - 1])) for extent in shape)
    step = tuple(data.draw(st.sampled_from([1, 1, 1, 2, 3])) for _ in shape)
    new = tuple(data.draw(st.integers(1, len(range(*bounds)))) for bounds in zip(start, shape, step, strict=True))

    def in_source(index):
        return tuple(first + at * stride for first, at, stride in zip(start, index, step, strict=True))

    if sliced := layout.sliced(start, step, new):
        source = holdings(shape, layout)
        for (thread, register), element in holdings(new, sliced).items():
            assert source[thread, in_source(register)] == in_source(element)


def test_the_usual_reshapes_and_slices_are_free():
    accumulator = layouts.fragment(128)
    assert accumulator.reshaped((64, 176), (64, 11, 16))
    assert accumulator.sliced((0, 88), (1, 1), (64, 88)) == accumulator
    assert accumulator.sliced((0, 1), (1, 2), (64, 88))
    assert accumulator.sliced((0, 4), (1, 1), (64, 8)) is None


def test_the_accumulator_is_as_the_isa_draws_it():
    """Thread 37 is lane 5 of warp 1 (PTX ISA, "Register Fragment for accumulator matrix D" of wgmma)."""
    held = holdings((64, 8), layouts.fragment(128))
    assert [element for (thread, _), element in held.items() if thread == 37] == [(17, 2), (17, 3), (25, 2), (25, 3)]


@st.composite
def buffers(draw):
    shape, itemsize = list(draw(SHAPES)), draw(st.sampled_from([1, 2, 4, 8]))
    if draw(st.booleans()):
        return tuple(shape), itemsize, layouts.dense(tuple(shape), itemsize)
    minor = draw(st.integers(0, len(shape) - 1))
    shape[minor] = draw(st.sampled_from([1, 2, 3, 4, 6, 8, 11, 24])) * layouts.VECTOR_BYTES // itemsize
    return tuple(shape), itemsize, layouts.widest_swizzle(tuple(shape), itemsize, minor)


@law
@given(buffers())
def test_elements_have_their_own_bytes_inside_the_buffer(buffer):
    shape, itemsize, layout = buffer
    offsets = layout.offset(np.indices(shape), shape, itemsize)
    assert len(np.unique(offsets)) == math.prod(shape)
    assert not (offsets % itemsize).any()
    assert offsets.min() == 0 and offsets.max() + itemsize <= layout.size(shape)
    assert layout.size(shape) % layout.alignment == 0


@law
@given(buffers())
def test_a_swizzle_keeps_vectors_whole(buffer):
    shape, itemsize, layout = buffer
    linear = layout.linear(np.indices(shape), shape, itemsize)
    swizzled = layout.swizzled(linear)
    assert (swizzled % layouts.VECTOR_BYTES == linear % layouts.VECTOR_BYTES).all()
    assert (layout.swizzled(swizzled) == linear).all()


@law
@given(st.sampled_from([2, 4, 6, 8, 22, 24]), st.sampled_from([1, 2, 4]))
def test_eight_rows_of_a_swizzled_column_use_every_bank(vectors, itemsize):
    shape = (16, vectors * layouts.VECTOR_BYTES // itemsize)
    layout = layouts.widest_swizzle(shape, itemsize, minor=1)
    for column in range(0, shape[1], layouts.VECTOR_BYTES // itemsize):
        assert sorted(layout.offset((np.arange(8), column), shape, itemsize) % 128) == list(range(0, 128, 16))


@law
@given(buffers().filter(lambda buffer: len(buffer[0]) == 2))
def test_a_transposed_buffer_has_the_same_bytes(buffer):
    shape, itemsize, layout = buffer
    offsets = layout.transposed().offset(np.indices(shape[::-1]), shape[::-1], itemsize)
    assert (layout.offset(np.indices(shape), shape, itemsize) == offsets.T).all()


@pytest.mark.parametrize("columns", [8, 16, 32, 64, 256])
def test_the_rows_of_one_ldmatrix_lie_in_different_banks(columns):
    shape = (32, columns)
    layout = layouts.widest_swizzle(shape, 2, 1)
    for first in range(0, 32, 8):
        for column in range(0, columns, 8):
            assert len({layout.offset((first + row, column), shape, 2) % 128 for row in range(8)}) == 8
