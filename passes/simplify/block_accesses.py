"""Beside a dot, a `take` or a `put` whose indices count through a block becomes a load or a store, which TMA serves.

One that counts through the columns of any rows becomes a gather or a scatter.
"""

import math

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.dtypes import int64
from tmajit.ir.types import Tile
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.analysis.linear import Linear
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.dead_code import remove_dead_code

_NAMES = {"take": ("load", "gather"), "put": ("store", "scatter")}


def block_accesses(kernel: Kernel) -> Kernel:
    return remove_dead_code(_Blocker(kernel).run()) if kernel.find("dot") and kernel.find("take", "put") else kernel


def _counting(index: Value) -> tuple[Linear, int | None] | None:
    """An index's first number, and the axis along which it counts up by one, if it varies at all."""
    form = Linear.of(index)
    tiles = [term for term in form.terms if term.is_tile]
    if not tiles:
        return form, None
    tile, length = tiles[0], math.prod(index.shape)
    if len(tiles) > 1 or form.terms[tile] != 1:
        return None
    if tile.made_by("arange") and tile.shape == (length,) and length in index.shape:
        return form.at({tile: Linear({})}), index.shape.index(length)
    inner = _counting(tile.source.operands[0]) if tile.made_by("broadcast") and tile.shape == index.shape else None
    if inner is None or inner[1] is None or tile.source.operands[0].shape[inner[1]] != tile.shape[inner[1]]:
        return None
    return form.at({tile: inner[0]}), inner[1]


def _lists_rows(index: Value) -> bool:
    """Whether it has one number for each row of a matrix."""
    is_spread = index.dtype is int64 and len(index.shape) == 2 and index.made_by("broadcast")
    return bool(is_spread) and index.source.operands[0].shape == (index.shape[0], 1)


class _Blocker(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.facts = Facts(kernel)

    def visit_take(self, op: Op) -> Replacement:
        is_put = op.name == "put"
        tile, indices = op.operands[1] if is_put else op.result, op.operands[1 + is_put :]
        found = [_counting(index) if index.dtype is int64 else None for index in indices]
        counted = [(each[1], axis) for axis, each in enumerate(found) if each and each[1] is not None]
        listed = [(0, axis) for axis, each in enumerate(found) if not each and _lists_rows(indices[axis])]
        axes = sorted(counted + listed)
        are_small = all(each[0].is_small(self.facts) for each in found if each)
        is_block = [tile_axis for tile_axis, _ in axes] == list(range(len(tile.shape)))
        if found.count(None) > len(listed) or not (is_block and are_small):
            return self.copy(op)
        at = [
            each[0].emit(self.b, self.__getitem__) if each else self.rows(index)
            for each, index in zip(found, indices, strict=True)
        ]
        name, types = _NAMES[op.name][len(listed)], [result.type for result in op.results]
        attrs = op.attrs | {"axes": tuple(axis for _, axis in axes)}
        return self.b.op(name, self.operands(op)[: 1 + is_put] + at, types, **attrs).results

    def rows(self, index: Value) -> Value:
        return self.b.value("reshape", self.operands(index.source), Tile(index.shape[:1], int64))

    visit_put = visit_take
