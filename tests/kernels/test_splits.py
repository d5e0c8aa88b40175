"""Loops that are cut into parts. Operands are small integers, so every order of a sum gives numpy's bits."""

import math

import numpy as np
import pytest
from harness import normal, poisoned, small_integers, wide

import tmajit as tj
from tmajit.ir.hardware.targets import target_named

EPILOGUES = {
    "none": (lambda acc, m, bias: acc, lambda c, bias: c),
    "bias and relu": (lambda acc, m, bias: tj.maximum(acc + bias, 0), lambda c, bias: np.maximum(c + bias, 0)),
    "row numbers": (
        lambda acc, m, bias: acc + (m + tj.arange(64))[:, None],
        lambda c, bias: c + np.arange(len(c))[:, None],
    ),
    "along rows": (lambda acc, m, bias: acc - acc.max(1, keepdims=True), lambda c, bias: c - c.max(1, keepdims=True)),
    "across rows": (lambda acc, m, bias: acc - acc[:1], lambda c, bias: c - c[::64].repeat(64, 0)[: len(c)]),
}


@tj.kernel
def matmul(a, b, bias, c, *, epilogue=EPILOGUES["none"][0], start=0):
    for m in tj.tiles(c.shape[0], 64):
        acc = tj.full((64, 64), start, tj.float32)
        for k in range(0, a.shape[1], 64):
            acc += tj.load(a, (m, k), (64, 64)) @ tj.load(b, (k, 0), (64, 64))
        tj.store(c, (m, 0), epilogue(acc, m, tj.load(bias, 0, 64)))


@pytest.mark.sampled
@pytest.mark.parametrize("sms", [1, 5])
@pytest.mark.parametrize("parts", [2, 3, 11])
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_a_sum_in_parts_gets_its_first_value_and_its_epilogue_once(run, epilogue, parts, sms):
    a, b, bias, c = (
        small_integers(100, 424),
        small_integers(424, 64),
        small_integers(64, dtype=tj.float32),
        poisoned((100, 64)),
    )
    ours, numpys = EPILOGUES[epilogue]
    run(matmul, a, b, bias, c, epilogue=ours, start=3, schedule=tj.Schedule(split=parts), sms=sms)
    np.testing.assert_array_equal(c, numpys(wide(a) @ wide(b) + 3, bias))
    assert len(run.built.launches) == 2


@pytest.mark.parametrize(("epilogue", "rows"), [("bias and relu", 8), ("along rows", 8), ("across rows", 64)])
def test_blocks_share_the_joining_of_a_tile_if_its_rows_are_independent(epilogue, rows):
    specs = [tj.TensorSpec(shape, tj.bfloat16) for shape in ((64, 4096), (4096, 64), (64,), (64, 64))]
    built = matmul.compile(*specs, epilogue=EPILOGUES[epilogue][0], schedule=tj.Schedule(split=2))
    assert f"f32[{rows},64] = load" in built.launches[1].ir()


@pytest.mark.sampled
@pytest.mark.parametrize("plan", [None, "plain"])
@pytest.mark.parametrize("cluster", [(2, 1), (4, 2), (8, 1)])
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_parts_meet_in_a_cluster_if_the_epilogue_has_bands(run, epilogue, cluster, plan):
    a, b, bias, c = (
        small_integers(130, 424),
        small_integers(424, 64),
        small_integers(64, dtype=tj.float32),
        poisoned((130, 64)),
    )
    (ours, numpys), schedule = EPILOGUES[epilogue], tj.Schedule(split=cluster[0], cluster=cluster, plan=plan)
    run(matmul, a, b, bias, c, epilogue=ours, start=3, schedule=schedule)
    np.testing.assert_array_equal(c, numpys(wide(a) @ wide(b) + 3, bias))
    meets = epilogue != "across rows" and target_named(run.target).has_multicast
    assert len(run.built.launches) == (1 if meets else 2)


