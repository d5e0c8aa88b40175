"""A loop of dots whose sum is only added to an earlier one goes on from that, if no thread could hold both."""

import math

from tmajit.ir.core import Kernel, Op, Value
from tmajit.passes.analysis.structure import Structure, carried
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.accumulate import keeps_add
from tmajit.passes.simplify.dead_code import remove_dead_code

_MOST_TWICE = 128 * 192  # elements of a sum of which the registers hold two; the user may want two for their accuracy


def chain_sums(kernel: Kernel) -> Kernel:
    large = [op for op in kernel.find("add") if math.prod(op.result.shape) > _MOST_TWICE]
    adds = [op for op in large if any(operand.made_by("for", "while") for operand in op.operands)]
    if not adds or kernel.attrs.get("promises_bits"):  # the tiles may follow the batch
        return kernel
    structure = Structure(kernel)
    starts = {
        part: total
        for add in adds
        for total, part in (add.operands, add.operands[::-1])
        if _is_sum_of_dots(part, add, structure) and _is_earlier_sum(total, part.source, structure)
    }
    return remove_dead_code(_Chainer(kernel, starts).run()) if starts else kernel


def _is_sum_of_dots(part: Value, add: Op, structure: Structure) -> bool:
    loop = part.made_by("for", "while")
    if not loop or structure.users[part] != [add] or structure.block[loop] is not structure.block[add]:
        return False
    (initial, value), (arg, _) = carried(loop)[loop.results.index(part)]
    while len(structure.users[value]) == 1 and (dot := value.made_by("dot")) and not keeps_add(dot):
        value = dot.operands[2]
    return initial.constant == 0 and value is arg and len(structure.users[arg]) == 1


def _is_earlier_sum(total: Value, loop: Op, structure: Structure) -> bool:
    maker = total.made_by("for", "while", "dot", "add")
    return total.op is None or bool(maker and structure.position[maker] < structure.position[loop])


class _Chainer(Rewriter):
    def __init__(self, kernel: Kernel, starts: dict[Value, Value]) -> None:
        super().__init__(kernel)
        self.starts = starts

    def visit_for(self, op: Op) -> Replacement:
        operands = self.operands(op)
        for place, result in enumerate(op.results, -len(op.results)):
            if result in self.starts:
                operands[place] = self[self.starts[result]]
        return self.copy(op, operands)

    visit_while = visit_for

    def visit_add(self, op: Op) -> Replacement:
        return next((self[part] for part in op.operands if part in self.starts), None) or self.copy(op)
