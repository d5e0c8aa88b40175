"""Sends a TMA store through a small staging ring, chunk by chunk, and computes each chunk just before it goes.

Staging a whole 128x256 tile would cost a pipeline stage, and finishing the whole tile first would cost registers. Where
each warp holds whole boxes, it stages and sends them itself, and waits for no other. Where rows are too
poorly aligned for TMA, each chunk changes its layout instead, so that a warp's stores fill whole sectors.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tmajit.ir.builder import Operand
from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.dtypes import int64
from tmajit.ir.hardware.targets import TMA_SHARED_ALIGN
from tmajit.ir.layouts import SECTOR_BYTES, WARP, Index, Layout, Shape, blocked, paneled, with_axis
from tmajit.ir.ops import OPS
from tmajit.ir.types import Shared, Tile, raw_bytes, scalar
from tmajit.passes.analysis.access import Access
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.choices import TEAMS, DoesNotFit, note, plan_of
from tmajit.passes.layout.exchange import Exchange
from tmajit.passes.layout.placement import Placement
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.select.feeds import name_of
from tmajit.passes.select.short_stores import tma_store
from tmajit.passes.select.tma import TmaAccess, boxes_of, buffer_for, byte_offset, unswizzled
from tmajit.passes.simplify.dead_code import remove_dead_code

_STAGING_BYTES = 32768
_ENOUGH_STAGES = 5
_LEAST_ROW_BYTES = 64  # of a box that one warp sends
_MATRIX_ROWS = 16  # that one stmatrix or tcgen05.ld moves
_LONGEST_CHAIN = 128  # chunks are computed recursively


def subtile(kernel: Kernel) -> Kernel:
    if not any(op.get("tma") or op.get("narrow") or op.name == "tmem_load" for op in kernel.walk()):
        return kernel
    return remove_dead_code(_Subtiler(kernel, _staging_bytes(kernel)).run())


def _staging_bytes(kernel: Kernel) -> int:
    """Half the usual size where that wins a stage for a shallow pipeline, and none where only that leaves a second."""
    placement = Placement(kernel)

    def stages(nbytes: int) -> int:
        depths = placement.depths(reserved=nbytes)
        needed = [depth for op, depth in (depths or {}).items() if op.get("streaming") and not op.get("optional")]
        return 0 if depths is None else min(needed, default=_ENOUGH_STAGES)

    usual, half = stages(_STAGING_BYTES), stages(_STAGING_BYTES // 2)
    if half < min(2, placement.plan.stages or 2) and stages(0) > half:
        return 0
    loops = [placement.structure.loops_around(op) for op in kernel.find("store") if op.get("tma")]
    stores_each_trip = any(around and not around[0].get("parallel") for around in loops)
    enough = 2 if stores_each_trip else _ENOUGH_STAGES
    return _STAGING_BYTES // 2 if usual < min(half, enough) else _STAGING_BYTES


class _Chunk(NamedTuple):
    """Part of a tile. If each warp holds its own, `warp_offsets` say how far it lies from the first warp's."""

    start: Index
    shape: Shape
    layout: Layout
    warp_offsets: Sequence[Operand]


