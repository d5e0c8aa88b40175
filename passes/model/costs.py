"""Reduces a candidate, which is a workload and a style, to the few numbers from which its time follows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tmajit.ir.hardware import costs
from tmajit.ir.hardware.atoms import LEAST_ROWS
from tmajit.ir.hardware.targets import Target
from tmajit.ir.layouts import WARPGROUP
from tmajit.passes.choices import BAND
from tmajit.passes.model.capacity import (
    Style,
    bytes_of,
    is_swapped,
    least_height,
    resident_blocks,
    runs_by_warps,
    sharers_of,
    stages_of,
)
from tmajit.passes.model.other_dots import by_warps, without_own_atom
from tmajit.passes.model.rates import Rates
from tmajit.passes.model.sizes import L2_LINE, OFF_SECTORS
from tmajit.passes.model.workload import Amount, Dot, Region, Transfer, Workload
from tmajit.passes.split.bands import BAND_ELEMENTS
from tmajit.passes.split.launches import ELEMENTS_AT_ONCE, MOST_AT_ONCE

UNIT = 1024  # shares are counted in this many parts
FINE = 64  # and steps in this many, since one of a loop that counts tiles may be a fraction
_BY_WARPS = 4  # mma.sync frees a slot as soon as it is in registers, so a shallow ring costs this much less
_PANEL = 64  # elements
_SHARPNESS = 5
_LEAST_ROW_BYTES = 96  # what a shorter row costs


class Costs(NamedTuple):
    """Those in lists are for each axis of `tiles`, for each loop, or for a trip of each region."""

    tile_steps: list[Amount]  # of a cluster
    loop_steps: list[Amount]
    bound: list[Amount]  # the busiest unit of the SM
    l2: list[Amount]  # while all SMs work
    l2_shared: list[list[Amount]]  # more of that, for each of the last two axes, before it is divided by its crowd
    l2_missed: list[list[Amount]]  # likewise, before it is divided by the clusters that share what memory brings
    added: list[Amount]
    band: Amount  # clusters
    alone: Amount  # the crowd of one cluster
    strangers: list[Amount]  # in the crowd of several along each of those axes
    slots: Amount  # the clusters that an SM holds, in UNITs
    exposed: Amount  # of each tile, beside its loops
    draining: Amount  # of each tile, during the next one's loops
    backlog: Amount  # in UNITs
    filling: Amount  # of the ring, before the first dot
    once: Amount
    restart: Amount  # of each later wave, where each tile has a block of its own
    kibibyte: Amount  # the memory's time for one, in UNITs; alike for all candidates, as the bytes may be overrated
    overlap: Amount  # in UNITs
    few_sms: Amount  # in UNITs
    crowding: Amount  # in UNITs
    thin_wave: Amount  # in UNITs
    half_load: Amount  # in UNITs
    part: Amount  # the card's time to write and read one part of a cluster
    joining: Amount  # what a part adds to the second launch
    leaving: Amount  # in a stream, of each part that a block writes
    cutting: Amount  # and what it adds that any is cut
    lowest: "Costs | None" = None  # at the least height, if the launcher sets it


class _Traffic(NamedTuple):
    """The cycles that a trip's transfers take of each thing."""

    arriving: Amount  # of the SM's port
    requested: Amount  # of the L2, for the requests that cannot merge
    shared: list[Amount]  # and for those that can, as in `Costs`
    missed: list[Amount]
    storing: Amount
    by_threads: Amount  # of threads that store, and cannot start on their next dots meanwhile


class _Trip(NamedTuple):
    bound: Amount
    l2: Amount
    l2_shared: list[Amount]
    l2_missed: list[Amount]
    added: Amount
    storing: Amount
    arithmetic: Amount  # that no dot hides


class _Ends(NamedTuple):
    """What a launch and its tiles take beside their loops, as in `Costs`."""

    exposed: Amount
    draining: Amount
    once: Amount
    restart: Amount = 0.0


def _round_up(x: Amount, step: float) -> Amount:
    return np.ceil(x / step) * step


def _together(*times: Amount) -> Amount:
    """A little longer than the longest, and the more so the nearer the others come."""
    return sum(time**_SHARPNESS for time in times) ** (1 / _SHARPNESS)


def _bytes_asked(transfer: Transfer, *, is_operand: bool) -> Amount:
    if transfer.is_skewed:
        return transfer.rows * (transfer.row_bytes + L2_LINE)
    return transfer.rows * np.maximum(transfer.row_bytes, _LEAST_ROW_BYTES * (transfer.is_aligned and not is_operand))


