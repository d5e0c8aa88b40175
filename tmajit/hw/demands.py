"""Hardware rules about a call's arguments."""

import numpy as np

from tmajit.backends.reference import evaluate
from tmajit.ir.core import Value
from tmajit.ir.errors import CompileError
from tmajit.language.core.argument_classes import Field
from tmajit.language.core.context import tracer
from tmajit.language.core.tile import Index, Tile
from tmajit.language.launch_values import check_at_launch, known_at_launch


def demand(condition: Tile | bool, rule: str, fix: str, *, got: Index | None = None) -> None:
    """Refuses the call being traced, with its numbers, and has the launcher check every later call."""
    if not known_at_launch(condition):
        raise CompileError(
            f"{rule}; this is checked before the launch, but here depends on a value that the kernel computes",
            fix="describe the whole tensor, and put the run-time position into the coordinates",
        )
    if not _in_this_call(condition):
        raise CompileError(rule if got is None else f"{rule}, got {_in_this_call(got)}", fix=fix)
    check_at_launch(condition, f"{rule}; {fix}")


def _in_this_call(x: Index) -> int:
    """Unlike `tj.static` this does not specialise the kernel, so the answer may only decide whether to refuse."""
    if not isinstance(x, Tile):
        return x
    known: dict[Value, np.ndarray] = {}
    waiting = [x.value]
    while waiting:
        op = waiting[-1].source
        if missing := [operand for operand in op.operands if operand not in known]:
            waiting += missing
        elif op.name == "arg":
            known[waiting.pop()] = np.asarray(tracer().read_field(Field(op["index"], op["field"], op.get("axis"))))
        else:
            with np.errstate(all="ignore"):
                operands = [known[operand] for operand in op.operands]
                known[waiting.pop()] = evaluate(op.name, operands, op.attrs, op.result.type)
    return known[x.value].item()
