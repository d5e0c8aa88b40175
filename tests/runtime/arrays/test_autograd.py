"""Where a call has no derivative, PyTorch's autograd must never take that for a derivative of zero."""

import gc
import weakref

import numpy as np
import pytest
from runtime import programs

import tmajit as tj
from tmajit import ops

torch = pytest.importorskip("torch")
forward_ad = torch.autograd.forward_ad
add_one, double = tj.kernel(programs.add_one), tj.kernel(programs.double)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with torch.device(request.param):
        yield request.param


@pytest.fixture(params=["kernel", "tuned", "bundle", "reference", "op"])
def write(request, tmp_path):
    """Each way in which `write(x, y)` can set y to x + 1."""
    if request.param == "bundle":
        tj.save_bundle(tmp_path, add_one.compile(*[tj.TensorSpec(7, tj.float32, offset=1)] * 2))
        return tj.load_bundle(tmp_path)
    return {
        "kernel": add_one,
        "tuned": tj.autotune(add_one, BLOCK=[1024]),
        "reference": add_one.reference,
        "op": lambda x, y: ops.copy(x + 1, y),
    }[request.param]


def leaf(size=8):
    return torch.ones(size, requires_grad=True)


def no_gradient(loss, *inputs):
    with pytest.raises(tj.GradientError, match="has no derivative"):
        torch.autograd.grad(loss, inputs, retain_graph=True)


def test_every_kind_of_call_refuses_every_mode(write):
    x, y = leaf(), torch.zeros(8)
    hidden = 3 * x
    write(hidden * 1, y)
    assert y.tolist() == [4] * 8
    no_gradient(y.sum() + x.sum(), x)
    no_gradient(y.sum() + hidden.sum(), hidden)
    with pytest.raises(tj.GradientError, match=r"(test_autograd|programs)\.py:\d+"):
        (y.sum() + x.sum()).backward()
    untouched = torch.zeros(8)
    with forward_ad.dual_level(), torch.no_grad(), pytest.raises(tj.GradientError, match="has a tangent"):
        write(forward_ad.make_dual(torch.ones(8), torch.ones(8)), untouched)
    assert not untouched.any()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_every_kind_of_call_shows_autograd_its_writes(write, mode):
    weight, read, whole = leaf(), torch.ones(8), torch.ones(16)
    spoiled, intact = (weight * whole[:8]).sum(), (weight * read).sum()
    with mode():
        write(read, whole[:8])
    intact.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spoiled.backward()


def test_warm_calls_do_the_same(device):
    for _ in range(3):
        x, y = leaf(), torch.zeros(8)
        add_one(x.detach(), y)
        assert y._version > 0 and not y.requires_grad
        add_one(x, y)
        no_gradient(y.sum() + x.sum(), x)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ops.matmul(torch.ones(8, 8), torch.ones(8, 8), bias=x, out=torch.empty(8, 8)),
        lambda x: ops.matmul(torch.ones(8, 8), x.expand(8, 8), out=torch.empty(8, 8)),
        lambda x: ops.rms_norm(torch.ones(2, 8), torch.ones(8), x[0]),
        lambda x: ops.attention(*[torch.ones(1, 1, 4, 16)] * 3, scale=x[0]),
        lambda x: ops.scatter_rows(torch.zeros(2, 8), torch.tensor([1]), x[None]),
        lambda x: ops.conv(x.expand(2, 3, 8), torch.ones(4, 1, 8), out=torch.empty(2, 4, 4)[:, :3]),
    ],
    ids=["bias", "out", "eps", "scale", "in place", "temporary"],
)
@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
def test_whatever_an_op_reads_counts(call):
    x = leaf()
    no_gradient(call(x).sum() + x.sum(), x)


def test_the_base_and_the_other_views_of_a_written_view():
    x, whole = leaf(), torch.zeros(16)
    earlier = whole[4:12]
    add_one(x, whole[:8])
    for tensor in (whole, earlier, whole[:2]):
        no_gradient(tensor.sum() + x.sum(), x)


def test_views_that_pytorch_would_not_write_in_place():
    x, whole = leaf(), torch.zeros(3, 8)
    with torch.no_grad():
        last = whole[2]
    for row in (*whole[:2].unbind(), last):
        add_one(x, row)
        assert (row + 1).tolist() == [3] * 8
        no_gradient(row.sum() + x.sum(), x)


