"""Sorts arguments into the classes that kernels are specialised on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tmajit.language.core.argument_classes import (
    ArgumentClass,
    ScalarClass,
    int_class,
    normalised_strides,
    tensor_class,
)
from tmajit.runtime.arrays import Argument, Array

_MAX_EXACT_OVERLAP_CHECK = 2**22  # elements
_OVERLAP_WORK: Any = 10**5  # numpy's bound on the search for a shared element


def normalised(array: Array) -> Array:
    """The same elements, with each stride that addresses nothing replaced by one that TMA accepts."""
    shape, empty = array.shape, 0 in array.shape
    if not empty and 1 not in shape:
        return array
    strides = normalised_strides(shape, array.strides, array.dtype.itemsize)
    return Array(0 if empty else array.address, array.view(shape, strides).layout, array.owner)


def are_disjoint(first: Array, second: Array) -> bool:
    """Whether they have no element in common. Where that is too hard to tell, False."""
    (low, high), (other_low, other_high) = first.extent, second.extent
    if first.address + high <= second.address + other_low or second.address + other_high <= first.address + low:
        return True
    try:  # only addresses are compared, so GPU memory can pose as the host's
        left, right = (array._replace(owner=None).as_numpy() for array in (first, second))
        return not np.shares_memory(left, right, max_work=_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return False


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
        return tensor_class(value.dtype, value.address, value.shape, value.strides, group)
    if isinstance(value, bool):
        return ScalarClass("bool")
    if isinstance(value, int):
        return int_class(value)
    return None if value is None else ScalarClass("float")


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
