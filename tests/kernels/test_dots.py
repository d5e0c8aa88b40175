import numpy as np
import pytest
from accuracy import assert_close, product
from harness import assert_clean, normal, poisoned
from matmul import gelu, linear, matmul
from split_k import split_k_matmul

import tmajit as tj

pytestmark = pytest.mark.sampled

PLAIN = tj.Schedule(plan="plain")


@pytest.mark.parametrize("k", [0, 64, 7 * 64, 200])
def test_ragged_matmul_with_several_tiles_per_block(run, k):
    a, b, c = normal((300, k)), normal((k, 520)), poisoned((300, 520), tj.bfloat16)
    run(matmul, a, b, c, sms=2)
    assert_close(c, product(a, b))
    if k:
        assert (
            run.ran(run.mma) and run.ran("cp.async.bulk.tensor.2d.shared") and run.ran("cp.async.bulk.tensor.2d.global")
        )
        assert_clean(run.built)


@pytest.mark.parametrize("flipped", ["a", "b", "ab", "abc"])
def test_transposed_operands(run, flipped):
    a, b, c = normal((136, 72), tj.float16), normal((72, 200), tj.float16), poisoned((136, 200), tj.float16)
    a, b, c = (np.asfortranarray(x) if name in flipped else x for name, x in zip("abc", (a, b, c), strict=True))
    run(matmul, a, b, c, BN=128, schedule=tj.Schedule(strict=True))
    assert_close(c, product(a, b))
    assert_clean(run.built)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "tile", [(128, 192, 64), (64, 64, 32), (256, 128, 64), (192, 96, 16), (192, 208, 16), (128, 176, 128), (16, 24, 8)]
)
def test_tile_shapes(run, tile):
    bm, bn, bk = tile
    a, w, c = normal((bm + 8, 2 * bk + 8)), normal((bn + 16, 2 * bk + 8)), poisoned((bm + 8, bn + 16))
    run(matmul, a, w.T, c, BM=bm, BN=bn, BK=bk)
    assert_close(c, product(a, w.T))
    assert_clean(run.built)


@pytest.mark.parametrize("shape", [(96, 100, 60), (33, 7, 129)])
def test_plain_plan_takes_any_pitch(run, shape):
    m, n, k = shape
    a, b, c = normal((m, k)), normal((k, n)), poisoned((m, n))
    run(matmul, a, b, c, BM=64, BN=64, schedule=PLAIN)
    assert_close(c, product(a, b))
    assert not run.ran("cp.async") and "plain plan" in run.built.explain()


@pytest.mark.sampled(6)
@pytest.mark.parametrize("dtype", [tj.float32, tj.float8_e4m3fn, tj.float8_e5m2])
@pytest.mark.parametrize("order", "CF")
def test_operand_types(run, dtype, order):
    a, b, c = normal((80, 96), dtype), np.asarray(normal((96, 48), dtype), order=order), poisoned((80, 48))
    run(matmul, a, b, c, BM=64, BN=64, BK=64)
    assert_close(c, product(a, b, run.dot_error(dtype)))
    assert run.ran(run.mma) or (dtype is tj.float32 and run.target in ("sm_86", "sm_89", "sm_120a", "sm_121a"))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("stages", [1, 2, 3])
def test_stage_counts(run, stages):
    a, b, c = normal((200, 320)), normal((320, 136)), poisoned((200, 136))
    run(matmul, a, b, c, BN=128, schedule=tj.Schedule(stages=stages), sms=2)
    assert_close(c, product(a, b))
    assert f"channel a+b: {stages} stage" in run.built.explain()


@pytest.mark.sampled(1)
def test_bias_and_gelu(run):
    x, w, bias, y = normal((200, 136)), normal((136, 328)), normal(328), poisoned((200, 328), tj.bfloat16)
    run(linear, x, w, bias, y, activation=gelu, sms=2)
    assert_close(y, gelu(product(x, w) + bias, np.tanh))
    assert_clean(run.built)


@tj.kernel
def two_layers(x, w1, w2, y, *, BM=128, BH=64, D=128):
    for m in tj.tiles(y.shape[0], BM):
        rows = tj.load(x, (m, 0), (BM, D))
        acc = tj.zeros((BM, D), tj.float32)
        for h in range(0, w1.shape[1], BH):
            hidden = tj.maximum(tj.dot(rows, tj.load(w1, (0, h), (D, BH))), 0)
            acc = tj.dot(hidden.astype(x.dtype), tj.load(w2, (h, 0), (BH, D)), acc)
        tj.store(y, (m, 0), acc)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("hidden", [0, 64, 440])
