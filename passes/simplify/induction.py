"""A `while` that only counts becomes a `for`, and a running offset a multiple of the loop's own index.

Only then are the counter's range and alignment known, which TMA and the scheduler need.
"""

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import int64
from tmajit.ir.types import scalar
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.analysis.structure import carried
from tmajit.passes.rewriter import Replacement, Rewriter

_SAFE = 2**62  # below this, no counter wraps


def count_loops(kernel: Kernel) -> Kernel:
    has_counter = any(_steps(op) for op in kernel.find("for", "while"))
    return _Counter(kernel).run() if has_counter else kernel


def _steps(loop: Op) -> dict[Value, int]:
    """The carried integers to which each trip adds a constant."""
    steps = {}
    for (_, following), (arg, _) in carried(loop):
        op = following.made_by("add", "sub")
        if op and arg.type == scalar(int64) and op.operands[0] is arg and op.operands[1].constant:
            steps[arg] = op.operands[1].constant * (1 if op.name == "add" else -1)
    return steps


class _Counter(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.facts = Facts(kernel)

    def visit_for(self, op: Op) -> Replacement:
        start, stop, step = self.operands(op)[:3]
        is_small = all(max(-self.facts[x].lo, self.facts[x].hi) < _SAFE for x in op.operands[:2])
        if not _steps(op) or not is_small:
            return self.copy(op)
        return self.counted(op, start, stop, step)

    def visit_while(self, op: Op) -> Replacement:
        for (first, following), (arg, _) in carried(op):
            if arg in _steps(op) and (trips := self.trips(op, first, following, _steps(op)[arg])):
                return self.counted(op, self.b.const(0), trips, self.b.const(1))
        return self.copy(op)

    def trips(self, loop: Op, first: Value, following: Value, step: int) -> Value | None:
        """If the loop runs until this counter passes a bound."""
        test, side = loop.blocks[0].yielded[0].made_by("lt", "le"), int(step < 0)
        if not test or test.operands[side] is not following:
            return None
        bound, entry = test.operands[1 - side], loop.operands[0]
        is_inside = bound in loop.blocks[0].args or any(bound.op is op for op in loop.walk())
        if is_inside or any(max(-self.facts[x].lo, self.facts[x].hi, abs(step)) >= _SAFE for x in (first, bound)):
            return None
        lower, upper = (bound, first) if side else (first, bound)
        is_sure = entry.constant is True and self.facts[lower].hi < self.facts[upper].lo + (test.name == "le")
        if not is_sure and not (entry.made_by(test.name) and entry.source.operands == [lower, upper]):
            return None
        return self.b.cdiv(self.b.add(self.b.sub(self[upper], self[lower]), int(test.name == "le")), abs(step))

    def counted(self, loop: Op, start: Value, stop: Value, step: Value) -> list[Value]:
        b, body, steps = self.b, loop.blocks[0], _steps(loop)
        initial = [self[sources[0]] for sources, _ in carried(loop)]
        with b.inside(Block([Value(value.type) for value in (start, *initial)])) as block:
            index, *args = block.args
            trip = b.apply("floordiv", b.sub(index, start), step)
            for position, (_, (old, _)) in enumerate(carried(loop)):
                if old in steps:
                    args[position] = b.add(initial[position], b.mul(trip, steps[old]))
            yielded = self.inline(body, [index, *args] if loop.name == "for" else args)
            following = list(yielded[len(yielded) - len(initial) :])
            for position, (_, (old, _)) in enumerate(carried(loop)):
                if old in steps:  # a counter that is read after the loop stays a sum, so the loop may still be split
                    following[position] = b.add(block.args[1 + position], steps[old])
            b.op("yield", following)
        types = [value.type for value in initial]
        return b.op("for", [start, stop, step, *initial], types, [block], **loop.attrs).results
