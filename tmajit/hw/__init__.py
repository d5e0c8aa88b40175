"""The explicit level: roles, shared and tensor memory, barriers, TMA and tensor cores, scheduled by hand.

These calls mix with tile arithmetic. Nothing falls back: a request that breaks a hardware rule raises an error.
"""

from tmajit.hw.barriers import Barrier, Channel, barrier, channel
from tmajit.hw.block_scales import TMemScales, tcgen05_cp
from tmajit.hw.buffers import SharedTile, Slots, shared
from tmajit.hw.copies import (
    tma_commit,
    tma_gather4,
    tma_gather4_tile,
    tma_load,
    tma_load_im2col,
    tma_prefetch,
    tma_reduce,
    tma_scatter4,
    tma_store,
    tma_wait,
)
from tmajit.hw.maps import (
    Gather4Map,
    Im2colMap,
    TensorMap,
    tensor_map,
    tensor_map_gather4,
    tensor_map_im2col,
)
from tmajit.hw.structure import (
    asm,
    block_count,
    block_index,
    cluster_rank,
    elected,
    fence_proxy,
    grid,
    resident_blocks,
    role,
    sync,
    thread_index,
    warp_index,
)
from tmajit.hw.tcgen05 import tcgen05_commit, tcgen05_fence, tcgen05_mma
from tmajit.hw.thread_copies import cp_async, cp_async_commit, cp_async_wait
from tmajit.hw.tmem import TMemTile, tmem_allocate, tmem_release, tmem_wait_load, tmem_wait_store
from tmajit.hw.warp_mma import mma_sync
from tmajit.hw.warpgroup_mma import wgmma, wgmma_wait

__all__ = [
    "Barrier",
    "Channel",
    "Gather4Map",
    "Im2colMap",
    "SharedTile",
    "Slots",
    "TMemScales",
    "TMemTile",
    "TensorMap",
    "asm",
    "barrier",
    "block_count",
    "block_index",
    "channel",
    "cluster_rank",
    "cp_async",
    "cp_async_commit",
    "cp_async_wait",
    "elected",
    "fence_proxy",
    "grid",
    "mma_sync",
    "resident_blocks",
    "role",
    "shared",
    "sync",
    "tcgen05_commit",
    "tcgen05_cp",
    "tcgen05_fence",
    "tcgen05_mma",
    "tensor_map",
    "tensor_map_gather4",
    "tensor_map_im2col",
    "thread_index",
    "tma_commit",
    "tma_gather4",
    "tma_gather4_tile",
    "tma_load",
    "tma_load_im2col",
    "tma_prefetch",
    "tma_reduce",
    "tma_scatter4",
    "tma_store",
    "tma_wait",
    "tmem_allocate",
    "tmem_release",
    "tmem_wait_load",
    "tmem_wait_store",
    "warp_index",
    "wgmma",
    "wgmma_wait",
]
