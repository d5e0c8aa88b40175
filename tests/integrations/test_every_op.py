"""Each op gives under torch.compile, as an operator and under JAX what it gives in eager PyTorch, gradients too."""

import gc
import os

import numpy as np
import pytest

import tmajit as tj
from tmajit import ops

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
torch = pytest.importorskip("torch")
pytestmark = pytest.mark.thorough


def softplus(x):
    return tj.log(1 + tj.exp(x))


# A call, and its arguments for a size n: the shapes of float arrays, or lists of integers.
CASES = {
    "matmul": (
        lambda a, w, bias, skip: ops.matmul(a, w.T, bias=bias, activation=softplus, residual=skip, scale_a=0.5),
        lambda n: [(2, n, 16), (24, 16), (24,), (2, n, 24)],
    ),
    "grouped_matmul": (ops.grouped_matmul, lambda n: [(n, 16), (2, 16, 24), [0, 2, n]]),
    "conv": (
        lambda x, w: ops.conv(x, w, stride=2, padding=[(1, 0)], activation="relu"),
        lambda n: [(2, n + 6, 16), (24, 3, 16)],
    ),
    "conv_transpose": (lambda x, w: ops.conv_transpose(x, w, stride=2), lambda n: [(2, n, 16), (16, 2, 24)]),
    "attention": (
        lambda q, k, v: ops.attention(q, k, v, causal=True, scale=1, score=lambda s, b, h, i, j: s - 0.1 * (i - j)),
        lambda n: [(1, 2, n, 16), (1, 1, n + 7, 16), (1, 1, n + 7, 16)],
    ),
    "softmax": (ops.softmax, lambda n: [(n, 24)]),
    "rms_norm": (ops.rms_norm, lambda n: [(n, 24), (24,)]),
    "layer_norm": (lambda x, w, b: ops.layer_norm(x, w, b, 1e-3), lambda n: [(n, 24), (24,), (24,)]),
    "gather_rows": (ops.gather_rows, lambda n: [(12, 24), [1, *range(n)]]),
    "linear_cross_entropy": (ops.linear_cross_entropy, lambda n: [(n, 16), (24, 16), list(range(n))]),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.compiler.reset()
    torch.manual_seed(0)
    return request.param


def arguments(name, n, device, dtype=torch.float16):
    def made(each):
        if isinstance(each, list):
            return torch.tensor(each, dtype=torch.int32, device=device)
        return (torch.randn(each) / 2).to(device, dtype).requires_grad_()

    return list(map(made, CASES[name][1](n)))


def with_gradients(call, args):
    result = call(*args)
    return result, *torch.autograd.grad(result, [each for each in args if each.requires_grad], result.detach())


def assert_same(found, expected):
    """Sums may be taken in another order."""
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("name", CASES)
def test_one_graph_serves_several_sizes(device, name):
    call, backend = CASES[name][0], "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(lambda *args: call(*args), backend=backend, fullgraph=True, dynamic=True)
    for n, stance in [(5, "default"), (9, "fail_on_recompile")]:
        args = arguments(name, n, device)
        with torch.compiler.set_stance(stance):
            assert_same(with_gradients(compiled, args), with_gradients(call, args))


def test_the_ops_with_no_gradient_stay_in_the_graph(device):
    def step(q, pages, table, lengths, rows):
        ops.scatter_rows(pages[0, 0], lengths - 1, rows)
        return ops.copy(ops.paged_attention(q, pages, pages, table, lengths), torch.empty_like(q))

    q, pages, rows = (torch.randn(each).to(device, torch.float16) for each in [(1, 2, 1, 32), (3, 1, 16, 32), (1, 32)])
    table, lengths = (torch.tensor(each, dtype=torch.int32, device=device) for each in ([[0, 2]], [9]))
    compiled, copy = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True), pages.clone()
    assert_same((compiled(q, pages, table, lengths, rows), pages), (step(q, copy, table, lengths, rows), copy))


@pytest.mark.parametrize("name", ["matmul", "grouped_matmul", "conv", "attention", "linear_cross_entropy"])
def test_autocast(device, name):
    call, args = CASES[name][0], arguments(name, 5, device, torch.float32)
    operands = 3 if name == "attention" else 2
    expected = with_gradients(lambda *args: call(*[x.half() for x in args[:operands]], *args[operands:]), args)
    for each in (call, torch.compile(lambda *args: call(*args), backend="aot_eager", fullgraph=True)):
        assert_same(with_gradients(torch.autocast(device, torch.float16)(each), args), expected)


@pytest.mark.parametrize("name", CASES)
def test_opcheck(device, name):
    args = arguments(name, 5, device)[: 2 if name == "matmul" else None]
    if name == "matmul":
        args[1] = args[1].detach().T.requires_grad_()
    operator = tj.torch_op(f"test_{device}::every_{name}", getattr(ops, name))
    torch.library.opcheck(operator, args, atol=1e-2, rtol=1e-2)
    assert_same(with_gradients(operator, args), with_gradients(getattr(ops, name), args))
    if name == "matmul":
        with torch.autocast(device, torch.float16):
            assert_same(operator(*(each.float() for each in args)), operator(*args))


@pytest.mark.parametrize("name", CASES)
def test_jax(device, name):
    jax = pytest.importorskip("jax")
    if device == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("needs a JAX with CUDA")
    call, args, place = CASES[name][0], arguments(name, 5, device), jax.devices(device)[0]

    @jax.jit
    def traced(*arrays):
        result, pull_back = jax.vjp(call, *arrays)
        return result, *(each for each in pull_back(result) if each.dtype != jax.float0)

    found = traced(*(jax.device_put(each.detach().cpu().numpy(), place) for each in args))
    assert_same([torch.tensor(jax.device_get(each), device=device) for each in found], with_gradients(call, args))


@pytest.mark.parametrize("name", ["matmul", "attention", "layer_norm"])
@pytest.mark.gpu
def test_an_eager_training_step_in_a_cuda_graph(name):
    call, args, stream = CASES[name][0], arguments(name, 5, "cuda"), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        with_gradients(call, args)
    torch.cuda.current_stream().wait_stream(stream)
    gc.collect()  # an earlier test's graph must not be destroyed during this capture
    graph, unused = torch.cuda.CUDAGraph(), tj.to_device(np.zeros(1))
    with torch.cuda.graph(graph, stream=stream):
        del unused  # but an array of ours may be
        captured = with_gradients(call, args)
    with torch.no_grad():
        args[0].mul_(-1)
    graph.replay()
    assert_same(captured, with_gradients(call, [each.detach().requires_grad_() for each in args]))


def test_one_graph_serves_layers_of_one_quantised_format(device):
    def layer(x, w):
        return ops.matmul(ops.quantize(x, "fp8", group=128), w.T)

    graphs, x = [], torch.randn(4, 64, device=device)
    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for group in (None, None, 128):
        w = ops.quantize(torch.randn(16, 64, device=device), "fp8", group=group)
        assert torch.equal(compiled(x, w), layer(x, w))
    assert len(graphs) == 2
