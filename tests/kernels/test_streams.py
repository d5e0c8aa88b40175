"""Stream-K. Operands are small integers, so every order of a sum gives numpy's bits."""

import re

import numpy as np
import pytest
from harness import normal, poisoned, small_integers, wide

import tmajit as tj
from tmajit import ops
from tmajit.passes.model import cycles
from tmajit.passes.split.streams import Cut

STREAM = tj.Schedule(stream_k=True)


def add_product(a, b, c, *, is_triangular=False, start=3):
    """A tile that ran its epilogue twice, or not at all, would show in `c`."""
    for batch, m, n in tj.tiles(c.shape, (1, 64, 64)):
        acc = tj.full((64, 64), start, tj.float32)
        for k in range(0, tj.minimum(m + 64, a.shape[2]) if is_triangular else a.shape[2], 64):
            acc += tj.load(a[batch], (m, k), (64, 64)) @ tj.load(b, (k, n), (64, 64))
        tj.store(c[batch], (m, n), tj.maximum(acc, 0), reduce="add")


@pytest.fixture
def cut_as(monkeypatch):
    """Makes the launcher choose this cut, and gives a kernel that has not been planned yet."""

    def kernel_for(cut, records):
        def chosen(costs, tiles, *_):
            term = tiles.steps.term if hasattr(tiles, "steps") else np.asarray
            return Cut._make(map(term, cut)), term(records)

        monkeypatch.setattr(cycles, "_cut", chosen)
        return tj.kernel(add_product)

    return kernel_for


CUTS = {
    "none": (Cut(0, 1, 1, 1), 1),
    "equal parts": (Cut(2, 3, 2, 1), 3),
    "a rest for each helper": (Cut(2, 1, 4, 2), 2),
    "several rests for a helper": (Cut(5, 2, 2, 2), 3),
    "parts that are too short": (Cut(3, 2, 1, 1), 2),
    "parts that are too long": (Cut(3, 2, 9, 4), 3),
    "more tiles than there are": (Cut(99, 1, 3, 7), 2),
}


