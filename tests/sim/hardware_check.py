"""Compares the simulator with a Hopper GPU, in under a minute: `PYTHONPATH=.:tests python -m sim.hardware_check`.

1. Single instructions on edge and random operands must give the same bits.
2. A sample of mutants that cannot hang runs plainly and under compute-sanitizer, beside the simulator's verdict.
"""

import ctypes
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from cuda.bindings import driver
from sim import cases
from sim.instruction_probe import evaluate, probe_ptx
from sim.mutants import mutants_of, report_on

from tmajit.backends.sim import TensorMap

THREADS = 1024
CHILD_SECONDS = 35
SAMPLE = [
    "drop proxy fence 0",
    "drop bulk wait 1",
    "drop bulk commit 0",
    "drop barrier 1",
    "drop barrier 2",
    "drop wgmma wait 0",
    "release slot early 0",
]
ROUNDINGS = ("rn", "rz", "rm", "rp")
STATEMENTS = [
    *(f"{op}.{mode}.f32 %r0, %r1, %r2" for op in ("add", "mul", "div") for mode in ROUNDINGS),
    *(f"fma.{mode}.f32 %r0, %r1, %r2, %r3" for mode in (*ROUNDINGS, "rn.ftz", "rn.sat")),
    *(f"fma.rn.{kind} %r0, %r1, %r2, %r3" for kind in ("f16x2", "bf16x2", "relu.f16x2")),
    *(f"{op}.{kind} %r0, %r1, %r2" for op in ("min", "max") for kind in ("f32", "NaN.f32", "f16x2", "NaN.bf16x2")),
    *(f"cvt.{mode}.{kind}.f32 %h0, %r1" for mode in ("rn", "rz", "rn.satfinite") for kind in ("f16", "bf16")),
    *(f"cvt.rn.satfinite.{kind}x2.f32 %h0, %r1, %r2" for kind in ("e4m3", "e5m2")),
    *(f"cvt.rn.f16x2.{kind}x2 %r0, %h1" for kind in ("e4m3", "e5m2")),
    *(f"cvt.rzi.{kind}.f32 %{size}0, %r1" for kind, size in (("s16", "h"), ("u32", "r"), ("s32", "r"), ("s64", "d"))),
    *(f"cvt.{mode}.f32.s64 %r0, %d1" for mode in ROUNDINGS),
    *(f"{op}.{kind} %r0, %r1, %r2" for op in ("div", "rem", "shr") for kind in ("s32", "u32")),
    "cvt.rzi.s32.f64 %r0, %d1",
    "cvt.rna.tf32.f32 %r0, %r1",
    "cvt.f32.f16 %r0, %h1",
    "sqrt.rn.f32 %r0, %r1",
    "fma.rn.f64 %d0, %d1, %d2, %d3",
    "mul.hi.s64 %d0, %d1, %d2",
    "sub.cc.u32 %r0, %r1, %r2; addc.u32 %r0, %r3, 0",
    "add.cc.u32 %r0, %r1, %r2; subc.u32 %r0, %r3, 0",
    "mad24.hi.s32 %r0, %r1, %r2, %r3",
    "dp2a.hi.s32.u32 %r0, %r1, %r2, %r3",
    "vabsdiff4.u32.u32.u32.add %r0, %r1, %r2, %r3",
    "prmt.b32 %r0, %r1, %r2, %r3",
    "bfe.s32 %r0, %r1, %r2, %r3",
    "shf.l.clamp.b32 %r0, %r1, %r2, %r3",
]


def call(function, *args):
    status, *results = function(*args)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__}: {status.name}")
    return results[0] if results else None


def open_gpu():
    call(driver.cuInit, 0)
    call(driver.cuCtxSetCurrent, call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, 0)))


def encoded(tensor_map, address):
    return call(
        driver.cuTensorMapEncodeTiled,
        driver.CUtensorMapDataType(tensor_map.dtype_code),
        len(tensor_map.dims),
        address,
        [driver.cuuint64_t(size) for size in tensor_map.dims],
        [driver.cuuint64_t(stride) for stride in tensor_map.strides],
        [driver.cuuint32_t(size) for size in tensor_map.box],
        [driver.cuuint32_t(step) for step in tensor_map.element_strides],
        driver.CUtensorMapInterleave(0),
        driver.CUtensorMapSwizzle((0, 32, 64, 128).index(tensor_map.swizzle)),
        driver.CUtensorMapL2promotion(0),
        driver.CUtensorMapFloatOOBfill(0),
    )


