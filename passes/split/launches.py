"""Makes the two kernels of a split loop. The first leaves each part's state in a workspace, and the second joins them.

No block waits for another, and parts are joined in the order of their ranges, so every run gives the same bits.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from tmajit.ir.builder import Operand
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import int64
from tmajit.ir.layouts import VECTOR_BYTES, round_up
from tmajit.ir.schedule import MOST_PARTS
from tmajit.ir.types import Global, Tile, scalar
from tmajit.passes.analysis.structure import Structure, has_effect
from tmajit.passes.rewriter import Rewriter
from tmajit.passes.simplify.dead_code import remove_dead_code
from tmajit.passes.split.bands import Bands, band_count, cuts_of, epilogue_of
from tmajit.passes.split.loops import Divisible

_INDEX = scalar(int64)
_RECORD_ALIGNMENT = 128
ELEMENTS_AT_ONCE = 8192  # of the parts that a block loads before it needs the first
MOST_AT_ONCE = 8


class Split(NamedTuple):
    """Both kernels take more arguments: the number of parts, and for each carried value a view of the workspace.

    That holds a record for each part of each tile, tile by tile.
    """

    parts: Kernel
    joining: Kernel
    state: list[Tile]
    offsets: list[int]  # in bytes, of each value in a record, and then a record's size


class _Piece(NamedTuple):
    """Of a carried value."""

    type: Tile
    at: Sequence[Operand]


def split(kernel: Kernel, found: Divisible, first_argument: int) -> Split:
    state = [Tile(value.shape, value.dtype) for value in found.loop.results]
    offsets = [0]
    for each in state:
        offsets.append(offsets[-1] + round_up(each.size * each.dtype.itemsize, _RECORD_ALIGNMENT))
    kernels = (remove_dead_code(kind(kernel, found, first_argument, offsets[-1]).run()) for kind in (_Parts, _Joining))
    return Split(next(kernels), next(kernels), state, offsets)


def parts_at_once(elements: int) -> int:
    return max(1, min(MOST_AT_ONCE, ELEMENTS_AT_ONCE // elements))


class _Half(Rewriter):
    def __init__(self, kernel: Kernel, found: Divisible, first_argument: int, record_bytes: int) -> None:
        super().__init__(kernel)
        self.found, self.first_argument, self.record_bytes = found, first_argument, record_bytes
        self.body = found.tiles.blocks[0]
        self.prologue = self.body.ops[: self.body.ops.index(found.loop)]
        self.count = self.b.value("arg", [], _INDEX, index=first_argument, field="value", lo=1, hi=MOST_PARTS)
        self.views: dict[Value, Value] = {}

    def begin(self, tiles: Op) -> list[Value]:
        """Declares the workspace, and returns the number of tiles along each axis."""
        b, steps = self.b, tiles["steps"]
        counts = [b.apply("max", b.cdiv(self[x], step), 1) for x, step in zip(tiles.operands, steps, strict=True)]
        total = b.value("arg", [], _INDEX, index=self.first_argument + 1, field="size", axis=0, lo=1, hi=2**30)
        for index, value in enumerate(self.found.loop.results, self.first_argument + 1):
            dtype, rank, record = value.dtype, 2 + len(value.shape), self.record_bytes // value.dtype.itemsize
            attrs = {"index": index, "name": "parts", "align": VECTOR_BYTES, "group": index}
            pointer = b.value("pointer", [], Global("pointer", dtype), **attrs)
            sizes: list[Operand] = [total, self.count, *value.shape]
            inner = [math.prod(value.shape[axis + 1 :]) for axis in range(len(value.shape))]
            operands = [pointer, 0, *sizes, b.mul(self.count, record), record, *inner]
            tensor = b.value("tensor", operands, Global("tensor", dtype, rank))
            self.views[value] = b.value("view", [tensor, *[0] * rank, *sizes], Global("view", dtype, rank))
        return counts

    def tile_number(self, counts: Sequence[Value]) -> Value:
        b, number = self.b, self.b.const(0)
        for origin, step, count in zip(self.body.args, self.found.tiles["steps"], counts, strict=True):
            number = b.add(b.mul(number, count), b.apply("floordiv", self[origin], step))
        return number


def _axes(value: Value) -> tuple[int, ...]:
    return tuple(range(2, 2 + len(value.shape)))


class _Parts(_Half):
    def visit_tiles(self, op: Op) -> None:
        b, counts = self.b, self.begin(op)
        with b.inside(Block([Value(_INDEX) for _ in range(len(counts) + 1)])) as block:
            part, *origins = block.args
            self.bind(self.body.args, origins)
            self.emit_all(self.prologue)
            b.loc, loop = self.found.loop.loc, self.found.loop
            state = self.copy(loop, [*self.range_of(part), *map(self.start_of, loop.operands[3:])])
            for old, new in zip(loop.results, state, strict=True):
                at: list[Operand] = [self.tile_number(counts), part, *[0] * len(old.shape)]
                b.op("store", [self.views[old], new, *at], axes=_axes(old))
            b.op("yield")
        b.op("tiles", [self.count, *self.operands(op)], [], [block], steps=(1, *op["steps"]), parts=True)

    def start_of(self, initial: Value) -> Value:
        """A sum's first value is added when the parts are joined."""
        return self[initial] if self.found.combiner else self.b.const(0, initial.type)

    def range_of(self, part: Value) -> list[Value]:
        b = self.b
        start, stop, step = (self[value] for value in self.found.loop.operands[:3])
        trips = b.cdiv(b.apply("max", b.sub(stop, start), 0), step)
        each = b.cdiv(trips, self.count)
        first, last = (b.apply("min", b.mul(number, each), trips) for number in (part, b.add(part, 1)))
        return [b.add(start, b.mul(first, step)), b.apply("min", b.add(start, b.mul(last, step)), stop), step]


