"""Turns one parsed statement into a closure that runs it on a warp.

Each family of instructions registers a decoder. The decoder takes the modifiers that it understands from a `Form`;
any that are left make the instruction an error, so that nothing is ever silently ignored.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter

import numpy as np

from tmajit.ir.errors import CompileError, KernelFault

from .formats import STORAGE, UNSIGNED
from .instruction import Instruction, Reader, Registers
from .lanes import WARP_SIZE, Lanes, all_equal
from .machine import Run, Warp
from .program import Program, Routine
from .special_registers import SPECIAL_REGISTERS
from .syntax import SINK, Address, Group, Name, Number, Operand, Statement
from .variables import literal_value

Writer = Callable[[Warp, Lanes, np.ndarray], None]
Decoder = Callable[["Form"], Run]

DECODERS: dict[str, Decoder] = {}
NOT_MODELLED = "docs/simulator.md lists what the simulator models"


def decodes(*names: str) -> Callable[[Decoder], Decoder]:
    def register(decoder: Decoder) -> Decoder:
        DECODERS.update(dict.fromkeys(names, decoder))
        return decoder

    return register


def do_nothing(warp: Warp, lanes: Lanes) -> None:
    """Runs a hint, which has no effect on results."""


@lru_cache(maxsize=1 << 12)
def _name_and_modifiers(opcode: str) -> tuple[str, ...]:
    """The name is the longest start of the opcode that has a decoder, or else empty."""
    words = opcode.split(".")
    length = max((length for length in range(len(words) + 1) if ".".join(words[:length]) in DECODERS), default=0)
    return ".".join(words[:length]), *words[length:]


class Form:
    """A statement while it is being decoded."""

    def __init__(
        self, program: Program, routine: Routine, index: int, statement: Statement, instruction: Instruction
    ) -> None:
        self.program = program
        self.routine = routine
        self.index = index  # among the routine's statements
        self.statement = statement
        self.instruction = instruction
        self.name, *self.modifiers = _name_and_modifiers(statement.opcode)
        if not self.name:
            raise self.error(f"unknown instruction `{statement.opcode}`", NOT_MODELLED)
        if program.lacking and any(pattern.match(statement.opcode) for pattern in program.lacking):
            raise self.error(f"`{statement.opcode}` does not exist on {program.module.target}")

    def decode(self) -> Run:
        if guard := self.statement.guard:
            self.instruction.guard = self.register(Name(guard.text), "pred")
            self.instruction.guard_flip = -guard.negated
        run = DECODERS[self.name](self)
        if self.modifiers:
            raise self.error(f"unknown modifier `.{self.modifiers[0]}` in `{self.statement.opcode}`", NOT_MODELLED)
        self.instruction.registers = frozenset(self.instruction.reads | self.instruction.writes)
        return run

    def error(self, problem: str, fix: str | None = None) -> CompileError:
        return self.program.error(self.statement, problem, fix)

    def take(self, *choices: str) -> str | None:
        """Removes and returns the first modifier that is among `choices`."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def flag(self, modifier: str) -> bool:
        return self.take(modifier) is not None

    def need(self, *choices: str) -> str:
        found = self.take(*choices)
        if found is None:
            wanted = ", ".join(f".{choice}" for choice in choices)
            raise self.error(f"`{self.statement.opcode}` needs one of {wanted}", NOT_MODELLED)
        return found

    def needs_target(self, feature: str, *prefixes: str) -> None:
        if not self.program.module.target.startswith(prefixes):
            raise self.error(f"{feature} does not exist on {self.program.module.target or 'an unnamed target'}")

    def aligned(self) -> None:
        self.need("sync")
        self.need("aligned")
        self.instruction.is_aligned = True

    def operands(self, *counts: int) -> list[Operand]:
        operands = self.statement.operands
        if len(operands) not in counts:
            wanted = " or ".join(map(str, counts))
            raise self.error(f"`{self.statement.opcode}` takes {wanted} operands, got {len(operands)}")
        return operands

    def items(self, operand: Operand, count: int) -> tuple[Operand, ...]:
        items = operand.items if isinstance(operand, Group) else (operand,)
        if len(items) != count:
            raise self.error(f"expected a vector of {count} operands, got {len(items)}")
        return items

    def constant(self, operand: Operand) -> int:
        if not isinstance(operand, int):
            raise self.error("expected an integer literal")
        return operand

    def count(self, operand: Operand) -> int:
        if self.constant(operand) < 0:
            raise self.error("expected a literal that is not negative")
        return self.constant(operand)

    def _slot(self, operand: Operand, dtype: np.dtype) -> tuple[int, np.dtype]:
        if not isinstance(operand, Name):
            raise self.error("expected a register")
        if operand.text in SPECIAL_REGISTERS:
            return self.program.preset_slot(operand.text, operand.offset, dtype, self.program.kernel), dtype
        found = self.program.slot(operand, self.statement.scope, self.routine, dtype)
        if found is None:
            raise self.error(f"`{operand.text}` is not declared")
        if (found[1].kind == "b") != (dtype.kind == "b") or found[1].itemsize < dtype.itemsize:
            raise self.error(f"`{operand.text}` is of the wrong type or size for `{self.statement.opcode}`")
        return found

    def size_of(self, operand: Operand) -> int | None:
        """The size of a declared register."""
        declared = self.program.declared(operand.text, self.statement.scope) if isinstance(operand, Name) else None
        return STORAGE[declared[1]].itemsize if declared else None

    def register(self, operand: Operand, type_name: str, written: bool = False) -> int:
        """The place in the register file of an operand that has exactly the type's size."""
        dtype = STORAGE[type_name]
        if not written and isinstance(operand, Number):
            return self.program.constant_slot(self.literal(operand, type_name))
        if written and self.size_of(operand) is None:
            raise self.error("the destination must be a declared register")
        index, declared = self._slot(operand, dtype)
        if declared.itemsize != dtype.itemsize:
            raise self.error(f"expected a register of {8 * dtype.itemsize} bits")
        (self.instruction.writes if written else self.instruction.reads).add(index)
        return index

    def literal(self, operand: Number, type_name: str) -> np.ndarray:
        value = literal_value(operand, STORAGE[type_name])
        if value is None:
            raise self.error(f"a floating-point literal cannot be a .{type_name} operand")
        return value

    def reader(self, operand: Operand, type_name: str) -> Reader:
        dtype = STORAGE[type_name]
        if isinstance(operand, Number):
            value = self.literal(operand, type_name).repeat(WARP_SIZE)
            return lambda registers: value
        if isinstance(operand, Group) and operand.items and dtype.itemsize // len(operand.items) in UNSIGNED:
            parts = [self.reader(item, f"b{8 * dtype.itemsize // len(operand.items)}") for item in operand.items]
            if len(parts) in (1, 2, 4):
                return lambda registers: interleaved([part(registers) for part in parts]).view(dtype)
        index, declared = self._slot(operand, dtype)
        self.instruction.reads.add(index)
        if isinstance(operand, Name) and operand.negated:
            return lambda registers: ~registers[index]
        if dtype.kind == "b":
            return itemgetter(index)
        if declared.itemsize > dtype.itemsize:
            wide, narrow = UNSIGNED[declared.itemsize], UNSIGNED[dtype.itemsize]
            return lambda registers: registers[index].view(wide).astype(narrow).view(dtype)

        def read(registers: Registers) -> np.ndarray:
            value = registers[index]
            return value if value.dtype is dtype else value.view(dtype)

        return read

    def writer(self, operand: Operand, type_name: str) -> Writer:
        """Writes values of the type's size. A wider register gets them extended, with the sign if the type has one."""
        if operand == SINK:
            return lambda warp, lanes, value: None
        dtype = STORAGE[type_name]
        size = self.size_of(operand)
        extends = size is not None and size > dtype.itemsize and dtype.kind != "b"
        index = self.register(operand, f"b{8 * size}" if size and extends else type_name, written=True)

        def write(warp: Warp, lanes: Lanes, value: np.ndarray) -> None:
            if lanes.bits != warp.live:
                value = np.where(lanes.mask, value, warp.registers[index].view(value.dtype))
            warp.registers[index] = value

        if size and extends:
            narrow, wide = dtype if dtype.kind == "i" else UNSIGNED[dtype.itemsize], UNSIGNED[size]
            return lambda warp, lanes, value: write(warp, lanes, value.view(narrow).astype(wide))
        return write

    def address(self, operand: Operand, space: str | None) -> Reader:
        """Reads `[base + offset]` as int64. Shared addresses wrap at 32 bits."""
        if not isinstance(operand, Address):
            raise self.error("expected an address in brackets")
        offset = literal_value(operand.offset, np.dtype(np.int64))
        assert offset is not None
        if operand.base is None:
            return lambda registers: offset.repeat(WARP_SIZE)
        if self.size_of(operand.base) == 4 or (space or "").startswith("shared"):
            low, low_offset = self.reader(operand.base, "u32"), offset.astype(np.uint32).repeat(WARP_SIZE)
            return lambda registers: (low(registers) + low_offset).astype(np.int64)
        base, offsets = self.reader(operand.base, "s64"), offset.repeat(WARP_SIZE)
        return (lambda registers: base(registers) + offsets) if operand.offset else base

    def label(self, operand: Operand) -> int:
        scope = self.statement.scope
        while isinstance(operand, Name):
            if operand.text in scope.labels:
                return self.routine.start + scope.labels[operand.text]
            if scope.parent is None:
                raise self.error(f"the label `{operand.text}` is not defined")
            scope = scope.parent
        raise self.error("expected a label")

    def elementwise(self, function: Callable[..., np.ndarray], result: str, *sources: str) -> Run:
        """Runs `destination = function(*operands)` on whole vectors of lanes."""
        destination, *operands = self.operands(1 + len(sources))
        write = self.writer(destination, result)
        readers = [self.reader(operand, source) for operand, source in zip(operands, sources, strict=True)]
        match readers:
            case [a]:
                return lambda warp, lanes: write(warp, lanes, function(a(warp.registers)))
            case [a, b]:
                return lambda warp, lanes: write(warp, lanes, function(a(warp.registers), b(warp.registers)))
            case [a, b, c]:
                return lambda warp, lanes: write(
                    warp, lanes, function(a(warp.registers), b(warp.registers), c(warp.registers))
                )
        return lambda warp, lanes: write(warp, lanes, function(*[read(warp.registers) for read in readers]))


def interleaved(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Lays each lane's parts side by side, the first lowest."""
    joined = np.empty(len(parts) * len(parts[0]), parts[0].dtype)
    for place, part in enumerate(parts):
        joined[place :: len(parts)] = part
    return joined


def uniform(values: np.ndarray, lanes: Lanes, what: str) -> int:
    """The value of an operand that all of `lanes` must agree on."""
    values = values[lanes.index]
    if not all_equal(values):
        raise KernelFault(f"{what} must be the same in every thread of the warp")
    return values.item(0)