class Pricing(NamedTuple):
    workload: Workload
    style: Style
    target: Target
    rates: Rates
    highest: Workload | None = None  # that the rings are made for, if this one's tiles are lower

    @property
    def sms_used(self) -> float:
        return self.rates.sms_in_fours if self.blocks > 2 else 1

    @property
    def blocks(self) -> int:
        """Of a cluster."""
        return math.prod(self.style.whole_cluster)

    def dot(self, dot: Dot, region: Region) -> Amount:
        """In the better of its two forms."""
        atom, rates = self.target.atom_for(dot.dtype), self.rates
        if not (dot.on_tensor_cores and atom):
            return without_own_atom(dot, self.target)
        if atom.scope == "warp":
            return by_warps(dot, atom, region, self.target) + self.restaging(dot)
        depth, forms = _round_up(dot.k, atom.depth(dot.dtype)) * dot.dtype.bits, []
        for left, (m, n, penalty) in enumerate(((dot.m, dot.n, 0), (dot.n, dot.m, rates.swapped))):
            rows, columns = _round_up(m, atom.rows), _round_up(n, atom.step_of_columns(dot.dtype))
            reading = (_round_up(m, LEAST_ROWS) + rows / atom.rows * columns) * depth / 8 / rates.shared
            busy = np.maximum(rows * columns * depth / atom.bits_per_cycle * rates.tensor_cores, reading)
            tall = rates.third * (rows == 3 * LEAST_ROWS) + rates.slabs * (rows > 3 * LEAST_ROWS)
            kept = left if atom.scope == "warpgroup" and dot.skewed[left] else None
            busy = busy if kept is None else self.beside_shifts(busy, dot, rows, columns)
            forms.append(busy * (1 + penalty + tall) + self.restaging(dot, kept))
        return forms[1] if self.style.grain else np.minimum(*forms)

    def beside_shifts(self, busy: Amount, dot: Dot, rows: Amount, columns: Amount) -> Amount:
        """With a skewed operand in registers, the traffic of shared memory bounds a dot, TMA's writes included."""
        row = dot.k * dot.dtype.itemsize / self.rates.shared
        shifting = rows * row * self.rates.shifts
        traffic = shifting + (rows + columns + rows / LEAST_ROWS * columns) * row
        # No other warpgroup's dots hide a team's shifts, and a warpgroup that is alone waits for each of them.
        exposed = np.where(rows == LEAST_ROWS, self.rates.lone_shifts, self.style.pingpong)
        return np.maximum(busy + (shifting + costs.SHARED_LATENCY) * exposed, traffic)

    def restaging(self, dot: Dot, kept: int | None = None) -> Amount:
        """Skewed operands go back to shared memory, but for one that is kept in registers."""
        sides = (side for at, side in enumerate((dot.m, dot.n)) if dot.skewed[at] and at != kept)
        return sum(sides) * dot.k * dot.dtype.itemsize / self.rates.by_threads

    def arrival(self, transfer: Transfer, nbytes: Amount, region: Region) -> Amount:
        rates = self.rates
        if not region.dots or transfer.is_skewed:
            return nbytes / rates.arriving
        if not transfer.is_aligned:
            return nbytes / rates.by_threads
        # Rows that do not fill whole swizzles come in narrow panels, whose rows each take longer than a whole line.
        panel = np.gcd(np.rint(transfer.row_bytes).astype(int), L2_LINE)
        narrow_row = rates.narrow_row * (1 + 1 / sharers_of(transfer, self.style)) / 2
        line = L2_LINE / (rates.im2col if transfer.is_im2col else rates.arriving)
        return nbytes / panel * np.where(panel < L2_LINE, np.maximum(narrow_row, line), line)

    def traffic(self, region: Region, straddles: Sequence[int]) -> _Traffic:
        workload, style, rates = self.workload, self.style, self.rates
        arriving = requested = storing = by_threads = 0.0
        shared, missed = ([0.0 for _ in style.cluster[-2:]] for _ in range(2))
        for transfer, straddle in zip(region.transfers, straddles, strict=True):
            nbytes = _bytes_asked(transfer, is_operand=bool(region.dots) and transfer.is_load)
            if not transfer.is_load:
                if transfer.is_aligned or not any(dot.on_tensor_cores for dot in workload.dots):
                    storing += nbytes / rates.stored
                else:
                    by_threads += nbytes / rates.by_threads
                continue
            sharers = sharers_of(transfer, style)
            lines = nbytes * (1 + rates.off_sectors * (straddle == OFF_SECTORS and not transfer.is_skewed))
            arriving += self.arrival(transfer, nbytes, region)
            asking, along = lines / sharers / rates.l2 * self.sms_used, transfer.shared_along[-2:]
            requested += lines / rates.delivered
            is_asked_again = sharers == 1 and True in along
            if is_asked_again:
                missed[along.index(True)] += asking * rates.missing
            if is_asked_again and not (straddle or any(each.is_skewed for each in region.transfers)):
                shared[along.index(True)] += asking * rates.crowd
            else:
                requested += asking * {1: 1, 2: rates.multicast}.get(sharers, rates.multicast_in_fours)
        return _Traffic(arriving, requested, shared, missed, storing, by_threads)

    def busy(self, region: Region, dots: Amount, arithmetic: Amount) -> Amount:
        """The more warpgroups there are, the more of one's arithmetic lies beside another's dots."""
        first, *others = region.dots
        is_across = is_swapped(first, self.style) & (first.n % LEAST_ROWS == 0) & (not others)
        rows: Amount = np.where(is_across, first.n, first.m)
        warpgroups = 1 if self.style.pingpong else np.clip(rows // LEAST_ROWS, 1, 3)
        exposed = self.rates.exposed_arithmetic if len(region.dots) > 1 else self.rates.beside_one_dot
        return np.maximum(dots, arithmetic) + exposed * 2 / warpgroups * np.minimum(dots, arithmetic)

    def trip(self, region: Region, straddles: Sequence[int]) -> _Trip:
        workload, style, target, rates, highest = self
        arriving, requested, shared, missed, storing, by_threads = self.traffic(region, straddles)
        dots = sum(self.dot(dot, region) for dot in region.dots)
        special = region.special * costs.SPECIAL_FUNCTION_CYCLES / WARPGROUP
        arithmetic = np.maximum(region.instructions / rates.lanes, special)
        if not any(dot.on_tensor_cores for dot in region.dots):
            blocks = resident_blocks(workload)
            waiting = rates.round_trip * any(each.is_load for each in region.transfers) * (not workload.dots)
            arithmetic = arithmetic * (rates.epilogue if workload.dots else 1) + by_threads
            bound = arriving + waiting + dots * blocks
            shared, missed = ([each * blocks for each in amounts] for amounts in (shared, missed))
            return _Trip(bound, requested * blocks, shared, missed, rates.trip, storing, arithmetic * blocks)
        held = next(each for each in (highest or workload).regions if each.loops == region.loops)
        stages = np.maximum(stages_of(workload, held, target), 2) * len(region.dots)  # each dot has its own ring
        further = rates.next_dot * sum(not dot.repeats for dot in region.dots[1:])
        busy = self.busy(region, dots, arithmetic + by_threads) + further * (1 - rates.exposed_arithmetic)
        busy = np.maximum(busy, rates.chain * (further > 0) * (arithmetic > 0))
        bound = _together(busy, arriving, (rates.latency + self.first_stage()) / stages)
        shallow = rates.shallow / (_BY_WARPS if runs_by_warps(workload, target) else 1)
        added = shallow * bound * 4 / stages**2 + rates.trip
        added += further * rates.exposed_arithmetic
        added += rates.skewed_trip * any(each.is_skewed for each in region.transfers)
        # Waiting for the cluster's other blocks hides behind any arithmetic, but not between one dot and the next.
        waiting = np.maximum(rates.cluster_trip - arithmetic, 0) + further * rates.cluster_dot
        waiting *= math.prod(style.cluster) > 1
        added += rates.turn * style.pingpong + waiting + rates.fours * bound * (math.prod(style.cluster) > 2)
        return _Trip(bound, requested, shared, missed, added, storing, 0.0)

    def strangers(self) -> list[float]:
        """Of `n` blocks that ask for a line at once, `n * crowd / (n + strangers)` reach the L2.

        Consecutive blocks share a TPC, whose two SMs ask as one, unless they are in a cluster.
        """
        steps = self.workload.tile_steps[-2:]
        consecutive = 0 if np.all(steps[0] > 1) and np.all(steps[-1] > 1) else len(steps) - 1
        is_plain = self.blocks == 1
        return [(self.rates.crowd - 1) * (1 + (is_plain and axis == consecutive)) for axis in range(len(steps))]

    def staging(self) -> Amount:
        """How much longer a lone dot's result takes to leave if it comes transposed, or in narrow pieces."""
        if len(self.workload.dots) != 1:
            return 1.0
        (dot,), rates = self.workload.dots, self.rates
        is_narrow = np.rint(dot.n) % (_PANEL // 2) > 0
        return 1 + np.where(is_swapped(dot, self.style), rates.transposed, rates.narrow * is_narrow)

    def joining(self) -> Amount:
        workload, rates = self.workload, self.rates
        nbytes = np.minimum(workload.state_bytes, np.where(workload.state_rows > 1, 4 * BAND_ELEMENTS, np.inf))
        at_once = np.clip(4 * ELEMENTS_AT_ONCE // np.maximum(nbytes, 1), 1, MOST_AT_ONCE)
        return nbytes / rates.joined + rates.round_trip / at_once

    def meeting(self) -> Amount:
        """From a block's last dot until it has the other blocks' parts of its band."""
        nbytes, rates = self.workload.state_bytes, self.rates
        return rates.meeting + nbytes / rates.shared + nbytes * (1 - 1 / self.style.meeting) / rates.between_sms

    def first_stage(self) -> Amount:
        """The first dot starts when its share of a trip's loads has arrived."""
        regions = [region for region in self.workload.regions if region.dots]
        nbytes = sum(bytes_of(each) / len(x.dots) for x in regions for each in x.transfers if each.is_load)
        return nbytes / self.rates.first_stage

    def ends(self, outside: _Trip) -> _Ends:
        workload, style, rates = self.workload, self.style, self.rates
        storing, arithmetic = outside.storing, outside.arithmetic
        starting = rates.launch + rates.cluster * (self.blocks > 1) * len(workload.dots) ** 2
        if style.meeting > 1:  # each tile has its own blocks, so nothing hides its start or its end
            once = starting + self.meeting() + (storing * rates.band_store + arithmetic) / style.meeting
            return _Ends(0.0, 0.0, once, once + self.first_stage())
        if style.is_split and not style.streams:
            storing, arithmetic, starting = workload.state_bytes / rates.stored, 0.0, starting + rates.joining
        storing = storing * self.staging()
        if style.pingpong:
            return _Ends(0.0, storing * rates.draining + arithmetic, starting + storing + 2 * arithmetic + rates.tile)
        exposed, arithmetic = storing * rates.exposed_store, arithmetic + rates.piece * style.streams
        arithmetic += rates.branch * (style.grain > 0)
        return _Ends(exposed + arithmetic + rates.tile, storing * rates.draining, starting + storing - exposed)

    def costs(self, straddles: Sequence[int]) -> Costs:
        """`straddles` are those of `SizeReader`."""
        workload, style, rates = self.workload, self.style, self.rates
        flags, size = iter(straddles), math.prod(style.cluster)
        outside, *inner = (self.trip(region, [next(flags) for _ in region.transfers]) for region in workload.regions)
        ends, has_workspace = self.ends(outside), (style.is_split or style.streams) and style.meeting == 1
        leaving = workload.state_bytes / rates.left * style.streams
        return Costs(
            tile_steps=[FINE * step * size for step, size in zip(workload.tile_steps, style.cluster, strict=True)],
            loop_steps=[FINE * step for step in workload.loop_steps],
            bound=[trip.bound for trip in (outside, *inner)],
            l2=[trip.l2 for trip in (outside, *inner)],
            l2_shared=[trip.l2_shared for trip in (outside, *inner)],
            l2_missed=[trip.l2_missed for trip in (outside, *inner)],
            added=[outside.added, *(x.added + x.arithmetic + x.storing * rates.exposed_store for x in inner)],
            band=max(BAND // style.cluster[-2:][0], 1),
            alone=rates.crowd,
            strangers=self.strangers(),
            slots=UNIT * resident_blocks(workload) / size * self.sms_used,
            exposed=ends.exposed,
            draining=ends.draining,
            backlog=UNIT * rates.backlog,
            filling=self.first_stage(),
            once=ends.once,
            restart=ends.restart,
            kibibyte=UNIT * 1024 / rates.memory,
            overlap=UNIT * rates.overlap,
            few_sms=UNIT * rates.few_sms,
            crowding=UNIT * rates.crowding,
            thin_wave=UNIT * rates.thin_wave,
            half_load=UNIT * (1 if self.blocks > 2 else rates.half_load),
            part=workload.state_bytes * size / rates.parts * has_workspace,
            joining=self.joining() * has_workspace,
            leaving=leaving,
            cutting=(rates.cutting + leaving - outside.storing) * style.streams,
            lowest=self.lowest().costs(straddles) if style.grain and self.highest is None else None,
        )

    def lowest(self) -> "Pricing":
        (dot,) = self.workload.dots
        return self._replace(workload=self.workload.lowered(least_height(dot, self.style)), highest=self.workload)
