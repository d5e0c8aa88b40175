"""The scales of block-scaled MMAs, and their place in tensor memory."""

from __future__ import annotations

from dataclasses import dataclass

from tmajit.hw.buffers import SharedTile
from tmajit.hw.scope import explicit, in_one_thread, instance
from tmajit.hw.tmem import checked_address, tmem_allocate
from tmajit.ir.dtypes import DType
from tmajit.ir.errors import CompileError
from tmajit.ir.hardware.atoms import SCALINGS, Scaling, scaling_of
from tmajit.ir.hardware.tensor_memory import COLUMNS, LANES, scale_columns, scale_offset
from tmajit.ir.layouts import SCALE_BLOCK_BYTES, SCALES_PER_WORD, Shape
from tmajit.language.core.operands import constant_int
from tmajit.language.core.promotion import DTypeLike, as_dtype
from tmajit.language.core.tile import Index, Scalar

_SCALE_TYPES = tuple(dict.fromkeys(scaling.scale for scaling in SCALINGS))


@dataclass(frozen=True, eq=False, repr=False, init=False)
class TMemScales:
    """`count` scales for each of `rows` rows of an operand, in tensor memory: at `tmem_addr`, or newly allocated."""

    dtype: DType
    shape: Shape
    tmem_addr: Scalar

    def __init__(
        self, dtype: DTypeLike, rows: int, count: int, tmem_addr: Index | None = None, *, name: str | None = None
    ) -> None:
        explicit("a tile of scales in tensor memory")
        shape = constant_int(rows, "the rows of scales", least=1), constant_int(count, "a row's scales", least=1)
        object.__setattr__(self, "dtype", as_dtype(dtype))
        object.__setattr__(self, "shape", shape)
        if self.dtype not in _SCALE_TYPES:
            raise CompileError(
                f"scales are {' or '.join(map(str, _SCALE_TYPES))}, got {self.dtype}", fix="use one of those"
            )
        if self.columns > COLUMNS:
            raise CompileError(
                f"{self!r} take {self.columns} columns, and tensor memory has {COLUMNS}", fix="use a shorter K"
            )
        address = tmem_allocate(self.columns, name=name) if tmem_addr is None else checked_address(tmem_addr)
        object.__setattr__(self, "tmem_addr", address)

    @property
    def columns(self) -> int:
        """How many columns of tensor memory they take."""
        return scale_columns(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype} scales of shape {self.shape}"


def tcgen05_cp(buffer: SharedTile, scales: TMemScales) -> None:
    """Starts copying scales into tensor memory. This thread's later MMAs run after the copy, with no wait.

    The buffer holds 512 bytes for each 128 rows and four scales, first along K and then down the rows. In such a block,
    scale j of row i is byte `16 * (i % 32) + 4 * (i // 32) + j`. In a pair, each block copies from its own buffer.
    """
    tracer = in_one_thread("hw.tcgen05_cp")
    instance(buffer, SharedTile, "tcgen05_cp's buffer", "hw.shared")
    instance(scales, TMemScales, "tcgen05_cp's destination", "hw.TMemScales")
    rows, count = scales.shape
    corners = [(row, first) for row in range(0, rows, LANES) for first in range(0, count, SCALES_PER_WORD)]
    nbytes = len(corners) * SCALE_BLOCK_BYTES
    if buffer.swizzle or buffer.dtype.itemsize != 1 or buffer.nbytes != nbytes:
        raise CompileError(
            f"{scales!r} are copied from {nbytes} bytes with no swizzle, got {buffer!r} with swizzle {buffer.swizzle}",
            fix=f"declare it as hw.shared(({nbytes // 128}, 128), tj.{scales.dtype})",
        )
    buffer._check_aligned(buffer._layout.alignment, "the buffer of tcgen05_cp")
    for number, corner in enumerate(corners):
        block = tracer.value("advance", [buffer._value, number * SCALE_BLOCK_BYTES], buffer._value.type)
        tracer.op("tcgen05_cp", [(scales.tmem_addr + scale_offset(corner, rows)).value, block])


def checked_scaling(
    name: str, a: DType, b: DType, extents: tuple[int, int, int], scales: list[SharedTile] | list[TMemScales]
) -> Scaling:
    """`extents` are M, N and K, where K counts the operands' stored elements."""
    (m, n, k), (first, second) = extents, scales
    scaling = scaling_of(a, b, first.dtype)
    if scaling is None or second.dtype is not first.dtype:
        raise CompileError(
            f"{name} cannot multiply {a} by {b} with scales of {first.dtype} and {second.dtype}",
            fix="give float operands scales of float8_e8m0fnu, and two uint8 ones, which hold two float4_e2m1fn in "
            "each element, scales of that or of float8_e4m3fn",
        )
    wanted = (m, k // scaling.span), (n, k // scaling.span)
    if (first.shape, second.shape) != wanted:
        raise CompileError(
            f"this {name} takes scales of shapes {wanted[0]} and {wanted[1]}, got {first.shape} and {second.shape}",
            fix=f"give each row of a and each column of b one scale for every {scaling.block} values of K",
        )
    return scaling
