"""A kernel decoded once and ready to run: its instructions, register file and memory layout."""

import re
from functools import lru_cache

import numpy as np

from tmajit.ir.errors import ArgumentError, CompileError, Location

from . import instructions  # noqa: F401  (registers the decoders)
from .decode import EXIT, Form, Instruction, literal_value
from .formats import STORAGE, UNSIGNED
from .lanes import WARP_SIZE
from .memory import SHARED_START, Buffer
from .special_registers import SPECIAL_REGISTERS
from .syntax import Entry, FloatBits, Module, Name, Scope, Statement, Variable, malformed, parse

MAX_VARIABLE_BYTES = 1 << 30
_NUMBERED = re.compile(r"(.*?)(0|[1-9]\d*)")
# A register that was never written holds a NaN that is also a wild address.
_UNDEFINED = {size: np.full(WARP_SIZE, 0x7FFD_EAD0_7FFD_7FFD % (1 << 8 * size), UNSIGNED[size]) for size in UNSIGNED}
_FALSE = np.zeros(WARP_SIZE, bool)


def size_in_bytes(variable: Variable) -> int:
    element = 16 if variable.type == "b128" else STORAGE[variable.type].itemsize
    return element * (variable.count or 0)


class Program:
    def __init__(self, module: Module, entry: Entry) -> None:
        self.module = module
        self.entry = entry
        self.registers: list[np.ndarray] = []  # the register file that each warp starts from
        self.register_names: dict[int, str] = {}
        self.presets: list[tuple[int, str | Variable, int, np.dtype]] = []  # slots filled when a warp starts
        self.buffers: list[Buffer] = []  # named by markers, and placed from the start of dynamic shared memory
        self.has_relaxed_mbarriers = False
        self.cta_group: str | None = None
        self._slots: dict[object, int] = {}
        self._declared: dict[tuple[str, Scope], tuple[Scope, str] | None] = {}
        self._lay_out()
        self.code = [self._decode(index, statement) for index, statement in enumerate(entry.statements)]
        last_line = entry.statements[-1].line if entry.statements else 1
        self.code.append(Instruction("ret", last_line, (), lambda warp, lanes: EXIT, falls_through=False))
        self.ranks = self._rank()

    def _lay_out(self) -> None:
        self.offsets: dict[Variable, int] = {}
        self.sizes = {"param": 0, "local": 0, "shared": SHARED_START}
        variables = self.entry.parameters + self.module.variables + self.entry.variables
        for variable in variables:
            if size_in_bytes(variable) > MAX_VARIABLE_BYTES:
                raise CompileError(f"the PTX variable `{variable.name}` takes more than {MAX_VARIABLE_BYTES} bytes")
        self.globals = [variable for variable in variables if variable.space not in self.sizes]
        placed = [variable for variable in variables if variable.space in self.sizes]
        for variable in sorted(placed, key=lambda variable: variable.count is None):  # dynamic arrays go last
            align = variable.align or size_in_bytes(variable) // (variable.count or 1) or 16
            self.offsets[variable] = -(-self.sizes[variable.space] // align) * align
            self.sizes[variable.space] = self.offsets[variable] + size_in_bytes(variable)
        self.static_buffers = [
            Buffer(variable.name, offset, size_in_bytes(variable))
            for variable, offset in self.offsets.items()
            if variable.space == "shared"
        ]

    def initial_bytes(self, variable: Variable) -> np.ndarray:
        """A fresh copy of a global or constant variable."""
        size = size_in_bytes(variable)
        backing = np.zeros(size + 256, np.uint8)
        data = backing[-backing.ctypes.data % 256 :][:size]
        for place, item in enumerate(variable.initial):
            dtype = STORAGE.get(variable.type, UNSIGNED[1])
            value = literal_value(item, dtype) if isinstance(item, int | float | FloatBits) else None
            if value is None or place >= (variable.count or 0):
                raise CompileError(f"the simulator cannot evaluate the initial value of `{variable.name}`")
            data.view(dtype)[place] = value[0]
        data.flags.writeable = variable.space == "global"
        return data

    def locations(self, statement: Statement) -> tuple[Location, ...]:
        files = self.module.files
        return tuple(Location(files[file], line) for file, line in statement.source if file in files and line)

    def error(self, statement: Statement, problem: str, fix: str | None = None) -> CompileError:
        return malformed(self.module.lines, statement.line, problem, fix, next(iter(self.locations(statement)), None))

    def _decode(self, index: int, statement: Statement) -> Instruction:
        instruction = Instruction(statement.opcode, statement.line, self.locations(statement))
        Form(self, index, statement, instruction).decode()
        return instruction

    def declared(self, name: str, scope: Scope) -> tuple[Scope, str] | None:
        """The scope that declares a register, and its type."""
        if (name, scope) not in self._declared:
            self._declared[name, scope] = self._find_register(name, scope)
        return self._declared[name, scope]

    def _find_register(self, name: str, scope: Scope | None) -> tuple[Scope, str] | None:
        numbered = _NUMBERED.fullmatch(name)
        while scope:
            type_name = scope.registers.get(name)
            if type_name is None and numbered and numbered[1] in scope.register_ranges:
                count, range_type = scope.register_ranges[numbered[1]]
                type_name = range_type if int(numbered[2]) < count else None
            if type_name in STORAGE:
                return scope, type_name
            scope = scope.parent
        return None

    def variable(self, name: str, scope: Scope | None) -> Variable | None:
        while scope and name not in scope.variables:
            scope = scope.parent
        return scope.variables[name] if scope else None

    def slot(self, name: Name, scope: Scope, wanted: np.dtype) -> tuple[int, np.dtype] | None:
        """Where the register file holds a register, a special register or a variable's address, and as what type."""
        if (declared := self.declared(name.text, scope)) and not name.offset:
            dtype = STORAGE[declared[1]]
            initial = _FALSE if dtype.kind == "b" else _UNDEFINED[dtype.itemsize]
            index = self._slot_for((name.text, declared[0]), initial)
            self.register_names[index] = name.text
            return index, dtype
        source = name.text if name.text in SPECIAL_REGISTERS else self.variable(name.text, scope)
        if source is None:
            return None
        key = (source, name.offset, wanted)
        if key not in self._slots:
            self.presets.append((self._slot_for(key, _FALSE), source, name.offset, wanted))
        return self._slots[key], wanted

    def constant_slot(self, value: np.ndarray) -> int:
        return self._slot_for((value.tobytes(), value.dtype), value.repeat(WARP_SIZE))

    def _slot_for(self, key: object, initial: np.ndarray) -> int:
        if key not in self._slots:
            self._slots[key] = len(self.registers)
            self.registers.append(initial)
        return self._slots[key]

    def _rank(self) -> list[int]:
        """Orders instructions so that both arms of a branch come before their join, wherever they were laid out.

        A diverged warp always runs its lowest-ranked path, which makes the others wait for it at the join.
        """
        successors = []
        for index, instruction in enumerate(self.code):
            continues = instruction.falls_through or instruction.guard is not None
            successors.append(sorted([*instruction.targets, *([index + 1] if continues else [])]))
            for target in instruction.targets:
                self.code[target].is_meeting_point = True
            if instruction.is_aligned or instruction.members:
                instruction.is_meeting_point = True
        ranks = [0] * len(self.code)
        rank, visited, stack = len(self.code), {0}, [0]
        while stack:
            if not successors[stack[-1]]:
                ranks[stack.pop()] = rank = rank - 1
            elif (successor := successors[stack[-1]].pop()) not in visited:
                visited.add(successor)
                stack.append(successor)
        return ranks


@lru_cache(maxsize=32)
def load_program(ptx: str, entry: str | None) -> Program:
    module = parse(ptx)
    if not module.entries:
        raise malformed(module.lines, len(module.lines), "the text ends without a kernel (.entry)")
    if entry is None and len(module.entries) == 1:
        (entry,) = module.entries
    if entry not in module.entries:
        problem = "the PTX has several kernels" if entry is None else f"the PTX has no kernel named {entry!r}"
        raise ArgumentError(problem, fix=f"pass as `entry` one of: {', '.join(module.entries)}")
    with np.errstate(all="ignore"):
        return Program(module, module.entries[entry])
