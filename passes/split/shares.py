"""Splits loops whose lengths come from memory, so that every block has as many trips to make.

Along the uneven axes of `tiles`, the loops of all tiles lie end to end, and that line is cut into equal shares. Each
block adds up the lengths to find its own. The tile numbered `t` leaves its part of share `s` in record `s + t`, which
no other pair has, and record `t` says where its parts are. Each place along the other axes has its own row of records.
"""

from collections.abc import Sequence
from functools import reduce

from tmajit.ir.builder import Operand
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import int64
from tmajit.ir.hardware.targets import MAX_TILES
from tmajit.ir.types import Tile
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.split.launches import INDEX, Half, Joining, Split, made_by
from tmajit.passes.split.loops import Divisible

TILES_AT_ONCE = 128  # whose lengths a block computes
_LENGTHS = Tile((TILES_AT_ONCE,), int64)


def split_into_shares(kernel: Kernel, found: Divisible, first_argument: int) -> Split:
    return made_by((_Shares, _Joining), kernel, found, first_argument)


class _Uneven(Half):
    notes = 2  # a tile's first record, and how many it has

    def axes(self, *, uneven: bool) -> list[int]:
        return [axis for axis, each in enumerate(self.found.uneven) if each == uneven]

    def tiles_in_line(self, counts: Sequence[Value]) -> Value:
        return self.among_tiles(reduce(self.b.mul, (counts[axis] for axis in self.axes(uneven=True))), least=1)

    def among_tiles(self, number: Value, least: int = 0) -> Value:
        """A call with more tiles is refused."""
        return self.b.value("assume", [number], INDEX, lo=least, hi=MAX_TILES)

    def records(self, counts: Sequence[Value]) -> Value:
        return self.b.add(self.count, self.tiles_in_line(counts))


class _Shares(_Uneven):
    counts: list[Value]

    def visit_tiles(self, op: Op) -> None:
        b, self.counts = self.b, self.tile_counts()
        self.declare_workspace(self.records(self.counts))
        with b.inside(Block([Value(INDEX) for _ in range(len(self.counts) + 1)])) as block:
            share, *origins = block.args
            b.loc = self.found.loop.loc
            self.bind(self.body.args, origins)
            total, _, _ = self.sweep(b.const(0))
            self.run_share(share, b.cdiv(total, self.count), total)
            b.op("yield")
        # An empty axis still leaves no tiles.
        extents = [
            b.apply("min", x, 1) if one else x for x, one in zip(self.operands(op), self.found.uneven, strict=True)
        ]
        b.op("tiles", [self.count, *extents], [], [block], steps=(1, *op["steps"]), parts=True)

    def run_share(self, share: Value, size: Value, total: Value) -> None:
        b, begin = self.b, self.b.mul(share, size)
        end, row = b.apply("min", b.add(begin, size), total), self.tile_number(self.counts, self.axes(uneven=False))
        _, first_tile, first_place = self.sweep(begin)
        with b.inside(Block([Value(INDEX), Value(INDEX)])) as block:
            tile, place = self.among_tiles(block.args[0]), block.args[1]
            self.go_to(tile)
            self.emit_all(self.found.prologue)
            trips, record = self.trips(), b.add(share, tile)
            first = b.apply("max", b.sub(begin, place), 0)
            self.run_part(first, b.apply("min", b.sub(end, place), trips), row, record)
            last_place = b.add(place, trips)
            parts = b.add(b.sub(b.apply("floordiv", last_place, size), share), 1)
            for field, note in zip(self.fields[-self.notes :], (record, parts), strict=True):
                self.store(field, note, row, b.select(b.apply("le", begin, place), tile, -1))
            following = b.add(last_place, 1)
            b.op("yield", [b.apply("lt", following, end), b.add(tile, 1), following])
        b.op("while", [b.apply("lt", begin, end), first_tile, first_place], [INDEX] * 2, [block])

    def go_to(self, number: Value) -> None:
        """Sets the origins along the uneven axes, for one tile or many."""
        b = self.b
        for axis in reversed(self.axes(uneven=True)):
            number, index = b.divmod(number, self.like(number, self.counts[axis]))
            self.values[self.body.args[axis]] = b.mul(index, self.found.tiles["steps"][axis])

    def like(self, model: Value, value: Value) -> Value:
        return (
            value if value.shape == model.shape else self.b.value("broadcast", [value], Tile(model.shape, value.dtype))
        )

    def sweep(self, place: Value) -> list[Value]:
        """The length of the line; and the tiles that end by this place in it, with their length."""
        b, tiles = self.b, self.tiles_in_line(self.counts)
        with b.inside(Block([Value(INDEX) for _ in range(4)])) as block:
            first, *sums = block.args
            lanes = b.value("arange", [], _LENGTHS)
            lengths = self.lengths(b.add(lanes, self.like(lanes, first)), self.like(lanes, tiles))
            ends = b.value("scan", [lengths], _LENGTHS, axis=0)
            has_ended = b.apply("le", ends, self.like(ends, b.sub(place, sums[0])))
            terms = lengths, b.cast(has_ended, int64), b.select(has_ended, lengths, 0)
            b.op("yield", [b.add(total, self.sum_of(term)) for total, term in zip(sums, terms, strict=True)])
        operands: list[Operand] = [0, tiles, TILES_AT_ONCE, 0, 0, 0]
        return b.op("for", operands, [INDEX] * 3, [block]).results

    def sum_of(self, tile: Value) -> Value:
        return self.b.value("reshape", [self.b.value("reduce", [tile], Tile((1,), int64), op="add", axis=0)], INDEX)

    def lengths(self, numbers: Value, count: Value) -> Value:
        """One more than their trips, which stands for a tile's other work and gives an empty one an owner."""
        b, loop = self.b, self.found.loop
        self.go_to(numbers)
        needed = Structure(self.kernel).slice(values=loop.operands[:3]).ops
        for op in filter(needed.__contains__, self.found.prologue):
            self.emit_for_many(op)
        start, stop = (self.like(numbers, self[x]) for x in loop.operands[:2])
        trips = b.cdiv(b.apply("max", b.sub(stop, start), 0), loop.operands[2].constant)
        return b.select(b.apply("lt", numbers, count), b.add(trips, 1), 0)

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
    first: Value  # record

    def find_parts(self, counts: Sequence[Value]) -> None:
        self.row, tile = (self.tile_number(counts, self.axes(uneven=each)) for each in (False, True))
        views = [self.views[field] for field in self.fields[-self.notes :]]
        self.first, self.parts = (
            self.b.value("load", [view, self.row, tile], INDEX, axes=(), fill=0) for view in views
        )

    def record_of(self, part: Value) -> Value:
        return self.b.select(self.b.apply("lt", part, self.parts), self.b.add(self.first, part), -1)
