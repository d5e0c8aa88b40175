"""`torch.compile(backend="tmajit")`."""

import copy
import math
import tomllib
from functools import partial
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
F, nn = torch.nn.functional, torch.nn

from tmajit import ops  # noqa: E402
from tmajit.integrations.inductor import attention, backend  # noqa: E402
from tmajit.integrations.inductor.nodes import example, name_of  # noqa: E402


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    torch.compiler.reset()
    torch.manual_seed(0)
    return request.param


def normal(device, *shape, scale=1.0):
    return (scale * torch.randn(shape)).to(device, torch.bfloat16)


def outline(module):
    """Our calls in capitals, and what is left for Inductor."""
    calls = [node for node in module.graph.nodes if node.op.startswith("call") and name_of(node) != "getitem"]
    calls = [node for node in calls if isinstance(example(node), torch.Tensor)]
    return " ".join(name_of(node) or node.target.__name__.upper() for node in calls)


def rewritten_module(function, *args, simulates=True):
    """Its graph, which does not run."""
    graphs = []

    def record(module, inputs):
        graphs.append(copy.copy(module))
        return lambda *inputs: module.graph.output_node().args[0]

    torch.compiler.reset()
    torch.compile(function, backend=record, fullgraph=True, dynamic=False)(*args)
    backend.rewrite(graphs[0], simulates=simulates)
    return graphs[0]


def rewritten(function, *args, simulates=True):
    return outline(rewritten_module(function, *args, simulates=simulates))


def spelled_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def added_in_place(x, w, b):
    y = x @ w
    y += x
    return y


def added_to_the_input(x, w, b):
    x += x @ w
    return x


def mutated_between(x, w, b):
    y = x @ w
    x.zero_()
    return y + x


def used_twice(x, w, b):
    y = x @ w * 2
    return y.relu(), y


def gated(x, w, b):
    return F.silu(x @ w) * F.linear(x, w)


def changed_by_a_view(x, w, b):
    y = x @ w
    x[:2].zero_()
    return y.relu()


def stale_name(x, w, b):
    y = x @ w
    z = y * 2
    y.relu_()
    return y + z


def operand_changed_later(x, w, b):
    scale = b + 1
    y = x @ w * scale
    scale.zero_()
    return y.relu() + scale


def result_changed_later(x, w, b):
    hidden = (x @ w).relu()
    y = hidden @ w
    hidden.zero_()
    return y.relu()


def without_gradient(x, w, b):
    with torch.no_grad():
        y = x @ w
    return y + x


def changed_with_no_new_version(x, w, b):
    y = x @ w
    torch._foreach_mul_([x], 2)
    return y.relu()


def statistic_changed(x, w, b):
    y = F.linear(x, w, b)
    return F.batch_norm(x, b, b + 1, training=True), y.relu()


def with_tangent(x, w, b):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.make_dual(x, x * 2) @ w


_PRODUCTS = {
    "linear": (lambda x, w, b: F.gelu(F.linear(x, w, b), approximate="tanh") + x, "FUSED"),
    "gpt2": (lambda x, w, b: spelled_gelu(torch.addmm(b, x, w).view(2, -1, 64)), "FUSED view"),
    "bias": (lambda x, w, b: x + F.dropout((x @ w + b).relu_(), training=False), "FUSED"),
    "batched": (lambda x, w, b: x.view(2, 4, 64).repeat(1, 16, 1) @ w[None] / 8, "view repeat PRODUCT"),
    "in place": (added_in_place, "FUSED"),
    "into the input": (added_to_the_input, "FUSED iadd"),
    "mutated between": (mutated_between, "FUSED zero_ add"),
    "used twice": (used_twice, "FUSED relu"),
    "broadcast": (lambda x, w, b: x @ w + x[:, :1], "FUSED add"),
    "gated": (gated, "FUSED FUSED"),
    "many operands": (lambda x, w, b: ((x @ w * b - x) * b + x).relu() / 2 - b, "FUSED sub"),
    "changed by a view": (changed_by_a_view, "FUSED zero_ relu"),
    "stale name": (stale_name, "FUSED mul relu_ add"),
    "operand changed later": (operand_changed_later, "add FUSED zero_ relu add"),
    "result changed later": (result_changed_later, "FUSED FUSED zero_ relu"),
    "without gradient": (without_gradient, "FUSED add"),
    "normed": (lambda x, w, b: F.layer_norm(F.linear(x, w, b) + x, (64,)), "FUSED add layer_norm"),
    "dropout": (lambda x, w, b: F.dropout(x @ w, 1.0) + x, "FUSED dropout add"),
    "alpha": (lambda x, w, b: torch.addmm(b, x, w, alpha=2), "addmm"),
    "narrow": (lambda x, w, b: x @ w[:, :8], "matmul"),
    "unaligned": (lambda x, w, b: x @ F.pad(w, (0, 1)), "pad matmul"),
    "odd vocabulary": (lambda x, w, b: F.linear(x, F.pad(w, (0, 0, 0, 4099))), "pad FUSED"),
    "data dependent": (lambda x, w, b: x[x[:, 0] > 0] @ w, "gt matmul"),
    "float32": (lambda x, w, b: x.float() @ w.float(), "float float matmul"),
}
_MUTATING = ("into the input", "mutated between", "changed by a view", "operand changed later", "result changed later")


