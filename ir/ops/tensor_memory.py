"""Blackwell's tensor memory, and the dots that accumulate there.

An address is an int32: lane << 16 | column. A tile of M x N is M / 128 slabs side by side, each with row m in lane m
and N columns; 16-bit elements are packed in pairs. The kernel's `cta_group` attribute holds for every instruction.
"""

from tmajit.ir.core import Op
from tmajit.ir.hardware.atoms import SCALINGS
from tmajit.ir.hardware.tensor_memory import LANES, M_TILE_ROWS
from tmajit.ir.ops.declaration import declare
from tmajit.ir.ops.kinds import (
    BARRIER,
    CHANNEL,
    CONDITION,
    COUNT,
    FLAG,
    INTEGER,
    INTS,
    MATRIX,
    SCALAR,
    SHARED,
    SIDE,
    TEXT,
    many,
    need,
    one_of,
    optional,
)

_TRANSFER = {"shape": TEXT, "second_half": optional(COUNT), "threads": COUNT}
_SCALE_DTYPE = optional(one_of(*dict.fromkeys(scaling.scale.name for scaling in SCALINGS)))

declare(
    "tmem",
    "declares columns and gives their address; with a channel, that many per stage",
    [optional(CHANNEL)],
    [INTEGER],
    attrs={"name": TEXT, "columns": COUNT, "offset": optional(COUNT), "temporary": FLAG},
    pinned=True,
)
declare(
    "tmem_load",
    "(address, written): part of a `rows` x `width` tile, or zeros if never written; a `late` one may move to its use",
    [INTEGER, CONDITION],
    [MATRIX],
    attrs={"rows": optional(COUNT), "width": COUNT, "start": optional(INTS), "late": FLAG},
    reads="tmem",
)
declare("tmem_claim", "starts the lifetime of columns that are not written yet", [INTEGER], writes="tmem")
declare("tmem_store", "writes a tile, and waits for it", [INTEGER, MATRIX], writes="tmem")


@declare(
    "tcgen05_issue",
    "a tcgen05_mma by one thread for its whole role, which signals the channel; gives a ticket; the addresses "
    "of any scales are followed by the buffers from which they are copied first",
    [INTEGER, SHARED | INTEGER, SHARED, CONDITION, INTEGER | CHANNEL, many(INTEGER | SHARED | CHANNEL)],
    [INTEGER],
    attrs={"rows": COUNT, "subtracts": FLAG, "scale_dtype": _SCALE_DTYPE},
    reads="shared",
    writes="tmem",
    proxy="async",
)
@declare(
    "tcgen05_mma",
    "(address, a, b, accumulate), per executing thread; a is shared, or an address; rows that are no multiple of 128 "
    "lie in tiles of 64; with a `scale_dtype`, the addresses of a's and b's block scales follow",
    [INTEGER, SHARED | INTEGER, SHARED, CONDITION, optional(INTEGER), optional(INTEGER)],
    attrs={"rows": COUNT, "a_dtype": optional(TEXT), "subtracts": FLAG, "scale_dtype": _SCALE_DTYPE, "side": SIDE},
    reads="shared",
    writes="tmem",
    proxy="async",
)
def _mma(op: Op) -> None:
    a, b = op.operands[1:3]
    need(len(b.shape) == 2 and a.shape in ((), (op["rows"], b.shape[0])), "expected shapes (rows, K) and (K, N)")
    need(op["rows"] % M_TILE_ROWS == 0, f"rows must be a multiple of {M_TILE_ROWS}")
    is_issue, is_scaled = op.name == "tcgen05_issue", "scale_dtype" in op.attrs
    need(len(op.operands) == 4 + is_issue + is_scaled * (4 if is_issue else 2), "a scale_dtype goes with two scales")
    need(not is_issue or CHANNEL.admits(op.operands[-1].type), "the last operand must be a channel")
    need(not is_scaled or op["rows"] % LANES == 0, f"with scales, rows must be a multiple of {LANES}")


declare(
    "tcgen05_cp",
    "(address, buffer), per executing thread: the buffer's first 512 bytes become four columns of block scales",
    [INTEGER, SHARED],
    attrs={"side": SIDE},
    reads="shared",
    writes="tmem",
    proxy="async",
)
declare(
    "tcgen05_ld",
    "one instruction; narrow elements are packed",
    [INTEGER],
    [many(SCALAR)],
    attrs=_TRANSFER,
    reads="tmem",
)
declare("tcgen05_await", "waits for the dot of a ticket", [INTEGER, CHANNEL], pinned=True)
declare("tcgen05_st", "the reverse", [INTEGER, SCALAR, many(SCALAR)], attrs=_TRANSFER, writes="tmem")
declare("tcgen05_wait", "for this warp's loads or stores", attrs={"what": one_of("ld", "st")}, pinned=True)
declare(
    "tcgen05_commit", "(barrier, mask): arrives after this thread's MMAs", [BARRIER, optional(INTEGER)], pinned=True
)
declare(
    "tcgen05_fence",
    "orders tcgen05 instructions with a thread barrier",
    attrs={"when": one_of("before", "after"), "side": SIDE},
    pinned=True,
)
declare("tmem_allocate", "by one warp", attrs={"columns": COUNT}, pinned=True)
declare("tmem_base", "the allocation's address", [], [INTEGER], pinned=True)
declare("tmem_free", "by one warp", [INTEGER], attrs={"columns": COUNT}, pinned=True)
declare("tmem_release", "by one warp; frees the allocation early, and then `tmem_free` does nothing", pinned=True)
