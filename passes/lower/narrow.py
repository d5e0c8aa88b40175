"""Computes in 32 bits where the ranges allow, and divides without sign fix-ups where nothing is negative."""

from tmajit.ir.builder import with_dtype
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import bool_, int32, int64
from tmajit.ir.ops import COMPARISONS
from tmajit.passes.analysis.facts import Fact, Facts
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.dead_code import remove_dead_code

_NARROWABLE = ("add", "sub", "mul", "floordiv", "mod", "min", "max", "and", "select", *COMPARISONS)


def narrow(kernel: Kernel) -> Kernel:
    return remove_dead_code(_Narrower(kernel).run())


class _Narrower(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.facts = Facts(kernel)

    def short(self, old: Value) -> Value:
        value = self[old]
        if old.dtype is not int64:
            return value
        if old.constant is not None:
            return self.b.const(old.constant, with_dtype(value, int32))
        widened = value.made_by("cast")
        return widened.operands[0] if widened and widened.operands[0].dtype is int32 else self.b.cast(value, int32)

    def visit(self, op: Op) -> Replacement:
        if op.name not in _NARROWABLE or not op.operands[-1].dtype.is_integer:
            return super().visit(op)
        facts = [self.facts[value] for value in (*op.operands, op.result)]
        unsigned = (op.name in ("floordiv", "mod") and facts[0].lo >= 0 and facts[1].lo > 0) or None
        if op.operands[-1].dtype is not int64 or not all(fact.fits() for fact in facts):
            return self.copy(op, unsigned=unsigned)
        type_ = op.result.type if op.result.dtype is bool_ else with_dtype(op.result, int32)
        result = self.b.value(op.name, [self.short(operand) for operand in op.operands], type_, unsigned=unsigned)
        return self.b.cast(result, op.result.dtype)

    def visit_assume(self, op: Op) -> Value:
        return self[op.operands[0]]

    def visit_for(self, op: Op) -> Replacement:
        start, stop, step = (self.facts[value] for value in op.operands[:3])
        reach = Fact(min(start.lo, stop.lo), max(start.hi, stop.hi - 1 + step.hi))
        (body,), entered = op.blocks, start.hi < stop.lo or None
        if body.args[0].dtype is not int64 or not reach.fits() or not step.fits():
            return self.copy(op, entered=entered)
        operands = [self.short(value) for value in op.operands[:3]] + self.operands(op)[3:]
        with self.b.inside(Block([Value(value.type) for value in operands[2:]])) as block:
            self.b.op("yield", self.inline(body, [self.b.cast(block.args[0], int64), *block.args[1:]]))
        types = [result.type for result in op.results]
        return self.b.op("for", operands, types, [block], **op.attrs, entered=entered).results
