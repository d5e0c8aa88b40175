"""Reductions and scans with a combiner: within each warp, then once more over the totals of the warps' pieces."""

import math
from collections.abc import Sequence
from typing import Any

from tmajit.ir.builder import Builder
from tmajit.ir.core import Block, Value
from tmajit.ir.dtypes import DType
from tmajit.ir.layouts import Digit, Layout, Shape, blocked, fragment, with_axis
from tmajit.ir.types import Tile, scalar
from tmajit.passes.layout.exchange import Exchange

_PIECE_PER_WARP = 8  # with shorter pieces, a thread would have more totals to read than it has elements
_MOST_TOTALS = 64  # in one thread, beyond which the threads share out the lines


def addition(dtype: DType) -> Block:
    """The combiner of a running sum."""
    b = Builder(Block([Value(scalar(dtype)), Value(scalar(dtype))]))
    b.op("yield", [b.add(*b.block.args)])
    return b.block


def _across_lines(shape: Shape, axis: int, threads: int) -> Layout:
    """Each thread holds whole lines. The threads that are left over hold copies."""
    lines = with_axis(shape, axis, 1)
    return blocked(lines, threads, max(range(len(shape)), key=lambda other: (lines[other] > 1, other)))


def _pieces(layout: Layout, shape: Shape, axis: int) -> int:
    return -(-shape[axis] // layout.piece(axis, shape[axis]))


def _with_long_pieces(layout: Layout, shape: Shape, axis: int) -> Layout:
    """This one, unless the warps take short turns along the axis. Then each thread gets one run of a line."""
    warps = math.prod(digit.size for digit in layout.warps if digit.axis == axis)
    if _pieces(layout, shape, axis) <= 2 * warps or layout.piece(axis, shape[axis]) >= _PIECE_PER_WARP * warps:
        return layout
    digits = list(_across_lines(shape, axis, layout.threads).digits)
    stride = -(-shape[axis] // math.prod(digit.size for digit in digits if digit.axis is None))
    for position, digit in enumerate(digits):
        if digit.axis is None and stride < shape[axis]:
            digits[position] = Digit(digit.size, axis, stride)
            stride *= digit.size
    return Layout(tuple(digits))


def _upright(shape: Shape, axis: int, layout: Layout) -> Layout | None:
    """If warps share the scanned axis of a matrix that has enough lines, a layout in which they share out the lines."""
    upright = fragment(layout.threads)
    has_room = len(shape) == 2 and shape[1 - axis] >= upright.span(0) // 2 and shape[axis] >= upright.span(1)
    return upright.transposed((1 - axis, axis)) if has_room and layout.splits_among_warps(axis) else None


def scan_layout(shape: Shape, axis: int, layout: Layout) -> Layout:
    return _upright(shape, axis, layout) or _with_long_pieces(layout, shape, axis)


def reduction_layout(shape: Shape, axis: int, layout: Layout, commutative: bool) -> Layout:
    return layout if commutative else _with_long_pieces(layout, shape, axis)


def _one_per_piece(tile: Value, axis: int) -> tuple[int, Layout]:
    piece = tile.layout.piece(axis, tile.shape[axis])

    def scaled(digit: Digit) -> Digit:
        if digit.axis != axis:
            return digit
        return Digit(digit.size) if digit.stride < piece else Digit(digit.size, axis, digit.stride // piece)

    return _pieces(tile.layout, tile.shape, axis), tile.layout.map(scaled)


def _one_per_warp(tile: Value, axis: int) -> tuple[int, Layout]:
    """Warps that hold nothing come last, and have no element."""
    layout = tile.layout
    sharing = [digit for digit in layout.warps if digit.axis == axis]

    def numbered(digit: Digit) -> Digit:
        return digit._replace(stride=math.prod(lower.size for lower in sharing if lower.stride < digit.stride))

    warps = [numbered(digit) if digit.axis == axis else digit for digit in layout.warps]
    count = sum(offset < tile.shape[axis] for offset in Layout(tuple(sharing)).thread_offsets(axis))
    return count, Layout((*layout.without(axis).lanes, *warps))


def _types(tiles: Sequence[Value], shape: Shape, layout: Layout) -> list[Tile]:
    return [Tile(shape, tile.dtype, layout) for tile in tiles]


def reduce(exchange: Exchange, tiles: list[Value], captured: list[Value], attrs: dict[str, Any]) -> list[Value]:
    first, axis = tiles[0], attrs["axis"]
    count, layout = (_one_per_warp if attrs.get("commutative") else _one_per_piece)(first, axis)
    shape = with_axis(first.shape, axis, count)
    totals = exchange.b.op("partial_reduce_with", tiles + captured, _types(tiles, shape, layout), **attrs).results
    if not first.layout.splits_among_warps(axis):
        return totals
    gathered = layout.without(axis)
    if gathered.register_count(shape) > _MOST_TOTALS:
        gathered = _across_lines(shape, axis, layout.threads)
    return reduce(exchange, [exchange.convert(total, gathered) for total in totals], captured, attrs)


def scan(exchange: Exchange, tiles: list[Value], captured: list[Value], attrs: dict[str, Any]) -> list[Value]:
    b, axis = exchange.b, attrs["axis"]
    count, layout = _one_per_piece(tiles[0], axis)
    totals = []
    if count > 1:
        types = _types(tiles, with_axis(tiles[0].shape, axis, count), layout)
        own = b.op("scan_totals", tiles + captured, types, **attrs).results
        totals = [exchange.convert(total, layout.without(axis)) for total in own]
    return b.op("partial_scan_with", tiles + totals + captured, [tile.type for tile in tiles], **attrs).results
