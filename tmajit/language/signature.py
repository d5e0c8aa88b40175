"""What the tracer is told about a call, and what it hands back.

    tmajit.language.trace(fn, classes, constants, statics) -> Traced
    tmajit.language.reference(fn, args, constants) -> None

`classes` has one entry per positional parameter of `fn`, and `constants` one per keyword-only parameter that the call
gave (the others take their defaults). `statics(field)` returns the actual value of a `Field` in this call; the tracer
calls it only for `tj.static`. `args` holds numpy arrays, Python numbers and None.

A `Traced` serves every later call with equal classes and constants, as long as `guards()` is true and each field in
`statics` has the value recorded there.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from tmajit.ir.core import Kernel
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


class Log(Protocol):
    """The buffer behind `print` and `assert`: one hidden argument, after the user's.

    It is `words` int64 values, aligned to ALIGNMENT bytes. The IR reads only its `pointer`. Before each launch the
    runtime zeroes the first `header_words`; once the launch has ended it hands a host copy to `report`.
    """

    @property
    def words(self) -> int: ...

    @property
    def header_words(self) -> int: ...

    def used_words(self, header: np.ndarray) -> int:
        """How much of the buffer `report` needs, given its header."""

    def report(self, buffer: np.ndarray) -> None:
        """Prints the records in order, then raises KernelFault if an assert failed."""


@dataclass(frozen=True)
class Traced:
    kernel: Kernel
    guards: Callable[[], bool]  # whether the globals, cells and attributes that tracing read are unchanged
    statics: tuple[tuple[Field, int], ...]  # what `tj.static` read, with the values that it found
    written: tuple[int, ...]  # the user's arguments that the kernel may write
    log: Log | None