@tj.kernel
def tiled(a, b, c, *, BM, BN):
    for m, n in tj.tiles(c.shape, (BM, BN)):
        acc = tj.zeros((BM, BN))
        for k in range(0, a.shape[1], 64):
            acc += tj.load(a, (m, k), (BM, 64)) @ tj.load(b, (k, n), (64, BN))
        tj.store(c, (m, n), acc)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("rows", "columns", "cluster"),
    [(128, 256, (2, 1, 2)), (160, 192, (4, 1, 1)), (64, 80, (2, 2, 2)), (8, 64, (8, 1, 1)), (208, 128, (4, 2, 1))],
)
def test_parts_give_the_same_bits_wherever_they_meet(hopper, rows, columns, cluster):
    """The larger states fit only where the rings were."""
    a, b = normal((rows + 3, 1000)), normal((columns + 8, 1000), seed=1).T
    near, far = (poisoned((len(a), b.shape[1])) for _ in range(2))
    hopper(tiled, a, b, near, BM=rows, BN=columns, schedule=tj.Schedule(split=cluster[0], cluster=cluster))
    assert hopper.ran("ld.shared::cluster")
    assert bool(hopper.ran("multicast")) == (cluster[1:] != (1, 1))
    hopper(tiled, a, b, far, BM=rows, BN=columns, schedule=tj.Schedule(split=cluster[0]))
    np.testing.assert_array_equal(near, far)
    np.testing.assert_allclose(near, wide(a) @ wide(b), atol=1e-3)


def test_few_tiles_and_a_long_loop_are_split_by_default():
    def is_split(rows, **schedule):
        specs = [tj.TensorSpec(shape, tj.bfloat16) for shape in ((rows, 32768), (32768, 64), (64,), (rows, 64))]
        return "the loop is split" in matmul.compile(*specs, schedule=tj.Schedule(**schedule)).explain()

    assert (is_split(128), is_split(128, split=1), is_split(132 * 64)) == (True, False, False)


def test_the_same_inputs_give_the_same_bits_in_any_order_of_blocks():
    a, b, bias = normal((64, 640)), normal((640, 64)), normal(64)
    results = [poisoned((64, 64)) for _ in range(2)]
    for seed, c in enumerate(results):
        with tj.simulate(seed=seed, sms=2 + seed):
            matmul(a, b, bias, c, schedule=tj.Schedule(split=5))
    np.testing.assert_array_equal(*results)


