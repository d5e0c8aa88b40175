"""The classes of arguments: all that a trace may assume of a call."""

from typing import NamedTuple

from tmajit.ir.dtypes import DType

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
    field: str  # "value" (of an int or bool argument) or "size"
    axis: int | None = None
