"""An index as a sum of multiples of other values, and a condition as comparisons of such sums."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tmajit.ir.builder import Builder
from tmajit.ir.core import Value
from tmajit.ir.dtypes import int64
from tmajit.passes.analysis.facts import Facts

_MOST_DEPTH = 8
_SAFE = 2**60  # a few numbers below this add up without wrapping


class Linear(NamedTuple):
    terms: dict[Value, int]
    constant: int = 0

    @staticmethod
    def of(value: Value, depth: int = _MOST_DEPTH) -> "Linear":
        """Of an int64, and equal to it unless it wraps. A tile's terms are scalars, and tiles of as many elements."""
        if value.constant is not None:
            return Linear({}, int(value.constant))
        op = value.made_by("add", "sub", "mul", "neg", "broadcast", "reshape") if depth else None
        if op is None or (op.name == "broadcast" and op.operands[0].is_tile):
            return Linear({value: 1})
        first, *others = (Linear.of(operand, depth - 1) for operand in op.operands)
        if not others:
            return first.times(-1 if op.name == "neg" else 1)
        if op.name != "mul":
            return first.plus(others[0], -1 if op.name == "sub" else 1)
        number, rest = sorted((first, others[0]), key=lambda form: len(form.terms))
        return Linear({value: 1}) if number.terms else rest.times(number.constant)

    def times(self, factor: int) -> "Linear":
        return Linear({}).plus(self, factor)

    def plus(self, other: "Linear | int", factor: int = 1) -> "Linear":
        other = Linear({}, other) if isinstance(other, int) else other
        terms = {x: self.terms.get(x, 0) + factor * other.terms.get(x, 0) for x in self.terms | other.terms}
        return Linear({x: count for x, count in terms.items() if count}, self.constant + factor * other.constant)

    def at(self, given: Mapping[Value, "Linear"]) -> "Linear":
        """With these in place of some of its terms."""
        total = Linear({}, self.constant)
        for value, count in self.terms.items():
            total = total.plus(given.get(value, Linear({value: 1})), count)
        return total

    def is_small(self, facts: Facts) -> bool:
        """Whether it is far from wrapping."""
        sizes = (abs(count) * max(-facts[x].lo, facts[x].hi, 1) for x, count in self.terms.items())
        return sum(sizes) + abs(self.constant) < _SAFE

    def emit(self, b: Builder, new: Callable[[Value], Value]) -> Value:
        total = b.const(self.constant)
        for value, count in sorted(self.terms.items(), key=lambda term: term[1] < 0):
            total = b.apply("add" if count > 0 else "sub", total, b.mul(new(value), abs(count)))
        return total


class Clause(NamedTuple):
    """A boolean has this truth."""

    value: Value
    truth: bool

    def sides(self) -> tuple[Linear, Linear] | None:
        """The lesser and the greater, if it says that one index is below another."""
        op = self.value.made_by("lt", "le")
        if op is None or op.operands[0].dtype is not int64:
            return None
        lesser, greater = map(Linear.of, op.operands if self.truth else op.operands[::-1])
        return lesser, greater.plus(int((op.name == "le") == self.truth))

    def gap(self, facts: Facts) -> Linear | None:
        """It is positive just when the clause holds. None unless both sides are far from wrapping."""
        sides = self.sides()
        return sides[1].plus(sides[0], -1) if sides and all(side.is_small(facts) for side in sides) else None


def clauses(condition: Value, truth: bool = True, depth: int = _MOST_DEPTH) -> list[Clause]:
    """All of these hold just when the condition has that truth."""
    op = condition.op
    if condition.constant is truth:
        return []
    if op is None or not depth:
        return [Clause(condition, truth)]
    if op.name == "not":
        return clauses(op.operands[0], not truth, depth - 1)
    if op.name == ("and" if truth else "or"):
        return [each for operand in op.operands for each in clauses(operand, truth, depth - 1)]
    if op.name in ("select", "if"):
        arms = op.operands[1:] or [block.yielded[op.results.index(condition)] for block in op.blocks]
        for taken, (arm, other) in ((True, arms), (False, arms[::-1])):
            if other.constant is (not truth):
                return [*clauses(op.operands[0], taken, depth - 1), *clauses(arm, truth, depth - 1)]
    return [Clause(condition, truth)]
