"""Which of attention's weights are dropped.

The forward pass holds a tile by queries and the backward pass by keys, so a thread could share a Philox block among
only four weights in both. Instead each head, query and key draws one odd word, and a weight takes the product of its
three. That is uniform, any two such products are independent, and it costs one multiplication a weight.
"""

from typing import NamedTuple

import tmajit as tj
from tmajit.ops._arguments import LibraryKernel

_HEADS, _QUERIES, _KEYS = range(3)
_BLOCK = 256


@LibraryKernel
def draw_words(seed: tj.Tensor | tj.Scalar, count: tj.Scalar) -> tj.Tensor:
    words = tj.allocate((3, tj.cdiv(count, _BLOCK) * _BLOCK), tj.uint32)
    for first in tj.tiles(count, _BLOCK):
        key = seed[(0,) * seed.ndim] if isinstance(seed, tj.Tensor) else seed
        drawn = tj.random.words(key, first + tj.arange(_BLOCK))
        for row in (_HEADS, _QUERIES, _KEYS):
            tj.store(words[row], first, drawn[row] | 1)
    return words


def words_for(
    q: tj.Tensor, k: tj.Tensor, offsets: tj.Tensor | None, seed: tj.Tensor | tj.Scalar | None
) -> tj.Tensor | None:
    if seed is None:
        return None
    sequences = q.shape[0] if offsets is None else offsets.shape[0] - 1
    count = tj.maximum(sequences * q.shape[1], tj.maximum(q.shape[2], k.shape[2]))
    return draw_words(seed, count, schedule=tj.Schedule())


class Dropout(NamedTuple):
    """For one head of one sequence. `head` counts through all the sequences' heads."""

    words: tj.Tensor
    rate: tj.Scalar
    head: tj.Scalar

    @property
    def gain(self) -> tj.Scalar:
        """Of the weights that are kept."""
        return 1 / (1 - self.rate)

    def of_head(self) -> tj.Scalar:
        return self.words[_HEADS, self.head]

    def of_queries(self, first: tj.Index, count: int) -> tj.Tile:
        return tj.load(self.words[_QUERIES], first, count)[:, None]

    def of_keys(self, first: tj.Index, count: int) -> tj.Tile:
        return tj.load(self.words[_KEYS], first, count)[None, :]

    def keeps(self, products: tj.Tile) -> tj.Tile:
        return products >= (self.rate * 2.0**32).astype(tj.uint32)
