"""Blackwell's tensor cores."""

from typing import Literal

from tmajit.hw.barriers import Barrier
from tmajit.hw.block_scales import TMemScales, checked_scaling
from tmajit.hw.buffers import SharedTile
from tmajit.hw.mma_rules import MAX_N, check_buffer, check_depth, check_dtypes, check_shapes
from tmajit.hw.scope import choice, cluster_size, explicit, in_one_thread, instance, multicast_mask
from tmajit.hw.tmem import TMemTile
from tmajit.ir import dtypes as dt
from tmajit.ir.errors import CompileError
from tmajit.ir.hardware.atoms import FLOAT8
from tmajit.ir.hardware.tensor_memory import LANES, M_TILE_ROWS
from tmajit.ir.types import BARRIER
from tmajit.language.core.context import Tracer
from tmajit.language.core.operands import as_tile
from tmajit.language.core.tile import Index, Scalar, describe


def tcgen05_mma(
    a: SharedTile | TMemTile,
    b: SharedTile,
    acc: TMemTile,
    *,
    accumulate: Scalar | bool = True,
    cta_group: int = 1,
    precision: Literal["tf32"] | None = None,
    scale_a: TMemScales | None = None,
    scale_b: TMemScales | None = None,
) -> None:
    """Starts `acc += a @ b`, or `acc = a @ b` unless `accumulate`, for a of (M, K) and b of (K, N).

    With `cta_group=2` one block of a pair issues it for both. Each holds its own rows of `a` and `acc`, and half the
    columns of `b`, at the same places as the other. `tcgen05_commit` tells when it has finished.

    With scales it is block-scaled, and a uint8 operand holds two float4_e2m1fn in each element, along K. Each block of
    a pair holds the scales of its own rows, and those of all N columns.
    """
    tracer = in_one_thread("hw.tcgen05_mma")
    instance(b, SharedTile, "tcgen05_mma's b", "hw.shared")
    instance(acc, TMemTile, "tcgen05_mma's acc", "hw.TMemTile")
    if not isinstance(a, TMemTile):
        instance(a, SharedTile, "tcgen05_mma's a, unless it is a TMemTile,", "hw.shared")
    check_shapes("tcgen05_mma", a.shape, b.shape)
    is_scaled = scale_a is not None or scale_b is not None
    if not is_scaled:
        check_dtypes("tcgen05_mma", a.dtype, b.dtype, precision)
    check_depth("tcgen05_mma", b.dtype, b.shape[0])
    for operand, k_axis in ((a, 1), (b, 0)):
        if isinstance(operand, SharedTile):
            check_buffer("tcgen05_mma", operand, k_axis, transposable_bits=(8, 16))
    _settle_group(tracer, cta_group)
    _check_rows(a, cta_group)
    scales = _checked_scales(a, b, scale_a, scale_b, cta_group) if is_scaled else []
    sums = dt.float32 if is_scaled or b.dtype.is_float else dt.int32
    _check_columns(a, b, sums, cta_group)
    _check_accumulator(a, b, acc, sums, cta_group)
    keeps = as_tile(accumulate)
    if keeps.shape or keeps.dtype is not dt.bool_:
        raise CompileError(f"accumulate is a bool, got {describe(accumulate)}", fix="compare, as in accumulate=k > 0")
    left, a_dtype = (a.tmem_addr.value, a.dtype.name) if isinstance(a, TMemTile) else (a._value, None)
    operands = [acc.tmem_addr.value, left, b._value, keeps.value, *(each.tmem_addr.value for each in scales)]
    scale_dtype = scales[0].dtype.name if scales else None
    tracer.op("tcgen05_mma", operands, rows=a.shape[0], a_dtype=a_dtype, scale_dtype=scale_dtype)


def tcgen05_commit(barrier: Barrier, *, multicast: Index | None = None) -> None:
    """Arrives once on `barrier` when this thread's earlier MMAs have finished, and their operands are free.

    With the mask `multicast`, it arrives on that barrier in each block whose rank's bit is set.
    """
    tracer = in_one_thread("hw.tcgen05_commit")
    instance(barrier, Barrier, "a commit's barrier", "hw.barrier")
    if barrier._rank is None:
        tracer.op("tcgen05_commit", [barrier._value, *([] if multicast is None else [multicast_mask(multicast)])])
    elif multicast is None:
        tracer.op("tcgen05_commit", [tracer.value("remote", [barrier._value, barrier._rank], BARRIER)])
    else:
        raise CompileError("a multicast commit names its blocks by the mask", fix="pass this block's barrier")


