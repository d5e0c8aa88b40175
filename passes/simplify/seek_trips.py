"""A loop of dots whose work stands under a test that no range can stand for goes from one passing trip to the next.

Such is a block-sparse kernel's `if mask[i, j]`. A small loop of scalars seeks the next trip, while the dots of this one
run. The dots are then under no branch, and the scheduler can overlap one trip with the next.
"""

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import bool_
from tmajit.ir.ops import OPS
from tmajit.ir.types import scalar
from tmajit.passes.analysis.structure import Slice
from tmajit.passes.rewriter import Replacement
from tmajit.passes.simplify.dead_code import Pruner, remove_dead_code
from tmajit.passes.simplify.skip_trips import GuardRemover, guards_of, has_guarded_dot


def seek_trips(kernel: Kernel) -> Kernel:
    return remove_dead_code(_Seeker(kernel).run()) if has_guarded_dot(kernel) else kernel


class _Seeker(GuardRemover):
    def visit_for(self, op: Op) -> Replacement:
        b, body = self.b, op.blocks[0]
        guards = guards_of(body, body.args[1:])
        if not (guards and self.is_plain(op) and (tests := self.tests(op, guards))):
            return self.copy(op)
        self.decided |= dict(guards)
        start, stop, step, *initial = self.operands(op)
        first = self.seek(op, guards, tests, start)
        with b.inside(Block([Value(arg.type) for arg in body.args])) as block:
            index = self.index_at(op, block.args[0])
            state = self.inline(body, [index, *block.args[1:]])
            following = self.seek(op, guards, tests, b.add(index, step))
            b.op("yield", [b.apply("lt", following, stop), following, *state])
        types = [arg.type for arg in body.args]
        return b.op("while", [b.apply("lt", first, stop), first, *initial], types, [block]).results[1:]

    def tests(self, loop: Op, guards: list[tuple[Op, bool]]) -> Slice | None:
        """What the guards' conditions are made of, if any thread can compute that from the index alone."""
        structure, body = self.structure, loop.blocks[0]
        outside = {x for op in body.walk() for x in op.operands if not structure.is_inside(x, loop)}
        tests = structure.slice(values=[branch.operands[0] for branch, _ in guards], until=outside)
        tests.ops &= {*body.walk()} - {branch for branch, _ in guards}
        for op in tests.ops:
            is_repeatable = OPS[op.name].pure or op.name == "if" or (op.name == "load" and structure.is_read_only(op))
            if not is_repeatable or any(value.is_tile for value in (*op.operands, *op.results)):
                return None
        return tests if tests.values.isdisjoint(body.args[1:]) else None

    def index_at(self, loop: Op, position: Value) -> Value:
        lo, hi, multiple = self.facts[loop.blocks[0].args[0]]
        return self.b.value("assume", [position], position.type, lo=lo, hi=hi, multiple=multiple or 1)

    def seek(self, loop: Op, guards: list[tuple[Op, bool]], tests: Slice, start: Value) -> Value:
        """The first index from `start` on that passes, or one past the loop's end."""
        b, (_, stop, step), tester = self.b, self.operands(loop)[:3], Pruner(self.kernel, tests)
        tester.b, tester.values = b, dict(self.values)
        with b.inside(Block([Value(start.type)])) as block:
            (position,) = block.args
            tester.bind(loop.blocks[0].args[:1], [self.index_at(loop, position)])
            fails = _fails(tester, loop.blocks[0], guards)
            following = b.select(fails, b.add(position, step), position)
            b.op("yield", [b.apply("and", fails, b.apply("lt", following, stop)), following])
        return b.op("while", [b.apply("lt", start, stop), start], [start.type], [block]).result


def _fails(tester: Pruner, block: Block, guards: list[tuple[Op, bool]]) -> Value:
    b, ((branch, truth), *inner) = tester.b, guards
    tester.emit_all(block.ops[: block.ops.index(branch)])
    condition = tester[branch.operands[0]]
    fails = b.apply("not", condition) if truth else condition
    if not inner:
        return fails
    with b.inside(Block()) as failed:
        b.op("yield", [b.const(True, bool_)])
    with b.inside(Block()) as passed:
        b.op("yield", [_fails(tester, branch.blocks[not truth], inner)])
    return b.op("if", [fails], [scalar(bool_)], [failed, passed]).result
