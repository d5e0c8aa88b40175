"""Plain calls under torch.compile."""

import functools
import sys
import textwrap

import pytest
from integrations.differentiable import linear, mapped, product, several
from runtime import programs, whole_programs

import tmajit as tj
from tmajit import ops

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("error:Dynamo")
centred = tj.kernel(whole_programs.centred)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.compiler.reset()
    return request.param


def leaf(device, *shape):
    return (torch.arange(float(torch.Size(shape).numel()), device=device).reshape(shape) % 5 - 2).requires_grad_()


def compiled(function, device, graphs=None, **settings):
    """Inductor takes long on the CPU."""
    inner = torch._dynamo.lookup_backend("inductor" if device == "cuda" else "aot_eager")

    def backend(graph, inputs):
        if graphs is not None:
            graphs.append(graph)
        return inner(graph, inputs)

    return torch.compile(function, backend=backend, **{"fullgraph": True, "dynamic": True} | settings)


def test_one_graph_serves_every_size_with_gradients(device):
    def model(a, b):
        doubled, tripled, signs = several(product(a + 1, b=b))
        return (doubled.T * tripled * signs).sum() + mapped(a[0], 0.5, schedule=tj.Schedule(warps=2)).sum()

    def expected(a, b):
        y = (a + 1) * b
        return (6 * y * y * torch.where(y < 0, -1, 1)).sum() + torch.exp(0.5 * a[0]).sum()

    ours = compiled(model, device, graphs := [])
    for shape in [(4, 8), (3, 40), (5, 12)]:
        a, b = leaf(device, *shape), leaf(device, *shape)
        found, wanted = ours(a, b), expected(a, b)
        torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(torch.autograd.grad(found, (a, b)), torch.autograd.grad(wanted, (a, b)))
    assert len(graphs) == 1


@pytest.mark.thorough
def test_only_what_the_backward_function_reads_is_saved(device):
    a, b, saved = leaf(device, 4, 8), leaf(device, 4, 8).detach(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        y = compiled(product, device)(a, b)
    y.sum().backward()
    assert torch.equal(a.grad, b) and [each.data_ptr() for each in saved] == [b.data_ptr()]


def shifted_by(amount):
    return lambda tile: tile + amount


def scaled(tile, factor):
    return tile * factor


class Shift(torch.nn.Module):
    def __init__(self, amount):
        super().__init__()
        self.amount = amount

    def shift(self, tile):
        return tile + self.amount

    def forward(self, x):
        return mapped(x, function=self.shift) + mapped(x, function=lambda tile: tile + self.amount)


def test_functions_as_constants(device):
    x = torch.zeros(8, device=device)
    given = compiled(lambda x, function: mapped(x + 1, function=function), device)
    for function, expected in [(shifted_by(1), 2), (shifted_by(2), 3), (functools.partial(scaled, factor=7), 7)]:
        assert given(x, function).tolist() == [expected] * 8
    inner = compiled(lambda x, amount: mapped(x, function=lambda tile, one=1: tile + amount * one), device)
    for amount in (2, 3, 0.5, 0.25):
        assert inner(x, amount).tolist() == [amount] * 8
    layers, call = [Shift(2.0), Shift(3.0)], compiled(lambda layer, x: layer(x), device)
    assert [call(layer, x)[0] for layer in layers] == [4, 6]
    layers[0].amount = 5.0
    assert call(layers[0], x)[0] == 10


@pytest.mark.thorough
def test_results_of_every_form(device):
    halves, by_length = tj.kernel(whole_programs.halves), tj.kernel(whole_programs.by_length)

    def model(x):
        out = torch.zeros(2, x.shape[0], device=x.device)
        mapped(x, out=out[1], function=abs).add_(1)
        return *halves(x), by_length(x), out

    ours = compiled(model, device, graphs := [])
    for size in (128, 256, 20, 48):
        x = torch.arange(float(size), device=device)
        torch.testing.assert_close(ours(x), model(x))
    assert len(graphs) == 2


@pytest.mark.thorough
def test_a_static_size_is_guarded(device):
    @tj.kernel
    def sevens(x):
        return tj.allocate(tj.static(x.shape[0]) + 1, x.dtype, fill=7)

    ours = compiled(lambda x: sevens(x).sum(), device)
    assert [ours(torch.zeros(size, device=device)) for size in (4, 6)] == [35, 49]


@pytest.mark.thorough
def test_an_op_needs_no_new_graph_for_other_tiles(device):
    ours = compiled(lambda x: ops.rms_norm(ops.softmax(x), x[0], 0), device, graphs := [])
    for shape in [(3, 8), (2, 40)]:
        x = torch.ones(shape, device=device)
        torch.testing.assert_close(ours(x), x)
    assert len(graphs) == 1


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "call",
    [
        lambda x: centred(x)[0],
        lambda x: mapped(x, function=abs),
        lambda x: mapped(x, out=torch.empty_like(x)),
    ],
    ids=["no backward function", "refused by it", "out"],
)
def test_a_missing_gradient_raises_only_when_it_is_asked_for(device, call):
    x = leaf(device, 8)
    y = compiled(lambda x: call(x) + x, device)(x)
    torch.testing.assert_close(y, call(x) + x)
    with pytest.raises(tj.GradientError, match="derivative"):
        y.sum().backward()


@pytest.mark.thorough
def test_a_size_that_depends_on_data(device):
    def model(x):
        return ops.softmax(x[x[:, 0] > 0]).sum(0)

    x = leaf(device, 6, 8).detach()
    torch.testing.assert_close(compiled(model, device)(x), model(x))


