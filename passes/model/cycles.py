"""How many cycles a candidate takes at some sizes.

This is integer arithmetic only, so the same lines rank many candidates on arrays, and become the launcher's steps.
"""

from collections.abc import Callable
from functools import reduce
from operator import floordiv
from typing import Any, NamedTuple

import numpy as np

from tmajit.ir.hardware.targets import MAX_CLUSTER
from tmajit.ir.schedule import MOST_PARTS
from tmajit.ir.steps import Steps, Term
from tmajit.passes.model.capacity import Style
from tmajit.passes.model.costs import FINE, UNIT, Costs
from tmajit.passes.model.sizes import Sizes
from tmajit.passes.model.workload import Amount, Workload
from tmajit.passes.split.shares import TILES_AT_ONCE
from tmajit.passes.split.streams import MOST_CLUSTERS, Cut

Number = Any  # an array or a term

_MOST_TILES, _MOST_TRIPS = 2**24, 2**18
_MARGIN = 32  # a split must save one part in this many, to be worth bits that depend on the batch
_SWEEP_CYCLES = 1000  # to add up the lengths of some tiles


class Timing(NamedTuple):
    cycles: Number
    parts: Number = 1  # of each tile that is cut
    cut: Cut[Number] | None = None  # of a stream
    height: Number | None = None


def _most(x: Number, y: Number) -> Number:
    return x.max(y) if isinstance(x, Term) else np.maximum(x, y)


def _least(x: Number, y: Number) -> Number:
    return x.min(y) if isinstance(x, Term) else np.minimum(x, y)


def _where(condition: Number, x: Number, y: Number) -> Number:
    return condition.select(x, y) if isinstance(condition, Term) else np.where(condition, x, y)


def _cdiv(x: Number, y: Number) -> Number:
    return (x + (y - 1)) // y


def _beside(one: Number, other: Number, exposed: Number) -> Number:
    """The time of two things that run at once. The nearer they are, the more they hinder each other.

    If they are equally long, the share `exposed` of one, in UNITs, is not hidden.
    """
    longer, shorter = _most(one, other), _least(one, other)
    return longer + _most(shorter, shorter * 7 - longer * 3) // 32 * exposed // (UNIT // 8)


def _converted(costs: Costs, convert: Callable[[Amount], Number]) -> Costs:
    def each(amount: Any) -> Any:
        return list(map(each, amount)) if isinstance(amount, list) else convert(amount)

    return Costs(*map(each, costs[:-1]))._replace(lowest=costs.lowest and _converted(costs.lowest, convert))


def in_terms(costs: Costs, steps: Steps) -> Costs:
    return _converted(costs, lambda amount: steps.term(round(float(amount))))


def in_integers(costs: Costs) -> Costs:
    """As the launcher has them. numpy also divides them several times as fast as floats."""
    return _converted(costs, lambda amount: np.rint(amount).astype(np.int64))


def _between(low: Any, high: Any, way: Number, whole: Number) -> Any:
    if isinstance(low, list):
        return [_between(*pair, way, whole) for pair in zip(low, high, strict=True)]
    return low + (high - low) * way // whole


