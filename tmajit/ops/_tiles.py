"""Picks a product's tile and schedule without a tuning run, from a model of one SM in clock cycles.

The launcher evaluates it for each call. The rates that are not the hardware's nominal ones are fitted to timings on
an H100.
"""

import math
from typing import NamedTuple, TypeVar

import tmajit as tj
from tmajit.ir.dtypes import DType
from tmajit.language.launch_values import traced_target
from tmajit.ops._views import power_of_2, real

SLAB = 64  # rows of one wgmma

_Count = TypeVar("_Count", bound=tj.Index)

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
_SMS_IN_FOURS = (10, 11)  # a fraction: clusters of four leave over some SMs of each group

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

    batch: tj.Index
    m: tj.Index
    n: tj.Index
    k: tj.Index
    dtype: DType
    pitches: tuple[tj.Index, ...]  # of the two operands, in elements
    activation: bool = False
    ragged: bool = False  # m is a mean, and neighbours along it may need different right operands
    taps: int = 1
    spread: int = 1  # rows of the left operand that the taps read, for each row of the result

    def bytes_of(self, elements: _Count) -> _Count:
        return elements * self.dtype.itemsize


class Candidate(NamedTuple):
    rows: int
    columns: int
    pingpong: bool
    cluster: tuple[int, int]


class Choice(NamedTuple):
    tile: tuple[int, int, int]
    schedule: tj.Schedule


def choose(product: Product) -> Choice:
    bits = product.dtype.bits
    if bits > 16:
        return Choice((64, 64, 32), tj.Schedule())
    depth = power_of_2(product.bytes_of(product.k), 32, 128) * 8 // bits
    if not traced_target().accumulates_in_registers:  # the compiler pairs blocks where that is possible
        return Choice((128, power_of_2(product.n, 32, 128 if bits <= 8 else 256), depth), tj.Schedule())
    line_costs = [1 if product.bytes_of(pitch) % _L2_LINE == 0 else _STRADDLING_COST for pitch in product.pitches]
    candidates, steps = _candidates(product, line_costs), real(_rounded_up(product.k, depth))
    costs = [
        _cycles(product, _step_cycles(product, depth, line_costs, each) * product.taps * steps, each)
        for each in candidates
    ]
    best = candidates[tj.cheapest(costs)]
    # A band of tiles that spans many groups has as many right operands in the L2 at once.
    group = 8 if product.ragged and product.m < 16 * best.rows else None
    schedule = tj.Schedule(
        cluster=None if best.cluster == (1, 1) else best.cluster, pingpong=best.pingpong or None, group=group
    )
    return Choice((best.rows, best.columns, depth), schedule)


def choose_for_few_rows(product: Product) -> Choice | None:
    """A tile lower than a slab. TMA takes longer to fill in missing rows than to load real ones."""
    bits = product.dtype.bits
    is_thin = (product.m <= SLAB // 2) & (product.k >= 512)
    if not traced_target().accumulates_in_registers or bits > 16 or not is_thin or not _goes_by_tma(product):
        return None
    columns = SLAB if product.batch * product.n <= SLAB * tj.num_sms() else 2 * SLAB
    return Choice((power_of_2(product.m, 8, SLAB // 2), columns, 256 * 8 // bits), tj.Schedule())


def _rounded_up(size: tj.Index, step: tj.Index) -> tj.Index:
    """`tj.cdiv` without its care for the end of int64, which would triple the launcher's work."""
    return (size + (step - 1)) // step


def _goes_by_tma(product: Product) -> bool:
    return all(product.bytes_of(pitch) % 16 == 0 for pitch in product.pitches)


def _candidates(product: Product, line_costs: list[float]) -> list[Candidate]:
    by_tma, is_wide = _goes_by_tma(product), bool(product.n > 32)
    # Loads by threads, or the partial sums of 8-bit products, need registers too.
    most = 128 * 128 if not by_tma else 128 * 192 if product.dtype.bits <= 8 else math.inf
    candidates = []
    for rows, columns, pingpong in _TILES:
        if rows * columns > most or (pingpong and most < math.inf) or (columns < 64 and is_wide):
            continue
        clusters = [(1, 1)]
        if by_tma:  # a pair shares the larger operand
            clusters.append((2, 1) if columns > rows and not product.ragged else (1, 2))
        if by_tma and not product.ragged and max(line_costs) > 1:
            clusters.append((2, 2))
        candidates += [Candidate(rows, columns, pingpong, cluster) for cluster in clusters]
    return candidates


def _step_cycles(product: Product, depth: int, line_costs: list[float], candidate: Candidate) -> float:
    rows, columns, _, cluster = candidate
    line_bytes = product.bytes_of(depth)
    left_cost, right_cost = line_costs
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


def _cycles(product: Product, dots: tj.Scalar, candidate: Candidate) -> tj.Scalar:
    """`dots` is the cycles of one tile's steps."""
    rows, columns, pingpong, cluster = candidate
    sms, blocks_per_row = tj.num_sms(), _rounded_up(tj.maximum(product.n, 1), columns)
    if product.taps > 1:
        reread = real(product.bytes_of(rows * product.spread * product.k) * sms) / real(blocks_per_row)
        dots = tj.where(reread > _L2_CAPACITY, dots * _THRASHING_COST, dots)

    size, across = math.prod(cluster), _rounded_up(blocks_per_row, cluster[1])
    at_once = tj.maximum(1, (sms * _SMS_IN_FOURS[0] // _SMS_IN_FOURS[1] if size == 4 else sms) // size)
    if product.ragged:
        tiles = real(product.batch) * (real(product.m) / rows + 0.5) * real(across)
        waves, dots = tj.maximum(1, tiles / real(at_once) + 0.5), dots + _RAGGED_CYCLES
    else:
        waves = real(_rounded_up(product.batch * _rounded_up(product.m, rows * cluster[0]) * across, at_once))
    storing, activating = rows * columns / _STORED_PER_CYCLE, rows * columns * product.activation / _ACTIVATED_PER_CYCLE
    if pingpong:
        total = waves * tj.maximum(dots, (dots + storing) / 2 + activating) + storing + 2 * activating + _TILE_CYCLES
    else:
        exposed = _EXPOSED_SHARE * storing
        total = waves * (dots + exposed + activating + _TILE_CYCLES) + storing - exposed
    return total if size == 1 else total + _CLUSTER_CYCLES
