"""Products of groups of rows, each with a matrix of its own."""

import tmajit as tj
from tmajit.ops._arguments import INDICES, REAL, Arguments, ArrayT, LibraryKernel, OpKernel, runs
from tmajit.ops._formats import Encoding
from tmajit.ops._indexing import _gather_rows, summed_by_index
from tmajit.ops._products import accumulator_type, check_has_gradient, check_operands, depth_for, result_type
from tmajit.ops._quantize import _dequantize
from tmajit.ops._quantized import Quantized, as_left_operand, as_right_operand
from tmajit.ops._quantized_products import (
    Left,
    check_has_gradient_beside_weights,
    check_left,
    gathered_scales_kernel,
    grouped_quantized_kernel,
    tiles_for,
)
from tmajit.ops._schedules import UNSCHEDULED, unless_given
from tmajit.ops._views import is_column_major, swapped
from tmajit.runtime.arrays import ArrayLike

_SHORT_GROUP = 2048  # rows


@LibraryKernel
def grouped_kernel(
    x: tj.Tensor,
    w: tj.Tensor,
    offsets: tj.Tensor,
    index: tj.Tensor | None,
    y: tj.Tensor,
    *,
    BM: int,
    BN: int = tj.auto,
    BK: int = tj.auto,
) -> None:
    for (group, m), n in tj.tiles((tj.ragged(offsets), y.shape[1]), (BM, BN)):
        # Only the store clips to the group: multiplying a few of the next group's rows is cheaper than masking them.
        first = offsets[group]
        rows = None if index is None else tj.load(index, first + m, BM, fill=-1)
        acc = tj.zeros((BM, BN), accumulator_type(x.dtype))
        for k in range(0, x.shape[1], BK):
            left = tj.load(x, (first + m, k), (BM, BK)) if rows is None else tj.gather(x, rows, k, BK)
            acc += left @ tj.load(w[group], (k, n), (BK, BN))
        tj.store(y[: offsets[group + 1]], (first + m, n), acc)


@LibraryKernel
def _clear_ungrouped(offsets: tj.Tensor, y: tj.Tensor, *, BM: int = 16, BN: int = 256) -> None:
    before, after = y[: offsets[0]], y[offsets[offsets.shape[0] - 1] :]
    for m, n in tj.tiles((tj.maximum(before.shape[0], after.shape[0]), y.shape[1]), (BM, BN)):
        tj.store(before, (m, n), tj.zeros((BM, BN), y.dtype))
        tj.store(after, (m, n), tj.zeros((BM, BN), y.dtype))


def _output(
    arguments: Arguments,
    x: tj.Tensor,
    groups: tj.Index,
    width: tj.Index,
    offsets: tj.Tensor,
    index: tj.Tensor | None,
    out: tj.Tensor | None,
    dtype: tj.DType,
) -> tj.Tensor:
    arguments.shaped("offsets", offsets, (groups + 1,), INDICES)
    rows = x.shape[0] if index is None else arguments.check("index", index, [1], INDICES).shape[0]
    y = arguments.output(out, (rows, width), dtype)
    if out is None:
        _clear_ungrouped(offsets, y, schedule=UNSCHEDULED)
    return y


@OpKernel
def _grouped_matmul(
    x: tj.Tensor, w: tj.Tensor, offsets: tj.Tensor, index: tj.Tensor | None = None, out: tj.Tensor | None = None
) -> tj.Tensor:
    arguments = Arguments("grouped_matmul")
    check_operands(arguments, ("x", "w"), x, w, ([2], [3]))
    groups, _, n = w.shape
    y = _output(arguments, x, groups, n, offsets, index, out, result_type(x.dtype))
    rows = y.shape[0]
    BM = 64 if rows <= 64 * groups else 128  # the model cannot know how full a group's last tile is
    # A band of tiles that spans many groups has as many right operands in the L2 at once.
    schedule = unless_given(tj.Schedule(group=8 if rows < _SHORT_GROUP * groups else None))
    grouped_kernel(x, w, offsets, index, y, BM=BM, BK=depth_for(x.dtype), schedule=schedule)
    return y


@LibraryKernel
def group_sums_kernel(
    x: tj.Tensor, y: tj.Tensor, offsets: tj.Tensor, *, BM: int = tj.auto, BN: int = tj.auto, ROWS: int = tj.auto
) -> tj.Tensor:
    """`x.T @ y` over each group's rows."""
    sums = tj.allocate((offsets.shape[0] - 1, x.shape[1], y.shape[1]), x.dtype)
    for group, m, n in tj.tiles(sums.shape, (1, BM, BN)):
        left, right = (each[offsets[group] : offsets[group + 1]] for each in (x, y))
        acc = tj.zeros((BM, BN), accumulator_type(x.dtype))
        for row in range(0, left.shape[0], ROWS):
            acc += tj.load(left, (row, m), (ROWS, BM)).T @ tj.load(right, (row, n), (ROWS, BN))
        tj.store(sums[group], (m, n), acc)
    return sums


