"""Runs rings without a producer: the threads that compute start each cp.async some trips before they need it.

A loop's rings form one or more phases. Each phase begins by waiting for its own copies, and with a barrier. Past that,
every warp has left the slot that the phase before read, which is refilled at once. With two stages or more, all rings
form one phase, so a trip has one barrier. With one stage, rings that are never held together take turns, as attention's
keys and values do. Any other ring is filled where it is needed.
"""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from tmajit.ir.builder import Operand
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import int32, int64
from tmajit.ir.layouts import WARPGROUP
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.analysis.structure import GLOBAL_READS, declaration_of
from tmajit.passes.choices import DoesNotFit, note, plan_of, target_of
from tmajit.passes.layout.placement import MOST_STAGES, Depths, Placement
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.dead_code import remove_dead_code

_ENOUGH_STAGES, _ENOUGH_BYTES = 4, 49152  # past both, a deeper ring only keeps other blocks off the SM
_LONGEST_STEP = 2**31  # so that an index some trips ahead does not wrap


@dataclass(eq=False)
class _Ring:
    channel: Op
    acquire: Op
    release: Op
    filling: list[Op]  # its copies, and what they need of the loop's body


def prefetch(kernel: Kernel) -> Kernel:
    has_work = plan_of(kernel).prefetches and kernel.find("channel")
    return remove_dead_code(_Prefetcher(kernel).run()) if has_work else kernel


