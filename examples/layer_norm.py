"""Layer norm, forward and backward.

`tj.static` makes the width a constant, so a tile is exactly one row wide, power of two or not, and no sum needs a mask.
The weight's gradient is a sum over all rows: each iteration sums its own rows in registers, and adds them to the total
with a reducing store. There is no lock and no second kernel.
"""

import numpy as np

import tmajit as tj


@tj.kernel
def layer_norm(x, weight, bias, y, means, scales, eps):
    """Keeps each row's mean and 1 / deviation for the backward pass."""
    width = tj.static(x.shape[1])
    for row in tj.tiles(x.shape[0], 1):
        values = tj.load(x[row], 0, width).astype(tj.float32)
        mean = values.sum() / width
        centred = values - mean
        scale = tj.rsqrt((centred * centred).sum() / width + eps)
        tj.store(y[row], 0, centred * scale * tj.load(weight, 0, width) + tj.load(bias, 0, width))
        means[row], scales[row] = mean, scale


@tj.kernel
def layer_norm_backward(x, weight, means, scales, dy, dx, dweight, dbias, *, ROWS=32):
    """Adds to `dweight` and `dbias`, which should be float32. Wide rows want more threads: `tj.Schedule(warps=8)`."""
    width = tj.static(x.shape[1])
    for first in tj.tiles(x.shape[0], ROWS):
        gains = tj.load(weight, 0, width)
        weight_sum, bias_sum = tj.zeros(width), tj.zeros(width)
        for row in range(first, min(first + ROWS, x.shape[0])):
            normed = (tj.load(x[row], 0, width) - means[row]) * scales[row]
            gradient = tj.load(dy[row], 0, width).astype(tj.float32)
            dnormed = gradient * gains
            correction = (normed * (dnormed * normed).sum() + dnormed.sum()) * (1 / width)
            tj.store(dx[row], 0, (dnormed - correction) * scales[row])
            weight_sum += gradient * normed
            bias_sum += gradient
        tj.store(dweight, 0, weight_sum, reduce="add")
        tj.store(dbias, 0, bias_sum, reduce="add")


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, (weight, bias) = rng.standard_normal((5, 768), np.float32), rng.standard_normal((2, 768), np.float32)
    y, (means, scales) = np.empty_like(x), np.empty((2, 5), np.float32)
    layer_norm(x, weight, bias, y, means, scales, 1e-5)
    normed = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(y, normed * weight + bias, atol=1e-5)
    print(layer_norm.compile(x, weight, bias, y, means, scales, 1e-5).explain())