@_grouped_matmul.gradient
def _grouped_matmul_gradient(
    dy: tj.Tensor,
    y: tj.Tensor,
    x: tj.Tensor,
    w: tj.Tensor,
    offsets: tj.Tensor,
    index: tj.Tensor | None,
    *,
    wanted: frozenset[str],
    deterministic: bool,
) -> dict[str, tj.Tensor]:
    check_has_gradient("grouped_matmul", min(wanted), x)
    gradients = {}
    if "x" in wanted:
        rows = _grouped_matmul(dy, swapped(w), offsets)
        gradients["x"] = rows if index is None else summed_by_index(rows, index, x, deterministic)
    if "w" in wanted:
        rows = x if index is None else _gather_rows(x, index)  # once, since every tile of columns reads them
        is_transposed = is_column_major(w)
        gradients["w"] = (
            swapped(group_sums_kernel(dy, rows, offsets)) if is_transposed else group_sums_kernel(rows, dy, offsets)
        )
    return gradients


@OpKernel
def _grouped_quantized_matmul(
    x: tj.Tensor,
    x_scales: tj.Tensor | None,
    x_matrix_scale: tj.Tensor | None,
    codes: tj.Tensor,
    scales: tj.Tensor,
    zeros: tj.Tensor | None,
    order: tj.Tensor | None,
    matrix_scales: tj.Tensor | None,
    depth: tj.Index,
    offsets: tj.Tensor,
    index: tj.Tensor | None,
    out: tj.Tensor | None,
    *,
    x_encoding: Encoding | None,
    encoding: Encoding,
) -> tj.Tensor:
    arguments = Arguments("grouped_matmul")
    check_left(arguments, "x", Left(x, x_scales, x_encoding), depth, encoding, range(2, 3))
    if order is not None or (x_encoding and x_encoding.rows > 1):
        rule = "`w` cannot have activation order, and each row of `x` needs scales of its own"
        raise arguments.refuse(rule, 'quantise `x` as "fp8" with group=128')
    groups, width, _ = arguments.check("w", codes).shape
    y = _output(arguments, x, groups, width, offsets, index, out, x.dtype if x.dtype in REAL else tj.bfloat16)
    if index is not None:  # once, since every tile of columns reads these rows
        x = _gather_rows(x, index, schedule=UNSCHEDULED)
    if index is not None and x_scales is not None and x_encoding:
        x_scales = gathered_scales_kernel(x_scales, index, together=x_encoding.together, schedule=UNSCHEDULED)
    # Groups differ in length, so a tile has room for twice the mean.
    tiles = tiles_for(Left(x, x_scales, x_encoding), 2 * tj.cdiv(y.shape[0], tj.maximum(groups, 1)), encoding)
    grouped_quantized_kernel(
        *(x, x_scales, x_matrix_scale, codes, scales, zeros, matrix_scales, offsets, y),
        x_encoding=x_encoding,
        encoding=encoding,
        **tiles,
    )
    return y


@_grouped_quantized_matmul.gradient
def _grouped_quantized_gradient(
    dy: tj.Tensor,
    y: tj.Tensor,
    x: tj.Tensor,
    codes: tj.Tensor,
    scales: tj.Tensor,
    zeros: tj.Tensor | None,
    matrix_scales: tj.Tensor | None,
    offsets: tj.Tensor,
    index: tj.Tensor | None,
    *,
    encoding: Encoding,
    wanted: frozenset[str],
    deterministic: bool,
) -> dict[str, tj.Tensor]:
    check_has_gradient_beside_weights("grouped_matmul", x, wanted)
    w = _dequantize(codes, scales, zeros, None, matrix_scales, x.shape[1], encoding=encoding, dtype=x.dtype)
    rows = _grouped_matmul(dy, w, offsets)
    return {"x": rows if index is None else summed_by_index(rows, index, x, deterministic)}


@runs(_grouped_matmul, autocast=("x", "w"))
@runs(_grouped_quantized_matmul, autocast=("x",))
def grouped_matmul(
    x: ArrayT | Quantized,
    w: ArrayLike | Quantized,
    offsets: ArrayLike,
    *,
    index: ArrayLike | None = None,
    out: ArrayT | None = None,
    schedule: tj.Schedule | None = None,
) -> ArrayT:
    """Rows `offsets[g]:offsets[g + 1]` of `x`, or of `x[index]`, times `w[g]`, into the same rows of the result.

    The offsets stay on the device, and must not decrease. Rows that no group covers are zero in a new result, and
    are left as they are in `out`. `w` may be the `.T` of `Quantized` weights, and `x` may then be quantised too.
    """
    if isinstance(w, Quantized) or isinstance(x, Quantized):
        *left, x_encoding = as_left_operand("grouped_matmul", "x", x, w)
        right = as_right_operand("grouped_matmul", "w", w, rank=3)
        arguments = (*left, *right.parts, offsets, index, out)
        return _grouped_quantized_matmul(*arguments, x_encoding=x_encoding, encoding=right.encoding, schedule=schedule)
    return _grouped_matmul(x, w, offsets, index, out, schedule=schedule)
