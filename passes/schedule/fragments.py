"""Cuts each `mma` into steps of one instruction's depth, and loads each step's fragments while the step before runs.

A loop that only sums products keeps its last step for the next trip. That step then runs while the new trip waits for
its operands and loads its first fragments.
"""

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.hardware.atoms import depth_of
from tmajit.ir.layouts import operand_fragment, with_axis
from tmajit.ir.types import Tile
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.layout.registers import registers
from tmajit.passes.rewriter import Replacement, Rewriter

_MOST_REGISTERS = 200  # for the sum and two steps' fragments


def fragments(kernel: Kernel) -> Kernel:
    return _Cutter(kernel).run() if kernel.find("mma") else kernel


class _Cutter(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.structure = Structure(kernel)
        self.put_off: dict[Op, list[Value]] = {}  # the fragments of a dot's last step

    def fragment_types(self, op: Op) -> list[Tile]:
        depth, total = depth_of(op.operands[0].dtype), op.result.layout
        return [
            Tile(with_axis(x.shape, 1 - position, depth), x.dtype, operand_fragment(total, position, x.dtype.bits))
            for position, x in enumerate(op.operands[:2])
        ]

    def fragments_at(self, op: Op, k: int) -> list[Value]:
        found = []
        for position, (operand, type_) in enumerate(zip(op.operands, self.fragment_types(op), strict=False)):
            start = with_axis((0, 0), 1 - position, k)
            if operand.is_tile:
                found.append(self.b.value("slice", [self[operand]], type_, start=start, step=(1, 1)))
            else:
                found.append(self.b.value("fragment_load", [self[operand]], type_, start=start, position=position))
        return found

    def visit_mma(self, op: Op) -> Value:
        total, held = self[op.operands[2]], self.put_off.get(op)
        for k in range(0, op.operands[0].shape[1], self.fragment_types(op)[0].shape[1]):
            following = self.fragments_at(op, k)
            if held:
                (total,) = self.copy(op, [*held, total])
            held = following
        assert held
        if op in self.put_off:
            self.put_off[op] = held
            return total
        return self.copy(op, [*held, total])[0]

    def lone_sum(self, loop: Op) -> Op | None:
        """The loop's one dot, if it adds to a sum that starts at zero and that nothing else in the loop sees."""
        body, users = loop.blocks[0], self.structure.users
        dots = [op for op in body.walk() if op.name == "mma"]
        if len(dots) != 1 or dots[0] not in body.ops or (total := dots[0].operands[2]) not in body.args[1:]:
            return None
        dot, position = dots[0], body.args.index(total) - 1
        is_own = users[total] == [dot] and users[dot.result] == [body.ops[-1]] and body.yielded[position] is dot.result
        needed = registers(total) + 2 * sum(registers(Value(type_)) for type_ in self.fragment_types(dot))
        return dot if is_own and loop.operands[3 + position].constant == 0 and needed <= _MOST_REGISTERS else None

    def visit_for(self, op: Op) -> Replacement:
        if not (dot := self.lone_sum(op)):
            return self.copy(op)
        b, body, types = self.b, op.blocks[0], self.fragment_types(dot)
        operands = self.operands(op) + [b.const(0, type_) for type_ in types]  # so the first trip adds nothing
        with b.inside(Block([Value(type_) for type_ in (*(arg.type for arg in body.args), *types)])) as block:
            self.put_off[dot] = block.args[-2:]
            b.op("yield", self.inline(body, block.args[:-2]) + self.put_off[dot])
        *results, left, right = b.op("for", operands, [x.type for x in operands[3:]], [block], **op.attrs).results
        position = body.yielded.index(dot.result)
        (results[position],) = self.copy(dot, [left, right, results[position]])
        return results
