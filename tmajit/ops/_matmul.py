"""Matrix products: plain, batched and grouped."""

import math
from collections.abc import Sequence

import numpy as np

import tmajit as tj
from tmajit.ir import dtypes as dt
from tmajit.language.core.promotion import DTypeLike
from tmajit.ops._arguments import REAL, Arguments, ArrayT, public_op, view
from tmajit.ops._epilogue import Activation, TileFunction, activation_named, relu
from tmajit.ops._tiles import SLAB, Product, choose, choose_for_few_rows
from tmajit.runtime.arrays import Array, ArrayLike, as_dtype

_FLOAT8 = (dt.float8_e4m3fn, dt.float8_e5m2)
_OPERAND_TYPES = (*REAL, *_FLOAT8, dt.float64, dt.int8, dt.uint8)
_MOST_AXES = 5


def _accumulator(dtype: dt.DType) -> dt.DType:
    return tj.int32 if dtype.is_integer else tj.float64 if dtype == tj.float64 else tj.float32


def _step(a: tj.Tile, b: tj.Tile, acc: tj.Tile) -> tj.Tile:
    """The tensor cores sum float8 products coarsely, so those are added to the total a step at a time."""
    return acc + tj.dot(a, b) if a.dtype in _FLOAT8 else tj.dot(a, b, acc)


def _has_fractions(scales: Sequence[object], bias: tj.Tensor | Array | None, activation: Activation | None) -> bool:
    """Whether an epilogue takes an integer sum out of the integers."""
    is_scaled = any(scale is not None for scale in scales)
    return is_scaled or (bias is not None and bias.dtype.is_float) or activation not in (None, "relu", relu)


def _matrix(operand: tj.Tensor, batch: list[tj.Scalar]) -> tj.Tensor:
    """Batch axes broadcast as in numpy."""
    for index in batch[len(batch) - (operand.ndim - 2) :]:
        operand = operand[tj.minimum(index, operand.shape[0] - 1)]
    return operand


@tj.kernel
def matmul_kernel(
    a: tj.Tensor,
    b: tj.Tensor,
    c: tj.Tensor,
    bias: tj.Tensor | None,
    row_scale: tj.Tensor | None,
    column_scale: tj.Tensor | None,
    scale: tj.Scalar | None,
    *,
    activation: TileFunction | None,
    tile: tuple[int, int, int],
) -> None:
    BM, BN, BK = tile
    few_rows = BM < SLAB  # the tensor cores take as few as 8 columns, so the product is transposed
    for *batch, m, n in tj.tiles(c.shape, (1,) * (c.ndim - 2) + (BM, BN)):
        left, right = _matrix(a, batch), _matrix(b, batch)
        acc = tj.zeros((BN, BM) if few_rows else (BM, BN), _accumulator(a.dtype))
        for k in range(0, a.shape[-1], BK):
            rows, columns = tj.load(left, (m, k), (BM, BK)), tj.load(right, (k, n), (BK, BN))
            acc = _step(columns.T, rows.T, acc) if few_rows else _step(rows, columns, acc)
        if few_rows:
            acc = acc.T
        if a.dtype.is_integer and _has_fractions((scale, row_scale, column_scale), bias, activation):
            acc = acc.astype(tj.float64 if c.dtype == tj.float64 else tj.float32)
        if scale is not None:
            acc = acc * scale
        if row_scale is not None:
            acc = acc * (tj.load(row_scale, m, BM)[:, None] if row_scale.ndim == 1 else row_scale[0, 0])
        if column_scale is not None:
            acc = acc * (tj.load(column_scale, n, BN) if column_scale.ndim == 1 else column_scale[0, 0])
        if bias is not None:
            acc = acc + tj.load(bias, n, BN)
        tj.store(_matrix(c, batch), (m, n), activation(acc) if activation else acc)


def _operands(
    arguments: Arguments, names: tuple[str, str], values: tuple[ArrayLike, ArrayLike], ranks: Sequence[Sequence[int]]
) -> list[Array]:
    left = arguments.array(names[0], values[0], ranks[0], _OPERAND_TYPES)
    right = arguments.array(names[1], values[1], ranks[1], _FLOAT8 if left.dtype in _FLOAT8 else (left.dtype,))
    if left.shape[-1] != right.shape[-2]:
        raise arguments.refuse(
            f"the inner sizes differ: `{names[0]}` is {left} and `{names[1]}` is {right}",
            f"pass `{names[1]}` as [K, N]; for weights kept as [N, K], pass the transposed view",
        )
    return [left, right]


def _pitches(*operands: Array) -> tuple[int, ...]:
    return tuple(max(map(abs, operand.strides[-2:])) for operand in operands)


def _result_type(operand: dt.DType, has_fractions: bool = False) -> dt.DType:
    if operand.is_integer:
        return dt.float32 if has_fractions else dt.int32
    return dt.bfloat16 if operand in _FLOAT8 else operand


def _scale(arguments: Arguments, name: str, value: object, shapes: list[tuple[int, ...]]) -> tuple[Array | None, float]:
    """A vector, or a 1x1 array that scales the whole tensor; and a plain number."""
    if value is None or isinstance(value, int | float | np.number):
        return None, 1.0 if value is None else float(value)
    array = arguments.array(name, value, dtypes=(*REAL, dt.float64))
    if array.size == 1:
        return view(array, (1, 1), (1, 1)), 1.0
    if array.shape not in shapes:
        raise arguments.refuse(f"`{name}` has one element or shape {shapes[0]}, got {array}", "check its shape")
    return view(array, shapes[0], [array.strides[array.shape.index(shapes[0][0])]]), 1.0


