"""A program together with what a launch needs from its trace."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tmajit.backends.cuda.driver import Device
from tmajit.backends.cuda.functions import Function
from tmajit.runtime.launch.host_program import HostProgram
from tmajit.tracing.traced import Log


@dataclass(eq=False)
class Executable:
    host: HostProgram
    written: tuple[int, ...]  # the user's arguments that it may write
    guards: Callable[[], bool]  # whether it still stands for the kernel's source
    log: Log | None
    cubin: bytes | None = field(default=None, repr=False)
    loaded: dict[Device, Function] = field(default_factory=dict, repr=False)
