"""What every warp of a kernel starts from: its instructions, its register file and the places of its variables.

Only the functions and variables that the kernel can reach are part of it. Decoding finds them, by their names.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tmajit.ir.errors import CompileError, Location

from .formats import STORAGE, UNSIGNED
from .instruction import Instruction
from .lanes import WARP_SIZE
from .limits import lacking_patterns
from .memory import SHARED_START, Buffer
from .syntax import Function, Module, Name, Scope, Statement, Variable, malformed
from .variables import lay_out, names_in, size_in_bytes

_NUMBERED = re.compile(r"(.*?)(0|[1-9]\d*)")
# A register that was never written holds a NaN that is also a wild address.
_UNDEFINED = {size: np.full(WARP_SIZE, 0x7FFD_EAD0_7FFD_7FFD % (1 << 8 * size), UNSIGNED[size]) for size in UNSIGNED}
_FALSE = np.zeros(WARP_SIZE, bool)
_FIRST_FUNCTION = 0x1000  # a function's address is one that no memory has
_FUNCTION_PITCH = 16


class Preset(NamedTuple):
    """A slot of the register file that holds a special register or a variable's address, plus an offset."""

    slot: int
    source: str | Variable
    offset: int
    dtype: np.dtype


class Parcel(NamedTuple):
    """An argument or a result of a call. The slot holds its value or, for a `.param` variable, its local address."""

    slot: int
    size: int
    is_variable: bool


@dataclass(eq=False)
class Routine:
    """The kernel or a function. Its `.local` variables and the `.param` variables of calls form its stack frame."""

    function: Function
    address: int
    frame: dict[Variable, int]  # the offset of each
    frame_bytes: int
    start: int = 0  # in the program's code
    slots: range = range(0)  # of the register file
    presets: list[Preset] = field(default_factory=list)  # filled on entry
    parameters: list[Parcel] = field(default_factory=list)
    results: list[Parcel] = field(default_factory=list)


