"""A step of decoding with multi-head latent attention, as in DeepSeek-V2.

All heads read one cache, so they are the rows of the dots. A token's entry is a latent vector and then a few rotary
numbers. The whole entry is its key and the latent part is its value, so one tile in shared memory serves two dots.
"""

import math

import numpy as np

import tmajit as tj


@tj.kernel
def latent_decoding(q, cache, lengths, out, scale, *, HEADS=64, TOKENS=64):
    """q: [sequences, heads, width]; cache: [sequences, longest, width]; out: [sequences, heads, latent].

    Each length is at least 1.
    """
    width, latent = tj.static(q.shape[2]), tj.static(out.shape[2])
    for sequence, head in tj.tiles(q.shape[:2], (1, HEADS)):
        queries, length = tj.load(q[sequence], (head, 0), (HEADS, width)), lengths[sequence]
        peak, total, mixed = tj.full((HEADS, 1), -math.inf), tj.zeros((HEADS, 1)), tj.zeros((HEADS, latent))
        for t in range(0, length, TOKENS):
            entries = tj.load(cache[sequence, :length], (t, 0), (TOKENS, width))
            scores = tj.where(t + tj.arange(TOKENS) < length, queries @ entries.T * scale, -math.inf)
            last_peak, peak = peak, tj.maximum(peak, scores.max(1, keepdims=True))
            weights, shrink = tj.exp(scores - peak), tj.exp(last_peak - peak)
            total = total * shrink + weights.sum(1, keepdims=True)
            mixed = mixed * shrink + weights.astype(cache.dtype) @ entries[:, :latent]
        tj.store(out[sequence], (head, 0), mixed / total)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    q, cache = (rng.standard_normal((2, rows, 192)).astype(np.float16) for rows in (16, 100))
    lengths, out = np.array([100, 7], np.int32), np.empty((2, 16, 128), np.float32)
    latent_decoding(q, cache, lengths, out, 0.1)
    weights = np.exp(0.1 * q.astype(np.float32) @ cache.mT) * (np.arange(100) < lengths[:, None, None])
    np.testing.assert_allclose(out, weights @ cache[..., :128] / weights.sum(2, keepdims=True), atol=5e-3)
    print(latent_decoding.compile(q, cache, lengths, out, 0.1).explain())
