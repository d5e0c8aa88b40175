"""Stream-K for loops of one length: full waves of tiles run whole, and the trips of the last wave go to all blocks.

Each tile of that wave gets some parts of one length, with a block for each. The blocks that are left over are helpers,
and each takes what remains of several tiles, one after another. So blocks that share an operand still read it at the
same time, which they would not if the loops lay end to end.

The blocks of a cluster stay together, so all counts here are of clusters. A tile that is cut has a row of records in
the workspace, and the second launch joins only those tiles. The launcher chooses the cut, and any gives a right result.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Generic, NamedTuple, TypeVar

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.hardware.targets import MAX_TILES
from tmajit.ir.schedule import MOST_PARTS
from tmajit.passes.plan.tile_order import TileOrder, among_tiles, tiles_along
from tmajit.passes.split.launches import Half, Joining, Split, made_by
from tmajit.passes.split.loops import Divisible
from tmajit.passes.split.parts import INDEX

MOST_CLUSTERS = 2**14  # of a wave
LONGEST_PART = 2**31

N = TypeVar("N")


class Cut(NamedTuple, Generic[N]):
    """Both kernels take these after the workspace. A tile has a record for each part, and one more if it has a rest."""

    tiles: N  # the last ones, which are cut; there may be none
    parts: N
    length: N  # the trips of a part
    helpers: N


_LEAST, _MOST = Cut(0, 1, 1, 1), Cut(MOST_CLUSTERS, MOST_PARTS, LONGEST_PART, MOST_CLUSTERS)


def split_into_stream(
    kernel: Kernel, found: Divisible, first_argument: int, cluster: Sequence[int], group: int
) -> Split:
    """A cluster has this many tiles along each axis, and `group` rows of clusters make a band.

    If `cluster` is empty, the kernels' `tiles` get no axes for one, so that no later pass can make one either.
    """
    kinds = [partial(kind, cluster=cluster, group=group) for kind in (_Stream, _Joining)]
    return made_by(kinds, kernel, found, first_argument)


class _Piece(NamedTuple):
    """What a cluster does in one iteration: a whole tile, a part, a rest, or nothing."""

    is_whole: Value
    is_idle: Value
    place: Value  # among the tiles that are cut
    record: Value


class _LastWave(Half):
    def __init__(
        self, kernel: Kernel, found: Divisible, first_argument: int, *, cluster: Sequence[int], group: int
    ) -> None:
        super().__init__(kernel, found, first_argument)
        self.members, self.order = cluster, TileOrder(self.b, group)
        self.cluster = cluster or [1] * len(found.tiles.operands)
        self.first_of_cut = first_argument + 1 + len(self.fields)
        self.cut: Cut[Value] = Cut._make(
            self.b.value("arg", [], INDEX, index=index, field="value", lo=least, hi=most)
            for index, (least, most) in enumerate(zip(_LEAST, _MOST, strict=True), self.first_of_cut)
        )

    def count_tiles(self, tiles: Op) -> None:
        b = self.b
        extents = [b.apply("max", extent, 0) for extent in self.operands(tiles)]
        self.along = [tiles_along(b, extent, step) for extent, step in zip(extents, tiles["steps"], strict=True)]
        # With too many tiles the counts stay too large, so that the call is refused.
        counts = (b.apply("min", b.cdiv(*each), MAX_TILES + 1) for each in zip(self.along, self.cluster, strict=True))
        self.counts = list(counts)
        total = reduce(lambda x, y: b.apply("min", b.mul(x, y), MAX_TILES + 1), self.counts)
        self.cut = self.cut._replace(tiles=b.apply("min", self.cut.tiles, total))
        self.whole_tiles = b.apply("max", b.sub(total, self.cut.tiles), 0)
        self.declare_workspace(self.count)

    @contextmanager
    def for_each(self, count: Value, *more: int) -> Iterator[list[Value]]:
        """A `tiles` loop with an axis for each of a cluster's. It gives the indices along `count` and `more`."""
        b, members = self.b, self.members
        with b.inside(Block([Value(INDEX) for _ in range(1 + len(members) + len(more))])) as block:
            number, *indices = block.args
            self.within = indices[: len(members)] or [b.const(0)] * len(self.cluster)
            b.loc = self.found.loop.loc
            yield [number, *indices[len(members) :]]
            b.op("yield")
        b.op("tiles", [count, *members, *more], [], [block], steps=(1,) * len(block.args), parts=not more or None)

    def go_to(self, number: Value) -> Value:
        """Sets the origins. A short cluster repeats a tile, and the result says whether this one is its own."""
        b, is_own = self.b, []
        indices = self.order.indices(among_tiles(b, number), [b.apply("max", count, 1) for count in self.counts])
        for axis, (index, size, count) in enumerate(zip(indices, self.cluster, self.along, strict=True)):
            index = b.add(b.mul(index, size), self.within[axis])
            is_own += [b.apply("lt", index, count)] * (size > 1)
            index = b.apply("max", b.apply("min", index, b.sub(count, 1)), 0)
            self.values[self.body.args[axis]] = b.mul(index, self.found.tiles["steps"][axis])
        return b.all(is_own)

    def row_of(self, place: Value) -> Value:
        for size, index in zip(self.cluster, self.within, strict=True):
            place = self.b.add(self.b.mul(place, size), index)
        return place


