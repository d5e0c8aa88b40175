"""Kernels of shapes and kinds that no plan was tuned on: each gives numpy's result, and keeps the fast path."""

import math
import re

import numpy as np
import pytest
from accuracy import assert_close, attention, exact, product
from harness import BY_WARPS, assert_clean, integers, normal, poisoned

import tmajit as tj
from tmajit.ir.text.parser import parse_kernel

pytestmark = pytest.mark.filterwarnings("error::tmajit.PerformanceWarning")


def stages(built):
    """Of each ring of loads, by name."""
    found = re.findall(r"channel (\S+): (\d) stage", built.program.explanation)
    return {name: int(count) for name, count in found if name not in ("accumulator", "relay")}


def run_fast(run, kernel, *args, **options):
    """In one launch, though so few tiles might be worth a split."""
    if run.target in BY_WARPS:
        pytest.skip("these tiles and schedules are for a target with more shared memory and asynchronous dots")
    run(kernel, *args, schedule=tj.Schedule(split=1), **options)
    assert "tuned plan" in run.built.explain() and "without tensor cores" not in run.built.explain()
    assert run.ran(run.mma) and max(stages(run.built).values()) >= 2
    assert_clean(run.built)


@tj.function
def accumulated(acc, x, w, m, n, depth=64):
    rows, columns = acc.shape
    for k in range(0, x.shape[1], depth):
        acc += tj.load(x, (m, k), (rows, depth)) @ tj.load(w, (n, k), (columns, depth)).T
    return acc


@tj.kernel
def linear(x, w, y, *, tile):
    for m, n in tj.tiles(y.shape, tile[:2]):
        tj.store(y, (m, n), accumulated(tj.zeros(tile[:2]), x, w, m, n, tile[2]))


@pytest.mark.parametrize("tile", [(64, 512, 64), (64, 128, 64), (16, 64, 512), (16, 64, 192)], ids=str)
def test_a_wide_short_or_deep_dot_is_not_padded(run, tile):
    rows, columns, depth = tile
    x, w = normal((rows - 3, 2 * depth - 8)), normal((columns - 8, 2 * depth - 8))
    y = poisoned((len(x), len(w)), tj.bfloat16)
    run_fast(run, linear, x, w, y, tile=tile)
    assert_close(y, product(x, w.T))
    assert "padded" not in run.built.explain()


@tj.kernel
def two_products(x, first, second, y):
    for m in tj.tiles(x.shape[0], 64):
        one, other = tj.zeros((64, 256)), tj.zeros((64, 256))
        for k in range(0, x.shape[1], 64):
            rows = tj.load(x, (m, k), (64, 64))
            one += rows @ tj.load(first, (k, 0), (64, 256))
            other += (rows @ rows.T).astype(x.dtype) @ tj.load(second, (k, 0), (64, 256))
        tj.store(y[0], (m, 0), one)
        tj.store(y[1], (m, 0), other)


def test_two_wide_accumulators_of_one_shape_both_find_room(run):
    x, (first, second), y = normal((64, 128)), normal((2, 128, 256)), poisoned((2, 64, 256), tj.bfloat16)
    run_fast(run, two_products, x, first, second, y)
    grams = [product(part, part.T).astype(x.dtype) for part in np.split(x, 2, axis=1)]
    assert_close(y[0], product(x, first))
    assert_close(y[1], grams[0] @ second[:64] + grams[1] @ second[64:])


@tj.kernel
def two_layers(x, first, second, y):
    for m in tj.tiles(x.shape[0], 128):
        rows, acc = tj.load(x, (m, 0), (128, 256)), tj.zeros((128, 64))
        for j in range(0, first.shape[0], 160):
            hidden = rows @ tj.load(first, (j, 0), (160, 256)).T
            acc += hidden.astype(x.dtype) @ tj.load(second, (j, 0), (160, 64))
        tj.store(y, (m, 0), acc)


def test_a_small_ring_keeps_its_stages_where_a_large_one_has_room_for_one(run):
    x, first, second, y = normal((128, 256)), normal((320, 256)), normal((320, 64)), poisoned((128, 64))
    run_fast(run, two_layers, x, first, second, y)
    assert_close(y, product(x, first.T).astype(x.dtype) @ second)
    assert stages(run.built)["second"] >= 2
    assert "channel first: 1 stage; loads cannot run ahead" in run.built.explain()


