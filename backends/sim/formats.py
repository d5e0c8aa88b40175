"""PTX's number formats, and exact rounding between them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import ml_dtypes
import numpy as np

UNSIGNED: dict[int, np.dtype] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
SIGNED: dict[int, np.dtype] = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}
BITS = ("b16", "b32", "b64")
INTEGERS = ("u16", "u32", "u64", "s16", "s32", "s64")
ROUNDINGS = ("rn", "rz", "rm", "rp")

# How a value of each type is held. Floats that numpy cannot compute with are held as their bits.
STORAGE: dict[str, np.dtype] = {
    "pred": np.dtype(bool),
    **{f"{kind}{8 * size}": UNSIGNED[size] for kind in "bu" for size in UNSIGNED},
    **{f"s{8 * size}": SIGNED[size] for size in SIGNED},
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    **dict.fromkeys(("e4m3", "e5m2"), UNSIGNED[1]),
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), UNSIGNED[2]),
    **dict.fromkeys(("f16x2", "bf16x2", "tf32", "u16x2", "s16x2"), UNSIGNED[4]),
    "f32x2": UNSIGNED[8],
}


@dataclass(frozen=True)
class FloatFormat:
    dtype: np.dtype
    fraction_bits: int
    min_exponent: int
    largest: float
    nan_bits: int  # the one NaN that the hardware produces

    @property
    def bits(self) -> np.dtype:
        return UNSIGNED[self.dtype.itemsize]

    def decode(self, stored: np.ndarray) -> np.ndarray:
        return stored.view(self.dtype).astype(np.float64)

    def encode(self, values: np.ndarray, rounding: str = "rn", saturate: bool = False) -> np.ndarray:
        """Rounds float64 values once and returns their bits. Inexact inputs must have been rounded to odd."""
        if self.fraction_bits < 52:
            values = self._quantize(values, rounding)
        if saturate:
            values = np.clip(values, -self.largest, self.largest)
        return self.with_canonical_nans(values.astype(self.dtype).view(self.bits), np.isnan(values))

    def with_canonical_nans(self, bits: np.ndarray, is_nan: np.ndarray) -> np.ndarray:
        return np.where(is_nan, self.bits.type(self.nan_bits), bits) if np.count_nonzero(is_nan) else bits

    def flush(self, values: np.ndarray) -> np.ndarray:
        """Subnormals become zeros of the same sign."""
        return np.where(np.abs(values) < 2.0**self.min_exponent, values * 0, values)

    def _quantize(self, values: np.ndarray, rounding: str) -> np.ndarray:
        last_place = np.maximum(np.frexp(values)[1] - 1, self.min_exponent) - self.fraction_bits
        rounded = np.ldexp(TO_INTEGER[rounding](np.ldexp(values, -last_place)), last_place)
        overflows = np.abs(rounded) > self.largest
        if not np.count_nonzero(overflows):
            return rounded
        stays_finite = {"rz": True, "rm": values > 0, "rp": values < 0}.get(rounding, False) & np.isfinite(values)
        return np.where(overflows, np.copysign(np.where(stays_finite, self.largest, np.inf), values), rounded)


def _round_half_away(values: np.ndarray) -> np.ndarray:
    return np.trunc(values + np.copysign(0.5, values))


TO_INTEGER: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": _round_half_away,
}


def _format(scalar: type[np.generic], nan_bits: int) -> FloatFormat:
    info = ml_dtypes.finfo(scalar)
    return FloatFormat(np.dtype(scalar), int(info.nmant), int(info.minexp), float(info.max), nan_bits)


FLOATS = {
    "f16": _format(np.float16, 0x7FFF),
    "bf16": _format(ml_dtypes.bfloat16, 0x7FFF),
    "f32": _format(np.float32, 0x7FFF_FFFF),
    "f64": _format(np.float64, 0xFFF8 << 48),
    "e4m3": _format(ml_dtypes.float8_e4m3fn, 0x7F),
    "e5m2": _format(ml_dtypes.float8_e5m2, 0x7F),
    "tf32": FloatFormat(np.dtype(np.float32), 10, -126, (2 - 2.0**-10) * 2.0**127, 0x7FFF_E000),
}


def sum_rounded_to_odd(a: np.ndarray, b: np.ndarray, rounding: str = "rn") -> np.ndarray:
    """`a + b` in float64 with a sticky last bit, so that rounding it again to a narrower format is exact."""
    total = -(-a - b) if rounding == "rm" else a + b  # rounding down makes x - x a negative zero
    b_part = total - a
    error = (a - (total - b_part)) + (b - b_part)
    if not np.count_nonzero(error):
        return total
    needs_step = (error != 0) & np.isfinite(total) & (total.view(np.int64) & 1 == 0)
    return np.where(needs_step, np.nextafter(total, np.copysign(np.inf, error)), total)


def round_fraction(exact: Fraction, rounding: str) -> float:
    """The float64 that an exact, non-zero value rounds to."""
    try:
        nearest = float(exact)
    except OverflowError:
        nearest = math.inf if exact > 0 else -math.inf
    downward = rounding == "rm" or (rounding == "rz" and exact > 0)
    if rounding == "rn" or nearest == exact or (nearest < exact) == downward:
        return nearest
    return math.nextafter(nearest, -math.inf if downward else math.inf)


def float_extreme(a: np.ndarray, b: np.ndarray, largest: bool, keep_nan: bool = False) -> np.ndarray:
    """PTX's min and max: a NaN operand is dropped, and -0 is less than +0."""
    result = np.maximum(a, b) if largest else np.minimum(a, b)
    if not keep_nan and np.count_nonzero(np.isnan(result)):  # numpy's fmax may keep a signalling NaN
        result = np.where(np.isnan(a), b, np.where(np.isnan(b), a, result))
    if np.count_nonzero(result) == result.size:
        return result
    return np.where(a == b, np.where(np.signbit(a) == largest, b, a), result)


def combine(op: str, type_name: str, old: np.ndarray, operand: np.ndarray, flush: bool = False) -> np.ndarray:
    """One step of an atomic or a reduction, on unsigned arrays that hold the values' bits."""
    if op == "exch":
        return operand
    if form := FLOATS.get(type_name.removesuffix("x2")):
        a, b = form.decode(old), form.decode(operand)
        if op != "add":
            return form.encode(float_extreme(a, b, op == "max")).view(old.dtype)
        # float64 has over twice the digits of the narrower formats, so rounding a sum twice is harmless.
        return form.encode(form.flush(form.flush(a) + form.flush(b)) if flush else a + b).view(old.dtype)
    a, b = old.view(STORAGE[type_name]), operand.view(STORAGE[type_name])
    if op == "inc":
        return np.where(a >= b, 0, a + 1).view(old.dtype)
    if op == "dec":
        return np.where((a == 0) | (a > b), b, a - 1).view(old.dtype)
    return INTEGER_REDUCTIONS[op](a, b).view(old.dtype)


INTEGER_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
