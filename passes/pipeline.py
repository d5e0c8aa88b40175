"""The passes, in order. Each takes valid IR and leaves valid IR, and none changes its input."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from tmajit.ir.core import Kernel
from tmajit.ir.errors import ArgumentError, CompileError
from tmajit.ir.hardware.targets import Target, default_target, target_named
from tmajit.ir.schedule import Schedule
from tmajit.ir.text.parser import parse_kernels
from tmajit.ir.text.printer import print_kernel
from tmajit.ir.verifier import verify
from tmajit.passes.choices import DoesNotFit, note, with_attrs, with_plan
from tmajit.passes.layout.assign import layout
from tmajit.passes.layout.lane_sums import lane_sums
from tmajit.passes.layout.registers import check_registers
from tmajit.passes.layout.subtile import subtile
from tmajit.passes.layout.warp_sums import warp_sums
from tmajit.passes.lower.divide import divide
from tmajit.passes.lower.expand_math import expand_math
from tmajit.passes.lower.host import host
from tmajit.passes.lower.masks import masks
from tmajit.passes.lower.narrow import narrow
from tmajit.passes.lower.pack_halves import pack_halves
from tmajit.passes.lower.protect_operands import protect_operands
from tmajit.passes.lower.synchronize import synchronize
from tmajit.passes.lower.timeline import timeline
from tmajit.passes.lower.widths import widths
from tmajit.passes.plan.cut_products import cut_products
from tmajit.passes.plan.distribute import distribute
from tmajit.passes.plan.legality import check_target
from tmajit.passes.plan.plans import plans
from tmajit.passes.plan.recast_dots import recast_dots
from tmajit.passes.plan.shape_dots import shape_dots
from tmajit.passes.plan.skew_loads import skew_loads
from tmajit.passes.plan.trim import trim
from tmajit.passes.schedule.allocate import allocate
from tmajit.passes.schedule.carry_stores import carry_stores
from tmajit.passes.schedule.fences import fences
from tmajit.passes.schedule.flatten import flatten_loops
from tmajit.passes.schedule.fragments import fragments
from tmajit.passes.schedule.overlap import overlap
from tmajit.passes.schedule.prefetch import prefetch
from tmajit.passes.schedule.turns import pingpong
from tmajit.passes.schedule.unfold import unfold
from tmajit.passes.schedule.unhoist import unhoist
from tmajit.passes.select.instructions import select
from tmajit.passes.select.order import order
from tmajit.passes.select.specialize import specialize
from tmajit.passes.simplify.accumulate import accumulate
from tmajit.passes.simplify.block_accesses import block_accesses
from tmajit.passes.simplify.block_scale import block_scale
from tmajit.passes.simplify.chain_sums import chain_sums
from tmajit.passes.simplify.clip_loads import clip_loads
from tmajit.passes.simplify.delay_scales import delay_scales
from tmajit.passes.simplify.exponentials import exponentials
from tmajit.passes.simplify.factor_sums import factor_sums
from tmajit.passes.simplify.first_trip import first_trip
from tmajit.passes.simplify.fold import simplify
from tmajit.passes.simplify.guard_masks import guard_masks
from tmajit.passes.simplify.hoist_operands import hoist_operands
from tmajit.passes.simplify.induction import count_loops
from tmajit.passes.simplify.join_guards import join_guards
from tmajit.passes.simplify.join_scales import join_scales
from tmajit.passes.simplify.load_in_place import load_in_place
from tmajit.passes.simplify.low_precision import low_precision
from tmajit.passes.simplify.narrow_dots import narrow_dots
from tmajit.passes.simplify.reciprocals import reciprocals
from tmajit.passes.simplify.rounding import round_products
from tmajit.passes.simplify.seek_trips import seek_trips
from tmajit.passes.simplify.skip_trips import skip_trips

Pass = Callable[[Kernel], Kernel]

# How a pass fails on text in which those before it have not settled what it relies on.
_UNMET_ASSUMPTIONS = (AssertionError, AttributeError, LookupError, StopIteration, TypeError, ValueError)

BEFORE_PLANNING: tuple[Pass, ...] = (
    check_target,
    simplify,
    count_loops,
    first_trip,
    block_accesses,
    block_scale,
    low_precision,
    narrow_dots,
    skip_trips,
    clip_loads,
    load_in_place,
    hoist_operands,
    factor_sums,
    seek_trips,
    accumulate,
    chain_sums,
    guard_masks,
    exponentials,
    delay_scales,
    reciprocals,
    simplify,
    join_guards,
    round_products,
    join_scales,
    trim,
)
UNDER_A_PLAN: tuple[Pass, ...] = (
    recast_dots,
    cut_products,
    distribute,
    skew_loads,
    shape_dots,
    simplify,
    select,
    simplify,
    order,
    specialize,
    layout,
    warp_sums,
    lane_sums,
    subtile,
    check_registers,
    flatten_loops,
    overlap,
    carry_stores,
    pingpong,
    fragments,
    prefetch,
    allocate,
    unfold,
    fences,
    unhoist,
    synchronize,
    timeline,
    expand_math,
    divide,
    simplify,
    masks,
    host,
    pack_halves,
    narrow,
    protect_operands,
    widths,
)


def plan(kernel: Kernel) -> Kernel:
    """The best plan, for running passes one by one. A whole compilation goes on to the next if it does not fit."""
    return with_plan(kernel, next(plans(kernel, Schedule())))


PASSES = {each.__name__: each for each in (*BEFORE_PLANNING, plan, *UNDER_A_PLAN)}


def run(passes: Iterable[Pass], stages: dict[str, Kernel]) -> dict[str, Kernel]:
    """Runs passes on the last of the stages, and adds one for each. A pass's second run is called `name-2`."""
    stages, runs, first = dict(stages), Counter(name.partition("-")[0] for name in stages), len(stages)
    try:
        for each in passes:
            after, name = each(next(reversed(stages.values()))), each.__name__
            runs[name] += 1
            stages[name if runs[name] == 1 else f"{name}-{runs[name]}"] = after
        verify(next(reversed(stages.values())), "the last pass")
    except (*_UNMET_ASSUMPTIONS, CompileError) as error:
        if not isinstance(error, DoesNotFit):  # verifying every stage is slow, so it is done only to find the culprit
            verify_stages(dict(list(stages.items())[first:]))
        raise
    return stages


