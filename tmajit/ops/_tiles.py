"""Picks a product's tile and schedule without a tuning run, from a model of one SM in clock cycles."""

import math
from functools import lru_cache
from typing import NamedTuple

from tmajit.ir.dtypes import DType
from tmajit.ir.schedule import Schedule

_MACS_PER_CYCLE = 4096  # of 8-bit elements; half as many of 16 bits
_SHARED_BYTES_PER_CYCLE = 128
_L2_BYTES_PER_CYCLE = 52
_L2_LINE = 128
_STEP_CYCLES = 24  # the barriers of one step along K
_STORED_PER_CYCLE = 32  # elements, by two warpgroups
_ACTIVATED_PER_CYCLE = 10
_CLUSTER_CYCLES = 700  # its two barriers
_POWER_SHARE = 0.1  # the card is power-bound, so traffic that is not the bottleneck still slows the clock
_SLAB = 64  # rows of one wgmma

# Rows, columns, and whether two warpgroups take such tiles in turn.
_TILES = [
    *((128, width, False) for width in (256, 192, 160, 128, 96, 64, 32)),
    *((256, width, False) for width in (160, 128, 64)),
    *((64, width, False) for width in (256, 128, 64, 32)),
    (128, 128, True),
    (64, 256, True),
]


class Product(NamedTuple):
    """`batch` products of m x k by k x n, each summed over `taps`."""

    batch: int
    m: int
    n: int
    k: int
    dtype: DType
    pitches: tuple[int, ...]  # of the two operands, in elements
    activation: bool = False
    ragged: bool = False  # m is a mean, and neighbours along it may need different right operands
    taps: int = 1


class Choice(NamedTuple):
    tile: tuple[int, int, int]
    schedule: Schedule


@lru_cache(maxsize=1024)
def choose(product: Product, sms: int, on_hopper: bool, transposed: bool = False) -> Choice:
    """With `transposed`, the kernel's `tiles` run over columns first."""
    itemsize = product.dtype.itemsize
    if itemsize > 2:
        return Choice((64, 64, 32), Schedule())
    depth = max(32, min(128, 1 << (product.k * itemsize - 1).bit_length())) // itemsize
    if not on_hopper:  # the compiler pairs blocks where that is possible
        width = min(128 if itemsize == 1 else 256, max(32, 1 << (product.n - 1).bit_length()))
        return Choice((128, width, depth), Schedule())
    by_tma = all(pitch * itemsize % 16 == 0 for pitch in product.pitches)
    most = 128 * 128 if itemsize == 1 or not by_tma else math.inf  # a second tile, or the operands, need registers too
    clusters = [(1, 1)] if not by_tma else [(1, 1), (1, 2)] if product.ragged else [(1, 1), (2, 1), (1, 2)]
    candidates = [
        (rows, columns, pingpong, cluster)
        for rows, columns, pingpong in _TILES
        for cluster in clusters
        if rows * columns <= most and (most == math.inf or not pingpong)
    ]
    rows, columns, pingpong, cluster = min(candidates, key=lambda each: _cycles(product, sms, depth, *each))
    cluster = cluster[::-1] if transposed else cluster
    schedule = Schedule(cluster=None if cluster == (1, 1) else cluster, pingpong=pingpong or None)
    return Choice((rows, columns, depth), schedule)


def _cycles(
    product: Product, sms: int, depth: int, rows: int, columns: int, pingpong: bool, cluster: tuple[int, int]
) -> float:
    line_bytes = depth * product.dtype.itemsize
    # A row that straddles two cache lines costs both.
    left, right = (1 if pitch * product.dtype.itemsize % _L2_LINE == 0 else 1.7 for pitch in product.pitches)
    fetched = line_bytes * (rows * left / cluster[1] + columns * right / cluster[0])
    read = line_bytes * rows // _SLAB * (_SLAB + columns)
    limits = (
        rows * columns * line_bytes / _MACS_PER_CYCLE,
        read / _SHARED_BYTES_PER_CYCLE,
        fetched / _L2_BYTES_PER_CYCLE,
        line_bytes * (rows + columns) / (1.25 * _L2_BYTES_PER_CYCLE),
    )
    dots = (
        (max(limits) + _POWER_SHARE * (limits[1] + limits[2] / 2) + _STEP_CYCLES)
        * product.taps
        * math.ceil(product.k / depth)
    )
    epilogue = rows * columns * (1 / _STORED_PER_CYCLE + product.activation / _ACTIVATED_PER_CYCLE)
    size = math.prod(cluster)
    down = product.m / rows + 0.5 if product.ragged else math.ceil(product.m / (rows * cluster[0]))
    tiles = product.batch * down * math.ceil(product.n / (columns * cluster[1]))
    waves = math.ceil(tiles / max(1, sms // size))
    total = waves * max(dots, dots / 2 + epilogue) + 2 * epilogue if pingpong else waves * (dots + epilogue)
    return total if size == 1 else total + _CLUSTER_CYCLES
