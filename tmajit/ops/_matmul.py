"""Matrix products: plain, batched and grouped."""

from collections.abc import Sequence

import tmajit as tj
from tmajit.ir import dtypes as dt
from tmajit.language.core.promotion import DTypeLike
from tmajit.ops._arguments import INDICES, REAL, Arguments, ArrayT, LibraryKernel, OpKernel, are_equal, runs, shown
from tmajit.ops._copy import _copy
from tmajit.ops._epilogue import Activation, TileFunction, activation_named, relu
from tmajit.ops._views import real, strided, with_aligned_rows
from tmajit.runtime.arrays import ArrayLike, as_dtype

_FLOAT8 = (dt.float8_e4m3fn, dt.float8_e5m2)
_OPERAND_TYPES = (*REAL, *_FLOAT8, dt.float64, dt.int8, dt.uint8)
_MOST_AXES = 5
_SHORT_GROUP = 2048  # rows
_LEAST_READERS, _LEAST_REPACKED = 64, 2**16


def _accumulator(dtype: dt.DType) -> dt.DType:
    return tj.int32 if dtype.is_integer else tj.float64 if dtype == tj.float64 else tj.float32


def _depth(dtype: dt.DType) -> int:
    """The tensor cores sum float8 products coarsely, so only this many are summed before each goes to the total."""
    return 128 if dtype in _FLOAT8 else tj.auto


def _has_fractions(scales: Sequence[object], bias: tj.Tensor | None, activation: Activation | None) -> bool:
    """Whether an epilogue takes an integer sum out of the integers."""
    is_scaled = any(scale is not None for scale in scales)
    return is_scaled or (bias is not None and bias.dtype.is_float) or activation not in (None, "relu", relu)


def _matrix(operand: tj.Tensor, batch: list[tj.Scalar]) -> tj.Tensor:
    """Batch axes broadcast as in numpy."""
    for index in batch[len(batch) - (operand.ndim - 2) :]:
        operand = operand[tj.minimum(index, operand.shape[0] - 1)]
    return operand


@LibraryKernel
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
    BM: int = tj.auto,
    BN: int = tj.auto,
    BK: int = tj.auto,
) -> None:
    for *batch, m, n in tj.tiles(c.shape, (1,) * (c.ndim - 2) + (BM, BN)):
        left, right = _matrix(a, batch), _matrix(b, batch)
        acc = tj.zeros((BM, BN), _accumulator(a.dtype))
        for k in range(0, a.shape[-1], BK):
            acc += tj.load(left, (m, k), (BM, BK)) @ tj.load(right, (k, n), (BK, BN))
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


def _check_operands(
    arguments: Arguments, names: tuple[str, str], left: tj.Tensor, right: tj.Tensor, ranks: Sequence[Sequence[int]]
) -> None:
    arguments.check(names[0], left, ranks[0], _OPERAND_TYPES)
    arguments.check(names[1], right, ranks[1], _FLOAT8 if left.dtype in _FLOAT8 else (left.dtype,))
    if left.shape[-1] != right.shape[-2]:
        raise arguments.refuse(
            f"the inner sizes differ: `{names[0]}` is {shown(left)} and `{names[1]}` is {shown(right)}",
            f"pass `{names[1]}` as [K, N]; for weights kept as [N, K], pass the transposed view",
        )


def _batch_shape(arguments: Arguments, a: tj.Tensor, b: tj.Tensor) -> list[tj.Index]:
    rank = max(a.ndim, b.ndim)
    left, right = ((1,) * (rank - each.ndim) + each.shape[:-2] for each in (a, b))
    if any((x != y) & (x != 1) & (y != 1) for x, y in zip(left, right, strict=True)):
        raise arguments.refuse(f"the batch axes of {shown(a)} and {shown(b)} differ", "make them equal, or 1")
    return [tj.where(x == 1, y, x) for x, y in zip(left, right, strict=True)]


def _for_tma(operand: tj.Tensor, readers: tj.Index) -> tj.Tensor:
    """TMA needs rows that start on 16 bytes. A copy with such rows pays if enough `readers` meet each element."""
    itemsize, (first, second) = operand.dtype.itemsize, map(abs, operand.strides[-2:])
    is_unaligned = (tj.maximum(first, second) * itemsize % 16 != 0) & (tj.minimum(first, second) == 1)
    is_reused = (readers >= _LEAST_READERS) & (operand.size >= _LEAST_REPACKED) & (tj.minimum(*operand.shape[-2:]) > 1)
    if itemsize > 2 or not is_unaligned & is_reused:
        return operand
    copy = with_aligned_rows(operand)
    _copy(operand, copy, schedule=tj.Schedule())
    return copy


def _result_type(operand: dt.DType, has_fractions: bool = False) -> dt.DType:
    if operand.is_integer:
        return dt.float32 if has_fractions else dt.int32
    return dt.bfloat16 if operand in _FLOAT8 else operand


