"""An operand of a dot that is the same in every trip is loaded and computed once, before the loop."""

import math

from tmajit.ir.core import Kernel, Op
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.choices import target_of
from tmajit.passes.rewriter import Replacement, Rewriter

_SHARE = 3  # such operands may hold a third of shared memory; more of them are better off taking turns in a ring


def hoist_operands(kernel: Kernel) -> Kernel:
    if not (kernel.find("dot") and kernel.find("for")):
        return kernel
    structure, room = Structure(kernel), target_of(kernel).shared_bytes // _SHARE
    hoisted = {loop: _fixed_ops(loop, structure, room) for loop in kernel.find("for") if not loop.attrs}
    return _Hoister(kernel, hoisted).run() if any(hoisted.values()) else kernel


def _fixed_ops(loop: Op, structure: Structure, room: int) -> list[Op]:
    body = loop.blocks[0].ops
    operands = {x for op in body if op.name == "dot" for x in op.operands[:2] if structure.is_inside(x, loop)}
    fixed = {x for x in operands if structure.is_fixed(x, loop)}
    needed = structure.slice(values=fixed).ops
    ops = [op for op in body if op in needed and op.results and structure.is_fixed(op.results[0], loop)]
    loads = [op.result for op in ops if op.name == "load"]
    fits = all(sum(math.prod(x.shape) * x.dtype.itemsize for x in tiles) <= room for tiles in (fixed, loads))
    return ops if loads and fits else []


class _Hoister(Rewriter):
    def __init__(self, kernel: Kernel, hoisted: dict[Op, list[Op]]) -> None:
        super().__init__(kernel)
        self.hoisted, self.done = hoisted, set[Op]()

    def visit(self, op: Op) -> Replacement:
        if op in self.done:
            return None
        self.emit_all(self.hoisted.get(op, ()))
        self.done.update(self.hoisted.get(op, ()))
        return self.copy(op)
