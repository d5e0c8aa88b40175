"""What is known of an instruction before it runs: where it came from, what it names, and where it may lead."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tmajit.ir.errors import Location

Registers = list[np.ndarray]  # of a warp, each with a value for every lane. The arrays are never changed in place.
Reader = Callable[[Registers], np.ndarray]


@dataclass(eq=False, slots=True)
class Instruction:
    opcode: str
    line: int
    locations: tuple[Location, ...]  # the source line, then the lines that it was inlined at
    guard: int | None = None
    guard_flip: int = 0  # all ones under `@!p`
    reads: set[int] = field(default_factory=set)
    writes: set[int] = field(default_factory=set)
    registers: frozenset[int] = frozenset()
    targets: Sequence[int] = ()
    falls_through: bool = True
    is_meeting_point: bool = False  # lanes that have diverged may join up here
    is_aligned: bool = False  # every live lane of the warp must run it together
    members: Reader | None = None  # or the lanes of this mask must
    is_plain_store: bool = False

    @property
    def location(self) -> Location | None:
        return self.locations[0] if self.locations else None
