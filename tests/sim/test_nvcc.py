"""Ordinary CUDA C++ gives the right results.

The PTX in cuda/ comes from the sources beside it, by `nvcc -arch=sm_90a -ptx NAME.cu` of CUDA 13.0. The thorough run
also compiles them in other ways, where the CUDA toolkit is installed.
"""

import math
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from sim.cases import small_integers

from tmajit import sim
from tmajit.ir.errors import KernelFault, RaceError

CUDA = Path(__file__).parent / "cuda"
OTHER_BUILDS = ["-arch=sm_90a -G", "-arch=sm_100a -lineinfo", "-arch=sm_100a -G", "-arch=sm_120 -rdc=true"]
T = np.arange(32)


@cache
def ptx_of(source, flags):
    if flags is None:
        return (CUDA / f"{source}.ptx").read_text()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["nvcc", *flags.split(), "-ptx", f"{source}.cu", "-odir", folder], cwd=CUDA, check=True)
        return Path(folder, f"{source}.ptx").read_text()


@pytest.fixture(params=[None, *(pytest.param(flags, marks=pytest.mark.thorough) for flags in OTHER_BUILDS)], ids=str)
def launch(request):
    if request.param and not shutil.which("nvcc"):
        pytest.skip("needs the CUDA toolkit")

    def run(name, *args, block=32, **options):
        source, entry = name.split(".")
        sim.run_ptx(ptx_of(source, request.param), args, block=block, entry=entry, **options)

    return run


def ints(*shape):
    return np.zeros(shape, np.int32)


