"""Split-K: when a product has too few output tiles to fill the GPU, K becomes a third axis of `tiles`.

Iterations may share output elements because they all reduce into them with one op. Each store becomes a TMA
reduction, which adds in the L2 cache. `c` must start at zero.
"""

import numpy as np

import tmajit as tj


@tj.kernel
def split_k_matmul(a, b, c, *, SPLIT=1024, BM=128, BN=128, BK=64):
    for first, m, n in tj.tiles((a.shape[1], *c.shape), (SPLIT, BM, BN)):
        acc = tj.zeros((BM, BN), tj.float32)
        for k in range(first, min(first + SPLIT, a.shape[1]), BK):
            acc = tj.dot(tj.load(a, (m, k), (BM, BK)), tj.load(b, (k, n), (BK, BN)), acc)
        tj.store(c, (m, n), acc, reduce="add")


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(tj.bfloat16) for shape in ((128, 1000), (1000, 128)))
    c = np.zeros((128, 128), np.float32)
    split_k_matmul(a, b, c, SPLIT=256)
    np.testing.assert_allclose(c, a.astype(np.float32) @ b.astype(np.float32), atol=1e-3)
    print(split_k_matmul.compile(a, b, c, SPLIT=256).explain())
