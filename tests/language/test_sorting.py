"""`tj.sort`, `tj.argsort` and `tj.topk` against numpy's stable sort."""

import numpy as np
import pytest
from harness import assert_clean, normal
from language.support import refused

import tmajit as tj
from tmajit.ir import dtypes

pytestmark = pytest.mark.sampled

LINES = [
    ((1,), 0),
    ((2,), 0),
    ((33,), 0),
    ((128,), 0),
    ((1000,), 0),
    ((5, 7), 0),
    ((3, 200), 1),
    ((2, 600), 1),
    ((32, 32), 0),
    ((32, 32), 1),
    ((100, 3), 0),
    ((20, 130), 0),
    ((3, 20, 6), 1),
]


def whole(t):
    return tj.load(t, (0,) * t.ndim, tj.static(t.shape))


def write(t, tile):
    tj.store(t, (0,) * t.ndim, tile)


def with_ties(shape, dtype):
    """Few distinct values, the type's extremes among them."""
    rng = np.random.default_rng(shape)
    if dtype.is_float:
        choices = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1e-40, -1e-40, *rng.standard_normal(24)])
    else:
        low, high = dtype.limits
        choices = np.array([low, high, 0, *rng.integers(low, high, 12, dtype.dtype, endpoint=True)], dtype.dtype)
    return rng.choice(choices, shape).astype(dtype)


def stable_order(x, axis, descending):
    keys = x.astype(np.float64) if dtypes.BY_NAME[x.dtype.name].is_float else x
    if descending:
        keys = -keys if keys.dtype.kind == "f" else ~keys
    return np.argsort(keys, axis, kind="stable")


def assert_taken(values, positions, x, order, axis):
    np.testing.assert_array_equal(positions, order)
    expected = np.take_along_axis(x, order, axis)
    if dtypes.BY_NAME[x.dtype.name].is_float:
        values, expected = values.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_array_equal(np.signbit(values), np.signbit(expected))
    np.testing.assert_array_equal(values, expected)


@tj.kernel
def both(x, values, positions, *, axis, descending):
    tile = whole(x)
    write(values, tj.sort(tile, axis, descending))
    write(positions, tj.argsort(tile, axis, descending))


def check_sort(run, x, axis, descending, **options):
    for call in (lambda *args, **more: run(both, *args, **more, **options), both.reference):
        values, positions = np.zeros_like(x), np.zeros(x.shape, np.int32)
        call(x, values, positions, axis=axis, descending=descending)
        assert_taken(values, positions, x, stable_order(x, axis, descending), axis)


@pytest.mark.parametrize(("shape", "axis"), LINES)
def test_any_length_and_axis(run, shape, axis):
    check_sort(run, with_ties(shape, tj.float32), axis, descending=sum(shape) % 2 == 0)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_any_dtype(hopper, dtype, descending):
    check_sort(hopper, with_ties((150,), dtype), 0, descending)


@pytest.mark.parametrize("warps", [1, 3, 6, 16])
def test_any_number_of_warps(hopper, warps):
    check_sort(hopper, with_ties((700,), tj.float16), 0, False, schedule=tj.Schedule(warps=warps))


def test_a_long_sort_is_one_short_network(run):
    check_sort(run, normal(4096, tj.float32), 0, False)
    assert_clean(run.built)
    assert run.built.ptx.count(";") < 8000  # unrolled, its 78 steps would take several times as many


def test_without_an_axis_the_tile_is_flat(run):
    @tj.kernel
    def kernel(x, y):
        write(y, tj.sort(whole(x), None))

    x, y = with_ties((6, 11), tj.int32), np.zeros(66, np.int32)
    run(kernel, x, y)
    np.testing.assert_array_equal(y, np.sort(x, None))


@tj.kernel
def greatest(x, values, positions):
    found, at = tj.topk(whole(x), tj.static(values.shape[-1]))
    write(values, found)
    write(positions, at)


@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    [
        ((16, 64), 2, tj.float32),
        ((16, 60), 8, tj.bfloat16),
        ((4, 300), 8, tj.float16),
        ((7, 5), 5, tj.float32),
        ((7, 5), 5, tj.uint8),
        ((1000,), 1, tj.int32),
        ((1000,), 50, tj.float32),
        ((2, 3, 40), 3, tj.float64),
    ],
)
def test_topk(run, shape, k, dtype):
    x = with_ties(shape, dtype)
    for call in (lambda *args: run(greatest, *args), greatest.reference):
        values, positions = np.zeros((*shape[:-1], k), dtype), np.zeros((*shape[:-1], k), np.int64)
        call(x, values, positions)
        assert_taken(values, positions, x, stable_order(x, -1, True)[..., :k], -1)


@pytest.mark.parametrize("axis", [0, 1])
def test_on_an_accumulator(run, axis):
    @tj.kernel
    def kernel(a, b, values, positions):
        product = tj.dot(whole(a), whole(b))
        write(values, tj.sort(product, axis))
        write(positions, tj.argsort(product, axis))

    a, b = (np.rint(3 * normal(shape, tj.float32)).astype(np.float16) for shape in [(64, 32), (32, 24)])
    values, positions = np.zeros((64, 24), np.float32), np.zeros((64, 24), np.int32)
    run(kernel, a, b, values, positions)
    product = a.astype(np.float32) @ b.astype(np.float32)
    np.testing.assert_array_equal(values, np.sort(product, axis))
    np.testing.assert_array_equal(positions, stable_order(product, axis, False))
    assert run.ran(run.mma)


def test_sorted_positions_steer_the_loads_of_a_loop_of_dots(run):
    @tj.kernel
    def kernel(scores, x, w, y):
        for row in tj.tiles(scores.shape[0], 1):
            _, chosen = tj.topk(whole(scores[row]), 64)
            acc = tj.zeros((64, 32))
            for k in range(0, x.shape[1], 64):
                acc += tj.gather(x, chosen, k, 64) @ tj.load(w, (k, 0), (64, 32))
            write(y[row], acc)

    rng, y = np.random.default_rng(0), np.zeros((2, 64, 32), np.float32)
    scores, x, w = normal((2, 200), tj.float32), rng.integers(-2, 3, (200, 128)), rng.integers(-2, 3, (128, 32))
    run(kernel, scores, x.astype(np.float16), w.astype(np.float16), y, sms=1)
    np.testing.assert_array_equal(y, x[np.argsort(-scores)[:, :64]] @ w)


MISUSES = {
    "sort takes a tile with at least one axis, got run-time int32 scalar": lambda x, t: tj.sort(t[0], 0),
    "argsort takes a tile": lambda x, t: tj.argsort(t, 0),
    "axis 1 does not exist": lambda x, t: tj.sort(x, 1),
    "descending must be True or False": lambda x, t: tj.sort(x, 0, t[0] > 0),
    "cannot take 9 elements from a last axis of 8": lambda x, t: tj.topk(x, 9),
    "k must be at least 1": lambda x, t: tj.topk(x, 0),
    "k must be a compile-time constant": lambda x, t: tj.topk(x, t[0]),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_refused_at_its_line(message):
    def kernel(t):
        MISUSES[message](whole(t), t)

    refused(kernel, np.zeros(8, np.int32), match=message, line="lambda x, t:")
