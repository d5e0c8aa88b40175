"""What the compiler does to keep the tensor cores busy from one tile to the next."""

import numpy as np
import pytest
from harness import assert_clean, assert_close, normal, poisoned
from matmul import matmul

import tmajit as tj

DEFERRED = "leave during the next tile's dots"


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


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
    hopper(accumulate, a, b, c, steps, 3, sms=1)
    assert_close(c, expected)
    assert DEFERRED in hopper.built.explain()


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
