import pytest
from harness import run_on_gpu

import tmajit as tj


@pytest.fixture
def call(run):
    """Calls an op where the `run` fixture runs kernels. Arrays are passed by position, `out` last."""

    def call(op, *arrays, names=(), **options):
        def launch(*moved):
            count = len(moved) - len(names)
            op(*moved[:count], **dict(zip(names, moved[count:], strict=True)), **options)

        if run.on_gpu:
            run_on_gpu(launch, *arrays)
        else:
            with tj.simulate(target=run.target, sms=2):
                launch(*arrays)
        return arrays[-1]

    return call


@pytest.fixture
def trial(run):
    from ops.against_torch import Trial  # only these tests need PyTorch

    return Trial(run)
