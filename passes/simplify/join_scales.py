"""Makes `dot * row_scale * block_scale` one multiplication an element, by the product of the scales."""

from tmajit.ir.core import Kernel, Op, Value
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.dead_code import remove_dead_code
from tmajit.passes.simplify.scales import Scaling, is_moderate, multiplication, sharing_axes
from tmajit.passes.simplify.scores import loops_of_dots, scores_of


def join_scales(kernel: Kernel) -> Kernel:
    products = (_product(op.result) for loop in loops_of_dots(kernel) for op in loop.walk() if op.name == "mul")
    has_chain = any(product and _product(product.tile) for product in products)
    return remove_dead_code(_Joiner(kernel).run()) if has_chain else kernel


def _product(value: Value) -> Scaling | None:
    found = multiplication(value)
    return None if found and found.op.get("rounded") else found


class _Joiner(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.scores, self.users = scores_of(kernel, with_sums=True), Structure(kernel).users

    def visit_mul(self, op: Op) -> Replacement:
        tile, scales, axes = op.result, list[Value](), set(range(len(op.result.shape)))
        while product := _product(tile):
            axes &= sharing_axes(product.scales)
            if not axes or product.tile not in self.scores:
                break
            tile, scales = product.tile, [product.scales, *scales]
            if len(self.users[tile]) > 1:
                break
        if len(scales) < 2:
            return self.copy(op)
        numbers = [scale.constant for scale in scales if scale.constant is not None]
        if len(numbers) == len(scales) == 2 and all(is_moderate(abs(number)) for number in numbers):
            return self.b.mul(self[tile], numbers[0] * numbers[1])
        return self.b.value("scaled", [self[value] for value in (tile, *scales)], op.result.type)
