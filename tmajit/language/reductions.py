"""Reductions, running sums, counts and the matrix product."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Literal

from tmajit.ir.core import Value
from tmajit.ir.dtypes import DType, bool_, float32, float64, int32, int64, uint32
from tmajit.ir.errors import CompileError
from tmajit.language import combining
from tmajit.language.core import padding, widening
from tmajit.language.core.context import builder, unobserved
from tmajit.language.core.lazy import Lazy
from tmajit.language.core.operands import (
    as_indices,
    as_operand,
    as_tile,
    as_tuple,
    common_kind,
    constant_axis,
    constant_int,
    convert,
    kind_of,
    one_of,
    shape_of,
    tile_type,
)
from tmajit.language.core.tile import TILE_RULES, Axes, Tile, TileLike, describe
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


@unobserved
def dot(a: Tile, b: Tile, acc: TileLike | None = None, *, precision: Literal["tf32"] | None = None) -> Tile:
    """`acc + a @ b` for 2-D tiles of one dtype, summed in float32, int32 or float64.

    With `precision="tf32"`, float32 operands keep only 10 bits of mantissa, which is much faster.
    """
    a, b = as_tile(a), as_tile(b)
    one_of(precision, "precision", ("tf32",))
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise CompileError(
            f"dot takes tiles of shapes (M, K) and (K, N), got {a.shape} and {b.shape}",
            fix="load tiles that agree on K, or transpose one with .T",
        )
    if a.weak or b.weak:
        dtype = common_kind([a, b]).dtype
        a, b = a.astype(dtype), b.astype(dtype)
    type_ = tile_type((a.shape[0], b.shape[1]), _accumulator_dtype(a.dtype, b.dtype))
    start = as_operand(0 if acc is None else acc)
    kind = kind_of(start)
    dtype_fits = kind.dtype is type_.dtype or (kind.weak and (type_.dtype.is_float or not kind.dtype.is_float))
    if not dtype_fits or shape_of(start) not in (type_.shape, ()):
        raise CompileError(
            f"this dot accumulates into a {type_.dtype} tile of shape {type_.shape}, got {describe(start)}",
            fix=f"start from tj.zeros({type_.shape}, tj.{type_.dtype})",
        )
    operands = [a.value, b.value, convert(start, type_.dtype, type_.shape)]
    return Tile(builder().value("dot", operands, type_, precision=precision if a.dtype is float32 else None))


def _accumulator_dtype(a: DType, b: DType) -> DType:
    both_float8 = a.is_float and b.is_float and a.bits == b.bits == 8
    if a is not b and not both_float8:
        raise CompileError(f"dot takes operands of one dtype, got {a} and {b}", fix="cast one of them with .astype")
    if a is bool_ or (a.is_integer and a.bits == 64):
        raise CompileError(
            f"dot takes floats or integers of up to 32 bits, got {a}", fix="cast the operands with .astype"
        )
    if a.is_integer:
        return int32
    return float64 if a is float64 else float32


TILE_RULES.total = total
TILE_RULES.product = product
TILE_RULES.mean = mean
TILE_RULES.extreme = extreme
TILE_RULES.position_of_extreme = position_of_extreme
TILE_RULES.running_total = partial(_running, "sum")
TILE_RULES.running_product = partial(_running, "mul")
TILE_RULES.dot = dot
