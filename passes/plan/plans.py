"""Lists the plans to try: roles, consumers and cluster. Later passes follow a plan or report that it does not fit."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tmajit.ir.core import Kernel, Op
from tmajit.ir.dtypes import float32
from tmajit.ir.errors import CompileError
from tmajit.ir.hardware.atoms import LEAST_ROWS
from tmajit.ir.hardware.targets import MAX_THREADS, Target
from tmajit.ir.layouts import WARP, WARPGROUP, round_up
from tmajit.ir.schedule import Schedule
from tmajit.ir.types import Tile
from tmajit.passes.analysis.dot_loads import operand_loads, other_loads
from tmajit.passes.analysis.held_operands import dots_with_held_operands
from tmajit.passes.analysis.recasts import is_tiled, recast_in
from tmajit.passes.analysis.structure import GLOBAL_READS, Structure
from tmajit.passes.choices import BAND, TEAMS, Plan, atom_of, note, target_of, uses_tensor_cores
from tmajit.passes.plan.arrangements import arrange, held_together
from tmajit.passes.plan.recast_dots import recast
from tmajit.passes.plan.skew_loads import skewed_loads, with_marks

_ELEMENTS_PER_THREAD = 32  # enough loads in flight, and still several blocks per SM
_FEW_ACCUMULATORS, _IN_ONE_SUM, _IN_SEVERAL_SUMS = 32, 128, 160  # registers of a thread, with mma.sync
_MOST_ACCUMULATORS = 160  # registers of a thread, beyond which a second warpgroup takes half of the columns


def plans(kernel: Kernel, schedule: Schedule) -> Iterator[Plan]:
    """The plans to try, best first."""
    target = target_of(kernel)
    if grids := kernel.find("grid"):
        yield Plan(grids[0]["warps"] * WARP, cluster=(grids[0].get("cluster", 1),), explicit=True)
        return
    # The last bits of a sum of pieces depend on the tile and on its other rows, which `split=1` promises they do not.
    recasts = recast_in(kernel, target)
    if recasts and not (schedule.split == 1 and any(dot.operands[0].dtype is float32 for dot in recasts)):
        for plan in _plans(Kernel(kernel.name, recast(kernel).body, kernel.attrs), target, schedule):
            yield replace(plan, recasts=True)
    if not schedule.strict and skewed_loads(kernel, target):
        yield from (replace(plan, skews=True) for plan in _plans(with_marks(kernel), target, schedule) if plan.producer)
    yield from _plans(kernel, target, schedule)


def _plans(kernel: Kernel, target: Target, schedule: Schedule) -> Iterator[Plan]:
    dots = [op for op in kernel.find("dot") if uses_tensor_cores(op, target)]
    are_tiled = bool(kernel.find("dot")) and all(map(is_tiled, kernel.find("dot")))
    asked = schedule.plan == "tuned" or (
        schedule.plan is None and (schedule.stages or schedule.cluster or schedule.pingpong)
    )
    rows_by_tma = target.has_scatter4 and kernel.find("gather", "scatter")
    threads = _threads(kernel, dots, target, schedule)
    group = schedule.group or (band_of(kernel) if dots or are_tiled else 1)
    meeting = _meeting_cluster(kernel)
    if schedule.plan != "plain" and (asked or dots or rows_by_tma or are_tiled):
        cluster = _cluster(kernel, target, schedule) or meeting
        tuned = Plan(
            threads=min(round_up(threads, WARPGROUP), 4 * WARPGROUP),
            producer=target.has_tma,
            prefetches=not target.has_tma,
            tma_stores="reduce" if meeting else "all" if target.has_tma else "none",  # a band is not worth staging
            cluster=cluster,
            group=group_of_clusters(group, cluster, schedule),
            stages=schedule.stages,
            overlap=schedule.stages != 1,
            block_per_tile=bool(schedule.block_per_tile or meeting),
            strict=schedule.strict,
        )
        if schedule.pingpong and target.has_wgmma:  # tensor memory overlaps the epilogue without it
            if schedule.consumers not in (None, TEAMS):
                raise CompileError(f"ping-pong has {TEAMS} consumers", fix="leave out `consumers` or `pingpong`")
            tuned = replace(tuned, threads=WARPGROUP, pingpong=True)
        if schedule.cluster is None and not meeting and _suits_pairs(kernel, dots, target):
            rank = len(kernel.find("tiles")[0].operands)
            pairs = (*[1] * (rank - 2), 2, 1)
            yield replace(tuned, cluster=pairs, group=group_of_clusters(group, pairs, schedule), must_pair=True)
        structure = Structure(kernel)
        feeds_more = bool(other_loads(kernel, structure))
        can_park = target.accumulates_in_registers and dots_with_held_operands(kernel, structure, tuned.threads)
        for each in dict.fromkeys((_advised(kernel, tuned, schedule), tuned)):
            if can_park:
                yield replace(each, feeds_all=feeds_more, parks_operands=True)
                if not schedule.strict:
                    yield replace(each, feeds_all=feeds_more, parks_operands=True, loads_parked=True)
            if feeds_more:
                yield replace(each, feeds_all=True)
            yield each
        if schedule.stages is None and tuned.producer:
            yield replace(tuned, overlap=False)
        if tuned.producer and target.mma.scope == "warp":  # with so little shared memory, the rings come first
            yield replace(tuned, tma_stores="none")
        if asked or schedule.strict or schedule.consumers:
            return
    plain = Plan(threads, cluster=meeting, group=group, strict=schedule.strict)
    reduces_by_tma = target.has_tma and not schedule.plan
    if reduces_by_tma:
        yield replace(plain, tma_stores="reduce")
    if not reduces_by_tma or any(op.get("reduce") for op in kernel.find("store", "scatter")):
        yield plain


def band_of(kernel: Kernel) -> int:
    """Bands of rows pay where neighbours along both of the last two axes share an operand."""
    is_planar = any(len(loop["steps"]) > 1 and min(loop["steps"][-2:]) > 1 for loop in kernel.find("tiles"))
    return BAND if is_planar else 1


def group_of_clusters(rows: int, cluster: tuple[int, ...], schedule: Schedule) -> int:
    """The rows of clusters in a band of so many rows of tiles, unless the schedule says."""
    return schedule.group or max(1, rows // math.prod(cluster[-2:-1]))


def _meeting_cluster(kernel: Kernel) -> tuple[int, ...]:
    """Every plan needs this much of a cluster, if the parts of a split loop meet in one."""
    meetings = kernel.find("meet")
    return (meetings[0]["parts"], *[1] * (len(kernel.find("tiles")[0].operands) - 1)) if meetings else ()


def _advised(kernel: Kernel, plan: Plan, schedule: Schedule) -> Plan:
    """With what the model found quicker for the call's sizes. Unlike a schedule, that gives way if it does not fit."""
    if cluster := kernel.attrs.get("advised_cluster"):
        plan = replace(plan, cluster=cluster, group=group_of_clusters(plan.group, cluster, schedule))
    return replace(plan, threads=WARPGROUP, pingpong=True) if kernel.attrs.get("advised_pingpong") else plan


