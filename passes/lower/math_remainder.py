"""The exact remainder of two floats, however large their quotient, with no branch."""

import math

from tmajit.ir import dtypes as dt
from tmajit.passes.lower.math_terms import Term, fma, power_of_two, select, with_sign_of

_FLOAT32_STEPS = 6  # each takes at least 50 bits off a quotient that has up to 277
_SQUARINGS = 6  # float64 exponents differ by less than 32 * 2^6
_FRACTION_BITS, _BIAS = 52, 1023


def fmod(x: Term, y: Term) -> Term:
    size, divisor = abs(x), abs(y)
    rest = _of_float32(size, divisor) if x.dtype is dt.float32 else _of_float64(size, divisor)
    is_defined = (size < math.inf) & (y.constant(0) < divisor)
    return select(is_defined, select(size < divisor, x, with_sign_of(x, rest)), math.nan)


class _Modulus:
    def __init__(self, size: Term) -> None:
        self.size, self.inverse = size, size.reciprocal()

    def reduced(self, x: Term) -> Term:
        """x less a multiple of the modulus, which is the nearest or, from a quotient of about 2^50, a near one."""
        return fma(-(x * self.inverse).apply("rint"), self.size, x)

    def product(self, x: Term, y: Term) -> Term:
        """Of reduced integers. The rounded product and its error are integers too, and are reduced in turn."""
        rounded = x * y
        return self.reduced(self.reduced(self.reduced(rounded)) + fma(x, y, -rounded))

    def non_negative(self, x: Term) -> Term:
        return select(x < 0, x + self.size, x)


def _of_float32(x: Term, y: Term) -> Term:
    """The divisor has 24 bits, so in float64 every step is exact."""
    rest, modulus = x.cast(dt.float64), _Modulus(y.cast(dt.float64))
    for _ in range(_FLOAT32_STEPS):
        rest = modulus.reduced(rest)
    return modulus.non_negative(rest).cast(dt.float32)


def _split(x: Term) -> tuple[Term, Term]:
    """(m, e) such that x = m * 2^(e - 1075), where m is an integer below 2^53 and e is at least 1."""
    bits = x.bitcast(dt.int64)
    exponent = (bits >> _FRACTION_BITS).apply("max", 1)
    return (bits - ((exponent - 1) << _FRACTION_BITS)).cast(dt.float64), exponent.cast(dt.int32)


def _of_float64(x: Term, y: Term) -> Term:
    """For x >= y. With x = a * 2^d and y = b in units of y's last place, it finds 2^d modulo b by squaring."""
    (digits, high), (divisor, low) = _split(x), _split(y)
    modulus, distance = _Modulus(divisor), high - low
    power = modulus.reduced(power_of_two(distance >> _SQUARINGS, dt.float64))
    for bit in reversed(range(_SQUARINGS)):
        power = modulus.product(power, power)
        power = select(distance.has_bit(bit), modulus.reduced(power * 2), power)
    rest = modulus.non_negative(modulus.product(modulus.reduced(digits), power))
    return rest * 2.0**-_FRACTION_BITS * power_of_two(low - _BIAS, dt.float64)
