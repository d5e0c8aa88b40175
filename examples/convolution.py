"""Convolution as a matrix product, with no im2col buffer.

`tj.im2col` is only a view. A load from it becomes one TMA copy in im2col mode, which walks across rows and images and
fills the padding with zeros.
"""

import itertools

import numpy as np

import tmajit as tj


@tj.kernel
def conv(x, w, y, *, window, stride=1, padding=0, BM=128, BN=128, BK=64):
    """x: [batch, *spatial, channels], w: [filters, taps, channels], y: [pixels, filters]."""
    patches = tj.im2col(x, window, stride, padding)
    for p, n in tj.tiles(y.shape, (BM, BN)):
        acc = tj.zeros((BM, BN), tj.float32)
        for tap in range(patches.shape[0]):
            for c in range(0, x.shape[-1], BK):
                acc = tj.dot(tj.load(patches[tap], (p, c), (BM, BK)), tj.load(w[:, tap], (n, c), (BN, BK)).T, acc)
        tj.store(y, (p, n), tj.maximum(acc, 0))


def numpy_im2col(x, window, stride, padding, dilation):
    """[taps, pixels, channels]. Each setting has one entry per spatial axis, and each padding is (before, after)."""
    padded = np.pad(x, [(0, 0), *padding, (0, 0)])
    reaches = [(size - 1) * step for size, step in zip(window, dilation, strict=True)]
    taps = []
    for cell in itertools.product(*map(range, window)):
        axes = zip(cell, dilation, padded.shape[1:-1], reaches, stride, strict=True)
        cuts = [slice(at * step, at * step + size - reach, hop) for at, step, size, reach, hop in axes]
        taps.append(padded[:, *cuts].reshape(-1, x.shape[-1]))
    return np.stack(taps)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape).astype(tj.bfloat16) for shape in ((2, 9, 9, 64), (128, 9, 64)))
    y = np.empty((2 * 9 * 9, 128), np.float32)
    conv(x, w, y, window=3, padding=1)
    patches = numpy_im2col(x.astype(np.float32), (3, 3), (1, 1), [(1, 1)] * 2, (1, 1))
    np.testing.assert_allclose(y, np.einsum("tpc,ftc->pf", patches, w.astype(np.float32)).clip(0), atol=1e-3)
    print(conv.compile(x, w, y, window=3, padding=1).explain())
