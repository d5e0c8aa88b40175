"""The tiles that a loop computes, element by element, from a result of the tensor cores."""

from tmajit.ir.core import Kernel, Value
from tmajit.ir.dtypes import float32
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.structure import Structure, carried
from tmajit.passes.choices import target_of, uses_tensor_cores


def scores_of(kernel: Kernel) -> set[Value]:
    """Arithmetic on them competes with the dots for time, and their last bits are the hardware's choice."""
    scores = {dot.result for dot in kernel.find("dot") if uses_tensor_cores(dot, target_of(kernel))}
    if not scores:
        return scores
    structure = Structure(kernel)
    for op in kernel.walk():
        flows = carried(parent) if op.name == "yield" and (parent := structure.parent[op]) else []
        if OPS[op.name].elementwise or op.name == "transpose":
            flows = [(op.operands, op.results)]
        scores.update(receivers[-1] for sources, receivers in flows if not scores.isdisjoint(sources))
    repeated = (x for x in scores if any(loop.name != "tiles" for loop in structure.loops_around(x.source)))
    return {value for value in repeated if value.dtype is float32}
