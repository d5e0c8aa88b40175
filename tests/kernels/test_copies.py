"""Each TMA mode, as the compiler chooses it for a tile program."""

import math

import numpy as np
import pytest
from accuracy import SUM_ERROR, assert_close, convolution, product
from convolution import conv, numpy_im2col
from embedding import lookup, lookup_gradient
from harness import assert_clean, normal, poisoned

import tmajit as tj

pytestmark = pytest.mark.sampled

TUNED = tj.Schedule(plan="tuned", strict=True)


@tj.kernel
def copy(src, dst, *, tile, reduce=None, evict=None, l2_promotion=None):
    for at in tj.tiles(dst.shape, tile):
        tj.store(dst, at, tj.load(src, at, tile, evict=evict, l2_promotion=l2_promotion), reduce=reduce, evict=evict)


@pytest.mark.parametrize(
    ("shape", "tile"),
    [
        ((1000,), (512,)),
        ((70, 200), (32, 96)),
        ((600, 16), (512, 16)),
        ((20, 400), (8, 320)),
        ((5, 9, 40), (2, 8, 32)),
        ((3, 5, 6, 12), (2, 2, 4, 12)),
        ((3, 2, 3, 5, 8), (2, 2, 2, 4, 8)),
    ],
)
def test_tiled(run, shape, tile):
    src, dst = normal(shape, tj.float32), poisoned(shape)
    run(copy, src, dst, tile=tile, schedule=TUNED)
    np.testing.assert_array_equal(dst, src)
    assert run.ran(f"tensor.{len(shape)}d.shared") and run.ran(f"tensor.{len(shape)}d.global")
    assert not run.ran("ld.global") and not run.ran("st.global")


@pytest.mark.parametrize("plan", ["plain", "tuned"])
@pytest.mark.parametrize(("evict", "l2_promotion"), [("first", 64), ("normal", 128), ("last", 256)])
def test_cache_hints(hopper, plan, evict, l2_promotion):
    src, dst = normal((40, 64), tj.float32), poisoned((40, 64))
    hopper(copy, src, dst, tile=(32, 64), evict=evict, l2_promotion=l2_promotion, schedule=tj.Schedule(plan=plan))
    np.testing.assert_array_equal(dst, src)
    if plan == "plain":
        assert hopper.ran("ld.global", "cache_hint", f"L2::{l2_promotion}B") and hopper.ran("st.global", "cache_hint")
    else:
        assert hopper.ran("tensor.2d.shared", "cache_hint") and hopper.ran("tensor.2d.global", "cache_hint")
        assert l2_promotion in [step.attrs.get("l2_promotion") for step in hopper.built.program.steps]


REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, value: np.where(old >= value, 0, old + 1),
    "dec": lambda old, value: np.where((old == 0) | (old > value), value, old - 1),
}
BY_TMA = [(op, tj.uint32) for op in REDUCTIONS] + [
    ("add", tj.float32),
    ("add", tj.bfloat16),
    ("min", tj.float16),
    ("max", tj.int64),
    ("xor", tj.int32),
]
BY_ATOMICS = [("max", tj.float32), ("add", tj.int8), ("min", tj.int16), ("add", tj.float64), ("or", tj.uint8)]


def small_numbers(shape, dtype, seed):
    return np.random.default_rng(seed).integers(0 if dtype.kind == "uint" else -9, 9, shape).astype(dtype)


@pytest.mark.parametrize(("op", "dtype"), BY_TMA + BY_ATOMICS, ids=str)
def test_reducing_store(hopper, op, dtype):
    src, dst = small_numbers((20, 48), dtype, 0), small_numbers((20, 48), dtype, 1)
    expected = REDUCTIONS[op](dst, src)
    hopper(copy, src, dst, tile=(16, 32), reduce=op, evict="last")
    np.testing.assert_array_equal(dst, expected)
    if (op, dtype) in BY_TMA:
        assert hopper.ran("cp.reduce.async.bulk.tensor", f".{op}.", "cache_hint")
    else:
        assert hopper.ran("red.") + hopper.ran("atom.") and not hopper.ran("cp.reduce")
        assert f"TMA has no {op} on {dtype}" in hopper.built.explain()