class _Subtiler(Rewriter):
    def __init__(self, kernel: Kernel, staging_bytes: int) -> None:
        super().__init__(kernel)
        self.facts, self.structure = Facts(kernel), Structure(kernel)
        plan = plan_of(kernel)
        self.persistent, self.has_room = plan.producer, staging_bytes > 0
        kinds = {_share_of_warp(op) is None for op in kernel.find("store") if op.get("tma")}
        self.slot_bytes = (staging_bytes or _STAGING_BYTES // 2) // (2 * TEAMS if plan.pingpong else 2)
        self.slot_bytes //= max(1, len(kinds))
        self.exchange = Exchange(self.b, self.slot_bytes * (1 if kinds else 2))
        self.declare = self.exchange.declare
        self.rings: dict[str, Value] = {}  # of the role being rewritten, by who issues the copies
        self.sends: dict[Value, list[Op]] = {}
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
        for ring in self.rings.values():
            self.size_ring(ring, self.sends[ring])
        if self.rings:
            self.b.op("bulk_wait", pending=0, read=True)  # shared memory must outlive the copies
        self.rings = {}

    def size_ring(self, ring: Value, sends: list[Op]) -> None:
        ring.type = raw_bytes(max(send.operands[0].shared.nbytes for send in sends))
        owners = ring.source["slots"]
        is_double = ring.shared.nbytes * owners <= self.slot_bytes and (self.persistent or len(sends) > 1)
        ring.source.attrs["slots"] = owners * (1 + is_double)
        for send in sends:
            send.attrs["slots"] = 1 + is_double

    def chunk(self, old: Value, part: _Chunk, done: dict[Value, Value]) -> Value:
        """Part of a tile, computed here if nothing but stores needs the tile."""
        if not old.is_tile:
            return self[old]
        if old not in done:
            outer = self.b.loc
            self.b.loc = old.op.loc if old.op else outer
            done[old] = self.compute_chunk(old, part, done)
            self.b.loc = outer
        return done[old]

    def compute_chunk(self, old: Value, part: _Chunk, done: dict[Value, Value]) -> Value:
        b, type_ = self.b, Tile(part.shape, old.dtype, part.layout)
        if old not in self.sinkable:
            steps = (1,) * len(part.start)
            return (
                self[old] if type_ == old.type else b.value("slice", [self[old]], type_, start=part.start, step=steps)
            )
        op = old.source
        if op.name == "load":
            vector = math.gcd(op["vector"], *(() if op.get("minor") is None else (type_.shape[op["minor"]],)))
            operands = [self[op.operands[0]], *self.moved(op, part)]
            return b.value("load", operands, type_, **(op.attrs | {"vector": vector}))
        if op.name == "tmem_load":
            return b.value(op.name, self.operands(op), type_, **(op.attrs | {"start": part.start}))
        return b.value(op.name, [self.chunk(x, part, done) for x in op.operands], type_, **op.attrs)

    def moved(self, op: Op, part: _Chunk) -> list[Value]:
        """An access's coordinates, for a chunk."""
        at = [self[value] for value in Access.of(op).at]
        for axis, first, own in zip(op["axes"], part.start, part.warp_offsets, strict=True):
            at[axis] = self.b.add(self.b.add(at[axis], own), first)
        return at

    def visit_store(self, op: Op) -> Replacement:
        view, tile, *_ = op.operands
        if not tile.is_tile:
            return self.copy(op)
        minor = len(tile.shape) - 1 if op.get("minor") is None else op["minor"]
        if op.get("tma") and (self.has_room or op.get("reduce")):
            self.store_by_tma(op, minor)
            return None
        if op.get("tma"):
            note(
                self.output,
                op,
                f"store of {name_of(Access.of(op))}: by threads, as the rings leave no room to stage it",
            )
        if op.get("narrow") and self.has_room and not _fills_sectors(tile, minor, op["vector"]):
            self.store_along_rows(op, minor)
            return None
        if tile not in self.sinkable:
            return self.copy(op, tma=None, short=None)
        shape = _chunk_shape(Tile(tile.shape, tile.dtype, tile.layout), minor, op["vector"], self.slot_bytes)
        for start in _starts(tile, shape):
            part = _Chunk(start, shape, tile.layout, [0] * len(shape))
            self.copy(op, [self[view], self.chunk(tile, part, {}), *self.moved(op, part)], tma=None, short=None)
        return None

    def store_along_rows(self, op: Op, minor: int) -> None:
        view, tile, *_ = op.operands
        shape = _chunk_shape(Tile(tile.shape, tile.dtype, tile.layout), minor, WARP * op["vector"], self.exchange.limit)
        rows = blocked(shape, tile.layout.threads, minor, math.gcd(op["vector"], shape[minor]))
        for start in _starts(tile, shape):
            part = _Chunk(start, shape, tile.layout, [0] * len(shape))
            self.copy(op, [self[view], self.exchange.convert(self.chunk(tile, part, {}), rows), *self.moved(op, part)])

    def store_by_tma(self, op: Op, minor: int) -> None:
        access, share = Access.of(op), _share_of_warp(op)
        tile, itemsize = access.tile, access.dtype.itemsize
        whole = share or Tile(tile.shape, tile.dtype, tile.layout)
        owners = tile.layout.threads // WARP if share else 1
        panels = buffer_for(whole.shape, tile.dtype, minor).layout
        largest = _chunk_shape(whole, minor, panels.width, self.slot_bytes // owners, _MATRIX_ROWS if share else 1)
        largest = largest if share else _with_more_rows(largest, whole, minor, self.slot_bytes)
        tma = tma_store(self, access, self.facts, op.get("short"))
        offsets: list[Operand] = self.warp_offsets(tile.layout) if share else [0] * len(largest)
        origin, maps = tma.coordinates(offsets), dict[Shape, Value]()
        assert whole.layout
        for start in _starts(tile, largest):
            shape = tuple(min(side, extent - at) for side, extent, at in zip(largest, tile.shape, start, strict=True))
            buffer = Shared(shape, tile.dtype, paneled(shape, itemsize, minor, panels.width, panels.swizzle))
            boxes = boxes_of(buffer)
            if boxes is None:
                raise DoesNotFit("the stored tile does not divide into TMA boxes", fix="use smaller tiles", loc=op.loc)
            if shape not in maps:
                maps[shape] = tma.tensor_map(boxes.shape, buffer.layout)
            chunk = self.chunk(tile, _Chunk(start, shape, whole.layout, offsets), {})
            corners = [[at + more for at, more in zip(start, box, strict=True)] for box in boxes.starts]
            places = [
                (byte_offset(buffer, box), *tma.in_map_order(at)) for box, at in zip(boxes.starts, corners, strict=True)
            ]
            self.send(
                op, buffer, chunk, [maps[shape], *origin], "warp" if share else "role", owners, boxes=tuple(places)
            )

    def visit_scatter(self, op: Op) -> Replacement:
        if not op.get("tma"):
            return self.copy(op)
        access = Access.of(op)
        shape, reduce = access.tile.shape, op.get("reduce")
        # A reduction takes one copy per row, so each row must start where a copy may.
        buffer = unswizzled(shape, access.dtype, 1, TMA_SHARED_ALIGN) if reduce else buffer_for(shape, access.dtype, 1)
        target = TmaAccess(self, access, self.facts).rows(buffer.layout)
        self.send(op, buffer, self[access.tile], target, "threads", 1)
        return None

    def warp_offsets(self, layout: Layout) -> list[Operand]:
        b = self.b
        warp, offsets = b.value("warp_index", [], scalar(int64)), list[Operand]([0, 0])
        for digit in layout.warps:
            warp, value = b.divmod(warp, digit.size)
            offsets[digit.axis or 0] = b.add(offsets[digit.axis or 0], b.mul(value, digit.stride))
        return offsets

    def send(
        self, op: Op, buffer: Shared, chunk: Value, target: list[Value], by: str, owners: int, **attrs: object
    ) -> None:
        """Each thread waits only for its own copies, so only stores that the same threads issue share a ring."""
        if by not in self.rings:
            self.declare.loc = self.b.loc
            self.rings[by] = self.declare.value("shared", [], buffer, name="staging", slots=owners)
        operands = [self.b.value("advance", [self.rings[by], 0], buffer), chunk, *target]
        send = self.b.op("send", operands, by=by, reduce=op.get("reduce"), evict=op.get("evict"), **attrs)
        self.sends.setdefault(self.rings[by], []).append(send)


def _fills_sectors(tile: Value, minor: int, vector: int) -> bool:
    """Whether each of a warp's instructions writes whole runs of a sector's length, as it stands."""
    layout, extent = tile.layout, tile.shape[minor]
    return layout.run(minor, extent) <= vector and layout.covered(minor, extent) * tile.dtype.itemsize >= SECTOR_BYTES


def _starts(tile: Value, chunk: Shape) -> list[Index]:
    along = (
        [at for at in tile.layout.offsets(axis, tile.shape[axis]) if at % size == 0] for axis, size in enumerate(chunk)
    )
    return list(itertools.product(*along))


def _chunk_shape(tile: Tile, minor: int, width: int, limit: int, rows: int = 1) -> Shape:
    """The largest chunk within the limit that divides the tile and keeps every element in its thread."""
    assert tile.layout
    periods = [math.lcm(tile.layout.span(axis), width if axis == minor else rows) for axis in range(len(tile.shape))]
    shape = [extent if extent % period else period for extent, period in zip(tile.shape, periods, strict=True)]
    for axis in (minor, *(axis for axis in reversed(range(len(shape))) if axis != minor)):
        room = limit // (math.prod(shape) * tile.dtype.itemsize)
        repeats = tile.shape[axis] // shape[axis]
        shape[axis] *= max(factor for factor in range(1, max(room, 1) + 1) if repeats % factor == 0)
    return tuple(shape)


def _with_more_rows(chunk: Shape, tile: Tile, minor: int, limit: int) -> Shape:
    """Each chunk costs two barriers. Where only a small one divides the tile, larger ones leave a short last one."""
    room = limit // (math.prod(chunk) * tile.dtype.itemsize)
    if len(chunk) != 2 or chunk[minor] < tile.shape[minor] or room < 2:
        return chunk
    repeats = tile.shape[1 - minor] // chunk[1 - minor]
    return with_axis(chunk, 1 - minor, chunk[1 - minor] * math.ceil(repeats / math.ceil(repeats / room)))


def _share_of_warp(store: Op) -> Tile | None:
    """The largest box of a stored tile that one warp holds, if such boxes make up the tile and are wide enough."""
    tile, minor = store.operands[1], store["minor"]
    layout = tile.layout
    if len(tile.shape) != 2 or not layout.warps or any(digit.axis is None for digit in layout.warps):
        return None
    lanes = layout.within_warp()
    box = tuple(min((d.stride for d in layout.warps if d.axis == axis), default=tile.shape[axis]) for axis in (0, 1))
    for axis in {digit.axis or 0 for digit in layout.warps}:
        if tile.shape[axis] % layout.span(axis) or box[axis] % lanes.span(axis):
            return None
    is_wide = box[minor] == tile.shape[minor] or box[minor] * tile.dtype.itemsize % _LEAST_ROW_BYTES == 0
    return Tile(box, tile.dtype, lanes) if is_wide and box[1 - minor] % 8 == 0 else None
