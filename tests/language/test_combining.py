"""`tj.reduce` and `tj.scan` against a plain loop in numpy, with combiners whose order matters."""

import itertools
import operator

import numpy as np
import pytest
from harness import assert_clean, normal
from language.support import ops_of, refused

import tmajit as tj
from tmajit.ir.text.parser import parse_kernel
from tmajit.ir.text.printer import print_kernel
from tmajit.ir.verifier import verify

pytestmark = pytest.mark.sampled

# Short and long lines, on each axis, with extents that fill the threads and extents that do not.
LINES = [
    ((2,), 0),
    ((33,), 0),
    ((128,), 0),
    ((1000,), 0),
    ((2048,), 0),
    ((1, 5), 0),
    ((5, 7), 0),
    ((3, 200), 1),
    ((64, 32), 0),
    ((64, 32), 1),
    ((100, 3), 0),
    ((40, 130), 0),
    ((3, 20, 6), 1),
    ((9, 2, 8), 0),
]


def compose(first, then):
    """Of the maps x -> a * x + b. Integers wrap, so this is exactly associative."""
    return first[0] * then[0], first[1] * then[0] + then[1]


def scanned(arrays, axis, combine, reverse=False):
    items = list(zip(*(np.moveaxis(array, axis, 0)[:, None] for array in arrays), strict=True))
    if reverse:
        states = list(itertools.accumulate(items[::-1], lambda right, left: combine(left, right)))[::-1]
    else:
        states = list(itertools.accumulate(items, combine))
    return np.stack([np.moveaxis(np.concatenate(part), 0, axis) for part in zip(*states, strict=True)])


def maps(shape, dtype=np.int32):
    pairs = np.random.default_rng(shape).integers(-1000, 1000, (2, *shape)).astype(dtype)
    pairs[0] |= 1  # so that no product forgets what came before
    return pairs


def whole(t):
    return tj.load(t, (0,) * t.ndim, tj.static(t.shape))


def write(t, tiles):
    for position, tile in enumerate(tiles):
        tj.store(t[position], (0,) * tile.ndim, tile)


def in_every_way(state, axis, forward, backward, total):
    write(forward, tj.scan(state, axis, compose))
    write(backward, tj.scan(state, axis, compose, reverse=True))
    write(total, tj.reduce(state, axis, compose, keepdims=True))


def check_every_way(call, pairs, axis):
    forward, backward = np.zeros_like(pairs), np.zeros_like(pairs)
    total = np.zeros_like(pairs.take([0], axis + 1))
    call(forward, backward, total)
    np.testing.assert_array_equal(forward, scanned(pairs, axis, compose))
    np.testing.assert_array_equal(backward, scanned(pairs, axis, compose, reverse=True))
    np.testing.assert_array_equal(total, forward.take([-1], axis + 1))


@tj.kernel
def composed(x, forward, backward, total, *, axis):
    in_every_way((whole(x[0]), whole(x[1])), axis, forward, backward, total)


@pytest.mark.parametrize(("shape", "axis"), LINES)
def test_order_is_kept(run, shape, axis):
    pairs = maps(shape)
    check_every_way(lambda *out: run(composed, pairs, *out, axis=axis), pairs, axis)
    check_every_way(lambda *out: composed.reference(pairs, *out, axis=axis), pairs, axis)


@pytest.mark.parametrize("warps", [1, 3, 8])
@pytest.mark.parametrize(("shape", "axis"), [((700,), 0), ((50, 12), 0)])
def test_any_number_of_warps(hopper, shape, axis, warps):
    pairs, schedule = maps(shape), tj.Schedule(warps=warps)
    check_every_way(lambda *out: hopper(composed, pairs, *out, axis=axis, schedule=schedule), pairs, axis)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int64])
def test_any_width(hopper, dtype):
    pairs = maps((300,), dtype)
    check_every_way(lambda *out: hopper(composed, pairs, *out, axis=0), pairs, 0)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("shape", [(64, 32), (128, 24), (50, 21)])
def test_on_an_accumulator(run, shape, axis):
    @tj.kernel
    def kernel(a, b, forward, backward, total):
        product = tj.dot(whole(a), whole(b)).astype(tj.int32)
        in_every_way((product | 1, product), axis, forward, backward, total)

    a, b = (np.rint(3 * normal(each, tj.float32)).astype(np.float16) for each in [(shape[0], 32), (32, shape[1])])
    product = a.astype(np.int32) @ b.astype(np.int32)
    check_every_way(lambda *out: run(kernel, a, b, *out), np.stack([product | 1, product]), axis)
    assert run.ran(run.mma)


