"""Whole functions, as plain functions like those in `programs`."""

import tmajit as tj


def shifted(x, amount):
    y = tj.allocate(x.shape, x.dtype)
    for i in tj.tiles(x.shape[0], 128):
        tj.store(y, i, tj.load(x, i, 128) + amount)
    return y


def matmul(a, b, *, BM=64, BN=64, BK=64):
    tj.require(a.shape[1] == b.shape[0], "the inner sizes must agree")
    c = tj.allocate((a.shape[0], b.shape[1]), a.dtype)
    for m, n in tj.tiles(c.shape, (BM, BN)):
        acc = tj.zeros((BM, BN))
        for k in range(0, a.shape[1], BK):
            acc += tj.load(a, (m, k), (BM, BK)) @ tj.load(b, (k, n), (BK, BN))
        tj.store(c, (m, n), acc)
    return c


def centred(x, *, BLOCK=64):
    """x less its mean, and its sum."""
    parts = tj.allocate(tj.cdiv(x.shape[0], BLOCK), tj.float32)
    total, y = tj.allocate(1, tj.float32, fill=0), tj.allocate(x.shape, tj.float32)
    for i in tj.tiles(x.shape[0], BLOCK):
        parts[i // BLOCK] = tj.load(x, i, BLOCK).sum()
    for i in tj.tiles(parts.shape[0], 32):
        tj.store(total, 0, tj.load(parts, i, 32).sum(0, keepdims=True), reduce="add")
    mean = total[0] / x.shape[0]
    for i in tj.tiles(x.shape[0], BLOCK):
        tj.store(y, i, tj.load(x, i, BLOCK) - mean)
    return y, total


def halves(x):
    """Two views of one allocation, and the argument."""
    both = tj.allocate((2, x.shape[0]), x.dtype)
    for i in tj.tiles(x.shape[0], 64):
        tj.store(both[0], i, tj.load(x, i, 64))
        tj.store(both[1], i, -tj.load(x, i, 64))
    return both[1, 1:], both.T, x


def by_length(x):
    if x.shape[0] <= 64:
        y = tj.allocate(1, x.dtype)
        y[0] = tj.load(x, 0, 64).sum()
        return y
    y = tj.allocate(x.shape, x.dtype)
    for i in tj.tiles(x.shape[0], 64):
        tj.store(y, i, 2 * tj.load(x, i, 64))
    return y


def chosen_width(x, *, WIDTH=tj.auto(32, 8192)):
    y = tj.allocate(x.shape, tj.float32)
    for i in tj.tiles(x.shape[0], WIDTH):
        tj.store(y, i, tj.load(x, i, WIDTH) + WIDTH)
    return y
