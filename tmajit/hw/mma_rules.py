"""What wgmma and tcgen05_mma both demand of their operands."""

from tmajit.hw.buffers import SharedTile
from tmajit.hw.scope import choice
from tmajit.ir import dtypes as dt
from tmajit.ir.errors import CompileError
from tmajit.ir.layouts import Shape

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