@pytest.mark.parametrize(("shape", "axis"), LINES)
def test_a_commutative_combiner_meets_each_element_once(hopper, shape, axis):
    @tj.kernel
    def kernel(x, total):
        state = whole(x[0]), whole(x[1])
        write(total, tj.reduce(state, axis, lambda p, q: (p[0] * q[0], p[1] + q[1]), keepdims=True))

    pairs = maps(shape)
    total = np.zeros_like(pairs.take([0], axis + 1))
    hopper(kernel, pairs, total)
    np.testing.assert_array_equal(total[0], pairs[0].prod(axis, np.int32, keepdims=True))
    np.testing.assert_array_equal(total[1], pairs[1].sum(axis, keepdims=True))


def merge_softmax(left, right):
    peak = tj.maximum(left[0], right[0])
    return peak, left[1] * tj.exp(left[0] - peak) + right[1] * tj.exp(right[0] - peak)


def test_a_symmetric_combiner_shuffles_once_per_row_of_an_accumulator(run):
    @tj.kernel
    def kernel(a, b, y):
        peak, total = tj.reduce((tj.dot(whole(a), whole(b)), 1.0), 1, merge_softmax)
        tj.store(y, 0, peak + tj.log(total))

    a, b, y = normal((128, 32)), normal((32, 128)), np.zeros(128, np.float32)
    run(kernel, a, b, y)
    scores = a.astype(np.float64) @ b.astype(np.float64)
    np.testing.assert_allclose(y, np.log(np.exp(scores).sum(1)), rtol=1e-5)
    rows, words, steps = 4, 2, 3
    assert run.built.ptx.count("shfl.sync") <= rows * words * steps + 2
    assert_clean(run.built)


@pytest.mark.parametrize("schedule", [{}, {"pingpong": True}, {"consumers": 2}], ids=str)
def test_inside_a_loop_of_dots(run, schedule):
    def weights(scores):
        peak, count = tj.reduce((scores, 1.0), 1, lambda p, q: (tj.maximum(p[0], q[0]), p[1] + q[1]), keepdims=True)
        later = tj.scan(scores, 1, tj.maximum, reverse=True)
        return later - peak + count + tj.topk(scores, 2)[0][:, 1:] + tj.sort(scores, 1)

    @tj.kernel
    def kernel(q, k, v, y):
        for m in tj.tiles(q.shape[0], 128):
            queries, acc = tj.load(q, (m, 0), (128, 32)), tj.zeros((128, 32))
            for n in range(0, k.shape[0], 16):
                scores = queries @ tj.load(k, (n, 0), (16, 32)).T
                acc += weights(scores).astype(v.dtype) @ tj.load(v, (n, 0), (16, 32))
            tj.store(y, (m, 0), acc)

    rng, y = np.random.default_rng(0), np.zeros((256, 32), np.float32)
    q, k, v = (rng.integers(-2, 3, (rows, 32)) for rows in (256, 48, 48))
    run(kernel, *(x.astype(np.float16) for x in (q, k, v)), y, sms=1, schedule=tj.Schedule(**schedule))
    scores = (q @ k.T).reshape(256, 3, 16)
    later, ordered = np.maximum.accumulate(scores[..., ::-1], 2)[..., ::-1], np.sort(scores, 2)
    expected = later - ordered[..., -1:] + 16 + ordered[..., -2:-1] + ordered
    np.testing.assert_array_equal(y, expected.reshape(256, 48) @ v)
    assert run.ran(run.mma)


def test_a_promise_of_commutativity_saves_shuffles(hopper):
    def better(left, right):
        wins = (right[0] > left[0]) | ((right[0] == left[0]) & (right[1] < left[1]))
        return tj.where(wins, right[0], left[0]), tj.where(wins, right[1], left[1])

    @tj.kernel
    def kernel(x, y, *, commutative):
        y[0] = tj.reduce((whole(x), tj.arange(4096, dtype=tj.int32)), 0, better, commutative=commutative)[1]

    x, shuffles = np.rint(normal(4096, tj.float32)), []
    for commutative in (False, True):
        y = np.zeros(1, np.int32)
        shuffles.append(hopper(kernel, x, y, commutative=commutative).built.ptx.count("shfl.sync"))
        assert y[0] == x.argmax()
    assert shuffles[1] < shuffles[0] / 2


