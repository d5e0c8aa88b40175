"""Turns a division by a number that the launcher knows into multiplications.

The GPU has no integer divider, and these divisions lie between one tile's last dot and the next one's first.
"""

from tmajit.ir.core import Kernel, Op
from tmajit.ir.dtypes import int64
from tmajit.ir.types import scalar
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.analysis.launch_values import host_values
from tmajit.passes.rewriter import Replacement, Rewriter

# x // d == x * (2^61 // d + 1) >> 61 wherever x * d < 2^61. The factor is passed in two 32-bit halves.
_SHIFT, _LOW_BITS = 61, 31


def divide(kernel: Kernel) -> Kernel:
    return _Divider(kernel).run() if kernel.find("floordiv", "mod") else kernel


class _Divider(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.facts, self.host = Facts(kernel), host_values(kernel)

    def applies_to(self, op: Op) -> bool:
        x, divisor = op.operands
        if x.type != scalar(int64) or x in self.host or divisor not in self.host or divisor.constant is not None:
            return False
        top, bottom = self.facts[x], self.facts[divisor]
        return top.lo >= 0 and top.fits() and bottom.lo > 0 and top.hi * bottom.hi < 2**_SHIFT

    def visit_floordiv(self, op: Op) -> Replacement:
        if not self.applies_to(op):
            return self.copy(op)
        b, (x, divisor) = self.b, self.operands(op)
        high, low = b.divmod(b.add(b.apply("floordiv", 2**_SHIFT, divisor), 1), 2**_LOW_BITS)
        scaled = b.add(b.mul(x, high), b.apply("shr", b.mul(x, low), _LOW_BITS))
        quotient = b.apply("shr", scaled, _SHIFT - _LOW_BITS)
        result = b.value("assume", [quotient], x.type, hi=self.facts[op.operands[0]].hi)
        if op.name == "mod":
            result = b.sub(x, b.mul(result, divisor))
        return b.value("assume", [result], x.type, **self.facts[op.result]._asdict())

    visit_mod = visit_floordiv
