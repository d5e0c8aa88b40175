"""Tiles whose height the launcher sets. Operands are small integers, so the results are numpy's to the bit."""

import numpy as np
import pytest
from harness import assert_clean, normal, small_integers, wide

import tmajit as tj
from tmajit.passes.model import cycles
from tmajit.passes.model.capacity import Style
from tmajit.runtime.planning import contest

SET_BY_LAUNCHER = "the launcher sets the tile's height"


@pytest.fixture
def at_height(monkeypatch):
    """Leaves the planner no other choice, and gives a kernel that has not been planned yet."""

    def kernel_for(function, height, grain, cluster=(1, 1)):
        def timing(workload, costs, sizes, style):
            return cycles.Timing(sizes.sms, height=sizes.sms * 0 + height)

        monkeypatch.setattr(contest, "styles", lambda *_: [Style(cluster, grain=grain)])
        monkeypatch.setattr(cycles, "_at_best_height", timing)
        return tj.kernel(function)

    return kernel_for


def add_product(a, b, c, *, BM, BN, BK=64):
    """A row that two tiles stored, or none, would show in `c`."""
    for m, n in tj.tiles(c.shape, (BM, BN)):
        acc = tj.zeros((BM, BN), c.dtype)
        for k in range(0, a.shape[1], BK):
            acc += tj.load(a, (m, k), (BM, BK)) @ tj.load(b, (k, n), (BK, BN))
        tj.store(c, (m, n), acc, reduce="add")


TILES = [  # rows, columns, depth, grain and cluster
    (64, 64, 64, 8, (1, 1)),
    (32, 64, 128, 16, (2, 2)),
    (112, 128, 64, 8, (2, 2)),
    (208, 128, 64, 8, (1, 2)),
    (256, 128, 64, 16, (2, 1)),
    (256, 192, 64, 16, (1, 1)),
    (160, 256, 64, 8, (4, 1)),
]


@pytest.mark.sampled(7)
@pytest.mark.parametrize(("lower", "last"), [(0, 5), (1, 50), (2, -1), (3, 3)])
@pytest.mark.parametrize(("rows", "columns", "depth", "grain", "cluster"), TILES)
def test_each_height_stores_each_row_once(hopper, at_height, rows, columns, depth, grain, cluster, lower, last):
    height = max(rows - lower * grain, grain)
    a, b = small_integers(2 * height + last % height, 1160), small_integers(columns + 8, 1160).T
    c = np.ones((len(a), columns + 8), np.float32)
    hopper(at_height(add_product, height, grain, cluster), a, b, c, BM=rows, BN=columns, BK=depth)
    np.testing.assert_array_equal(c, 1 + wide(a) @ wide(b))
    assert_clean(hopper.built)
    assert SET_BY_LAUNCHER in hopper.built.explain() and "load of a: only as many rows" in hopper.built.explain()
    if not hopper.on_gpu:
        widths = {name.split("m64n")[1].split("k")[0] for name in hopper.counts if "m64n" in name}
        assert sum(map(int, widths)) == height


def test_integers(hopper, at_height):
    a, b, c = (
        small_integers(150, 384, dtype=tj.int8),
        small_integers(64, 384, dtype=tj.int8).T,
        np.ones((150, 64), np.int32),
    )
    hopper(at_height(add_product, 96, 16), a, b, c, BM=128, BN=64, BK=128)
    np.testing.assert_array_equal(c, 1 + wide(a) @ wide(b))
    assert SET_BY_LAUNCHER in hopper.built.explain()


def test_the_height_changes_no_bit(hopper, at_height):
    a, b = normal((200, 512)), normal((512, 64), seed=1)
    results = np.zeros((3, 200, 64), np.float32)
    hopper(tj.kernel(add_product), a, b, results[0], BM=128, BN=64, schedule=tj.Schedule(split=1))
    for c, height in zip(results[1:], (104, 128), strict=True):
        hopper(at_height(add_product, height, 8), a, b, c, BM=128, BN=64)
    np.testing.assert_array_equal(results[1:], results[[0, 0]])


