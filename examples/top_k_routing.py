"""The router of a mixture-of-experts layer. It makes what the products of mixture_of_experts.py take.

`choose` takes the top k straight from the dot's accumulator. `group` sorts the (token, expert) pairs by expert; the
sort is stable, so each expert's tokens stay in order.
"""

import numpy as np

import tmajit as tj


@tj.kernel
def choose(x, w, choices, gates, *, BM=64, BK=64):
    """choices[t] are the k experts with the greatest x[t] @ w, and gates[t] is the softmax of those scores."""
    experts, k = tj.static((w.shape[1], choices.shape[1]))
    for m in tj.tiles(x.shape[0], BM):
        scores = tj.zeros((BM, experts), tj.float32)
        for i in range(0, x.shape[1], BK):
            scores += tj.load(x, (m, i), (BM, BK)) @ tj.load(w, (i, 0), (BK, experts))
        best, chosen = tj.topk(scores, k)
        weights = tj.exp(best - best[:, :1])
        tj.store(choices, (m, 0), chosen)
        tj.store(gates, (m, 0), weights / weights.sum(1, keepdims=True))


@tj.kernel
def group(choices, gates, tokens, sorted_gates, offsets, *, PAIRS=4096):
    """Expert e gets tokens[offsets[e] : offsets[e + 1]]. One SM sorts all the pairs."""
    tj.require(choices.size <= PAIRS, "PAIRS must be at least tokens * k")
    experts = tj.static(offsets.shape[0]) - 1
    chosen = tj.load(choices.reshape(-1), 0, PAIRS, fill=experts).astype(tj.int16)  # short keys sort faster
    order = tj.argsort(chosen)
    tj.store(tokens, 0, order // tj.static(choices.shape[1]))
    tj.store(sorted_gates, 0, tj.take(gates.reshape(-1), order))
    tj.store(offsets, 0, tj.bincount(chosen + 1, experts + 1).cumsum())


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((90, 64)).astype(np.float16), rng.standard_normal((64, 8)).astype(np.float16)
    choices, gates = np.empty((90, 2), np.int32), np.empty((90, 2), np.float32)
    choose(x, w, choices, gates)
    np.testing.assert_array_equal(choices, np.argsort(-x.astype(np.float32) @ w)[:, :2])
    tokens, sorted_gates, offsets = np.empty(180, np.int32), np.empty(180, np.float32), np.empty(9, np.int32)
    group(choices, gates, tokens, sorted_gates, offsets, PAIRS=256)
    np.testing.assert_array_equal(tokens, np.argsort(choices, axis=None, kind="stable") // 2)
    print(choose.compile(x, w, choices, gates).explain())
