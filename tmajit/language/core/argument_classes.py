"""The classes of arguments: all that a trace may assume of a call."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tmajit.ir.dtypes import DType
from tmajit.ir.steps import Step

ALIGNMENT = 16  # bytes
SMALL = 2**30
MAX_FORWARD_STRIDE = 2**40  # bytes
INT_MULTIPLE = 16


class TensorClass(NamedTuple):
    """The runtime normalises the strides of length-1 axes and of empty tensors so that they satisfy the class."""

    dtype: DType
    rank: int
    unit_axis: int | None  # the axis whose stride is one element
    aligned: bool  # the base address and every other stride are multiples of ALIGNMENT bytes
    rows_aligned: bool  # the size along `unit_axis` is a multiple of ALIGNMENT bytes
    forward: bool  # every stride is positive and below MAX_FORWARD_STRIDE bytes
    empty: bool
    size_class: str  # "small": fewer than SMALL elements; "medium": every size is below SMALL; "huge"
    group: int  # arguments that may overlap share a group


class ScalarClass(NamedTuple):
    """An int or bool is passed as an int64, and a float as a float32, a float64 or both."""

    kind: str  # "int", "float" or "bool"
    small: bool = False  # an int from -SMALL to SMALL
    aligned: bool = False  # an int that is a multiple of INT_MULTIPLE


ArgumentClass = TensorClass | ScalarClass | None


class Field(NamedTuple):
    """One number of a call, named as in the IR's `arg` op."""

    argument: int
    field: str  # "value", "size" or "stride"; or the op of another step that comes from the call
    axis: int | None = None  # for "disjoint", the other argument

    @staticmethod
    def of(step: Step) -> "Field":
        attrs = step.attrs
        return Field(attrs.get("index", 0), attrs.get("field", step.op), attrs.get("axis", attrs.get("other")))


def general_class(dtype: DType, rank: int) -> TensorClass:
    """The class that assumes nothing."""
    return TensorClass(dtype, rank, None, False, False, False, True, "huge", 0)


def int_class(value: int) -> ScalarClass:
    return ScalarClass("int", small=-SMALL <= value <= SMALL, aligned=value % INT_MULTIPLE == 0)


def unit_axis(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The last axis with a stride of one element, or else the last of length 1, whose stride is free."""
    if 0 in shape:
        return len(shape) - 1
    axes = range(len(shape) - 1, -1, -1)
    dense = next((axis for axis in axes if shape[axis] > 1 and strides[axis] == 1), None)
    return dense if dense is not None else next((axis for axis in axes if shape[axis] == 1), None)


def normalised_strides(shape: Sequence[int], given: Sequence[int], itemsize: int) -> list[int]:
    """With each stride that addresses nothing replaced by one that TMA accepts."""
    strides, empty = list(given), 0 in shape
    if not empty and 1 not in shape:
        return strides
    unit = unit_axis(shape, strides)
    assert unit is not None
    step = ALIGNMENT // itemsize
    strides[unit] = 1
    inner = max(shape[unit], 1)
    for axis in reversed(range(len(shape))):
        if axis != unit and (empty or shape[axis] == 1):
            pitch = inner + -inner % step
            strides[axis] = pitch if pitch * itemsize < MAX_FORWARD_STRIDE else step
        inner = max(inner, shape[axis] * abs(strides[axis]))
    return strides


def tensor_class(dtype: DType, address: int, shape: Sequence[int], strides: Sequence[int], group: int) -> TensorClass:
    """The strides must be normalised."""
    unit = unit_axis(shape, strides)
    pitches = [stride * dtype.itemsize for axis, stride in enumerate(strides) if axis != unit]
    return TensorClass(
        dtype=dtype,
        rank=len(shape),
        unit_axis=unit,
        aligned=math.gcd(address, *pitches) % ALIGNMENT == 0,
        rows_aligned=unit is not None and shape[unit] * dtype.itemsize % ALIGNMENT == 0,
        forward=all(0 < pitch < MAX_FORWARD_STRIDE for pitch in pitches),
        empty=0 in shape,
        size_class=_size_class(shape),
        group=group,
    )


def _size_class(shape: Sequence[int]) -> str:
    if max(shape, default=0) >= SMALL:
        return "huge"
    return "small" if math.prod(shape) < SMALL else "medium"
