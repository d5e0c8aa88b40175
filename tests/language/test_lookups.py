"""`tj.take` on a tile."""

import numpy as np
import pytest
from accuracy import assert_close, product
from harness import normal, poisoned
from language.support import ints, refused
from numpy.testing import assert_array_equal

import tmajit as tj
from tmajit import hw
from tmajit.ir import dtypes


def taken(table, indices, fill=0):
    is_inside = (indices >= 0) & (indices < len(table))
    return np.where(is_inside, table[np.where(is_inside, indices, 0)], np.asarray(fill, table.dtype))


def random_indices(shape, length, dtype=np.int32):
    return np.random.default_rng(length).integers(-2, length + 2, shape).astype(dtype)


def look_up(table, indices, y, *, fill=None):
    shape, origin = tj.static(y.shape), (0,) * y.ndim
    entries = tj.load(table, 0, tj.static(table.shape[0]))
    tj.store(y, origin, tj.take(entries, tj.load(indices, origin, shape), fill=fill))


@pytest.mark.parametrize("length, shape", [(16, (64, 32)), (1, (5,)), (7, (3, 5, 7)), (1000, (33,)), (256, (1, 1))])
def test_any_table_and_any_shape_of_indices(execute, length, shape):
    table, indices, y = normal(length, np.float32), random_indices(shape, length), poisoned(shape)
    execute(look_up, table, indices, y, fill=-np.inf)
    assert_array_equal(y, taken(table, indices, -np.inf))


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_a_table_of_each_dtype(execute_once, dtype):
    table, indices, y = np.arange(12).astype(dtype.dtype)[::-1], random_indices(50, 12), np.ones(50, dtype.dtype)
    execute_once(look_up, table, indices, y)
    assert_array_equal(y, taken(table, indices))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32, np.int64, np.uint64])
