"""Warp, named and cluster barriers, fences, and the register pool."""

from collections import defaultdict
from dataclasses import dataclass, field
from math import prod

import numpy as np

from tmajit.ir.errors import KernelFault

from ..decode import Form, decodes, do_nothing, uniform
from ..lanes import WARP_SIZE, Lanes, lanes_of
from ..machine import Cluster, Cta, Run, Wait, Warp
from ..vector_clocks import GLOBAL_PROXY, NOTHING, SHARED_PROXY, Clock, join
from .atomics import SCOPES, acquire_observed
from .collectives import teams

NAMED_BARRIERS = 16
REGISTERS_PER_SM = 65536


@dataclass(eq=False)
class Round:
    """One use of a barrier."""

    expected: int | None = None  # in threads; None for all that have not exited
    arrived: dict[Warp, int] = field(default_factory=dict)  # the lanes of each warp
    warps: int = 0  # that have arrived with all their live lanes
    clock: Clock = field(default_factory=lambda: NOTHING)
    votes: int = 0
    voters: int = 0
    is_complete: bool = False

    def arrive(self, warp: Warp, lanes: Lanes, clock: Clock) -> None:
        self.clock = join(self.clock, clock)
        self.arrived[warp] = self.arrived.get(warp, 0) | lanes.bits
        self.warps += not warp.live & ~self.arrived[warp]

    def recount(self) -> None:
        """After an exit, which may have been all that a warp's other lanes waited for."""
        counted = [warp for warp in self.arrived if warp.live or self.expected is not None]
        self.warps = sum(not warp.live & ~self.arrived[warp] for warp in counted)


class NamedBarriers:
    def __init__(self, cta: Cta) -> None:
        self.cta = cta
        self.rounds: dict[int, Round] = {}
        cta.on_thread_exit.append(self._after_exit)

    def arrive(self, number: int, expected: int | None, warp: Warp, lanes: Lanes) -> Round:
        threads = len(self.cta.warps) * WARP_SIZE
        if number >= NAMED_BARRIERS:
            raise KernelFault(f"a CTA has barriers 0 to {NAMED_BARRIERS - 1}, got {number}")
        if expected is not None and (expected % WARP_SIZE or not expected):
            raise KernelFault(f"a barrier's thread count must be a positive multiple of {WARP_SIZE}, got {expected}")
        current = self.rounds.get(number) or self.rounds.setdefault(number, Round(expected))
        if (current.expected or threads) != (expected or threads):
            raise KernelFault(
                f"this warp expects {expected or 'all'} threads at barrier {number}, but those already there expect "
                f"{current.expected or 'all'}",
                fix="give each group of warps a barrier number of its own",
            )
        if current.arrived.get(warp, 0) & lanes.bits:
            raise KernelFault(f"this warp arrives at barrier {number} a second time before the barrier has completed")
        current.arrive(warp, lanes, warp.knowledge.of_any(lanes))
        self._complete_if_full(number)
        return current

    def warps_expected(self, current: Round) -> int:
        return self.cta.live_warps if current.expected is None else current.expected // WARP_SIZE

    def _complete_if_full(self, number: int) -> None:
        current = self.rounds[number]
        if current.warps >= self.warps_expected(current):
            if current.expected is None:
                current.clock = join(current.clock, self.cta.exited)
            current.is_complete = True
            del self.rounds[number]

    def _after_exit(self) -> None:
        for number, current in list(self.rounds.items()):
            current.recount()
            self._complete_if_full(number)


