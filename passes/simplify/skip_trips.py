"""A loop of dots whose work stands under a test of its index runs only over the trips that pass the test.

A branch would keep the scheduler from overlapping one trip with the next.
"""

from typing import NamedTuple

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.analysis.linear import Clause, Linear, clauses
from tmajit.passes.analysis.structure import Structure, has_effect
from tmajit.passes.rewriter import Replacement, Rewriter


class _Limit(NamedTuple):
    """A trip passes if `slope * (index // divisor) < rest`."""

    slope: int
    divisor: int
    rest: Linear


def skip_trips(kernel: Kernel) -> Kernel:
    return _Skipper(kernel).run() if has_guarded_dot(kernel) else kernel


def has_guarded_dot(kernel: Kernel) -> bool:
    return any(map(_has_dot, kernel.find("if")))


def _has_dot(op: Op) -> bool:
    return any(inner.name == "dot" for inner in op.walk())


def guards_of(block: Block, before: list[Value]) -> list[tuple[Op, bool]]:
    """Nested branches, each with the truth without which the block does nothing and yields the values `before` it."""
    branch = next((op for op in block.ops if op.name == "if" and _has_dot(op)), None)
    if branch is None or any(has_effect(op) for op in block.ops[:-1] if op is not branch):
        return []
    for truth, (taken, skipped) in ((True, branch.blocks), (False, branch.blocks[::-1])):
        outcome = dict(zip(branch.results, skipped.yielded, strict=True))
        if [outcome.get(x, x) for x in block.yielded] == before and not any(map(has_effect, skipped.ops[:-1])):
            return [(branch, truth), *guards_of(taken, skipped.yielded)]
    return []


class GuardRemover(Rewriter):
    """Inlines the branches in `decided`, whose truth a subclass has ensured by choosing the trips."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.facts, self.structure = Facts(kernel), Structure(kernel)
        self.decided: dict[Op, bool] = {}

    def is_plain(self, loop: Op) -> bool:
        return not loop.attrs and all(Linear({x: 1}).is_small(self.facts) for x in loop.operands[:3])

    def visit_if(self, op: Op) -> Replacement:
        return self.inline(op.blocks[not self.decided[op]]) if op in self.decided else self.copy(op)


class _Skipper(GuardRemover):
    def visit_for(self, op: Op) -> Replacement:
        if not self.is_plain(op):
            return self.copy(op)
        b, body, (start, stop, step, *initial) = self.b, op.blocks[0], self.operands(op)
        for branch, truth in guards_of(body, body.args[1:]):
            limits = [self.limit(op, test) for test in clauses(branch.operands[0], truth)]
            for slope, divisor, rest in filter(None, limits):
                room = rest.emit(b, self.__getitem__)
                if slope > 0:
                    stop = b.apply("min", stop, b.mul(b.cdiv(room, slope), divisor))
                else:
                    least = b.mul(b.sub(1, b.cdiv(room, -slope)), divisor)
                    start = b.add(start, b.mul(b.cdiv(b.apply("max", b.sub(least, start), 0), step), step))
            if all(limits):
                self.decided[branch] = truth
        return self.copy(op, [start, stop, step, *initial])

    def limit(self, loop: Op, test: Clause) -> _Limit | None:
        sides, index = test.sides(), loop.blocks[0].args[0]
        if sides is None:
            return None
        gap = sides[1].plus(sides[0], -1)
        moving = [x for x in gap.terms if self.structure.is_inside(x, loop)]
        if len(moving) != 1:
            return None
        quotient = moving[0].made_by("floordiv")
        dividend, divisor = (quotient.operands[0], quotient.operands[1].constant or 0) if quotient else (moving[0], 1)
        if dividend is not index or divisor < 1 or not all(x.times(divisor).is_small(self.facts) for x in sides):
            return None
        return _Limit(-gap.terms[moving[0]], divisor, gap.at({moving[0]: Linear({})}))
