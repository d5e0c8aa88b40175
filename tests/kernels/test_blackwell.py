"""What the compiler makes of tile programs on sm_100a."""

import re

import numpy as np
import pytest
from accuracy import assert_close, convolution, product
from convolution import conv, numpy_im2col
from harness import assert_clean, normal, poisoned
from matmul import matmul

import tmajit as tj

LARGE = tj.TensorSpec((4096, 4096), tj.bfloat16)


def test_a_large_matmul_gets_three_roles_a_pair_and_two_accumulators():
    built = matmul.compile(LARGE, LARGE, LARGE, target="sm_100a")
    for choice in ("role load", "role mma", "role compute", "for a pair of blocks", "channel accumulator: 2 stages"):
        assert choice in built.explain()
    assert "wgmma" not in built.ptx and "tcgen05.st" not in built.ptx
    assert_clean(built)


def test_the_allocation_is_just_large_enough_for_two_accumulators():
    ptx = matmul.compile(LARGE, LARGE, LARGE, BN=64, target="sm_100a").ptx
    assert re.search(r"tcgen05\.alloc.*, 128;", ptx)


def test_the_order_of_allocation_and_release_in_a_pair():
    """Neither ptxas nor the simulator needs the first barrier, but the ISA wants the other block to be running."""
    ptx = matmul.compile(LARGE, LARGE, LARGE, target="sm_100a").ptx
    steps = re.findall(r"barrier\.cluster\.wait|tcgen05\.(?:alloc|relinquish|dealloc)|launch_dependents", ptx)
    barrier = "barrier.cluster.wait"
    # A dependent kernel that started before the allocation could take the columns, and then wait for this one forever.
    assert steps == [
        barrier,
        "tcgen05.alloc",
        "tcgen05.relinquish",
        barrier,
        "launch_dependents",
        barrier,
        "tcgen05.dealloc",
    ]


@pytest.mark.parametrize("tile", [(64, 256), (192, 64), (128, 72)])
def test_a_padded_accumulator_stays_in_tensor_memory(blackwell, tile):
    a, w, c = normal((200, 136)), normal((tile[1] + 8, 136), seed=1), poisoned((200, tile[1] + 8), tj.bfloat16)
    blackwell(matmul, a, w.T, c, BM=tile[0], BN=tile[1], sms=2)
    assert_close(c, product(a, w.T))
    assert blackwell.ran("tcgen05.mma") and not blackwell.ran("tcgen05.st")
    assert_clean(blackwell.built)


@tj.kernel
def accumulate(a, b, start, c, *, initial=False, decay=None, computed=False):
    for m, n in tj.tiles(c.shape, (128, 64)):
        acc = tj.load(start, (m, n), (128, 64)) if initial else tj.zeros((128, 64), tj.float32)
        for k in range(0, a.shape[1], 32):
            left = tj.load(a, (m, k), (128, 32))
            acc = tj.dot(
                tj.abs(left) if computed else left, tj.load(b, (k, n), (32, 64)), acc * decay if decay else acc
            )
        tj.store(c, (m, n), acc)


@pytest.mark.parametrize("options", [{"initial": True}, {"decay": 0.5}, {"computed": True}], ids=lambda x: str(*x))
def test_what_the_threads_compute_reaches_the_mma_by_tcgen05_st(blackwell, options):
    a, b, start, c = normal((136, 96)), normal((96, 72)), normal((136, 72), tj.float32), poisoned((136, 72))
    blackwell(accumulate, a, b, start, c, sms=2, **options)
    left = np.abs(a) if "computed" in options else a
    weights = options.get("decay", 1) ** np.repeat([2, 1, 0], 32)
    assert_close(c, product(left.astype(np.float64) * weights, b) + start * ("initial" in options))
    assert blackwell.ran("tcgen05.st") and blackwell.ran("tcgen05.ld") and not blackwell.ran("wgmma")
    assert bool(re.search(r"tcgen05\.mma\S* \[%\w+\], \[", blackwell.built.ptx)) == ("computed" in options)
    assert_clean(blackwell.built)


