"""Moves the end of a tile's store into the next tile's dot loop.

The staging ring holds part of a tile, so the later chunks would wait for the earlier ones to leave while the tensor
cores idle. They wait in registers instead, and go one at a time while the next tile's dots run.
"""

import math
from dataclasses import dataclass

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import int32
from tmajit.ir.ops import OPS
from tmajit.ir.types import VARIABLE, scalar
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.plan.choices import consumer_registers, note, plan_of
from tmajit.passes.rewriter import Rewriter

_SPARE_REGISTERS = 40
_SEND = ["get", "set", "bulk_wait", "sync", "shared_store", "fence_proxy", "sync", "elected"]  # as `subtile` writes it


def defer_stores(kernel: Kernel) -> Kernel:
    plan = plan_of(kernel)
    if plan.explicit or plan.pingpong or not plan.producer:
        return kernel
    structure = Structure(kernel)
    waits = [op for op in kernel.find("wgmma_wait") if op["pending"] == 1 and not op.operands]
    loops = structure.loops_around(waits[0]) if len(waits) == 1 else []
    if len(loops) < 2 or not loops[-1].get("parallel") or structure.parent[loops[-2]] is not loops[-1]:
        return kernel
    sends = _last_sends(loops[-1].blocks[0])
    if not sends or structure.position[sends[0].ops[0]] < structure.position[waits[0]]:
        return kernel
    room = consumer_registers(plan.consumers) - _SPARE_REGISTERS - sum(map(_registers, loops[-2].results))
    count = min(len(sends) - sends[0].slots, room // _registers(sends[-1].chunk))
    return _Deferrer(kernel, structure, waits[0], sends[-count:]).run() if count > 0 else kernel


@dataclass
class _Send:
    """The effects that take one chunk from registers through the staging ring to TMA."""

    ops: list[Op]

    @property
    def chunk(self) -> Value:
        return next(op for op in self.ops if op.name == "shared_store").operands[1]

    @property
    def slots(self) -> int:
        return next(op for op in self.ops if op.name == "bulk_wait")["pending"] + 1


def _registers(value: Value) -> int:
    return math.ceil(len(value.layout.registers(value.shape)) * value.dtype.itemsize / 4) if value.is_tile else 1


def _last_sends(block: Block) -> list[_Send]:
    """Those through one ring after which the iteration does nothing, so that nothing is ordered after them."""
    effects = [op for op in block.ops if not all(OPS[inner.name].removable for inner in op.walk())]
    if effects and effects[-1].name == "if":
        return _last_sends(effects[-1].blocks[0])
    sends: list[_Send] = []
    while [op.name for op in effects[-len(_SEND) :]] == _SEND:
        effects, send = effects[: -len(_SEND)], _Send(effects[-len(_SEND) :])
        if sends and send.ops[0].operands != sends[0].ops[0].operands:
            break
        sends.insert(0, send)
    return sends


class _Deferrer(Rewriter):
    def __init__(self, kernel: Kernel, structure: Structure, wait: Op, sends: list[_Send]) -> None:
        super().__init__(kernel)
        self.structure, self.sends = structure, sends
        *_, self.dot_loop, self.tile_loop = structure.loops_around(wait)
        self.end_of_step = structure.block[wait].ops[-1]
        self.inside = set(self.tile_loop.walk())
        self.moved = {op for send in sends for op in send.ops}
        # It tells the simulator which tile an access belongs to.
        self.marker = next(op for op in self.tile_loop.walk() if op.name == "marker")
        self.scripts = [self.script(send) for send in sends]
        self.kept: dict[Value, Value] = {}  # the variable that takes each old value to the next tile
        self.unsent: Value | None = None  # the variable that counts the chunks in registers

    def is_inside(self, value: Value) -> bool:
        return (value.op or self.structure.owner[value]) in self.inside

    def script(self, send: _Send) -> tuple[list[Op], list[Value]]:
        """A send with the arithmetic to redo for it, and the values of its own tile that it needs besides."""
        ops, needed = {self.marker, *send.ops}, []
        pending = [value for op in (self.marker, *send.ops) for inner in op.walk() for value in inner.operands]
        while pending:
            value = pending.pop()
            if not self.is_inside(value) or value.op in ops or value in needed:
                continue
            if not value.is_tile and (value.made_by("add", "xor", "slot", "advance") or self.is_invariant(value)):
                ops.add(value.source)
                pending += value.source.operands
            else:
                needed.append(value)
        return sorted(ops, key=self.structure.position.__getitem__), needed

    def is_invariant(self, value: Value) -> bool:
        pending, seen = [value], set()
        while pending:
            value = pending.pop()
            if value not in seen and self.is_inside(value):
                if not value.op or not OPS[value.op.name].pure or value.op.blocks:
                    return False
                seen.add(value)
                pending += value.op.operands
        return True

    def emit(self, op: Op) -> None:
        if op is self.tile_loop:
            self.declare_variables()
        if op is self.end_of_step:
            self.send(only_one=True)
            self.copy(self.marker)
        if op is self.sends[-1].ops[-1]:
            self.keep(op)
        if op in self.moved or any(value.op in self.moved for value in op.operands):
            self.moved.add(op)
        else:
            super().emit(op)
        if op in (self.dot_loop, self.tile_loop):
            self.send(only_one=False)
        if op is self.dot_loop:
            self.copy(self.marker)
            for value, variable in self.kept.items():  # frees their registers on paths that store otherwise
                self.b.op("set", [variable, self.b.const(0, value.type)])

    def declare_variables(self) -> None:
        b = self.b
        self.unsent = b.value("variable", [b.const(0, int32)], VARIABLE)
        for value in dict.fromkeys(value for _, needed in self.scripts for value in needed):
            self.kept[value] = b.value("variable", [b.const(0, value.type)], VARIABLE)

    def keep(self, op: Op) -> None:
        assert self.unsent
        note(self.output, op, f"the last {len(self.sends)} of the store's chunks leave during the next tile's dots")
        for value, variable in self.kept.items():
            self.b.op("set", [variable, self[value]])
        self.b.op("set", [self.unsent, self.b.const(len(self.sends), int32)])

    def send(self, only_one: bool) -> None:
        b = self.b
        assert self.unsent
        unsent = b.value("get", [self.unsent], scalar(int32))
        with b.when(b.apply("lt", 0, unsent)):
            for number, (ops, needed) in enumerate(self.scripts):
                with b.when(b.apply("eq" if only_one else "le", len(self.scripts) - number, unsent)):
                    replay = Rewriter(self.kernel)
                    replay.b = b
                    replay.values = self.values | {old: b.value("get", [self.kept[old]], old.type) for old in needed}
                    replay.emit_all(ops)
            b.op("set", [self.unsent, b.sub(unsent, 1 if only_one else unsent)])
