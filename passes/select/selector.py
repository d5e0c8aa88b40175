"""Selects for a target whose accumulators are in registers, and is the base of the others.

The program stays sequential: both ends of every channel are in it, and `side` marks the ops of other roles than the
one that computes. Barriers and fences around shared memory are left to `fences`.
"""

import math
from collections import defaultdict
from dataclasses import replace

from tmajit.ir.builder import Builder
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import DType, int32
from tmajit.ir.errors import CompileError
from tmajit.ir.hardware.targets import Target
from tmajit.ir.layouts import UNSPLIT, VECTOR_BYTES, dense, is_left_to_the_first
from tmajit.ir.ops import OPS
from tmajit.ir.ops.tiles import block_scaled_types
from tmajit.ir.types import CHANNEL, Shared, Tile, raw_bytes, scalar
from tmajit.passes.analysis.access import TILE_ACCESSES, Access
from tmajit.passes.analysis.held_operands import dots_with_held_operands
from tmajit.passes.analysis.views import contiguous_axis, is_view, view_of
from tmajit.passes.choices import LOAD, PEER, atom_of, is_asynchronous, note
from tmajit.passes.plan.trim import height_of, heights_of, is_narrowed
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.select.edges import Laps
from tmajit.passes.select.feeds import LEAST_ASYNC_BYTES, Feed, FeedPlanner, name_of
from tmajit.passes.select.operands import is_aligned, operand_buffer, reads_in_place, takes_order
from tmajit.passes.select.producer import Producer
from tmajit.passes.select.rings import Ring, RingPlanner
from tmajit.passes.select.scales import scale_buffer
from tmajit.passes.select.short_stores import short_axis, tma_store
from tmajit.passes.select.skewed import SkewedAccess
from tmajit.passes.select.tma import boxes_of, buffer_for

_REARRANGEMENTS = ("slice", "pad", "concat", "reshape", "broadcast", "transpose", "scan", "scan_with", "lookup")
_SMALL_STORE_BYTES = 2048  # beside a dot, smaller tiles go straight from registers
_I32 = scalar(int32)


