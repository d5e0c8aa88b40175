"""Shared buffers and mbarriers. `allocate` gives each declaration its `offset`."""

from tmajit.ir.core import Op
from tmajit.ir.layouts import with_axis
from tmajit.ir.ops.declaration import declare
from tmajit.ir.ops.kinds import (
    BARRIER,
    CHANNEL,
    COUNT,
    FLAG,
    INTEGER,
    INTEGERS,
    INTS,
    SCALAR,
    SHARED,
    TEXT,
    TILE,
    many,
    need,
    optional,
    same_types,
)
from tmajit.ir.ops.tiles import check_lookup
from tmajit.ir.types import Shared, Tile

_PLACED = {"name": TEXT, "slots": optional(COUNT), "offset": optional(COUNT)}

declare(
    "shared",
    "declares a buffer and gives its first slot; with a channel it has one per stage; `temporary` ones share bytes, "
    "and one that is written once `after_rings` may take theirs",
    [optional(CHANNEL)],
    [SHARED],
    attrs={**_PLACED, "temporary": FLAG, "after_rings": FLAG},
    pinned=True,
)
declare(
    "barrier",
    "declares mbarriers, which are initialised before any role starts, and gives the first",
    [],
    [BARRIER],
    attrs={**_PLACED, "count": COUNT},
    pinned=True,
)


@declare("slot", "a later slot of a buffer or barrier", [SHARED | BARRIER, INTEGER], [SHARED | BARRIER])
def _slot(op: Op) -> None:
    same_types(op.results, op.operands[:1], "a result")


declare("advance", "that many bytes on, as any type: part of a buffer, or another reading", [SHARED, INTEGER], [SHARED])


@declare(
    "shared_load",
    "a static slice of the buffer",
    [SHARED],
    [TILE],
    attrs={"start": optional(INTS), "step": optional(INTS)},
    reads="shared",
)
@declare("shared_store", "the reverse", [SHARED, TILE], attrs={"start": optional(INTS)}, writes="shared")
def _shared_access(op: Op) -> None:
    buffer, tile = op.operands[0], op.result if op.results else op.operands[1]
    need(
        tile.dtype is buffer.dtype and len(tile.shape) in (0, len(buffer.shape)), "expected the buffer's dtype and rank"
    )


declare(
    "skewed_load",
    "(buffer, shift, step): row r along `minor` is row r / 8 of panel r % 8, from column (shift + r * step) % 8 on; "
    "a panel has 8 columns to spare, and a longer row goes on 8 panels later",
    [SHARED, INTEGER, INTEGER],
    [TILE],
    attrs={"minor": COUNT},
    reads="shared",
)
declare(
    "shared_count",
    "adds 1 at each element that is a position in the buffer",
    [SHARED, INTEGERS],
    reads="shared",
    writes="shared",
)
declare("shared_lookup", "a `lookup` in a buffer", [SHARED, INTEGERS], [TILE], reads="shared")(check_lookup)


@declare(
    "meet",
    "the `parts` blocks along a cluster's first axis cut each tile into as many bands, along its entry of `axes`; "
    "block i gets band i of each block's tiles, in their order. From `layout` on it takes two barriers, and buffers",
    [many(TILE | BARRIER | SHARED)],
    [many(TILE)],
    attrs={"axes": INTS, "parts": COUNT},
    reads="shared",
    pinned=True,
)
def _meet(op: Op) -> None:
    wholes = [value for value in op.operands if isinstance(value.type, Tile | Shared)]
    need(len(wholes) == len(op["axes"]), "expected an axis for each tile")
    bands = [
        (with_axis(whole.shape, axis, whole.shape[axis] // max(op["parts"], 1)), whole.dtype)
        for whole, axis in zip(wholes, op["axes"], strict=True)
        if 0 <= axis < len(whole.shape)
    ]
    need([(x.shape, x.dtype) for x in op.results] == bands * op["parts"], "expected each part's band of each tile")


declare(
    "peer_load",
    "(buffer, rank, band): one of the equal bands along `axis` of that block's buffer",
    [SHARED, INTEGER, INTEGER],
    [TILE],
    attrs={"axis": COUNT},
    reads="shared",
)

# A last operand names the rank of the block whose barrier is meant.
declare("remote", "the same barrier in another block", [BARRIER, INTEGER], [BARRIER])
declare("barrier_init", "sets the arrivals that a phase takes", [BARRIER], attrs={"count": COUNT}, pinned=True)
declare(
    "barrier_arrive", "once per executing thread", [BARRIER, optional(INTEGER)], attrs={"cluster": FLAG}, pinned=True
)
declare(
    "barrier_expect",
    "that many more bytes, per executing thread",
    [BARRIER, INTEGER, optional(INTEGER)],
    attrs={"arrive": FLAG},
    pinned=True,
)
declare("barrier_wait", "for the phase of this parity to end", [BARRIER, SCALAR], attrs={"cluster": FLAG}, pinned=True)
