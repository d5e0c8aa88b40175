"""Tiles in shared memory, and views of their parts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Generic, TypeVar, overload

from tmajit.hw.scope import at_top_level, choice, collective, constant_within, declared_name, operand_within
from tmajit.ir.core import Value
from tmajit.ir.dtypes import DType
from tmajit.ir.errors import CompileError
from tmajit.ir.layouts import SWIZZLES, Shape, SharedLayout, dense, paneled
from tmajit.ir.types import Shared
from tmajit.language.core.context import tracer, unobserved
from tmajit.language.core.operands import (
    as_operand,
    as_tuple,
    constant_axis,
    constant_int,
    constant_shape,
    convert,
    expanded_key,
    shape_of,
    tile_type,
)
from tmajit.language.core.promotion import DTypeLike, as_dtype
from tmajit.language.core.tile import Index, ShapeLike, Tile, TileLike

T = TypeVar("T")

_Subscript = Index | slice | EllipsisType

MAX_SLOTS = 1024


@dataclass(frozen=True, eq=False, repr=False)
class Slots(Generic[T]):
    """Equal buffers or barriers. Unlike a list, it takes a run-time index."""

    _name: str
    _count: int
    _select: Callable[[Value], T]

    def __getitem__(self, index: Index) -> T:
        return self._select(operand_within(index, f"an index into `{self._name}`", 0, self._count - 1))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        return iter([self[index] for index in range(self._count)])

    def __repr__(self) -> str:
        return f"{self._count} slots of `{self._name}`"


@dataclass(frozen=True, eq=False, repr=False)
class SharedTile:
    """A tile in shared memory, or a part of one. Nothing orders accesses to it but the kernel's own barriers."""

    _value: Value
    name: str
    _alignment: int  # of its first byte

    @property
    def shape(self) -> Shape:
        """Its extents."""
        return self._value.shape

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self._value.dtype

    @property
    def swizzle(self) -> int:
        """The swizzle's span in bytes, or 0."""
        return self._layout.swizzle

    @property
    def nbytes(self) -> int:
        """The bytes of its elements, which a barrier receives when TMA fills it."""
        return math.prod(self.shape) * self.dtype.bits // 8

    @property
    def T(self) -> SharedTile:
        """The same bytes as the transposed tile."""
        if len(self.shape) != 2:
            raise CompileError(f"only a 2-D buffer has a transpose, got {self!r}", fix="index it down to two axes")
        return self._view(0, 0, self.shape[::-1], self._layout.transposed())

    def load(self, at: ShapeLike | None = None, shape: ShapeLike | None = None) -> Tile:
        """Reads the buffer, or the part of that shape at a constant position, with all threads of the role."""
        b = collective("a load from shared memory")
        extents = self.shape if shape is None else constant_shape(shape)
        start = self._start_of(at, extents)
        return Tile(b.value("shared_load", [self._value], tile_type(extents, self.dtype), start=start))

    def store(self, tile: TileLike, at: ShapeLike | None = None) -> None:
        """Writes a tile, cast to the buffer's dtype, with all threads of the role. A scalar fills the buffer."""
        b, data = collective("a store to shared memory"), as_operand(tile)
        extents = shape_of(data) or self.shape
        start = self._start_of(at, extents)
        b.op("shared_store", [self._value, convert(data, self.dtype, extents)], start=start)

    def split(self, parts: int, axis: int = 0) -> Slots[SharedTile]:
        """The buffer as equal parts along an axis, to be picked by a run-time index."""
        axis = constant_axis(axis, len(self.shape))
        extent, rest = divmod(self.shape[axis], constant_int(parts, "the number of parts", least=1))
        if rest:
            raise CompileError(f"axis {axis} of {self!r} does not split into {parts} parts", fix="choose a divisor")
        step, shape, layout = self._cut(axis, extent % self.shape[axis], extent)
        return Slots(self.name, parts, lambda index: self._view(_times(index, step), step, shape, layout))

    def __getitem__(self, key: _Subscript | tuple[_Subscript, ...]) -> SharedTile:
        """Takes slices with constant bounds, and indices, which may be run-time values, on the leading axes."""
        view, axis = self, 0
        for item in expanded_key(key, len(self.shape), repr(self)):
            if isinstance(item, slice):
                view, axis = view._sliced(axis, item), axis + 1
            else:
                view = view._indexed(axis, item)
        return view

    def __repr__(self) -> str:
        return f"{self.dtype} buffer `{self.name}` of shape {self.shape}"

    @property
    def _layout(self) -> SharedLayout:
        return self._value.shared.layout

    def _view(self, offset: Value | int, multiple: int, shape: Shape, layout: SharedLayout) -> SharedTile:
        """`multiple` divides every value that the offset can take."""
        value = tracer().value("advance", [self._value, offset], Shared(shape, self.dtype, layout))
        return SharedTile(value, self.name, math.gcd(self._alignment, multiple))

    def _cut(self, axis: int, start: int, extent: int) -> tuple[int, Shape, SharedLayout]:
        """The byte offset, shape and layout of a part along one axis."""
        layout, itemsize = self._layout, self.dtype.itemsize
        shape = (*self.shape[:axis], extent, *self.shape[axis + 1 :])
        if shape == self.shape:
            return 0, shape, layout
        if axis != layout.minor:
            if any(self.shape[outer] > 1 for outer in range(axis) if outer != layout.minor):
                raise CompileError(
                    f"a part of {self!r} along axis {axis} is not contiguous", fix="index the axes before it first"
                )
            return start * layout.row_strides(self.shape, itemsize)[axis], shape, layout
        if not layout.swizzle and math.prod(self.shape) == self.shape[axis]:
            return start * itemsize, shape, paneled(shape, itemsize, axis, extent)
        if start % layout.width or extent % layout.width:
            raise CompileError(
                f"{self!r} is cut along its rows only in whole panels of {layout.width} elements",
                fix="use a narrower swizzle, or give .load and .store a position",
            )
        return start // layout.width * layout.pitch, shape, layout

    @unobserved
    def _sliced(self, axis: int, bounds: slice) -> SharedTile:
        size = self.shape[axis]
        start = 0 if bounds.start is None else constant_within(bounds.start, "a buffer slice's start", 0, size - 1)
        stop = size if bounds.stop is None else constant_within(bounds.stop, "a buffer slice's stop", start + 1, size)
        choice(bounds.step, "a buffer slice's step", (None, 1))
        offset, shape, layout = self._cut(axis, start, stop - start)
        return self if shape == self.shape else self._view(offset, offset, shape, layout)

    @unobserved
    def _indexed(self, axis: int, index: object) -> SharedTile:
        if axis == self._layout.minor:
            raise CompileError(
                f"the contiguous axis of {self!r} cannot be indexed", fix="read it with .load(), and index the tile"
            )
        position = operand_within(index, f"an index into `{self.name}`", 0, self.shape[axis] - 1)
        step, shape, layout = self._cut(axis, 1, 1)
        layout = replace(layout, minor=layout.minor - (axis < layout.minor))
        multiple = step if position.constant is None else step * position.constant
        return self._view(_times(position, step), multiple, shape[:axis] + shape[axis + 1 :], layout)

    def _start_of(self, at: object, extents: Shape) -> tuple[int, ...] | None:
        if self.dtype.bits < 8:
            raise CompileError(
                f"{self!r} is padded as only TMA writes it and tcgen05_mma reads it",
                fix="keep 4-bit values in a buffer of uint8, and .view the tiles",
            )
        self._check_aligned(self._layout.alignment, "a buffer that threads read or write")
        if at is None and extents == self.shape:
            return None
        start = tuple(constant_int(item, "a position in a buffer") for item in as_tuple(() if at is None else at))
        if not len(start) == len(extents) == len(self.shape) or not all(
            0 <= first <= size - extent for first, extent, size in zip(start, extents, self.shape, strict=True)
        ):
            where = "is not the whole of" if at is None else f"at {start} does not lie inside"
            raise CompileError(
                f"a tile of shape {extents} {where} {self!r}", fix="give a position that keeps the tile in the buffer"
            )
        return start

    def _check_aligned(self, alignment: int, what: str) -> None:
        if self._alignment % alignment:
            raise CompileError(
                f"{what} must start on a multiple of {alignment} bytes, "
                f"and this part of `{self.name}` is aligned to only {self._alignment}",
                fix="cut the buffer into larger parts, or declare it with `slots`, each of which is aligned",
            )


