"""Each copy becomes TMA or a thread copy, and each dot gets its instruction.

The program stays sequential: both ends of every channel are in it, and `side` marks the ops of other roles than the
one that computes.
"""

import math
from collections import defaultdict
from dataclasses import replace

from tmajit.ir.builder import Builder
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import int32
from tmajit.ir.hardware.targets import Target
from tmajit.ir.layouts import VECTOR_BYTES, dense, widest_swizzle
from tmajit.ir.ops import OPS
from tmajit.ir.types import CHANNEL, Shared, scalar
from tmajit.passes.analysis.access import TILE_ACCESSES, Access
from tmajit.passes.plan.choices import note
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.select.feeds import Feed, FeedPlanner, Ring, name_of, reads_as_is, untransposed
from tmajit.passes.select.producer import Producer
from tmajit.passes.select.tma import TmaAccess, boxes_of, buffer_for, why_not_tma

_REARRANGEMENTS = ("slice", "pad", "concat", "reshape", "broadcast")
_SMALL_STORE_BYTES = 2048  # beside a dot, smaller tiles go straight from registers


class Selector(Rewriter):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel)
        self.target = target
        self.planner = FeedPlanner(kernel, self.output, target)
        self.plan, self.facts, self.structure = self.planner.plan, self.planner.facts, self.planner.structure
        self.declare = Builder(Block())
        self.rings = self.planner.rings()
        self.feeds = {feed.access.op.result: feed for ring in self.rings for feed in ring.feeds}
        self.channels: dict[Ring, Value] = {}
        self.buffers: dict[Feed, Value] = {}
        self.slots: dict[Ring, Value] = {}
        self.written_by_threads: set[Ring] = set()
        self.in_shared: dict[Value, Value] = {}  # old tiles that lie in a slot
        self.staged: dict[tuple[Value, int], Value] = {}  # by old tile and contiguous axis
        self.to_stage: dict[Value, set[int]] = defaultdict(set)

    def run(self) -> Kernel:
        for ring in self.rings:
            self.declare_ring(ring)
        for dot in self.kernel.find("dot"):
            for position in (0, 1):
                source, minor = self.staging_for(dot, position)
                if minor is not None and source.op and self.is_invariant(source.op, dot):
                    self.to_stage[source].add(minor)
        super().run()
        self.output.body.ops[:0] = self.declare.block.ops
        return self.output

    def is_invariant(self, op: Op, dot: Op) -> bool:
        """Whether a loop repeats the dot but not the op, so that staging is best done once, after the op."""
        same_role = self.structure.role_of(op) is self.structure.role_of(dot)
        return same_role and len(self.structure.loops_around(op)) < len(self.structure.loops_around(dot))

    def declare_ring(self, ring: Ring) -> None:
        names = [name_of(feed.access) for feed in ring.feeds]
        self.declare.loc = ring.feeds[0].access.op.loc
        self.channels[ring] = self.declare.value(
            "channel",
            [],
            CHANNEL,
            name="+".join(names),
            streaming=ring.streaming,
            peers=self.planner.peers(ring) if not ring.paired else (0, 1),
            paired=ring.paired or None,
        )
        for feed, name in zip(ring.feeds, names, strict=True):
            self.buffers[feed] = self.declare.value("shared", [self.channels[ring]], feed.buffer, name=name)

    def emit(self, op: Op) -> None:
        for ring in self.rings:
            if ring.first is op and not ring.beside_dot:
                self.receive(ring)
        super().emit(op)
        self.finish_results(op)
        for result in op.results:
            if result not in self.feeds:
                self.stage_early(result)
        for ring in self.rings:
            if ring.last is op and self.has_dots(ring):
                self.release(ring)

    def finish_results(self, op: Op) -> None:
        """Where a target's dots leave their results outside registers, fetches them."""

    def stage_early(self, old: Value) -> None:
        for minor in sorted(self.to_stage.get(old, ())):
            self.staged[old, minor] = self.stage(self[old], minor)

    @staticmethod
    def has_dots(ring: Ring) -> bool:
        return any(feed.dots for feed in ring.feeds)

    def side_of(self, ring: Ring) -> str | None:
        """The role that consumes a ring."""
        return None

    def receive(self, ring: Ring) -> None:
        b, side = self.b, self.side_of(ring)
        outer, b.loc = b.loc, ring.feeds[0].access.op.loc
        slot = self.slots[ring] = b.value("wait", [self.channels[ring]], scalar(int32), side=side)
        if ring in self.written_by_threads and self.has_dots(ring):
            b.op("fence_proxy", space="shared", side=side)
        for feed in ring.feeds:
            tile = feed.access.op.result
            self.in_shared[tile] = b.value("slot", [self.buffers[feed], slot], feed.buffer)
            if feed.users:
                self.values[tile] = b.value("shared_load", [self.in_shared[tile]], tile.type)
                self.stage_early(tile)
        if not self.has_dots(ring):
            self.release(ring)
        b.loc = outer

    def release(self, ring: Ring) -> None:
        by_threads = any(feed.users or not all(d.get("tensor_cores") for d in feed.dots) for feed in ring.feeds)
        outer, self.b.loc = self.b.loc, ring.last.loc or ring.feeds[0].access.op.loc
        if by_threads:  # TMA writes through the async proxy, and could overtake these reads
            self.b.op("fence_proxy", space="shared")
        # One thread can speak for its warpgroup only after a dot that is sure to have run.
        by = "warp" if by_threads or ring.last.blocks else "warpgroup"
        self.b.op("release", [self.channels[ring], self.slots[ring]], by=by)
        self.b.loc = outer

    def visit(self, op: Op) -> Replacement:
        if op.name == "transpose" and op.operands[0] not in self.values:
            return None  # of a tile that stays in its slot
        if op.name not in TILE_ACCESSES:
            return super().visit(op)
        if op.results and op.result in self.feeds:
            for ring in self.rings:
                is_last = ring.feeds[-1].access.op is op
                if is_last and Producer(self, self.planner).fill(ring, self.channels[ring], self.buffers):
                    self.written_by_threads.add(ring)
            return None
        access = Access.of(op)
        if op.results or not self.stores_by_tma(access):
            return self.by_threads(access)
        conditions = TmaAccess(self, access, self.facts).conditions()
        text = f"{op.name} of {name_of(access)}: TMA" + (f" (reduce {op['reduce']})" if op.get("reduce") else "")
        edges = "; threads write a tile that crosses the view's edge or starts off 16 bytes" if conditions else ""
        note(self.output, op, text + edges)
        usable = self.b.all(conditions)
        with self.b.inside(Block()) as fast:
            self.copy(op, tma=True, minor=access.minor, vector=VECTOR_BYTES // access.dtype.itemsize)
            self.b.op("yield")
        with self.b.inside(Block()) as general:
            self.by_threads(access)
            self.b.op("yield")
        self.b.op("if", [usable], [], [fast, general])
        return None

    def by_threads(self, access: Access) -> list[Value]:
        ragged = access.splits_vectors(self.facts) or None
        return self.copy(access.op, minor=access.minor, vector=access.vector(self.facts), ragged=ragged)

    def stores_by_tma(self, access: Access) -> bool:
        op, tile = access.op, access.tile
        wanted = self.plan.tma_stores == "all" or (self.plan.tma_stores == "reduce" and op.get("reduce"))
        small = math.prod(tile.shape) * tile.dtype.itemsize < _SMALL_STORE_BYTES
        if not wanted or not tile.is_tile or (small and self.kernel.find("dot")):
            return False
        reason = why_not_tma(access, self.facts, self.planner.host) or self.planner.why_no_rows(access)
        if not reason:
            assert access.minor is not None
            buffer = buffer_for(tile.shape, tile.dtype, access.minor)
            if not boxes_of(buffer) or (access.by_rows and buffer.layout.width * tile.dtype.itemsize % 32):
                reason = "the tile does not divide into a few TMA boxes"
        if reason:
            self.planner.fall_back(op, reason, strict=not access.by_rows)
        return reason is None

    def staging_for(self, dot: Op, position: int) -> tuple[Value, int | None]:
        """An operand's source, and the contiguous axis that threads must stage it with, if they must."""
        source, transposed = untransposed(dot.operands[position])
        feed = self.feeds.get(source)
        if feed and reads_as_is(dot, position, feed.buffer.layout.minor ^ transposed):
            return source, None
        if position == 0 and self.stays_in_registers(dot):
            return source, None
        load = source.made_by("load", "gather")
        natural = Access.of(load).minor if load else 1
        if natural is not None and reads_as_is(dot, position, natural ^ transposed):
            return source, natural
        return source, (1 - position) ^ transposed

    def stays_in_registers(self, dot: Op) -> bool:
        """Whether operand A is computed from tiles that can well have the layout which the tensor cores want."""
        if not dot.get("tensor_cores") or dot.operands[0].dtype.itemsize != 2:
            return False
        pending, seen = [dot.operands[0]], set()
        while pending:
            value = pending.pop()
            if value in self.feeds or value.made_by("dot"):
                return True
            if value.is_tile and value not in seen:
                seen.add(value)
                pending += self.structure.inflows.get(value, ())
                if value.op and (OPS[value.op.name].elementwise or value.op.name in _REARRANGEMENTS):
                    pending += value.op.operands
        return False

    def stage(self, tile: Value, minor: int) -> Value:
        b, shape, itemsize = self.b, tile.shape, tile.dtype.itemsize
        whole_vectors = shape[minor] * itemsize % VECTOR_BYTES == 0
        layout = widest_swizzle(shape, itemsize, minor) if whole_vectors else dense(shape, itemsize)
        self.declare.loc = b.loc
        buffer = self.declare.value("shared", [], Shared(shape, tile.dtype, layout), name="operand", temporary=True)
        b.op("sync", scope="role")
        b.op("shared_store", [buffer, tile])
        b.op("fence_proxy", space="shared")
        b.op("sync", scope="role")
        return buffer

    def operand(self, dot: Op, position: int) -> Value:
        """A dot's operand as its instruction takes it: in shared memory, or A in registers."""
        source, minor = self.staging_for(dot, position)
        transposed = source is not dot.operands[position]
        if minor is not None:
            buffer = self.staged.get((source, minor)) or self.stage(self[source], minor)
        elif source in self.feeds and reads_as_is(dot, position, self.feeds[source].buffer.layout.minor ^ transposed):
            buffer = self.in_shared[source]
        else:
            return self[dot.operands[position]]
        if not transposed:
            return buffer
        flipped = replace(buffer.shared, shape=buffer.shape[::-1], layout=buffer.shared.layout.transposed())
        return self.b.value("advance", [buffer, 0], flipped)

    def visit_dot(self, op: Op) -> Replacement:
        a, b = self.operand(op, 0), self.operand(op, 1)
        (m, k), n = op.operands[0].shape, op.result.shape[1]
        how = (
            self.target.mma.name
            if self.target.mma and op.get("tensor_cores")
            else "multiply-adds, without tensor cores"
        )
        note(self.output, op, f"dot {m}x{n}x{k} on {a.dtype}: {how}" + (", A from registers" if a.is_tile else ""))
        if op.get("tensor_cores"):
            return self.multiply(op, a, b)
        return self.b.value("fma_dot", [a, b, self[op.operands[2]]], op.result.type)

    def multiply(self, op: Op, a: Value, b: Value) -> Replacement:
        product = self.b.value("wgmma", [a, b, self[op.operands[2]]], op.result.type)
        for ring in self.rings:
            if ring.first is op and ring.beside_dot:
                self.receive(ring)
        return self.b.value("wgmma_wait", [product], op.result.type, pending=0)
