"""A language model's last layer and its loss in one kernel, so that the logits never reach memory.

Each tile of logits goes from the accumulator into a running log-sum-exp, as in cross_entropy.py. The label's logit is
picked out with a mask as it passes.
"""

import math

import numpy as np

import tmajit as tj


@tj.kernel
def linear_cross_entropy(x, w, labels, losses, *, TOKENS=128, WORDS=256, DEPTH=64):
    """The cross-entropy of each row of x @ w.T. x: [tokens, width]; w: [vocabulary, width]."""
    vocabulary, width = w.shape
    for token in tj.tiles(x.shape[0], TOKENS):
        label = tj.load(labels, token, TOKENS)[:, None]
        peak, total, picked = tj.full(TOKENS, -math.inf), tj.zeros(TOKENS), tj.zeros(TOKENS)
        for word in range(0, vocabulary, WORDS):
            logits = tj.zeros((TOKENS, WORDS), tj.float32)
            for i in range(0, width, DEPTH):
                logits += tj.load(x, (token, i), (TOKENS, DEPTH)) @ tj.load(w, (word, i), (WORDS, DEPTH)).T
            columns = word + tj.arange(WORDS)
            logits = tj.where(columns < vocabulary, logits, -math.inf)
            picked += tj.where(columns == label, logits, 0).sum(1)
            last_peak, peak = peak, tj.maximum(peak, logits.max(1))
            total = total * tj.exp(last_peak - peak) + tj.exp(logits - peak[:, None]).sum(1)
        tj.store(losses, token, tj.log(total) + peak - picked)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal((rows, 64)).astype(np.float16) for rows in (50, 300))
    labels, losses = rng.integers(300, size=50), np.empty(50, np.float32)
    linear_cross_entropy(x, w, labels, losses)
    logits = x.astype(np.float64) @ w.T
    np.testing.assert_allclose(losses, np.logaddexp.reduce(logits, axis=1) - logits[range(50), labels], atol=1e-4)
    print(linear_cross_entropy.compile(x, w, labels, losses).explain())