@tj.kernel
def moments(x, sums, count, first):
    """Several sums, a scalar among them, in a `while` loop that does not start at 0."""
    for j in tj.tiles(x.shape[1], 32):
        total, squares, positive, i = tj.zeros(32), tj.zeros((8, 32)), tj.zeros((), tj.int32), first
        while i < x.shape[0]:
            rows = tj.load(x, (i, j), (8, 32))
            total, squares, positive = total - rows.sum(0), rows * rows + squares, positive + (rows > 0).sum()
            i += 8
        tj.store(sums[0], j, total)
        tj.store(sums[1], j, squares.sum(0))
        count[j // 32] = positive


@pytest.mark.parametrize("first", [3, 200])
def test_any_loop_of_sums_can_be_split(run, first):
    x, sums, count = small_integers(150, 64, dtype=tj.float32), poisoned((2, 64)), np.zeros(2, np.int32)
    run(moments, x, sums, count, first, schedule=tj.Schedule(split=4, strict=True))
    np.testing.assert_array_equal(sums, [-x[first:].sum(0), (x * x)[first:].sum(0)])
    np.testing.assert_array_equal(count, (x[first:] > 0).reshape(-1, 2, 32).sum((0, 2)))


def running_sum_is_read(x, y, total, i):
    return total + tj.minimum(tj.load(x, (i, 0), (8, 32)), total)


def largest(x, y, total, i):
    return tj.maximum(total, tj.load(x, (i, 0), (8, 32)))


def stores_each_trip(x, y, total, i):
    tj.store(y, (8 + i, 0), tj.load(x, (i, 0), (8, 32)))
    return total + 1


@pytest.mark.parametrize(
    ("step", "reason"),
    [(running_sum_is_read, "more than sums"), (largest, "tj.fold"), (stores_each_trip, "writes memory")],
)
def test_a_loop_that_is_no_plain_sum_stays_whole_and_says_why(step, reason):
    @tj.kernel
    def kernel(x, y):
        for _ in tj.tiles(1, 1):
            total = tj.zeros((8, 32))
            for i in range(0, x.shape[0], 8):
                total = step(x, y, total, i)
            tj.store(y, (0, 0), total)

    x, y = small_integers(64, 32, dtype=tj.float32), poisoned((72, 32))
    built = kernel.compile(x, y, schedule=tj.Schedule(split=2, cluster=(2, 1)))
    assert len(built.launches) == 1
    assert reason in built.explain() and "cluster" not in built.explain()
    with pytest.raises(tj.CompileError, match=reason):
        kernel.compile(x, y, schedule=tj.Schedule(split=2, strict=True))


@tj.kernel
def log_sum_exp(x, lengths, y):
    def joined(left, right):
        top = tj.maximum(left[0], right[0])
        shift = tj.where(top == -math.inf, 0, top)
        return top, left[1] * tj.exp(left[0] - shift) + right[1] * tj.exp(right[0] - shift)

    for row in tj.tiles(x.shape[0], 1):

        def with_chunk(i, state):
            chunk = tj.load(x[row, : lengths[row]], i, 64, fill=-math.inf)
            return joined(state, (chunk.max(), tj.exp(chunk - chunk.max()).sum()))

        top, total = tj.fold(with_chunk, (-math.inf, 0.0), 0, lengths[row], 64, combine=joined)
        y[row] = top + tj.log(total)


@pytest.mark.parametrize("parts", [1, 3, 20])
def test_a_fold_whose_length_comes_from_memory(run, parts):
    x, lengths, y = normal((3, 700), tj.float32) * 5, np.array([700, 1, 130], np.int32), poisoned(3)
    run(log_sum_exp, x, lengths, y, schedule=tj.Schedule(split=parts, strict=True))
    wanted = [np.logaddexp.reduce(wide(row[:length])) for row, length in zip(x, lengths, strict=True)]
    np.testing.assert_allclose(y, wanted, rtol=2e-6)


@tj.kernel
def recurrence(a, b, y, *, step):
    """h = a[t] * h + b[t] for each column, in the order of `step`. The combiner does not commute."""

    def then(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    for j in tj.tiles(a.shape[1], 32):
        bounds = (0, a.shape[0]) if step > 0 else (a.shape[0] - 1, -1)
        identity = tj.full(32, 1, tj.int32), tj.zeros(32, tj.int32)
        state = tj.fold(
            lambda t, h: then(h, (tj.load(a[t], j, 32), tj.load(b[t], j, 32))), identity, *bounds, step, combine=then
        )
        tj.store(y, j, state[1])


@pytest.mark.parametrize(("parts", "cluster"), [(5, None), (4, (4, 1))])
@pytest.mark.parametrize("step", [1, -2])
def test_a_folds_parts_are_joined_in_order(run, step, parts, cluster):
    a, b, y = (
        small_integers(37, 40, dtype=tj.int32) | 1,
        small_integers(37, 41, dtype=tj.int32)[:, 1:],
        np.zeros(40, np.int32),
    )
    run(recurrence, a, b, y, step=step, schedule=tj.Schedule(split=parts, cluster=cluster))
    wanted, by_reference = np.zeros(40, np.int32), np.zeros(40, np.int32)
    for scale, term in zip(a[::step], b[::step], strict=True):
        wanted = scale * wanted + term
    recurrence.reference(a, b, by_reference, step=step)
    np.testing.assert_array_equal([y, by_reference], [wanted] * 2)


@pytest.mark.parametrize(
    ("combine", "message"),
    [(None, "must be a function"), (lambda x, y: (x, y), "returns 2"), (lambda x, y: x[:4], "where the state has")],
)
def test_a_wrong_combiner_is_refused(combine, message):
    @tj.kernel
    def kernel(x):
        tj.store(x, 0, tj.fold(lambda i, s: s + tj.load(x, i, 8), tj.zeros(8), 0, x.shape[0], 8, combine=combine))

    with pytest.raises(tj.CompileError, match=message):
        kernel.compile(np.zeros(64, np.float32))
