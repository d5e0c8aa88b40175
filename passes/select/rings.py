"""Groups feeds into rings, and rings into the channels whose memory they share."""

import math
from dataclasses import dataclass

from tmajit.ir.core import Block, Op, Value
from tmajit.ir.layouts import round_up
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.structure import GLOBAL_READS
from tmajit.passes.select.feeds import Feed, FeedPlanner

_SMALL_BYTES = 1024  # such a tile may as well wait in a slot that is held anyway
_LEAST_STAGES = 3  # that rings are not merged out of
_SIMILAR = 4  # rings whose slots differ by more than this factor keep their own memory


@dataclass(eq=False)
class Ring:
    """Feeds that are waited for and released together. `first` and `last` are ops of their block."""

    feeds: list[Feed]
    first: Op
    last: Op
    span: tuple[int, int]  # how many dots in a row must finish before its first and its last use
    streaming: bool = True  # false if it is held across, or is outside, the loop that does the work
    paired: bool = False  # two blocks fill their halves for one MMA
    side: str | None = None  # the role that consumes it, unless that is the one that computes

    @property
    def dots(self) -> list[Op]:
        return [dot for feed in self.feeds for dot in feed.dots]

    @property
    def name(self) -> str:
        return "+".join(feed.name for feed in self.feeds)

    def offsets(self) -> list[int]:
        """Where each feed starts if they lie one after another, and where the last ends."""
        offsets = [0]
        for feed in self.feeds:
            offsets[-1] = round_up(offsets[-1], feed.buffer.layout.alignment)
            offsets.append(offsets[-1] + feed.buffer.nbytes)
        return offsets

    @property
    def nbytes(self) -> int:
        return self.offsets()[-1]


