"""Finds the Python state that a run-time loop or branch could change: its variables, and what they lead to.

The walk follows the names in the bytecode, since it must be made before the code runs. It does not enter the standard
library or the array libraries.
"""

import dis
import functools
import inspect
import io
import operator
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from tmajit.language.core.code_origin import Origin, origin_of, origin_of_class
from tmajit.language.core.context import unobserved
from tmajit.tracing.python_objects import ABSENT, ATOMS, cell_value

_CONTAINERS = (list, dict, set, deque, bytearray)
_REFLECTION = {"getattr", "setattr", "delattr", "hasattr", "vars"}


class Names(NamedTuple):
    """What a code object and those within it mention."""

    globals: frozenset[str]
    attributes: frozenset[str]
    optional: frozenset[str]  # attributes whose absence matters
    modules: frozenset[str]


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> Names:
    found: dict[str, set[str]] = {field: set() for field in Names._fields}
    for instruction in dis.get_instructions(code):
        action, _, subject = instruction.opname.partition("_")
        if subject in ("GLOBAL", "NAME"):
            found["modules" if action == "IMPORT" else "globals"].add(instruction.argval)
        elif subject in ("ATTR", "METHOD", "FROM", "SUPER_ATTR"):
            found["optional" if action in ("STORE", "DELETE") else "attributes"].add(instruction.argval)
    if found["globals"] & _REFLECTION:
        found["optional"].update(constant for constant in code.co_consts if isinstance(constant, str))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            for field, names in zip(Names._fields, _names_in(constant), strict=True):
                found[field] |= names
    return Names(*map(frozenset, found.values()))


def contents(container: Any) -> tuple[Any, ...] | bytes:
    if isinstance(container, np.ndarray):
        return container.tobytes()
    if isinstance(container, bytearray):
        return bytes(container)
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


def still_holds(container: Any, before: tuple[Any, ...] | bytes) -> bool:
    now = contents(container)
    if isinstance(before, bytes):
        return now == before
    return len(now) == len(before) and all(map(operator.is_, now, before))


class Reach:
    """Each table holds (holder, name, value found). Containers have their contents for a value."""

    @unobserved
    def __init__(self, roots: Iterable[tuple[str, Any]]) -> None:
        self.cells: dict[int, tuple[CellType, str, Any]] = {}
        self.globals: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        self.attributes: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self.containers: dict[int, tuple[Any, str, Any]] = {}
        self.arrays: list[tuple[np.ndarray, str]] = []
        self.iterators: list[str] = []
        self._seen: dict[int, Any] = {}
        self._objects: list[Any] = []
        self._names: set[str] = set()
        self._optional: set[str] = set()
        self._reflective = False
        self._waiting = list(roots)
        asked: dict[int, set[str]] = {}
        while self._waiting:  # a method that is found may mention attributes of objects found earlier
            while self._waiting:
                self._visit(*self._waiting.pop())
            for holder in self._objects:
                names = self._names | self._optional
                if self._reflective and not isinstance(holder, type | ModuleType):
                    names |= set(getattr(holder, "__dict__", ()))
                for name in sorted(names - asked.get(id(holder), set())):
                    self._visit_attribute(holder, name)
                asked[id(holder)] = names

    def _visit(self, name: str, thing: Any) -> None:
        if type(thing) in ATOMS or thing is ABSENT or id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        if isinstance(thing, FunctionType):
            self._visit_function(name, thing)
        elif isinstance(thing, MethodType):
            self._follow(name, [thing.__func__, thing.__self__])
        elif isinstance(thing, functools.partial):
            self._follow(name, [thing.func, thing.args, thing.keywords])
        elif isinstance(thing, ModuleType):
            if origin_of(vars(thing)) is Origin.USER:
                self._objects.append(thing)
        elif inspect.isbuiltin(thing):
            self._follow(name, [thing.__self__])  # as in `push = items.append`
        elif isinstance(thing, type):
            if origin_of_class(thing) is Origin.USER:
                self._visit_object(thing, thing)
        elif origin_of_class(type(thing)) is not Origin.OURS:
            self._visit_data(name, thing)

    def _follow(self, name: str, things: Iterable[Any]) -> None:
        self._waiting.extend((name, thing) for thing in things if type(thing) not in ATOMS)

    def _visit_function(self, name: str, function: FunctionType) -> None:
        if origin_of(function.__globals__) is not Origin.USER:
            self._follow(name, [getattr(function, "__wrapped__", None)])
            return
        names = _names_in(function.__code__)
        self._names |= names.attributes
        self._optional |= names.optional
        self._reflective |= bool(names.globals & _REFLECTION) or function.__name__ == "__getattr__"
        for variable in sorted(names.globals):
            value = function.__globals__.get(variable, ABSENT)
            self.globals[id(function.__globals__), variable] = (function.__globals__, variable, value)
            self._follow(variable, [value])
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self.cells[id(cell)] = (cell, variable, cell_value(cell))
            self._follow(variable, [cell_value(cell)])
        self._follow(name, [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()])
        self._follow(name, [sys.modules.get(module) for module in sorted(names.modules)])
        if function.__dict__:
            self._objects.append(function)

    def _visit_data(self, name: str, thing: Any) -> None:
        if isinstance(thing, _CONTAINERS):
            before = contents(thing)
            self.containers[id(thing)] = (thing, name, before)
            self._follow(name, () if isinstance(before, bytes) else before)
        elif isinstance(thing, np.ndarray):
            self.arrays.append((thing, name))
        elif isinstance(thing, tuple | frozenset):
            self._follow(name, thing)
        elif isinstance(thing, Iterator) and not isinstance(thing, (io.IOBase, *weakref.ProxyTypes)):
            self.iterators.append(name)
        if type(thing) not in (*_CONTAINERS, np.ndarray, tuple, frozenset):
            self._visit_object(thing, type(thing))

    def _visit_object(self, thing: Any, class_: type) -> None:
        self._objects.append(thing)
        for base in class_.__mro__:
            if origin_of_class(base) is Origin.USER:  # operators call these without naming them
                special = [member for name, member in vars(base).items() if name.startswith("__")]
                self._follow(class_.__name__, filter(inspect.isfunction, special))

    def _visit_attribute(self, holder: Any, name: str) -> None:
        value = inspect.getattr_static(holder, name, ABSENT)
        if isinstance(value, MemberDescriptorType):
            value = getattr(holder, name, ABSENT)
        elif hasattr(type(value), "__get__") and not _is_stored_in(holder, name):
            self._follow(name, [value, *(getattr(value, part, None) for part in ("__func__", "fget", "func"))])
            if isinstance(value, FunctionType):
                class_ = holder if isinstance(holder, type) else type(holder)
                self.attributes[id(class_), name] = (class_, name, value)
            return
        self._follow(name, [value])
        matters = value is not ABSENT or (name in self._optional and not hasattr(type(holder), "__getattr__"))
        if matters and getattr(holder, name, ABSENT) is value:  # some attributes are made anew for each read
            self.attributes[id(holder), name] = (holder, name, value)


def _is_stored_in(holder: Any, name: str) -> bool:
    """Whether reading the attribute gives the stored object itself, rather than what a descriptor makes of it."""
    with suppress(TypeError):
        return not isinstance(holder, type) and name in vars(holder)
    return False
