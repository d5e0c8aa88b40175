"""From PTX text to a kernel that is ready to run."""

from functools import lru_cache

import numpy as np

from tmajit.ir.errors import ArgumentError

from . import instructions  # noqa: F401  (registers the decoders)
from .decode import Form
from .instruction import Instruction
from .machine import Run
from .program import Parcel, Program, Routine
from .syntax import Name, Statement, Variable, malformed, parse


@lru_cache(maxsize=32)
def load_program(ptx: str, entry: str | None) -> tuple[Program, list[Run]]:
    """The kernel, and for each of its instructions the function that runs it."""
    module = parse(ptx)
    if not module.entries:
        raise malformed(module.lines, len(module.lines), "the text ends without a kernel (.entry)")
    if entry is None and len(module.entries) == 1:
        (entry,) = module.entries
    if entry not in module.entries:
        problem = "the PTX has several kernels" if entry is None else f"the PTX has no kernel named {entry!r}"
        raise ArgumentError(problem, fix=f"pass as `entry` one of: {', '.join(module.entries)}")
    program, runs = Program(module, module.entries[entry]), []
    with np.errstate(all="ignore"):
        for routine in program.routines:  # which grow as decoding finds their names
            if routine.function.is_defined:
                runs += _decode(program, routine)
    program.place_shared_variables()
    program.ranks = _ranks(program.code, [routine.start for routine in program.routines])
    return program, runs


def _formals(program: Program, routine: Routine, variables: list[Variable]) -> list[Parcel]:
    function, parcels = routine.function, []
    for variable in variables:
        if not (parcel := program.parcel(Name(variable.name), function.scope, routine)):
            raise malformed(program.module.lines, function.line, f"`{variable.name}` has a type that is not modelled")
        parcels.append(parcel)
    return parcels


def _decode(program: Program, routine: Routine) -> list[Run]:
    function, first_slot, runs = routine.function, len(program.registers), []
    routine.start = len(program.code)
    if routine is not program.kernel:
        routine.parameters = _formals(program, routine, function.parameters)
        routine.results = _formals(program, routine, function.results)
    last_line = function.statements[-1].line if function.statements else function.line
    ending = Statement("ret", [], None, function.scope, last_line, ())
    for index, statement in enumerate([*function.statements, ending]):
        program.code.append(Instruction(statement.opcode, statement.line, program.locations(statement)))
        runs.append(Form(program, routine, index, statement, program.code[-1]).decode())
    routine.slots = range(first_slot, len(program.registers))
    return runs


def _ranks(code: list[Instruction], starts: list[int]) -> list[int]:
    """Orders instructions so that both arms of a branch come before their join, wherever they were laid out.

    A diverged warp always runs its lowest-ranked path, which makes the others wait for it at the join.
    """
    successors = []
    for index, instruction in enumerate(code):
        continues = instruction.falls_through or instruction.guard is not None
        successors.append(sorted([*instruction.targets, *([index + 1] if continues else [])]))
        for target in instruction.targets:
            code[target].is_meeting_point = True
        if instruction.is_aligned or instruction.members:
            instruction.is_meeting_point = True
    ranks = [0] * len(code)
    rank, visited, stack = len(code), set(starts), sorted(set(starts))
    while stack:
        if not successors[stack[-1]]:
            ranks[stack.pop()] = rank = rank - 1
        elif (successor := successors[stack[-1]].pop()) not in visited:
            visited.add(successor)
            stack.append(successor)
    return ranks
