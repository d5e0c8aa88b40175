"""Splits loops whose lengths come from memory, so that every block has as many trips to make.

Along the uneven axes of `tiles`, the loops of all tiles lie end to end, and that line is cut into equal shares. Each
block adds up the lengths to find its own. Where it costs little, all tiles get the room of the longest, so that shares
end where tiles do.

A share finishes the tiles that it holds whole. It has two records in the workspace: one for the tile that it takes over
from the share before, and one for the tile that it hands on. The second launch has blocks for each share, and those of
the shares that took a tile over join it between them. Each place along the other axes has its own row of records.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from tmajit.ir.builder import Operand
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import int32, int64
from tmajit.ir.types import Tile
from tmajit.passes.analysis.structure import GLOBAL_READS, Structure
from tmajit.passes.plan.tile_order import among_tiles
from tmajit.passes.split.launches import Half, Joining, Split, made_by
from tmajit.passes.split.loops import Divisible
from tmajit.passes.split.parts import INDEX

RECORDS_OF_A_SHARE = 2
TILES_AT_ONCE = 128  # whose lengths a block computes
# The sum of those lengths must fit 32 bits. The last place of a longer loop has all the rest.
_LONGEST = 2**31 // TILES_AT_ONCE - 2
_PASSES_OVER_A_CUT = 4  # the state of two parts is written and read again
_MOST_JOINERS = 4  # blocks of the second launch, for each share


def split_into_shares(kernel: Kernel, found: Divisible, first_argument: int) -> Split:
    return made_by((_Shares, _Joining), kernel, found, first_argument)


class _Share(NamedTuple):
    size: Value
    begin: Value
    end: Value
    room: Value  # that every tile gets, or 0 if each takes what it needs
    first_tile: Value
    first_place: Value


class _Uneven(Half):
    notes = 3  # of the tile that a share takes over: its number, the share that began it, and its parts
    counts: list[Value]
    row: Value

    @contextmanager
    def for_each_share(self, tiles: Op, *more: int) -> Iterator[list[Value]]:
        """A `tiles` loop over the shares, the even axes and `more`. It gives the share and the indices along `more`."""
        b, self.counts = self.b, self.tile_counts()
        self.declare_workspace(b.mul(self.count, RECORDS_OF_A_SHARE))
        with b.inside(Block([Value(INDEX) for _ in range(1 + len(self.counts) + len(more))])) as block:
            share, *origins = block.args
            b.loc = self.found.loop.loc
            self.bind(self.body.args, origins[: len(self.counts)])
            self.row = self.tile_number(self.counts, self.axes(uneven=False))
            yield [share, *origins[len(self.counts) :]]
            b.op("yield")
        # An empty axis still leaves no tiles.
        extents = [
            b.apply("min", x, 1) if one else x for x, one in zip(self.operands(tiles), self.found.uneven, strict=True)
        ]
        steps = (1, *tiles["steps"], *[1] * len(more))
        b.op("tiles", [self.count, *extents, *more], [], [block], steps=steps, parts=True)

    def axes(self, *, uneven: bool) -> list[int]:
        return [axis for axis, each in enumerate(self.found.uneven) if each == uneven]

    def tiles_in_line(self) -> Value:
        return among_tiles(self.b, reduce(self.b.mul, (self.counts[axis] for axis in self.axes(uneven=True))), least=1)

    def record(self, share: Value, *, hands_on: Value | bool) -> Value:
        second = self.b.cast(hands_on, int64) if isinstance(hands_on, Value) else int(hands_on)
        return self.b.add(self.b.mul(share, RECORDS_OF_A_SHARE), second)

    def go_to(self, number: Value) -> None:
        """Sets the origins along the uneven axes, for one tile or many. Those past the last tile repeat its row."""
        b, (outermost, *others) = self.b, self.axes(uneven=True)
        indices = {}
        for axis in reversed(others):
            number, indices[axis] = b.divmod(number, self.like(number, self.counts[axis]))
        indices[outermost] = b.apply("min", number, self.like(number, b.sub(self.counts[outermost], 1)))
        for axis, index in indices.items():
            self.values[self.body.args[axis]] = b.mul(index, self.found.tiles["steps"][axis])

    def like(self, model: Value, value: Value) -> Value:
        return (
            value if value.shape == model.shape else self.b.value("broadcast", [value], Tile(model.shape, value.dtype))
        )


class _Shares(_Uneven):
    def visit_tiles(self, op: Op) -> None:
        with self.for_each_share(op) as (number,):
            share = self.share(number)
            self.note_first_tile(number, share)
            self.run_share(number, share)

    def share(self, number: Value) -> _Share:
        b, tiles = self.b, self.tiles_in_line()
        total, longest = self.total_and_longest()
        # With the same room for all, a share is either some whole tiles or a part of one.
        together, parts = b.cdiv(tiles, self.count), b.apply("max", b.apply("floordiv", self.count, tiles), 1)
        each = b.apply("max", b.cdiv(self.b.value("assume", [b.sub(longest, 1)], INDEX, lo=0, hi=_LONGEST), parts), 1)
        length = b.sub(b.mul(b.add(each, 1), together), self.trips_worth_a_cut())
        with b.inside(Block()) as alike:
            room, first_tile = b.mul(each, parts), b.mul(b.apply("floordiv", number, parts), together)
            b.op("yield", [b.mul(each, together), b.mul(room, tiles), room, first_tile, b.mul(first_tile, room)])
        with b.inside(Block()) as end_to_end:
            size = b.cdiv(total, self.count)
            b.op("yield", [size, total, 0, *self.tiles_before(b.mul(number, size))])
        costs_little = b.apply("le", b.mul(length, self.count), total)
        size, line, *rest = b.op("if", [costs_little], [INDEX] * 5, [alike, end_to_end]).results
        begin = b.mul(number, size)
        return _Share(size, begin, b.apply("min", b.add(begin, size), line), *rest)

    def trips_worth_a_cut(self) -> int:
        loaded = (op.result for op in self.found.loop.walk() if op.name in GLOBAL_READS)
        trip_bytes = sum(math.prod(tile.shape) * tile.dtype.itemsize for tile in loaded)
        return 1 + _PASSES_OVER_A_CUT * self.offsets[-1] // max(trip_bytes, 1)

    def note_first_tile(self, number: Value, share: _Share) -> None:
        b = self.b
        self.go_to(among_tiles(b, share.first_tile))
        self.emit_all(self.bounds_ops())
        place, last = share.first_place, b.sub(b.add(share.first_place, b.apply("min", self.trips(), _LONGEST)), 1)
        first_share, last_share = (b.apply("floordiv", each, share.size) for each in (place, last))
        is_begun, has_room = b.apply("lt", place, share.begin), b.apply("lt", share.begin, share.end)
        is_taken_over = b.all([has_room, is_begun, b.apply("le", share.begin, last)])
        notes = share.first_tile, first_share, b.select(is_taken_over, b.add(b.sub(last_share, first_share), 1), 0)
        for field, note in zip(self.fields[-self.notes :], notes, strict=True):
            self.store(field, note, self.row, self.record(number, hands_on=False))

    def run_share(self, number: Value, share: _Share) -> None:
        b = self.b
        with b.inside(Block([Value(INDEX), Value(INDEX)])) as block:
            tile, place = among_tiles(b, block.args[0]), block.args[1]
            self.go_to(tile)
            self.emit_all(self.found.prologue)
            trips, is_begun_here = self.trips(), b.apply("le", share.begin, place)
            length = b.apply("min", trips, _LONGEST)
            cuts = (b.apply("min", b.apply("max", b.sub(each, place), 0), length) for each in (share.begin, share.end))
            first, last = (b.select(b.apply("lt", cut, length), cut, trips) for cut in cuts)
            state = self.run_part(first, last)
            with b.inside(Block()) as whole:
                self.finish(state)
                b.op("yield")
            with b.inside(Block()) as cut:
                with b.when(b.apply("lt", first, last)):
                    self.leave(state, self.row, self.record(number, hands_on=is_begun_here))
                b.op("yield")
            b.op("if", [b.all([is_begun_here, b.apply("eq", last, trips)])], [], [whole, cut])
            following = b.add(place, b.select(b.apply("eq", share.room, 0), b.add(length, 1), share.room))
            b.op("yield", [b.apply("lt", following, share.end), b.add(tile, 1), following])
        is_entered = b.apply("lt", share.begin, share.end)
        b.op("while", [is_entered, share.first_tile, share.first_place], [INDEX] * 2, [block])

    def sweep(self, with_lengths: Callable[..., list[Value]], count: int) -> list[Value]:
        """A loop over all tiles' lengths, some at a time. It carries `count` numbers, which start at 0."""
        b, tiles = self.b, self.tiles_in_line()
        with b.inside(Block([Value(INDEX) for _ in range(1 + count)])) as block:
            first, *carried = block.args
            lanes = b.value("arange", [], Tile((TILES_AT_ONCE,), int64))
            lengths = self.lengths(b.add(lanes, self.like(lanes, first)), self.like(lanes, tiles))
            b.op("yield", with_lengths(lengths, *carried))
        operands: list[Operand] = [0, tiles, TILES_AT_ONCE, *[0] * count]
        return b.op("for", operands, [INDEX] * count, [block]).results

    def total_and_longest(self) -> list[Value]:
        def with_lengths(lengths: Value, total: Value, longest: Value) -> list[Value]:
            b = self.b
            return [b.add(total, self.reduced(lengths, "add")), b.apply("max", longest, self.reduced(lengths, "max"))]

        return self.sweep(with_lengths, 2)

    def tiles_before(self, place: Value) -> list[Value]:
        """How many end by this place in the line, and their length."""

        def with_lengths(lengths: Value, *sums: Value) -> list[Value]:
            b, ends = self.b, self.b.cast(self.b.value("scan", [lengths], lengths.type, axis=0), int64)
            has_ended = b.apply("le", ends, self.like(ends, b.sub(place, sums[0])))
            terms = lengths, b.cast(has_ended, int32), b.select(has_ended, lengths, 0)
            return [b.add(total, self.reduced(term, "add")) for total, term in zip(sums, terms, strict=True)]

        return self.sweep(with_lengths, 3)[1:]

    def reduced(self, tile: Value, op: str) -> Value:
        b = self.b
        return b.value("reshape", [b.cast(b.value("reduce", [tile], Tile((1,), int32), op=op, axis=0), int64)], INDEX)

    def bounds_ops(self) -> list[Op]:
        needed = Structure(self.kernel).slice(values=self.found.loop.operands[:3]).ops
        return list(filter(needed.__contains__, self.found.prologue))

    def lengths(self, numbers: Value, count: Value) -> Value:
        """One more than their trips, which stands for a tile's other work and gives an empty one an owner."""
        b, loop = self.b, self.found.loop
        self.go_to(numbers)
        for op in self.bounds_ops():
            self.emit_for_many(op)
        start, stop = (self.like(numbers, self[x]) for x in loop.operands[:2])
        trips = b.cdiv(b.apply("max", b.sub(stop, start), 0), loop.operands[2].constant)
        return b.cast(b.select(b.apply("lt", numbers, count), b.add(b.apply("min", trips, _LONGEST), 1), 0), int32)

    def emit_for_many(self, op: Op) -> None:
        operands = self.operands(op)
        many = next((new for old, new in zip(op.operands, operands, strict=True) if new.type != old.type), None)
        if many is None:
            self.emit(op)
        elif op.name == "load":
            self.values[op.result] = self.b.value(
                "take", operands, Tile(many.shape, op.result.dtype), fill=op.get("fill")
            )
        else:
            operands = [self.like(many, operand) for operand in operands]
            self.values[op.result] = self.b.value(op.name, operands, Tile(many.shape, op.result.dtype), **op.attrs)


class _Joining(_Uneven, Joining):
    first: Value  # share

    def visit_tiles(self, op: Op) -> None:
        b, joiners = self.b, min(self.bands, _MOST_JOINERS)
        with self.for_each_share(op, joiners) as (share, joiner):
            at = self.row, self.record(share, hands_on=False)
            tile, self.first, self.parts = (
                b.value("load", [self.views[field], *at], INDEX, axes=(), fill=0)
                for field in self.fields[-self.notes :]
            )
            with b.when(b.apply("lt", 1, self.parts)):
                self.go_to(among_tiles(b, tile))
                self.emit_all(self.found.prologue)
                own = b.add(b.mul(b.sub(b.sub(share, self.first), 1), joiners), joiner)
                everyone = among_tiles(b, b.mul(b.sub(self.parts, 1), joiners), least=1)
                with b.inside(Block([Value(INDEX)])) as block:
                    self.join(block.args[0])
                    b.op("yield")
                b.op("for", [among_tiles(b, own), self.bands, everyone], [], [block])

    def record_of(self, part: Value) -> Value:
        b = self.b
        record = self.record(b.add(self.first, part), hands_on=b.apply("eq", part, 0))
        return b.select(b.apply("lt", part, self.parts), record, -1)
