"""Traces a kernel with the model's choices, and adds to its host program the sizes for which they hold."""

import dataclasses
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tmajit.ir.auto import Auto
from tmajit.ir.core import Kernel
from tmajit.ir.errors import CompileError
from tmajit.ir.host_program import Launch
from tmajit.ir.schedule import Schedule
from tmajit.ir.steps import Steps, Term
from tmajit.passes.choices import note, with_attrs
from tmajit.passes.model.capacity import Style, can_meet, least_height
from tmajit.passes.plan.plans import band_of, group_of_clusters
from tmajit.passes.split.heights import with_heights
from tmajit.passes.split.launches import Split, split
from tmajit.passes.split.meetings import in_one_cluster
from tmajit.passes.split.shares import RECORDS_OF_A_SHARE, split_into_shares
from tmajit.passes.split.streams import Cut, split_into_stream
from tmajit.runtime.launch.evaluation import source_of
from tmajit.runtime.planning.contest import Contest, Entrant
from tmajit.runtime.planning.host import Host
from tmajit.runtime.planning.openness import is_open
from tmajit.runtime.planning.probing import Look, Prober, Tracing, values_of
from tmajit.tracing.traced import DeviceKernel, Estimate, Request, Traced

_MOST_REFUSALS = 16  # then the constants keep their usual values


