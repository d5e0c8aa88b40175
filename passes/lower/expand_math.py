"""Rewrites exp, log, sin and the other MATH ops into arithmetic.

A kernel may hold no call (ptxas would serialise its wgmmas), so there is no libdevice. docs/math.md gives the errors.
"""

import math
from collections.abc import Callable

import numpy as np

from tmajit.ir import dtypes as dt
from tmajit.ir.core import Kernel, Op
from tmajit.passes.lower import math_coefficients as fitted
from tmajit.passes.lower.math_remainder import fmod
from tmajit.passes.lower.math_terms import Term, by_size, fma, polynomial, power_of_two, select, with_sign_of
from tmajit.passes.lower.math_trig import cos, sin
from tmajit.passes.rewriter import Replacement, Rewriter

LN2 = math.log(2)
LN2_TAIL = 2.3190468138462996e-17  # ln(2) - LN2
LOG2_E = math.log2(math.e)
_SCALED_DOWN = 1 / 16


def expand_math(kernel: Kernel) -> Kernel:
    return _Expander(kernel).run() if any(op.name in _EXPANSIONS or op.functions for op in kernel.walk()) else kernel


class _Expander(Rewriter):
    def visit(self, op: Op) -> Replacement:
        if op.name not in _EXPANSIONS:
            return self.copy(op, **{key: self.copy_block(function) for key, function in op.functions.items()})
        return _EXPANSIONS[op.name](*(Term(self.b, operand) for operand in self.operands(op))).value


def _exp2(x: Term) -> Term:
    if x.dtype is dt.float32:
        return x.apply("fast_exp2")
    x = x.clip(-1080, 1025)
    whole = x.apply("rint")
    return _scaled_exp((x - whole) * LN2, whole)


def _exp(x: Term) -> Term:
    if x.dtype is dt.float32:
        return _exp2(x * LOG2_E)
    x = x.clip(-750, 710)
    whole = (x * LOG2_E).apply("rint")
    return _scaled_exp(fma(whole, -LN2_TAIL, fma(whole, -LN2, x)), whole)


def _scaled_exp(rest: Term, whole: Term) -> Term:
    """exp(rest) * 2^whole. Two factors reach subnormals and infinity, which one exponent field cannot."""
    exponent = whole.cast(dt.int32)
    half = exponent >> 1
    near_one = fma(rest * rest, polynomial(rest, fitted.EXP), rest) + 1
    return near_one * power_of_two(half, rest.dtype) * power_of_two(exponent - half, rest.dtype)


def _sigmoid(x: Term) -> Term:
    if x.dtype is dt.float32:
        return (_exp2(x * -LOG2_E) + 1).reciprocal()
    decay = _exp(-abs(x))
    return select(x < 0, decay, 1) / (decay + 1)


def _rsqrt(x: Term) -> Term:
    if x.dtype is dt.float64:
        return x.apply("sqrt").reciprocal()
    subnormal = abs(x) < 2.0**-126  # the fast op would take it for zero
    root = select(subnormal, x * 2.0**24, x).apply("fast_rsqrt")
    return select(subnormal, root * 2.0**12, root)


def _tanh_near_zero(x: Term) -> Term:
    square = x * x
    return fma(fma(polynomial(square, fitted.TANH), square, 0), x, x)  # adding 0 keeps the sign of a zero x


def _tanh_anywhere(x: Term) -> Term:
    size, square = abs(x), x * x
    near_zero = fma(polynomial(square, fitted.TANH) * square, size, size)
    growth = _exp2(size * (2 * LOG2_E))
    far = fma((growth + 1).reciprocal(), -2, 1)
    return with_sign_of(x, select(size < fitted.TANH_SPLIT, near_zero, far))


def _tanh(x: Term) -> Term:
    """Of a tile that was scaled down, as under a soft cap, a whole warp mostly needs only the polynomial."""
    product = x.value.made_by("mul", "scaled") if x.value.is_tile and x.dtype is dt.float32 else None
    if product and abs(product.operands[-1].constant or 1) <= _SCALED_DOWN:
        return by_size(x, fitted.TANH_SPLIT, _tanh_near_zero, _tanh_anywhere)
    return _tanh_anywhere(x)


def _erf(x: Term) -> Term:
    size = abs(x)
    near_zero = fma(polynomial(x * x, fitted.ERF), size, size)
    beyond_one = size.apply("min", fitted.ERF_SATURATION[x.dtype.bits]) - 1
    far = 1 - _exp2(polynomial(beyond_one, fitted.ERFC))
    return with_sign_of(x, select(size < 1, near_zero, far))


def _split_normal(x: Term) -> tuple[Term, Term]:
    """(f, e) such that x = (1 + f) * 2^e, with 1 + f between sqrt(1/2) and sqrt(2). x is positive and normal."""
    info, integer = np.finfo(x.dtype.dtype), dt.dtype_named(f"int{x.dtype.bits}")
    lowest = int(np.array(math.sqrt(0.5), x.dtype.dtype).view(integer.dtype))
    bits = x.bitcast(integer)
    exponent = (bits - lowest) >> info.nmant
    return (bits - (exponent << info.nmant)).bitcast(x.dtype) - 1, exponent.cast(dt.int32)


def _split(x: Term) -> tuple[Term, Term]:
    """As `_split_normal`, for subnormals too; e comes as a float."""
    info = np.finfo(x.dtype.dtype)
    subnormal = x < float(info.smallest_normal)
    fraction, exponent = _split_normal(select(subnormal, x * 2.0**info.nmant, x))
    return fraction, select(subnormal, exponent - info.nmant, exponent).cast(x.dtype)


def _log_near_one(f: Term) -> Term:
    """log(1 + f)."""
    if f.dtype is dt.float32:
        return fma(polynomial(f, fitted.LOG) * f, f, f)
    s = f / (f + 2)  # log(1 + f) = 2 atanh(s), and 2 s = f - s f
    square = s * s
    return fma(s, fma(polynomial(square, fitted.ATANH), square, -f), f)


def _with_log_specials(x: Term, result: Term) -> Term:
    result = select(x < math.inf, result, x)
    return select(x <= 0, select(x < 0, x.constant(math.nan), -math.inf), result)


def _log(x: Term) -> Term:
    fraction, exponent = _split(x)
    return _with_log_specials(x, fma(exponent, LN2, _log_near_one(fraction)))


def _log2(x: Term) -> Term:
    fraction, exponent = _split(x)
    return _with_log_specials(x, fma(_log_near_one(fraction), LOG2_E, exponent))


def _log1p(x: Term) -> Term:
    total = x + 1
    fraction, exponent = _split_normal(total)
    lost = x - (total - 1)  # what rounding took from the sum; it is 0 long before the exponent reaches 100
    fraction = fma(lost, power_of_two(-exponent.apply("min", 100), x.dtype), fraction)
    result = _with_log_specials(total, fma(exponent.cast(x.dtype), LN2, _log_near_one(fraction)))
    return select(x.apply("eq", 0), x, result)  # keeps the sign of zero


_EXPANSIONS: dict[str, Callable[..., Term]] = {
    "exp": _exp,
    "exp2": _exp2,
    "log": _log,
    "log2": _log2,
    "log1p": _log1p,
    "rsqrt": _rsqrt,
    "sin": sin,
    "cos": cos,
    "tanh": _tanh,
    "erf": _erf,
    "sigmoid": _sigmoid,
    "fmod": fmod,
}
