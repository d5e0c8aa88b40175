"""Makes the two kernels of a split loop. The first leaves each part's state in a workspace, and the second joins them.

No block waits for another, and parts are joined in the order of their ranges, so every run gives the same bits.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from tmajit.ir.builder import Operand
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.layouts import VECTOR_BYTES, round_up
from tmajit.ir.schedule import MOST_PARTS
from tmajit.ir.types import Global, Tile
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.simplify.dead_code import remove_dead_code
from tmajit.passes.split.bands import Bands, Uncut, band_count, cuts_of, rows_of
from tmajit.passes.split.loops import Divisible
from tmajit.passes.split.parts import INDEX, Parted

_RECORD_ALIGNMENT = 128
ELEMENTS_AT_ONCE = 8192  # of the parts that a block loads before it needs the first
MOST_AT_ONCE = 16


class Split(NamedTuple):
    """Both kernels take more arguments: the number of parts, and for each carried value a view of the workspace.

    That holds rows of records: here a row for each tile, and a record for each part.
    """

    parts: Kernel
    joining: Kernel
    state: list[Tile]
    offsets: list[int]  # in bytes, of each value in a record, and then a record's size


def split(kernel: Kernel, found: Divisible, first_argument: int) -> Split:
    return made_by((_Parts, Joining), kernel, found, first_argument)


def made_by(kinds: Sequence[Callable[..., "Half"]], kernel: Kernel, found: Divisible, first_argument: int) -> Split:
    halves = [kind(kernel, found, first_argument) for kind in kinds]
    parts, joining = (remove_dead_code(half.run()) for half in halves)
    return Split(parts, joining, halves[0].state, halves[0].offsets)


def parts_at_once(elements: int) -> int:
    return max(1, min(MOST_AT_ONCE, ELEMENTS_AT_ONCE // elements))


class Half(Parted):
    notes = 0  # numbers that a record holds after the carried values

    def __init__(self, kernel: Kernel, found: Divisible, first_argument: int) -> None:
        super().__init__(kernel, found)
        self.first_argument = first_argument
        self.fields = [*found.loop.results, *(Value(INDEX) for _ in range(self.notes))]
        self.state = [Tile(value.shape, value.dtype) for value in self.fields]
        sizes = (round_up(each.size * each.dtype.itemsize, _RECORD_ALIGNMENT) for each in self.state)
        self.offsets = list(accumulate(sizes, initial=0))
        self.count = self.b.value("arg", [], INDEX, index=first_argument, field="value", lo=1, hi=MOST_PARTS)
        self.views: dict[Value, Value] = {}

    def tile_counts(self) -> list[Value]:
        """Along each axis."""
        b, tiles = self.b, self.found.tiles
        return [
            b.apply("max", b.cdiv(self[x], step), 1) for x, step in zip(tiles.operands, tiles["steps"], strict=True)
        ]

    def declare_workspace(self, records: Value) -> None:
        """It has this many records in each row."""
        b = self.b
        rows = b.value("arg", [], INDEX, index=self.first_argument + 1, field="size", axis=0, lo=1, hi=2**30)
        for index, value in enumerate(self.fields, self.first_argument + 1):
            dtype, rank, record = value.dtype, 2 + len(value.shape), self.offsets[-1] // value.dtype.itemsize
            attrs = {"index": index, "name": "parts", "align": VECTOR_BYTES, "group": index}
            pointer = b.value("pointer", [], Global("pointer", dtype), **attrs)
            sizes: list[Operand] = [rows, records, *value.shape]
            inner = [math.prod(value.shape[axis + 1 :]) for axis in range(len(value.shape))]
            operands = [pointer, 0, *sizes, b.mul(records, record), record, *inner]
            tensor = b.value("tensor", operands, Global("tensor", dtype, rank))
            self.views[value] = b.value("view", [tensor, *[0] * rank, *sizes], Global("view", dtype, rank))

    def tile_number(self, counts: Sequence[Value], axes: Iterable[int] | None = None) -> Value:
        """Counting along just these axes, if any are given."""
        b, number = self.b, self.b.const(0)
        for axis in range(len(counts)) if axes is None else axes:
            index = b.apply("floordiv", self[self.body.args[axis]], self.found.tiles["steps"][axis])
            number = b.add(b.mul(number, counts[axis]), index)
        return number

    def leave(self, state: list[Value], row: Value, record: Value) -> None:
        for old, new in zip(self.found.loop.results, state, strict=True):
            self.store(old, new, row, record)

    def store(self, field: Value, value: Value, row: Value, record: Value) -> None:
        self.b.op("store", [self.views[field], value, row, record, *[0] * len(field.shape)], axes=_axes(field))


def _axes(value: Value) -> tuple[int, ...]:
    return tuple(range(2, 2 + len(value.shape)))


class _Parts(Half):
    def visit_tiles(self, op: Op) -> None:
        counts = self.tile_counts()
        self.declare_workspace(self.count)
        with self.for_each_part(op) as part:
            self.leave(self.run_equal_part(part), self.tile_number(counts), part)


class Joining(Half):
    row: Value  # of the workspace
    parts: Value  # of this tile

    def __init__(self, kernel: Kernel, found: Divisible, first_argument: int) -> None:
        super().__init__(kernel, found, first_argument)
        self.output.attrs["is_brief"] = True  # its blocks are too few to hide each other's waits
        self.cuts = cuts_of(found, Structure(kernel)) or {}
        self.bands = band_count(rows_of(self.cuts), max(math.prod(value.shape) for value in found.loop.results))

    def record_of(self, part: Value) -> Value:
        """One outside the workspace for a part past the last."""
        return part

    def visit_tiles(self, op: Op) -> None:
        b, counts = self.b, self.tile_counts()
        self.declare_workspace(self.count)
        with b.inside(Block([Value(INDEX) for _ in range(len(counts) + 1)])) as block:
            *origins, band = block.args
            self.bind(self.body.args, origins)
            self.emit_all(self.found.prologue)
            self.row, self.parts = self.tile_number(counts), self.count
            self.join(band)
            b.op("yield")
        b.op("tiles", [*self.operands(op), self.bands], [], [block], steps=(*op["steps"], 1))

    def join(self, band: Value) -> None:
        """Joins one band of the tile's parts, and runs the epilogue on it."""
        tiles = Bands(self, self.found, self.cuts, self.bands, band) if self.bands > 1 else Uncut(self)
        self.run_epilogue(tiles, self.joined(tiles, self.first_state(tiles)))

    def joined(self, tiles: Uncut, initial: list[Value]) -> list[Value]:
        """The state after all parts. Several are loaded at once, and those past the last read as 0."""
        b, types, fields = self.b, [value.type for value in initial], list(filter(tiles.has, self.found.loop.results))
        b.loc, at_once = self.found.loop.loc, parts_at_once(sum(tiles.type_of(field).size for field in fields))
        with b.inside(Block([Value(INDEX), *map(Value, types)])) as block:
            first, *state = block.args
            numbers = [b.add(first, more) for more in range(at_once)]
            parts = [[self.load(tiles, field, number) for field in fields] for number in numbers]
            for number, part in zip(numbers, parts, strict=True):
                state = self.combined_if_real(tiles, state, part, number)
            b.op("yield", state)
        return b.op("for", [0, self.parts, at_once, *initial], types, [block]).results

    def load(self, tiles: Uncut, field: Value, part: Value) -> Value:
        at = [self.row, self.record_of(part), *tiles.origin(field)]
        return self.b.value("load", [self.views[field], *at], tiles.type_of(field), axes=_axes(field), fill=0)

    def combined_if_real(self, tiles: Uncut, state: list[Value], part: list[Value], number: Value) -> list[Value]:
        b = self.b
        if self.found.combiner is None:
            return self.combined(tiles, state, part, number)
        with b.inside(Block()) as real:
            b.op("yield", self.combined(tiles, state, part, number))
        with b.inside(Block()) as past_the_last:
            b.op("yield", state)
        return b.op("if", [b.apply("lt", number, self.parts)], [x.type for x in state], [real, past_the_last]).results
