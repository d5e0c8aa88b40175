"""All that it takes to run the calls that one trace serves."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tmajit.ir.host_program import HostProgram
from tmajit.ir.program import Program
from tmajit.language.core.argument_classes import Field
from tmajit.tracing.traced import Log

Range = tuple[Field, int, int]  # with the least and the greatest value


@dataclass(frozen=True, eq=False)
class Executable:
    host: HostProgram
    programs: tuple[Program, ...]  # one for each launch, like the logs
    logs: tuple[Log | None, ...]
    written: tuple[int, ...]  # the user's arguments that it may write
    guards: Callable[[], bool]  # whether it still stands for the kernel's source
    ranges: tuple[Range, ...] = ()  # outside which another one may be chosen
    cubins: dict[int, bytes] = field(default_factory=dict, repr=False)  # by launch
