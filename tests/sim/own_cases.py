"""tmajit's own kernels, caught on their way into the simulator."""

from unittest import mock

import numpy as np
from block_scaled import operands
from sim.cases import BF16, Case, equals, small_integers

import tmajit as tj
from tmajit.backends import sim


def caught(call, target, out, check, sms):
    """The one launch that `call` makes. It must write nothing but `out`."""
    with mock.patch.object(sim, "run_ptx", wraps=sim.run_ptx) as run_ptx, tj.simulate(target, sms=sms):
        call()
    (ptx, args), launch = run_ptx.call_args

    def prepare():
        out.fill(0)
        return args, check

    return Case(ptx, prepare, launch)


@tj.kernel
def _matmul(a, b, c, *, BM, BN, BK=64):
    for m, n in tj.tiles(c.shape, (BM, BN)):
        acc = tj.zeros((BM, BN), tj.float32)
        for k in range(0, a.shape[1], BK):
            acc = tj.dot(tj.load(a, (m, k), (BM, BK)), tj.load(b, (k, n), (BK, BN)), acc)
        tj.store(c, (m, n), acc)


def matmul(target, size=(256, 256, 192), tile=(128, 64), sms=2, **schedule):
    """Each CTA gets several tiles, and each ring wraps within a tile."""
    m, n, k = size
    a, b, c = small_integers((m, k), BF16, 1), small_integers((k, n), BF16, 2), np.zeros((m, n), BF16)
    expected = (a.astype(np.float32) @ b.astype(np.float32)).astype(BF16)
    options = {"BM": tile[0], "BN": tile[1], "schedule": tj.Schedule(**{"stages": 2} | schedule)}
    return caught(lambda: _matmul(a, b, c, **options), target, c, equals(c, expected), sms)


@tj.kernel
def _scaled_matmul(a, b, a_scales, b_scales, c):
    for m, n in tj.tiles(c.shape, (128, 128)):
        acc = tj.zeros((128, 128), tj.float32)
        for k in range(0, a.shape[1], 128):
            scale_a, scale_b = tj.load(a_scales, (m, k // 32), (128, 4)), tj.load(b_scales, (n, k // 32), (128, 4))
            left, right = tj.load(a, (m, k), (128, 128)), tj.load(b, (n, k), (128, 128))
            acc = tj.dot(left, right.T, acc, scale_a=scale_a, scale_b=scale_b)
        tj.store(c, (m, n), acc)


def paired_scaled_matmul():
    """Threads copy the scales, so the second block of the pair must tell the first when its own have landed."""
    (a, b), c = operands("mxfp8", 256, 512, 384), np.zeros((256, 512), BF16)
    arguments = a.stored, b.stored, a.scales, b.scales, c
    check = equals(c, (a.values @ b.values.T).astype(np.float32).astype(BF16))
    return caught(lambda: _scaled_matmul(*arguments, schedule=tj.Schedule(stages=2, split=1)), "sm_100a", c, check, 2)


@tj.kernel
def _chained(a, b, w, c):
    for m in tj.tiles(c.shape[0], 128):
        rows, acc = tj.load(a, (m, 0), (128, 64)), tj.zeros((128, 64), tj.float32)
        for n in range(0, b.shape[0], 32):
            hidden = tj.clip(tj.dot(rows, tj.load(b, (n, 0), (32, 64)).T), 0, 4)
            acc = tj.dot(hidden.astype(w.dtype), tj.load(w, (n, 0), (32, 64)), acc * 0.5)
        tj.store(c, (m, 0), acc)


def chained_dots(target):
    """The shape of attention: one dot feeds the next, and the accumulator is rescaled in between."""
    a, b, w = (small_integers((rows, 64), np.float16, seed) for seed, rows in enumerate((512, 96, 96)))
    hidden = (a.astype(np.float32) @ b.astype(np.float32).T).clip(0, 4)
    expected = (hidden * 0.5 ** np.repeat([2, 1, 0], 32)) @ w.astype(np.float32)
    c = np.zeros((512, 64), np.float32)
    schedule = tj.Schedule(stages=2, cluster=(1,))  # so that one block takes enough tiles to reuse every slot
    return caught(lambda: _chained(a, b, w, c, schedule=schedule), target, c, equals(c, expected), 1)
