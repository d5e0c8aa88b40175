"""Which loads a producer role makes ahead of the consumers, and how they are grouped into channels."""

import math
from dataclasses import dataclass, field

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.errors import CompileError
from tmajit.ir.hardware.targets import TMA_SHARED_ALIGN, Target
from tmajit.ir.layouts import VECTOR_BYTES
from tmajit.ir.ops import MATH, OPS
from tmajit.ir.types import Shared, Tile
from tmajit.passes.analysis.access import Access, tensor_parts
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.analysis.launch_values import host_values
from tmajit.passes.analysis.structure import GLOBAL_READS, Structure, group_of, writes_global
from tmajit.passes.plan.choices import note, plan_of
from tmajit.passes.plan.scales import scale_loads
from tmajit.passes.select.tma import Boxes, boxes_of, buffer_for, doubts, why_not_tma

_PRODUCER_TILE_LIMIT = 1024  # elements; the producer has few registers
_SMALL_BYTES = 1024  # a smaller tile that is not a dot's own operand is not worth a ring


@dataclass(eq=False)
class Feed:
    """A load that arrives in shared memory."""

    access: Access
    buffer: Shared
    boxes: Boxes | None  # None if threads copy every tile
    dots: list[Op] = field(default_factory=list)  # that read the slot itself
    users: list[Op] = field(default_factory=list)  # that want the tile in registers
    shared_by: tuple[int, ...] = ()  # the cluster's axes along which it is multicast


@dataclass(eq=False)
class Ring:
    """Feeds with the same lifetime. `first` and `last` are ops of their block."""

    feeds: list[Feed]
    first: Op
    last: Op
    streaming: bool = True  # false if it is held across, or is outside, the loop that does the work
    paired: bool = False  # two blocks fill their halves for one MMA
    beside_dot: bool = False  # `first` is a dot that does not need it, so it is read while that runs


def untransposed(value: Value) -> tuple[Value, bool]:
    """A 2-D tile's source, and whether the tile is its transpose."""
    transpose = value.made_by("transpose")
    return (transpose.operands[0], True) if transpose else (value, False)


def reads_as_is(dot: Op, position: int, minor: int) -> bool:
    """Whether a dot can read an operand whose axis `minor` is contiguous. Only 16-bit types may be MN-major."""
    return not dot.get("tensor_cores") or dot.operands[position].dtype.itemsize == 2 or minor == 1 - position


def _may_round_differently(op: Op) -> bool:
    """Two roles sum in different orders and fuse different multiplies, so they could take different branches."""
    sums = op.name in ("add", "sub", "scan", *MATH) or (op.name == "reduce" and op["op"] == "add")
    return sums and op.result.dtype.is_float


def name_of(access: Access) -> str:
    return tensor_parts(access.tensor)[0].source["name"]


