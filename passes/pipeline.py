"""The passes, in order. Each takes valid IR and leaves valid IR, and none changes its input."""

from collections.abc import Callable

from tmajit.ir.core import Kernel
from tmajit.ir.errors import CompileError
from tmajit.ir.hardware.targets import Target
from tmajit.ir.schedule import Schedule
from tmajit.ir.verifier import verify
from tmajit.passes.layout.assign import layout
from tmajit.passes.layout.subtile import subtile
from tmajit.passes.lower.divide import divide_by_multiplying
from tmajit.passes.lower.expand_math import expand_math
from tmajit.passes.lower.host import split_host
from tmajit.passes.lower.masks import rebase_masks
from tmajit.passes.lower.narrow import narrow
from tmajit.passes.lower.protect_operands import refresh_operands
from tmajit.passes.lower.synchronize import synchronize
from tmajit.passes.lower.timeline import record_timeline
from tmajit.passes.plan.distribute import distribute
from tmajit.passes.plan.legality import check_target
from tmajit.passes.plan.pad_dots import pad_dots
from tmajit.passes.plan.plans import DoesNotFit, check_registers, plans, with_plan
from tmajit.passes.schedule.allocate import allocate
from tmajit.passes.schedule.defer import defer_stores
from tmajit.passes.schedule.overlap import overlap
from tmajit.passes.schedule.rotate import rotate
from tmajit.passes.schedule.shadow import fill_shadows
from tmajit.passes.schedule.turns import pingpong
from tmajit.passes.select.order import order
from tmajit.passes.select.selector import Selector
from tmajit.passes.select.specialize import specialize
from tmajit.passes.select.tensor_memory import TensorMemorySelector
from tmajit.passes.simplify.fold import simplify
from tmajit.passes.simplify.rounding import round_products

Pass = Callable[[Kernel], Kernel]


def _after_planning(target: Target, timeline: int | None) -> dict[str, Pass]:
    selector = TensorMemorySelector if target.mma == "tcgen05" else Selector
    return {
        "distribute": lambda kernel: simplify(pad_dots(distribute(kernel), target)),
        "select": lambda kernel: simplify(selector(kernel, target).run()),
        "order": order,
        "specialize": specialize,
        "layout": layout,
        "subtile": lambda kernel: check_registers(subtile(kernel, target)),
        "overlap": lambda kernel: pingpong(defer_stores(fill_shadows(overlap(rotate(kernel))))),
        "allocate": lambda kernel: allocate(kernel, target),
        "synchronize": synchronize if timeline is None else lambda k: record_timeline(synchronize(k), timeline),
        "expand_math": lambda kernel: rebase_masks(simplify(divide_by_multiplying(expand_math(kernel)))),
        "host": split_host,
        "narrow": lambda kernel: refresh_operands(narrow(kernel)),
    }


def run_passes(traced: Kernel, target: Target, schedule: Schedule, timeline: int | None = None) -> dict[str, Kernel]:
    """The kernel as traced and after each pass, under the first plan that fits."""
    verify(traced, "the tracer")
    check_target(traced, target)
    simple = round_products(simplify(traced))
    verify(simple, "simplify")
    refusals: list[DoesNotFit] = []
    for plan in plans(simple, target, schedule):
        stages = {"trace": traced, "simplify": simple, "plan": (kernel := with_plan(simple, plan, refusals))}
        try:
            for name, run_pass in _after_planning(target, timeline).items():
                stages[name] = kernel = run_pass(kernel)
                verify(kernel, name)
        except DoesNotFit as refusal:
            refusals.append(refusal)
        else:
            return stages
    last = refusals[-1]
    raise CompileError(last.rule, fix=last.fix, loc=last.loc)
