import pytest
from harness import GPU, SIMULATED, Runner
from language.support import run_reference, run_traced

import tmajit as tj
from tmajit.backends import cuda

UNCOMPILED = {"reference": run_reference, "traced": run_traced}
ON_GPU = [pytest.param(GPU, marks=pytest.mark.gpu)] if cuda.available() else []


def _executor(place):
    if place in UNCOMPILED:
        return UNCOMPILED[place]
    runner = Runner(place)
    return lambda fn, *args, **constants: runner(tj.kernel(fn), *args, **constants)


@pytest.fixture(params=UNCOMPILED)
def evaluate(request):
    """Runs a function as a kernel, without compiling it."""
    return UNCOMPILED[request.param]


@pytest.fixture(params=[*UNCOMPILED, *SIMULATED, *ON_GPU])
def execute(request):
    """Like `evaluate`, and also compiled: in the simulator for each target, and on the GPU if there is one."""
    return _executor(request.param)


@pytest.fixture(params=[*UNCOMPILED, SIMULATED[0], *ON_GPU])
def execute_once(request):
    """Like `execute`, but compiled for one target, where none differs."""
    return _executor(request.param)
