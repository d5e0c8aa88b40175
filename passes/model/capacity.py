"""What an SM holds of a workload."""

import math
from collections.abc import Iterable
from functools import reduce
from itertools import compress
from typing import NamedTuple

import numpy as np

from tmajit.ir.dtypes import float32
from tmajit.ir.hardware.atoms import LEAST_ROWS, MOST_WIDTHS
from tmajit.ir.hardware.targets import TMA_ALIGN, Target
from tmajit.ir.layouts import SWIZZLE_ROWS, WARPGROUP
from tmajit.passes.model.sizes import L2_LINE
from tmajit.passes.model.workload import Amount, Dot, Region, Transfer, Workload

_MOST_STAGES = 8
_STAGING_BYTES, _BESIDE_STATE_BYTES = 16384, 65536
_ELEMENTS_PER_SM = 32768  # of the largest tile of each block, that an SM holds at once without tensor cores
_MOST_BLOCKS = 16
_USUAL_ROW_BITS, _ENOUGH_STAGES = 1024, 5  # a longer step along K must leave this many
_LEAST_IN_TURNS = 64 * 128  # elements of a tile, for ping-pong
_FMA_SIDES, _MOST_FMA_DEPTH = (16, 64), 32  # a dot without tensor cores is unrolled
_LEAST_WIDTHS, _IN_ALL_WIDTHS = 4, 2**17  # each is a copy of the loop, whose time to compile grows with its elements
_FLOAT32_SIDES = (16, 64, 128)
# Registers of a thread, for tiles.
_BY_WARPS = {True: 128, False: 176}  # by whether there is only a sum
_IN_THREE_WARPGROUPS, _IN_ONE_SUM, _IN_SEVERAL, _IN_A_TEAM, _BESIDE_LOADS = 136, 160, 194, 128, 64


class Style(NamedTuple):
    """What a schedule adds to a choice of constants."""

    cluster: tuple[int, ...]  # along each axis of `tiles`
    pingpong: bool = False
    is_split: bool = False
    meeting: int = 1  # the parts of a split, if they meet in a cluster, which then has that many times the blocks
    streams: bool = False  # only the last wave of tiles is cut; unless `is_split`, just at sizes where that is quicker
    grain: int = 0  # of the heights that the launcher may give the tiles, if it may

    @property
    def whole_cluster(self) -> tuple[int, ...]:
        return (self.meeting, *self.cluster) if self.meeting > 1 else self.cluster


def is_swapped(dot: Dot, style: Style) -> Amount:
    """Whether it is computed as its transpose: its rows fill no whole instructions, or the launcher sets them."""
    return (np.rint(dot.m) % LEAST_ROWS > 0) | (style.grain > 0)


