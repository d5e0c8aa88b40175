"""Dots on tcgen05, whose accumulators live in tensor memory.

A chain of dots of one kind that starts from zero and reads only slots of rings moves to an MMA role. Its accumulator
reaches the compute role through a channel, so one tile's epilogue overlaps the next tile's MMAs. Any other dot is
issued by the compute role, which stores the accumulator to tensor memory, waits, and loads the result.
"""

import math
from dataclasses import dataclass, replace

from tmajit.ir.builder import Builder
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import bool_, int32
from tmajit.ir.hardware.targets import Target
from tmajit.ir.hardware.tensor_memory import LANES
from tmajit.ir.ops import OPS
from tmajit.ir.types import BARRIER, CHANNEL, VARIABLE, Type, scalar
from tmajit.passes.analysis.accumulators import flow_groups, has_one_user, web_of
from tmajit.passes.plan.choices import MMA, DoesNotFit, note
from tmajit.passes.rewriter import Replacement
from tmajit.passes.select.feeds import Feed, Ring, reads_as_is, untransposed
from tmajit.passes.select.selector import Selector
from tmajit.passes.select.tma import boxes_of, buffer_for, doubts

_LOAD_COLUMNS = 8  # the least that one tcgen05.ld reads
_I32 = scalar(int32)


def _columns(tile: Value) -> int:
    return tile.shape[0] // LANES * tile.shape[1] * tile.dtype.itemsize // 4


def _is_zero(value: Value) -> bool:
    return value.constant == 0


@dataclass(eq=False)
class _Chain:
    """Dots that accumulate into one tile. In the new program its values are bools: whether any dot has run yet."""

    values: set[Value]
    dots: list[Op]
    start: Op
    result: Value


@dataclass
class _Workspace:
    """What the dots that one role issues itself have in common."""

    memory: Value
    done: Value  # a barrier
    parity: Value  # a variable