class Program:
    def __init__(self, module: Module, entry: Function) -> None:
        self.module = module
        self.entry = entry
        self.lacking = lacking_patterns(module.target)
        self.code: list[Instruction] = []
        self.ranks: list[int] = []  # of each instruction: a diverged warp runs its lowest-ranked path
        self.registers: list[np.ndarray] = []  # the register file that each warp starts from
        self.register_names: dict[int, str] = {}
        self.buffers: list[Buffer] = []  # named by markers, and placed from the start of dynamic shared memory
        self.has_relaxed_mbarriers = False
        self.cta_group: str | None = None
        self.routines: list[Routine] = []
        self.globals: list[Variable] = []
        self.offsets, self.parameter_bytes = lay_out(entry.parameters)  # later of shared variables too
        self.shared_start = SHARED_START
        self.shared_end = SHARED_START  # of the static part
        self.static_buffers: list[Buffer] = []
        self._routines: dict[Function, Routine] = {}
        self._reached: set[Variable] = set()
        self._locations: dict[tuple[tuple[int, int], ...], tuple[Location, ...]] = {}
        self._slots: dict[object, int] = {}
        self._declared: dict[tuple[str, Scope], tuple[Scope, str] | None] = {}
        self.kernel = self.routine_of(entry)

    def routine_of(self, function: Function) -> Routine:
        if function not in self._routines:
            own = self.module.variables if function is self.entry else function.parameters + function.results
            frame = lay_out(variable for variable in own + function.variables if variable.space in ("local", "param"))
            self._routines[function] = Routine(function, _FIRST_FUNCTION + _FUNCTION_PITCH * len(self.routines), *frame)
            self.routines.append(self._routines[function])
        return self._routines[function]

    def routine_at(self, address: int) -> Routine | None:
        number, remainder = divmod(address - _FIRST_FUNCTION, _FUNCTION_PITCH)
        return self.routines[number] if 0 < number < len(self.routines) and not remainder else None

    def reach(self, variable: Variable) -> None:
        """Makes a variable part of the program, with all that its initial value points to."""
        pending = [variable]
        while pending:
            variable = pending.pop()
            if variable in self._reached:
                continue
            self._reached.add(variable)
            if variable.space in ("global", "const"):
                self.globals.append(variable)
            for name in names_in(variable):
                if name in self.module.functions:
                    self.routine_of(self.module.functions[name])
                elif target := self.module.scope.variable(name):
                    pending.append(target)

    def place_shared_variables(self) -> None:
        declared = [variable for routine in self.routines for variable in routine.function.variables]
        shared = [each for each in self.module.variables + declared if each.space == "shared" and each in self._reached]
        offsets, self.shared_end = lay_out(shared, SHARED_START)
        self.offsets |= offsets
        self.static_buffers = [Buffer(each.name, offset, size_in_bytes(each)) for each, offset in offsets.items()]
        if any(isinstance(name, str) and name.startswith("%reserved_smem") for _, name, _, _ in self.kernel.presets):
            self.shared_start = 0  # only code that asks where the system's part lies has any business there
            self.static_buffers.append(Buffer("reserved", 0, SHARED_START))

    def locations(self, statement: Statement) -> tuple[Location, ...]:
        files, source = self.module.files, statement.source
        if source not in self._locations:
            self._locations[source] = tuple(Location(files[file], n) for file, n in source if file in files and n)
        return self._locations[source]

    def error(self, statement: Statement, problem: str, fix: str | None = None) -> CompileError:
        return malformed(self.module.lines, statement.line, problem, fix, next(iter(self.locations(statement)), None))

    def declared(self, name: str, scope: Scope) -> tuple[Scope, str] | None:
        """The scope that declares a register, and its type."""
        if (name, scope) not in self._declared:
            self._declared[name, scope] = _find_register(name, scope)
        return self._declared[name, scope]

    def slot(self, name: Name, scope: Scope, routine: Routine, wanted: np.dtype) -> tuple[int, np.dtype] | None:
        """Where the register file holds a register, or the address of a variable or a function, and as what type."""
        if (declared := self.declared(name.text, scope)) and not name.offset:
            dtype = STORAGE[declared[1]]
            initial = _FALSE if dtype.kind == "b" else _UNDEFINED[dtype.itemsize]
            index = self._slot_for((name.text, declared[0]), initial)
            self.register_names[index] = name.text
            return index, dtype
        if variable := scope.variable(name.text):
            self.reach(variable)
            owner = routine if variable in routine.frame else self.kernel
            return self.preset_slot(variable, name.offset, wanted, owner), wanted
        if function := self.module.functions.get(name.text):
            return self.constant_slot(np.array([self.routine_of(function).address]).astype(wanted)), wanted
        return None

    def parcel(self, name: Name, scope: Scope, routine: Routine) -> Parcel | None:
        """A register, or a variable of the routine's frame."""
        variable = scope.variable(name.text)
        found = self.slot(name, scope, routine, STORAGE["s64"])
        if found and self.declared(name.text, scope):
            return Parcel(found[0], found[1].itemsize, False)
        return Parcel(found[0], size_in_bytes(variable), True) if found and variable in routine.frame else None

    def preset_slot(self, source: str | Variable, offset: int, dtype: np.dtype, owner: Routine) -> int:
        key = (source, offset, dtype)
        if key not in self._slots:
            owner.presets.append(Preset(self._slot_for(key, np.zeros(WARP_SIZE, dtype)), source, offset, dtype))
        return self._slots[key]

    def constant_slot(self, value: np.ndarray) -> int:
        return self._slot_for((value.tobytes(), value.dtype), value.repeat(WARP_SIZE))

    def _slot_for(self, key: object, initial: np.ndarray) -> int:
        if key not in self._slots:
            self._slots[key] = len(self.registers)
            self.registers.append(initial)
        return self._slots[key]


def _find_register(name: str, scope: Scope | None) -> tuple[Scope, str] | None:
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
