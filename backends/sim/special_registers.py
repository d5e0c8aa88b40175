"""The read-only registers that tell a thread where it is."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import TYPE_CHECKING, Any

from .lanes import ALL_BITS, LANE_IDS, WARP_SIZE

if TYPE_CHECKING:
    from .machine import Warp


def position(index: Any, shape: tuple[int, int, int]) -> tuple[Any, Any, Any]:
    """The x, y and z of a linear index, or of an array of them."""
    return index % shape[0], index // shape[0] % shape[1], index // (shape[0] * shape[1])


def _in_clusters(ctas: tuple[int, ...], warp: Warp) -> list[int]:
    return [count // size for count, size in zip(ctas, warp.launch.cluster_shape, strict=True)]


_VECTORS: dict[str, Callable[[Warp], Any]] = {
    "%tid": lambda warp: position(warp.index * WARP_SIZE + LANE_IDS, warp.launch.block),
    "%ntid": lambda warp: warp.launch.block,
    "%ctaid": lambda warp: warp.cta.id,
    "%nctaid": lambda warp: warp.launch.grid,
    "%clusterid": lambda warp: _in_clusters(warp.cta.id, warp),
    "%nclusterid": lambda warp: _in_clusters(warp.launch.grid, warp),
    "%cluster_ctaid": lambda warp: position(warp.cta.rank, warp.launch.cluster_shape),
    "%cluster_nctaid": lambda warp: warp.launch.cluster_shape,
}


def _component(vector: Callable[[Warp], Any], axis: int) -> Callable[[Warp], Any]:
    return lambda warp: vector(warp)[axis]


SPECIAL_REGISTERS: dict[str, Callable[[Warp], Any]] = {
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
