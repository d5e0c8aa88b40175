"""Correctly rounded division. Where many elements share a divisor, they share its reciprocal too."""

from functools import reduce

from tmajit.backends.ptx.arithmetic import apply
from tmajit.backends.ptx.code import Code, Reg
from tmajit.backends.ptx.emitter import Emitter, Registers, emits, literal
from tmajit.ir.core import Op
from tmajit.ir.dtypes import float32

_LEAST_SHARING = 8  # elements to a divisor
_BATCH = 32  # elements to a test; they stay in their registers until it has passed
# Within these, nothing underflows on the way.
_DIVISORS, _LEAST_QUOTIENT = (2.0**-30, 2.0**30), 2.0**-60


@emits("div")
def divide(e: Emitter, op: Op) -> Registers:
    tops, bottoms = (e.registers(operand) for operand in op.operands)
    dtype, order = op.result.dtype, list(tops)
    if dtype is not float32 or len(tops) < _LEAST_SHARING * len(set(bottoms.values())):
        return {at: apply(e.code, "div", dtype, tops[at], bottoms[at]) for at in tops}
    quotients: Registers = {}
    for first in range(0, len(order), _BATCH):
        batch = order[first : first + _BATCH]
        quotients.update(zip(batch, _quotients(e.code, [(tops[at], bottoms[at]) for at in batch]), strict=True))
    return {at: quotients[at] for at in tops}


def _quotients(code: Code, fractions: list[tuple[Reg, Reg]]) -> list[Reg]:
    """A product with the rounded reciprocal, corrected once by its exact remainder, is the rounded quotient.

    An overflow shows as NaN. If any lane has that, a zero or a tiny result, the warp divides in full.
    """

    def on_floats(name: str, *args: Reg | float) -> Reg:
        return apply(code, name, float32, *(x if isinstance(x, Reg) else literal(x, float32) for x in args))

    quick = []
    for top, bottom in fractions:
        reciprocal = on_floats("div", 1.0, bottom)
        first = on_floats("rounded_mul", top, reciprocal)
        quick.append(on_floats("fma", on_floats("fma", on_floats("neg", bottom), first, top), reciprocal, first))
    least = reduce(lambda x, y: on_floats("min", x, y), (on_floats("abs", quotient) for quotient in quick))
    tests = [on_floats("le", _LEAST_QUOTIENT, least)]
    for size in (on_floats("abs", bottom) for bottom in dict.fromkeys(bottom for _, bottom in fractions)):
        tests += [on_floats("le", _DIVISORS[0], size), on_floats("le", size, _DIVISORS[1])]
    return code.choose(
        code.in_all_lanes(code.all(*tests)), lambda: quick, lambda: [on_floats("div", *pair) for pair in fractions]
    )
