"""Gives the time in which a loop's last wgmma runs to the work that does not need it.

That is arithmetic and loads for the epilogue, such as a bias or the search for a ragged tile's group. Before the loop
or after the wait, they would leave the tensor cores idle. A loop that waits for its wgmma on every trip likewise loads
its scalars while that runs.
"""

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.structure import GLOBAL_READS, Structure
from tmajit.passes.plan.choices import plan_of
from tmajit.passes.rewriter import Rewriter


def fill_shadows(kernel: Kernel) -> Kernel:
    plan = plan_of(kernel)
    if plan.explicit or plan.pingpong or not kernel.find("wgmma"):
        return kernel
    kernel = Rewriter(kernel).run()
    structure = Structure(kernel)
    for wait in kernel.find("wgmma_wait"):
        block = structure.block[wait]
        position = block.ops.index(wait)
        loop = block.ops[position - 1]
        if loop.name == "for" and wait.operands and wait.operands[0].op is loop:
            shadow = _unneeded_scalars(structure, block.ops[:position])
            _move(block, shadow + _independent(structure, block.ops[position:], tiles=True), after=loop)
    for loop in kernel.find("for"):
        products = [op for op in loop.walk() if op.name == "wgmma"]
        if not loop.get("parallel") and len(products) == 1 and products[0] in loop.blocks[0].ops:
            _load_scalars_during(structure, loop.blocks[0], products[0])
    return kernel


def _load_scalars_during(structure: Structure, block: Block, product: Op) -> None:
    is_awaited = any(user.name == "wgmma_wait" for user in structure.users[product.result])
    if is_awaited and any(op.name == "load" and not op.result.is_tile for op in block.ops):
        after = block.ops.index(product) + 1
        shadow = _unneeded_scalars(structure, block.ops[:after])
        shadow += _independent(structure, block.ops[after:], tiles=False)
        _move(block, shadow, after=product)


def _inputs(op: Op) -> set[Value]:
    return {value for inner in op.walk() for value in inner.operands}


def _is_movable(structure: Structure, op: Op) -> bool:
    return op.name != "yield" and all(
        structure.is_read_only(inner) if inner.name in GLOBAL_READS else OPS[inner.name].pure for inner in op.walk()
    )


def _unneeded_scalars(structure: Structure, ops: list[Op]) -> list[Op]:
    """Those that can wait until the rest of these ops have run."""
    needed: set[Value] = set()
    found: list[Op] = []
    for op in reversed(ops):
        if _is_movable(structure, op) and not any(value in needed or value.is_tile for value in op.results):
            found.insert(0, op)
        else:
            needed |= _inputs(op)
    return found


def _independent(structure: Structure, ops: list[Op], tiles: bool) -> list[Op]:
    """Those that can run before the rest of these ops."""
    later: set[Value] = set()
    found = []
    for op in ops:
        if any(OPS[inner.name].writes for inner in op.walk()):
            break  # what follows is cut into chunks to save registers
        is_wanted = tiles or not any(value.is_tile for value in op.results)
        if is_wanted and _is_movable(structure, op) and later.isdisjoint(_inputs(op)):
            found.append(op)
        else:
            later.update(op.results)
    return found


def _move(block: Block, ops: list[Op], after: Op) -> None:
    moved = set(ops)
    rest = [op for op in block.ops if op not in moved]
    position = rest.index(after) + 1
    block.ops = rest[:position] + ops + rest[position:]
