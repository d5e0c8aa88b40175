"""The kernels that `tmajit demo` runs. They also serve for trying the other commands:

tmajit explain tmajit.cli.demo_kernels:matmul 'bf16[4096,4096]' 'bf16[4096,4096].T' 'bf16[4096,4096]'
"""

# Kernels are written as users write them, without annotations.
# mypy: ignore-errors

import tmajit as tj


@tj.kernel
def matmul(a, b, c, *, BM=128, BN=256, BK=64):
    for m, n in tj.tiles(c.shape, (BM, BN)):
        acc = tj.zeros((BM, BN), tj.float32)
        for k in range(0, a.shape[1], BK):
            acc = tj.dot(tj.load(a, (m, k), (BM, BK)), tj.load(b, (k, n), (BK, BN)), acc)
        tj.store(c, (m, n), acc)


@tj.kernel
def conv(x, w, y, *, window, stride=1, padding=0, BM=128, BN=128, BK=64):
    """Convolution and ReLU. x is [batch, *spatial, channels], w [filters, taps, channels] and y [pixels, filters]."""
    patches = tj.im2col(x, window, stride, padding)
    for p, n in tj.tiles(y.shape, (BM, BN)):
        acc = tj.zeros((BM, BN), tj.float32)
        for tap in range(patches.shape[0]):
            for c in range(0, x.shape[-1], BK):
                acc = tj.dot(tj.load(patches[tap], (p, c), (BM, BK)), tj.load(w[:, tap], (n, c), (BN, BK)).T, acc)
        tj.store(y, (p, n), tj.maximum(acc, 0))


@tj.kernel
def softmax(x, y, *, ROWS=4):
    width = tj.next_power_of_2(tj.static(x.shape[1]))
    for row in tj.tiles(x.shape[0], ROWS):
        values = tj.load(x, (row, 0), (ROWS, width), fill=float("-inf")).astype(tj.float32)
        weights = tj.exp(values - values.max(axis=1, keepdims=True))
        tj.store(y, (row, 0), weights / weights.sum(axis=1, keepdims=True))


@tj.kernel
def gather_rows(table, index, out, *, ROWS=32, WIDTH=128):
    for row, column in tj.tiles(out.shape, (ROWS, WIDTH)):
        rows = tj.load(index, row, ROWS, fill=-1)
        tj.store(out, (row, column), tj.gather(table, rows, column, WIDTH))


@tj.kernel
def transpose_add(x, y, *, SIDE=64):
    """y += x.T, by a reducing store."""
    for m, n in tj.tiles(x.shape, (SIDE, SIDE)):
        tj.store(y, (n, m), tj.load(x, (m, n), (SIDE, SIDE)).T, reduce="add")
