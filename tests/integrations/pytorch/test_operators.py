"""`tj.torch_op`."""

import math
import runpy
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Optional

import numpy as np
import pytest
from runtime import programs, whole_programs

import tmajit as tj

if TYPE_CHECKING:
    from torch import Tensor

torch = pytest.importorskip("torch")
EXAMPLES = Path(__file__).parents[3] / "examples"
LIKE_X = {"y": lambda x, *others: torch.empty_like(x)}
Count = int


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def test_the_example(capsys):
    runpy.run_path(str(EXAMPLES / "torch_custom_op.py"), run_name="__main__")
    assert "gradients match" in capsys.readouterr().out


def test_scalars_and_mutation(device):
    affine = tj.kernel(programs.affine)
    functional = tj.torch_op(f"test_{device}::affine", affine, outputs=LIKE_X)
    in_place = tj.torch_op(f"test_{device}::affine_", affine, mutates=["y"])

    @torch.compile(fullgraph=True, backend="aot_eager")
    def compiled(x):
        y = torch.zeros_like(x)
        in_place(x, y, 2.0, negate=True)
        return y + functional(x, shift=3)

    x = torch.arange(8.0, device=device)
    assert torch.equal(compiled(x), 3 - x)
    torch.library.opcheck(functional, (x, 0.5, 2))
    with pytest.raises(tj.ArgumentError, match="writes 'y', which its PyTorch operator does not declare"):
        tj.torch_op(f"test_{device}::undeclared", affine, mutates=["x"])(x, x.clone())
    for name, mutates in [("plain", ["y"]), ("a::b", []), ("a::b", ["z"]), ("a::b", ["scale"])]:
        with pytest.raises(tj.ArgumentError):
            tj.torch_op(name, affine, mutates=mutates)


def test_annotations_and_defaults_give_the_schema():
    def kernel(
        y,
        a: "Tensor | None",
        b: int | None,
        c: "Optional[float]",  # noqa: UP045
        d: "Count",
        e: int | float,
        f: Annotated[float, "metres"] = 1,
        g: Literal[1, 2] = 2,
        h=np.float32(0.5),  # noqa: B008
        i: "Tensor" = None,
        j: "bool | None" = True,
        k=-1e-300,
    ):
        pass

    tj.torch_op("test::annotated", tj.kernel(kernel), mutates="y")
    assert str(torch.ops.test.annotated.default._schema) == str(
        torch._C.parse_schema(
            "test::annotated(Tensor(a0!) y, Tensor? a, SymInt? b, float? c, SymInt d, Scalar e, float f=1, SymInt g=2, "
            "float h=0.5, Tensor? i=None, bool? j=True, float k=-1e-300) -> ()"
        )
    )


def test_the_languages_own_annotations():
    @tj.kernel
    def fill(y: tj.Tensor, value: tj.Scalar, count: tj.Index, bias: tj.Scalar | None):
        tj.store(y[:count], 0, tj.full(4, value if bias is None else value + bias))

    y = torch.zeros(4)
    tj.torch_op("test::typed_fill", fill, mutates="y")(y, 1.5, 3, 2)
    assert y.tolist() == [3.5, 3.5, 3.5, 0]


@pytest.mark.parametrize("default", [math.inf, -math.inf, math.nan, 5e-324])
def test_defaults_that_a_schema_cannot_spell(default):
    @tj.kernel
    def fill(x, y, value=default):
        y[0] = value

    operator, x, seen = tj.torch_op("test::fill", fill, outputs=LIKE_X), torch.zeros(1, requires_grad=True), []
    operator.register_autograd(lambda ctx, grad: None, setup_context=lambda ctx, inputs, output: seen.append(inputs[1]))
    np.testing.assert_equal([operator(x).item(), operator(x, 2).item()], [np.float32(default), 2])
    np.testing.assert_equal(seen, [default, 2])