@decodes("bar", "barrier")
def _named_barrier(form: Form) -> Run:
    form.flag("cta")
    mode = form.need("sync", "arrive", "red")
    form.instruction.is_aligned = form.flag("aligned") or form.name == "bar"
    operands = form.operands(*{"sync": (1, 2), "arrive": (2,), "red": (3, 4)}[mode])
    op = form.need("popc", "and", "or") if mode == "red" else None
    if op:
        write = form.writer(operands[0], form.need("u32" if op == "popc" else "pred"))
        vote, operands = form.reader(operands[-1], "pred"), operands[1:-1]
    readers = [operand if isinstance(operand, int) else form.reader(operand, "u32") for operand in operands]

    def run(warp: Warp, lanes: Lanes) -> Wait | None:
        number, *count = (
            read if isinstance(read, int) else uniform(read(warp.registers), lanes, "a barrier's number and count")
            for read in readers
        )
        barriers = warp.cta.state(NamedBarriers)
        current = barriers.arrive(number, count[0] if count else None, warp, lanes)
        if mode == "arrive":
            return None
        if op:
            current.votes += int(np.count_nonzero(vote(warp.registers)[lanes.index]))
            current.voters += len(lanes.members)

        def finish() -> None:
            warp.knowledge.learn_from_barrier(lanes, current.clock)
            if op:
                outcomes = {"and": current.votes == current.voters, "or": current.votes > 0}
                write(warp, lanes, np.full(WARP_SIZE, outcomes.get(op, np.uint32(current.votes))))

        def describe() -> str:
            expected = barriers.warps_expected(current) * WARP_SIZE
            return (
                f"at barrier {number}: {expected - current.warps * WARP_SIZE} of its {expected} threads are still due"
            )

        return Wait(lambda: current.is_complete, describe, finish)

    return run


def _warp_rounds(warp: Warp) -> dict[int, Round]:
    return defaultdict(Round)


@decodes("bar.warp.sync")
def _warp_barrier(form: Form) -> Run:
    read = form.reader(form.operands(1)[0], "b32")
    form.instruction.is_meeting_point = True

    def run(warp: Warp, lanes: Lanes) -> Wait | None:
        knowledge, masks = warp.knowledge, read(warp.registers)
        if lanes.bits == warp.live and not any(mask & warp.live != warp.live for mask in set(masks.tolist())):
            knowledge.learn_from_barrier(lanes, knowledge.of_any(lanes))
            return None
        # Lanes may meet at different bar.warp.sync instructions, as long as their masks agree.
        rounds = warp.state(_warp_rounds)
        joined = []
        for team in teams(masks, lanes):
            mask = int(masks[team.members[0]])
            if not mask & warp.live & ~rounds[mask].arrived.get(warp, 0):
                del rounds[mask]
            rounds[mask].arrive(warp, team, knowledge.of_any(team))
            joined.append((mask, rounds[mask]))

        def absent() -> int:
            return sum(mask & warp.live & ~current.arrived[warp] for mask, current in joined)

        def finish() -> None:
            for _, current in joined:
                knowledge.learn(lanes_of(current.arrived[warp]), current.clock)

        return Wait(lambda: not absent(), lambda: f"for lanes {absent():#010x} of the same warp", finish)

    return run


class ClusterBarrier:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.current = Round()
        self.unawaited: dict[Warp, list[tuple[int, Round]]] = defaultdict(list)  # lanes that have arrived in a round
        for cta in cluster.ctas:
            cta.on_thread_exit.append(self._after_exit)

    def arrive(self, warp: Warp, lanes: Lanes, clock: Clock) -> None:
        if any(bits & lanes.bits for bits, _ in self.unawaited[warp]):
            raise KernelFault("these threads arrive at the cluster barrier again without having waited for it")
        self.unawaited[warp].append((lanes.bits, self.current))
        self.current.arrive(warp, lanes, clock)
        self._complete_if_full()

    def rounds_to_await(self, warp: Warp, lanes: Lanes) -> list[Round]:
        joined = self.unawaited[warp]
        if lanes.bits & ~sum(bits for bits, _ in joined):
            raise KernelFault("these threads wait for the cluster barrier without having arrived at it")
        self.unawaited[warp] = [(bits & ~lanes.bits, current) for bits, current in joined if bits & ~lanes.bits]
        return [current for bits, current in joined if bits & lanes.bits]

    def warps_due(self) -> int:
        return sum(cta.live_warps for cta in self.cluster.ctas) - self.current.warps

    def _complete_if_full(self) -> None:
        if self.warps_due() <= 0:
            for cta in self.cluster.ctas:
                self.current.clock = join(self.current.clock, join(cta.exited, cta.started))
            self.current.is_complete = True
            self.current = Round()

    def _after_exit(self) -> None:
        self.current.recount()
        self._complete_if_full()


