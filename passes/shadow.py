"""Gives the time in which a loop's last wgmma runs to the work that does not need it.

That is arithmetic and loads for the epilogue, such as a bias or the search for a ragged tile's group. Before the loop
or after the wait, they would leave the tensor cores idle.
"""

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.ops import OPS
from tmajit.passes.plan import plan_of
from tmajit.passes.rewrite import Rewriter
from tmajit.passes.structure import GLOBAL_READS, Structure


def fill_shadows(kernel: Kernel) -> Kernel:
    plan = plan_of(kernel)
    if plan.explicit or plan.pingpong or not kernel.find("wgmma"):
        return kernel
    kernel = Rewriter(kernel).run()
    structure = Structure(kernel)
    for wait in kernel.find("wgmma_wait"):
        block = structure.block[wait]
        loop = block.ops[block.ops.index(wait) - 1]
        if loop.name == "for" and wait.operands and wait.operands[0].op is loop:
            _fill(structure, block, wait)
    return kernel


def _inputs(op: Op) -> set[Value]:
    return {value for inner in op.walk() for value in inner.operands}


def _fill(structure: Structure, block: Block, wait: Op) -> None:
    def is_movable(op: Op) -> bool:
        return op.name != "yield" and all(
            structure.is_read_only(inner) if inner.name in GLOBAL_READS else OPS[inner.name].pure for inner in op.walk()
        )

    position = block.ops.index(wait)
    needed: set[Value] = set()
    shadow: list[Op] = []
    for op in reversed(block.ops[:position]):
        if is_movable(op) and needed.isdisjoint(op.results) and not any(value.is_tile for value in op.results):
            shadow.insert(0, op)
        else:
            needed |= _inputs(op)

    later: set[Value] = set()
    for op in block.ops[position:]:
        if any(OPS[inner.name].writes for inner in op.walk()):
            break  # what follows is cut into chunks to save registers
        if is_movable(op) and later.isdisjoint(_inputs(op)):
            shadow.append(op)
        else:
            later.update(op.results)

    moved = set(shadow)
    rest = [op for op in block.ops if op not in moved]
    block.ops = rest[: rest.index(wait)] + shadow + rest[rest.index(wait) :]
