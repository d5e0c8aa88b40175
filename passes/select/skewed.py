"""Brings a tile with unaligned rows by TMA, and reads it.

Rows that are eight apart lie a multiple of 16 bytes apart, so each such class has a tensor map. A box starts on the
16 bytes in which its first element lies, and is that much wider than the tile. Threads then read each class shifted.
"""

from tmajit.ir.builder import Operand
from tmajit.ir.core import Block, Value
from tmajit.ir.dtypes import bool_, int32, int64
from tmajit.ir.hardware.targets import TMA_MAX_BOX, TMA_MAX_SIZE, TMA_MAX_STRIDE
from tmajit.ir.layouts import SKEW_CLASSES, paneled, with_axis
from tmajit.ir.types import Global, Shared, Tile, scalar
from tmajit.passes.analysis.access import Access, tensor_parts
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.rewriter import Rewriter
from tmajit.passes.select.tma import DEFAULT_L2_PROMOTION, TmaAccess, doubts

_LONGEST_ROW = TMA_MAX_SIZE + TMA_MAX_SIZE // 4  # of a map


def skewed_buffer(access: Access) -> Shared:
    """A panel for each class, and that again for each box along a row."""
    assert access.minor is not None
    rows, columns = access.tile.shape[1 - access.minor], access.tile.shape[access.minor]
    span = max(span for span in range(SKEW_CLASSES, TMA_MAX_BOX, SKEW_CLASSES) if columns % span == 0)
    width = span + SKEW_CLASSES
    shape = rows // SKEW_CLASSES, columns // span * SKEW_CLASSES * width
    return Shared(shape, access.dtype, paneled(shape, access.dtype.itemsize, 1, width))


