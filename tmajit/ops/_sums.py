"""The steps that gradients take between their products: multiplying elements, and undoing a broadcast."""

from collections.abc import Sequence
from itertools import groupby

import tmajit as tj
from tmajit.language.tensor import product
from tmajit.ops._arguments import LibraryKernel, are_equal
from tmajit.ops._copy import dense, row_tile
from tmajit.ops._epilogue import TileFunction, through
from tmajit.ops._schedules import UNSCHEDULED
from tmajit.ops._views import is_column_major, merged, plane, power_of_2, stretched, strided, swapped

_SUMMED_AT_ONCE, _MOST_COLUMNS = 8192, 128


def _wide(*tensors: tj.Tensor) -> tj.DType:
    return tj.float64 if any(each.dtype == tj.float64 for each in tensors) else tj.float32


@LibraryKernel
def times_kernel(
    x: tj.Tensor, other: tj.Tensor, y: tj.Tensor, *, slope_of: TileFunction | None, tile: tuple[int, int]
) -> None:
    for *leading, row, column in tj.tiles(y.shape, (1,) * (y.ndim - 2) + tile):
        left = tj.load(plane(x, leading), (row, column), tile).astype(_wide(x, other))
        right = tj.load(plane(other, leading), (row, column), tile).astype(left.dtype)
        tj.store(plane(y, leading), (row, column), through(slope_of, right, left) if slope_of else left * right)


def times(x: tj.Tensor, other: tj.Tensor, dtype: tj.DType, slope_of: TileFunction | None = None) -> tj.Tensor:
    """`x * other`, or `x` times a function's slope at `other`, which is broadcast. `x` has two axes or more."""
    other = stretched(other, x.shape)
    if is_column_major(x):
        return swapped(times(swapped(x), swapped(other), dtype, slope_of))
    y = tj.allocate(x.shape, dtype)
    tile = row_tile(x.shape[-1], x.dtype.itemsize)
    times_kernel(*merged([x, other, y], keep=1), slope_of=slope_of, tile=tile, schedule=UNSCHEDULED)
    return y


@LibraryKernel
def sum_kernel(x: tj.Tensor, y: tj.Tensor, *, tile: tuple[int, int]) -> None:
    for outer, column in tj.tiles(y.shape, (1, tile[1])):
        total = tj.zeros(tile[1], _wide(x))
        for row in range(0, x.shape[1], tile[0]):
            total += tj.load(x[outer], (row, column), tile).astype(total.dtype).sum(0)
        tj.store(y[outer], column, total)


def _in_three(tensor: tj.Tensor, axes: Sequence[int]) -> tj.Tensor:
    """A dense tensor as the axes before these, these, and those after."""
    parts = tensor.shape[: axes[0]], tensor.shape[axes[0] : axes[-1] + 1], tensor.shape[axes[-1] + 1 :]
    outer, middle, inner = map(product, parts)
    return strided(tensor, (outer, middle, inner), (middle * inner, inner, 1))


def summed_to(x: tj.Tensor, shape: Sequence[tj.Index], dtype: tj.DType) -> tj.Tensor:
    """The sums of `x` along the axes that `shape` lacks or has as 1, in a fixed order. With none, it is `x` itself."""
    if are_equal(x.shape, shape):
        return x
    kept = (1,) * (x.ndim - len(shape)) + tuple(shape)
    runs = [list(run) for is_summed, run in groupby(range(x.ndim), lambda axis: bool(kept[axis] == 1)) if is_summed]
    result, x = tj.allocate(tuple(shape), dtype), dense(x)
    for run in runs:
        source = _in_three(x, run)
        sizes = [1 if axis in run else size for axis, size in enumerate(x.shape)]
        x = result if run is runs[-1] else tj.allocate(sizes, _wide(x))
        outer, _, inner = source.shape
        columns = power_of_2(inner, 1, _MOST_COLUMNS)
        tile = _SUMMED_AT_ONCE // columns, columns
        sum_kernel(source, strided(x, (outer, inner), (inner, 1)), tile=tile, schedule=UNSCHEDULED)
    return result
