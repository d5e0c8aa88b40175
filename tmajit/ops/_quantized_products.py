"""The kernels behind products with quantised weights."""

from typing import Any, NamedTuple

import tmajit as tj
from tmajit.ops._arguments import REAL, Arguments, LibraryKernel, shown
from tmajit.ops._epilogue import TileFunction
from tmajit.ops._formats import FP8_BLOCK, Encoded, Encoding
from tmajit.ops._products import FLOAT8, Scales, finish
from tmajit.ops._views import allocate_aligned, power_of_2

_FEW_ROWS = 64


class Left(NamedTuple):
    """Activations, with their scales if they have any."""

    x: tj.Tensor
    scales: tj.Tensor | None
    encoding: Encoding | None


def _step(acc: tj.Tile, left: Left, m: tj.Index, w: Encoded, n: tj.Index, k: tj.Index, depth: int) -> tj.Tile:
    """Adds the product of one stretch of K."""
    (height, width), (x, scales, encoding) = acc.shape, left
    own = None if scales is None or encoding is None else Encoded(x, scales, None, encoding)
    if x.dtype in REAL:
        return acc + tj.load(x, (m, k), (height, depth)) @ w.values(n, k, (width, depth), x.dtype).T
    if own is None or w.encoding.format == "fp8":
        product = tj.load(x, (m, k), (height, depth)) @ w.stored(n, k, (width, depth)).T
        if own is not None:
            product = product * own.factors(m, k, (height, depth))
        return acc + product * w.factors(n, k, (width, depth)).T
    # Both operands have one order within a group, so neither is put back.
    a, scale_a = own.stored(m, k, (height, depth)), own.factors(m, k, (height, depth))
    b, scale_b = w.stored(n, k, (width, depth)), w.factors(n, k, (width, depth))
    return tj.dot(a, b.T, acc, scale_a=scale_a, scale_b=scale_b)


@LibraryKernel
def quantized_kernel(
    a: tj.Tensor,
    a_scales: tj.Tensor | None,
    a_matrix_scale: tj.Tensor | None,
    codes: tj.Tensor,
    scales: tj.Tensor,
    zeros: tj.Tensor | None,
    matrix_scale: tj.Tensor | None,
    c: tj.Tensor,
    bias: tj.Tensor | None,
    row_scale: tj.Tensor | None,
    column_scale: tj.Tensor | None,
    scale: tj.Scalar | None,
    residual: tj.Tensor | None,
    *,
    a_encoding: Encoding | None,
    encoding: Encoding,
    activation: TileFunction | None,
    BM: int,
    BN: int,
    BK: int,
) -> None:
    left, w = Left(a, a_scales, a_encoding), Encoded(codes, scales, zeros, encoding)
    for m, n in tj.tiles(c.shape, (BM, BN)):
        acc = tj.zeros((BM, BN))
        for k in range(0, _depth_of(a), BK):
            acc = _step(acc, left, m, w, n, k, BK)
        for each in (a_matrix_scale, matrix_scale):
            acc = acc if each is None else acc * each[0]
        finish(acc, c, [], m, n, Scales(row_scale, column_scale, scale), bias, activation, residual)


@LibraryKernel
def grouped_quantized_kernel(
    x: tj.Tensor,
    x_scales: tj.Tensor | None,
    x_matrix_scale: tj.Tensor | None,
    codes: tj.Tensor,
    scales: tj.Tensor,
    zeros: tj.Tensor | None,
    matrix_scales: tj.Tensor | None,
    offsets: tj.Tensor,
    y: tj.Tensor,
    *,
    x_encoding: Encoding | None,
    encoding: Encoding,
    BM: int,
    BN: int,
    BK: int,
) -> None:
    left, weights = Left(x, x_scales, x_encoding), Encoded(codes, scales, zeros, encoding)
    for (group, m), n in tj.tiles((tj.ragged(offsets), y.shape[1]), (BM, BN)):
        first, acc = offsets[group], tj.zeros((BM, BN))
        for k in range(0, _depth_of(x), BK):
            acc = _step(acc, left, first + m, weights.matrix(group), n, k, BK)
        if x_matrix_scale is not None:
            acc = acc * x_matrix_scale[0]
        if matrix_scales is not None:
            acc = acc * matrix_scales[group]
        tj.store(y[: offsets[group + 1]], (first + m, n), acc)


def _depth_of(x: tj.Tensor) -> tj.Index:
    return x.shape[1] * (2 if x.dtype == tj.uint8 else 1)


@LibraryKernel
def reordered_kernel(x: tj.Tensor, order: tj.Tensor, *, ROWS: int = 4, WIDTH: int = 256) -> tj.Tensor:
    """`x[:, order]`."""
    y = allocate_aligned(x.shape, x.dtype)
    for m, k in tj.tiles(x.shape, (ROWS, WIDTH)):
        tj.store(y, (m, k), tj.take(x, ((m + tj.arange(ROWS))[:, None], tj.load(order, k, WIDTH))))
    return y


def check_left(arguments: Arguments, name: str, left: Left, depth: tj.Index, encoding: Encoding, ranks: range) -> None:
    x = left.x
    if left.encoding is not None:
        arguments.check(name, x)
        return
    arguments.check(name, x, ranks, (*REAL, *FLOAT8) if encoding.format == "fp8" else REAL)
    if x.shape[-1] != depth:
        raise arguments.refuse(
            f"the inner sizes differ: `{name}` is {shown(x)}, and the quantised weights have a K of {tj.static(depth)}",
            "quantise weights that are [N, K], and pass the .T of that",
        )


def check_has_gradient_beside_weights(op: str, x: tj.Tensor, wanted: frozenset[str]) -> None:
    if x.dtype not in REAL or any("scales" in name or "matrix_scale" in name or name == "codes" for name in wanted):
        raise tj.GradientError(
            f"ops.{op} has no derivative with respect to quantised values, nor any if both operands are quantised",
            fix="quantise under no_grad, or the weights' detach(), and keep the left operand in 16 or 32 bits",
        )


def tiles_for(left: Left, rows: tj.Index, encoding: Encoding) -> dict[str, Any]:
    """Weights are widened once for each tile of rows, so those are as tall as the registers allow."""
    x = left.x
    if x.dtype == tj.float32:
        return {"BM": power_of_2(rows, 16, 64), "BN": 64, "BK": 32}
    if x.dtype not in REAL:
        # A third warpgroup multiplies while two scale their products, but a tile must not straddle a block of rows.
        is_free = encoding.format == "fp8" and (left.encoding is None or left.encoding.rows == 1)
        height = tj.auto(128, 192) if is_free and rows > FP8_BLOCK else power_of_2(rows, 16, 128)
        return {"BM": height, "BN": 128, "BK": 128}
    if rows <= _FEW_ROWS:
        return {"BM": power_of_2(rows, 8, _FEW_ROWS), "BN": 128, "BK": tj.auto(256, 128)}
    return {"BM": tj.auto(128, 256, 192), "BN": 128, "BK": 64}
