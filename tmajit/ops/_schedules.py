"""How an op's own choice of schedule meets its caller's."""

import dataclasses

import tmajit as tj
from tmajit.language.core.context import is_tracing, tracer
from tmajit.tracing.kernel_calls import KernelCalls

UNSCHEDULED = tj.Schedule()  # for a step beside an op's main kernel, which the caller's schedule is not meant for


def unless_given(own: tj.Schedule) -> tj.Schedule:
    """The op's own, with each field that its caller has set."""
    given = tracer().part(KernelCalls).schedule if is_tracing() else UNSCHEDULED
    return dataclasses.replace(own, **{name: value for name, value in vars(given).items() if value is not None})