def least_height(dot: Dot, style: Style) -> Amount:
    count = np.clip(_IN_ALL_WIDTHS // (np.rint(dot.m) * np.rint(dot.n)), _LEAST_WIDTHS, MOST_WIDTHS)
    return np.maximum(dot.m - (count - 1) * style.grain, style.grain)


def bytes_of(transfer: Transfer) -> Amount:
    return transfer.rows * (transfer.row_bytes + TMA_ALIGN * transfer.is_skewed)


def sharers_of(transfer: Transfer, style: Style) -> int:
    return math.prod(compress(style.cluster, transfer.shared_along))


def _divides(transfer: Transfer, sharers: int) -> Amount:
    """Whether each block of a cluster can load a part: whole swizzles of rows, or whole panels."""
    rows, row_bytes = np.rint(transfer.rows), np.rint(transfer.row_bytes)
    return sharers == 1 or (rows % (SWIZZLE_ROWS * sharers) == 0) | (row_bytes % (L2_LINE * sharers) == 0)


def stages_of(workload: Workload, region: Region, target: Target) -> Amount:
    """How many trips' loads fit. Beside several dots, what is loaded outside their loop is taken to stay."""
    outer = [other for other in workload.regions if len(other.loops) < len(region.loops) and len(workload.dots) > 1]
    kept = sum(bytes_of(each) for other in outer for each in other.transfers if each.is_load)
    slot = np.maximum(sum(bytes_of(each) for each in region.transfers if each.is_load), 1)
    staging = _STAGING_BYTES * (target.has_tma or len(workload.dots) > 1)  # for a store, or between dots
    return np.minimum((target.shared_bytes - staging - kept) // slot, _MOST_STAGES)


def runs_by_warps(workload: Workload, target: Target) -> bool:
    atoms = [target.atom_for(dot.dtype) for dot in workload.dots if dot.on_tensor_cores]
    return any(atom and atom.scope == "warp" for atom in atoms)


def resident_blocks(workload: Workload) -> Amount:
    if any(dot.on_tensor_cores for dot in workload.dots):
        return 1.0
    largest = reduce(np.maximum, (region.largest for region in workload.regions))
    return np.clip(_ELEMENTS_PER_SM // largest, 1, 2 if workload.dots else _MOST_BLOCKS)


def fits(workload: Workload, style: Style, target: Target) -> Amount:
    """Whether the registers and shared memory hold a candidate, and the tensor cores take it without padding."""
    most = 2 * _ELEMENTS_PER_SM if workload.dots else _ELEMENTS_PER_SM
    with_dots = (_dots_fit(workload, region, style, target) for region in workload.regions if region.dots)
    return _all([*(region.largest <= most for region in workload.regions), *with_dots])


def can_meet(workload: Workload, style: Style, target: Target) -> Amount:
    """Whether the state divides into a band for each part that meets, and fits where the rings were."""
    has_room = workload.state_bytes <= target.shared_bytes - _BESIDE_STATE_BYTES
    return style.meeting == 1 or (np.rint(workload.state_rows) % style.meeting == 0) & has_room


def _dots_fit(workload: Workload, region: Region, style: Style, target: Target) -> Amount:
    dots = region.dots
    if len(dots) == 1 and dots[0].dtype is float32 and not dots[0].on_tensor_cores:
        m, n, k, *_ = dots[0]
        has_room = stages_of(workload, region, target) >= 2
        return _all([np.isin(m, _FLOAT32_SIDES), np.isin(n, _FLOAT32_SIDES), k <= _MOST_FMA_DEPTH, has_room])
    if not all(dot.on_tensor_cores for dot in dots):
        sides = (side for dot in dots for side in (dot.m, dot.n))
        return _all([*(np.isin(side, _FMA_SIDES) for side in sides), *(dot.k <= _MOST_FMA_DEPTH for dot in dots)])
    sides = (np.where(is_swapped(dot, style), dot.n, dot.m) for dot in dots)
    rows = np.max(np.broadcast_arrays(*sides), axis=0)
    is_lean = len(dots) == 1 and not np.any(region.instructions)
    words: Amount = np.where(
        rows == 3 * LEAST_ROWS, 3 * _IN_THREE_WARPGROUPS, 2 * (_IN_ONE_SUM if is_lean else _IN_SEVERAL)
    )
    if style.pingpong or not all(each.is_aligned or each.is_skewed for each in region.transfers):
        words = _IN_A_TEAM if style.pingpong else 2 * _BESIDE_LOADS
    stages, least_stages = stages_of(workload, region, target), 3 if is_lean else 2
    if runs_by_warps(workload, target):  # fragments take registers too, and the rings of several dots take turns
        words, least_stages = np.minimum(words, 2 * _BY_WARPS[is_lean]), least_stages if len(dots) == 1 else 1
    conditions = [region.words <= words * WARPGROUP, stages >= least_stages]
    conditions += [(dot.m % LEAST_ROWS == 0) | (dot.n % LEAST_ROWS == 0) for dot in dots]
    if runs_by_warps(workload, target) and len(dots) > 1:  # or else a result reaches the next dot through memory
        conditions.append(rows != 3 * LEAST_ROWS)
    if is_lean and not any(dots[0].skewed):
        conditions += [(dot.k * dot.dtype.bits <= _USUAL_ROW_BITS) | (stages >= _ENOUGH_STAGES) for dot in dots]
    conditions += [_divides(each, sharers_of(each, style)) for each in region.transfers if each.is_load]
    if style.grain:
        conditions += [(dot.n % LEAST_ROWS == 0) & (dot.m % style.grain == 0) & (dot.m > style.grain) for dot in dots]
    if style.pingpong:
        conditions += [(dot.m % LEAST_ROWS == 0) & (dot.m * dot.n >= _LEAST_IN_TURNS) for dot in dots]
    if not target.accumulates_in_registers:  # half of tensor memory is for the next tile
        conditions += [(dot.m <= 2 * LEAST_ROWS) & (region.words <= 2 * LEAST_ROWS * 320) for dot in dots]
    return _all(conditions)


def _all(conditions: Iterable[Amount]) -> Amount:
    return reduce(np.logical_and, conditions, np.True_)
