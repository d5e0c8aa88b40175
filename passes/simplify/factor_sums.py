"""`acc += alpha * dot(a, b)` sums the dots alone and scales the sum once, if `alpha` is the same in every trip.

The dots can then accumulate, and need no second set of registers.
"""

from typing import NamedTuple

from tmajit.ir.builder import with_dtype
from tmajit.ir.core import Kernel, Op, Value
from tmajit.passes.analysis.structure import Structure, carried
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.dead_code import remove_dead_code
from tmajit.passes.simplify.scores import scores_of


class _Sum(NamedTuple):
    """Each trip's `update` takes in `product`, after the `scalings`, of which the first comes first."""

    update: Op
    product: Value
    scalings: list[Op]


def factor_sums(kernel: Kernel) -> Kernel:
    updates = [x for loop in kernel.find("for") for x in loop.blocks[0].yielded if x.made_by("add", "sub")]
    if not kernel.find("dot") or not any(x.made_by("mul", "div") for y in updates for x in y.source.operands):
        return kernel
    return remove_dead_code(_Factorer(kernel).run())


class _Factorer(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.structure, self.scores = Structure(kernel), scores_of(kernel)
        self.unscaled: dict[Op, tuple[Value, Value]] = {}  # the operands of each update, once it has no factor

    def visit_for(self, op: Op) -> Replacement:
        b, operands, sums = self.b, self.operands(op), {}
        for place, ((_, following), (total, _)) in enumerate(carried(op)):
            if found := self.scaled_sum(op, following, total):
                sums[place], self.unscaled[found.update] = found, (total, found.product)
                operands[3 + place] = b.const(0, total.type)
        results = list(self.copy(op, operands))
        for place, (update, value, scalings) in sums.items():
            b.loc, scaled, initial = update.loc, results[place], self[op.operands[3 + place]]
            for scaling in scalings:
                (scaled,) = self.copy(scaling, [scaled if x is value else self.after(op, x) for x in scaling.operands])
                value = scaling.result
            # With no trips, an infinite factor or a divisor of 0 must leave no NaN.
            has_run = b.apply("lt", *operands[:2])
            everywhere = b.value("broadcast", [has_run], with_dtype(scaled, has_run.dtype))
            results[place] = b.select(everywhere, b.apply(update.name, initial, scaled), initial)
        return results

    def visit(self, op: Op) -> Replacement:
        return self.b.add(*(self[x] for x in self.unscaled[op])) if op in self.unscaled else super().visit(op)

    def scaled_sum(self, loop: Op, following: Value, total: Value) -> _Sum | None:
        users, update = self.structure.users, following.made_by("add", "sub")
        if not update or users[total] != [update] or len(users[following]) > 1:
            return None
        first, second = update.operands
        term = second if first is total else first
        scalings: list[Op] = []
        while len(users[term]) == 1 and (scaling := term.made_by("mul", "div")):
            x, y = scaling.operands
            term, factor = (y, x) if scaling.name == "mul" and y in self.scores else (x, y)
            if not self.structure.is_fixed(factor, loop):
                return None
            scalings.insert(0, scaling)
        # A float8 product keeps its own add, and so gains nothing.
        is_product = term in self.scores and term.made_by("dot") and term.source.operands[0].dtype.bits > 8
        is_added = update.name == "add" or first is total
        return _Sum(update, term, scalings) if scalings and is_product and is_added else None

    def after(self, loop: Op, fixed: Value) -> Value:
        """The value, computed again where the loop has ended."""
        if not self.structure.is_inside(fixed, loop):
            return self[fixed]
        op = fixed.source
        return self.copy(op, [self.after(loop, operand) for operand in op.operands])[op.results.index(fixed)]
