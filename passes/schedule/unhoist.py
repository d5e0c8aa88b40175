"""Marks the loops in which what follows from a thread's number is computed afresh, for want of registers to keep it.

Such are a tile's addresses, and tiles that are made of `arange`. LLVM hoists them out of every loop, and ptxas then
spills them. An outer loop hardly notices the few instructions, but an inner one is marked only if it is sure to spill.
"""

from collections import defaultdict

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.structure import GLOBAL_READS, GLOBAL_WRITES, LOOPS
from tmajit.passes.choices import COMPUTE, consumer_registers, plan_of, target_of
from tmajit.passes.layout.registers import registers
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.schedule.overlap import SPARE_REGISTERS
from tmajit.passes.schedule.tasks import outer_operands

_RENAMINGS = ("broadcast", "reshape", "transpose", "slice", "concat")
_NOTABLE = 12  # registers
_SWIZZLED_ADDRESSES = 8  # of a thread in a buffer, or half as many if it moves whole matrices
_CURSOR = 2  # registers, for a slot and a phase
_GLOBAL_ADDRESS = 3  # registers, with the index that is compared to the edge


def unhoist(kernel: Kernel) -> Kernel:
    role, plan = next((op for op in kernel.find("role") if op["name"] == COMPUTE), None), plan_of(kernel)
    if role is None or plan.explicit:
        return kernel
    census = _Census(role)
    hoisted = {loop: sum(each.values()) for loop, each in census.hoisted.items() if loop is not role}
    inner = [loop for loop in hoisted if not loop.get("parallel")]
    in_all, in_inner = sum(hoisted.values()), sum(hoisted[loop] for loop in inner)
    if max(in_inner, in_all - in_inner) < _NOTABLE:
        return kernel
    room = (role.get("registers") or consumer_registers(plan.consumers)) - census.peak(role.blocks[0], set())
    if not target_of(kernel).accumulates_in_registers:  # where a thread issues the dots, few scalars stay uniform
        room -= SPARE_REGISTERS + _CURSOR * len(kernel.find("channel"))
    if in_inner >= _NOTABLE and in_inner > room:
        return _Marker(kernel, set(hoisted)).run()
    if in_all - in_inner >= _NOTABLE and in_all + SPARE_REGISTERS > room:
        return _Marker(kernel, set(hoisted).difference(inner)).run()
    return kernel


class _Census:
    """Of a role's registers."""

    def __init__(self, role: Op) -> None:
        self.cheap: set[Value] = set()  # tiles that are made of indices and scalars, and used up at once
        self.constants: set[Value] = set()  # those of them that all threads have alike
        self.fixed: set[Value] = set()  # those that are made of indices and constants, and so the same in every trip
        self.hoisted: dict[Op, dict[object, int]] = defaultdict(dict)  # by the innermost loop, and by what they hold
        self.scan(role, role)

    def scan(self, parent: Op, loop: Op) -> None:
        for op in (op for block in parent.blocks for op in block.ops):
            if op.blocks:
                self.scan(op, op if op.name in LOOPS else loop)
            elif tiles := [value for value in (*op.results, *op.operands) if value.is_tile]:
                self.classify(op)
                self.hoisted[loop] |= self.addresses(op, tiles[0], loop) | self.tables(op)

    def classify(self, op: Op) -> None:
        is_plain = OPS[op.name].elementwise or op.name in (*_RENAMINGS, "const", "arange", "undefined")
        if is_plain and self.cheap.issuperset(x for x in op.operands if x.is_tile):
            self.cheap.add(op.result)
            if self.constants.issuperset(op.operands) and op.name != "arange":
                self.constants.add(op.result)
            elif all(x in self.fixed or x in self.constants for x in op.operands):
                self.fixed.add(op.result)

    @staticmethod
    def addresses(op: Op, tile: Value, loop: Op) -> dict[object, int]:
        """Those in global memory move with each trip of a parallel loop. Like buffers share theirs."""
        if op.name in (*GLOBAL_READS, *GLOBAL_WRITES) and not loop.get("parallel"):
            return {op: _GLOBAL_ADDRESS * registers(tile) // op.get("vector", 1)}
        if op.name not in ("shared_load", "shared_store"):
            return {}
        panels = op.operands[0].shared.layout
        most = _SWIZZLED_ADDRESSES // (1 + (tile.dtype.bits == 16)) if panels.swizzle else 1
        return {(panels, tile.dtype.bits, tile.layout): min(registers(tile), most)}

    def tables(self, op: Op) -> dict[object, int]:
        """The fixed floats that an op takes. Indices are left out, as `masks` makes constants of most."""
        taken = [] if self.fixed.intersection(op.results) else [x for x in op.operands if x in self.fixed]
        return {x: registers(x) for x in map(_unbroadcast, taken) if x.dtype.is_float}

    def peak(self, block: Block, later: set[Value], is_repeated: bool = False) -> int:
        """The most that tiles take in a block's inner loops, with those that are needed after it."""
        live, most = set(later), 0
        for op in reversed(block.ops):
            live.difference_update(op.results)
            inside = self.tiles([x for inner in op.blocks for x in outer_operands(inner.ops) if x not in inner.args])
            is_loop = op.name in LOOPS and not op.get("parallel")
            peaks = [
                self.peak(inner, live | inside if is_loop else live, is_repeated or is_loop) for inner in op.blocks
            ]
            live |= inside | self.tiles(op.operands)
            most = max(most, sum(registers(_unbroadcast(tile)) for tile in live) * is_repeated, *peaks)
        return most

    def tiles(self, values: list[Value]) -> set[Value]:
        return {value for value in values if value.is_tile and value not in self.cheap}


def _unbroadcast(tile: Value) -> Value:
    return tile.source.operands[0] if tile.made_by("broadcast") else tile


class _Marker(Rewriter):
    def __init__(self, kernel: Kernel, loops: set[Op]) -> None:
        super().__init__(kernel)
        self.loops = loops

    def visit(self, op: Op) -> Replacement:
        return self.copy(op, afresh=True) if op in self.loops else self.copy(op)
