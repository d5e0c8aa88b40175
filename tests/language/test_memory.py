"""Views, clipping, indexed access, im2col and the `tiles` loop."""

import itertools

import numpy as np
import pytest
from language.support import ints, normal, run_traced, traced
from numpy.testing import assert_allclose, assert_array_equal

import tmajit as tj


def matmul(a, b, c, *, BM=64, BN=64, BK=32):
    for m, n in tj.tiles(c.shape, (BM, BN)):
        acc = tj.zeros((BM, BN), tj.float32)
        for k in range(0, a.shape[1], BK):
            acc = tj.dot(tj.load(a, (m, k), (BM, BK)), tj.load(b, (k, n), (BK, BN)), acc)
        tj.store(c, (m, n), acc)


def test_matmul(execute):
    a, b, c = normal(70, 40, dtype=np.float16), normal(72, 40, dtype=np.float16).T, np.zeros((70, 72), np.float32)
    execute(matmul, a, b, c)
    assert_allclose(c, a.astype(np.float32) @ b.astype(np.float32), atol=1e-4)


def test_a_whole_tensor_is_recognisable_by_identity():
    def kernel(x, i):
        tj.load(x[i].T[:, 2:], (0, 0), (4, 4))

    (load,) = traced(kernel, ints(2, 8, 8), 1).kernel.find("load")
    tensor, *bounds = load.operands[0].source.operands
    assert load["axes"] == (2, 1)
    assert [lo.constant for lo in bounds[:3]] == [0, None, 0]
    assert bounds[3:] == tensor.source.operands[2:5]
    assert tensor.source.operands[-1].constant == 1


VIEWS = {
    "row": lambda t, n: t[n - 1],
    "column": lambda t, n: t[:, :, n],
    "slices": lambda t, n: t[1:, n : 2 * n - 1, :100][0],
    "slice of a slice": lambda t, n: t[:, 1:][:, 1:n][..., 2:][1],
    "index into a slice": lambda t, n: t[:, n:][:, 1],
    "backwards bounds": lambda t, n: t[0, n:1],
    "transposed": lambda t, n: t.transpose(2, 0, 1)[n].T,
    "new axis": lambda t, n: t[1, 2:, None, n],
    "steps": lambda t, n: t[2, 1::2, n:][:, ::-2],
    "merged": lambda t, n: t.reshape(-1, t.shape[2]),
    "split": lambda t, n: t[1].reshape(t.shape[1], 2, -1)[:, 1],
    "merged slice": lambda t, n: t[:, 2:].reshape(t.shape[0], -1),
    "merged beside a gap": lambda t, n: t[..., 1:n].reshape(t.shape[0] * t.shape[1], -1),
    "merged column": lambda t, n: t[..., n : n + 1].reshape(t.shape[0], -1),
    "run-time split": lambda t, n: t.reshape(-1, n),
    "through a new axis": lambda t, n: t[:, None].reshape(-1)[None],
}


@pytest.mark.parametrize("name", VIEWS)
def test_loads_and_stores_clip_to_the_view(execute, name):
    def kernel(x, y, seen, sizes, n, *, view):
        tj.store(seen, (0, 0), tj.load(view(x, n), (-1, -1), (8, 8), fill=-1))
        tj.store(view(y, n), (-1, 1), tj.full((4, 16), -5))
        sizes[0], sizes[1] = view(x, n).shape

    x, y, seen, sizes = ints(3, 5, 6), ints(3, 5, 6), np.zeros((8, 8), np.int32), np.zeros(2, np.int64)
    execute(kernel, x, y, seen, sizes, 3, view=VIEWS[name])
    view = VIEWS[name](x, 3)
    assert tuple(sizes) == view.shape
    assert_array_equal(seen, np.pad(view, (1, 8), constant_values=-1)[:8, :8])
    view[:3, 1:17] = -5
    assert_array_equal(y, x)


def test_nothing_wraps(execute):
    def kernel(x, out, minus, beyond):
        out[0], out[1], out[2] = x[minus, 0], x[0, beyond], x[1:][minus, 0]
        tj.store(out, 3, tj.load(x[beyond].reshape(2, -1)[0], 0, 2, fill=-1))
        tj.store(out, 5, tj.load(x[0, minus:2], 0, 3, fill=-1))
        x[minus, 0] = x[1:][minus, 1] = 99

    x, out = ints(3, 4), np.full(8, 7, np.int32)
    execute(kernel, x, out, -1, 4)
    assert out.tolist() == [0, 0, 0, -1, -1, 1, 2, -1]
    assert_array_equal(x, ints(3, 4))


def test_a_reshape_that_needs_a_copy_is_refused_before_any_write(execute):
    def kernel(x):
        for i in tj.tiles(x.size, 4):
            tj.store(x.reshape(-1, 2)[:, 0], i, tj.zeros(4))

    x = ints(4, 8)
    with pytest.raises(tj.ArgumentError, match="without a copy"):
        execute(kernel, x[:, :6])
    with pytest.raises(tj.ArgumentError, match="number of elements"):
        execute(kernel, ints(3, 3))
    assert_array_equal(x, ints(4, 8))


