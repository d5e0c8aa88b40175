"""Which loads a producer role makes ahead of the consumers, and how each lies in shared memory."""

import math
from dataclasses import dataclass, field, replace

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.errors import CompileError
from tmajit.ir.hardware.targets import TMA_SHARED_ALIGN, Target
from tmajit.ir.layouts import VECTOR_BYTES, Index, paneled
from tmajit.ir.types import Shared
from tmajit.passes.analysis.access import Access, tensor_parts
from tmajit.passes.analysis.dot_loads import operand_loads, other_loads
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.analysis.held_operands import dots_with_held_operands
from tmajit.passes.analysis.launch_values import host_values
from tmajit.passes.analysis.structure import Structure, group_of, writes_global
from tmajit.passes.analysis.views import is_view, view_of
from tmajit.passes.choices import note, plan_of
from tmajit.passes.select.joints import parts_of
from tmajit.passes.select.operands import Reading, is_aligned, operand_buffer, reads_in_place
from tmajit.passes.select.scales import dots_scaled_by, scale_buffer
from tmajit.passes.select.skewed import skewed_buffer
from tmajit.passes.select.steering import Steering
from tmajit.passes.select.tma import Boxes, boxes_of, buffer_for, doubts, why_not_tma

LEAST_ASYNC_BYTES = 4  # of one cp.async
_FEW_BYTES = 1024


@dataclass(eq=False)
class Copy:
    """One load, and where it lands in its feed's buffer."""

    access: Access
    start: Index
    boxes: Boxes | None = None  # None if threads copy every tile
    shared_by: tuple[int, ...] = ()  # the cluster's axes along which it is multicast


