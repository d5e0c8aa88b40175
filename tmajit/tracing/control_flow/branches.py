"""Traces a run-time branch."""

from collections.abc import Callable, Sequence
from types import CellType
from typing import Any

from tmajit.ir.core import Block, Value
from tmajit.ir.dtypes import bool_
from tmajit.ir.errors import CompileError
from tmajit.ir.ops import ARITHMETIC, OPS
from tmajit.language.core.context import tracer, unobserved
from tmajit.tracing.control_flow.aliased_lists import lists_in
from tmajit.tracing.control_flow.merging import (
    Mismatch,
    filled,
    resolved,
    same,
    unify,
)
from tmajit.tracing.control_flow.outer_state import OuterState, Regions, Slot
from tmajit.tracing.control_flow.regions import carried_values, check_usable, lose
from tmajit.tracing.python_objects import ABSENT
from tmajit.tracing.user_errors import LostNames

MAX_SPECULATED_OPS = 24


def branch(condition: Value, arms: Sequence[Callable[[], object]]) -> Any:
    """Emits an `if` over two functions, and returns their merged result."""
    b = tracer()
    state = OuterState([("", arm) for arm in arms])
    known_reasons = dict(b.part(LostNames))
    result = Slot(CellType(), 0, "", ABSENT)
    blocks, outcomes = [Block(), Block()], []
    for arm, block in zip(arms, blocks, strict=True):
        with b.inside(block), state.running():
            value = arm()
            outcomes.append(state.rewind())
        outcomes[-1].changes[result] = value

    patterns: dict[Slot, Any] = {}
    rebound: list[Slot] = []
    lost: list[Slot] = []
    for slot in {**outcomes[0].changes, **outcomes[1].changes}:
        if same(outcomes[0][slot], outcomes[1][slot]):
            slot.set(outcomes[0][slot])
            continue
        try:
            for outcome, block in zip(outcomes, blocks, strict=True):
                with b.inside(block):
                    check_usable(outcome[slot])
            patterns[slot] = unify(*(resolved(outcome[slot], outcome.items_of) for outcome in outcomes))
            rebound.append(slot)
        except Mismatch as mismatch:
            if slot is result:
                raise CompileError(f"this expression {mismatch.args[0]}", fix=mismatch.args[1]) from None
            lost_within = any(outcome[slot] is ABSENT for outcome in outcomes) and slot.entry is not ABSENT
            if not (lost_within and b.part(LostNames).get(slot.name) is not known_reasons.get(slot.name)):
                lose(slot, mismatch, "`if`")
            lost.append(slot)

    for outcome, block in zip(outcomes, blocks, strict=True):
        with b.inside(block):
            b.op("yield", carried_values(patterns, outcome))
    sources = [lists_in(outcome[slot] for slot in rebound) for outcome in outcomes]
    results = iter(_emit_if(condition, blocks))
    merged = {slot: filled(pattern, results) for slot, pattern in patterns.items()}
    for slot, value in (merged | dict.fromkeys(lost, ABSENT)).items():
        slot.set(value)
    b.part(Regions).frozen.add_if_aliased(sources, lists_in(merged.values()))
    assert isinstance(result.holder, CellType)
    return result.holder.cell_contents


@unobserved
def _emit_if(condition: Value, blocks: list[Block]) -> list[Value]:
    """A few scalar operations are done on both paths, so that the passes see conditions and bounds as arithmetic."""
    b = tracer()
    ops = [op for block in blocks for op in block.ops[:-1]]
    own = [op for op in ops if not (OPS[op.name].pure and not op.blocks and b.spare.issuperset(op.results))]
    is_arithmetic = all(op.name == "const" or (op.name in ARITHMETIC and op.name != "assume") for op in own)
    values = [*(value for op in own for value in op.results), *blocks[0].yielded]
    if len(own) > MAX_SPECULATED_OPS or not is_arithmetic or any(value.shape for value in values):
        return b.op("if", [condition], [value.type for value in blocks[0].yielded], blocks).results
    b.adopt(ops)
    return [_select(condition, x, y) for x, y in zip(blocks[0].yielded, blocks[1].yielded, strict=True)]


def _select(condition: Value, x: Value, y: Value) -> Value:
    b = tracer()
    if x.dtype is bool_ and (y is condition or y.constant is False):
        return b.apply("and", condition, x)
    if x.dtype is bool_ and (x is condition or x.constant is True):
        return b.apply("or", condition, y)
    return b.select(condition, x, y)
