"""The candidates for one launch, and the few of them that serve all sizes like a call's."""

import math
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from tmajit.ir.hardware.targets import Target
from tmajit.passes.model.capacity import Style, bytes_of, can_meet, fits
from tmajit.passes.model.costs import Costs, Pricing
from tmajit.passes.model.cycles import in_integers, time_of
from tmajit.passes.model.rates import RATES, Rates
from tmajit.passes.model.sizes import LONGEST, Sizes
from tmajit.passes.model.workload import Workload, mapped

SHORTLIST = 8
_SAMPLES = 768
_SCOUTING, _NEAR = 7, 1.06  # a candidate is dropped unless it comes this near the best at one sample in so many
_LONGEST_WITH_DOTS, _LONGEST_WITHOUT = 2**17, 2**26  # of the samples
_SHORTEST = 4  # of the samples: shorter sizes want the same tiles
_TOWARDS_LONG = 1.3  # long sizes get more samples, since waves make their times jump
_UNNOTICED = 1200  # cycles by which a shortlist may miss the best at the largest sizes
_STERNNESS = 16  # the power of a sample's loss that a shortlist is judged by, so that its worst cases count most
_NEGLIGIBLE, _AT_WORST = 0.001, 0.04  # a candidate is dropped if it saves no more, on average and at any sample

_SIDES = (8, *range(16, 257, 16))
_SHALLOW_BITS, _DEPTH_BITS = 512, (1024, 2048, 4096)


class Family(NamedTuple):
    """Choices of the constants that give workloads of one form. Its arrays are columns, with a row for each choice."""

    workload: Workload
    choices: list[dict[str, Any]]


class Candidate(NamedTuple):
    constants: Mapping[str, Any]
    style: Style
    workload: Workload
    costs: Costs


