"""`@kernel.gradient` in eager autograd."""

import gc
import weakref

import numpy as np
import pytest
from integrations.differentiable import linear, mapped, product, several

import tmajit as tj

torch = pytest.importorskip("torch")
forward_ad = torch.autograd.forward_ad


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with torch.device(request.param):
        yield request.param


def leaf(*shape, dtype=torch.float32):
    return (torch.arange(float(torch.Size(shape).numel())).reshape(shape) % 5 - 2).to(dtype).requires_grad_()


def with_gradient(backward):
    kernel = tj.kernel(product.fn)
    kernel.gradient(backward)
    return kernel


@pytest.mark.parametrize(
    "loss", [lambda y: y.sum(), lambda y: (y * y).sum(), lambda y: (y.T * leaf(8, 4)).sum()], ids=["sum", "dense", "T"]
)
def test_gradients_of_any_layout(device, loss):
    for _ in range(3):
        a, b = leaf(4, 8), leaf(4, 8)
        ours, theirs = (torch.autograd.grad(loss(f(a + 1, b)), (a, b)) for f in (product, torch.mul))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: torch.nn.functional.embedding(torch.tensor([1, 1]), y, sparse=True).sum(),
        lambda y: y.sgn().sum(),
        lambda y: (torch.complex(y.detach(), y).conj() * torch.full((4, 8), 2j)).real.sum(),
    ],
    ids=["sparse", "zero", "negated"],
)
def test_gradients_that_autograd_does_not_spell_out(device, loss):
    a, b = leaf(4, 8), leaf(4, 8).detach()
    ours, theirs = (torch.autograd.grad(loss(f(a, b)), a)[0].to_dense() for f in (product, torch.mul))
    assert torch.equal(ours, theirs)


def test_stand_ins_pass_through_the_native_launcher(stub, cuda_on_stub, monkeypatch):
    from tmajit.integrations.pytorch import gradients

    monkeypatch.setattr(gradients, "ordinal_of", lambda device: 0)
    kernel = with_gradient(lambda dy, y, a, b: {"a": product(dy, b)})
    for rows in (4, 4, 6):
        a, b = leaf(rows, 8), leaf(rows, 8).detach() + 5
        kernel(a, b).sum().backward()
        assert torch.equal(a.grad, b)
    assert len(stub.state.launches) == 6


def test_a_gradient_takes_its_parameters_dtype(device):
    a, b = leaf(4, 8, dtype=torch.bfloat16), leaf(4, 8, dtype=torch.bfloat16).detach()
    product(a, b).sum().backward()
    assert a.grad.dtype == torch.bfloat16 and torch.equal(a.grad, b)


def test_only_what_the_backward_function_reads_is_kept(device):
    for _ in range(2):
        a, b = leaf(4, 8), leaf(4, 8).detach()
        hidden = a + 1
        y, alive = product(hidden, b), weakref.ref(hidden.untyped_storage())
        del hidden
        gc.collect()
        assert alive() is None
        y.mul_(2).sum().backward()
        assert torch.equal(a.grad, 2 * b)
    y = product(a, b)
    b += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_what_is_kept_follows_a_branch_on_a_number(device):
    for scale in (0.0, 0.5, 0.0, 0.25):
        x = leaf(8)
        y = mapped(x, scale)
        assert len(y.grad_fn.saved_tensors) == (scale != 0)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], scale * torch.exp(scale * x))


def test_a_tensor_that_was_not_kept_is_never_read():
    def backward(dy, y, a, b):
        return {"a": product(dy, b if dy.strides[1] == 1 else y)}

    a = leaf(4, 8)
    y = with_gradient(backward)(a, a.detach())
    with pytest.raises(tj.GradientError, match="reads 'y', which was not saved"):
        y.backward(torch.ones(8, 4).T)


def test_several_results(device):
    for weights, expected in [((1, 0), 2), ((0, 1), 3), ((1, 1), 5)]:
        x = leaf(4, 8)
        *results, signs = several(x)
        assert not signs.requires_grad and results[0].shape == (8, 4)
        sum(each.add_(1).sum() for each, weight in zip(results, weights, strict=True) if weight).backward()
        assert (x.grad == expected).all()