@decodes("barrier.cluster.arrive")
def _cluster_arrive(form: Form) -> Run:
    form.operands(0)
    is_relaxed = form.take("release", "relaxed") == "relaxed"
    form.instruction.is_aligned = form.flag("aligned")

    def run(warp: Warp, lanes: Lanes) -> None:
        clock = warp.knowledge.fenced if is_relaxed else warp.knowledge.of_any(lanes)
        warp.cluster.state(ClusterBarrier).arrive(warp, lanes, clock)

    return run


@decodes("barrier.cluster.wait")
def _cluster_wait(form: Form) -> Run:
    form.operands(0)
    form.flag("acquire")
    form.instruction.is_aligned = form.flag("aligned")

    def run(warp: Warp, lanes: Lanes) -> Wait:
        barrier = warp.cluster.state(ClusterBarrier)
        rounds = barrier.rounds_to_await(warp, lanes)
        return Wait(
            lambda: rounds[-1].is_complete,
            lambda: f"at the cluster barrier: {barrier.warps_due()} warps are still due",
            lambda: warp.knowledge.learn(lanes, rounds[-1].clock),
        )

    return run


@decodes("fence", "membar")
def _fence(form: Form) -> Run:
    form.operands(0)
    form.flag("mbarrier_init")
    semantics = form.take("sc", "acq_rel", "acquire", "release")
    form.take("sync_restrict::shared::cta", "sync_restrict::shared::cluster")
    reaches_gpu = form.need(*SCOPES, "gl") not in ("cta", "cluster")

    def run(warp: Warp, lanes: Lanes) -> None:
        knowledge = warp.knowledge
        if semantics != "release":
            acquire_observed(warp, lanes, reaches_gpu)
        if semantics != "acquire":
            knowledge.fenced = join(knowledge.fenced, knowledge.of_any(lanes))
            if reaches_gpu:
                knowledge.fenced_for_gpu = knowledge.fenced

    return run


@decodes("fence.proxy.async")
def _proxy_fence(form: Form) -> Run:
    form.operands(0)
    space = form.take("global", "shared::cta", "shared::cluster")
    rows = [SHARED_PROXY, GLOBAL_PROXY] if space is None else [GLOBAL_PROXY if space == "global" else SHARED_PROXY]
    return lambda warp, lanes: warp.knowledge.fence(lanes, rows)


class RegisterPool:
    def __init__(self, cta: Cta) -> None:
        self.free = 0
        self.held: dict[Warp, int] = {}


def _registers_at_entry(form: Form) -> int | None:
    directives = form.program.entry.directives
    if directives.get("maxnreg"):
        return directives["maxnreg"][0]
    threads = prod(directives.get("reqntid") or directives.get("maxntid") or [0])
    ctas = prod(directives.get("minnctapersm") or [0])
    return min(REGISTERS_PER_SM // (threads * ctas) // 8 * 8, 256) if threads and ctas else None


@decodes("setmaxnreg")
def _set_register_count(form: Form) -> Run:
    grows = form.need("inc", "dec") == "inc"
    form.aligned()
    form.need("u32")
    count, at_entry = form.constant(form.operands(1)[0]), _registers_at_entry(form)
    if count not in range(24, 257, 8):
        raise form.error(f"setmaxnreg takes a multiple of 8 from 24 to 256, got {count}")
    if at_entry is None:
        return do_nothing  # ptxas drops the instruction from a kernel that does not bound its registers

    def run(warp: Warp, lanes: Lanes) -> Wait:
        pool = warp.cta.state(RegisterPool)
        held = pool.held.get(warp, at_entry)
        if count != held and grows != (count > held):
            raise KernelFault(f"setmaxnreg.{'inc' if grows else 'dec'} cannot go from {held} registers to {count}")

        def finish() -> None:
            pool.free -= count - held
            pool.held[warp] = count

        return Wait(
            lambda: pool.free >= count - held,
            lambda: f"to grow from {held} to {count} registers a thread, but other warps gave up only {pool.free}",
            finish,
        )

    return run
