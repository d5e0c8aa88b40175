"""The producer's end of a ring: acquire a slot, start the copies, publish."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import reduce

from tmajit.ir.builder import Operand
from tmajit.ir.core import Block, Value
from tmajit.ir.dtypes import int32, int64
from tmajit.ir.layouts import SWIZZLE_ROWS
from tmajit.ir.types import BARRIER, scalar
from tmajit.passes.analysis.access import Access
from tmajit.passes.choices import LOAD, note
from tmajit.passes.rewriter import Rewriter
from tmajit.passes.select.edges import Edge, Laps, Rows, needed_rows
from tmajit.passes.select.feeds import Copy, Feed, FeedPlanner, name_of
from tmajit.passes.select.reuse import is_read_once
from tmajit.passes.select.rings import Ring
from tmajit.passes.select.skewed import SkewedAccess
from tmajit.passes.select.tma import TmaAccess, byte_offset


class Producer:
    def __init__(self, rewriter: Rewriter, planner: FeedPlanner, ring: Ring, laps: Laps) -> None:
        self.new, self.b, self.planner = rewriter, rewriter.b, planner
        self.ring, self.laps = ring, laps

    def fill(self, channel: Value, buffer_at: Callable[[Feed, Value], Value]) -> None:
        b = self.b
        slot = b.value("acquire", [channel], scalar(int32), side=LOAD)
        barrier = b.value("channel_barrier", [channel, slot], BARRIER)
        expected: Operand = 0
        copiers: set[str] = set()
        for feed in self.ring.feeds:
            b.loc = feed.loads[0].loc
            expected = b.add(expected, self.start_all(feed, buffer_at(feed, slot), barrier, copiers))
        by = "threads" if "threads" in copiers else "copies" if copiers else "thread"
        b.op("publish", [channel, slot, expected], by=by, side=LOAD)

    def start_all(self, feed: Feed, buffer: Value, barrier: Value, copiers: set[str]) -> Operand:
        """As `start`. Small parts of a tile would each take longer to test than to bring, so one test comes first."""
        b = self.b
        if len(feed.copies) == 1:
            return self.start(feed, feed.copies[0], buffer, barrier, copiers)
        parts = {x: b.value("advance", [buffer, byte_offset(feed.buffer, x.start)], feed.part(x)) for x in feed.copies}

        def one_by_one() -> Value:
            return reduce(b.add, (self.start(feed, *each, barrier, copiers) for each in parts.items()), b.const(0))

        accesses = {copy: TmaAccess(self.new, copy.access, self.planner.facts) for copy in parts if copy.boxes}
        conditions = [each for tma in accesses.values() for each in tma.conditions()]
        if len(accesses) < len(parts) or len(conditions) < 2:
            return one_by_one()
        usable = b.all(conditions)
        with b.inside(Block()) as fast:
            with b.region("elected"):
                for copy, tma in accesses.items():
                    self.by_tma(copy, tma, parts[copy], barrier)
            b.op("yield", [math.prod(buffer.shape) * buffer.dtype.itemsize])
        with b.inside(Block()) as general:
            b.op("yield", [one_by_one()])
        return b.op("if", [usable], [scalar(int64)], [fast, general]).result

    def start(self, feed: Feed, copy: Copy, buffer: Value, barrier: Value, copiers: set[str]) -> Operand:
        """Returns the bytes that TMA will bring, and adds to `copiers` how threads may take part."""
        b = self.b
        b.loc = copy.access.op.loc
        if copy.access.op.get("skewed"):
            return self.by_classes(copy, buffer, barrier)
        if copy.boxes is None:
            copiers.add(self.by_threads(copy, buffer))
            return 0
        tma = TmaAccess(self.new, copy.access, self.planner.facts)
        nbytes, conditions = math.prod(buffer.shape) * buffer.dtype.itemsize, tma.conditions()
        self.describe(copy, buffer, bool(conditions))
        if not conditions:
            is_plain_operand = bool(feed.dots) and not (copy.access.by_rows or feed.holds_scales)
            # A producer whose threads copy too has no time to spare, as with block-scaled float8.
            is_idle = all(each.boxes for other in self.ring.feeds for each in other.copies)
            rows = needed_rows(b, self.planner.kernel, feed, copy.boxes) if is_plain_operand else None
            edge = self.laps.edge_of(tma, buffer.shared, copy.boxes, rows) if is_plain_operand and is_idle else None
            self.by_tma(copy, tma, buffer, barrier, edge, rows)
            if rows:
                note(self.new.output, copy.access.op, f"load of {feed.name}: only as many rows as the tile is high")
            if edge:
                return edge.nbytes
            return b.mul(rows.extent, nbytes // copy.boxes.shape[rows.axis]) if rows else nbytes
        usable = b.all(conditions)
        with b.inside(Block()) as fast:
            self.by_tma(copy, tma, buffer, barrier)
            b.op("yield")
        with b.inside(Block()) as general:
            copiers.add(self.by_threads(copy, buffer, rare=True))
            b.op("yield")
        b.op("if", [usable], [], [fast, general])
        return b.select(usable, nbytes, 0)

    def describe(self, copy: Copy, buffer: Value, has_fallback: bool) -> None:
        access, boxes = copy.access, copy.boxes
        assert boxes
        mode = "im2col" if access.im2col else "gather4" if access.by_rows else "tiled"
        text = f"{access.op.name} of {name_of(access)}: TMA ({mode}), swizzle {buffer.shared.layout.swizzle}"
        if len(boxes.starts) > 1:
            text += f", {len(boxes.starts)} boxes"
        if copy.shared_by:
            text += ", half in each block of a pair" if self.ring.paired else f", multicast to {boxes.parts} blocks"
        if has_fallback:
            text += "; threads copy a tile that crosses the view's edge or starts off 16 bytes"
        note(self.new.output, access.op, text)

    def by_threads(self, copy: Copy, buffer: Value, rare: bool | None = None) -> str:
        access = copy.access
        view, *at = self.new.operands(access.op)
        asynchronous = self.planner.suits_cp_async(access)
        self.b.op(
            "thread_copy",
            [view, buffer, *at],
            axes=access.axes,
            fill=access.op.get("fill", 0),
            vector=math.gcd(access.vector(self.planner.facts), buffer.shared.layout.width) if asynchronous else None,
            ragged=access.splits_vectors(self.planner.facts),
            rare=rare,
            side=LOAD,
        )
        return "copies" if asynchronous else "threads"

    def by_classes(self, copy: Copy, buffer: Value, barrier: Value) -> int:
        """The blocks that share a tile each bring some of its classes."""
        b, access = self.b, copy.access
        boxes = SkewedAccess(self.new, access, self.planner.facts).boxes(buffer.shared)
        parts, (part, mask) = math.prod(self.planner.plan.cluster[x] for x in copy.shared_by), self.share_of(copy)
        sharing = f", multicast to {parts} blocks" * (parts > 1)
        note(self.new.output, access.op, f"load of {name_of(access)}: TMA (skewed){sharing}; threads shift the rows")
        attrs = {"mode": "tile", "multicast": parts > 1 or None, "evict": access.op.get("evict")}
        with b.region("elected"):
            for number in range(parts):
                with b.when(b.apply("eq", part, number)):
                    for tensor_map, offset, at in boxes[number::parts]:
                        place = b.value("advance", [buffer, offset], buffer.shared)
                        b.op("tma_load", [tensor_map, place, barrier, mask, *at], side=LOAD, **attrs)
        return math.prod(buffer.shape) * buffer.dtype.itemsize

    def by_tma(
        self,
        copy: Copy,
        tma: TmaAccess,
        buffer: Value,
        barrier: Value,
        edge: Edge | None = None,
        rows: Rows | None = None,
    ) -> None:
        """With `rows`, the boxes are cut to that many, and those of a cluster's blocks follow each other."""
        b, ring, access, boxes = self.b, self.ring, copy.access, copy.boxes
        assert boxes
        if access.by_rows:
            tensor_map, *at = tma.rows(buffer.shared.layout)
            attrs = {"evict": access.op.get("evict"), "cta_group": 2 if ring.paired else None}
            b.op("tma_gather", [tensor_map, buffer, *at, barrier], side=LOAD, **attrs)
            return
        tensor_map = tma.tensor_map(boxes.shape, buffer.shared.layout, (rows.axis, rows.extent) if rows else None)
        (part, mask), extent = self.share_of(copy), boxes.part_extent
        if rows and boxes.part_axis == rows.axis:
            part, extent = b.mul(part, b.apply("floordiv", rows.extent, SWIZZLE_ROWS)), SWIZZLE_ROWS
        origin = tuple(extent if axis == boxes.part_axis else 0 for axis in range(len(boxes.shape)))
        # The blocks of a pair each keep their own part; multicast puts all parts in every block.
        part_bytes = 0 if ring.paired else byte_offset(buffer.shared, origin)
        cut = (edge.axis, edge.last) if edge and edge.last else None
        short_map = cut and tma.tensor_map(boxes.shape, buffer.shared.layout, cut)
        evict, streams = access.op.get("evict"), self.streams(access)
        copies: list[tuple[Value | None, list[Value]]] = []
        for start in boxes.starts:
            offset = b.add(b.mul(part, part_bytes), byte_offset(buffer.shared, start))
            index: list[Operand] = [b.add(b.mul(part, step), at) for step, at in zip(origin, start, strict=True)]
            operands = [b.value("advance", [buffer, offset], buffer.shared), barrier, mask, *tma.coordinates(index)]
            is_whole = b.apply("lt", index[edge.axis], edge.whole) if edge else None
            copies.append((is_whole, [tensor_map, *operands]))
            if is_whole and short_map:
                copies.append((b.apply("not", is_whole), [short_map, *operands]))
        with b.region("elected"):
            for condition, operands in copies:
                with b.when(condition) if condition else nullcontext():
                    b.op(
                        "tma_load",
                        [*operands, streams] if streams else operands,
                        mode="im2col" if access.im2col else "tile",
                        multicast=bool(copy.shared_by and not ring.paired) or None,
                        cta_group=2 if ring.paired else None,
                        evict=evict,
                        streams=bool(streams) or None,
                        side=LOAD,
                    )

    def streams(self, access: Access) -> Value | None:
        """Whether the L2 should drop these lines first, where the user has not said."""
        dots = self.ring.dots
        if access.op.get("evict") or not self.ring.streaming or len(set(dots)) != 1:
            return None
        return is_read_once(self.new, access, dots[0], self.planner.host)

    def share_of(self, copy: Copy) -> tuple[Value, Value]:
        """Which part of a multicast tile this block loads, and the mask of the blocks that receive it."""
        b, cluster = self.b, self.planner.plan.cluster
        part, first, ranks = b.const(0), b.const(0), [0]
        for axis, size in enumerate(cluster if copy.shared_by else ()):
            stride = math.prod(cluster[axis + 1 :])
            digit = b.value("cluster_rank", [], scalar(int64), size=size, stride=stride)
            if axis in copy.shared_by:
                part = b.add(b.mul(part, size), digit)
                ranks = [rank + step * stride for rank in ranks for step in range(size)]
            else:
                first = b.add(first, b.mul(digit, stride))
        return part, b.apply("shl", sum(1 << rank for rank in ranks), first)
