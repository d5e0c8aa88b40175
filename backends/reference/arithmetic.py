"""Elementwise ops and casts on numpy arrays."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import ml_dtypes
import numpy as np

from tmajit.ir.dtypes import NIBBLES, DType, bool_, float4_e2m1fn, float8_e5m2, float8_e8m0fnu, int8
from tmajit.ir.philox import KEY_STEPS, MULTIPLIERS, ROUNDS

Array = np.ndarray


def is_float(x: Array) -> bool:
    return x.dtype.name.startswith(("float", "bfloat"))


def cast(x: Array, dtype: DType) -> Array:
    """Floats become integers by truncating and saturating, NaN giving 0; casts to 8 and 4 bits saturate too."""
    if x.dtype == dtype.dtype:
        return x
    with np.errstate(all="ignore"):
        if is_float(x) and x.itemsize < 4:
            x = x.astype(np.float32)
        elif x.dtype.name in ("int4", "uint4"):
            x = x.astype(np.int8)
        if dtype is bool_:
            return np.asarray(x != 0)
        if dtype.is_integer and dtype in NIBBLES:
            whole = np.clip(cast(x, int8), *dtype.limits) if is_float(x) else x.astype(np.uint8)
            return np.asarray(whole & 0xF, np.uint8).view(dtype.dtype)
        if dtype.is_integer:
            return _saturated(x, dtype) if is_float(x) else x.astype(dtype.dtype)
        if dtype.bits < 32 and x.dtype != np.float32:
            x = _sticky_float32(x)
        if dtype is float4_e2m1fn:
            x = np.where(np.isnan(x), np.float32(-0.0), x)
        if dtype is float8_e8m0fnu:
            x = np.where(x > 0, x, np.float32(np.nan))
        if dtype.bits <= 8:
            largest = float(ml_dtypes.finfo(dtype.dtype).max)
            x = np.asarray(np.clip(x, -largest, largest))
        return x.astype(dtype.dtype)


def _to_odd(nearest: Array, error: Array) -> Array:
    """Of the two floats around an inexact number, the odd one. Rounding it to fewer bits rounds the number once."""
    is_even = nearest.view(f"u{nearest.itemsize}") % 2 == 0
    other = np.nextafter(nearest, np.copysign(np.inf, error).astype(nearest.dtype))
    return np.where(is_even & np.isfinite(nearest) & (np.abs(error) > 0), other, nearest)


def _sticky_sum(x: Array, y: Array) -> Array:
    total = np.asarray(x + y)
    part = total - x
    return _to_odd(total, (x - (total - part)) + (y - part))


def _sticky_float32(x: Array) -> Array:
    if not is_float(x) and x.itemsize == 8:
        x = _sticky_sum((x >> 32).astype(np.float64) * 2.0**32, (x & 0xFFFFFFFF).astype(np.float64))
    nearest = x.astype(np.float32)
    return _to_odd(nearest, x.astype(np.float64) - nearest)


def rounded(x: Array, dtype: DType) -> Array:
    """The result of arithmetic in a narrow float. Unlike a cast, it keeps an infinity where the type has one."""
    result = cast(x, dtype)
    return np.where(np.isinf(x), x.astype(dtype.dtype), result) if dtype is float8_e5m2 else result


def _saturated(x: Array, dtype: DType) -> Array:
    least, greatest = dtype.limits
    whole = np.trunc(x.astype(np.float64))
    too_large = whole >= float(greatest + 1)  # a power of two, which a float holds exactly
    in_range = np.where(too_large | np.isnan(whole), 0, np.maximum(whole, float(least)))
    return np.where(too_large, np.array(greatest, dtype.dtype), in_range.astype(dtype.dtype))


def _shift_left(x: Array, count: Array) -> Array:
    valid = (count >= 0) & (count < 8 * x.itemsize)
    return np.where(valid, x << np.where(valid, count, 0), 0)


def _shift_right(x: Array, count: Array) -> Array:
    valid = (count >= 0) & (count < 8 * x.itemsize)
    return np.where(valid, x >> np.where(valid, count, 0), np.where(x < 0, -1, 0).astype(x.dtype))


def _exact_fma(x: float, y: float, z: float) -> float:
    if not (math.isfinite(x) and math.isfinite(y)):
        return x * y + z
    if not math.isfinite(z):
        return z
    exact = Fraction(x) * Fraction(y) + Fraction(z)
    try:
        return float(exact) if exact else x * y + z  # the second keeps the sign of zero
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _fma(x: Array, y: Array, z: Array) -> Array:
    if x.dtype == np.float32:
        return _sticky_sum(x.astype(np.float64) * y, z.astype(np.float64))  # the product is exact in float64
    return np.vectorize(_exact_fma, otypes=[np.float64])(x, y, z)


def _minimum(x: Array, y: Array) -> Array:
    """-0 is less than 0, where numpy takes either."""
    return np.where(x == y, np.where(np.signbit(x), x, y), np.minimum(x, y))


def _maximum(x: Array, y: Array) -> Array:
    return np.where(x == y, np.where(np.signbit(x), y, x), np.maximum(x, y))


def extreme_along(name: str, x: Array, axis: int) -> Array:
    result = {"min": np.min, "max": np.max}[name](x, axis, keepdims=True)
    if not is_float(x):
        return result
    zero = -0.0 if name == "min" else 0.0
    has_zero = ((x == 0) & (np.signbit(x) == np.signbit(zero))).any(axis, keepdims=True)
    return np.where(has_zero & (result == 0), zero, result)


def philox(counter: Sequence[Array], key: Sequence[Array]) -> list[Array]:
    words: list[Array] = [word.astype(np.uint64) for word in counter]
    low = 2**32 - 1
    for number in range(ROUNDS):
        keys = [(half.astype(np.uint64) + number * step) & low for half, step in zip(key, KEY_STEPS, strict=True)]
        first, second = words[0] * MULTIPLIERS[0], words[2] * MULTIPLIERS[1]
        words = [(second >> 32) ^ words[1] ^ keys[0], second & low, (first >> 32) ^ words[3] ^ keys[1], first & low]
    return words


def _in_float64(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x.astype(np.float64))


# The caller converts each result to the op's type.
ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "min": _minimum,
    "max": _maximum,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "shl": _shift_left,
    "shr": _shift_right,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "neg": np.negative,
    "abs": np.abs,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "div": np.divide,
    "fma": _fma,
    "fmod": np.fmod,
    "floor": np.floor,
    "ceil": np.ceil,
    "rint": np.rint,
    "sqrt": np.sqrt,
    "select": np.where,
    "exp": _in_float64(np.exp),
    "exp2": _in_float64(np.exp2),
    "log": _in_float64(np.log),
    "log2": _in_float64(np.log2),
    "log1p": _in_float64(np.log1p),
    "rsqrt": _in_float64(lambda x: 1 / np.sqrt(x)),
    "sin": _in_float64(np.sin),
    "cos": _in_float64(np.cos),
    "tanh": _in_float64(np.tanh),
    "fast_tanh": _in_float64(np.tanh),
    "erf": _in_float64(np.vectorize(math.erf, otypes=[np.float64])),
    "sigmoid": _in_float64(lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))),
}
