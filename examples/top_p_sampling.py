"""Top-p sampling: draws each row's next token from the fewest likeliest tokens whose probability reaches p.

A vocabulary does not fit a tile, so `tj.topk` merges each chunk of it into the best so far. A draw depends on the seed
and the row's number alone.
"""

import math

import numpy as np

import tmajit as tj

LOWEST_PEAK = -1e30  # so that a chunk of masked logits gives exp(-inf), and not NaN


@tj.kernel
def sample(logits, tokens, seed, p, temperature, *, K=256, TILE=4096):
    """Takes at most the `K` likeliest tokens into account, as top-k does. Their probabilities are of the whole row."""
    tj.require(tokens.shape[0] == logits.shape[0], "there must be one token for each row")
    for row in tj.tiles(logits.shape[0], 1):
        best, names = tj.full(K, -math.inf, tj.float32), tj.zeros(K, tj.int32)
        peak, total = LOWEST_PEAK, 0.0
        for first in range(0, logits.shape[1], TILE - K):
            chunk = tj.load(logits[row], first, TILE - K, fill=-math.inf).astype(tj.float32) / temperature
            best, at = tj.topk(tj.concatenate([best, chunk]), K)
            names = tj.take(names, at, fill=first + at - K)
            higher = tj.maximum(peak, best[0])
            peak, total = higher, total * tj.exp(peak - higher) + tj.exp(chunk - higher).sum()
        cumulative = (tj.exp(best - peak) / total).cumsum()
        nucleus = tj.where(cumulative >= p, cumulative, cumulative[K - 1]).min()
        drawn = tj.random.uniform(seed, row) * nucleus
        tokens[row] = tj.take(names, (cumulative > drawn).argmax())


if __name__ == "__main__":
    logits, tokens = np.full((16, 1000), -9, np.float32), np.empty(16, np.int32)
    logits[:, [7, 500, 999]] = np.log([0.5, 0.3, 0.1])
    sample(logits, tokens, 1, 0.7, 1.0, K=16, TILE=512)
    assert set(tokens) == {7, 500}
    print(sample.compile(logits, tokens, 1, 0.7, 1.0, K=16, TILE=512).explain())
