"""What tiles take of the registers. Refuses a plan in which they do not fit."""

import math

from tmajit.ir import dtypes as dt
from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.hardware.targets import REGISTERS_PER_SM
from tmajit.ir.ops import OPS
from tmajit.ir.types import Tile
from tmajit.passes.choices import DoesNotFit, consumer_registers, plan_of, warn, with_attrs

_SPARE_REGISTERS = 24  # addresses, cursors and loop counters beside the accumulators


def elements(value: Value) -> int:
    return value.layout.register_count(value.shape) if value.is_tile else 1


def registers(value: Value) -> int:
    """Scalars count among the spare registers. Indices are mostly narrowed to 32 bits, and bools are predicates."""
    if not value.is_tile:
        return 0
    bits = value.dtype.bits if value.dtype.is_float else min(value.dtype.bits, 32)
    return math.ceil(elements(value) * max(bits, 16) / 32)


def check_registers(kernel: Kernel) -> Kernel:
    """Runs once tiles have layouts. A plain plan may spill; a tuned one must hold its accumulators."""
    plan = plan_of(kernel)
    for op in kernel.walk():
        for result in op.results:
            is_index = OPS[op.name].elementwise and result.dtype is dt.int64  # used up as it is made
            if not result.is_tile or op.name in ("const", "broadcast") or is_index:
                continue
            assert isinstance(result.type, Tile)
            needed = result.type.size * result.dtype.itemsize // 4
            available = REGISTERS_PER_SM
            if op.name == "wgmma":
                threads = result.layout.threads
                budget = consumer_registers(plan.consumers) if plan.producer else REGISTERS_PER_SM // threads
                # ptxas can spill between two wgmma instructions, but not within one.
                needed = needed if plan.producer else threads * min(result.shape[1], 256) // 2
                available = (budget - _SPARE_REGISTERS) * threads
            if needed > available:
                raise DoesNotFit(
                    f"a {result.dtype} tile of shape {result.shape} needs {needed} registers, "
                    f"and {available} are available",
                    fix="use smaller tiles",
                    loc=op.loc,
                )
    return _with_warnings(kernel)


def _with_warnings(kernel: Kernel) -> Kernel:
    """What a loop carries is in registers throughout, so too much of it is sure to spill on every trip."""
    kernel, plan = with_attrs(kernel), plan_of(kernel)
    for loop in kernel.find("for", "while"):
        tiles = [value for value in loop.results if value.is_tile]
        needed = sum(map(registers, tiles))
        threads = max((value.layout.threads for value in tiles), default=1)
        available = consumer_registers(plan.consumers) if plan.producer else min(255, REGISTERS_PER_SM // threads)
        if needed > available:
            warn_of_spill(kernel, loop, needed, available)
    return kernel


def warn_of_spill(kernel: Kernel, loop: Op, needed: int, available: int) -> None:
    text = f"this loop spills: its tiles take {needed} registers a thread, of {available}; use smaller tiles"
    if not any(f"{loop.loc}: this loop spills" in each for each in kernel.attrs.get("warnings", ())):
        warn(kernel, loop, text)
