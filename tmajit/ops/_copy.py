"""Moving data: any view to any view, and rows by index."""

import tmajit as tj
from tmajit.ir import dtypes as dt
from tmajit.ir.ops import REDUCE_OPS
from tmajit.ops._arguments import INDICES, Arguments, ArrayT, LibraryKernel, OpKernel, runs, shown
from tmajit.ops._views import merged, plane, power_of_2
from tmajit.runtime.arrays import ArrayLike

_TILE_BYTES = 8192
_LONGEST_STRIDE = 2**63 - 1
_DEFAULT, _PLAIN, _SIXTEEN_WARPS = tj.Schedule(), tj.Schedule(plan="plain"), tj.Schedule(warps=16)


@LibraryKernel
def copy_kernel(src: tj.Tensor, dst: tj.Tensor, *, reduce: tj.Reduction | None, tile: tuple[int, ...]) -> None:
    for origin in tj.tiles(dst.shape, (1,) * (dst.ndim - len(tile)) + tile):
        leading, at = list(origin[: -len(tile)]), origin[-len(tile) :]
        tj.store(plane(dst, leading), at, tj.load(plane(src, leading), at, tile), reduce=reduce)


def _check_reduce(arguments: Arguments, reduce: object, target: tj.Tensor) -> None:
    allowed = REDUCE_OPS[:3] if target.dtype.is_float else REDUCE_OPS
    if reduce is not None and reduce not in allowed:
        raise arguments.refuse(f"{shown(target)} cannot be reduced by {reduce!r}", f"use one of {', '.join(allowed)}")


def _row_tile(width: tj.Index, itemsize: int) -> tuple[int, int]:
    columns = power_of_2(width, 1, _TILE_BYTES // itemsize)
    return min(_TILE_BYTES // itemsize // columns, 1024), columns


def _suits_long_runs(source: tj.Tensor, target: tj.Tensor) -> bool:
    """Memory is quickest in long runs, but a transpose in such tiles must fill them, and load them in vectors."""
    itemsize = target.dtype.itemsize
    pitches = (source.strides[-1], target.strides[-2])
    in_vectors = source.dtype.itemsize == itemsize > 1 and all(pitch * itemsize % 16 == 0 for pitch in pitches)
    is_large = (tj.minimum(*target.shape[-2:]) >= 1024) & (target.size * itemsize >= 4 * tj.num_sms() * 128 * 512)
    return in_vectors and bool(is_large)


def _fastest_axis(tensor: tj.Tensor) -> int:
    """The last with the shortest stride, other than 0."""
    lengths = [tj.where(stride == 0, _LONGEST_STRIDE, abs(stride)) for stride in tensor.strides]
    return min(reversed(range(tensor.ndim)), key=lengths.__getitem__)


@OpKernel
def _copy(src: tj.Tensor, dst: tj.Tensor, *, reduce: tj.Reduction | None = None) -> tj.Tensor:
    arguments = Arguments("copy")
    arguments.shaped("dst", dst, arguments.check("src", src).shape)
    arguments.check_apart("dst", dst, {"src": src}, in_place="src")
    _check_reduce(arguments, reduce, dst)
    by_stride = sorted(range(dst.ndim), key=lambda axis: -abs(dst.strides[axis]))
    source, target = merged([src.transpose(by_stride), dst.transpose(by_stride)])
    rank, itemsize, fastest = target.ndim, max(src.dtype.itemsize, dst.dtype.itemsize), _fastest_axis(source)
    tile: tuple[int, ...]
    if fastest == rank - 1:
        tile, schedule = _row_tile(target.shape[-1], itemsize) if rank > 1 else (_TILE_BYTES // itemsize,), _DEFAULT
    else:  # a transpose: the tile spans the contiguous axis of each
        order = [*(axis for axis in range(rank - 1) if axis != fastest), fastest, rank - 1]
        source, target = source.transpose(order), target.transpose(order)
        tile, schedule = (32 if itemsize == 8 else 64, 64), _DEFAULT
        if _suits_long_runs(source, target):
            tile, schedule = (128, 512 // itemsize), _SIXTEEN_WARPS
    copy_kernel(source, target, reduce=reduce, tile=tile, schedule=schedule)
    return dst


@runs(_copy)
def copy(src: ArrayLike, dst: ArrayT, *, reduce: tj.Reduction | None = None) -> ArrayT:
    """Copies `src` into `dst`, or reduces it into `dst`, converting its type. Returns `dst`."""
    return _copy(src, dst, reduce=reduce)


@LibraryKernel
def gather_kernel(table: tj.Tensor, index: tj.Tensor, out: tj.Tensor, *, tile: tuple[int, int]) -> None:
    for row, column in tj.tiles(out.shape, tile):
        tj.store(out, (row, column), tj.gather(table, tj.load(index, row, tile[0]), column, tile[1]))


@LibraryKernel
def scatter_kernel(
    table: tj.Tensor, index: tj.Tensor, rows: tj.Tensor, *, reduce: tj.Reduction | None, tile: tuple[int, int]
) -> None:
    for row, column in tj.tiles(rows.shape, tile):
        targets = tj.load(index, row, tile[0], fill=-1)
        tj.scatter(table, targets, column, tj.load(rows, (row, column), tile), reduce=reduce)


@OpKernel
def _gather_rows(table: tj.Tensor, index: tj.Tensor, out: tj.Tensor | None = None) -> tj.Tensor:
    arguments = Arguments("gather_rows")
    arguments.check("table", table, [2])
    arguments.check("index", index, [1], INDICES)
    rows = arguments.output(out, (index.shape[0], table.shape[1]), table.dtype)
    gather_kernel(table, index, rows, tile=_row_tile(table.shape[1], table.dtype.itemsize))
    return rows


@runs(_gather_rows)
def gather_rows(table: ArrayT, index: ArrayLike, *, out: ArrayT | None = None) -> ArrayT:
    """`table[index]`. An index outside the table, a negative one too, gives a row of zeros."""
    return _gather_rows(table, index, out)


@OpKernel
def _scatter_rows(
    table: tj.Tensor, index: tj.Tensor, rows: tj.Tensor, *, reduce: tj.Reduction | None = None
) -> tj.Tensor:
    arguments = Arguments("scatter_rows")
    arguments.check("table", table, [2])
    arguments.check("index", index, [1], INDICES)
    arguments.shaped("rows", rows, (index.shape[0], table.shape[1]))
    arguments.check_apart("table", table, {"index": index, "rows": rows})
    _check_reduce(arguments, reduce, table)
    # Hopper's threads add narrow floats a little faster than its TMA does, and as exactly.
    by_threads = reduce == "add" and table.dtype in (dt.float16, dt.bfloat16)
    tile = _row_tile(table.shape[1], table.dtype.itemsize)
    scatter_kernel(table, index, rows, reduce=reduce, tile=tile, schedule=_PLAIN if by_threads else _DEFAULT)
    return table


@runs(_scatter_rows)
def scatter_rows(table: ArrayT, index: ArrayLike, rows: ArrayLike, *, reduce: tj.Reduction | None = None) -> ArrayT:
    """`table[index] = rows`, in place, skipping indices outside the table. Returns `table`.

    Repeated indices all apply under `reduce`; without it, each element takes one of their values.
    """
    return _scatter_rows(table, index, rows, reduce=reduce)