class Planner:
    def __init__(self, trace: Tracing, request: Request, autos: Mapping[str, Auto]) -> None:
        self._trace, self.request, self.steps = trace, request, Steps()
        self.source = source_of(request.field, len(request.classes))
        self.values = {name: auto.usual for name, auto in autos.items()}
        self.open = {name: auto for name, auto in autos.items() if len(auto.options) != 1}
        self.traces: dict[tuple[Any, ...], Traced] = {}
        self.looks: dict[tuple[int, int], Look] = {}

    def trace(self, values: Mapping[str, Any]) -> Traced:
        key = tuple(values.values())
        if key not in self.traces:
            self.traces[key] = self._trace(values)
        return self.traces[key]

    def look(self, number: int, values: Mapping[str, Any]) -> Look:
        traced = self.trace(values)
        if len(traced.kernels) != len(self.trace(self.values).kernels) or not is_open(traced.kernels[number], True):
            raise CompileError("a constant that is tj.auto changes the kernel's launches", fix="give it a value")
        if (id(traced), number) not in self.looks:
            self.looks[id(traced), number] = Look(traced, number, self.steps, self.request.target)
        return self.looks[id(traced), number]

    def launches(self) -> list[int]:
        """Those with dots have the first say in the constants."""
        kernels = self.trace(self.values).kernels
        numbers = [number for number, each in enumerate(kernels) if is_open(each, bool(self.open))]
        return sorted(numbers, key=lambda number: not kernels[number].kernel.find("dot"))

    def contest(self, number: int) -> Contest:
        prober = Prober(lambda values: self.look(number, values), self.values, self.open)
        return Contest(prober, self.request.schedule, self.request.target, self.source)

    def winner(self, number: int, contest: Contest) -> Entrant:
        """The best that traces. Every ranking adds its conditions, so the choice follows from the sizes alone."""
        for _ in range(_MOST_REFUSALS):
            constants = contest.ranking[0].candidate.constants
            with suppress(CompileError):
                self.look(number, self.values | dict(constants))
                self.values |= constants
                return contest.ranking[0]
            if not contest.refuse(constants):
                break
        return contest.ranking[0]._replace(candidate=contest.ranking[0].candidate._replace(constants={}))

    def quickest(self, count: int) -> list[dict[str, Any]]:
        """The constants and schedules that the model likes best, for the launch that has the first say."""
        options = []
        for number in self.launches()[:1]:
            look = self.look(number, self.values)
            workload = look.survey.workload
            in_pieces = look.kernel.attrs.get("narrows_dots") or any(dot.in_pieces for dot in workload.dots)
            for (constants, style, *_), _, parts, *_ in self.contest(number).quickest(count):
                (split,) = values_of([parts], self.source)
                schedule = self.request.schedule
                # No number stands for shares, and a split of 1 would rule pieces out.
                stays_open = any(workload.uneven) if style.is_split else in_pieces
                if style.streams:
                    schedule = dataclasses.replace(schedule, stream_k=True)
                elif not stays_open:
                    schedule = dataclasses.replace(schedule, split=split)
                if self.request.target.has_wgmma and look.kernel.find("dot"):
                    schedule = dataclasses.replace(schedule, cluster=style.whole_cluster, pingpong=style.pingpong)
                options.append({**constants, "schedule": schedule})
        return options

    def run(self) -> Traced:
        contests, winners = {}, {}
        for number in self.launches():
            contests[number] = contest = self.contest(number)
            winners[number] = winner = self.winner(number, contest)
            self.open = {name: auto for name, auto in self.open.items() if name not in winner.candidate.constants}
        traced = self.trace(self.values)
        if not contests:
            return traced
        host = Host(traced.host, self.steps)
        kernels: list[DeviceKernel] = []
        for number, (each, launch) in enumerate(zip(traced.kernels, host.program.launches, strict=True)):
            if number in winners:
                kernels += self.planned(each, launch, self.look(number, self.values), winners[number], host)
            else:
                kernels.append(each)
                host.launches.append(launch)
        for condition in (each for contest in contests.values() for each in contest.conditions):
            host.steps.add("prefer", host.term(condition))
        estimates = [_estimate(each, host) for x in contests.values() if len(x.ranking) > 1 for each in x.ranking]
        return dataclasses.replace(
            traced,
            host=host.finished(),
            kernels=tuple(kernels),
            target=self.request.target.name,
            chosen=tuple(self.values.items()),
            estimates=tuple(estimates),
        )

    def planned(
        self, each: DeviceKernel, launch: Launch, look: Look, winner: Entrant, host: Host
    ) -> list[DeviceKernel]:
        style, schedule, found = winner.candidate.style, self.request.schedule, look.divisible
        if winner.height is not None and look.survey.rows:
            (dot,) = look.survey.workload.dots
            heights = range(int(least_height(dot, style)), int(dot.m) + 1, style.grain)
            arguments = (*launch.arguments, host.term(winner.height).position)
            host.launches.append(Launch((*launch.names, "the tiles' height"), arguments))
            kernel = with_heights(look.kernel, look.survey.rows, heights, len(launch.arguments))
            return [each._replace(kernel=_advised(kernel, style, schedule))]
        if not ((style.is_split or style.streams) and found):
            host.launches.append(launch)
            kernel = _advised(each.kernel, style, schedule)
            asks_for_parts = (schedule.split or 1) > 1
            if asks_for_parts or (schedule.stream_k and not found):
                if schedule.strict:
                    asked = "split" if asks_for_parts else "stream_k"
                    raise CompileError(f"the kernel cannot be split: {look.why_whole}", fix=f"leave out `{asked}`")
                note(kernel, None, f"no split: {look.why_whole}")
            return [each._replace(kernel=kernel)]
        if style.meeting > 1 and can_meet(look.survey.workload, style, self.request.target):
            host.launches.append(launch)
            kernel = _advised(in_one_cluster(look.kernel, found, style.meeting), style, schedule)
            note(kernel, found.loop, f"the loop is split over {style.meeting} blocks, which meet in their cluster")
            return [each._replace(kernel=kernel)]
        halves, rows, records, how = self.in_two_launches(look, winner, len(launch.arguments))
        views = host.workspace(host.term(rows), host.term(records), halves.state, halves.offsets)
        parts, *cut = (host.term(term).position for term in (winner.parts, *winner.cut))
        names = (*launch.names, *["the parts of a split loop"] * (1 + len(views) + len(cut)))
        host.launches += [Launch(names, (*launch.arguments, parts, *views, *cut))] * 2
        first = _advised(halves.parts, style._replace(cluster=(1, *style.cluster), meeting=1), schedule)
        note(first, found.loop, f"the loop is split {how}, and the next launch joins the parts")
        joining = with_attrs(halves.joining, planned=True)
        return [each._replace(kernel=first), each._replace(kernel=joining, schedule=Schedule())]

    def in_two_launches(self, look: Look, winner: Entrant, first_argument: int) -> tuple[Split, Term, Term, str]:
        """The two kernels, the workspace's rows and the records in each, and the words for `explain()`."""
        found, style, schedule = look.divisible, winner.candidate.style, self.request.schedule
        assert found
        if style.streams:
            group = group_of_clusters(band_of(look.kernel), style.cluster, schedule)
            cluster = style.cluster if schedule.cluster or math.prod(style.cluster) > 1 else ()
            halves = split_into_stream(look.kernel, found, first_argument, cluster, group)
            rows = (Cut(*winner.cut).tiles * math.prod(style.cluster)).max(1)
            return halves, rows, winner.parts, "in the last wave of tiles, at sizes that leave it thin (stream-K)"
        in_shares = any(found.uneven) and schedule.split is None
        halves = (split_into_shares if in_shares else split)(look.kernel, found, first_argument)
        tiles = look.reader.tile_count([not each for each in found.uneven] if in_shares else None)
        assert tiles is not None
        if in_shares:
            return halves, tiles, winner.parts * RECORDS_OF_A_SHARE, "into equal shares of all tiles' trips"
        return halves, tiles, winner.parts, "over several blocks"


def _advised(kernel: Kernel, style: Style, schedule: Schedule) -> Kernel:
    advice: dict[str, object] = {"planned": True}
    if schedule.cluster is None and math.prod(style.cluster) > 1:
        advice["advised_cluster"] = style.whole_cluster
    if schedule.pingpong is None and style.pingpong:
        advice["advised_pingpong"] = True
    return with_attrs(kernel, **advice)


def _estimate(entrant: Entrant, host: Host) -> Estimate:
    constants, style = entrant.candidate[:2]
    words = [f"{name}={value!r}" for name, value in constants.items()]
    words += [f"cluster {'x'.join(map(str, style.whole_cluster))}"] * (math.prod(style.whole_cluster) > 1)
    words += ["ping-pong"] * style.pingpong + ["stream-K"] * style.streams
    cycles, parts = (host.term(each).position for each in (entrant.cycles, entrant.parts))
    return Estimate(
        ", ".join(words), cycles, parts, None if entrant.height is None else host.term(entrant.height).position
    )
