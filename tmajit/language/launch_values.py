"""Values that are known when a kernel is launched: they can be specialised on, or checked by the launcher."""

from collections.abc import Sequence
from typing import overload

import numpy as np

from tmajit.backends.reference import Concrete, evaluate
from tmajit.ir.core import Op, Value
from tmajit.ir.dtypes import bool_, int64
from tmajit.ir.errors import ArgumentError, CompileError
from tmajit.ir.hardware.targets import Target, default_target
from tmajit.ir.ops import ARITHMETIC
from tmajit.ir.types import scalar
from tmajit.language.core.argument_classes import Field
from tmajit.language.core.context import builder, is_tracing, tracer
from tmajit.language.core.host_values import decided, host_values
from tmajit.language.core.operands import as_tile
from tmajit.language.core.tile import Index, Scalar, Tile, describe
from tmajit.language.elementwise import truth


def _recipe(value: Value) -> list[Op] | None:
    """The ops that compute an integer or bool from the arguments alone, in order, or None if it needs more."""
    ordered: dict[Op, None] = {}
    waiting = [value]
    while waiting:
        current = waiting[-1]
        op = current.made_by("arg", "const", *ARITHMETIC)
        if op is None or current.shape or current.dtype.is_float:
            return None
        missing = [operand for operand in op.operands if operand.op not in ordered]
        if missing:
            waiting.extend(missing)
        else:
            ordered[op] = None
            waiting.pop()
    return list(ordered)


def known_at_launch(x: Index) -> bool:
    return not isinstance(x, Tile) or not is_tracing() or _recipe(x.value) is not None


def check_at_launch(condition: Tile | bool, message: str) -> None:
    """Makes the launcher refuse a call for which the condition is false, wherever in the kernel this stands."""
    if not isinstance(condition, Tile):
        if not condition:
            raise CompileError(message)
        return
    if not is_tracing():
        builder().op("require", [condition.value], message=message)
        return
    recipe = _recipe(condition.value)
    if recipe is None:
        raise CompileError(
            f"this must be checked before the launch, but depends on a value that the kernel computes: {message}",
            fix="do this to the whole tensor, and slice the result",
        )
    b = tracer()
    copies: dict[Value, Value] = {}
    with b.inside(b.kernel.body):
        for op in recipe:
            if op.name != "arg":
                operands = [copies.get(operand, operand) for operand in op.operands]
                copies[op.result] = b.value(op.name, operands, op.result.type, **op.attrs)
        b.op("require", [copies[condition.value]], message=message)


def require(condition: Tile | bool, message: str) -> None:
    """Refuses a call for which the condition is false, with an ArgumentError and before the kernel starts.

    The condition may depend on sizes, int and bool arguments and constants. Unlike `assert`, it costs the GPU nothing.
    """
    if not isinstance(message, str):
        raise CompileError(f"require's message must be a string, got {describe(message)}", fix="pass a constant text")
    if not is_tracing():
        if not condition:
            raise ArgumentError(message)
        return
    holds = truth(condition)
    if not known_at_launch(holds) or tracer().conditional_depth:
        raise CompileError(
            "the launcher checks tj.require, so it can depend only on sizes and on int and bool arguments, "
            "and cannot stand under a run-time branch or loop",
            fix="use `assert`, which the kernel checks",
        )
    check_at_launch(holds if isinstance(holds, Tile) else as_tile(holds), message)


def assume(x: Index, lo: int | None, hi: int | None) -> Index:
    if not isinstance(x, Tile) or x.value.made_by("arg"):
        return x
    return Tile(builder().value("assume", [x.value], x.value.type, lo=lo, hi=hi), weak=True, intent=x.intent)


@overload
def static(x: Index) -> int: ...
@overload
def static(x: float) -> float: ...
@overload
def static(x: Sequence[Index]) -> tuple[int, ...]: ...
def static(x: Tile | float | Sequence[Index]) -> float | tuple[int, ...]:
    """A size or an int argument as a Python int. The kernel is compiled again for each value that it takes."""
    if isinstance(x, tuple | list):
        return tuple(static(item) for item in x)
    if isinstance(x, int | float | np.number):
        return x
    if isinstance(x, Tile) and isinstance(x.value, Concrete) and not x.shape:
        return x.value.data.item()
    if isinstance(x, Tile) and not x.value.made_by("arg") and (number := decided(x.value)) is not None:
        return bool(number) if x.dtype is bool_ else number
    recipe = _recipe(x.value) if isinstance(x, Tile) else None
    if recipe is None or not isinstance(x, Tile):
        raise CompileError(
            f"tj.static takes sizes, int or bool arguments and arithmetic on them; this {describe(x)} is none of them",
            fix="pass the value as a keyword-only constant, or use it at run time",
        )
    known: dict[Value, np.ndarray] = {}
    for op in recipe:
        if op.name == "arg":
            known[op.result] = np.asarray(_specialise(op), np.int64)
        else:
            with np.errstate(all="ignore"):
                known[op.result] = evaluate(op.name, [known[each] for each in op.operands], op.attrs, op.result.type)
    return known[x.value].item()


def _specialise(arg: Op) -> int:
    host = host_values()
    term = host.needed(arg.result, "a static value")
    if arg["index"] < host.arity:
        field = Field(arg["index"], arg["field"], arg.get("axis"))
        number = tracer().statics.setdefault(field, int(tracer().read_field(field)))
        host.steps.add("expect", term.equals(number), is_branch=True)
    else:
        number = host.decide(term, is_branch=True)
    arg.attrs["lo"] = arg.attrs["hi"] = number
    return number


def traced_target() -> Target:
    """The trace then serves only this target."""
    if not is_tracing():
        return default_target()
    host_values().reads_target = True
    return tracer().target


def num_sms() -> Scalar:
    """The number of streaming multiprocessors of the GPU that runs the kernel."""
    return Tile(builder().value("num_sms", [], scalar(int64)), weak=True)
