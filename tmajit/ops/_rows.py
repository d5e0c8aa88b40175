"""Ops along the last axis. A row that fits the registers is read once, and a longer one once for each pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypedDict

import tmajit as tj
from tmajit.ops._views import plane, power_of_2

RANKS = range(1, 65)
TILE = 4096
_WIDEST = 32768  # elements: 32 for each of a block's 1024 threads
_CHUNK = 8192

Chunks = Callable[[tj.Index], tj.Tile]  # gives the tile that starts at a column


class Tiling(TypedDict):
    tile: tuple[int, int]
    whole: bool


def tiling_of(x: tj.Tensor, held: int = 1) -> Tiling:
    """For a kernel that holds this many tiles at once."""
    width = power_of_2(x.shape[-1], 1, 2 * _WIDEST)
    if width * held > _WIDEST:
        return {"tile": (1, _CHUNK), "whole": False}
    return {"tile": (min(max(1, TILE // width), 256), width), "whole": True}


def only_chunk(tile: tj.Tile) -> Chunks:
    widened = tile.astype(tj.float32)
    return lambda _: widened


@dataclass(frozen=True)
class Rows:
    """Those of one tile, from `first`. If they are `whole`, they have only one chunk."""

    leading: Sequence[tj.Index]
    first: tj.Index
    width: tj.Scalar
    tile: tuple[int, int]
    whole: bool

    def of(self, tensor: tj.Tensor) -> Chunks:
        source = plane(tensor, self.leading)
        return self.kept(lambda column: tj.load(source, (self.first, column), self.tile).astype(tj.float32))

    def kept(self, chunks: Chunks) -> Chunks:
        """Computed only once, if the registers hold it."""
        return only_chunk(chunks(0)) if self.whole else chunks

    @tj.function
    def sum(self, chunks: Chunks) -> tj.Tile:
        if self.whole:
            return chunks(0).sum(1, keepdims=True)
        total = tj.zeros(self.tile, tj.float32)
        for column in range(0, self.width, self.tile[1]):
            total += chunks(column)
        return total.sum(1, keepdims=True)

    def store(self, tensor: tj.Tensor, chunks: Chunks) -> None:
        target = plane(tensor, self.leading)
        self.for_each(lambda column: tj.store(target, (self.first, column), chunks(column)))

    @tj.function
    def for_each(self, action: Callable[[tj.Index], None]) -> None:
        for column in (0,) if self.whole else range(0, self.width, self.tile[1]):
            action(column)
