import math

import pytest
from ops.against_torch import deterministic, randn, torch

import tmajit as tj
from tmajit import ops

F = torch.nn.functional

SHAPES = {
    "matrices": ((72, 88), (88, 40)),
    "shared weights": ((2, 3, 24, 32), (32, 16)),
    "shared left": ((24, 32), (3, 32, 16)),
    "batch of one": ((3, 24, 32), (1, 32, 16)),
    "batched": ((3, 24, 32), (3, 32, 16)),
    "crossed batches": ((2, 1, 8, 16), (3, 16, 8)),
    "two vectors": ((40,), (40,)),
    "vector on the left": ((32,), (2, 32, 24)),
    "vector on the right": ((2, 24, 32), (32,)),
    "odd": ((5, 7), (7, 3)),
    "nothing to sum": ((8, 0), (0, 8)),
    "no rows": ((0, 8), (8, 8)),
    "no batch": ((0, 8, 8), (8, 8)),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", SHAPES)
def test_shapes(trial, name):
    trial.check(ops.matmul, lambda a, b: a @ b, a=randn(*SHAPES[name][0]), b=randn(*SHAPES[name][1], seed=1))


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_gradient_has_its_operands_type_and_layout(trial, dtype):
    a, w = randn(24, 32, dtype=dtype), randn(16, 32, dtype=dtype)
    gradients = trial.check(ops.matmul, lambda a, b: a @ b, a=a, b=w.T)
    assert gradients["a"].is_contiguous() and gradients["b"].T.is_contiguous()


ACTIVATIONS = {
    "relu": ("relu", F.relu),
    "gelu": ("gelu", F.gelu),
    "gelu_tanh": ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
    "silu": ("silu", F.silu),
    "own": (lambda x: tj.maximum(x, 0) ** 2, lambda x: F.relu(x) ** 2),
    "none": (None, lambda x: x),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("has_residual", [True, False])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_epilogue(trial, name, has_residual):
    activation, theirs = ACTIVATIONS[name]
    inputs = {"a": randn(2, 24, 32, scale=0.3), "b": randn(32, 40), "bias": randn(40)}
    trial.check(
        lambda **given: ops.matmul(**given, activation=activation, scale_a=0.5),
        lambda a, b, bias, residual=0: theirs(a @ b / 2 + bias) + residual,
        **inputs | ({"residual": randn(2, 24, 40)} if has_residual else {}),
    )


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(), (40,), (24, 1), (2, 1, 40), (1, 24, 40)])
def test_a_residual_broadcasts(trial, shape):
    inputs = {"a": randn(2, 24, 32), "b": randn(32, 40), "residual": randn(*shape, dtype=torch.float32)}
    trial.check(ops.matmul, lambda a, b, residual: a @ b + residual, frozen="ab", **inputs)


@pytest.mark.thorough
@pytest.mark.parametrize("shapes", [((24,), (40,)), ((24, 1), ()), ((1,), (1, 40))])
def test_scales(trial, shapes):
    def theirs(a, b, scale_a, scale_b):
        return F.silu(a @ b * scale_a.reshape(-1, 1) * scale_b)

    scale_a, scale_b = (randn(*shape, dtype=torch.float32) for shape in shapes)
    a, b = randn(2, 24, 32, dtype=torch.float32), randn(32, 40, dtype=torch.float32)
    trial.check(lambda **x: ops.matmul(**x, activation="silu"), theirs, a=a, b=b, scale_a=scale_a, scale_b=scale_b)


@pytest.mark.thorough
def test_a_wider_result_and_integer_operands(trial):
    wider = {"a": randn(24, 32), "b": randn(32, 40), "bias": randn(40, dtype=torch.float32)}
    trial.check(lambda **x: ops.matmul(**x, out_dtype=tj.float32), lambda a, b, bias: a @ b + bias, **wider)
    a, b = (randn(*shape, scale=3).to(torch.int8) for shape in ((24, 32), (32, 40)))
    trial.check(
        lambda **given: ops.matmul(**given, activation="relu"),
        lambda a, b, bias, scale_b: F.relu(a.double() @ b.double() * scale_b + bias),
        a=a,
        b=b,
        bias=wider["bias"],
        scale_b=randn(40, dtype=torch.float32, seed=1),
    )