@pytest.mark.parametrize("x", [ints(4, 6)[::-1, ::2], np.broadcast_to(ints(3), (4, 3)), ints(4, 1), ints(4, 0)])
def test_any_strides(execute, x):
    def copy(x, y):
        for m, n in tj.tiles(x.shape, (2, 2)):
            tj.store(y, (m, n), tj.load(x, (m, n), (2, 2)))

    y = np.zeros(x.shape, np.int32)
    execute(copy, x, y)
    assert_array_equal(y, x)


def test_a_run_time_fill(execute):
    def kernel(x, y, fill):
        tj.store(y, (0, 0), tj.load(x[1:], (-1, 1), (3, 2), fill=fill))
        tj.store(y, (3, 0), tj.gather(x, tj.arange(1, 3), 1, 2, fill=fill + 1))
        tj.store(y[5], 0, tj.take(x, (tj.arange(1, 3), 0), fill=fill + 2))

    y = np.zeros((6, 2), np.int32)
    execute(kernel, ints(2, 2), y, 7)
    assert y.tolist() == [[7, 7], [4, 7], [7, 7], [4, 8], [8, 8], [3, 9]]


OLD, NEW = np.array([0, 3, 5, 9], np.uint32), np.array([5, 5, 5, 5], np.uint32)
REDUCED = {
    "add": OLD + NEW,
    "min": np.minimum(OLD, NEW),
    "max": np.maximum(OLD, NEW),
    "and": OLD & NEW,
    "or": OLD | NEW,
    "xor": OLD ^ NEW,
    "inc": [1, 4, 0, 0],
    "dec": [5, 2, 4, 5],
}


def test_reducing_stores(execute):
    def kernel(x, y):
        for row, op in enumerate(REDUCED):
            tj.store(y[row], 0, tj.load(x, 0, 4), reduce=op)

    y = np.tile(OLD, (len(REDUCED), 1))
    execute(kernel, NEW, y)
    assert_array_equal(y, list(REDUCED.values()))


@pytest.mark.parametrize("dtype", [tj.int8, tj.int64, tj.float8_e4m3fn, tj.bfloat16, tj.float64], ids=str)
def test_reductions_and_exchange_on_other_dtypes(execute, dtype):
    def kernel(x, y, old):
        for _ in tj.tiles(2, 1):
            for row, op in enumerate(("add", "min", "max")):
                tj.store(y[row], 0, tj.load(x, 0, 4), reduce=op)
            tj.put(old, tj.arange(4), tj.atomic(y[3], tj.arange(4), "exchange", 2), reduce="add")

    x, y, old = np.array([-2, 0, 3], dtype), np.ones((4, 3), dtype), np.zeros(4, np.int32)
    execute(kernel, x, y, old)
    assert y.astype(np.float64).tolist() == [[-3, 1, 7], [-2, 0, 1], [1, 1, 3], [2, 2, 2]]
    assert old.tolist() == [3, 3, 3, 0]


def test_gather_and_scatter(execute):
    def kernel(table, index, gathered, summed):
        rows = tj.load(index, 0, 8, fill=-1)
        tile = tj.gather(table[1:], rows, 2, 8, fill=-1)
        tj.store(gathered, (0, 0), tile)
        tj.scatter(summed[1:], rows, 1, tile, reduce="add")

    table, index = ints(6, 8), np.array([4, 0, 5, 4, -1, 2], np.int16)
    gathered, summed = np.zeros((8, 8), np.int32), np.zeros((6, 8), np.int32)
    execute(kernel, table, index, gathered, summed)
    expected, totals = np.full((8, 8), -1), np.zeros((6, 8))
    for position in (0, 1, 3, 5):
        expected[position, :6] = table[1 + index[position], 2:]
        totals[1 + index[position], 1:] += expected[position, :7]
    assert_array_equal(gathered, expected)
    assert_array_equal(summed, totals)


def test_take_and_put(execute):
    def kernel(x, y):
        rows, columns = tj.arange(4)[:, None], tj.arange(3) * 2
        tj.put(y, (columns, rows), tj.take(x, (rows, columns), fill=-1))
        tj.put(y, (1, 1), tj.take(x, (9, 9), fill=50))

    x, y = ints(3, 4), np.zeros((5, 4), np.int32)
    execute(kernel, x, y)
    assert y.tolist() == [[1, 5, 9, -1], [0, 50, 0, 0], [3, 7, 11, -1], [0] * 4, [-1] * 4]