@public_op
def matmul(
    a: ArrayT,
    b: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    activation: Activation | None = None,
    scale_a: ArrayLike | float | None = None,
    scale_b: ArrayLike | float | None = None,
    out_dtype: DTypeLike | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """`activation((a @ b) * scale_a * scale_b + bias)`. Batch axes broadcast as in numpy.

    A scale is a number, an array of one element, or one per row of `a` or column of `b`.
    """
    arguments, ranks = Arguments("matmul"), range(2, _MOST_AXES + 1)
    left, right = _operands(arguments, ("a", "b"), (a, b), (ranks, ranks))
    (m, k), n = left.shape[-2:], right.shape[-1]
    try:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        raise arguments.refuse(f"the batch axes of {left} and {right} differ", "make them equal, or 1") from None
    row_scale, row_number = _scale(arguments, "scale_a", scale_a, [(m,), (m, 1)])
    column_scale, column_number = _scale(arguments, "scale_b", scale_b, [(n,), (1, n)])
    offsets = None if bias is None else arguments.shaped("bias", bias, (n,))
    has_fractions = _has_fractions((scale_a, scale_b), offsets, activation)
    written, result = arguments.output(out, (*batch, m, n), out_dtype or _result_type(left.dtype, has_fractions))
    if out_dtype is not None and result.dtype is not as_dtype(out_dtype):
        raise arguments.refuse(f"`out` is {result}, but `out_dtype` is {as_dtype(out_dtype)}", "pass only one of them")
    function = activation_named(arguments, activation, result.dtype)
    # Even a scale of 1 makes an integer sum a float, which saturates where an integer would wrap.
    is_scaled = row_number * column_number != 1 or (left.dtype.is_integer and has_fractions)
    number = row_number * column_number if is_scaled else None
    product = Product(math.prod(batch), m, n, k, left.dtype, _pitches(left, right), activation=function is not None)
    machine = arguments.machine
    choice = choose_for_few_rows(product, *machine) or choose(product, *machine)
    matmul_kernel(
        left,
        right,
        result,
        offsets,
        row_scale,
        column_scale,
        number,
        activation=function,
        tile=choice.tile,
        schedule=choice.schedule,
    )
    return arguments.result(written, out)


@tj.kernel
def grouped_kernel(
    x: tj.Tensor, w: tj.Tensor, offsets: tj.Tensor, index: tj.Tensor | None, y: tj.Tensor, *, tile: tuple[int, int, int]
) -> None:
    BM, BN, BK = tile
    for (group, m), n in tj.tiles((tj.ragged(offsets), y.shape[1]), (BM, BN)):
        # Only the store clips to the group: multiplying a few of the next group's rows is cheaper than masking them.
        first = offsets[group]
        rows = None if index is None else tj.load(index, first + m, BM, fill=-1)
        acc = tj.zeros((BM, BN), _accumulator(x.dtype))
        for k in range(0, x.shape[1], BK):
            left = tj.load(x, (first + m, k), (BM, BK)) if rows is None else tj.gather(x, rows, k, BK)
            acc = _step(left, tj.load(w[group], (k, n), (BK, BN)), acc)
        tj.store(y[: offsets[group + 1]], (first + m, n), acc)


@tj.kernel
def _clear_ungrouped(offsets: tj.Tensor, y: tj.Tensor, *, BM: int = 16, BN: int = 256) -> None:
    before, after = y[: offsets[0]], y[offsets[offsets.shape[0] - 1] :]
    for m, n in tj.tiles((tj.maximum(before.shape[0], after.shape[0]), y.shape[1]), (BM, BN)):
        tj.store(before, (m, n), tj.zeros((BM, BN), y.dtype))
        tj.store(after, (m, n), tj.zeros((BM, BN), y.dtype))


@public_op
def grouped_matmul(
    x: ArrayT, w: ArrayLike, offsets: ArrayLike, *, index: ArrayLike | None = None, out: ArrayT | None = None
) -> ArrayT:
    """Rows `offsets[g]:offsets[g + 1]` of `x`, or of `x[index]`, times `w[g]`, into the same rows of the result.

    The offsets stay on the device, and must not decrease. Rows that no group covers are zero in a new result, and
    are left as they are in `out`.
    """
    arguments = Arguments("grouped_matmul")
    left, right = _operands(arguments, ("x", "w"), (x, w), ([2], [3]))
    groups, k, n = right.shape
    bounds = arguments.shaped("offsets", offsets, (groups + 1,), (dt.int32, dt.int64))
    picked = None if index is None else arguments.array("index", index, [1], (dt.int32, dt.int64))
    rows = (picked or left).shape[0]
    written, result = arguments.output(out, (rows, n), _result_type(left.dtype))
    product = Product(groups, rows // max(groups, 1), n, k, left.dtype, _pitches(left, right), ragged=True)
    choice = choose(product, *arguments.machine)
    if out is None:
        _clear_ungrouped(bounds, result)
    grouped_kernel(left, right, bounds, picked, result, tile=choice.tile, schedule=choice.schedule)
    return arguments.result(written, out)
