import numpy as np
import pytest
from pass_harness import MATRIX, around, counts, only

import tmajit as tj


@tj.kernel
def row_sums(a, b, sums, *, start=0, peeks=False):
    for m in tj.tiles(a.shape[0], 128):
        rows, total = tj.load(a, (m, 0), (128, 64)), tj.full(128, start, tj.float32)
        for n in range(0, b.shape[1], 64):
            scores = rows @ tj.load(b, (0, n), (64, 64))
            total = total * 0.5 + (tj.minimum(scores, total[:, None]) if peeks else scores).sum(1)
        tj.store(sums, m, total)


def after_the_pass(**constants):
    return around("lane_sums", row_sums, MATRIX, MATRIX, tj.TensorSpec((4096,), tj.float32), **constants)[1]


def test_lanes_exchange_their_parts_after_the_loop():
    kernel = after_the_pass()
    assert only(kernel, "partial_reduce")["per_lane"]
    assert only(kernel, "lane_sum").operands[0].op.name == "for"


@pytest.mark.parametrize("constants", [{"start": 1}, {"peeks": True}])
def test_a_sum_that_starts_off_zero_or_is_read_in_the_loop_stays_whole(constants):
    kernel = after_the_pass(**constants)
    assert not counts(kernel)["lane_sum"]
    assert not only(kernel, "partial_reduce").get("per_lane")


@pytest.mark.parametrize("start", [0, 1])
def test_the_sums_are_right(run, start):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(tj.bfloat16) for shape in ((200, 64), (64, 192)))
    sums = np.full(200, np.nan, np.float32)
    run(row_sums, a, b, sums, start=start)
    parts = (a.astype(np.float64) @ b.astype(np.float64)).reshape(200, 3, 64).sum(2)
    np.testing.assert_array_equal(sums, parts @ [0.25, 0.5, 1] + start / 8)