def test_constants_and_the_wish_for_determinism():
    def backward(dy, y, *, dtype, deterministic, wanted):
        assert wanted == {"b"}
        return {"b": tj.allocate(y.shape, y.dtype, fill=10 * deterministic + (dtype is None))}

    kernel, b = with_gradient(backward), leaf(4, 8)
    assert torch.autograd.grad(kernel(b.detach(), b).sum(), b)[0][0, 0] == 1
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.autograd.grad(kernel(b.detach(), b, dtype=tj.float32).sum(), b)[0][0, 0] == 10
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_changed_backward_function_is_traced_again():
    def backward(dy, y, a, b):
        return {"a": b if state["reads"] else dy}

    kernel, a, b, state = with_gradient(backward), leaf(4, 8), torch.full((4, 8), 7.0), {}
    for state["reads"] in (False, True):
        assert torch.autograd.grad(kernel(a, b).sum(), a)[0][0, 0] == (7 if state["reads"] else 1)


def test_state_that_both_passes_read_may_not_change_between_them():
    x, results = leaf(8), []
    for factor in (2.0, 3.0):
        results.append(linear(x, function=lambda tile: tile * factor))
    assert (torch.autograd.grad(results[1].sum(), x)[0] == 3).all()
    with pytest.raises(tj.GradientError, match="has changed since the call"):
        results[0].sum().backward()


def test_another_librarys_array_may_change_before_the_backward_pass():
    a, b = leaf(4, 8), np.full((4, 8), 3, np.float32)
    y = product(a, b[::-1])
    b[:] = 5
    assert (torch.autograd.grad(y.sum(), a)[0] == 3).all()


def test_a_tuned_kernel_keeps_the_gradient():
    a = leaf(4, 8)
    tj.autotune(product, dtype=[tj.float32])(a, a).sum().backward()
    assert torch.equal(a.grad, 2 * a)


def test_what_has_no_derivative_raises(device):
    x = leaf(8)
    for y in (mapped(x, out=torch.empty(8)), mapped(x, function=abs)):
        with pytest.raises(tj.GradientError, match="derivative"):
            y.sum().backward()
    (first,) = torch.autograd.grad(mapped(x).sum(), x, create_graph=True)
    torch.testing.assert_close(first, x.exp())
    with pytest.raises(tj.GradientError, match="the gradient of mapped has no derivative"):
        torch.autograd.grad(first.sum() + x.sum(), x)
    with pytest.raises(tj.ArgumentError, match="batch of gradients"):
        torch.autograd.grad(mapped(x), x, torch.ones(2, 8), is_grads_batched=True)
    with forward_ad.dual_level(), pytest.raises(tj.GradientError, match="forward-mode"):
        mapped(forward_ad.make_dual(x, torch.ones(8)))


def _writes(dy, y, a):
    dy[0, 0] = 0
    return {"a": dy}


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda dy, y: {"b": dy}, "no derivative with respect to 'a'"),
        (lambda dy, y: (dy, dy), "returns a dict"),
        (lambda dy, y: {"a": dy, "c": dy}, "returns a dict"),
        (lambda dy, y: {"a": tj.allocate((2, *y.shape), y.dtype)}, "float tensor of its shape"),
        (lambda dy, y: {"a": tj.allocate(y.shape[::-1], y.dtype)}, "float tensor of its shape"),
        (_writes, "writes its argument 'dy'"),
    ],
)
def test_a_wrong_backward_function_raises_when_it_is_needed(backward, message):
    a = leaf(4, 8)
    y = with_gradient(backward)(a, a.detach())
    with pytest.raises(tj.GradientError, match=message):
        y.sum().backward()


def test_a_backward_function_that_cannot_be_called_is_refused():
    for backward in (lambda dy: {}, lambda dy, y, a, b, c: {}):
        with pytest.raises(tj.CompileError, match=r"\(dy, y, a, b\)"):
            with_gradient(backward)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant):
    from torch.utils.checkpoint import checkpoint

    x = leaf(8)
    checkpoint(lambda x: mapped(x) * 2, x, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.exp())
