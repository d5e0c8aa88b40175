"""A kernel with its launch and the right answer, and the hand-scheduled kernels kept as PTX."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np

from tmajit import sim

DATA = Path(__file__).parent / "data"
BF16 = ml_dtypes.bfloat16


@dataclass
class Case:
    ptx: str
    # Makes fresh arguments, and a function that asserts that a run left the right result in them.
    prepare: Callable[[], tuple[list, Callable[[], None]]]
    launch: dict = field(default_factory=dict)

    def run(self, ptx=None, **options):
        args, check = self.prepare()
        result = sim.run_ptx(ptx or self.ptx, args, **self.launch | options)
        check()
        return result


def small_integers(shape, dtype, seed=0):
    """Values whose products and sums are exact in every format, so that results compare bit for bit."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)


def equals(result, expected):
    return lambda: np.testing.assert_array_equal(result.astype(np.float64), expected.astype(np.float64))


def cluster_gemm(m=256, n=512, k=320, ctas=2):
    """A persistent, warp-specialised bf16 GEMM on 128x256 tiles, with B multicast across two CTAs."""
    a, b = small_integers((m, k), BF16, 1), small_integers((n, k), BF16, 2)
    expected = (a.astype(np.float32) @ b.astype(np.float32).T).astype(BF16)

    def prepare():
        c = np.zeros((m, n), BF16)
        maps = [sim.tiled_map(a, (128, 64), 128), sim.tiled_map(b, (128, 64), 128), sim.tiled_map(c, (64, 64), 128)]
        return [*maps, m, n, k], equals(c, expected)

    launch = {"grid": ctas, "block": 384, "shared_bytes": 229_440, "strict": True}
    return Case((DATA / "cluster_gemm.ptx").read_text(), prepare, launch)


def cluster_conv():
    """The same schedule for a padded 3x3 convolution of 16x16 images of 64 channels, fed by im2col loads."""
    x, w = small_integers((2, 16, 16, 64), BF16, 1), small_integers((128, 9 * 64), BF16, 2)
    padded = np.pad(x.astype(np.float32), ((0, 0), (1, 1), (1, 1), (0, 0)))
    patches = np.concatenate([padded[:, r : r + 16, s : s + 16] for r in range(3) for s in range(3)], axis=-1)
    expected = (patches.reshape(512, -1) @ w.astype(np.float32).T).astype(BF16)

    def prepare():
        y = np.zeros((512, 128), BF16)
        pixels = sim.im2col_map(x, (-1, -1), (-1, -1), channels=64, pixels=128, swizzle=128)
        maps = [pixels, sim.tiled_map(w, (64, 64), 128), sim.tiled_map(y, (64, 64), 128)]
        return [*maps, 512, 128, 9 * 64], equals(y, expected)

    launch = {"grid": 2, "block": 384, "shared_bytes": 131_120, "strict": True}
    return Case((DATA / "cluster_conv.ptx").read_text(), prepare, launch)


def pair_gemm(tiles=3, k=192):
    """A warp-specialised GEMM on a Blackwell CTA pair, whose accumulator starts from a tensor-memory store."""
    a, b = small_integers((256, k), np.float16, 1), small_integers((16 * tiles, k), np.float16, 2)

    def prepare():
        c = np.zeros((256, 16 * tiles), np.float32)
        maps = [sim.tiled_map(a, (128, 64), 128), sim.tiled_map(b, (8, 64), 128)]
        return [*maps, c, tiles, k], equals(c, 1 + a.astype(np.float32) @ b.astype(np.float32).T)

    launch = {"grid": 2, "block": 192, "shared_bytes": 34_868, "strict": True}
    return Case((DATA / "pair_gemm.ptx").read_text(), prepare, launch)
