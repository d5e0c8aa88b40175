"""Making tiles and rearranging their elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tmajit.ir import dtypes
from tmajit.ir.core import Value
from tmajit.ir.dtypes import DType, bool_, float32, int64
from tmajit.ir.errors import CompileError
from tmajit.ir.layouts import with_axis
from tmajit.language.core import padding, widening
from tmajit.language.core.context import builder, unobserved
from tmajit.language.core.lazy import Lazy
from tmajit.language.core.operands import (
    Shape,
    as_operand,
    as_tile,
    common_kind,
    constant_axis,
    constant_int,
    constant_shape,
    constant_tile,
    convert,
    expanded_key,
    permutation,
    tile_type,
)
from tmajit.language.core.promotion import DTypeLike, Intent, as_dtype, fitted
from tmajit.language.core.tile import TILE_RULES, ShapeLike, Tile, TileLike, describe


@unobserved
def _moved(move: Callable[..., Tile], *parts: Tile) -> Tile:
    """What accompanies the elements moves with them."""
    result = move(*parts)

    def states() -> Value:
        return move(*(Tile(padding.states(part, part.shape)) for part in parts)).value

    return Tile(
        result.value,
        result.weak,
        wide=widening.wide_result("move", result, parts, move),
        intent=widening.intent_of_result("move", result, parts),
        padding=Lazy(states, parts) if any(part.padding for part in parts) else None,
    )


def _rearranged(name: str, x: Tile, shape: Shape, **attrs: object) -> Tile:
    return _moved(lambda x: Tile(builder().value(name, [x.value], tile_type(shape, x.dtype), **attrs), x.weak), x)


def full(shape: ShapeLike, value: TileLike, dtype: DTypeLike | None = None) -> Tile:
    """A tile filled with a number or a run-time scalar."""
    operand = as_operand(value)
    if dtype is None:
        filled = broadcast_to(operand, shape)
        intent = filled.intent if filled.wide else Intent.BITS
        return Tile(filled.value, wide=filled.wide, intent=intent, padding=filled.padding)
    typed = convert(operand, as_dtype(dtype), constant_shape(shape), keep_infinity=True)
    return Tile(typed, padding=padding.of_elementwise(typed.shape, [operand]))


def zeros(shape: ShapeLike, dtype: DTypeLike = float32) -> Tile:
    """A tile of zeros."""
    return full(shape, 0, dtype)


@unobserved
def arange(start: int, stop: int | None = None, step: int = 1, dtype: DTypeLike | None = None) -> Tile:
    """The integers of `range(start, stop, step)`, which are constants. Without a dtype the tile is weak."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    if any(isinstance(bound, Tile) for bound in bounds):
        raise CompileError("arange's arguments must be compile-time constants", fix="write `start + tj.arange(n)`")
    numbers = range(*(constant_int(bound, "an argument of arange") for bound in bounds))
    if not numbers:
        raise CompileError(f"a tile cannot be empty, and {numbers} is", fix="give a range of at least one element")
    counting = Tile(builder().value("arange", [], tile_type((len(numbers),), int64)), weak=True)
    result = counting * numbers.step + numbers.start
    if dtype is None:
        return result
    for end in (numbers[0], numbers[-1]):
        fitted(end, as_dtype(dtype))
    return result.astype(dtype)


def broadcast_to(x: TileLike, shape: ShapeLike) -> Tile:
    """Repeats `x` along new leading axes and along its axes of extent 1."""
    operand, extents = as_operand(x), constant_shape(shape)
    if not isinstance(operand, Tile):
        return constant_tile(operand, extents)
    return _moved(lambda x: Tile(convert(x, x.dtype, extents), x.weak), operand)


