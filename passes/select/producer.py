"""The producer's end of a ring: acquire a slot, start the copies, publish."""

import math

from tmajit.ir.builder import Operand
from tmajit.ir.core import Block, Value
from tmajit.ir.dtypes import int32, int64
from tmajit.ir.types import BARRIER, scalar
from tmajit.passes.plan.choices import LOAD, note
from tmajit.passes.rewriter import Rewriter
from tmajit.passes.select.feeds import Feed, FeedPlanner, Ring, name_of
from tmajit.passes.select.tma import TmaAccess, byte_offset


class Producer:
    def __init__(self, rewriter: Rewriter, planner: FeedPlanner) -> None:
        self.new, self.b, self.planner = rewriter, rewriter.b, planner

    def fill(self, ring: Ring, channel: Value, buffers: dict[Feed, Value]) -> bool:
        """Returns whether threads may write the slot, and not TMA alone."""
        b = self.b
        slot = b.value("acquire", [channel], scalar(int32), side=LOAD)
        barrier = b.value("channel_barrier", [channel, slot], BARRIER)
        expected: Operand = 0
        copiers = set()
        for feed in ring.feeds:
            b.loc = feed.access.op.loc
            buffer = b.value("slot", [buffers[feed], slot], feed.buffer)
            if feed.boxes is None:
                copiers.add(self.by_threads(feed, buffer))
                continue
            tma = TmaAccess(self.new, feed.access, self.planner.facts)
            nbytes: Operand = math.prod(feed.buffer.shape) * feed.buffer.dtype.itemsize
            conditions = tma.conditions()
            self.describe(feed, ring.paired, bool(conditions))
            if conditions:
                usable = b.all(conditions)
                with b.inside(Block()) as fast:
                    self.by_tma(feed, ring, tma, buffer, barrier)
                    b.op("yield")
                with b.inside(Block()) as general:
                    copiers.add(self.by_threads(feed, buffer))
                    b.op("yield")
                b.op("if", [usable], [], [fast, general])
                nbytes = b.select(usable, nbytes, 0)
            else:
                self.by_tma(feed, ring, tma, buffer, barrier)
            expected = b.add(expected, nbytes)
        by = "threads" if "threads" in copiers else "copies" if copiers else "thread"
        b.op("publish", [channel, slot, expected], by=by, side=LOAD)
        return bool(copiers)

    def describe(self, feed: Feed, paired: bool, has_fallback: bool) -> None:
        access, boxes = feed.access, feed.boxes
        assert boxes
        mode = "im2col" if access.im2col else "gather4" if access.by_rows else "tiled"
        text = f"{access.op.name} of {name_of(access)}: TMA ({mode}), swizzle {feed.buffer.layout.swizzle}"
        if len(boxes.starts) > 1:
            text += f", {len(boxes.starts)} boxes"
        if feed.shared_by:
            text += ", half in each block of a pair" if paired else f", multicast to {boxes.parts} blocks"
        if has_fallback:
            text += "; threads copy a tile that crosses the view's edge or starts off 16 bytes"
        note(self.new.output, access.op, text)

    def by_threads(self, feed: Feed, buffer: Value) -> str:
        access = feed.access
        view, *at = self.new.operands(access.op)
        asynchronous = self.planner.suits_cp_async(access)
        self.b.op(
            "thread_copy",
            [view, buffer, *at],
            axes=access.axes,
            fill=access.op.get("fill", 0),
            vector=access.vector(self.planner.facts) if asynchronous else None,
            ragged=access.splits_vectors(self.planner.facts),
            side=LOAD,
        )
        return "copies" if asynchronous else "threads"

    def by_tma(self, feed: Feed, ring: Ring, tma: TmaAccess, buffer: Value, barrier: Value) -> None:
        b, access, boxes = self.b, feed.access, feed.boxes
        assert boxes
        if access.by_rows:
            tma.move_rows(buffer, barrier, cta_group=2 if ring.paired else None, side=LOAD)
            return
        tensor_map = tma.tensor_map(boxes.shape, feed.buffer.layout)
        part, mask = self.share_of(feed)
        origin = tuple(boxes.part_extent if axis == boxes.part_axis else 0 for axis in range(len(boxes.shape)))
        # The blocks of a pair each keep their own part; multicast puts all parts in every block.
        part_bytes = 0 if ring.paired else byte_offset(feed.buffer, origin)
        copies = []
        for start in boxes.starts:
            offset = b.add(b.mul(part, part_bytes), byte_offset(feed.buffer, start))
            index: list[Operand] = [b.add(b.mul(part, step), at) for step, at in zip(origin, start, strict=True)]
            copies.append([b.value("advance", [buffer, offset], feed.buffer), barrier, mask, *tma.coordinates(index)])
        with b.region("elected"):
            for operands in copies:
                b.op(
                    "tma_load",
                    [tensor_map, *operands],
                    mode="im2col" if access.im2col else "tile",
                    multicast=bool(feed.shared_by and not ring.paired) or None,
                    cta_group=2 if ring.paired else None,
                    evict=access.op.get("evict"),
                    side=LOAD,
                )

    def share_of(self, feed: Feed) -> tuple[Value, Value]:
        """Which part of a multicast tile this block loads, and the mask of the blocks that receive it."""
        b, cluster = self.b, self.planner.plan.cluster
        part, first, ranks = b.const(0), b.const(0), [0]
        for axis, size in enumerate(cluster if feed.shared_by else ()):
            stride = math.prod(cluster[axis + 1 :])
            digit = b.value("cluster_rank", [], scalar(int64), size=size, stride=stride)
            if axis in feed.shared_by:
                part = b.add(b.mul(part, size), digit)
                ranks = [rank + step * stride for rank in ranks for step in range(size)]
            else:
                first = b.add(first, b.mul(digit, stride))
        return part, b.apply("shl", sum(1 << rank for rank in ranks), first)
