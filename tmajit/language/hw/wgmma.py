"""Hopper's tensor cores."""

from typing import Any

from tmajit.ir import dtypes as dt
from tmajit.ir.errors import CompileError
from tmajit.language.hw.buffers import SharedTile
from tmajit.language.hw.scope import choice, collective, constant_within, instance
from tmajit.language.operands import as_operand, convert, kind_of, shape_of, tile_type
from tmajit.language.tile import Tile, describe

K_BYTES = 32  # of one instruction
MAX_N = 256
MAX_PENDING_GROUPS = 63

_FLOAT8 = (dt.float8_e4m3fn, dt.float8_e5m2)
_INPUT_TYPES = (dt.float16, dt.bfloat16, dt.float32, *_FLOAT8, dt.int8, dt.uint8)


def wgmma(a: SharedTile | Tile, b: SharedTile, acc: Any = None, *, precision: str | None = None) -> Tile:
    """Starts `acc + a @ b` for a of (M, K) and b of (K, N), as one group. Each warpgroup takes 64 rows in turn.

    Until the result has passed through `wgmma_wait` it can only be the `acc` of another `wgmma`, and the operands must
    not change. float32 operands lose all but 10 bits of mantissa, which `precision="tf32"` acknowledges.
    """
    tracer = collective("hw.wgmma")
    instance(b, SharedTile, "wgmma's b", "hw.shared")
    if not isinstance(a, Tile):
        instance(a, SharedTile, "wgmma's a, unless it is a tile,", "hw.shared")
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
        raise CompileError(
            f"wgmma takes shapes (M, K) and (K, N), got {a.shape} and {b.shape}", fix="transpose a buffer with .T"
        )
    _check_dtypes(a.dtype, b.dtype, precision)
    _check_extents(b.dtype, *b.shape)
    for operand, k_axis in ((a, 1), (b, 0)):
        if isinstance(operand, SharedTile):
            _check_buffer(operand, k_axis)
    type_ = tile_type((a.shape[0], b.shape[1]), dt.float32 if b.dtype.is_float else dt.int32)
    start = as_operand(0 if acc is None else acc)
    if isinstance(start, Tile) and (kind_of(start).dtype, shape_of(start)) != (type_.dtype, type_.shape):
        raise CompileError(
            f"this wgmma accumulates into a {type_.dtype} tile of shape {type_.shape}, got {describe(start)}",
            fix=f"start from tj.zeros({type_.shape}, tj.{type_.dtype})",
        )
    operands = [a.value if isinstance(a, Tile) else a._value, b._value, convert(start, type_.dtype, type_.shape)]
    return Tile(tracer.value("wgmma", operands, type_))


def wgmma_wait(*tiles: Tile, pending: int = 0) -> Any:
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


def _check_dtypes(a: dt.DType, b: dt.DType, precision: object) -> None:
    if b not in _INPUT_TYPES or not (a is b or (a in _FLOAT8 and b in _FLOAT8)):
        raise CompileError(
            f"wgmma takes two operands of one of {', '.join(map(str, _INPUT_TYPES))}, got {a} and {b}",
            fix="cast them, or use tj.dot; only the two float8 types may mix",
        )
    if choice(precision, "precision", ("tf32", None)) is None and b is dt.float32:
        raise CompileError(
            "wgmma cuts float32 operands to 10 bits of mantissa", fix='accept that with precision="tf32", or use tj.dot'
        )


def _check_extents(dtype: dt.DType, k: int, n: int) -> None:
    if k * dtype.itemsize % K_BYTES:
        raise CompileError(
            f"wgmma's K spans a multiple of {K_BYTES} bytes, got {k * dtype.itemsize}",
            fix=f"make K a multiple of {K_BYTES // dtype.itemsize}",
        )
    step = 16 if dtype.is_integer and n > 24 else 8
    if n % step or n > MAX_N:
        raise CompileError(
            f"wgmma's N on {dtype} is a multiple of {step} up to {MAX_N}, got {n}", fix="pad or split the b operand"
        )


def _check_buffer(buffer: SharedTile, k_axis: int) -> None:
    if not buffer.swizzle:
        raise CompileError(
            f"wgmma cannot read the plain rows of `{buffer.name}`", fix="declare it with a swizzle of 32, 64 or 128"
        )
    if buffer._layout.minor != k_axis and buffer.dtype.bits != 16:
        raise CompileError(
            f"wgmma transposes only 16-bit types, so `{buffer.name}` of {buffer.dtype} must be contiguous along K",
            fix="keep a as (M, K) and b as (N, K), and pass b.T",
        )
    buffer._check_aligned(buffer._layout.alignment, "an operand of wgmma")