class TensorMemorySelector(Selector):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        self.chains = self.find_chains()
        self.chain_of = {dot: chain for chain in self.chains for dot in chain.dots}
        self.flags = {value for chain in self.chains for value in chain.values}
        self.in_flight: dict[_Chain, tuple[Value, Value, Value]] = {}  # channel, memory, address in the MMA role
        self.releases: dict[Op, list[tuple[Value, Value]]] = {}  # after this op, release these slots
        self.workspaces: dict[Op | None, _Workspace] = {}
        self.prologue = Builder(Block())
        reason = self.why_not_paired()
        if reason and self.plan.must_pair:
            raise DoesNotFit(f"blocks cannot work in pairs, because {reason}")
        self.paired = reason is None
        if self.paired:
            self.pair_up()

    def run(self) -> Kernel:
        super().run()
        self.output.body.ops[:0] = self.prologue.block.ops
        return self.output

    def slot_feed(self, dot: Op, position: int) -> Feed | None:
        source, transposed = untransposed(dot.operands[position])
        feed = self.feeds.get(source)
        return feed if feed and reads_as_is(dot, position, feed.buffer.layout.minor ^ transposed) else None

    def find_chains(self) -> list[_Chain]:
        dots = [dot for dot in self.kernel.find("dot") if dot.get("tensor_cores")]
        groups = [[value for value in group if not _is_zero(value)] for group in flow_groups(self.kernel.walk())]
        webs = {frozenset(web_of([dot.result], groups)) for dot in dots}
        chains = [chain for web in webs if (chain := self.chain(set(web), [dot for dot in dots if dot.result in web]))]
        chains.sort(key=lambda chain: self.structure.position[chain.dots[0]])
        while True:  # a ring has one consumer, so its dots move together or not at all
            moved = {dot for chain in chains for dot in chain.dots}
            stuck = {
                dot
                for ring in self.rings
                if not all(self.can_move(feed, chains) for feed in ring.feeds)
                for feed in ring.feeds
                for dot in feed.dots
            }
            if not moved & stuck:
                return chains
            chains = [chain for chain in chains if not stuck.intersection(chain.dots)]

    def can_move(self, feed: Feed, chains: list[_Chain]) -> bool:
        """The compute role learns that the MMA role's slot has landed only from an accumulator that follows it."""
        structure, load = self.structure, feed.access.op
        if feed.users or not {dot for chain in chains for dot in chain.dots}.issuperset(feed.dots):
            return False
        ends = [chain.result.source for chain in chains if set(chain.dots) & set(feed.dots)]
        certain = [end for end in ends if structure.within(structure.block[end], load)]
        landed = min((max(map(structure.position.__getitem__, end.walk())) for end in certain), default=math.inf)
        return all(landed < structure.position[write] for write in self.planner.writes_after(load))

    def chain(self, values: set[Value], dots: list[Op]) -> _Chain | None:
        structure = self.structure
        makers = {value.op or structure.owner[value] for value in values}
        if not all(maker in dots or maker.name in ("for", "if") for maker in makers):
            return None
        if not all(self.slot_feed(dot, 0) and self.slot_feed(dot, 1) for dot in dots):
            return None
        # Nothing waits between a chain's MMAs, and only those of one shape and kind keep their order (PTX ISA,
        # "Pipelined tcgen05 Instructions"). For one accumulator, the operands' width decides both.
        if len({dot.operands[0].dtype.bits for dot in dots}) > 1:
            return None
        control = structure.slice(filter(None, map(structure.parent.get, dots)))
        if not self.planner.can_run_ahead(control.ops) or not control.values.isdisjoint(self.feeds):
            return None
        starts = [dot for dot in dots if _is_zero(dot.operands[2])]
        for value in values:
            sources = structure.inflows.get(value, [])
            if value.op and any(map(_is_zero, sources)):
                starts += [value.op] if value.op.name == "for" and not _is_zero(sources[1]) else [value.op] * 2
        results = [
            value for value in values if not any(self.continues(user, values) for user in structure.users[value])
        ]
        if len(starts) != 1 or len(results) != 1 or results[0].op is None:
            return None
        for value in values - set(results):
            users = structure.users[value]
            if not has_one_user(value, users, structure) or not all(self.continues(user, values) for user in users):
                return None
        same_block = structure.block[starts[0]] is structure.block[results[0].source]
        return _Chain(values, dots, starts[0], results[0]) if same_block else None

    @staticmethod
    def continues(user: Op, values: set[Value]) -> bool:
        return user.name in ("for", "yield") or (user.name == "dot" and user.operands[2] in values)

    def why_not_paired(self) -> str | None:
        """A pair shares one MMA: each block has its own rows of A and half of B."""
        dots = [dot for dot in self.kernel.find("dot") if dot.get("tensor_cores")]
        if self.plan.cluster_size != 2 or not dots:
            return "there is no cluster of two"
        if not all(dot in self.chain_of for dot in dots):
            return "the compute role issues a dot itself"
        if any(self.planner.varying_axes(dot, data=False) for dot in dots):
            return "the two blocks may take different paths"
        lefts, rights = ([self.slot_feed(dot, position) for dot in dots] for position in (0, 1))
        if set(lefts) & set(rights) or any(feed and self.planner.varying_axes(feed.access.op, True) for feed in rights):
            return "the two blocks do not share operand B"
        if len({untransposed(dot.operands[1]) for dot in dots}) > len(set(rights)):
            return "a tile is operand B both as it is and transposed, and can be halved only one way"
        if any(dot.result.shape[1] % 32 or dot.result.shape[1] > 256 for dot in dots):
            return "N is not a multiple of 32, up to 256"
        if any(feed and feed.access.by_rows for feed in rights):
            return "operand B is gathered"
        if not all(feed and feed.boxes and not doubts(feed.access, self.facts) for feed in lefts + rights):
            return "TMA cannot load every tile"
        return None

    def pair_up(self) -> None:
        self.output.attrs["cta_group"] = 2
        halved = {}
        for dot in self.chain_of:
            feed = self.slot_feed(dot, 1)
            assert feed
            halved[feed] = 1 - untransposed(dot.operands[1])[1]
        for ring in filter(self.has_dots, self.rings):
            ring.paired = True
            for feed in ring.feeds:
                axis, shape = halved.get(feed), list(feed.buffer.shape)
                if axis is not None:
                    shape[axis] //= 2
                feed.buffer = buffer_for(tuple(shape), feed.buffer.dtype, feed.buffer.layout.minor, True)
                boxes = boxes_of(feed.buffer)
                assert boxes
                feed.boxes = boxes if axis is None else replace(boxes, parts=2, part_axis=axis, part_extent=shape[axis])
                feed.shared_by = () if axis is None else (self.plan.cluster.index(2),)

    def side_of(self, ring: Ring) -> str | None:
        return MMA if any(dot in self.chain_of for feed in ring.feeds for dot in feed.dots) else None

    def release(self, ring: Ring) -> None:
        if self.side_of(ring) is None:
            return super().release(ring)
        outer, self.b.loc = self.b.loc, ring.last.loc
        self.b.op("release", [self.channels[ring], self.slots[ring]], by="commit", side=MMA)
        self.b.loc = outer

    def type_of(self, old: Value) -> Type:
        return scalar(bool_) if old in self.flags else old.type

    def operands(self, op: Op) -> list[Value]:
        operands = super().operands(op)
        if op.name == "for":
            for position, result in enumerate(op.results, start=3):
                if result in self.flags and _is_zero(op.operands[position]):
                    operands[position] = self.b.const(False, bool_)
        return operands

    def emit(self, op: Op) -> None:
        outer, self.b.loc = self.b.loc, op.loc
        for chain in self.chains:
            if chain.start is op:
                self.begin(chain)
        super().emit(op)
        for channel, slot in self.releases.pop(op, ()):
            self.b.op("tcgen05_fence", when="before")
            self.b.op("release", [channel, slot], by="warp")
        self.b.loc = outer

    def finish_results(self, op: Op) -> None:
        for chain in self.chains:
            if chain.result.op is op:
                self.finish(chain)

    def begin(self, chain: _Chain) -> None:
        b, columns = self.b, _columns(chain.result)
        self.declare.loc = chain.dots[0].loc
        channel = self.declare.value("channel", [], CHANNEL, name="accumulator", gathered=self.paired or None)
        memory = self.declare.value("tmem", [channel], _I32, name="accumulator", columns=columns)
        slot = b.value("acquire", [channel], _I32, side=MMA)
        b.op("tcgen05_fence", when="after", side=MMA)
        self.in_flight[chain] = channel, memory, slot

    def address(self, chain: _Chain, slot: Value) -> Value:
        return self.b.add(self.in_flight[chain][1], self.b.mul(slot, _columns(chain.result)))

    def finish(self, chain: _Chain) -> None:
        b, (channel, _, filled), result = self.b, self.in_flight[chain], chain.result
        b.op("publish", [channel, filled], by="commit", side=MMA)
        slot = b.value("wait", [channel], _I32)
        b.op("tcgen05_fence", when="after")
        wanted = self.unpadded(result)
        last = self.last_store(wanted)
        operands = [self.address(chain, slot), self[result]]
        self.values[wanted] = b.value("tmem_load", operands, wanted.type, width=result.shape[1], late=bool(last))
        self.releases.setdefault(last or result.source, []).append((channel, slot))

    def unpadded(self, tile: Value) -> Value:
        """If only the top left corner of a tile is used, that corner: it can be loaded by itself."""
        users = self.structure.users[tile]
        if (
            len(users) != 1
            or users[0].name != "slice"
            or self.structure.block[users[0]] is not self.structure.block[tile.source]
        ):
            return tile
        cut = users[0]
        is_corner = (cut["start"], cut["step"]) == ((0, 0), (1, 1))
        return cut.result if is_corner and cut.result.shape[1] % _LOAD_COLUMNS == 0 else tile

    def visit_slice(self, op: Op) -> Replacement:
        return self.values.get(op.result) or self.copy(op)

    def last_store(self, tile: Value) -> Op | None:
        """If the tile only flows elementwise into stores, which can load it chunk by chunk: the last of them."""
        structure, stores = self.structure, []
        pending, seen = [tile], {tile}
        while pending:
            for user in structure.users[pending.pop()]:
                if user.name == "store":
                    stores.append(structure.within(structure.block[tile.source], user))
                elif not OPS[user.name].elementwise:
                    return None
                elif user.result not in seen:
                    seen.add(user.result)
                    pending.append(user.result)
        return max(filter(None, stores), key=structure.position.__getitem__, default=None)

    def stays_in_registers(self, dot: Op) -> bool:
        fits = _columns(dot.result) + _columns(dot.operands[0]) <= self.target.tmem_columns // 2
        return super().stays_in_registers(dot) and fits

    def multiply(self, op: Op, a: Value, b: Value) -> Replacement:
        chain, acc = self.chain_of.get(op), op.operands[2]
        if chain is None:
            return self.multiply_and_wait(op, a, b)
        note(self.output, op, "the MMA role issues it" + (", for a pair of blocks" if self.paired else ""))
        accumulate = self[acc] if acc in self.flags else self.b.const(False, bool_)
        address = self.address(chain, self.in_flight[chain][2])
        with self.b.region("elected"):  # the whole warp runs the role if its control flow depends on a tile
            self.b.op("tcgen05_fence", when="after", side=MMA)
            self.b.op("tcgen05_mma", [address, a, b, accumulate], rows=op.result.shape[0], side=MMA)
        return self.b.const(True, bool_)

    def workspace(self, op: Op, columns: int) -> _Workspace:
        role = self.structure.role_of(op)
        if role not in self.workspaces:
            self.declare.loc = op.loc
            self.workspaces[role] = _Workspace(
                self.declare.value("tmem", [], _I32, name="dot", columns=0),
                self.declare.value("barrier", [], BARRIER, name="dot", count=1),
                self.prologue.value("variable", [self.prologue.const(0, int32)], VARIABLE),
            )
        declaration = self.workspaces[role].memory.source
        declaration.attrs["columns"] = max(declaration["columns"], columns)
        return self.workspaces[role]

    def multiply_and_wait(self, op: Op, left: Value, right: Value) -> Value:
        b, acc = self.b, op.operands[2]
        space = self.workspace(op, _columns(acc) + (_columns(left) if left.is_tile else 0))
        if not _is_zero(acc):
            b.op("tmem_store", [space.memory, self[acc]])
        if left.is_tile:
            tile, left = left, b.add(space.memory, _columns(acc))
            b.op("tmem_store", [left, tile])
        b.op("tcgen05_fence", when="before")
        b.op("sync", scope="role")
        with b.region("elected"):
            b.op("tcgen05_fence", when="after")
            b.op("tcgen05_mma", [space.memory, left, right, b.const(not _is_zero(acc), bool_)], rows=acc.shape[0])
            b.op("tcgen05_commit", [space.done])
        parity = b.value("get", [space.parity], _I32)
        b.op("barrier_wait", [space.done, parity])
        b.op("set", [space.parity, b.apply("xor", parity, 1)])
        b.op("tcgen05_fence", when="after")
        return b.value("tmem_load", [space.memory, b.const(True, bool_)], op.result.type, width=acc.shape[1])
