"""Scores are divided by multiplying with the reciprocal, where nothing turns on the quotient's last bits.

The reciprocal of a tiny or huge divisor is out of range. So both sides are first multiplied by a power of two, which is
1 for any other. For a broadcast divisor, `join_scales` then makes one multiplication of the two.
"""

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.dtypes import float32
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.analysis.tolerance import flows_only_into, rounds_to_halves
from tmajit.passes.choices import target_of, uses_tensor_cores
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.scales import is_moderate
from tmajit.passes.simplify.scores import loops_of_dots, scores_of

_FORGIVING = ("exp", "exp2", "scaled_exp2", "tanh", "fast_tanh", "sigmoid", "erf")  # their own error covers an ulp
_EXTREME, _NEARER = 2.0**100, 2.0**32
_QUARTER = 0.25  # of any float32, the reciprocal is a normal number


def reciprocals(kernel: Kernel) -> Kernel:
    divisions = [op for op in kernel.find("div") if op.result.is_tile and op.result.dtype is float32]
    if not divisions or not any(uses_tensor_cores(dot, target_of(kernel)) for dot in kernel.find("dot")):
        return kernel
    repeated = {op for loop in loops_of_dots(kernel) for op in loop.walk()}.intersection(divisions)
    if not repeated and all(op.operands[1].made_by("broadcast") for op in divisions):
        return kernel
    scores, structure = scores_of(kernel, with_sums=True), Structure(kernel)

    def may_differ(op: Op) -> bool:
        """Wherever it stands, a quotient may if a function with a greater error makes its divisor or takes it."""
        divisor = op.operands[1]
        if (op in repeated and op.result in scores) or _is_one_plus_exp(divisor) or divisor.made_by("exp", "exp2"):
            return flows_only_into(op.result, _forgives, structure)
        return divisor.constant is not None and all(x.name in _FORGIVING for x in structure.users[op.result])

    forgiven = set(filter(may_differ, divisions))
    return _Inverter(kernel, forgiven).run() if forgiven else kernel


def _forgives(op: Op) -> bool:
    return op.name in _FORGIVING or op.name == "store" or rounds_to_halves(op)


def _is_one_plus_exp(divisor: Value) -> bool:
    terms = divisor.source.operands if divisor.made_by("add") else []
    return any(term.constant == 1 for term in terms) and any(term.made_by("exp", "exp2") for term in terms)


class _Inverter(Rewriter):
    def __init__(self, kernel: Kernel, divisions: set[Op]) -> None:
        super().__init__(kernel)
        self.divisions = divisions

    def visit_div(self, op: Op) -> Replacement:
        b, (tile, divisors) = self.b, self.operands(op)
        if op in self.divisions and is_moderate(divisors.constant):
            return b.mul(tile, 1 / divisors.constant)
        if op not in self.divisions or divisors.constant is not None:
            return self.copy(op)
        if _is_one_plus_exp(divisors):  # which is never tiny
            return b.mul(tile, b.mul(b.apply("fast_rcp", b.mul(divisors, _QUARTER)), _QUARTER))
        divisor = divisors.source.operands[0] if divisors.made_by("broadcast") else divisors
        size = b.apply("abs", divisor)
        power = b.select(b.apply("lt", size, 1 / _EXTREME), _NEARER, b.const(1, divisor.type))
        power = b.select(b.apply("lt", _EXTREME, size), 1 / _NEARER, power)
        for factor in (power, b.apply("fast_rcp", b.mul(divisor, power))):
            tile = b.mul(tile, b.value("broadcast", [factor], tile.type))
        return tile
