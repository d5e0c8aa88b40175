"""What a kernel keeps in memory between calls."""

import weakref
from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class BoundedTable(Generic[_Value]):
    """Drops its oldest entries beyond a limit, and an entry as soon as an object that its key stands for is gone.

    It needs no lock: threads that race can at worst lose an entry.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: dict[Hashable, tuple[_Value, list[weakref.ref[object]]]] = {}

    def get(self, key: Hashable) -> _Value | None:
        entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def put(self, key: Hashable, value: _Value, stands_for: Iterable[object] = ()) -> None:
        forget = partial(_forget, weakref.ref(self), key)
        self._entries.pop(key, None)
        self._entries[key] = value, [weakref.ref(each, forget) for each in stands_for]
        while len(self._entries) > self._limit:
            with suppress(RuntimeError, StopIteration):  # the table changed meanwhile
                self._entries.pop(next(iter(self._entries)), None)


def _forget(table: "weakref.ref[BoundedTable[_Value]]", key: Hashable, gone: object) -> None:
    if alive := table():
        alive._entries.pop(key, None)
