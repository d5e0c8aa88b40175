"""Exact ways to hand a float32 to tensor cores that take 16 bits: as a sum of pieces, or as two factors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tmajit.ir.builder import Builder
from tmajit.ir.core import Value
from tmajit.ir.dtypes import DType, bfloat16, float32, uint32
from tmajit.ir.types import Type

LEAST_NORMAL = 2.0**-126
_GAINS = 2.0**7, 2.0**9  # the most that leaves each piece no larger than the first

# Bits of a float32.
_HIGH_HALF, _LOW_HALF = 0xFFFF0000, 0xFFFF
_EXPONENT, _SIGN_AND_FRACTION, _ONE = 0x7F800000, 0x807FFFFF, 0x3F800000


class Piece(NamedTuple):
    """It stands for `tile / gain`."""

    tile: Value
    gain: float = 1


class Pair(NamedTuple):
    """The operands of one dot, whose result is `gain` times too large."""

    left: Value
    right: Value
    gain: float


def cut(b: Builder, tile: Value, count: int, *, may_be_tiny: bool) -> list[Piece]:
    """The largest bfloat16 pieces of a float32 tile. Three hold all of it.

    bfloat16 ends 16 bits before float32 does, so where those bits count, the lesser pieces are scaled up.
    """
    tile = b.add(tile, 0)  # which gives any NaN a bit in its high half
    bits = b.bitcast(tile, uint32)
    if may_be_tiny:  # it is rounded away from 0, which would make NaN of an infinity in the other operand
        is_subnormal = b.apply("lt", b.apply("abs", tile), LEAST_NORMAL)
        bits = b.select(is_subnormal, b.add(bits, _LOW_HALF), bits)
    taken = b.bitcast(b.apply("and", bits, _HIGH_HALF), float32)  # rounding could overflow
    pieces, rest = [Piece(b.cast(taken, bfloat16))], tile
    for gain in (_GAINS if may_be_tiny else (1, 1))[: count - 1]:
        rest = _times(b, b.sub(rest, taken), gain)
        pieces.append(Piece(b.cast(rest, bfloat16), pieces[-1].gain * gain))
        taken = b.cast(pieces[-1].tile, float32)
    return pieces


def lesser_sum(b: Builder, pairs: Sequence[Pair], type_: Type) -> Value:
    """Of the products of all but the first pieces, smallest first.

    The product of the first pieces puts infinities and NaN where the dot would, so any that arise here are dropped.
    """
    total = b.const(0, type_)
    if not pairs:
        return total
    for (left, right, gain), following in zip(pairs, [*(pair.gain for pair in pairs[1:]), 1], strict=True):
        total = _times(b, b.value("dot", [left, right, total], type_), following / gain)
    return b.select(b.apply("lt", b.apply("abs", total), math.inf), total, 0)


def factors(b: Builder, scale: Value, dtype: DType) -> tuple[Value, Value]:
    """One for an operand of this type, which it leaves exact, and a finite one for the product.

    The product of bfloat16 operands might leave float32's range without the scale's power of two. That of float16 ones
    cannot, and they take only an infinity, whose terms may have either sign.
    """
    size = b.apply("abs", scale)
    if dtype is not bfloat16:
        is_finite = b.apply("lt", size, math.inf)
        return b.select(is_finite, 1, scale), b.select(is_finite, scale, 1)
    bits, is_normal = b.bitcast(scale, uint32), b.apply("le", LEAST_NORMAL, size)
    power = b.bitcast(b.apply("and", bits, _EXPONENT), float32)
    fraction = b.bitcast(b.apply("or", b.apply("and", bits, _SIGN_AND_FRACTION), _ONE), float32)
    return b.select(is_normal, power, LEAST_NORMAL), b.select(is_normal, fraction, b.mul(scale, 1 / LEAST_NORMAL))


def constant_factors(scale: float, dtype: DType) -> tuple[float, float]:
    """The same, for a normal number."""
    power = 2.0 ** (math.frexp(scale)[1] - 1) if dtype is bfloat16 else 1
    return power, scale / power


def _times(b: Builder, tile: Value, factor: float) -> Value:
    return tile if factor == 1 else b.mul(tile, factor)
