"""A mask that cuts a loaded tile off at a bound becomes a bound of its view.

TMA then clips the tile on its way to a dot, and it makes no trip through registers.
"""

import math

from tmajit.ir.core import Kernel, Op, Value
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.analysis.linear import Linear, clauses
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.dead_code import remove_dead_code

# Along an axis of the tile, the elements that are kept: those with `sign * position < rest`.
_Bound = tuple[int, int, Linear]


def clip_loads(kernel: Kernel) -> Kernel:
    has_mask = kernel.find("dot") and any(map(_masked_load, kernel.find("select")))
    return remove_dead_code(_Clipper(kernel).run()) if has_mask else kernel


def _masked_load(select: Op) -> tuple[Op, bool] | None:
    """The load, and the mask's truth where it is kept. The rest is what it gives outside its view anyway."""
    for truth, (kept, other) in ((True, select.operands[1:]), (False, select.operands[:0:-1])):
        load = kept.made_by("load")
        if load and len(kept.shape) == 2 and repr(other.constant) == repr(load.get("fill", 0)):
            return load, truth
    return None


class _Clipper(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.facts, self.structure = Facts(kernel), Structure(kernel)

    def visit_select(self, op: Op) -> Replacement:
        found = _masked_load(op)
        if not found or self.structure.users[found[0].result] != [op] or not self.structure.is_read_only(found[0]):
            return self.copy(op)
        b, (load, truth) = self.b, found
        view, at = load.operands[0].source, [Linear.of(x) for x in load.operands[1:]]
        bounds = self.bounds(op.operands[0], truth)
        if bounds is None or view.operands[0].made_by("im2col") or not all(x.is_small(self.facts) for x in at):
            return self.copy(op)
        tensor, *edges = self.operands(view)
        for tile_axis, sign, rest in bounds:
            axis = load["axes"][tile_axis]
            edge = at[axis].plus(rest, sign).plus(int(sign < 0)).emit(b, self.__getitem__)
            lower, upper = axis, axis + len(at)
            edges[upper if sign > 0 else lower] = b.apply("max", edges[lower], b.apply("min", edges[upper], edge))
        return self.copy(load, [*self.copy(view, [tensor, *edges]), *self.operands(load)[1:]])

    def bounds(self, mask: Value, truth: bool) -> list[_Bound] | None:
        found: list[_Bound] = []
        for value, wanted in clauses(mask, truth):
            if value.made_by("broadcast") and len(value.source.operands[0].shape) == 2:
                more = self.bounds(value.source.operands[0], wanted)
            else:
                more = self.along_one_axis(value, wanted)
            if more is None:
                return None
            found += more
        return found

    def along_one_axis(self, mask: Value, truth: bool) -> list[_Bound] | None:
        length, found = math.prod(mask.shape), []
        if length not in mask.shape:
            return None
        for clause in clauses(mask.source.operands[0] if mask.made_by("reshape") else mask, truth):
            if (gap := clause.gap(self.facts)) is None:
                return None
            tiles = [x for x in gap.terms if x.is_tile]
            if len(tiles) != 1 or not tiles[0].made_by("arange") or abs(gap.terms[tiles[0]]) != 1:
                return None
            found.append((mask.shape.index(length), -gap.terms[tiles[0]], gap.at({tiles[0]: Linear({})})))
        return found
