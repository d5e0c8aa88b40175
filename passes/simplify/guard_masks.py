"""Skips a mask on a dot's result in the trips in which it provably hides nothing.

A causal, windowed or ragged mask is all true in most trips. A scalar test of the indices' extremes tells, and costs
less than splitting the loop, which would copy its schedule for each end.
"""

from tmajit.ir.builder import Operand
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import int64
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.scores import scores_of

_SAFE = 2**61  # within this, no index has wrapped, and no bound will
_MOST_DEPTH = 24
_REARRANGEMENTS = ("broadcast", "reshape", "transpose", "slice")


def guard_masks(kernel: Kernel) -> Kernel:
    scores = scores_of(kernel)
    return _Guard(kernel, scores).run() if any(value.made_by("select", "add") for value in scores) else kernel


class _Guard(Rewriter):
    def __init__(self, kernel: Kernel, scores: set[Value]) -> None:
        super().__init__(kernel)
        self.scores, self.facts = scores, Facts(kernel)
        self.extremes: dict[Value, tuple[Operand, Operand] | None] = {}

    def visit_select(self, op: Op) -> Replacement:
        condition, x, y = op.operands
        if (x in self.scores) == (y in self.scores):
            return self.copy(op)
        return self.guarded(op, condition, x in self.scores, x if x in self.scores else y)

    def visit_add(self, op: Op) -> Replacement:
        """A mask that is added: 0 where it hides nothing."""
        for tile, addend in (op.operands, op.operands[::-1]):
            mask = (addend.source.operands[0] if addend.made_by("broadcast") else addend).made_by("select")
            if tile in self.scores and mask and 0 in (mask.operands[1].constant, mask.operands[2].constant):
                return self.guarded(op, mask.operands[0], mask.operands[1].constant == 0, tile)
        return self.copy(op)

    def guarded(self, op: Op, condition: Value, wanted: bool, unchanged: Value) -> Replacement:
        b, self.extremes = self.b, {}
        hides_nothing = self.everywhere(condition, wanted, _MOST_DEPTH)
        if hides_nothing is None:
            return self.copy(op)
        with b.inside(Block()) as skipped:
            b.op("yield", [self[unchanged]])
        with b.inside(Block()) as applied:
            b.op("yield", self.copy(op))
        return b.op("if", [hides_nothing], [op.result.type], [skipped, applied]).results

    def everywhere(self, condition: Value, wanted: bool, depth: int) -> Value | None:
        """A scalar that implies that every element has the wanted truth."""
        b, op = self.b, condition.op
        if not condition.is_tile:
            return self[condition] if wanted else b.apply("not", self[condition])
        if op is None or not depth:
            return None
        if op.name in (*_REARRANGEMENTS, "not"):
            return self.everywhere(op.operands[0], wanted ^ (op.name == "not"), depth - 1)
        if op.name in ("and", "or"):
            parts = [part for x in op.operands if (part := self.everywhere(x, wanted, depth // 2))]
            needs_both = (op.name == "and") == wanted
            if len(parts) < 2:
                return None if needs_both or not parts else parts[0]
            return b.apply("and" if needs_both else "or", *parts)
        if op.name not in ("lt", "le"):
            return None
        left, right = (self.range_of(x, _MOST_DEPTH) for x in op.operands)
        if left is None or right is None:
            return None
        if wanted:
            return b.apply(op.name, left[1], right[0])
        return b.apply("le" if op.name == "lt" else "lt", right[1], left[0])

    def range_of(self, index: Value, depth: int) -> tuple[Operand, Operand] | None:
        """Scalars between which all of an integer tile's elements lie."""
        if index not in self.extremes:
            is_exact = index.dtype.is_integer and self.is_exact(index)
            self.extremes[index] = self.derive(index, depth) if is_exact and depth else None
        return self.extremes[index]

    def is_exact(self, index: Value) -> bool:
        fact, (least, most) = self.facts[index], index.dtype.limits
        is_leaf = not index.is_tile or index.made_by(*_REARRANGEMENTS, "cast", "const", "arange", "min", "max")
        may_have_wrapped = not is_leaf and (fact.lo - fact.multiple < least or fact.hi + fact.multiple > most)
        return max(-fact.lo, fact.hi) < _SAFE and not may_have_wrapped

    def derive(self, index: Value, depth: int) -> tuple[Operand, Operand] | None:
        b, op = self.b, index.op
        if not index.is_tile:
            return (b.cast(self[index], int64),) * 2
        if op is None:
            return None
        if op.name in ("const", "arange"):
            return self.facts[index].lo, self.facts[index].hi
        if op.name not in (*_REARRANGEMENTS, "cast", "neg", "add", "sub", "mul", "floordiv", "min", "max"):
            return None
        ranges = [found for x in op.operands if (found := self.range_of(x, depth - 1))]
        if len(ranges) < len(op.operands) or (op.name == "cast" and not self.facts[op.operands[0]].fits(index.dtype)):
            return None
        (lo, hi), (other_lo, other_hi) = ranges[0], ranges[-1]
        if op.name == "neg":
            return b.sub(0, hi), b.sub(0, lo)
        if op.name == "sub":
            return b.sub(lo, other_hi), b.sub(hi, other_lo)
        if op.name in ("mul", "floordiv") and (op.operands[1].constant or 0) <= 0:
            return None
        return (lo, hi) if len(ranges) == 1 else (b.apply(op.name, lo, other_lo), b.apply(op.name, hi, other_hi))
