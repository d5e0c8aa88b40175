"""Sends a TMA store through a small staging ring, chunk by chunk, and computes each chunk just before it goes.

Staging a whole 128x256 tile would cost a pipeline stage, and finishing the whole tile first would cost registers.
"""

import itertools
import math
from dataclasses import dataclass

from tmajit.ir.builder import Builder, Operand
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import int32, int64
from tmajit.ir.hardware.targets import TMA_SHARED_ALIGN, Target
from tmajit.ir.layouts import Index, Layout, Shape, paneled
from tmajit.ir.ops import OPS
from tmajit.ir.types import VARIABLE, Shared, Tile, scalar
from tmajit.passes.analysis.access import Access
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.plan.choices import TEAMS, DoesNotFit, plan_of, target_of
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.select.tma import TmaAccess, boxes_of, buffer_for, byte_offset, unswizzled
from tmajit.passes.simplify.dead_code import remove_dead_code

_STAGING_BYTES = 32768
_ENOUGH_STAGES = 5
_BARRIER_ROOM = 512
_LONGEST_CHAIN = 128  # chunks are computed recursively


def subtile(kernel: Kernel) -> Kernel:
    target = target_of(kernel)
    if not any(op.get("tma") or op.name == "tmem_load" for op in kernel.walk()):
        return kernel
    return remove_dead_code(_Subtiler(kernel, _staging_bytes(kernel, target)).run())