def tcgen05_fence(when: Literal["before", "after"]) -> None:
    """Orders this thread's tcgen05 operations with a barrier: "before" it signals one, or "after" it has waited."""
    explicit("hw.tcgen05_fence").op("tcgen05_fence", when=choice(when, "a tcgen05 fence's place", ("before", "after")))


def _settle_group(tracer: Tracer, cta_group: object) -> None:
    """The allocation and the commits take the MMAs' group."""
    if choice(cta_group, "cta_group", (1, 2)) == 2 and cluster_size() % 2:
        raise CompileError(
            f"cta_group=2 needs pairs of blocks, and the cluster has {cluster_size()}", fix="use an even cluster"
        )
    if (earlier := tracer.kernel.attrs.setdefault("cta_group", cta_group)) != cta_group:
        raise CompileError(
            f"all MMAs of a kernel have one cta_group, and an earlier one has {earlier}", fix="give them all the same"
        )


def _check_rows(a: SharedTile | TMemTile, blocks: int) -> None:
    rows = a.shape[0]
    if rows % M_TILE_ROWS:
        raise CompileError(f"tcgen05_mma's M is a multiple of {M_TILE_ROWS}, got {rows}", fix="pad the a operand")
    if blocks == 2 and rows % LANES and (rows != M_TILE_ROWS or isinstance(a, TMemTile)):
        raise CompileError(
            f"in a pair, each block's M is a multiple of {LANES}, or {M_TILE_ROWS} from shared memory, got {a!r}",
            fix="pad the a operand",
        )


def _checked_scales(
    a: SharedTile | TMemTile, b: SharedTile, scale_a: object, scale_b: object, blocks: int
) -> list[TMemScales]:
    scales = [
        instance(scale_a, TMemScales, "a block-scaled tcgen05_mma's scale_a", "hw.TMemScales"),
        instance(scale_b, TMemScales, "a block-scaled tcgen05_mma's scale_b", "hw.TMemScales"),
    ]
    checked_scaling("tcgen05_mma", a.dtype, b.dtype, (a.shape[0], b.shape[1] * blocks, b.shape[0]), scales)
    if a.shape[0] % LANES:
        raise CompileError(
            f"with scales, tcgen05_mma's M is a multiple of {LANES}, got {a.shape[0]}", fix="pad the a operand"
        )
    for operand, k_axis in ((a, 1), (b, 0)):
        if isinstance(operand, SharedTile) and operand.dtype not in FLOAT8 and operand._layout.minor != k_axis:
            raise CompileError(
                f"the 4-bit values of `{operand.name}` must be contiguous along K",
                fix="keep a as (M, K / 2) and b as (N, K / 2), and pass b.T",
            )
    return scales


def _check_columns(a: SharedTile | TMemTile, b: SharedTile, sums: dt.DType, blocks: int) -> None:
    """PTX ISA, "Various combinations of .kind and shapes", and where it is stricter, CUTLASS's mma_sm100_umma.hpp."""
    causes = {
        " on integers": sums.is_integer,
        " with an 8-bit b that is contiguous along N": b.dtype.bits == 8 and b._layout.minor == 1,
        " with a in tensor memory": isinstance(a, TMemTile) and a.shape[0] % LANES == 0,
    }
    cause = next((text for text, applies in causes.items() if applies), "")
    step, columns = (16 if cause else 8) * blocks, b.shape[1] * blocks
    if columns % step or columns > MAX_N:
        raise CompileError(
            f"tcgen05_mma's N{cause} is a multiple of {step} up to {MAX_N}, got {columns}"
            + " over both blocks" * (blocks == 2),
            fix="pad or split the b operand",
        )


def _check_accumulator(a: SharedTile | TMemTile, b: SharedTile, acc: TMemTile, dtype: dt.DType, blocks: int) -> None:
    shape = (a.shape[0], b.shape[1] * blocks)
    if blocks == 2 and a.shape[0] == M_TILE_ROWS:  # the right half of the result lies below the left
        shape = (LANES, b.shape[1])
    if (acc.dtype, acc.shape) != (dtype, shape):
        raise CompileError(
            f"this tcgen05_mma accumulates into a {dtype} tile of shape {shape}, got {acc!r}",
            fix=f"use hw.TMemTile(tj.{dtype}, {shape[0]}, {shape[1]})",
        )
