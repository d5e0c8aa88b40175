"""Dots on tcgen05, whose accumulators live in tensor memory and come to registers only for arithmetic.

A chain of dots of one kind that starts from zero and reads only slots of rings moves to an MMA role. Its accumulator
reaches the compute role through a channel, so one tile's epilogue overlaps the next tile's MMAs. The compute role
issues any other dot itself, and the scheduler decides how long it stays in flight.
"""

import math
from dataclasses import dataclass

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import bool_, int32
from tmajit.ir.hardware.atoms import scaling_of
from tmajit.ir.hardware.targets import Target
from tmajit.ir.hardware.tensor_memory import columns_of, scale_columns
from tmajit.ir.layouts import Shape, round_up
from tmajit.ir.ops import OPS
from tmajit.ir.ops.tiles import block_scaled_types
from tmajit.ir.types import CHANNEL, Type, scalar
from tmajit.passes.analysis.accumulators import webs, without_final_edits
from tmajit.passes.analysis.structure import carried
from tmajit.passes.choices import MMA, DoesNotFit, is_asynchronous, note
from tmajit.passes.rewriter import Replacement
from tmajit.passes.select.feeds import Feed
from tmajit.passes.select.pairs import Operands, pair_up, why_not_paired
from tmajit.passes.select.residence import continues, stays_in_place
from tmajit.passes.select.rings import Ring
from tmajit.passes.select.scales import copy_scales
from tmajit.passes.select.selector import Selector

_LOAD_COLUMNS = 8  # the least that one tcgen05.ld reads
_COLUMN_ALIGNMENT = 16
_I32 = scalar(int32)


def _columns(tile: Value) -> int:
    return round_up(columns_of(tile.shape, tile.dtype.bits), _COLUMN_ALIGNMENT)


def _scale_shapes(dot: Op) -> tuple[Shape, ...]:
    return tuple(scales.shape for scales in dot.operands[3:])


def _scale_columns(shapes: tuple[Shape, ...]) -> list[int]:
    return [round_up(scale_columns(shape), _COLUMN_ALIGNMENT) for shape in shapes]


def _kind_of(dot: Op) -> object:
    return scaling_of(*block_scaled_types(dot)) if dot.get("block_scaled") else dot.operands[0].dtype.bits


def _is_zero(value: Value) -> bool:
    return value.constant == 0


@dataclass(eq=False)
class _Accumulator:
    """Dots that accumulate into one place. The new program has a bool for each value: false for zeros never written."""

    values: set[Value]
    dots: list[Op]
    chain: tuple[Op, Value] | None = None  # where it starts and what it ends as, if the MMA role issues its dots
    memory: Value | None = None

    @property
    def columns(self) -> int:
        return _columns(self.dots[0].result)


