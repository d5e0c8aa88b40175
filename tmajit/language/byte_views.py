"""A tensor of bytes, seen as values of another type."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, cast

from tmajit.ir import dtypes as dt
from tmajit.ir.dtypes import DType
from tmajit.ir.errors import CompileError
from tmajit.ir.types import scalar
from tmajit.language.core.context import builder, unobserved
from tmajit.language.core.operands import (
    as_index,
    as_indices,
    as_operand,
    as_tile,
    as_tuple,
    constant_int,
    constant_shape,
    convert,
    expanded_key,
    index_value,
    permutation,
)
from tmajit.language.core.promotion import fitted
from tmajit.language.core.tile import Index, Scalar, ShapeLike, Tile, TileLike, unpacked
from tmajit.language.shapes import bytes_of_nibbles, nibbles_of
from tmajit.language.tensor import TENSOR_RULES, Tensor


@dataclass(frozen=True, eq=False, repr=False)
class ByteView:
    """What `Tensor.view` gives. It can be indexed and transposed, and tiles can be read from it and written to it."""

    bytes: Tensor
    dtype: DType
    axis: int | None  # along which a byte holds two values

    __iter__ = None  # or Python would index it for ever

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.bytes.ndim

    @property
    def shape(self) -> tuple[Scalar, ...]:
        """Its sizes, in values."""
        return tuple(2 * size if axis == self.axis else size for axis, size in enumerate(self.bytes.shape))

    @property
    def T(self) -> ByteView:
        """The view with its axes reversed."""
        return self.transpose()

    def transpose(self, *axes: ShapeLike) -> ByteView:
        """Axis i of the view is `axes[i]`. With no arguments the axes are reversed."""
        order = permutation(unpacked(axes), self.ndim)
        return replace(
            self, bytes=self.bytes.transpose(order), axis=None if self.axis is None else order.index(self.axis)
        )

    def __getitem__(self, key: Any) -> Any:
        """As for a tensor, except that the axis of a 4-bit type's pairs stays whole."""
        items, axis = expanded_key(key, self.ndim, repr(self)), None
        if self.axis is not None:
            position = [at for at, item in enumerate(items) if item is not None][self.axis]
            item = items[position]
            if not isinstance(item, slice) or any(each is not None for each in (item.start, item.stop, item.step)):
                raise CompileError(
                    f"axis {self.axis} of {self!r} has two values to a byte, so it cannot be indexed or sliced",
                    fix="slice the bytes before .view, or read single elements with tj.take",
                )
            axis = sum(each is None or isinstance(each, slice) for each in items[:position])
        selected = self.bytes[cast(Any, tuple(items))]
        return selected.view(self.dtype) if isinstance(selected, Tile) else ByteView(selected, self.dtype, axis)

    def __repr__(self) -> str:
        return f"{self.dtype} view of the {self.bytes!r}"

    # The rest serves the module `memory`.

    @unobserved
    def position(self, at: object) -> tuple[Any, ...]:
        """In bytes."""
        return tuple(_halved(each) if axis == self.axis else each for axis, each in enumerate(as_tuple(at)))

    def extents(self, shape: object) -> tuple[int, ...]:
        """In bytes."""
        extents = constant_shape(shape)
        return tuple(_half_of(each, "extent") if axis == self.axis else each for axis, each in enumerate(extents))

    def check_has_rows(self, function: str) -> None:
        if self.axis == 0:
            raise CompileError(
                f"{function} takes whole rows, and each byte of {self!r} lies in two", fix="use the untransposed view"
            )

    def filler(self, fill: TileLike | None) -> TileLike | None:
        """The byte that holds `fill`."""
        if fill is None:
            return None
        value = as_operand(fill)
        if isinstance(value, Tile) and value.shape:
            raise CompileError(f"the `fill` of {self!r} must be a number or a scalar", fix="use tj.where on the tile")
        if isinstance(value, Tile):
            code = Tile(convert(value, self.dtype)).view(dt.uint8 if self.axis is None else dt.uint4).astype(dt.uint8)
            return (code if self.axis is None else code | code << 4).view(self.bytes.dtype)
        number = int(self.dtype.dtype.type(fitted(value, self.dtype)).view("u1"))
        byte = dt.uint8.dtype.type(number if self.axis is None else number * 0x11)
        return byte.view(self.bytes.dtype.dtype)

    @unobserved
    def decoded(self, loaded: Tile) -> Tile:
        return loaded.view(self.dtype) if self.axis is None else nibbles_of(loaded, self.dtype, self.axis)

    @unobserved
    def encoded(self, tile: TileLike, reduce: object) -> Tile:
        if reduce is not None:
            raise CompileError(f"{self!r} takes no reducing writes", fix="reduce into a tensor of a wider type")
        values = Tile(convert(as_operand(tile), self.dtype))
        if values.ndim != self.ndim:
            raise CompileError(
                f"the stored tile has shape {values.shape}, but it is for {self!r}",
                fix="match the ranks with tile[None] or .reshape",
            )
        if self.axis is not None:
            _half_of(values.shape[self.axis], "extent")
            values = bytes_of_nibbles(values, self.axis)
        return values.view(self.bytes.dtype)

    def holders(self, indices: object) -> tuple[Index, ...]:
        """The indices of the bytes that hold these elements."""
        at = [as_indices(index, "an index") for index in as_tuple(indices)]
        return tuple(index // 2 if axis == self.axis else index for axis, index in enumerate(at))

    @unobserved
    def picked(self, holders: Tile, indices: object) -> Tile:
        if self.axis is None:
            return holders.view(self.dtype)
        shift = as_tile(as_indices(as_tuple(indices)[self.axis], "an index") % 2 * 4)
        return (holders.view(dt.uint8) >> shift.astype(dt.uint8)).astype(dt.uint4).view(self.dtype)


def _half_of(number: object, what: str) -> int:
    half, odd = divmod(constant_int(number, what), 2)
    if odd:
        raise CompileError(
            f"a tile of 4-bit values covers whole bytes, so its {what} along them must be even, got {number}",
            fix="use an even one, or read single elements with tj.take",
        )
    return half


def _halved(coordinate: object) -> Index:
    index = as_index(coordinate, "a coordinate")
    if not isinstance(index, Tile):
        return _half_of(index, "position")
    return Tile(builder().value("halve", [index_value(index)], scalar(dt.int64)), weak=True, padding=index.padding)


def view(t: Tensor, dtype: DType) -> ByteView:
    if t.dtype not in (dt.uint8, dt.int8) or dtype.bits > 8 or dtype is dt.bool_:
        raise CompileError(
            f"a tensor of uint8 or int8 can be viewed as a number type of 4 or 8 bits, got {t!r} and {dtype}",
            fix="load a tile, and take .view of that",
        )
    if dtype.bits == 4 and not t.ndim:
        raise CompileError(f"{t!r} has no axis along which to view it as {dtype}", fix="add one with t[None]")
    return ByteView(t, dtype, t.ndim - 1 if dtype.bits == 4 else None)


TENSOR_RULES.view = view
