"""Softmax and RMS norm, over the last axis. A row that fits the registers is read once, and a longer one twice."""

import math
from typing import TypedDict

import tmajit as tj
from tmajit.ops._arguments import REAL, Arguments, ArrayT, LibraryKernel, OpKernel, runs, with_number
from tmajit.ops._views import merged, plane, power_of_2
from tmajit.runtime.arrays import ArrayLike

_WIDEST = 32768  # elements: 32 for each of a block's 1024 threads
_CHUNK = 8192
_TILE = 4096
_RANKS = range(1, 65)
_LOWEST = -3.4028234e38  # finite, so that a chunk with no finite score gives no NaN

_Summary = tuple[tj.Tile, tj.Tile]


def _joined(left: _Summary, right: _Summary) -> _Summary:
    top = tj.maximum(left[0], right[0])
    return top, left[1] * tj.exp(left[0] - top) + right[1] * tj.exp(right[0] - top)


def _top_and_total(source: tj.Tensor, row: tj.Scalar, tile: tuple[int, int]) -> _Summary:
    """Of each row: its largest score, and the sum of the exponentials relative to that."""

    def with_chunk(column: tj.Scalar, seen: _Summary) -> _Summary:
        scores = tj.load(source, (row, column), tile, fill=-math.inf).astype(tj.float32)
        top = tj.maximum(seen[0], scores.max(1, keepdims=True))
        return top, seen[1] * tj.exp(seen[0] - top) + tj.exp(scores - top).sum(1, keepdims=True)

    nothing = tj.full((tile[0], 1), _LOWEST, tj.float32), tj.zeros((tile[0], 1), tj.float32)
    return tj.fold(with_chunk, nothing, 0, source.shape[-1], tile[1], combine=_joined)


@LibraryKernel
def wide_softmax_kernel(x: tj.Tensor, y: tj.Tensor) -> None:
    """For too few rows to fill the GPU: both passes spread a row over many blocks."""
    summaries, tile = tj.allocate((2, x.shape[0], 1), tj.float32), (1, _TILE)
    for row in tj.tiles(x.shape[0], 1):
        for part, summary in enumerate(_top_and_total(x, row, tile)):
            tj.store(summaries[part], (row, 0), summary)
    for row, column in tj.tiles(x.shape, tile):
        scores = tj.load(x, (row, column), tile).astype(tj.float32)
        tj.store(y, (row, column), tj.exp(scores - summaries[0, row, 0]) * (1 / summaries[1, row, 0]))


@LibraryKernel
def softmax_kernel(x: tj.Tensor, y: tj.Tensor, *, tile: tuple[int, int], whole: bool) -> None:
    for *leading, row in tj.tiles(x.shape[:-1], (1,) * (x.ndim - 2) + tile[:1]):
        source, target = plane(x, leading), plane(y, leading)
        if whole:
            scores = tj.load(source, (row, 0), tile, fill=-math.inf).astype(tj.float32)
            weights = tj.exp(scores - scores.max(1, keepdims=True))
            tj.store(target, (row, 0), weights * (1 / weights.sum(1, keepdims=True)))
        else:
            top, total = _top_and_total(source, row, tile)
            for column in range(0, x.shape[-1], tile[1]):
                scores = tj.load(source, (row, column), tile).astype(tj.float32)
                tj.store(target, (row, column), tj.exp(scores - top) * (1 / total))


@LibraryKernel
def rms_norm_kernel(
    x: tj.Tensor, weight: tj.Tensor, y: tj.Tensor, eps: tj.Scalar, *, tile: tuple[int, int], whole: bool
) -> None:
    width = x.shape[-1]
    for *leading, row in tj.tiles(x.shape[:-1], (1,) * (x.ndim - 2) + tile[:1]):
        source, target = plane(x, leading), plane(y, leading)
        if whole:
            values = tj.load(source, (row, 0), tile).astype(tj.float32)
            scale = tj.rsqrt((values * values).sum(1, keepdims=True) / width + eps)
            tj.store(target, (row, 0), values * scale * tj.load(weight, 0, tile[1]))
        else:
            squares = tj.zeros(tile, tj.float32)
            for column in range(0, width, tile[1]):
                values = tj.load(source, (row, column), tile).astype(tj.float32)
                squares += values * values
            scale = tj.rsqrt(squares.sum(1, keepdims=True) / width + eps)
            for column in range(0, width, tile[1]):
                values = tj.load(source, (row, column), tile).astype(tj.float32)
                tj.store(target, (row, column), values * scale * tj.load(weight, column, tile[1]))


class _Tiling(TypedDict):
    tile: tuple[int, int]
    whole: bool


def _tiling(x: tj.Tensor) -> _Tiling:
    width = power_of_2(x.shape[-1], 1, 2 * _WIDEST)
    if width > _WIDEST:
        return {"tile": (1, _CHUNK), "whole": False}
    return {"tile": (min(max(1, _TILE // width), 256), width), "whole": True}


@OpKernel
def _softmax(x: tj.Tensor, out: tj.Tensor | None = None) -> tj.Tensor:
    arguments = Arguments("softmax")
    arguments.check("x", x, _RANKS, REAL)
    y = arguments.output(out, x.shape, x.dtype, in_place="x")
    (source, target), tiling = merged([x, y], keep=1), _tiling(x)
    if not tiling["whole"] and source.ndim == 2 and source.shape[0] < 2 * tj.num_sms():
        wide_softmax_kernel(source, target)
    else:
        softmax_kernel(source, target, **tiling, schedule=tj.Schedule(split=1))
    return y


@runs(_softmax)
def softmax(x: ArrayT, *, out: ArrayT | None = None) -> ArrayT:
    """Over the last axis, computed in float32."""
    return _softmax(x, out)


@OpKernel
def _rms_norm(x: tj.Tensor, weight: tj.Tensor, eps: float = 1e-6, out: tj.Tensor | None = None) -> tj.Tensor:
    arguments = Arguments("rms_norm")
    arguments.check("x", x, _RANKS, REAL)
    arguments.shaped("weight", weight, x.shape[-1:], REAL)
    y = arguments.output(out, x.shape, x.dtype, in_place="x")
    source, target = merged([x, y], keep=1)
    rms_norm_kernel(source, weight, target, arguments.number("eps", eps), **_tiling(x))
    return y


@runs(_rms_norm)
def rms_norm(x: ArrayT, weight: ArrayLike, eps: float = 1e-6, *, out: ArrayT | None = None) -> ArrayT:
    """`x / sqrt(mean(x * x) + eps) * weight` over the last axis, computed in float32."""
    if type(eps) is float:
        return _rms_norm(x, weight, eps, out)
    return with_number("rms_norm", "eps", eps, lambda number: _rms_norm(x, weight, number, out))
