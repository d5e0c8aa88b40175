import pytest
from everywhere import run_everywhere  # noqa: F401
from harness import run_on_gpu

import tmajit as tj
from tmajit.ops._arguments import OpKernel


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


@pytest.fixture
def builds(monkeypatch):
    """A call of an op only compiles, and adds what it built to this list."""
    found, call = [], tj.Kernel.__call__

    def compile_the_op(kernel, *args, **options):
        if not isinstance(kernel, OpKernel) or isinstance(args[0], tj.Tensor):
            return call(kernel, *args, **options)
        found.append(kernel.compile(*args, **options))

    monkeypatch.setattr(tj.Kernel, "__call__", compile_the_op)
    return found
