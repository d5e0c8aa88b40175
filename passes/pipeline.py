"""The passes, in order. Each takes valid IR and leaves valid IR, and none changes its input."""

from collections.abc import Callable

from tmajit.ir.core import Kernel
from tmajit.ir.errors import CompileError
from tmajit.ir.schedule import Schedule
from tmajit.ir.targets import Target
from tmajit.ir.verifier import verify
from tmajit.passes.allocate import allocate
from tmajit.passes.defer import defer_stores
from tmajit.passes.distribute import distribute
from tmajit.passes.divide import divide_by_multiplying
from tmajit.passes.expand_math import expand_math
from tmajit.passes.host import split_host
from tmajit.passes.layout import layout
from tmajit.passes.legality import check_target
from tmajit.passes.masks import rebase_masks
from tmajit.passes.narrow import narrow
from tmajit.passes.order import order
from tmajit.passes.overlap import overlap
from tmajit.passes.pad_dots import pad_dots
from tmajit.passes.plan import DoesNotFit, check_registers, plans, with_plan
from tmajit.passes.refresh import refresh_operands
from tmajit.passes.rotate import rotate
from tmajit.passes.rounding import round_products
from tmajit.passes.select import Selector
from tmajit.passes.shadow import fill_shadows
from tmajit.passes.simplify import simplify
from tmajit.passes.specialize import specialize
from tmajit.passes.subtile import subtile
from tmajit.passes.synchronize import synchronize
from tmajit.passes.tensor_memory import TensorMemorySelector
from tmajit.passes.timeline import record_timeline
from tmajit.passes.turns import pingpong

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