def test_atomics_hand_out_each_ticket_once(execute):
    def kernel(keys, counts, tickets):
        for i in tj.tiles(keys.shape[0], 8):
            tj.store(tickets, i, tj.atomic(counts, tj.load(keys, i, 8, fill=-1), "add", 1))

    keys, counts, tickets = ints(20) % 3, np.zeros(3, np.int32), np.zeros(20, np.int32)
    execute(kernel, keys, counts, tickets)
    assert_array_equal(counts, np.bincount(keys))
    for key in range(3):
        assert sorted(tickets[keys == key]) == list(range(counts[key]))


def patches_of(x, window, stride, padding, dilation):
    padded = np.pad(x, [(0, 0), *padding, (0, 0)], constant_values=-1)
    taps = []
    for tap in itertools.product(*map(range, window)):
        axes = zip(tap, window, stride, dilation, padded.shape[1:-1], strict=True)
        key = [slice(t * d, size - (w - 1 - t) * d, s) for t, w, s, d, size in axes]
        taps.append(padded[:, *key].reshape(-1, x.shape[-1]))
    return np.stack(taps)


@pytest.mark.parametrize(
    ("shape", "view", "settings"),
    [
        ((2, 7, 4), lambda t: t, ((3,), (2,), ((2, 1),), (1,))),
        ((2, 5, 6, 4), lambda t: t, ((2, 3), (1, 2), ((1, 1), (0, 2)), (2, 1))),
        ((1, 3, 3, 4, 4), lambda t: t, ((2, 1, 2), (1, 1, 2), ((0, 0), (1, 0), (1, 1)), (1, 1, 1))),
        ((2, 2, 6, 5, 8), lambda t: t[1, :, 1:5, :, 2:6], ((2, 2), (1, 1), ((1, 1), (0, 0)), (1, 1))),
    ],
)
def test_im2col(execute, shape, view, settings):
    def kernel(x, y):
        patches = tj.im2col(view(x), *settings)
        assert isinstance(patches.shape[0], int)
        for tap, pixel in tj.tiles(patches.shape[:2], (1, 16)):
            tj.store(y[tap], (pixel, 0), tj.load(patches[tap], (pixel, 0), (16, 4), fill=-1))

    x = ints(*shape)
    expected = patches_of(view(x), *settings)
    y = np.zeros_like(expected)
    execute(kernel, x, y)
    assert_array_equal(y, expected)


def test_a_window_larger_than_the_image():
    def kernel(x, y):
        for pixel in tj.tiles(tj.im2col(x, 5).shape[1], 1):
            y[pixel] = 1

    with pytest.raises(tj.ArgumentError, match="window is larger"):
        run_traced(kernel, ints(1, 3, 4), ints(2))
    run_traced(kernel, ints(1, 3, 4), ints(0))  # an empty output says that no pixels are expected


@pytest.mark.parametrize("lengths", [[], [0, 0], [5, 0, 4, 9], [(7 * group) % 11 for group in range(27)]])
def test_ragged_visits_each_tile_of_each_group_once(execute, lengths):
    def kernel(offsets, y, visits):
        for (group, row), column in tj.tiles((tj.ragged(offsets), 4), (4, 2)):
            tj.store(y[offsets[group] : offsets[group + 1]], (row, column), tj.full((4, 2), group + 1), reduce="add")
            tj.put(visits, 0, 1, reduce="add")

    offsets = np.cumsum([3, *lengths]).astype(np.int32)
    y, visits = np.zeros((offsets[-1] + 2, 4), np.int32), np.zeros(1, np.int32)
    execute(kernel, offsets, y, visits)
    expected = [0, 0, 0, *np.repeat(np.arange(len(lengths)) + 1, lengths), 0, 0]
    assert_array_equal(y, np.tile(expected, (4, 1)).T)
    assert visits[0] == 2 * sum(tj.cdiv(length, 4) for length in lengths)


def test_extents_from_memory_and_from_the_gpu(execute):
    def kernel(count, y):
        for i, j, k in tj.tiles((count[0], 2, min(tj.num_sms(), 1)), (2, 1, 1)):
            y[i, j] = k + 1

    y = np.zeros((6, 2), np.int32)
    execute(kernel, np.array([3], np.int32), y)
    assert y.T.tolist() == [[1, 0, 1, 0, 0, 0]] * 2


def test_scalar_arguments_and_static_sizes(execute):
    def kernel(x, y, scale, shift, negate, missing):
        tile = tj.load(x, 0, tj.static(x.shape[0])) * scale + shift
        tj.store(y, 0, -tile if negate and missing is None else tile)

    x, y = normal(5), np.zeros(5, np.float32)
    execute(kernel, x, y, 0.5, 2**33, True, None)
    assert_array_equal(y, -(x * 0.5 + 2**33))


def test_the_reference_refuses_a_read_only_output():
    y = np.broadcast_to(np.float32(0), (64, 64))
    with pytest.raises(tj.ArgumentError, match="`c`, which is read-only"):
        tj.kernel(matmul).reference(y, y, y)