@pytest.mark.thorough
def test_relu_stops_an_infinite_gradient(trial):
    inputs = {"a": -torch.ones(8, 8), "b": torch.ones(8, 8)}
    _, gradients = trial(lambda a, b: ops.matmul(a, b, activation="relu"), inputs, (), torch.full((8, 8), math.inf))
    assert not gradients["a"].any()


@pytest.mark.thorough
def test_what_has_no_gradient_raises():
    a = randn(16, 16).requires_grad_()
    with pytest.raises(tj.CompileError, match="no derivative"):
        ops.matmul(a, a, activation=lambda x: x - x.max(1, keepdims=True)).sum().backward()
    narrow = a.to(torch.float8_e4m3fn)
    with pytest.raises(tj.GradientError, match="`a`, which is float8"):
        ops.matmul(narrow, narrow.detach()).sum().backward()


def grouped(x, w, offsets, index=None):
    rows = x if index is None else x[index.long()] * (index >= 0)[:, None]
    position = torch.arange(len(rows))[:, None]
    return sum(rows @ w[g] * ((offsets[g] <= position) & (position < offsets[g + 1])) for g in range(len(w)))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("is_gathered", [True, False])
def test_grouped_matmul(trial, is_gathered, is_transposed):
    w = randn(4, 24, 40).mT if is_transposed else randn(4, 40, 24)
    inputs = {"x": randn(150, 40), "w": w, "offsets": torch.tensor([2, 80, 80, 85, 145])}
    if is_gathered:
        inputs["index"] = (torch.arange(150) * 7 % 50 - 1).int()
    assert trial.check(ops.grouped_matmul, grouped, **inputs)["w"].stride() == w.stride()


@pytest.mark.thorough
def test_one_groups_nan_stays_out_of_the_others_weights(trial):
    x = randn(100, 16)
    x[70] = math.nan
    _, gradients = trial(ops.grouped_matmul, {"x": x, "w": randn(2, 16, 16), "offsets": torch.tensor([0, 70, 100])})
    assert gradients["w"][0].isfinite().all() and gradients["w"][1].isnan().all()


def gathered(table, index):
    return table[index.clamp(0, len(table) - 1)] * ((index >= 0) & (index < len(table)))[:, None]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("is_deterministic", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("rows", "width"), [(200, 64), (10, 13)])
def test_gather_rows(trial, rows, width, dtype, is_deterministic):
    index = torch.tensor([4, 4, 9, 200, -1, 0, 4, 150] * 5)
    with deterministic(is_deterministic):
        trial.check(ops.gather_rows, gathered, table=randn(rows, width, dtype=dtype), index=index)


@pytest.mark.thorough
@pytest.mark.parametrize("rows", [2, 5000])
def test_repeated_rows_are_summed_in_float32(trial, rows):
    inputs = {"table": randn(rows, 8), "index": torch.ones(1024, dtype=torch.int64)}
    _, gradients = trial(ops.gather_rows, inputs, upstream=torch.ones(1024, 8, dtype=torch.bfloat16))
    assert (gradients["table"][1] == 1024).all()  # a sum in bfloat16 stops at 256


@pytest.mark.thorough
def test_a_deterministic_sum_does_not_depend_on_its_order(trial):
    upstream = randn(600, 8, dtype=torch.float32) * torch.exp2(randn(600, 8, dtype=torch.float32, seed=1) * 20).round()
    upstream[300:, :2] = -upstream[:300, :2]  # so that any rounding on the way shows
    upstream[:3, 7] = torch.tensor([math.inf, -math.inf, math.nan])
    table, index = randn(3, 8, dtype=torch.float32), torch.arange(600) % 3
    with deterministic():
        first, second = (
            trial(ops.gather_rows, {"table": table, "index": index[order]}, upstream=upstream[order])[1]["table"]
            for order in (torch.arange(600), randn(600, dtype=torch.float32).argsort())
        )
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    expected = torch.zeros(3, 8, dtype=torch.float64).index_add(0, index, upstream.double())
    torch.testing.assert_close(first[:, 2:].double(), expected[:, 2:], rtol=1e-6, atol=0, equal_nan=True)
    assert not first[:, :2].any()
