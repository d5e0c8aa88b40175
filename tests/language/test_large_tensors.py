"""Tensors of more than 2^31 elements. A GPU goes through all of one; the simulator starts near its end."""

import re

import numpy as np
import pytest
from harness import GPU
from numpy.testing import assert_allclose, assert_array_equal

import tmajit as tj
from tmajit import ops

WIDTH = 1024
BOUNDARY = 2**31 // WIDTH  # the first row whose offset does not fit 32 bits
ROWS = BOUNDARY + 100
MARKED = np.array([0, 99, BOUNDARY // 2, BOUNDARY - 1, BOUNDARY, ROWS - 1])
MARKS = np.random.default_rng(0).integers(1, 4, (len(MARKED), WIDTH)).astype(np.float16)


class Place:
    def __init__(self, on_gpu):
        self.move = tj.to_device if on_gpu else np.asarray
        self.fetch = (lambda array: array.to_host()) if on_gpu else np.asarray
        self.first_row = 0 if on_gpu else BOUNDARY - 4
        table = np.zeros((ROWS, WIDTH), np.float16)  # only the pages that are touched take up memory
        table[MARKED] = MARKS
        self.table = self.move(table)

    def expected(self, marked_rows):
        """Zeros from the first row on, except in the marked ones."""
        rows, reached = np.zeros((ROWS - self.first_row, marked_rows.shape[1])), self.first_row <= MARKED
        rows[MARKED[reached] - self.first_row] = marked_rows[reached]
        return rows


@pytest.fixture(params=["simulator", pytest.param(GPU, marks=pytest.mark.gpu)])
def place(request):
    with tj.simulate():
        yield Place(request.param == GPU)


@tj.kernel
def double_from(x, first):
    flat = x.reshape(-1)
    for i in tj.tiles(flat.shape[0] - first, 4096):
        tj.store(flat, first + i, 2 * tj.load(flat, first + i, 4096))


@tj.kernel
def multiply_from(a, b, c, first):
    for m in tj.tiles(c.shape[0], 128):
        acc = tj.zeros((128, 8), tj.float32)
        for k in range(0, a.shape[1], 64):
            acc = tj.dot(tj.load(a, (first + m, k), (128, 64)), tj.load(b, (k, 0), (64, 8)), acc)
        tj.store(c, (m, 0), acc)


@tj.kernel
def pick_rows(table, rows, out):
    for column in tj.tiles(out.shape[1], 256):
        tj.store(out, (0, column), tj.gather(table, tj.load(rows, 0, 8, fill=-1), column, 256))


def marked_rows(place):
    out = place.move(np.full(MARKS.shape, np.nan, np.float16))
    pick_rows(place.table, place.move(MARKED.astype(np.int32)), out)
    return place.fetch(out)


def test_gather_by_32_bit_indices(place):
    assert_array_equal(marked_rows(place), MARKS)


def test_elementwise_along_one_long_axis(place):
    double_from(place.table, place.first_row * WIDTH)
    assert_array_equal(marked_rows(place), MARKS * np.where(place.first_row <= MARKED, 2, 1)[:, None])


def test_matmul_operand_through_tma(place):
    b = np.random.default_rng(1).integers(-2, 3, (WIDTH, 8)).astype(np.float16)
    c = place.move(np.full((ROWS - place.first_row, 8), np.nan, np.float32))
    arguments = place.table, place.move(b), c, place.first_row
    multiply_from(*arguments)
    assert re.search("load of a: (TMA|cp.async)", multiply_from.compile(*arguments).explain())
    assert_array_equal(place.fetch(c), place.expected(MARKS.astype(np.float64) @ b))


def test_rows_by_index(place):
    index = place.move(MARKED.astype(np.int32))
    ops.scatter_rows(place.table, index, place.move(MARKS), reduce="add")
    assert_array_equal(place.fetch(ops.gather_rows(place.table, index)), 2 * MARKS)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def transposed_twice(x, out, _):
    flipped = tj.to_device(np.zeros((WIDTH, ROWS), np.float16)).T
    ops.copy(x, flipped)
    ops.copy(flipped, out)


def batched_product(x, out, w):
    ops.matmul(x.reshape(ROWS, 16, 64), w, out=out.reshape(ROWS, 16, 64))


def convolution(x, out, w):
    ops.conv(x.reshape(ROWS, 4, 4, 64), w.reshape(64, 1, 1, 64), out=out.reshape(ROWS, 4, 4, 64))


def self_attention(x, out, _):
    heads = x.reshape(ROWS, 1, 16, 64)
    ops.attention(heads, heads, heads, out=out.reshape(ROWS, 1, 16, 64))


# Each row of the table is a batch, an image or a head of 16 x 64: far more of them than one axis of a grid takes.
WHOLE_TABLE_OPS = {
    "copy": (transposed_twice, lambda x, w: x),
    "softmax": (lambda x, out, w: ops.softmax(x, out=out), lambda x, w: softmax(x.reshape(-1, WIDTH))),
    "matmul": (batched_product, lambda x, w: x @ w),
    "conv": (convolution, lambda x, w: x @ w.T),
    "attention": (self_attention, lambda x, w: softmax(x @ x.mT / 8) @ x),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", WHOLE_TABLE_OPS)
def test_an_op_goes_through_the_whole_table(name):
    place, (op, expected) = Place(on_gpu=True), WHOLE_TABLE_OPS[name]
    w = np.random.default_rng(1).integers(-2, 3, (64, 64)).astype(np.float16)
    x, place.table = place.table, tj.to_device(np.zeros((ROWS, WIDTH), np.float16))
    op(x, place.table, tj.to_device(w))
    wanted = expected(MARKS.reshape(-1, 16, 64).astype(np.float64), w)
    assert_allclose(marked_rows(place), wanted.reshape(MARKS.shape), rtol=4e-3)
