"""One module for each family of instructions. Importing them registers their decoders."""

from . import (
    atomics,
    barriers,
    bulk_copies,
    calls,
    collectives,
    control,
    conversions,
    floating,
    integer,
    loads,
    mbarriers,
    tcgen05,
    tensor_memory,
    thread_copies,
    warp_mma,
    wgmma,
)

__all__ = [
    "atomics",
    "barriers",
    "bulk_copies",
    "calls",
    "collectives",
    "control",
    "conversions",
    "floating",
    "integer",
    "loads",
    "mbarriers",
    "tcgen05",
    "tensor_memory",
    "thread_copies",
    "warp_mma",
    "wgmma",
]