def test_all_copies_of_a_float_total_agree(run):
    @tj.kernel
    def kernel(x, y):
        tile = whole(x) * 1.1
        _, total = tj.reduce((tile, 1.0), 1, merge_softmax, keepdims=True)
        tj.store(y, (0, 0), tj.where(tile < 100, total, 0))

    x, y = normal((8, 128), tj.float32), np.zeros((8, 128), np.float32)
    run(kernel, x, y)
    assert (y == y[:, :1]).all()
    np.testing.assert_allclose(y[:, 0], np.exp(1.1 * (x - x.max(1, keepdims=True))).sum(1), rtol=1e-5)


def test_segments_with_bools_halves_and_a_captured_scalar(run):
    @tj.kernel
    def kernel(starts, x, y, limit):
        def capped(left, right):
            return left[0] | right[0], tj.where(right[0], right[1], tj.minimum(left[1] + right[1], limit))

        for row in tj.tiles(x.shape[0], 1):
            tj.store(y[row], 0, tj.scan((whole(starts[row]), whole(x[row])), 0, capped)[1])

    rng = np.random.default_rng(0)
    starts, x = rng.random((3, 300)) < 0.03, rng.integers(0, 5, (3, 300)).astype(np.float16)
    expected = scanned([starts, x], 1, lambda p, q: (p[0] | q[0], np.where(q[0], q[1], np.minimum(p[1] + q[1], 40))))
    for call in (lambda *args: run(kernel, *args), kernel.reference):
        y = np.zeros_like(x)
        call(starts, x, y, 40.0)
        np.testing.assert_array_equal(y, expected[1])


def test_without_an_axis_the_tile_is_flat(run):
    @tj.kernel
    def kernel(x, running, last):
        tj.store(running, 0, tj.scan(whole(x), None, tj.maximum))
        last[0] = tj.reduce(whole(x), None, lambda _, right: right)
        assert tj.reduce(whole(x), None, tj.minimum, keepdims=True).shape == (1, 1)

    x, running, last = normal((6, 50), tj.float32), np.zeros(300, np.float32), np.zeros(1, np.float32)
    run(kernel, x, running, last)
    np.testing.assert_array_equal(running, np.maximum.accumulate(x.ravel()))
    assert last[0] == x[-1, -1]


def test_a_line_of_padding_writes_nothing_as_an_index(run):
    @tj.kernel
    def kernel(x, counts):
        tile = tj.load(x, (0, 0), (8, 4))
        tj.put(counts[0], tj.reduce(tile, 1, operator.or_), 1, reduce="add")
        tj.put(counts[1], tj.scan(tile, 1, operator.or_), 1, reduce="add")

    x, counts = np.array([[1, 2, 0, 0], [4, 0, 0, 1]], np.int32), np.zeros((2, 8), np.int32)
    run(kernel, x, counts)
    running = np.bitwise_or.accumulate(x, 1)
    np.testing.assert_array_equal(
        counts, [np.bincount(each.ravel(), minlength=8) for each in (running[:, -1], running)]
    )


def test_a_plain_sum_is_the_plain_op():
    def kernel(x):
        x[0] = tj.reduce(whole(x), 0, lambda left, right: right + left)

    assert "reduce" in ops_of(kernel, np.zeros(8, np.float32))


@pytest.mark.parametrize("stage", ["trace", "layout", "expand_math"])
def test_a_combiner_survives_the_text_form(stage):
    @tj.kernel
    def kernel(x, y):
        write(y, tj.scan((tj.sort(whole(x)), 1.0), 0, merge_softmax))

    text = kernel.compile(np.zeros(512, np.float32), np.zeros((2, 512), np.float32), target="sm_90a").ir(after=stage)
    parsed = parse_kernel(text)
    verify(parsed, "parsing")
    assert "function combine(" in text and print_kernel(parsed) == text


