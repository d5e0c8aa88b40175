"""The tiles that a loop computes, element by element, from a result of the tensor cores."""

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.dtypes import float32
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.structure import Structure, carried
from tmajit.passes.choices import target_of, uses_tensor_cores


def loops_of_dots(kernel: Kernel) -> list[Op]:
    return [loop for loop in kernel.find("for", "while") if any(op.name == "dot" for op in loop.walk())]


def scores_of(kernel: Kernel, with_sums: bool = False) -> set[Value]:
    """Arithmetic on them competes with the dots for time, and their last bits are the hardware's choice.

    `with_sums` adds those that the loop carries to its next trip, and what that computes from them.
    """
    scores = {dot.result for dot in kernel.find("dot") if uses_tensor_cores(dot, target_of(kernel))}
    if not scores:
        return scores
    structure = Structure(kernel)
    ops = list(kernel.walk())
    for op in ops + ops if with_sums else ops:  # the second time round stands for the next trip
        flows = carried(parent) if op.name == "yield" and (parent := structure.parent[op]) else []
        if OPS[op.name].elementwise or op.name == "transpose":
            flows = [(op.operands, op.results)]
        for sources, receivers in flows:
            if not scores.isdisjoint(sources):
                scores.update(receivers if with_sums else receivers[-1:])
    repeated = (x for x in scores if not x.op or any(loop.name != "tiles" for loop in structure.loops_around(x.op)))
    return {value for value in repeated if value.dtype is float32}
