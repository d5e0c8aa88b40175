"""From a tile of products to attention's scores: which keys a query sees, the user's function, and the mask."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import tmajit as tj
from tmajit.language.memory import Eviction
from tmajit.ops._arguments import Arguments
from tmajit.ops._products import for_tma
from tmajit.ops._schedules import unless_given
from tmajit.ops._views import runs_up_to

Score = Callable[..., tj.Tile]  # of (s, b, h, i, j, *score_args)
ScoreArgument = tj.Tensor | tj.Scalar | None
Window = tuple[int | None, int | None]

_HEADS_TOGETHER = 16
_LONG_FORWARD, _LONG_BACKWARD = 768, 256  # keys of the mean sequence, from which balance pays for starting a block
_READS_A_HEAD = 16  # as `for_tma` counts them, so that four heads pay for a copy of the mask that they share
_FARTHEST = 2**48  # no sequence is as long, and an index this far off does not wrap


def checked_window(arguments: Arguments, window: Any, default: Window) -> Window:
    if window is None:
        return default
    is_pair = isinstance(window, tuple) and len(window) == 2
    if not (is_pair and all(side is None or (type(side) is int and side >= 0) for side in window)):
        rule = f"`window` is (left, right), each an int of 0 or more, or None for no limit; got {window!r}"
        raise arguments.refuse(rule, "pass (size - 1, 0) for a causal window of that size")
    left, right = (None if side is None or side >= _FARTHEST else side for side in window)
    return left, right


def check_score(arguments: Arguments, score: object) -> None:
    if score is not None and not callable(score):
        raise arguments.refuse(f"`score` must be a function, got {score!r}", "pass one of (s, b, h, i, j)")


def as_scores(returned: object, shape: tuple[int, ...]) -> tj.Tile:
    """What the user's function gave for a tile of this shape."""
    if not isinstance(returned, tj.Tile) or returned.shape != shape or not returned.dtype.is_float:
        raise tj.CompileError(
            f"`score` must return a float tile of its first argument's shape, got {returned!r}",
            fix="compute it from `s`; to hide keys, return tj.where(visible, s, -math.inf)",
        )
    return returned.astype(tj.float32)


class Band:
    """The keys that each query of one sequence sees. The last query stands at the last key."""

    def __init__(self, window: Window, queries: tj.Index, keys: tj.Index) -> None:
        self.left, self.right = window
        self.queries, self.keys = queries, keys
        self.earlier = keys - queries  # keys before the first query

    def keys_seen(self, first: tj.Index, count: int, step: int) -> tuple[tj.Index, tj.Index]:
        """The range that these queries see any of, from a multiple of `step`."""
        start = 0 if self.left is None else tj.maximum(self.earlier + first - self.left, 0) // step * step
        if self.right is None:
            return start, self.keys
        return start, tj.minimum(self.keys, self.earlier + first + (count + self.right))

    def queries_seeing(self, first: tj.Index, count: int, step: int) -> tuple[tj.Index, tj.Index]:
        """The range that sees any of these keys, from a multiple of `step`."""
        start = 0 if self.right is None else tj.maximum(first - self.earlier - self.right, 0) // step * step
        if self.left is None:
            return start, self.queries
        return start, tj.minimum(self.queries, first - self.earlier + (count + self.left))

    def sees(self, queries: tj.Tile, first_key: tj.Index, count: int) -> tj.Tile:
        """For a column of queries' numbers, and a run of keys."""
        end = self.keys if self.right is None else tj.minimum(self.keys, self.earlier + (1 + self.right) + queries)
        keys = first_key + tj.arange(count)
        return keys < end if self.left is None else (keys < end) & (self.earlier - self.left + queries <= keys)


