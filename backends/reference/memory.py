"""Tensors, views and clipped accesses on numpy arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tmajit.backends.reference.arithmetic import ELEMENTWISE, Array, is_float, rounded
from tmajit.ir.dtypes import dtype_named
from tmajit.ir.errors import ArgumentError


@dataclass(frozen=True)
class Pointer:
    name: str
    memory: Array  # every element from the argument's lowest address to its highest
    first: int  # where in `memory` the argument starts

    @staticmethod
    def to(array: Array, name: str) -> "Pointer":
        if not array.size:
            return Pointer(name, np.empty(0, array.dtype), 0)
        reaches = [
            (size - 1) * stride // array.itemsize for size, stride in zip(array.shape, array.strides, strict=True)
        ]
        lowest = np.flip(np.atleast_1d(array), tuple(axis for axis, reach in enumerate(reaches) if reach < 0))
        # `as_strided` knows only numpy's own dtypes.
        words = as_strided(lowest.view(f"u{array.itemsize}"), (sum(map(abs, reaches)) + 1,), (array.itemsize,))
        return Pointer(name, words.view(array.dtype), -sum(reach for reach in reaches if reach < 0))


@dataclass(frozen=True)
class Strided:
    pointer: Pointer
    offset: int
    sizes: Sequence[int]
    strides: Sequence[int]

    def locate(self, at: Sequence[Array]) -> tuple[Array, Array]:
        """Each coordinate's position in memory, and whether it has one."""
        position = np.asarray(self.pointer.first + self.offset)
        inside = np.asarray(True)
        for coordinate, size, stride in zip(at, self.sizes, self.strides, strict=True):
            position = position + coordinate * stride
            inside = inside & (coordinate >= 0) & (coordinate < size)
        return position, inside


@dataclass(frozen=True)
class Patches:
    """The [taps, pixels, channels] reading of a channels-last tensor."""

    image: Strided
    outputs: Sequence[int]
    settings: dict[str, Any]

    @property
    def pointer(self) -> Pointer:
        return self.image.pointer

    def locate(self, at: Sequence[Array]) -> tuple[Array, Array]:
        tap, pixel, channel = at
        spatial: list[Array] = []
        for axis in reversed(range(len(self.outputs))):
            tap, within_window = np.divmod(tap, self.settings["window"][axis])
            pixel, output = np.divmod(pixel, self.outputs[axis])
            corner = output * self.settings["stride"][axis] - self.settings["padding"][axis][0]
            spatial.insert(0, corner + within_window * self.settings["dilation"][axis])
        return self.image.locate([pixel, *spatial, channel])


@dataclass(frozen=True)
class View:
    tensor: Strided | Patches
    lo: Sequence[int]
    hi: Sequence[int]

    def _locate(self, at: Sequence[Array], shape: tuple[int, ...]) -> tuple[Array, Array]:
        position, inside = self.tensor.locate(at)
        for coordinate, lo, hi in zip(at, self.lo, self.hi, strict=True):
            inside = inside & (coordinate >= lo) & (coordinate < hi)
        inside = np.broadcast_to(inside, shape)
        return np.broadcast_to(position, shape)[inside], inside

    def read(self, at: Sequence[Array], fill: Array) -> Array:
        """`fill` has the result's shape and type."""
        positions, inside = self._locate(at, fill.shape)
        result = fill.copy()
        result[inside] = self.tensor.pointer.memory[positions]
        return result

    def write(self, at: Sequence[Array], tile: Array, reduce: str | None) -> Array:
        """Returns what each element of the tile found in memory."""
        pointer = self.tensor.pointer
        if not pointer.memory.flags.writeable:
            raise ArgumentError(f"the kernel writes to `{pointer.name}`, which is read-only", fix="pass a copy")
        positions, inside = self._locate(at, tile.shape)
        values = tile[inside]
        found = np.zeros_like(values)
        waiting = np.arange(len(positions))
        while len(waiting):  # elements with one address take turns
            _, firsts = np.unique(positions[waiting], return_index=True)
            turn = waiting[firsts]
            found[turn] = pointer.memory[positions[turn]]
            pointer.memory[positions[turn]] = _combined(reduce, found[turn], values[turn])
            waiting = np.delete(waiting, firsts)
        result = np.zeros(tile.shape, tile.dtype)
        result[inside] = found
        return result


def _combined(reduce: str | None, old: Array, new: Array) -> Array:
    if reduce in (None, "exchange"):
        return new
    if reduce in ("inc", "dec"):
        count, limit = (x.view(f"u{x.itemsize}") for x in (old, new))
        if reduce == "inc":
            return np.where(count >= limit, 0, count + 1).view(old.dtype)
        return np.where((count == 0) | (count > limit), limit, count - 1).view(old.dtype)
    if is_float(old) and old.itemsize < 4:
        return rounded(_combined(reduce, old.astype(np.float32), new.astype(np.float32)), dtype_named(old.dtype.name))
    if is_float(old) and reduce != "add":  # a NaN gives way to a number
        old, new = np.where(np.isnan(old), new, old), np.where(np.isnan(new), old, new)
    return ELEMENTWISE[reduce](old, new)


def tile_coordinates(at: Sequence[Array], axes: Sequence[int], shape: tuple[int, ...]) -> list[Array]:
    """The coordinates of a tile's elements, from its origin or, along an axis that is gathered, from its rows."""
    coordinates = list(at)
    for position, axis in enumerate(axes):
        line = at[axis] if at[axis].ndim else at[axis] + np.arange(shape[position])
        coordinates[axis] = line.reshape([-1 if other == position else 1 for other in range(len(shape))])
    return coordinates
