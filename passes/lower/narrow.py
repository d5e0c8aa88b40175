"""Computes in 32 bits where the ranges allow, and divides without sign fix-ups where nothing is negative."""

from tmajit.ir.builder import with_dtype
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import DType, bfloat16, bool_, float32, int32, int64, uint32
from tmajit.ir.ops import COMPARISONS
from tmajit.passes.analysis.facts import Fact, Facts
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.dead_code import remove_dead_code

_NARROWABLE = ("add", "sub", "mul", "floordiv", "mod", "min", "max", "and", "select", *COMPARISONS)
_EXACT_IN_FLOAT32 = 2**24
_ENDLESS = 2**44  # trips, which take hours


def narrow(kernel: Kernel) -> Kernel:
    return remove_dead_code(_Narrower(kernel).run())


class _Narrower(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.facts = Facts(kernel)

    def short(self, old: Value, dtype: DType = int32) -> Value:
        value = self[old]
        if old.dtype is not int64:
            return value
        if old.constant is not None:
            return self.b.const(old.constant, with_dtype(value, dtype))
        widened = value.made_by("cast")
        return widened.operands[0] if widened and widened.operands[0].dtype is dtype else self.b.cast(value, dtype)

    def visit(self, op: Op) -> Replacement:
        if op.name not in _NARROWABLE or not op.operands[-1].dtype.is_integer:
            return super().visit(op)
        facts = [self.facts[value] for value in (*op.operands, op.result)]
        unsigned = (op.name in ("floordiv", "mod") and facts[0].lo >= 0 and facts[1].lo > 0) or None
        candidates = (int32, uint32) if op.name in ("floordiv", "mod") else (int32,)
        dtype = next((each for each in candidates if all(fact.fits(each) for fact in facts)), None)
        if op.name == "mul" and dtype is None and self.has_short_factors(op):
            return self.copy(op, short_factors=True)
        if op.operands[-1].dtype is not int64 or dtype is None:
            return self.copy(op, unsigned=unsigned)
        type_ = op.result.type if op.result.dtype is bool_ else with_dtype(op.result, dtype)
        result = self.b.value(op.name, [self.short(each, dtype) for each in op.operands], type_, unsigned=unsigned)
        return self.b.cast(result, op.result.dtype)

    def has_short_factors(self, op: Op) -> bool:
        """Such a product takes one instruction. LLVM finds that only for a constant factor."""
        are_short = all(x.constant is None and self.facts[x].fits() for x in op.operands)
        return op.result.is_tile and op.result.dtype is int64 and are_short

    def visit_cast(self, op: Op) -> Replacement:
        """The instruction that rounds an integer to bfloat16 is slower than two by way of float32."""
        (x,) = op.operands
        if x.dtype.is_integer and op.result.dtype is bfloat16:
            fact = self.facts[x]
            if max(-fact.lo, fact.hi) <= _EXACT_IN_FLOAT32:
                return self.b.cast(self.b.cast(self[x], float32), bfloat16)
        return self.copy(op)

    def visit_assume(self, op: Op) -> Value:
        return self[op.operands[0]]

    def visit_for(self, op: Op) -> Replacement:
        start, stop, step = (self.facts[value] for value in op.operands[:3])
        reach = Fact(min(start.lo, stop.lo), max(start.hi, stop.hi - 1 + step.hi))
        (body,), entered = op.blocks, start.hi < stop.lo or None
        if body.args[0].dtype is not int64 or not reach.fits() or not step.fits():
            room = int64.limits[1] - start.hi
            may_pass_end = not reach.fits(int64) and room < _ENDLESS * step.hi and not op.get("parallel")
            return self.copy(op, entered=entered, may_pass_end=may_pass_end or None)
        operands = [self.short(value) for value in op.operands[:3]] + self.operands(op)[3:]
        with self.b.inside(Block([Value(value.type) for value in operands[2:]])) as block:
            self.b.op("yield", self.inline(body, [self.b.cast(block.args[0], int64), *block.args[1:]]))
        types = [result.type for result in op.results]
        return self.b.op("for", operands, types, [block], **op.attrs, entered=entered).results