class FeedPlanner:
    """`output` is the kernel that receives the notes for `explain()`."""

    def __init__(self, kernel: Kernel, output: Kernel, target: Target) -> None:
        self.kernel, self.output, self.target = kernel, output, target
        self.plan = plan_of(kernel)
        self.structure = Structure(kernel)
        self.facts = Facts(kernel)
        self.host = host_values(kernel)
        self.writes = [op for op in kernel.walk() if writes_global(op)]

    def fall_back(self, op: Op, reason: str, strict: bool = True) -> None:
        what = f"{op.name} of {name_of(Access.of(op))}"
        if self.plan.strict and strict:
            raise CompileError(
                f"the {what} falls off the fast path: {reason}",
                fix="remove the cause, or leave out Schedule(strict=True) to take the general path",
                loc=op.loc,
            )
        note(self.output, op, f"{what}: by threads, because {reason}")

    def rings(self) -> list[Ring]:
        if not self.plan.producer:
            return []
        operands = self.dot_inputs()
        loads = [op for op in self.kernel.find("load", "gather") if op.result.is_tile]
        if self.kernel.find("dot"):
            loads = [op for op in loads if op.result in operands]
        # A ring has one consumer, so what tells the producer where or whether to load must not come through one.
        parents = filter(None, map(self.structure.parent.get, loads))
        addressing = self.structure.slice(parents, [value for op in loads for value in op.operands]).ops
        rings: list[Ring] = []
        for feed in filter(None, (self.feed(load) for load in loads if load not in addressing)):
            ring = self.ring_for(feed)
            twin = next((other for other in rings if self.can_merge(other, ring)), None)
            if twin:
                twin.feeds.append(feed)
            else:
                rings.append(ring)
        if self.plan.feeds_scales:
            rings += filter(None, (self.ring_for_scales(*pair) for pair in scale_loads(self.kernel).items()))
        depths = {ring: len(self.structure.loops_around(ring.first)) for ring in rings}
        for ring in rings:
            ring.streaming = depths[ring] == max(depths.values()) or (depths[ring] > 1 and not ring.last.blocks)
        return rings

    def dot_inputs(self) -> set[Value]:
        """The operands of dots, and the sizeable tiles that they are computed from."""
        pending = [operand for dot in self.kernel.find("dot") for operand in dot.operands[:2]]
        direct = {untransposed(operand)[0] for operand in pending}
        found: set[Value] = set()
        while pending:
            value = pending.pop()
            if value.is_tile and value not in found:
                found.add(value)
                if value.op and OPS[value.op.name].pure and not value.op.blocks and value.op.name != "dot":
                    pending += value.op.operands
        return direct | {value for value in found if math.prod(value.shape) * value.dtype.itemsize >= _SMALL_BYTES}

    def feed(self, load: Op) -> Feed | None:
        access = Access.of(load)
        no_tma = why_not_tma(access, self.facts, self.host) or self.why_no_rows(access)
        reason = self.why_not_ahead(load)
        if reason or (no_tma and not self.suits_cp_async(access)):
            self.fall_back(load, reason or no_tma or "")
            return None
        assert access.minor is not None
        dots, users = self.readers(load.result, access.minor)
        buffer = buffer_for(load.result.shape, access.dtype, access.minor, any(d.get("tensor_cores") for d in dots))
        feed = Feed(access, buffer, None if no_tma else boxes_of(buffer), dots, users)
        if feed.boxes and access.by_rows and buffer.layout.width * access.dtype.itemsize % 32:
            feed.boxes = None  # groups of four rows would not start on 128 bytes
        if feed.boxes is None:
            reason = no_tma or "the tile does not divide into a few TMA boxes"
            if not self.suits_cp_async(access):
                self.fall_back(load, reason)
                return None
            self.fall_back(load, f"{reason}; the producer uses cp.async", strict=not access.by_rows)
        elif self.plan.cluster and not access.by_rows:
            self.share(feed)
        return feed

    def why_no_rows(self, access: Access) -> str | None:
        if not access.by_rows:
            return None
        has_instruction = self.target.has_gather4 if access.op.name == "gather" else self.target.has_scatter4
        if access.op.get("reduce"):  # one copy per row
            if access.tile.shape[1] * access.dtype.itemsize % TMA_SHARED_ALIGN:
                return f"a row of the tile is not a multiple of {TMA_SHARED_ALIGN} bytes"
        elif not has_instruction:
            return f"{self.target.name} has no {access.op.name}4"
        if len(access.at) != 2 or access.tile.shape[0] % 4 or not access.fills_zero:
            return "TMA takes rows in fours, from a 2-D tensor, with no other fill than 0"
        if access.vector(self.facts) * access.dtype.itemsize < VECTOR_BYTES:
            return "the first column may not lie on a multiple of 16 bytes"
        return None

    def suits_cp_async(self, access: Access) -> bool:
        vector = access.vector(self.facts)
        if vector * access.dtype.itemsize < VECTOR_BYTES or not access.fills_zero:
            return False
        return self.facts[access.lo[access.unit_axis]].divisible(vector)

    def why_not_ahead(self, load: Op) -> str | None:
        """Rules 1 and 2: a producer sees no store, and nothing that the consumers compute."""
        structure = self.structure
        if not structure.is_read_only(load):
            loops = {loop for loop in structure.loops_around(load) if not loop.get("parallel")}
            for write in filter(lambda write: self.orders(write, load), self.writes):
                if structure.position[write] < structure.position[load] or loops & {*structure.loops_around(write)}:
                    return f"it must wait for the {write.name}" + (f" on line {write.loc.line}" if write.loc else "")
        if not self.can_run_ahead(structure.slice([load]).ops - {load}):
            return "its address or its loop depends on what the kernel computes or writes"
        return None

    def can_run_ahead(self, ops: set[Op]) -> bool:
        """Whether another role than the one that computes can repeat these ops."""
        for op in ops:
            small = all(not isinstance(r.type, Tile) or r.type.size <= _PRODUCER_TILE_LIMIT for r in op.results)
            harmless = OPS[op.name].pure or (op.name in GLOBAL_READS and self.structure.is_read_only(op))
            if not op.blocks and (not small or not harmless or op.name == "dot" or _may_round_differently(op)):
                return False
        return True

    @staticmethod
    def orders(write: Op, load: Op) -> bool:
        return group_of(write) == group_of(load) or (write.name == "atomic" and not write.get("relaxed"))

    def readers(self, tile: Value, minor: int) -> tuple[list[Op], list[Op]]:
        dots, others = [], []
        for user in self.structure.users[tile]:
            if user.name == "transpose" and len(tile.shape) == 2:
                beyond = self.readers(user.result, 1 - minor)
                dots += beyond[0]
                others += [user] if beyond[1] else []
                continue
            positions = [i for i, operand in enumerate(user.operands) if operand is tile and user.name == "dot"]
            in_place = [i for i in positions if i < 2 and reads_as_is(user, i, minor)]
            dots += [user] if in_place else []
            others += [] if positions and positions == in_place else [user]
        return dots, others

    def varying_axes(self, op: Op, data: bool) -> set[int]:
        """The cluster's axes along which an op's control flow, or also its operands, may differ."""
        ops = self.structure.slice([op] if data else self.structure.ancestors(op)[:1]).ops
        cluster = self.plan.cluster
        digits = {(op["stride"], op["size"]) for op in ops if op.name == "cluster_rank" and "size" in op.attrs}
        return {axis for axis, size in enumerate(cluster) if (math.prod(cluster[axis + 1 :]), size) in digits}

    def peers(self, ring: Ring) -> tuple[int, ...]:
        """The blocks that fill each other's slots, as the bits in which their ranks differ."""
        cluster = self.plan.cluster
        masks = [
            sum((cluster[axis] - 1) * math.prod(cluster[axis + 1 :]) for axis in feed.shared_by) for feed in ring.feeds
        ]
        return tuple(bits for bits in range(self.plan.cluster_size) if any(bits & mask == bits for mask in masks))

    def share(self, feed: Feed) -> None:
        """Rule 4: multicast what neighbours load alike, if the whole cluster takes the same path to the load."""
        load, cluster = feed.access.op, self.plan.cluster
        if self.varying_axes(load, data=False):
            note(self.output, load, "no multicast: the blocks of a cluster may take different paths to this load")
            return
        if doubts(feed.access, self.facts):
            note(self.output, load, "no multicast: TMA may not serve every tile")
            return
        varying = self.varying_axes(load, data=True)
        axes = tuple(axis for axis, size in enumerate(cluster) if size > 1 and axis not in varying)
        if axes and (boxes := boxes_of(feed.buffer, parts=math.prod(cluster[axis] for axis in axes))):
            feed.shared_by, feed.boxes = axes, boxes
        elif axes:
            note(self.output, load, "no multicast: the tile is too small to divide among the blocks")

    def writes_after(self, load: Op) -> list[Op]:
        """Those that may overtake the load's copy, unless their role knows that it has landed."""
        if self.structure.is_read_only(load):
            return []
        position = self.structure.position
        return [write for write in self.writes if self.orders(write, load) and position[write] > position[load]]

    def ring_for(self, feed: Feed) -> Ring:
        structure, load = self.structure, feed.access.op
        block, position = structure.block[load], structure.position.__getitem__
        waiters = [structure.within(block, op) for op in feed.dots + feed.users + self.writes_after(load)]
        first = min(filter(None, waiters), key=position)
        readers = filter(None, (structure.within(block, dot) for dot in feed.dots))
        return Ring([feed], first, max(readers, key=position, default=first))

    def ring_for_scales(self, load: Op, dot: Op) -> Ring | None:
        """Threads load these well enough, so anything short of plain TMA leaves them alone."""
        access = Access.of(load)
        if not dot.get("tensor_cores") or why_not_tma(access, self.facts, self.host) or self.why_not_ahead(load):
            return None
        assert access.minor is not None
        buffer = buffer_for(load.result.shape, access.dtype, access.minor)
        if doubts(access, self.facts) or not (boxes := boxes_of(buffer)):
            return None
        ring = self.ring_for(Feed(access, buffer, boxes, users=self.structure.users[load.result]))
        if self.structure.position[ring.first] <= self.structure.position[dot]:
            return ring
        note(self.output, load, f"load of {name_of(access)}: read while the dot runs")
        return Ring(ring.feeds, dot, dot, beside_dot=True)

    def can_merge(self, ring: Ring, other: Ring) -> bool:
        feeds = ring.feeds + other.feeds
        plain = all(feed.dots and not feed.users and self.structure.is_read_only(feed.access.op) for feed in feeds)
        return plain and (ring.first, ring.last) == (other.first, other.last)
