"""TMA and cp.async. Each executing thread issues a TMA copy of its own.

`mode` is "tile", "im2col" (coordinates (n, *spatial, c), then one filter offset per spatial axis), or "gather4" and
"scatter4" (four rows, then the column).
"""

from tmajit.ir.core import Op
from tmajit.ir.ops.declaration import declare
from tmajit.ir.ops.kinds import (
    BARRIER,
    BOOL,
    CONDITION,
    COUNT,
    FLAG,
    INTEGER,
    INTEGERS,
    INTS,
    MAP,
    NUMBER,
    SHARED,
    SIDE,
    TENSOR,
    TILE,
    VIEW,
    list_of,
    many,
    need,
    one_of,
    optional,
)
from tmajit.ir.ops.memory import EVICT, L2_PROMOTIONS, REDUCE, VECTORS, check_axes, rank_of

_MODE = one_of("tile", "im2col", "gather4", "scatter4")
_LOADING = {"evict": EVICT, "cta_group": optional(one_of(2)), "side": SIDE}


@declare(
    "tensor_map",
    "for a tensor whose last stride is 1; with lower and upper it is an im2col map, and box is (pixels, channels)",
    [TENSOR, optional(INTEGER)],
    [MAP],
    attrs={
        "box": INTS,
        "swizzle": one_of(0, 32, 64, 128),
        "l2_promotion": optional(one_of(*L2_PROMOTIONS)),
        "element_strides": optional(INTS),
        "fill_nan": FLAG,
        "loose": FLAG,  # its rows take in bytes beside the tensor's, whose values go unused
        "early": optional(COUNT),  # it starts this many steps of its first axis before the tensor
        "cut": optional(COUNT),  # along this axis of the box, the second operand is its extent
        "lower": optional(INTS),
        "upper": optional(INTS),
    },
)
def _tensor_map(op: Op) -> None:
    need(("cut" in op.attrs) == (len(op.operands) == 2), "a cut box has an extent, and no other has")
    need(op.get("cut", 0) < len(op["box"]), "the cut is along an axis of the box")
    need(rank_of(op.result) == rank_of(op.operands[0]), "a map has its tensor's rank")
    need(len(op["box"]) == (2 if "lower" in op.attrs else rank_of(op.result)), "expected an extent per axis of the box")


declare(
    "tma_load",
    "(map, buffer, barrier, mask, *coordinates); the mask counts with multicast; one that `streams` ends with a "
    "condition, under which its lines are evicted first",
    [MAP, SHARED, BARRIER, INTEGER, INTEGER, many(INTEGER | CONDITION)],
    attrs={"mode": _MODE, "multicast": FLAG, "streams": FLAG, **_LOADING},
    reads="global",
    writes="shared",
    proxy="async",
)
declare(
    "tma_store",
    "(map, buffer, *coordinates)",
    [MAP, SHARED, INTEGER, many(INTEGER)],
    attrs={"mode": _MODE, "reduce": REDUCE, "evict": EVICT},
    reads="shared",
    writes="global",
    proxy="async",
)
declare(
    "tma_gather",
    "(map, buffer, rows, column, barrier): gather4 of a whole tile, by the threads that hold the rows",
    [MAP, SHARED, INTEGERS, INTEGER, BARRIER],
    attrs=_LOADING,
    reads="global",
    writes="shared",
    proxy="async",
)
declare(
    "tma_scatter",
    "(map, buffer, rows, column): the reverse",
    [MAP, SHARED, INTEGERS, INTEGER],
    attrs={"reduce": REDUCE, "evict": EVICT},
    reads="shared",
    writes="global",
    proxy="async",
)
declare(
    "send",
    "(ring, tile, map, *coordinates): stages the tile in the next of the ring's `slots`, and has one thread of each "
    "warp or of the role store these `boxes`, each a byte offset and what it adds to the coordinates; or all threads "
    "scatter it",
    [SHARED, TILE, MAP, INTEGERS, many(INTEGER)],
    attrs={
        "by": one_of("warp", "role", "threads"),
        "slots": COUNT,
        "boxes": optional(list_of(INTS)),
        "reduce": REDUCE,
        "evict": EVICT,
    },
    writes="global",
    proxy="async",
)
declare("tma_prefetch", "(map, *coordinates) into the L2", [MAP, many(INTEGER)], attrs={"mode": _MODE}, pinned=True)
declare("map_prefetch", "with no operand, every map of the kernel", [optional(MAP)], pinned=True)
declare("bulk_commit", "closes this thread's group of TMA stores", pinned=True)
declare(
    "bulk_wait",
    "until that many groups are pending; with `read`, only until the others have read their sources",
    attrs={"pending": COUNT, "read": BOOL},
    pinned=True,
)
declare(
    "copies_arrive", "when this thread's cp.async copies have landed", [BARRIER], attrs={"counted": BOOL}, pinned=True
)


declare("copies_commit", "closes this thread's group of cp.async copies", pinned=True)
declare("copies_wait", "until that many of this thread's groups are pending", attrs={"pending": COUNT}, pinned=True)


@declare(
    "thread_copy",
    "(view, buffer, *at): the role's threads fill a buffer as load or gather would; with `vector`, by cp.async; "
    "a `guarded` one has a condition before the coordinates, without which it does nothing; a `rare` one "
    "stands in for TMA",
    [VIEW, SHARED, many(INTEGERS | CONDITION)],
    attrs={"axes": INTS, "fill": NUMBER, "side": SIDE, "guarded": FLAG, "rare": FLAG, **VECTORS},
    reads="global",
    writes="shared",
)
def _thread_copy(op: Op) -> None:
    view, buffer, *at = op.operands
    if op.get("guarded"):
        need(at and CONDITION.admits(at.pop(0).type), "expected a condition before the coordinates")
    need(
        buffer.dtype is view.dtype and len(at) == rank_of(view), "expected the view's dtype, and a coordinate per axis"
    )
    check_axes(op["axes"], buffer, at)
