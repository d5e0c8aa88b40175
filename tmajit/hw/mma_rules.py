"""What mma_sync, wgmma and tcgen05_mma all demand of their operands."""

from tmajit.hw.buffers import SharedTile
from tmajit.hw.scope import choice
from tmajit.ir import dtypes as dt
from tmajit.ir.core import Value
from tmajit.ir.errors import CompileError
from tmajit.ir.layouts import Shape
from tmajit.language.core.operands import as_operand, convert, kind_of, shape_of
from tmajit.language.core.tile import Tile, TileLike, describe

K_BYTES = 32  # of one instruction
MAX_N = 256

_FLOAT8 = (dt.float8_e4m3fn, dt.float8_e5m2)
_INPUT_TYPES = (dt.float16, dt.bfloat16, dt.float32, *_FLOAT8, dt.int8, dt.uint8)


def check_shapes(name: str, a: Shape, b: Shape) -> None:
    if len(a) != 2 or len(b) != 2 or a[1] != b[0]:
        raise CompileError(f"{name} takes shapes (M, K) and (K, N), got {a} and {b}", fix="transpose a buffer with .T")


def check_dtypes(name: str, a: dt.DType, b: dt.DType, precision: object) -> None:
    if b not in _INPUT_TYPES or not (a is b or (a in _FLOAT8 and b in _FLOAT8)):
        raise CompileError(
            f"{name} takes two operands of one of {', '.join(map(str, _INPUT_TYPES))}, got {a} and {b}",
            fix="cast them, or use tj.dot; only the two float8 types may mix",
        )
    if choice(precision, "precision", ("tf32", None)) is None and b is dt.float32:
        raise CompileError(
            f"{name} cuts float32 operands to 10 bits of mantissa",
            fix='accept that with precision="tf32", or use tj.dot',
        )


def check_depth(name: str, dtype: dt.DType, k: int) -> None:
    if k * dtype.itemsize % K_BYTES:
        raise CompileError(
            f"{name}'s K spans a multiple of {K_BYTES} bytes, got {k * dtype.itemsize}",
            fix=f"make K a multiple of {K_BYTES // dtype.itemsize}",
        )


def check_buffer(name: str, buffer: SharedTile, k_axis: int, transposable_bits: tuple[int, ...]) -> None:
    if not buffer.swizzle:
        raise CompileError(
            f"{name} cannot read the plain rows of `{buffer.name}`", fix="declare it with a swizzle of 32, 64 or 128"
        )
    if buffer._layout.minor != k_axis and buffer.dtype.bits not in transposable_bits:
        widths = " and ".join(f"{bits}-bit" for bits in transposable_bits)
        raise CompileError(
            f"{name} transposes only {widths} types, so `{buffer.name}` of {buffer.dtype} must be contiguous along K",
            fix="keep a as (M, K) and b as (N, K), and pass b.T",
        )
    buffer._check_aligned(buffer._layout.alignment, f"an operand of {name}")


def accumulator(name: str, acc: TileLike | None, shape: Shape, operands: dt.DType) -> Value:
    dtype = dt.int32 if operands.is_integer else dt.float64 if operands is dt.float64 else dt.float32
    start = as_operand(0 if acc is None else acc)
    if isinstance(start, Tile) and (kind_of(start).dtype, shape_of(start)) != (dtype, shape):
        raise CompileError(
            f"this {name} accumulates into a {dtype} tile of shape {shape}, got {describe(start)}",
            fix=f"start from tj.zeros({shape}, tj.{dtype})",
        )
    return convert(start, dtype, shape)
