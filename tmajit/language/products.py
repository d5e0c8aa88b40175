"""The matrix product."""

from __future__ import annotations

from typing import Literal

from tmajit.ir.dtypes import CODES, DType, bool_, float32, float64, int32
from tmajit.ir.errors import CompileError
from tmajit.ir.ops.tiles import SCALE_BLOCKS, SCALE_TYPES, SCALED_TYPES
from tmajit.language.core.context import builder, unobserved
from tmajit.language.core.operands import (
    Shape,
    as_operand,
    as_tile,
    common_kind,
    convert,
    kind_of,
    one_of,
    shape_of,
    tile_type,
)
from tmajit.language.core.promotion import as_numeric_kind
from tmajit.language.core.tile import TILE_RULES, Operand, Tile, TileLike, describe
from tmajit.language.shapes import stack


@unobserved
def dot(
    a: Tile,
    b: Tile,
    acc: TileLike | None = None,
    *,
    scale_a: Tile | None = None,
    scale_b: Tile | None = None,
    precision: Literal["tf32"] | None = None,
) -> Tile:
    """`acc + a @ b` for 2-D tiles of one dtype, summed in float32, int32 or float64. A batch axis may come first.

    `scale_a` is `[M, K / block]` and `scale_b` is `[N, K / block]`: each 16 or 32 elements along K are multiplied by
    one, whose sign is ignored. With `precision="tf32"`, float32 operands keep only 10 bits of mantissa, which is much
    faster.
    """
    a, b, start = as_tile(a), as_tile(b), as_operand(0 if acc is None else acc)
    one_of(precision, "precision", ("tf32",))
    shape = _result_shape(a, b)
    scales = {side: as_tile(each) for side, each in (("a", scale_a), ("b", scale_b)) if each is not None}
    if scales:
        _check_scaled(a, b, scales)
    else:
        a, b = _alike(a, b)
    dtype, kind = float32 if scales else _accumulator_dtype(a.dtype, b.dtype), kind_of(start)
    dtype_fits = kind.dtype is dtype or (kind.weak and (dtype.is_float or not kind.dtype.is_float))
    if not dtype_fits or shape_of(start) not in (shape, ()):
        raise CompileError(
            f"this dot accumulates into a {dtype} tile of shape {shape}, got {describe(start)}",
            fix=f"start from tj.zeros({shape}, tj.{dtype})",
        )
    type_ = tile_type(shape[-2:], dtype)
    attrs = {"precision": precision if a.dtype is float32 else None, "scaled": "".join(scales) or None}

    def product(left: Tile, right: Tile, total: Operand, *factors: Tile) -> Tile:
        operands = [left.value, right.value, convert(total, dtype, type_.shape), *(each.value for each in factors)]
        return Tile(builder().value("dot", operands, type_, **attrs))

    if len(shape) == 2:
        return product(a, b, start, *scales.values())
    starts = [_matrix(start, at) if isinstance(start, Tile) else start for at in range(shape[0])]
    return stack(
        [
            product(_matrix(a, at), _matrix(b, at), total, *(_matrix(each, at) for each in scales.values()))
            for at, total in enumerate(starts)
        ]
    )


def _matrix(x: Tile, at: int) -> Tile:
    """One of a batch, which broadcasts."""
    return x[at % x.shape[0]] if x.ndim == 3 else x


def _result_shape(a: Tile, b: Tile) -> Shape:
    batches = {each.shape[0] for each in (a, b) if each.ndim == 3}
    if a.ndim not in (2, 3) or b.ndim not in (2, 3) or a.shape[-1] != b.shape[-2] or len(batches - {1}) > 1:
        raise CompileError(
            f"dot takes tiles of shapes (M, K) and (K, N), got {a.shape} and {b.shape}",
            fix="load tiles that agree on K, or transpose one with .T; one batch axis may come first, and broadcasts",
        )
    return (*sorted(batches)[-1:], a.shape[-2], b.shape[-1])


def _alike(a: Tile, b: Tile) -> tuple[Tile, Tile]:
    a, b = (x.astype(as_numeric_kind(x.kind).dtype) if x.dtype in CODES else x for x in (a, b))
    if not (a.weak or b.weak):
        return a, b
    dtype = common_kind([a, b]).dtype
    return a.astype(dtype), b.astype(dtype)


def _accumulator_dtype(a: DType, b: DType) -> DType:
    both_float8 = a.is_float and b.is_float and a.bits == b.bits == 8
    if a is not b and not both_float8:
        raise CompileError(f"dot takes operands of one dtype, got {a} and {b}", fix="cast one of them with .astype")
    if a is bool_ or (a.is_integer and a.bits == 64):
        raise CompileError(
            f"dot takes floats or integers of up to 32 bits, got {a}", fix="cast the operands with .astype"
        )
    if a.is_integer:
        return int32
    return float64 if a is float64 else float32


def _check_scaled(a: Tile, b: Tile, scales: dict[str, Tile]) -> None:
    for side, operand, lines in (("a", a, a.shape[-2]), ("b", b, b.shape[-1])):
        allowed = [dtype for dtype in SCALED_TYPES if side not in scales or dtype.bits <= 8]
        if operand.dtype not in allowed:
            raise CompileError(
                f"in this scaled dot, `{side}` must be {' or '.join(map(str, allowed))}, got {describe(operand)}",
                fix="cast it with .astype, or multiply it by its scales yourself",
            )
        if side not in scales:
            continue
        given, depth = scales[side], a.shape[-1]
        if given.dtype not in SCALE_TYPES:
            raise CompileError(
                f"`scale_{side}` must be {' or '.join(map(str, SCALE_TYPES))}, got {describe(given)}",
                fix="take .view(tj.float8_e8m0fnu) of bytes that hold exponents; for wider scales, scale the product",
            )
        shapes = [(*operand.shape[:-2], lines, depth // block) for block in SCALE_BLOCKS if depth % block == 0]
        if given.shape not in shapes:
            wanted = (
                f"shape {' or '.join(map(str, shapes))}" if shapes else f"a K that is a multiple of 16, not {depth}"
            )
            raise CompileError(
                f"`scale_{side}` has one scale for each 16 or 32 elements along K, so it needs {wanted}; "
                f"got {describe(given)}",
                fix="give [M, K / block] for `a`, and [N, K / block] for `b`",
            )


TILE_RULES.dot = dot
