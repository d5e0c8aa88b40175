"""Marks the products that must be rounded, and not fused into the sum that follows.

A fused product keeps bits that its other uses lose, so `s - s.max()` would not be 0 at the maximum. Under `exp`, that
remainder overflows once `s` is large.
"""

from tmajit.ir.core import Kernel, Op, Value
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.rewriter import Replacement, Rewriter

_PASS_THROUGH = ("add", "sub", "neg", "broadcast", "reshape", "transpose", "slice")


def round_products(kernel: Kernel) -> Kernel:
    return _Rounder(kernel).run()


class _Rounder(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.users = Structure(kernel).users
        self.exponents: set[Value] = set()  # with all that they are computed from by sums and scalings
        for op in reversed(list(kernel.walk())):
            is_linear = op.name in (*_PASS_THROUGH, "mul", "div", "select") and op.result in self.exponents
            if is_linear or op.name in ("exp", "exp2", "scaled_exp2"):
                self.exponents.update(op.operands)

    def visit_mul(self, op: Op) -> Replacement:
        product = op.result
        while len(users := self.users[product]) == 1 and users[0].name in _PASS_THROUGH[2:]:
            product = users[0].result
        must_round = op.result.dtype.is_float and (len(users) > 1 or op.result in self.exponents)
        return self.copy(op, rounded=must_round or None)
