"""Picks a product's tile and schedule without a tuning run, from a model of one SM in clock cycles.

The rates that are not the hardware's nominal ones are fitted to timings on an H100.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from tmajit.ir.dtypes import DType
from tmajit.ir.hardware.targets import Target
from tmajit.ir.schedule import Schedule

SLAB = 64  # rows of one wgmma

_MACS_PER_CYCLE = 4096  # of 8-bit elements; half as many of 16 bits
_SHARED_BYTES_PER_CYCLE = 128
_L2_BYTES_PER_CYCLE = 43  # that one SM can ask for while all others do
_ARRIVING_BYTES_PER_CYCLE = 60  # into one SM, multicast included
_L2_LINE = 128
_STRADDLING_COST = 1.75  # of a row that lies across two cache lines
_L2_CAPACITY = 25e6  # the half that is near an SM
_THRASHING_COST = 1.1
_POWER_SHARE = 0.04  # the card is power-bound, so traffic that is not the bottleneck still slows the clock
_STEP_CYCLES = 20  # the barriers of one step along K
_TILE_CYCLES = 300  # draining and refilling the tensor cores
_CLUSTER_CYCLES = 150
_RAGGED_CYCLES = 1500  # finding a tile's group, and storing its last rows by threads
_STORED_PER_CYCLE = 14  # elements
_EXPOSED_SHARE = 0.3  # of a store, when another tile follows
_ACTIVATED_PER_CYCLE = 24
_SMS_IN_FOURS = 10 / 11  # clusters of four leave over some SMs of each group

# Rows, columns, and whether two warpgroups take such tiles in turn.
_TILES = [
    *((128, width, False) for width in (256, 192, 160, 128, 96, 64, 32)),
    *((256, width, False) for width in (160, 128, 64)),
    *((64, width, False) for width in (256, 128, 64, 32)),
    (192, 128, False),
    (128, 128, True),
    (256, 64, True),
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
    spread: int = 1  # rows of the left operand that the taps read, for each row of the result

    def bytes_of(self, elements: int) -> int:
        return elements * self.dtype.bits // 8


class Candidate(NamedTuple):
    rows: int
    columns: int
    pingpong: bool
    cluster: tuple[int, int]


class Choice(NamedTuple):
    tile: tuple[int, int, int]
    schedule: Schedule


@lru_cache(maxsize=1024)
def choose(product: Product, sms: int, target: Target) -> Choice:
    bits = product.dtype.bits
    if bits > 16:
        return Choice((64, 64, 32), Schedule())
    depth = max(32, min(128, 1 << (product.bytes_of(product.k) - 1).bit_length())) * 8 // bits
    if not target.accumulates_in_registers:  # the compiler pairs blocks where that is possible
        width = min(128 if bits <= 8 else 256, max(32, 1 << (product.n - 1).bit_length()))
        return Choice((128, width, depth), Schedule())
    best = min(_candidates(product), key=lambda each: _cycles(product, sms, depth, each))
    # A band of tiles that spans many groups has as many right operands in the L2 at once.
    group = 8 if product.ragged and product.m < 16 * best.rows else None
    schedule = Schedule(
        cluster=None if best.cluster == (1, 1) else best.cluster, pingpong=best.pingpong or None, group=group
    )
    return Choice((best.rows, best.columns, depth), schedule)


@lru_cache(maxsize=1024)
def choose_for_few_rows(product: Product, sms: int, target: Target) -> Choice | None:
    """A tile lower than a slab. TMA takes longer to fill in missing rows than to load real ones."""
    bits = product.dtype.bits
    is_thin = product.m <= SLAB // 2 and product.k >= 512
    if not target.accumulates_in_registers or bits > 16 or not is_thin or not _goes_by_tma(product):
        return None
    columns = SLAB if product.batch * product.n <= SLAB * sms else 2 * SLAB
    return Choice((max(8, 1 << (product.m - 1).bit_length()), columns, 256 * 8 // bits), Schedule())


def _goes_by_tma(product: Product) -> bool:
    return all(product.bytes_of(pitch) % 16 == 0 for pitch in product.pitches)


def _candidates(product: Product) -> list[Candidate]:
    by_tma = _goes_by_tma(product)
    # Loads by threads, or the partial sums of 8-bit products, need registers too.
    most = 128 * 128 if not by_tma else 128 * 192 if product.dtype.bits <= 8 else math.inf
    candidates = []
    for rows, columns, pingpong in _TILES:
        if rows * columns > most or (pingpong and most < math.inf) or (columns < 64 and product.n > columns):
            continue
        clusters = [(1, 1)]
        if by_tma:  # a pair shares the larger operand
            clusters.append((2, 1) if columns > rows and not product.ragged else (1, 2))
        if by_tma and not product.ragged and max(_line_costs(product)) > 1:
            clusters.append((2, 2))
        candidates += [Candidate(rows, columns, pingpong, cluster) for cluster in clusters]
    return candidates


def _line_costs(product: Product) -> list[float]:
    return [1 if product.bytes_of(pitch) % _L2_LINE == 0 else _STRADDLING_COST for pitch in product.pitches]


def _step_cycles(product: Product, depth: int, candidate: Candidate) -> float:
    rows, columns, _, cluster = candidate
    line_bytes = product.bytes_of(depth)
    left_cost, right_cost = _line_costs(product)
    left, right = line_bytes * rows * left_cost / cluster[1], line_bytes * columns * right_cost / cluster[0]
    # Neighbouring blocks ask for the same right operand at once, and the L2 merges some of those requests.
    merged = right / 2 if cluster[0] == right_cost == 1 else right
    reading = line_bytes * rows // SLAB * (SLAB + columns) / _SHARED_BYTES_PER_CYCLE
    bottleneck = max(
        rows * columns * line_bytes / _MACS_PER_CYCLE,
        reading,
        (left + merged) / _L2_BYTES_PER_CYCLE,
        line_bytes * (rows + columns) / _ARRIVING_BYTES_PER_CYCLE,
    )
    return bottleneck + _POWER_SHARE * (reading + (left + right) / _L2_BYTES_PER_CYCLE) + _STEP_CYCLES


def _cycles(product: Product, sms: int, depth: int, candidate: Candidate) -> float:
    rows, columns, pingpong, cluster = candidate
    dots = _step_cycles(product, depth, candidate) * product.taps * math.ceil(product.k / depth)
    blocks_per_row = math.ceil(max(product.n, 1) / columns)
    reread = product.bytes_of(rows * product.spread * product.k) * sms / blocks_per_row
    if product.taps > 1 and reread > _L2_CAPACITY:
        dots *= _THRASHING_COST

    size = math.prod(cluster)
    down = product.m / rows + 0.5 if product.ragged else math.ceil(product.m / (rows * cluster[0]))
    tiles = product.batch * down * math.ceil(blocks_per_row / cluster[1])
    waves = tiles / max(1, int(sms * _SMS_IN_FOURS if size == 4 else sms) // size)
    waves = max(1, waves + 0.5) if product.ragged else math.ceil(waves)
    dots += product.ragged * _RAGGED_CYCLES
    storing, activating = rows * columns / _STORED_PER_CYCLE, rows * columns * product.activation / _ACTIVATED_PER_CYCLE
    if pingpong:
        total = waves * max(dots, (dots + storing) / 2 + activating) + storing + 2 * activating + _TILE_CYCLES
    else:
        exposed = _EXPOSED_SHARE * storing
        total = waves * (dots + exposed + activating + _TILE_CYCLES) + storing - exposed
    return total if size == 1 else total + _CLUSTER_CYCLES
