"""Moves tiles between threads, through shared memory. `fences` adds the barriers."""

import math
from collections.abc import Sequence

from tmajit.ir.builder import Builder
from tmajit.ir.core import Block, Value
from tmajit.ir.dtypes import DType
from tmajit.ir.layouts import (
    VECTOR_BYTES,
    WARP,
    Digit,
    Index,
    Layout,
    Shape,
    SharedLayout,
    dense,
    round_up,
    widest_swizzle,
)
from tmajit.ir.types import BARRIER, Shared, Tile

_SWIZZLE_FROM_ROWS = 8


class Exchange:
    """`limit` is the size in bytes past which a conversion goes in chunks."""

    def __init__(self, b: Builder, limit: int) -> None:
        self.b = b
        self.limit = limit
        self.declare = Builder(Block())

    def buffer(self, shape: Shape, dtype: DType, layout: SharedLayout) -> Value:
        self.declare.loc = self.b.loc
        return self.declare.value("shared", [], Shared(shape, dtype, layout), name="scratch", temporary=True)

    def spill(self, shape: Shape, parts: Sequence[tuple[Value, Index | None]], flat: bool = False) -> Value:
        """A buffer that holds these tiles, each at its own start."""
        tile = parts[0][0]
        itemsize = tile.dtype.itemsize
        minor = max(reversed(range(len(shape))), key=lambda axis: (shape[axis] > 1, _run(tile, axis)))
        swizzles = shape[minor] * itemsize % VECTOR_BYTES == 0 and math.prod(shape) >= shape[minor] * _SWIZZLE_FROM_ROWS
        layout = widest_swizzle(shape, itemsize, minor) if swizzles and not flat else dense(shape, itemsize)
        buffer = self.buffer(shape, tile.dtype, layout)
        for part, start in parts:
            self.b.op("shared_store", [buffer, part], start=start)
        return buffer

    def offer(self, tiles: Sequence[Value], blocks: int) -> list[Value]:
        """The barriers and buffers through which these blocks of a cluster read each other's tiles."""
        self.declare.loc = self.b.loc
        warps = blocks * tiles[0].layout.threads // WARP
        places = [self.declare.value("barrier", [], BARRIER, name="meeting", count=warps, slots=2)]
        for tile in tiles:
            shape, itemsize = tile.shape, tile.dtype.itemsize
            swizzles = len(shape) > 1 and shape[-1] * itemsize % VECTOR_BYTES == 0
            layout = widest_swizzle(shape, itemsize, len(shape) - 1) if swizzles else dense(shape, itemsize)
            type_ = Shared(shape, tile.dtype, layout)
            places.append(self.declare.value("shared", [], type_, name="part", temporary=True, after_rings=True))
            self.b.op("shared_store", [places[-1], tile])
        return places

    def convert(self, tile: Value, layout: Layout) -> Value:
        shape, dtype = tile.shape, tile.dtype
        result = Tile(shape, dtype, layout)
        nbytes = result.size * dtype.itemsize
        periods = [math.lcm(tile.layout.span(axis), layout.span(axis)) for axis in range(len(shape))]
        axis = max(range(len(shape)), key=lambda axis: shape[axis] / periods[axis])
        width = max(1, shape[axis] * self.limit // nbytes // periods[axis]) * periods[axis]
        if width >= shape[axis]:
            return self.b.value("shared_load", [self.spill(shape, [(tile, None)])], result)
        chunks = []
        for first in range(0, shape[axis], width):
            start = tuple(first if other == axis else 0 for other in range(len(shape)))
            extents = (*shape[:axis], min(width, shape[axis] - first), *shape[axis + 1 :])
            chunk = self.b.value(
                "slice", [tile], Tile(extents, dtype, tile.layout), start=start, step=(1,) * len(shape)
            )
            chunks.append(self.convert(chunk, layout))
        return self.b.value("concat", chunks, result, axis=axis)

    def reshape(self, tile: Value, result: Tile) -> Value:
        buffer = self.spill(tile.shape, [(tile, None)], flat=True)
        reread = Shared(result.shape, tile.dtype, dense(result.shape, tile.dtype.itemsize))
        return self.b.value("shared_load", [self.b.value("advance", [buffer, 0], reread)], result)

    def slice(self, tile: Value, start: Index, step: Index, result: Tile) -> Value:
        """Only the periods of the layout that hold some of the slice go through memory."""
        firsts, extents = [], []
        for axis, (at, stride, extent) in enumerate(zip(start, step, result.shape, strict=True)):
            low, high = sorted((at, at + stride * (extent - 1)))
            period = tile.layout.span(axis)
            firsts.append(low // period * period)
            extents.append(min(round_up(high + 1, period), tile.shape[axis]) - firsts[-1])
        window = Tile(tuple(extents), tile.dtype, tile.layout)
        if window.shape != tile.shape:
            tile = self.b.value("slice", [tile], window, start=tuple(firsts), step=(1,) * len(start))
        start = tuple(at - first for at, first in zip(start, firsts, strict=True))
        return self.b.value("shared_load", [self.spill(tile.shape, [(tile, None)])], result, start=start, step=step)

    def concat(self, parts: Sequence[Value], axis: int, result: Tile) -> Value:
        placed, first = [], 0
        for part in parts:
            placed.append((part, tuple(first if other == axis else 0 for other in range(len(result.shape)))))
            first += part.shape[axis]
        return self.b.value("shared_load", [self.spill(result.shape, placed)], result)

    def bincount(self, tile: Value, result: Tile) -> Value:
        buffer = self.spill(result.shape, [(self.b.const(0, result), None)], flat=True)
        self.b.op("shared_count", [buffer, tile])
        return self.b.value("shared_load", [buffer], result)

    def table(self, tile: Value) -> Value:
        """A buffer in which any thread can look up any element."""
        return self.spill(tile.shape, [(tile, None)], flat=True)

    def reduce(self, tile: Value, op: str, axis: int) -> Value:
        """Within each warp, then, if warps share the axis, once more over their partial results."""
        layout = tile.layout
        warps, count = [], 1
        for digit in layout.warps:
            warps.append(Digit(digit.size, axis, count) if digit.axis == axis else digit)
            count *= digit.size if digit.axis == axis else 1
        shape = (*tile.shape[:axis], count, *tile.shape[axis + 1 :])
        partial_layout = Layout((*layout.without(axis).lanes, *warps))
        partial = self.b.value("partial_reduce", [tile], Tile(shape, tile.dtype, partial_layout), op=op, axis=axis)
        return partial if count == 1 else self.reduce(self.convert(partial, layout.without(axis)), op, axis)


def _run(tile: Value, axis: int) -> int:
    """How many neighbours along an axis one thread holds; failing that, a lane and the next."""
    run = tile.layout.run(axis, tile.shape[axis]) if tile.layout.on(axis) else 1
    return 2 * run + (tile.layout.lanes[0].axis == axis)
