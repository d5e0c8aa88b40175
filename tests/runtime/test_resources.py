"""`built.resources`, and the warnings about kernels that will be slow."""

import re
import warnings

import numpy as np
import pytest
from harness import ptxas_log
from pass_harness import MATRIX, matmul
from runtime import programs

import tmajit as tj
from tmajit.backends import cuda
from tmajit.backends.cuda import toolkit

pytestmark = pytest.mark.filterwarnings("error::tmajit.PerformanceWarning")


def sums_of_rows(x, y, *, WIDTH):
    total = tj.zeros((128, WIDTH))
    for m in range(0, x.shape[0], 128):
        total += tj.load(x, (m, 0), (128, WIDTH))
    tj.store(y, (0, 0), total)


def thin_dot(a, b, c):
    tj.store(c, (0, 0), tj.load(a, (0, 0), (2, 2048)) @ tj.load(b, (0, 0), (2048, 2)))


def warnings_of(*calls):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for call in calls:
            call()
    ours = [each for each in caught if each.category is tj.PerformanceWarning]
    assert all(each.filename == __file__ for each in ours)
    return [str(each.message) for each in ours]


def line_of(function, offset):
    return f"test_resources.py:{function.__code__.co_firstlineno + offset}: "


@pytest.mark.parametrize(("target", "columns"), [("sm_90a", 0), ("sm_100a", 512)])
def test_a_matmuls_resources(target, columns):
    built = matmul.compile(MATRIX, MATRIX, MATRIX, target=target, schedule=tj.Schedule(stages=3, cluster=(1, 1)))
    resources, rings = built.resources, 3 * (128 + 256) * 64 * 2
    assert f"Used {resources.registers} registers" in ptxas_log(built.ptx, target)
    assert (resources.spill_bytes, resources.tensor_memory_columns) == (0, columns)
    assert rings < resources.shared_bytes <= rings + 128 * 256 * 2 + 1024
    assert f"{resources.registers} registers a thread at launch, 0 bytes spilled" in built.explain().splitlines()[-1]


@pytest.mark.skipif(cuda.available(), reason="a GPU can tell")
def test_without_ptxas_or_a_gpu_registers_are_unknown(monkeypatch):
    monkeypatch.setattr(toolkit, "find", lambda name: None)
    built = matmul.compile(MATRIX, MATRIX, MATRIX)
    assert (built.resources.registers, built.resources.spill_bytes) == (None, None)
    assert built.resources.shared_bytes > 0 and "known only with ptxas or a GPU" in built.explain()


def test_without_ptxas_a_gpu_of_the_target_tells(stub, monkeypatch):
    monkeypatch.setattr(toolkit, "find", lambda name: None)
    stub.state.registers, stub.state.local_bytes = 77, 24
    kernel, x = tj.kernel(programs.double), tj.TensorSpec((64,), tj.int32)
    assert (kernel.compile(x).resources.registers, kernel.compile(x).resources.spill_bytes) == (77, 24)
    assert kernel.compile(x, target="sm_120a").resources.registers is None


def test_a_loop_that_spills_warns_once_and_does_spill():
    kernel, x = tj.kernel(sums_of_rows), tj.TensorSpec((4096, 4096), tj.float32)

    def build(width=320):
        return kernel.compile(x, x, WIDTH=width, schedule=tj.Schedule(warps=4))

    (message,) = warnings_of(build, build)
    assert re.search(line_of(sums_of_rows, 2) + "this loop spills.*use smaller tiles", message)
    assert build().resources.spill_bytes > 0 and "this loop spills" in build().explain()
    assert build(width=64).resources.spill_bytes == 0


def test_a_dot_that_leaves_the_tensor_cores_warns_once_also_from_the_cache(cold_cache, compilations):
    a, b, c = np.ones((2, 2048), tj.bfloat16), np.ones((2048, 2), tj.bfloat16), np.zeros((2, 2), np.float32)
    for kernel in (tj.kernel(thin_dot), tj.kernel(thin_dot)):
        (message,) = warnings_of(*[lambda: kernel.compile(a, b, c, schedule=tj.Schedule(split=1))] * 2)
        assert re.search(line_of(thin_dot, 1) + "dot 2x2x2048 .*without tensor cores.*use a shorter K", message)
    assert compilations == ["thin_dot"]


@pytest.mark.parametrize(
    ("dtype", "target"), [(tj.float32, "sm_90a"), (tj.float32, "sm_100a"), (tj.float32, "sm_120a")]
)
def test_a_dot_that_no_tile_size_would_put_on_tensor_cores_is_only_explained(dtype, target):
    x = tj.TensorSpec((256, 256), dtype)
    assert "without tensor cores" in matmul.compile(x, x, x, BM=32, BN=32, BK=16, target=target).explain()


@pytest.mark.parametrize(("local_bytes", "count"), [(256, 0), (264, 1)])
def test_a_spill_that_only_the_driver_sees_warns_once_at_launch(stub, local_bytes, count):
    stub.state.local_bytes = local_bytes
    kernel = tj.kernel(programs.double)
    messages = warnings_of(*(lambda size=size: kernel(tj.to_device(np.ones(size, np.int32))) for size in (64, 128)))
    assert len(messages) == count and all("spills 264 bytes" in message for message in messages)
