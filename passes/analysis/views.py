"""Transposes and slices, which cost nothing of a tile in shared memory."""

from dataclasses import replace
from typing import NamedTuple

from tmajit.ir.builder import Builder
from tmajit.ir.core import Op, Value
from tmajit.ir.layouts import Index, Shape
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.access import Access


class View(NamedTuple):
    """A rectangle of a 2-D tile. `start` and `shape` are in the tile's own order of axes."""

    source: Value
    start: Index
    shape: Shape
    transposed: bool

    def of_buffer(self, b: Builder, buffer: Value) -> Value:
        """The same part of a buffer that holds the source. Where the buffer holds less, as in a pair, all of it."""
        whole = buffer.shared
        part = replace(whole, shape=tuple(map(min, self.shape, whole.shape)))
        if self.transposed:
            part = replace(part, shape=part.shape[::-1], layout=part.layout.transposed())
        offset = whole.layout.linear(self.start, whole.shape, whole.dtype.itemsize)
        return buffer if part == whole else b.value("advance", [buffer, offset], part)


def is_view(op: Op) -> bool:
    is_plain = op.name == "transpose" or (op.name == "slice" and set(op["step"]) == {1})
    return is_plain and len(op.result.shape) == 2


def view_of(value: Value, slices: bool = True) -> View:
    """A 2-D tile as a view of the one from which it is cut."""
    start, shape, transposed = (0, 0), value.shape, False
    while (op := value.op) and is_view(op) and (slices or op.name == "transpose"):
        if op.name == "transpose":
            start, shape, transposed = start[::-1], shape[::-1], not transposed
        else:
            start = start[0] + op["start"][0], start[1] + op["start"][1]
        value = op.operands[0]
    return View(value, start, shape, transposed)


def contiguous_axis(tile: Value, if_not_loaded: int | None = None) -> int | None:
    """That of the load which a 2-D tile is cut or computed from, element by element."""
    transposed = False
    while (op := tile.op) and (is_view(op) or OPS[op.name].elementwise):
        transposed ^= op.name == "transpose"
        tile = op.operands[0]
    load = tile.made_by("load", "gather")
    if not load or len(tile.shape) != 2:
        return if_not_loaded
    minor = Access.of(load).minor
    return None if minor is None else minor ^ transposed
