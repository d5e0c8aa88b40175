"""Compares an op and its gradients with PyTorch's in float64."""

from contextlib import contextmanager, nullcontext

import pytest

import tmajit as tj

torch = pytest.importorskip("torch")

# Of an element's size plus a typical one's. A 16-bit gradient may be rounded a few times on its way.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2**-8, torch.bfloat16: 2**-5}


def randn(*shape, dtype=torch.bfloat16, seed=0, scale=1):
    generator = torch.Generator().manual_seed(hash((seed, *shape)) % 2**31)
    return (torch.randn(shape, generator=generator) * scale).to(dtype)


def assert_near(actual, expected, tolerance, name=""):
    assert actual.shape == expected.shape, f"{name} has the shape {actual.shape}, not {expected.shape}"
    actual, expected = actual.detach().cpu().double(), expected.detach()
    typical = expected.square().mean().sqrt().item() if expected.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * typical, msg=lambda x: f"{name}: {x}")


@contextmanager
def deterministic(is_on=True):
    torch.use_deterministic_algorithms(is_on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


class Trial:
    """Runs ops on PyTorch's tensors, where the `run` fixture runs kernels."""

    def __init__(self, run):
        self.run = run

    def placed(self, tensor):
        """A copy with the same strides."""
        device = "cuda" if self.run.on_gpu else "cpu"
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device).copy_(tensor)

    def __call__(self, function, inputs, frozen=(), upstream=None):
        """The result and the gradients, on the host."""
        leaves = {name: self.placed(each) for name, each in inputs.items()}
        wanted = [name for name, each in inputs.items() if each.is_floating_point() and name not in frozen]
        with nullcontext() if self.run.on_gpu else tj.simulate(target=self.run.target, sms=2):
            y = function(**{name: each.requires_grad_(name in wanted) for name, each in leaves.items()})
            upstream = self.placed(randn(*y.shape, dtype=y.dtype, seed=9) if upstream is None else upstream)
            gradients = torch.autograd.grad(y, [leaves[name] for name in wanted], upstream) if wanted else ()
        return y.detach().cpu(), {name: each.cpu() for name, each in zip(wanted, gradients, strict=True)}

    def check(self, ours, theirs, frozen=(), tolerance=None, **inputs):
        y, gradients = self(ours, inputs, frozen)
        floats = [each for each in inputs.values() if each.is_floating_point()]
        tolerance = tolerance or max(TOLERANCES[each.dtype] for each in (y, *floats))
        wide = {name: x.double().requires_grad_() if x.is_floating_point() else x for name, x in inputs.items()}
        expected = theirs(**wide)
        assert_near(y, expected, tolerance, "the result")
        expected.backward(randn(*y.shape, dtype=y.dtype, seed=9).double())
        for name, gradient in gradients.items():
            assert_near(gradient, wide[name].grad, tolerance, f"the gradient of {name}")
        return gradients
