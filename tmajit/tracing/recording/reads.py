"""The record of what one trace read from Python.

A read is a function of one object, its holder, and of some values. Reads of objects that the trace made itself are
recorded like any other, and drop out later because no root leads to them.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

from tmajit.ir.errors import Location
from tmajit.language.core.code_origin import Origin, origin_of, origin_of_class
from tmajit.language.core.context import activated, user_location
from tmajit.tracing.control_flow.outer_state import Regions
from tmajit.tracing.python_objects import (
    ABSENT,
    BOUND_METHODS,
    Nature,
    attempt,
    cell_value,
    class_member,
    contents,
    is_inert,
    is_method,
    is_value,
    native_base,
    nature_of,
    own_member,
)

_MOST_WRAPPERS = 16  # around one function; the chain may be a circle
_HELD_FUNCTIONS = {property: ("fget",), staticmethod: ("__func__",), classmethod: ("__func__",)}


@dataclass(eq=False, slots=True)
class Read:
    """`function(holder, *arguments)` gave `value`, or raised if that is ABSENT."""

    function: Callable[..., Any]
    holder: Any
    arguments: tuple[Any, ...]
    key: Hashable
    value: Any = ABSENT
    is_copy: bool = False  # each evaluation makes a new object, such as a view or a bound method

    def evaluate(self) -> Any:
        if self.function is dict.get:
            return dict.get(self.holder, self.arguments[0], ABSENT)
        with activated(None):  # whatever this runs must not add to the kernel
            return attempt(self.function, self.holder, *self.arguments)

    def refresh(self) -> None:
        self.value = self.evaluate()
        self.is_copy = not is_value(self.value) and (self.function is contents or self.evaluate() is not self.value)


def closed_over(function: FunctionType, position: int) -> Any:
    return cell_value((function.__closure__ or ())[position])


def call_again(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: tuple[Any, ...]) -> Any:
    return function(*arguments, **dict(keywords))


def call_method(owner: Any, name: str, arguments: tuple[Any, ...], keywords: tuple[Any, ...]) -> Any:
    return getattr(owner, name)(*arguments, **dict(keywords))


def keyword_default(function: FunctionType, name: str) -> Any:
    return (function.__kwdefaults__ or {})[name]


class Reads:
    def __init__(self, kernel: FunctionType, constants: Iterable[object], regions: Regions) -> None:
        self.roots: dict[int, Any] = {id(kernel): kernel}  # namespaces and functions that every call shares
        self.constants: list[Any] = []  # roots that only the caller should keep alive
        self.uses: Counter[Hashable] = Counter()  # by a read's key, or the name of a closure variable
        self.assigned_cells: set[str] = set()
        self.ran: set[tuple[str, str]] = set()  # the file and name of each function, which rewriting keeps
        self.copies: set[int] = set()
        self.unwatchable: dict[int, Location] = {}  # by object, where it was first read
        self._regions = regions
        self._by_holder: defaultdict[int, dict[Hashable, Read]] = defaultdict(dict)
        self._changed: dict[int, Any] = {}  # holders that tracing may have written to
        self._kernel = kernel
        self.read_closure(kernel)
        for constant in constants:
            self._add_constant(constant)

    def add_root(self, root: object) -> None:
        self.roots[id(root)] = root
        self._regions.note_root(root)

    def _add_constant(self, constant: Any) -> None:
        """A call may pass an equal one that is made anew, so the roots are its parts."""
        class_ = type(constant)
        parts: list[Any] = []
        if is_value(constant):
            return
        if is_method(constant):  # methods are equal only if their instance is the same one
            self.constants.append(constant.__self__)
            parts = [getattr(constant, "__func__", None)]
        elif issubclass(class_, tuple | frozenset):
            parts = [class_, *constant]
        elif class_.__eq__ is object.__eq__:
            self.constants.append(constant)
        elif dataclasses.is_dataclass(class_) and constant.__dataclass_params__.frozen:
            parts = [class_, *(getattr(constant, field.name, None) for field in dataclasses.fields(constant))]
            parts += getattr(constant, "__dict__", {}).values()
        else:  # it stands for those that equal it, so it has to stay
            self.add_root(constant)
        for part in parts:
            self._add_constant(part)

    def _record(self, function: Callable[..., object], holder: object, *arguments: object) -> Read:
        key = (id(holder), function, repr(arguments))
        known = self._by_holder[id(holder)]
        if key not in known:
            read = known[key] = Read(function, holder, arguments, key)
            read.refresh()
            if read.is_copy:
                self.copies.add(id(read.value))
        return known[key]

    def read(self, function: Callable[..., object], holder: object, *arguments: object) -> tuple[Any, Hashable]:
        """Returns the value as it is now, and the read's key."""
        read = self._record(function, holder, *arguments)
        self.uses[read.key] += 1
        # What is read from a copy must be read from the one that the guards make.
        value = read.value if read.is_copy and not is_method(read.value) else read.evaluate()
        if not is_inert(value):
            self._regions.note_read(holder, value, arguments[0] if arguments else None)
        return value, read.key

    def read_contents(self, thing: object) -> None:
        """Whatever reads them may change them too."""
        if nature_of(thing) is Nature.PLAIN or type(thing) in BOUND_METHODS:
            return
        self.may_change(thing)
        read = self._record(contents, thing)
        self.uses[read.key] += 1
        if read.value is ABSENT and id(thing) not in self.unwatchable:
            self.unwatchable[id(thing)] = user_location()

    def read_closure(self, function: FunctionType) -> list[Read]:
        """A frame does not show its cells, so these count as used if any variable of their name was."""
        return [self._record(closed_over, function, position) for position in range(len(function.__closure__ or ()))]

    def may_change(self, holder: object) -> None:
        self._regions.before_change(holder)
        self._changed[id(holder)] = holder

    def of(self, holder: object) -> Iterator[Read]:
        """Once the trace has ended. What the trace changed itself counts as it was left."""
        variables = attempt(object.__getattribute__, holder, "__dict__")
        has_changed = id(holder) in self._changed or id(variables) in self._changed
        for read in list(self._by_holder[id(holder)].values()):
            if self.uses[read.key] > 0:
                if has_changed and (not read.is_copy or read.function is contents):
                    read.refresh()
                yield read
        yield from (read for read in self._implied(holder) if not self.uses[read.key])

    def _implied(self, holder: Any) -> Iterator[Read]:
        """The reads that Python makes with no instruction for them."""
        class_ = type(holder)
        if nature_of(holder) is Nature.TRACED:
            return
        if issubclass(class_, tuple):
            yield self._record(contents, holder)
        if class_ is FunctionType and self._has_run(holder):
            yield from self._of_function(holder)
        elif issubclass(class_, type):
            for base in holder.__mro__:
                special = [name for name, member in vars(base).items() if name[:2] == "__" and self._has_run(member)]
                yield from (self._record(class_member, holder, name) for name in special)
        elif is_method(holder):
            names = ("__self__", "__func__") if class_ is MethodType else ("__self__", "__name__")
            yield from (self._record(getattr, holder, name) for name in names)
        elif class_ in _HELD_FUNCTIONS:
            yield from (self._record(getattr, holder, name) for name in _HELD_FUNCTIONS[class_])
        elif callable(holder) and self._has_run(holder):
            yield self._record(getattr, holder, "__wrapped__")
        if native_base(class_) is not class_ and origin_of_class(class_) is not Origin.SEALED:
            yield self._record(type, holder)

    def _of_function(self, function: FunctionType) -> Iterator[Read]:
        if origin_of(function.__globals__) in (Origin.OURS, Origin.SEALED):
            yield self._record(getattr, function, "__wrapped__")
            return
        yield self._record(getattr, function, "__code__")
        for name, read in zip(function.__code__.co_freevars, self.read_closure(function), strict=True):
            if name in self.assigned_cells:
                read.refresh()
            if self.uses[name] > 0:
                yield read
        defaults = [self._record(keyword_default, function, name) for name in function.__kwdefaults__ or ()]
        defaults += [self._record(getattr, function, "__defaults__")] if function.__defaults__ else []
        # The decorator has fixed the kernel's own, but not the state that they lead to.
        yield from (read for read in defaults if function is not self._kernel or not is_value(read.value))

    def _has_run(self, member: Any) -> bool:
        """Whether it is, or wraps, a function that ran."""
        for _ in range(_MOST_WRAPPERS):
            if type(member) is FunctionType and (member.__code__.co_filename, member.__code__.co_qualname) in self.ran:
                return True
            holds_function = type(member) in (staticmethod, classmethod)
            member = member.__func__ if holds_function else attempt(own_member, member, "__wrapped__")
            if member is ABSENT:
                break
        return False
