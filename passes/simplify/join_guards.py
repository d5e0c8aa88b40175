"""Two branches in a row that mostly leave a tile as it is become one, since a taken branch stalls a warp."""

from tmajit.ir.core import Block, Kernel, Op
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.rewriter import Replacement, Rewriter


def join_guards(kernel: Kernel) -> Kernel:
    return _Joiner(kernel).run() if sum(map(_is_guard, kernel.find("if"))) > 1 else kernel


def _is_guard(op: Op) -> bool:
    """Its first block only hands a tile on, and its second only computes."""
    if op.name != "if" or len(op.results) != 1 or not op.result.is_tile or len(op.blocks[0].ops) > 1:
        return False
    return all(OPS[inner.name].pure and inner.name != "dot" for inner in op.blocks[1].ops[:-1])


class _Joiner(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        structure = Structure(kernel)
        self.earlier: dict[Op, Op] = {}
        for op in filter(_is_guard, kernel.find("if")):
            tile, block = op.blocks[0].yielded[0], structure.block[op]
            first = tile.op
            is_free = first and _is_guard(first) and first not in self.earlier and structure.block[first] is block
            if first and is_free and all(structure.within(block, user) is op for user in structure.users[tile]):
                self.earlier[op] = first

    def visit_if(self, op: Op) -> Replacement:
        if op in self.earlier.values():
            return None
        if op not in self.earlier:
            return self.copy(op)
        b, first = self.b, self.earlier[op]
        skips_both = b.apply("and", self[first.operands[0]], self[op.operands[0]])
        with b.inside(Block()) as neither:
            b.op("yield", [self[first.blocks[0].yielded[0]]])
        with b.inside(Block()) as some:
            self.bind(first.results, self.copy(first))
            b.op("yield", self.copy(op))
        return b.op("if", [skips_both], [op.result.type], [neither, some]).results
