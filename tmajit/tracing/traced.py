"""What tracing hands to the runtime."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from tmajit.ir.core import Kernel
from tmajit.ir.hardware.targets import Target
from tmajit.ir.host_program import HostProgram
from tmajit.ir.schedule import Schedule
from tmajit.language.core.argument_classes import ArgumentClass, Field


class Request(NamedTuple):
    """The call that a trace is for."""

    classes: tuple[ArgumentClass, ...]
    constants: Mapping[str, object]
    field: Callable[[Field], Any]
    target: Target
    schedule: Schedule


class Convention(Protocol):
    """For a whole function that takes and returns other things than a flat list of tensors and numbers."""

    @property
    def names(self) -> Sequence[str]:
        """Of the flat arguments."""

    def arranged(self, arguments: Sequence[object]) -> Sequence[object]:
        """The function's positional arguments."""

    def flattened(self, returned: object, arguments: Sequence[object]) -> tuple[object, ...]:
        """The call's results."""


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


class DeviceKernel(NamedTuple):
    """What one launch runs."""

    kernel: Kernel
    schedule: Schedule | None  # if it is not the call's
    log: Log | None


class Estimate(NamedTuple):
    """A candidate that the model weighed, with the host's steps that give its cycles, parts and height."""

    label: str
    cycles: int
    parts: int
    height: int | None


def always() -> bool:
    """The guards of a trace that has read nothing that can change."""
    return True


@dataclass(frozen=True)
class Traced:
    """It serves each call with equal classes and constants, while `guards()` and the host's expectations hold."""

    kernel: Kernel  # the function's own ops, before they are cut into launches
    host: HostProgram
    kernels: tuple[DeviceKernel, ...]  # one for each launch
    guards: Callable[[], bool]  # whether all that tracing read from Python is unchanged
    statics: tuple[tuple[Field, int], ...]  # what `tj.static` read, with the values that it found
    written: tuple[int, ...]  # the user's arguments that the kernel may write
    target: str | None  # if it serves only one
    chosen: tuple[tuple[str, object], ...] = ()  # the constants that were left to the compiler
    estimates: tuple[Estimate, ...] = ()
