"""Which declarations of shared and tensor memory an op reads and writes."""

from typing import NamedTuple

from tmajit.ir.core import Op
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.structure import declaration_of

_SPACES = ("shared", "tmem")


class Touch(NamedTuple):
    memory: Op
    writes: bool
    is_async: bool


def touches(op: Op) -> list[Touch]:
    """Of the op, not of its blocks. It writes its first operand in the space that it writes, and reads the rest."""
    declared = OPS[op.name]
    if declared.reads not in _SPACES and declared.writes not in _SPACES:
        return []
    found: list[Touch] = []
    for memory in filter(None, map(declaration_of, op.operands)):
        writes = memory.name == declared.writes and not any(touch.writes for touch in found)
        found.append(Touch(memory, writes, declared.proxy == "async"))
        if writes and declared.reads == declared.writes:
            found.append(Touch(memory, False, False))
    return found
