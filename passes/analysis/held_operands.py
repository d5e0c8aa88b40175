"""The computed left operands that would take many registers through a whole loop of dots."""

import math

from tmajit.ir.core import Kernel, Op
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.analysis.views import view_of

_FEW_BYTES = 64  # of each thread


def dots_with_held_operands(kernel: Kernel, structure: Structure, threads: int) -> list[Op]:
    """Such as scaled queries. They are copied for each use too, which leaves no registers to overlap the other dots."""
    found = []
    for dot in kernel.find("dot"):
        left, loops = dot.operands[0], structure.loops_around(dot)
        maker = view_of(left).source.op
        if not loops or not maker or maker.name in ("load", "gather") or loops[0] in structure.ancestors(maker):
            continue
        has_others = any(op.name == "dot" and op is not dot for op in loops[0].walk())
        if has_others and math.prod(left.shape) * left.dtype.itemsize > _FEW_BYTES * threads:
            found.append(dot)
    return found
