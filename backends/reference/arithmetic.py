"""Elementwise ops and casts on numpy arrays."""

import math
from collections.abc import Callable
from fractions import Fraction

import ml_dtypes
import numpy as np

from tmajit.ir.dtypes import DType, bool_

Array = np.ndarray


def is_float(x: Array) -> bool:
    return x.dtype.name.startswith(("float", "bfloat"))


def cast(x: Array, dtype: DType) -> Array:
    """Floats become integers by truncating and saturating, NaN giving 0; casts to float8 saturate too."""
    if x.dtype == dtype.dtype:
        return x
    with np.errstate(all="ignore"):
        if is_float(x) and x.itemsize < 4:
            x = x.astype(np.float32)
        if dtype is bool_:
            return np.asarray(x != 0)
        if dtype.is_integer:
            return _saturated(x, dtype) if is_float(x) else x.astype(dtype.dtype)
        if dtype.bits < 32 and not is_float(x):
            x = x.astype(np.float32)
        if dtype.bits == 8:
            largest = float(ml_dtypes.finfo(dtype.dtype).max)
            x = np.asarray(np.clip(x, -largest, largest))
        return x.astype(dtype.dtype)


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
        return x.astype(np.float64) * y + z  # the product is exact in float64
    return np.vectorize(_exact_fma, otypes=[np.float64])(x, y, z)


def _in_float64(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x.astype(np.float64))


# The caller converts each result to the op's type.
ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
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
