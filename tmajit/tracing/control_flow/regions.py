"""What run-time branches and loops share in carrying the variables that they change."""

from types import CellType
from typing import Any

from tmajit.ir.core import Value
from tmajit.ir.errors import CompileError
from tmajit.language.core.context import tracer, unobserved, user_location
from tmajit.tracing.control_flow.merging import (
    Mismatch,
    extracted,
    is_usable,
    resolved,
)
from tmajit.tracing.control_flow.outer_state import Outcome, Slot
from tmajit.tracing.user_errors import LostNames, display_name


def cells_of(function: Any) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def lose(slot: Slot, mismatch: Mismatch, construct: str) -> None:
    """A variable that cannot be carried is an error only if it is read, since many are mere temporaries."""
    reason, fix = mismatch.args
    reason = f"{reason} (see the {construct} at line {user_location().line})"
    if not slot.is_variable:
        raise CompileError(f"{display_name(slot.name)} {reason}", fix=fix)
    tracer().part(LostNames)[slot.name] = (reason, fix)


def check_usable(value: object) -> None:
    if not is_usable(value):
        raise Mismatch("was made in a `with` block that has ended", "compute it again here")


@unobserved
def carried_values(patterns: dict[Slot, Any], outcome: Outcome) -> list[Value]:
    return [
        value
        for slot, pattern in patterns.items()
        for value in extracted(pattern, resolved(outcome[slot], outcome.items_of))
    ]
