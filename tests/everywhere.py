"""A fixture that asks for a GPU as it is imported. The harness must not, since the random programs fork."""

import pytest
from harness import BY_WARPS, GPU, SIMULATED, Runner

from tmajit.backends import cuda
from tmajit.ir.hardware.targets import forced_target

_EVERYWHERE = [
    *SIMULATED,
    *(pytest.param(target, marks=pytest.mark.thorough) for target in BY_WARPS if not forced_target()),
    *[pytest.param(GPU, marks=pytest.mark.gpu)] * cuda.available(),
]


@pytest.fixture(name="run", params=_EVERYWHERE)
def run_everywhere(request):
    """In place of `run`, for a folder whose tests a thorough run repeats on every target."""
    return Runner(request.param)