@tj.kernel
def scatter(table, index, rows, *, reduce):
    for row in tj.tiles(rows.shape[0], 8):
        tj.scatter(
            table, tj.load(index, row, 8, fill=-1), 0, tj.load(rows, (row, 0), (8, 64)), reduce=reduce, evict="first"
        )


@pytest.mark.parametrize(
    ("op", "dtype"), [(op, tj.uint32) for op in REDUCTIONS] + BY_TMA[8:11] + BY_ATOMICS[:2], ids=str
)
@pytest.mark.parametrize("plan", [None, "plain"])
def test_reducing_scatter(hopper, op, dtype, plan):
    table, index = small_numbers((9, 64), dtype, 0), np.array([3, 3, -1, 8, 0, 9, 3, 5, 8, 1], np.int32)
    rows = small_numbers((10, 64), dtype, 1)[index.clip(0)]  # repeated rows are equal, so their order cannot matter
    expected = table.copy()
    for at, row in zip(index, rows, strict=True):
        if 0 <= at < len(table):
            expected[at] = REDUCTIONS[op](expected[at], row)
    hopper(scatter, table, index, rows, reduce=op, schedule=tj.Schedule(plan=plan))
    np.testing.assert_array_equal(table, expected)
    by_tma = (op, dtype) in BY_TMA and plan != "plain"
    assert hopper.ran("cp.reduce.async.bulk", f".{op}.") if by_tma else hopper.ran("red.") + hopper.ran("atom.")


def test_scatter_skips_rows_outside(run):
    table, index, rows = (
        np.zeros((9, 64), np.float16),
        np.array([3, -1, 8, 0, 9, 5, 2**40, 3]),
        normal((8, 64), tj.float16),
    )
    rows[7] = rows[0]
    run(scatter, table, index, rows, reduce=None)
    expected = np.zeros_like(table)
    expected[[3, 8, 0, 5]] = rows[[0, 2, 3, 5]]
    np.testing.assert_array_equal(table, expected)
    assert bool(run.ran("scatter4")) == (run.target != "sm_90a")


def test_embedding_and_its_gradient(run):
    table, tokens = normal((50, 192), tj.float32), np.random.default_rng(0).integers(-2, 52, 70)
    known = (tokens >= 0) & (tokens < 50)
    out, gradient = poisoned((70, 192)), np.zeros_like(table)
    run(lookup, table, tokens, out)
    np.testing.assert_array_equal(out, np.where(known[:, None], table[tokens.clip(0, 49)], 0))
    assert run.ran("ld.global.v4") if run.target == "sm_90a" else run.ran("gather4")
    run(lookup_gradient, gradient, tokens, out)
    assert_close(gradient, product(np.arange(50)[:, None] == tokens, out, SUM_ERROR))
    assert run.ran("cp.reduce.async.bulk", ".add.")


@tj.kernel
def gathered_matmul(x, index, w, y, *, BM=128, BN=128, BK=64):
    for m, n in tj.tiles(y.shape, (BM, BN)):
        rows = tj.load(index, m, BM, fill=-1)
        acc = tj.zeros((BM, BN), tj.float32)
        for k in range(0, x.shape[1], BK):
            acc = tj.dot(tj.gather(x, rows, k, BK), tj.load(w, (k, n), (BK, BN)), acc)
        tj.store(y, (m, n), acc)


@pytest.mark.parametrize("k", [328, 203])
def test_gather_feeds_a_pipelined_dot(run, k):
    x, w, y = normal((90, 328))[:, :k], normal((k, 136)), poisoned((300, 136))
    index = np.random.default_rng(0).integers(0, 90, 300).astype(np.int32)
    run(gathered_matmul, x, index, w, y, schedule=tj.Schedule(strict=True), sms=2)
    assert_close(y, product(x[index], w))
    assert run.ran("cp.async.cg") if run.target == "sm_90a" else run.ran("gather4")
    assert_clean(run.built)