def _scale(
    arguments: Arguments, name: str, value: tj.Tensor | tj.Scalar | None, length: tj.Index, axis: int
) -> tuple[tj.Tensor | None, tj.Scalar]:
    """A vector, which may come as a matrix along `axis`, or a 1x1 array that scales all; and a plain number."""
    if not isinstance(value, tj.Tensor):
        return None, real(1) if value is None else arguments.number(name, value)
    arguments.check(name, value, dtypes=(*REAL, dt.float64))
    if value.size == 1:
        return strided(value, (1, 1), (1, 1)), real(1)
    if not any(are_equal(value.shape, shape) for shape in ((length,), (1, length) if axis else (length, 1))):
        rule = f"`{name}` has one element or shape ({tj.static(length)},), got {shown(value)}"
        raise arguments.refuse(rule, "check its shape")
    return value if value.ndim == 1 else strided(value, (length,), (value.strides[axis],)), real(1)


@OpKernel
def _matmul(
    a: tj.Tensor,
    b: tj.Tensor,
    bias: tj.Tensor | None = None,
    scale_a: tj.Tensor | tj.Scalar | None = None,
    scale_b: tj.Tensor | tj.Scalar | None = None,
    out: tj.Tensor | None = None,
    *,
    activation: Activation | None = None,
    out_dtype: DTypeLike | None = None,
) -> tj.Tensor:
    arguments, ranks = Arguments("matmul"), range(2, _MOST_AXES + 1)
    _check_operands(arguments, ("a", "b"), a, b, (ranks, ranks))
    m, n, batch = a.shape[-2], b.shape[-1], _batch_shape(arguments, a, b)
    row_scale, row_number = _scale(arguments, "scale_a", scale_a, m, axis=0)
    column_scale, column_number = _scale(arguments, "scale_b", scale_b, n, axis=1)
    if bias is not None:
        arguments.shaped("bias", bias, (n,))
    has_fractions = _has_fractions((scale_a, scale_b), bias, activation)
    c = arguments.output(out, (*batch, m, n), out_dtype or _result_type(a.dtype, has_fractions))
    if out_dtype is not None and c.dtype is not as_dtype(out_dtype):
        rule = f"`out` is {shown(c)}, but `out_dtype` is {as_dtype(out_dtype)}"
        raise arguments.refuse(rule, "pass only one of them")
    function = activation_named(arguments, activation, c.dtype)
    # Even a scale of 1 makes an integer sum a float, which saturates where an integer would wrap.
    is_scaled = (a.dtype.is_integer and has_fractions) or row_number * column_number != 1
    number = row_number * column_number if is_scaled else None
    left, right = _for_tma(a, n), _for_tma(b, m)
    matmul_kernel(left, right, c, bias, row_scale, column_scale, number, activation=function, BK=_depth(a.dtype))
    return c


@runs(_matmul)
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
    schedule: tj.Schedule | None = None,
) -> ArrayT:
    """`activation((a @ b) * scale_a * scale_b + bias)`. Batch axes broadcast as in numpy.

    A scale is a number, an array of one element, or one per row of `a` or column of `b`.
    """
    if activation is None and out_dtype is None:  # each constant costs a warm call a little
        return _matmul(a, b, bias, scale_a, scale_b, out, schedule=schedule)
    return _matmul(a, b, bias, scale_a, scale_b, out, activation=activation, out_dtype=out_dtype, schedule=schedule)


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
        acc = tj.zeros((BM, BN), _accumulator(x.dtype))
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


@OpKernel
def _grouped_matmul(
    x: tj.Tensor, w: tj.Tensor, offsets: tj.Tensor, index: tj.Tensor | None = None, out: tj.Tensor | None = None
) -> tj.Tensor:
    arguments = Arguments("grouped_matmul")
    _check_operands(arguments, ("x", "w"), x, w, ([2], [3]))
    groups, _, n = w.shape
    arguments.shaped("offsets", offsets, (groups + 1,), INDICES)
    rows = x.shape[0] if index is None else arguments.check("index", index, [1], INDICES).shape[0]
    y = arguments.output(out, (rows, n), _result_type(x.dtype))
    if out is None:
        _clear_ungrouped(offsets, y, schedule=tj.Schedule())
    # A band of tiles that spans many groups has as many right operands in the L2 at once.
    schedule = tj.Schedule(group=8) if rows < _SHORT_GROUP * groups else None
    BM = 64 if rows <= 64 * groups else 128  # the model cannot know how full a group's last tile is
    grouped_kernel(x, w, offsets, index, y, BM=BM, BK=_depth(x.dtype), schedule=schedule)
    return y


@runs(_grouped_matmul)
def grouped_matmul(
    x: ArrayT, w: ArrayLike, offsets: ArrayLike, *, index: ArrayLike | None = None, out: ArrayT | None = None
) -> ArrayT:
    """Rows `offsets[g]:offsets[g + 1]` of `x`, or of `x[index]`, times `w[g]`, into the same rows of the result.

    The offsets stay on the device, and must not decrease. Rows that no group covers are zero in a new result, and
    are left as they are in `out`.
    """
    return _grouped_matmul(x, w, offsets, index, out)