def _suits_pairs(kernel: Kernel, dots: list[Op], target: Target) -> bool:
    large = bool(dots) and all(min(dot.result.shape) >= 128 for dot in dots)
    has_rows = any(len(loop.operands) > 1 for loop in kernel.find("tiles"))
    have_pairs = all(atom_of(dot, target).has_pairs for dot in dots)
    return have_pairs and large and has_rows and not why_no_cluster(kernel, target)


def _threads(kernel: Kernel, dots: list[Op], target: Target, schedule: Schedule) -> int:
    most = WARPGROUP * target.mma.most_warpgroups if dots else MAX_THREADS
    if schedule.consumers:
        return min(schedule.consumers * WARPGROUP, most)
    if schedule.warps:
        return min(round_up(schedule.warps * WARP, WARPGROUP if dots else WARP), most)
    if any(atom_of(dot, target).scope == "warp" for dot in dots):
        return WARPGROUP if _suits_four_warps(kernel, dots, target) else 2 * WARPGROUP
    if dots and not target.accumulates_in_registers:  # one warpgroup would run out of registers
        return most
    if dots:
        alone = arrange(kernel, dots, target, WARPGROUP)
        slabs = max(each.m for each in alone.values()) // LEAST_ROWS
        sizes = {(each.m, each.n) for each in alone.values()}
        held = [sum(alone[dot].m * alone[dot].n for dot in each) for each in held_together(kernel, dots)]
        is_crowded = max([sum(m * n for m, n in sizes), *held]) > _MOST_ACCUMULATORS * WARPGROUP
        return min(WARPGROUP * (3 if slabs == 3 else min(max(slabs, 1 + is_crowded), 2)), most)
    largest = max((r.type.size for op in kernel.walk() for r in op.results if isinstance(r.type, Tile)), default=1)
    wanted = 2 ** math.ceil(math.log2(max(1, largest / _ELEMENTS_PER_THREAD)))
    return min(max(wanted, WARPGROUP), 2 * WARPGROUP if kernel.find("dot") else MAX_THREADS)


