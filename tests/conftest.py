import gc
import os
import sys

import pytest
from harness import BY_WARPS, GPU, SIMULATED, Runner

from tmajit.backends import cuda
from tmajit.ir.hardware.targets import TARGETS

pytest_plugins = ["pytester", "selection"]

_ON_GPU = [pytest.param(GPU, marks=pytest.mark.gpu)]
HAS_GPU = cuda.available()

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or one worker's idle threads spin on the others' cores
# Many tests start a Python of their own, which takes several times as long without bytecode.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def rare_collections():
    """The IR is cyclic, and collecting it at the usual pace is slow in a process that holds every test."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture
def quick_collections():
    """For a test that calls `gc.collect`, which then passes over what earlier tests left."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["TMAJIT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=[*SIMULATED, *(_ON_GPU if HAS_GPU else [])])
def run(request):
    """Runs kernels on host arrays: in the simulator for each target, and on the GPU if there is one."""
    return Runner(request.param)


@pytest.fixture(params=["sm_90a", *(_ON_GPU if HAS_GPU else [])])
def hopper(request):
    """The same, for kernels that only Hopper runs or that no target treats differently."""
    runner = Runner(request.param)
    if runner.target != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    return runner


@pytest.fixture(params=["sm_80", "sm_120a", *(_ON_GPU if HAS_GPU else [])])
def by_warps(request):
    """The same, for kernels whose dots run on mma.sync. On other GPUs, set TMAJIT_TARGET=sm_80."""
    runner = Runner(request.param)
    if runner.target not in BY_WARPS:
        pytest.skip("needs a target whose dots run on mma.sync")
    return runner


@pytest.fixture(params=["sm_100a", *(_ON_GPU if HAS_GPU else [])])
def blackwell(request):
    """The same, for kernels that need tensor memory."""
    runner = Runner(request.param)
    if not TARGETS[runner.target].tmem_columns:
        pytest.skip("needs a GPU with tensor memory")
    return runner
