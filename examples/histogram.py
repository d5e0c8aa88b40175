"""A histogram of floats over equal bins.

`tj.bincount` counts a tile in shared memory, and one reducing store adds those counts to the total.
"""

import math

import numpy as np

import tmajit as tj


@tj.kernel
def histogram(x, counts, low, high, *, BLOCK=8192):
    """Adds to `counts`. The range is `low <= x < high`, and NaN is outside it."""
    bins = tj.static(counts.shape[0])
    for i in tj.tiles(x.shape[0], BLOCK):
        values = tj.load(x, i, BLOCK, fill=math.nan).astype(tj.float32)
        index = tj.minimum(((values - low) * (bins / (high - low))).astype(tj.int32), bins - 1)
        inside = (low <= values) & (values < high)
        tj.store(counts, 0, tj.bincount(tj.where(inside, index, -1), bins), reduce="add")


if __name__ == "__main__":
    x, counts = np.random.default_rng(0).standard_normal(10000, np.float32), np.zeros(16, np.int32)
    histogram(x, counts, -2.0, 2.0)
    np.testing.assert_array_equal(counts, np.histogram(x, 16, (-2, 2))[0])
    print(histogram.compile(x, counts, -2.0, 2.0).explain())