def verify_stages(stages: dict[str, Kernel]) -> None:
    for name, kernel in stages.items():
        verify(kernel, name)


def run_passes(traced: Kernel, target: Target, schedule: Schedule, timeline: int | None = None) -> dict[str, Kernel]:
    """The kernel as traced and after each pass, under the first plan that fits."""
    verify(traced, "the tracer")
    start = with_attrs(traced, target=target.name, **({} if timeline is None else {"timeline": timeline}))
    if schedule.split == 1:  # a row's bits may then depend neither on the tiles nor on the rows beside it
        start = with_attrs(start, keeps_wide_dots=True, promises_bits=True)
    unplanned = run(BEFORE_PLANNING, {"trace": start})
    simple = next(reversed(unplanned.values()))
    refusals: list[DoesNotFit] = []
    for candidate in plans(simple, schedule):
        planned = with_plan(simple, candidate)
        for refusal in refusals:
            note(planned, None, f"a faster plan does not fit: {refusal.rule}")
        try:
            return run(UNDER_A_PLAN, unplanned | {"plan": planned})
        except DoesNotFit as refusal:
            refusals.append(refusal)
    last = refusals[-1]
    if any(dot.get("block_scaled") for dot in simple.find("dot")):
        return run_passes(with_attrs(traced, widens_scaled_dots=f"with it {last.rule}"), target, schedule, timeline)
    if simple.attrs.get("narrows_dots"):
        return run_passes(with_attrs(traced, keeps_wide_dots=True), target, schedule, timeline)
    raise CompileError(last.rule, fix=last.fix, loc=last.loc)


def optimize_text(text: str, names: Sequence[str], target: str | None = None, source: str = "<ir>") -> str:
    """IR text after the passes of these names. `source` names the text in errors."""
    return "\n".join(print_kernel(_optimized(kernel, names, target)) for kernel in parse_kernels(text, source))


def _optimized(kernel: Kernel, names: Sequence[str], target: str | None) -> Kernel:
    verify(kernel, "parsing")
    chosen = target_named(target or kernel.attrs.get("target") or default_target().name)
    kernel = with_attrs(kernel, target=chosen.name)
    for name in names:
        if name not in PASSES:
            raise ArgumentError(f"there is no pass {name!r}", fix=f"use any of {', '.join(PASSES)}")
        try:
            kernel = run([PASSES[name]], {"text": kernel})[name]
        except _UNMET_ASSUMPTIONS as error:
            raise ArgumentError(
                f"the pass {name!r} cannot run on this text ({error!r})",
                fix=f"first run those before it, in the order {', '.join(PASSES)}",
            ) from None
    return kernel
