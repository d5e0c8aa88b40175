"""Cuts each `mma` into steps of one instruction's depth, and loads each step's fragments while the step before runs.

A loop that only sums products keeps its last step for the next trip. That step then runs while the new trip waits for
its operands and loads its first fragments.
"""

from typing import NamedTuple

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.hardware.atoms import depth_of, scaling_of
from tmajit.ir.layouts import SCALES_PER_WORD, operand_fragment, scale_fragment, with_axis
from tmajit.ir.types import Tile
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.layout.registers import registers
from tmajit.passes.rewriter import Replacement, Rewriter

_MOST_REGISTERS = 200  # for the sum and two steps' fragments


class _Step(NamedTuple):
    fragments: list[Value]  # of the operands, and then of any scales
    first_scale: int | None = None


def fragments(kernel: Kernel) -> Kernel:
    return _Cutter(kernel).run() if kernel.find("mma") else kernel


class _Cutter(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.structure = Structure(kernel)
        self.put_off: dict[Op, _Step] = {}  # a dot's last step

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

    def depths(self, op: Op) -> range:
        return range(0, op.operands[0].shape[1], depth_of(op.operands[0].dtype))

    def scales_at(self, op: Op, k: int) -> tuple[list[Tile], int, int | None]:
        """The types of the words that hold a step's scales, their first column, and where in them the step starts."""
        a, b, _, *scales = op.operands
        if not scales:
            return [], 0, None
        scaling = scaling_of(a.dtype, b.dtype, scales[0].dtype)
        assert scaling
        word, first = divmod(k // scaling.span, SCALES_PER_WORD)
        column = word * SCALES_PER_WORD
        width = min(SCALES_PER_WORD, scales[0].shape[1] - column)
        types = [
            Tile((x.shape[0], width), x.dtype, scale_fragment(op.result.layout, at)) for at, x in enumerate(scales)
        ]
        return types, column, first

    def last_types(self, op: Op) -> tuple[list[Tile], int | None]:
        """Those of the last step's fragments, and its first scale."""
        scales, _, first = self.scales_at(op, self.depths(op)[-1])
        return self.fragment_types(op) + scales, first

    def multiply(self, op: Op, step: _Step, total: Value) -> Value:
        left, right, *scales = step.fragments
        return self.copy(op, [left, right, total, *scales], first_scale=step.first_scale)[0]

    def visit_mma(self, op: Op) -> Value:
        total, held = self[op.operands[2]], self.put_off.get(op)
        words: list[Value] = []
        for k in self.depths(op):
            types, column, first = self.scales_at(op, k)
            if first == 0:
                buffers = zip(op.operands[3:], types, strict=True)
                words = [self.b.value("shared_load", [self[x]], type_, start=(0, column)) for x, type_ in buffers]
            following = _Step(self.fragments_at(op, k) + words, first)
            if held:
                total = self.multiply(op, held, total)
            held = following
        assert held
        if op in self.put_off:
            self.put_off[op] = held
            return total
        return self.multiply(op, held, total)

    def lone_sum(self, loop: Op) -> Op | None:
        """The loop's one dot, if it adds to a sum that starts at zero and that nothing else in the loop sees."""
        body, users = loop.blocks[0], self.structure.users
        dots = [op for op in body.walk() if op.name == "mma"]
        if len(dots) != 1 or dots[0] not in body.ops or (total := dots[0].operands[2]) not in body.args[1:]:
            return None
        dot, position = dots[0], body.args.index(total) - 1
        is_own = users[total] == [dot] and users[dot.result] == [body.ops[-1]] and body.yielded[position] is dot.result
        needed = registers(total) + 2 * sum(registers(Value(type_)) for type_ in self.last_types(dot)[0])
        return dot if is_own and loop.operands[3 + position].constant == 0 and needed <= _MOST_REGISTERS else None

    def visit_for(self, op: Op) -> Replacement:
        if not (dot := self.lone_sum(op)):
            return self.copy(op)
        b, body, (types, first_scale) = self.b, op.blocks[0], self.last_types(dot)
        # With operands of zero and scales of one, the first trip adds nothing.
        operands = self.operands(op) + [b.const(int(place >= 2), type_) for place, type_ in enumerate(types)]
        with b.inside(Block([Value(type_) for type_ in (*(arg.type for arg in body.args), *types)])) as block:
            self.put_off[dot] = _Step(block.args[-len(types) :], first_scale)
            b.op("yield", self.inline(body, block.args[: -len(types)]) + self.put_off[dot].fragments)
        carried = b.op("for", operands, [x.type for x in operands[3:]], [block], **op.attrs).results
        results, last = carried[: -len(types)], _Step(carried[-len(types) :], first_scale)
        position = body.yielded.index(dot.result)
        results[position] = self.multiply(dot, last, results[position])
        return results
