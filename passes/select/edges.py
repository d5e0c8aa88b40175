"""Spares TMA the part of a tile that lies past its tensor's end, or past the height that the launcher has set.

TMA fills such a part with zeros at a quarter of the speed at which it brings data. Where a loop's tiles all overhang
alike, each slot of their ring holds those zeros after one lap, and later trips need only bring what is inside.
"""

import math
from itertools import pairwise
from typing import NamedTuple

from tmajit.ir.builder import Builder
from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.dtypes import int64
from tmajit.ir.layouts import SWIZZLE_ROWS
from tmajit.ir.types import Shared, scalar
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.analysis.views import View, view_of
from tmajit.passes.plan.trim import height_of, is_narrowed
from tmajit.passes.select.feeds import Feed
from tmajit.passes.select.rings import Ring
from tmajit.passes.select.tma import Boxes, TmaAccess, outermost_row_axis

_LEAST_EXTENT = 32  # along a shorter side, the zeros cost too little


class Edge(NamedTuple):
    """Along one axis of a tile, this trip brings the boxes before `whole` as they are. Later ones are cut or left out.

    A block never leaves out all of its part of a multicast tile, or its peers could run a lap ahead of it.
    """

    axis: int
    whole: Value
    last: Value | None  # the height of the tensor's last box. A panel cannot be cut across, and is left out
    nbytes: Value  # of the tile


class Rows(NamedTuple):
    """Along this axis only `height` of a tile's rows are needed, so each box is cut to `extent`."""

    axis: int
    height: Value
    extent: Value


def needed_rows(b: Builder, kernel: Kernel, feed: Feed, boxes: Boxes) -> Rows | None:
    """If only narrowed dots read the tile, as their columns, and it has one box of them for each block."""
    if feed.users or len(feed.copies) > 1 or not all(is_narrowed(dot, kernel) for dot in feed.dots):
        return None
    axis = 1 - feed.buffer.layout.minor
    whole = View(feed.tile, (0, 0), feed.tile.shape, transposed=axis == 0)
    if any(view_of(dot.operands[1]) != whole or view_of(dot.operands[0]).source is feed.tile for dot in feed.dots):
        return None
    parts = boxes.parts if boxes.part_axis == axis else 1
    if boxes.shape[axis] * parts != feed.tile.shape[axis] or boxes.shape[axis] % SWIZZLE_ROWS:
        return None
    height = height_of(b, kernel)
    return Rows(axis, height, b.mul(b.cdiv(height, parts * SWIZZLE_ROWS), SWIZZLE_ROWS))


class Laps:
    """The loops around a ring, innermost first, in which nothing else takes a slot and each trip takes equally many."""

    def __init__(self, ring: Ring, channel: Value, sharers: list[Ring], structure: Structure) -> None:
        self.channel, self.structure = channel, structure
        self.loops: list[Op] = []
        taken = {loop for other in sharers if other is not ring for loop in structure.ancestors(other.first)}
        for loop in structure.ancestors(ring.first) if ring.streaming and not ring.paired else ():
            if loop.name != "for" or loop.get("parallel") or loop in taken or (loop.operands[2].constant or 0) <= 0:
                break
            if not all(structure.is_fixed(bound, loop) for inner in self.loops for bound in inner.operands[:2]):
                break
            self.loops.append(loop)

    def edge_of(self, tma: TmaAccess, buffer: Shared, boxes: Boxes, rows: Rows | None) -> Edge | None:
        access, outer, minor = tma.access, outermost_row_axis(buffer), buffer.layout.minor
        has_own_panels = boxes.shape[minor] < buffer.shape[minor] and (boxes.parts == 1 or boxes.part_axis != minor)
        for axis in [*([] if outer is None else [outer]), *[minor] * (has_own_panels and not rows)]:
            extent, at, size = buffer.shape[axis], access.at[access.axes[axis]], access.size(access.axes[axis])
            may_overhang = tma.facts[at].hi + extent > tma.facts[size].lo and (
                rows or not tma.facts[size].divisible(extent)
            )
            loops = [loop for loop in self.loops if self.structure.is_fixed(at, loop)]
            if may_overhang and extent >= _LEAST_EXTENT and loops:
                return _edge(tma, buffer, axis, boxes.shape[axis], rows, self.has_lapped(tma, loops))
        return None

    def has_lapped(self, tma: TmaAccess, loops: list[Op]) -> Value:
        b, new = tma.b, tma.new
        nest = [[new[value] for value in (*loop.operands[:3], loop.blocks[0].args[0])] for loop in reversed(loops)]
        before = b.const(0)  # the trips of the innermost loop's earlier runs
        for (start, _, step, index), (inner_start, inner_stop, inner_step, _) in pairwise(nest):
            runs = b.add(before, b.apply("floordiv", b.sub(index, start), step))
            before = b.mul(runs, b.cdiv(b.sub(inner_stop, inner_start), inner_step))
        start, _, step, index = nest[-1]
        left = b.sub(b.value("depth", [self.channel], scalar(int64)), before)  # so that no trip divides
        return b.apply("le", b.add(start, b.mul(left, step)), index)


def _edge(tma: TmaAccess, buffer: Shared, axis: int, box: int, rows: Rows | None, has_lapped: Value) -> Edge:
    b, along, boxes = tma.b, tma.access.axes[axis], buffer.shape[axis] // box
    origin, size = tma.coordinate(along), tma.new[tma.access.size(along)]
    side, needed = (rows.extent, rows.height) if rows else (b.const(box), b.const(buffer.shape[axis]))
    extent, inside = b.mul(side, boxes), b.apply("max", b.apply("min", b.sub(size, origin), needed), 0)
    if axis == buffer.layout.minor:
        count, last = b.apply("max", b.cdiv(inside, box), 1), None
    else:
        grid = needed if rows else side  # for tiles that start on it, the launcher knows where the tensor ends
        is_cut = b.all([b.apply("eq", b.apply("mod", origin, grid), 0), b.apply("lt", inside, needed)])
        count = b.select(is_cut, b.apply("floordiv", inside, side), boxes)
        last = b.add(b.apply("mod", b.apply("mod", b.sub(size, 1), grid), side), 1)
    whole = b.mul(count, side)
    brought = b.add(whole, b.mul(b.sub(boxes, count), last or 0))
    line_bytes = math.prod(buffer.shape) * buffer.dtype.itemsize // buffer.shape[axis]
    return Edge(
        axis, b.select(has_lapped, whole, extent), last, b.mul(b.select(has_lapped, brought, extent), line_bytes)
    )
