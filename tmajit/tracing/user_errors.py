"""Turns whatever goes wrong in the user's function into one error at the user's line."""

import difflib
import re
from collections.abc import Iterable
from types import TracebackType
from typing import Any

from tmajit.ir.errors import CompileError, Error, Location
from tmajit.language.core.context import Tracer, active, is_user_frame

RESULT = "_tj_result"  # the variable in which a rewritten function keeps what it returns


class LostNames(dict[str, tuple[str, str]]):
    """For one trace: why each name has lost its value, and the fix."""


def display_name(name: str) -> str:
    return "the returned value" if name == RESULT else f"`{name}`"


def _user_entries(traceback: TracebackType | None) -> list[TracebackType]:
    entries = []
    while traceback:
        if is_user_frame(traceback.tb_frame):
            entries.append(traceback)
        traceback = traceback.tb_next
    return entries


def _nearest(name: str, names: Iterable[str]) -> str | None:
    public = [each for each in names if name.startswith("_") or not each.startswith("_")]
    return next(iter(difflib.get_close_matches(name, public, n=1, cutoff=0.75)), None)


def _missing_attribute(owner: Any, name: str) -> str | None:
    """What to write in its place."""
    if getattr(owner, "__name__", None) == "tmajit":
        if hasattr(owner.Tile, name):
            return f"`{name}` belongs to a tile: write `tile.{name}`"
        if name in owner.hw.__all__:
            return f"write `tj.hw.{name}`"
    nearest = _nearest(name, dir(owner))
    return nearest and f"did you mean `{nearest}`?"


def _suggestion(exception: Exception) -> str | None:
    if isinstance(exception, AttributeError) and exception.name:
        return _missing_attribute(exception.obj, exception.name)
    entries = _user_entries(exception.__traceback__)
    if isinstance(exception, NameError) and exception.name and entries:
        frame = entries[-1].tb_frame
        nearest = _nearest(exception.name, [*frame.f_locals, *frame.f_globals, *frame.f_builtins])
        return nearest and f"did you mean `{nearest}`?"
    return None


def _translated(exception: Exception) -> Error:
    current = active()
    unbound = re.search(r"variable '(\w+)'", str(exception)) if isinstance(exception, NameError) else None
    if unbound and isinstance(current, Tracer) and unbound[1] in current.part(LostNames):
        reason, fix = current.part(LostNames)[unbound[1]]
        return CompileError(f"{display_name(unbound[1])} {reason}", fix=fix)
    if unbound:
        return CompileError(f"`{unbound[1]}` is used before it has a value", fix="assign it first")
    if isinstance(exception, RecursionError):
        return CompileError("the kernel recurses too deeply", fix="end the recursion on a constant, or use a loop")
    rule = f"{type(exception).__name__} while tracing: {exception}".removesuffix(": ")
    return CompileError(rule, fix=_suggestion(exception))


def blamed(exception: Exception) -> Error:
    """The error to show for an exception, located at the innermost line of the user's that it passed through."""
    error = exception if isinstance(exception, Error) else _translated(exception)
    entries = _user_entries(exception.__traceback__)
    if entries and error.loc is None:
        error.loc = Location(entries[-1].tb_frame.f_code.co_filename, entries[-1].tb_lineno)
    return error.with_traceback(exception.__traceback__)


def without_our_frames(error: Error) -> Error:
    """Keeps one frame per call of the user's; rewritten control flow adds a frame for each block."""
    traceback: TracebackType | None = None
    for entry in reversed(_user_entries(error.__traceback__)):
        if traceback is None or traceback.tb_frame.f_code.co_qualname != entry.tb_frame.f_code.co_qualname:
            traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return error.with_traceback(traceback)