class RingPlanner:
    def __init__(self, planner: FeedPlanner) -> None:
        self.planner, self.structure = planner, planner.structure
        self.position = planner.structure.position.__getitem__
        self.levels: dict[Op, int] = {}

    def rings(self, feeds: list[Feed]) -> list[Ring]:
        rings: list[Ring] = []
        for ring in sorted(map(self.ring_for, feeds), key=lambda ring: ring.nbytes <= _SMALL_BYTES):
            twin = next((other for other in rings if self.can_merge(other, ring)), None)
            if twin:
                twin.feeds += ring.feeds
                twin.first = min(twin.first, ring.first, key=self.position)
                twin.last = max(twin.last, ring.last if ring.dots or not twin.dots else twin.last, key=self.position)
            else:
                rings.append(ring)
        depths = {ring: len(self.structure.loops_around(ring.first)) for ring in rings}
        for ring in rings:
            ring.streaming = depths[ring] == max(depths.values()) or (depths[ring] > 1 and not ring.last.blocks)
        return sorted(rings, key=lambda ring: self.position(ring.first))

    def ring_for(self, feed: Feed) -> Ring:
        block = self.structure.block[feed.tile.source]

        def in_block(ops: list[Op]) -> list[Op]:
            return [outer for op in ops if (outer := self.structure.within(block, op))]

        writes = [write for load in feed.loads for write in self.planner.writes_after(load)]
        first = min(in_block(feed.dots + feed.users + writes), key=self.position)
        if block.ops[0] not in self.levels:
            self.find_levels(block)
        levels = [self.levels[op] for op in in_block(feed.dots + feed.users)]
        return Ring([feed], first, max([first, *in_block(feed.dots)], key=self.position), (min(levels), max(levels)))

    def find_levels(self, block: Block) -> None:
        """Counts the dots in a row that must finish before each op is needed. Accumulating waits for none."""
        ready: dict[Value, int] = {}
        for op in block.ops:
            inputs = [value for inner in op.walk() for value in inner.operands if value in ready]
            follows = op.operands[2] if op.name == "dot" and op.operands[2].made_by("dot") else None
            level = max((ready[value] - (value is follows) for value in inputs), default=0)
            self.levels[op] = 0 if op.name == "yield" else level
            ready.update(dict.fromkeys(op.results, level + any(inner.name == "dot" for inner in op.walk())))
        for op in reversed(block.ops):
            users = [self.structure.within(block, user) for x in op.results for user in self.structure.users[x]]
            if OPS[op.name].pure and not op.blocks and op.name != "dot" and not self.levels[op]:
                self.levels[op] = min((self.levels[user] for user in users if user), default=0)

    def can_merge(self, ring: Ring, other: Ring) -> bool:
        structure = self.structure
        if structure.block[ring.first] is not structure.block[other.first]:
            return False
        is_in_time = other.span[1] <= ring.span[1] or not other.dots  # threads read a tile when it arrives
        is_covered = other.nbytes <= _SMALL_BYTES and ring.span[0] <= other.span[0] and is_in_time
        is_same_op = (ring.first, ring.last) == (other.first, other.last) and bool(ring.dots and other.dots)
        fits = (ring.nbytes + other.nbytes) * _LEAST_STAGES <= self.planner.target.shared_bytes
        is_direct = not (ring.last.blocks or other.last.blocks)
        is_alike = ring.span == other.span and ring.feeds[0].optional == other.feeds[0].optional
        if not (is_same_op or (is_direct and fits and (is_alike or is_covered))):
            return False
        first = min(ring.first, other.first, key=self.position)
        loads = [load for feed in ring.feeds + other.feeds for load in feed.loads]
        return all(structure.is_read_only(load) and self.can_start_at(load, first) for load in loads)

    def can_start_at(self, load: Op, first: Op) -> bool:
        """Whether what a load's address needs can be computed before that op."""
        pending, seen, private = list(load.operands), set(), self.planner.steering.private
        while pending:
            value = pending.pop()
            if value not in seen and (op := value.op) and self.position(op) >= self.position(first):
                if value in private or op.blocks or not (OPS[op.name].pure or op.name in GLOBAL_READS):
                    return False
                seen.add(value)
                pending += op.operands
        return True

    def channels(self, rings: list[Ring]) -> list[list[Ring]]:
        """Rings that are never held together take their slots from one channel, so that each can be deep."""
        channels: list[list[Ring]] = []
        for ring in sorted(rings, key=lambda ring: not ring.streaming):
            channel = next((each for each in channels if all(self.can_share(ring, other) for other in each)), None)
            if channel:
                channel.append(ring)
            else:
                channels.append([ring])
        return sorted(channels, key=lambda channel: self.position(channel[0].first))

    def can_share(self, ring: Ring, other: Ring) -> bool:
        earlier, later = sorted((ring, other), key=lambda each: self.position(each.first))
        is_disjoint = max(map(self.position, earlier.last.walk())) < self.position(later.first)
        is_same_trip = self.structure.block[ring.first] is self.structure.block[other.first]
        is_alike = (ring.side, ring.paired) == (other.side, other.paired)
        is_similar = other.nbytes / _SIMILAR <= ring.nbytes <= other.nbytes * (_SIMILAR if ring.streaming else 1)
        if not (is_disjoint and is_alike and is_similar and other.streaming) or (
            is_same_trip and ring.span != other.span
        ):
            return False
        # A block that needs nothing from a peer for some slot could release it twice within one of that peer's phases.
        return all(map(self.is_brief_and_plain, (ring, other))) and self.peers([ring]) == self.peers([other])

    def is_brief_and_plain(self, ring: Ring) -> bool:
        """A channel has one way of signalling, and the blocks of a cluster must take its slots in step."""
        planner = self.planner
        is_in_step = not planner.plan.cluster or not planner.varying_axes(ring.first, data=False)
        is_brief = not ring.last.blocks or not any(op.name == "dot" for op in ring.last.walk())
        return is_in_step and is_brief and all(planner.is_all_tma(feed) and not feed.optional for feed in ring.feeds)

    def peers(self, rings: list[Ring]) -> tuple[int, ...]:
        """The blocks that fill each other's slots, as the bits in which their ranks differ."""
        plan = self.planner.plan
        strides = [math.prod(plan.cluster[axis + 1 :]) for axis in range(len(plan.cluster))]
        copies = [copy for ring in rings for feed in ring.feeds for copy in feed.copies]
        masks = [sum((plan.cluster[axis] - 1) * strides[axis] for axis in copy.shared_by) for copy in copies]
        return tuple(bits for bits in range(plan.cluster_size) if any(bits & mask == bits for mask in masks))
