"""The check, made on every call, that what tracing read from Python has not changed.

It is one generated expression, which costs a fraction of what a loop would. It makes each read again, starting from
the roots, and keeps alive none of the user's objects that it can find again or refer to weakly.
"""

import keyword
import operator
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from tmajit.ir.errors import CompileError
from tmajit.tracing.python_objects import (
    ABSENT,
    BOUND_METHODS,
    Nature,
    attempt,
    contents,
    is_array_class,
    is_method,
    is_value,
    native_base,
    nature_of,
    same_value,
)
from tmajit.tracing.recording.environment import PASS_IT_IN
from tmajit.tracing.recording.reads import Read, Reads, closed_over, keyword_default

# All that can be read from these is recorded, so one that has taken a dead one's id cannot be mistaken for it.
_TRANSPARENT = (object, list, dict, defaultdict, SimpleNamespace)
_SPELLINGS: dict[Any, str] = {
    closed_over: "{0}.__closure__[{1}].cell_contents",
    keyword_default: "{0}.__kwdefaults__[{1}]",
    operator.getitem: "{0}[{1}]",
    operator.contains: "({1} in {0})",
}


def make_guards(reads: Reads) -> Callable[[], bool]:
    """Raises if the trace read something that cannot be watched."""
    return _Writer(reads).guards()


def _holds_nothing(thing: Any) -> bool:
    """Whether it leads to no more than its module does."""
    if type(thing) is FunctionType:
        defaults = (*(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values())
        return not thing.__closure__ and not vars(thing) and is_value(defaults)
    if type(thing) in BOUND_METHODS:
        return not is_method(thing)
    return type(thing) is ModuleType or (issubclass(type(thing), type) and native_base(thing) is thing)


class _Writer:
    def __init__(self, reads: Reads) -> None:
        self._reads = reads
        self._namespace: dict[str, Any] = {"same_value": same_value, "attempt": attempt, "ABSENT": ABSENT}
        self._checks = ["True"]
        self._names: dict[int, str] = {}  # of the objects reached so far
        self._waiting: deque[Any] = deque()

    def guards(self) -> Callable[[], bool]:
        for root in self._reads.roots.values():
            self._reach(root, self._constant(root))
        for constant in self._reads.constants:
            self._add_constant(constant)
        while self._waiting:
            holder = self._waiting.popleft()
            if id(holder) in self._reads.unwatchable:
                raise self._refusal(holder)
            for read in self._reads.of(holder):
                self._check_read(read, self._names[id(holder)])
        exec(
            "def guards():\n"
            "    try:\n"
            f"        return {' and '.join(self._checks)}\n"
            "    except Exception:  # something that was read is gone\n"
            "        return False\n",
            self._namespace,
        )
        return self._namespace.pop("guards")

    def _constant(self, thing: object) -> str:
        name = f"v{len(self._namespace)}"
        self._namespace[name] = thing
        return name

    def _variable(self) -> str:
        return f"x{len(self._checks)}"

    def _reach(self, thing: object, name: str) -> None:
        if id(thing) not in self._names:
            self._names[id(thing)] = name
            self._waiting.append(thing)

    def _add_constant(self, constant: object) -> None:
        reference = attempt(weakref.ref, constant)
        if reference is ABSENT or _holds_nothing(constant):
            self._reach(constant, self._constant(constant))
        else:
            self._reach(constant, variable := self._variable())
            self._checks.append(f"({variable} := {self._constant(reference)}()) is not None")

    def _check_read(self, read: Read, holder: str) -> None:
        arguments = [repr(each) if type(each) in (str, int) else self._constant(each) for each in read.arguments]
        if read.function is dict.get and read.value is ABSENT and type(read.holder) is dict:
            self._checks.append(f"{arguments[0]} not in {holder}")
        elif is_value(read.value) and read.function is not contents and read.evaluate() is read.value:
            expression, old = self._expression(read, holder, arguments), self._constant(read.value)
            self._checks.append(f"({expression} is {old} or same_value({expression}, {old}))")  # quickest if it is
        elif read.function is contents and not is_value(read.value):
            self._check_items(self._expression(read, holder, arguments), read.value)
        else:
            self._check(self._expression(read, holder, arguments), read.value, is_copy=read.is_copy)

    def _expression(self, read: Read, holder: str, arguments: list[str]) -> str:
        """An operator is quicker than a call."""
        function, listed = read.function, ", ".join([holder, *arguments])
        if read.value is not ABSENT:
            if function is getattr and _is_name(read.arguments[0]):
                return f"{holder}.{read.arguments[0]}"
            if function is dict.get and type(read.holder) is dict:
                function = operator.getitem
            if function in _SPELLINGS:
                return _SPELLINGS[function].format(holder, *arguments)
        if function is dict.get or function is getattr:
            return f"{self._constant(function)}({listed}, ABSENT)"
        if read.value is ABSENT:
            return f"attempt({self._constant(function)}, {listed})"
        return f"{self._constant(function)}({listed})"

    def _check_items(self, expression: str, items: tuple[object, ...]) -> None:
        variable = self._variable()
        self._checks.append(f"len({variable} := {expression}) == {len(items)}")
        for position, item in enumerate(items):
            self._check(f"{variable}[{position}]", item)

    def _check(self, expression: str, thing: object, *, is_copy: bool = False) -> None:
        variable, class_ = self._variable(), type(thing)
        is_array = nature_of(thing) is Nature.DATA  # which a weak reference would keep from being resized or swapped
        reference = ABSENT if is_array else attempt(weakref.ref, thing)
        if thing is None or thing is ABSENT or class_ is bool:
            self._checks.append(f"{expression} is {self._constant(thing)}")
        elif is_value(thing):
            old = self._constant(thing)
            self._checks.append(f"(({variable} := {expression}) is {old} or same_value({variable}, {old}))")
        elif id(thing) in self._names:
            self._checks.append(f"{expression} is {self._names[id(thing)]}")
        elif _holds_nothing(thing) and not is_copy:
            self._reach(thing, self._constant(thing))
            self._checks.append(f"{expression} is {self._names[id(thing)]}")
        elif is_copy or class_ in BOUND_METHODS or issubclass(class_, tuple):
            self._reach(thing, variable)
            self._checks.append(f"type({variable} := {expression}) is {self._constant(weakref.ref(class_))}()")
        elif reference is not ABSENT:
            self._reach(thing, variable)
            self._checks.append(f"({variable} := {expression}) is {self._constant(reference)}() is not None")
        elif is_array or (native_base(class_) in _TRANSPARENT and class_ is not object):
            self._reach(thing, variable)
            self._checks.append(f"id({variable} := {expression}) == {id(thing)}")
            self._checks.append(f"type({variable}) is {self._constant(weakref.ref(class_))}()")
        else:
            self._reach(thing, self._constant(thing))
            self._checks.append(f"{expression} is {self._names[id(thing)]}")

    def _refusal(self, thing: object) -> CompileError:
        name, loc = type(thing).__name__, self._reads.unwatchable[id(thing)]
        if is_array_class(type(thing)):
            return CompileError(
                f"tracing reads the values of a {name} that is not a plain array in the host's memory, "
                "so the kernel could not notice a change",
                fix="pass it as a positional argument, and read it in the kernel: `t[()]` is a 0-D tensor's value",
                loc=loc,
            )
        rule = f"tracing reads a {name} that was made outside the kernel, so the kernel could not notice a change"
        return CompileError(rule, fix=PASS_IT_IN, loc=loc)


def _is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)
