"""What a call reads.

A function that cannot be followed consumes its arguments. This file names the common ones that read less, and
`reflection` and `environment` those that read more.
"""

import functools
import inspect
import io
import operator
import os
from collections import deque
from types import FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

from tmajit.language.core.code_origin import Origin, origin_of
from tmajit.tracing.control_flow import hooks
from tmajit.tracing.python_objects import (
    ABSENT,
    ATOMS,
    CACHED_FUNCTION,
    Nature,
    attempt,
    class_member,
    is_among,
    is_method,
    name_of,
    native_base,
    nature_of,
    owner_of,
    within,
)
from tmajit.tracing.recording.accesses import (
    NEW_FUNCTION,
    NEW_GENERATOR,
    Accesses,
    Keywords,
    Operand,
    Returns,
    any_of,
    are_values,
    followed_function,
    has_followed,
    known,
)
from tmajit.tracing.recording.environment import Environment
from tmajit.tracing.recording.reflection import reflected

# On values these are evaluated, so that a key, a name or a path that they make is known.
_FOLDED = (str, int, repr, format, tuple, os.fspath, operator.attrgetter, operator.methodcaller, __import__)
_IDENTITY_ONLY = (isinstance, issubclass, callable, id)
# These do not look into the items, and give them back inside so many layers of new containers.
_REPACKERS = ((iter, 1), (list, 1), (tuple, 1), (reversed, 1), (enumerate, 2))
_REPACKING_METHODS = {"get": 0, "keys": 1, "values": 1, "copy": 1, "__iter__": 1, "items": 2}
_WRITING_METHODS = {"append", "appendleft", "add", "insert", "clear", "__setitem__"}
_SIZE_METHODS = {"size", "dim", "numel", "nelement", "stride", "element_size", "is_contiguous", "is_floating_point"}
_SIZE_FUNCTIONS = {"shape", "ndim", "size", "numel"}


def _is_followed_class(function: Any) -> bool:
    """Whether it is a class, and all that its constructor does with the arguments will be seen."""
    if not issubclass(type(function), type) or native_base(function) is not object:
        return False
    members = [class_member(function, name) for name in ("__new__", "__init__")]
    return all(type(each) not in (FunctionType, staticmethod) or followed_function(each) for each in members)


def _is_ours(function: object) -> bool:
    """A `tj.function` counts as the function that it wraps."""
    is_in_our_file = type(function) is FunctionType and origin_of(function.__globals__) is Origin.OURS
    return is_in_our_file and not followed_function(function)


def _is_output(function: object) -> bool:
    is_stream = issubclass(type(owner_of(function)), io.IOBase)
    return function is print or (is_stream and name_of(function) in ("write", "writelines", "flush"))