def test_a_written_tensor_that_needs_a_gradient():
    x = leaf()
    for call in (double, lambda y: add_one(torch.ones(8), y)):
        hidden = 3 * x
        call(hidden)
        no_gradient(hidden.sum(), x)
    for tensor in (x, x[:4], torch.ones(16)[:8].requires_grad_()):
        with pytest.raises(tj.GradientError, match="leaf that needs a gradient"):
            double(tensor)
    assert x.tolist() == [1] * 8
    with torch.no_grad():
        double(x)
    assert x.tolist() == [2] * 8 and x.is_leaf


def test_earlier_writes_to_a_tensor_still_count():
    first, second, third, y = leaf(), leaf(), leaf(), torch.zeros(32)
    view, hidden = second[:], 2 * third
    for start, source in zip(range(0, 32, 8), (first[:], view, hidden * 1, leaf()), strict=True):
        add_one(source, y[start : start + 8])
        del source
    for tensor in (first, view, hidden):
        no_gradient(y.sum() + tensor.sum(), tensor)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant):
    from torch.utils.checkpoint import checkpoint

    x = leaf()
    with pytest.raises(tj.GradientError):
        checkpoint(lambda x: ops.softmax(x, out=torch.empty(8)) * x, x, use_reentrant=reentrant).sum().backward()


@pytest.mark.parametrize(
    "transform",
    [torch.func.grad, torch.vmap, torch.func.functionalize, lambda f: lambda x: torch.func.jvp(f, (x,), (x,))],
    ids=["grad", "vmap", "functionalize", "jvp"],
)
def test_transforms_are_refused(transform):
    with pytest.raises(tj.ArgumentError, match=r"torch\.func"):
        transform(lambda x: ops.softmax(x[2:]).sum() if x.ndim else double(x))(torch.ones(8))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        context.save_for_forward(x)
        return ops.copy(x * x, torch.empty_like(x))

    @staticmethod
    def backward(context, gradient):
        result = context.saved_tensors[0] * gradient
        double(result)
        return result

    jvp = backward


def test_a_function_supplies_the_derivatives(device):
    x = torch.arange(8.0, requires_grad=True)
    assert torch.equal(torch.autograd.grad(Square.apply(x).sum(), x)[0], 2 * x)
    with forward_ad.dual_level():
        dual = Square.apply(forward_ad.make_dual(x.detach(), torch.ones(8)))
        assert torch.equal(forward_ad.unpack_dual(dual).tangent, 2 * x)
    (gradient,) = torch.autograd.grad(Square.apply(x).sum(), x, create_graph=True)
    no_gradient(gradient.sum() + x.sum(), x)


def test_what_is_not_differentiated_through_is_left_alone():
    x, indices, host = leaf(), torch.zeros(8, dtype=torch.int32), np.zeros(8, np.float32)
    add_one(x, indices)
    add_one(x, host)
    constant = ops.softmax(x).detach()
    (x * indices * constant).sum().backward()
    assert x.grad.tolist() == [0.25] * 8 and (host == 2).all()
    with torch.inference_mode():
        result = ops.softmax(x)
    assert not result.requires_grad
    with pytest.raises(tj.GradientError, match="inference tensor"):
        add_one(x, result)


def test_inference_without_no_grad_keeps_no_input_and_grows_no_history():
    layer, y, low, high = torch.nn.Linear(8, 8), torch.empty(8, 8), torch.empty(1), torch.empty(1)

    @tj.kernel
    def split(x, low, high):
        low[0], high[0] = x[0], x[1]

    def nodes(node):
        return 1 + sum(nodes(earlier) for earlier, _ in node.next_functions if earlier)

    sizes = []
    for _ in range(4):
        x = torch.ones(8, 8)
        ops.matmul(x, layer.weight.T, bias=layer.bias, out=y)
        split(layer.weight[0], low, high)
        sizes.append((nodes(y.grad_fn), nodes(high.grad_fn)))
    torch.testing.assert_close(y, layer(x))
    assert sizes[1] == sizes[3]
    hidden = x + layer.bias
    result, kept = ops.softmax(hidden), weakref.ref(hidden)
    del hidden
    gc.collect()
    assert result.requires_grad and kept() is None