def collatz_steps(n):
    return 0 if n <= 1 else 1 + collatz_steps(3 * n + 1 if n % 2 else n // 2)


def test_lanes_that_call_different_functions_meet_again(launch):
    launch("calls.divergent", out := ints(32))
    values = [(collatz_steps(t), 1000 + collatz_steps(t) + collatz_steps(t + 1), -1)[t % 3] for t in range(32)]
    assert (out - 32 * 10000).tolist() == values


def test_structures_pass_by_value(launch):
    launch("calls.by_value", out := np.zeros((32, 3)))
    np.testing.assert_array_equal(out.T, [-1.5 * T, 1 + T % 5 - T, 7 + T])


def test_recursion_keeps_each_levels_registers_and_arrays(launch):
    def nested_sum(outer, depth):
        own = np.roll(outer, -1) + depth
        return nested_sum(own, depth - 1) + own[depth % 4] if depth else own[0]

    launch("calls.recursive", out := ints(32, 2))
    assert out.tolist() == [[(0, 1, 1, 2, 3, 5, 8, 13, 21)[t % 9], nested_sum(t * (1 + T[:4]), t % 6)] for t in T]


def test_function_pointers_and_virtual_functions(launch):
    launch("calls.indirect", out := ints(32, 2))
    np.testing.assert_array_equal(out.T, [np.choose(T % 3, [-T, T * T, T // 2]), np.where(T % 2, T * T, 2 * T)])


def test_barriers_and_races_within_a_function(launch):
    launch("calls.barrier_in_callee", out := ints(64), 1, block=64)
    np.testing.assert_array_equal(out, 2 * (np.arange(64) // 2 * 4 + 1))
    with pytest.raises(RaceError, match="slots"):
        launch("calls.barrier_in_callee", out, 0, block=64)


def test_assert(launch):
    launch("calls.checked", out := ints(32), 32)
    assert out.all()
    with pytest.raises(KernelFault, match=r"`threadIdx.x < limit` failed in lane 20, at calls.cu:\d+ in `void checked"):
        launch("calls.checked", out, 20)


def test_printf(launch, capsys):
    launch("calls.printing", out := ints(2), block=2)
    assert capsys.readouterr().out.splitlines() == [
        "plain 100%",
        "0  0.50 even a 0x00ff -1099511627776 4294967295|0   |  0 1.000000e+10",
        "-1  1.50 odd b 0x00ff -1099511627776 4294967295|1   |  1 1.000000e+10",
    ]
    assert out.tolist() == [11, 11]


def test_malloc_and_free(launch):
    launch("calls.on_the_heap", out := ints(32), 0)
    np.testing.assert_array_equal(out, T.cumsum())
    with pytest.raises(KernelFault, match="a read of"):
        launch("calls.on_the_heap", out, 1)


def test_local_arrays(launch):
    rows = np.random.default_rng(0).integers(-99, 99, (32, 16), np.int32)
    expected = np.sort(rows)
    launch("language.sort_rows", rows, 16)
    np.testing.assert_array_equal(rows, expected)


def test_switch(launch):
    launch("language.switched", out := np.full(24, 23, np.int32), block=24)
    assert out.tolist() == [28, 161 ^ 9, 23 ^ 9, 23, 4, 7, 3, 368, 27, -23, 0, 0] * 2


def test_constant_and_device_variables_that_point_at_each_other(launch):
    weights, offsets = np.array([[0.5, 1.5, -2], [4, 8, 16]]), np.array([-1, 2, -3, 4])
    for _ in range(2):  # each launch starts from the initial values
        launch("language.variables", out := np.zeros(33, np.float32))
        assert out.tolist() == [*(weights[T % 2, T % 3] + offsets[T % 4] + 4 + ord("b") + T % 2 * 2 + 2), 32]


def test_structures_as_kernel_parameters(launch):
    affine = np.array(([2, 3, 5, 7], 0.25), [("scale", "i4", 4), ("shift", "f8")])
    launch("language.structure", out := np.zeros(32), affine[()], affine.tobytes())
    np.testing.assert_array_equal(out, affine["scale"][T % 4] * affine["scale"][T % 3] + 0.25)


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_the_math_library(launch, name, dtype):
    x = np.array([0.3, -1.7, 4.1, -25.5, 1e-3, 123456.7, -3e12], dtype)  # the last two take sine's slow path
    launch(f"language.math_{name}", x, out := np.zeros((len(x), 8), dtype), block=len(x))
    expected = [
        [math.sin(v), math.exp(-abs(v)), math.log(abs(v)), abs(v) ** float(dtype(0.3))]
        + [math.atan2(v, 2), math.erf(v), math.fmod(v, 3), math.cbrt(v)]
        for v in x.tolist()
    ]
    np.testing.assert_allclose(out, expected, rtol=4 * np.finfo(dtype).eps)


def test_integer_intrinsics(launch):
    pairs = np.random.default_rng(0).integers(-(1 << 31), 1 << 31, (32, 2), np.int32)
    launch("language.intrinsics", pairs, out := ints(32, 10))
    for t, pair in enumerate(pairs):
        a, b = pair.tolist()
        halves, signed, unsigned = (pair.view(dtype).reshape(2, -1).astype(int) for dtype in ("i2", "i1", "u1"))
        set_bits = [bit for bit in range(t, 32) if a >> bit & 1]
        quotient = (abs(a) << 70) // abs(b | 1) * (-1 if (a < 0) != (b < 0) else 1)
        expected = [
            math.prod((value + (1 << 23)) % (1 << 24) - (1 << 23) for value in (a, b)),
            a % (1 << 24) * (b % (1 << 24)),
            a * b >> 32,
            halves[0] @ signed[1, :2] + 1,
            halves[0] @ signed[1, 2:] + 1,
            set_bits[1] if len(set_bits) > 1 else -1,
            np.minimum(unsigned.sum(axis=0), 255).astype("u1").view("u4")[0],
            np.abs(halves[0] - halves[1]).astype("u2").view("u4")[0],
            (a & -a).bit_length(),
            quotient >> 50,
        ]
        assert out[t].view(np.uint32).tolist() == [int(value) % (1 << 32) for value in expected]


def test_narrow_floats(launch):
    x = (T / 8 - 2).astype(np.float32)
    launch("language.narrow_floats", x, out := np.zeros((32, 4), np.float32))
    np.testing.assert_array_equal(out.T[:3], [5 * x + 2, x * x, x.astype(ml_dtypes.float8_e4m3fn)])
    np.testing.assert_allclose(out[:, 3], np.exp(x), rtol=2**-10)


def test_the_last_block_reads_what_the_others_left(launch):
    values, total = np.arange(96, dtype=np.int32), ints(1)
    launch("language.last_block_sums", values, ints(3), ints(1), total, grid=3)
    assert total == values.sum()


def test_a_loop_that_waits_for_the_clock_ends_soon(launch):
    launch("language.timed", out := np.zeros(3, np.int64), block=1, max_steps=2000)
    assert out[0] >= 1_000_000 and out[1] > 0 and out[2] == 1


def test_tiles_of_cooperative_groups(launch):
    values = np.random.default_rng(0).integers(0, 1000, 128, np.int32)
    launch("libraries.tiles", values, out := ints(128, 4), block=128)
    np.testing.assert_array_equal(out[:, 0], values.reshape(-1, 8).sum(axis=1).repeat(8))
    np.testing.assert_array_equal(out[:, 1], values.reshape(-1, 32).cumsum(axis=1).ravel())
    np.testing.assert_array_equal(out[:, 2], values.reshape(-1, 64).max(axis=1).repeat(64))
    np.testing.assert_array_equal(out[::3, 3], values[[30, 63, 93, 126]][np.arange(0, 128, 3) // 32])


@pytest.mark.parametrize("seed", range(2))
def test_a_grid_wide_barrier(launch, seed):
    launch("libraries.whole_grid", ints(192), out := ints(192), grid=3, block=64, seed=seed)
    np.testing.assert_array_equal(out, np.arange(192)[::-1] ** 2)


def test_a_clusters_shared_memory(launch):
    launch("libraries.neighbours", out := ints(128), grid=4)
    np.testing.assert_array_equal(out, np.arange(128) % 64 ^ 32)


def test_memcpy_async(launch):
    values = np.arange(320, dtype=np.int32) ** 2
    rows = values.reshape(5, 64)[:, ::-1]
    launch("libraries.group_copy", values, out := ints(64), block=64)
    np.testing.assert_array_equal(out, rows[0])
    launch("libraries.barrier_copy", values, out, 1, block=64)
    np.testing.assert_array_equal(out, rows[:2].sum(axis=0))
    launch("libraries.pipelined", values, out, 5, block=64)
    np.testing.assert_array_equal(out, rows.sum(axis=0))
    with pytest.raises(RaceError, match="slots"):
        launch("libraries.barrier_copy", values, out, 0, block=64)


def test_cub(launch):
    values, total, running = small_integers(128, np.float32), np.zeros(1, np.float32), np.zeros(128, np.float32)
    launch("libraries.block_sums", values, total, running, block=128)
    assert total == values.sum() and (running == values.cumsum()).all()
    keys = np.random.default_rng(0).integers(0, 256, 128, np.uint8)
    expected = np.sort(keys)
    launch("libraries.block_sort", keys, block=64)
    np.testing.assert_array_equal(keys, expected)


def test_wmma(launch):
    a, b = small_integers((32, 32), np.float16, 1), small_integers((16, 32), np.float16, 2)
    c = small_integers((32, 16), np.float32, 3)
    expected = 2 * a @ b.T + c
    launch("wmma.product", a, b, c, 1, block=64)
    np.testing.assert_array_equal(c, expected)
    with pytest.raises(RaceError, match="staged"):
        launch("wmma.product", a, b, c, 0, block=64)
