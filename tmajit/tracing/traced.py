"""What tracing hands to the runtime."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tmajit.ir.core import Kernel
from tmajit.language.core.argument_classes import Field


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
    """It serves each call with equal classes and constants, while `guards()` holds and `statics` are the same."""

    kernel: Kernel
    guards: Callable[[], bool]  # whether all that tracing read from Python is unchanged
    statics: tuple[tuple[Field, int], ...]  # what `tj.static` read, with the values that it found
    written: tuple[int, ...]  # the user's arguments that the kernel may write
    log: Log | None
