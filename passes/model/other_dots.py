"""The cycles of dots that neither wgmma nor tcgen05 take. These are counts of instructions and bytes, and no fit."""

import numpy as np

from tmajit.ir.dtypes import bfloat16, float32
from tmajit.ir.hardware import costs
from tmajit.ir.hardware.atoms import Atom
from tmajit.ir.hardware.targets import Target
from tmajit.ir.layouts import WARP, WARPGROUP
from tmajit.passes.analysis.recasts import PRODUCTS, suits_pieces, suits_tiling
from tmajit.passes.model.capacity import bytes_of
from tmajit.passes.model.workload import Amount, Dot, Region

_FMA_PER_CYCLE = 32  # of a small dot
_WARPS = 8
_IN_FOUR_WARPS, _MOST_ROWS = 200, 32  # registers of a thread, and rows of a warp
_IN_STEP = 1.25  # the warps of one block reach their arithmetic together, and those of two blocks do not
_LANES = costs.SCHEDULERS * WARP
_TO_CUT = 9  # instructions for each element of an operand
_WAITING = 300  # cycles of barriers and latencies around a dot of pieces
_STARTING = 2 * costs.BARRIER_LATENCY + costs.SHARED_LATENCY  # all warps meet, and then all read at once
_READ = 8  # cycles of multiply-adds for each element of a tiled dot's operands


def by_warps(dot: Dot, atom: Atom, region: Region, target: Target) -> Amount:
    """Each warp reads its rows and its columns. They lie in a square at best, or down the rows if dots feed others."""
    least = atom.rows * atom.column_step * _WARPS / 2
    area = np.maximum(np.maximum(dot.m, atom.column_step) * np.maximum(dot.n, atom.column_step), least)
    computing = area * dot.k * dot.dtype.bits / atom.bits_per_cycle
    elements = np.maximum(2 * np.sqrt(area * _WARPS), dot.m + dot.n) * dot.k
    together: Amount = 1
    if len(region.dots) > 1:
        loaded = sum(bytes_of(each) for each in region.transfers if each.is_load)
        are_four = (region.words <= _IN_FOUR_WARPS * WARPGROUP) & (2 * loaded <= target.shared_bytes_of_two)
        are_four &= (dot.m <= _MOST_ROWS * _WARPS / 2) & (not target.has_tma)
        warps, together = np.where(are_four, _WARPS / 2, _WARPS), np.where(are_four, 1, _IN_STEP)
        elements = np.maximum(elements / 2, np.minimum(warps, dot.m / atom.rows) * dot.n * dot.k)
    reading = elements * dot.dtype.itemsize / costs.SHARED_BYTES_PER_CYCLE
    return (np.maximum(computing, reading) + np.minimum(computing, reading) / 4 + _STARTING) * together


def without_own_atom(dot: Dot, target: Target) -> Amount:
    products, elements = dot.m * dot.n * dot.k, (dot.m + dot.n) * dot.k
    if dot.dtype is not float32:
        return products / _FMA_PER_CYCLE
    tiled = (products + _READ * elements) / target.fmas_per_cycle
    by_fma = np.where(suits_tiling(dot.m, dot.n), tiled, products / _FMA_PER_CYCLE)
    multiplying = len(PRODUCTS) * products * bfloat16.bits / target.mma.bits_per_cycle
    in_pieces = multiplying + (_TO_CUT * elements + dot.m * dot.n) / _LANES + _WAITING
    return np.where(suits_pieces(dot.m, dot.n, dot.k) & dot.in_pieces, in_pieces, by_fma)