class _Prefetcher(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.placement, self.facts = Placement(kernel), Facts(kernel)
        self.plan, self.structure = self.placement.plan, self.placement.structure
        self.loops: dict[Op, list[_Ring]] = {}
        for acquire in kernel.find("acquire"):
            loop = self.structure.parent[acquire]
            if loop and self.plan.stages != 1 and (ring := self.ring_ahead(acquire, loop)):
                self.loops.setdefault(loop, []).append(ring)
        self.depths = self.choose_depths()
        self.loops = {loop: rings for loop, rings in self.loops.items() if self.runs_ahead(rings, self.depths)}
        self.ahead = {ring.channel for rings in self.loops.values() for ring in rings}
        self.is_filling = False  # copies have started that the next reader must wait for

    def ring_ahead(self, acquire: Op, loop: Op) -> _Ring | None:
        """If its copies follow from the loop's index, and from memory that the kernel does not write."""
        if loop.name != "for" or loop.get("parallel") or self.facts[loop.operands[2]].hi > _LONGEST_STEP:
            return None
        body, channel, structure = loop.blocks[0], acquire.operands[0].source, self.structure
        copies = [op for op in body.ops if op.name == "thread_copy" and _channel_of(op) is channel]
        needed, pending = set(copies), [value for op in copies for value in op.operands]
        while pending:
            value = pending.pop()
            op = value.op
            if op is acquire or op in needed or (op and structure.block[op] is not body):
                continue
            if op is None and value not in body.args[1:]:
                continue
            if op is None or op.blocks or not (OPS[op.name].pure or self.is_constant_load(op)):
                note(self.output, acquire, "this load cannot run ahead, as its address depends on the trip before")
                return None
            needed.add(op)
            pending += op.operands
        release = next(op for op in structure.users[channel.result] if op.name == "release")
        ring = _Ring(channel, acquire, release, sorted(needed, key=structure.position.__getitem__))
        return ring if body.args[0].dtype is int64 else None

    def is_constant_load(self, op: Op) -> bool:
        return op.name in GLOBAL_READS and self.structure.is_read_only(op)

    def phases(self, rings: list[_Ring], depths: Depths) -> list[list[_Ring]]:
        phases, position = [rings[:1]], self.structure.position
        for ring in rings[1:]:
            is_free = all(position[other.release] < position[ring.acquire] for other in phases[-1])
            if is_free and depths[ring.channel] == 1:
                phases.append([])
            phases[-1].append(ring)
        return phases

    def runs_ahead(self, rings: list[_Ring], depths: Depths) -> bool:
        return len(self.phases(rings, depths)) * depths[rings[0].channel] > 1

    def choose_depths(self) -> Depths:
        """A block of four warps leaves room for a second, if its loads can still run ahead."""
        target = target_of(self.kernel)
        if self.plan.threads == WARPGROUP:
            depths = self.deepest(target.shared_bytes_of_two)
            fits = self.placement.offsets(depths)[1] <= target.shared_bytes_of_two
            if fits and all(self.runs_ahead(rings, depths) for rings in self.loops.values()):
                return depths
        depths = self.deepest(target.shared_bytes)
        for rings in self.loops.values():
            is_crowded = any(ring.channel.get("optional") for ring in rings) or self.plan.parks_operands
            if is_crowded and not self.runs_ahead(rings, depths):
                raise DoesNotFit(f"the ring of {rings[0].channel['name']} would have one stage")
        return depths

    def deepest(self, capacity: int) -> Depths:
        depths, asked = dict.fromkeys(self.placement.channels, 1), self.plan.stages
        for depth in range(2, (asked or MOST_STAGES) + 1):
            for rings in self.loops.values():
                trial = depths | {ring.channel: depth for ring in rings}
                most = capacity if depth <= _ENOUGH_STAGES else min(capacity, _ENOUGH_BYTES)
                if asked or self.placement.offsets(trial)[1] <= most:
                    depths = trial
        return depths

    def visit_channel(self, op: Op) -> None:
        depth = self.depths[op]
        note(self.output, None, f"channel {op['name']}: {depth} stage{'s' * (depth > 1)}")

    def visit_shared(self, op: Op) -> Replacement:
        return self.copy(op, [], slots=self.depths[op.operands[0].source]) if op.operands else self.copy(op)

    def visit(self, op: Op) -> Replacement:
        if op.name in ("acquire", "publish", "wait", "release", "thread_copy"):
            return None if _channel_of(op) in self.ahead else self.in_place(op)
        if op in self.loops:
            return self.pipelined(op, self.phases(self.loops[op], self.depths))
        if op.blocks or op.name == "yield" or not OPS[op.name].pure:
            self.await_filling()
        return super().visit(op)

    def in_place(self, op: Op) -> Replacement:
        """An op of a ring that is filled where it is needed."""
        if op.name == "acquire" and not self.is_filling:
            self.leave_slots(op)
        elif op.name == "thread_copy":
            self.copy(op, side=None)
        elif op.name == "publish":
            self.b.op("copies_commit")
            self.is_filling = True
        return self.b.const(0, int32) if op.results else None

    def leave_slots(self, op: Op) -> None:
        """Some warps may still read what the last trip of an outer loop left in a ring."""
        if self.structure.loops_around(op):
            self.b.op("sync", scope="role")

    def await_filling(self, newer: int = 0) -> None:
        if self.is_filling:
            self.await_copies(newer)
            self.is_filling = False

    def await_copies(self, newer: int) -> None:
        self.b.op("copies_wait", pending=newer)
        self.b.op("sync", scope="role")

    def fill(self, phase: Sequence[_Ring], loop: Op, index: Value, trips: int, slot: Value) -> None:
        """Starts a phase's copies for the trip that comes that many after this index, if there is one."""
        b, stop = self.b, self[loop.operands[1]]
        distance: Operand = b.mul(self[loop.operands[2]], trips)
        exists = b.apply("lt", distance, b.sub(stop, index))
        if index is self[loop.operands[0]]:  # or else the difference may have wrapped
            exists = b.apply("and", exists, b.apply("lt", index, stop))
        later = {loop.blocks[0].args[0]: b.add(index, distance), **{ring.acquire.result: slot for ring in phase}}
        ops = list(dict.fromkeys(op for ring in phase for op in ring.filling))
        outer, self.values = self.values, cast(dict[Value, Value], ChainMap(later, self.values))
        if any(op.name in GLOBAL_READS for op in ops):
            with b.when(exists):
                self.repeat(ops, [])
        else:  # a branch would keep ptxas from spreading the copies among the dots
            self.repeat(ops, [exists])
        self.values = outer
        b.op("copies_commit")

    def repeat(self, ops: list[Op], guard: list[Value]) -> None:
        outer = self.b.loc
        for op in ops:
            self.b.loc, operands = op.loc, self.operands(op)
            if op.name == "thread_copy":
                self.copy(op, [*operands[:2], *guard, *operands[2:]], side=None, guarded=bool(guard) or None)
            else:
                self.bind(op.results, self.copy(op, operands))
        self.b.loc = outer

    def pipelined(self, loop: Op, phases: list[list[_Ring]]) -> list[Value]:
        b, body, stages = self.b, loop.blocks[0], self.depths[phases[0][0].channel]
        in_flight = len(phases) * stages - 1
        barriers = "one barrier" if len(phases) == 1 else f"{len(phases)} barriers"
        ahead = "one barrier" if in_flight == 1 else f"{in_flight} barriers"
        note(self.output, loop, f"each trip: {barriers}, and its copies start {ahead} before they are needed")
        if not self.is_filling:
            self.leave_slots(loop)
        for number in range(in_flight):
            trip, phase = divmod(number, len(phases))
            self.fill(phases[phase], loop, self[loop.operands[0]], trip, b.const(trip, int32))
        self.await_filling(in_flight)
        operands = [*self.operands(loop), b.const(0, int32), b.const(stages - 1, int32)]
        with b.inside(Block([Value(value.type) for value in (*body.args, *operands[-2:])])) as block:
            *args, slot, last_slot = block.args
            self.bind(body.args, args)
            self.trip(loop, phases, slot, last_slot)
            following = b.select(b.apply("eq", slot, stages - 1), 0, b.add(slot, 1))
            b.op("yield", [*self.operands(body.ops[-1]), following, slot])
        return b.op("for", operands, [value.type for value in operands[3:]], [block], **loop.attrs).results[:-2]

    def trip(self, loop: Op, phases: list[list[_Ring]], slot: Value, last_slot: Value) -> None:
        body, stages = loop.blocks[0], self.depths[phases[0][0].channel]
        if stages == 1:
            slot = last_slot = self.b.const(0, int32)
        for ring in (ring for phase in phases for ring in phase):
            users = self.structure.users[ring.channel.result]
            self.values |= {op.result: slot for op in users if op.name in ("acquire", "wait")}
        starts = [body.ops.index(phase[0].acquire) for phase in phases]
        self.emit_all(body.ops[: starts[0]])
        for number, (start, end) in enumerate(zip(starts, [*starts[1:], -1], strict=True)):
            ops = body.ops[start:end]
            self.await_filling()
            self.await_copies(len(phases) * stages - 2)
            # Once the tensor cores have work, issuing the copies takes none of their time. One stage has none to lose.
            first_work = next((op for op in ops if op.blocks or op.name in ("mma", "fma_dot", "shared_store")), None)
            cut = ops.index(first_work) + 1 if stages > 1 and first_work and first_work.name == "mma" else 0
            self.emit_all(ops[:cut])
            ahead, refilled = (stages, slot) if number else (stages - 1, last_slot)
            self.fill(phases[number - 1], loop, self[body.args[0]], ahead, refilled)
            self.emit_all(ops[cut:])
        self.await_filling()


def _channel_of(op: Op) -> Op:
    if op.name != "thread_copy":
        return op.operands[0].source
    buffer = declaration_of(op.operands[1])
    assert buffer
    return buffer.operands[0].source