@pytest.mark.sampled(5)
@pytest.mark.parametrize(("function", "expected"), _PRODUCTS.values(), ids=_PRODUCTS)
def test_which_products_are_taken(function, expected):
    assert rewritten(function, normal("cpu", 8, 64), normal("cpu", 64, 64), normal("cpu", 64)) == expected


@pytest.mark.sampled(2)
@pytest.mark.parametrize("function", [changed_with_no_new_version, statistic_changed])
def test_a_product_never_waits_past_a_write_that_no_version_counts(function):
    found = rewritten(function, normal("cpu", 8, 64), normal("cpu", 64, 64), normal("cpu", 64))
    assert found.startswith("FUSED") and found.endswith("relu")


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: torch.vmap(lambda row: row * (x @ w))(x),
        lambda x, w, b: torch.func.grad(lambda w: (x @ w).sum())(w),
        with_tangent,
        lambda x, w, b: (x @ w).unsqueeze_(0),
    ],
    ids=["vmap", "grad", "tangent", "unsqueeze_"],
)
def test_graphs_that_are_left_to_inductor_whole(function):
    assert "matmul" in rewritten(function, normal("cpu", 8, 64), normal("cpu", 64, 64), normal("cpu", 64))


def test_cpu_tensors_and_slow_gradients_are_left_to_inductor():
    x, w = normal("cpu", 8, 64), normal("cpu", 64, 64).requires_grad_()
    assert rewritten(lambda x, w: F.gelu(x @ w), x, w, simulates=False) == "matmul gelu"
    assert rewritten(lambda x, w: F.gelu(x @ w), x, w) == "PRODUCT gelu"


def check(function, args, parameters=(), *, expected, dynamic=False):
    """Against PyTorch's own, in the same types. Inductor takes long on the CPU, so it runs only on a GPU."""
    outlines = []

    def rewrite_and_run(module, inputs):
        backend.rewrite(module, simulates=True)
        outlines.append(outline(module))
        return torch._dynamo.lookup_backend("inductor" if args[0].is_cuda else "aot_eager")(module, inputs)

    found = []
    for each in (torch.compile(function, backend=rewrite_and_run, fullgraph=True, dynamic=dynamic), function):
        results = each(*[x if x.requires_grad else x.clone() for x in args])
        listed = list(results) if isinstance(results, tuple) else [results]
        if listed[0].requires_grad:
            leaves = [x for x in (*args, *parameters) if x.requires_grad]
            listed += torch.autograd.grad(listed[0], leaves, torch.ones_like(listed[0]).cumsum(-1).cos())
        found.append(listed)
    assert expected in outlines[0]
    assert found[0][0].stride() == found[1][0].stride()
    for ours, theirs in zip(*found, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours.float() - theirs.float()).norm() <= 0.03 * theirs.float().norm()


@pytest.mark.thorough
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", list(_PRODUCTS)[:16])
def test_products(device, name, trains):
    x, w, b = normal(device, 8, 64), normal(device, 64, 64, scale=0.125), normal(device, 64)
    function, expected = _PRODUCTS[name]
    trains = trains and name not in (*_MUTATING, "without gradient")
    check(
        function,
        (x, w.requires_grad_(trains), b.requires_grad_(trains and name in ("linear", "gpt2", "bias"))),
        expected="PRODUCT" if trains else expected,
    )


