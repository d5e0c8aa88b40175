"""A list that a run-time loop or branch merges is a copy. That shows if it has another name and either one changes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from tmajit.ir.errors import CompileError, Location
from tmajit.language.core.code_origin import Origin, origin_of
from tmajit.language.core.context import user_frame, user_location
from tmajit.tracing.control_flow.snapshots import are_same

ListContents = tuple[list[Any], tuple[Any, ...]]  # a list, and what it held at some time


def lists_in(values: Iterable[object]) -> list[ListContents]:
    found: list[ListContents] = []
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


def _variables_of_callers() -> Iterator[object]:
    frame = user_frame()
    while frame.f_back and frame.f_globals.get("__name__") != "tmajit.tracing.entry":
        if origin_of(frame.f_globals) is not Origin.OURS:
            yield from frame.f_locals.values()
        frame = frame.f_back


@dataclass
class _Frozen:
    items: list[Any]
    before: tuple[Any, ...]
    loc: Location  # of the latest operation that met it unchanged
    has_changed: bool = False


class FrozenLists:
    """The lists that must keep their contents for the rest of one trace."""

    def __init__(self) -> None:
        self._lists: list[_Frozen] = []

    def add_if_aliased(self, sources: list[list[ListContents]], merged: list[ListContents]) -> None:
        """`sources` has, for each path, the lists that went into the merged ones."""
        if not merged:
            return
        named = {id(items) for items, _ in lists_in(_variables_of_callers())}
        for path in sources:
            identities = {id(items) for items, _ in path}
            if identities & named or len(identities) < len(path):
                self._lists += [_Frozen(*each, user_location()) for each in chain(merged, *sources)]
                return

    def before_change(self, holder: object) -> None:
        for frozen in self._lists:
            if frozen.items is holder:
                frozen.has_changed |= not are_same(frozen.items, frozen.before)
                frozen.loc = frozen.loc if frozen.has_changed else user_location()

    def check(self) -> None:
        for frozen in self._lists:
            if frozen.has_changed or not are_same(frozen.items, frozen.before):
                raise CompileError(
                    "a list changes in place, but run-time control flow decides which names refer to it",
                    fix="build a new list instead of changing this one, or use tuples",
                    loc=frozen.loc,
                )
