"""What Python's operations on attributes and items read.

Code that is written in Python is followed, and its own instructions say what it reads. Native code may read all that
can be got out of its operands, so those are *consumed*: their contents are watched, at any depth.
"""

import enum
import functools
import gc
import operator
import sys
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from types import FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from tmajit.language.core.code_origin import Origin, is_followable, origin_of
from tmajit.tracing.python_objects import (
    ABSENT,
    BOUND_METHODS,
    INERT,
    Nature,
    attempt,
    class_member,
    is_inert,
    is_method,
    is_value,
    native_base,
    nature_of,
    own_member,
    within,
)
from tmajit.tracing.recording.reads import Reads, call_again, call_method

UNKNOWN: Any = object()
# These stand for objects that followed code has just made, and whose own code will be followed.
NEW_FUNCTION, NEW_GENERATOR = object(), object()

_DICT_VIEWS = {
    type(getattr(kind(), name)()): wraps
    for kind in (dict, OrderedDict)
    for name, wraps in (("keys", 0), ("values", 0), ("items", 1))
}


class Returns(enum.Enum):
    """What an operation does with the values that functions return to it."""

    AS_RESULT = enum.auto()
    PASSES_ON = enum.auto()
    CONSUMES = enum.auto()
    IS_OUTPUT = enum.auto()  # so nothing that it calls matters


@dataclass(eq=False, slots=True)
class Operand:
    """What is known of one value on a frame's stack.

    An unknown one is new, or else something within `source`, inside `wraps` layers of containers that are new.
    """

    value: Any = UNKNOWN
    source: Any = None
    wraps: int = 0
    returns: Returns = Returns.PASSES_ON
    key: Hashable = None  # of the read that gave it

    @property
    def is_known(self) -> bool:
        return self.value is not UNKNOWN

    @property
    def origin(self) -> Any:
        return self.source if self.value is UNKNOWN else self.value


Keywords = dict[str, Operand]


def known(value: object, key: Hashable = None) -> Operand:
    return Operand(UNKNOWN if value is ABSENT else value, key=key)


def any_of(operands: Iterable[Operand], wraps: int = 0) -> Operand:
    operands = list(operands)
    inner = min((each.wraps for each in operands if nature_of(each.value) not in INERT), default=0)
    return Operand(source=tuple(each.origin for each in operands), wraps=wraps + inner)


def are_values(operands: Iterable[Operand]) -> bool:
    return all(each.is_known and is_value(each.value) for each in operands)


def is_generator(operand: Operand) -> bool:
    return operand.value is NEW_GENERATOR or type(operand.value) is GeneratorType


def followed_function(callee: Any) -> FunctionType | None:
    """The function whose instructions will be seen if this is called."""
    while True:
        if type(callee) in (MethodType, staticmethod):
            callee = callee.__func__
        elif type(callee) is functools.partial:
            callee = callee.func
        elif type(callee) is not FunctionType:
            return None
        elif origin_of(callee.__globals__) is Origin.OURS:
            callee = vars(callee).get("__wrapped__")  # by tj.function
        else:
            return callee if is_followable(callee.__globals__) else None


def has_followed(thing: object, method: str) -> bool:
    return followed_function(class_member(type(thing), method)) is not None


def _runs_followed_code(owner: object, name: str) -> bool:
    """Whether reading the attribute does."""
    if has_followed(owner, "__getattribute__"):
        return True
    member, own = class_member(type(owner), name), attempt(own_member, owner, name)
    if member is ABSENT and own is ABSENT:
        hook = vars(owner).get("__getattr__") if issubclass(type(owner), ModuleType) else None
        return has_followed(owner, "__getattr__") or bool(followed_function(hook))
    if own is not ABSENT and not hasattr(type(member), "__set__"):
        return issubclass(type(owner), type) and has_followed(own, "__get__")
    getter = member.fget if issubclass(type(member), property) else None
    return has_followed(member, "__get__") or bool(followed_function(getter))


