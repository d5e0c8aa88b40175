"""Tensor maps. The launcher encodes them, so they depend on the arguments alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tmajit.hw.buffers import swizzle_span
from tmajit.hw.demands import demand
from tmajit.hw.scope import choice, constant_within, flag, scalar_index
from tmajit.ir import dtypes as dt
from tmajit.ir.core import Value
from tmajit.ir.errors import CompileError
from tmajit.ir.hardware.targets import (
    IM2COL_CORNER_BITS,
    IM2COL_MAX_PIXELS,
    PADDING_MAP_ALIGN,
    PADDING_MAP_ROW,
    TMA_ALIGN,
    TMA_MAX_BOX,
    TMA_MAX_ELEMENT_STRIDE,
    TMA_MAX_RANK,
    TMA_MAX_STRIDE,
)
from tmajit.ir.layouts import Shape
from tmajit.ir.ops import L2_PROMOTIONS
from tmajit.ir.types import Global
from tmajit.language.byte_views import ByteView
from tmajit.language.core.context import tracer, unobserved
from tmajit.language.core.operands import as_tuple, constant_int
from tmajit.language.core.tile import Index, ShapeLike
from tmajit.language.reshaped_views import standalone
from tmajit.language.tensor import Storage, Tensor, as_tensor

# Coordinates have 32 bits. Below this size, one that is clamped into them still lies outside the tensor.
MAX_SIZE = 2**31 - 4096
ROWS_PER_GATHER = 4

_TYPES_WITH_NAN = (dt.float16, dt.bfloat16, dt.float32, dt.float64)


@dataclass(frozen=True, eq=False, repr=False)
class Map:
    _value: Value
    _storage: Storage
    box: Shape  # what one instruction puts in shared memory
    swizzle: int

    @property
    def dtype(self) -> dt.DType:
        """The type of the tensor's elements."""
        return self._value.dtype

    @property
    def ndim(self) -> int:
        """The tensor's rank."""
        return len(self._storage.sizes)

    @property
    def nbytes(self) -> int:
        """The bytes that one box signals to a barrier, wherever it lies."""
        return math.prod(self.box) * self.dtype.bits // 8

    def __repr__(self) -> str:
        return f"the map of `{self._storage.name}`"


class TensorMap(Map):
    """Describes a tensor to `tma_load`, `tma_store` and `tma_reduce`."""


