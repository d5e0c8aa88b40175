"""The kinds of operand and of attribute that ops are declared with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from tmajit.ir import dtypes as dt
from tmajit.ir import types
from tmajit.ir.core import Value
from tmajit.ir.notation import format_type
from tmajit.ir.types import Global, Shared, Tile, Type

T = TypeVar("T")


class Invalid(Exception):
    """The rule that the op being checked breaks."""


def need(condition: object, rule: str) -> None:
    if not condition:
        raise Invalid(rule)


def same_types(got: Sequence[Value], wanted: Sequence[Value], what: str) -> None:
    if [value.type for value in got] != [value.type for value in wanted]:
        expected, found = (", ".join(format_type(value.type) for value in values) for values in (wanted, got))
        raise Invalid(f"expected {what} of ({expected}), got ({found})")


@dataclass(frozen=True)
class Kind(Generic[T]):
    description: str
    admits: Callable[[T], bool]
    is_optional: bool = False
    repeats: bool = False

    def __or__(self, other: "Kind[T]") -> "Kind[T]":
        return Kind(f"{self.description} or {other.description}", lambda x: self.admits(x) or other.admits(x))


def optional(kind: Kind[T]) -> Kind[T]:
    return replace(kind, is_optional=True)


def many(kind: Kind[Type]) -> Kind[Type]:
    """Any number of operands or results, at the end of the list."""
    return replace(kind, is_optional=True, repeats=True)


def expect(value: Value, kind: Kind[Type]) -> None:
    if not kind.admits(value.type):
        raise Invalid(f"expected {kind.description}, got {format_type(value.type)}")


def _tile(description: str, admits: Callable[[Tile], bool]) -> Kind[Type]:
    return Kind(description, lambda type_: isinstance(type_, Tile) and admits(type_))


def _global(name: str) -> Kind[Type]:
    return Kind(f"a {name}", lambda type_: isinstance(type_, Global) and type_.kind == name)


def _handle(handle: types.Handle) -> Kind[Type]:
    return Kind(f"a {handle.kind}", lambda type_: type_ == handle)


ANY: Kind[Type] = Kind("a value", lambda _: True)
TILE: Kind[Type] = Kind("a tile or scalar", lambda type_: isinstance(type_, Tile))
SCALAR = _tile("a scalar", lambda tile: not tile.shape)
MATRIX = _tile("a 2-D tile", lambda tile: len(tile.shape) == 2)
INTEGERS = _tile("an integer tile or scalar", lambda tile: tile.dtype.is_integer)
INTEGER = _tile("an integer scalar", lambda tile: not tile.shape and tile.dtype.is_integer)
CONDITION = _tile("a bool scalar", lambda tile: not tile.shape and tile.dtype is dt.bool_)
SHARED: Kind[Type] = Kind("a shared buffer", lambda type_: isinstance(type_, Shared))
POINTER, TENSOR, VIEW, MAP = map(_global, ("pointer", "tensor", "view", "map"))
BARRIER, CHANNEL, VARIABLE = map(_handle, (types.BARRIER, types.CHANNEL, types.VARIABLE))


def one_of(*choices: object) -> Kind[object]:
    return Kind(f"one of {choices}", lambda value: value in choices)


def list_of(kind: Kind[object]) -> Kind[object]:
    return Kind(
        f"a list, each item {kind.description}", lambda items: isinstance(items, tuple) and all(map(kind.admits, items))
    )


INT: Kind[object] = Kind("an integer", lambda value: isinstance(value, int))
COUNT: Kind[object] = Kind("an integer of 0 or more", lambda value: isinstance(value, int) and value >= 0)
NUMBER: Kind[object] = Kind("a number", lambda value: isinstance(value, int | float))
BOOL: Kind[object] = Kind("true or false", lambda value: isinstance(value, bool))
TEXT: Kind[object] = Kind("text", lambda value: isinstance(value, str))
NOTHING: Kind[object] = Kind("null", lambda value: value is None)
INTS = list_of(INT)
FLAG = optional(BOOL)
FACTS = {"lo": optional(INT), "hi": optional(INT), "multiple": optional(INT)}  # what is known of an integer
SIDE = optional(
    one_of("load", "mma", "peer")
)  # until roles exist: the one that runs the op, unless it is the one that computes
