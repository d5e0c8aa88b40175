"""Marks the wgmmas whose register operand must be copied afresh each time, for ptxas before 13.3 miscompiles them.

It may hand the registers of an operand that is needed again, as on the next trip, to another wgmma. It may also drop
the copy that protects a carried operand while the wgmma is in flight. The driver holds its own ptxas, of any age.

Also marks those whose accumulator must be copied first. LLVM may put that copy among the instructions of the dot, and
ptxas then serialises every wgmma.

And marks the float64 `mma`s that must use the small instruction. Hopper's large one gives wrong sums where ptxas leaves
out the wait between two that follow each other closely across a loop's back edge, and where it folds a choice between
a sum and zero into the instruction.
"""

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.dtypes import float64
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.structure import Structure, carried
from tmajit.passes.layout.registers import elements
from tmajit.passes.rewriter import Rewriter

_RENAMINGS = ("slice", "concat", "reshape", "transpose", "bitcast")
_LEAST_SUMS = 16  # of a thread, which makes four instructions


def protect_operands(kernel: Kernel) -> Kernel:
    if not any(op.name == "wgmma" or op.result.dtype is float64 for op in kernel.find("wgmma", "mma")):
        return kernel
    kernel = Rewriter(kernel).run()
    structure = Structure(kernel)
    for op in kernel.find("mma"):
        if op.result.dtype is float64 and not _is_long_plain_sum(op, structure):
            op.attrs["small"] = True
    for op in kernel.find("wgmma"):
        if op.operands[0].is_tile and _outlives(op, structure):
            op.attrs["refresh"] = True
        if _is_displaced(op, structure):
            op.attrs["detach"] = True
    return kernel


def _is_long_plain_sum(step: Op, structure: Structure) -> bool:
    """Whether a warp has many instructions for it, and adds to what earlier steps left, in a loop or before it."""
    total = step.operands[2]
    sources = structure.inflows.get(total, [total]) if not total.made_by("if") else []
    are_steps = [bool(x.made_by("mma")) for x in sources if x.constant is None]
    return bool(are_steps) and all(are_steps) and elements(step.result) >= _LEAST_SUMS


def _is_displaced(product: Op, structure: Structure) -> bool:
    """Whether it adds to a carried tile whose next value comes from another accumulator."""
    loops, accumulator = structure.loops_around(product), _before_renaming(product.operands[2])
    if not loops or accumulator not in loops[0].blocks[0].args:
        return False
    body = loops[0].blocks[0]
    start = following = _before_renaming(body.yielded[body.args.index(accumulator) - len(body.args)])
    while op := start.made_by("wgmma", "wgmma_wait"):
        start = _before_renaming(op.operands[2 if op.name == "wgmma" else op.results.index(start)])
    return start is not following and start.constant is not None


def _before_renaming(value: Value) -> Value:
    while value.made_by(*_RENAMINGS) and len(value.source.operands) == 1:
        value = value.source.operands[0]
    return value


def _outlives(product: Op, structure: Structure) -> bool:
    """Whether the operand's registers may matter beyond this one run of the wgmma."""
    source = operand = product.operands[0]
    while len(structure.users[source]) == 1 and source.made_by(*_RENAMINGS):
        source = source.source.operands[0]
    if len(structure.users[source]) > 1:
        return True
    loops = structure.loops_around(product)
    return bool(loops) and operand not in _fresh(loops[0]) and not _is_handed_over(operand, loops[0])


def _fresh(loop: Op) -> set[Value]:
    """The values whose every register is written on each trip, by an instruction that cannot leave the loop."""
    fresh: set[Value] = set()
    from_last_trip = {arg for arg in loop.blocks[0].args if arg.is_tile}  # the index may cancel, as in a mask

    def visit(op: Op) -> None:
        for inner in (inner for block in op.blocks for inner in block.ops):
            visit(inner)
        fresh.update(receivers[-1] for sources, receivers in carried(op) if fresh.issuperset(sources))
        varies = [value in fresh or value in from_last_trip for value in op.operands]
        if op.name in _RENAMINGS:
            is_fresh = fresh.issuperset(op.operands)
            from_last_trip.update(op.results if all(varies) else ())
        elif op.name == "select":
            is_fresh = varies[0] or all(varies[1:])
        elif OPS[op.name].elementwise or op.name in ("broadcast", "partial_reduce"):
            is_fresh = any(varies)
        else:
            is_fresh = op.name in ("shared_load", "skewed_load", "shared_lookup", "wgmma_wait")
        if is_fresh:
            fresh.update(op.results)

    visit(loop)
    return fresh


def _is_handed_over(operand: Value, loop: Op) -> bool:
    """Whether the trip before made it last of all, when nothing was in flight, as a rotated loop does."""
    body, operand = loop.blocks[0], _before_renaming(operand)
    if loop.name != "for" or operand not in body.args[1:]:
        return False
    cast = body.yielded[body.args.index(operand) - 1].made_by("cast", "halves")
    if cast is None or cast not in body.ops or cast.result not in _fresh(loop):
        return False
    before, after = body.ops[: body.ops.index(cast)], body.ops[body.ops.index(cast) :]
    waits = [op for op in before if op.name in ("wgmma", "wgmma_wait")]
    is_idle = bool(waits) and waits[-1].get("pending") == 0
    return is_idle and not any(inner.name == "wgmma" for op in after for inner in op.walk())