class SkewedAccess(TmaAccess):
    """Each other axis has its stride rounded down to 16 bytes, and what that leaves out drifts along the row."""

    def __init__(self, rewriter: Rewriter, access: Access, facts: Facts) -> None:
        super().__init__(rewriter, access, facts)
        pointer, offset, sizes, strides = tensor_parts(access.tensor)
        self.pointer, self.offset = rewriter[pointer], rewriter[offset]
        self.sizes, self.strides = ([rewriter[value] for value in values] for values in (sizes, strides))
        *self.thin, self.rows_axis, self.unit_axis = self.order

    def excess(self, elements: Operand) -> Value:
        return self.b.apply("mod", elements, SKEW_CLASSES)

    def lead(self, row: Operand) -> Value:
        """How far past 16 bytes a row of the first matrix starts."""
        b = self.b
        first = b.apply("floordiv", b.value("address", [self.pointer], scalar(int64)), self.access.dtype.itemsize)
        return self.excess(b.add(b.add(first, self.offset), b.mul(row, self.strides[self.rows_axis])))

    def drift(self, indices: list[Value]) -> Value:
        total = self.b.const(0)
        for axis, index in zip(self.thin, indices, strict=True):
            total = self.b.add(total, self.b.mul(index, self.excess(self.strides[axis])))
        return total

    def column(self) -> Value:
        """Of the tile's start, counted from a row's lead."""
        b = self.b
        inside = [b.apply("max", b.apply("min", self.coordinate(x), b.sub(self.sizes[x], 1)), 0) for x in self.thin]
        return b.add(self.coordinate(self.unit_axis), self.drift(inside))

    def map_of(self, number: int, buffer: Shared) -> Value:
        """It reaches no further than the tensor's last element. A class with no rows gets the last row."""
        b, access, pitch = self.b, self.access, self.strides[self.rows_axis]
        row = b.apply("min", b.sub(self.sizes[self.rows_axis], 1), number)
        start = b.sub(b.add(self.offset, b.mul(row, pitch)), self.lead(row))
        drift = self.drift([b.sub(self.sizes[axis], 1) for axis in self.thin])
        length = b.add(b.add(self.sizes[self.unit_axis], self.lead(row)), drift)
        if self.thin:  # coordinates must fit 32 bits, and the launcher refuses a size of 0
            length = b.select(b.apply("le", length, _LONGEST_ROW), length, 0)
        sizes = [
            *(self.sizes[axis] for axis in self.thin),
            b.cdiv(b.sub(self.sizes[self.rows_axis], row), SKEW_CLASSES),
        ]
        strides = [
            *(b.sub(self.strides[x], self.excess(self.strides[x])) for x in self.thin),
            b.mul(pitch, SKEW_CLASSES),
        ]
        longest = TMA_MAX_STRIDE // access.dtype.itemsize - SKEW_CLASSES  # only a stride that is never taken is longer
        strides = [b.apply("min", stride, longest) for stride in strides]
        return b.value(
            "tensor_map",
            [b.value("tensor", [self.pointer, start, *sizes, length, *strides, 1], access.tensor.result.type)],
            Global("map", access.dtype, len(self.order)),
            box=(*(1 for _ in self.thin), buffer.shape[0], buffer.layout.width),
            swizzle=0,
            l2_promotion=access.op.get("l2_promotion", DEFAULT_L2_PROMOTION),
            loose=True,
        )

    def boxes(self, buffer: Shared) -> list[tuple[Value, int, list[Value]]]:
        """Each one's map, its offset in the buffer, and its coordinates."""
        b, layout, column = self.b, buffer.layout, self.column()
        planes = [self.coordinate(axis) for axis in self.thin]
        group = b.apply("floordiv", self.coordinate(self.rows_axis), SKEW_CLASSES)
        boxes = []
        for number in range(SKEW_CLASSES):
            tensor_map, start = self.map_of(number, buffer), column
            if self.is_adrift():
                start = b.add(column, self.lead(number))
                start = b.sub(start, self.excess(start))
            rows = b.select(b.apply("lt", number, self.sizes[self.rows_axis]), group, -buffer.shape[0])
            for part in range(buffer.shape[1] // layout.width // SKEW_CLASSES):
                at = [*planes, rows, b.add(start, part * (layout.width - SKEW_CLASSES))]
                boxes.append((tensor_map, (part * SKEW_CLASSES + number) * layout.pitch, at))
        return boxes

    def is_adrift(self) -> bool:
        """Whether a class's shift may differ from tile to tile."""
        return bool(self.thin) or not self.facts[self.access.at[self.unit_axis]].divisible(SKEW_CLASSES)

    def read(self, buffer: Value) -> Value:
        b, access = self.b, self.access
        shift = self.excess(b.add(self.lead(0), self.column())) if self.is_adrift() else self.lead(0)
        shifts = [b.cast(each, int32) for each in (shift, self.excess(self.strides[self.rows_axis]))]
        tile = b.value("skewed_load", [buffer, *shifts], access.tile.type, minor=access.minor)
        if not (edges := self.unclipped_edges()):
            return tile
        with b.inside(Block()) as inner:
            b.op("yield", [tile])
        with b.inside(Block()) as outer:
            kept = tile
            for edge, axis in edges:
                kept = b.select(self.mask(edge, axis), kept, access.op.get("fill", 0))
            b.op("yield", [kept])
        is_inner = b.all([self.holds(edge, axis) for edge, axis in edges])
        return b.op("if", [is_inner], [tile.type], [inner, outer]).result

    def unclipped_edges(self) -> list[tuple[str, int]]:
        """Those of the view, beyond which the buffer may hold anything."""
        access, facts, unit = self.access, self.facts, self.unit_axis
        edges = [doubt for doubt in doubts(access, facts) if doubt[0] != "alignment"]
        edges += [("start", unit)] * (facts[access.at[unit]].lo < 0) + [("end", unit)] * bool(self.thin)
        return list(dict.fromkeys(edges))

    def distance(self, edge: str, axis: int) -> Value:
        """From the tile's start to an edge, held within the tile."""
        b, access = self.b, self.access
        bound = self.new[(access.lo if edge == "start" else access.hi)[axis]]
        at = self.coordinate(axis)
        return b.apply("max", b.apply("min", b.sub(bound, at), access.extents[axis]), 0)

    def holds(self, edge: str, axis: int) -> Value:
        return self.b.apply("eq", self.distance(edge, axis), 0 if edge == "start" else self.access.extents[axis])

    def mask(self, edge: str, axis: int) -> Value:
        b, access, shape = self.b, self.access, self.access.tile.shape
        if axis not in access.axes:
            return b.value("broadcast", [self.holds(edge, axis)], Tile(shape, bool_))
        line = Tile((access.extents[axis],), int32)
        positions, bound = (
            b.value("arange", [], line),
            b.value("broadcast", [b.cast(self.distance(edge, axis), int32)], line),
        )
        inside = b.apply("le", bound, positions) if edge == "start" else b.apply("lt", positions, bound)
        upright = Tile(with_axis((1, 1), access.axes.index(axis), access.extents[axis]), bool_)
        return b.value("broadcast", [b.value("reshape", [inside], upright)], Tile(shape, bool_))
