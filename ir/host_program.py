"""What the host does for one call of a kernel: it checks, allocates, launches and returns.

A buffer is an argument or, numbered on from those, an allocation; a `pointer` step names one. Other numbers are
positions of steps. All fields are plain data.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tmajit.ir.steps import Step, Steps, Term

LOG = "the print and assert log"  # as an argument of a launch
UNALLOCATED = 256  # an allocation's address in the checks, which depend on its alignment alone


class View(NamedTuple):
    buffer: int
    dtype: str
    offset: int  # in elements, like the strides
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    def moved(self, position_of: Callable[[int], int]) -> "View":
        sizes, strides = (tuple(map(position_of, each)) for each in (self.sizes, self.strides))
        return View(self.buffer, self.dtype, position_of(self.offset), sizes, strides)


class Allocation(NamedTuple):
    """A dense, row-major array."""

    name: str
    view: View


class Launch(NamedTuple):
    """The arguments of one device kernel: each a view, a number's step, None or LOG."""

    names: tuple[str, ...]
    arguments: tuple[View | int | str | None, ...]


@dataclass(frozen=True)
class HostProgram:
    arity: int
    steps: tuple[Step, ...]
    launches: tuple[Launch, ...]
    allocations: tuple[Allocation, ...] = ()
    results: tuple[View | int, ...] = ()  # a view of an allocation, or a whole buffer by its number
    returns_tuple: bool = False

    @property
    def returned_allocations(self) -> list[int]:
        """Their buffers. The other allocations are workspace."""
        buffers = (each if isinstance(each, int) else each.buffer for each in self.results)
        return [buffer for buffer in dict.fromkeys(buffers) if buffer >= self.arity]

    def over(self, steps: Steps, terms: Sequence[Term]) -> "HostProgram":
        """The same program, once `steps.include` has given these terms for its steps."""

        def position_of(old: int) -> int:
            return terms[old].position

        def moved(argument: View | int | str | None) -> View | int | str | None:
            if isinstance(argument, View):
                return argument.moved(position_of)
            return position_of(argument) if isinstance(argument, int) else argument

        return HostProgram(
            self.arity,
            tuple(steps.steps),
            tuple(Launch(each.names, tuple(map(moved, each.arguments))) for each in self.launches),
            tuple(Allocation(each.name, each.view.moved(position_of)) for each in self.allocations),
            tuple(each if isinstance(each, int) else each.moved(position_of) for each in self.results),
            self.returns_tuple,
        )