def layer(a, b, scale, residual, c, top, count):
    for batch, m in tj.tiles((c.shape[0], count), (1, 64)):
        acc = tj.load(residual[batch], (m, 0), (64, 64)).astype(tj.float32)
        for k in range(0, a.shape[2], 64):
            acc += tj.load(a[batch], (m, k), (64, 64)) @ tj.load(b, (k, 0), (64, 64))
        acc = acc * tj.load(scale, m, 64)[:, None]
        tj.store(c[batch], (m, 0), acc - acc.max(1, keepdims=True))
        tj.store(top[batch], (m, 0), tj.maximum(acc, 0))


def test_an_epilogue_along_rows_and_tiles_that_pass_their_extent(hopper, at_height):
    """The rows that are stored are those of the tiles as written: here the first 128, and 100 of them have an `a`."""
    a, b, scale, residual = (
        small_integers(2, 100, 192),
        small_integers(192, 64),
        small_integers(150),
        small_integers(2, 150, 64),
    )
    c, top = np.full((2, 2, 150, 64), -7, np.float32)

    def bounded(a, b, scale, residual, c, top, shape):
        tj.function(layer)(a, b, scale, residual, c, top, shape.shape[0])

    hopper(at_height(bounded, 40, 8), a, b, scale, residual, c, top, np.zeros(70, np.int32))
    wanted = (np.pad(wide(a), [(0, 0), (0, 50), (0, 0)]) @ wide(b) + wide(residual)) * wide(scale)[:, None]
    np.testing.assert_array_equal(c[:, :128], (wanted - wanted.max(2, keepdims=True))[:, :128])
    np.testing.assert_array_equal(top[:, :128], np.maximum(wanted, 0)[:, :128])
    assert (c[:, 128:] == -7).all() and (top[:, 128:] == -7).all() and SET_BY_LAUNCHER in hopper.built.explain()


ENDINGS = {  # each with whether a row's result is the same wherever its tile starts
    "plain": (lambda acc, a, c, m: acc, True),
    "along rows": (lambda acc, a, c, m: acc / acc.sum(1, keepdims=True), True),
    "across rows": (lambda acc, a, c, m: acc - acc.max(0, keepdims=True), False),
    "a running sum down the rows": (lambda acc, a, c, m: acc.cumsum(0), False),
    "the origin": (lambda acc, a, c, m: acc + m, False),
    "the place in the tile": (lambda acc, a, c, m: acc + tj.arange(acc.shape[0])[:, None], False),
    "the tile's first row": (lambda acc, a, c, m: acc + tj.load(a, (m, 0), (1, acc.shape[1])), False),
    "the first tile's rows": (lambda acc, a, c, m: acc + tj.load(a, (0, 0), acc.shape), False),
    "a view from the origin": (lambda acc, a, c, m: acc + tj.load(a[m:], (0, 0), acc.shape), False),
    "columns at the origin": (lambda acc, a, c, m: acc + tj.load(a, (m, m), acc.shape), False),
    "what it writes": (lambda acc, a, c, m: acc + tj.load(c, (m, 0), acc.shape), False),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_only_rows_that_do_not_know_their_tile_get_a_height(ending):
    function, is_independent = ENDINGS[ending]

    @tj.kernel
    def kernel(a, b, c, *, BM=tj.auto(64, 128)):
        for m in tj.tiles(c.shape[0], BM):
            acc = tj.zeros((BM, 128))
            for k in range(0, a.shape[1], 64):
                acc += tj.load(a, (m, k), (BM, 64)) @ tj.load(b, (k, 0), (64, 128))
            tj.store(c, (m, 0), function(acc, a, c, m))

    specs = [tj.TensorSpec(shape, tj.bfloat16) for shape in ((132 * 80, 1024), (1024, 128), (132 * 80, 128))]
    assert ("80 rows high" in kernel.compile(*specs, target="sm_90a").explain()) == is_independent