def _staging_bytes(kernel: Kernel, target: Target) -> int:
    """Half the usual size, where that wins a stage for a shallow pipeline."""
    buffers = kernel.find("shared")
    streaming = [op for op in buffers if op.operands and op.operands[0].source.get("streaming")]
    stage = sum(op.result.shared.nbytes for op in streaming)
    room = target.shared_bytes - _BARRIER_ROOM - sum(op.result.shared.nbytes for op in buffers if op not in streaming)
    usual, half = ((room - nbytes) // max(stage, 1) for nbytes in (_STAGING_BYTES, _STAGING_BYTES // 2))
    return _STAGING_BYTES // 2 if usual < min(half, plan_of(kernel).stages or _ENOUGH_STAGES) else _STAGING_BYTES


@dataclass
class _Staging:
    buffer: Value
    cursor: Value  # a variable: the slot that was written last
    slots: int


class _Subtiler(Rewriter):
    def __init__(self, kernel: Kernel, staging_bytes: int) -> None:
        super().__init__(kernel)
        self.facts, self.structure = Facts(kernel), Structure(kernel)
        plan = plan_of(kernel)
        self.persistent = plan.producer
        self.chunk_bytes = staging_bytes // (2 * TEAMS if plan.pingpong else 2)
        self.declare = Builder(Block())
        self.prologue = Builder(Block())  # of the role being rewritten
        self.rings: dict[tuple[Shared, Layout, str], _Staging] = {}
        self.sinkable: dict[Value, int] = {}  # with the length of the longest chain to a store
        for op in reversed(list(kernel.walk())):
            if self.can_recompute(op) and all(self.is_sink(op, user) for user in self.structure.users[op.result]):
                results = [result for user in self.structure.users[op.result] for result in user.results]
                if (length := 1 + max((self.sinkable[result] for result in results), default=0)) <= _LONGEST_CHAIN:
                    self.sinkable[op.result] = length

    def can_recompute(self, op: Op) -> bool:
        if op.name == "load":
            return op.result.is_tile and self.structure.is_read_only(op)
        return (OPS[op.name].elementwise or op.get("late")) and op.result.is_tile

    def is_sink(self, op: Op, user: Op) -> bool:
        feeds_store = user.name == "store" or (len(user.results) == 1 and user.result in self.sinkable)
        return feeds_store and self.structure.loops_around(op) == self.structure.loops_around(user)

    def run(self) -> Kernel:
        self.emit_role(self.kernel.body.ops)
        self.output.body.ops[:0] = self.declare.block.ops
        return self.output

    def visit_role(self, op: Op) -> None:
        with self.b.region("role", **op.attrs):
            self.emit_role(op.blocks[0].ops[:-1])

    def emit_role(self, ops: list[Op]) -> None:
        self.emit_all(ops)
        if self.rings:
            self.b.block.ops[:0] = self.prologue.block.ops
            self.b.op("bulk_wait", pending=0, read=True)  # shared memory must outlive the copies
        self.prologue, self.rings = Builder(Block()), {}

    def chunk(self, old: Value, start: Index, shape: Shape, done: dict[Value, Value]) -> Value:
        """Part of a tile, computed here if nothing but stores needs the tile."""
        if not old.is_tile:
            return self[old]
        if old not in done:
            outer = self.b.loc
            self.b.loc = old.op.loc if old.op else outer
            done[old] = self.compute_chunk(old, start, Tile(shape, old.dtype, old.layout), done)
            self.b.loc = outer
        return done[old]

    def compute_chunk(self, old: Value, start: Index, type_: Tile, done: dict[Value, Value]) -> Value:
        b = self.b
        if old not in self.sinkable:
            whole = type_.shape == old.shape
            return self[old] if whole else b.value("slice", [self[old]], type_, start=start, step=(1,) * len(start))
        op = old.source
        if op.name == "load":
            view, *at = self.operands(op)
            for axis, offset in zip(op["axes"], start, strict=True):
                at[axis] = b.add(at[axis], offset)
            vector = math.gcd(op["vector"], *(() if op.get("minor") is None else (type_.shape[op["minor"]],)))
            return b.value("load", [view, *at], type_, **(op.attrs | {"vector": vector}))
        if op.name == "tmem_load":
            return b.value(op.name, self.operands(op), type_, **(op.attrs | {"start": start}))
        return b.value(op.name, [self.chunk(x, start, type_.shape, done) for x in op.operands], type_, **op.attrs)

    def visit_store(self, op: Op) -> Replacement:
        view, tile, *at = op.operands
        if not tile.is_tile or (not op.get("tma") and tile not in self.sinkable):
            return self.copy(op)
        minor = len(tile.shape) - 1 if op.get("minor") is None else op["minor"]
        if op.get("tma"):
            self.store_by_tma(op, minor)
            return None
        shape = _chunk_shape(tile, minor, op["vector"], self.chunk_bytes)
        for start in _starts(tile.shape, shape):
            moved = [self[value] for value in at]
            for axis, offset in zip(op["axes"], start, strict=True):
                moved[axis] = self.b.add(moved[axis], offset)
            self.copy(op, [self[view], self.chunk(tile, start, shape, {}), *moved])
        return None

    def store_by_tma(self, op: Op, minor: int) -> None:
        b, access = self.b, Access.of(op)
        tile = access.tile
        panels = buffer_for(tile.shape, tile.dtype, minor).layout
        shape = _chunk_shape(tile, minor, panels.width, self.chunk_bytes)
        buffer = Shared(shape, tile.dtype, paneled(shape, tile.dtype.itemsize, minor, panels.width, panels.swizzle))
        rows = _rows_per_warp(buffer, tile.layout)
        region = tuple(rows if rows and axis != minor else extent for axis, extent in enumerate(shape))
        boxes = boxes_of(buffer, region)
        if boxes is None:
            raise DoesNotFit("the stored tile does not divide into TMA boxes", fix="use smaller tiles", loc=op.loc)
        tma = TmaAccess(self, access, self.facts)
        tensor_map = tma.tensor_map(boxes.shape, buffer.layout)
        first_row = self.first_row(tile.layout) if rows else b.const(0)
        origin: list[Operand] = [first_row if axis != minor else 0 for axis in range(len(shape))]
        row_bytes = buffer.layout.width * tile.dtype.itemsize
        starts = _starts(tile.shape, shape)
        for start in starts:
            chunk = self.chunk(tile, start, shape, {})
            slot = self.stage(chunk, buffer, "warp" if rows else "role", len(starts))
            copies = []
            for box in boxes.starts:
                source = b.value(
                    "advance", [slot, b.add(b.mul(first_row, row_bytes), byte_offset(buffer, box))], buffer
                )
                index: list[Operand] = [b.add(own, at + more) for own, at, more in zip(origin, start, box, strict=True)]
                copies.append([tensor_map, source, *tma.coordinates(index)])
            with b.region("elected", per_warp=bool(rows) or None):
                for operands in copies:
                    b.op("tma_store", operands, mode="tile", reduce=op.get("reduce"), evict=op.get("evict"))
                b.op("bulk_commit")

    def visit_scatter(self, op: Op) -> Replacement:
        if not op.get("tma"):
            return self.copy(op)
        access = Access.of(op)
        shape, reduce = access.tile.shape, op.get("reduce")
        # A reduction takes one copy per row, so each row must start where a copy may.
        buffer = unswizzled(shape, access.dtype, 1, TMA_SHARED_ALIGN) if reduce else buffer_for(shape, access.dtype, 1)
        TmaAccess(self, access, self.facts).move_rows(
            self.stage(self[access.tile], buffer, "threads", 1), None, reduce=reduce
        )
        self.b.op("bulk_commit")
        return None

    def first_row(self, layout: Layout) -> Value:
        b = self.b
        warp, row = b.value("warp_index", [], scalar(int64)), b.const(0)
        for digit in layout.warps:
            warp, value = b.divmod(warp, digit.size)
            row = b.add(row, b.mul(value, digit.stride))
        return row

    def stage(self, chunk: Value, buffer: Shared, issuers: str, chunks: int) -> Value:
        """Writes a chunk to the ring's next slot, once the copy that last read that slot is done.

        One thread of each "warp" or of the "role" issues the copy, or all "threads" do. Each waits only for its own
        copies, so only stores with the same issuers share a ring.
        """
        b, key, scope = self.b, (buffer, chunk.layout, issuers), "warp" if issuers == "warp" else "role"
        if key not in self.rings:
            slots = 2 if buffer.nbytes <= self.chunk_bytes and (self.persistent or chunks > 1) else 1
            self.declare.loc = b.loc
            ring = self.declare.value("shared", [], buffer, name="staging", slots=slots)
            cursor = self.prologue.value("variable", [self.prologue.const(0, int32)], VARIABLE)
            self.rings[key] = _Staging(ring, cursor, slots)
        staging = self.rings[key]
        index = b.apply("xor", b.value("get", [staging.cursor], scalar(int32)), staging.slots - 1)
        b.op("set", [staging.cursor, index])
        slot = b.value("slot", [staging.buffer, index], buffer)
        b.op("bulk_wait", pending=staging.slots - 1, read=True)
        b.op("sync", scope=scope)
        b.op("shared_store", [slot, chunk])
        b.op("fence_proxy", space="shared")
        b.op("sync", scope=scope)
        return slot


def _starts(whole: Shape, chunk: Shape) -> list[Index]:
    return list(itertools.product(*(range(0, extent, size) for extent, size in zip(whole, chunk, strict=True))))


def _chunk_shape(tile: Value, minor: int, width: int, limit: int) -> Shape:
    """The largest chunk within the limit that divides the tile and keeps every element in its thread."""
    periods = [math.lcm(tile.layout.span(axis), width if axis == minor else 1) for axis in range(len(tile.shape))]
    shape = [extent if extent % period else period for extent, period in zip(tile.shape, periods, strict=True)]
    for axis in (minor, *(axis for axis in reversed(range(len(shape))) if axis != minor)):
        room = limit // (math.prod(shape) * tile.dtype.itemsize)
        repeats = tile.shape[axis] // shape[axis]
        shape[axis] *= max(factor for factor in range(1, max(room, 1) + 1) if repeats % factor == 0)
    return tuple(shape)


def _rows_per_warp(buffer: Shared, layout: Layout) -> int | None:
    """If each warp holds one band of whole rows, it can store them without waiting for the others."""
    axis = 1 - buffer.layout.minor
    if len(buffer.shape) != 2 or not layout.warps or any(digit.axis != axis for digit in layout.warps):
        return None
    rows = min(digit.stride for digit in layout.warps)
    aligned = rows * buffer.layout.width * buffer.dtype.itemsize % buffer.layout.alignment == 0
    return rows if aligned and rows * math.prod(digit.size for digit in layout.warps) == buffer.shape[axis] else None