def _suits_four_warps(kernel: Kernel, dots: list[Op], target: Target) -> bool:
    """Fewer warps read the operands from shared memory fewer times. But an SM needs eight, of one block or of two."""
    fresh = {dot.result.shape: dot.result for dot in dots if dot.operands[2].constant == 0}
    carried = [[x for x in loop.results if min(x.shape, default=0) > 1] for loop in kernel.find("for", "while")]
    groups = [[*tiles, *fresh.values()] for tiles in carried] + [[dot.result] for dot in dots]
    held = max(sum(math.prod(tile.shape) * tile.dtype.itemsize // 4 for tile in tiles) for tiles in groups)
    loaded = sum(
        math.prod(op.result.shape) * op.result.dtype.itemsize for op in operand_loads(kernel, Structure(kernel))
    )
    stages = 2 if len(dots) == 1 else 1  # the loads of several dots take turns
    rows = max(dot.result.shape[0] for dot in dots)
    is_chained = len(dots) > 1 and rows == LEAST_ROWS  # warps side by side would pass results through memory
    if (target.has_tma or loaded * stages > target.shared_bytes_of_two) and not is_chained:
        return held <= _FEW_ACCUMULATORS * WARPGROUP
    return held <= (_IN_SEVERAL_SUMS if len(dots) > 1 and rows <= WARPGROUP else _IN_ONE_SUM) * WARPGROUP


def _cluster(kernel: Kernel, target: Target, schedule: Schedule) -> tuple[int, ...]:
    loops = kernel.find("tiles")
    asked = schedule.cluster or ()
    if math.prod(asked) == 1:
        return ()
    if not loops:  # the user may have written one that turned out to do nothing
        note(kernel, None, "no cluster: the kernel has no `tiles` loop with any effect")
        return ()
    rank = len(loops[0].operands)
    while len(asked) > rank and asked[-1] == 1:
        asked = asked[:-1]
    if len(asked) > rank:
        raise CompileError(
            f"Schedule.cluster has {len(asked)} axes, but the kernel's tiles have {rank}",
            fix="give one size for each of the last axes of `tj.tiles`",
        )
    if reason := why_no_cluster(kernel, target):
        if schedule.strict:
            raise CompileError(f"the kernel cannot run in clusters: {reason}", fix="leave out `cluster` or `strict`")
        note(kernel, None, f"no cluster: {reason}")
        return ()
    return (1,) * (rank - len(asked)) + asked


def why_no_cluster(kernel: Kernel, target: Target) -> str | None:
    """A short cluster repeats a tile without its side effects, so reading must be all that the repeat does."""
    if not target.has_multicast:
        return f"{target.name} has no multicast"
    structure = Structure(kernel)
    if any(not op.get("relaxed") for op in kernel.find("atomic")):
        return "it uses atomics"
    if not all(structure.is_read_only(op) for op in kernel.find(*GLOBAL_READS)):
        return "it reads a tensor that it also writes"
    return None
