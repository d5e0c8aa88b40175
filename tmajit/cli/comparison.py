"""Compares a kernel's output with what it should be."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from tmajit.runtime.arrays import as_dtype

# Room for another order of summation and for approximate math functions, relative to an element's terms.
_TOLERANCES = {1: 2**-6, 2: 2**-9, 4: 1e-4, 8: 1e-10}  # by the bytes of the narrowest float in the call


class Comparison(NamedTuple):
    agrees: bool
    summary: str


def default_tolerance(arrays: list[np.ndarray]) -> float:
    sizes = [array.itemsize for array in arrays if as_dtype(array.dtype).is_float]
    return _TOLERANCES[min(sizes, default=4)]


def compare(actual: np.ndarray, expected: np.ndarray, bounds: np.ndarray, tolerance: float) -> Comparison:
    """Integers must be equal. A float may be off by one rounding, plus its own entry in `bounds`.

    A bound is a worst case, which a long chain of operations inflates. So none counts for more than `tolerance` times
    the sum of the element's size and a typical one.
    """
    if not as_dtype(actual.dtype).is_float:
        wrong, agreement = actual != expected, "exact"
    else:
        got, wanted = actual.astype(np.float64), expected.astype(np.float64)
        finite = np.isfinite(wanted)
        magnitude = np.where(finite, np.abs(wanted), 0.0)
        typical = float(magnitude[finite].mean()) if finite.any() else 0.0
        limits = ml_dtypes.finfo(actual.dtype)
        rounding = np.maximum(float(limits.eps) * magnitude, float(limits.smallest_subnormal))
        with np.errstate(invalid="ignore"):
            error = np.where((got == wanted) | (np.isnan(got) & np.isnan(wanted)), 0.0, np.abs(got - wanted))
        wrong = ~(error <= rounding + np.minimum(bounds, tolerance * (magnitude + typical)))
        agreement = f"largest error {error.max():.2g}" if error.any() else "exact"
    if not np.any(wrong):
        return Comparison(True, agreement)
    first = tuple(map(int, np.argwhere(wrong)[0]))
    return Comparison(
        False,
        f"{np.count_nonzero(wrong)} of {actual.size} elements differ; "
        f"the first, at {list(first)}, is {actual[first]} and should be {expected[first]}",
    )
