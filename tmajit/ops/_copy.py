"""Copying any view to any view."""

import tmajit as tj
from tmajit.ir.ops import REDUCE_OPS
from tmajit.language.tensor import product
from tmajit.ops._arguments import Arguments, ArrayT, LibraryKernel, OpKernel, runs, shown
from tmajit.ops._schedules import UNSCHEDULED, unless_given
from tmajit.ops._views import merged, plane, power_of_2, strided
from tmajit.runtime.arrays import ArrayLike

_TILE_BYTES = 8192
_LONGEST_STRIDE = 2**63 - 1


@LibraryKernel
def copy_kernel(src: tj.Tensor, dst: tj.Tensor, *, reduce: tj.Reduction | None, tile: tuple[int, ...]) -> None:
    for origin in tj.tiles(dst.shape, (1,) * (dst.ndim - len(tile)) + tile):
        leading, at = list(origin[: -len(tile)]), origin[-len(tile) :]
        tj.store(plane(dst, leading), at, tj.load(plane(src, leading), at, tile), reduce=reduce)


def check_reduce(arguments: Arguments, reduce: object, target: tj.Tensor) -> None:
    allowed = REDUCE_OPS[:3] if target.dtype.is_float else REDUCE_OPS
    if reduce is not None and reduce not in allowed:
        raise arguments.refuse(f"{shown(target)} cannot be reduced by {reduce!r}", f"use one of {', '.join(allowed)}")


def row_tile(width: tj.Index, itemsize: int) -> tuple[int, int]:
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
    check_reduce(arguments, reduce, dst)
    by_stride = sorted(range(dst.ndim), key=lambda axis: -abs(dst.strides[axis]))
    source, target = merged([src.transpose(by_stride), dst.transpose(by_stride)])
    rank, itemsize, fastest = target.ndim, max(src.dtype.itemsize, dst.dtype.itemsize), _fastest_axis(source)
    tile: tuple[int, ...]
    warps = None
    if fastest == rank - 1:
        tile = row_tile(target.shape[-1], itemsize) if rank > 1 else (_TILE_BYTES // itemsize,)
    else:  # a transpose: the tile spans the contiguous axis of each
        order = [*(axis for axis in range(rank - 1) if axis != fastest), fastest, rank - 1]
        source, target = source.transpose(order), target.transpose(order)
        tile = 32 if itemsize == 8 else 64, 64
        if _suits_long_runs(source, target):
            tile, warps = (128, 512 // itemsize), 16
    copy_kernel(source, target, reduce=reduce, tile=tile, schedule=unless_given(tj.Schedule(warps=warps)))
    return dst


@runs(_copy)
def copy(
    src: ArrayLike, dst: ArrayT, *, reduce: tj.Reduction | None = None, schedule: tj.Schedule | None = None
) -> ArrayT:
    """Copies `src` into `dst`, or reduces it into `dst`, converting its type. Returns `dst`."""
    return _copy(src, dst, reduce=reduce, schedule=schedule)


def converted(tensor: tj.Tensor, dtype: tj.DType) -> tj.Tensor:
    """Itself if it has that type, or else a copy."""
    return tensor if tensor.dtype is dtype else _copied(tensor, dtype)


def dense(tensor: tj.Tensor) -> tj.Tensor:
    """Itself if it is row-major with no gaps, or else a copy that is."""
    (flat,) = merged([tensor])
    is_dense = flat.ndim == 1 and bool((flat.strides[0] == 1) | (flat.shape[0] <= 1))
    return tensor if is_dense else _copied(tensor, tensor.dtype)


def as_rows(tensor: tj.Tensor) -> tj.Tensor:
    """As a matrix that keeps the last axis. It is a copy if the rows are not evenly spaced."""
    (rows,) = merged([tensor], keep=1)
    return (
        rows
        if rows.ndim == 2
        else strided(dense(tensor), (product(tensor.shape[:-1]), tensor.shape[-1]), (tensor.shape[-1], 1))
    )


def _copied(tensor: tj.Tensor, dtype: tj.DType) -> tj.Tensor:
    return _copy(tensor, tj.allocate(tensor.shape, dtype), schedule=UNSCHEDULED)
