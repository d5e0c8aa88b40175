"""Sorting. An element and its position become one unsigned key, and the IR sorts keys from the greatest down."""

from __future__ import annotations

from tmajit.ir import dtypes
from tmajit.ir.dtypes import bool_, int64, uint8, uint32, uint64
from tmajit.ir.errors import CompileError
from tmajit.language.core import widening
from tmajit.language.core.context import builder, unobserved
from tmajit.language.core.operands import constant_axis, constant_flag, constant_int, convert
from tmajit.language.core.promotion import as_numeric_kind
from tmajit.language.core.tile import Tile, describe
from tmajit.language.elementwise import isnan, where
from tmajit.language.shapes import arange, broadcast_to, concatenate, reshape

# Taking the greatest key again and again is less work than a sort, for a few keys.
_STEPS_PER_PICK = 4  # of the sorting network, which cost as much
_MOST_PICKED = 16


@unobserved
def sort(x: Tile, axis: int | None = -1, descending: bool = False) -> Tile:
    """The elements in order along `axis`. It is stable, and NaN comes last in either direction."""
    keys = _Keys("sort", x, axis, descending)
    if not keys.x.dtype.is_float:  # equal integers cannot be told apart
        return keys.values(*_sorted([keys.ranks()], keys.axis))
    return keys.values(*keys.unpacked(_sorted(keys.packed(), keys.axis)))


@unobserved
def argsort(x: Tile, axis: int | None = -1, descending: bool = False) -> Tile:
    """The positions along `axis` from which `sort` takes its elements."""
    keys = _Keys("argsort", x, axis, descending)
    _, tags = keys.unpacked(_sorted(keys.packed(), keys.axis))
    return keys.positions(tags)


@unobserved
def topk(x: Tile, k: int) -> tuple[Tile, Tile]:
    """The `k` greatest elements along the last axis, and their positions: the start of a descending sort."""
    keys, k = _Keys("topk", x, -1, True), constant_int(k, "topk's k", least=1)
    if k > keys.length:
        raise CompileError(
            f"topk cannot take {k} elements from a last axis of {keys.length}", fix=f"pass a k of at most {keys.length}"
        )
    words = keys.packed()
    levels = (keys.length - 1).bit_length()
    steps = levels * (levels + 1) // 2
    if len(words) == 1 and k <= min(steps // _STEPS_PER_PICK, _MOST_PICKED):
        words = [_picked(words[0], k)]
    else:
        words = [word[..., :k] for word in _sorted(words, keys.axis)]
    ranks, tags = keys.unpacked(words)
    return keys.values(ranks, tags), keys.positions(tags)


def _sorted(words: list[Tile], axis: int) -> list[Tile]:
    values = [word.value for word in words]
    return [Tile(value) for value in builder().op("sort", values, [x.type for x in values], axis=axis).results]


def _picked(keys: Tile, count: int) -> Tile:
    picked = [keys.max(-1, keepdims=True)]
    while len(picked) < count:
        keys = where(keys == picked[-1], 0, keys)
        picked.append(keys.max(-1, keepdims=True))
    return concatenate(picked, -1)


class _Keys:
    """A key is a rank, which is greater for what comes earlier, and then a tag.

    The tag counts positions backwards. Its lowest bit keeps a float's sign, since -0 and 0 have one rank.
    """

    def __init__(self, name: str, x: object, axis: int | None, descending: bool) -> None:
        if not isinstance(x, Tile) or not x.shape:
            raise CompileError(
                f"{name} takes a tile with at least one axis, got {describe(x)}",
                fix="read one with tj.load, or make one of scalars with tj.stack",
            )
        self.x = widening.as_ordered(x.astype(as_numeric_kind(x.kind).dtype) if x.dtype in dtypes.CODES else x)
        if axis is None:
            self.x, axis = reshape(self.x, (-1,)), 0
        self.axis, self.descending = constant_axis(axis, self.x.ndim), constant_flag(descending, "descending")
        self.length, self.width = self.x.shape[self.axis], self.x.dtype.bits
        self.sign, self.ones = 1 << self.width - 1, (1 << self.width) - 1
        self.unsigned = dtypes.BY_NAME[f"uint{self.width}"]
        self.tag_width = (self.length - 1).bit_length() + 1
        self.word = uint32 if self.width + self.tag_width <= uint32.bits else uint64
        self.shift = self.tag_width if self.word is uint32 else uint32.bits

    def bits(self) -> Tile:
        return self.x.view(self.unsigned).astype(uint64 if self.width == uint64.bits else uint32)

    def ranks(self) -> Tile:
        bits = self.bits()
        if self.x.dtype.is_float:
            bits = where(bits > self.sign, bits ^ self.ones, bits | self.sign)
        elif self.x.dtype.kind == "int":
            bits = bits ^ self.sign
        ranks = bits if self.descending else bits ^ self.ones
        return where(isnan(self.x), 0, ranks) if self.x.dtype.is_float else ranks

    def packed(self) -> list[Tile]:
        backwards = arange(2 * self.length - 2, -1, -2, uint32)
        tags = broadcast_to(reshape(backwards, (-1, *[1] * (self.x.ndim - 1 - self.axis))), self.x.shape)
        if self.x.dtype.is_float:
            tags = tags | (self.bits() >> self.width - 1).astype(uint32)
        if self.width == uint64.bits:
            return [self.ranks(), tags]
        return [Tile((self.ranks().astype(self.word) << self.shift | Tile(tags.value)).value)]

    def unpacked(self, words: list[Tile]) -> tuple[Tile, Tile]:
        ranks = words[0] if len(words) > 1 else (words[0] >> self.shift).astype(uint32)
        return ranks, words[-1].astype(uint32) & (1 << self.tag_width) - 1

    def values(self, ranks: Tile, tags: Tile | None = None) -> Tile:
        bits, dtype = ranks if self.descending else ranks ^ self.ones, self.x.dtype
        if dtype.is_float:
            assert tags is not None
            magnitude = where(bits >= self.sign, bits, ~bits) & self.sign - 1
            bits = magnitude | (tags & 1).astype(bits.dtype) << self.width - 1
        elif dtype.kind == "int":
            bits = bits ^ self.sign
        found = bits.astype(uint8) != 0 if dtype is bool_ else bits.astype(self.unsigned).view(dtype)
        return Tile(found.value, self.x.weak)

    def positions(self, tags: Tile) -> Tile:
        return self.length - 1 - Tile(convert(tags >> 1, int64), weak=True)
