"""Linear attention whose state fades, at a rate that each token chooses for each row of the state.

Token by token, state = exp(g)[:, None] * state + outer(k, v), and out = q @ state. Within a chunk, the fading between
two tokens is a quotient of running products. Queries take its numerator and keys its denominator, which leaves dots.
"""

import numpy as np

import tmajit as tj


@tj.kernel
def gated_linear_attention(q, k, v, g, out, *, CHUNK=64):
    """On [heads, length, dim]. The exp of minus a chunk's sum of g, times a key, must fit the type of k."""
    dim = tj.static(q.shape[2])
    causal = tj.arange(CHUNK)[:, None] >= tj.arange(CHUNK)
    for head in tj.tiles(q.shape[0], 1):
        state = tj.zeros((dim, dim), tj.float32)
        for t in range(0, q.shape[1], CHUNK):
            queries, keys, values, gates = (tj.load(part[head], (t, 0), (CHUNK, dim)) for part in (q, k, v, g))
            faded = gates.cumsum(0)
            queries, keys = (queries * tj.exp(faded)).astype(q.dtype), (keys * tj.exp(-faded)).astype(k.dtype)
            scores = tj.where(causal, queries @ keys.T, 0).astype(v.dtype)
            tj.store(out[head], (t, 0), queries @ state.astype(q.dtype) + scores @ values)
            state = (state + keys.T @ values) * tj.exp(faded[CHUNK - 1])[:, None]


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 1, 150, 64)).astype(np.float16) / 4
    g, out = -rng.random(q.shape, np.float32) / 8, np.empty(q.shape, np.float32)
    gated_linear_attention(q, k, v, g, out)
    state = np.zeros((64, 64))
    for t in range(150):
        state = np.exp(g[0, t])[:, None] * state + np.outer(k[0, t], v[0, t])
        np.testing.assert_allclose(out[0, t], q[0, t] @ state, atol=2e-3)
    print(gated_linear_attention.compile(q, k, v, g, out).explain())
