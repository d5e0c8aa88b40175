"""Two scans that work a chunk at a time and carry what came before: a running sum, and linear attention.

Rows and heads are independent, so they belong to `tj.tiles`. Chunks depend on each other, so they are a plain `for`,
and whatever it assigns is carried: a scalar in the first kernel, and a whole matrix in the second.
"""

import numpy as np

import tmajit as tj


@tj.kernel
def running_sum(x, y, *, CHUNK=4096):
    """Along each row, in float32."""
    for row in tj.tiles(x.shape[0], 1):
        before = 0.0
        for i in range(0, x.shape[1], CHUNK):
            chunk = tj.load(x[row], i, CHUNK).astype(tj.float32)
            tj.store(y[row], i, before + chunk.cumsum())
            before += chunk.sum()


@tj.kernel
def linear_attention(q, k, v, out, *, CHUNK=64):
    """out[t] = q[t] @ (the sum of outer(k[s], v[s]) over s <= t), on [heads, length, dim]."""
    dim = tj.static(q.shape[2])
    for head in tj.tiles(q.shape[0], 1):
        state = tj.zeros((dim, dim), tj.float32)
        for t in range(0, q.shape[1], CHUNK):
            queries, keys, values = (tj.load(part[head], (t, 0), (CHUNK, dim)) for part in (q, k, v))
            causal = tj.arange(CHUNK)[:, None] >= tj.arange(CHUNK)
            scores = tj.where(causal, tj.dot(queries, keys.T), 0).astype(v.dtype)
            tj.store(out[head], (t, 0), tj.dot(scores, values, tj.dot(queries, state.astype(q.dtype))))
            state = tj.dot(keys.T, values, state)


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((2, 10000), np.float32)
    y = np.empty_like(x)
    running_sum(x, y)
    np.testing.assert_allclose(y, x.cumsum(1, np.float64), atol=1e-3)
    print(running_sum.compile(x, y).explain())
