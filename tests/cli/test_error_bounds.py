"""What `tmajit check` allows each element."""

import numpy as np
import pytest
from harness import normal

import tmajit as tj
from tmajit.backends.reference.error_bounds import ErrorBounds
from tmajit.cli.comparison import compare

TOLERANCE = 1e-4
SIDE = 32


def rows(x):
    return tj.load(x, (0, 0), (SIDE, SIDE))


def softmax(x, y):
    weights = tj.exp(tj.where(tj.arange(SIDE) < 30, rows(x), -np.inf) - rows(x).max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True) * rows(x)


def through_memory(x, y):
    tj.store(y, (0, 0), rows(x).cumsum(1))
    tj.store(y, (0, 0), rows(x) * 3, reduce="add")
    return rows(y)


FORMULAS = {
    "product": lambda x, y: tj.dot(rows(x), tj.full((SIDE, SIDE), 0.1)),
    "softmax": softmax,
    "gelu": lambda x, y: rows(x) * (1 + tj.erf(rows(x))),
    "norm": lambda x, y: rows(x) * tj.rsqrt((rows(x) * rows(x)).sum(1, keepdims=True) + 1),
    "scan": lambda x, y: rows(x).T.cumsum(0).T,
    "recurrence": lambda x, y: tj.scan((0.9, rows(x)), 1, lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]))[1],
    "sort": lambda x, y: tj.sort(rows(x), 1),
    "lookup": lambda x, y: tj.take(tj.exp(rows(x)[:, 0]) * rows(x)[:, 1], tj.arange(SIDE)[:, None]) * rows(x),
    "through memory": through_memory,
}


def reference_and_bounds(kernel, x, y):
    bounds = ErrorBounds(TOLERANCE)
    with bounds.following():
        kernel.reference(x, y)
    return y, bounds.of_array(y)


@pytest.mark.parametrize("name", FORMULAS)
def test_a_right_result_passes_and_one_wrong_small_element_fails(name):
    @tj.kernel
    def kernel(x, y):
        tj.store(y, (0, 0), FORMULAS[name](x, y))

    x = normal((SIDE, SIDE), tj.float32) * 2
    x[3] *= 1e-7
    actual = np.zeros_like(x)
    with tj.simulate():
        kernel(x, actual)
    expected, bounds = reference_and_bounds(kernel, x, np.zeros_like(x).T[::-1])
    assert compare(actual, expected, bounds, TOLERANCE).agrees
    actual[3, 0] *= 1.1
    assert compare(actual, expected, bounds, TOLERANCE).summary.startswith("1 of 1024 elements differ")


@pytest.mark.parametrize(
    "formula",
    [lambda total: total, lambda total: tj.where(total > 0, total, 0), lambda total: total.view(tj.int32) * 1.0],
    ids=["sum", "branch", "bits"],
)
def test_the_error_of_terms_that_cancel_is_passed_on(formula):
    @tj.kernel
    def kernel(x, y):
        y[0] = formula(tj.load(x, 0, 3).sum())

    _, bounds = reference_and_bounds(kernel, np.float32([1e8, -1, -1e8]), np.zeros(1, np.float32))
    assert bounds[0] > 1e8 * TOLERANCE


def test_a_copy_has_no_error():
    @tj.kernel
    def transpose(x, y):
        tj.store(y, (0, 0), rows(x).T)

    _, bounds = reference_and_bounds(transpose, normal((SIDE, SIDE)), normal((SIDE, SIDE)))
    assert not bounds.any()
