"""Where in a hand-written kernel the tracer stands, and the checks of arguments that all of `hw` shares."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from tmajit.ir.core import Op, Value
from tmajit.ir.errors import CompileError
from tmajit.ir.layouts import WARP
from tmajit.language.core.context import Tracer, tracer, user_location
from tmajit.language.core.operands import as_index, constant_int, index_value
from tmajit.language.core.tile import Index, Tile, describe

T = TypeVar("T")


@dataclass
class Scope:
    grid: Op | None = None
    warps_are_given: bool = False  # otherwise the block grows with each role
    role_warps: int = 0  # of the roles so far
    open_role_warps: int | None = None  # of the role being traced
    elected: str | None = None  # the "role" or "warp" of which one thread runs


def scope() -> Scope:
    return tracer().part(Scope)


def grid_op(what: str) -> Op:
    grid = scope().grid
    if grid is None:
        raise CompileError(f"{what} needs a launch shape", fix="call hw.grid(...) first, in place of tj.tiles")
    return grid


def explicit(what: str) -> Tracer:
    """The tracer, for an op that only a hand-written kernel may hold."""
    grid_op(what)
    return tracer()


def at_top_level(what: str) -> Tracer:
    b = explicit(what)
    if not b.at_top_level:
        raise CompileError(
            f"{what} stands at the top level of a kernel",
            fix="move it out of every role, `with` block, run-time loop and branch",
        )
    return b


def in_one_thread(what: str) -> Tracer:
    tracer = explicit(what)
    if not scope().elected:
        raise CompileError(f"one thread issues {what}, and here every thread would", fix="put it in hw.elected()")
    return tracer


def collective(what: str) -> Tracer:
    """The tracer, for an op that several threads run together."""
    if scope().elected:
        raise CompileError(
            f"{what} takes several threads, and only one runs inside hw.elected()",
            fix="move it out of the `with` block",
        )
    return explicit(what)


def cluster_size() -> int:
    return grid_op("a cluster")["cluster"]


def role_threads() -> int:
    """Outside roles this is the block so far, which later roles may enlarge."""
    return (scope().open_role_warps or grid_op("a role")["warps"]) * WARP


def instance(x: object, kind: type[T], what: str, source: str) -> T:
    if not isinstance(x, kind):
        raise CompileError(f"{what} must be a {kind.__name__}, got {describe(x)}", fix=f"make one with {source}")
    return x


def choice(x: object, what: str, allowed: Sequence[T]) -> T:
    for option in allowed:
        if type(x) is type(option) and x == option:
            return option
    raise CompileError(f"{what} cannot be {describe(x)}", fix=f"use one of {', '.join(map(repr, allowed))}")


def flag(x: object, what: str) -> bool:
    return choice(x, what, (True, False))


def _check_range(number: int, what: str, least: int, most: int) -> int:
    if not least <= number <= most:
        raise CompileError(f"{what} must be from {least} to {most}, got {number}", fix="choose a value in that range")
    return number


def constant_within(x: object, what: str, least: int, most: int) -> int:
    return _check_range(constant_int(x, what), what, least, most)


def scalar_index(x: object, what: str) -> Index:
    """An integer scalar, as a Python int if it is a constant."""
    if isinstance(x, Tile) and not x.shape and x.dtype.is_integer and x.value.constant is not None:
        return x.value.constant
    return as_index(x, what)


def operand_within(x: object, what: str, least: int, most: int) -> Value:
    """An integer operand, whose range is checked if it is a constant."""
    index = scalar_index(x, what)
    if isinstance(index, Tile):
        assert isinstance(x, Tile)
        return x.value
    return index_value(_check_range(index, what, least, most))


def multicast_mask(mask: object) -> Value:
    blocks = cluster_size()
    return operand_within(mask, f"in a cluster of {blocks}, a multicast mask", 1, 2**blocks - 1)


def declared_name(name: object, default: str) -> str:
    """What reports call a buffer or barrier: the given name, or else the variable that the user's line assigns."""
    if name is not None:
        return instance(name, str, "a name", "quotes")
    assigned = re.match(r"([A-Za-z_]\w*) *=[^=]", user_location().source(), re.ASCII)
    return assigned[1] if assigned else default
