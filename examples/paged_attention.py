"""One step of decoding, against a cache of keys and values that a block table scatters over pages.

A page's number is read from memory and then used as an index, like any other scalar. Since the kernel never writes the
table, the producer warp reads it for itself and fetches pages by TMA, ahead of the arithmetic. The query heads that
share a key head make up the rows of one dot.
"""

import math

import numpy as np

import tmajit as tj


@tj.kernel
def paged_attention(q, key_pages, value_pages, block_table, lengths, out):
    """q, out: [sequences, key heads, queries per key head, dim]; pages: [pages, key heads, tokens, dim].

    What a last page holds beyond the sequence's end changes nothing, even if it is NaN.
    """
    group, dim = tj.static(q.shape[2:])
    page_size = tj.static(key_pages.shape[2])
    for sequence, head in tj.tiles(q.shape[:2], (1, 1)):
        queries, length = tj.load(q[sequence, head], (0, 0), (group, dim)), lengths[sequence]
        top, total, acc = tj.full((group, 1), -math.inf), tj.zeros((group, 1)), tj.zeros((group, dim))
        for block in range(tj.cdiv(length, page_size)):
            page, used = block_table[sequence, block], length - block * page_size
            keys = tj.load(key_pages[page, head], (0, 0), (page_size, dim))
            scores = tj.dot(queries, keys.T) * dim**-0.5
            scores = tj.where(tj.arange(page_size) < used, scores, -math.inf)
            new_top = tj.maximum(top, scores.max(1, keepdims=True))
            weights, decay = tj.exp(scores - new_top), tj.exp(top - new_top)
            top, total = new_top, total * decay + weights.sum(1, keepdims=True)
            values = tj.load(value_pages[page, head, :used], (0, 0), (page_size, dim))  # 0 * NaN would be NaN
            acc = tj.dot(weights.astype(values.dtype), values, acc * decay)
        tj.store(out[sequence, head], (0, 0), acc * tj.where(total == 0, 0, 1 / total))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    q = rng.standard_normal((1, 1, 4, 64)).astype(np.float16)
    key_pages, value_pages = rng.standard_normal((2, 5, 1, 64, 64)).astype(np.float16)
    block_table, lengths, out = np.array([[3, 0]], np.int32), np.array([100], np.int32), np.empty(q.shape, np.float32)
    paged_attention(q, key_pages, value_pages, block_table, lengths, out)
    keys, values = (pages[[3, 0]].reshape(-1, 64)[:100].astype(np.float32) for pages in (key_pages, value_pages))
    weights = np.exp(q @ keys.T / 8)
    np.testing.assert_allclose(out, weights @ values / weights.sum(3, keepdims=True), atol=1e-3)
    print(paged_attention.compile(q, key_pages, value_pages, block_table, lengths, out).explain())
