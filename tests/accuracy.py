"""numpy in float64, with a bound for each element on how far a correct float32 kernel can be from it.

Write the expected result as the formula that it is, starting from `exact(array)`. Every operation passes on the errors
of its operands and adds its own, in proportion to the absolute values of that element's terms. So a small element has a
small bound, unless it is small because large terms cancelled.
"""

import itertools

import ml_dtypes
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

ELEMENTWISE_ERROR = 2**-21  # four units in float32's last place, which covers the math functions
SUM_ERROR = 2**-21
DOT_ERROR = 2**-19  # tensor cores truncate their sums
FLOAT8_DOT_ERROR = 2**-10  # and keep about 14 bits of a sum of float8 products, though not in the simulator


class Bounded(NDArrayOperatorsMixin):
    """Works with operators and numpy's ufuncs."""

    def __init__(self, value, error):
        self.value, self.error = np.broadcast_arrays(value, error)

    def __array_ufunc__(self, ufunc, method, *operands):
        if ufunc is np.matmul:
            return product(*operands)
        operands = [exact(operand) for operand in operands]
        with np.errstate(all="ignore"):
            value = np.float64(ufunc(*(operand.value for operand in operands)))
            corners = itertools.product(*(operand.ends() for operand in operands))
            spread = np.max([abs(np.float64(ufunc(*corner)) - value) for corner in corners], axis=0)
        return Bounded(value, np.where(np.isinf(value), 0, spread + ELEMENTWISE_ERROR * abs(value)))

    def __getitem__(self, index):
        return self.rearranged(lambda array: array[index])

    def ends(self):
        return self.value - self.error, self.value + self.error

    def rearranged(self, function):
        """For a function that only moves or drops elements."""
        return Bounded(function(self.value), function(self.error))

    def summed(self, function):
        """For a function that adds elements up."""
        return Bounded(function(self.value), function(self.error + SUM_ERROR * abs(self.value)))

    def sum(self, axis, keepdims=False):
        return self.summed(lambda array: array.sum(axis, keepdims=keepdims))

    def mean(self, axis, keepdims=False):
        return self.summed(lambda array: array.mean(axis, keepdims=keepdims))

    def astype(self, dtype):
        """The kernel rounds this very number, so the two differ only where it is close to a tie."""
        value, low, high = (array.astype(dtype).astype(np.float64) for array in (self.value, *self.ends()))
        return Bounded(value, np.maximum(high - value, value - low))

    def with_rounding_of(self, dtype):
        """The kernel rounds this number, or some multiple of it."""
        limits = ml_dtypes.finfo(np.dtype(dtype))
        ulp = np.maximum(float(limits.eps) * (abs(self.value) + self.error), float(limits.smallest_subnormal))
        return Bounded(self.value, self.error + ulp / 2)


def exact(array):
    return array if isinstance(array, Bounded) else Bounded(np.asarray(array, np.float64), 0.0)


def product(a, b, dot_error=DOT_ERROR):
    a, b = exact(a), exact(b)
    error = (a.error + dot_error * abs(a.value)) @ abs(b.value)
    if b.error.any():
        error += (abs(a.value) + a.error) @ b.error
    return Bounded(a.value @ b.value, error)


def convolution(patches, filters):
    """[taps, pixels, channels] with [filters, taps, channels]."""
    return product(np.concatenate(patches, axis=1), filters.reshape(len(filters), -1).T)


def softmax(scores):
    """Along the last axis. A row with no finite score gives zeros."""
    scores = exact(scores)
    weights = np.exp(scores - scores.value.max(-1, keepdims=True, initial=-1e300))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def attention(q, k, v, scale, visible=True):
    """The weights are rounded to the values' type for the second product."""
    scores = product(q, k.mT) * scale + np.where(visible, 0, -np.inf)
    return softmax(scores).with_rounding_of(v.dtype) @ v


def assert_close(actual, expected):
    """Each element is within its own bound, and the rounding of the type that it is stored in."""
    expected = exact(expected).with_rounding_of(actual.dtype)
    assert actual.shape == expected.value.shape, f"the shape is {actual.shape}, not {expected.value.shape}"
    assert np.isfinite(expected.error).all(), "some elements have no bound"
    wrong = ~(abs(actual.astype(np.float64) - expected.value) <= expected.error)
    if wrong.any():
        first = tuple(map(int, np.argwhere(wrong)[0]))
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} elements are wrong; the first, at {first}, is {float(actual[first])} "
            f"and should be within {expected.error[first]:.2g} of {expected.value[first]}"
        )
