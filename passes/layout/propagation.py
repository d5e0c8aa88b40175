"""Chooses a register layout for each tile: the dots' first, then the largest copies', each spread as far as it goes."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.hardware.atoms import TCGEN05, WGMMA
from tmajit.ir.hardware.tensor_memory import LANES
from tmajit.ir.layouts import (
    SECTOR_BYTES,
    SKEW_CLASSES,
    UNSPLIT,
    VECTOR_BYTES,
    Digit,
    Layout,
    Shape,
    blocked,
    crosswise,
    fragment,
    operand_fragment,
    squarish,
)
from tmajit.ir.ops import OPS
from tmajit.ir.types import Tile
from tmajit.passes.analysis.access import TILE_ACCESSES, Access
from tmajit.passes.analysis.recasts import is_tiled
from tmajit.passes.analysis.structure import Structure, carried
from tmajit.passes.choices import compute_threads
from tmajit.passes.layout.combining import scan_layout
from tmajit.passes.layout.sorting import sorted_layout

Rule = Callable[[Layout], Layout | None]

_CHEAP_DEPTH = 32
_ROWS_PER_GATHER = 4
_FEW_REGISTERS = 4  # a tile this small is not worth a conversion for coalescing's sake
_MANY_REGISTERS = 32
_FMA_RUN = 4  # neighbours that a thread reads of an operand at once
SAME_LAYOUT = ("pad", "concat", "scan", "scan_with", "take", "put", "atomic", "fma_dot")


def broadcast_axes(op: Op) -> list[int]:
    source = op.operands[0]
    return [axis for axis, extent in enumerate(source.shape) if extent != op.result.shape[axis] or extent == 1]


def inverse(axes: tuple[int, ...]) -> list[int]:
    return [axes.index(axis) for axis in range(len(axes))]


def natural_layout(tile: Value, threads: int, minor: int | None = None, vector: int | None = None) -> Layout:
    """Vectors as wide as the access allows, unless that leaves threads without work."""
    shape = tile.shape
    if minor is None:
        minor = max(axis for axis, extent in enumerate(shape) if extent > 1 or axis == 0)
    vector = math.gcd(vector or VECTOR_BYTES // tile.dtype.itemsize, shape[minor])
    while vector > 1 and math.prod(shape) < vector * threads:
        vector //= 2
    return blocked(shape, threads, minor, vector)


def _direction(op: Op, tile: Value) -> tuple[int | None, int]:
    """The axis along which a copy's elements are neighbours, and how many one instruction can move."""
    if op.name in ("shared_load", "shared_store"):
        return op.operands[0].shared.layout.minor, VECTOR_BYTES // tile.dtype.itemsize
    return op.get("minor"), SKEW_CLASSES if op.name == "skewed_load" else op.get("vector", 1)


def memory_layout(op: Op, tile: Value, threads: int) -> Layout:
    return natural_layout(tile, threads, *_direction(op, tile))


