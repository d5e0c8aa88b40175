"""Makes `dot * row_scale * block_scale` one multiplication an element, by the product of the scales."""

from tmajit.ir.core import Kernel, Op, Value
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.dead_code import remove_dead_code
from tmajit.passes.simplify.scores import loops_of_dots, scaling, scores_of, sharing_axes


def join_scales(kernel: Kernel) -> Kernel:
    products = (_product(op.result) for loop in loops_of_dots(kernel) for op in loop.walk() if op.name == "mul")
    has_chain = any(product and _product(product[0]) for product in products)
    return remove_dead_code(_Joiner(kernel).run()) if has_chain else kernel


def _product(value: Value) -> tuple[Value, Value] | None:
    """The tile and its scale."""
    found = scaling(value)
    return found[1:] if found and found[0].name == "mul" and not found[0].get("rounded") else None


class _Joiner(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.scores, self.users = scores_of(kernel, with_sums=True), Structure(kernel).users

    def visit_mul(self, op: Op) -> Replacement:
        tile, scales, axes = op.result, list[Value](), set(range(len(op.result.shape)))
        while (product := _product(tile)) and product[0] in self.scores and (axes := axes & sharing_axes(product[1])):
            tile, scales = product[0], [product[1], *scales]
            if len(self.users[tile]) > 1:
                break
        if len(scales) < 2:
            return self.copy(op)
        return self.b.value("scaled", [self[value] for value in (tile, *scales)], op.result.type)
