"""Moving data: any view to any view, and rows by index."""

import tmajit as tj
from tmajit.ir import dtypes as dt
from tmajit.ir.ops import REDUCE_OPS
from tmajit.ops._arguments import Arguments, ArrayT, merged, permuted, plane, public_op
from tmajit.runtime.arrays import Array, ArrayLike

_TILE_BYTES = 8192
_DEFAULT, _PLAIN, _SIXTEEN_WARPS = tj.Schedule(), tj.Schedule(plan="plain"), tj.Schedule(warps=16)


@tj.kernel
def copy_kernel(src: tj.Tensor, dst: tj.Tensor, *, reduce: tj.Reduction | None, tile: tuple[int, ...]) -> None:
    for origin in tj.tiles(dst.shape, (1,) * (dst.ndim - len(tile)) + tile):
        leading, at = list(origin[: -len(tile)]), origin[-len(tile) :]
        tj.store(plane(dst, leading), at, tj.load(plane(src, leading), at, tile), reduce=reduce)


def _check_reduce(arguments: Arguments, reduce: object, target: Array) -> None:
    allowed = REDUCE_OPS[:3] if target.dtype.is_float else REDUCE_OPS
    if reduce is not None and reduce not in allowed:
        raise arguments.refuse(f"{target} cannot be reduced by {reduce!r}", f"use one of {', '.join(allowed)}")


def _row_tile(width: int, itemsize: int) -> tuple[int, int]:
    columns = min(tj.next_power_of_2(max(width, 1)), _TILE_BYTES // itemsize)
    return min(_TILE_BYTES // itemsize // columns, 1024), columns


def _suits_long_runs(source: Array, target: Array, sms: int) -> bool:
    """Memory is quickest in long runs, but a transpose in such tiles must fill them, and load them in vectors."""
    itemsize = target.dtype.itemsize
    pitches = (source.strides[-1], target.strides[-2])
    in_vectors = source.dtype.itemsize == itemsize > 1 and all(pitch * itemsize % 16 == 0 for pitch in pitches)
    return in_vectors and min(target.shape[-2:]) >= 1024 and target.size * itemsize >= 4 * sms * 128 * 512


@public_op
def copy(src: ArrayLike, dst: ArrayT, *, reduce: tj.Reduction | None = None) -> ArrayT:
    """Copies `src` into `dst`, or reduces it into `dst`, converting its type. Returns `dst`."""
    arguments = Arguments("copy")
    source = arguments.array("src", src)
    target = arguments.shaped("dst", dst, source.shape)
    arguments.check_apart("dst", target, {"src": source}, in_place="src")
    _check_reduce(arguments, reduce, target)
    by_stride = sorted(range(len(target.shape)), key=lambda axis: -abs(target.strides[axis]))
    source, target = merged([permuted(source, by_stride), permuted(target, by_stride)])
    rank, itemsize = len(target.shape), max(source.dtype.itemsize, target.dtype.itemsize)
    fastest = min(reversed(range(rank)), key=lambda axis: abs(source.strides[axis]) or float("inf"))
    tile: tuple[int, ...] = _row_tile(target.shape[-1], itemsize) if rank > 1 else (_TILE_BYTES // itemsize,)
    schedule = _DEFAULT
    if fastest != rank - 1:  # a transpose: the tile spans the contiguous axis of each
        order = [*(axis for axis in range(rank - 1) if axis != fastest), fastest, rank - 1]
        source, target = permuted(source, order), permuted(target, order)
        tile = (32 if itemsize == 8 else 64, 64)
        if _suits_long_runs(source, target, arguments.machine[0]):
            tile, schedule = (128, 512 // itemsize), _SIXTEEN_WARPS
    copy_kernel(source, target, reduce=reduce, tile=tile, schedule=schedule)
    return dst


@tj.kernel
def gather_kernel(table: tj.Tensor, index: tj.Tensor, out: tj.Tensor, *, tile: tuple[int, int]) -> None:
    for row, column in tj.tiles(out.shape, tile):
        tj.store(out, (row, column), tj.gather(table, tj.load(index, row, tile[0]), column, tile[1]))


@tj.kernel
def scatter_kernel(
    table: tj.Tensor, index: tj.Tensor, rows: tj.Tensor, *, reduce: tj.Reduction | None, tile: tuple[int, int]
) -> None:
    for row, column in tj.tiles(rows.shape, tile):
        targets = tj.load(index, row, tile[0], fill=-1)
        tj.scatter(table, targets, column, tj.load(rows, (row, column), tile), reduce=reduce)


@public_op
def gather_rows(table: ArrayT, index: ArrayLike, *, out: ArrayT | None = None) -> ArrayT:
    """`table[index]`. An index outside the table, a negative one too, gives a row of zeros."""
    arguments = Arguments("gather_rows")
    source, picked = arguments.array("table", table, [2]), arguments.array("index", index, [1], (dt.int32, dt.int64))
    written, result = arguments.output(out, (picked.shape[0], source.shape[1]), source.dtype)
    gather_kernel(source, picked, result, tile=_row_tile(source.shape[1], source.dtype.itemsize))
    return arguments.result(written, out)


@public_op
def scatter_rows(table: ArrayT, index: ArrayLike, rows: ArrayLike, *, reduce: tj.Reduction | None = None) -> ArrayT:
    """`table[index] = rows`, in place, skipping indices outside the table. Returns `table`.

    Repeated indices all apply under `reduce`; without it, each element takes one of their values.
    """
    arguments = Arguments("scatter_rows")
    target, picked = arguments.array("table", table, [2]), arguments.array("index", index, [1], (dt.int32, dt.int64))
    source = arguments.shaped("rows", rows, (picked.shape[0], target.shape[1]))
    arguments.check_apart("table", target, {"index": picked, "rows": source})
    _check_reduce(arguments, reduce, target)
    # Hopper's threads add narrow floats a little faster than its TMA does, and as exactly.
    by_threads = reduce == "add" and target.dtype in (dt.float16, dt.bfloat16) and arguments.machine[1]
    tile = _row_tile(target.shape[1], target.dtype.itemsize)
    scatter_kernel(target, picked, source, reduce=reduce, tile=tile, schedule=_PLAIN if by_threads else _DEFAULT)
    return table
