"""Ranks one launch's candidates at a call's sizes, and says for which calls the winner stays the same."""

import bisect
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from tmajit.ir.hardware.targets import Target
from tmajit.ir.schedule import Schedule
from tmajit.ir.steps import Source, Term
from tmajit.passes.model.candidates import SHORTLIST, Candidate, Field
from tmajit.passes.model.cycles import in_terms, time_of
from tmajit.passes.model.sizes import LONGEST, Sizes
from tmajit.passes.model.styles import styles
from tmajit.passes.plan.plans import why_no_cluster
from tmajit.runtime.planning.probing import Prober, values_of

_BUCKETS = (0, 1, 4, 16, 64, 256, 512, 1024, 2048, 4096, 8192, 16384, LONGEST)  # sizes within one share a shortlist
_LENGTHS = (0, 4096, 8192, 16384, LONGEST)  # the same for the first axis with tiles, which varies most between calls
# Where there are many tiles to choose among, the best follow the other tiled axes closely. Those seldom vary, and nor
# does the first if it lies along an operand's rows, as in a weight's gradient.
_MANY = 64
_WIDTHS = (
    *range(0, 128, 16),
    *(eighths << power for power in range(4, 13) for eighths in range(8, 16)),
    2**16,
    LONGEST,
)


class Entrant(NamedTuple):
    candidate: Candidate
    cycles: Term
    parts: Term
    cut: tuple[Term, ...]  # of a stream
    height: Term | None  # of the tiles, if the launcher sets it


class Contest:
    """`conditions` hold for just the calls that have the same ranking's head."""

    def __init__(self, prober: Prober, schedule: Schedule, target: Target, source: Source) -> None:
        look, self.prober, self.source = prober.base, prober, source
        self.sizes, self.workload = look.reader.sizes, look.survey.workload
        self.conditions: list[Term] = []
        self.straddles = list(map(self.decided, look.reader.straddles()))
        may_cluster = not why_no_cluster(look.kernel, target)
        families = [(each, styles(each.workload, schedule, target, may_cluster)) for each in prober.families()]
        self.field = Field(families, self.straddles, schedule.split, target)
        self.target, self.admitted = target, list(range(len(self.field)))
        self.rank()

    def refuse(self, constants: Mapping[str, Any]) -> bool:
        """Ranks the candidates with other constants, if there are any."""
        self.admitted = [number for number in self.admitted if self.field.constants(number) != constants]
        if self.admitted:
            self.rank()
        return bool(self.admitted)

    def rank(self) -> None:
        numbers = self.admitted
        if len(numbers) > SHORTLIST:
            numbers = self.field.shortlist(self.ranges(self.target), np.array(numbers))
        entrants = [self.entrant(self.field[number]) for number in numbers]
        times = values_of([each.cycles for each in entrants], self.source)
        order = sorted(range(len(entrants)), key=times.__getitem__)
        self.ranking = [entrants[place] for place in order]
        best = entrants[order[0]].cycles
        self.conditions += [
            best < x.cycles if place < order[0] else best <= x.cycles for place, x in enumerate(entrants)
        ]

    def decided(self, term: Term) -> Any:
        (value,) = values_of([term], self.source)
        self.conditions.append(term.equals(value))
        return value

    def entrant(self, candidate: Candidate) -> Entrant:
        steps = self.sizes.sms.steps
        _, style, workload, costs = candidate
        cycles, count, cut, height = time_of(workload, in_terms(costs, steps), self.sizes, style, self.field.parts)
        return Entrant(candidate, cycles, steps.term(count), cut or (), height)

    def numbers(self) -> Sizes[int]:
        """This call's sizes."""
        extents, spans, *rest = self.sizes
        return Sizes(values_of(extents, self.source), values_of(spans, self.source), *values_of(rest, self.source))

    def quickest(self, count: int) -> list[Entrant]:
        """Of all the candidates, and not only the shortlist's, but for those that only stand in for others."""
        order = self.field.times(self.numbers())[:, 0].argsort()
        entrants = (self.entrant(each) for each in map(self.field.__getitem__, order) if not each.style.grain)
        own = (x for x in entrants if not x.candidate.style.streams or values_of([x.parts], self.source)[0] > 1)
        return list(islice(own, count))

    def ranges(self, target: Target) -> Sizes[tuple[int, int]]:
        """The shortlist is that of the target's usual card, so a bundle's builds serve the others too."""
        extents, spans, *_ = self.sizes
        tiled = [axis for axis, step in enumerate(self.workload.tile_steps) if step > 1]
        edges = {extents[axis].position: _WIDTHS for axis in tiled if len(self.field) > _MANY}
        if tiled and not (len(edges) > 1 and self.prober.base.reader.lies_along_rows(tiled[0])):
            edges[extents[tiled[0]].position] = _LENGTHS

        def range_of(size: Term) -> tuple[int, int]:
            (value,) = values_of([size], self.source)
            if size.constant is not None:
                return value, value
            own = edges.get(size.position, _BUCKETS)
            bucket = bisect.bisect_left(own, value)
            least, most = own[bucket - 1] + 1, own[bucket]
            self.conditions.append(size.is_within(least, most))
            return least, most

        return Sizes(list(map(range_of, extents)), list(map(range_of, spans)), (0, 0), (target.sms, target.sms))