@pytest.mark.thorough
@pytest.mark.parametrize("checkpoints", [False, True])
def test_dropout_is_drawn_anew_and_its_gradient_follows(device, checkpoints):
    def attend(v):
        return ops.attention(torch.zeros_like(v), torch.zeros_like(v), v, dropout=0.5)

    def model(v):
        return torch.utils.checkpoint.checkpoint(attend, v, use_reentrant=False) if checkpoints else attend(v)

    ours, v = compiled(model, device), torch.eye(16, dtype=torch.float16, device=device)[None, None].requires_grad_()
    first, weights = ours(v), ours(v)
    assert not torch.equal(first, weights)
    torch.testing.assert_close(torch.autograd.grad(weights, v, v)[0], weights.mT)


@pytest.mark.thorough
def test_what_a_graph_cannot_hold_breaks_it(device):
    class Unknown:
        def __call__(self, tile):
            return tile + 1

    ours = compiled(lambda x: mapped(x * 2, function=Unknown()) * 2, device, graphs := [], fullgraph=False)
    assert ours(torch.ones(8, device=device)).tolist() == [6] * 8 and len(graphs) > 1


def test_a_changed_result_is_never_taken_for_the_old_one(device):
    state = {"dtype": tj.float32}

    @tj.kernel
    def ones(x):
        return tj.allocate(x.shape, state["dtype"], fill=1)

    ours, x = compiled(lambda x: ones(x) + 1, device), torch.zeros(8, device=device)
    assert ours(x).tolist() == [2] * 8
    state["dtype"] = tj.int32
    with pytest.raises(tj.Error, match="returns other tensors"):
        ours(x)


@pytest.mark.parametrize("as_operator", [False, True])
def test_state_may_change_between_steps_but_not_between_their_passes(device, as_operator):
    state, x = {"factor": 2.0}, leaf(device, 8)

    def scaled(tile):
        return tile * state["factor"]

    operator = as_operator and tj.torch_op(f"test_{device}::scaled", linear, function=scaled)
    ours = compiled(lambda x: operator(x) if operator else linear(x, function=scaled), device)
    for state["factor"] in (2.0, 3.0):
        assert (torch.autograd.grad(ours(x).sum(), x)[0] == state["factor"]).all()
    loss, state["factor"] = ours(x).sum(), 4.0
    with pytest.raises(tj.GradientError, match="has changed since the call"):
        loss.backward()


def test_an_operator_has_its_kernels_gradient(device):
    a, b = leaf(device, 4, 8), leaf(device, 4, 8).detach()
    for kernel, args in [(product, (a, b)), (several, (a,))]:
        operator = tj.torch_op(f"test_{device}::{kernel.__name__}", kernel)
        torch.library.opcheck(operator, args)
        ours, plain = (torch.autograd.grad(each(*args)[0].sum(), args[0]) for each in (operator, kernel))
        torch.testing.assert_close(ours, plain)


_SCRIPT = """
    {imports}
    from torch._dynamo.utils import counters

    @tj.kernel
    def scale(x):
        y = tj.allocate(x.shape[0] + {extra}, x.dtype)
        tj.store(y, 0, {factor} * tj.load(x, 0, 16))
        return y

    @scale.gradient
    def _(dy, y, x):
        dx = tj.allocate(x.shape, x.dtype)
        tj.store(dx, 0, {slope})
        return dict(x=dx)

    x = torch.ones(8, device="{device}", requires_grad=True)
    y = torch.compile(lambda x: scale(x), fullgraph=True)(x)
    y.backward(torch.ones_like(y))
    print("found", len(y), y[0].item(), x.grad[0].item(), counters["inductor"]["fxgraph_cache_hit"] > 0)
"""


@pytest.mark.thorough
def test_inductors_caches_serve_no_stale_kernel(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    orders = ["import tmajit as tj, torch", "import torch._dynamo, tmajit as tj"]
    versions = [
        (0, 2, "2 * tj.load(dy, 0, 16)", "8 2.0 2.0 False"),
        (0, 3, "3 * tj.load(dy, 0, 16)", "8 3.0 3.0 True"),
        (1, 3, "tj.load(y, 0, 16) + 1", "9 3.0 4.0 False"),
    ]
    for number, (extra, factor, slope, expected) in enumerate(versions):
        fields = {"imports": orders[number % 2], "extra": extra, "factor": factor, "slope": slope, "device": device}
        (tmp_path / "model.py").write_text(textwrap.dedent(_SCRIPT).format(**fields))
        assert f"found {expected}" in programs.output_of(programs.start_python(tmp_path / "model.py"))


@pytest.mark.gpu
def test_cuda_graphs():
    torch.compiler.reset()
    ours = torch.compile(lambda a, b: product(a + 1, b).sum(), mode="reduce-overhead", fullgraph=True)
    for step in range(4):
        a, b = leaf("cuda", 4, 8), leaf("cuda", 4, 8).detach() + step
        torch.compiler.cudagraph_mark_step_begin()
        loss = ours(a, b)
        assert loss == ((a + 1) * b).sum()
        loss.backward()
        assert torch.equal(a.grad, b)


def test_dynamo_never_walks_the_table_of_modules(monkeypatch):
    """PyTorch 2.11 imports modules as it does so, and then fails."""
    builder, seen = torch._dynamo.variables.builder.VariableBuilder, []
    wrap = builder._wrap
    monkeypatch.setattr(builder, "_wrap", lambda self, value: seen.append(value) or wrap(self, value))
    torch.compiler.reset()

    def model(x, targets):
        q = x.detach()[None, None]
        return ops.linear_cross_entropy(x, x, targets), ops.attention(q, q, q, dropout=0.1)

    compiled(model, "cpu", dynamic=False)(leaf("cpu", 16, 16).bfloat16(), torch.arange(16))
    assert seen and not any(value is sys.modules for value in seen)
