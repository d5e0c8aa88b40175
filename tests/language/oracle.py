"""Rounding by exact fractions. It shares no code with the reference or the compiler."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np


def rounded(number, dtype):
    """An int, float or Fraction, to the nearest of a float type with ties to even. A float8 saturates."""
    info = ml_dtypes.finfo(dtype)
    largest = float(info.max)
    overflow = largest if info.bits == 8 else math.inf
    if number == 0 or number != number:
        return float(number)
    sign = 1 if number > 0 else -1
    if abs(number) == math.inf:
        return sign * overflow
    size = abs(Fraction(number))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > size
    last_place = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    nearest = round(size / last_place) * last_place
    return sign * (float(nearest) if nearest <= largest else overflow)


def assert_same(actual, expected):
    """Equal in value and in the sign of each zero. Any NaN matches any other."""
    with np.errstate(invalid="ignore"):
        actual, expected = (np.asarray(each).astype(np.float64) for each in (actual, expected))
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual) & (actual == 0), np.signbit(expected) & (expected == 0))
