"""Merges the values that one variable has on several paths.

A pattern is a value with a `Hole` wherever the paths differ; each hole becomes a result or a block argument in the IR.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tmajit.ir.core import Value
from tmajit.language.core.context import tracer
from tmajit.language.core.operands import as_operand
from tmajit.language.core.promotion import BOOL, WEAK_FLOAT, WEAK_INT, Kind, as_number
from tmajit.language.core.tile import Tile, describe
from tmajit.language.tensor import Span, Tensor
from tmajit.tracing.control_flow.carried_value import Hole
from tmajit.tracing.python_objects import ABSENT

NOT_RETURNED: Any = object()  # the result of a function that is still running: it merges with anything


class Mismatch(Exception):
    """Its arguments are the reason, to follow the variable's name, and the fix."""


def _parts(value: object) -> Sequence[Any] | None:
    if isinstance(value, Tensor):
        return value.spans
    return value if isinstance(value, tuple | list) else None


def _rebuilt(like: Any, parts: list[Any]) -> Any:
    if all(new is old for new, old in zip(parts, _parts(like) or (), strict=True)):
        return like
    if isinstance(like, Tensor):
        return replace(like, spans=tuple(parts))
    return like._make(parts) if hasattr(like, "_make") else type(like)(parts)


def _hole_for(value: object) -> Hole | None:
    if isinstance(value, Hole):
        return value
    return Hole.of(as_operand(value)) if isinstance(value, Tile) or as_number(value) is not None else None


def same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, Tile):
        return all(getattr(a, field) == getattr(b, field) for field in Tile.__slots__)
    if isinstance(a, Tensor):
        return a.storage is b.storage and a.axes == b.axes and same(a.spans, b.spans)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return (isinstance(a, str | range) or as_number(a) is not None) and repr(a) == repr(b)


def resolved(value: object, items_of: Callable[[list[Any]], list[Any]]) -> Any:
    """The value with its lists' contents as `items_of` gives them."""
    if not isinstance(value, tuple | list):
        return value
    items = items_of(value) if isinstance(value, list) else value
    return _rebuilt(value, [resolved(item, items_of) for item in items])


def generalised(value: object, *, views: bool) -> Any:
    """A pattern with a hole for each number and tile."""
    parts = _parts(value)
    if parts is None:
        return _hole_for(value) or value
    if isinstance(value, Tensor) and not views:
        return value
    return _rebuilt(value, [generalised(part, views=views) for part in parts])


def overlaid(value: object, pattern: object) -> Any:
    """The value, with the holes of a pattern that was made for another."""
    if isinstance(pattern, Hole) or value is NOT_RETURNED:
        return pattern
    parts, others = _parts(value), _parts(pattern)
    if parts is None or others is None or len(parts) != len(others):
        return value
    return _rebuilt(value, list(map(overlaid, parts, others)))


def is_usable(value: object) -> bool:
    """False if it holds a tile that was made in a `with` block which has ended."""
    if isinstance(value, Tile):
        return tracer().is_visible(value.value)
    return all(map(is_usable, _parts(value) or ()))


def unify(a: object, b: object) -> Any:
    """The most specific pattern that both fit."""
    if same(a, b):
        return a
    if a is ABSENT or b is ABSENT:
        raise Mismatch("is bound on only some paths", "give it a value before the run-time loop or branch")
    if a is NOT_RETURNED or b is NOT_RETURNED:
        return generalised(b if a is NOT_RETURNED else a, views=True)
    if (one := _hole_for(a)) and (other := _hole_for(b)):
        return _joined(a, b).holding(one, other)
    if isinstance(a, Tensor) and isinstance(b, Tensor) and (a.storage is not b.storage or a.axes != b.axes):
        raise Mismatch(
            "names different tensors, or different axes of one, depending on run-time control flow",
            "load or store inside each branch, and carry the tile or the index instead",
        )
    first, second = _parts(a), _parts(b)
    if first is None or second is None or type(a) is not type(b) or len(first) != len(second):
        raise _differs(a, b, "only numbers, tiles and views, and tuples and lists of them, can differ between paths")
    pattern = _rebuilt(a, [unify(x, y) for x, y in zip(first, second, strict=True)])
    if isinstance(pattern, Span) and any(isinstance(x, Hole) and (x.kind, x.shape) != (WEAK_INT, ()) for x in pattern):
        raise _differs(a, b, "carry the view's bounds instead")
    return pattern


def _joined(a: object, b: object) -> Hole:
    first, second = _hole_for(a), _hole_for(b)
    assert first and second
    if first == second:
        return first
    for giver, value, taker in ((first, a, second), (second, b, first)):
        if as_number(value) in (0, 1) and taker.kind == BOOL and giver.kind == WEAK_INT:
            return taker
    for giver, value, taker in ((first, a, second), (second, b, first)):
        if _gives_way(giver.kind, taker.kind) or isinstance(value, bool):
            if giver.shape == taker.shape or (not giver.shape and (giver.kind.weak or giver.kind == BOOL)):
                return taker
            if not taker.shape and taker.kind.weak:
                return Hole(taker.kind, giver.shape)
    raise _differs(a, b, "give it one shape and dtype on every path, with tj.zeros, tj.full or .astype")


def _gives_way(giver: Kind, taker: Kind) -> bool:
    if giver == taker or (giver == BOOL and taker.weak):
        return True
    return (giver == WEAK_INT and taker != BOOL) or (giver == WEAK_FLOAT and taker.dtype.is_float)


def _differs(a: object, b: object, fix: str) -> Mismatch:
    first, second = (describe(Tile(Value(x.type)) if isinstance(x, Hole) else x) for x in (a, b))
    if first == second:
        return Mismatch(f"is a different {first} on each path", fix)
    return Mismatch(f"is {first} on one path and {second} on another", fix)


def holes(pattern: object) -> list[Hole]:
    if isinstance(pattern, Hole):
        return pattern.parts()
    return [hole for part in _parts(pattern) or () for hole in holes(part)]


def extracted(pattern: object, value: object) -> list[Value]:
    """The IR values that `value` has in the pattern's holes."""
    if isinstance(pattern, Hole):
        return pattern.values_of(0 if value is NOT_RETURNED else as_operand(value))
    if value is NOT_RETURNED:
        return [leaf for part in _parts(pattern) or () for leaf in extracted(part, value)]
    pairs = zip(_parts(pattern) or (), _parts(value) or (), strict=True)
    return [leaf for part, item in pairs for leaf in extracted(part, item)]


def filled(pattern: object, values: Iterator[Value]) -> Any:
    if isinstance(pattern, Hole):
        return pattern.tile_of(values)
    parts = _parts(pattern)
    return pattern if parts is None else _rebuilt(pattern, [filled(part, values) for part in parts])