class Sequences(NamedTuple):
    """The queries or the keys of a call: a batch or, with `offsets`, sequences that are packed into a batch of one."""

    offsets: tj.Tensor | None

    def extents(self, tensor: tj.Tensor, step: int) -> tuple[tj.Index, ...]:
        """For `tj.tiles`, over a tensor's batch, heads and length.

        Packed sequence `g` has the tiles from `first_tile(g)` on, which leaves at most one empty. So the launcher knows
        their number, and a tile finds its sequence by bisection.
        """
        if self.offsets is None:
            return tensor.shape[:3]
        return 1, tensor.shape[1], (tensor.shape[2] // step + self.offsets.shape[0] - 1) * step

    def first_tile(self, number: tj.Scalar, total: tj.Index, step: int) -> tj.Index:
        return self.start(number, total) // step + number

    @tj.function
    def located(
        self, origin: tuple[tj.Scalar, ...], tensor: tj.Tensor, step: int, *, from_end: bool = False
    ) -> tuple[tj.Scalar, tj.Scalar, tj.Scalar, tj.Scalar | bool]:
        """A tile's sequence, head, and position in the sequence, and whether it is empty."""
        batch, head, place = origin
        if self.offsets is None:
            return batch, head, place, False
        tile = (self.extents(tensor, step)[2] - step - place if from_end else place) // step
        low, high = batch * 0, self.offsets.shape[0] - 1
        while low + 1 < high:
            middle = (low + high) // 2
            is_reached = self.first_tile(middle, tensor.shape[2], step) <= tile
            low, high = tj.where(is_reached, middle, low), tj.where(is_reached, high, middle)
        number = tj.clip(low, 0, self.offsets.shape[0])
        index = tile - self.first_tile(number, tensor.shape[2], step)
        is_empty = (index < 0) | (index * step >= self.of(tensor, number).shape[1])
        return number, head, tj.clip(index, 0, (tensor.shape[2] - 1) // step) * step, is_empty

    def schedule(self, k: tj.Tensor, *, is_backward: bool) -> tj.Schedule | None:
        """With heads side by side, the packed tiles of one wave are alike. Long ones go to the next SM that is free."""
        if self.offsets is None:
            return None
        are_long = k.shape[2] >= (_LONG_BACKWARD if is_backward else _LONG_FORWARD) * (self.offsets.shape[0] - 1)
        return unless_given(tj.Schedule(group=_HEADS_TOGETHER, block_per_tile=bool(are_long)))

    def of(self, tensor: tj.Tensor, number: tj.Scalar) -> tj.Tensor:
        """One sequence's `[heads, length, ...]`."""
        if self.offsets is None:
            return tensor[number]
        return tensor[0, :, self.offsets[number] : self.offsets[number + 1]]

    def rows(self, tensor: tj.Tensor, number: tj.Scalar, first: tj.Index, count: int) -> tuple[tj.Tensor, Any]:
        """A view that is like `of` for a tile of `count` rows from `first`, and the row at which that tile starts.

        TMA clips only where a tensor ends. So of packed sequences, this takes the `count` rows that end with the tile's
        last, from a tensor that has such a run for every row.
        """
        if self.offsets is None:
            return tensor[number], first
        inside = tj.clip(self.of(tensor, number).shape[1] - first, 0, count)
        last = tj.maximum(self.start(number, tensor.shape[2]) + first + inside - 1, 0)
        return runs_up_to(tensor[0], 1, count)[last], count - inside

    def load(
        self,
        tensor: tj.Tensor,
        number: tj.Scalar,
        head: tj.Index,
        first: tj.Index,
        shape: tuple[int, int],
        evict: Eviction | None = None,
    ) -> tj.Tile:
        view, row = self.rows(tensor, number, first, shape[0])
        return tj.load(view[head], (row, 0), shape, evict=evict)

    def store(
        self,
        tensor: tj.Tensor,
        number: tj.Scalar,
        head: tj.Index,
        first: tj.Index,
        tile: tj.Tile,
        reduce: tj.Reduction | None = None,
    ) -> None:
        view, row = self.rows(tensor, number, first, tile.shape[0])
        tj.store(view[head], (row, 0), tile, reduce=reduce)

    def start(self, number: tj.Scalar, total: tj.Index) -> tj.Index:
        """Where `of` begins along a length of `total`."""
        return 0 if self.offsets is None else tj.clip(self.offsets[number].astype(tj.int64), 0, total)


@dataclass(frozen=True)
class Mask:
    """An array that broadcasts to `[batch, heads, queries, keys]`. `spans` is false for an axis of one element."""

    array: tj.Tensor
    spans: tuple[bool, ...]

    @staticmethod
    def of(mask: tj.Tensor) -> "Mask":
        """An axis that repeats one element is cut to it, since TMA takes no stride of 0."""
        for _ in range(4 - mask.ndim):
            mask = mask[None]
        spans = [bool((size != 1) & (stride != 0)) for size, stride in zip(mask.shape, mask.strides, strict=True)]
        return Mask(mask[tuple(slice(None if each else 1) for each in spans)], tuple(spans))

    def aligned(self, heads: tj.Index) -> "Mask":
        """With rows that TMA can read, if enough heads share them to pay for a copy."""
        return self if self.spans[1] else Mask(for_tma(self.array, heads * _READS_A_HEAD), self.spans)

    def _place(self, corner: tuple[tj.Index, ...]) -> tuple[tj.Tensor, tuple[tj.Index, ...]]:
        batch, head, *at = (index if spans else 0 for index, spans in zip(corner, self.spans, strict=True))
        return self.array[batch, head], tuple(at)

    def applied(self, scores: tj.Tile, corner: tuple[tj.Index, ...]) -> tj.Tile:
        shape = [extent if spans else 1 for extent, spans in zip(scores.shape, self.spans[2:], strict=True)]
        tile = tj.load(*self._place(corner), shape)
        return tj.where(tile, scores, -math.inf) if tile.dtype is tj.bool else scores + tile.astype(tj.float32)

    def add(self, tile: tj.Tile, corner: tuple[tj.Index, ...]) -> None:
        """The reverse of broadcasting."""
        summed = tuple(axis for axis in (0, 1) if not self.spans[2 + axis])
        tj.store(*self._place(corner), tile.sum(summed, keepdims=True) if summed else tile, reduce="add")
