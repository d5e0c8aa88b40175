"""Where buffers lie in shared and tensor memory, and how deep that lets each ring be."""

import math
from collections import defaultdict
from collections.abc import Callable

from tmajit.ir.core import Kernel, Op
from tmajit.ir.layouts import round_up
from tmajit.passes.analysis.structure import LOOPS, Structure
from tmajit.passes.choices import plan_of, target_of

BARRIER_BYTES = 8
MOST_STAGES = 8
_AMPLE_SLOTS = 4  # in all the rings of a loop's operands
_STREAMED_BYTES = 64 * 1024
_TMEM_ADDRESS_BYTES = 16
_TINY_BYTES = 1024  # such a temporary keeps its bytes to itself if there is room, which saves barriers
_MOST_TINY = 8

Depths = dict[Op, int]  # by channel


class Placement:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.plan, self.structure = kernel, plan_of(kernel), Structure(kernel)
        self.capacity = target_of(kernel).shared_bytes
        self.channels, self.barriers, buffers = kernel.find("channel"), kernel.find("barrier"), kernel.find("shared")
        self.successors = [op for op in buffers if op.get("after_rings")]
        buffers = [op for op in buffers if op not in self.successors]
        self.lasting = [op for op in buffers if not op.get("temporary") or self.plan.pingpong]
        self.lasting.sort(key=_alignment, reverse=True)
        self.temporaries = [op for op in buffers if op not in self.lasting]
        self.packed, self.packed_bytes = self.pack(self.temporaries, _nbytes, _alignment)
        self.has_tmem = bool(kernel.find("tmem"))
        self.retired = list(filter(self.is_retired, self.lasting)) if self.successors else []

    def is_retired(self, buffer: Op) -> bool:
        """Whether it is a ring's, and the role that writes the successors has by then had all that it brings."""
        structure = self.structure
        first = min((user for op in self.successors for user in self.users(op)), key=structure.position.__getitem__)
        users = self.users(buffer) + [user for channel in buffer.operands for user in structure.users[channel]]
        own = [op for op in users if structure.role_of(op) is structure.role_of(first) and op.name != "release"]
        is_waited_for = any(op.name == "wait" for op in own) and not self.has_tmem
        return is_waited_for and self.lifetime(own)[1] < structure.position[first]

    def users(self, op: Op) -> list[Op]:
        direct = self.structure.users[op.result]
        return direct + [
            user for view in direct if view.name in ("advance", "slot", "add") for user in self.users(view)
        ]

    def completion(self, issue: Op) -> Op:
        """An op by which an asynchronous dot has certainly finished."""
        op, later = issue, 0
        while True:
            ops = self.structure.block[op].ops
            for following in ops[ops.index(op) + 1 :]:
                later += following.name == "wgmma"
                if following.name == "wgmma_wait" and following["pending"] <= later:
                    return following
                if following.name == "tcgen05_await" and following.operands[0].op is op:
                    return following
                if (
                    following.name == "tcgen05_await"
                    and op is not issue
                    and following.operands[1] is issue.operands[-1]
                ):
                    return following
            if not (parent := self.structure.parent[op]):
                return ops[-1]
            op, later = parent, 0

    def lifetime(self, users: list[Op]) -> tuple[int, int]:
        """From the first access to the last. A loop that holds only some of them counts whole."""
        structure = self.structure
        users = users + [self.completion(op) for op in users if op.name in ("wgmma", "tcgen05_issue")]
        nests = [[loop for loop in structure.ancestors(op) if loop.name in LOOPS] for op in users]
        common = set(nests[0]).intersection(*nests)
        outermost = {
            next((x for x in reversed(nest) if x not in common), op) for op, nest in zip(users, nests, strict=True)
        }
        positions = [structure.position[inner] for op in outermost for inner in op.walk()]
        return min(positions), max(positions)

    def pack(
        self, ops: list[Op], size: Callable[[Op], int], alignment: Callable[[Op], int]
    ) -> tuple[dict[Op, int], int]:
        """Offsets at which those of one role share memory where their lifetimes allow, and the total."""
        by_role: dict[Op | None, list[tuple[int, int, Op]]] = defaultdict(list)
        for op in ops:
            if users := [user for user in self.users(op) if user.name not in ("advance", "slot", "add")]:
                by_role[self.structure.role_of(users[0])].append((*self.lifetime(users), op))
        offsets, top = dict.fromkeys(ops, 0), 0
        for temporaries in by_role.values():
            base, live = top, list[tuple[int, int, int]]()  # start, end, last use
            for first, last, op in sorted(temporaries, key=lambda entry: entry[0]):
                live = sorted(entry for entry in live if entry[2] >= first)
                offset = round_up(base, alignment(op))
                for start, end, _ in live:
                    if offset + size(op) > start:
                        offset = max(offset, round_up(end, alignment(op)))
                offsets[op], top = offset, max(top, offset + size(op))
                live.append((offset, offset + size(op), last))
        return offsets, top

    def slots(self, op: Op, depths: Depths) -> int:
        return depths[op.operands[0].source] if op.operands else op.get("slots", 1)

    def offsets(self, depths: Depths, spread: bool = False) -> tuple[dict[Op, int], int]:
        """Every buffer's and barrier's offset, and the total. With `spread`, tiny temporaries do not share."""
        offsets: dict[Op, int] = {}
        end = 0
        for layer in (self.retired, self.successors):  # these lie over each other
            top = 0
            for buffer in layer:
                offsets[buffer] = round_up(top, _alignment(buffer))
                top = offsets[buffer] + self.slots(buffer, depths) * _nbytes(buffer)
            end = max(end, top)
        lasting = [op for op in self.lasting if op not in self.retired]
        tiny = [op for op in self.temporaries if _nbytes(op) <= _TINY_BYTES][:_MOST_TINY] if spread else []
        others = [op for op in self.temporaries if op not in tiny]
        packed, nbytes = self.pack(others, _nbytes, _alignment) if tiny else (self.packed, self.packed_bytes)
        alignment = max(map(_alignment, others), default=0)
        for op in sorted([*lasting, *tiny, None], key=lambda op: -(_alignment(op) if op else alignment - 1)):
            start = round_up(end, _alignment(op) if op else alignment or 1)
            offsets |= {op: start} if op else {each: start + offset for each, offset in packed.items()}
            end = start + (self.slots(op, depths) * _nbytes(op) if op else nbytes)
        for op in (*self.barriers, *self.channels):
            offsets[op] = end
            end += BARRIER_BYTES * (2 * depths[op] if op.name == "channel" else op.get("slots", 1))
        return offsets, end + _TMEM_ADDRESS_BYTES * self.has_tmem

    def least_depths(self) -> Depths:
        def least(channel: Op) -> int:
            asked = self.plan.stages if channel.get("streaming") else None
            return channel.get("stages") or max(asked or 1, channel.get("least_stages", 1))

        return {channel: least(channel) for channel in self.channels}

    def depths(self, reserved: int = 0) -> Depths | None:
        """The deepest rings that leave this many bytes, or None if even the shallowest do not."""
        depths, asked = self.least_depths(), self.plan.stages

        def fits(trial: Depths) -> bool:
            return self.offsets(trial)[1] + reserved <= self.capacity

        def deepen(channels: list[Op], most: int) -> None:
            while channels and (least := min(depths[channel] for channel in channels)) < most:
                deeper = {channel: least + 1 for channel in channels if depths[channel] == least}
                if not fits(depths | deeper):
                    return
                depths.update(deeper)

        if not fits(depths):
            return None
        free = [channel for channel in self.channels if "stages" not in channel.attrs and "streaming" in channel.attrs]
        streaming = [channel for channel in free if channel["streaming"]]
        needed = [channel for channel in streaming if not channel.get("optional")]
        deepen(needed, asked or 2)
        for channel in sorted(streaming, key=lambda channel: channel not in needed):
            deepen([channel], asked or 2)
        # With one stage for an operand that a loop holds, the producer stops at the end of each tile.
        deepen(streaming, asked or math.ceil(_AMPLE_SLOTS / max(len(needed), 1)))
        for channel in free:
            deepen([channel], 1 if channel.get("optional") else min(2, asked or 2))
        most = asked or self.most_stages(needed)
        deepen(streaming, most)
        for channel in free:
            deepen([channel], min(2, asked or 2))
        for channel in streaming:
            deepen([channel], asked or min(depths[channel] + 1, most))
        return depths

    def most_stages(self, channels: list[Op]) -> int:
        """Where several rings bring what is read only once, deeper ones only make the memory's queues less orderly."""
        if len(channels) < 2 or not any(op.get("evict") == "first" for op in self.kernel.find("tma_load")):
            return MOST_STAGES
        nbytes = sum(_nbytes(op) for op in self.lasting if op.operands and op.operands[0].source in channels)
        return min(max(_STREAMED_BYTES // max(nbytes, 1), 2), MOST_STAGES)


def _nbytes(op: Op) -> int:
    return op.result.shared.nbytes


def _alignment(op: Op) -> int:
    return op.result.shared.layout.alignment


def tensor_memory_address_offset(total: int) -> int:
    return total - _TMEM_ADDRESS_BYTES
