"""Indices that would wrap, the padding of index tiles, and ranges at the ends of int64."""

import itertools

import numpy as np
import pytest
from language.support import ops_of
from numpy.testing import assert_array_equal

import tmajit as tj

LEAST, MOST = -(2**63), 2**63 - 1

# Each is run on a narrow row, and on an int64. `n` is a size.
ADDRESSES = [
    lambda xp, row, n: row * n + 3,
    lambda xp, row, n: row * 100 + row,
    lambda xp, row, n: (row << 7) | 1,
    lambda xp, row, n: row * 2 + n * 90 - row,
    lambda xp, row, n: (row * n + 1) // 2 + (row * n >> 2),
    lambda xp, row, n: xp.minimum(row * n, n * n * n) + xp.where(row > 0, row * 5, 0),
    lambda xp, row, n: (row * n + 5) % (n * 7 + 1),
    lambda xp, row, n: xp.where(row * n > n, row * n, 0),
    lambda xp, row, n: tj.cdiv(row * n, 7),
    lambda xp, row, n: (row * n).astype(xp.int64) + 1,
]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32])
def test_an_index_is_computed_without_wrapping(execute_once, dtype):
    """The size of `x[:index]` shows the index. `x` is long, but takes no memory."""

    def kernel(x, rows, y):
        for position in tj.unroll(len(ADDRESSES)):
            y[position] = x[: ADDRESSES[position](tj, rows[0], rows.shape[0])].shape[0]

    x, y = np.broadcast_to(np.zeros(1, np.int8), 2**44), np.zeros(len(ADDRESSES), np.int64)
    row = np.iinfo(dtype).max - 2
    execute_once(kernel, x, np.full(1000, row, dtype), y)
    assert y.tolist() == [address(np, np.int64(row), 1000) for address in ADDRESSES]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_tiles_of_indices_and_carried_ones_do_not_wrap(execute_once, dtype):
    def kernel(x, rows, y, counts):
        flat, width = x.reshape(-1), x.shape[1]
        starts = tj.load(rows, 0, 4) * width
        tj.store(y[0], 0, tj.take(flat, starts + tj.arange(4)))
        tj.store(y[1], 0, tj.gather(flat[:, None], tj.concatenate([starts[2:], starts[:2]]), 0, 1)[:, 0])
        tj.store(y[2], 0, tj.take(flat, (starts // 4).cumsum()))
        position = rows[0]
        for step in range(1, rows.shape[0]):
            position = position + rows[step] * 100 if step % 2 else position
        tj.store(y[3], 0, tj.load(flat, position, 4))
        for i in range(rows[3] * width, rows[3] * width + 4):
            y[4, i % 4] = i
        tj.store(counts, 0, tj.bincount(tj.load(rows, 0, 4) * 3, 384))

    x, rows = np.arange(128 * 1000, dtype=np.int32).reshape(128, 1000), np.array([5, 100, 66, 127])
    y, counts = np.zeros((5, 4), np.int32), np.zeros(384, np.int32)
    execute_once(kernel, x, rows.astype(dtype), y, counts)
    starts, line = rows * 1000, np.arange(4)
    assert_array_equal(y, [starts + line, np.roll(starts, 2), np.cumsum(starts // 4), 22705 + line, 127000 + line])
    assert_array_equal(counts, np.bincount(rows * 3, minlength=384))


def test_an_index_does_not_wrap_back_into_a_small_array(execute_once):
    def kernel(x, rows, huge, y):
        y[0], y[1] = x[rows[0] * 1024], x[: huge[0]].shape[0]
        tj.store(y, 2, tj.take(x, tj.load(rows, 0, 2) * x.shape[0], fill=-1))

    y = np.zeros(4, np.int32)
    execute_once(kernel, np.ones(1024, np.int32), np.array([2**22, 0], np.int32), np.array([2**64 - 1], np.uint64), y)
    assert y.tolist() == [0, 1024, -1, 1]


# Each is run on a tile and on a numpy array, which wraps too. `n` is a size and `a` an argument.
HASHES = [
    lambda u, i, n, a: u * 2654435761 >> 24,
    lambda u, i, n, a: (u * a + 7) % n,
    lambda u, i, n, a: (u * a) // 2**24,
    lambda u, i, n, a: (u * 40503 + n) & (n - 1),
    lambda u, i, n, a: (u * 2654435761).astype(tj.uint64) * n >> 32,
    lambda u, i, n, a: (u * n + 1) * 2654435761 >> 24,
    lambda u, i, n, a: (u + 200).astype(tj.uint8),
    lambda u, i, n, a: (i * 1103515245 + 12345) % (n - 5),
    lambda u, i, n, a: abs(i * 73856093 ^ i * 19349663) % 251,
    lambda u, i, n, a: (i * 1103515245 >> 16) & 255,
    lambda u, i, n, a: (i << 28 >> 28) + 8,
]


def test_hashes_wrap_as_ever(execute_once):
    def kernel(table, keys, y, a):
        u = tj.load(keys, 0, 16)
        for row in tj.unroll(len(HASHES)):
            tj.store(y[row], 0, tj.take(table, HASHES[row](u, u.view(tj.int32), table.shape[0], a), fill=-1))
        state = keys[0]
        for i in range(keys.shape[0]):
            state = state * 31 + keys[i]
        y[len(HASHES), 0] = table[state % 251]

    keys, y = np.random.default_rng(0).integers(0, 2**32, 16, np.uint32), np.zeros((len(HASHES) + 1, 16), np.int32)
    execute_once(kernel, np.arange(256, dtype=np.int32), keys, y, 2246822519)
    assert_array_equal(y[:-1], [function(keys, keys.view(np.int32), 256, 2246822519) for function in HASHES])
    assert y[-1, 0] == sum(int(key) * 31**power for power, key in enumerate([*keys[::-1], keys[0]])) % 2**32 % 251


def test_what_no_index_needs_leaves_no_trace():
    def kernel(x, y):
        total = tj.zeros(8, tj.int32)
        for i in range(0, x.shape[0], 8):
            total += tj.load(x, i, 8) * 3
        tj.store(y, 0, total)

    assert not {"cast", "select", "arange"} & set(ops_of(kernel, *np.zeros((2, 8), np.int32)))


def test_a_count_of_flags_stays_in_32_bits():
    @tj.kernel
    def compact(x, y):
        values = tj.load(x, 0, 128)
        tj.put(y, tj.where(values > 0, (values > 0).cumsum() - 1, -1), values)

    ir = compact.compile(*[tj.TensorSpec(128, tj.float32)] * 2).ir(after="simplify")
    assert [" i32[" in line for line in ir.splitlines() if "scan(" in line] == [True]


@tj.function
def carried(index):
    rows = tj.zeros(8, index.dtype)
    for _ in range(index.shape[0] - 2):
        rows += tj.load(index, 0, 8)
    return rows + 1 if index[0] > 0 else rows


# From the three indices 2, 3 and 5: a tile of eight, and the rows that it names.
PADDED = {
    "as loaded": (lambda index: tj.load(index, 0, 8), [2, 3, 5]),
    "before the start": (lambda index: tj.load(index, -3, 8), [2, 3, 5]),
    "of a slice": (lambda index: tj.load(index[:2], 0, 8), [2, 3]),
    "arithmetic": (lambda index: (tj.load(index, 0, 8) * 3 + tj.arange(8)) % 7, [6, 3, 3]),
    "by way of floats": (lambda index: (tj.load(index, 0, 8) * 1.5).astype(tj.int32), [3, 4, 7]),
    "rearranged": (lambda index: tj.stack([tj.load(index, 0, 4)[::-1]] * 2).T.reshape(8), [2, 2, 3, 3, 5, 5]),
    "looked up": (lambda index: tj.take(index, tj.load(index, 0, 8) // 2, fill=7), [3, 3, 5]),
    "gathered": (lambda index: tj.gather(index[:, None], tj.load(index, 0, 8) // 2, 0, 1)[:, 0], [3, 3, 5]),
    "reduced": (lambda index: tj.load(index[:, None], (0, 0), (8, 2)).sum(1), [2, 3, 5]),
    "running sum": (lambda index: (tj.load(index, 0, 8) // 2).cumsum(), [1, 2, 4]),
    "chosen by it": (lambda index: tj.where(tj.load(index, 0, 8) > 2, 1, 0), [0, 1, 1]),
    "carried": (carried, [3, 4, 6]),
    "given a fill": (lambda index: tj.load(index, 0, 8, fill=0), [2, 3, 5, 0, 0, 0, 0, 0]),
    "replaced": (lambda index: tj.where(tj.arange(8) < 3, tj.load(index, 0, 8), 7), [2, 3, 5, 7, 7, 7, 7, 7]),
    "a halo": (lambda index: tj.load(index, 0, 8) - tj.load(index, -1, 8), [2, 1, 2]),
    "a total": (lambda index: tj.load(index[:2], 0, 4).cumsum()[-1] + tj.arange(8), [5, 6, 7]),
    "a sum of nothing": (lambda index: tj.load(index[:0], 0, 4).sum() + tj.arange(8) * 7, [0, 7]),
}


def write_at_indices(index, y, *, make):
    rows = make(index)
    tj.scatter(y[0][:, None], rows, 0, tj.full((8, 1), 1), reduce="add")
    tj.put(y[1], rows, 1, reduce="add")
    tj.atomic(y[2], rows, "add", 1)
    tj.store(y[3], 0, tj.bincount(rows, 8))
    for position in tj.unroll(8):
        tj.store(y[4], rows[position], tj.full(1, 1), reduce="add")


@pytest.mark.parametrize("name", PADDED)
def test_the_padding_of_an_index_tile_writes_nothing(evaluate, name):
    (make, rows), y = PADDED[name], np.zeros((5, 8), np.int32)
    evaluate(write_at_indices, np.array([2, 3, 5], np.int32), y, make=make)
    checked = 4 if name == "running sum" else 5  # an element that is picked out of a running sum is a total
    assert_array_equal(y[:checked], [np.bincount(rows, minlength=8)] * checked)


@pytest.mark.parametrize("name", ["arithmetic", "reduced", "carried"])
def test_padding_writes_nothing_when_compiled(run, name):
    (make, rows), y = PADDED[name], np.zeros((5, 8), np.int32)
    run(tj.kernel(write_at_indices), np.array([2, 3, 5], np.uint8), y, make=make)
    assert_array_equal(y, [np.bincount(rows, minlength=8)] * 5)


@pytest.mark.parametrize("reduce", [None, "add"])
def test_a_scatter_of_wide_rows_skips_padding(run, reduce):
    @tj.kernel
    def place(table, index, rows):
        for i in tj.tiles(index.shape[0], 8):
            tj.scatter(table, tj.load(index, i, 8), 0, tj.load(rows, (i, 0), (8, 32), fill=1), reduce=reduce)

    table = np.zeros((4, 32), np.float32)
    run(place, table, np.array([2, 3], np.int32), np.ones((2, 32), np.float32))
    assert_array_equal(table, np.repeat([[0], [0], [1], [1]], 32, axis=1))


RANGES = [
    (-2, MOST, 2),
    (LEAST, MOST, 1),
    (LEAST, MOST, 2**62),
    (MOST, LEAST, -1),
    (MOST, LEAST, LEAST),
    (MOST - 10, MOST, 4),
    (LEAST + 10, LEAST, -4),
    (0, MOST, 2**62 + 1),
    (MOST, LEAST, 3),
    (5, -6, -3),
]


@tj.function
def record(y, start, stop, step):
    """The first six indices, forwards and backwards."""
    ahead = behind = 0
    for i in range(start, stop, step):
        y[0, ahead] = i
        ahead = ahead + 1
        if ahead == 6:
            break
    for i in reversed(range(start, stop, step)):
        y[1, behind] = i
        behind = behind + 1
        if behind == 6:
            break


def recorded(numbers):
    return [[*itertools.islice(order, 6), *[7] * 6][:6] for order in (numbers, reversed(numbers))]


def test_run_time_ranges_at_the_ends_of_int64(execute_once):
    def kernel(bounds, y):
        for row in tj.tiles(bounds.shape[0], 1):
            record(y[row], bounds[row, 0], bounds[row, 1], bounds[row, 2])

    y = np.full((len(RANGES), 2, 6), 7)
    execute_once(kernel, np.array(RANGES), y)
    assert y.tolist() == [recorded(range(*bounds)) for bounds in RANGES]


def test_constant_ranges_at_the_ends_of_int64(execute_once):
    def kernel(y):
        for row in tj.unroll(len(RANGES)):
            record(y[row], *RANGES[row])

    y = np.full((len(RANGES), 2, 6), 7)
    execute_once(kernel, y)
    assert y.tolist() == [recorded(range(*bounds)) for bounds in RANGES]


@pytest.mark.parametrize(("start", "step"), [(MOST - 10, 4), (LEAST, 2**62 + 1)])
def test_an_index_that_would_pass_the_end_of_int64(execute_once, start, step):
    def kernel(y, start, stop):
        count = 0
        for i in range(start, stop, step):
            y[count] = i
            count = count + 1
        y[5] = tj.cdiv(stop, 64)

    y = np.full(6, 7)
    execute_once(kernel, y, start, MOST)
    assert y.tolist() == [*[*range(start, MOST, step), 7, 7][:5], 2**57]


def test_tiles_over_an_extent_at_the_end_of_int64(execute):
    def kernel(y, extent, *, step):
        for i in tj.tiles(extent, step):
            y[i // step] = i

    y = np.full(3, 7)
    execute(kernel, y, MOST, step=2**62)
    assert y.tolist() == [0, 2**62, 7]


@pytest.mark.parametrize("how", ["__call__", "reference"])
def test_too_many_tiles_are_refused(how):
    @tj.kernel
    def kernel(y, extent):
        for i in tj.tiles(extent, 64):
            y[i] = 1

    with tj.simulate(), pytest.raises(tj.ArgumentError, match=r"at most \d+ tiles"):
        getattr(kernel, how)(np.zeros(1, np.int32), MOST)


def test_a_value_that_first_meets_a_size_inside_a_loop_is_sized_from_then_on(execute_once):
    def kernel(table, rows, y):
        position, stride = rows[0], 1
        for step in range(3):
            y[0, step] = table[position % 101]
            y[1, step] = table[rows[0] * stride % 101]
            position, stride = position * table.shape[0], stride * table.shape[0]

    y = np.zeros((2, 3), np.int32)
    execute_once(kernel, np.arange(1000, dtype=np.int32), np.array([2**30], np.int32), y)
    assert y.tolist() == [[2**30 * 1000**step % 101 for step in range(3)]] * 2


# Each makes a scalar of a tile's element, and an index of that scalar.
SCALARS = {
    "int32": (lambda x: x, lambda x: x),
    "float": (lambda x: x * 1.0, lambda x: x.astype(tj.int32)),
    "bool": (lambda x: x > 2, lambda x: x * 3),
    "weak": (lambda x: tj.where(x > 2, 3, 0), lambda x: x),
}


@pytest.mark.parametrize("kind", SCALARS)
def test_a_carried_scalar_keeps_its_padding(evaluate, kind):
    def kernel(index, y, *, to_scalar, to_index):
        previous, row = to_scalar(index[0]), y[1:2, 3]
        for i in range(3):
            tj.put(y[0], to_index(previous), 1, reduce="add")
            tj.store(row, 0, tj.full(1, 1), reduce="add")
            picked = tj.load(index, i, 2)[0]
            previous, row = to_scalar(picked) if i < 5 else previous, y[1:2, picked]

    y = np.zeros((2, 4), np.int32)
    evaluate(kernel, np.array([3], np.int32), y, to_scalar=SCALARS[kind][0], to_index=SCALARS[kind][1])
    assert y.tolist() == [[0, 0, 0, 2]] * 2
