"""The read-only registers that tell a thread where it is."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from .lanes import ALL_BITS, LANE_IDS, WARP_SIZE
from .machine import Warp, position
from .memory import RANK_SHIFT
from .syntax import Variable

Scalar = Callable[[Warp], int | np.ndarray]  # one value for the warp, or one for each lane
Vector = Callable[[Warp], Sequence[int | np.ndarray]]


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


SPECIAL_REGISTERS: dict[str, Scalar] = {
    **{
        f"{name}.{letter}": _component(vector, axis)
        for name, vector in _VECTORS.items()
        for axis, letter in enumerate("xyz")
    },
    "%laneid": lambda warp: LANE_IDS,
    "%warpid": lambda warp: warp.index,
    "%cluster_ctarank": lambda warp: warp.cta.rank,
    "%cluster_nctarank": lambda warp: prod(warp.launch.cluster_shape),
    "%is_explicit_cluster": lambda warp: prod(warp.launch.cluster_shape) > 1,
    "%dynamic_smem_size": lambda warp: warp.launch.shared_bytes,
    "%lanemask_eq": lambda warp: 1 << LANE_IDS,
    "%lanemask_lt": lambda warp: (1 << LANE_IDS) - 1,
    "%lanemask_le": lambda warp: (2 << LANE_IDS) - 1,
    "%lanemask_gt": lambda warp: ALL_BITS ^ (2 << LANE_IDS) - 1,
    "%lanemask_ge": lambda warp: ALL_BITS ^ (1 << LANE_IDS) - 1,
    "WARP_SZ": lambda warp: WARP_SIZE,
}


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