class TensorMemorySelector(Selector):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        dots = [dot for dot in kernel.find("dot") if is_asynchronous(dot)]
        self.accumulators: list[_Accumulator] = []
        results = [dot.result for dot in dots]
        for web in map(set, webs(without_final_edits(kernel.walk(), results), results)):
            own = [dot for dot in dots if dot.result in web]
            if stays_in_place(kernel, web):
                self.accumulators.append(_Accumulator(web, own))
            else:
                note(self.output, own[0], "the accumulator passes through registers, as an earlier value is used again")
                self.accumulators += [_Accumulator({dot.result}, [dot]) for dot in own]
        self.home = {value: each for each in self.accumulators for value in each.values}
        self.written: dict[Value, Value] = {}
        self.scale_memory: dict[object, list[Value]] = {}
        self.room = target.tmem_columns - sum(sum(_scale_columns(shapes)) for shapes in set(map(_scale_shapes, dots)))
        self.find_chains()
        self.spare_columns = self.room - sum(each.columns for each in self.accumulators)
        self.left_fits: dict[Op, bool] = {}
        self.in_flight: dict[_Accumulator, tuple[Value, Value]] = {}  # a chain's channel, and its slot in the MMA role
        self.releases: dict[Op, list[tuple[Value, Value]]] = {}  # after this op, release these slots
        operands: Operands = {}
        for dot in (dot for each in self.accumulators if each.chain for dot in each.dots):
            left, right = self.feed_in_place(dot, 0), self.feed_in_place(dot, 1)
            assert left and right
            operands[dot] = left, right
        for ring in self.rings:
            ring.side = MMA if any(dot in operands for dot in ring.dots) else None
        reason = why_not_paired(self.planner, dots, operands)
        if reason and self.plan.must_pair:
            raise DoesNotFit(f"blocks cannot work in pairs, because {reason}")
        self.paired = reason is None
        if self.paired:
            self.output.attrs["cta_group"] = 2
            pair_up(self.planner, self.rings, operands)

    def find_chains(self) -> None:
        room = self.room
        for each in self.accumulators:
            others = [other.columns for other in self.accumulators if other is not each and not other.chain]
            each.chain = self.chain(each) if each.columns + max(others, default=0) <= room else None
            room -= each.columns * bool(each.chain)
        while True:  # a ring has one consumer, so its dots move together or not at all
            stuck = {dot for ring in self.rings if not all(map(self.can_move, ring.feeds)) for dot in ring.dots}
            broken = [each for each in self.accumulators if each.chain and stuck.intersection(each.dots)]
            if not broken:
                return
            for each in broken:
                each.chain = None

    def can_move(self, feed: Feed) -> bool:
        """The compute role learns that the MMA role's slot has landed only from an accumulator that follows it."""
        structure = self.structure
        chains = [self.home[dot.result].chain if dot.result in self.home else None for dot in feed.dots]
        if feed.users or not all(chains):
            return False
        ends = [chain[1].source for chain in chains if chain]
        certain = [end for end in ends if structure.within(structure.block[end], feed.tile.source)]
        landed = min((max(map(structure.position.__getitem__, end.walk())) for end in certain), default=math.inf)
        writes = [write for load in feed.loads for write in self.planner.writes_after(load)]
        return all(landed < structure.position[write] for write in writes)

    def chain(self, accumulator: _Accumulator) -> tuple[Op, Value] | None:
        structure, values, dots = self.structure, accumulator.values, accumulator.dots
        if not all(self.feed_in_place(dot, 0) and self.feed_in_place(dot, 1) for dot in dots):
            return None
        if not all(self.scale_feed(scales) for dot in dots for scales in dot.operands[3:]):
            return None
        # Nothing waits between a chain's MMAs, and only those of one shape and kind keep their order (PTX ISA,
        # "Pipelined tcgen05 Instructions"). For one accumulator, the operands' width and scaling decide both.
        if len(set(map(_kind_of, dots))) > 1:
            return None
        control = structure.slice(filter(None, map(structure.parent.get, dots))).values
        if not control.isdisjoint(self.planner.steering.private) or not control.isdisjoint(self.feeds):
            return None
        entries = [(dot, dot.operands[2]) for dot in dots]
        entries += [(value.op, source) for value in values if value.op for source in structure.inflows.get(value, ())]
        starts = [(op, source) for op, source in entries if source not in values]
        results = [value for value in values if self.is_read(value)]
        if len(starts) != 1 or len(results) != 1 or results[0].op is None:
            return None
        (start, first), (result,) = starts[0], results
        is_last = not any(continues(user, result, values, structure) for user in structure.users[result])
        from_zero = _is_zero(first) and start.name != "if" and first in start.operands
        same_block = structure.block[start] is structure.block[result.source]
        return (start, result) if is_last and from_zero and same_block else None

    def is_read(self, value: Value) -> bool:
        web = self.home[value].values
        return not all(continues(user, value, web, self.structure) for user in self.structure.users[value])

    def signaller(self, ring: Ring) -> str:
        return "commit" if ring.side else "warp"

    def type_of(self, old: Value) -> Type:
        return scalar(bool_) if old in self.home else old.type

    def operands(self, op: Op) -> list[Value]:
        flow = self.structure.parent[op] if op.name == "yield" else op
        receivers = [targets[-1] for _, targets in carried(flow)] if flow and op.name != "if" else []
        homes = [None] * (len(op.operands) - len(receivers)) + [self.home.get(value) for value in receivers]
        return [self.put(old, home) if home else self[old] for old, home in zip(op.operands, homes, strict=True)]

    def put(self, old: Value, accumulator: _Accumulator, is_carried: bool = True) -> Value:
        """Makes a tile the accumulator's content, and returns whether its memory has been written."""
        if old in accumulator.values:
            return self.written[old]
        if not _is_zero(old):
            self.b.op("tmem_store", [self.memory_of(accumulator), self[old]])
        elif is_carried and not accumulator.chain:
            self.b.op("tmem_claim", [self.memory_of(accumulator)])
        return self.b.const(not _is_zero(old), bool_)

    def memory_of(self, accumulator: _Accumulator) -> Value:
        if accumulator.memory is None:
            accumulator.memory = self.temporary(accumulator.dots[0], accumulator.columns)
        return accumulator.memory

    def temporary(self, dot: Op, columns: int) -> Value:
        self.declare.loc = dot.loc
        return self.declare.value("tmem", [], _I32, name="dot", columns=columns, temporary=True)

    def emit(self, op: Op) -> None:
        outer, self.b.loc = self.b.loc, op.loc
        for each in self.accumulators:
            if each.chain and each.chain[0] is op:
                self.begin(each)
        super().emit(op)
        for channel, slot in self.releases.pop(op, ()):
            self.b.op("release", [channel, slot], by="warp")
        self.b.loc = outer

    def copy_block(self, block: Block) -> Block:
        with self.b.inside(Block([Value(self.type_of(arg)) for arg in block.args])) as new:
            self.bind(block.args, new.args)
            self.fetch(block.args)
            self.emit_all(block.ops)
        return new

    def finish_results(self, op: Op) -> None:
        self.fetch(op.results)

    def fetch(self, values: list[Value]) -> None:
        """Loads those of an accumulator's values that arithmetic needs."""
        for value in (value for value in values if value in self.home):
            self.written[value], home = self.values.pop(value), self.home[value]
            if not self.is_read(value):
                continue
            wanted = self.unpadded(value)
            last = self.last_store(wanted, home)
            address = self.finish(home, last or value.source) if home.chain else self.memory_of(home)
            attrs = {"rows": value.shape[0], "width": value.shape[1], "late": bool(last)}
            self.values[wanted] = self.b.value("tmem_load", [address, self.written[value]], wanted.type, **attrs)
            if wanted is not value:
                self.stage_early(wanted)
                self.skipped.add(wanted.source)

    def begin(self, chain: _Accumulator) -> None:
        self.declare.loc = chain.dots[0].loc
        channel = self.declare.value("channel", [], CHANNEL, name="accumulator", gathered=self.paired or None)
        chain.memory = self.declare.value("tmem", [channel], _I32, name="accumulator", columns=chain.columns)
        self.in_flight[chain] = channel, self.b.value("acquire", [channel], _I32, side=MMA)

    def address(self, chain: _Accumulator, slot: Value) -> Value:
        return self.b.add(self.memory_of(chain), self.b.mul(slot, chain.columns))

    def finish(self, chain: _Accumulator, last_reader: Op) -> Value:
        """Hands a chain's result to the compute role, and returns its address there."""
        channel, filled = self.in_flight[chain]
        self.b.op("publish", [channel, filled], by="commit", side=MMA)
        slot = self.b.value("wait", [channel], _I32)
        self.releases.setdefault(last_reader, []).append((channel, slot))
        return self.address(chain, slot)

    def unpadded(self, tile: Value) -> Value:
        """If only the top left corner of a tile is used, that corner: it can be loaded by itself."""
        users, block = self.structure.users[tile], self.structure.block
        if len(users) != 1 or users[0].name != "slice" or not tile.op or block[users[0]] is not block[tile.op]:
            return tile
        cut = users[0]
        is_corner = (cut["start"], cut["step"]) == ((0, 0), (1, 1))
        return cut.result if is_corner and cut.result.shape[1] % _LOAD_COLUMNS == 0 else tile

    def last_store(self, tile: Value, accumulator: _Accumulator) -> Op | None:
        """If the tile only flows elementwise into stores, which can load it chunk by chunk: the last of them."""
        structure, stores = self.structure, []
        pending, seen = [tile], {tile}
        while pending and tile.op:
            for user in structure.users[pending.pop()]:
                if user.name == "store":
                    stores.append(structure.within(structure.block[tile.op], user))
                elif not OPS[user.name].elementwise:
                    return None
                elif user.result not in seen:
                    seen.add(user.result)
                    pending.append(user.result)
        last = max(filter(None, stores), key=structure.position.__getitem__, default=None)
        if last is None:
            return None
        ops = structure.block[last].ops
        between = [inner for op in ops[ops.index(tile.source) + 1 : ops.index(last) + 1] for inner in op.walk()]
        return last if not any(result in accumulator.values for op in between for result in op.results) else None

    def stays_out_of_shared(self, dot: Op) -> bool:
        if not is_asynchronous(dot):
            return super().stays_out_of_shared(dot)
        if dot not in self.left_fits:
            columns = _columns(dot.operands[0])
            self.left_fits[dot] = super().stays_out_of_shared(dot) and columns <= self.spare_columns
            self.spare_columns -= columns * self.left_fits[dot]
        return self.left_fits[dot]

    def scale_addresses(self, dot: Op) -> list[Value]:
        """The dots that one thread issues share these columns, since its copies and MMAs run in order."""
        shapes = _scale_shapes(dot)
        key = shapes, self.structure.role_of(dot), bool(self.home[dot.result].chain)
        if key not in self.scale_memory:
            self.declare.loc = dot.loc
            self.scale_memory[key] = [
                self.declare.value("tmem", [], _I32, name="scales", columns=columns)
                for columns in _scale_columns(shapes)
            ]
        return self.scale_memory[key]

    def multiply(self, op: Op, a: Value, b: Value, scales: list[Value]) -> Replacement:
        accumulator, attrs = self.home[op.result], {"rows": op.result.shape[0], "subtracts": op.get("subtracts")}
        attrs["scale_dtype"], places = scales[0].dtype.name if scales else None, self.scale_addresses(op)
        accumulate = self.put(op.operands[2], accumulator, is_carried=False)
        if accumulator.chain:
            note(self.output, op, "the MMA role issues it" + (", for a pair of blocks" if self.paired else ""))
            address = self.address(accumulator, self.in_flight[accumulator][1])
            with self.b.region("elected"):  # the whole warp runs the role if its control flow depends on a tile
                copy_scales(self.b, places, scales, MMA)
                self.b.op("tcgen05_mma", [address, a, b, accumulate, *places], side=MMA, **attrs)
            return self.b.const(True, bool_)
        if a.is_tile:
            tile, a = a, self.temporary(op, _columns(a))
            self.b.op("tmem_store", [a, tile])
        self.declare.loc = op.loc
        done = self.declare.value("channel", [], CHANNEL, name="dot", stages=2, temporary=True)
        operands = [self.memory_of(accumulator), a, b, accumulate, *places, *scales, done]
        ticket = self.b.value("tcgen05_issue", operands, _I32, **attrs)
        self.b.op("tcgen05_await", [ticket, done])
        return self.b.const(True, bool_)
