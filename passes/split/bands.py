"""Cuts an epilogue into bands of rows, so that many blocks can share the joining of one tile's parts."""

import math
from collections.abc import Callable

from tmajit.ir.builder import Operand
from tmajit.ir.core import Op, Value
from tmajit.ir.layouts import with_axis
from tmajit.ir.ops import OPS
from tmajit.ir.types import Tile
from tmajit.passes.analysis.structure import Structure, group_of, has_effect
from tmajit.passes.rewriter import Rewriter
from tmajit.passes.split.loops import Divisible

BAND_ELEMENTS = 1024

Cuts = dict[Value, int]  # the axis along which each tile is cut


def epilogue_of(found: Divisible) -> list[Op]:
    ops = found.tiles.blocks[0].ops
    return ops[ops.index(found.last) + 1 : -1]


def band_count(rows: int, elements: int) -> int:
    """The largest power of two that divides the rows and leaves a band worth a block."""
    return math.gcd(rows, 1 << max(0, (elements // BAND_ELEMENTS).bit_length() - 1))


def cuts_of(found: Divisible, structure: Structure) -> Cuts | None:
    """None if some row of what is stored needs another row of the sums."""
    stores = list(filter(has_effect, epilogue_of(found)))
    if found.combiner or not all(op.name == "store" and op.operands[1].is_tile for op in stores):
        return None
    if len(set(map(group_of, stores))) < len(stores):
        return None
    cuts: Cuts = {}
    pending = [(op.operands[1], 0) for op in stores]
    whole = [x for op in stores for x in (op.operands[0], *op.operands[2:])]  # these must not need the sums
    while pending:
        value, axis = pending.pop()
        if value in cuts and cuts[value] != axis:
            return None
        is_new, cuts[value] = value not in cuts, axis
        if is_new and value.op is found.loop:
            pending.append((_initial(value), axis))
        elif is_new:
            if (sources := _sources(value, axis, structure)) is None:
                return None
            pending += sources
            whole += [] if sources else value.source.operands
    return cuts if structure.slice(values=whole).values.isdisjoint(found.loop.results) else None


def _initial(result: Value) -> Value:
    return result.source.operands[3 + result.source.results.index(result)]


def _sources(value: Value, axis: int, structure: Structure) -> list[tuple[Value, int]] | None:
    """The operands that are cut with a tile, and along which axes."""
    op = value.source
    if OPS[op.name].elementwise:
        return [(operand, axis) for operand in op.operands]
    if op.name in ("const", "arange") or (op.name == "load" and structure.is_read_only(op)):
        return []
    source = op.operands[0] if op.operands else value
    if op.name == "broadcast":
        return [(source, axis)] if source.shape and source.shape[axis] == value.shape[axis] else []
    if op.name == "transpose":
        return [(source, op["axes"][axis])]
    if op.name == "reduce" and op["axis"] != axis:
        return [(source, axis)]
    if op.name == "reshape":
        before = math.prod(value.shape[:axis])
        alike = (at for at, size in enumerate(source.shape) if size == value.shape[axis])
        return next(([(source, at)] for at in alike if math.prod(source.shape[:at]) == before), None)
    return None


class Bands:
    """Emits one band. `sums(result, initial, at)` gives the part of a loop's result that starts there."""

    def __init__(
        self, whole: Rewriter, cuts: Cuts, count: int, band: Value, sums: Callable[[Value, Value, list[Operand]], Value]
    ) -> None:
        self.whole, self.b, self.cuts, self.count, self.band, self.sums = whole, whole.b, cuts, count, band, sums
        self.parts: dict[Value, Value] = {}

    def emit(self, op: Op) -> None:
        """For each op of the tile's body in turn. Its whole results are there too, if they need no sums."""
        b = self.b
        b.loc = op.loc
        if op.name == "store":
            view, tile, *_ = op.operands
            b.op("store", [self.whole[view], self.parts[tile], *self.moved(op, tile)], **op.attrs)
        for value in (result for result in op.results if result in self.cuts):
            self.parts[value] = self.part(op, value)

    def first(self, tile: Value) -> Value:
        return self.b.mul(self.band, tile.shape[self.cuts[tile]] // self.count)

    def moved(self, access: Op, tile: Value) -> list[Value]:
        at = [self.whole[value] for value in access.operands[1 if access.results else 2 :]]
        axis = access["axes"][self.cuts[tile]]
        return [*at[:axis], self.b.add(at[axis], self.first(tile)), *at[axis + 1 :]]

    def part(self, op: Op, value: Value) -> Value:
        b, axis = self.b, self.cuts[value]
        type_ = Tile(with_axis(value.shape, axis, value.shape[axis] // self.count), value.dtype)
        if op.name == "for":
            at: list[Operand] = [self.first(value) if each == axis else 0 for each in range(len(value.shape))]
            return self.sums(value, self.parts[_initial(value)], at)
        if op.name == "load":
            return b.value("load", [self.whole[op.operands[0]], *self.moved(op, value)], type_, **op.attrs)
        if op.name == "arange":
            first = b.value("broadcast", [b.cast(self.first(value), value.dtype)], type_)
            return b.add(b.value("arange", [], type_), first)
        is_repeated = op.name == "broadcast" and op.operands[0].shape[axis : axis + 1] != value.shape[axis : axis + 1]
        operands = [self.whole[x] if is_repeated else self.parts[x] for x in op.operands]
        return b.value(op.name, operands, type_, **op.attrs)
