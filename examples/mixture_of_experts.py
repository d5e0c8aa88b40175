"""The two matrix products of a mixture-of-experts layer.

The router sorts the (token, expert) pairs by expert, and leaves where each expert's rows start in `offsets`, on the
device. `tj.ragged(offsets)` then covers each expert's rows with tiles of their own: nothing is padded, and the host
never learns the counts. The first product gathers its tokens as it loads them, and the second scatters its results.
"""

import numpy as np

import tmajit as tj


@tj.kernel
def to_experts(x, tokens, offsets, w, hidden, *, BM=128, BN=256, BK=64):
    """hidden[i] = x[tokens[i]] @ w[the expert of row i]."""
    for (expert, m), n in tj.tiles((tj.ragged(offsets), hidden.shape[1]), (BM, BN)):
        first, end = offsets[expert], offsets[expert + 1]
        rows = tj.load(tokens[first:end], m, BM, fill=-1)
        acc = tj.zeros((BM, BN), tj.float32)
        for k in range(0, x.shape[1], BK):
            acc = tj.dot(tj.gather(x, rows, k, BK), tj.load(w[expert], (k, n), (BK, BN)), acc)
        tj.store(hidden[first:end], (m, n), acc)


@tj.kernel
def from_experts(hidden, tokens, gates, offsets, w, y, *, BM=128, BN=256, BK=64):
    """y[tokens[i]] += gates[i] * hidden[i] @ w[the expert of row i]."""
    for (expert, m), n in tj.tiles((tj.ragged(offsets), y.shape[1]), (BM, BN)):
        first, end = offsets[expert] + m, offsets[expert + 1]
        acc = tj.zeros((BM, BN), tj.float32)
        for k in range(0, hidden.shape[1], BK):
            # Reading on into the next expert's rows keeps every tile on TMA. The scatter drops their products.
            acc = tj.dot(tj.load(hidden, (first, k), (BM, BK)), tj.load(w[expert], (k, n), (BK, BN)), acc)
        rows = tj.load(tokens[:end], first, BM, fill=-1)
        tj.scatter(y, rows, n, acc * tj.load(gates, first, BM)[:, None], reduce="add")


def route(choices, experts):
    """From each token's experts: the order that sorts the pairs by expert, their tokens, and the offsets."""
    order = np.argsort(choices, axis=None, kind="stable")
    offsets = np.searchsorted(choices.ravel()[order], np.arange(experts + 1))
    return order, (order // choices.shape[1]).astype(np.int32), offsets.astype(np.int32)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((90, 64)).astype(np.float16), rng.standard_normal((3, 64, 256)).astype(np.float16)
    choices, hidden = rng.integers(0, 3, (90, 2)), np.empty((180, 256), np.float32)
    order, tokens, offsets = route(choices, 3)
    to_experts(x, tokens, offsets, w, hidden)
    expected = np.einsum("ik,ikn->in", x[tokens], w[choices.ravel()[order]], dtype=np.float32)
    np.testing.assert_allclose(hidden, expected, atol=1e-3)
    print(to_experts.compile(x, tokens, offsets, w, hidden).explain())
