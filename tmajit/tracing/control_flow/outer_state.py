"""The Python state around a run-time loop or branch.

A region's body is run while tracing, however often the kernel will run it. So every change that it makes to an outer
object, one that is older than the region, must either be carried in the IR (variables, and the items of lists) or be
refused. The body can get at such an object only from its variables and globals, by reads that the recorder reports. So
what is read from an outer object is outer too, and gets a snapshot just before the first operation that may change it.
"""

import functools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import CellType, FunctionType, ModuleType
from typing import Any

from tmajit.ir.errors import CompileError, Error
from tmajit.language.core.code_origin import Origin, is_traced, is_within, origin_of, origin_of_class
from tmajit.language.core.context import is_user_frame, tracer, unobserved
from tmajit.tracing.control_flow.aliased_lists import FrozenLists
from tmajit.tracing.control_flow.snapshots import Snapshot
from tmajit.tracing.python_objects import ABSENT, BOUND_METHODS, Nature, cell_value, is_inert, nature_of, parts
from tmajit.tracing.user_errors import blamed

_MEMOISING_LIBRARIES = ("functools", "enum", "pathlib", "copyreg")  # they keep caches in the user's objects
_MOST_SEARCHED = 64  # objects, for the lists that a region may carry


class Slot:
    """A variable, or one item of a list."""

    def __init__(self, holder: CellType | list[Any], index: int, name: str, entry: object) -> None:
        self.holder = holder
        self.index = index
        self.name = name
        self.entry = entry  # its value before the region

    @property
    def is_variable(self) -> bool:
        return not isinstance(self.holder, list)

    @property
    def value(self) -> Any:
        return self.holder[self.index] if isinstance(self.holder, list) else cell_value(self.holder)

    def set(self, value: object) -> None:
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


class Regions:
    """One trace's run-time loops and branches. The recorder tells them what the trace reads, and may change."""

    def __init__(self) -> None:
        self.open: list[OuterState] = []
        self.frozen = FrozenLists()
        self.failure: Error | None = None  # raised in one of them, so the user's `except` cannot undo it

    def note_root(self, root: object) -> None:
        """It is outer for all of them, unless it is a library's own globals."""
        for state in self.open:
            if id(root) not in state.names and (type(root) is not dict or origin_of(root) is Origin.USER):
                state.add(root, getattr(root, "__name__", ""))

    def note_read(self, holder: object, value: object, key: object) -> None:
        for state in self.open:
            if state.is_as_it_was(holder) and id(value) not in state.names:
                name = state.names[id(holder)]
                if type(key) is str and not name:
                    name = key
                elif type(key) is str and not key.startswith("_") and nature_of(holder) is not Nature.CONTAINER:
                    name = f"{name}.{key}"
                state.add(value, name)

    def before_change(self, holder: object) -> None:
        self.frozen.before_change(holder)
        for state in self.open:
            if id(holder) in state.names and not _is_memoising():
                state.snapshot(holder).before_change()


def _is_memoising() -> bool:
    frame = sys._getframe(1)
    while frame.f_back and not is_user_frame(frame):
        if is_within(frame.f_globals.get("__name__"), _MEMOISING_LIBRARIES):
            return True
        frame = frame.f_back
    return False


