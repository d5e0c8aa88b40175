"""Programs as JSON, for the cache and for bundles. What is read back is checked, since it came from a disk."""

import dataclasses
from typing import Any

from tmajit.ir.program import Param, Program, Step
from tmajit.runtime.launch.host_program import HostProgram

# What reading JSON of the wrong structure can raise.
MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)
_PARAM_KINDS = ("map", "i32", "i64", "f32", "f64")


def to_json(program: Program) -> dict[str, object]:
    return {field.name: getattr(program, field.name) for field in dataclasses.fields(program)}


def from_json(data: Any) -> Program:
    """Raises one of MALFORMED for anything but a well-formed program."""
    fields = {name: _with_tuples(value) for name, value in data.items()}
    fields["steps"] = tuple(Step(*step) for step in fields["steps"])
    fields["params"] = tuple(Param(*param) for param in fields["params"])
    program = Program(**fields)
    _check(program)
    return program


def _with_tuples(value: object) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_with_tuples, value))
    if isinstance(value, dict):
        return {key: _with_tuples(each) for key, each in value.items()}
    return value


def _check(program: Program) -> None:
    def are_below(limit: int, *numbers: object) -> bool:
        return all(type(number) is int and 0 <= number < limit for number in numbers)

    count = len(program.steps)
    conditions = (
        all(isinstance(text, str) for text in (program.entry, program.target, program.ptx, program.explanation)),
        all(isinstance(text, str) for text in program.warnings),
        are_below(2**31, program.threads - 1, program.cluster - 1, program.shared_bytes, *program.written),
        all(are_below(position, *step.operands) for position, step in enumerate(program.steps)),
        all(isinstance(step.attrs["value"], int | float) for step in program.steps if step.op == "const"),
        all(are_below(count, param.step) and param.kind in _PARAM_KINDS for param in program.params),
        len(program.grid) == 3 and are_below(count, *program.grid),
    )
    if not all(conditions):
        raise ValueError("the program is malformed")
    HostProgram(program)  # refuses unknown steps and missing attributes
