"""Decodes a function's instructions, with the depth of the stack before each."""

import dis
import functools
from types import CodeType
from typing import Any, NamedTuple

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


class Instruction(NamedTuple):
    name: str
    number: int  # the argument as it is encoded
    argument: Any  # and what it stands for
    text: str
    depth: int
    growth: int  # of the stack, unless it jumps


def _growth(instruction: dis.Instruction, *, jump: bool = False) -> int:
    match instruction.opname:  # where `stack_effect` does not say what happens
        case "PRECALL":
            return 0
        case "CALL":
            return -1 - instruction.argval
        case "RETURN_GENERATOR":
            return 1
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


@functools.lru_cache(maxsize=1024)
def decoded(code: CodeType) -> dict[int, Instruction]:
    """By offset. An EXTENDED_ARG stands for the instruction that it extends."""
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    positions = {each.offset: position for position, each in enumerate(instructions)}
    handlers = bytecode.exception_entries  # type: ignore[attr-defined]
    waiting = [(0, 0), *((positions[each.target], each.depth + each.lasti + 1) for each in handlers)]
    depths: dict[int, int] = {}
    while waiting:
        position, depth = waiting.pop()
        if position in depths or position == len(instructions):
            continue
        depths[position], each = depth, instructions[position]
        if each.opcode in _JUMPS:
            waiting.append((positions[each.argval], depth + _growth(each, jump=True)))
        if not each.opname.startswith(_ENDS):
            waiting.append((position + 1, depth + _growth(each)))
    found: dict[int, Instruction] = {}
    for position, each in reversed(list(enumerate(instructions))):
        if each.opname != "EXTENDED_ARG":
            depth = depths.get(position, 0)
            latest = Instruction(each.opname, each.arg or 0, each.argval, each.argrepr, depth, _growth(each))
        found[each.offset] = latest
    return found
