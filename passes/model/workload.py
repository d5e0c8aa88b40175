"""What one tile of a kernel asks of the machine.

Every float in a workload follows the kernel's constants, so that a few traces tell its value for all their choices.
It may then be an array, with an element for each choice.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.dtypes import DType, bool_, float8_e4m3fn, float16, int64
from tmajit.ir.hardware import costs
from tmajit.ir.hardware.targets import TMA_ALIGN, TMA_MAX_RANK, Target
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.access import TILE_ACCESSES, Access
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.analysis.recasts import stand_in
from tmajit.passes.analysis.structure import Structure, carried, controls
from tmajit.passes.analysis.views import view_of
from tmajit.passes.choices import uses_tensor_cores
from tmajit.passes.plan.skew_loads import skewed_loads
from tmajit.passes.split.bands import cuts_of, rows_of
from tmajit.passes.split.heights import Rows, independent_rows
from tmajit.passes.split.loops import Divisible

Amount = Any  # a float, or an array of them


class Dot(NamedTuple):
    m: Amount
    n: Amount
    k: Amount
    dtype: DType
    on_tensor_cores: bool
    in_pieces: bool = False  # if it is large enough, the tensor cores compute it from bfloat16 pieces
    repeats: bool = False  # it is like another trip of an earlier dot, whose registers it can take
    skewed: tuple[bool, ...] = (False, False)  # of each operand, whether threads must shift its rows


class Transfer(NamedTuple):
    """A load or a store."""

    rows: Amount
    row_bytes: Amount
    is_load: bool
    is_aligned: bool  # its rows start on 16 bytes
    is_im2col: bool
    shared_along: tuple[bool, ...]  # for each axis of `tiles`, whether TMA can bring it to neighbours at once
    is_skewed: bool = False  # TMA brings its unaligned rows as they lie


class Region(NamedTuple):
    """All that lies in one nest of loops, but in no deeper one."""

    loops: tuple[int, ...]
    dots: tuple[Dot, ...]
    transfers: tuple[Transfer, ...]
    instructions: Amount  # over all elements
    special: Amount
    words: Amount  # of 32 bits, that its loop carries or its dots make
    largest: Amount  # elements of a tile


class Workload(NamedTuple):
    tile_steps: tuple[Amount, ...]
    loop_steps: tuple[Amount, ...]
    regions: tuple[Region, ...]  # the first lies in no loop
    divisible: int | None  # the loop that may be split
    state_bytes: Amount
    state_rows: Amount  # among which its epilogue may be cut into bands; 1 if it may not
    uneven: tuple[bool, ...]  # the axes of `tiles` along which memory sets that loop's length
    is_uniform: bool  # that length is the same in all tiles
    row_axis: int | None  # of `tiles`, along which the launcher may set a lower height

    @property
    def dots(self) -> list[Dot]:
        return [dot for region in self.regions for dot in region.dots]

    @property
    def transfers(self) -> list[Transfer]:
        return [transfer for region in self.regions for transfer in region.transfers]

    def lowered(self, height: Amount) -> "Workload":
        """With tiles of that height. Only the dot and its loads shrink."""
        axis, steps = self.row_axis, list(self.tile_steps)
        assert axis is not None
        steps[axis] = height

        def low(region: Region) -> Region:
            transfers = (x if x.shared_along[axis] else x._replace(rows=height) for x in region.transfers)
            return region._replace(
                dots=tuple(dot._replace(m=height) for dot in region.dots), transfers=tuple(transfers)
            )

        return self._replace(tile_steps=tuple(steps), regions=tuple(low(x) if x.dots else x for x in self.regions))


class Survey:
    """A kernel's workload, with the ops that its loops and transfers stand for."""

    def __init__(self, kernel: Kernel, target: Target, divisible: Divisible | None) -> None:
        self.target, self.structure, self.facts = target, Structure(kernel), Facts(kernel)
        self.skewed = skewed_loads(kernel, target)
        (self.tiles,) = kernel.find("tiles")
        nests: dict[tuple[Op, ...], list[Op]] = defaultdict(list, {(): []})
        for op in self.tiles.blocks[0].walk():
            nest = tuple(reversed(self.structure.loops_around(op)[:-1]))
            if any(value.is_tile for value in (*op.operands, *op.results)) and not any(x.get("combines") for x in nest):
                nests[nest].append(op)
        self.loops = list(dict.fromkeys(loop for nest in nests for loop in nest))
        self.accesses = [Access.of(op) for ops in nests.values() for op in ops if _is_transfer(op)]
        state, self.rows = divisible.loop.results if divisible else [], self.rows_that_pay(kernel)
        self.workload = Workload(
            tile_steps=tuple(map(float, self.tiles["steps"])),
            loop_steps=tuple(float(step_of(loop)) for loop in self.loops),
            regions=tuple(self.region(nest, ops) for nest, ops in nests.items()),
            divisible=self.loops.index(divisible.loop) if divisible and divisible.loop in self.loops else None,
            state_bytes=sum((_size(value) * value.dtype.itemsize for value in state), 0.0),
            state_rows=float(rows_of(cuts_of(divisible, self.structure) if divisible else None)),
            uneven=divisible.uneven if divisible else (),
            is_uniform=bool(divisible and divisible.is_uniform),
            row_axis=self.rows.axis if self.rows else None,
        )

    def rows_that_pay(self, kernel: Kernel) -> Rows | None:
        """Where lower tiles take less time: the rows are those of a lone dot, and of what TMA moves."""
        dots = kernel.find("dot")
        rows = (
            independent_rows(kernel, self.structure, self.facts) if len(dots) == 1 and self.target.has_wgmma else None
        )
        if rows is None or rows.lines.made_by("dot") != {dots[0]: 0} or not dots[0].operands[0].made_by("load"):
            return None
        moved = [(Access.of(op), at) for op, at in rows.accesses.items() if op.results in ([], dots[0].operands[:1])]
        is_by_tma = (self.transfer(x).is_aligned and x.minor != at and len(x.at) < TMA_MAX_RANK for x, at in moved)
        return rows if all(is_by_tma) else None

    def region(self, nest: tuple[Op, ...], ops: list[Op]) -> Region:
        dots = [op for op in ops if op.name == "dot"]
        computed = [
            (op, max(map(_size, (*op.operands, *op.results)))) for op in ops if _computes(op) and op.results[0].is_tile
        ]
        held = {arg for loop in nest[-1:] for _, (arg, _) in carried(loop)} | {dot.result for dot in dots}
        repeats = self.added_at_once(dots)[1:]
        followed = {dot.operands[2] for dot in dots} | {x for dot in dots for x in _scaled_sources(dot.operands[2])}
        followed.update(repeats)
        operands = [x for dot in dots for x in dot.operands[:2] if x.made_by("cast") or self.is_skewed(x)]
        return Region(
            loops=tuple(map(self.loops.index, nest)),
            dots=tuple(self.dot(op)._replace(repeats=op.result in repeats) for op in dots),
            transfers=tuple(self.transfer(Access.of(op)) for op in ops if _is_transfer(op)),
            instructions=sum((costs.instructions(op.name)[0] * size for op, size in computed), 0.0),
            special=sum((costs.instructions(op.name)[1] * size for op, size in computed), 0.0),
            words=sum((_size(x) * x.dtype.bits / 32 for x in (*(held - followed), *operands) if x.is_tile), 0.0),
            largest=max((_size(x) for op in ops for x in (*op.operands, *op.results)), default=1.0),
        )

    def added_at_once(self, dots: list[Op]) -> list[Value]:
        """A loop's products that start from zero and that no dot needs."""
        needed = self.structure.slice(values=[x for dot in dots for x in dot.operands]).values
        products = [dot.result for dot in dots if dot.operands[2].constant == 0 and dot.result not in needed]
        return products if dots and self.structure.loops_around(dots[0])[1:] else []

    def is_skewed(self, operand: Value) -> bool:
        return view_of(operand).source.op in self.skewed

    def dot(self, op: Op) -> Dot:
        (m, k), n = op.operands[0].shape, op.result.shape[1]
        dtype, other = op.operands[0].dtype, stand_in(op, self.target)
        if op.get("block_scaled"):  # its K counts bytes, which take as long as float8's
            return Dot(float(m), float(n), float(k), float8_e4m3fn, True)
        if other is float16:
            return Dot(float(m), float(n), float(k), other, True)
        skewed = tuple(map(self.is_skewed, op.operands[:2]))
        return Dot(
            float(m), float(n), float(k), dtype, uses_tensor_cores(op, self.target), other is not None, skewed=skewed
        )

    def transfer(self, access: Access) -> Transfer:
        op, minor, itemsize, origins = access.op, access.minor, access.dtype.itemsize, self.tiles.blocks[0].args
        width = 1 if minor is None else access.tile.shape[minor]
        is_aligned = minor is not None and access.row_alignment(self.facts) * itemsize >= TMA_ALIGN
        paths = [value for outer in self.structure.ancestors(op)[:-1] for value in controls(outer)]
        sources = self.structure.slice(values=[*op.operands, *paths], until=origins).values
        by_boxes = (is_aligned and not access.by_rows) or op in self.skewed
        shared = tuple(by_boxes and origin not in sources for origin in origins)
        rows, row_bytes = _size(access.tile) / width, float(width * itemsize)
        return Transfer(rows, row_bytes, bool(op.results), is_aligned, bool(access.im2col), shared, op in self.skewed)