class Selector(Rewriter):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel)
        self.target = target
        self.planner = FeedPlanner(kernel, self.output, target)
        self.plan, self.facts, self.structure = self.planner.plan, self.planner.facts, self.planner.structure
        self.declare = Builder(Block())
        self.feeds = {feed.tile: feed for feed in self.planner.feeds()}
        self.ring_planner = RingPlanner(self.planner)
        self.rings = self.ring_planner.rings(list(self.feeds.values()))
        loads = [load for feed in self.feeds.values() for load in feed.loads]
        self.relayed = self.planner.steering.private_inputs(loads) if self.plan.producer else set()
        self.skipped = {*loads, *(tile.source for tile in self.feeds)}  # and the ops that were emitted early
        self.channels: dict[Ring, Value] = {}
        self.signallers: dict[Ring, str] = {}  # who releases its slots
        self.homes: dict[Feed, tuple[Value, int]] = {}  # the first slot, and the feed's offset in it
        self.slots: dict[Ring, Value] = {}
        self.in_shared: dict[Value, Value] = {}  # old tiles that lie in a slot
        self.staged: dict[tuple[Value, Shared, Block], Value] = {}
        self.to_stage: dict[Value, list[Shared]] = defaultdict(list)
        is_parking = self.plan.parks_operands
        self.parked = dots_with_held_operands(kernel, self.structure, self.plan.threads) if is_parking else []

    def run(self) -> Kernel:
        for rings in self.ring_planner.channels(self.rings):
            self.declare_channel(rings)
        for dot in self.kernel.find("dot"):
            for position in (0, 1):
                source, buffer = view_of(dot.operands[position], slices=False).source, self.staging_for(dot, position)
                if buffer and source.op and self.is_invariant(source.op, dot):
                    self.to_stage[source].append(buffer)
            for scales in dot.operands[3:]:
                if not self.scale_feed(scales) and scales.op and self.is_invariant(scales.op, dot):
                    self.to_stage[scales].append(scale_buffer(scales, dot))
        super().run()
        self.output.body.ops[:0] = self.declare.block.ops
        return self.output

    def is_invariant(self, op: Op, dot: Op) -> bool:
        """Whether a loop repeats the dot but not the op, so that staging is best done once, after the op."""
        same_role = self.structure.role_of(op) is self.structure.role_of(dot)
        return same_role and len(self.structure.loops_around(op)) < len(self.structure.loops_around(dot))

    def declare_channel(self, rings: list[Ring]) -> None:
        first, declare = rings[0], self.declare
        declare.loc = first.feeds[0].loads[0].loc
        channel = declare.value(
            "channel",
            [],
            CHANNEL,
            name="|".join(dict.fromkeys(ring.name for ring in rings)),
            streaming=first.streaming,
            optional=all(feed.optional for feed in first.feeds) or None,
            peers=(0, 1) if first.paired else self.ring_planner.peers(rings),
            paired=first.paired or None,
        )
        signallers = set(map(self.signaller, rings))
        self.signallers |= dict.fromkeys(rings, "warp" if len(signallers) > 1 else signallers.pop())
        self.channels |= dict.fromkeys(rings, channel)
        if len(rings) == 1:
            self.homes |= {f: (declare.value("shared", [channel], f.buffer, name=f.name), 0) for f in first.feeds}
            return
        slot = raw_bytes(max(ring.nbytes for ring in rings))
        memory = declare.value("shared", [channel], slot, name=channel.source["name"])
        for ring in rings:
            self.homes |= {feed: (memory, offset) for feed, offset in zip(ring.feeds, ring.offsets(), strict=False)}

    def signaller(self, ring: Ring) -> str:
        """One thread can speak for its warpgroup only after a wgmma that is sure to have run."""
        by_threads = any(feed.users for feed in ring.feeds) or not all(map(is_asynchronous, ring.dots))
        is_direct = all(self.structure.block[dot] is self.structure.block[ring.last] for dot in ring.dots)
        is_skipped = all(is_left_to_the_first(dot.get("split", UNSPLIT), dot.result.shape[1]) for dot in ring.dots)
        return "warpgroup" if is_direct and not (by_threads or is_skipped) else "warp"

    def buffer_at(self, feed: Feed, slot: Value) -> Value:
        first, offset = self.homes[feed]
        buffer = self.b.value("slot", [first, slot], first.type)
        is_whole = first.type == feed.buffer and not offset
        return buffer if is_whole else self.b.value("advance", [buffer, offset], feed.buffer)

    def emit(self, op: Op) -> None:
        """A ring is filled where it is first needed, wherever its loads were written."""
        for ring in self.rings:
            if ring.first is op:
                self.receive(ring)
        if op not in self.skipped and not (is_view(op) and view_of(op.result).source in self.feeds):
            super().emit(op)
            self.finish_results(op)
            for result in op.results:
                self.stage_early(result)
                if result in self.relayed:
                    self.relay(result)
        for ring in self.rings:
            if ring.last is op and ring.dots:
                self.release(ring)

    def emit_early(self, values: list[Value]) -> None:
        missing: set[Op] = set()
        while values:
            value = values.pop()
            if value not in self.values and value.source not in missing:
                missing.add(value.source)
                values += value.source.operands
        for op in sorted(missing, key=self.structure.position.__getitem__):
            super().emit(op)
            for result in op.results:
                self.stage_early(result)
            self.skipped.add(op)

    def finish_results(self, op: Op) -> None:
        """Where a target's dots leave their results outside registers, fetches them."""

    def stage_early(self, old: Value) -> None:
        for buffer in self.to_stage.get(old, ()):
            self.stage(old, buffer, self.structure.block[old.source])

    def relay(self, old: Value) -> None:
        """Sends the producer a scalar that it cannot compute for itself."""
        b, declare = self.b, self.declare
        outer, b.loc, declare.loc = b.loc, old.source.loc, old.source.loc
        note(self.output, old.source, "the producer waits to be told this value, and can run no further ahead")
        channel = declare.value("channel", [], CHANNEL, name="relay", stages=2)
        mailbox = Shared((1,), old.dtype, dense((1,), old.dtype.itemsize))
        first = declare.value("shared", [channel], mailbox, name="relay")
        slot = b.value("acquire", [channel], _I32)
        b.op("shared_store", [b.value("slot", [first, slot], mailbox), self[old]])
        b.op("publish", [channel, slot], by="warp")
        slot = b.value("wait", [channel], _I32, side=LOAD)
        told = b.value("relay_load", [b.value("slot", [first, slot], mailbox)], old.type, side=LOAD)
        b.op("release", [channel, slot], by="warp", side=LOAD)
        self.values[old] = b.value("relayed", [self[old], told], old.type)
        b.loc = outer

    def receive(self, ring: Ring) -> None:
        b, outer = self.b, self.b.loc
        self.emit_early([value for feed in ring.feeds for load in feed.loads for value in load.operands])
        b.loc = ring.feeds[0].loads[0].loc
        channel = self.channels[ring]
        laps = Laps(ring, channel, [other for other in self.rings if self.channels[other] is channel], self.structure)
        Producer(self, self.planner, ring, laps).fill(channel, self.buffer_at)
        b.loc = ring.feeds[0].loads[0].loc
        if ring.paired and any(copy.boxes is None for feed in ring.feeds for copy in feed.copies):
            landed = b.value("wait", [channel], _I32, side=PEER)
            b.op("forward", [channel, landed], side=PEER)
        slot = self.slots[ring] = b.value("wait", [channel], _I32, side=ring.side)
        for feed in ring.feeds:
            b.loc = feed.tile.source.loc
            self.in_shared[feed.tile] = self.buffer_at(feed, slot)
            for value in feed.in_registers:
                self.values[value] = self.read(feed, value)
                self.stage_early(value)
        if not ring.dots:
            self.release(ring)
        b.loc = outer

    def read(self, feed: Feed, value: Value) -> Value:
        """A feed's tile, or a view of it, in registers."""
        b, buffer, layout = self.b, self.in_shared[feed.tile], feed.buffer.layout
        if feed.is_skewed:
            if feed.tile not in self.values:
                self.values[feed.tile] = SkewedAccess(self, feed.copies[0].access, self.facts).read(buffer)
            return self.remade(value)
        if value is feed.tile:
            return b.value("shared_load", [buffer], value.type)
        view = view_of(value)
        if is_aligned(view, layout.minor) and view.start[layout.minor] % layout.width == 0:
            return b.value("shared_load", [view.of_buffer(b, buffer)], value.type)
        tile = b.value("shared_load", [buffer], Tile(view.shape, value.dtype), start=view.start)
        return b.value("transpose", [tile], value.type, axes=(1, 0)) if view.transposed else tile

    def release(self, ring: Ring) -> None:
        outer, self.b.loc = self.b.loc, ring.last.loc or ring.feeds[0].loads[0].loc
        self.b.op("release", [self.channels[ring], self.slots[ring]], by=self.signallers[ring], side=ring.side)
        self.b.loc = outer

    def visit(self, op: Op) -> Replacement:
        if op.name not in TILE_ACCESSES:
            return super().visit(op)
        access = Access.of(op)
        if op.results or not self.stores_by_tma(access):
            return self.by_threads(access, narrow=self.is_narrow_store(access) or None)
        short = short_axis(access, self.facts)
        conditions = tma_store(self, access, self.facts, short).conditions()
        text = f"{op.name} of {name_of(access)}: TMA" + (f" (reduce {op['reduce']})" if op.get("reduce") else "")
        edges = "; threads write a tile that crosses the view's edge or starts off 16 bytes" if conditions else ""
        note(self.output, op, text + edges)
        usable = self.b.all(conditions)
        with self.b.inside(Block()) as fast:
            self.copy(op, tma=True, short=short, minor=access.minor, vector=VECTOR_BYTES // access.dtype.itemsize)
            self.b.op("yield")
        with self.b.inside(Block()) as general:
            self.by_threads(access)
            self.b.op("yield")
        self.b.op("if", [usable], [], [fast, general])
        return None

    def visit_atomic(self, op: Op) -> Replacement:
        if op.result.is_tile and not self.structure.users[op.result] and op["op"] != "exchange":
            text = "this atomic orders memory for each element, and its result is unused"
            note(self.output, op, f"{text}; a store or put with reduce={op['op']!r} is much faster")
        return self.copy(op)

    def visit_thread_copy(self, op: Op) -> Replacement:
        """One from `hw`, which has no other path to fall back to."""
        access, panels = Access.of(op), op.operands[1].shared.layout
        vector = math.gcd(access.vector(self.facts), panels.width)
        is_wide = vector * access.dtype.itemsize >= LEAST_ASYNC_BYTES
        if not (is_wide and access.minor == panels.minor and self.planner.suits_cp_async(access)):
            raise CompileError(
                "cp.async takes rows that are contiguous in the tensor and in the buffer, and that start on 4 bytes",
                fix="pad the rows and align the coordinates, or use buffer.store(tj.load(...))",
                loc=op.loc,
            )
        return self.copy(op, vector=vector, ragged=access.splits_vectors(self.facts))

    def by_threads(self, access: Access, **attrs: object) -> list[Value]:
        ragged = access.splits_vectors(self.facts) or None
        return self.copy(access.op, minor=access.minor, vector=access.vector(self.facts), ragged=ragged, **attrs)

    def is_worth_staging(self, access: Access) -> bool:
        op, tile = access.op, access.tile
        wanted = self.plan.tma_stores == "all" or (self.plan.tma_stores == "reduce" and op.get("reduce"))
        small = math.prod(tile.shape) * tile.dtype.itemsize < _SMALL_STORE_BYTES
        return bool(wanted) and tile.is_tile and not (small and self.kernel.find("dot"))

    def is_narrow_store(self, access: Access) -> bool:
        """Whether the rows' alignment keeps threads from storing whole vectors."""
        if access.op.name != "store" or access.minor is None or not self.plan.producer:
            return False
        return self.is_worth_staging(access) and access.vector(self.facts) * access.dtype.itemsize < VECTOR_BYTES

    def stores_by_tma(self, access: Access) -> bool:
        op, tile = access.op, access.tile
        if not self.is_worth_staging(access):
            return False
        reason = self.planner.why_not_tma(access)
        if not reason:
            assert access.minor is not None
            buffer = buffer_for(tile.shape, tile.dtype, access.minor)
            if not boxes_of(buffer) or (access.by_rows and buffer.layout.width * tile.dtype.itemsize % 32):
                reason = "the tile does not divide into a few TMA boxes"
        if reason:
            self.planner.fall_back(op, reason, strict=not access.by_rows)
        return reason is None

    def feed_in_place(self, dot: Op, position: int) -> Feed | None:
        feed = self.feeds.get(view_of(dot.operands[position]).source)
        if feed is None or feed.is_skewed:
            return None
        return feed if reads_in_place(dot, position, feed.buffer.layout.minor, self.target) else None

    def staging_for(self, dot: Op, position: int) -> Shared | None:
        """The buffer in which threads must put an operand's tile, if they must."""
        operand = dot.operands[position]
        if self.feed_in_place(dot, position) or (position == 0 and self.stays_out_of_shared(dot)):
            return None
        tile, _, _, transposed = view_of(operand, slices=False)
        minor = contiguous_axis(tile, if_not_loaded=1)
        if minor is None or not takes_order(dot, position, minor ^ transposed, self.target):
            minor = (1 - position) ^ transposed
        if tile.shape[minor] * tile.dtype.itemsize % VECTOR_BYTES:
            return Shared(tile.shape, tile.dtype, dense(tile.shape, tile.dtype.itemsize))
        return operand_buffer(tile, minor, [(operand, dot, position)])

    def stays_out_of_shared(self, dot: Op) -> bool:
        """Whether operand A is computed from tiles that can well have the layout which the tensor cores want."""
        if not dot.get("tensor_cores") or dot.get("staged") or dot in self.parked:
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

    def stage(self, old: Value, type_: Shared, block: Block) -> Value:
        """Puts a tile in shared memory, for the rest of this block of the old kernel."""
        if (old, type_, block) not in self.staged:
            self.declare.loc = self.b.loc
            buffer = self.declare.value("shared", [], type_, name="operand", temporary=True)
            self.b.op("shared_store", [buffer, self[old]])
            self.staged[old, type_, block] = buffer
        return self.staged[old, type_, block]

    def operand(self, dot: Op, position: int) -> Value:
        """A dot's operand as its instruction takes it: in shared memory, or A in registers."""
        operand = dot.operands[position]
        if feed := self.feed_in_place(dot, position):
            return view_of(operand).of_buffer(self.b, self.in_shared[feed.tile])
        if (type_ := self.staging_for(dot, position)) is None:
            return self[operand]
        view = view_of(operand, slices=False)
        is_early = type_ in self.to_stage.get(view.source, ()) and self.is_invariant(view.source.source, dot)
        block = self.structure.block[view.source.source if is_early else dot]
        if not is_early and is_asynchronous(dot):
            self.note_staging(dot, position)
        return view.of_buffer(self.b, self.stage(view.source, type_, block))

    def note_staging(self, dot: Op, position: int) -> None:
        operand = dot.operands[position]
        feed = self.feeds.get(view_of(operand).source)
        if feed and not takes_order(dot, position, feed.buffer.layout.minor ^ view_of(operand).transposed, self.target):
            text = f"threads transpose {feed.name}, as the tensor cores need K contiguous in {operand.dtype}"
            note(self.output, dot, f"{text}; keep it transposed in memory")
        elif position and not feed and contiguous_axis(operand) is not None:
            text = "B is computed, so threads write it to shared memory and wait for each other"
            note(self.output, dot, f"{text}; if you can, load it in the dot's type and scale A or the result")

    def scale_feed(self, scales: Value) -> Feed | None:
        feed = self.feeds.get(scales)
        return feed if feed and feed.holds_scales else None

    def scales_in_shared(self, dot: Op, scales: Value) -> Value:
        if self.scale_feed(scales):
            return self.in_shared[scales]
        type_ = scale_buffer(scales, dot)
        if type_ in self.to_stage.get(scales, ()) and self.is_invariant(scales.source, dot):
            return self.stage(scales, type_, self.structure.block[scales.source])
        if self.plan.has_rings:
            advice = "load a multiple of 4 to a row with the operands, from a row-major tensor with a pitch in 16 bytes"
            note(self.output, dot, f"scales pass through registers; to avoid that, {advice}")
        return self.stage(scales, type_, self.structure.block[dot])

    def read_as(self, buffer: Value, dtype: DType) -> Value:
        return (
            buffer
            if buffer.dtype is dtype
            else self.b.value("advance", [buffer, 0], replace(buffer.shared, dtype=dtype))
        )

    def visit_dot(self, op: Op) -> Replacement:
        a, b = self.operand(op, 0), self.operand(op, 1)
        scales = [self.scales_in_shared(op, each) for each in op.operands[3:]]
        if scales:
            a_type, b_type, scale_type = block_scaled_types(op)
            a, b = self.read_as(a, a_type), self.read_as(b, b_type)
            scales = [self.read_as(each, scale_type) for each in scales]
        if not op.get("tensor_cores"):
            return self.b.value("fma_dot", [a, b, self[op.operands[2]]], op.result.type, rare=op.get("rare"))
        if a.is_tile:
            note(self.output, op, f"A from {atom_of(op, self.target).home}")
        if op.get("by_warps"):
            attrs = {"split": op.get("split"), "subtracts": op.get("subtracts")}
            return self.b.value("mma", [a, b, self[op.operands[2]], *scales], op.result.type, **attrs)
        return self.multiply(op, a, b, scales)

    def multiply(self, op: Op, a: Value, b: Value, scales: list[Value]) -> Replacement:
        operands, attrs = [a, b, self[op.operands[2]]], {"split": op.get("split"), "subtracts": op.get("subtracts")}
        if is_narrowed(op, self.kernel):
            attrs["widths"] = tuple(heights_of(self.kernel))
            operands.append(height_of(self.b, self.kernel))
        product = self.b.value("wgmma", operands, op.result.type, **attrs)
        return self.b.value("wgmma_wait", [product], op.result.type, pending=0, split=op.get("split"))
