"""The gradients of causal attention, in one pass over the scores.

An iteration owns a tile of keys, so their gradients stay in accumulators. Many iterations add to a query's gradient,
which takes a reducing store. The weights are computed again from each row's log-sum-exp, which the forward pass saved.
"""

import numpy as np

import tmajit as tj


@tj.kernel
def mean_gradients(out, d_out, means, *, ROWS=64):
    """For each query, the mean of its weights' gradients under those weights. That equals out . d_out."""
    tile = ROWS, tj.static(out.shape[2])
    for head, row in tj.tiles(means.shape, (1, ROWS)):
        outputs, gradients = (tj.load(part[head], (row, 0), tile).astype(tj.float32) for part in (out, d_out))
        tj.store(means[head], row, (outputs * gradients).sum(1))


@tj.kernel
def attention_backward(q, k, v, d_out, log_sums, means, dq, dk, dv, *, QUERIES=64, KEYS=128):
    """On [heads, length, dim]; log_sums and means are [heads, length]. dq is float32, and starts as zeros."""
    length, dim = q.shape[1], tj.static(q.shape[2])
    scale = dim**-0.5
    for head, j in tj.tiles(k.shape[:2], (1, KEYS)):
        keys, values = (tj.load(part[head], (j, 0), (KEYS, dim)) for part in (k, v))
        d_keys = d_values = tj.zeros((KEYS, dim), tj.float32)
        for i in range(j, length, QUERIES):
            queries, gradients = (tj.load(part[head], (i, 0), (QUERIES, dim)) for part in (q, d_out))
            log_sum, mean = (tj.load(part[head], i, QUERIES)[:, None] for part in (log_sums, means))
            visible = i + tj.arange(QUERIES)[:, None] >= j + tj.arange(KEYS)
            weights = tj.where(visible, tj.exp(queries @ keys.T * scale - log_sum), 0)
            d_values += weights.astype(v.dtype).T @ gradients
            d_scores = (weights * (gradients @ values.T - mean)).astype(q.dtype)
            tj.store(dq[head], (i, 0), d_scores @ keys * scale, reduce="add")
            d_keys += d_scores.T @ queries
        tj.store(dk[head], (j, 0), d_keys * scale)
        tj.store(dv[head], (j, 0), d_values)


if __name__ == "__main__":
    inputs = np.random.default_rng(0).standard_normal((4, 1, 150, 64)).astype(np.float16)
    q, k, v, d_out = inputs.astype(np.float32)
    scores = np.where(np.tri(150), q @ k.mT / 8, -np.inf)
    log_sums = np.logaddexp.reduce(scores, axis=2)
    weights = np.exp(scores - log_sums[..., None])
    means, gradients = np.empty_like(log_sums), np.zeros((3, *q.shape), np.float32)
    mean_gradients(weights @ v, d_out, means)
    attention_backward(*inputs, log_sums, means, *gradients)
    d_weights = d_out @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(2, keepdims=True)) / 8
    np.testing.assert_allclose(gradients, [d_scores @ k, d_scores.mT @ q, weights.mT @ d_out], atol=5e-3)
    print(attention_backward.compile(*inputs, log_sums, means, *gradients).explain())
