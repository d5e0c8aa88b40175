"""The examples that fuse several dots, against numpy, with their default tiles at the widths of real models."""

import numpy as np
import pytest
from accuracy import assert_close, attention, exact, product
from attention_backward import attention_backward, mean_gradients
from gated_linear_attention import gated_linear_attention
from harness import BY_WARPS, FEW_SPILLS, normal, poisoned, ptxas_log
from latent_decoding import latent_decoding
from linear_cross_entropy import linear_cross_entropy
from two_layer_mlp import two_layer_mlp

import tmajit as tj

pytestmark = pytest.mark.sampled


@pytest.fixture
def run_fused(run):
    def call(kernel, *args, **smaller):
        """`smaller` has the tiles for a target with less shared memory than Hopper."""
        is_smaller = run.target in BY_WARPS
        run(kernel, *args, sms=1, **(smaller if is_smaller else {}))
        assert run.ran(run.mma) and run.ran(run.load_ahead) and "without tensor" not in run.built.explain()
        log = ptxas_log(run.built.ptx, run.target)
        assert "C75" not in log and run.built.resources.spill_bytes <= (FEW_SPILLS if is_smaller else 64), log

    return call


def test_attention_backward(run, run_fused):
    q, k, v, d_out = normal((4, 1, 136, 128))
    scale, visible = 128**-0.5, np.tri(136, dtype=bool)
    scores = product(q, k.mT) * scale + np.where(visible, 0, -np.inf)
    log_sums = np.float32(np.logaddexp.reduce(scores.value, axis=2))
    out, means = attention(q, k, v, scale, visible).value.astype(q.dtype), poisoned((1, 136))
    run(mean_gradients, out, d_out, means)
    assert_close(means, (exact(out) * d_out).sum(2))

    dq, (dk, dv) = np.zeros(q.shape, np.float32), poisoned((2, *q.shape), q.dtype)
    run_fused(attention_backward, q, k, v, d_out, log_sums, means, dq, dk, dv, KEYS=64, QUERIES=32)
    weights = np.exp(scores - log_sums[..., None])
    d_scores = (weights * (product(d_out, v.mT) - means[..., None])).with_rounding_of(q.dtype)
    assert_close(dq, d_scores @ k * scale)
    assert_close(dk, d_scores.rearranged(np.matrix_transpose) @ q * scale)
    assert_close(dv, weights.with_rounding_of(v.dtype).rearranged(np.matrix_transpose) @ d_out)


def test_latent_decoding(run_fused):
    q, cache, out = normal((2, 40, 576)), normal((2, 100, 576)), poisoned((2, 40, 512), tj.bfloat16)
    lengths = np.array([70, 1], np.int32)
    cache[0, 70:] = cache[1, 1:] = np.nan
    run_fused(latent_decoding, q, cache, lengths, out, 0.04, HEADS=32, TOKENS=32)
    for queries, entries, length, result in zip(q, cache, lengths, out, strict=True):
        assert_close(result, attention(queries, entries[:length], entries[:length, :512], 0.04))


def test_gated_linear_attention(run_fused):
    (q, k, v, g), out = normal((4, 1, 150, 128)), poisoned((1, 150, 128))
    g = (-abs(g) / 16).astype(g.dtype)
    run_fused(gated_linear_attention, q, k, v, g, out, CHUNK=32)

    def token_by_token(q, k, v):
        state = np.zeros((128, 128))
        for query, key, value, gate in zip(*np.float64([q[0], k[0], v[0], g[0]]), strict=True):
            state = np.exp(gate)[:, None] * state + np.outer(key, value)
            yield query @ state

    expected, terms = (np.stack(list(token_by_token(*inputs))) for inputs in ((q, k, v), map(abs, (q, k, v))))
    np.testing.assert_array_less(abs(out[0] - expected), 3 * 2**-8 * terms)  # a term is rounded three times
    assert np.linalg.norm(out[0] - expected) < 2**-7 * np.linalg.norm(expected)


def test_linear_cross_entropy(run, run_fused):
    x, w, losses = normal((100, 136)), (normal((300, 136)) / 4).astype(tj.bfloat16), poisoned(100)
    labels = np.random.default_rng(0).integers(300, size=100)
    labels[:4] = 0, 255, 256, 299
    run_fused(linear_cross_entropy, x, w, labels, losses)
    logits = product(x, w.T)
    assert_close(losses, np.log(np.exp(logits).sum(1)) - logits[range(100), labels])
    assert run.target != "sm_100a" or "channel accumulator: 2 stages" in run.built.explain()  # in spite of the mask


def test_two_layer_mlp(run_fused):
    x, down, up, y = normal((100, 136)), normal((256, 136)), normal((200, 256)), poisoned((100, 200), tj.bfloat16)
    run_fused(two_layer_mlp, x, down, up, y, TOKENS=64, INPUTS=32, OUTPUTS=64)
    sums = product(x, down.T)
    assert_close(y, (sums / (1 + np.exp(-sums))).astype(x.dtype) @ up.T)