class Calls:
    def __init__(self, accesses: Accesses, environment: Environment) -> None:
        self._accesses = accesses
        self._reads = accesses.reads
        self._environment = environment

    def call(self, callee: Operand, arguments: list[Operand], keywords: Keywords) -> Operand:
        function, operands = callee.value, [*arguments, *keywords.values()]
        if not callee.is_known:
            return self._native(callee, arguments, keywords)
        if _is_ours(function):
            return self._of_control(function, arguments) or self._accesses.consumed(*operands)
        if type(function) is functools.partial:
            inner, first, named = (self._accesses.attribute(callee, name) for name in ("func", "args", "keywords"))
            self._accesses.items(named)
            bound = {name: known(value) for name, value in function.keywords.items()}
            return self.call(inner, [*map(known, first.value), *arguments], bound | keywords)
        if type(function) in (MethodDescriptorType, WrapperDescriptorType) and arguments and arguments[0].is_known:
            return self.call(known(attempt(function.__get__, arguments[0].value)), arguments[1:], keywords)
        if _is_output(function):
            return Operand(returns=Returns.IS_OUTPUT)
        if result := self._followed(function):
            self._accesses.release(*operands)
            return result
        if not keywords and (result := self._folded(function, arguments) or self._builtin(function, arguments)):
            return result
        return (
            self._of_array(function, arguments, keywords)
            or (None if keywords else self._of_container(owner_of(function), name_of(function), arguments))
            or self._beyond_arguments(function, arguments, keywords)
            or self._native(callee, arguments, keywords)
        )

    def _of_control(self, function: FunctionType, arguments: list[Operand]) -> Operand | None:
        """Rewritten control flow reads what the instructions that it replaces would."""
        accesses = self._accesses
        if function is hooks.for_:
            return any_of([accesses.items(arguments[0])])
        if function is hooks.backwards:
            return any_of([accesses.items(arguments[1])], wraps=1)
        if function in (hooks.truth, hooks.not_):
            return accesses.test(arguments[0])
        if function in (hooks.if_, hooks.and_, hooks.or_):
            accesses.test(arguments[0])
            return Operand(returns=Returns.AS_RESULT) if function is hooks.if_ else any_of(arguments[:1])
        return None

    def _followed(self, function: object) -> Operand | None:
        if plain := followed_function(function):
            self._reads.read_closure(plain)
            is_generator = plain.__code__.co_flags & inspect.CO_GENERATOR
            return known(NEW_GENERATOR) if is_generator else Operand(returns=Returns.AS_RESULT)
        if function is NEW_FUNCTION or has_followed(function, "__call__"):
            return Operand(returns=Returns.AS_RESULT)
        return Operand(source=function) if _is_followed_class(function) else None

    def _beyond_arguments(self, function: object, arguments: list[Operand], keywords: Keywords) -> Operand | None:
        operands = [*arguments, *keywords.values()]
        return reflected(self._accesses, function, operands) or self._environment.call(function, arguments, keywords)

    def _native(self, callee: Operand, arguments: list[Operand], keywords: Keywords) -> Operand:
        """It may also call any function that it is given."""
        operands = [*arguments, *keywords.values()]
        reached, given = self._accesses.consumed(callee).source, self._accesses.consumed(*operands)
        possible = [(each.value, [given, given], Keywords()) for each in operands]
        if not callee.is_known:
            possible += [(each, arguments, keywords) for each in reached if type(each) is not CACHED_FUNCTION]
        found = [
            self._beyond_arguments(function, positional, named)
            for function, positional, named in possible
            if callable(function) and not followed_function(function)
        ]
        holders = tuple(each for each in reached if not inspect.isroutine(each))
        source = (holders, given.source, self._accesses.consumed(*filter(None, found)).source)
        return Operand(source=source, returns=Returns.CONSUMES)

    def _folded(self, function: Any, arguments: list[Operand]) -> Operand | None:
        is_folded = is_among(function, _FOLDED) or (is_method(function) and type(function.__self__) in ATOMS)
        if is_folded and are_values(arguments):
            return known(attempt(function, *(each.value for each in arguments)))
        return None

    def _builtin(self, function: object, arguments: list[Operand]) -> Operand | None:
        if not arguments:
            return None
        accesses, (first, *rest) = self._accesses, arguments
        if function is type and not rest:
            if first.is_known:
                return known(self._reads.read(type, first.value)[0])
            return Operand(source=tuple(map(type, within(first.source))))
        if function is super and all(each.is_known for each in arguments):
            return known(attempt(super, *(each.value for each in arguments)))
        if is_among(function, _IDENTITY_ONLY):
            return Operand()
        if function is setattr or function is delattr:
            return self._write(first, rest)
        if function is len:
            return accesses.length(first)
        if function is bool:
            return accesses.test(first)
        if function is next:
            return any_of([accesses.items(first), *rest]) if rest else accesses.items(first)
        if function is zip:
            return any_of(map(accesses.items, arguments), wraps=2)
        wraps = next((wraps for repacker, wraps in _REPACKERS if function is repacker), None)
        return None if wraps is None else any_of([accesses.items(first)], wraps)

    def _of_array(self, function: Any, arguments: list[Operand], keywords: Keywords) -> Operand | None:
        owner, name = owner_of(function), name_of(function)
        if nature_of(owner) is Nature.DATA and name in _SIZE_METHODS:
            return self._accesses.asked(function, arguments, keywords)
        is_size_function = owner is ABSENT and name in _SIZE_FUNCTIONS and len(arguments) == 1 and not keywords
        if is_size_function and nature_of(arguments[0].value) is Nature.DATA:
            return known(self._reads.read(function, arguments[0].value)[0])
        return None

    def _of_container(self, owner: Any, name: str, arguments: list[Operand]) -> Operand | None:
        accesses, container = self._accesses, known(owner)
        if name == "__setattr__":
            return self._write(container, arguments)
        if nature_of(owner) is not Nature.CONTAINER:
            return None
        if name in _WRITING_METHODS:
            return self._write(container, arguments)
        if name in ("extend", "update"):
            return self._write(container, [accesses.items(each) for each in arguments])
        if issubclass(type(owner), dict) and name in ("get", "setdefault") and arguments and are_values(arguments[:1]):
            key, default, *_ = *arguments, known(None)
            if name == "setdefault":
                self._write(container, [default])
            found = accesses.entry(owner, key.value)
            return found if found.is_known else default
        if type(owner) in (list, deque) and name in ("pop", "popleft") and not arguments:
            accesses.items(container)
            return known(owner[-1 if name == "pop" else 0] if owner else ABSENT)
        if name in _REPACKING_METHODS:
            accesses.consumed(*arguments[:1])
            return any_of([accesses.items(container), *arguments[1:]], _REPACKING_METHODS[name])
        return None

    def _write(self, target: Operand, values: list[Operand]) -> Operand:
        self._accesses.written(target)
        self._accesses.release(*values)
        return Operand()