def usual_values(base: Workload, probe: Workload, target: Target) -> tuple[int, ...]:
    """For a constant that may be anything, from what changes with it."""
    pairs = list(zip(base.dots, probe.dots, strict=True))
    depths = [dot.dtype.bits for dot, other in pairs if dot.k != other.k]
    is_side = any((dot.m, dot.n) != (other.m, other.n) for dot, other in pairs)
    if depths:
        shallow = (_SHALLOW_BITS,) * (target.mma.scope == "warp")  # such targets have less shared memory
        return tuple(bits // min(depths) for bits in (*shallow, *_DEPTH_BITS))
    return _SIDES if is_side else tuple(2**power for power in range(9 if pairs else 15))


class Field:
    """All the candidates that fit. If none does, the first family's least choice in its plainest style has to do."""

    def __init__(
        self,
        families: Sequence[tuple[Family, Sequence[Style]]],
        straddles: Sequence[int],
        parts: int | None,
        target: Target,
        rates: Rates = RATES,
    ) -> None:
        self.parts = parts
        self.groups: list[tuple[Family, Style, Costs]] = []
        is_fixed = sum(len(family.choices) for family, _ in families) == 1
        for family, options in families:
            for style in options:
                is_given = is_fixed and style.pingpong == options[0].pingpong
                is_fit = fits(family.workload, style, target) | is_given
                rows = np.broadcast_to(is_fit & can_meet(family.workload, style, target), (len(family.choices), 1))
                self.add(family, np.flatnonzero(rows), style, straddles, target, rates)
        if not self.groups:
            family, options = families[0]
            loaded = sum(map(bytes_of, family.workload.transfers), np.zeros((len(family.choices), 1)))
            self.add(family, loaded.argmin(0), options[0], straddles, target, rates)
        self.places = [(group, row) for group in self.groups for row in range(len(group[0].choices))]

    def add(
        self, family: Family, rows: np.ndarray, style: Style, straddles: Sequence[int], target: Target, rates: Rates
    ) -> None:
        if len(rows):
            workload = mapped(family.workload, lambda amounts: amounts[rows])
            flags = [*straddles, *[0] * len(workload.transfers)]
            costs = Pricing(workload, style, target, rates).costs(flags)
            self.groups.append((Family(workload, [family.choices[row] for row in rows]), style, in_integers(costs)))

    def __len__(self) -> int:
        return len(self.places)

    def constants(self, number: int) -> Mapping[str, Any]:
        (family, _, _), row = self.places[number]
        return family.choices[row]

    def __getitem__(self, number: int) -> Candidate:
        (family, style, costs), row = self.places[number]
        workload, costs = (mapped(each, lambda amounts: float(amounts[row, 0])) for each in (family.workload, costs))
        return Candidate(family.choices[row], style, workload, costs)

    def times(self, sizes: Sizes[Any], numbers: np.ndarray | None = None) -> np.ndarray:
        """A row for each of these candidates, or of all, and a column for each element of the sizes."""
        wanted = np.ones(len(self), bool) if numbers is None else np.isin(range(len(self)), numbers)
        ends = np.cumsum([len(family.choices) for family, _, _ in self.groups])
        rows = []
        for (family, style, costs), own in zip(self.groups, np.split(wanted, ends), strict=False):
            if own.any():
                time = time_of(family.workload, mapped(costs, itemgetter(own)), sizes, style, self.parts).cycles
                rows.append(np.broadcast_to(time, (own.sum(), np.size(sizes.kibibytes))))
        return np.concatenate(rows)

    def shortlist(self, ranges: Sizes[tuple[int, int]], numbers: np.ndarray) -> list[int]:
        """The few of these candidates that between them come nearest to the best, for sizes within these ranges."""
        samples = _samples(ranges, self[0].workload)
        rough = self.times(mapped(samples, lambda sizes: sizes[::_SCOUTING]), numbers)
        near = numbers[(rough < _NEAR * rough.min(0)).any(1)]
        times = self.times(samples, near)
        losses = np.minimum(times / times.min(0), 8) ** _STERNNESS
        useful = np.flatnonzero((losses < 1.1**_STERNNESS).any(1))
        # One of them must be as quick as any at the largest sizes. Later rounds reconsider each, given the others.
        options = [np.flatnonzero(times[:, 0] <= times[:, 0].min() + _UNNOTICED), *[useful] * (SHORTLIST - 1)]
        chosen = [int(times[:, 0].argmin())] * SHORTLIST
        for place in [*range(1, SHORTLIST), *range(SHORTLIST), *range(SHORTLIST)]:
            best = losses[chosen[:place] + chosen[place + 1 :]].min(0)
            chosen[place] = int(options[place][np.minimum(losses[options[place]], best).sum(1).argmin()])
        kept = set(chosen)
        least = losses[list(kept)].min(0)
        for each in sorted(kept - {chosen[0]}):  # each costs a compilation, and the launcher some time
            without = losses[list(kept - {each})].min(0)
            is_small = without.sum() <= least.sum() * (1 + _NEGLIGIBLE) ** _STERNNESS
            if is_small and np.all(without <= least * (1 + _AT_WORST) ** _STERNNESS):
                kept.remove(each)
        return near[sorted(kept)].tolist()


def _samples(ranges: Sizes[tuple[int, int]], workload: Workload) -> Sizes[np.ndarray]:
    """The largest sizes, then some spread almost evenly in the logarithm. Half are round, as real sizes often are."""
    rng, longest = np.random.default_rng(0), _LONGEST_WITH_DOTS if workload.dots else _LONGEST_WITHOUT

    def sample(least: int, most: int) -> np.ndarray:
        lo, hi = math.log2(min(max(least, _SHORTEST), most)), math.log2(min(most, max(longest, 2 * least)))
        powers = np.append(hi, rng.permutation(hi - (hi - lo) * np.linspace(0, 1, _SAMPLES)[1:] ** _TOWARDS_LONG))
        kept_bits = np.resize([0, 3, 20, 20], _SAMPLES)
        grain = 2 ** np.maximum(np.floor(powers) - kept_bits, 0)
        return np.minimum(np.ceil(2**powers / grain) * grain, most)

    extents, spans = ([sample(*each) for each in part] for part in (ranges.extents, ranges.spans))
    counts = [extent / step for extent, step in zip(extents, workload.tile_steps, strict=True)]
    nbytes = np.zeros(_SAMPLES)
    for region in workload.regions:
        loops = (loop for loop in region.loops if ranges.spans[loop][0] < ranges.spans[loop][1])
        trips = math.prod(spans[loop] / workload.loop_steps[loop] for loop in loops)
        for each in region.transfers:
            tiles = math.prod(count for count, shared in zip(counts, each.shared_along, strict=True) if not shared)
            nbytes += bytes_of(each) * tiles * trips
    sizes = Sizes(extents, spans, np.minimum(nbytes // 1024, LONGEST), np.full(_SAMPLES, ranges.sms[0]))
    return mapped(sizes, lambda numbers: numbers.astype(np.int64))
