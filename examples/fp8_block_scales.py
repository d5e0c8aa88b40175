"""A float8 matrix product with block scales, as DeepSeek-V3 trains with, and the kernel that quantises its input.

Each 128 activations of a row share a scale, and so does each 128x128 block of weights. A step's product comes from the
tensor cores without an accumulator, and is scaled and added in float32. That also keeps their coarse float8 sums short.
"""

import numpy as np

import tmajit as tj

BLOCK = 128
LARGEST = 448  # of float8_e4m3fn


@tj.kernel
def quantize(x, x8, scales, *, ROWS=32):
    """scales: [K / BLOCK, M], so that the product reads those of a step side by side."""
    for m, k in tj.tiles(x.shape, (ROWS, BLOCK)):
        values = tj.load(x, (m, k), (ROWS, BLOCK)).astype(tj.float32)
        scale = tj.maximum(tj.abs(values).max(1), 1e-12) / LARGEST
        tj.store(x8, (m, k), values / scale[:, None])
        tj.store(scales[k // BLOCK], m, scale)


@tj.kernel
def scaled_matmul(x8, x_scales, w8, w_scales, y, *, BM=128):
    """y = x @ w.T. w8: [N, K]; w_scales: [N / BLOCK, K / BLOCK].

    On Hopper, BM=192 is a little faster: two warpgroups then scale their products while a third multiplies.
    """
    for m, n in tj.tiles(y.shape, (BM, BLOCK)):
        acc = tj.zeros((BM, BLOCK), tj.float32)
        for k in range(0, x8.shape[1], BLOCK):
            product = tj.load(x8, (m, k), (BM, BLOCK)) @ tj.load(w8, (n, k), (BLOCK, BLOCK)).T
            acc += product * tj.load(x_scales[k // BLOCK], m, BM)[:, None] * w_scales[n // BLOCK, k // BLOCK]
        tj.store(y, (m, n), acc)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, w8 = rng.standard_normal((96, 256), np.float32), rng.standard_normal((128, 256)).astype(tj.float8_e4m3fn)
    x8, x_scales, y = np.empty(x.shape, tj.float8_e4m3fn), np.empty((2, 96), np.float32), np.empty((96, 128), x.dtype)
    w_scales = np.array([[0.5, 2]], np.float32)
    quantize(x, x8, x_scales)
    scaled_matmul(x8, x_scales, w8, w_scales, y)
    rounded, w = x8.astype(np.float32) * x_scales.T.repeat(BLOCK, 1), w8.astype(np.float32) * w_scales.repeat(BLOCK, 1)
    np.testing.assert_allclose(rounded, x, rtol=2**-4, atol=1e-5)  # float8_e4m3fn has three bits of mantissa
    np.testing.assert_array_less(abs(y - rounded @ w.T), 1e-5 * abs(rounded) @ abs(w.T))
    print(scaled_matmul.compile(x8, x_scales, w8, w_scales, y).explain())