def test_no_index_wraps_into_the_table(execute_once, dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    indices = np.array([0, 3, 4, least, least + 1, most, most // 2 + 2, min(most, 2**32 + 1)], dtype)
    table, y = ints(4), np.zeros(8, np.int32)
    execute_once(look_up, table, indices, y, fill=-1)
    assert_array_equal(y, taken(table, indices, -1))


def test_a_narrow_index_is_worked_out_in_64_bits(execute_once):
    def kernel(table, rows, y):
        tj.store(y, 0, tj.take(tj.load(table, 0, 400), tj.load(rows, 0, 4) * 100 + 1))

    y = np.zeros(4, np.int32)
    execute_once(kernel, ints(400), np.arange(4, dtype=np.int8), y)
    assert y.tolist() == [2, 102, 202, 302]


def test_scalar_indices_and_a_run_time_fill(execute):
    def kernel(x, y, fill):
        sums = tj.load(x, 0, 6).cumsum()
        for i in tj.tiles(8, 1):
            y[i] = tj.take(sums, i - 1, fill=fill) + 100 * tj.take(sums, 1) + tj.take(sums, (6,))

    y = np.zeros(8, np.int32)
    execute(kernel, ints(6), y, -5)
    assert y.tolist() == [295, 301, 303, 306, 310, 315, 321, 295]


def test_a_table_of_constants_is_weak(execute_once):
    def kernel(codes, wide, narrow):
        indices = tj.load(codes, 0, 4)
        tj.store(wide, 0, tj.take(tj.stack([0.1, 0.2, 0.3]), indices, fill=0.7))
        halves = tj.take(tj.arange(3) * 3, indices, fill=0.5) * tj.full(4, 1, tj.float16)
        assert halves.dtype == tj.float16
        tj.store(narrow, 0, halves)

    wide, narrow = np.zeros(4), np.zeros(4, np.float16)
    execute_once(kernel, np.array([2, 0, 3, 1]), wide, narrow)
    assert wide.tolist() == [0.3, 0.1, 0.7, 0.2] and narrow.tolist() == [6, 0, 0.5, 3]


def test_padding_passes_through_a_table_and_writes_nothing(execute_once):
    """It comes from beyond the table's tile, from the table's own padding, and from that of the indices."""

    def kernel(rows, codes, counts, filled):
        table, indices = tj.load(rows, 0, 4), tj.load(codes, 0, 8)
        tj.put(counts, tj.take(table, indices), 1, reduce="add")
        tj.put(filled, tj.take(table, indices, fill=0), 1, reduce="add")

    counts, filled = np.zeros((2, 4), np.int32)
    execute_once(kernel, np.array([3, 1, 2]), np.array([0, 1, 1, 3, 9]), counts, filled)
    assert counts.tolist() == [0, 2, 0, 1] and filled.tolist() == [1, 2, 0, 1]


def test_a_table_that_a_loop_changes(execute):
    def kernel(order, y, steps):
        first = state = tj.load(order, 0, 200)
        for step in range(steps):
            state = tj.take(state, state) if step % 3 else tj.take(first, state)
        tj.store(y, 0, tj.take(state, first))

    order, y = np.random.default_rng(0).permutation(200).astype(np.int32), np.zeros(200, np.int32)
    execute(kernel, order, y, 5)
    state = order
    for step in range(5):
        state = state[state] if step % 3 else order[state]
    assert_array_equal(y, state[order])


def test_a_table_is_written_once_outside_the_loops_that_keep_it(hopper):
    @tj.kernel
    def kernel(table, codes, y):
        total = tj.zeros(128)
        for row in range(codes.shape[0]):
            for shift in tj.unroll(0, 8, 4):
                total += tj.take(tj.load(table, 0, 16), tj.load(codes[row], 0, 128) >> shift & 15)
        tj.store(y, 0, total)

    table, y, counts = ints(16, dtype=np.float32), poisoned(128), []
    for rows in (1, 6):
        codes = random_indices((rows, 128), 256, np.uint8)
        hopper(kernel, table, codes, y)
        assert_array_equal(y, (table[codes & 15] + table[codes >> 4]).sum(0))
        counts.append((hopper.ran("st.shared"), hopper.ran("bar", "sync")))
    assert counts[0] == counts[1] and counts[0][0]


@pytest.mark.parametrize("schedule", [{}, {"pingpong": True}, {"plan": "plain"}], ids=str)
def test_each_tile_has_its_own_table_for_a_right_operand(run, schedule):
    @tj.kernel
    def kernel(a, codes, tables, c):
        for m, n in tj.tiles(c.shape, (128, 64)):
            table, acc = tj.load(tables[n // 64], 0, 16), tj.zeros((128, 64))
            for k in range(0, a.shape[1], 64):
                b = tj.take(table, tj.load(codes, (k, n), (64, 64)))
                acc = tj.dot(tj.load(a, (m, k), (128, 64)), b, acc)
            tj.store(c, (m, n), acc)

    if schedule.get("pingpong") and run.target != "sm_90a":
        pytest.skip("only Hopper takes turns")
    a, tables, c = normal((100, 128)), normal((5, 16)), poisoned((100, 320))
    codes = random_indices((128, 320), 16, np.int8)
    run(kernel, a, codes, tables, c, sms=1, schedule=tj.Schedule(**schedule))
    b = np.concatenate(list(map(taken, tables, np.split(codes, 5, axis=1))), axis=1)
    assert_close(c, product(a, b))
    assert run.ran(run.mma)


def test_a_table_may_decide_what_is_loaded(run):
    @tj.kernel
    def kernel(a, b, order, c):
        table, acc = tj.load(order, 0, 4), tj.zeros((128, 64))
        for step in range(3):
            k = tj.take(table, step) * 64
            acc = tj.dot(tj.load(a, (0, k), (128, 64)), tj.load(b, (step * 64, 0), (64, 64)), acc)
        tj.store(c, (0, 0), acc)

    a, b, order, c = normal((128, 256)), normal((192, 64)), np.array([3, 0, 2, 1], np.int32), poisoned((128, 64))
    run(kernel, a, b, order, c)
    assert_close(c, product(a.reshape(128, 4, 64)[:, order[:3]].reshape(128, 192), b))


def test_each_role_keeps_its_own_table(hopper):
    @tj.kernel
    def kernel(table, codes, y):
        hw.grid(1)
        squares = tj.arange(100) ** 2
        with hw.role(1):
            tj.store(y[0], 0, tj.take(squares, tj.load(codes, 0, 64)))
        with hw.role(3):
            for row in range(1, 3):
                tj.store(y[row], 0, tj.take(tj.load(table, 0, 100), tj.load(codes, 0, 64)) + tj.take(squares, row))

    table, codes, y = ints(100), random_indices(64, 100), np.zeros((3, 64), np.int32)
    hopper(kernel, table, codes, y)
    assert_array_equal(y, [taken(np.arange(100) ** 2, codes), taken(table, codes) + 1, taken(table, codes) + 4])


@pytest.mark.parametrize(
    "table, indices, message",
    [
        (lambda: tj.zeros((4, 4)), lambda: 0, "a tensor or a 1-D tile.*reshape"),
        (lambda: [1.0, 2.0], lambda: 0, "a tensor or a 1-D tile.*tj.stack"),
        (lambda: tj.zeros(4), lambda: tj.zeros(4), "must be an integer"),
        (lambda: tj.zeros(4), lambda: (0, 1), "the index has 2 axes"),
    ],
)
def test_refusals(table, indices, message):
    def kernel(y):
        tj.store(y, 0, tj.take(table(), indices()))

    refused(kernel, ints(4), match=message, line="tj.take")