def step_of(loop: Op) -> int:
    return (loop.operands[2].constant or 1) if loop.name == "for" else 1


def _size(value: Value) -> float:
    return float(math.prod(value.shape))


def _is_transfer(op: Op) -> bool:
    return op.name in TILE_ACCESSES and Access.of(op).tile.is_tile


def _computes(op: Op) -> bool:
    """Indices and masks are left out, since most trips skip them."""
    is_arithmetic = OPS[op.name].elementwise or op.name in ("reduce", "reduce_with", "scan_with")
    return is_arithmetic and op.name != "select" and op.results[0].dtype not in (bool_, int64)


def _scaled_sources(accumulator: Value) -> Sequence[Value]:
    """A sum that is scaled before a dot adds to it stays in its registers."""
    return accumulator.source.operands if accumulator.made_by("mul") else ()


def is_alike(one: object, other: object) -> bool:
    """Whether two workloads differ only in their amounts."""
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(is_alike, one, other))
    return isinstance(other, float) if isinstance(one, float) else one == other


def interpolated(base: Any, probes: Sequence[Any], distances: Sequence[Amount]) -> Any:
    """Each probe has one constant changed. An amount is taken to be linear in each, and `distances` say how far."""
    if isinstance(base, float):
        factors = (1 + far * (probe / base - 1) for probe, far in zip(probes, distances, strict=True) if base)
        return math.prod(factors, start=base)
    if not isinstance(base, tuple):
        return base
    parts = [interpolated(part, others, distances) for part, *others in zip(base, *probes, strict=True)]
    return base._make(parts) if hasattr(base, "_make") else tuple(parts)


def mapped(tree: Any, function: Callable[[np.ndarray], Any]) -> Any:
    """Nested tuples and lists, with the function applied to each array in them."""
    if isinstance(tree, np.ndarray) and tree.ndim:
        return function(tree)
    if not isinstance(tree, tuple | list):
        return tree
    parts = [mapped(part, function) for part in tree]
    return tree._make(parts) if hasattr(tree, "_make") else type(tree)(parts)
