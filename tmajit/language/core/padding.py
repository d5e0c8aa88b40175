"""A tile's `padding`: which of its elements a load with no `fill` made up. As indices, those write nothing.

Each element has an int32 state: its array's number if it was read from memory, minus that number if it is padding, and
0 if it comes from no such load.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from functools import reduce

from tmajit.ir.core import Value
from tmajit.ir.dtypes import bool_, int32, int64
from tmajit.language.core.context import MAX_TILE_ELEMENTS, builder
from tmajit.language.core.lazy import Lazy
from tmajit.language.core.operands import Shape, convert
from tmajit.language.core.tile import Index, Operand, Tile

STATE = int32
_RUNNING_SUM = -1  # padding that holds the total so far, and so is real once it is picked out


def states(x: Operand, shape: Shape) -> Value:
    return convert(Tile(x.padding.get()) if isinstance(x, Tile) and x.padding else 0, STATE, shape)


def _padded(operands: Sequence[Operand]) -> list[Tile]:
    return [x for x in operands if isinstance(x, Tile) and x.padding]


def _either(x: Value, y: Value) -> Value:
    b = builder()
    least = b.apply("min", x, y)
    return b.select(b.apply("lt", least, 0), least, b.apply("max", x, y))


def _either_but_for_halo(x: Value, y: Value) -> Value:
    """In `x[i - 1] + x[i]`, the zero beyond the edge is meant."""
    b = builder()
    return b.select(b.apply("eq", b.add(x, y), 0), b.apply("max", x, y), _either(x, y))


def of_load(array: str, shape: Shape, is_inside: Callable[[], Tile], at: Sequence[Index]) -> Lazy:
    def compute() -> Value:
        b, number = builder(), 2 + zlib.crc32(array.encode()) // 4
        return b.select(convert(is_inside(), bool_, shape), convert(number, STATE, shape), -number)

    return Lazy(compute, at)


def of_read(shape: Shape, own: Lazy | None, at: Sequence[Index], *, by_rows: bool = False) -> Lazy | None:
    """What is read at an index that is padding is padding too."""

    def of_index(index: Tile) -> Value:
        return states(index[:, None] if by_rows and index.shape else index, shape)

    def compute() -> Value:
        inherited = reduce(_either, map(of_index, _padded(at)))
        is_padding = builder().apply("lt", inherited, 0)
        return builder().select(is_padding, inherited, own.get() if own else 0)

    return Lazy(compute, at) if _padded(at) else own


def of_elementwise(shape: Shape, operands: Sequence[Operand]) -> Lazy | None:
    padded = _padded(operands)
    if not padded:
        return None
    are_aligned = all(x.shape == shape for x in padded)
    if are_aligned and all(x.padding is padded[0].padding for x in padded):
        return padded[0].padding
    merge = _either_but_for_halo if are_aligned else _either
    return Lazy(lambda: reduce(merge, (states(x, shape) for x in padded)), padded)


def of_choice(shape: Shape, mask: Tile, x: Operand, y: Operand) -> Lazy | None:
    """That of the chosen element or, if that comes from no load, of the condition."""

    def compute() -> Value:
        b = builder()
        chosen = b.select(convert(mask, bool_, shape), states(x, shape), states(y, shape))
        return b.select(b.apply("eq", chosen, 0), states(mask, shape), chosen)

    return Lazy(compute, [mask, x, y]) if _padded([mask, x, y]) else None


def of_reduction(x: Tile, result: Tile, greatest: Callable[[Tile], Tile]) -> Lazy | None:
    """A line of padding gives padding, unless the whole tile is: the sum of nothing is a real 0."""

    def compute() -> Value:
        b, lines = builder(), greatest(Tile(states(x, x.shape)))
        is_empty = convert(lines.max() < 0, bool_, lines.shape)
        return b.select(is_empty, 0, lines.value)

    return Lazy(compute, [x]) if x.padding and result.size > 1 else None


def of_running_sum(x: Tile) -> Lazy | None:
    def compute() -> Value:
        b, state = builder(), states(x, x.shape)
        return b.apply("max", state, _RUNNING_SUM)

    return x.padding and Lazy(compute, [x])


def of_picked(x: Tile) -> Lazy | None:
    """For a tile that was cut out of another along a whole axis."""

    def compute() -> Value:
        b, state = builder(), states(x, x.shape)
        return b.select(b.apply("eq", state, _RUNNING_SUM), 0, state)

    return x.padding and Lazy(compute, [x])


def sent_outside(index: Index) -> Index:
    """A coordinate for writing. Where it is padding, no element of a tile that starts there is inside a view."""
    if not isinstance(index, Tile) or not index.padding:
        return index
    b = builder()
    is_padding = b.apply("lt", index.padding.get(), 0)
    return Tile(b.select(is_padding, -MAX_TILE_ELEMENTS, convert(index, int64)), weak=True)
