"""A matrix product with NF4 weights: each is a 4-bit code for one of 16 levels, times its block's scale.

`tj.take` looks the codes up in a tile of the levels, so they travel packed, by TMA, as in int4_matmul.py. The file is
annotated throughout, and mypy checks it.
"""

from statistics import NormalDist

import numpy as np

import tmajit as tj

BLOCK = 64  # weights that share a scale
WORDS = BLOCK // 8  # the int32s that hold them: weight i is nibble i // WORDS of word i % WORDS


def decoded(words: tj.Tile, levels: tj.Tile, scales: tj.Tile) -> tj.Tile:
    """Words [outputs, blocks * WORDS] and scales [outputs, blocks] as weights [outputs, blocks * BLOCK]."""
    outputs, blocks = scales.shape
    codes = words.reshape(outputs, blocks, 1, WORDS) >> 4 * tj.arange(8)[:, None] & 15
    return (tj.take(levels, codes) * scales[:, :, None, None]).reshape(outputs, -1)


@tj.kernel
def nf4_matmul(
    x: tj.Tensor,
    packed: tj.Tensor,
    scales: tj.Tensor,
    levels: tj.Tensor,
    y: tj.Tensor,
    *,
    TOKENS: int = 16,
    OUTPUTS: int = 128,
    BLOCKS: int = 4,
) -> None:
    """y = x @ w.T, where `pack(w, levels)` gave `packed` and `scales`."""
    tj.require(x.shape[1] == scales.shape[0] * BLOCK, "x and the weights must agree on K")
    table = tj.load(levels, 0, 16)
    for m, n in tj.tiles(y.shape, (TOKENS, OUTPUTS)):
        acc = tj.zeros((OUTPUTS, TOKENS), tj.float32)
        for block in range(0, scales.shape[0], BLOCKS):
            words = tj.load(packed, (n, block * WORDS), (OUTPUTS, BLOCKS * WORDS))
            weights = decoded(words, table, tj.load(scales, (block, n), (BLOCKS, OUTPUTS)).T).astype(x.dtype)
            acc = tj.dot(weights, tj.load(x, (m, block * BLOCK), (TOKENS, BLOCKS * BLOCK)).T, acc)
        tj.store(y.T, (n, m), acc)


def normal_levels() -> np.ndarray:
    """Quantiles of the normal distribution, scaled to [-1, 1]: seven below 0, and eight above."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    shares = [*np.linspace(1 - outermost, 0.5, 8), *np.linspace(0.5, outermost, 9)[1:]]
    quantiles = np.array([NormalDist().inv_cdf(share) for share in shares])
    return (quantiles / quantiles[-1]).astype(np.float32)


def pack(w: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """[N, K] to int32 [N, K / 8] and float32 scales [K / BLOCK, N]. Also gives the weights that these stand for."""
    blocks = w.reshape(len(w), -1, 8, WORDS)
    scales = np.maximum(np.abs(blocks).max((2, 3), keepdims=True), 1e-12).astype(np.float32)
    codes = np.searchsorted((levels[:-1] + levels[1:]) / 2, blocks / scales).astype(np.int32)
    packed = np.bitwise_or.reduce(codes << np.arange(0, 32, 4, dtype=np.int32)[:, None], axis=2)
    return packed.reshape(len(w), -1), scales[:, :, 0, 0].T.copy(), (levels[codes] * scales).reshape(w.shape)


if __name__ == "__main__":
    rng, levels = np.random.default_rng(0), normal_levels()
    x, y = rng.standard_normal((10, 512)).astype(np.float16), np.empty((10, 200), np.float32)
    packed, scales, w = pack(rng.standard_normal((200, 512)), levels)
    nf4_matmul(x, packed, scales, levels, y)
    np.testing.assert_allclose(y, x.astype(np.float32) @ w.astype(np.float16).T, atol=1e-3)
    print(nf4_matmul.compile(x, packed, scales, levels, y).explain())