def run_on_gpu(ptx, args, grid=1, block=THREADS, shared_bytes=0):
    """Takes dense arrays, tiled maps of dense arrays, and 32-bit integers."""
    module = call(driver.cuModuleLoadData, ptx.encode() + b"\0")
    function = call(driver.cuModuleGetFunction, module, re.search(r"\.entry (\w+)", ptx)[1].encode())
    attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call(driver.cuFuncSetAttribute, function, attribute, shared_bytes)
    copies, values = [], []
    for arg in args:
        if isinstance(arg, int):
            values.append(ctypes.c_int32(arg))
            continue
        array = arg.array if isinstance(arg, TensorMap) else arg
        pointer = call(driver.cuMemAlloc, array.nbytes)
        call(driver.cuMemcpyHtoD, pointer, array.ctypes.data, array.nbytes)
        copies.append((array, pointer))
        values.append(encoded(arg, int(pointer)) if isinstance(arg, TensorMap) else ctypes.c_uint64(int(pointer)))
    places = np.array([v.getPtr() if hasattr(v, "getPtr") else ctypes.addressof(v) for v in values], np.uint64)
    call(driver.cuLaunchKernel, function, grid, 1, 1, block, 1, 1, shared_bytes, 0, places.ctypes.data, 0)
    call(driver.cuCtxSynchronize)
    for array, pointer in copies:
        call(driver.cuMemcpyDtoH, array.ctypes.data, pointer, array.nbytes)


def is_nan(results, statement):
    is_double = statement.split()[1].startswith("%d")
    return np.isnan(results.view(np.float64) if is_double else results.astype(np.uint32).view(np.float32))


def compare_instructions():
    floats = np.array([0, -0.0, 1, -2.5, 65520, np.inf, np.nan, 1e-45, 3e38], np.float32).view(np.uint32)
    edges = np.array([*floats, 0x7FF8_0000_0000_001F], np.uint64)
    inputs = np.random.default_rng(0).integers(0, 1 << 64, (3, THREADS), np.uint64)
    inputs[:, :512] = edges[np.stack(np.unravel_index(np.arange(512) * 3 % 1000, (10, 10, 10)))]
    differing = 0
    for statement in STATEMENTS:
        simulated, measured = evaluate(statement, inputs), np.zeros(THREADS, np.uint64)
        run_on_gpu(probe_ptx(statement, THREADS).replace(".version 8.6", ".version 8.3"), [measured, inputs])
        wrong = np.flatnonzero(simulated != measured)
        if len(wrong) and all(is_nan(results[wrong], statement).all() for results in (simulated, measured)):
            print(f"{statement}: only the bits of some NaNs differ")
        elif len(wrong):
            differing += 1
            operands, first = " ".join(f"{value:x}" for value in inputs[:, wrong[0]]), wrong[0]
            print(f"{statement}: {len(wrong)} differ; {operands} gives {measured[first]:x}, not {simulated[first]:x}")
    print(f"{len(STATEMENTS) - differing} of {len(STATEMENTS)} instructions match on {THREADS} operand sets each\n")


def sample_case():
    return cases.cluster_gemm(256, 512, 320)


def run_mutant(path):
    """In a process of its own, since a fault spoils the context."""
    case, ptx = sample_case(), Path(path).read_text()
    args, check = case.prepare()
    open_gpu()
    try:
        run_on_gpu(ptx, args, case.launch["grid"], case.launch["block"], case.launch["shared_bytes"])
        check()
        print("verdict: right result")
    except AssertionError:
        print("verdict: wrong result")
    except RuntimeError as error:
        print(f"verdict: {error}")


def child_verdict(prefix, path):
    command = ["timeout", "--kill-after=2", str(CHILD_SECONDS), *prefix, sys.executable, "-m", __spec__.name, str(path)]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode in (124, 137, -9):
        return "timed out"
    ran = re.search(r"verdict: (.*)", finished.stdout)
    if not ran:
        return "did not run: " + (finished.stdout + finished.stderr).strip()[-200:]
    summary = re.search(r"SUMMARY: (.*)", finished.stdout)
    return f"{summary[1]}; {ran[1]}" if summary else ran[1]


def compare_mutants(folder):
    case = sample_case()
    mutants = {mutant.name: mutant for mutant in mutants_of(case)}
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    tools = {"plain": [], "racecheck": [sanitizer, "--tool", "racecheck"]}
    with ThreadPoolExecutor(2 * len(SAMPLE) + 2) as pool:
        rows = {}
        for name in ["unchanged", *SAMPLE]:
            path = Path(folder, name)
            path.write_text(mutants[name].ptx if name in mutants else case.ptx)
            rows[name] = {tool: pool.submit(child_verdict, prefix, path) for tool, prefix in tools.items()}
        for name, verdicts in rows.items():
            report = report_on(case, mutants[name], 0) if name in mutants else None
            columns = " | ".join(f"{tool}: {verdict.result()}" for tool, verdict in verdicts.items())
            print(f"{name:22} | simulator: {type(report).__name__ if report else 'clean':9} | {columns}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        run_mutant(sys.argv[1])
    else:
        open_gpu()
        compare_instructions()
        with tempfile.TemporaryDirectory() as scratch:
            compare_mutants(scratch)
