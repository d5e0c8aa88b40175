"""Reading and writing tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from tmajit.ir.core import Value
from tmajit.ir.dtypes import CODES, bool_, int64
from tmajit.ir.errors import CompileError
from tmajit.ir.ops import EVICTIONS, L2_PROMOTIONS, REDUCE_OPS
from tmajit.language.byte_views import ByteView
from tmajit.language.core import padding
from tmajit.language.core.context import builder, unobserved
from tmajit.language.core.operands import (
    Shape,
    as_index,
    as_indices,
    as_operand,
    as_tile,
    as_tuple,
    common_shape,
    constant_int,
    constant_shape,
    convert,
    index_value,
    one_of,
    shape_of,
    tile_type,
)
from tmajit.language.core.promotion import cast_number, fitted
from tmajit.language.core.tile import Index, Operand, Position, ShapeLike, Tile, TileLike, describe
from tmajit.language.elementwise import where
from tmajit.language.lookups import look_up
from tmajit.language.shapes import arange, reshape
from tmajit.language.tensor import TENSOR_RULES, Tensor, as_tensor

Reduction = Literal["add", "min", "max", "and", "or", "xor", "inc", "dec"]
Eviction = Literal["first", "normal", "last"]


def _check_rank(t: Tensor, count: int, what: str, fix: str) -> None:
    if count != t.ndim:
        raise CompileError(f"{what} has {count} {'axis' if count == 1 else 'axes'}, but it is for {t!r}", fix=fix)


def _origin(t: Tensor, at: object) -> list[Index]:
    origin = as_tuple(at)
    _check_rank(t, len(origin), "the position", "give one coordinate per axis")
    return [as_index(coordinate, "a coordinate") for coordinate in origin]


def _row_origin(t: Tensor, rows: object, col: object, function: str) -> tuple[Tile, Index]:
    t.strides_for(function)
    if t.ndim != 2:
        raise CompileError(f"{function} takes a 2-D tensor, got {t!r}", fix="index or reshape it to two axes")
    indices = as_indices(rows, "a row index")
    if not isinstance(indices, Tile) or indices.ndim != 1:
        raise CompileError(
            f"{function} takes a 1-D tile of rows, got {describe(rows)}", fix="load the rows from a 1-D tensor"
        )
    return indices, as_index(col, "the column")


def _element_indices(t: Tensor, indices: object, function: str) -> list[Index]:
    t.strides_for(function)
    per_axis = as_tuple(indices)
    _check_rank(t, len(per_axis), "the index", "give a tuple with one tile of indices per axis")
    return [as_indices(index, "an index") for index in per_axis]


def _tile_operands(coordinates: Sequence[Index]) -> list[Value]:
    return [index_value(coordinate) for coordinate in coordinates]


def _element_operands(coordinates: Sequence[Index], shape: Shape) -> list[Value]:
    return [convert(coordinate, int64, shape if shape_of(coordinate) else ()) for coordinate in coordinates]


def _targets(t: Tensor, at: Sequence[Index]) -> list[Index]:
    """The coordinates of a write."""
    return [padding.sent_outside(coordinate) for coordinate in t.coordinates(at)]


def _load_hints(evict: object, l2_promotion: object) -> dict[str, object]:
    return {
        "evict": one_of(evict, "evict", EVICTIONS),
        "l2_promotion": one_of(l2_promotion, "l2_promotion", L2_PROMOTIONS),
    }


@unobserved
def _read(name: str, t: Tensor, at: Sequence[Index], shape: Shape, fill: object, **attrs: object) -> Tile:
    filler = 0 if fill is None else as_operand(fill)
    number = fitted(0 if isinstance(filler, Tile) else filler, t.dtype)
    start = t.coordinates(at)
    operands = _element_operands(start, shape) if name == "take" else _tile_operands(start)
    value = builder().value(name, [t.ir_view(), *operands], tile_type(shape, t.dtype), fill=number, **attrs)

    def indices() -> Sequence[Index]:
        """Of each element, along each axis."""
        if name == "take":
            return at
        lines = [first if shape_of(first) else first + arange(extent) for first, extent in zip(at, shape, strict=True)]
        return [reshape(as_tile(line), (-1, *[1] * (len(shape) - 1 - axis))) for axis, line in enumerate(lines)]

    def is_inside() -> Tile:
        inside: Tile | bool = True
        for coordinate, span in zip(t.coordinates(indices()), t.spans, strict=True):
            inside = inside & (span.lo <= coordinate) & (coordinate < span.hi)
        return as_tile(inside)

    if isinstance(filler, Tile):
        t.strides_for("a run-time fill")
        value = where(is_inside(), Tile(value), Tile(convert(filler, t.dtype, shape, keep_infinity=True))).value
    # A scalar has no `fill` to give, so the 0 that it reads outside is a real one.
    own = padding.of_load(t.storage.name, shape, is_inside, start) if fill is None and shape else None
    return Tile(value, padding=padding.of_read(shape, own, start, by_rows=name == "gather"))


def _stored(t: Tensor, value: Operand, shape: Shape) -> Value:
    t.strides_for("writing")
    # A store casts, where arithmetic would refuse a constant that does not fit.
    if isinstance(value, float) and not t.dtype.is_float:
        value = cast_number(value, t.dtype)
    elif isinstance(value, int) and t.dtype is bool_:
        value = bool(value)
    return convert(value, t.dtype, shape)


def _reduction(t: Tensor, op: str | None, what: str, allowed: Sequence[str] = REDUCE_OPS) -> str | None:
    one_of(op, what, allowed)
    if op and t.dtype in CODES:
        raise CompileError(f"{what}={op!r} does not apply to {t!r}", fix="reduce into a tensor of a wider type")
    needs_integers = op in ("inc", "dec", "and", "or", "xor")
    if (needs_integers and t.dtype.is_float) or (t.dtype is bool_ and op in ("add", "min", "max", "inc", "dec")):
        raise CompileError(
            f"{what}={op!r} does not apply to {t!r}",
            fix="floats take add, min and max; bools take and, or and xor; integers take them all",
        )
    return op


def load(
    t: Tensor | ByteView,
    at: Position,
    shape: ShapeLike,
    *,
    fill: TileLike | None = None,
    evict: Eviction | None = None,
    l2_promotion: int | None = None,
) -> Tile:
    """The tile of that shape whose first element is `t[at]`. Outside the view it reads `fill`, or padding."""
    if isinstance(t, ByteView):
        at, shape, fill = t.position(at), t.extents(shape), t.filler(fill)
        return t.decoded(load(t.bytes, at, shape, fill=fill, evict=evict, l2_promotion=l2_promotion))
    t = as_tensor(t, "load")
    origin, extents = _origin(t, at), constant_shape(shape)
    _check_rank(t, len(extents), f"the shape {extents}", "give one extent per axis, or index the tensor first")
    return _read("load", t, origin, extents, fill, axes=t.axes, **_load_hints(evict, l2_promotion))


@unobserved
def store(
    t: Tensor | ByteView,
    at: Position,
    tile: TileLike,
    *,
    reduce: Reduction | None = None,
    evict: Eviction | None = None,
) -> None:
    """Writes the tile, cast to `t.dtype`, from `t[at]` on. Nothing outside the view changes.

    With `reduce`, each element is combined atomically with the one in memory.
    """
    if isinstance(t, ByteView):
        at, tile, t = t.position(at), t.encoded(tile, reduce), t.bytes
    t = as_tensor(t, "store")
    origin, value = _origin(t, at), as_operand(tile)
    fix = "match the ranks with tile[None], .reshape or t[i]; write one element with t[i, j] = x"
    _check_rank(t, len(shape_of(value)), f"the stored {describe(value)}", fix)
    operands = [t.ir_view(), _stored(t, value, shape_of(value)), *_tile_operands(_targets(t, origin))]
    evict = one_of(evict, "evict", EVICTIONS)
    builder().op("store", operands, axes=t.axes, reduce=_reduction(t, reduce, "reduce"), evict=evict)


def gather(
    t: Tensor | ByteView,
    rows: Tile,
    col: Index,
    width: int,
    *,
    fill: TileLike | None = None,
    evict: Eviction | None = None,
    l2_promotion: int | None = None,
) -> Tile:
    """`t[rows, col:col + width]` for a 1-D tile of rows. Outside the view it reads `fill`, or padding."""
    if isinstance(t, ByteView):
        t.check_has_rows("gather")
        col, width, fill = t.position((0, col))[1], t.extents((1, width))[1], t.filler(fill)
        return t.decoded(gather(t.bytes, rows, col, width, fill=fill, evict=evict, l2_promotion=l2_promotion))
    t = as_tensor(t, "gather")
    origin = _row_origin(t, rows, col, "gather")
    shape = (origin[0].size, constant_int(width, "gather's width", least=1))
    return _read("gather", t, origin, shape, fill, axes=t.axes, **_load_hints(evict, l2_promotion))


@unobserved
def scatter(
    t: Tensor | ByteView,
    rows: Tile,
    col: Index,
    tile: Tile,
    *,
    reduce: Reduction | None = None,
    evict: Eviction | None = None,
) -> None:
    """Writes row i of the tile to row `rows[i]`, from column `col` on. Rows outside the view are skipped."""
    if isinstance(t, ByteView):
        t.check_has_rows("scatter")
        col, tile, t = t.position((0, col))[1], t.encoded(tile, reduce), t.bytes
    t = as_tensor(t, "scatter")
    origin, value = _row_origin(t, rows, col, "scatter"), as_tile(tile)
    if value.ndim != 2 or value.shape[0] != origin[0].size:
        raise CompileError(
            f"scatter takes a 2-D tile with one row for each of its {origin[0].size} indices, got {describe(value)}",
            fix="give as many indices as the tile has rows",
        )
    operands = [t.ir_view(), _stored(t, value, value.shape), *_tile_operands(_targets(t, origin))]
    evict = one_of(evict, "evict", EVICTIONS)
    builder().op("scatter", operands, axes=t.axes, reduce=_reduction(t, reduce, "reduce"), evict=evict)


def take(t: Tensor | ByteView | Tile, indices: Position, *, fill: TileLike | None = None) -> Tile:
    """`t[indices]`, with one tile of indices per axis; they broadcast together. `fill` is as in `load`.

    `t` may be a 1-D tile. Such a table is kept in shared memory.
    """
    if isinstance(t, Tile):
        return look_up(t, indices, fill)
    if isinstance(t, ByteView):
        return t.picked(take(t.bytes, t.holders(indices), fill=t.filler(fill)), indices)
    if not isinstance(t, Tensor):
        raise CompileError(
            f"take looks up in a tensor or a 1-D tile, got {describe(t)}",
            fix="pass the array as a positional argument of the kernel, or make a tile of a list with tj.stack",
        )
    at = _element_indices(t, indices, "take")
    shape = common_shape(at)
    if shape:
        return _read("take", t, at, shape, fill)
    return _read("load", t.at(at), (), (), fill, axes=())


@unobserved
def put(t: Tensor, indices: Position, tile: TileLike, *, reduce: Reduction | None = None) -> None:
    """`t[indices] = tile`, with indices as in `take`. Those outside the view are skipped."""
    t = as_tensor(t, "put")
    at, value = _element_indices(t, indices, "put"), as_operand(tile)
    shape = common_shape([*at, value])
    if not shape:
        store(t.at(at), (), value, reduce=reduce)
        return
    operands = [t.ir_view(), _stored(t, value, shape), *_element_operands(_targets(t, at), shape)]
    builder().op("put", operands, reduce=_reduction(t, reduce, "reduce"))


def atomic(t: Tensor, indices: Position, op: Reduction | Literal["exchange"], value: TileLike) -> Tile:
    """Combines `value` into `t[indices]` and returns the old values, 0 outside the view.

    `op` is one of `store`'s reductions or "exchange". It acquires and releases at GPU scope.
    """
    t = as_tensor(t, "atomic")
    at, operand = _element_indices(t, indices, "atomic"), as_operand(value)
    shape = common_shape([*at, operand])
    _reduction(t, str(op), "op", (*REDUCE_OPS, "exchange"))
    operands = [t.ir_view(), _stored(t, operand, shape), *_element_operands(_targets(t, at), shape)]
    old = builder().value("atomic", operands, tile_type(shape, t.dtype), op=op)
    return Tile(old, padding=padding.of_read(shape, None, t.coordinates(at)))


TENSOR_RULES.load = load
TENSOR_RULES.store = store
