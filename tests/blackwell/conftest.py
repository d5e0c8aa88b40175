import pytest
from harness import GPU, Runner

from tmajit.backends import cuda
from tmajit.ir.hardware.targets import TARGETS

_ON_GPU = [pytest.param(GPU, marks=pytest.mark.gpu)] if cuda.available() else []


@pytest.fixture(params=["sm_100a", *_ON_GPU])
def blackwell(request):
    """Runs kernels on host arrays: in the simulator, and on the GPU if it has tensor memory."""
    runner = Runner(request.param)
    if runner.on_gpu and not TARGETS[runner.target].tmem_columns:
        pytest.skip("needs a GPU with tensor memory")
    return runner
