"""What the compiler does to keep the tensor cores busy from one tile to the next."""

import os
from random import Random

import numpy as np
import pytest
from accuracy import assert_close, product
from harness import assert_clean, normal, poisoned
from matmul import matmul

import tmajit as tj

pytestmark = pytest.mark.sampled

DEFERRED = "leave during the next tile's dots"


def rows_for(run):
    """Enough for every block to take several tiles."""
    return 128 * (280 if run.on_gpu else 4) + 40


@pytest.mark.parametrize("cluster", [None, (2, 1)])
@pytest.mark.parametrize("k", [16, 5 * 16])
def test_deferred_chunks_arrive_however_short_the_loop(hopper, k, cluster):
    a, b, c = normal((rows_for(hopper), k)), normal((k, 256)), poisoned((rows_for(hopper), 256))
    hopper(matmul, a, b, c, BN=192, BK=16, schedule=tj.Schedule(cluster=cluster), sms=2)
    assert_close(c, product(a, b))
    assert DEFERRED in hopper.built.explain()
    assert_clean(hopper.built)


def test_deferred_chunks_compile_alike_every_time():
    square = tj.TensorSpec((4096, 4096), tj.bfloat16)
    texts = {tj.kernel(matmul.fn).compile(square, square, square).ir(after="overlap") for _ in range(4)}
    assert len(texts) == 1


@tj.kernel
def accumulate(a, b, c, steps, skipped):
    for m in tj.tiles(c.shape[0], 128):
        acc = tj.zeros((128, 256), tj.float32)
        for k in range(0, 16 * steps[m // 128 % steps.shape[0]], 16):
            acc = tj.dot(tj.load(a, (m, k), (128, 16)), tj.load(b, (k, 0), (16, 256)), acc)
        if m // 128 != skipped:
            tj.store(c, (m, 0), acc + tj.load(c, (m, 0), (128, 256)))


def test_deferred_chunks_of_an_update_in_place_with_empty_loops_and_a_skipped_store(hopper):
    rows, steps = rows_for(hopper), np.array([2, 0, 1], np.int32)
    a, b, c = normal((rows, 32)), normal((32, 256)), normal((rows, 256), seed=1)
    tile = np.arange(rows)[:, None] // 128
    expected = c + (tile != 3) * product(a * (np.arange(32) < 16 * steps[tile % 3]), b)
    hopper(accumulate, a, b, c, steps, 3, sms=1, schedule=tj.Schedule(split=1))
    assert_close(c, expected)
    assert DEFERRED in hopper.built.explain()


@tj.kernel
def with_epilogue(a, b, bias, c, extra, top, *, tile, reduce, also):
    BM, BN = tile
    for m, n in tj.tiles(c.shape, tile):
        offsets = tj.load(bias, n, BN)
        acc = tj.zeros(tile, tj.float32)
        for half in range(2):
            for k in range(0, a.shape[2], 16):
                acc = tj.dot(tj.load(a[half], (m, k), (BM, 16)), tj.load(b, (k, n), (16, BN)), acc)
        if also == "before":
            tj.store(extra, (m, n), acc)
        tj.store(c[:top], (m, n), acc + offsets, reduce=reduce)
        if also == "after":
            tj.store(extra, (m, n), acc)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(int(os.environ.get("TMAJIT_EPILOGUE_SEEDS", "4"))))
def test_random_epilogues(hopper, seed):
    random = Random(seed)
    tile = random.choice([(128, 256), (128, 192), (256, 128), (192, 128), (64, 256), (256, 160), (128, 128)])
    rows = tile[0] * (150 if hopper.on_gpu else 2) + random.choice([8, tile[0]])
    columns, depth = tile[1] + random.choice([-8, 0, 72]), random.choice([8, 16, 40])
    dtype, order = random.choice([tj.float16, tj.float32]), random.choice("CCF")
    reduce, also = random.choice([None, None, "add"]), random.choice([None, None, "before", "after"])
    schedule = tj.Schedule(cluster=random.choice([None, (2, 1), (1, 2)]), stages=random.choice([None, 2, 3]))
    top = rows - random.choice([0, 5, tile[0] + 3])

    numbers = np.random.default_rng(seed)
    a, b, bias = (numbers.integers(-3, 4, s).astype(tj.float16) for s in ((2, rows, depth), (depth, columns), columns))
    c, extra = (np.full((rows, columns), 7, dtype, order) for _ in range(2))
    hopper(with_epilogue, a, b, bias, c, extra, top, tile=tile, reduce=reduce, also=also, schedule=schedule, sms=2)
    total = product(a[0], b).value + product(a[1], b).value
    np.testing.assert_array_equal(c[:top], (total + bias + (7 if reduce else 0))[:top])
    np.testing.assert_array_equal(c[top:], 7)
    np.testing.assert_array_equal(extra, total if also else 7)


@tj.kernel
def quotients(numbers, divisor, out):
    for i in tj.tiles(numbers.shape[0], 1):
        number = tj.maximum(numbers[i], 0).astype(tj.int64)
        bounded = tj.minimum(tj.maximum(divisor, 1), 2**30)
        out[i, 0], out[i, 1] = number // bounded, number % bounded


@pytest.mark.parametrize("divisor", [1, 3, 7, 641, 2**15, 2**30 - 1, 2**30])
def test_division_by_an_argument_is_exact_without_a_divide(hopper, divisor):
    top = 2**31 - 1
    multiples = np.array([0, divisor, top // divisor * divisor, top // divisor // 2 * divisor, top])
    numbers = (multiples[:, None] + np.arange(-1, 2)).clip(0, top).ravel().astype(np.int32)
    out = np.full((len(numbers), 2), -1)
    hopper(quotients, numbers, divisor, out)
    np.testing.assert_array_equal(out.T, np.divmod(numbers, divisor))
    assert not hopper.ran("div.") and not hopper.ran("rem.")


def test_a_pair_of_blocks_needs_no_fence_over_the_gpu():
    square = tj.TensorSpec((4096, 4096), tj.bfloat16)
    sass = matmul.compile(square, square, square, schedule=tj.Schedule(cluster=(2, 1))).sass
    assert "UCGABAR_WAIT" in sass and "MEMBAR.ALL.GPU" not in sass


@pytest.mark.parametrize("more", [{}, {"cluster": (2, 1)}, {"pingpong": True}, {"split": 2}], ids=str)
def test_a_block_for_each_tile(run, more):
    a, b, c = normal((rows_for(run), 48)), normal((48, 128)), poisoned((rows_for(run), 128))
    run(matmul, a, b, c, BN=128, BK=16, schedule=tj.Schedule(block_per_tile=True, **more), sms=2)
    assert_close(c, product(a, b))
    assert "persistent" not in run.built.explain()
