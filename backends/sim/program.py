"""What every warp of a kernel starts from: its instructions, its register file and the places of its variables."""

import re

import numpy as np

from tmajit.ir.errors import CompileError, Location

from .formats import STORAGE, UNSIGNED
from .instruction import Instruction
from .lanes import WARP_SIZE
from .memory import SHARED_START, Buffer
from .syntax import Entry, Module, Name, Scope, Statement, Variable, malformed
from .variables import size_in_bytes

MAX_VARIABLE_BYTES = 1 << 30
_NUMBERED = re.compile(r"(.*?)(0|[1-9]\d*)")
# A register that was never written holds a NaN that is also a wild address.
_UNDEFINED = {size: np.full(WARP_SIZE, 0x7FFD_EAD0_7FFD_7FFD % (1 << 8 * size), UNSIGNED[size]) for size in UNSIGNED}
_FALSE = np.zeros(WARP_SIZE, bool)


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
        self.code: list[Instruction] = []
        self.ranks: list[int] = []  # of each instruction: a diverged warp runs its lowest-ranked path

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

    def locations(self, statement: Statement) -> tuple[Location, ...]:
        files = self.module.files
        return tuple(Location(files[file], line) for file, line in statement.source if file in files and line)

    def error(self, statement: Statement, problem: str, fix: str | None = None) -> CompileError:
        return malformed(self.module.lines, statement.line, problem, fix, next(iter(self.locations(statement)), None))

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
        """Where the register file holds a register or a variable's address, and as what type."""
        if (declared := self.declared(name.text, scope)) and not name.offset:
            dtype = STORAGE[declared[1]]
            initial = _FALSE if dtype.kind == "b" else _UNDEFINED[dtype.itemsize]
            index = self._slot_for((name.text, declared[0]), initial)
            self.register_names[index] = name.text
            return index, dtype
        variable = self.variable(name.text, scope)
        return (self.preset_slot(variable, name.offset, wanted), wanted) if variable else None

    def preset_slot(self, source: str | Variable, offset: int, dtype: np.dtype) -> int:
        """Where the register file holds a special register or a variable's address, plus `offset`."""
        key = (source, offset, dtype)
        if key not in self._slots:
            self.presets.append((self._slot_for(key, _FALSE), source, offset, dtype))
        return self._slots[key]

    def constant_slot(self, value: np.ndarray) -> int:
        return self._slot_for((value.tobytes(), value.dtype), value.repeat(WARP_SIZE))

    def _slot_for(self, key: object, initial: np.ndarray) -> int:
        if key not in self._slots:
            self._slots[key] = len(self.registers)
            self.registers.append(initial)
        return self._slots[key]