class _Stream(_LastWave):
    def visit_tiles(self, op: Op) -> None:
        b = self.b
        self.count_tiles(op)
        self.output.attrs["joined_if"] = self.first_of_cut
        with self.for_each(self.piece_count()) as (number,):
            piece = self.piece(number)
            is_own = self.go_to(b.select(piece.is_whole, number, b.add(self.whole_tiles, piece.place)))
            self.emit_all(self.found.prologue)
            state = self.run_part(*self.trips_of(piece))
            with b.when(b.all([is_own, b.apply("not", piece.is_whole), b.apply("not", piece.is_idle)])):
                self.leave(state, self.row_of(piece.place), piece.record)
            with b.when(b.all([is_own, piece.is_whole])):
                self.finish(state)

    def wave(self) -> tuple[Value, Value]:
        """The clusters that have a part, and those with the helpers."""
        with_parts = self.b.mul(self.cut.parts, self.cut.tiles)
        return with_parts, self.b.add(with_parts, self.cut.helpers)

    def piece_count(self) -> Value:
        b, cut, (with_parts, wave) = self.b, self.cut, self.wave()
        turns, last_helper = b.divmod(b.apply("max", b.sub(cut.tiles, 1), 0), cut.helpers)
        has_rests = b.all([b.apply("lt", cut.parts, self.count), b.apply("lt", 0, cut.tiles)])
        rests = b.select(has_rests, b.add(b.add(b.mul(turns, wave), last_helper), 1), 0)
        return b.add(b.add(self.whole_tiles, with_parts), rests)

    def piece(self, number: Value) -> _Piece:
        """A helper's rests are a wave apart, so that they come to the same blocks. The pieces between are idle."""
        b, cut, (with_parts, wave) = self.b, self.cut, self.wave()
        number = among_tiles(b, b.apply("max", b.sub(number, self.whole_tiles), -1), least=-1)
        part, place = b.divmod(b.apply("max", number, 0), b.apply("max", cut.tiles, 1))
        turn, helper = b.divmod(b.apply("max", b.sub(number, with_parts), 0), b.apply("min", wave, MAX_TILES))
        is_rest, is_idle = b.apply("le", with_parts, number), b.apply("le", cut.helpers, helper)
        place = b.select(is_rest, b.select(is_idle, 0, b.add(b.mul(turn, cut.helpers), helper)), place)
        place = b.value("assume", [place], INDEX, lo=0, hi=MOST_CLUSTERS)
        return _Piece(b.apply("lt", number, 0), is_idle, place, b.apply("min", part, cut.parts))

    def trips_of(self, piece: _Piece) -> tuple[Value, Value]:
        """From one number up to another. A tile's last record takes all that is left."""
        b, trips = self.b, self.trips()
        first, last = (b.apply("min", b.mul(x, self.cut.length), trips) for x in (piece.record, b.add(piece.record, 1)))
        goes_on = b.apply("or", piece.is_whole, b.apply("eq", b.add(piece.record, 1), self.count))
        return b.select(piece.is_idle, trips, first), b.select(goes_on, trips, last)


class _Joining(_LastWave, Joining):
    def visit_tiles(self, op: Op) -> None:
        b = self.b
        self.count_tiles(op)
        with self.for_each(self.cut.tiles, self.bands) as (place, band):
            is_own = self.go_to(b.add(self.whole_tiles, place))
            with b.when(is_own):
                self.emit_all(self.found.prologue)
                self.row, self.parts = self.row_of(place), self.count
                self.join(band)
