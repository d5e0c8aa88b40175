"""The loads that a kernel's dots wait for."""

import math

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.structure import Structure

_SMALL_BITS = 8192  # outside the dot's loop, a smaller tile that is not its very operand is not worth a ring


def operand_loads(kernel: Kernel, structure: Structure) -> list[Op]:
    """Those of the dots' operands and scales, and of the tiles that these are computed from."""
    found: set[Op] = set()
    for dot in kernel.find("dot"):
        pending = [(operand, True) for operand in dot.operands[:2] + dot.operands[3:]]
        seen: set[Value] = set()
        while pending:
            value, is_direct = pending.pop()
            if not value.is_tile or value in seen or not (op := value.op):
                continue
            seen.add(value)
            if op.name in ("load", "gather"):
                is_large = math.prod(value.shape) * value.dtype.bits >= _SMALL_BITS
                if is_direct or is_large or _repeats_with(structure, op, dot):
                    found.add(op)
            elif OPS[op.name].pure and not op.blocks and op.name != "dot":
                pending += [(x, is_direct and op.name in ("transpose", "slice", "concat")) for x in op.operands]
    return sorted(found, key=structure.position.__getitem__)


def other_loads(kernel: Kernel, structure: Structure) -> list[Op]:
    """The rest of those that a loop of dots makes on every trip. A trip is too short to hide a load from memory."""
    operands, dots = set(operand_loads(kernel, structure)), kernel.find("dot")
    loads = [op for op in kernel.find("load") if op.result.is_tile and op not in operands]
    return [load for load in loads if any(_repeats_with(structure, load, dot) for dot in dots)]


def _repeats_with(structure: Structure, load: Op, dot: Op) -> bool:
    loops = [loop for loop in structure.loops_around(load)[:1] if loop.name != "tiles" and not loop.get("parallel")]
    return bool(loops) and loops[0] in structure.ancestors(dot)