@tj.kernel
def adapted(x, w, down, up, y, *, scale=None):
    for m, n in tj.tiles(y.shape, (128, 256)):
        acc, low = tj.zeros((128, 256)), tj.zeros((128, 16))
        for k in range(0, x.shape[1], 64):
            rows = tj.load(x, (m, k), (128, 64))
            acc += rows @ tj.load(w, (n, k), (256, 64)).T
            low += rows @ tj.load(down, (0, k), (16, 64)).T
        update = low.astype(x.dtype) @ tj.load(up, (n, 0), (256, 16)).T
        tj.store(y, (m, n), acc + (update if scale is None else scale * update))


def test_a_small_second_dot_keeps_the_tuned_plan(run):
    x, w, down, up = normal((100, 128)), normal((256, 128)), normal((16, 128)), normal((256, 16))
    y = poisoned((100, 256), tj.bfloat16)
    run_fast(run, adapted, x, w, down, up, y)
    assert_close(y, product(x, w.T) + product(x, down.T).astype(x.dtype) @ up.T)
    assert stages(run.built)["x+w+down"] >= 4


def test_a_scaled_product_in_an_epilogue_is_cut(hopper):
    x, w, down, up = (integers(shape, tj.bfloat16) for shape in ((72, 128), (200, 128), (16, 128), (200, 16)))
    y = poisoned((72, 200))
    hopper(adapted, x, w, down, up, y, scale=3.0, schedule=tj.Schedule(split=1))
    x, w, down, up = (each.astype(np.float32) for each in (x, w, down, up))
    low = (x @ down.T).astype(tj.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(y, x @ w.T + 3 * (low @ up.T))
    assert_clean(hopper.built)


@tj.kernel
def complex_product(a, b, c):
    real, imaginary = tj.zeros((128, 128)), tj.zeros((128, 128))
    for k in range(0, a.shape[2], 64):
        (ar, ai), (br, bi) = ([tj.load(x[i], (0, k), (128, 64)) for i in (0, 1)] for x in (a, b))
        real += ar @ br.T - ai @ bi.T
        imaginary -= tj.abs(ar) @ bi.T - ai @ br.T
    tj.store(c[0], (0, 0), real)
    tj.store(c[1], (0, 0), imaginary)


def test_a_difference_of_products_accumulates_in_the_dots(run):
    (a, b), c = normal((2, 2, 128, 136)), poisoned((2, 128, 128))
    run_fast(run, complex_product, a, b, c)
    assert_close(c[0], product(a[0], b[0].T) - product(a[1], b[1].T))
    assert_close(c[1], product(a[1], b[0].T) - product(abs(a[0]), b[1].T))


@pytest.mark.parametrize("dtype", [tj.float32, tj.int8], ids=str)
def test_a_difference_is_right_where_no_tensor_core_can_negate(hopper, dtype):
    @tj.kernel
    def kernel(a, b, c):
        acc = tj.load(c, (0, 0), (64, 32))
        for k in range(0, a.shape[1], 32):
            acc -= tj.load(a, (0, k), (64, 32)) @ tj.load(b, (0, k), (32, 32)).T
        tj.store(c, (0, 0), acc)

    a = np.random.default_rng(0).integers(-128, 128, (64, 64))
    c = np.ones((64, 32), np.int32 if dtype is tj.int8 else np.float32)
    hopper(kernel, a.astype(dtype), a[:32].astype(dtype), c)
    np.testing.assert_array_equal(c, 1 - a @ a[:32].T)


@tj.kernel
def few_heads(q, cache, y):
    queries, acc = tj.load(q, (0, 0), (16, 576)), tj.zeros((16, 64))
    for n in range(0, cache.shape[0], 64):
        entries = tj.load(cache, (n, 0), (64, 576))
        scores = queries @ entries.T
        acc += (scores - scores.max(1, keepdims=True)).astype(q.dtype) @ entries[:, :64]
    tj.store(y, (0, 0), acc)


def test_a_deep_dot_that_cannot_be_padded_runs_as_its_transpose(run):
    q, cache, y = normal((16, 576)), normal((64, 576)), poisoned((16, 64))
    run_fast(run, few_heads, q, cache, y)
    scores = product(q, cache.T)
    assert_close(y, (scores - scores[range(16), scores.value.argmax(1)][:, None]).astype(q.dtype) @ cache[:, :64])


def test_explain_names_a_branch_that_keeps_dots_from_overlapping():
    @tj.kernel
    def sparse(x, w, present, y):
        acc = tj.zeros((64, 64))
        for k in range(0, x.shape[1], 64):
            if tj.load(present, k, 64).max() > 0:
                acc += tj.load(x, (0, k), (64, 64)) @ tj.load(w, (k, 0), (64, 64))
        tj.store(y, (0, 0), acc)

    built = sparse.compile(normal((64, 256)), normal((256, 64)), np.ones(4), poisoned((64, 64)), target="sm_90a")
    assert re.search(r"line \d+: no dot overlaps the next trip, because of this branch", built.explain())


OPERANDS = {
    "twice": lambda x, w, xp: x @ x.T,
    "sliced": lambda x, w, xp: x[:, 64:] @ w[:, :64].T,
    "concatenated": lambda x, w, xp: (both := xp.concatenate([x, w], 1)) @ both.T,
    "alone and concatenated": lambda x, w, xp: w @ x.T + (both := xp.concatenate([x, w], 1)) @ both.T,
}


@pytest.mark.parametrize("name", OPERANDS)
def test_a_view_of_loaded_tiles_stays_in_shared_memory(run, name):
    @tj.kernel
    def kernel(x, w, y):
        acc = tj.zeros((64, 64))
        for i in range(x.shape[0]):
            acc += OPERANDS[name](tj.load(x[i], (0, 0), (64, 128)), tj.load(w[i], (0, 0), (64, 128)), tj)
        tj.store(y, (0, 0), acc)

    (x, w), y = normal((2, 3, 64, 128)), poisoned((64, 64))
    run_fast(run, kernel, x, w, y)
    pairs = zip(np.float64(x), np.float64(w), strict=True)
    np.testing.assert_allclose(y, sum(OPERANDS[name](*pair, np) for pair in pairs), rtol=1e-5, atol=1e-3)
    assert "shared_load" not in run.built.ir("layout")


@tj.kernel
def from_a_queue(x, w, y, taken):
    for _ in tj.tiles(2, 1):
        m = 64 * tj.atomic(taken, 0, "add", 1)
        while m < x.shape[0]:
            tj.store(y, (m, 0), accumulated(tj.zeros((64, 64)), x, w, m, 0))
            m = 64 * tj.atomic(taken, 0, "add", 1)


def test_work_from_a_queue_keeps_tma(run):
    x, w, y, taken = normal((300, 128)), normal((64, 128)), poisoned((300, 64)), np.zeros(1, np.int32)
    run_fast(run, from_a_queue, x, w, y, taken)
    assert_close(y, product(x, w.T))
    assert taken[0] == 5 + 2
    assert all(f"load of {name}: TMA" in run.built.explain() for name in "xw")


@tj.kernel
def with_residual(x, w, residual, y, *, is_first):
    for m, n in tj.tiles(y.shape, (128, 256)):
        addend = tj.load(residual, (m, n), (128, 256)).astype(tj.float32)
        acc = accumulated(addend if is_first else tj.zeros((128, 256)), x, w, m, n)
        tj.store(y, (m, n), acc if is_first else acc + addend)


@pytest.mark.parametrize("is_first", [False, True])
def test_a_residual_costs_the_loop_neither_stages_nor_its_overlap(run, is_first):
    x, w, residual, y = normal((100, 128)), normal((248, 128)), normal((100, 248)), poisoned((100, 248), tj.bfloat16)
    run_fast(run, with_residual, x, w, residual, y, is_first=is_first)
    assert_close(y, product(x, w.T) + residual)
    assert stages(run.built)["x+w"] >= 4
    assert re.search(r"issue dot 1, await dot 1'|the MMA role issues it", run.built.explain())
    if run.target == "sm_100a":  # the sum stays in tensor memory throughout the loop
        selected = parse_kernel(run.built.ir("select"))
        assert not any(op.name in ("tmem_load", "tmem_store") for op in selected.find("for")[-1].walk())


@tj.kernel
def attend(q, k, v, y, *, scales_queries, reloads=False):
    width = tj.static(q.shape[1])
    for m in tj.tiles(q.shape[0], 128):

        def load_queries():
            return tj.load(q, (m, 0), (128, width)) * (0.125 if scales_queries else 1)

        queries, step = load_queries(), 2**14 // width
        top, total, acc = tj.full((128, 1), -math.inf), tj.zeros((128, 1)), tj.zeros((128, width))
        for n in range(0, k.shape[0], step):
            keys = tj.load(k, (n, 0), (step, width))
            scores = (load_queries() if reloads else queries) @ keys.T * (1 if scales_queries else 0.125)
            last, top = top, tj.maximum(top, scores.max(1, keepdims=True))
            weights, decay = tj.exp(scores - top), tj.exp(last - top)
            total = total * decay + weights.sum(1, keepdims=True)
            acc = acc * decay + weights.astype(v.dtype) @ tj.load(v, (n, 0), (step, width))
        tj.store(y, (m, 0), acc / total)


@pytest.mark.parametrize("scales_queries", [False, True])
def test_softmax_runs_under_a_dot_whichever_side_is_scaled(run, scales_queries):
    q, (k, v), y = normal((130, 128)), normal((2, 256, 128)), poisoned((130, 128), tj.bfloat16)
    run_fast(run, attend, q, k, v, y, scales_queries=scales_queries, sms=1)
    assert_close(y, attention(q, k, v, 0.125))
    trip = re.search("each trip: (.*)", run.built.explain())[1]
    assert re.search(r"compute, await dot \d'", trip), trip
    assert run.target != "sm_90a" or "take turns" in run.built.explain()


def test_wide_scaled_queries_that_every_trip_loads_wait_in_shared_memory(hopper):
    q, (k, v), y = normal((130, 256)), normal((2, 128, 256)), poisoned((130, 256), tj.bfloat16)
    hopper(attend, q, k, v, y, scales_queries=True, reloads=True, sms=1)
    assert_close(y, attention(q, k, v, 0.125))
    assert_clean(hopper.built)
    assert "the loop is rotated" in hopper.built.explain()
    assert stages(hopper.built) == {"k": 2, "v": 2}


@tj.kernel
def residual_and_norm(x, w, residual, y):
    for m in tj.tiles(y.shape[0], 128):
        acc = accumulated(tj.zeros((128, 256)), x, w, m, 0) + tj.load(residual, (m, 0), (128, 256))
        tj.store(y, (m, 0), acc * tj.rsqrt((acc * acc).sum(1, keepdims=True) / 256))


def test_a_norm_of_whole_rows_follows_a_product(run):
    x, w, residual, y = normal((100, 128)), normal((256, 128)), normal((100, 256)), poisoned((100, 256), tj.bfloat16)
    run_fast(run, residual_and_norm, x, w, residual, y)
    total = product(x, w.T) + exact(residual)
    assert_close(y, total / np.sqrt((total * total).mean(1, keepdims=True)))


@tj.kernel
def plain_product(x, w, y):
    for m in tj.tiles(y.shape[0], 128):
        tj.store(y, (m, 0), accumulated(tj.zeros((128, 128)), x, w, m, 0))


@pytest.mark.sampled
@pytest.mark.parametrize("pingpong", [False, True])
@pytest.mark.parametrize(("width", "dtype"), [(125, tj.bfloat16), (122, tj.bfloat16), (125, tj.float32)])
def test_rows_too_poorly_aligned_for_tma_are_stored_by_lanes_side_by_side(run, width, dtype, pingpong):
    x, w, y = normal((300, 64)), normal((width, 64)), poisoned((300, width), dtype)
    run(plain_product, x, w, y, schedule=tj.Schedule(pingpong=pingpong, split=1), sms=1)
    assert_close(y, product(x, w.T))
    assert_clean(run.built)
    if not run.has_tma:
        pytest.skip("without TMA there is no staging ring in which to change the layout")
    for store in parse_kernel(run.built.ir("subtile")).find("store"):
        assert store.operands[1].layout.covered(1, 128) == 32 * store["vector"]