class Accesses:
    """Each method records the reads of an operation that is about to run, and returns what is known of its result."""

    def __init__(self, reads: Reads) -> None:
        self.reads = reads
        self.handed_over: dict[int, Any] = {}  # objects whose methods native code may call

    def consumed(self, *operands: Operand) -> Operand:
        """The result remembers only the objects that may have more to read."""
        holders = []
        origins = [origin for each in operands if not is_inert(origin := each.origin) and origin is not NEW_FUNCTION]
        for thing in within(*origins) if origins else ():
            self._hand_over(thing)
            nature, class_ = nature_of(thing), type(thing)
            if nature in (Nature.PLAIN, Nature.WRAPPER) or (nature is Nature.CONTAINER and class_.__dictoffset__):
                holders.append(thing)
        return Operand(source=tuple(holders), returns=Returns.CONSUMES)

    def _hand_over(self, thing: object) -> None:
        self.handed_over[id(thing)] = thing
        self.reads.read_contents(thing)

    def release(self, *operands: Operand) -> None:
        """They go where they will be seen again if they are used. A copy will not: it is not the object that goes."""
        for each in operands:
            if id(each.value) in self.reads.copies and type(each.value) not in BOUND_METHODS:
                self.consumed(each)

    def written(self, target: Operand) -> None:
        for thing in [target.value] if target.is_known else within(target.source):
            self.reads.may_change(thing)

    def items(self, container: Operand) -> Operand:
        """Any of its items, whose own contents are not read yet."""
        if container.wraps:
            return Operand(source=container.source, wraps=container.wraps - 1)
        if type(container.value) in _DICT_VIEWS:
            self._hand_over(container.value)
            (whole,) = (each for each in gc.get_referents(container.value) if issubclass(type(each), dict))
            return Operand(source=whole, wraps=_DICT_VIEWS[type(container.value)])
        nature = nature_of(container.value)
        if not container.is_known or nature in (Nature.WRAPPER, Nature.DATA):
            return Operand(source=self.consumed(container).source)
        if nature in INERT:
            return Operand()
        self.release(container)
        self._hand_over(container.value)
        if is_generator(container):
            return Operand(returns=Returns.AS_RESULT)
        return Operand(source=container.value)

    def hashed(self, key: Operand) -> None:
        """An array's hash is its identity."""
        if nature_of(key.value) is not Nature.DATA:
            self.consumed(key)

    def attribute(self, owner: Operand, name: str) -> Operand:
        if owner.is_known:
            return self._attribute(owner.value, name)
        if owner.wraps:
            owner = self.consumed(owner)
        candidates = list(within(owner.source))
        found = [self._attribute(each, name) for each in candidates]
        self.release(*found)
        # The owner may also be a new object, which holds one of them under this name.
        return any_of([*found, *(known(each) for each in candidates if nature_of(each) is Nature.PLAIN)])

    def _attribute(self, owner: object, name: str) -> Operand:
        class_, nature = type(owner), nature_of(owner)
        if nature is Nature.TRACED:
            return Operand()
        if nature is Nature.VALUE or (class_ is ModuleType and origin_of(vars(owner)) is Origin.OURS):
            return known(attempt(getattr, owner, name))
        if class_ is ModuleType and sys.modules.get(vars(owner).get("__name__", "")) is owner:
            self.reads.add_root(owner)  # the import system may have handed it out
        if class_ is super:
            return self._inherited(owner, name)
        if _runs_followed_code(owner, name):
            return Operand(source=self.stored(owner, name).source, returns=Returns.AS_RESULT)
        if native_base(class_) is not class_ and class_member(class_, name) is not ABSENT:
            self.reads.read(class_member, class_, name)  # the owner may be new, and its class not
        result = known(*self.reads.read(getattr, owner, name))
        if nature is Nature.DATA and nature_of(result.value) is Nature.ITERATOR:  # as `array.flat` is
            return self.consumed(known(owner))
        return result

    def stored(self, owner: object, name: str) -> Operand:
        """An attribute as it is kept, before any descriptor or hook has run."""
        if issubclass(type(owner), ModuleType):
            self.reads.read(own_member, owner, "__getattr__")
        member, own = self.reads.read(class_member, type(owner), name), self.reads.read(own_member, owner, name)
        return Operand(source=(member[0], own[0]))

    def _inherited(self, proxy: Any, name: str) -> Operand:
        class_, instance = proxy.__self_class__, proxy.__self__
        member, _ = self.reads.read(class_member, class_, name, class_.__mro__.index(proxy.__thisclass__) + 1)
        if issubclass(type(member), property) or has_followed(member, "__get__"):
            return Operand(source=(member, instance), returns=Returns.AS_RESULT)
        return known(attempt(getattr, proxy, name))

    def item(self, container: Operand, key: Operand) -> Operand:
        holder = container.value
        if container.is_known and has_followed(holder, "__getitem__"):
            self.release(container, key)
            return Operand(returns=Returns.AS_RESULT)
        if not (container.is_known and are_values([key])):
            self.consumed(key)
            return self.items(container)
        if type(holder) is tuple or nature_of(holder) is Nature.VALUE:
            return known(attempt(operator.getitem, holder, key.value))
        if issubclass(type(holder), dict):
            return self.entry(holder, key.value)
        if nature_of(holder) is Nature.CONTAINER and type(key.value) is slice:
            return any_of([self.items(container)], wraps=1)
        if nature_of(holder) not in (Nature.CONTAINER, Nature.DATA):
            return self.items(container)
        return known(*self.reads.read(operator.getitem, holder, key.value))

    def entry(self, holder: dict[Any, Any], key: object) -> Operand:
        if attempt(hash, key) is ABSENT:
            return Operand()
        result = known(*self.reads.read(dict.get, holder, key))
        if not result.is_known and hasattr(type(holder), "__missing__"):
            self.reads.may_change(holder)
        return result

    def contains(self, container: Operand, key: Operand) -> Operand:
        if container.is_known and has_followed(container.value, "__contains__"):
            self.release(container, key)
        elif issubclass(type(container.value), Mapping | set) and are_values([key]):
            self.reads.read(operator.contains, container.value, key.value)
        elif issubclass(type(container.value), dict | set):
            self.items(container)
            self.hashed(key)
        else:
            self.consumed(container, key)
        return Operand(returns=Returns.CONSUMES)

    def length(self, container: Operand) -> Operand:
        holder = container.value
        if container.is_known and has_followed(holder, "__len__"):
            return Operand(returns=Returns.AS_RESULT)
        if container.is_known and nature_of(holder) in (Nature.CONTAINER, Nature.DATA):
            return known(self.reads.read(len, holder)[0])
        self.items(container)
        return Operand()

    def test(self, condition: Operand) -> Operand:
        """Its truth."""
        if nature_of(condition.value) is Nature.CONTAINER:
            self.length(condition)
        elif not condition.is_known or any(hasattr(type(condition.value), name) for name in ("__bool__", "__len__")):
            self.items(condition)
        return Operand(returns=Returns.CONSUMES)

    def asked(self, function: Any, arguments: list[Operand], keywords: Keywords) -> Operand | None:
        """A call that has no effect, so that the guards can make it again if its arguments are values."""
        if not are_values([*arguments, *keywords.values()]):
            return None
        positional = tuple(each.value for each in arguments)
        named = tuple((name, each.value) for name, each in keywords.items())
        if is_method(function):  # which is a copy
            return known(self.reads.read(call_method, function.__self__, function.__name__, positional, named)[0])
        return known(self.reads.read(call_again, function, positional, named)[0])

    def receive(self, result: Operand | None, values: list[Any]) -> None:
        """Completes a result, once its operation has run, with what the functions that it called returned."""
        if result is None or result.is_known or result.returns is Returns.CONSUMES:
            holders = self.consumed(known(tuple(values))).source
            if result is not None:
                result.source = (result.source, holders)
        elif result.returns is Returns.AS_RESULT and len(values) == 1 and values[0] is not NotImplemented:
            result.value = values[0]
        else:
            result.source = (result.source, tuple(values))
