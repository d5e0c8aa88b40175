"""Cross-entropy over GPT-2's vocabulary of 50,257 words, and its gradient.

A row is too long for one tile, so the log-sum-exp runs over it in chunks. `fill=-inf` makes the last chunk's overhang
count for nothing. Indexing outside a tensor reads 0 and never faults, so an ignored label needs no guard of its own.

Rows of an odd length start off 16 bytes, so they are read element by element. Pad them to 50,304 and pass the view
`logits[:, :50257]`, and the same kernel reads 16 bytes at a time.
"""

import math

import numpy as np

import tmajit as tj

LOWEST = -1e30  # a finite start, so that a chunk of masked logits gives no NaN


@tj.kernel
def cross_entropy(logits, labels, losses, normalizers, *, BLOCK=4096):
    """A row with a negative label has no loss. Keeps each row's log-sum-exp for the gradient."""
    for row in tj.tiles(logits.shape[0], 1):
        top, total = LOWEST, 0.0
        for word in range(0, logits.shape[1], BLOCK):
            scores = tj.load(logits[row], word, BLOCK, fill=-math.inf).astype(tj.float32)
            new_top = tj.maximum(top, scores.max())
            top, total = new_top, total * tj.exp(top - new_top) + tj.exp(scores - new_top).sum()
        label, normalizer = labels[row], top + tj.log(total)
        normalizers[row] = normalizer
        losses[row] = tj.where(label < 0, 0, normalizer - logits[row, label])


@tj.kernel
def cross_entropy_backward(logits, labels, normalizers, dlosses, dlogits, *, BLOCK=4096):
    """`dlogits` may be `logits` itself."""
    for row, word in tj.tiles(logits.shape, (1, BLOCK)):
        label = labels[row]
        probabilities = tj.exp(tj.load(logits[row], word, BLOCK) - normalizers[row])
        is_label = word + tj.arange(BLOCK) == label
        tj.store(dlogits[row], word, (probabilities - is_label) * tj.where(label < 0, 0, dlosses[row]))


if __name__ == "__main__":
    logits = np.random.default_rng(0).standard_normal((2, 50257), np.float32)
    labels, (losses, normalizers) = np.array([50256, 13]), np.empty((2, 2), np.float32)
    cross_entropy(logits, labels, losses, normalizers)
    np.testing.assert_allclose(losses, np.log(np.exp(logits).sum(1)) - logits[[0, 1], labels], rtol=1e-5)
    print(cross_entropy.compile(logits, labels, losses, normalizers).explain())
