"""sin and cos for `expand_math`.

A tile cannot branch per element, so every input takes the exact reduction of Payne and Hanek. With |x| = m * 2^e, the
bits of 1 / (2 pi) above 2^-e give whole turns and drop out. A window of those that follow, times the integer m, is the
angle as a fixed-point fraction of a turn.
"""

import math

import numpy as np

from tmajit.ir import dtypes as dt
from tmajit.passes.lower import math_coefficients as fitted
from tmajit.passes.lower.math_terms import Term, fma, polynomial, select, with_sign_of

WORD_BITS = 32
WORD_MASK = 2**WORD_BITS - 1
# Enough for the mantissa, the result's precision, and the zeros that lead it when x is nearest a multiple of pi / 2.
WINDOW_WORDS = {32: 3, 64: 6}


def sin(x: Term) -> Term:
    quadrant, angle = _reduce(abs(x))
    return with_sign_of(x, _sine_in(quadrant, angle))


def cos(x: Term) -> Term:
    quadrant, angle = _reduce(abs(x))
    return _sine_in(quadrant + 1, angle)


def _sine_in(quadrant: Term, angle: Term) -> Term:
    """sin(quadrant * pi / 2 + angle)."""
    square = angle * angle
    sine = fma(polynomial(square, fitted.SIN) * square, angle, angle)
    cosine = fma(polynomial(square, fitted.COS), square, 1)
    value = select(quadrant.has_bit(0), cosine, sine)
    return select(quadrant.has_bit(1), -value, value)


def _reduce(x: Term) -> tuple[Term, Term]:
    """(quadrant, angle) with |angle| <= 1, for x >= 0. The angle is NaN unless x is finite."""
    words = _turns(x)
    phase = words[0] << WORD_BITS | words[1]
    tail = words[2] << WORD_BITS | words[3] if x.dtype is dt.float64 else None
    if tail is not None:
        phase = phase + (tail >> 63)  # the tail is read as signed, so that the two parts cannot cancel
    quadrant = (phase + 2**61) >> 62
    rest = (phase - (quadrant << 62)).bitcast(dt.int64).cast(x.dtype)
    if tail is not None:
        rest = fma(tail.bitcast(dt.int64).cast(x.dtype), 2.0**-64, rest)
    angle = select(x < math.inf, rest * (math.tau * 2.0**-64), math.nan)
    needs_reducing = (x < 1).apply("not")
    return select(needs_reducing, quadrant.cast(dt.uint32), 0), select(needs_reducing, angle, x)


def _turns(x: Term) -> list[Term]:
    """The fraction of x / (2 pi), for x >= 1: 32-bit words held in uint64, most significant first."""
    info = np.finfo(x.dtype.dtype)
    bits = x.bitcast(dt.dtype_named(f"uint{x.dtype.bits}"))
    exponent = (bits >> info.nmant).cast(dt.uint32) - (info.maxexp - 1)
    window = [word.cast(dt.uint64) for word in _window(exponent, x.dtype)]
    mantissa = (bits & (2**info.nmant - 1) | 2**info.nmant).cast(dt.uint64)
    if x.dtype is dt.float32:
        return _multiply_add(window, mantissa, None)
    low = _multiply_add(window, mantissa & WORD_MASK, None)
    return [*_multiply_add(window[1:], mantissa >> WORD_BITS, low[:-1]), low[-1]]


def _multiply_add(words: list[Term], factor: Term, addend: list[Term] | None) -> list[Term]:
    """words * factor + addend, without the carry out of the first word."""
    result: list[Term] = []
    carry = None
    for position in reversed(range(len(words))):
        total = words[position] * factor
        if addend is not None:
            total = total + addend[position]
        if carry is not None:
            total = total + carry
        result.insert(0, total & WORD_MASK)
        carry = total >> WORD_BITS if position else None
    return result


def _window(exponent: Term, dtype: dt.DType) -> list[Term]:
    """The fraction of 2^(exponent - mantissa bits) / (2 pi), as uint32 words."""
    info, length = np.finfo(dtype.dtype), WINDOW_WORDS[dtype.bits]
    starts = info.maxexp // WORD_BITS
    count = starts + length
    table = fitted.TURNS_PER_RADIAN >> (fitted.TURNS_PER_RADIAN_BITS + info.nmant - count * WORD_BITS)
    words = [exponent.constant(table >> (WORD_BITS * place) & WORD_MASK) for place in reversed(range(count))]
    # A barrel shifter of selects stands in for indexing the table.
    distance = starts // 2
    while distance:
        moves = exponent.has_bit((distance * WORD_BITS).bit_length() - 1)
        words = [select(moves, far, near) for near, far in zip(words, words[distance:], strict=False)]
        distance //= 2
    shift = exponent & (WORD_BITS - 1)
    rest = WORD_BITS - shift
    return [words[index] << shift | words[index + 1] >> rest for index in range(length)]