@dataclass(frozen=True, eq=False, repr=False)
class Im2colMap(Map):
    """Describes a channels-last tensor to `tma_load_im2col`. Its box is (pixels, channels)."""

    lower: Shape
    upper: Shape
    stride: Shape

    @property
    def output_shape(self) -> tuple[Index, ...]:
        """How many positions the window takes along each spatial axis."""
        axes = zip(self._storage.sizes[1:-1], self.lower, self.upper, self.stride, strict=True)
        return tuple((size + (upper - lower - 1)) // step + 1 for size, lower, upper, step in axes)

    def coordinates(self, pixel: Index, channel: Index = 0) -> tuple[Index, ...]:
        """(n, *spatial, c) of the box that starts at an output pixel, counted row by row over all images."""
        rest = scalar_index(pixel, "a pixel")
        corner: list[Index] = []
        for size, lower, step in reversed(list(zip(self.output_shape, self.lower, self.stride, strict=True))):
            rest, position = rest // size, rest % size
            corner.insert(0, position * step + lower)
        return rest, *corner, channel


@dataclass(frozen=True, eq=False, repr=False)
class Gather4Map(Map):
    """Describes a matrix to `tma_gather4` and `tma_scatter4`. Its box is four rows of one column group."""

    tile_height: int
    tile_width: int

    @property
    def box_width(self) -> int:
        """The columns that one instruction moves."""
        return self.box[1]

    @property
    def column_groups(self) -> int:
        """How many boxes lie side by side in a tile."""
        return -(-self.tile_width // self.box_width)

    @property
    def tile_shape(self) -> Shape:
        """The shape of a buffer for `tma_gather4_tile`: whole column groups."""
        return self.tile_height, self.column_groups * self.box_width


def tensor_map(
    t: Tensor | ByteView,
    box: ShapeLike,
    *,
    swizzle: int = 0,
    l2_promotion: int | None = None,
    element_strides: ShapeLike | None = None,
    fill_nan: bool = False,
) -> TensorMap:
    """A map for copying boxes of a tensor of rank 1 to 5, whose last axis is contiguous.

    With `element_strides`, a copy takes every n-th element of the box along each axis. Outside the tensor a load reads
    zeros, or with `fill_nan` NaNs.

    A map of bytes viewed as float4_e2m1fn counts values, and loads them padded, into a buffer of that type.
    """
    tensor = as_tensor(t.bytes if isinstance(t, ByteView) else t, "hw.tensor_map")
    storage = _mappable(tensor, range(1, TMA_MAX_RANK + 1), "a tensor map")
    rank = len(storage.sizes)
    extents = _per_axis(as_tuple(box), "a box's extent", rank, 1, TMA_MAX_BOX)
    steps = _per_axis(element_strides or 1, "an element stride", rank, 1, TMA_MAX_ELEMENT_STRIDE)
    if steps[-1] != 1:
        raise CompileError(f"TMA cannot skip along the last axis, got a stride of {steps[-1]}", fix="make it 1")
    if isinstance(t, ByteView) and t.dtype.bits < 8:
        _check_padding(t, storage, extents[-1], swizzle)
    value = _encoded(storage, extents, swizzle, l2_promotion, fill_nan, dtype=t.dtype, element_strides=steps)
    moved = tuple(-(-extent // step) for extent, step in zip(extents, steps, strict=True))
    return TensorMap(value, storage, moved, swizzle)


def tensor_map_im2col(
    t: Tensor,
    pixels: int,
    channels: int,
    *,
    lower: ShapeLike = 0,
    upper: ShapeLike = 0,
    stride: ShapeLike = 1,
    swizzle: int = 0,
    l2_promotion: int | None = None,
    fill_nan: bool = False,
) -> Im2colMap:
    """A map for loading `pixels` window positions by `channels` channels of a tensor [batch, *spatial, channels].

    Along each spatial axis the window's corner runs from `lower` to `size - 1 + upper` in steps of `stride`. For a
    convolution, lower = -padding_before and upper = padding_after - (window - 1) * dilation.
    """
    storage = _mappable(as_tensor(t, "hw.tensor_map_im2col"), list(IM2COL_CORNER_BITS), "an im2col map")
    rank = len(storage.sizes)
    reach = 2 ** (IM2COL_CORNER_BITS[rank] - 1)
    lowers = _per_axis(lower, f"at rank {rank}, a lower corner", rank - 2, -reach, reach - 1)
    uppers = _per_axis(upper, f"at rank {rank}, an upper corner", rank - 2, -reach, reach - 1)
    steps = _per_axis(stride, "an im2col stride", rank - 2, 1, TMA_MAX_ELEMENT_STRIDE)
    for axis, (low, high) in enumerate(zip(lowers, uppers, strict=True), start=1):
        rule = f"the corners must leave a position for the window, so axis {axis} of `{storage.name}` needs a size"
        size = storage.sizes[axis]
        demand(size > low - high, f"{rule} above {low - high}", "pad more, or use a smaller window", got=size)
    box = (
        constant_within(pixels, "an im2col box's pixels", 1, IM2COL_MAX_PIXELS),
        constant_within(channels, "an im2col box's channels", 1, TMA_MAX_BOX),
    )
    value = _encoded(
        storage, box, swizzle, l2_promotion, fill_nan, element_strides=(1, *steps, 1), lower=lowers, upper=uppers
    )
    return Im2colMap(value, storage, box, swizzle, lowers, uppers, steps)


def tensor_map_gather4(
    t: Tensor,
    tile_width: int,
    tile_height: int = ROWS_PER_GATHER,
    tile_stride: int | None = None,
    swizzle: int = 0,
    l2_promotion: int | None = None,
    *,
    rows: Index | None = None,
) -> Gather4Map:
    """A map for moving rows of a matrix, four at a time, in tiles of `tile_height` by `tile_width`.

    `t` is the matrix, or flat memory that holds `rows` rows (by default all that fit) `tile_stride` elements apart.
    The box is the tile's whole row, or with a swizzle one swizzle span of it.
    """
    source = as_tensor(t, "hw.tensor_map_gather4")
    width = constant_int(tile_width, "tile_width", least=1)
    height = constant_int(tile_height, "tile_height", least=1)
    if height % ROWS_PER_GATHER:
        raise CompileError(
            f"tile_height is a multiple of {ROWS_PER_GATHER}, got {height}", fix="round it up, and pad the rows with -1"
        )
    pitch = None if tile_stride is None else constant_int(tile_stride, "tile_stride", least=width)
    if source.ndim == 1:
        source = _as_rows(source, rows, width, pitch or width)
    elif rows is not None:
        source = source[:rows]
    storage = _mappable(source, [2], "a gather4 map")
    if pitch is not None and storage.strides:
        rule = f"tile_stride is {pitch}, so that must be the row stride of `{storage.name}`"
        matches = (storage.strides[0] == pitch) | (storage.sizes[0] == 1)
        demand(matches, rule, "leave tile_stride out for a 2-D tensor", got=storage.strides[0])
    box_width = swizzle // source.dtype.itemsize if swizzle_span(swizzle) else width
    constant_within(box_width, "without a swizzle, tile_width", 1, TMA_MAX_BOX)
    value = _encoded(storage, (1, box_width), swizzle, l2_promotion, False)
    return Gather4Map(value, storage, (ROWS_PER_GATHER, box_width), swizzle, height, width)


def _check_padding(view: ByteView, storage: Storage, row: int, swizzle: int) -> None:
    """The launcher checks the address."""
    if view.dtype is not dt.float4_e2m1fn or view.axis != view.ndim - 1:
        raise CompileError(
            f"TMA pads only float4_e2m1fn that is packed along the last axis, got {view!r}", fix="map the bytes"
        )
    if row != PADDING_MAP_ROW or swizzle not in (0, 128):
        raise CompileError(
            f"a map that pads 4-bit values has box rows of {PADDING_MAP_ROW} and a swizzle of 0 or 128, "
            f"got {row} and {swizzle}",
            fix="use those, or map the bytes if both operands have 4 bits",
        )
    assert storage.strides
    values = storage.sizes[-1] * 2
    rule = f"to pad 4-bit values, TMA needs a multiple of {PADDING_MAP_ROW} in each row of `{storage.name}`"
    demand(values % PADDING_MAP_ROW == 0, rule, "pad the rows with zeros", got=values)
    for pitch in storage.strides[:-1]:
        rule = (
            f"to pad 4-bit values, TMA needs each pitch of `{storage.name}` in multiples of {PADDING_MAP_ALIGN} bytes"
        )
        demand(pitch % PADDING_MAP_ALIGN == 0, rule, "pass a contiguous array", got=pitch)


def _as_rows(flat: Tensor, rows: Index | None, width: int, pitch: int) -> Tensor:
    storage = standalone(flat, "a gather4 map")
    assert storage.strides
    fitting = (storage.sizes[0] + (pitch - width)) // pitch
    count = fitting if rows is None else scalar_index(rows, "the number of rows")
    rule = f"`{storage.name}` must hold all its rows of {width} elements, {pitch} apart"
    demand(count <= fitting, rule, "pass a smaller number of rows", got=count)
    (stride,) = storage.strides
    return Tensor.whole(flat.restrided(storage.offset, (count, width), (stride * pitch, stride)))


def _per_axis(setting: object, what: str, count: int, least: int, most: int) -> Shape:
    items = tuple(setting) if isinstance(setting, tuple | list) else (setting,) * count
    if len(items) != count:
        raise CompileError(f"{what} is given for {len(items)} axes, and there are {count}", fix="give one per axis")
    return tuple(constant_within(item, what, least, most) for item in items)


@unobserved
def _mappable(t: Tensor, ranks: Sequence[int], what: str) -> Storage:
    if t.ndim not in ranks:
        allowed = f"{ranks[0]} to {ranks[-1]}" if len(ranks) > 1 else ranks[0]
        raise CompileError(f"{what} has rank {allowed}, got {t!r}", fix="reshape or index the tensor")
    storage, itemsize = standalone(t, what), t.dtype.itemsize
    assert storage.strides
    name = f"`{storage.name}`"
    for axis, size in enumerate(storage.sizes):
        demand(size >= 1, f"a tensor map cannot be empty, so axis {axis} of {name} needs a size", "skip the call")
        rule = f"TMA's coordinates have 32 bits, so axis {axis} of {name} has at most {MAX_SIZE} elements"
        demand(size <= MAX_SIZE, rule, "reshape it to more axes", got=size)
    rule = f"TMA needs the last axis of {name} to be contiguous, with a stride of 1"
    demand(storage.strides[-1] == 1, rule, "map its transpose, or pass a contiguous array", got=storage.strides[-1])
    for axis, stride in enumerate(storage.strides[:-1]):
        pitch, subject = stride * itemsize, f"the pitch of {name} along axis {axis}"
        rule = f"TMA needs {subject} to be a multiple of {TMA_ALIGN} bytes"
        demand(pitch % TMA_ALIGN == 0, rule, f"pad each row to a multiple of {TMA_ALIGN} bytes", got=pitch)
        rule = f"TMA needs {subject} to be positive and below {TMA_MAX_STRIDE} bytes"
        demand((pitch > 0) & (pitch < TMA_MAX_STRIDE), rule, "pass a contiguous array", got=pitch)
    rule = f"TMA needs the address of {name} to be a multiple of {TMA_ALIGN} bytes"
    fix = "start it on such an address, and put the rest into the coordinates"
    demand(storage.pointer.source["align"] % TMA_ALIGN == 0, rule, fix)
    demand(storage.offset * itemsize % TMA_ALIGN == 0, rule, fix)
    return storage


def _encoded(
    storage: Storage,
    box: Shape,
    swizzle: int,
    l2_promotion: object,
    fill_nan: bool,
    dtype: dt.DType | None = None,
    **attrs: object,
) -> Value:
    dtype = dtype or storage.value.dtype
    row_bytes = box[-1] * dtype.itemsize
    if row_bytes % TMA_ALIGN:
        raise CompileError(
            f"a box's row is a multiple of {TMA_ALIGN} bytes, got {row_bytes}",
            fix=f"make its last extent a multiple of {TMA_ALIGN // dtype.itemsize}",
        )
    if swizzle_span(swizzle) and row_bytes != swizzle:
        raise CompileError(
            f"a swizzled box's row must equal the swizzle's {swizzle} bytes, got {row_bytes} ({box[-1]} elements)",
            fix=f"make it {swizzle // dtype.itemsize} elements wide; a copy fills a wider buffer with several boxes",
        )
    if flag(fill_nan, "fill_nan") and dtype not in _TYPES_WITH_NAN:
        raise CompileError(f"TMA fills only floats of 16 bits or more with NaN, got {dtype}", fix="leave fill_nan out")
    return tracer().value(
        "tensor_map",
        [storage.value],
        Global("map", dtype, len(storage.sizes)),
        box=box,
        swizzle=swizzle,
        l2_promotion=choice(l2_promotion, "l2_promotion", (*L2_PROMOTIONS, None)) or 0,
        fill_nan=fill_nan or None,
        **attrs,
    )
