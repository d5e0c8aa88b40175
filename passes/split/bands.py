"""Cuts an epilogue into bands of rows, so that many blocks can share the joining of one tile's parts."""

import math
from collections.abc import Sequence

from tmajit.ir.builder import Operand
from tmajit.ir.core import Op, Value
from tmajit.ir.layouts import with_axis
from tmajit.ir.types import Tile
from tmajit.passes.analysis.lines import Cuts, sources_along
from tmajit.passes.analysis.structure import Structure, carried, group_of, has_effect
from tmajit.passes.rewriter import Rewriter
from tmajit.passes.split.loops import Divisible

BAND_ELEMENTS = 512
_LARGE_TILE = 128 * 128  # one with more elements has few parts, and bands of twice the size


def epilogue_of(found: Divisible) -> list[Op]:
    ops = found.tiles.blocks[0].ops
    return ops[ops.index(found.last) + 1 : -1]


def rows_of(cuts: Cuts | None) -> int:
    """A number of bands must divide this."""
    return math.gcd(*(value.shape[axis] for value, axis in cuts.items())) if cuts else 1


def band_count(rows: int, elements: int) -> int:
    """The largest power of two that divides the rows and leaves a band worth a block."""
    least = BAND_ELEMENTS * (2 if elements > _LARGE_TILE else 1)
    return math.gcd(rows, 1 << max(0, (elements // least).bit_length() - 1))


def cuts_of(found: Divisible, structure: Structure) -> Cuts | None:
    """None if some row of what is stored needs another row of the state."""
    stores = list(filter(has_effect, epilogue_of(found)))
    if not all(op.name == "store" and op.operands[1].is_tile for op in stores):
        return None
    if len(set(map(group_of, stores))) < len(stores):
        return None
    cuts: Cuts = {}
    state = _state_of(found)
    pending = [(op.operands[1], 0) for op in stores]
    whole = [x for op in stores for x in (op.operands[0], *op.operands[2:])]  # these must not need the state
    while pending:
        value, axis = pending.pop()
        if value in cuts and cuts[value] != axis:
            return None
        is_new, cuts[value] = value not in cuts, axis
        if is_new and value in state:
            pending += [(other, axis) for other in state[value]]
        elif is_new:
            if (sources := sources_along(value, axis, structure)) is None:
                return None
            pending += sources
            whole += [] if sources else value.source.operands
    return cuts if structure.slice(values=whole).values.isdisjoint(state) else None


def _state_of(found: Divisible) -> dict[Value, list[Value]]:
    """The values that stand for the loop's state, each with those that are cut as it is."""
    state = {result: [initial] for (initial, _), (_, result) in carried(found.loop)}
    for (right, joined), (left, result) in carried(found.combiner) if found.combiner else ():
        state[right] += [joined, left, result]
        state[left] = state[result] = [right]
    return state


class Uncut:
    """Emits what follows a split loop, on whole tiles."""

    def __init__(self, whole: Rewriter) -> None:
        self.whole, self.b, self.values = whole, whole.b, whole.values

    def has(self, field: Value) -> bool:
        return True

    def type_of(self, value: Value) -> Tile:
        return Tile(value.shape, value.dtype)

    def origin(self, field: Value) -> list[Operand]:
        return [0] * len(field.shape)

    def emit_all(self, ops: Sequence[Op]) -> None:
        self.whole.emit_all(ops)


class Bands(Uncut):
    """Emits it for one band. `values` has that band of each tile, and `whole` has all that needs no state."""

    def __init__(self, whole: Rewriter, found: Divisible, cuts: Cuts, count: int, band: Value) -> None:
        super().__init__(whole)
        self.cuts, self.count, self.band, self.values = cuts, count, band, {}
        self.from_state = set(_state_of(found))
        for op in (*whole.kernel.body.ops, *found.prologue):
            self.emit(op)

    def has(self, field: Value) -> bool:
        return field in self.cuts

    def type_of(self, value: Value) -> Tile:
        axis = self.cuts[value]
        return Tile(with_axis(value.shape, axis, value.shape[axis] // self.count), value.dtype)

    def origin(self, field: Value) -> list[Operand]:
        return [self.first(field) if axis == self.cuts[field] else 0 for axis in range(len(field.shape))]

    def emit_all(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if any(not self.from_state.isdisjoint(inner.operands) for inner in op.walk()):
                self.from_state.update(op.results)
            elif not has_effect(op):
                self.whole.emit(op)
            self.emit(op)

    def emit(self, op: Op) -> None:
        b = self.b
        b.loc = op.loc
        if op.name == "store":
            view, tile, *_ = op.operands
            b.op("store", [self.whole[view], self.values[tile], *self.moved(op, tile)], **op.attrs)
        for value in (result for result in op.results if result in self.cuts):
            self.values[value] = self.part(op, value)

    def first(self, tile: Value) -> Value:
        return self.b.mul(self.band, tile.shape[self.cuts[tile]] // self.count)

    def moved(self, access: Op, tile: Value) -> list[Value]:
        at = [self.whole[value] for value in access.operands[1 if access.results else 2 :]]
        axis = access["axes"][self.cuts[tile]]
        return [*at[:axis], self.b.add(at[axis], self.first(tile)), *at[axis + 1 :]]

    def part(self, op: Op, value: Value) -> Value:
        b, axis, type_ = self.b, self.cuts[value], self.type_of(value)
        if op.name == "load":
            return b.value("load", [self.whole[op.operands[0]], *self.moved(op, value)], type_, **op.attrs)
        if op.name == "arange":
            first = b.value("broadcast", [b.cast(self.first(value), value.dtype)], type_)
            return b.add(b.value("arange", [], type_), first)
        is_repeated = op.name == "broadcast" and op.operands[0].shape[axis : axis + 1] != value.shape[axis : axis + 1]
        operands = [self.whole[x] if is_repeated else self.values[x] for x in op.operands]
        return b.value(op.name, operands, type_, **op.attrs)
