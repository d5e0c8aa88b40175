"""A matrix product with 4-bit weights, unpacked in the kernel.

The weights travel packed, by TMA, and become 16-bit floats only in registers. The tensor cores can read only a left
operand from there, so the compiler runs the dot as its transpose, as `explain()` says. That also suits decoding, where
the tokens are few.
"""

import numpy as np

import tmajit as tj

GROUP = 128  # weights that share a scale
WORDS = GROUP // 8  # the int32s that hold them: weight i is nibble i // WORDS of word i % WORDS


@tj.kernel
def int4_matmul(x, packed, scales, y, *, TOKENS=16, OUTPUTS=128, GROUPS=2):
    """y = x @ w.T, where `pack(w)` gave `packed` and `scales`."""
    for m, n in tj.tiles(y.shape, (TOKENS, OUTPUTS)):
        acc = tj.zeros((TOKENS, OUTPUTS), tj.float32)
        for group in range(0, scales.shape[0], GROUPS):
            words = tj.load(packed, (n, group * WORDS), (OUTPUTS, GROUPS * WORDS)).reshape(OUTPUTS, GROUPS, 1, WORDS)
            levels = words << (28 - 4 * tj.arange(8)[:, None]) >> 28  # the right shift extends the sign
            factors = tj.load(scales, (group, n), (GROUPS, OUTPUTS)).T
            weights = (levels * factors[:, :, None, None]).astype(x.dtype).reshape(OUTPUTS, -1)
            acc += tj.load(x, (m, group * GROUP), (TOKENS, GROUPS * GROUP)) @ weights.T
        tj.store(y, (m, n), acc)


def pack(w):
    """[N, K] to int32 [N, K / 8] and float32 scales [K / GROUP, N]. Also gives the weights that these stand for."""
    groups = w.reshape(len(w), -1, 8, WORDS)
    scales = np.maximum(np.abs(groups).max((2, 3), keepdims=True) / 7, 1e-12).astype(np.float32)
    levels = np.rint(groups / scales).astype(np.int32)
    packed = np.bitwise_or.reduce((levels & 15) << np.arange(0, 32, 4, np.int32)[:, None], axis=2)
    rounded = levels.astype(np.float32) * scales
    return packed.reshape(len(w), -1), scales[:, :, 0, 0].T.copy(), rounded.reshape(w.shape)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((10, 256)).astype(np.float16), np.empty((10, 200), np.float32)
    packed, scales, w = pack(rng.standard_normal((200, 256)))
    int4_matmul(x, packed, scales, y)
    np.testing.assert_allclose(y, x.astype(np.float32) @ w.astype(np.float16).T, atol=1e-3)
    print(int4_matmul.compile(x, packed, scales, y).explain())
