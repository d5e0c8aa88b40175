"""Lets TMA store a tile whose view ends before its tensor does.

TMA clips only at the sizes of its map. So the map gets a second axis of rows, as long as the tile, which ends at any
row of the tensor. A tile with `n` rows inside goes to the last `n` places of that axis, and the rest falls off its
end. The map starts before the tensor, but no element there is touched.
"""

from tmajit.ir.builder import Operand
from tmajit.ir.core import Value
from tmajit.ir.hardware.targets import TMA_MAX_RANK
from tmajit.ir.types import Global
from tmajit.passes.analysis.access import Access, tensor_parts
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.rewriter import Rewriter
from tmajit.passes.select.tma import TmaAccess, doubts


def short_axis(access: Access, facts: Facts) -> int | None:
    """The tensor's axis along which a store is clipped in this way, if any is."""
    if access.op.name != "store" or len(access.at) == TMA_MAX_RANK:
        return None
    ends = (axis for doubt, axis in doubts(access, facts) if doubt == "end")
    return next((axis for axis in ends if axis in access.axes and axis != access.unit_axis), None)


def tma_store(rewriter: Rewriter, access: Access, facts: Facts, short: int | None) -> TmaAccess:
    return TmaAccess(rewriter, access, facts) if short is None else _ShortStore(rewriter, access, facts, short)


class _ShortStore(TmaAccess):
    """The map's first axis says which row is the last inside."""

    def __init__(self, rewriter: Rewriter, access: Access, facts: Facts, axis: int) -> None:
        super().__init__(rewriter, access, facts)
        self.axis, self.height = axis, access.extents[axis]
        self.early = self.height - 1

    def doubts(self) -> list[tuple[str, int]]:
        return [each for each in super().doubts() if each != ("end", self.axis)]

    def ordered_tensor(self) -> Value:
        b, (pointer, offset, sizes, strides) = self.b, tensor_parts(self.access.tensor)
        size, pitch = self.new[sizes[self.axis]], self.new[strides[self.axis]]
        own: list[Operand] = [self.height if axis == self.axis else self.new[sizes[axis]] for axis in self.order]
        operands = [self.new[pointer], self.new[offset], size, *own, pitch, *(self.new[strides[x]] for x in self.order)]
        return b.value("tensor", operands, Global("tensor", self.access.tensor.result.dtype, len(sizes) + 1))

    def in_map_order(self, index: list[int], others: int = 0) -> list[int]:
        return [others, *super().in_map_order(index, others)]

    def coordinates(self, start: list[Operand]) -> list[Value]:
        b, first = self.b, self.coordinate(self.axis)
        inside = b.apply("max", b.apply("min", b.sub(self.new[self.access.hi[self.axis]], first), self.height), 0)
        at = super().coordinates(start)
        at[self.order.index(self.axis)] = b.add(b.sub(self.height, inside), start[self.access.axes.index(self.axis)])
        return [b.apply("max", b.sub(b.add(first, inside), 1), 0), *at]
