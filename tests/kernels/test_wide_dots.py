"""Dots on float32 and float64 keep their type's accuracy, on the tensor cores or by tiled multiply-adds."""

import numpy as np
import pytest
from everywhere import run_everywhere  # noqa: F401
from harness import SIMULATED, Runner, assert_clean, poisoned

import tmajit as tj

WHOLE = tj.Schedule(split=1)


@tj.kernel
def matmul(a, b, c, *, tile=(64, 64, 32)):
    """One tile. With no `tiles` loop, its sum is never split."""
    acc = tj.zeros(tile[:2], tj.float64 if a.dtype is tj.float64 else tj.float32)
    for k in range(0, a.shape[1], tile[2]):
        acc += tj.load(a, (0, k), tile[::2]) @ tj.load(b, (k, 0), tile[:0:-1])
    tj.store(c, (0, 0), acc)


def chain_of_fmas(a, b):
    """float64 holds each product exactly."""
    total = np.zeros((len(a), b.shape[1]), np.float32)
    with np.errstate(all="ignore"):
        for left, right in zip(a.T.astype(np.float64), b.astype(np.float64), strict=True):
            total = (total + np.outer(left, right)).astype(np.float32)
    return total


def errors(c, a, b):
    """The typical and the worst one, against the sum of each element's terms."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    shares = np.abs(c - a @ b) / (np.abs(a) @ np.abs(b))
    return np.array([np.sqrt((shares**2).mean()), shares.max()])


def operands(kind, k):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((64, k)), rng.standard_normal((k, 64))
    scales = {
        "positive": (np.sign(a), np.sign(b)),  # truncation then errs in one direction
        "wide": (2.0 ** rng.integers(-40, 40, a.shape), 2.0 ** rng.integers(-40, 40, b.shape)),
        "tiny and huge": (2.0**-135, 2.0**100),
        "just above tiny": (2.0**-95, 2.0**40),
        "subnormal sums": (2.0**-70, 2.0**-66),
    }
    left, right = scales.get(kind, (1, 1))
    return (a * left).astype(np.float32), (b * right).astype(np.float32)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", ["positive", "normal", "wide", "tiny and huge", "just above tiny", "subnormal sums"])
def test_float32_is_no_worse_than_a_chain_of_multiply_adds(run, kind):
    (a, b), c = operands(kind, 1024 if kind == "wide" else 128), poisoned((64, 64))
    run(matmul, a, b, c)
    typical, worst = errors(c, a, b) / errors(chain_of_fmas(a, b), a, b)
    assert typical <= 1 and worst <= 1.5  # the worst of a few thousand is a matter of luck
    if run.target in ("sm_80", "sm_90a", "sm_100a") and kind != "tiny and huge":
        assert run.ran(run.mma)
    assert_clean(run.built)


@pytest.mark.sampled(1)
def test_infinities_and_nan_land_where_multiply_adds_put_them(run):
    (a, b), c = operands("normal", 128), np.zeros((64, 64), np.float32)
    a[1, 3], a[2, 40], a[3, 70], b[40, 5], b[3, 6], b[3, 7] = np.inf, -np.inf, np.nan, 0, 1, 1e-44
    a[9, 100], b[100, 9], a[10, 101], b[101] = 1e30, -1.001e30, np.finfo(np.float32).max, 0.5
    run(matmul, a, b, c)
    np.testing.assert_array_equal(c, chain_of_fmas(a, b))
    assert np.isnan(c[2, 5]) and c[1, 6] == c[1, 7] == np.inf == -c[9, 9] and np.isfinite(c[10]).all()


@pytest.mark.thorough
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("tile", [(128, 128, 32), (64, 64, 128), (32, 96, 16), (72, 100, 20)], ids=str)
def test_float32_in_any_tile_and_order(run, tile, orders):
    rng, (m, n, k) = np.random.default_rng(0), (tile[0] - 3, tile[1] - 4, 2 * tile[2] - 4)
    shapes = zip([(m, k), (k, n)], orders, strict=True)
    a, b = (np.asarray(rng.standard_normal(shape), np.float32, order) for shape, order in shapes)
    c = poisoned((m, n))
    run(matmul, a, b, c, tile=tile)
    assert errors(c, a, b)[0] <= errors(chain_of_fmas(a, b), a, b)[0]


@tj.kernel
def two_products(x, first, second, y):
    for m, n in tj.tiles(y.shape, (64, 64)):
        rows, acc = tj.load(x, (m, 0), (64, 32)), tj.full((64, 64), 1.0)
        for k in range(0, first.shape[1], 32):
            hidden = tj.maximum(rows @ tj.load(first, (0, k), (32, 64)), 0)
            acc -= hidden[:, :32] @ tj.load(second, (k, n), (32, 64))
        tj.store(y, (m, n), acc)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "schedule",
    [{}, {"plan": "plain"}, {"pingpong": True}, {"cluster": (2, 1)}, {"stages": 1}, {"consumers": 2}, {"split": 2}],
    ids=str,
)
def test_float32_dots_that_feed_each_other_under_any_schedule(run, schedule):
    """These integers need two pieces, and their sums are exact. One tile meets an infinity."""
    rng, y = np.random.default_rng(0), poisoned((180, 64))
    x, first, second = (rng.integers(-top, top, size) for top, size in ((600, (180, 32)), (3, (32, 64)), (3, (64, 64))))
    x, first, second = (each.astype(np.float32) for each in (x, first, second))
    x[70] = np.inf
    run(two_products, x, first, second, y, schedule=tj.Schedule(**schedule), sms=2)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(y, 1 - np.maximum(x @ first, 0) @ second)


def test_a_plain_sum_on_the_tensor_cores_drifts_towards_zero():
    """The simulator must show what summing short stretches from zero is there to avoid."""
    a, b = (x.astype(tj.float16) for x in operands("positive", 1024))
    c = poisoned((64, 64))
    Runner(SIMULATED[0])(matmul, a, b, c)
    assert (c < a.astype(np.float64) @ b.astype(np.float64)).all()


@pytest.mark.thorough
def test_a_split_of_one_keeps_rows_independent(run):
    (a, b), c = operands("normal", 64), poisoned((64, 64))
    run(matmul, a, b, c, schedule=WHOLE)
    np.testing.assert_array_equal(c, chain_of_fmas(a, b))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("tile", [(64, 32, 16), (128, 128, 16), (5, 20, 6)], ids=str)
def test_float64_runs_on_the_tensor_cores(run, tile, order):
    rng, c = np.random.default_rng(0), poisoned(tile[:2], tj.float64)
    a, b = rng.standard_normal((tile[0], 44)), np.asarray(rng.standard_normal((44, tile[1])), order=order)
    a[0, 0], a[1], a[2, 3] = np.inf, 1e-310, np.nan
    run(matmul, a, b, c, tile=tile)
    np.testing.assert_allclose(c[2:], a[2:] @ b, rtol=0, atol=1e-13)
    np.testing.assert_allclose(c[:2], a[:2] @ b, rtol=0, atol=1e-321)
    assert run.ran("mma.sync", "f64")
    assert_clean(run.built)