def _at_best_height(workload: Workload, costs: Costs, sizes: Sizes[Number], style: Style) -> Timing:
    """That is the least which needs no more waves than the greatest."""
    axis, lowest = workload.row_axis, costs.lowest
    assert axis is not None and lowest
    least, most = (each.tile_steps[axis] // (FINE * style.cluster[axis]) for each in (lowest, costs))
    counts = [_cdiv(extent * FINE, step) for extent, step in zip(sizes.extents, costs.tile_steps, strict=True)]
    others = reduce(lambda x, y: _least(y * x, _MOST_TILES), counts[:axis] + counts[axis + 1 :], 1)
    slots = _most(sizes.sms * costs.slots // UNIT, 1)
    along = _cdiv(counts[axis] * others, slots) * slots // others * style.cluster[axis]
    height = _most(_cdiv(sizes.extents[axis], along * style.grain) * style.grain, least)
    pairs = zip(lowest[:-1], costs[:-1], strict=True)
    between = Costs(*(_between(low, high, height - least, most - least) for low, high in pairs))
    return time_of(workload, between, sizes, style)._replace(height=height)


def _requests(costs: Costs, counts: list[Number], slots: Number) -> list[Number]:
    """The L2's time for a trip of each region. It falls with the clusters that want the same lines in one wave."""
    rows = _least(counts[-2], _most(slots // counts[-1], costs.band)) if len(counts) > 1 else 1
    at_once = [rows, _least(counts[-1], slots // rows)][-len(counts) :]
    crowds = [_where(n > 1, n + others, costs.alone) for n, others in zip(at_once, costs.strangers, strict=True)]
    askers = [_where(n > 1, n, _MOST_TILES) for n in counts[-2:]]  # the only one to ask misses just once
    regions = zip(costs.l2, costs.l2_shared, costs.l2_missed, strict=True)
    return [sum(map(floordiv, [*shared, *missed], [*crowds, *askers]), l2) for l2, shared, missed in regions]


def _with_margin(time: Number) -> Number:
    return time + time // _MARGIN


def _root(square: Number) -> Number:
    """Near enough for up to some hundreds."""
    return reduce(lambda root, _: (square // root + root + 1) // 2, range(2), 4)


def _cut(costs: Costs, tiles: Number, slots: Number, trips: Number, trip: Number) -> tuple[Cut[Number], Number]:
    """The quickest for a wave of so many tiles, each of `trips` that take `trip`, and the records of a tile."""
    most, record = _least(slots // tiles, MOST_PARTS - 1), _most(tiles * costs.part + costs.joining, 1)
    helpers = _most(slots - most * tiles, 1)
    rests = _cdiv(tiles, helpers)  # of a helper, which writes each before it starts the next
    shortest = _cdiv(rests * trips + (rests - 1) * costs.leaving // trip, rests * most + 1)
    equal = _cdiv(trips, _least(_most(_root(trips * trip // record), 2), most))
    parts = _cdiv(trips, equal)
    gain = (equal - shortest) * trip - (most + 1 - parts) * record
    has_rests = (most * tiles < slots) & (most * shortest < trips) & ((gain > 0) | (parts < 2))
    cut = Cut(tiles, _where(has_rests, most, parts), _where(has_rests, shortest, equal), helpers)
    return cut, _where(has_rests, most + 1, parts)


def time_of(
    workload: Workload, costs: Costs, sizes: Sizes[Number], style: Style, parts: Number | None = None
) -> Timing:
    """For a split of all tiles through a workspace, the number of parts may be given."""
    if costs.lowest:
        return _at_best_height(workload, costs, sizes, style)
    tiles: Number = 1
    in_line: Number = 1  # the tiles along the uneven axes
    counts = []
    for axis, (extent, step) in enumerate(zip(sizes.extents, costs.tile_steps, strict=True)):
        along = _cdiv(extent * FINE, step)
        tiles = _least(along * tiles, _MOST_TILES)
        in_line = _least(along * in_line, _MOST_TILES) if any(workload.uneven[axis : axis + 1]) else in_line
        counts.append(along)
    trips = [_cdiv(span * FINE, step) for span, step in zip(sizes.spans, costs.loop_steps, strict=True)]
    slots = _most(sizes.sms * costs.slots // UNIT, 1)
    slots = _least(slots, MOST_CLUSTERS) if style.streams else slots
    requests = _requests(costs, counts, slots)
    memory = sizes.kibibytes * costs.kibibyte // UNIT

    def over_trips(bounds: list[Number], trips: list[Number]) -> Number:
        tile = 0
        for region, bound, added in zip(workload.regions, bounds, costs.added, strict=True):
            repeats = reduce(lambda total, loop: _least(trips[loop] * total, _MOST_TRIPS), region.loops, 1)
            tile = (bound + added) * repeats + tile
        return tile

    def tile_cycles(items: Number, trips: list[Number]) -> Number:
        active = _least(items, slots) + slots  # idle SMs help only half as much, as blocks lie unevenly
        load = active * _where(items * 2 <= slots, costs.half_load, UNIT) // (slots * 2)
        pairs = zip(requests, costs.bound, strict=True)
        return over_trips([_beside(l2 * load // UNIT, bound, costs.crowding) for l2, bound in pairs], trips)

    def waves_of(items: Number, trips: list[Number]) -> tuple[Number, Number, Number]:
        """The time of the first, how many follow it, and the time of each of those."""
        tile = tile_cycles(items, trips) + costs.exposed
        return tile, _least((items - 1) // slots, _MOST_TILES), _beside(tile, costs.draining, costs.backlog)

    def cycles(items: Number, trips: list[Number], before: Number = 0) -> Number:
        tile, waves, wave = waves_of(items, trips)
        later = waves * wave - wave // 8 * (-items % slots * costs.thin_wave // slots) // (UNIT // 8)
        busy = tile + _most(later, 0) + costs.filling + before
        unasked = _least(busy, memory) // UNIT * (_most(slots - items, 0) * costs.few_sms // slots)
        # A thin last wave cannot use the memory's speed, and the waves before it cannot make up for that.
        in_turn = memory - memory * ((items - 1) % slots + 1) // items + over_trips(costs.bound, trips) + costs.filling
        time = _most(_beside(busy, memory + unasked, costs.overlap), in_turn) + waves * costs.restart + costs.once
        return _where(sizes.sms * costs.slots < UNIT, time * MAX_CLUSTER, time)  # too few SMs for one cluster

    def in_parts(wanted: Number) -> Timing:
        loop = workload.divisible
        assert loop is not None
        length = _cdiv(trips[loop], wanted)
        count = wanted if style.meeting > 1 else _cdiv(trips[loop], length)
        time = cycles(tiles * count, [*trips[:loop], length, *trips[loop + 1 :]])
        return Timing(time + (tiles * costs.part + costs.joining) * count, count)

    def in_shares() -> Timing:
        loop, rows = workload.divisible, _most(tiles // in_line, 1)
        assert loop is not None
        count = _least(_most(slots // rows, 1), MOST_PARTS)
        length = _cdiv((trips[loop] + 1) * in_line, count)
        time = cycles(rows * count, [*trips[:loop], length, *trips[loop + 1 :]])
        outside = costs.exposed + costs.bound[0] + costs.added[0]
        time += _cdiv(in_line, TILES_AT_ONCE) * _SWEEP_CYCLES + _cdiv(in_line, count) * outside
        records = count + _least(in_line, count)  # of the tiles that are cut
        return Timing(time + rows * records * costs.part + costs.joining * (count // in_line + 2), count)

    def in_stream() -> Timing:
        loop, (tile, waves, wave) = workload.divisible, waves_of(tiles, trips)
        assert loop is not None
        last, trip = tiles - waves * slots, _most(tile // trips[loop], 1)
        cut, records = _cut(costs, last, slots, trips[loop], trip)
        working = _least(last * records, slots)
        time = cycles(working, [*trips[:loop], cut.length, *trips[loop + 1 :]], before=waves * wave)
        time = _with_margin(time + (last * costs.part + costs.joining) * records + costs.cutting)
        whole = cycles(tiles, trips)
        is_cut = records > 1 if style.is_split else (records > 1) & (time < whole)
        cut = cut._replace(tiles=_where(is_cut, cut.tiles, 0))
        return Timing(_where(is_cut, time, whole), _where(is_cut, records, 1), cut)

    if style.streams:
        return in_stream()
    if not style.is_split:
        whole = cycles(tiles, trips)
        # Where lengths come from memory, the longest tile is taken to outlast the others by half of its time.
        return Timing(whole + tile_cycles(tiles, trips) // 2 if any(workload.uneven) else whole)
    if style.meeting > 1:
        return Timing(_with_margin(in_parts(style.meeting).cycles), style.meeting)
    if parts is not None:
        return in_parts(parts)
    if any(workload.uneven):
        return in_shares()
    few, more = (in_parts(_least(_most(slots * waves // tiles, 2), MOST_PARTS)) for waves in (1, 2))
    return Timing(
        _with_margin(_least(few.cycles, more.cycles)), _where(few.cycles <= more.cycles, few.parts, more.parts)
    )
