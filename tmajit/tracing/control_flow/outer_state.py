"""The Python state around a run-time loop or branch.

A region's body is run while tracing, however often the kernel will run it. So every change that it makes must either be
carried in the IR (variables, and the items of lists) or be refused.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CellType
from typing import Any

import numpy as np

from tmajit.ir.errors import CompileError, Error
from tmajit.language.core.code_origin import Origin, origin_of
from tmajit.language.core.context import tracer, unobserved, user_frame
from tmajit.tracing.control_flow.reachable_objects import Reach, contents, still_holds
from tmajit.tracing.python_objects import ABSENT, cell_value
from tmajit.tracing.user_errors import blamed

_CARRY_INSTEAD = "keep the value in a variable, or in a list of fixed length; tj.unroll makes a loop run while tracing"


class Slot:
    """A variable, or one item of a list."""

    def __init__(self, holder: CellType | list[Any], index: int, name: str, entry: Any) -> None:
        self.holder = holder
        self.index = index
        self.name = name
        self.entry = entry  # its value before the region

    @property
    def is_variable(self) -> bool:
        return not isinstance(self.holder, list)

    def set(self, value: Any) -> None:
        if isinstance(self.holder, list):
            self.holder[self.index] = value
        elif value is ABSENT:
            del self.holder.cell_contents
        else:
            self.holder.cell_contents = value

    def __hash__(self) -> int:
        return hash((id(self.holder), self.index))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slot) and other.holder is self.holder and other.index == self.index


class Outcome:
    """What one run of a body left in the slots."""

    def __init__(self, changes: dict[Slot, Any]) -> None:
        self.changes = changes

    def __getitem__(self, slot: Slot) -> Any:
        return self.changes.get(slot, slot.entry)

    def items_of(self, items: list[Any]) -> list[Any]:
        """A list's contents as that run left them."""
        return [self.changes.get(Slot(items, index, "", None), item) for index, item in enumerate(items)]


@dataclass
class Regions:
    """One trace's run-time loops and branches."""

    states: list["State"] = field(default_factory=list)  # of those that are open
    aliased: list["Snapshot"] = field(default_factory=list)  # lists that must keep these contents
    failure: Error | None = None  # raised in one of them, so the user's `except` cannot undo it


class State:
    """`roots` are the functions that make up the region, or else its variables."""

    def __init__(self, roots: Iterable[tuple[str, Any]], assigned: Collection[str] = (), *, is_tiles: bool = False):
        self.is_tiles = is_tiles
        self._reach = Reach(roots)
        refuse_iterators(self._reach, assigned)

    def note_use(self, used: np.ndarray) -> None:
        """An array may be large, so it is copied only if its values are about to be used."""
        for array, name in self._reach.arrays:
            if id(array) not in self._reach.containers and np.may_share_memory(array, used):
                self._reach.containers[id(array)] = (array, name, contents(array))

    def slots(self) -> dict[tuple[str, int], Slot]:
        """All of them, under keys that stay the same when the region is traced again."""
        slots = [Slot(cell, 0, name, entry) for cell, name, entry in self._reach.cells.values()]
        for container, name, before in self._reach.containers.values():
            if isinstance(container, list):
                slots += [Slot(container, index, f"{name}[{index}]", entry) for index, entry in enumerate(before)]
        namesakes: Counter[str] = Counter()
        keyed = {}
        for slot in slots:
            namesakes[slot.name] += 1
            keyed[slot.name, namesakes[slot.name]] = slot
        return keyed

    @unobserved
    def check(self) -> None:
        """Refuses the changes that cannot be carried."""
        reach = self._reach
        for container, name, before in reach.containers.values():
            if isinstance(container, list):
                if len(container) != len(before):
                    raise _refusal(f"the list `{name}` changes length")
            elif not still_holds(container, before):
                raise _refusal(f"the {type(container).__name__} `{name}` changes")
        for owner, name, value in reach.attributes.values():
            if getattr(owner, name, ABSENT) is not value:
                raise _refusal(f"the attribute `{name}` is set")
        for variables, name, value in reach.globals.values():
            if variables.get(name, ABSENT) is not value:
                raise _refusal(f"the global `{name}` is set")

    @unobserved
    def rewind(self) -> Outcome:
        """Puts every slot back as it was before the region, and returns what they held."""
        self.check()
        changes = {}
        for cell, name, entry in self._reach.cells.values():
            if cell_value(cell) is not entry:
                changes[Slot(cell, 0, name, entry)] = cell_value(cell)
        for container, name, before in self._reach.containers.values():
            if isinstance(container, list) and not still_holds(container, before):
                for index, (entry, item) in enumerate(zip(before, container, strict=True)):
                    if item is not entry:
                        changes[Slot(container, index, f"{name}[{index}]", entry)] = item
        for slot in changes:
            slot.set(slot.entry)
        return Outcome(changes)

    @contextmanager
    def running(self) -> Iterator[None]:
        b = tracer()
        regions = b.part(Regions)
        regions.states.append(self)
        b.conditional_depth += not self.is_tiles
        try:
            yield
        except Exception as exception:
            regions.failure = blamed(exception)
            raise regions.failure from None
        finally:
            regions.states.pop()
            b.conditional_depth -= not self.is_tiles


def note_use_of_array(states: list[State], used: object) -> None:
    if isinstance(used, np.ndarray):
        for state in states:
            state.note_use(used)


def refuse_iterators(reach: Reach, rebound: Collection[str] = ()) -> None:
    """Their state cannot be compared before and after, so the mention of one is enough."""
    for name in reach.iterators:
        if name not in rebound:
            raise CompileError(
                f"the iterator `{name}` was made outside this run-time loop or branch and cannot advance inside it",
                fix="make it a tuple, or create it inside",
            )


def _refusal(what: str) -> CompileError:
    return CompileError(f"{what} under run-time control flow, which the kernel cannot express", fix=_CARRY_INSTEAD)


Snapshot = tuple[list[Any], tuple[Any, ...]]


def lists_in(values: Iterable[Any]) -> list[Snapshot]:
    found: list[Snapshot] = []
    expanded: set[int] = set()
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if isinstance(value, list):
            found.append((value, tuple(value)))
        if isinstance(value, list | tuple) and id(value) not in expanded:
            expanded.add(id(value))
            waiting.extend(value)
    return found


def freeze_if_aliased(sources: list[list[Snapshot]], merged: list[Snapshot]) -> None:
    """A merged list is a copy. That shows if a source (listed per path) has another name and either list changes."""
    if not merged:
        return
    frame = user_frame()
    variables: list[Any] = []
    while frame.f_back and frame.f_globals.get("__name__") != "tmajit.tracing.entry":
        if origin_of(frame.f_globals) is not Origin.OURS:
            variables.extend(frame.f_locals.values())
        frame = frame.f_back
    named = {id(items) for items, _ in lists_in(variables)}
    for path in sources:
        identities = {id(items) for items, _ in path}
        if identities & named or len(identities) < len(path):
            tracer().part(Regions).aliased += [*merged, *(snapshot for each in sources for snapshot in each)]
            return


def check_aliased_lists() -> None:
    if not all(still_holds(items, before) for items, before in tracer().part(Regions).aliased):
        raise CompileError(
            "a list changes in place, but run-time control flow decides which names refer to it",
            fix="build a new list instead of changing this one, or use tuples",
        )