@tj.kernel
def two_products(a, b, x, y, c, *, BN, in_one_loop):
    def product_at(left, right, m, k, acc):
        precision = "tf32" if left.dtype is tj.float32 else None
        return tj.dot(tj.load(left, (m, k), (128, 32)), tj.load(right, (0, k), (BN, 32)).T, acc, precision=precision)

    for m in tj.tiles(c.shape[0], 128):
        acc = tj.zeros((128, BN), tj.float32)
        for k in range(0, a.shape[1], 32):
            acc = product_at(a, b, m, k, acc)
            if in_one_loop:
                acc = product_at(x, y, m, k, acc)
        for k in range(0, 0 if in_one_loop else a.shape[1], 32):
            acc = product_at(x, y, m, k, acc)
        tj.store(c, (m, 0), acc)


@pytest.mark.parametrize(
    ("first", "second", "columns", "in_one_loop", "pipelined"),
    [
        (tj.float16, tj.float32, 32, True, False),
        (tj.float8_e4m3fn, tj.bfloat16, 128, False, False),
        (tj.float16, tj.bfloat16, 32, True, True),
        (tj.float16, tj.float16, 272, False, True),  # each dot is instructions of 256 and of 16 columns
    ],
)
def test_dots_share_an_accumulator_without_a_wait_only_if_of_one_kind(
    blackwell, first, second, columns, in_one_loop, pipelined
):
    random = np.random.default_rng(0)
    a, b, x, y = (random.integers(-3, 4, (rows, 64)).astype(t) for t in (first, second) for rows in (256, columns))
    c = poisoned((256, columns))
    blackwell(two_products, a, b, x, y, c, BN=columns, in_one_loop=in_one_loop, sms=2)
    np.testing.assert_array_equal(c, product(a, b.T).value + product(x, y.T).value)
    assert blackwell.ran("tcgen05.mma") and ("role mma" in blackwell.built.explain()) == pipelined


def test_a_convolution_pairs_up_by_itself(blackwell):
    x, w, y = normal((2, 12, 12, 64)), normal((128, 4, 64)), poisoned((2 * 11 * 11, 128))
    blackwell(conv, x, w, y, window=2)
    patches = numpy_im2col(x.astype(np.float64), (2, 2), (1, 1), [(0, 0)] * 2, (1, 1))
    assert_close(y, np.maximum(convolution(patches, w), 0))
    assert blackwell.ran("im2col", "cta_group::2") and blackwell.ran("tcgen05.mma.cta_group::2")


def test_a_tile_that_is_also_read_transposed_is_not_halved(blackwell):
    @tj.kernel
    def symmetrised(a, w, c):
        for m, n in tj.tiles(c.shape, (128, 128)):
            rows, square = tj.load(a, (m, 0), (128, 128)), tj.load(w, (0, n), (128, 128))
            tj.store(c, (m, n), tj.dot(rows, square.T, tj.dot(rows, square)))

    a, w, c = normal((256, 128)), normal((128, 128)), poisoned((256, 128))
    blackwell(symmetrised, a, w, c)
    assert_close(c, product(a, w) + product(a, w.T))
    assert blackwell.ran("tcgen05.mma.cta_group::1") and "halved only one way" in blackwell.built.explain()


def test_a_pair_with_no_steps_stores_zeros_over_a_used_accumulator(blackwell):
    @tj.kernel
    def products(a, b, depths, c):
        for problem, m, n in tj.tiles(c.shape, (1, 128, 128)):
            acc = tj.zeros((128, 128), tj.float32)
            for k in range(0, depths[problem], 64):
                acc = tj.dot(tj.load(a, (m, k), (128, 64)), tj.load(b, (k, n), (64, 128)), acc)
            tj.store(c[problem], (m, n), acc)

    a, b, depths, c = normal((256, 128)), normal((128, 128)), [128, 64, 0, 0, 64], poisoned((5, 256, 128))
    blackwell(products, a, b, np.array(depths, np.int32), c, sms=2)
    for result, depth in zip(c, depths, strict=True):
        assert_close(result, product(a[:, :depth], b[:depth]))
    assert not c[2:4].any() and blackwell.ran("tcgen05.mma.cta_group::2")