def test_a_layer_trains_under_autocast(device):
    layer = nn.Linear(64, 64).to(device)
    with torch.autocast(device, torch.bfloat16):
        x = normal(device, 2, 4, 64).float()
        check(lambda x: F.relu(layer(layer(x))), (x,), [layer.weight, layer.bias], expected="PRODUCT", dynamic=True)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (16, 16, {"is_causal": True}),
        (8, 24, {"is_causal": True}),
        (24, 8, {"is_causal": True}),
        (8, 24, {"attn_mask": "bool", "scale": 0.25}),
    ],
)
def test_attention(device, queries, keys, options):
    q, k, v = (normal(device, 1, *shape, 32).requires_grad_() for shape in [(queries, 2), (keys, 1), (keys, 1)])
    if "attn_mask" in options:
        options = options | {"attn_mask": torch.arange(keys, device=device)[None] % 3 != 1}

    def function(q, k, v):
        heads = (each.transpose(1, 2) for each in (q, k, v))
        return F.scaled_dot_product_attention(*heads, enable_gqa=True, **options).transpose(1, 2).flatten(2)

    check(function, (q, k, v), expected="ATTENTION")


@pytest.mark.thorough
def test_a_head_that_grows_too_wide_gets_a_new_graph(device):
    outlines = []

    def record(module, inputs):
        backend.rewrite(module, simulates=True)
        outlines.append(outline(module))
        return lambda *inputs: [None]

    compiled = torch.compile(lambda q: F.scaled_dot_product_attention(q, q, q), backend=record, dynamic=True)
    for width in (32, 40, 264):
        compiled(normal(device, 2, 3, 4, width))
    assert outlines == ["ATTENTION", "scaled_dot_product_attention"]


@pytest.mark.thorough
def test_autocast_rounds_a_mask_too(device):
    mask = torch.tensor([[0], [torch.finfo(torch.float32).min]], device=device).repeat(1, 8)
    q, k = (normal(device, 1, 1, length, 32).float() for length in (2, 8))
    with torch.autocast(device, torch.bfloat16):
        check(lambda q, k: F.scaled_dot_product_attention(q, k, k, mask), (q, k), expected="ATTENTION")


@pytest.mark.thorough
def test_an_index_is_no_new_axis(device):
    def function(q, k):
        repeated = k[2].expand(3, 2, 2, 5, 32).reshape(3, 4, 5, 32)
        return F.scaled_dot_product_attention(q, repeated, repeated)

    check(function, (normal(device, 3, 4, 3, 32), normal(device, 3, 2, 5, 32)), expected="ATTENTION")


def causal_then_changed(i, j, kept):
    mask = j <= i
    mask[:, 3] = True
    return mask


def changed_after_joining(i, j, kept):
    row = kept.clone()
    mask = (j <= i) & row
    row.fill_(True)
    return mask


# For 12 queries and 20 keys: each mask, the window that it becomes, and the shape of what is left of it.
_MASKS = {
    "top left": (lambda i, j, kept: j <= i, (None, 0), (12, 20)),
    "bottom right": (lambda i, j, kept: j <= i + 8, (None, 0), None),
    "everything": (lambda i, j, kept: (i >= 0).expand(2, 1, 12, 20), (None, None), None),
    "nothing": (lambda i, j, kept: i < 0, (0, 0), (12, 1)),
    "band": (lambda i, j, kept: (j <= i + 10) & (j > i + 3), (4, 2), None),
    "padded": (lambda i, j, kept: i.new_ones((), dtype=torch.bool) & (j <= i + 8) & kept, (None, 0), (2, 1, 1, 20)),
    "with holes": (lambda i, j, kept: (j <= i + 8) & (j % 2 == 0) & kept, (None, 0), (2, 1, 12, 20)),
    "either": (lambda i, j, kept: (j <= i + 8) | kept, (None, None), (2, 1, 12, 20)),
    "changed": (causal_then_changed, (None, None), (12, 20)),
    "changed after joining": (changed_after_joining, (None, None), (2, 1, 12, 20)),
}


def masked(rule, q, k, v, kept):
    """As transformers writes it, with the keys' heads repeated."""
    mask = rule(torch.arange(12, device=q.device)[:, None], torch.arange(20, device=q.device), kept)
    keys, values = (each[:, :, None].expand(2, 1, 2, 20, 32).reshape(2, 2, 20, 32) for each in (k, v))
    return F.scaled_dot_product_attention(q, keys, values, mask)


def masked_arguments(device):
    kept = torch.arange(20, device=device) < torch.tensor([20, 13], device=device).view(2, 1, 1, 1)
    return *(normal(device, 2, *shape, 32) for shape in [(2, 12), (1, 20), (1, 20)]), kept


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("rule", "window", "rest"), _MASKS.values(), ids=_MASKS)
def test_a_mask_that_follows_from_sizes_becomes_a_window(rule, window, rest):
    module = rewritten_module(partial(masked, rule), *masked_arguments("cpu"))
    (call,) = module.graph.find_nodes(op="call_function", target=attention.attention)
    _, k, _, mask, *_ = map(example, call.args)
    assert (call.kwargs["window"], None if mask is None else mask.shape, k.shape[1]) == (window, rest, 1)