def reshape(x: Tile, extents: Sequence[object]) -> Tile:
    wanted = tuple(constant_int(extent, "a tile's extent", least=-1) for extent in extents)
    known = math.prod(extent for extent in wanted if extent != -1)
    shape = tuple(x.size // max(known, 1) if extent == -1 else extent for extent in wanted)
    if wanted.count(-1) > 1 or math.prod(shape) != x.size:
        raise CompileError(
            f"a tile of shape {x.shape} cannot be reshaped to {wanted}",
            fix=f"keep its {x.size} elements; one extent may be -1",
        )
    return x if shape == x.shape else _rearranged("reshape", x, shape)


def transpose(x: Tile, axes: Sequence[object]) -> Tile:
    order = permutation(axes, x.ndim)
    if order == tuple(range(x.ndim)):
        return x
    return _rearranged("transpose", x, tuple(x.shape[axis] for axis in order), axes=order)


def index(x: Tile, key: object) -> Tile:
    kept: list[range] = []
    shape: list[int] = []
    for item in expanded_key(key, x.ndim, describe(x)):
        if item is None:
            shape.append(1)
            continue
        kept.append(_selection(item, x.shape[len(kept)]))
        if isinstance(item, slice):
            shape.append(len(kept[-1]))
    whole = x.shape
    if kept != [range(extent) for extent in whole]:
        start = tuple(each.start for each in kept)
        step = tuple(each.step if len(each) > 1 else 1 for each in kept)
        x = _rearranged("slice", x, tuple(map(len, kept)), start=start, step=step)
        if any(len(each) == 1 < extent for each, extent in zip(kept, whole, strict=True)):
            x = Tile(x.value, x.weak, wide=x.wide, intent=x.intent, padding=padding.of_picked(x))
    return reshape(x, shape)


def _selection(item: object, extent: int) -> range:
    parts = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
    if any(isinstance(part, Tile) for part in parts):
        raise CompileError(
            "a tile's index must be a compile-time constant, got a run-time value",
            fix="look up in a 1-D tile with tj.take, loop with tj.unroll, or index the tensor instead",
        )
    if isinstance(item, slice):
        selected = range(extent)[slice(*(part if part is None else constant_int(part, "a bound") for part in parts))]
    else:
        position = constant_int(item, "a tile's index")
        selected = range(position % extent, position % extent + 1) if -extent <= position < extent else range(0)
    if not selected:
        raise CompileError(
            f"{item} selects nothing from an axis of extent {extent}, and a tile cannot be empty",
            fix="index within the tile",
        )
    return selected


def _parts(tiles: object) -> list[Tile]:
    if not isinstance(tiles, tuple | list) or not tiles:
        raise CompileError(f"expected a tuple or list of tiles, got {describe(tiles)}", fix="pass them as [a, b]")
    return [as_tile(part) for part in tiles]


def concatenate(tiles: Sequence[TileLike], axis: int = 0) -> Tile:
    """Joins tiles along an axis that they have."""
    parts = _parts(tiles)
    first = parts[0].shape
    axis = constant_axis(axis, len(first))
    before, after = first[:axis], first[axis + 1 :]
    if any((part.ndim, part.shape[:axis], part.shape[axis + 1 :]) != (len(first), before, after) for part in parts):
        raise CompileError(
            f"shapes {', '.join(str(part.shape) for part in parts)} cannot be joined along axis {axis}",
            fix="make them equal along every other axis",
        )
    if len(parts) == 1:
        return parts[0]
    shape = (*before, sum(part.shape[axis] for part in parts), *after)

    def join(*parts: Tile) -> Tile:
        kind = common_kind(parts)
        values = [convert(part, kind.dtype) for part in parts]
        return Tile(builder().value("concat", values, tile_type(shape, kind.dtype), axis=axis), kind.weak)

    return _moved(join, *parts)


def stack(tiles: Sequence[TileLike], axis: int = 0) -> Tile:
    """Joins tiles of one shape, or scalars, along a new axis."""
    parts = _parts(tiles)
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        raise CompileError(
            f"stack takes tiles of one shape, got {', '.join(str(part.shape) for part in parts)}",
            fix="use tj.broadcast_to or tj.concatenate",
        )
    axis = constant_axis(axis, len(shape) + 1)
    return concatenate([reshape(part, (*shape[:axis], 1, *shape[axis:])) for part in parts], axis)


def _unsigned(bits: int) -> DType:
    return dtypes.BY_NAME[f"uint{bits}"]


def nibbles_of(words: Tile, dtype: DType, axis: int) -> Tile:
    b, shape = builder(), with_axis(words.shape, axis, words.shape[axis] * words.dtype.bits // dtype.bits)
    return Tile(
        b.value("unpack", [b.bitcast(words.value, _unsigned(words.dtype.bits))], tile_type(shape, dtype), axis=axis)
    )


def bytes_of_nibbles(x: Tile, axis: int) -> Tile:
    shape = with_axis(x.shape, axis, x.shape[axis] // 2)
    return Tile(builder().value("pack", [x.value], tile_type(shape, dtypes.uint8), axis=axis))


def reinterpret(x: Tile, dtype: DType) -> Tile:
    if dtype is bool_:
        raise CompileError("bits cannot be viewed as bool", fix="compare with 0")
    if x.dtype is bool_:
        x = x.astype(dtypes.uint8)
    old, new = x.dtype.bits, dtype.bits
    if old == new:
        return Tile(builder().bitcast(x.value, dtype), padding=x.padding)
    if not x.shape or x.shape[-1] * old % new:
        raise CompileError(
            f"{describe(x)} cannot be viewed as {dtype}: its last axis must hold a whole number of them",
            fix="reshape it first",
        )
    if dtype in dtypes.NIBBLES:
        return nibbles_of(x, dtype, x.ndim - 1)
    if x.dtype in dtypes.NIBBLES:
        return reinterpret(bytes_of_nibbles(x, x.ndim - 1), dtype)
    words = reinterpret(x, _unsigned(old))
    if new < old:  # little-endian, as in memory
        column = reshape(words, (-1, x.shape[-1], 1))
        pieces = (column >> arange(0, old, new)).astype(_unsigned(new))
        return reinterpret(reshape(pieces, (*x.shape[:-1], -1)), dtype)
    count = new // old
    joined = words[..., ::count].astype(_unsigned(new))
    for piece in range(1, count):
        joined = joined | (words[..., piece::count].astype(_unsigned(new)) << (piece * old))
    return reinterpret(joined, dtype)


TILE_RULES.reinterpret = reinterpret
TILE_RULES.reshape = reshape
TILE_RULES.transpose = transpose
TILE_RULES.index = index