@pytest.mark.sampled
@pytest.mark.parametrize("cluster", [(1, 1), (2, 1), (2, 2)])
@pytest.mark.parametrize("is_triangular", [False, True])
@pytest.mark.parametrize("cut", CUTS)
def test_any_cut_gives_each_tile_all_its_trips_and_one_epilogue(run, cut_as, cut, is_triangular, cluster):
    a, b, c = small_integers(2, 130, 328), small_integers(328, 136), np.ones((2, 130, 136), np.float32)
    schedule = tj.Schedule(stream_k=True, cluster=cluster)
    run(cut_as(*CUTS[cut]), a, b, c, is_triangular=is_triangular, schedule=schedule)
    is_used = np.arange(328) < (np.arange(130)[:, None] // 64 + 1) * 64 if is_triangular else True
    np.testing.assert_array_equal(c, 1 + np.maximum(wide(a) * is_used @ wide(b) + 3, 0))
    assert "stream-K" in run.built.explain()


@pytest.mark.sampled
@pytest.mark.parametrize("fields", [{}, {"plan": "plain"}, {"pingpong": True}, {"group": 2}], ids=str)
@pytest.mark.parametrize("sms", [1, 4, 5, 7, 12, 20])
def test_the_launchers_own_cut_on_any_number_of_sms(run, sms, fields):
    a, b, c = small_integers(1, 190, 1280), small_integers(1280, 136), np.zeros((1, 190, 136), np.float32)
    run(tj.kernel(add_product), a, b, c, schedule=tj.Schedule(stream_k=True, **fields), sms=sms)
    np.testing.assert_array_equal(c, np.maximum(wide(a) @ wide(b) + 3, 0))


@pytest.mark.parametrize("shape", [(0, 70, 64, 128), (1, 70, 0, 128), (1, 70, 64, 0)], ids=str)
def test_no_tiles_or_no_trips(run, shape):
    batch, rows, columns, depth = shape
    a, b, c = (
        small_integers(batch, rows, depth),
        small_integers(depth, columns),
        np.zeros((batch, rows, columns), np.float32),
    )
    run(tj.kernel(add_product), a, b, c, schedule=STREAM)
    np.testing.assert_array_equal(c, np.full(c.shape, 3))


def test_a_kernel_that_reads_what_it_writes_repeats_no_tile(run):
    @tj.kernel
    def in_place(a, b, c):
        for m, n in tj.tiles(c.shape, (64, 64)):
            acc = tj.load(c, (m, n), (64, 64))
            for k in range(0, a.shape[1], 64):
                acc += tj.load(a, (m, k), (64, 64)) @ tj.load(b, (k, n), (64, 64))
            tj.store(c, (m, n), acc)

    a, b, c = small_integers(190, 640), small_integers(640, 136), np.ones((190, 136), np.float32)
    run(in_place, a, b, c, schedule=tj.Schedule(stream_k=True, cluster=(2, 2)))
    np.testing.assert_array_equal(c, 1 + wide(a) @ wide(b))


@tj.kernel
def recurrence(a, b, y):
    def then(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    for j in tj.tiles(a.shape[1], 32):
        identity = tj.full(32, 1, tj.int32), tj.zeros(32, tj.int32)
        _, last = tj.fold(
            lambda t, h: then(h, (tj.load(a[t], j, 32), tj.load(b[t], j, 32))), identity, 0, a.shape[0], combine=then
        )
        tj.store(y, j, last)


@pytest.mark.parametrize("tiles", [3, 23])
def test_a_folds_parts_and_rest_are_joined_in_order(run, tiles):
    a, b = small_integers(37, 32 * tiles, dtype=tj.int32) | 1, small_integers(38, 32 * tiles, dtype=tj.int32)[1:]
    y, wanted = np.zeros((2, 32 * tiles), np.int32)
    run(recurrence, a, b, y, schedule=STREAM, sms=1)
    for scale, term in zip(a, b, strict=True):
        wanted = scale * wanted + term
    np.testing.assert_array_equal(y, wanted)


@pytest.mark.parametrize(
    ("fields", "has_shares"),
    [({"stream_k": True}, True), ({"stream_k": False}, False), ({"stream_k": True, "cluster": (2,)}, False)],
)
def test_lengths_from_memory_get_shares_unless_a_cluster_lies_along_them(run, fields, has_shares):
    @tj.kernel
    def sums(x, lengths, y):
        for row in tj.tiles(x.shape[0], 1):
            total = tj.zeros(32)
            for i in range(0, lengths[row], 32):
                total += tj.load(x[row], i, 32)
            tj.store(y[row], 0, total)

    x, lengths, y = small_integers(3, 256, dtype=tj.float32), np.array([256, 0, 64], np.int32), poisoned((3, 32))
    run(sums, x, lengths, y, schedule=tj.Schedule(**fields))
    np.testing.assert_array_equal(y, [row[:n].reshape(-1, 32).sum(0) for row, n in zip(x, lengths, strict=True)])
    assert ("equal shares" in run.built.explain()) == has_shares


def test_the_same_inputs_give_the_same_bits_in_any_order_of_blocks():
    a, b, kernel = normal((1, 384, 1280)), normal((1280, 64)), tj.kernel(add_product)
    *streamed, whole = results = np.zeros((3, 1, 384, 64), np.float32)
    for seed, (c, split) in enumerate(zip(results, [None, None, 1], strict=True)):
        with tj.simulate(seed=seed, sms=4):
            kernel(a, b, c, start=0, schedule=tj.Schedule(stream_k=True, cluster=(1, 1), split=split))
    np.testing.assert_array_equal(*streamed)
    is_alike = (streamed[0] == whole).reshape(6, -1).all(1)
    assert is_alike.tolist() == [True] * 4 + [False] * 2, "only the last wave is cut"


@tj.kernel
def matmul(a, b, c):
    for m, n in tj.tiles(c.shape, (128, 256)):
        acc = tj.zeros((128, 256))
        for k in range(0, a.shape[1], 64):
            acc += tj.load(a, (m, k), (128, 64)) @ tj.load(b, (k, n), (64, 256))
        tj.store(c, (m, n), acc)


@pytest.mark.parametrize(
    ("rows", "depth", "fields", "streams"),
    [
        (1152, 16384, {}, True),
        (1024, 16384, {}, False),
        (1152, 256, {}, False),
        (1152, 16384, {"stream_k": False}, False),
        (1152, 16384, {"split": 1}, False),
        (1152, 16384, {"split": 2, "stream_k": True}, False),
    ],
)
def test_a_thin_last_wave_of_long_loops_is_cut_by_default(rows, depth, fields, streams):
    specs = [tj.TensorSpec(shape, tj.bfloat16) for shape in ((rows, depth), (depth, 4096), (rows, 4096))]
    explanation = matmul.compile(*specs, schedule=tj.Schedule(**fields), target="sm_90a").explain()
    assert bool(re.search(r"estimate:\n.*stream-K, \d+ parts", explanation)) == streams


def test_a_loop_that_cannot_be_cut_says_why():
    @tj.kernel
    def largest(x, y):
        for j in tj.tiles(x.shape[1], 32):
            top = tj.zeros(32)
            for i in range(x.shape[0]):
                top = tj.maximum(top, tj.load(x[i], j, 32))
            tj.store(y, j, top)

    x, y = np.ones((4, 32), np.float32), poisoned(32)
    assert "no split: its loop carries more than sums" in largest.compile(x, y, schedule=STREAM).explain()
    with pytest.raises(tj.CompileError, match="leave out `stream_k`"):
        largest.compile(x, y, schedule=tj.Schedule(stream_k=True, strict=True))


@tj.kernel
def attention(q, k, v, out):
    ops.attention(q, k, v, out=out)


def test_attention_in_a_stream(hopper):
    q, k, v = (normal((1, 3, length, 64), seed=seed) for seed, length in enumerate((64, 640, 640)))
    out = poisoned(q.shape, tj.bfloat16)
    hopper(attention, q, k, v, out, schedule=STREAM, sms=2)
    weights = np.exp(wide(q) @ wide(k).swapaxes(2, 3) / 8)
    np.testing.assert_allclose(wide(out), weights / weights.sum(-1, keepdims=True) @ wide(v), atol=5e-3)
    assert "(stream-K)" in hopper.built.explain()
