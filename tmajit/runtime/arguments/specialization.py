"""Sorts arguments into the classes that kernels are specialised on."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from tmajit.language.core.argument_classes import (
    ALIGNMENT,
    INT_MULTIPLE,
    MAX_FORWARD_STRIDE,
    SMALL,
    ArgumentClass,
    ScalarClass,
    TensorClass,
)
from tmajit.runtime.arrays import Argument, Array

_MAX_EXACT_OVERLAP_CHECK = 2**22  # elements


def unit_axis(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The last axis with a stride of one element, or else the last of length 1, whose stride is free."""
    if 0 in shape:
        return len(shape) - 1
    axes = range(len(shape) - 1, -1, -1)
    dense = next((axis for axis in axes if shape[axis] > 1 and strides[axis] == 1), None)
    return dense if dense is not None else next((axis for axis in axes if shape[axis] == 1), None)


def normalised(array: Array) -> Array:
    """The same elements, with each stride that addresses nothing replaced by one that TMA accepts."""
    shape, empty = array.shape, 0 in array.shape
    if not empty and 1 not in shape:
        return array
    unit = unit_axis(shape, array.strides)
    assert unit is not None
    step = ALIGNMENT // array.dtype.itemsize
    strides = list(array.strides)
    strides[unit] = 1
    inner = max(shape[unit], 1)
    for axis in reversed(range(len(shape))):
        if axis != unit and (empty or shape[axis] == 1):
            pitch = inner + -inner % step
            strides[axis] = pitch if pitch * array.dtype.itemsize < MAX_FORWARD_STRIDE else step
        inner = max(inner, shape[axis] * abs(strides[axis]))
    return Array(0 if empty else array.address, array.view(shape, strides).layout, array.owner)


def overlap_windows(arguments: Sequence[Argument]) -> Iterator[tuple[int, int, int, int]]:
    """(i, j, low, high) for each pair of arrays: their spans overlap if low < address j - address i < high."""
    extents = [(index, *value.extent) for index, value in enumerate(arguments) if isinstance(value, Array)]
    for (i, i_low, i_high), (j, j_low, j_high) in combinations([each for each in extents if each[2]], 2):
        yield i, j, i_low - j_high, i_high - j_low


def overlap_groups(arguments: Sequence[Argument]) -> list[int]:
    """For each argument, the first one that it is linked to by overlapping spans."""
    spans = [
        (value.address + value.extent[0], value.address + value.extent[1], index)
        for index, value in enumerate(arguments)
        if isinstance(value, Array) and value.size
    ]
    linked: list[list[int]] = []
    reached = 0
    for start, end, index in sorted(spans):
        if not linked or start >= reached:
            linked.append([])
        linked[-1].append(index)
        reached = max(reached, end)
    groups = list(range(len(arguments)))
    for members in linked:
        first = min(members)
        for index in members:
            groups[index] = first
    return groups


def classify(arguments: Sequence[Argument]) -> tuple[ArgumentClass, ...]:
    """The arrays must be normalised."""
    return tuple(map(_class_of, arguments, overlap_groups(arguments)))


def _class_of(value: Argument, group: int) -> ArgumentClass:
    if isinstance(value, Array):
        return _tensor_class(value, group)
    if isinstance(value, bool):
        return ScalarClass("bool")
    if isinstance(value, int):
        return ScalarClass("int", small=-SMALL <= value <= SMALL, aligned=value % INT_MULTIPLE == 0)
    return None if value is None else ScalarClass("float")


def _tensor_class(array: Array, group: int) -> TensorClass:
    shape, itemsize = array.shape, array.dtype.itemsize
    unit = unit_axis(shape, array.strides)
    pitches = [stride * itemsize for axis, stride in enumerate(array.strides) if axis != unit]
    return TensorClass(
        dtype=array.dtype,
        rank=len(shape),
        unit_axis=unit,
        aligned=math.gcd(array.address, *pitches) % ALIGNMENT == 0,
        rows_aligned=unit is not None and shape[unit] * itemsize % ALIGNMENT == 0,
        forward=all(0 < pitch < MAX_FORWARD_STRIDE for pitch in pitches),
        empty=0 in shape,
        size_class=_size_class(shape),
        group=group,
    )


def _size_class(shape: Sequence[int]) -> str:
    if max(shape, default=0) >= SMALL:
        return "huge"
    return "small" if math.prod(shape) < SMALL else "medium"


def overlaps_itself(array: Array) -> bool:
    """Whether two indices may name one element. Only for very large interleaved views is it a guess, and then True."""
    if 0 in array.shape:
        return False
    axes = sorted((abs(stride), size) for size, stride in zip(array.shape, array.strides, strict=True) if size > 1)
    reach = 0
    for stride, size in axes:
        if stride <= reach:
            break
        reach += (size - 1) * stride
    else:
        return False
    if axes[0][0] == 0 or array.size > _MAX_EXACT_OVERLAP_CHECK:
        return True
    offsets = np.zeros(1, np.int64)
    for stride, size in axes:
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    return len(np.unique(offsets)) < len(offsets)
