"""A dot's left operand in registers. Older versions of ptxas overwrite one that outlives its wgmma."""

import numpy as np
import pytest
from harness import poisoned

import tmajit as tj

pytestmark = pytest.mark.sampled

STEPS, WIDTH = 3, 32


def whole(x, dtype):
    return ((x.astype(np.int32) & 3) - 1).astype(np.float32).astype(dtype)


def held(left, right, state, total, dot, xp):
    return state, dot(dot(left, right).astype(left.dtype), -right, total)


def carried(left, right, state, total, dot, xp):
    return whole(dot(state, right), left.dtype), dot(left, -right, dot(state, right, total))


def used_twice(left, right, state, total, dot, xp):
    first = whole(dot(left, right), left.dtype)
    second = dot(first, -right).astype(left.dtype)
    return state, dot(first, right, dot(second, right, total)) + first.astype(np.float32)


def half_held(left, right, state, total, dot, xp):
    mixed = xp.concatenate([left[:, :16], whole(dot(left, right), left.dtype)[:, 16:]], 1)
    return state, dot(dot(mixed, -right).astype(left.dtype), right, total)


@tj.kernel
def chain(a, b, y, *, step, steps):
    left, total = tj.load(a, (0, 0), (64, WIDTH)) * 2, tj.zeros((64, WIDTH))
    state = -left
    for k in range(steps or b.shape[0]):
        state, total = step(left, tj.load(b[k], (0, 0), (WIDTH, WIDTH)), state, total, tj.dot, tj)
    tj.store(y, (0, 0), total + state.astype(tj.float32))


def product(a, b, total=0):
    return total + a.astype(np.float32) @ b.astype(np.float32)


@pytest.mark.parametrize("steps", [None, 1])
@pytest.mark.parametrize("step", [held, carried, used_twice, half_held])
def test_an_operand_keeps_its_value(hopper, step, steps):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((64, WIDTH), (steps or STEPS, WIDTH, WIDTH)))
    state, total = -2 * a, 0
    for right in b:
        state, total = step(2 * a, right, state, total, product, np)
    y = poisoned((64, WIDTH))
    hopper(chain, a, b, y, step=step, steps=steps)
    np.testing.assert_array_equal(y, total + state)
    assert "A from registers" in hopper.built.explain()
    assert steps or "%clock" in hopper.built.ptx


@tj.kernel
def scaled_queries(q, k, v, y, steps):
    """Left to itself, ptxas 13.0 gives the second dot's operand the registers of `queries`."""
    queries, total = tj.load(q, (0, 0), (64, WIDTH)) * 2, tj.zeros((64, WIDTH))
    for step in range(steps):
        keys, values = tj.load(k[step], (0, 0), (WIDTH, WIDTH)), tj.load(v[step], (0, 0), (WIDTH, WIDTH))
        total = tj.dot(tj.dot(queries, keys).astype(q.dtype), -values, total)
    tj.store(y, (0, 0), total)


def test_scaled_queries_outlive_the_second_dot(hopper):
    rng, y = np.random.default_rng(0), poisoned((64, WIDTH))
    q, (k, v) = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((64, WIDTH), (2, STEPS, WIDTH, WIDTH)))
    hopper(scaled_queries, q, k, v, y, STEPS)
    np.testing.assert_array_equal(y, product(product(2 * q, k), -v).sum(0))
    assert "%clock" in hopper.built.ptx


def test_the_operand_of_a_rotated_loop_needs_no_copy():
    @tj.kernel
    def twice(a, b, y):
        left, total = tj.load(a, (0, 0), (64, WIDTH)), tj.zeros((64, WIDTH))
        for k in range(b.shape[0]):
            scores = tj.dot(left, tj.load(b[k], (0, 0), (WIDTH, WIDTH)))
            total = tj.dot(scores.astype(a.dtype), tj.load(b[k], (0, WIDTH), (WIDTH, WIDTH)), total)
        tj.store(y, (0, 0), total)

    shapes = (64, WIDTH), (STEPS, WIDTH, 2 * WIDTH), (64, WIDTH)
    built = twice.compile(*(tj.TensorSpec(shape, tj.float16) for shape in shapes), target="sm_90a")
    assert "rotated" in built.explain() and "%clock" not in built.ptx
