"""A reducing write gives one answer by TMA, by threads and in `reference`, for NaN, zeros and subnormals too."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from language.oracle import assert_same, rounded

import tmajit as tj

OPS = ("add", "min", "max")
SIZE = 16  # edge values; a tile holds each pair four times
PLAIN = tj.Schedule(plan="plain")


def edges(dtype):
    info = ml_dtypes.finfo(dtype)
    least, normal = float(info.smallest_subnormal), float(info.smallest_normal)
    absorbing = min(normal * 2.0 ** (info.nmant + 2), 2)  # the least number that no subnormal changes
    sizes = [0.0, least, normal, absorbing / 2, absorbing, 1.0, float(np.array(math.inf).astype(dtype))]
    return [*sizes, *(-size for size in sizes), normal + least, math.nan]


def combined(op, old, new, dtype):
    if op == "add":
        is_ordinary = math.isfinite(old + new) and old + new != 0
        return rounded(Fraction(old) + Fraction(new), dtype) if is_ordinary else old + new
    numbers = [number for number in (old, new) if not math.isnan(number)]
    return {"min": min, "max": max}[op](numbers, key=lambda x: (x, math.copysign(1, x)), default=math.nan)


def problem(dtype):
    """The new values, the old ones for each op, and the results."""
    values = edges(dtype)
    old, new = (np.tile(grid, 4) for grid in np.meshgrid(values, values))
    results = [[[combined(op, a, b, dtype) for a in values] * 4 for b in values] for op in OPS]
    return new.astype(dtype), np.stack([old] * len(OPS)).astype(dtype), results


@tj.kernel
def reduce_into(x, y, *, how):
    rows, columns = tj.arange(SIZE), tj.arange(4 * SIZE)
    tile = tj.load(x, (0, 0), (SIZE, 4 * SIZE))
    for position, op in enumerate(OPS):
        if how == "store":
            tj.store(y[position], (0, 0), tile, reduce=op)
        elif how == "scatter":
            tj.scatter(y.reshape(-1, y.shape[2]), rows + position * SIZE, 0, tile, reduce=op)
        elif how == "put":
            tj.put(y[position], (rows[:, None], columns), tile, reduce=op)
        else:
            tj.store(x, (0, 0), tj.atomic(y[position], (rows[:, None], columns), op, tile))


COMMON = [np.float16, ml_dtypes.bfloat16, np.float32]
RARE = [np.float64, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn]


@pytest.mark.parametrize("dtype", [*COMMON, *RARE])
def test_the_reference(dtype):
    x, y, expected = problem(dtype)
    reduce_into.reference(x, y, how="store")
    assert_same(y, expected)


@pytest.mark.parametrize("dtype", COMMON)
@pytest.mark.parametrize("how", ["store", "scatter"])
def test_by_tma(run, how, dtype):
    x, y, expected = problem(dtype)
    assert run(reduce_into, x, y, how=how).ran("cp.reduce.async.bulk")
    assert_same(y, expected)


@pytest.mark.parametrize(
    ("how", "dtype"), [*((how, dtype) for how in ("store", "put") for dtype in COMMON), *(("store", t) for t in RARE)]
)
def test_by_threads(hopper, how, dtype):
    x, y, expected = problem(dtype)
    assert not hopper(reduce_into, x, y, how=how, schedule=PLAIN).ran("cp.reduce.async.bulk")
    assert_same(y, expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_atomics_and_the_old_values_that_they_return(hopper, dtype):
    x, y, expected = problem(dtype)
    old = y[0].copy()
    hopper(reduce_into, x, y, how="atomic")
    assert_same(y, expected)
    assert_same(x, old)


@pytest.mark.parametrize("schedule", [tj.Schedule(), PLAIN], ids=["threads and TMA", "threads"])
def test_many_blocks_add_subnormals_and_zeros_to_the_same_elements(run, schedule):
    @tj.kernel
    def total(x, y):
        for row in tj.tiles(x.shape[0], 1):
            tj.store(y, row % 2, tj.load(x[row], 0, 256), reduce="add")  # TMA cannot start at an odd element

    counts, least = np.random.default_rng(0).integers(-1, 3, (12, 256)), 2.0**-149
    y = np.zeros(260, np.float32)
    run(total, (counts * least).astype(np.float32), y, schedule=schedule)
    assert_same(y, (np.pad(counts[::2].sum(0), (0, 4)) + np.pad(counts[1::2].sum(0), (1, 3))) * least)


def test_ordinary_addends_take_one_instruction_for_each_vector():
    @tj.kernel
    def add(x, y):
        tj.store(y, 0, tj.load(x, 0, 16384), reduce="add")

    x, y = np.ones((2, 16384), np.float32)
    x[-1] = 2.0**-140
    with tj.simulate() as run:
        add(x, y, schedule=tj.Schedule(plan="plain", warps=4))
    assert (y[:-1] == 2).all() and y[-1] == 1
    assert run.counts["red.relaxed.gpu.global.add.v4.f32"] == 16384 // 128
    assert run.counts["ld.local.f32"] == 4  # one vector went one by one
