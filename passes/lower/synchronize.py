"""Channels become mbarriers with counts and phases, and the kernel gets its prologue and epilogue."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import reduce

from tmajit.ir.builder import Builder, Operand
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import int32, int64
from tmajit.ir.errors import CompileError
from tmajit.ir.layouts import WARP, WARPGROUP
from tmajit.ir.types import BARRIER, VARIABLE, scalar
from tmajit.passes.analysis.structure import DECLARATIONS, Structure
from tmajit.passes.choices import LOAD, compute_threads, plan_of, target_of
from tmajit.passes.layout.placement import BARRIER_BYTES
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.schedule.fences import tensor_memory_barrier

_SIGNALLERS = {"threads": 1, "copies": 1, "warp": WARP, "warpgroup": WARPGROUP}  # threads per arrival
_I32, _I64 = scalar(int32), scalar(int64)


def synchronize(kernel: Kernel) -> Kernel:
    return _Synchronizer(kernel).run()


def _is_one_thread(role: Op) -> bool:
    return [op.name for op in role.blocks[0].ops] == ["elected", "yield"]


@dataclass
class _Ring:
    full: Value
    empty: Value
    stages: int
    peers: tuple[int, ...]  # a release reaches the blocks whose ranks differ from ours in these bits
    paired: bool  # only the first block of a pair waits for a full slot
    gathered: bool  # only the first block of a pair waits for an empty one


class _Synchronizer(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.structure = Structure(kernel)
        plan = plan_of(kernel)
        self.cluster = plan.cluster_size
        self.awaits_releases = self.cluster > 1 and not plan.explicit
        self.rings: dict[Value, _Ring] = {}
        self.awaited: dict[Op, Value] = {}  # a barrier, by the end of the block that waits for it
        self.prologue = Builder(Block())  # of the role being rewritten
        self.cursors: dict[tuple[Value, str], tuple[Value, Value]] = {}

    def run(self) -> Kernel:
        b, ops = self.b, self.kernel.body.ops
        self.emit_all([op for op in ops if op.name in DECLARATIONS and op.name != "tmem"])
        columns = self.kernel.attrs.get("tmem_columns")
        barriers = self.output.find("barrier")
        if columns:
            self.allocate_tensor_memory(columns)
        if barriers:
            self.initialise(barriers)
        scope = "cluster" if self.cluster > 1 else "block"
        if columns:
            tensor_memory_barrier(b, scope)
        elif barriers or self.cluster > 1:
            # A release at cluster scope fences the whole GPU. The barriers' own fence needs none.
            b.op("sync", scope=scope, relaxed=self.cluster > 1 or None)
        base = b.value("tmem_base", [], _I32) if columns else None
        for op in self.kernel.find("tmem") if base else ():
            self.values[op.result] = b.add(base or 0, op["offset"])
        if target_of(self.kernel).has_dependent_launch:  # all above overlaps the kernel before; nothing below may
            self.follow_last_launch()
        start = len(b.block.ops)
        self.emit_all([op for op in ops if op.name not in DECLARATIONS])
        b.block.ops[start:start] = self.prologue.block.ops
        if base:
            tensor_memory_barrier(b, scope)
            with self.in_first_warp():
                b.op("tmem_free", [base], columns=columns)
        elif self.cluster > 1 and not self.awaits_releases:  # no block may leave while within reach
            b.op("sync", scope=scope)
        return self.output

    def follow_last_launch(self) -> None:
        """Started early, all blocks of the launch that joins a split would crowd onto the few SMs that are idle."""
        b, attrs, start_next = self.b, self.kernel.attrs, "griddepcontrol.launch_dependents;"
        b.op("asm", text="griddepcontrol.wait;" + f"\n{start_next}" * (not attrs.get("is_joined")))
        if "joined_if" in attrs:  # the argument that counts the tiles to join
            with b.when(b.apply("eq", b.value("arg", [], _I64, index=attrs["joined_if"], field="value"), 0)):
                b.op("asm", text=start_next)

    @contextmanager
    def in_first_warp(self) -> Iterator[None]:
        with self.b.when(self.b.apply("eq", self.b.value("warp_index", [], _I64), 0)):
            yield

    def allocate_tensor_memory(self, columns: int) -> None:
        if self.kernel.attrs.get("cta_group") == 2:  # a paired allocation needs the other block to be running
            self.b.op("sync", scope="cluster")
        with self.in_first_warp():
            self.b.op("tmem_allocate", columns=columns)

    def initialise(self, barriers: list[Op]) -> None:
        b = self.b
        with b.region("elected"):
            b.op("map_prefetch")
            for barrier in barriers:
                b.loc = barrier.loc
                for slot in range(barrier.get("slots", 1)):
                    b.op("barrier_init", [b.value("slot", [barrier.result, slot], BARRIER)], count=barrier["count"])
            b.loc = None
            b.op("asm", text="fence.mbarrier_init.release.cluster;")

    def visit_channel(self, op: Op) -> None:
        stages, paired, gathered = op["stages"], bool(op.get("paired")), bool(op.get("gathered"))
        peers = tuple(range(self.cluster)) if op.get("cluster") else op.get("peers", (0,))
        releasers = 1 if paired else 2 if gathered else len(peers)
        is_forwarded = any(user.name == "forward" for user in self.structure.users[op.result])
        counts = self.arrivals(op, "publish") + is_forwarded, self.arrivals(op, "release") * releasers
        full, empty = (
            self.b.value("barrier", [], BARRIER, name=f"{op['name']}.{end}", count=count, slots=stages, offset=offset)
            for end, count, offset in zip(
                ("full", "empty"), counts, (op["offset"], op["offset"] + stages * BARRIER_BYTES), strict=True
            )
        )
        self.rings[op.result] = _Ring(full, empty, stages, peers, paired, gathered)

    def arrivals(self, channel: Op, name: str) -> int:
        """Every role that signals an end of a channel signals each slot once."""
        by_role: dict[Op | None, int] = {}
        for op in self.structure.users[channel.result]:
            if op.name == name:
                threads = compute_threads(self.kernel, self.structure, op)
                count = threads // _SIGNALLERS.get(op["by"], threads) * op.get("teams", 1) + (op["by"] == "copies")
                if by_role.setdefault(self.structure.role_of(op), count) != count:
                    raise CompileError(
                        f"a role must {name} a channel in the same way each time", fix="use one form", loc=op.loc
                    )
        return sum(by_role.values()) or 1

    def visit_meet(self, op: Op) -> list[Value]:
        """No block leaves until the others have read its buffers.

        Each warp signals for itself, at the cluster's scope: a block's barrier does not wait for remote loads.
        """
        b, parts, (barriers, *buffers) = self.b, op["parts"], self.operands(op)
        written, read = (self.barrier(barriers, b.const(slot)) for slot in range(2))
        apart = self.cluster // parts
        band = b.value("cluster_rank", [], _I64, size=parts, stride=apart)
        first = b.apply("mod", b.value("cluster_rank", [], _I64), apart)

        def signal(barrier: Value) -> None:
            b.op("sync", scope="warp")
            lane = b.apply("mod", b.value("thread_index", [], _I64), WARP)
            with b.when(b.apply("lt", lane, parts)):
                b.op("barrier_arrive", [barrier, b.add(first, b.mul(lane, apart))], cluster=True)

        signal(written)
        b.op("barrier_wait", [written, b.const(0, int32)], cluster=True)
        sources = itertools.product(range(parts), zip(buffers, op["axes"], strict=True))
        bands = [
            b.value("peer_load", [buffer, b.add(first, part * apart), band], result.type, axis=axis)
            for (part, (buffer, axis)), result in zip(sources, op.results, strict=True)
        ]
        signal(read)
        self.awaited[self.structure.block[op].ops[-1]] = read
        return bands

    def visit_yield(self, op: Op) -> None:
        if op in self.awaited:
            self.b.op("barrier_wait", [self.awaited[op], self.b.const(0, int32)])
        self.copy(op)

    def visit_shared(self, op: Op) -> Replacement:
        return self.copy(op, [])

    def visit_role(self, op: Op) -> None:
        outer = self.prologue, self.cursors
        self.prologue, self.cursors = Builder(Block()), {}
        with self.b.region("role", **op.attrs):
            self.emit_all(op.blocks[0].ops[:-1])
            if self.awaits_releases and op["name"] == LOAD and not _is_one_thread(op):
                self.await_releases()
            self.b.block.ops[:0] = self.prologue.block.ops
        self.prologue, self.cursors = outer

    def visit_elected(self, op: Op) -> None:
        role = self.structure.parent[op]
        is_producer = role is not None and role.name == "role" and role["name"] == LOAD and _is_one_thread(role)
        with self.b.region("elected", **op.attrs):
            self.emit_all(op.blocks[0].ops[:-1])
            if self.awaits_releases and is_producer:
                self.await_releases()

    def await_releases(self) -> None:
        """A block may leave once its peers have released every slot, since they then have nothing more to send it.

        A cluster barrier would not do on Blackwell, where a release is a commit that arrives later.
        """
        acquires = {op.operands[0]: op for op in self.kernel.find("acquire")}
        for channel, acquire in acquires.items():
            if len(self.rings[channel].peers) > 1:
                with self.b.inside(Block([Value(_I64)])) as body:
                    self.take_slot(acquire)
                    self.b.op("yield")
                self.b.op("for", [0, self.rings[channel].stages, 1], [], [body])

    def barrier(self, first: Value, slot: Value) -> Value:
        return self.b.value("slot", [first, slot], BARRIER)

    def take_slot(self, op: Op) -> Value:
        """Each end has its own cursor, which moves only when that end runs. A new ring is empty."""
        b, channel, is_producer = self.b, op.operands[0], op.name == "acquire"
        ring = self.rings[channel]
        if (channel, op.name) not in self.cursors:
            start = (self.prologue.const(initial, int32) for initial in (0, int(is_producer)))
            slot, phase = (self.prologue.value("variable", [initial], VARIABLE) for initial in start)
            self.cursors[channel, op.name] = slot, phase
        cursor = self.cursors[channel, op.name]
        slot, phase = (b.value("get", [variable], _I32) for variable in cursor)
        if not op.get("skip"):
            b.op("barrier_wait", [self.barrier(ring.empty if is_producer else ring.full, slot), phase])
        wraps = b.apply("eq", slot, ring.stages - 1)
        b.op("set", [cursor[0], b.select(wraps, 0, b.add(slot, 1))])
        b.op("set", [cursor[1], b.apply("xor", phase, b.cast(wraps, int32))])
        return slot

    visit_acquire = visit_wait = take_slot

    def visit_depth(self, op: Op) -> Value:
        return self.b.const(self.rings[op.operands[0]].stages)

    def visit_channel_barrier(self, op: Op) -> Value:
        ring = self.rings[op.operands[0]]
        barrier = self.barrier(ring.full, self[op.operands[1]])
        return self.b.value("remote", [barrier, 0], BARRIER) if ring.paired else barrier

    def visit_publish(self, op: Op) -> None:
        b, by, ring = self.b, op["by"], self.rings[op.operands[0]]
        full = self.barrier(ring.full, self[op.operands[1]])
        nbytes = self[op.operands[2]] if len(op.operands) > 2 else b.const(0)
        if by == "commit":
            self.commit(full, (0, 1) if ring.gathered else (0,))
        elif ring.paired:
            with b.when(b.apply("eq", b.value("cluster_rank", [], _I64), 0)), b.region("elected"):
                b.op("barrier_expect", [full, b.mul(nbytes, 2)], arrive=True)
            if by == "copies":
                # cp.async signals only its own block's barrier. The second block has no bytes to expect there, and
                # no word to await from the first.
                with b.when(b.apply("eq", b.value("cluster_rank", [], _I64), 1)), b.region("elected"):
                    b.op("barrier_arrive", [full])
                    b.op("barrier_arrive", [full])
                b.op("copies_arrive", [full], counted=True)
        elif by in ("thread", "copies"):
            # Nothing keeps the asynchronous arrivals behind the byte count, so that is an arrival of its own.
            with b.region("elected"):
                b.op("barrier_expect", [full, nbytes], arrive=True)
            if by == "copies":
                b.op("copies_arrive", [full], counted=True)
        else:
            if nbytes.constant != 0:
                with b.region("elected"):
                    b.op("barrier_expect", [full, nbytes], arrive=False)
            if by == "threads":
                b.op("copies_arrive", [full], counted=False)
            self.arrive(full, by, (0,))

    def visit_forward(self, op: Op) -> None:
        full = self.barrier(self.rings[op.operands[0]].full, self[op.operands[1]])
        with self.b.region("elected"):
            self.b.op("barrier_arrive", [full, 0])

    def visit_release(self, op: Op) -> None:
        ring = self.rings[op.operands[0]]
        empty = self.barrier(ring.empty, self[op.operands[1]])
        if op["by"] == "commit":
            self.commit(empty, ring.peers)
        else:
            self.arrive(empty, op["by"], ring.peers, to_first=ring.gathered)

    def rank_of(self, peer: Operand) -> Value:
        return self.b.apply("xor", self.b.value("cluster_rank", [], _I64), peer)

    def commit(self, barrier: Value, peers: tuple[int, ...]) -> None:
        b = self.b
        mask = [reduce(b.add, (b.apply("shl", 1, self.rank_of(peer)) for peer in peers))] if len(peers) > 1 else []
        with b.region("elected"):
            b.op("tcgen05_commit", [barrier, *mask])

    def arrive(self, barrier: Value, by: str, peers: tuple[int, ...], to_first: bool = False) -> None:
        """In a group of threads that signals once, thread i signals peer i."""
        b = self.b
        if by in ("thread", "threads"):
            with b.region("elected") if by == "thread" else nullcontext():
                for peer in peers:
                    b.op("barrier_arrive", [barrier, self.rank_of(peer)] if peer else [barrier])
            return
        if by == "warp":
            b.op("sync", scope="warp")
        member = b.apply("mod", b.value("thread_index", [], _I64), _SIGNALLERS[by])
        rank: list[Operand] = [0] if to_first else []
        if len(peers) == self.cluster > 1:
            rank = [member]
        elif len(peers) > 1:
            table = sum(peer << 4 * position for position, peer in enumerate(peers))
            rank = [self.rank_of(b.apply("and", b.apply("shr", table, b.mul(member, 4)), 15))]
        with b.when(b.apply("lt", member, len(peers))):
            b.op("barrier_arrive", [barrier, *rank])
        # LLVM would move a cursor's copies into the branch, and ptxas then take the cursor to differ between lanes.
        b.op("asm", text="")
