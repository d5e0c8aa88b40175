"""Refuses a plan whose tiles do not fit the registers."""

from tmajit.ir import dtypes as dt
from tmajit.ir.core import Kernel
from tmajit.ir.hardware.targets import REGISTERS_PER_SM
from tmajit.ir.ops import OPS
from tmajit.ir.types import Tile
from tmajit.passes.plan.choices import DoesNotFit, consumer_registers, plan_of

_SPARE_REGISTERS = 24  # addresses, cursors and loop counters beside the accumulators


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
    return kernel