@pytest.mark.parametrize(("channels", "stride", "cluster"), [(64, 1, None), (136, 2, (2, 1)), (72, 1, (1, 2))])
def test_conv(run, channels, stride, cluster):
    x, w = normal((3, 9, 11, channels)), normal((136, 9, channels))
    patches = numpy_im2col(x.astype(np.float64), (3, 3), (stride, stride), [(1, 1)] * 2, (1, 1))
    y = poisoned((patches.shape[1], 136))
    run(conv, x, w, y, window=3, stride=stride, padding=1, schedule=tj.Schedule(cluster=cluster, strict=run.has_tma))
    assert_close(y, np.maximum(convolution(patches, w), 0))
    assert run.ran("im2col", "multicast") if cluster == (1, 2) else run.ran("im2col")
    assert run.target == "sm_90a" or cluster == (1, 2) or run.ran("im2col", "cta_group::2")
    assert_clean(run.built)


@tj.kernel
def unfold(x, out, *, settings, fill=0):
    patches = tj.im2col(x, *settings)
    for tap, pixel in tj.tiles(out.shape[:2], (1, 24)):
        tj.store(out[tap], (pixel, 0), tj.load(patches[tap], (pixel, 0), (24, 16), fill=fill))


def unfolded(run, spatial, settings, channels=16, schedule=TUNED):
    x = normal((2, *spatial, channels), tj.float16)
    expected = numpy_im2col(x, *settings)
    out = poisoned(expected.shape, tj.float16)
    run(unfold, x, out, settings=settings, schedule=schedule)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("spatial", "settings"),
    [
        ((37,), ((4,), (3,), ((5, 0),), (2,))),
        ((7, 9), ((2, 3), (2, 1), ((0, 2), (3, 1)), (3, 1))),
        ((5, 4), ((1, 1), (1, 1), ((0, 0), (0, 0)), (1, 1))),
        ((4, 5, 3), ((2, 1, 3), (1, 2, 1), ((1, 0), (0, 1), (2, 1)), (2, 1, 1))),
    ],
)
def test_im2col(run, spatial, settings):
    unfolded(run, spatial, settings)
    assert run.ran(f"tensor.{len(spatial) + 2}d", "im2col")


@pytest.mark.parametrize(
    ("spatial", "settings", "channels", "reason"),
    [
        ((40,), ((2,), (9,), ((1, 1),), (1,)), 16, "strides up to 8"),
        ((2, 2, 3), ((1, 1, 2), (1, 1, 8), ((0, 0), (0, 0), (17, 0)), (1, 1, 1)), 16, "in 5 bits"),
        ((6, 5), ((3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1)), 3, "not a multiple of 16 bytes"),
    ],
)
def test_im2col_beyond_tma(hopper, spatial, settings, channels, reason):
    unfolded(hopper, spatial, settings, channels, tj.Schedule(plan="tuned"))
    assert not hopper.ran("im2col") and reason in hopper.built.explain()
    with pytest.raises(tj.CompileError, match=reason):
        unfolded(hopper, spatial, settings, channels)


@tj.kernel
def copy_slices(src, dst):
    for i in tj.tiles(dst.shape[0], 1):
        tj.store(dst[i], (0,) * 5, tj.load(src[i], (0,) * 5, (2, 4, 2, 2, 8)))


def test_rank_beyond_tma(hopper):
    shape = (2, 2, 3, 2, 2, 8)
    src, dst = np.arange(math.prod(shape), dtype=np.float32).reshape(shape), poisoned(shape)
    hopper(copy_slices, src, dst, schedule=tj.Schedule(plan="tuned"))
    np.testing.assert_array_equal(dst, src)
    assert "at most 5 axes" in hopper.built.explain()


@tj.kernel
def rotated_halves(x, y):
    for m in tj.tiles(x.shape[0], 64):
        rows = tj.load(x, (m, 0), (64, 128))
        tj.store(y, (m, 0), tj.concatenate([-rows[:, 64:], rows[:, :64]], 1))


def test_halves_of_rows_are_cut_and_joined_within_each_thread(hopper):
    x, y = normal((72, 128)), poisoned((72, 128), tj.bfloat16)
    hopper(rotated_halves, x, y)
    np.testing.assert_array_equal(y, np.concatenate([-x[:, 64:], x[:, :64]], 1))
    assert not hopper.ran("st.shared")
