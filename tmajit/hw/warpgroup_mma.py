"""Hopper's tensor cores."""

from typing import Literal, overload

from tmajit.hw.buffers import SharedTile
from tmajit.hw.mma_rules import MAX_N, accumulator, check_buffer, check_depth, check_dtypes, check_shapes
from tmajit.hw.scope import collective, constant_within, instance
from tmajit.ir import dtypes as dt
from tmajit.ir.errors import CompileError
from tmajit.language.core.tile import Tile, TileLike, describe

MAX_PENDING_GROUPS = 63


def wgmma(
    a: SharedTile | Tile, b: SharedTile, acc: TileLike | None = None, *, precision: Literal["tf32"] | None = None
) -> Tile:
    """Starts `acc + a @ b` for a of (M, K) and b of (K, N), as one group. Each warpgroup takes 64 rows in turn.

    Until the result has passed through `wgmma_wait` it can only be the `acc` of another `wgmma`, and the operands must
    not change. float32 operands lose all but 10 bits of mantissa, which `precision="tf32"` acknowledges.
    """
    tracer = collective("hw.wgmma")
    instance(b, SharedTile, "wgmma's b", "hw.shared")
    if not isinstance(a, Tile):
        instance(a, SharedTile, "wgmma's a, unless it is a tile,", "hw.shared")
    check_shapes("wgmma", a.shape, b.shape)
    check_dtypes("wgmma", a.dtype, b.dtype, precision)
    check_depth("wgmma", b.dtype, b.shape[0])
    _check_columns(b.dtype, b.shape[1])
    for operand, k_axis in ((a, 1), (b, 0)):
        if isinstance(operand, SharedTile):
            check_buffer("wgmma", operand, k_axis, transposable_bits=(16,))
    start = accumulator("wgmma", acc, (a.shape[0], b.shape[1]), b.dtype)
    return Tile(tracer.value("wgmma", [a.value if isinstance(a, Tile) else a._value, b._value, start], start.type))


@overload
def wgmma_wait(*, pending: int = 0) -> None: ...
@overload
def wgmma_wait(tile: Tile, /, *, pending: int = 0) -> Tile: ...
@overload
def wgmma_wait(first: Tile, second: Tile, /, *others: Tile, pending: int = 0) -> tuple[Tile, ...]: ...
def wgmma_wait(*tiles: Tile, pending: int = 0) -> Tile | tuple[Tile, ...] | None:
    """Waits until at most `pending` groups are in flight, and returns the given results, now usable."""
    tracer = collective("hw.wgmma_wait")
    pending = constant_within(pending, "the number of pending groups", 0, MAX_PENDING_GROUPS)
    for tile in tiles:
        if not isinstance(tile, Tile) or len(tile.shape) != 2:
            raise CompileError(
                f"wgmma_wait takes results of wgmma, got {describe(tile)}", fix="give a count as pending=n"
            )
    op = tracer.op("wgmma_wait", [tile.value for tile in tiles], [tile.value.type for tile in tiles], pending=pending)
    results = tuple(map(Tile, op.results))
    return results[0] if len(results) == 1 else results or None


def _check_columns(dtype: dt.DType, n: int) -> None:
    step = 16 if dtype.is_integer and n > 24 else 8
    if n % step or n > MAX_N:
        raise CompileError(
            f"wgmma's N on {dtype} is a multiple of {step} up to {MAX_N}, got {n}", fix="pad or split the b operand"
        )
