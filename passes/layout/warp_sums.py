"""Lets each warp keep its own part of a running sum, so that the warps meet once, after a loop of dots.

Such is a bias's gradient beside its weight's: a sum over rows, which lie in different warps.
"""

from typing import NamedTuple

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.passes.analysis.structure import Structure, carried
from tmajit.passes.layout.lane_sums import DOTS
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.dead_code import remove_dead_code


class _Sum(NamedTuple):
    """Each trip's `update` takes in what the `meeting` makes of the warps' `parts`."""

    parts: Value
    meeting: list[Op]
    update: Op


def warp_sums(kernel: Kernel) -> Kernel:
    has_meeting = any(op.operands[0].made_by("shared_load") for op in kernel.find("partial_reduce"))
    if not (has_meeting and kernel.find(*DOTS)):
        return kernel
    structure = Structure(kernel)
    loops = [loop for loop in kernel.find("for", "while") if any(op.name in DOTS for op in loop.walk())]
    sums = {
        total: found
        for loop in loops
        for (initial, following), (total, _) in carried(loop)
        if initial.constant == 0 and (found := _sum_of_warps(following, total, structure))
    }
    return remove_dead_code(_WarpSums(kernel, sums).run()) if sums else kernel


def _sum_of_warps(following: Value, total: Value, structure: Structure) -> _Sum | None:
    users, update = structure.users, following.made_by("add")
    if not update or users[total] != [update] or len(users[following]) > 1:
        return None
    (term,) = (operand for operand in update.operands if operand is not total)
    meeting: list[Op] = []
    while len(users[term]) == 1 and (op := term.made_by("reshape", "partial_reduce", "shared_load")):
        term, meeting = op.operands[0], [op, *meeting]
    steps = [(op.name, op.get("op")) for op in meeting if op.name != "reshape"]
    if steps != [("shared_load", None), ("partial_reduce", "add")] or not term.made_by("shared"):
        return None
    store, *others = users[term]
    is_in_trip = all(structure.parent[op] is structure.owner[total] for op in (store, *meeting, update))
    is_plain = store.name == "shared_store" and others == meeting[:1] and store.operands[1].made_by("partial_reduce")
    return _Sum(store.operands[1], [store, *meeting], update) if is_in_trip and is_plain else None


class _WarpSums(Rewriter):
    def __init__(self, kernel: Kernel, sums: dict[Value, _Sum]) -> None:
        super().__init__(kernel)
        self.sums = sums
        self.moved = {op for each in sums.values() for op in (*each.meeting, each.update)}

    def visit_for(self, op: Op) -> Replacement:
        b, body, operands = self.b, op.blocks[0], self.operands(op)
        # By their place from the end, which is the same among the operands, the arguments and the results.
        sums = {at: self.sums[arg] for at, arg in enumerate(body.args, -len(body.args)) if arg in self.sums}
        types = [arg.type for arg in body.args]
        for at, each in sums.items():
            types[at], operands[at] = each.parts.type, b.const(0, each.parts.type)
        with b.inside(Block(list(map(Value, types)))) as block:
            self.bind(body.args, block.args)
            self.emit_all([inner for inner in body.ops[:-1] if inner not in self.moved])
            for at, each in sums.items():
                self.values[each.update.result] = b.add(block.args[at], self[each.parts])
            self.emit(body.ops[-1])
        results = list(b.op(op.name, operands, types[len(types) - len(op.results) :], [block], **op.attrs).results)
        for at, (parts, meeting, _) in sums.items():
            self.values[parts] = results[at]
            self.emit_all(meeting)
            results[at] = self[meeting[-1].result]
        return results

    visit_while = visit_for
