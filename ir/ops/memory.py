"""Arguments, and global memory.

A view is a tensor with bounds 0 <= lo <= hi <= size on each axis. Coordinates count from the tensor's start, and an
element is accessed only if lo <= coordinate < hi on every axis. `axes` names the tensor's axis for each axis of the
tile; the tile is one element thick along the others, so a scalar has axes ().
"""

from collections.abc import Sequence

from tmajit.ir.core import Op, Value
from tmajit.ir.ops.declaration import declare
from tmajit.ir.ops.kinds import (
    CONDITION,
    COUNT,
    FACTS,
    FLAG,
    INTEGER,
    INTEGERS,
    INTS,
    MAP,
    NUMBER,
    POINTER,
    SCALAR,
    TENSOR,
    TEXT,
    TILE,
    VIEW,
    expect,
    list_of,
    many,
    need,
    one_of,
    optional,
    same_types,
)
from tmajit.ir.types import Global

REDUCE_OPS = ("add", "min", "max", "inc", "dec", "and", "or", "xor")
EVICTIONS = ("first", "normal", "last")
L2_PROMOTIONS = (0, 64, 128, 256)

REDUCE = optional(one_of(*REDUCE_OPS))
EVICT = optional(one_of(*EVICTIONS))
# How threads make an access: `vector` elements at a time along the tile's axis `minor`. If it is `ragged`, an edge of
# the view may fall inside a vector.
VECTORS = {"minor": optional(COUNT), "vector": optional(COUNT), "ragged": FLAG}


def rank_of(value: Value) -> int:
    assert isinstance(value.type, Global)
    return value.type.rank


declare(
    "arg",
    "an argument's value, size or stride",
    [],
    [SCALAR],
    attrs={"index": COUNT, "field": one_of("value", "size", "stride"), "axis": optional(COUNT), **FACTS},
)
declare(
    "pointer",
    "an argument's address; arguments that may overlap share a group",
    [],
    [POINTER],
    attrs={"index": COUNT, "name": TEXT, "align": COUNT, "group": COUNT},
)
declare("address", "a pointer as a number, which the launcher takes", [POINTER], [INTEGER])
declare("param", "a value that the launcher passes", [], [SCALAR | POINTER | MAP], attrs={"index": COUNT, **FACTS})
declare(
    "require", "the launcher refuses a call for which it is false", [CONDITION], attrs={"message": TEXT}, pinned=True
)


@declare("tensor", "from a pointer, an offset, the sizes and the strides", [POINTER, many(INTEGER)], [TENSOR])
def _tensor(op: Op) -> None:
    need(len(op.operands) == 2 + 2 * rank_of(op.result), "expected an offset, and a size and a stride per axis")


@declare(
    "im2col",
    "[taps, pixels, channels], from an image, the output's sizes and their product; the padding reads as `fill`",
    [TENSOR, many(INTEGER)],
    [TENSOR],
    attrs={"window": INTS, "stride": INTS, "padding": list_of(INTS), "dilation": INTS},
)
def _im2col(op: Op) -> None:
    image = op.operands[0]
    need(rank_of(op.result) == 3 and op.result.dtype is image.dtype, "the result has rank 3 and the source's dtype")
    for settings in (*op.attrs.values(), op.operands[2:]):
        need(len(settings) == rank_of(image) - 2, "expected one setting per spatial axis")


@declare("view", "from a tensor, the lower bounds and the upper bounds", [TENSOR, many(INTEGER)], [VIEW])
def _view(op: Op) -> None:
    tensor, view = op.operands[0], op.result
    need((view.dtype, rank_of(view)) == (tensor.dtype, rank_of(tensor)), "a view has its tensor's dtype and rank")
    need(len(op.operands) == 1 + 2 * rank_of(tensor), "expected two bounds per axis")


def _tile_and_coordinates(op: Op) -> tuple[Value, list[Value]]:
    view, *at = op.operands
    tile = op.result if op.name in ("load", "gather", "take") else at.pop(0)
    need(tile.dtype is view.dtype, "the tile must have the view's dtype")
    need(len(at) == rank_of(view), "expected one coordinate per axis of the view")
    return tile, at


def check_axes(axes: Sequence[int], tile: Value, at: Sequence[Value]) -> None:
    need(len(axes) == len(set(axes)) == len(tile.shape), "expected a distinct tensor axis per axis of the tile")
    need(all(0 <= axis < len(at) for axis in axes), "axes must be the tensor's")


@declare(
    "load gather",
    "the tile at these coordinates; for a gather, at[axes[0]] is a 1-D tile with each row's",
    [VIEW, many(INTEGERS)],
    [TILE],
    attrs={
        "axes": INTS,
        "fill": NUMBER,
        "evict": EVICT,
        "l2_promotion": optional(one_of(*L2_PROMOTIONS)),
        "skewed": FLAG,  # its rows are unaligned, and TMA is to bring them as they lie
        **VECTORS,
    },
    reads="global",
)
@declare(
    "store scatter",
    "the reverse of load and gather; `tma` marks one that `subtile` is to send through a staging ring, and "
    "`narrow` one whose lanes it is to line up along the rows; along the axis `short`, TMA is to clip it where its "
    "view ends",
    [VIEW, TILE, many(INTEGERS)],
    attrs={
        "axes": INTS,
        "reduce": REDUCE,
        "evict": EVICT,
        "tma": FLAG,
        "narrow": FLAG,
        "short": optional(COUNT),
        **VECTORS,
    },
    writes="global",
)
def _boxed_access(op: Op) -> None:
    tile, at = _tile_and_coordinates(op)
    check_axes(op["axes"], tile, at)
    if op.name in ("gather", "scatter"):
        need(len(tile.shape) == 2, "expected a 2-D tile")
        # The layout pass may turn the rows into a column, or a whole tile, that lies like the data.
        shapes = tile.shape[:1], (tile.shape[0], 1), tile.shape
        need(at.pop(op["axes"][0]).shape in shapes, "expected one coordinate per row")
    for coordinate in at:
        expect(coordinate, INTEGER)


@declare("take", "element by element", [VIEW, many(INTEGERS)], [TILE], attrs={"fill": NUMBER}, reads="global")
@declare("put", "the reverse of take", [VIEW, TILE, many(INTEGERS)], attrs={"reduce": REDUCE}, writes="global")
@declare(
    "atomic",
    "a put that gives the old values, 0 outside the view; unless relaxed it acquires and releases at GPU scope",
    [VIEW, TILE, many(INTEGERS)],
    [TILE],
    attrs={"op": one_of(*REDUCE_OPS, "exchange"), "relaxed": FLAG},
    reads="global",
    writes="global",
)
def _elementwise_access(op: Op) -> None:
    tile, at = _tile_and_coordinates(op)
    need(all(index.shape in ((), tile.shape) for index in at), "a coordinate is a scalar or like the tile")
    if op.name == "atomic":
        same_types(op.results, [tile], "a result")