def coalesces(layout: Layout, tile: Value, minor: int | None, *, in_sectors: bool = False) -> bool:
    """Whether a warp touches at least 16 neighbouring bytes at a time, or else whole sectors."""
    if minor is None or layout.register_count(tile.shape) <= _FEW_REGISTERS:
        return True
    extent, least = tile.shape[minor], SECTOR_BYTES if in_sectors else VECTOR_BYTES
    return layout.covered(minor, extent) >= min(extent, least // tile.dtype.itemsize)


def _transposing_layouts(op: Op, tile: Value, threads: int, other_vector: int) -> Iterator[Layout]:
    """Layouts in which this copy, and another along some other axis, both move whole sectors."""
    (minor, vector), shape = _direction(op, tile), tile.shape
    for axis in range(len(shape)):
        if minor is None or axis == minor:
            continue
        first, second = math.gcd(vector, shape[minor]), math.gcd(other_vector, shape[axis])
        while first * second * threads > math.prod(shape) and first * second > 1:
            first, second = (first, second // 2) if 2 * second > first and second > 1 else (first // 2, second)
        spans = 4 * first, 8 * second
        if shape[minor] % spans[0] == shape[axis] % spans[1] == 0 and min(spans) * tile.dtype.itemsize >= SECTOR_BYTES:
            yield crosswise(shape, threads, (minor, axis), (first, second))


def without_copies(layout: Layout, extent: int) -> Layout:
    """Moves the threads that would hold copies past the end of axis 0, where they hold nothing."""
    span = layout.span(0)
    stride, digits = -(-extent // span) * span, []
    for digit in layout.digits:
        digits.append(Digit(digit.size, 0, stride) if digit.axis is None else digit)
        stride *= digit.size if digit.axis is None else 1
    return Layout(tuple(digits))


def demands(op: Op, threads: int) -> dict[Value, Layout]:
    """The layouts that an instruction dictates for its operands and results."""
    tiles = [value for value in (*op.operands, *op.results) if value.is_tile]
    if op.name in ("wgmma", "wgmma_wait"):
        left = op.operands[0] if op.name == "wgmma" else None
        accumulator = WGMMA.fragment(threads, split=op.get("split", UNSPLIT))
        return {tile: WGMMA.fragment(threads, 32 // tile.dtype.bits) if tile is left else accumulator for tile in tiles}
    if op.name == "mma":
        accumulator = fragment(threads, split=op.get("split", UNSPLIT))
        *operands, addend = op.operands[:3]
        fixed = {x: operand_fragment(accumulator, at, x.dtype.bits) for at, x in enumerate(operands) if x.is_tile}
        return {op.result: accumulator, addend: accumulator} | fixed
    if op.name in ("tmem_load", "tmem_store"):
        shape = (op.get("rows", LANES), op["width"]) if op.results else tiles[0].shape
        return {tiles[0]: TCGEN05.fragment(threads, shape)}
    if op.name == "thread_copy" and tiles:
        buffer = op.operands[1].shared
        return {tiles[0]: blocked(buffer.shape, threads, buffer.layout.minor, op["vector"]).without(1)}
    if op.name in ("tma_gather", "tma_scatter") or (op.name == "scatter" and op.get("tma")):
        return {tiles[-1]: blocked(tiles[-1].shape, threads, vector=_ROWS_PER_GATHER)}
    if op.name == "atomic" and tiles:
        return dict.fromkeys(tiles, without_copies(natural_layout(op.result, threads, vector=1), op.result.shape[0]))
    if op.name == "meet":  # what comes from another SM should fill its packets
        return {band: natural_layout(band, threads) for band in op.results}
    if op.name == "disassemble":
        return {tiles[0]: Layout(tuple(Digit(*digit) for digit in op["digits"]))}
    return {tile: tile.layout for tile in op.results if isinstance(tile.type, Tile) and tile.type.layout}


def _same(layout: Layout) -> Layout:
    return layout


def _after_lines(op: Op, layout: Layout) -> Layout:
    axis = op["axis"]
    return sorted_layout(layout, op.operands[0].shape, axis) if op.name == "sort" else layout.without(axis)


def _links(op: Op) -> Iterator[tuple[Value, Value, Rule]]:
    """(source, target, rule): if the source has a layout, the rule gives the one that moves no data."""
    groups = [sources + receivers for sources, receivers in carried(op)]
    if OPS[op.name].elementwise or op.name in SAME_LAYOUT:
        groups.append([*op.results, *op.operands])
    if op.name == "lookup":
        groups.append([op.result, op.operands[1]])
    if op.name in ("reduce_with", "sort"):
        groups += [op.operands, op.results]
        yield op.operands[0], op.results[0], partial(_after_lines, op)
    for group in groups:
        tiles = [value for value in group if value.is_tile]
        hub = tiles[-1] if op.blocks and tiles else next(iter(tiles), None)
        for tile in tiles:
            if hub and tile is not hub:
                yield hub, tile, _same
                yield tile, hub, _same
    if op.name in ("gather", "scatter"):
        access = Access.of(op)
        yield access.tile, access.at[access.axes[0]], lambda layout: layout.without(1)
    if not (op.operands and op.operands[0].is_tile and len(op.results) == 1 and op.result.is_tile):
        return
    source, result = op.operands[0], op.result
    if op.name == "broadcast":
        yield result, source, lambda layout: layout.without(*broadcast_axes(op))
    elif op.name == "reduce":
        yield source, result, lambda layout: layout.without(op["axis"])
    elif op.name == "transpose":
        yield source, result, lambda layout: layout.transposed(op["axes"])
        yield result, source, lambda layout: layout.transposed(inverse(op["axes"]))
    elif op.name == "reshape":
        yield source, result, lambda layout: layout.reshaped(source.shape, result.shape)
        yield result, source, lambda layout: layout.reshaped(result.shape, source.shape)
    elif op.name == "slice":
        yield source, result, lambda layout: layout.sliced(op["start"], op["step"], result.shape)
        if set(op["step"]) == {1}:
            yield result, source, lambda layout: layout.sliced(op["start"], op["step"], result.shape)


def _is_bloated(tile: Value, source: Value, layout: Layout) -> bool:
    """Whether a small tile's layout, in which threads hold copies, would give them too much of a larger one."""
    size = math.prod(tile.shape)
    return size > math.prod(source.shape) and layout.register_count(tile.shape) > max(
        _MANY_REGISTERS, 2 * size / layout.threads
    )


def _running_reductions(kernel: Kernel, structure: Structure) -> set[Value]:
    """Results of loops that take in a reduction on each trip. They lie as that does, and move after the loop."""
    found, pending = set[Value](), [op.result for op in kernel.find("reduce") if structure.loops_around(op)]
    seen = set(pending)
    while pending:
        for user in structure.users[value := pending.pop()]:
            if user.name == "yield":
                found.update(x for x in structure.outflows[value] if x.made_by("for", "while"))
            elif (OPS[user.name].elementwise or user.name == "reshape") and user.result not in seen:
                seen.add(user.result)
                pending.append(user.result)
    return found


def _cut_shape(tile: Value, reached: list[Value], structure: Structure) -> Shape:
    """The largest that divides each part into which those of these tiles that have its shape are cut."""
    shape = tile.shape
    for whole in (value for value in reached if value.shape == tile.shape):
        slices = [op.result for op in structure.users[whole] if op.name == "slice" and set(op["step"]) == {1}]
        for part in slices + (whole.source.operands if whole.made_by("concat") else []):
            shape = tuple(map(math.gcd, shape, part.shape))
    return shape


def _within_parts(op: Op, tile: Value, natural: Layout, part: Shape) -> Layout | None:
    """Another layout for a copy, if only in that do all threads keep their elements where the tile is cut or joined."""

    def fits(layout: Layout) -> bool:
        return all(extent % layout.span(axis) == 0 for axis, extent in enumerate(part))

    if part == tile.shape or fits(natural):
        return None
    within = memory_layout(op, Value(Tile(part, tile.dtype)), natural.threads)
    is_even = within.register_count(tile.shape) <= natural.register_count(tile.shape)
    is_good = fits(within) and is_even and coalesces(within, tile, _direction(op, tile)[0], in_sectors=True)
    return within if is_good else None


class Propagation:
    """`cheap` tiles come from constants, `arange` and scalars. They get no layout: each use recomputes them."""

    def __init__(self, kernel: Kernel, structure: Structure) -> None:
        self.structure = structure
        self.layouts: dict[Value, Layout] = {}
        self.cheap: dict[Value, int] = {}
        self.links: dict[Value, list[tuple[Value, Rule]]] = defaultdict(list)
        self.copies: dict[Value, list[Op]] = defaultdict(list)
        anchors: list[tuple[Value, Layout]] = []
        copies: list[tuple[Value, Op]] = []
        others: list[tuple[Value, Op]] = []
        running = _running_reductions(kernel, structure)
        for op in kernel.walk():
            self.note_if_cheap(op)
            for source, target, rule in _links(op):
                if op.blocks or target not in running:
                    self.links[source].append((target, rule))
            anchors += demands(op, compute_threads(kernel, structure, op)).items()
            if op.name in (*TILE_ACCESSES, "take", "put", "shared_load", "skewed_load", "shared_store"):
                copies.append((op.results[0] if op.results else op.operands[1], op))
            others += [(result, op) for result in op.results]
        self.spread(anchors)
        for op in filter(is_tiled, kernel.find("fma_dot")):
            runs = [_FMA_RUN if op.operands[axis].shared.layout.minor == axis else 1 for axis in (0, 1)]
            self.spread(
                [(op.result, squarish(op.result.shape, compute_threads(kernel, structure, op), (runs[0], runs[1])))]
            )
        # Beside dots, tiles come through shared memory in any layout.
        for op in kernel.find("scan", "scan_with") if anchors else ():
            tile = op.results[0]
            natural = natural_layout(tile, compute_threads(kernel, structure, op))
            self.spread([(tile, scan_layout(tile.shape, op["axis"], natural))])
        for tile, op in copies:
            self.copies[tile].append(op)
        for candidates in (copies, others):
            for tile, op in sorted(candidates, key=lambda pair: -math.prod(pair[0].shape)):
                if tile.is_tile and tile not in self.layouts:
                    threads = compute_threads(kernel, structure, op)
                    if candidates is copies:
                        self.spread_from_copy(op, tile, threads)
                    else:
                        self.spread([(tile, natural_layout(tile, threads))])

    def spread_from_copy(self, op: Op, tile: Value, threads: int) -> None:
        """If the tile is read along one axis and written along another, a layout that suits both saves an exchange."""
        natural = memory_layout(op, tile, threads)
        reached = self.spread([(tile, natural)])
        if within := _within_parts(op, tile, natural, _cut_shape(tile, reached, self.structure)):
            for value in reached:
                del self.layouts[value]
            natural, reached = within, self.spread([(tile, within)])
        if not (vectors := self.ill_served(reached)):
            return
        for layout in (*_transposing_layouts(op, tile, threads, min(vectors)), natural):
            for value in reached:
                del self.layouts[value]
            reached = self.spread([(tile, layout)])
            if not self.ill_served(reached):
                return

    def ill_served(self, tiles: list[Value]) -> list[int]:
        """The vector widths of those copies of these tiles that do not coalesce."""
        directions = [(tile, *_direction(op, tile)) for tile in tiles for op in self.copies[tile]]
        return [vector for tile, minor, vector in directions if not coalesces(self.layouts[tile], tile, minor)]

    def note_if_cheap(self, op: Op) -> None:
        recomputable = OPS[op.name].elementwise or op.name in ("const", "arange", "broadcast", "reshape", "transpose")
        if recomputable and op.result.is_tile:
            depths = [self.cheap.get(operand, _CHEAP_DEPTH) for operand in op.operands if operand.is_tile]
            if max(depths, default=0) < _CHEAP_DEPTH:
                self.cheap[op.result] = max(depths, default=0) + 1

    def spread(self, seeds: list[tuple[Value, Layout]]) -> list[Value]:
        """Returns the tiles that got a layout."""
        pending, reached = deque(seeds), []
        while pending:
            tile, layout = pending.popleft()
            if tile not in self.layouts and tile not in self.cheap:
                self.layouts[tile] = layout
                reached.append(tile)
                following = ((target, rule(layout)) for target, rule in self.links[tile])
                pending += [
                    (target, found) for target, found in following if found and not _is_bloated(target, tile, found)
                ]
        return reached
