"""Beside a dot, a `take` or a `put` whose indices count through a block becomes a load or a store, which TMA serves."""

import math

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.dtypes import int64
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.analysis.linear import Linear
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.dead_code import remove_dead_code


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


class _Blocker(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.facts = Facts(kernel)

    def visit_take(self, op: Op) -> Replacement:
        is_put = op.name == "put"
        tile, indices = op.operands[1] if is_put else op.result, op.operands[1 + is_put :]
        found = [each for index in indices if index.dtype is int64 and (each := _counting(index))]
        counted = sorted((tile_axis, axis) for axis, (_, tile_axis) in enumerate(found) if tile_axis is not None)
        is_block = [tile_axis for tile_axis, _ in counted] == list(range(len(tile.shape)))
        if len(found) < len(indices) or not is_block or not all(first.is_small(self.facts) for first, _ in found):
            return self.copy(op)
        operands = self.operands(op)[: 1 + is_put] + [first.emit(self.b, self.__getitem__) for first, _ in found]
        types, axes = [result.type for result in op.results], tuple(axis for _, axis in counted)
        return self.b.op("store" if is_put else "load", operands, types, axes=axes, **op.attrs).results

    visit_put = visit_take
