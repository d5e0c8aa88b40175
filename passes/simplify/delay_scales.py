"""A sum that each trip scales first and last is carried without the last scale, which the next trip applies.

The arithmetic stays as written, but the two scales are then neighbours, and `join_scales` makes them one.
"""

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import float32
from tmajit.passes.analysis.structure import Structure, carried
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.dead_code import remove_dead_code
from tmajit.passes.simplify.scales import scaling
from tmajit.passes.simplify.scores import loops_of_dots


def delay_scales(kernel: Kernel) -> Kernel:
    flows = [(following, total) for loop in loops_of_dots(kernel) for (_, following), (total, _) in carried(loop)]
    flows = [(following, total) for following, total in flows if following.is_tile and scaling(following)]
    if not flows:
        return kernel
    structure = Structure(kernel)
    delayed = {total: found for following, total in flows if (found := _last_scale(following, total, structure))}
    return remove_dead_code(_Delayer(kernel, delayed).run()) if delayed else kernel


def _last_scale(following: Value, total: Value, structure: Structure) -> tuple[Op, Value, Value] | None:
    """The op that applies it, the sum before it, and the scale before it is broadcast."""
    last, users = scaling(following), structure.users[total]
    if not last or total.dtype is not float32 or len(structure.users[following]) > 1:
        return None
    op, unscaled, scales = last
    is_scaled_first = len(users) == 1 and users[0].name in ("mul", "div") and scaling(users[0].result)
    is_summed = unscaled.made_by("dot", "add", "sub") and structure.is_inside(unscaled, structure.owner[total])
    if not (is_scaled_first and is_summed and scales.made_by("broadcast")):
        return None
    return op, unscaled, scales.source.operands[0]


class _Delayer(Rewriter):
    def __init__(self, kernel: Kernel, delayed: dict[Value, tuple[Op, Value, Value]]) -> None:
        super().__init__(kernel)
        self.delayed = delayed

    def visit_for(self, op: Op) -> Replacement:
        b, body = self.b, op.blocks[0]
        # By their place from the end, which is the same among the arguments, the results and what is yielded.
        sums = {at: self.delayed[arg] for at, arg in enumerate(body.args, -len(body.args)) if arg in self.delayed}
        ones = [b.const(1, scale.type) for _, _, scale in sums.values()]

        def scaled(state: list[Value]) -> list[Value]:
            """The values as written, from those that are carried."""
            values, scales = state[: len(state) - len(sums)], state[len(state) - len(sums) :]
            for (place, (last, _, _)), scale in zip(sums.items(), scales, strict=True):
                values[place] = b.apply(last.name, values[place], b.value("broadcast", [scale], values[place].type))
            return values

        with b.inside(Block([Value(value.type) for value in (*body.args, *ones)])) as block:
            yielded = self.inline(body, scaled(block.args))
            for place, (_, unscaled, _) in sums.items():
                yielded[place] = self[unscaled]
            b.op("yield", [*yielded, *(self[scale] for _, _, scale in sums.values())])
        types = [value.type for value in (*op.results, *ones)]
        return scaled(b.op(op.name, [*self.operands(op), *ones], types, [block], **op.attrs).results)

    visit_while = visit_for
