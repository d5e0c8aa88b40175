"""Runs a kernel on the GPU with its waits timed, and reads back what each role did."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tmajit.ir.hardware.targets import MAX_THREADS, Target
from tmajit.ir.layouts import WARP
from tmajit.passes.lower.timeline import RECORDS
from tmajit.runtime.arguments.call import Call
from tmajit.runtime.arrays.device_array import DeviceArray, to_device
from tmajit.runtime.kernel import Kernel
from tmajit.runtime.launch.dispatch import RunTimeValue
from tmajit.runtime.launch.executable import Executable

Site = tuple[str, str | None, int | None]


class Wait(NamedTuple):
    what: str
    line: int | None
    begin: int  # in cycles, from the first record of the block
    end: int


@dataclass
class Lane:
    """One warpgroup of a role. It works whenever it does not wait."""

    name: str
    begin: int
    end: int
    waits: list[Wait] = field(default_factory=list)
    truncated: bool = False  # it made more records than there is room for


class _Profiled(Kernel):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel.fn)
        self.timelines: list[tuple[str, DeviceArray, tuple[Site, ...]]] = []  # each launch's name, records and sites
        self._compiled: Executable | None = None

    def _executable(self, call: Call, target: Target) -> Executable:
        """The buffers' addresses are in the code, so these programs bypass the cache."""
        if self._compiled is None:
            variant, programs = self._variant(call), []
            for job in variant.jobs(target, call.schedule):
                records = to_device(np.zeros((MAX_THREADS // WARP, RECORDS, 4), np.uint32))
                compilation = job.compile(timeline=records.address)
                self.timelines.append((job.kernel.name, records, compilation.stages["timeline"].attrs["sites"]))
                programs.append(compilation.program)
            self._compiled = variant.adopt(target, call.schedule, programs)
        return self._compiled


def profile(kernel: Kernel, *args: RunTimeValue, **options: Any) -> list[Lane]:
    """Runs the kernel twice on GPU arrays, and returns the lanes of the first block of each launch of the second run.

    Each launch counts its cycles from its own start.
    """
    profiled = _Profiled(kernel)
    for _ in range(2):
        profiled(*args, **options)
    lanes = []
    for number, (name, records, sites) in enumerate(profiled.timelines, 1):
        for lane in lanes_of(records.to_host(), sites):
            lanes.append(lane if len(profiled.timelines) == 1 else replace(lane, name=f"{number}. {name}: {lane.name}"))
    return lanes


def lanes_of(records: np.ndarray, sites: tuple[Site, ...]) -> list[Lane]:
    used = [(warp, rows[rows[:, 0] != 0].astype(np.int64)) for warp, rows in enumerate(records) if rows[0, 0]]
    if not used:
        return []
    for _, rows in used:  # the 32-bit clock may wrap
        rows[:, 1:3] = (rows[:, 1:3] - int(records[used[0][0], 0, 1]) + 2**31) % 2**32
    origin = min(rows[0, 1] for _, rows in used)
    lanes = []
    for warp, rows in used:
        name = f"{sites[rows[0, 0] - 1][0]} (warp {warp})"
        lane = Lane(name, int(rows[0, 1] - origin), int(rows[-1, 2] - origin), truncated=len(rows) == RECORDS)
        for site, begin, end, _ in rows.tolist():
            _, what, line = sites[site - 1]
            if what is not None:
                lane.waits.append(Wait(what, line, begin - int(origin), end - int(origin)))
        lanes.append(lane)
    return lanes
