"""Reductions, running sums and counts."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tmajit.ir.core import Value
from tmajit.ir.dtypes import float32, int32, int64, uint32
from tmajit.ir.errors import CompileError
from tmajit.language import combining
from tmajit.language.core import padding, widening
from tmajit.language.core.context import builder, unobserved
from tmajit.language.core.lazy import Lazy
from tmajit.language.core.operands import (
    as_indices,
    as_tile,
    as_tuple,
    constant_axis,
    constant_int,
    convert,
    tile_type,
)
from tmajit.language.core.tile import TILE_RULES, Axes, Tile, describe
from tmajit.language.elementwise import isnan, where
from tmajit.language.shapes import arange, reshape


def _widened(x: Tile) -> Tile:
    """A plain tile of at least 32 bits."""
    if x.dtype.bits >= 32:
        return Tile(x.value, x.weak)
    return Tile(convert(x, {"float": float32, "uint": uint32}.get(x.dtype.kind, int32)))


@unobserved
def _accompanied(name: str, compute: Callable[[Tile], Tile], x: Tile, state: Callable[[Tile], Lazy | None]) -> Tile:
    """The result of `compute`, with its wide value, and with the padding that `state` gives for it."""
    result = compute(x)
    wide = widening.wide_result(name, result, [x], compute)
    intent = widening.intent_of_result(name, result, [x])
    return Tile(result.value, result.weak, wide=wide, intent=intent, padding=state(result))


def _reduced(name: str, compute: Callable[[Tile], Tile], x: Tile, axis: Axes, keepdims: bool) -> Tile:
    greatest = partial(_reduce, "max", axis=axis, keepdims=keepdims)
    return _accompanied(name, compute, x, lambda result: padding.of_reduction(x, result, greatest))


def _multiplied(left: list[Value], right: list[Value]) -> list[Value]:
    return [builder().mul(left[0], right[0])]


def _reduce(op: str, x: Tile, axis: Axes, keepdims: bool) -> Tile:
    axes = list(range(x.ndim)) if axis is None else [constant_axis(each, x.ndim) for each in as_tuple(axis)]
    if len(set(axes)) != len(axes):
        raise CompileError(f"axis={axis} names an axis twice", fix="name each axis once")
    x = _widened(x)
    for each in sorted(axes, reverse=True):
        if op == "mul":
            x = Tile(combining.reduced([x.value], each, _multiplied)[0], x.weak)
        elif x.shape[each] > 1:
            type_ = tile_type((*x.shape[:each], 1, *x.shape[each + 1 :]), x.dtype)
            x = Tile(builder().value("reduce", [x.value], type_, op=op, axis=each), x.weak)
    return x if keepdims else reshape(x, [extent for each, extent in enumerate(x.shape) if each not in axes])


def total(x: Tile, axis: Axes, keepdims: bool) -> Tile:
    return _reduced("sum", lambda x: _reduce("add", x, axis, keepdims), x, axis, keepdims)


def product(x: Tile, axis: Axes, keepdims: bool) -> Tile:
    return _reduced("mul", lambda x: _reduce("mul", x, axis, keepdims), x, axis, keepdims)


def mean(x: Tile, axis: Axes, keepdims: bool) -> Tile:
    sums = total(x if x.dtype.is_float else x * 1.0, axis, keepdims)  # a sum of integers could wrap
    return sums / (x.size // sums.size)


def extreme(op: str, x: Tile, axis: Axes, keepdims: bool) -> Tile:
    def compute(x: Tile) -> Tile:
        return Tile(convert(_reduce(op, x, axis, keepdims), x.dtype, keep_infinity=True), x.weak)

    return _reduced(op, compute, x, axis, keepdims)


def position_of_extreme(op: str, x: Tile, axis: int | None, keepdims: bool) -> Tile:
    return _reduced("position", lambda x: _first_extreme(op, x, axis, keepdims), x, axis, keepdims)


def _first_extreme(op: str, x: Tile, axis: int | None, keepdims: bool) -> Tile:
    """NaN counts as an extreme, as in numpy."""
    x = _widened(widening.as_ordered(x))
    if axis is None:
        positions = reshape(arange(x.size, dtype=int32), x.shape)
    else:
        axis = constant_axis(axis, x.ndim)
        positions = reshape(arange(x.shape[axis], dtype=int32), (-1, *[1] * (x.ndim - 1 - axis)))
    is_extreme = x == _reduce(op, x, axis, keepdims=True)
    if x.dtype.is_float:
        is_extreme = is_extreme | isnan(x)
    first = _reduce("min", where(is_extreme, positions, x.size), axis, keepdims)
    return Tile(convert(first, int64), weak=True)


def _running(name: str, x: Tile, axis: int | None) -> Tile:
    if axis is None:
        x, axis = reshape(x, (-1,)), 0
    along = constant_axis(axis, x.ndim)

    def compute(x: Tile) -> Tile:
        x = _widened(x)
        if name == "mul":
            return Tile(combining.scanned([x.value], along, _multiplied)[0], x.weak)
        return Tile(builder().value("scan", [x.value], x.value.type, axis=along), x.weak)

    return _accompanied(name, compute, x, lambda _: padding.of_running_sum(x))


def bincount(x: Tile, length: int) -> Tile:
    """How many elements of an integer tile equal each of 0 to `length - 1`, as int32. Other values are left out."""
    x, length = as_tile(x), constant_int(length, "bincount's length", least=1)
    if not x.dtype.is_integer:
        raise CompileError(f"bincount counts integers, got {describe(x)}", fix="cast them with .astype(tj.int32)")
    type_ = tile_type((length,), int32)
    if x.wide or x.padding:
        x = as_tile(padding.sent_outside(as_indices(x, "bincount's tile")))
    if x.dtype.bits > int32.bits:  # narrowing could wrap a value into the range
        x = where((x >= 0) & (x < length), x.astype(int32), -1)
    return Tile(builder().value("bincount", [convert(x, int32, x.shape or (1,))], type_))


TILE_RULES.total = total
TILE_RULES.product = product
TILE_RULES.mean = mean
TILE_RULES.extreme = extreme
TILE_RULES.position_of_extreme = position_of_extreme
TILE_RULES.running_total = partial(_running, "sum")
TILE_RULES.running_product = partial(_running, "mul")
