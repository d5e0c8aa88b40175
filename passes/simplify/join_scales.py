"""Makes `dot * row_scale * block_scale` one multiplication an element, by the product of the scales."""

from tmajit.ir.core import Kernel, Op, Value
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.scores import scores_of


def join_scales(kernel: Kernel) -> Kernel:
    scores = scores_of(kernel)
    return _Joiner(kernel, scores).run() if any(value.made_by("mul") for value in scores) else kernel


class _Joiner(Rewriter):
    def __init__(self, kernel: Kernel, scores: set[Value]) -> None:
        super().__init__(kernel)
        self.scores, self.users = scores, Structure(kernel).users

    def factors(self, product: Value) -> tuple[Value, Value] | None:
        """The scores and their scale."""
        op = product.made_by("mul")
        if op is None or op.get("rounded"):
            return None
        orders = ((x, y) for x, y in (op.operands, op.operands[::-1]))
        return next(((x, y) for x, y in orders if x in self.scores and _sharing_axes(y)), None)

    def visit_mul(self, op: Op) -> Replacement:
        outer = self.factors(op.result)
        inner = outer and len(self.users[outer[0]]) == 1 and self.factors(outer[0])
        if not (outer and inner and _sharing_axes(inner[1]) & _sharing_axes(outer[1])):
            return self.copy(op)
        return self.b.value("scaled_twice", [self[value] for value in (*inner, outer[1])], op.result.type)


def _sharing_axes(scale: Value) -> set[int]:
    """Along which all elements are the same."""
    if not scale.made_by("broadcast", "const"):
        return set()
    source = scale.source.operands[0].shape if scale.source.operands else ()
    padded = (1,) * (len(scale.shape) - len(source)) + source
    return {axis for axis, (few, many) in enumerate(zip(padded, scale.shape, strict=True)) if few < many}
