"""Calls a user's function in the form that the current run needs: rewritten, or as it was written."""

import ast
import builtins
import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any, TypeVar, cast

from tmajit.ir.errors import CompileError
from tmajit.language.core.context import active, is_tracing, tracer
from tmajit.language.iteration import Range
from tmajit.tracing.control_flow import hooks
from tmajit.tracing.syntax.control_to_calls import rewritten
from tmajit.tracing.syntax.source import MissingSource, definition_of, position_of, remember_source

_Function = TypeVar("_Function", bound=Callable[..., Any])

ORIGINAL_GLOBALS = "_tj_globals"  # in a copy of a function's globals


def as_plain_function(fn: object) -> FunctionType:
    if not isinstance(fn, FunctionType):
        raise CompileError(f"expected a Python function, got {type(fn).__name__}", fix="decorate a `def`")
    return fn


def function(fn: _Function) -> _Function:
    """Lets a helper use run-time control flow, `print` and `assert`. Like any helper, it is traced inline."""
    if isinstance(fn, staticmethod | classmethod):
        return cast(_Function, type(fn)(function(fn.__func__)))
    plain = as_plain_function(fn)
    remember_source(plain)

    @functools.wraps(plain)
    def helper(*args: object, **kwargs: object) -> object:
        return plain(*args, **kwargs) if active() is None else call(plain, args, kwargs)

    return cast(_Function, helper)


def call(fn: FunctionType, args: Any, kwargs: Any) -> Any:
    if not is_tracing():
        return _with_builtins(fn, {"range": _reference_range(fn)})(*args, **kwargs)
    b = tracer()
    outer = b.missing_source
    try:
        b.missing_source = None
        try:
            prepared = rewritten(fn)
        except MissingSource as missing:
            b.missing_source = str(missing)
            prepared = _with_builtins(fn, {"range": range})
        return prepared(*args, **kwargs)
    finally:
        b.missing_source = outer


def _with_builtins(fn: FunctionType, more: dict[str, Any]) -> FunctionType:
    """The same code, with the kernel's versions of `min`, `max` and `print`."""
    variables = fn.__globals__ | {"__builtins__": vars(builtins) | hooks.BUILTINS | more}
    variables.setdefault(ORIGINAL_GLOBALS, fn.__globals__)
    new = FunctionType(fn.__code__, variables, fn.__name__, fn.__defaults__, fn.__closure__)
    new.__kwdefaults__ = fn.__kwdefaults__
    return new


def _reference_range(fn: FunctionType) -> Callable[..., Any]:
    """Where a traced kernel has a run-time loop index, the reference must have one too, for its type rules."""
    loops: set[tuple[int | None, ...]] = set()
    with suppress(MissingSource):
        for node in ast.walk(definition_of(fn)):
            match node:
                case ast.For(iter=ast.Call(func=ast.Name(id="reversed"), args=[iterable])) | ast.For(iter=iterable):
                    loops.add(position_of(iterable))

    def range_(*arguments: object) -> Any:
        caller = sys._getframe(1)
        in_for = _positions(caller.f_code)[caller.f_lasti // 2] in loops
        return Range.of(*arguments) if in_for else hooks.range_(*arguments)

    return range_


@functools.lru_cache(maxsize=256)
def _positions(code: CodeType) -> list[tuple[int | None, ...]]:
    return list(code.co_positions())