@pytest.mark.parametrize("schedule", [None, PLAIN], ids=["tuned", "plain"])
def test_second_dot_takes_the_first_ones_result(run, hidden, schedule):
    x, w1, w2, y = normal((300, 120)), normal((120, hidden)), normal((hidden, 128)), poisoned((300, 128))
    run(two_layers, x, w1, w2, y, schedule=schedule, sms=2)
    assert_close(y, np.maximum(product(x, w1), 0).astype(tj.bfloat16) @ w2)
    if hidden and not schedule:
        assert_clean(run.built)
        assert run.mma != "tcgen05.mma" or run.ran("tcgen05.st")


@tj.kernel
def gated(x, gate, up, y, *, BM=128, BN=128, BK=64):
    for m, n in tj.tiles(y.shape, (BM, BN)):
        g = u = tj.zeros((BM, BN), tj.float32)
        for k in range(0, x.shape[1], BK):
            rows = tj.load(x, (m, k), (BM, BK))
            g = tj.dot(rows, tj.load(gate, (k, n), (BK, BN)), g)
            u = tj.dot(rows, tj.load(up, (k, n), (BK, BN)), u)
        tj.store(y, (m, n), g * tj.sigmoid(g) * u)


def test_two_accumulators_share_an_operand(run):
    x, gate, up, y = normal((200, 200)), normal((200, 136)), normal((200, 136), seed=1), poisoned((200, 136))
    run(gated, x, gate, up, y, sms=2)
    g = product(x, gate)
    assert_close(y, g / (1 + np.exp(-g)) * product(x, up))
    assert_clean(run.built)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("cluster", [(2, 1), (1, 2), (4, 1), (2, 2)])
def test_multicast_with_odd_tile_counts(run, cluster):
    a, w, c = normal((5 * 128 - 8, 136)), normal((3 * 128, 136)), poisoned((5 * 128 - 8, 3 * 128))
    run(matmul, a, w.T, c, BN=128, schedule=tj.Schedule(cluster=cluster))
    assert_close(c, product(a, w.T))
    paired = run.target != "sm_90a" and cluster == (2, 1)
    assert run.ran("cp.async.bulk.tensor", "cta_group::2" if paired else "multicast::cluster")
    assert_clean(run.built)


@pytest.mark.parametrize("cluster", [None, (2, 1)])
def test_split_k(run, cluster):
    a, b, c = normal((300, 600)), normal((600, 72)), np.zeros((300, 72), np.float32)
    run(split_k_matmul, a, b, c, SPLIT=256, schedule=tj.Schedule(cluster=cluster))
    assert_close(c, product(a, b))
    assert run.ran("cp.reduce.async.bulk.tensor", "add")


def test_each_target_uses_its_own_tensor_cores(run):
    a, w, c = normal((256, 128)), normal((256, 128), seed=1), poisoned((256, 256))
    run(matmul, a, w.T, c)
    assert_close(c, product(a, w.T))
    assert [kind for kind in ("mma.sync", "wgmma.mma_async", "tcgen05.mma") if run.ran(kind)] == [run.mma]
    assert run.mma != "tcgen05.mma" or (run.ran("tcgen05.mma", "cta_group::2") and run.ran("tcgen05.ld"))


@pytest.mark.parametrize("target", ["sm_103", "sm_120"])
def test_other_blackwell_targets(target):
    from harness import Runner

    a, b, c = normal((72, 80)), normal((80, 72)), poisoned((72, 72))
    Runner(target + "a")(matmul, a, b, c, BM=64, BN=64, BK=32)
    assert_close(c, product(a, b))


@pytest.mark.parametrize(("cluster", "rows"), [(None, 5), (None, 1), ((2, 1), 4)])
def test_pingpong(hopper, cluster, rows):
    x, w, bias = normal((rows * 128 - 8, 200)), normal((200, 264)), normal(264)
    y = poisoned((len(x), 264), tj.bfloat16)
    hopper(linear, x, w, bias, y, BN=128, schedule=tj.Schedule(pingpong=True, cluster=cluster), sms=2)
    assert_close(y, product(x, w) + bias)
    assert "ping-pong" in hopper.built.explain() and hopper.ran("bar.arrive")
    assert_clean(hopper.built)


@pytest.mark.parametrize("count", [2, 3])
def test_accumulators_that_change_places(run, count):
    @tj.kernel
    def alternate(a, b, c):
        sums = [tj.zeros((64, 64)) for _ in tj.unroll(count)]
        for k in range(0, a.shape[1], 32):
            sums = [tj.dot(tj.load(a, (0, k), (64, 32)), tj.load(b, (k, 0), (32, 64)), sums[-1]), *sums[:-1]]
        for position, total in enumerate(sums):
            tj.store(c[position], (0, 0), total)

    a, b = np.random.default_rng(0).integers(-2, 3, (2, 64, 160)).astype(np.float16)
    c = poisoned((count, 64, 64))
    run(alternate, a, b.T, c)
    steps = [a[:, k : k + 32].astype(np.float32) @ b.T[k : k + 32] for k in range(128, -1, -32)]
    np.testing.assert_array_equal(c, [sum(steps[position::count]) for position in range(count)])