def test_an_optional_mutated_tensor(device):
    @tj.kernel
    def double(x, y, total=None):
        tj.store(y, 0, 2 * tj.load(x, 0, 8))
        if total is not None:
            total[0] = tj.load(x, 0, 8).sum()

    operator = tj.torch_op(f"test_{device}::double", double, outputs=LIKE_X, mutates=["total"])
    x = torch.ones(8, device=device)
    for call in (operator, torch.compile(lambda *args: operator(*args), fullgraph=True, backend="aot_eager")):
        total = torch.zeros(1, device=device)
        assert call(x, total).tolist() == call(x).tolist() == call(x, None).tolist() == [2] * 8
        assert total.item() == 8 and total._version > 0


def test_a_bundles_numbers_are_numbers(tmp_path):
    spec = tj.TensorSpec(8, tj.float32)
    tj.save_bundle(tmp_path, tj.kernel(programs.affine).compile(spec, spec, 1.0, 1, False))
    operator = tj.torch_op("test::bundled", tj.load_bundle(tmp_path), outputs=LIKE_X)
    assert operator(torch.ones(8), 2.0, 3, True).tolist() == [-5] * 8


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("mutates", [False, True])
def test_a_missing_gradient_raises_only_when_it_is_asked_for(device, mutates, compiled):
    settings = {"mutates": ["y"]} if mutates else {"outputs": LIKE_X}
    operator = tj.torch_op(f"test_{device}::add_one_{mutates}", tj.kernel(programs.add_one), **settings)

    def model(x):
        y = torch.zeros_like(x)
        return x + (operator(x, y[:]) or y if mutates else operator(x))

    x = torch.ones(8, device=device, requires_grad=True)
    result = (torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model)(x)
    assert result.tolist() == [3] * 8
    with pytest.raises(tj.GradientError, match="has no derivative"):
        torch.autograd.grad(result.sum(), x)


def test_tangents_and_transforms_are_refused():
    operator, x = tj.torch_op("test::add_one", tj.kernel(programs.add_one), outputs=LIKE_X), torch.ones(8)
    with pytest.raises(tj.GradientError):
        torch.func.grad(lambda x: (operator(x) + x).sum())(x)
    operator.register_autograd(lambda context, gradient: gradient)
    with pytest.raises(tj.GradientError, match="forward-mode"):
        torch.func.jvp(operator, (x,), (x,))
    with torch.autograd.forward_ad.dual_level():
        assert operator(x).tolist() == [2] * 8
        with pytest.raises(tj.GradientError, match="forward-mode"):
            torch.ops.test.add_one(torch.autograd.forward_ad.make_dual(x, x))


def test_a_compiled_function_that_mutates_its_input_passes_the_refusal_on():
    operator = tj.torch_op("test::add_one_", tj.kernel(programs.add_one), mutates="y")
    x, y = torch.ones(8, requires_grad=True), torch.zeros(2, 8)
    torch.compile(lambda x, y: operator(2 * x, y[1]), fullgraph=True, backend="aot_eager")(x, y)
    assert y.sum() == 24
    with pytest.raises(tj.GradientError):
        torch.autograd.grad(y.sum() + x.sum(), x)


def test_a_kernel_that_returns_its_results(device):
    centred = tj.torch_op(f"test_{device}::centred", tj.kernel(whole_programs.centred))
    by_length = tj.torch_op(f"test_{device}::by_length", tj.kernel(whole_programs.by_length))
    softmax, graphs = tj.torch_op(f"test_{device}::softmax", tj.ops.softmax), []

    @torch.compile(fullgraph=True, dynamic=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    def compiled(x):
        y, total = centred(x)
        return by_length(x).shape[0], y + total, softmax(x[:, None].expand(-1, 4))

    for size in (128, 256, 20, 48):
        x = torch.arange(float(size), device=device)
        length, y, weights = compiled(x)
        assert length == (1 if size <= 64 else size) and (weights == 0.25).all()
        torch.testing.assert_close(y, x - x.mean() + x.sum())
    assert len(graphs) == 2
    torch.library.opcheck(centred, (x,))
    with pytest.raises(tj.GradientError, match="has no derivative"):
        centred(x.requires_grad_())[0].sum().backward()


def test_results_that_an_operator_cannot_have():
    for options, message in [({}, "may share no memory"), ({"returns": 2}, "returns 3 tensors")]:
        with pytest.raises(tj.ArgumentError, match=message):
            tj.torch_op("test::halves", tj.kernel(whole_programs.halves), **options)(torch.ones(8))
