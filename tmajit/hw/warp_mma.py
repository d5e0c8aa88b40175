"""The tensor cores as single warps use them, on every target."""

from typing import Literal

from tmajit.hw.block_scales import checked_scaling
from tmajit.hw.buffers import SharedTile
from tmajit.hw.mma_rules import accumulator, check_buffer, check_dtypes, check_shapes
from tmajit.hw.scope import collective, constant_within, instance
from tmajit.ir.dtypes import float4_e2m1fn, float32, float64
from tmajit.ir.errors import CompileError
from tmajit.ir.hardware.atoms import depth_of
from tmajit.ir.layouts import split_among_warps
from tmajit.language.core.tile import Tile, TileLike

_COLUMNS = 8  # of one instruction


def mma_sync(
    a: SharedTile | Tile,
    b: SharedTile,
    acc: TileLike | None = None,
    *,
    across: int = 1,
    precision: Literal["tf32"] | None = None,
    scale_a: SharedTile | None = None,
    scale_b: SharedTile | None = None,
) -> Tile:
    """`acc + a @ b` for a of (M, K) and b of (K, N), by `ldmatrix` and `mma.sync`. The result is ready at once.

    `across` of the role's warps lie side by side and share the columns. Down the rows, each warp takes 16 in turn.

    With buffers of scales, of (M, K / block) and (N, K / block), it is block-scaled. A uint8 operand then holds two
    float4_e2m1fn in each element, along K.
    """
    tracer = collective("hw.mma_sync")
    instance(b, SharedTile, "mma_sync's b", "hw.shared")
    if not isinstance(a, Tile):
        instance(a, SharedTile, "mma_sync's a, unless it is a tile,", "hw.shared")
    check_shapes("mma_sync", a.shape, b.shape)
    scales: list[SharedTile] = []
    if scale_a is not None or scale_b is not None:
        for name, buffer in (("scale_a", scale_a), ("scale_b", scale_b)):
            scales.append(instance(buffer, SharedTile, f"a block-scaled mma_sync's {name}", "hw.shared"))
            scales[-1]._check_aligned(scales[-1]._layout.alignment, f"mma_sync's {name}")
        if float4_e2m1fn in (a.dtype, b.dtype):
            raise CompileError(
                "mma_sync takes 4-bit values only in both operands, two to a byte",
                fix="pass them as uint8, or cast them to float8_e4m3fn",
            )
    elif not a.dtype is b.dtype is float64:
        check_dtypes("mma_sync", a.dtype, b.dtype, precision)
    across, (k, n) = constant_within(across, "`across`", 1, 32), b.shape
    if k % depth_of(b.dtype) or n % (_COLUMNS * across):
        raise CompileError(
            f"mma_sync's K on {b.dtype} is a multiple of {depth_of(b.dtype)}, and its N one of {_COLUMNS} for each "
            f"warp across, got {k} and {n}",
            fix="pad the operands",
        )
    for operand, k_axis in ((a, 1), (b, 0)):
        if isinstance(operand, SharedTile):
            check_buffer("mma_sync", operand, k_axis, transposable_bits=(16, 32, 64))
    if scales:
        checked_scaling("mma_sync", a.dtype, b.dtype, (a.shape[0], n, k), scales)
    start = accumulator("mma_sync", acc, (a.shape[0], n), float32 if scales else b.dtype)
    left = a.value if isinstance(a, Tile) else a._value
    if left is start:
        raise CompileError("mma_sync's a and acc lie differently, so one tile cannot be both", fix="put a in a buffer")
    split = split_among_warps(n, across) if across > 1 else None
    return Tile(
        tracer.value("mma", [left, b._value, start, *(each._value for each in scales)], start.type, split=split)
    )
