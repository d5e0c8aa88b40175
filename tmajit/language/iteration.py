"""What a kernel's `for` can loop over: `tiles`, `range` and `unroll`."""

import dis
import inspect
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, Generic, TypeVar, overload

from tmajit.ir.core import Block, Value
from tmajit.ir.dtypes import int64, uint64
from tmajit.ir.errors import ArgumentError, CompileError
from tmajit.ir.hardware.targets import MAX_TILES
from tmajit.ir.types import scalar
from tmajit.language.core.context import MAX_UNROLLED, is_tracing, too_much_unrolling, tracer, unobserved, user_location
from tmajit.language.core.host_values import check_at_top_level
from tmajit.language.core.operands import as_index, as_tile, as_tuple, constant_int, index_value
from tmajit.language.core.tile import Index, Scalar, ShapeLike, Tile
from tmajit.language.elementwise import maximum, where
from tmajit.language.ragged_extents import Ragged, RaggedAxis

_Origin = TypeVar("_Origin", covariant=True)
_NEAR = 2**62  # bounds within this are less than 2^63 apart


@dataclass(frozen=True, eq=False)
class Range:
    """Python's `range`, with bounds that may be run-time scalars."""

    start: Index
    stop: Index
    step: Index
    is_reversed: bool = False

    @staticmethod
    def of(*arguments: object) -> "Range":
        if not 1 <= len(arguments) <= 3:
            raise TypeError(f"range expected 1 to 3 arguments, got {len(arguments)}")
        indices = (as_index(argument, "an argument of range") for argument in arguments)
        bounds = [Tile(each.value, weak=True) if isinstance(each, Tile) else each for each in indices]
        start, stop, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
        if isinstance(step, int) and step == 0 and is_tracing():
            raise CompileError("range's step cannot be 0", fix="use a positive or negative step")
        return Range(start, stop, step)

    @unobserved
    def counted(self) -> tuple[Index, Index, Index]:
        """The number of iterations, the first index, and what each adds to it, wrapping. A step of 0 gives none."""
        start, stop, step = map(as_tile, (self.start, self.stop, self.step))
        distance = where(step < 0, start - stop, stop - start).astype(uint64)
        stride = where(step < 0, 0 - step, step).astype(uint64)
        has_any = ((step > 0) & (start < stop)) | ((step < 0) & (stop < start))
        far_count = Tile(where(has_any, (distance - 1) // stride + 1, 0).astype(int64).value, weak=True)
        # This is decided while compiling where the ranges are known, and then the count's range is known too.
        is_near = (start > -_NEAR) & (start < _NEAR) & (stop > -_NEAR) & (stop < _NEAR)
        count = where(is_near, maximum(0 - (start - stop) // step, 0), far_count)
        trips = where(count < 0, int64.limits[1], count)  # no loop gets that far
        return (trips, start + (count - 1) * step, 0 - step) if self.is_reversed else (trips, self.start, self.step)

    def __reversed__(self) -> "Range":
        return replace(self, is_reversed=not self.is_reversed)

    def __iter__(self) -> Iterator[Tile]:
        if is_tracing():
            raise CompileError(
                "a range with run-time bounds can only stand directly in a `for` statement",
                fix="write `for i in range(...)`, or make the bounds constant with tj.static",
            )
        step = int(self.step)
        numbers = range(int(self.start), int(self.stop), step) if step else range(0)
        return map(as_tile, numbers[::-1] if self.is_reversed else numbers)


def unroll(*bounds: int) -> tuple[int, ...]:
    """Like `range`, but a `for` over it is unrolled, so its index is a compile-time constant."""
    numbers = range(*(constant_int(bound, "an argument of tj.unroll") for bound in bounds))
    if len(numbers) > MAX_UNROLLED:
        raise too_much_unrolling()
    return tuple(numbers)


class Tiles(Generic[_Origin]):
    """The iterable that `tiles` returns."""

    def __init__(self, extents: Sequence[Index | Ragged], steps: Sequence[int], *, bare: bool) -> None:
        self._extents = extents
        self._axes: list[RaggedAxis | None] = []
        self._bare = bare
        self.steps = tuple(steps)

    @unobserved
    def begin(self) -> list[Value]:
        """Emits what precedes the loop, and returns the op's operands."""
        b = tracer()
        if b.kernel.find("grid"):
            raise CompileError(
                "a kernel with hw.grid has no tj.tiles", fix="use `range`, or put the loop in a kernel of its own"
            )
        if b.in_tiles:
            raise CompileError(
                "tj.tiles cannot stand within tj.tiles", fix="give one loop more axes, or use `range` for the inner one"
            )
        if b.tiles_block is not None or not b.at_top_level:
            check_at_top_level("tj.tiles")
        pairs = list(zip(self._extents, self.steps, strict=True))
        self._axes = [RaggedAxis(extent, step) if isinstance(extent, Ragged) else None for extent, step in pairs]
        return [
            index_value(axis.extent if axis else extent)  # type: ignore[arg-type]
            for axis, extent in zip(self._axes, self._extents, strict=True)
        ]

    @unobserved
    def item(self, origins: Sequence[Value]) -> object:
        """What the loop's target receives. To be called first in the body."""
        tracer().tiles_block = tracer().block
        scalars = [Tile(origin, weak=True) for origin in origins]
        items = [axis.locate(origin) if axis else origin for axis, origin in zip(self._axes, scalars, strict=True)]
        return items[0] if self._bare else tuple(items)

    def __iter__(self) -> Iterator[_Origin]:
        if not is_tracing():
            return self._in_order()
        frame = sys._getframe(1)
        if (
            dis.opname[frame.f_code.co_code[frame.f_lasti]] != "GET_ITER"
            or frame.f_code.co_flags & inspect.CO_GENERATOR
        ):
            raise CompileError(
                "tj.tiles can only stand directly in a `for` statement, outside generators",
                fix="write `for origin in tj.tiles(...)`; a tile's number is origin // step",
            )
        return self._without_rewriting(frame)

    def _in_order(self) -> Iterator[Any]:
        pairs = zip(self._extents, self.steps, strict=True)
        count = math.prod(max(-(-int(size) // step), 0) for size, step in pairs if not isinstance(size, Ragged))
        if count > MAX_TILES:
            raise ArgumentError(f"one call can have at most {MAX_TILES} tiles", fix="use larger tiles")
        if not count:
            return
        axes = [
            extent.origins(step) if isinstance(extent, Ragged) else list(Range(0, extent, step))
            for extent, step in zip(self._extents, self.steps, strict=True)
        ]
        for items in itertools.product(*axes):
            yield items[0] if self._bare else items

    def _without_rewriting(self, frame: FrameType) -> Iterator[Any]:
        """Runs the body once. A `break` never resumes this generator, and the tracer then finds no `tiles` op."""
        b = tracer()
        extents, loc = self.begin(), user_location()
        changed_variables = b.hooks.watch_variables(frame)
        block = b.open(Block([Value(scalar(int64)) for _ in extents]))
        yield self.item(block.args)
        if changed := changed_variables():
            raise CompileError(
                f"`{changed[0]}` changes in the loop over tj.tiles, but nothing is carried between its iterations",
                fix="use a new name inside the loop, or accumulate with tj.store(..., reduce='add')",
                loc=loc,
            )
        b.op("yield")
        b.close()
        b.op("tiles", extents, [], [block], steps=self.steps).loc = loc


def left_tiles_early() -> CompileError:
    return CompileError(
        "`break` and `return` cannot leave tj.tiles, whose iterations are independent",
        fix="use `continue` to end one iteration",
    )


@overload
def tiles(extents: Index, steps: int) -> Tiles[Scalar]: ...
@overload
def tiles(extents: Ragged, steps: int) -> Tiles[tuple[Scalar, Scalar]]: ...
@overload
def tiles(extents: Sequence[Index], steps: ShapeLike) -> Tiles[tuple[Scalar, ...]]: ...
@overload
def tiles(extents: Sequence[Index | Ragged], steps: ShapeLike) -> Tiles[tuple[Any, ...]]: ...
@overload
def tiles(extents: Index | Ragged, steps: Sequence[int]) -> Tiles[tuple[Any]]: ...
def tiles(extents: Index | Ragged | Sequence[Index | Ragged], steps: ShapeLike) -> Tiles[object]:
    """Loops in parallel over the origins of the tiles that cover `extents`. An extent may be `tj.ragged(offsets)`."""
    sizes = [each if isinstance(each, Ragged) else as_index(each, "an extent") for each in as_tuple(extents)]
    strides = [constant_int(step, "a step of tj.tiles", least=1) for step in as_tuple(steps)]
    if len(sizes) != len(strides):
        raise CompileError(
            f"tj.tiles got {len(sizes)} extents and {len(strides)} steps", fix="give one step per extent"
        )
    if not sizes:
        raise CompileError("tj.tiles needs at least one extent", fix="leave the loop out: the kernel then runs once")
    bare = not isinstance(extents, tuple | list) and not isinstance(steps, tuple | list)
    return Tiles(sizes, strides, bare=bare)
