"""Kernels for the runtime's tests. They are plain functions, so that each test can make a kernel that knows nothing."""

import os
import subprocess
import sys

import numpy as np

import tmajit as tj


def add_one(x, y, *, BLOCK=1024):
    for i in tj.tiles(x.shape[0], BLOCK):
        tj.store(y, i, tj.load(x, i, BLOCK) + 1)


def double(x, *, BLOCK=256):
    for i in tj.tiles(x.shape[0], BLOCK):
        tj.store(x, i, tj.load(x, i, BLOCK) * 2)


def accumulate(x, total, *, BLOCK=256):
    for i in tj.tiles(x.shape[0], BLOCK):
        tj.store(total, i, tj.load(x, i, BLOCK), reduce="add")


def affine(x, y, scale=1.0, shift=0, negate=False):
    for i in tj.tiles(x.shape[0], 256):
        values = tj.load(x, i, 256) * scale + shift
        tj.store(y, i, tj.where(negate, -values, values))


def in_both_widths(y, number):
    y[0], y[1] = number, number.astype(tj.float32)


def copy(x, y):
    for m, n in tj.tiles(x.shape, (16, 64)):
        tj.store(y, (m, n), tj.load(x, (m, n), (16, 64)))


def matmul(a, b, c, *, BM=64, BN=64, BK=64):
    tj.require(a.shape[1] == b.shape[0], "the inner sizes must agree")
    for m, n in tj.tiles(c.shape, (BM, BN)):
        acc = tj.zeros((BM, BN), tj.float32)
        for k in range(0, a.shape[1], BK):
            acc = tj.dot(tj.load(a, (m, k), (BM, BK)), tj.load(b, (k, n), (BK, BN)), acc)
        tj.store(c, (m, n), acc)


def noisy(x):
    for i in tj.tiles(x.shape[0], 1):
        print("element", i, "is", x[i])
        assert x[i] >= 0, "no element is negative"


def matmul_operands(m=72, n=64, k=80, seed=0):
    """Small integers, so that every product is exact."""
    generator = np.random.default_rng(seed)
    a, b = (generator.integers(-3, 4, shape).astype(np.float16) for shape in ((m, k), (k, n)))
    return a, b, np.full((m, n), np.nan, np.float16)


def product(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


class OnlyDLPack:
    def __init__(self, array, versioned=True):
        self.array, self.versioned = array, versioned

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream=None, **options):
        if options and not self.versioned:
            raise TypeError("max_version")
        return self.array.__dlpack__(stream=stream, **options)


def start_python(*arguments, **environment):
    """A new interpreter that finds tmajit and these tests' modules."""
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output
