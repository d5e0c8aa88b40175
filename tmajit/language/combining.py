"""Reductions and scans with the user's combiner."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

from tmajit.backends.reference import combining as reference
from tmajit.ir.core import Block, Value
from tmajit.ir.errors import CompileError
from tmajit.ir.layouts import with_axis
from tmajit.language.core import padding, widening
from tmajit.language.core.combiners import Combiner, is_symmetric, traced
from tmajit.language.core.context import builder, is_tracing, unobserved
from tmajit.language.core.operands import as_tile, common_shape, constant_axis, constant_flag, tile_type
from tmajit.language.core.tile import Tile, describe
from tmajit.language.shapes import broadcast_to, reshape

_State = TypeVar("_State", bound=Tile | tuple[Tile, ...])


def reduce(
    tiles: _State,
    axis: int | None,
    combine: Callable[[_State, _State], _State],
    *,
    keepdims: bool = False,
    commutative: bool = False,
) -> _State:
    """Combines the elements along `axis`, in order, by the associative `combine(left, right)`.

    `tiles` is one tile, or a tuple of tiles that broadcast together. `commutative` promises that order does not matter.
    """
    parts, along, combiner = _prepared("reduce", tiles, axis, combine)
    keepdims, commutative = constant_flag(keepdims, "keepdims"), constant_flag(commutative, "commutative")
    values = reduced([part.value for part in parts], along, combiner, commutative)
    shape = list(values[0].shape)
    if not keepdims:
        del shape[along]
    elif axis is None:
        shape = [1] * len(common_shape(_parts("reduce", tiles)))
    results = [_finished(Tile(value, part.weak), shape, parts, axis) for value, part in zip(values, parts, strict=True)]
    return cast(_State, results[0] if combiner.is_bare else tuple(results))


def scan(
    tiles: _State, axis: int | None, combine: Callable[[_State, _State], _State], *, reverse: bool = False
) -> _State:
    """Each element combined with all before it along `axis`, or in `reverse` with all after it.

    `combine(left, right)` is associative, and `left` has the lower positions in either direction.
    """
    parts, along, combiner = _prepared("scan", tiles, axis, combine)
    values = scanned([part.value for part in parts], along, combiner, constant_flag(reverse, "reverse"))
    state = padding.of_running_sum(_with_all_padding(parts))
    results = [Tile(value, part.weak, padding=state) for value, part in zip(values, parts, strict=True)]
    return cast(_State, results[0] if combiner.is_bare else tuple(results))


def reduced(tiles: list[Value], axis: int, combine: reference.Combine, commutative: bool = False) -> list[Value]:
    b = builder()
    if not is_tracing():
        return reference.reduce(b, tiles, axis, combine)
    function, captured = traced(combine, tiles)
    types = [tile_type(with_axis(tile.shape, axis, 1), tile.dtype) for tile in tiles]
    if tiles[0].shape[axis] == 1:
        return tiles
    if name := _plain_op(function):
        return [b.value("reduce", tiles, types[0], op=name, axis=axis)]
    any_order = commutative or is_symmetric(function) or None
    return b.op("reduce_with", tiles + captured, types, axis=axis, combine=function, commutative=any_order).results


def scanned(tiles: list[Value], axis: int, combine: reference.Combine, reverse: bool = False) -> list[Value]:
    b = builder()
    if not is_tracing():
        return reference.scan(b, tiles, axis, combine, reverse)
    function, captured = traced(combine, tiles)
    types = [tile.type for tile in tiles]
    return b.op("scan_with", tiles + captured, types, axis=axis, combine=function, reverse=reverse or None).results


def _plain_op(function: Block) -> str | None:
    """The passes know more about a sum, a minimum and a maximum."""
    op = function.yielded[0].made_by("add", "min", "max")
    return op.name if op and set(op.operands) == set(function.args) and op.result.dtype.bits >= 32 else None


def _parts(name: str, tiles: object) -> list[Tile]:
    items = list(tiles) if isinstance(tiles, tuple | list) else [tiles]
    if not any(isinstance(item, Tile) for item in items):
        raise CompileError(
            f"{name} takes a tile or a tuple of tiles, got {describe(tiles)}",
            fix=f"call it as tj.{name}(tiles, axis, combine), on what tj.load gives",
        )
    return [as_tile(item) for item in items]


@unobserved
def _prepared(name: str, tiles: object, axis: object, combine: Any) -> tuple[list[Tile], int, Combiner]:
    """Tiles of one shape, which are flat if there is no axis."""
    parts = _parts(name, tiles)
    if not callable(combine):
        raise CompileError(
            f"{name}'s combiner must be a function, got {describe(combine)}",
            fix="pass one such as `lambda left, right: left + right`",
        )
    shape = common_shape(parts)
    parts = [broadcast_to(part, shape) for part in parts]
    if axis is None:
        parts, axis = [reshape(part, (-1,)) for part in parts], 0
    ordered = map(widening.as_ordered, parts)
    parts = [Tile(x.value, x.weak, padding=part.padding) for x, part in zip(ordered, parts, strict=True)]
    combiner = Combiner(combine, [part.kind for part in parts], is_bare=isinstance(tiles, Tile))
    return parts, constant_axis(axis, parts[0].ndim), combiner


def _with_all_padding(parts: list[Tile]) -> Tile:
    return Tile(parts[0].value, padding=padding.of_elementwise(parts[0].shape, parts))


@unobserved
def _finished(result: Tile, shape: list[int], parts: list[Tile], axis: int | None) -> Tile:
    result = reshape(result, shape)
    state = padding.of_reduction(_with_all_padding(parts), result, lambda x: reshape(x.max(axis), shape))
    return Tile(result.value, result.weak, padding=state)
