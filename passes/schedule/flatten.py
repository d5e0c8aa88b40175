"""Joins nested loops, so that one schedule runs through both, and no dot or ring is drained between them.

Where a producer finds the addresses, the loops only count. Otherwise their indices are divided out of the joint one.
"""

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.choices import plan_of
from tmajit.passes.rewriter import Replacement, Rewriter

_MOST_TRIPS = 2**62


def flatten_loops(kernel: Kernel) -> Kernel:
    nested = any(
        inner.name == "for" for op in kernel.find("for") if not op.get("parallel") for inner in op.blocks[0].ops
    )
    return (
        _Flattener(kernel).run()
        if nested and (_prefetches(kernel) or kernel.find("wgmma", "tcgen05_issue"))
        else kernel
    )


def _prefetches(kernel: Kernel) -> bool:
    return "plan" in kernel.attrs and plan_of(kernel).prefetches


class _Flattener(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.users, self.facts, self.divides = Structure(kernel).users, Facts(kernel), _prefetches(kernel)

    def can_join(self, loop: Op) -> bool:
        if loop.name != "for" or loop.get("parallel"):
            return False
        has_ring = self.divides and any(op.name == "acquire" for op in loop.walk())
        return has_ring or not self.users[loop.blocks[0].args[0]]

    def inner_loop(self, nest: list[Op]) -> Op | None:
        """The loop that is all of the last one's body but for its addresses, and carries the same values."""
        body = nest[-1].blocks[0]
        if len(body.ops) < 2 or not self.can_join(inner := body.ops[-2]):
            return None
        if not all(self.divides and _is_addressing(op) for op in body.ops[:-2]):
            return None
        varying = {
            x for loop in nest for x in (*loop.blocks[0].args, *(r for op in loop.blocks[0].ops for r in op.results))
        }
        is_passed_on = inner.operands[3:] == body.args[1:] and inner.results == body.yielded
        is_own = all(len(self.users[arg]) == 1 for arg in body.args[1:])
        return inner if is_passed_on and is_own and varying.isdisjoint(inner.operands[:3]) else None

    def visit_for(self, op: Op) -> Replacement:
        nest, most = [op], 1
        while self.can_join(op) and (inner := self.inner_loop(nest)):
            nest.append(inner)
        for start, stop, step in (loop.operands[:3] for loop in nest):
            most *= max(1, self.facts[stop].hi - self.facts[start].lo + self.facts[step].hi)
        if len(nest) == 1 or most > _MOST_TRIPS:
            return self.copy(op)
        b, body = self.b, nest[-1].blocks[0]
        trips, counts = b.const(1), []
        for start, stop, step in (self.operands_of_range(loop) for loop in nest):
            counts.append(b.cdiv(b.apply("max", b.sub(stop, start), 0), step))
            trips = b.mul(trips, counts[-1])
        with b.inside(Block([Value(arg.type) for arg in body.args])) as block:
            index = self.enter(nest, counts, block.args[0]) if self.divides else block.args[0]
            b.op("yield", self.inline(body, [index, *block.args[1:]]))
        return b.op("for", [0, trips, 1, *self.operands(op)[3:]], [value.type for value in op.results], [block]).results

    def enter(self, nest: list[Op], counts: list[Value], number: Value) -> Value:
        """Computes what the outer loops do before the innermost, and returns that one's index."""
        b = self.b
        for loop, count in reversed(list(zip(nest, counts, strict=True))):
            start, _, step = self.operands_of_range(loop)
            number, trip = (number, number) if loop is nest[0] else b.divmod(number, b.apply("max", count, 1))
            self.values[loop.blocks[0].args[0]] = b.add(start, b.mul(trip, step))
        for loop in nest[:-1]:
            self.emit_all(loop.blocks[0].ops[:-2])
        return self[nest[-1].blocks[0].args[0]]

    def operands_of_range(self, loop: Op) -> list[Value]:
        return [self[value] for value in loop.operands[:3]]


def _is_addressing(op: Op) -> bool:
    return OPS[op.name].pure and not op.blocks and not any(result.is_tile for result in op.results)
