"""Fixes roles, consumers, cluster and register budgets. Later passes follow a plan or report that it does not fit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

from tmajit.ir import dtypes as dt
from tmajit.ir.core import Kernel, Op
from tmajit.ir.errors import CompileError
from tmajit.ir.hardware.targets import MAX_THREADS, REGISTERS_PER_SM, Target
from tmajit.ir.layouts import WARP, WARPGROUP, round_up
from tmajit.ir.ops import OPS
from tmajit.ir.schedule import Schedule
from tmajit.ir.types import Tile
from tmajit.passes.analysis.structure import GLOBAL_READS, Structure
from tmajit.passes.plan.scales import scale_loads

LOAD, MMA, COMPUTE = "load", "mma", "compute"  # the roles, which are also the values of an op's `side`

TEAMS = 2  # in ping-pong

_MMA_TYPES = (dt.float16, dt.bfloat16, dt.float8_e4m3fn, dt.float8_e5m2)
_ELEMENTS_PER_THREAD = 32  # enough loads in flight, and still several blocks per SM
_SPARE_REGISTERS = 24  # addresses, cursors and loop counters beside the accumulators
_CONSUMER_REGISTERS = {1: 248, 2: 232, 3: 160, 4: 112}


class DoesNotFit(CompileError):
    """The next plan is tried; the user sees this only if none is left."""


@dataclass(frozen=True)
class Plan:
    threads: int  # that compute
    producer: bool = False  # whether another role loads ahead of them
    tma_stores: str = "none"  # "none", "reduce" or "all"
    cluster: tuple[int, ...] = ()  # blocks along each axis of `tiles`
    group: int = 1
    stages: int | None = None  # None: as many as fit
    overlap: bool = True  # dots may stay in flight, which costs registers and a second stage
    feeds_scales: bool = False  # the producer also loads the small tiles that a loop combines with a dot's result
    pingpong: bool = False  # two teams of `threads` take tiles in turn
    must_pair: bool = False  # the cluster is there only for MMAs that span two blocks
    strict: bool = False
    explicit: bool = False  # the user wrote the schedule, in `hw`

    @property
    def is_tuned(self) -> bool:
        return self.tma_stores == "all"

    @property
    def consumers(self) -> int:
        return self.threads // WARPGROUP * (TEAMS if self.pingpong else 1)

    @property
    def cluster_size(self) -> int:
        return math.prod(self.cluster)


def plan_of(kernel: Kernel) -> Plan:
    return Plan(**kernel.attrs["plan"])


def with_plan(kernel: Kernel, plan: Plan, refusals: Sequence[DoesNotFit] = ()) -> Kernel:
    planned = Kernel(kernel.name, kernel.body, kernel.attrs | {"plan": asdict(plan)})
    for refusal in refusals:
        note(planned, None, f"a faster plan does not fit: {refusal.rule}")
    return planned


def note(kernel: Kernel, op: Op | None, text: str) -> None:
    """Adds a line to `explain()`."""
    line = f"line {op.loc.line}: {text}" if op and op.loc else text
    if line not in kernel.attrs.get("notes", ()):
        kernel.attrs["notes"] = (*kernel.attrs.get("notes", ()), line)


def uses_tensor_cores(dot: Op, target: Target) -> bool:
    dtype = dot.operands[0].dtype
    if dtype in (dt.int8, dt.uint8):
        return target.mma is not None and target.has_integer_mma
    return target.mma is not None and (dtype in _MMA_TYPES or (dtype is dt.float32 and dot.get("precision") == "tf32"))


def consumer_registers(warpgroups: int) -> int:
    return _CONSUMER_REGISTERS[warpgroups]


def plans(kernel: Kernel, target: Target, schedule: Schedule) -> Iterator[Plan]:
    """The plans to try, best first."""
    if grids := kernel.find("grid"):
        yield Plan(grids[0]["warps"] * WARP, cluster=(grids[0].get("cluster", 1),), explicit=True)
        return
    dots = [op for op in kernel.find("dot") if uses_tensor_cores(op, target)]
    asked = schedule.plan == "tuned" or (
        schedule.plan is None and (schedule.stages or schedule.cluster or schedule.pingpong)
    )
    rows_by_tma = target.has_scatter4 and kernel.find("gather", "scatter")
    threads = _threads(kernel, dots, target, schedule)
    # Bands of rows pay where neighbours along both of the last two axes share an operand.
    planar = any(len(loop["steps"]) > 1 and min(loop["steps"][-2:]) > 1 for loop in kernel.find("tiles"))
    group = schedule.group or (16 if dots and planar else 1)
    if schedule.plan != "plain" and (asked or dots or rows_by_tma):
        cluster = _cluster(kernel, target, schedule)
        tuned = Plan(
            threads=min(round_up(threads, WARPGROUP), 4 * WARPGROUP),
            producer=True,
            tma_stores="all",
            cluster=cluster,
            group=schedule.group or max(1, group // math.prod(cluster[-2:-1])),
            stages=schedule.stages,
            overlap=schedule.stages != 1,
            strict=schedule.strict,
        )
        if schedule.pingpong and target.mma == "wgmma":  # tensor memory overlaps the epilogue without it
            if schedule.consumers not in (None, TEAMS):
                raise CompileError(f"ping-pong has {TEAMS} consumers", fix="leave out `consumers` or `pingpong`")
            tuned = replace(tuned, threads=WARPGROUP, pingpong=True)
        if schedule.cluster is None and _suits_pairs(kernel, dots, target):
            rank = len(kernel.find("tiles")[0].operands)
            yield replace(
                tuned, cluster=(*[1] * (rank - 2), 2, 1), group=schedule.group or max(1, group // 2), must_pair=True
            )
        if target.mma == "wgmma" and any(dot in dots for dot in scale_loads(kernel).values()):
            yield replace(tuned, feeds_scales=True)
        yield tuned
        if schedule.stages is None:
            yield replace(tuned, stages=1, overlap=False)
        if asked or schedule.strict or schedule.consumers:
            return
    yield Plan(threads, tma_stores="none" if schedule.plan else "reduce", group=group, strict=schedule.strict)


def _suits_pairs(kernel: Kernel, dots: list[Op], target: Target) -> bool:
    large = bool(dots) and all(min(dot.result.shape) >= 128 for dot in dots)
    has_rows = any(len(loop.operands) > 1 for loop in kernel.find("tiles"))
    return target.mma == "tcgen05" and large and has_rows and not _why_no_cluster(kernel, target)


def _threads(kernel: Kernel, dots: list[Op], target: Target, schedule: Schedule) -> int:
    most = MAX_THREADS if not dots else WARPGROUP * (2 if target.mma == "tcgen05" else 4)
    if schedule.consumers:
        return min(schedule.consumers * WARPGROUP, most)
    if schedule.warps:
        return min(round_up(schedule.warps * WARP, WARPGROUP if dots else WARP), most)
    if dots and target.mma == "tcgen05":  # rows are padded to 128, and one warpgroup would run out of registers
        return most
    if dots:
        rows = max(dot.result.shape[0] for dot in dots)
        slabs = -(-rows // 64)
        return min(WARPGROUP * (3 if slabs == 3 else min(slabs, 2)), most)
    largest = max((r.type.size for op in kernel.walk() for r in op.results if isinstance(r.type, Tile)), default=1)
    wanted = 2 ** math.ceil(math.log2(max(1, largest / _ELEMENTS_PER_THREAD)))
    return min(max(wanted, WARPGROUP), 2 * WARPGROUP if kernel.find("dot") else MAX_THREADS)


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
    if reason := _why_no_cluster(kernel, target):
        if schedule.strict:
            raise CompileError(f"the kernel cannot run in clusters: {reason}", fix="leave out `cluster` or `strict`")
        note(kernel, None, f"no cluster: {reason}")
        return ()
    return (1,) * (rank - len(asked)) + asked


def _why_no_cluster(kernel: Kernel, target: Target) -> str | None:
    """A short cluster repeats a tile without its side effects, so reading must be all that the repeat does."""
    if not target.has_multicast:
        return f"{target.name} has no multicast"
    structure = Structure(kernel)
    if any(not op.get("relaxed") for op in kernel.find("atomic")):
        return "it uses atomics"
    if not all(structure.is_read_only(op) for op in kernel.find(*GLOBAL_READS)):
        return "it reads a tensor that it also writes"
    return None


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


def compute_threads(kernel: Kernel, structure: Structure, op: Op) -> int:
    """How many threads run an op together."""
    role = structure.role_of(op)
    return role["warps"] * WARP if role else plan_of(kernel).threads
