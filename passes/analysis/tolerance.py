"""Whether anything that a kernel does with a float can turn on its last bits."""

from collections.abc import Callable

from tmajit.ir.core import Op, Value
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.structure import Structure

_STEPS = ("floor", "ceil", "rint", "fmod", "bitcast")
_LINEAR = ("broadcast", "reshape", "transpose", "slice", "concat", "reduce", "dot")


def rounds_to_halves(op: Op) -> bool:
    return op.name == "cast" and op.result.dtype.is_float and op.result.dtype.bits <= 16


def flows_only_into(value: Value, is_end: Callable[[Op], bool], structure: Structure) -> bool:
    """Whether all its uses lead to such ops, by way of loops, branches and arithmetic without steps."""
    pending, seen = [value], {value}
    while pending:
        value = pending.pop()
        following = list(structure.outflows[value])
        for user in structure.users[value]:
            if user.name in ("yield", "for", "while") or is_end(user):
                continue
            is_smooth = user.name in _LINEAR or (OPS[user.name].elementwise and user.name not in _STEPS)
            if not (is_smooth and user.result.dtype.is_float):
                return False
            following.append(user.result)
        pending += [each for each in following if each not in seen]
        seen.update(following)
    return True