@dataclass(eq=False)
class Feed:
    """A tile that arrives in shared memory: a load's, or a concatenation of loads."""

    tile: Value
    buffer: Shared
    copies: list[Copy]
    dots: list[Op] = field(default_factory=list)  # that read the slot itself
    users: list[Op] = field(default_factory=list)  # that want some of it in registers
    in_registers: list[Value] = field(default_factory=list)  # the tile, or views of it, that they want
    optional: bool = False  # no dot's operand depends on it
    holds_scales: bool = False  # of its dots

    @property
    def is_skewed(self) -> bool:
        return bool(self.loads[0].get("skewed"))

    @property
    def loads(self) -> list[Op]:
        return [copy.access.op for copy in self.copies]

    @property
    def name(self) -> str:
        return "_".join(dict.fromkeys(name_of(copy.access) for copy in self.copies))

    def part(self, copy: Copy) -> Shared:
        return self.buffer if len(self.copies) == 1 else replace(self.buffer, shape=copy.access.tile.shape)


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
        self.steering = Steering(kernel, self.structure)
        # Parts that meet share no load, so each may take its own path.
        self.axes_of_parts = {0} if self.plan.cluster and kernel.find("meet") else set()
        self.writes = [op for op in kernel.walk() if writes_global(op)]
        self.optional = set(other_loads(kernel, self.structure) if self.plan.feeds_all else ())

    def fall_back(self, op: Op, reason: str, strict: bool = True) -> None:
        what = f"{op.name} of {name_of(Access.of(op))}"
        if self.plan.strict and strict and op not in self.optional and not self.is_small_part(op):
            raise CompileError(
                f"the {what} falls off the fast path: {reason}",
                fix="remove the cause, or leave out Schedule(strict=True) to take the general path",
                loc=op.loc,
            )
        note(self.output, op, f"{what}: by threads, because {reason}")

    def is_small_part(self, op: Op) -> bool:
        """A few scales or zero points, from which an operand is computed, have no fast path to fall off."""
        dots = self.kernel.find("dot")
        is_small = bool(op.results) and math.prod(op.result.shape) * op.result.dtype.itemsize < _FEW_BYTES
        return is_small and bool(dots) and not any(view_of(x).source.op is op for dot in dots for x in dot.operands[:2])

    def feeds(self) -> list[Feed]:
        if not self.plan.has_rings:
            return []
        loads = [op for op in self.kernel.find("load", "gather") if op.result.is_tile]
        if self.kernel.find("dot"):
            wanted = self.optional.union(operand_loads(self.kernel, self.structure))
            loads = [op for op in loads if op in wanted]
        if self.plan.loads_parked:
            loads = self.without_parked(loads)
        # A ring has one consumer, so what tells the producer where or whether to load must not come through one.
        steering = self.steering.of(loads).ops
        for load in loads:
            if load in steering:
                self.fall_back(load, "it decides what else is loaded", strict=False)
        ahead = {load.result: Access.of(load) for load in loads if load not in steering and self.can_be_fed(load)}
        feeds = [feed for joint in self.kernel.find("concat") if (feed := self.joined(joint, ahead))]
        feeds += [self.feed(tile, [Copy(access, (0,) * len(tile.shape))]) for tile, access in ahead.items()]
        feeds.sort(key=lambda feed: self.structure.position[feed.tile.source])
        return [feed for feed in feeds if all(self.find_boxes(feed, copy) for copy in feed.copies)]

    def without_parked(self, loads: list[Op]) -> list[Op]:
        dots = dots_with_held_operands(self.kernel, self.structure, self.plan.threads)
        sources = self.structure.slice(values=[dot.operands[0] for dot in dots]).ops
        for load in filter(sources.__contains__, loads):
            self.fall_back(load, "its ring would not fit beside the operand that is computed from it")
        return [load for load in loads if load not in sources]

    def can_be_fed(self, load: Op) -> bool:
        access = Access.of(load)
        can_copy = load.get("skewed") or self.suits_cp_async(access)
        reason = self.why_not_ahead(load) or (None if can_copy else self.why_not_tma(access))
        if reason:
            self.fall_back(load, reason)
        return not reason

    def why_not_tma(self, access: Access) -> str | None:
        if not self.target.has_tma:
            return "cp.async takes contiguous rows that start on 4 bytes, with no other fill than 0"
        return why_not_tma(access, self.facts, self.host) or self.why_no_rows(access)

    def joined(self, joint: Op, ahead: dict[Value, Access]) -> Feed | None:
        """Takes the parts out of `ahead` if they can land side by side."""
        parts, structure = joint.operands, self.structure
        are_own = all(part in ahead and len(structure.users[part]) == 1 for part in parts)
        if len(joint.result.shape) != 2 or not are_own:
            return None
        accesses = [ahead[part] for part in parts]
        views, minor = parts_of(joint), accesses[0].minor
        for access, view in zip(accesses, views, strict=True):
            is_plain = structure.is_read_only(access.op) and structure.block[access.op] is structure.block[joint]
            if access.minor != minor or not is_plain or (self.plan.producer and self.why_not_tma(access)):
                return None
            if not is_aligned(view, minor or 0):
                return None
        for part in parts:
            del ahead[part]
        return self.feed(joint.result, [Copy(access, view.start) for access, view in zip(accesses, views, strict=True)])

    def feed(self, tile: Value, copies: list[Copy]) -> Feed:
        minor, itemsize = copies[0].access.minor or 0, tile.dtype.itemsize
        narrow = Shared(tile.shape, tile.dtype, paneled(tile.shape, itemsize, minor, tile.shape[minor]))
        dots = dots_scaled_by(tile, self.structure) if len(copies) == 1 else []
        if dots and dots[0].get("by_warps"):  # warps read their scales in any layout
            buffer = narrow if tile.shape[minor] % VECTOR_BYTES else buffer_for(tile.shape, tile.dtype, minor)
            return Feed(tile, buffer, copies, dots, holds_scales=True)
        if dots and minor == 1:
            return Feed(tile, scale_buffer(tile, dots[0]), copies, dots, holds_scales=True)
        feed = Feed(tile, narrow, copies, optional=copies[0].access.op in self.optional)
        readings = self.find_readers(feed, tile, minor)
        if feed.is_skewed:
            feed.buffer = skewed_buffer(copies[0].access)
        elif tile.shape[minor] * itemsize % VECTOR_BYTES == 0:
            on_tensor_cores = any(dot.get("tensor_cores") for dot in feed.dots)
            if on_tensor_cores or len(copies) > 1 or any(view_of(x).shape != tile.shape for x, _, _ in readings):
                feed.buffer = operand_buffer(tile, minor, readings, math.gcd(*(copy.start[minor] for copy in copies)))
            else:
                feed.buffer = buffer_for(tile.shape, tile.dtype, minor)
        return feed

    def find_readers(self, feed: Feed, value: Value, minor: int) -> list[Reading]:
        """Fills in who reads the tile or a view of it, and returns the operands that are read in place."""
        readings = []
        for user in dict.fromkeys(self.structure.users[value]):
            if is_view(user):
                readings += self.find_readers(feed, user.result, minor)
                continue
            for position in (position for position, operand in enumerate(user.operands) if operand is value):
                is_operand = user.name == "dot" and position < 2
                if is_operand and not feed.is_skewed and reads_in_place(user, position, minor, self.target):
                    feed.dots.append(user)
                    readings.append((value, user, position))
                    continue
                feed.users.append(user)
                for wanted in (value, view_of(value, slices=False).source) if is_operand else (value,):
                    feed.in_registers += [wanted] * (wanted not in feed.in_registers)
        return readings

    def find_boxes(self, feed: Feed, copy: Copy) -> bool:
        """Returns whether the producer can make the copy at all."""
        access, buffer = copy.access, feed.part(copy)
        if self.plan.prefetches:
            how = f"cp.async, {access.vector(self.facts) * access.dtype.itemsize} bytes at a time"
            note(
                self.output, access.op, f"{access.op.name} of {name_of(access)}: {how}, swizzle {buffer.layout.swizzle}"
            )
            return True
        if feed.is_skewed:
            if self.plan.cluster and not self.varying_axes(access.op, data=False):
                copy.shared_by = self.sharing_axes(access.op)
            return True
        reason = self.why_not_tma(access)
        if feed.holds_scales and (reason or buffer.layout.interleaved):  # a box's row cannot be as short as a word
            if not self.suits_cp_async(access):
                self.fall_back(access.op, "rows of scales must start on 4 bytes, with no other fill than 0")
                return False
            order = ", in the order that tcgen05.cp takes" * buffer.layout.interleaved
            note(self.output, access.op, f"{access.op.name} of {name_of(access)}: cp.async{order}")
            return True
        # Groups of four rows must start on 128 bytes.
        if not reason and not (access.by_rows and buffer.layout.width * access.dtype.itemsize % 32):
            copy.boxes = boxes_of(buffer)
        if copy.boxes:
            if self.plan.cluster and not access.by_rows:
                self.share(copy, buffer)
            return True
        reason = reason or "the tile does not divide into a few TMA boxes"
        if self.suits_cp_async(access):
            self.fall_back(access.op, f"{reason}; the producer uses cp.async", strict=not access.by_rows)
            return True
        self.fall_back(access.op, reason)
        return False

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
        if vector * access.dtype.itemsize < LEAST_ASYNC_BYTES or not access.fills_zero:
            return False
        if access.minor is None:  # a column of scales. Several dots would miss the registers that copying it takes
            is_column = len(access.tile.shape) == 1 and access.op in self.optional and not access.im2col
            return is_column and len(self.kernel.find("dot")) == 1
        return self.facts[access.lo[access.unit_axis]].divisible(vector)

    def is_all_tma(self, feed: Feed) -> bool:
        return all(copy.boxes and not doubts(copy.access, self.facts) for copy in feed.copies)

    def why_not_ahead(self, load: Op) -> str | None:
        """Rules 1 and 2: a producer sees no store, and no tile that the consumers compute."""
        structure = self.structure
        if not structure.is_read_only(load):
            loops = {loop for loop in structure.loops_around(load) if not loop.get("parallel")}
            for write in filter(lambda write: self.orders(write, load), self.writes):
                if structure.position[write] < structure.position[load] or loops & {*structure.loops_around(write)}:
                    return f"it must wait for the {write.name}" + (f" on line {write.loc.line}" if write.loc else "")
        private = self.steering.private_inputs([load]) if self.plan.producer else set()
        if any(value.is_tile for value in private):
            return "its rows depend on what the kernel computes or writes"
        if private and self.plan.pingpong:
            return "in ping-pong, its address and its loop may not depend on what the kernel computes or writes"
        return None

    @staticmethod
    def orders(write: Op, load: Op) -> bool:
        return group_of(write) == group_of(load) or (write.name == "atomic" and not write.get("relaxed"))

    def writes_after(self, load: Op) -> list[Op]:
        """Those that may overtake the load's copy, unless their role knows that it has landed."""
        if self.structure.is_read_only(load):
            return []
        position = self.structure.position
        return [write for write in self.writes if self.orders(write, load) and position[write] > position[load]]

    def varying_axes(self, op: Op, data: bool) -> set[int]:
        """The cluster's axes along which an op's control flow, or also its operands, may differ."""
        ops = self.structure.slice([op] if data else self.structure.ancestors(op)[:1]).ops
        cluster = self.plan.cluster
        digits = {(op["stride"], op["size"]) for op in ops if op.name == "cluster_rank" and "size" in op.attrs}
        axes = {axis for axis, size in enumerate(cluster) if (math.prod(cluster[axis + 1 :]), size) in digits}
        return axes | self.axes_of_parts if data else axes - self.axes_of_parts

    def sharing_axes(self, load: Op) -> tuple[int, ...]:
        varying = self.varying_axes(load, data=True)
        return tuple(axis for axis, size in enumerate(self.plan.cluster) if size > 1 and axis not in varying)

    def share(self, copy: Copy, buffer: Shared) -> None:
        """Rule 4: multicast what neighbours load alike, if the whole cluster takes the same path to the load."""
        load, cluster = copy.access.op, self.plan.cluster
        if self.varying_axes(load, data=False):
            note(self.output, load, "no multicast: the blocks of a cluster may take different paths to this load")
            return
        if doubts(copy.access, self.facts):
            note(self.output, load, "no multicast: TMA may not serve every tile")
            return
        axes = self.sharing_axes(load)
        if axes and (boxes := boxes_of(buffer, parts=math.prod(cluster[axis] for axis in axes))):
            copy.shared_by, copy.boxes = axes, boxes
        elif axes:
            note(self.output, load, "no multicast: the tile is too small to divide among the blocks")
