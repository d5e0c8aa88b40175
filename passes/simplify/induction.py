"""A `while` that only counts becomes a `for`, and a running offset a multiple of the loop's own index.

Only then are the counter's range and alignment known, which TMA and the scheduler need.
"""

from functools import partial, reduce

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import int64
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.analysis.linear import Clause, Linear, clauses
from tmajit.passes.analysis.structure import Structure, carried
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.dead_code import remove_dead_code

_SAFE = 2**62  # below this, no counter wraps


def count_loops(kernel: Kernel) -> Kernel:
    has_counter = any(_steps(op) for op in kernel.find("for", "while"))
    return remove_dead_code(_Counter(kernel).run()) if has_counter else kernel


def _steps(loop: Op) -> dict[Value, int]:
    """The carried integers, or tiles of them, to which each trip adds a constant."""
    steps = {}
    for (_, following), (arg, _) in carried(loop):
        op = following.made_by("add", "sub")
        if op and arg.dtype is int64 and op.operands[0] is arg and op.operands[1].constant:
            steps[arg] = op.operands[1].constant * (1 if op.name == "add" else -1)
    return steps


class _Counter(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.facts, self.structure = Facts(kernel), Structure(kernel)

    def visit_for(self, op: Op) -> Replacement:
        start, stop, step = self.operands(op)[:3]
        is_small = all(max(-self.facts[x].lo, self.facts[x].hi) < _SAFE for x in op.operands[:2])
        if not _steps(op) or not is_small:
            return self.copy(op)
        return self.counted(op, start, stop, step)

    def visit_while(self, op: Op) -> Replacement:
        tests = clauses(op.blocks[0].yielded[0])
        # The tracer carries a flag for `break`, which is true for as long as the loop runs.
        flags = [
            Clause(arg, True)
            for (first, following), (arg, _) in carried(op)
            if first.constant is True and set(clauses(following)) <= set(tests)
        ]
        tests = [test for test in tests if test not in flags]
        distances = [found for test in tests if (found := self.distance(op, test))]
        if not tests or len(distances) < len(tests):
            return self.copy(op)
        b, entry = self.b, op.operands[0]
        counts = [b.cdiv(distance.emit(b, self.__getitem__), speed) for distance, speed in distances]
        trips = reduce(partial(b.apply, "min"), counts)
        if [test.gap(self.facts) for test in clauses(entry)] != [distance for distance, _ in distances]:
            trips = b.select(self[entry], b.apply("max", trips, 1), 0)
        return self.counted(op, b.const(0), trips, b.const(1))

    def distance(self, loop: Op, test: Clause) -> tuple[Linear, int] | None:
        """If counters run towards a bound: how far it is before the first trip, and how much nearer after each."""
        sides, steps = test.sides(), _steps(loop)
        if sides is None:
            return None
        starts = {arg: Linear.of(first) for (first, _), (arg, _) in carried(loop) if arg in steps}
        rise, fall = (sum(count * steps.get(x, 0) for x, count in side.terms.items()) for side in sides)
        lesser, greater = (side.at(starts) for side in sides)
        is_fixed = not any(self.structure.is_inside(x, loop) for x in lesser.terms | greater.terms)
        is_small = lesser.plus(rise).is_small(self.facts) and greater.plus(fall).is_small(self.facts)
        if not (is_fixed and is_small and rise >= 0 >= fall and 0 < rise - fall < _SAFE):
            return None
        return greater.plus(lesser, -1).plus(rise - fall), rise - fall

    def counted(self, loop: Op, start: Value, stop: Value, step: Value) -> list[Value]:
        b, body, steps = self.b, loop.blocks[0], _steps(loop)
        initial = [self[sources[0]] for sources, _ in carried(loop)]
        with b.inside(Block([Value(value.type) for value in (start, *initial)])) as block:
            index, *args = block.args
            trip = b.sub(index, start) if step.constant == 1 else b.apply("floordiv", b.sub(index, start), step)
            for position, (_, (old, _)) in enumerate(carried(loop)):
                if old in steps:
                    moved = b.mul(trip, steps[old])
                    moved = b.value("broadcast", [moved], old.type) if old.is_tile else moved
                    args[position] = b.add(initial[position], moved)
            yielded = self.inline(body, [index, *args] if loop.name == "for" else args)
            following = list(yielded[len(yielded) - len(initial) :])
            for position, (_, (old, _)) in enumerate(carried(loop)):
                if old in steps:  # a counter that is read after the loop stays a sum, so the loop may still be split
                    following[position] = b.add(block.args[1 + position], steps[old])
            b.op("yield", following)
        types = [value.type for value in initial]
        return b.op("for", [start, stop, step, *initial], types, [block], **loop.attrs).results