class _Joining(_Half):
    number: Value  # of the tile

    def visit_tiles(self, op: Op) -> None:
        b, counts = self.b, self.begin(op)
        cuts = cuts_of(self.found, Structure(self.kernel)) or {}
        rows = reduce(math.gcd, (value.shape[axis] for value, axis in cuts.items()), 0)
        bands = band_count(rows, max(math.prod(value.shape) for value in self.found.loop.results)) if cuts else 1
        with b.inside(Block([Value(_INDEX) for _ in range(len(counts) + 1)])) as block:
            *origins, band = block.args
            self.bind(self.body.args, origins)
            self.emit_all(self.prologue)
            self.number = self.tile_number(counts)
            if bands > 1:
                self.emit_band(Bands(self, cuts, bands, band, self.band_of_sum))
            else:
                self.emit_whole()
            b.op("yield")
        b.op("tiles", [*self.operands(op), bands], [], [block], steps=(*op["steps"], 1))

    def emit_whole(self) -> None:
        loop, combiner = self.found.loop, self.found.combiner
        initial = dict(zip(loop.results, loop.operands[3:], strict=True))
        pieces = {value: _Piece(Tile(value.shape, value.dtype), [0] * len(value.shape)) for value in loop.results}
        state = [self[initial[value]] for value in (combiner.operands[3:] if combiner else loop.results)]
        self.bind(self.found.last.results, self.joined(pieces, state))
        self.emit_all(epilogue_of(self.found))

    def emit_band(self, bands: Bands) -> None:
        from_sums = set(self.found.loop.results)
        for op in (*self.kernel.body.ops, *self.prologue, self.found.loop):
            bands.emit(op)
        for op in epilogue_of(self.found):
            if any(not from_sums.isdisjoint(inner.operands) for inner in op.walk()):
                from_sums.update(op.results)
            elif not has_effect(op):
                self.emit(op)
            bands.emit(op)

    def band_of_sum(self, result: Value, initial: Value, at: list[Operand]) -> Value:
        (total,) = self.joined({result: _Piece(Tile(initial.shape, initial.dtype), at)}, [initial])
        return total

    def joined(self, pieces: dict[Value, _Piece], initial: list[Value]) -> list[Value]:
        """The state after all parts. Several are loaded at once, and those past the last read as 0."""
        b, types = self.b, [value.type for value in initial]
        b.loc, at_once = self.found.loop.loc, parts_at_once(sum(piece.type.size for piece in pieces.values()))
        with b.inside(Block([Value(_INDEX), *map(Value, types)])) as block:
            first, *state = block.args
            numbers = [b.add(first, more) for more in range(at_once)]
            parts = [[self.load(old, piece, number) for old, piece in pieces.items()] for number in numbers]
            for number, part in zip(numbers, parts, strict=True):
                state = self.combined(state, part, number)
            b.op("yield", state)
        return b.op("for", [0, self.count, at_once, *initial], types, [block]).results

    def load(self, old: Value, piece: _Piece, part: Value) -> Value:
        return self.b.value(
            "load", [self.views[old], self.number, part, *piece.at], piece.type, axes=_axes(old), fill=0
        )

    def combined(self, state: list[Value], part: list[Value], number: Value) -> list[Value]:
        b, combiner = self.b, self.found.combiner
        if combiner is None:
            return list(map(b.add, state, part))
        self.bind(self.found.loop.results, part)
        with b.inside(Block()) as real:
            b.op("yield", self.inline(combiner.blocks[0], [number, *state]))
        with b.inside(Block()) as past_the_last:
            b.op("yield", state)
        return b.op("if", [b.apply("lt", number, self.count)], [x.type for x in state], [real, past_the_last]).results
