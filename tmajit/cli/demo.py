"""`tmajit demo`: compiles and runs the main kernels, and checks them against numpy."""

import argparse
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import tmajit as tj
from tmajit.backends import cuda
from tmajit.backends.cuda import driver
from tmajit.cli.comparison import compare, default_tolerance
from tmajit.ir.hardware.targets import DEFAULT_TARGET, default_target, target_named

# What shows that a kernel is on the hardware's fast paths.
_FEATURES = {
    "cp.async.bulk.tensor": "TMA",
    ".im2col": "im2col",
    "gather4": "gather4",
    "cp.reduce.async.bulk": "TMA reduce",
    "multicast::cluster": "multicast",
    "wgmma.mma_async": "wgmma",
    "tcgen05.mma": "tcgen05",
    "mma.sync": "mma.sync",
    "cp.async.cg": "cp.async",
}


@dataclass
class Case:
    title: str
    kernel: tj.Kernel
    arrays: list[np.ndarray]  # the last is the output
    expected: np.ndarray
    terms: np.ndarray  # for each element, the sum of the absolute values that make it up
    constants: dict[str, Any] = field(default_factory=dict)


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("demo", help="run the main kernels, on the GPU or else in the simulator")
    parser.add_argument("--simulate", action="store_true", help="use the simulator even if there is a GPU")
    parser.add_argument("--target", help=f"simulate this target (default: {DEFAULT_TARGET})")
    parser.set_defaults(run=_demo)


def _cases(scale: int) -> Iterator[Case]:
    """The sizes leave partial tiles at the edges."""
    from tmajit.cli import demo_kernels as kernels

    generator = np.random.default_rng(0)

    def normal(*shape: int, dtype: tj.DType = tj.bfloat16) -> np.ndarray:
        return generator.standard_normal(shape, np.float32).astype(dtype.dtype)

    def wide(array: np.ndarray) -> np.ndarray:
        return array.astype(np.float32)

    m, n, k = 200 * scale, 264 * scale, 136 * scale
    a, b = normal(m, k), normal(k, n)
    c, terms = wide(a) @ wide(b), abs(wide(a)) @ abs(wide(b))
    yield Case(f"matmul {m}x{n}x{k}", kernels.matmul, [a, b, normal(m, n)], c, terms)

    side, channels, filters = 12, 64, 128
    x, w = normal(scale, side, side, channels), normal(filters, 9, channels)
    padded = np.pad(wide(x), ((0, 0), (1, 1), (1, 1), (0, 0)))
    taps = [padded[:, row : row + side, column : column + side] for row in range(3) for column in range(3)]
    patches = np.concatenate(taps, axis=-1).reshape(-1, 9 * channels)
    columns = wide(w).reshape(filters, -1).T
    y, terms = np.maximum(patches @ columns, 0), abs(patches) @ abs(columns)
    title = f"3x3 conv {scale}x{side}x{side}x{channels}"
    yield Case(title, kernels.conv, [x, w, normal(*y.shape)], y, terms, {"window": 3, "padding": 1})

    logits = normal(10 * scale, 1000, dtype=tj.float32)
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    shares = weights / weights.sum(axis=1, keepdims=True)
    yield Case(f"softmax {len(logits)}x1000", kernels.softmax, [logits, np.zeros_like(logits)], shares, shares)

    table, index = normal(500, 128), generator.integers(0, 500, 70 * scale, np.int32)
    arrays, rows = [table, index, normal(len(index), 128)], table[index]
    yield Case(f"gather {len(index)} rows", kernels.gather_rows, arrays, rows, np.zeros(rows.shape))

    x, total = normal(100 * scale, 72, dtype=tj.float32), normal(72, 100 * scale, dtype=tj.float32)
    yield Case(f"transpose-add {len(x)}x72", kernels.transpose_add, [x, total], total + x.T, abs(total) + abs(x.T))


def _demo(options: argparse.Namespace) -> int:
    on_gpu = not (options.simulate or options.target) and cuda.available()
    if on_gpu:
        device = driver.device(0)
        target = device.target.name
        print(f"Running on {device.name} ({target}).")
    else:
        target = (target_named(options.target) if options.target else default_target()).name
        print(f"Running PTX for {target} in the simulator, with race and deadlock checks.")
    passed = True
    for case in _cases(scale=8 if on_gpu else 1):
        print(f"  {case.title:<26}", end="", flush=True)
        arrays: list[tj.ArrayLike] = [tj.to_device(array, 0) if on_gpu else array for array in case.arrays]
        start = time.perf_counter()
        with tj.simulate(target):
            ptx = case.kernel.compile(*arrays, **case.constants).ptx
            case.kernel(*arrays, **case.constants)
        output = np.asarray(arrays[-1])
        seconds = time.perf_counter() - start
        tolerance = default_tolerance(case.arrays)
        result = compare(output, case.expected, tolerance * case.terms, tolerance)
        features = ", ".join(name for opcode, name in _FEATURES.items() if opcode in ptx)
        print(f"{'ok' if result.agrees else 'FAILED':<7}{seconds:5.1f} s  {result.summary:<22} {features}".rstrip())
        passed &= result.agrees
    print("Every result matches numpy." if passed else "Some results are wrong.")
    return 0 if passed else 1
