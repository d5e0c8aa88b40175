"""Joins nested loops that only count, so that one schedule runs through both and no dot is drained between them."""

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.rewriter import Replacement, Rewriter

_MOST_TRIPS = 2**62


def flatten_loops(kernel: Kernel) -> Kernel:
    nested = any(
        inner.name == "for" for op in kernel.find("for") if not op.get("parallel") for inner in op.blocks[0].ops
    )
    return _Flattener(kernel).run() if nested and kernel.find("wgmma", "tcgen05_issue") else kernel


class _Flattener(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.users, self.facts = Structure(kernel).users, Facts(kernel)

    def only_counts(self, loop: Op) -> bool:
        return loop.name == "for" and not loop.get("parallel") and not self.users[loop.blocks[0].args[0]]

    def inner_loop(self, loop: Op) -> Op | None:
        """The loop that is all of this one's body, and carries the same values."""
        body = loop.blocks[0]
        inner = body.ops[0]
        if len(body.ops) != 2 or not self.only_counts(inner):
            return None
        is_passed_on = inner.operands[3:] == body.args[1:] and inner.results == body.yielded
        return inner if is_passed_on and all(len(self.users[arg]) == 1 for arg in body.args[1:]) else None

    def visit_for(self, op: Op) -> Replacement:
        nest, most = [op], 1
        while self.only_counts(op) and (inner := self.inner_loop(nest[-1])):
            nest.append(inner)
        for start, stop, step in (loop.operands[:3] for loop in nest):
            most *= max(1, self.facts[stop].hi - self.facts[start].lo + self.facts[step].hi)
        if len(nest) == 1 or most > _MOST_TRIPS:
            return self.copy(op)
        b, body = self.b, nest[-1].blocks[0]
        trips = b.const(1)
        for start, stop, step in (self.operands_of_range(loop) for loop in nest):
            trips = b.mul(trips, b.cdiv(b.apply("max", b.sub(stop, start), 0), step))
        with b.inside(Block([Value(arg.type) for arg in body.args])) as block:
            b.op("yield", self.inline(body, block.args))
        return b.op("for", [0, trips, 1, *self.operands(op)[3:]], [value.type for value in op.results], [block]).results

    def operands_of_range(self, loop: Op) -> list[Value]:
        return [self[value] for value in loop.operands[:3]]