def test_math_that_is_expanded_works_in_a_combiner(hopper):
    def hypot(left, right):
        return tj.exp(tj.log(left**2.0 + right**2.0) / 2) % 1e30 + 0 * tj.sin(left)

    @tj.kernel
    def kernel(x, y):
        tj.store(y, 0, tj.scan(whole(x), 0, hypot))

    x, y = 1 + np.abs(normal(40, tj.float32)), np.zeros(40, np.float32)
    hopper(kernel, x, y)
    np.testing.assert_allclose(y, np.hypot.accumulate(x), rtol=1e-5)


def test_what_a_combiner_reads_is_watched():
    settings = {"combine": operator.xor}

    @tj.kernel
    def kernel(x, y):
        y[0] = tj.reduce(whole(x), 0, lambda left, right: settings["combine"](left, right))

    x, y = np.array([3, 5, 7], np.int32), np.zeros(1, np.int32)
    for combine, expected in [(operator.xor, 1), (operator.or_, 7)]:
        settings["combine"] = combine
        with tj.simulate():
            kernel(x, y)
        assert y[0] == expected


@pytest.mark.parametrize("dtype", [tj.float32, tj.bfloat16, tj.float64, tj.int8, tj.bool])
@pytest.mark.parametrize("axis", [0, 1, None])
def test_mean_prod_and_cumprod(run, dtype, axis):
    @tj.kernel
    def kernel(x, mean, product, running):
        tile = whole(x)
        assert tile.mean(axis).dtype is (tj.float64 if dtype is tj.float64 else tj.float32)
        assert tile.prod(axis).dtype is tile.cumprod(axis).dtype is tile.sum(axis).dtype
        tj.store(mean, (0, 0), tile.mean(axis, keepdims=True))
        tj.store(product, (0, 0), tile.prod(axis, keepdims=True))
        tj.store(running, (0, 0), tile.cumprod(axis).reshape(tile.shape))

    x = 1 + normal((6, 45), tj.float64) / 8
    x = (x if dtype.is_float else x > 0.8 if dtype is tj.bool else (x * 40).astype(int) | 1).astype(dtype)
    wide = np.float64 if dtype.is_float else np.int32
    expected = [
        x.astype(np.float64).mean(axis, keepdims=True),
        x.astype(wide).prod(axis, wide, keepdims=True),
        x.astype(wide).cumprod(axis, wide).reshape(x.shape),
    ]
    for call in (lambda *args: run(kernel, *args), kernel.reference):
        results = [np.zeros_like(each) for each in expected]
        call(x, *results)
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-5 if result.dtype.kind == "f" else 0)


def test_a_mean_of_integers_does_not_wrap(hopper):
    @tj.kernel
    def kernel(x, y):
        y[0] = whole(x).mean()

    y = np.zeros(1, np.float32)
    hopper(kernel, np.full(8, 2**30, np.int32), y)
    assert y[0] == 2**30


MISUSES = {
    "takes a tile or a tuple of tiles": lambda x, t: tj.reduce(t, 0, tj.maximum),
    "must be a function, got 'add'": lambda x, t: tj.scan(x, 0, "add"),
    "axis 1 does not exist": lambda x, t: tj.scan(x, 1, tj.maximum),
    "do not broadcast": lambda x, t: tj.scan((x, x[:3]), 0, compose),
    "must return a tuple of 2 tiles": lambda x, t: tj.scan((x, x), 0, lambda p, q: p[0] + q[0]),
    "must return one tile, got None": lambda x, t: tj.reduce(x, 0, lambda p, q: None),
    "takes int32 and returns float32": lambda x, t: tj.reduce(x, 0, lambda p, q: (p + q) / 2),
    "but no tile": lambda x, t: (lambda pair: tj.reduce(x, 0, lambda p, q: p + q + pair))(x[:2]),
    "keeps the shape": lambda x, t: tj.reduce(x, 0, lambda p, q: tj.stack([p, q])),
    "cannot rearrange or reduce": lambda x, t: tj.reduce(x, 0, lambda p, q: p + q.sum()),
    "touch memory": lambda x, t: tj.reduce(x, 0, lambda p, q: p + q + t[0]),
    "tj.where": lambda x, t: tj.reduce(x, 0, lambda p, q: p if p > q else q),
    "reverse must be True or False": lambda x, t: tj.scan(x, 0, tj.maximum, reverse=t[0] > 0),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_refused_at_its_line(message):
    def kernel(t):
        MISUSES[message](whole(t), t)

    refused(kernel, np.zeros(8, np.int32), match=message, line="lambda x, t:")
