"""cvt: conversions between number formats."""

from collections.abc import Callable

import numpy as np

from ..decode import Form, decodes, interleaved
from ..formats import FLOATS, INTEGERS, ROUNDINGS, STORAGE, TO_INTEGER, sum_rounded_to_odd
from ..machine import Run

_WHOLE = ("u8", "s8", *INTEGERS)
_PACKED = ("f16x2", "bf16x2", "e4m3x2", "e5m2x2")
_TYPES = (*_WHOLE, "f16", "bf16", "f32", "f64", "tf32", *_PACKED)
_TO_WHOLE = ("rni", "rzi", "rmi", "rpi")
F32 = FLOATS["f32"]


@decodes("cvt")
def _convert(form: Form) -> Run:
    target, source = form.need(*_TYPES), form.need(*_TYPES)
    if source in _WHOLE and target in _PACKED:
        raise form.error(f"there is no conversion from .{source} to .{target}")
    if target not in _WHOLE:
        return _to_float(form, target, source)
    dtype = STORAGE[target]
    if source in _WHOLE:
        if not form.flag("sat"):
            return form.elementwise(lambda a: a.astype(dtype), target, source)
        ranges = (np.iinfo(dtype), np.iinfo(STORAGE[source]))
        low, high = max(limits.min for limits in ranges), min(limits.max for limits in ranges)
        return form.elementwise(lambda a: np.clip(a, low, high).astype(dtype), target, source)
    if source in _PACKED:
        raise form.error(f"there is no conversion from .{source} to .{target}")
    form.flag("sat")  # conversions from floats always saturate
    to_whole, decode, limits = TO_INTEGER[form.need(*_TO_WHOLE)[:2]], _decoder(form, source), np.iinfo(dtype)
    # NaN gives zero, except that with 64 bits on either side it gives the top bit alone (PTX ISA, "cvt").
    for_nan = np.array(1 << limits.bits - 1 if "64" in source + target else 0, np.uint64).astype(dtype)

    def to_integer(a: np.ndarray) -> np.ndarray:
        values = to_whole(decode(a))
        inside = np.maximum(values, float(limits.min)).astype(dtype)
        return np.where(np.isnan(values), for_nan, np.where(values >= float(limits.max), limits.max, inside))

    return form.elementwise(to_integer, target, source)


def _decoder(form: Form, source: str) -> Callable[[np.ndarray], np.ndarray]:
    number = FLOATS[source.removesuffix("x2")]
    if source == "f32" and form.flag("ftz"):
        return lambda a: number.flush(number.decode(a))
    return number.decode


def _integer_as_float64(a: np.ndarray, rounding: str, is_final: bool) -> np.ndarray:
    """Integers rounded to float64 as `rounding` says if that `is_final`, and otherwise to odd."""
    if a.itemsize < 8 or (is_final and rounding == "rn"):
        return a.astype(np.float64)
    high, low = (a >> 32).astype(np.float64) * 2.0**32, (a & 0xFFFF_FFFF).astype(np.float64)
    if not is_final:
        return sum_rounded_to_odd(high, low)
    nearest = high + low
    error = low - (nearest - high)
    downward = (rounding == "rm") | ((rounding == "rz") & (nearest > 0))
    overshot = np.where(downward, error < 0, error > 0)
    return np.where(overshot, np.nextafter(nearest, np.where(downward, -np.inf, np.inf)), nearest)


def _to_float(form: Form, target: str, source: str) -> Run:
    number, stored = FLOATS[target.removesuffix("x2")], STORAGE[target]
    rounding = form.take(*ROUNDINGS, "rna") or "rn"
    whole = form.take(*_TO_WHOLE)
    flushes_result = target == "f32" and "ftz" in form.modifiers
    to_unit, to_finite, rectifies = form.flag("sat"), form.flag("satfinite"), form.flag("relu")
    takes_two = target in _PACKED and source == "f32"
    if (source in _PACKED) != (target in _PACKED) and not takes_two:
        raise form.error(f"there is no conversion from .{source} to .{target}")
    if target.startswith("e") and not to_finite:
        raise form.error("a conversion to an 8-bit float needs .satfinite")
    is_plain = rounding == "rn" and not (whole or to_unit or to_finite or rectifies or "ftz" in form.modifiers)
    decode = None if source in _WHOLE else _decoder(form, source)
    form.flag("ftz")

    def round_from_f32(a: np.ndarray) -> np.ndarray:
        return number.with_canonical_nans(a.astype(number.dtype).view(number.bits), np.isnan(a)).view(stored)

    def convert_exactly(a: np.ndarray) -> np.ndarray:
        values = decode(a) if decode else _integer_as_float64(a, rounding, target == "f64")
        if whole:
            values = TO_INTEGER[whole[:2]](values)
        if to_unit:
            values = np.where(values > 0, np.minimum(values, 1), 0.0)
        if rectifies:
            values = np.where(values <= 0, 0.0, values)
        bits = number.encode(values, rounding, to_finite)
        return (F32.encode(F32.flush(F32.decode(bits))) if flushes_result else bits).view(stored)

    convert = convert_exactly
    if is_plain and source == "f32" and target != "tf32":
        convert = round_from_f32
    elif is_plain and source == "bf16" and target == "f32":
        return form.elementwise(lambda a: a.astype(np.uint32) << 16, target, source)
    if takes_two:
        return form.elementwise(lambda high, low: convert(interleaved([low, high])), target, source, source)
    return form.elementwise(convert, target, source)
