"""The styles among which the model chooses: those that suit a workload, and that the schedule leaves open."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tmajit.ir.hardware.targets import MAX_CLUSTER, Target
from tmajit.ir.schedule import Schedule
from tmajit.passes.model.capacity import Style, runs_by_warps
from tmajit.passes.model.workload import Workload

_CLUSTERS = ((2, 1), (1, 2), (2, 2), (4, 1))  # along the last two axes
_WIDE_CLUSTERS = ((1, 4), (2, 4))  # they pay only where a loop has nothing but its dot
_MEETINGS = (2, 4, 8)
_GRAINS = (8, 16)

Cluster = tuple[int, ...]


def styles(workload: Workload, schedule: Schedule, target: Target, may_cluster: bool) -> list[Style]:
    """The plainest first."""
    options = _Options(workload, schedule, target, may_cluster)
    return options.asked() or [*options.plain(), *options.streams(), *options.heights(), *options.meetings()]


class _Options(NamedTuple):
    workload: Workload
    schedule: Schedule
    target: Target
    may_cluster: bool

    @property
    def is_free(self) -> bool:
        """The model knows Hopper's tensor cores. Blackwell's blocks are paired wherever they can be."""
        is_tuned = any(dot.on_tensor_cores for dot in self.workload.dots) and self.schedule.plan != "plain"
        return is_tuned and self.target.has_wgmma and not runs_by_warps(self.workload, self.target)

    @property
    def parts(self) -> int | None:
        return 1 if self.workload.divisible is None else self.schedule.split

    @property
    def is_uneven(self) -> bool:
        return any(self.workload.uneven)

    @property
    def is_lean(self) -> bool:
        """Whether TMA moves all tiles, and the loops of dots have no arithmetic."""
        has_arithmetic = any(np.any(region.instructions) for region in self.workload.regions if region.dots)
        moved = (x for region in self.workload.regions for x in region.transfers if region.dots or not x.is_load)
        return not has_arithmetic and all(each.is_aligned for each in moved)

    @property
    def may_meet(self) -> bool:
        return self.may_cluster and not self.schedule.pingpong and self.schedule.block_per_tile is not False

    @property
    def has_free_warps(self) -> bool:
        return self.is_free and len(self.workload.dots) == 1 and not (self.schedule.consumers or self.schedule.warps)

    def clusters(self, most: int = MAX_CLUSTER) -> Iterator[Cluster]:
        """The schedule's own, and those of at most so many blocks along the last two axes that share a load.

        More than two are for a lone dot that shares along both: several dots are not bound by the L2, and where only
        one axis is known to share, the model overrates the traffic.
        """
        workload, rank = self.workload, len(self.workload.tile_steps)
        yield ((1,) * rank + (self.schedule.cluster or ()))[-rank:]
        if not (self.is_free and self.may_cluster and self.schedule.cluster is None):
            return
        streamed = [x for region in workload.regions for x in region.transfers if x.is_load and region.loops]
        axes = [axis for axis in range(rank) if any(each.shared_along[axis] for each in streamed)][-2:]
        most = most if (len(workload.dots), len(axes)) == (1, 2) else min(most, 2)
        for sizes in _CLUSTERS + _WIDE_CLUSTERS * self.is_lean:
            along = dict(zip(axes, sizes, strict=False))
            if math.prod(along.values()) == math.prod(sizes) <= most:
                yield tuple(along.get(axis, 1) for axis in range(rank))

    def together(self) -> list[Cluster]:
        """Those of a stream, which repeats a short cluster's tile even where the plan then has no cluster."""
        return list(self.clusters(2)) if self.may_cluster else [(1,) * len(self.workload.tile_steps)]

    def suits_shares(self, cluster: Cluster) -> bool:
        return math.prod(itertools.compress(cluster, self.workload.uneven)) == 1

    def asked(self) -> list[Style]:
        """A stream or a meeting, if the schedule names one."""
        schedule, parts, rank = self.schedule, self.parts, len(self.workload.tile_steps)
        if parts is None and schedule.stream_k and not self.is_uneven:
            return [Style(each, bool(schedule.pingpong), is_split=True, streams=True) for each in self.together()]
        if self.may_meet and parts and parts > 1 and (schedule.cluster or ())[:-rank] == (parts,):
            return [Style(next(self.clusters()), is_split=True, meeting=parts)]
        return []

    def plain(self) -> Iterator[Style]:
        """Whole loops, and those that are split in all tiles or into shares."""
        schedule, splits = self.schedule, [False, True] if self.parts is None else [self.parts > 1]
        if self.parts is None and self.is_uneven and schedule.stream_k is not None:
            splits = [schedule.stream_k and self.suits_shares(next(self.clusters()))]
        for is_split in splits:
            may_take_turns = self.has_free_warps and schedule.pingpong is None and not is_split
            turns = [False, True] if may_take_turns else [bool(schedule.pingpong)]
            in_shares = is_split and schedule.split is None
            for pingpong, cluster in itertools.product(turns, self.clusters(4 if is_split else MAX_CLUSTER)):
                if not in_shares or self.suits_shares(cluster):
                    yield Style(cluster, pingpong, is_split)

    def streams(self) -> Iterator[Style]:
        """A cut is made for a number of clusters. How many of more than two blocks run at once differs among cards."""
        schedule = self.schedule
        is_open = (
            self.parts is None and schedule.stream_k is None and not (schedule.pingpong or schedule.block_per_tile)
        )
        if is_open and self.is_free and self.workload.is_uniform:
            yield from (Style(cluster, streams=True) for cluster in self.together() if math.prod(cluster) <= 2)

    def heights(self) -> Iterator[Style]:
        """Left to the launcher only if they were left to the compiler, and the loop has nothing but its dot."""
        workload = self.workload
        if workload.row_axis is None or not self.has_free_warps or self.schedule.pingpong or (self.parts or 1) > 1:
            return
        (dot,) = workload.dots
        if self.is_lean and len(np.unique(dot.m)) > 1:
            grains = [grain for grain in _GRAINS if grain % self.target.mma.step_of_columns(dot.dtype) == 0]
            yield from (Style(cluster, grain=grain) for cluster, grain in itertools.product(self.clusters(), grains))

    def meetings(self) -> Iterator[Style]:
        is_open = self.parts is None and self.schedule.cluster is None and not self.is_uneven
        for meeting in _MEETINGS if is_open and self.may_meet and self.is_free else ():
            for cluster in self.clusters(MAX_CLUSTER // meeting):
                yield Style(cluster, is_split=True, meeting=meeting)
