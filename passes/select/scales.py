"""How the scales of a block-scaled dot lie in shared memory, and their copies from there to tensor memory."""

import itertools

from tmajit.ir.builder import Builder
from tmajit.ir.core import Op, Value
from tmajit.ir.hardware.tensor_memory import LANES, scale_offset
from tmajit.ir.layouts import SCALES_PER_WORD, dense, interleaved
from tmajit.ir.types import Shared
from tmajit.passes.analysis.structure import Structure


def dots_scaled_by(tile: Value, structure: Structure) -> list[Op]:
    """The tile's users, if they all are dots that take it only as scales."""
    users = list(dict.fromkeys(structure.users[tile]))
    return users if all(user.get("block_scaled") and tile not in user.operands[:3] for user in users) else []


def scale_buffer(tile: Value, dot: Op) -> Shared:
    """Warps read their own scales, and tcgen05.cp takes them in an order of its own."""
    return Shared(tile.shape, tile.dtype, dense(tile.shape, 1) if dot.get("by_warps") else interleaved(tile.shape))


def copy_scales(b: Builder, addresses: list[Value], buffers: list[Value], side: str | None = None) -> None:
    """By the thread that issues the MMAs, which then run after these copies."""
    for address, buffer in zip(addresses, buffers, strict=True):
        rows, count = buffer.shape
        for corner in itertools.product(range(0, rows, LANES), range(0, count, SCALES_PER_WORD)):
            block = b.value("advance", [buffer, buffer.shared.layout.linear(corner, buffer.shape, 1)], buffer.type)
            b.op("tcgen05_cp", [b.add(address, scale_offset(corner, rows)), block], side=side)
