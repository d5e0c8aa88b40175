import numpy as np
import pytest
from pass_harness import MATRIX, around, counts

import tmajit as tj

VECTOR = tj.TensorSpec((4096,), tj.float32)


@tj.kernel
def scaled(a, b, rows, others, c, *, by_column=False):
    for m in tj.tiles(c.shape[0], 128):
        acc = tj.zeros((128, 64))
        for k in range(0, a.shape[1], 64):
            product = tj.load(a, (m, k), (128, 64)) @ tj.load(b, (k, 0), (64, 64))
            other = tj.load(others, 0, 64) if by_column else others[k // 64]
            acc += product * tj.load(rows, m, 128)[:, None] * other
        tj.store(c, (m, 0), acc)


@pytest.mark.parametrize("by_column", [False, True])
def test_scales_are_joined_only_where_elements_share_their_product(by_column):
    _, after = around("join_scales", scaled, MATRIX, MATRIX, VECTOR, VECTOR, MATRIX, by_column=by_column)
    assert counts(after)["scaled"] == (not by_column)


@pytest.mark.parametrize(("dots", "scales"), [(0, 0), (-100, 80), (100, -80), (100, -70)])
def test_scales_whose_product_is_out_of_range_apply_one_by_one(run, dots, scales):
    rng = np.random.default_rng(0)
    a, b = (np.ldexp(rng.integers(-3, 4, shape), dots // 2).astype(tj.bfloat16) for shape in ((128, 128), (128, 64)))
    rows, others = (np.ldexp(rng.integers(1, 1000, size), scales - 5).astype(np.float32) for size in (128, 2))
    rows[:40], rows[7] = 2.0 ** -(dots // 2 + scales // 2), 0  # ordinary rows, also in a warp with the others
    c = np.full((128, 64), np.nan, np.float32)
    run(scaled, a, b, rows, others, c)
    scaled_a = a.astype(np.float64) * rows[:, None] * others.repeat(64)
    bound = 2.0**-22 * np.abs(scaled_a) @ np.abs(b.astype(np.float64))
    assert (np.abs(c - scaled_a @ b.astype(np.float64)) <= bound).all()
