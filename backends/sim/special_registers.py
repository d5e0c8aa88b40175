"""The read-only registers that tell a thread where it is, and the time."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from .lanes import ALL_BITS, LANE_IDS, WARP_SIZE
from .machine import SMS, Launch, Warp, position
from .memory import RANK_SHIFT, SHARED_START
from .syntax import Variable

Scalar = Callable[[Warp], int | np.ndarray]  # one value for the warp, or one for each lane
Vector = Callable[[Warp], Sequence[int | np.ndarray]]
_SHARED_UNIT = 128  # bytes
_WARPS_PER_SM = 64
_LONGEST_TICK = 1 << 24


def _in_clusters(ctas: tuple[int, ...], warp: Warp) -> list[int]:
    return [count // size for count, size in zip(ctas, warp.launch.cluster_shape, strict=True)]


_VECTORS: dict[str, Vector] = {
    "%tid": lambda warp: position(warp.index * WARP_SIZE + LANE_IDS, warp.launch.block),
    "%ntid": lambda warp: warp.launch.block,
    "%ctaid": lambda warp: warp.cta.id,
    "%nctaid": lambda warp: warp.launch.grid,
    "%clusterid": lambda warp: _in_clusters(warp.cta.id, warp),
    "%nclusterid": lambda warp: _in_clusters(warp.launch.grid, warp),
    "%cluster_ctaid": lambda warp: position(warp.cta.rank, warp.launch.cluster_shape),
    "%cluster_nctaid": lambda warp: warp.launch.cluster_shape,
}


def _component(vector: Vector, axis: int) -> Scalar:
    return lambda warp: vector(warp)[axis]


def _sm(warp: Warp) -> int:
    return (warp.cluster.number * len(warp.cluster.ctas) + warp.cta.rank) % SMS


def _shared_bytes(warp: Warp) -> int:
    return -(-(warp.cta.shared.end - SHARED_START) // _SHARED_UNIT) * _SHARED_UNIT


def _grid_workspace(launch: Launch) -> int:
    """The driver gives a cooperative launch a word for its barrier, and passes the address in %envreg1 and 2."""
    return launch.memory.allocate("the grid's barrier", 8).ctypes.data


SPECIAL_REGISTERS: dict[str, Scalar] = {
    **{
        f"{name}.{letter}": _component(vector, axis)
        for name, vector in _VECTORS.items()
        for axis, letter in enumerate("xyz")
    },
    "%laneid": lambda warp: LANE_IDS,
    "%warpid": lambda warp: warp.index,
    "%nwarpid": lambda warp: _WARPS_PER_SM,
    "%smid": _sm,
    "%nsmid": lambda warp: SMS,
    "%gridid": lambda warp: 1,
    "%envreg1": lambda warp: warp.launch.state(_grid_workspace) >> 32,
    "%envreg2": lambda warp: warp.launch.state(_grid_workspace) % (1 << 32),
    "%cluster_ctarank": lambda warp: warp.cta.rank,
    "%cluster_nctarank": lambda warp: prod(warp.launch.cluster_shape),
    "%is_explicit_cluster": lambda warp: prod(warp.launch.cluster_shape) > 1,
    "%dynamic_smem_size": lambda warp: warp.launch.shared_bytes,
    "%total_smem_size": _shared_bytes,
    "%aggr_smem_size": lambda warp: SHARED_START + _shared_bytes(warp),
    "%reserved_smem_offset_begin": lambda warp: 0,
    "%reserved_smem_offset_end": lambda warp: SHARED_START,
    "%reserved_smem_offset_cap": lambda warp: SHARED_START,
    "%reserved_smem_offset_0": lambda warp: 0,
    "%reserved_smem_offset_1": lambda warp: SHARED_START // 2,  # cooperative groups keep 288 bytes here
    "%lanemask_eq": lambda warp: 1 << LANE_IDS,
    "%lanemask_lt": lambda warp: (1 << LANE_IDS) - 1,
    "%lanemask_le": lambda warp: (2 << LANE_IDS) - 1,
    "%lanemask_gt": lambda warp: ALL_BITS ^ (2 << LANE_IDS) - 1,
    "%lanemask_ge": lambda warp: ALL_BITS ^ (1 << LANE_IDS) - 1,
    "WARP_SZ": lambda warp: WARP_SIZE,
}


# The registers that show the time, and the bit of it that each begins with.
TIMERS = {
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"), 0),
    **dict.fromkeys(("%clock_hi", "%globaltimer_hi"), 32),
}


class Timer:
    """Time only ever advances, and measures nothing. It races ahead while threads do little else than watch it."""

    def __init__(self, launch: Launch) -> None:
        self.timeline = launch.timeline
        self.time = self.last_event = 0
        self.tick = 1

    def read(self) -> int:
        events, self.last_event = self.timeline.now - self.last_event, self.timeline.now
        self.tick = 1 if events else min(2 * self.tick, _LONGEST_TICK)
        self.time += self.tick + events
        return self.time


def _address_of(warp: Warp, variable: Variable) -> int:
    if variable in warp.launch.global_addresses:
        return warp.launch.global_addresses[variable]
    program = warp.launch.program
    if variable in program.kernel.frame:
        return program.kernel.frame[variable]
    offset = program.offsets[variable]
    return warp.cta.rank << RANK_SHIFT | offset if variable.space == "shared" else offset


def preset(warp: Warp) -> None:
    """Gives a new warp the special registers and the addresses of variables that its kernel names."""
    for slot, source, offset, dtype in warp.launch.program.kernel.presets:
        value = SPECIAL_REGISTERS[source](warp) if isinstance(source, str) else _address_of(warp, source)
        warp.registers[slot] = (np.full(WARP_SIZE, offset % (1 << 64), np.uint64).view(np.int64) + value).astype(dtype)
