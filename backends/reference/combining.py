"""Reductions and scans with a combiner, as a few calls of it on whole slices. Error bounds follow those calls."""

from collections.abc import Callable

from tmajit.ir.builder import Builder
from tmajit.ir.core import Value
from tmajit.ir.layouts import with_axis
from tmajit.ir.types import Tile

Combine = Callable[[list[Value], list[Value]], list[Value]]


def _sliced(b: Builder, tiles: list[Value], axis: int, kept: range) -> list[Value]:
    shape = tiles[0].shape
    start, step = with_axis((0,) * len(shape), axis, kept.start), with_axis((1,) * len(shape), axis, kept.step)
    shape = with_axis(shape, axis, len(kept))
    return [b.value("slice", [tile], Tile(shape, tile.dtype), start=start, step=step) for tile in tiles]


def _joined(b: Builder, firsts: list[Value], seconds: list[Value], axis: int) -> list[Value]:
    shape = with_axis(firsts[0].shape, axis, firsts[0].shape[axis] + seconds[0].shape[axis])
    return [b.value("concat", [x, y], Tile(shape, x.dtype), axis=axis) for x, y in zip(firsts, seconds, strict=True)]


def reduce(b: Builder, tiles: list[Value], axis: int, combine: Combine) -> list[Value]:
    while (extent := tiles[0].shape[axis]) > 1:
        pairs = combine(_sliced(b, tiles, axis, range(0, extent - 1, 2)), _sliced(b, tiles, axis, range(1, extent, 2)))
        tiles = _joined(b, pairs, _sliced(b, tiles, axis, range(extent - 1, extent)), axis) if extent % 2 else pairs
    return tiles


def scan(b: Builder, tiles: list[Value], axis: int, combine: Combine, reverse: bool) -> list[Value]:
    extent = tiles[0].shape[axis]
    for distance in (1 << power for power in range((extent - 1).bit_length())):
        lefts, rights = range(extent - distance), range(distance, extent)
        pairs = combine(_sliced(b, tiles, axis, lefts), _sliced(b, tiles, axis, rights))
        finished = _sliced(b, tiles, axis, range(extent - distance, extent) if reverse else range(distance))
        tiles = _joined(b, pairs, finished, axis) if reverse else _joined(b, finished, pairs, axis)
    return tiles