class OuterState:
    """`roots` are the functions that make up the region, or else its variables."""

    @unobserved
    def __init__(self, roots: Iterable[tuple[str, object]], *, is_tiles: bool = False) -> None:
        self.is_tiles = is_tiles
        self.names: dict[int, str] = {}  # of the outer objects that are known so far
        self._objects: list[object] = []  # the same, which this keeps alive
        self._variables: dict[int, Slot] = {}
        self._snapshots: dict[int, Snapshot] = {}
        self._regions = tracer().part(Regions)
        for name, root in roots:
            self.add(root, name)
        self._find_lists()

    def add(self, thing: object, name: str) -> None:
        """Notes an outer object, and those that Python takes out of it with no read that the recorder would see."""
        waiting = [(thing, name)]
        while waiting:
            thing, name = waiting.pop()
            if id(thing) in self.names or is_inert(thing):
                continue
            self.names[id(thing)] = name
            self._objects.append(thing)
            if type(thing) is FunctionType:
                waiting += self._add_variables(thing)
            waiting += [(part, name) for part in _unseen_parts(thing)]

    def _add_variables(self, function: FunctionType) -> list[tuple[object, str]]:
        """Returns the values and names of those that are new."""
        found, is_carried = [], is_traced(function.__globals__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._variables:
                found.append((value := cell_value(cell), name))
                if is_carried:
                    self._variables[id(cell)] = Slot(cell, 0, name, value)
        return found

    def _find_lists(self) -> None:
        """A loop can start from a guess at its types only for the slots that it knows before its body has run."""
        position = searched = 0
        while position < len(self._objects) and searched < _MOST_SEARCHED:
            thing, position = self._objects[position], position + 1
            if not _may_hold_lists(thing):
                continue
            searched += 1
            for state in (*self._regions.open, self):
                if state.is_as_it_was(thing) and isinstance(thing, list):
                    state.snapshot(thing)
                elif state.is_as_it_was(thing):
                    state._add_parts(Snapshot(thing, state.names[id(thing)]))

    def is_as_it_was(self, thing: object) -> bool:
        """Whether it is an outer object that nothing can have changed."""
        return id(thing) in self.names and id(thing) not in self._snapshots

    def snapshot(self, thing: object) -> Snapshot:
        if id(thing) not in self._snapshots:
            self._snapshots[id(thing)] = Snapshot(thing, self.names[id(thing)])
            self._add_parts(self._snapshots[id(thing)])
        return self._snapshots[id(thing)]

    def _add_parts(self, snapshot: Snapshot) -> None:
        for part in snapshot.parts:
            self.add(part, snapshot.name)

    def refuse_iterators(self) -> None:
        """For a region in which tmajit itself advances them, unseen by the recorder."""
        for thing in list(self._objects):
            if nature_of(thing) is Nature.ITERATOR:
                self.snapshot(thing)
        self._refuse_changes()

    def _refuse_changes(self) -> None:
        for snapshot in self._snapshots.values():
            if difference := snapshot.difference():
                raise CompileError(
                    f"{difference} under run-time control flow, which the kernel cannot express",
                    fix="keep the value in a variable, or in a list of fixed length; or create the object inside; "
                    "tj.unroll makes a loop run while tracing",
                    loc=snapshot.loc,
                )

    def _items(self) -> Iterator[tuple[list[Any], int, str, Any]]:
        for snapshot in self._snapshots.values():
            if isinstance(snapshot.holder, list):
                for index, entry in enumerate(snapshot.items or ()):
                    yield snapshot.holder, index, snapshot.name, entry

    def slots(self) -> dict[tuple[str, int], Slot]:
        """Those known so far, under keys that stay the same when the region is traced again."""
        items = (Slot(holder, index, f"{name}[{index}]", entry) for holder, index, name, entry in self._items())
        namesakes: Counter[str] = Counter()
        keyed = {}
        for slot in (*self._variables.values(), *items):
            namesakes[slot.name] += 1
            keyed[slot.name, namesakes[slot.name]] = slot
        return keyed

    @unobserved
    def rewind(self) -> Outcome:
        """Puts every slot back as it was before the region, and returns what they held. Refuses other changes."""
        self._refuse_changes()
        changes = {slot: slot.value for slot in self._variables.values() if slot.value is not slot.entry}
        for holder, index, name, entry in self._items():
            if holder[index] is not entry:
                changes[Slot(holder, index, f"{name}[{index}]", entry)] = holder[index]
        for slot in changes:
            slot.set(slot.entry)
        return Outcome(changes)

    def open(self) -> None:
        self._regions.open.append(self)
        tracer().conditional_depth += not self.is_tiles

    def close(self) -> None:
        self._regions.open.remove(self)
        tracer().conditional_depth -= not self.is_tiles

    @contextmanager
    def running(self) -> Iterator[None]:
        self.open()
        try:
            yield
        except Exception as exception:
            self._regions.failure = blamed(exception)
            raise self._regions.failure from None
        finally:
            self.close()


def _unseen_parts(thing: Any) -> Iterable[object]:
    class_ = type(thing)
    if class_ is FunctionType:
        return (*(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values())
    if issubclass(class_, tuple):
        return (class_, *tuple.__iter__(thing))
    if class_ in (*BOUND_METHODS, property, staticmethod, classmethod, functools.partial):
        return parts(thing)
    if issubclass(class_, type):  # operators and constructors call its methods
        return (*thing.__bases__, *vars(thing).values()) if origin_of_class(thing) is Origin.USER else ()
    return (class_,)


def _may_hold_lists(thing: object) -> bool:
    if issubclass(type(thing), (type, ModuleType, FunctionType, tuple, *BOUND_METHODS)):
        return False
    return nature_of(thing) in (Nature.PLAIN, Nature.CONTAINER, Nature.WRAPPER)
