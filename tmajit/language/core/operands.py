"""Checks what the user passes to the language's functions, and turns it into IR values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import reduce
from typing import TypeVar

import numpy as np

from tmajit.ir import types
from tmajit.ir.core import Value
from tmajit.ir.dtypes import DType, float8_e5m2, float32, float64, int64, uint8, uint64
from tmajit.ir.errors import CompileError
from tmajit.language.core.context import (
    MAX_TILE_ELEMENTS,
    MAX_TILE_RANK,
    builder,
    has_float64_array,
    is_tracing,
    tracer,
)
from tmajit.language.core.lazy import Lazy
from tmajit.language.core.promotion import (
    Intent,
    Kind,
    Number,
    as_number,
    cast_number,
    computed_in,
    fitted,
    kind_of_number,
    promote,
)
from tmajit.language.core.tile import Index, Operand, Tile, describe

Shape = tuple[int, ...]

_Choice = TypeVar("_Choice")
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def as_operand(x: object) -> Operand:
    if isinstance(x, Tile):
        return x
    number = as_number(x)
    if number is None:
        raise CompileError(
            f"expected a tile or a number, got {describe(x)}",
            fix="data enters a kernel as a tensor argument, from which tj.load reads a tile",
        )
    return number


def as_tile(x: object) -> Tile:
    operand = as_operand(x)
    return operand if isinstance(operand, Tile) else constant_tile(operand, ())


def constant_tile(number: Number, shape: Shape) -> Tile:
    if isinstance(number, float):
        wide = Lazy(lambda: convert(number, float64, shape))
        return Tile(convert(overflowed(number), float32, shape), weak=True, wide=wide, intent=Intent.EXACT)
    kind = kind_of_number(number)
    return Tile(convert(number, kind.dtype, shape), kind.weak)


def overflowed(x: Operand) -> Operand:
    """What float32 makes of a constant that may be meant for float64. In other kernels, `fitted` refuses it."""
    return x * math.inf if isinstance(x, float) and abs(x) > _LARGEST_FLOAT32 and has_float64_array() else x


def kind_of(x: Operand) -> Kind:
    return x.kind if isinstance(x, Tile) else kind_of_number(x)


def shape_of(x: Operand) -> Shape:
    return x.shape if isinstance(x, Tile) else ()


def common_kind(operands: Sequence[Operand]) -> Kind:
    return reduce(promote, map(kind_of, operands))


def common_shape(operands: Sequence[Operand]) -> Shape:
    shapes = [shape_of(operand) for operand in operands]
    rank = max(map(len, shapes), default=0)
    result = []
    for extents in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        if len(set(extents) - {1}) > 1:
            raise CompileError(
                f"shapes {' and '.join(str(shape) for shape in shapes if shape)} do not broadcast",
                fix="make each pair of extents equal or 1, counting from the last axis; x[:, None] adds an axis",
            )
        result.append(max(extents))
    return tuple(result)


def tile_type(shape: Shape, dtype: DType) -> types.Tile:
    if len(shape) > MAX_TILE_RANK:
        raise CompileError(
            f"a tile has at most {MAX_TILE_RANK} axes, got shape {shape}", fix="merge axes, or loop over one"
        )
    if math.prod(shape) > MAX_TILE_ELEMENTS:
        raise CompileError(
            f"a tile holds at most {MAX_TILE_ELEMENTS} elements, and shape {shape} has {math.prod(shape)}",
            fix="use smaller tiles and loop over them",
        )
    return types.Tile(shape, dtype)


def cast(x: Tile, dtype: DType) -> Value:
    """A float is cast from its wide value where that keeps digits, and costs a float32 kernel nothing."""
    b = builder()
    if not (x.wide and x.dtype.is_float) or dtype is float32:
        return b.cast(x.value, dtype)
    if x.intent is Intent.EXACT and dtype.kind != "bool":
        return _cast_as_given(x.wide.get(), dtype)
    is_wide = dtype is float64 or (not dtype.is_float and has_float64_array())
    return b.cast(x.wide.get() if is_wide else x.value, dtype)


def _cast_as_given(given: Value, dtype: DType) -> Value:
    """A constant is cast here, and an argument before any loop."""
    b = builder()
    if given.constant is not None:
        return b.const(cast_number(given.constant, dtype), tile_type(given.shape, dtype))
    with tracer().inside(tracer().kernel.body) if is_tracing() else nullcontext():
        return b.cast(given, dtype)


def _cast_keeping_infinity(x: Tile) -> Value:
    """To float8_e5m2. Its infinity follows its largest number, at which a cast saturates."""
    b = builder()
    is_infinite = b.apply("eq", b.apply("abs", cast(x, computed_in(x.dtype))), math.inf)
    bits = b.bitcast(cast(x, float8_e5m2), uint8)
    return b.bitcast(b.add(bits, b.cast(is_infinite, uint8)), float8_e5m2)


def convert(x: Operand, dtype: DType, shape: Shape | None = None, *, keep_infinity: bool = False) -> Value:
    """Casts `x`, and broadcasts it to `shape`. A constant or a weak value always keeps its infinity, if `dtype` can."""
    b = builder()
    shape = shape_of(x) if shape is None else shape
    if not isinstance(x, Tile):
        return b.const(fitted(x, dtype), tile_type(shape, dtype))
    may_lose_infinity = dtype is float8_e5m2 and x.dtype.is_float and x.dtype is not dtype
    value = _cast_keeping_infinity(x) if may_lose_infinity and (keep_infinity or x.weak) else cast(x, dtype)
    if x.shape == shape:
        return value
    padded = (1,) * (len(shape) - x.ndim) + x.shape
    if len(padded) != len(shape) or any(have not in (1, want) for have, want in zip(padded, shape, strict=True)):
        raise CompileError(
            f"shape {x.shape} does not broadcast to {shape}",
            fix="make each extent equal to the target's or 1, counting from the last axis",
        )
    if x.shape and padded != x.shape:
        value = b.value("reshape", [value], tile_type(padded, dtype))
    return value if value.shape == shape else b.value("broadcast", [value], tile_type(shape, dtype))


def as_tuple(x: object) -> tuple[object, ...]:
    return tuple(x) if isinstance(x, tuple | list) else (x,)


def constant_int(x: object, what: str, least: int | None = None) -> int:
    if isinstance(x, Tile):
        raise CompileError(
            f"{what} must be a compile-time constant, got {describe(x)}",
            fix="use a keyword-only parameter, tj.static(x) for a size or int argument, or tj.unroll for a loop index",
        )
    number = as_number(x)
    if not isinstance(number, int) or isinstance(number, bool):
        raise CompileError(f"{what} must be an int, got {describe(x)}", fix="pass an int; // divides integers")
    if least is not None and number < least:
        raise CompileError(f"{what} must be at least {least}, got {number}", fix="pass a larger value")
    return int(number)


def constant_flag(x: object, what: str) -> bool:
    if not isinstance(x, bool | np.bool_):
        raise CompileError(
            f"{what} must be True or False, got {describe(x)}",
            fix="use a keyword-only parameter, or tj.static(x) for a bool argument",
        )
    return bool(x)


def constant_shape(shape: object) -> Shape:
    return tuple(constant_int(extent, "a tile's extent", least=1) for extent in as_tuple(shape))


def constant_axis(axis: object, rank: int) -> int:
    number = constant_int(axis, "an axis")
    if not -rank <= number < rank:
        raise CompileError(
            f"axis {number} does not exist in rank {rank}", fix="count axes from 0, or from -1 backwards"
        )
    return number % rank


def permutation(axes: Sequence[object], rank: int) -> tuple[int, ...]:
    """The arguments of `transpose`; without any, the axes are reversed."""
    order = tuple(constant_axis(axis, rank) for axis in axes) or tuple(reversed(range(rank)))
    if sorted(order) != list(range(rank)):
        raise CompileError(f"{tuple(axes)} is not an order of {rank} axes", fix="name each axis once")
    return order


def as_indices(x: object, what: str) -> Index:
    """An integer constant, scalar or tile as a weak int64, from before it wrapped."""
    operand = x if isinstance(x, Tile) else as_number(x)
    if operand is None or not kind_of(operand).dtype.is_integer:
        raise CompileError(f"{what} must be an integer, got {describe(x)}", fix="use // or .astype(tj.int32)")
    if not isinstance(operand, Tile):
        return int(fitted(operand, int64))
    if operand.weak:
        return operand
    b = builder()
    value = operand.wide.get() if operand.wide else operand.value
    if value.dtype is uint64:
        value = b.apply("min", value, int64.limits[1])
    return Tile(b.cast(value, int64), weak=True, padding=operand.padding)


def as_index(x: object, what: str) -> Index:
    if isinstance(x, Tile) and x.shape:
        raise CompileError(
            f"{what} must be a scalar, got {describe(x)}",
            fix="to address elements by a tile of indices, use tj.gather, tj.scatter, tj.take or tj.put",
        )
    return as_indices(x, what)


def index_value(x: Index) -> Value:
    return convert(x, int64)


def expanded_key(key: object, rank: int, what: str) -> list[object]:
    """A subscript, with a full slice for each axis that it leaves out."""
    items = list(key) if isinstance(key, tuple) else [key]
    dots = [position for position, item in enumerate(items) if item is Ellipsis]
    given = sum(item is not None for item in items) - len(dots)
    if len(dots) > 1:
        raise CompileError("a subscript has at most one `...`", fix="write the other axes as `:`")
    if given > rank:
        raise CompileError(f"{given} indices are too many for {what}", fix=f"give at most {rank}")
    position = dots[0] if dots else len(items)
    items[position : position + 1] = [slice(None)] * (rank - given)
    return items


def one_of(choice: _Choice, what: str, allowed: Sequence[object]) -> _Choice:
    """An optional setting."""
    if choice is not None and (isinstance(choice, Tile) or choice not in allowed):
        raise CompileError(
            f"{what} cannot be {describe(choice)}", fix=f"use one of {', '.join(map(repr, allowed))}, or leave it out"
        )
    return choice