def _times(index: Value, step: int) -> Value:
    return (Tile(index).astype("int32") * step).value


def swizzle_span(swizzle: object) -> int:
    return choice(swizzle, "swizzle", (0, *reversed(SWIZZLES)))


def declare_buffer(
    shape: ShapeLike, dtype: DTypeLike, swizzle: int, name: str | None, *channel: Value, **attrs: object
) -> SharedTile:
    b = at_top_level("a shared buffer's declaration")
    type_ = tile_type(constant_shape(shape), as_dtype(dtype))
    extents, itemsize = type_.shape, type_.dtype.itemsize
    if not extents:
        raise CompileError("a shared buffer has at least one axis", fix="use the shape (1,)")
    if not swizzle_span(swizzle):
        layout = dense(extents, itemsize)
    elif extents[-1] * itemsize % swizzle == 0:
        layout = paneled(extents, itemsize, len(extents) - 1, swizzle // itemsize, swizzle)
    else:
        raise CompileError(
            f"a swizzled buffer's row is a multiple of the swizzle's {swizzle} bytes, got {extents[-1] * itemsize}",
            fix="use a narrower swizzle or a wider buffer",
        )
    name = declared_name(name, "buffer")
    value = b.value("shared", channel, Shared(extents, type_.dtype, layout), name=name, **attrs)
    return SharedTile(value, name, layout.alignment)


def slots_of(first: SharedTile, count: int) -> Slots[SharedTile]:
    def select(index: Value) -> SharedTile:
        return replace(first, _value=tracer().value("slot", [first._value, index], first._value.type))

    return Slots(first.name, count, select)


@overload
def shared(
    shape: ShapeLike, dtype: DTypeLike, *, swizzle: int = 0, slots: None = None, name: str | None = None
) -> SharedTile: ...
@overload
def shared(
    shape: ShapeLike, dtype: DTypeLike, *, swizzle: int = 0, slots: int, name: str | None = None
) -> Slots[SharedTile]: ...
def shared(
    shape: ShapeLike, dtype: DTypeLike, *, swizzle: int = 0, slots: int | None = None, name: str | None = None
) -> SharedTile | Slots[SharedTile]:
    """Declares a tile in shared memory, or with `slots` that many, to be indexed.

    With a swizzle of 32, 64 or 128 bytes the tile is kept as panels that wide, as TMA writes and wgmma reads them.
    """
    if slots is None:
        return declare_buffer(shape, dtype, swizzle, name)
    slots = constant_within(slots, "the number of slots", 1, MAX_SLOTS)
    return slots_of(declare_buffer(shape, dtype, swizzle, name, slots=slots), slots)
