"""The choices that a caller may take from the compiler."""

import math
from dataclasses import dataclass

from tmajit.ir.errors import ArgumentError
from tmajit.ir.hardware.targets import MAX_CLUSTER

MOST_PARTS = 1024

_RANGES = {"stages": (1, 64), "consumers": (1, 4), "warps": (1, 32), "group": (1, 1024), "split": (1, MOST_PARTS)}


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Overrides the compiler's choices, field by field. A field left at None stays with the compiler."""

    plan: str | None = None  # "plain": one role, thread copies; "tuned": a TMA producer and consumers
    stages: int | None = None  # slots in the innermost rings
    consumers: int | None = None  # warpgroups that compute
    warps: int | None = None  # warps of a kernel with one role
    cluster: tuple[int, ...] | None = None  # blocks along the last axes of `tiles`
    pingpong: bool | None = None  # consumers take whole tiles in turn
    group: int | None = None  # rows of tiles that are walked together, for the L2's sake
    split: int | None = None  # parts of a fold or a loop of sums, which run on different blocks
    stream_k: bool | None = None  # the trips of a last wave of tiles go to all blocks; not beside `split`
    block_per_tile: bool | None = None  # the GPU hands each tile to the next SM that is free
    strict: bool = False  # a fallback from the fast path is an error

    def __post_init__(self) -> None:
        if self.plan not in (None, "plain", "tuned"):
            raise ArgumentError(f"Schedule.plan is 'plain' or 'tuned', got {self.plan!r}", fix="choose one of them")
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not least <= value <= most):
                raise ArgumentError(
                    f"Schedule.{name} is an int from {least} to {most}, got {value!r}",
                    fix="choose one in that range, or leave it to the compiler",
                )
        for name in ("pingpong", "stream_k", "block_per_tile", "strict"):
            if not isinstance(getattr(self, name), bool | None):
                raise ArgumentError(f"Schedule.{name} is a bool, got {getattr(self, name)!r}", fix="pass True or False")
        if self.cluster is not None:
            object.__setattr__(self, "cluster", _checked_cluster(self.cluster))


def _checked_cluster(cluster: object) -> tuple[int, ...]:
    sizes = tuple(cluster) if isinstance(cluster, tuple | list) else (cluster,)
    if not all(type(size) is int and size in (1, 2, 4, 8) for size in sizes) or math.prod(sizes) > MAX_CLUSTER:
        raise ArgumentError(
            f"Schedule.cluster holds powers of two with a product of at most {MAX_CLUSTER}, got {cluster!r}",
            fix="use for example (2, 1) or (2, 2)",
        )
    return sizes
