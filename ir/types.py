"""The types of IR values."""

import math
from dataclasses import dataclass

from tmajit.ir.dtypes import DType, uint8
from tmajit.ir.layouts import SWIZZLES, Layout, Shape, SharedLayout, round_up


@dataclass(frozen=True)
class Tile:
    """Values in registers. Rank 0 is a scalar, which every thread holds; other tiles get a layout from a pass."""

    shape: Shape
    dtype: DType
    layout: Layout | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Shared:
    """The address of a tile in shared memory."""

    shape: Shape
    dtype: DType
    layout: SharedLayout

    @property
    def nbytes(self) -> int:
        """Bytes of one slot, padding included."""
        return self.layout.size(self.shape)


@dataclass(frozen=True)
class Global:
    """A "pointer" (rank 0), "tensor", "view" or tensor "map" over global memory."""

    kind: str
    dtype: DType
    rank: int = 0


@dataclass(frozen=True)
class Handle:
    """A "barrier" (an mbarrier's address), a "channel" or a "variable"."""

    kind: str


Type = Tile | Shared | Global | Handle

BARRIER = Handle("barrier")
CHANNEL = Handle("channel")
VARIABLE = Handle("variable")


def scalar(dtype: DType) -> Tile:
    return Tile((), dtype)


def raw_bytes(nbytes: int) -> Shared:
    """Room for buffers of any type and swizzle."""
    row, size = SWIZZLES[0], round_up(nbytes, 8 * SWIZZLES[0])
    return Shared((size // row, row), uint8, SharedLayout(1, row, size, row))
