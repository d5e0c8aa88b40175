"""How long the simulator takes, with every check on, for a bfloat16 matmul and for ten times the work.

    python benchmarks/simulator.py

Times are CPU seconds of one process and leave out compilation. The exit status says whether the targets were met.
"""

import resource
import sys
import time

import ml_dtypes
import numpy as np

import tmajit as tj
from tmajit.cli.demo_kernels import matmul

BASE = (512, 512, 512)
TENFOLD = ((1280, 1024, 1024), (5120, 512, 512))
MAX_SECONDS = 3.0
MAX_RATIO = 12.0
MAX_MEGABYTES = 1024


def seconds(target: str, m: int, n: int, k: int) -> float:
    random = np.random.default_rng(0)
    a, b = (random.integers(-2, 3, shape).astype(ml_dtypes.bfloat16) for shape in ((m, k), (k, n)))
    c = np.zeros((m, n), ml_dtypes.bfloat16)
    with tj.simulate(target):
        start = time.process_time()
        matmul(a, b, c)
        elapsed = time.process_time() - start
    assert np.array_equal(c, (a.astype(np.float32) @ b.astype(np.float32)).astype(c.dtype))
    return elapsed


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)


def main() -> int:
    met = True
    print(f"{'target':8} {'M x N x K':>18} {'seconds':>8} {'ratio':>6} {'peak MB':>8}")
    for target in ("sm_90a", "sm_100a"):
        seconds(target, *BASE)  # compiles the kernel and decodes its PTX
        base = float(np.median([seconds(target, *BASE) for _ in range(3)]))
        for size in (BASE, *TENFOLD):
            elapsed = base if size == BASE else seconds(target, *size)
            shape = " x ".join(map(str, size))
            print(f"{target:8} {shape:>18} {elapsed:8.2f} {elapsed / base:6.1f} {peak_megabytes():8.0f}")
            met &= base <= MAX_SECONDS and elapsed <= MAX_RATIO * base and peak_megabytes() < MAX_MEGABYTES
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
