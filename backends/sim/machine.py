"""The state of a running kernel: the launch, its clusters, their CTAs and their warps."""

from __future__ import annotations

import heapq
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any, Self, TypeVar

import numpy as np

from tmajit.ir.errors import Error

from .instruction import Instruction
from .lanes import WARP_SIZE, Lanes, lanes_of
from .memory import Buffer, GlobalMemory, ParameterMemory, SharedMemory
from .program import Program
from .progress import Progress
from .syntax import Variable
from .vector_clocks import NOTHING, Actor, Agents, Clock, Knowledge, Release, Timeline, Unit, advanced

Shape = tuple[int, int, int]
State = TypeVar("State")
Index = TypeVar("Index", int, np.ndarray)
SMS = 132  # as on an H100, and each holds one CTA
EXIT = -1  # the place that lanes jump to when they end


def position(index: Index, shape: Shape) -> tuple[Index, Index, Index]:
    """The x, y and z of a linear index, or of an array of them."""
    return index % shape[0], index // shape[0] % shape[1], index // (shape[0] * shape[1])


class Stateful:
    """Lets each family of instructions keep its own state on a warp, a CTA, a cluster or the launch."""

    def __init__(self) -> None:
        self.states: dict[object, Any] = {}

    def state(self, kind: Callable[[Self], State]) -> State:
        if kind not in self.states:
            self.states[kind] = kind(self)
        return self.states[kind]


@dataclass
class Launch(Stateful):
    program: Program
    runs: list[Run]  # for each instruction
    grid: Shape
    block: Shape
    cluster_shape: Shape
    shared_bytes: int
    strict: bool
    max_steps: int
    random: random.Random
    timeline: Timeline
    memory: GlobalMemory
    parameters: ParameterMemory
    global_addresses: dict[Variable, int]
    buffers: list[Buffer]
    executed: list[int]  # how often a warp ran each instruction
    progress: Progress
    releases: dict[int, Release] = field(default_factory=dict)  # by address
    steps: int = 0

    def __post_init__(self) -> None:
        super().__init__()


@dataclass(slots=True)
class Wait:
    """Why some lanes cannot go on."""

    is_over: Callable[[], bool]
    describe: Callable[[], str]
    finish: Callable[[], object] | None = None
    may_time_out: bool = False
    repeats: bool = False  # the instruction has yet to run


@dataclass(slots=True, eq=False)
class Path:
    """Lanes of a warp that are at the same instruction."""

    pc: int
    lanes: Lanes
    unit: Unit  # lanes that have parted may be in different tiles
    wait: Wait | None = None


class Cluster(Stateful):
    def __init__(self, launch: Launch, number: int) -> None:
        super().__init__()
        self.launch = launch
        self.number = number
        self.agents = Agents()
        self.units: dict[int | None, Unit] = {}
        self.turn = 0
        self.completions: list[tuple[int, int, int, Callable[[], None]]] = []  # a heap of (turn, order, time, action)
        self.spins = 0
        # A read of unwritten memory is often half of a race, which makes the better report: it waits for that.
        self.suspicion: Error | None = None
        self.ctas = [Cta(self, rank) for rank in range(prod(launch.cluster_shape))]
        self.warps = [warp for cta in self.ctas for warp in cta.warps]
        self._scheduled = 0

    def unit(self, tile: int | None) -> Unit:
        if tile not in self.units:
            self.units[tile] = self.launch.timeline.new_unit(self.number, tile)
            self.launch.progress.tiles_begun += tile is not None
        return self.units[tile]

    def later(self, time: int, action: Callable[[], None], not_before: int = 0) -> int:
        """Finishes the asynchronous operation issued at `time` after a seeded delay. Returns the turn it is due."""
        chance = self.launch.random
        due = max(self.turn + chance.randrange(chance.choice((4, 60, 1000))), not_before)
        self._scheduled += 1
        heapq.heappush(self.completions, (due, self._scheduled, time, action))
        return due

    def dismantle(self) -> None:
        """Frees the memories and registers at once: they are large, and cycles would keep them for the collector."""
        for part in (*self.warps, *self.ctas, self):
            vars(part).clear()


class Cta(Stateful):
    def __init__(self, cluster: Cluster, rank: int) -> None:
        super().__init__()
        launch = cluster.launch
        self.cluster = cluster
        self.rank: int = rank
        shape = launch.cluster_shape
        clusters = (launch.grid[0] // shape[0], launch.grid[1] // shape[1], launch.grid[2] // shape[2])
        corner, inside = position(cluster.number, clusters), position(rank, shape)
        x, y, z = (corner[axis] * shape[axis] + inside[axis] for axis in range(3))
        self.id: Shape = (x, y, z)
        end = launch.program.shared_end + launch.shared_bytes
        self.shared = SharedMemory(launch.timeline, launch.program.shared_start, end, launch.buffers, self.id)
        # Whoever is ordered after any thread of this CTA has heard of this agent, and so knows that it has started.
        self.start_agent = cluster.agents.one()
        self.started = advanced(NOTHING, self.start_agent, 0)
        self.exited: Clock = NOTHING  # what the threads that have exited knew
        self.must_outlive: dict[int, int] = {}  # by agent, the stamp of the last access that needs the CTA alive
        self.releases: dict[int, Release] = {}  # by shared address
        self.on_thread_exit: list[Callable[[], None]] = []
        self.on_exit: list[Callable[[], None]] = []
        threads = prod(launch.block)
        self.warps = [Warp(self, index, threads - index * WARP_SIZE) for index in range(-(-threads // WARP_SIZE))]
        self.live_warps = len(self.warps)


class Warp(Stateful):
    def __init__(self, cta: Cta, index: int, threads: int) -> None:
        super().__init__()
        launch = cta.cluster.launch
        self.cta: Cta = cta
        self.cluster = cta.cluster
        self.launch: Launch = launch
        self.index: int = index
        self.live = (1 << min(threads, WARP_SIZE)) - 1
        self.paths = [Path(0, lanes_of(self.live), self.cluster.unit(None))]
        self.knowledge = Knowledge(launch.timeline, self.cluster.agents.one_per_lane(), self.live, cta.started)
        self.actor = Actor(cta.id, index, None, self.cluster.unit(None))
        self.instruction: Instruction = launch.program.code[0]
        self.steps = 0
        self.pace = launch.random.choice((30, 200, 1500))  # so that some warps run far ahead of others
        self.is_spinning = False
        self.last_polled: dict[Instruction, tuple[bytes, bytes]] = {}
        self.call_depths = [0] * WARP_SIZE
        self.unordered_lanes = 0
        self.in_flight: dict[int, int] = {}  # registers of unfinished wgmmas: the time, negated for an input
        self.registers = launch.program.registers.copy()

    def tick(self) -> int:
        """Gives the running instruction its place on the timeline."""
        return self.launch.timeline.tick(self.actor, self.instruction)


# Runs an instruction. It returns None to go on, a `Wait` to block, a place to jump to, or a list of places with the
# lanes bound for each.
Run = Callable[[Warp, Lanes], Wait | int | list[tuple[int, Lanes]] | None]
