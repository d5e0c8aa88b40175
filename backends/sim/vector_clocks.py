"""Vector clocks: which accesses a thread is ordered after.

An *agent* is anything whose accesses finish in order: a thread, a thread's bulk stores, a warpgroup's MMAs, the
copies that signal one mbarrier. An access leaves a *stamp*, `time << AGENT_BITS | agent`. A clock holds, for each
agent, the greatest stamp known to have finished. Its first row is plain ordering; each other row holds the part of
that knowledge which has also passed through one kind of fence. Clocks are never changed in place.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from .instruction import Instruction
from .lanes import WARP_SIZE, Lanes

AGENT_BITS = 20
AGENT_MASK = (1 << AGENT_BITS) - 1
ORDERED, SHARED_PROXY, GLOBAL_PROXY, TENSOR_FENCED = range(4)
ANY_PROXY = slice(ORDERED, TENSOR_FENCED)  # the completion of an asynchronous operation includes a proxy fence
EVERY_ROW = slice(None)
WIDTH_STEP = 128

Clock = np.ndarray
NOTHING: Clock = np.zeros((4, 1), np.int64)


def last_stamp(time: int | np.ndarray) -> int | np.ndarray:
    return time << AGENT_BITS | AGENT_MASK


def _widened(clock: Clock, width: int) -> Clock:
    wide = np.zeros((len(clock), width), np.int64)
    wide[:, : clock.shape[1]] = clock
    return wide


def join(a: Clock, b: Clock) -> Clock:
    if a is b or b is NOTHING:
        return a
    if a is NOTHING:
        return b
    if a.shape[1] < b.shape[1]:
        a = _widened(a, b.shape[1])
    elif b.shape[1] < a.shape[1]:
        b = _widened(b, a.shape[1])
    return np.maximum(a, b)


def meet(a: Clock, b: Clock) -> Clock:
    width = min(a.shape[1], b.shape[1])
    return np.minimum(a[:, :width], b[:, :width])


def _with_room_for(clock: Clock, agent: int) -> Clock:
    """A copy. Its last column stays zero: `covers` sends there the agents that it is too narrow to have heard of."""
    if agent + 1 < clock.shape[1]:
        return clock.copy()
    return _widened(clock, ((agent + 1) // WIDTH_STEP + 1) * WIDTH_STEP)


def advanced(clock: Clock, agents: int | np.ndarray, time: int | np.ndarray, rows: int | slice = ORDERED) -> Clock:
    """`clock`, knowing also what `agents` (in rising order) did up to `time`."""
    result = _with_room_for(clock, agents if isinstance(agents, int) else agents.item(-1))
    result[rows, agents] = np.maximum(result[rows, agents], last_stamp(time))
    return result


def covers(row: np.ndarray, stamps: np.ndarray) -> np.ndarray:
    return row.take(stamps & AGENT_MASK, mode="clip") >= stamps


def knows(clock: Clock, stamp: int, row: int = ORDERED) -> bool:
    agent = stamp & AGENT_MASK
    return agent < clock.shape[1] and clock.item(row, agent) >= stamp


class Agents:
    """Numbers the agents of one cluster."""

    def __init__(self) -> None:
        self.count = 0
        self.spare: list[int] = []

    def one_per_lane(self) -> int:
        self.count += WARP_SIZE
        return self.count - WARP_SIZE

    def one(self) -> int:
        if not self.spare:
            first = self.one_per_lane()
            self.spare = list(range(first, first + WARP_SIZE))
        return self.spare.pop()


@dataclass(eq=False)
class Release:
    """What a releasing atomic left at an address, chained to what earlier ones left there."""

    unit: Unit
    clock: Clock
    earlier: Release | None
    in_cluster: Clock  # joined over the releases of the chain that this cluster made
    for_gpu: Clock  # the part of `clock` that other clusters may rely on


@dataclass(eq=False)
class Unit:
    """Work that only atomics can order against other work: an iteration of `tiles`, or else a whole cluster."""

    number: int
    cluster: int
    tile: int | None
    # The stamp of each acquiring access, what it read from, and whether its scope was the whole GPU.
    acquired: list[tuple[int, Release, bool]] = field(default_factory=list)

    def released_by(self, other: Unit, row: np.ndarray) -> Clock:
        """What a thread of this unit, whose clock has `row`, knows of `other` through chains of atomics."""
        known = NOTHING
        visited: set[Release] = set()
        frontier = [(self, row)]
        while frontier:
            unit, view = frontier.pop()
            for stamp, latest, reaches_gpu in unit.acquired:
                if view.take(stamp & AGENT_MASK, mode="clip") < stamp:
                    continue
                release: Release | None = latest
                while release and release not in visited:
                    visited.add(release)
                    is_near = release.unit.cluster == unit.cluster
                    clock = release.clock if is_near else release.for_gpu if reaches_gpu else NOTHING
                    frontier.append((release.unit, clock[ORDERED]))
                    if release.unit is other:
                        known = join(known, clock)
                    release = release.earlier
        return known


@dataclass(frozen=True, slots=True)
class Actor:
    """A warp at one moment, as reports describe it."""

    cta: tuple[int, int, int]
    warp: int
    role: str | None
    unit: Unit
    unordered: bool = False  # inside a bracket in which stores may overwrite each other


class Timeline:
    """Numbers the accesses of a launch, and remembers who made each."""

    def __init__(self) -> None:
        self.now = 0
        self.events: list[tuple[Actor, Instruction]] = []
        self.units: list[Unit] = []
        self.unit_at = np.full(1024, -1, np.int32)

    def new_unit(self, cluster: int, tile: int | None) -> Unit:
        self.units.append(Unit(len(self.units), cluster, tile))
        return self.units[-1]

    def tick(self, actor: Actor, instruction: Instruction) -> int:
        self.events.append((actor, instruction))
        self.now += 1
        if self.now == len(self.unit_at):
            self.unit_at = np.concatenate([self.unit_at, self.unit_at])
        self.unit_at[self.now] = actor.unit.number
        return self.now

    def event(self, stamp: int) -> tuple[Actor, Instruction]:
        return self.events[(stamp >> AGENT_BITS) - 1]


class Knowledge:
    """The clocks of a warp's 32 threads: what all of them know, and what only some have learnt since."""

    def __init__(self, timeline: Timeline, first_agent: int, live: int, initial: Clock) -> None:
        self.timeline = timeline
        self.first_agent = first_agent
        self.live = live
        self.common = initial
        self.private: dict[int, Clock] = {}
        self.fenced = NOTHING  # what a relaxed write publishes, thanks to an earlier fence
        self.fenced_for_gpu = NOTHING
        self.observed = NOTHING  # what relaxed reads have seen, for a later fence to acquire
        self.observed_releases: dict[Release, None] = {}

    def of_all(self, bits: int) -> Clock:
        """What every one of these lanes knows, leaving out each one's own accesses."""
        clock, reached, partial_groups = self.common, 0, []
        for group, known in self.private.items():
            if not bits & ~group:
                clock = join(clock, known)
            elif bits & group:
                reached |= group
                partial_groups.append(group)
        if not partial_groups or bits & ~reached:
            return clock
        parts = [bits]  # lanes that have learnt apart may have learnt the same thing
        for group in partial_groups:
            parts = [piece for part in parts for piece in (part & group, part & ~group) if piece]
        return reduce(meet, map(self.of_all, parts))

    def learnt_by_any(self, lanes: Lanes) -> Clock:
        clock = self.common
        for group, known in self.private.items():
            if lanes.bits & group:
                clock = join(clock, known)
        return clock

    def of_any(self, lanes: Lanes) -> Clock:
        """What these lanes know between them, their own accesses included: what a release by them publishes."""
        clock = _with_room_for(self.learnt_by_any(lanes), self.first_agent + WARP_SIZE - 1)
        clock[ORDERED, self.first_agent : self.first_agent + WARP_SIZE][lanes.index] = last_stamp(self.timeline.now)
        return clock

    def learn(self, lanes: Lanes, clock: Clock) -> None:
        if not self.live & ~lanes.bits:
            self.common = join(self.common, clock)
            return
        self.private[lanes.bits] = join(self.private.get(lanes.bits, NOTHING), clock)
        if len(self.private) > 2 * WARP_SIZE:
            self.private = {1 << lane: self.of_all(1 << lane) for lane in range(WARP_SIZE)}

    def learn_from_barrier(self, lanes: Lanes, clock: Clock) -> None:
        """As `learn`, for a clock that includes everything that these lanes knew."""
        if not self.live & ~lanes.bits:
            self.private = {}
        self.learn(lanes, clock)

    def fence(self, lanes: Lanes, rows: list[int]) -> None:
        """Marks all that these lanes are ordered after as having passed the fences of `rows`."""
        ordered = self.of_any(lanes)
        fenced = np.zeros_like(ordered)
        fenced[rows] = ordered[ORDERED]
        self.learn(lanes, fenced)

    def of_warp(self) -> Clock:
        return self.of_all(self.live)


class CommitGroups:
    """The groups of asynchronous copies that each lane of a warp has committed."""

    DEPTH = 64  # the hardware counts no more groups than this

    def __init__(self) -> None:
        self.count = np.zeros(WARP_SIZE, np.int64)
        self.times = np.zeros((self.DEPTH, WARP_SIZE), np.int64)

    def commit(self, lanes: Lanes, time: int) -> None:
        self.times[self.count[lanes.ids] % self.DEPTH, lanes.ids] = time
        self.count[lanes.ids] += 1

    def finished_until(self, lanes: Lanes, pending: int) -> np.ndarray:
        """For each lane, the time up to which its copies are done when only `pending` groups are not."""
        newest = self.count[lanes.ids] - 1 - min(pending, self.DEPTH - 1)
        return np.where(newest >= 0, self.times[newest % self.DEPTH, lanes.ids], 0)
