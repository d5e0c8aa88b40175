"""The check that the kernel tests rely on passes float32 arithmetic, and fails for one small element that is wrong."""

import numpy as np
import pytest
from accuracy import assert_close, attention, exact, product, softmax
from harness import normal

import tmajit as tj

# The first row is a million times smaller than the last.
ROWS = normal((4, 64), tj.float32) * np.float32([[1e-4], [1], [1], [100]])
WEIGHTS = normal((64, 64), tj.float32)
SCORES = np.linspace(-60, 60, 256, dtype=np.float32).reshape(4, 64)
VALUES = WEIGHTS * np.float32([1e-6] + [1] * 63)


def float32_softmax(x):
    weights = np.exp(x - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def rms_norm(x):
    return x / np.sqrt((x * x).mean(1, keepdims=True) + 1)


CASES = {
    "product": (ROWS @ WEIGHTS, product(ROWS, WEIGHTS)),
    "softmax": (float32_softmax(SCORES), softmax(SCORES)),
    "norm": (rms_norm(ROWS), rms_norm(exact(ROWS))),
    "scan": (ROWS.cumsum(1), exact(ROWS).summed(lambda terms: terms.cumsum(1))),
    "attention": (float32_softmax(WEIGHTS @ WEIGHTS.T / 64) @ VALUES, attention(WEIGHTS, WEIGHTS, VALUES, 1 / 64)),
}


@pytest.mark.parametrize("dtype", [tj.float32, tj.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_the_smallest_element_is_checked(name, dtype):
    computed, expected = CASES[name]
    actual = computed.astype(dtype)
    assert_close(actual, expected)
    smallest = np.unravel_index(abs(computed).argmin(), computed.shape)
    assert abs(computed[smallest]) < 1e-6 * abs(computed).max()
    for wrong in (0, 2 * computed[smallest], np.nan):
        actual[smallest] = wrong
        with pytest.raises(AssertionError, match=r"1 of \d+ elements are wrong"):
            assert_close(actual, expected)


def test_large_terms_that_cancel_leave_room_for_their_error():
    assert_close(np.float32([[0]]), product([[1e8, 1, -1e8]], np.ones((3, 1))))
    with pytest.raises(AssertionError):
        assert_close(np.float32([[0]]), product([[1e3, 1, -1e3]], np.ones((3, 1))))


def test_a_rounded_intermediate_may_differ_only_near_a_tie():
    rounded = (exact([1 + 2**-8, 1]) * 1).astype(tj.bfloat16)
    assert_close(np.float32([1 + 2**-7, 1]), rounded)
    with pytest.raises(AssertionError):
        assert_close(np.float32([1, 1 + 2**-7]), rounded)


def test_a_check_that_could_not_fail_is_refused():
    with pytest.raises(AssertionError, match="no bound"):
        assert_close(np.float32([1]), np.exp(exact([1e30]) * 1 - 1e30))
    with pytest.raises(AssertionError, match="shape"):
        assert_close(np.float32([]), exact([1]))
