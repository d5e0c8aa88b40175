"""Random numbers from Philox 4x32-10. Each depends on its seed and its counter alone."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tmajit.ir.dtypes import float32, uint32, uint64
from tmajit.ir.errors import CompileError
from tmajit.language.core import padding, widening
from tmajit.language.core.context import builder, unobserved
from tmajit.language.core.operands import as_tile, common_shape, convert, kind_of, tile_type
from tmajit.language.core.promotion import as_number
from tmajit.language.core.tile import Index, Operand, Tile, describe
from tmajit.language.elementwise import cos, fma, log, sqrt

__all__ = ["bits", "normal", "uniform", "words"]

_WORDS = 4
_MANTISSA_BITS = 24


@unobserved
def words(seed: Index, counters: Index | Sequence[Index]) -> tuple[Tile, Tile, Tile, Tile]:
    """All four uint32 words of each counter's block, for the cost of one.

    `counters` is an integer tile of up to 64 bits, or a tuple of up to four of 32 bits each. They broadcast together.
    """
    key = _integer(seed, "a seed")
    if not isinstance(counters, tuple | list):
        given = [_integer(counters, "a counter")]
        counter = _halves(given[0])
    elif 1 <= len(counters) <= _WORDS:
        given = [_integer(word, "a counter") for word in counters]
        counter = [_halves(word)[0] for word in given]
    else:
        raise CompileError(
            f"a counter has 1 to {_WORDS} words, got a {describe(counters)}",
            fix="merge some, as in `batch * heads + head`",
        )
    shape = common_shape([key, *given])
    operands = [convert(word, uint32, shape) for word in (*counter, *[0] * (_WORDS - len(counter)), *_halves(key))]
    state = padding.of_elementwise(shape, [key, *given])

    def word(number: int) -> Tile:
        return Tile(builder().value("philox", operands, tile_type(shape, uint32), word=number), padding=state)

    return word(0), word(1), word(2), word(3)


def bits(seed: Index, counters: Index | Sequence[Index]) -> Tile:
    """32 random bits for each counter, as uint32: the first of its `words`."""
    return words(seed, counters)[0]


@unobserved
def uniform(seed: Index, counters: Index | Sequence[Index]) -> Tile:
    """A float32 in [0, 1) for each counter: its upper 24 `bits` as a fraction."""
    return _fraction(bits(seed, counters))


@unobserved
def normal(seed: Index, counters: Index | Sequence[Index]) -> Tile:
    """A standard normal float32 for each counter, from its first two `words` by the Box-Muller transform."""
    first, second, _, _ = words(seed, counters)
    above_zero = fma(first.astype(float32), 2.0**-32, 2.0**-33)
    return sqrt(-2 * log(above_zero)) * cos(2 * math.pi * _fraction(second))


def _fraction(word: Tile) -> Tile:
    return (word >> uint32.bits - _MANTISSA_BITS).astype(float32) * 2.0**-_MANTISSA_BITS


def _integer(x: object, what: str) -> Operand:
    operand = x if isinstance(x, Tile) else as_number(x)
    if operand is None or not kind_of(operand).dtype.is_integer:
        raise CompileError(
            f"{what} must be an integer, got {describe(x)}",
            fix="pass an int or an integer tile; `t[0]` reads one from a tensor",
        )
    if not isinstance(operand, Tile) and not -(2**63) <= operand < 2**64:
        raise CompileError(f"{what} has at most 64 bits, got {operand}", fix="take it modulo 2**64")
    return operand


def _halves(x: Operand) -> list[Operand]:
    """The low and the high word of its exact value, as an index would take it."""
    if not isinstance(x, Tile):
        return [int(x) % 2**32, (int(x) >> 32) % 2**32]
    whole = widening.widened(as_tile(x), uint64)
    return [whole.astype(uint32), (whole >> 32).astype(uint32)]
