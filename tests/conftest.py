import os

import pytest
from harness import GPU, Runner

from tmajit.backends import cuda

_ON_GPU = [pytest.param(GPU, marks=pytest.mark.gpu)]
HAS_GPU = cuda.available()


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["TMAJIT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=["sm_90a", "sm_100a", *(_ON_GPU if HAS_GPU else [])])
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