@pytest.mark.thorough
@pytest.mark.parametrize("name", [name for name in _MASKS if name != "nothing"])
def test_masks(device, name):
    *operands, kept = masked_arguments(device)
    check(partial(masked, _MASKS[name][0]), (*(each.requires_grad_() for each in operands), kept), expected="ATTENTION")


@pytest.mark.thorough
def test_attention_reaches_the_next_projection_with_no_copy(device):
    q = normal(device, 1, 8, 2, 32).transpose(1, 2)
    result = ops.attention(q, q, q, like_q=True)
    assert result.transpose(1, 2).is_contiguous()
    torch.testing.assert_close(result, ops.attention(q, q, q))


@pytest.mark.thorough
@pytest.mark.parametrize("trains", [False, True])
def test_a_convolution_with_its_batch_norm(device, trains):
    block = nn.Sequential(nn.Conv2d(32, 32, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU(inplace=True))
    for statistic in (block[1].running_mean, block[1].running_var, block[1].weight, block[1].bias):
        statistic.data.uniform_(0.5, 1.5)
    block = block.to(device, torch.bfloat16).train(False).requires_grad_(trains)
    x = normal(device, 2, 32, 12, 12)
    assert "conv2d" in rewritten(block, x)
    x = x.contiguous(memory_format=torch.channels_last)
    assert rewritten(block, x) == ("CONVOLUTION batch_norm relu" if trains else "CONVOLUTION")
    check(block, (x,), [block[0].weight], expected="CONVOLUTION")


class Bottleneck(nn.Module):
    """In torchvision's order, where the shortcut comes between the last convolution and its sum."""

    def __init__(self):
        super().__init__()
        self.stem, self.last, self.shortcut = nn.Conv2d(3, 64, 3, 2, 1), nn.Conv2d(64, 64, 1), nn.Conv2d(64, 64, 1)
        self.norms = nn.ModuleList(nn.BatchNorm2d(64) for _ in range(3))
        for each in (*self.norms.parameters(), *self.norms.buffers()):
            each.data.copy_(torch.rand(each.shape) + 0.5)

    def forward(self, image):
        x = F.relu(self.norms[0](self.stem(image)), inplace=True)
        y = self.norms[1](self.last(x))
        y += self.norms[2](self.shortcut(x))
        return F.relu(y, inplace=True)


@pytest.mark.thorough
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_residual_block_is_three_calls(device, dynamic):
    block = Bottleneck().to(device, torch.bfloat16).eval().requires_grad_(False)
    image = normal(device, 2, 3, 12, 12).contiguous(memory_format=torch.channels_last)
    check(block, (image,), expected="CONVOLUTION PATCHES PATCHES", dynamic=dynamic)


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(2, 3, 17, 20), (2, 16, 9), (1, 2, 8, 4, 9)])
def test_windows_that_tile_an_image_are_a_product(device, shape):
    rank = len(shape) - 2
    window = {1: (4,), 2: (8, 4), 3: (4, 2, 4)}[rank]
    layer = getattr(nn, f"Conv{rank}d")(shape[1], 64, window, window).to(device, torch.bfloat16).requires_grad_(False)
    gains = normal(device, 64, *[1] * rank)
    check(lambda x: layer(x) * gains, (normal(device, *shape),), expected="PATCHES")


@pytest.mark.thorough
@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=pytest.mark.gpu)])
def test_the_entry_point_trains_a_checkpointed_block_through_inductor(device, mode):
    if mode and device == "cpu":
        pytest.skip("CUDA graphs need GPU tensors")
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    compiler = EntryPoint("tmajit", project["entry-points"]["torch_dynamo_backends"]["tmajit"], "").load()
    layers = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).to(device, torch.bfloat16)

    def loss(x):
        return (x + torch.utils.checkpoint.checkpoint(layers, x, use_reentrant=False)).float().square().mean()

    settings = {"mode": mode} if mode else {"options": {backend.SIMULATE: True}}
    compiled = torch.compile(loss, backend=compiler, fullgraph=True, **settings)
    for step in range(3):
        x = normal(device, 8, 64)
        torch.compiler.cudagraph_mark_step_begin()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            ours = torch.autograd.grad(compiled(x), layers.parameters())
        names = " ".join(event.name for event in profile.events())
        assert (step and mode) or ("tmajit::call_ops_matmul" in names and "tmajit::call_the_gradient_of" in names)
        for found, expected in zip(ours, torch.autograd.grad(loss(x), layers.parameters()), strict=True):
            assert (found.float() - expected.float()).norm() <= 0.03 * expected.float().norm()
