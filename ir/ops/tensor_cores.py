"""Dots with their accumulators in registers. A shared operand's layout says which of its axes is contiguous."""

from tmajit.ir.core import Op
from tmajit.ir.hardware.atoms import scaling_of
from tmajit.ir.ops.declaration import declare
from tmajit.ir.ops.kinds import (
    CONDITION,
    COUNT,
    FLAG,
    INTEGER,
    INTS,
    MATRIX,
    SHARED,
    many,
    need,
    one_of,
    optional,
    same_types,
)
from tmajit.ir.ops.tiles import check_dot

declare(
    "wgmma",
    "acc + a @ b, in flight, as one committed group; acc counts as zero if the last operand is false; each warpgroup "
    "takes 64 rows in turn, and with `split` a share of the columns, which may be none; `refresh` copies a's "
    "registers first, and `detach` acc's; `subtracts` as for a dot; only its first `columns` are computed, if that "
    "is given; with `widths`, the last operand is instead that number, and one of them",
    [SHARED | MATRIX, SHARED, MATRIX, optional(CONDITION | INTEGER)],
    [MATRIX],
    attrs={
        "refresh": FLAG,
        "detach": FLAG,
        "subtracts": FLAG,
        "split": optional(INTS),
        "widths": optional(INTS),
        "columns": optional(COUNT),
    },
    reads="shared",
    proxy="async",
    pinned=True,
)(check_dot)


@declare(
    "wgmma_wait",
    "until that many groups are in flight; gives the same tiles, now usable",
    [many(MATRIX)],
    [many(MATRIX)],
    attrs={"pending": COUNT, "split": optional(INTS)},
    pinned=True,
)
def _wgmma_wait(op: Op) -> None:
    same_types(op.results, op.operands, "results")


@declare(
    "renew", "the same sums, with the first `columns` in other registers", [MATRIX], [MATRIX], attrs={"columns": COUNT}
)
def _renew(op: Op) -> None:
    same_types(op.results, op.operands, "a result")


declare("settle", "these tiles are computed by now, whatever later compilers would prefer", [many(MATRIX)], pinned=True)
declare(
    "fma_dot",
    "acc + a @ b, without tensor cores",
    [SHARED, SHARED, MATRIX],
    [MATRIX],
    attrs={"rare": FLAG},
    reads="shared",
)(check_dot)


@declare(
    "mma",
    "acc + a @ b by mma.sync; each warp takes 16 rows in turn, and with `split` a share of the columns; after "
    "`fragments`, both operands are in registers, one instruction deep; the last two are block scales, as for a dot, "
    "of which the instruction uses those from `first_scale` on; with `small`, float64 takes m8n8k4 on any target",
    [SHARED | MATRIX, SHARED | MATRIX, MATRIX, optional(SHARED | MATRIX), optional(SHARED | MATRIX)],
    [MATRIX],
    attrs={"subtracts": FLAG, "split": optional(INTS), "first_scale": optional(COUNT), "small": FLAG},
    reads="shared",
)
def _mma(op: Op) -> None:
    check_dot(op)
    a, b, _, *scales = op.operands
    if scales:
        need([each.shape[0] for each in scales] == list(op.result.shape), "expected scales for M rows and for N")
        need(scaling_of(a.dtype, b.dtype, scales[0].dtype), "no block-scaled MMA has these types")


declare(
    "fragment_load",
    "the part of a buffer from `start`, as an mma takes its operand at this `position`",
    [SHARED],
    [MATRIX],
    attrs={"start": INTS, "position": one_of(0, 1)},
    reads="shared",
)
