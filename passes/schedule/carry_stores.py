"""Rotates the `tiles` loop: an iteration's last stores are sent during the next one's dots.

The staging ring holds part of a tile, so the later chunks would wait for the earlier ones to leave while the tensor
cores idle. They wait in the registers that the dots' loop leaves instead, and go one on each of its trips. They hold no
dot, so they can be predicated, where the expander would have to peel a whole iteration.
"""

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import int32
from tmajit.ir.types import VARIABLE, Tile, scalar
from tmajit.passes.analysis.structure import Structure, declaration_of, has_effect
from tmajit.passes.choices import note, plan_of
from tmajit.passes.layout.registers import registers
from tmajit.passes.rewriter import Rewriter

_SPARE_REGISTERS = 24  # for the coordinates and for sending, beyond what the scheduler sets aside


def carry_stores(kernel: Kernel) -> Kernel:
    loop = next((op for op in kernel.find("for") if "spare" in op.attrs), None)
    if loop is None or plan_of(kernel).pingpong:
        return kernel
    structure = Structure(kernel)
    around = structure.loops_around(loop)
    sends = _last_sends(around[0].blocks[0]) if len(around) == 1 and around[0].get("parallel") else []
    if not sends or structure.position[sends[0]] < structure.position[loop]:
        return kernel
    room = (loop["spare"] - _SPARE_REGISTERS) // max(registers(send.operands[1]) for send in sends)
    count = min(len(sends) - sends[0]["slots"], room)
    return _Carrier(kernel, structure, loop, sends[-count:]).run() if count > 0 else kernel


def _last_sends(block: Block) -> list[Op]:
    """Those through one ring after which the iteration does nothing, so that nothing is ordered after them."""
    effects = [op for op in block.ops if has_effect(op) and op.name != "settle"]
    if effects and effects[-1].name == "if":
        return _last_sends(effects[-1].blocks[0])
    sends: list[Op] = []
    while effects and effects[-1].name == "send" and effects[-1]["by"] != "threads":
        if sends and declaration_of(effects[-1].operands[0]) is not declaration_of(sends[0].operands[0]):
            break
        sends.insert(0, effects.pop())
    return sends


class _Carrier(Rewriter):
    def __init__(self, kernel: Kernel, structure: Structure, loop: Op, sends: list[Op]) -> None:
        super().__init__(kernel)
        self.sends, self.end_of_trip = sends, loop.blocks[0].ops[-1]
        (self.tile_loop,) = structure.loops_around(loop)
        self.dots = structure.within(self.tile_loop.blocks[0], loop)
        self.inside = {value for op in self.tile_loop.blocks[0].walk() for value in op.results}
        # It tells the simulator which tile an access belongs to.
        self.marker = next(op for op in self.tile_loop.walk() if op.name == "marker")
        self.kept: dict[Value, Value] = {}  # the variable that takes each old value to the next tile
        self.unsent: Value | None = None  # the variable that counts the chunks in registers

    def emit(self, op: Op) -> None:
        if op is self.tile_loop:
            self.declare_variables()
        if op is self.end_of_trip:
            self.send(only_one=True)
            self.copy(self.marker)
        if op is self.sends[-1]:
            self.keep(op)
        if op not in self.sends:
            super().emit(op)
        if op in (self.dots, self.tile_loop):
            self.send(only_one=False)
        if op is self.dots:
            self.copy(self.marker)
            for value, variable in self.kept.items():  # frees their registers on paths that store otherwise
                self.b.op("set", [variable, self.b.const(0, value.type)])

    def declare_variables(self) -> None:
        b = self.b
        self.unsent = b.value("variable", [b.const(0, int32)], VARIABLE)
        for value in (value for op in (self.marker, *self.sends) for value in op.operands):
            if isinstance(value.type, Tile) and value not in self.kept:
                self.kept[value] = b.value("variable", [b.const(0, value.type)], VARIABLE)

    def keep(self, op: Op) -> None:
        assert self.unsent
        note(self.output, op, f"the last {len(self.sends)} of the store's chunks leave during the next tile's dots")
        for value, variable in self.kept.items():
            self.b.op("set", [variable, self[value]])
        self.b.op("set", [self.unsent, self.b.const(len(self.sends), int32)])

    def again(self, value: Value) -> Value:
        """A ring or a map, which is the same for every tile, wherever it was made."""
        if value not in self.inside:
            return self[value]
        return self.copy(value.source, [self.again(operand) for operand in value.source.operands])[0]

    def send(self, only_one: bool) -> None:
        b, outer = self.b, self.b.loc
        assert self.unsent
        unsent = b.value("get", [self.unsent], scalar(int32))
        with b.when(b.apply("lt", 0, unsent)):
            for number, send in enumerate(self.sends):
                b.loc = send.loc
                with b.when(b.apply("eq" if only_one else "le", len(self.sends) - number, unsent)):
                    for op in (self.marker, send):
                        kept = {x: b.value("get", [self.kept[x]], x.type) for x in op.operands if x in self.kept}
                        self.copy(op, [kept.get(value) or self.again(value) for value in op.operands])
            b.op("set", [self.unsent, b.sub(unsent, 1 if only_one else unsent)])
        b.loc = outer
