"""The tensor cores' instructions (PTX ISA, "Matrix Shape" of mma, wgmma and tcgen05)."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from tmajit.ir import dtypes as dt
from tmajit.ir.layouts import Layout, fragment, round_up, tensor_memory_fragment

Home = Literal["registers", "tensor memory"]

K_BITS = 256  # of each row of an operand, per instruction
MOST_COLUMNS = 256  # per instruction
MOST_WIDTHS = 8  # among which a dot may branch
LEAST_ROWS = 64
_LEAST_DEPTH = 8


def depth_of(dtype: dt.DType) -> int:
    """The K of one instruction, of any kind."""
    return max(K_BITS // (8 * dtype.itemsize), _LEAST_DEPTH)


FLOAT8 = (dt.float8_e4m3fn, dt.float8_e5m2)
E2M1_PAIRS = dt.uint8  # the type of a scaled MMA's operand that has two float4_e2m1fn in each byte, along K


class Scaling(NamedTuple):
    """One kind of block-scaled MMA (PTX ISA, "Block Scaling")."""

    kind: str
    dtypes: tuple[dt.DType, ...]  # of the operands, as they are stored
    scale: dt.DType
    block: int  # values of K that share a scale

    @property
    def span(self) -> int:
        """The block in stored elements."""
        return self.block // 2 if E2M1_PAIRS in self.dtypes else self.block

    @property
    def per_instruction(self) -> int:
        """The scales that one instruction takes of each row."""
        return depth_of(self.dtypes[0]) // self.span

    @property
    def qualifiers(self) -> str:
        return f"kind::{self.kind}.block_scale.scale_vec::{self.per_instruction}X"


SCALINGS = (
    Scaling("mxf8f6f4", (*FLOAT8, dt.float4_e2m1fn), dt.float8_e8m0fnu, 32),  # 4 bits are then padded to a byte
    Scaling("mxf4", (E2M1_PAIRS,), dt.float8_e8m0fnu, 32),
    Scaling("mxf4nvf4", (E2M1_PAIRS,), dt.float8_e4m3fn, 16),
)


def scaling_of(a: dt.DType, b: dt.DType, scale: dt.DType) -> Scaling | None:
    return next((each for each in SCALINGS if a in each.dtypes and b in each.dtypes and scale is each.scale), None)


@dataclass(frozen=True)
class Atom:
    """One kind of MMA instruction. Its right operand comes from shared memory, and its left one may."""

    name: str
    dtypes: tuple[dt.DType, ...]  # of the operands; float32 counts as tf32
    scope: Literal["warp", "warpgroup", "block"]  # the threads that one instruction serves
    home: Home  # of the accumulator, and of a left operand that is not in shared memory
    rows: int  # of an instruction at full rate
    column_step: int
    integer_column_step: int
    # How a number of threads hold an accumulator. The cache's key has the repr, which must not show an address.
    fragment: Callable[..., Layout] = field(repr=False)
    bits_per_cycle: int  # multiply-adds per cycle and SM, times the operands' width
    most_warpgroups: int  # that can share an accumulator
    transposable_bits: tuple[int, ...] = (16,)  # operands that need not be contiguous along K
    computed_bits: tuple[int, ...] = (
        16,
    )  # left operands that lie like an accumulator, and so can be taken from `home`
    has_pairs: bool = False  # one instruction can span two blocks
    least_rows: int = LEAST_ROWS  # of an instruction that serves a block

    def depth(self, dtype: dt.DType) -> int:
        return depth_of(dtype)

    def cycles(self, m: int, n: int, k: int, dtype: dt.DType) -> int:
        """How long a dot occupies an SM's tensor cores."""
        return round_up(m, self.rows) * n * k * dtype.bits // self.bits_per_cycle

    def step_of_columns(self, dtype: dt.DType) -> int:
        return self.integer_column_step if dtype.is_integer else self.column_step


def warp_mma(dtypes: tuple[dt.DType, ...], bits_per_cycle: int) -> Atom:
    """`mma.sync`. Each warp reads its own fragments of both operands, and waits for the result."""
    return Atom("mma.sync", dtypes, "warp", "registers", 16, 8, 8, fragment, bits_per_cycle, 4, (16, 32, 64), (16, 64))


def double_mma(per_cycle: int) -> Atom:
    return warp_mma((dt.float64,), per_cycle * dt.float64.bits)


_WIDE_FLOATS = (dt.float16, dt.bfloat16, dt.float32)
_FLOATS = _WIDE_FLOATS + FLOAT8
_BYTES = (dt.int8, dt.uint8)

WGMMA = Atom("wgmma", _FLOATS + _BYTES, "warpgroup", "registers", 64, 8, 16, fragment, 2048 * 16, 4)
TCGEN05 = Atom(
    "tcgen05",
    _FLOATS + _BYTES,
    "block",
    "tensor memory",
    128,
    16,
    16,
    tensor_memory_fragment,
    4096 * 16,
    2,
    has_pairs=True,
)
TCGEN05_OF_FLOATS = replace(TCGEN05, dtypes=_FLOATS)
MMA_OF_A100 = warp_mma(_WIDE_FLOATS + _BYTES, 1024 * 16)
MMA_OF_GEFORCE = warp_mma(_WIDE_FLOATS + _BYTES, 256 * 16)  # which halves the rate of sums in float32
MMA_WITH_FLOAT8 = replace(MMA_OF_GEFORCE, dtypes=_FLOATS + _BYTES)

# Each takes every row of SCALINGS, with both operands and their scales from shared memory.
_SCALED = (*FLOAT8, E2M1_PAIRS)
SCALED_TCGEN05 = replace(TCGEN05, name="block-scaled tcgen05", dtypes=_SCALED, computed_bits=(), least_rows=128)
SCALED_MMA = replace(warp_mma(_SCALED, 512 * 16), name="block-scaled mma.sync", computed_bits=())
