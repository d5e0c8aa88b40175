"""From PTX text to a kernel that is ready to run."""

from functools import lru_cache

import numpy as np

from tmajit.ir.errors import ArgumentError

from . import instructions  # noqa: F401  (registers the decoders)
from .decode import Form
from .instruction import Instruction
from .machine import EXIT, Run
from .program import Program
from .syntax import malformed, parse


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
    program = Program(module, module.entries[entry])
    with np.errstate(all="ignore"):
        runs = _decode(program)
    program.ranks = _ranks(program.code)
    return program, runs


def _decode(program: Program) -> list[Run]:
    statements, runs = program.entry.statements, []
    for index, statement in enumerate(statements):
        program.code.append(Instruction(statement.opcode, statement.line, program.locations(statement)))
        runs.append(Form(program, index, statement, program.code[-1]).decode())
    program.code.append(Instruction("ret", statements[-1].line if statements else 1, (), falls_through=False))
    return [*runs, lambda warp, lanes: EXIT]


def _ranks(code: list[Instruction]) -> list[int]:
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
    rank, visited, stack = len(code), {0}, [0]
    while stack:
        if not successors[stack[-1]]:
            ranks[stack.pop()] = rank = rank - 1
        elif (successor := successors[stack[-1]].pop()) not in visited:
            visited.add(successor)
            stack.append(successor)
    return ranks
