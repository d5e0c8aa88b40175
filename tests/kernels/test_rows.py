"""Kernels without a dot, and what happens when a call cannot work."""

import accuracy
import numpy as np
import pytest
from accuracy import assert_close
from harness import assert_clean, normal, poisoned
from matmul import matmul

import tmajit as tj

pytestmark = pytest.mark.sampled


@tj.kernel
def add(x, y, z, *, BLOCK=1024):
    for i in tj.tiles(z.shape[0], BLOCK):
        tj.store(z, i, tj.load(x, i, BLOCK) + tj.load(y, i, BLOCK))


@tj.kernel
def softmax(x, y, *, ROWS=4):
    width = tj.next_power_of_2(tj.static(x.shape[1]))
    for row in tj.tiles(x.shape[0], ROWS):
        scores = tj.load(x, (row, 0), (ROWS, width), fill=-np.inf).astype(tj.float32)
        weights = tj.exp(scores - scores.max(1, keepdims=True))
        tj.store(y, (row, 0), weights / weights.sum(1, keepdims=True))


@pytest.mark.parametrize("dtype", [tj.float16, tj.bfloat16, tj.float32, tj.int32], ids=str)
@pytest.mark.parametrize("plan", [None, "tuned"])
def test_add(run, dtype, plan):
    x, y = ((9 * normal(9001, tj.float32, seed)).astype(dtype) for seed in (0, 1))
    z = np.zeros_like(x)
    run(add, x, y, z, schedule=tj.Schedule(plan=plan))
    np.testing.assert_array_equal(z, x + y)
    assert run.ran("cp.async.bulk.tensor.1d") if plan else run.ran("ld.global.v4")
    assert_clean(run.built)


@pytest.mark.parametrize(("width", "rows"), [(201, 4), (1024, 4), (5000, 1), (3, 64)])
@pytest.mark.parametrize("dtype", [tj.bfloat16, tj.float32], ids=str)
def test_softmax(hopper, width, rows, dtype):
    x, y = normal((7, width), dtype), poisoned((7, width), dtype)
    hopper(softmax, x, y, ROWS=rows)
    assert_close(y, accuracy.softmax(x))
    assert_clean(hopper.built)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"BK": 512}, r"matmul\.py:\d+: the kernel needs \d+ bytes of shared memory, and sm_90a has 232448"),
        ({"schedule": tj.Schedule(stages=5)}, r"needs 2\d{5} bytes of shared memory.*\n.*\nFix: .*fewer stages"),
        ({"BM": 512, "BN": 512}, r"needs 262144 registers, and \d+ are available"),
        ({"schedule": tj.Schedule(consumers=1)}, r"needs 32768 registers, and \d+ are available"),
        ({"schedule": tj.Schedule(cluster=(2, 2, 2))}, "cluster has 3 axes, but the kernel's tiles have 2"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_numbers(options, message):
    a, c = normal((64, 64)), poisoned((64, 64))
    with pytest.raises(tj.CompileError, match=message):
        matmul(a, a, c, **options)
    assert np.isnan(c).all()


def test_strict_names_the_fallback():
    with pytest.raises(tj.CompileError, match=r"load of a falls off the fast path: .* not a multiple of 16 bytes"):
        matmul(normal((64, 60)), normal((60, 64)), poisoned((64, 64)), schedule=tj.Schedule(strict=True))


@pytest.mark.parametrize("spelling", [lambda x, c: x * c - (x * c).max(), lambda x, c: x * c - x.max() * c])
def test_a_scaled_softmax_survives_huge_scores(hopper, spelling):
    @tj.kernel
    def softmax(x, y, scale):
        weights = tj.exp(spelling(tj.load(x, 0, 128), scale))
        tj.store(y, 0, weights / weights.sum())

    x, y = normal(128, tj.float32) * 1e15, poisoned(128)
    hopper(softmax, x, y, 0.3)
    np.testing.assert_array_equal(y, x == x.max())
