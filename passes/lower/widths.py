"""Copies the run of a tile's dots once for each width that they may have, and branches to one copy.

A branch around each wgmma would be less code, but ptxas often serialises those that are in flight where branches join.
"""

from collections.abc import Sequence

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.types import Tile
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.rewriter import Replacement, Rewriter


def widths(kernel: Kernel) -> Kernel:
    dots = [op for op in kernel.find("wgmma") if "widths" in op.attrs]
    return _Brancher(kernel, dots).run() if dots else kernel


class _Brancher(Rewriter):
    def __init__(self, kernel: Kernel, dots: list[Op]) -> None:
        super().__init__(kernel)
        structure = Structure(kernel)
        self.choice, self.widths, self.width = dots[0].operands[3], dots[0]["widths"], 0
        self.sums = dots[0].result.type
        tiles = next(loop for loop in structure.loops_around(dots[0]) if loop.get("parallel")).blocks[0]
        places = [tiles.ops.index(x) for op in kernel.find("wgmma", "wgmma_wait") if (x := structure.within(tiles, op))]
        self.tiles, self.first, self.stop = tiles, min(places), max(places) + 1

    def emit_all(self, ops: Sequence[Op]) -> None:
        if ops is not self.tiles.ops:
            return super().emit_all(ops)
        before, run, after = ops[: self.first], ops[self.first : self.stop], ops[self.stop :]
        super().emit_all(before)
        made = {value for op in run for value in op.results}
        needed = [value for op in after for inner in op.walk() for value in inner.operands if value in made]
        carried = [value for value in dict.fromkeys(needed) if isinstance(value.type, Tile)]
        self.bind(carried, self.branch(run, carried, self.remade(self.choice), self.widths))
        for value in needed:  # no branch can yield an address or a map
            self.values[value] = self.remade(value)
        super().emit_all(after)

    def branch(self, run: Sequence[Op], carried: list[Value], choice: Value, widths: Sequence[int]) -> list[Value]:
        b, half = self.b, len(widths) // 2
        if not half:
            known, (self.width,) = dict(self.values), widths
            super().emit_all(run)
            results, self.values = [self[value] for value in carried], known
            return list(map(self.renewed, results))
        arms = []
        for some in (widths[:half], widths[half:]):
            with b.inside(Block()) as arm:
                b.op("yield", self.branch(run, carried, choice, some))
            arms.append(arm)
        return b.op("if", [b.apply("lt", choice, widths[half])], [value.type for value in carried], arms).results

    def renewed(self, result: Value) -> Value:
        """ptxas would try to give accumulators of different widths the same registers, and serialise if it failed."""
        is_narrow = result.type == self.sums and self.width < self.widths[-1]
        return self.b.value("renew", [result], result.type, columns=self.width) if is_narrow else result

    def visit_wgmma(self, op: Op) -> Replacement:
        if "widths" not in op.attrs:
            return self.copy(op)
        return self.copy(op, self.operands(op)[:3], widths=None, columns=self.width)
