"""What the native functions read that are given the names of attributes, or that go through all of them."""

import inspect
import operator
import re
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from tmajit.tracing.python_objects import INERT, is_among, module_of, name_of, native_base, nature_of, owner_of, within
from tmajit.tracing.recording.accesses import Accesses, Operand, any_of, known

_GETTER_TYPES = (operator.attrgetter, operator.methodcaller)
_READ_EVERY_ATTRIBUTE = {"dir", "__dir__", "__reduce__", "__reduce_ex__", "__getstate__"}
_ANY_GETTER = operator.attrgetter("")  # stands for one whose names are not known


def reflected(accesses: Accesses, function: object, operands: list[Operand]) -> Operand | None:
    """The result of a call, if it is one of those."""
    owner, name = owner_of(function), name_of(function)
    if (function is getattr or function is hasattr) and len(operands) > 1:
        subject, key, *default = operands
        found = accesses.attribute(subject, key.value) if type(key.value) is str else _every(accesses, subject)
        if function is hasattr:
            return Operand()
        return any_of([found, *default]) if default and not found.is_known else found
    if name == "__getattribute__" and operands and type(operands[0].value) is str:
        return accesses.stored(owner, operands[0].value)
    if function is vars and operands:
        return accesses.attribute(operands[0], "__dict__")
    if function is _ANY_GETTER:
        return _everything(accesses, any_of(operands))
    if type(function) in _GETTER_TYPES:
        return chained(accesses, any_of(operands), re.findall(r"\w+", repr(function).partition("(")[2]))
    if is_among(function, _GETTER_TYPES):  # with names that are not known, or it would have been folded
        return known(_ANY_GETTER)
    if type(owner) is str and name in ("format", "format_map"):
        return accesses.consumed(chained(accesses, any_of(operands), re.findall(r"\.(\w+)", owner)))
    if name in _READ_EVERY_ATTRIBUTE:
        return accesses.consumed(_every(accesses, any_of([known(owner), *operands])))
    if module_of(function) == "_pickle" and name in ("dump", "dumps"):
        return _everything(accesses, any_of(operands[:1]))
    return None


def chained(accesses: Accesses, owner: Operand, names: Sequence[str]) -> Operand:
    """It, and what these names lead to, one after another."""
    for name in names:
        owner = any_of([owner, accesses.attribute(any_of([owner]), name)])
    return owner


def _everything(accesses: Accesses, owner: Operand) -> Operand:
    """All attributes of the instances that it leads to, at any depth."""
    seen: dict[int, Any] = {}
    waiting = list(accesses.consumed(owner).source)
    while waiting:
        thing = waiting.pop()
        if id(thing) not in seen and not (issubclass(type(thing), type | ModuleType) or inspect.isroutine(thing)):
            seen[id(thing)] = thing
            waiting += accesses.consumed(_every(accesses, known(thing))).source
    return Operand(source=tuple(seen.values()))


def _every(accesses: Accesses, owner: Operand) -> Operand:
    """Any one attribute."""
    found = []
    for thing in [owner.value] if owner.is_known else within(owner.source):
        if nature_of(thing) not in INERT:
            found.append(accesses.items(accesses.attribute(known(thing), "__dict__")))
            classes = thing.__mro__ if issubclass(type(thing), type) else type(thing).__mro__
            names = {name for base in classes if native_base(base) is not base for name in vars(base)}
            found += [accesses.stored(thing, name) for name in sorted(names) if not name.startswith("__")]
    return any_of(found)
