"""A histogram of floats over equal bins.

`tj.put` with `reduce="add"` counts each value with one atomic add, and skips an index outside the tensor, which takes
care of values outside the range. Atomics on one address queue up, so the iterations spread their counts over several
copies of the histogram, which are summed at the end.
"""

import math

import numpy as np

import tmajit as tj


@tj.kernel
def histogram(x, counts, low, high, *, BLOCK=2048):
    """Adds to counts: [copies, bins]. The range is `low <= x < high`, and NaN is outside it."""
    copies, bins = counts.shape
    for i in tj.tiles(x.shape[0], BLOCK):
        values = tj.load(x, i, BLOCK, fill=math.nan).astype(tj.float32)
        index = tj.minimum(((values - low) * (bins / (high - low))).astype(tj.int32), bins - 1)
        inside = (low <= values) & (values < high)
        tj.put(counts[i // BLOCK % copies], tj.where(inside, index, -1), 1, reduce="add")


if __name__ == "__main__":
    x, counts = np.random.default_rng(0).standard_normal(10000, np.float32), np.zeros((2, 16), np.int32)
    histogram(x, counts, -2.0, 2.0)
    np.testing.assert_array_equal(counts.sum(0), np.histogram(x, 16, (-2, 2))[0])
    print(histogram.compile(x, counts, -2.0, 2.0).explain())
