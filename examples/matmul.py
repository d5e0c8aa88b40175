"""A matrix product, alone and with a fused bias and GELU.

The program says nothing of grids, descriptors, masks or barriers. `matmul.compile(a, b, c).explain()` shows what the
compiler makes of it: a persistent kernel in which one warp feeds a ring by TMA and two warpgroups multiply.
"""

import math

import numpy as np

import tmajit as tj


@tj.kernel
def matmul(a, b, c, *, BM=128, BN=256, BK=64):
    for m, n in tj.tiles(c.shape, (BM, BN)):
        acc = tj.zeros((BM, BN), tj.float32)
        for k in range(0, a.shape[1], BK):
            acc = tj.dot(tj.load(a, (m, k), (BM, BK)), tj.load(b, (k, n), (BK, BN)), acc)
        tj.store(c, (m, n), acc)


def gelu(x, tanh=tj.tanh):
    """GPT-2's form. A plain function is traced inline."""
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


@tj.kernel
def linear(x, w, bias, y, *, activation=None, BM=128, BN=256, BK=64):
    for m, n in tj.tiles(y.shape, (BM, BN)):
        acc = tj.zeros((BM, BN), tj.float32)
        for k in range(0, x.shape[1], BK):
            acc = tj.dot(tj.load(x, (m, k), (BM, BK)), tj.load(w, (k, n), (BK, BN)), acc)
        acc += tj.load(bias, n, BN)
        tj.store(y, (m, n), activation(acc) if activation else acc)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((300, 200)).astype(tj.bfloat16), rng.standard_normal((200, 520)).astype(tj.bfloat16)
    c = np.empty((300, 520), np.float32)
    matmul(a, b, c)
    np.testing.assert_allclose(c, a.astype(np.float32) @ b.astype(np.float32), atol=1e-3)
    print(matmul.compile(a, b, c).explain())
