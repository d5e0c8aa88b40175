"""tj.differentiate, against PyTorch's autograd in float64."""

import numpy as np
import pytest
from language.support import ops_of, refused

import tmajit as tj

torch = pytest.importorskip("torch")

POINTS = np.array([-2.25, -1.125, -0.375, 0.25, 0.625, 1.375, 2.125, 3.5], np.float32)

# Each takes the module of its functions, which is tj or torch.
FUNCTIONS = {
    "identity": lambda m, x: x,
    "rational": lambda m, x: (3 - x * x) / (x + 5) - 2 / x + -x / 4,
    "exponentials": lambda m, x: m.exp(x * 0.5) * m.exp2(-x) + m.sigmoid(x) * m.tanh(x),
    "logarithms": lambda m, x: m.log(x + 3) + m.log2(x * x) - m.log1p(m.abs(x)),
    "roots": lambda m, x: m.sqrt(x + 3) + m.rsqrt(x * x + 1),
    "waves": lambda m, x: m.sin(x) * m.cos(2 * x) + m.erf(x),
    "choices": lambda m, x: (
        m.where(x > 0, x, 0.1 * x * x) + m.maximum(x, x * x) + m.minimum(2 - x, x) + m.clip(x, 0, 1)
    ),
    "powers": lambda m, x: x**3 + x**-2 + m.abs(x) ** 1.5 + 2**x,
    "steps": lambda m, x: m.floor(x) * x + m.ceil(x) + x % 0.8 + (0 * x + 7) % (x + 3),
    "poles that are cut off": lambda m, x: m.sqrt(m.clip(x, 0, None)) + m.clip(x, 0, None) ** 1.5,
}


def slopes(x, values, derivatives, *, function):
    value, derivative = tj.differentiate(function, tj.load(x, 0, 8))
    tj.store(values, 0, value)
    tj.store(derivatives, 0, derivative)


def differentiated(run, function, x=POINTS):
    values, derivatives = np.zeros((2, 8), np.promote_types(x.dtype, np.float32))
    run(slopes, x, values, derivatives, function=function)
    return values, derivatives


def check(run, name, dtype, tolerance):
    x = torch.tensor(POINTS, dtype=torch.float64, requires_grad=True)
    y = FUNCTIONS[name](torch, x)
    values, derivatives = differentiated(run, lambda x: FUNCTIONS[name](tj, x), POINTS.astype(dtype))
    np.testing.assert_allclose(values, y.detach(), tolerance, tolerance)
    np.testing.assert_allclose(derivatives, torch.autograd.grad(y.sum(), x)[0], tolerance, tolerance)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives_are_pytorchs(evaluate, name):
    check(evaluate, name, np.float32, 1e-5)


def test_float64_keeps_its_digits(evaluate):
    check(evaluate, "choices", np.float64, 1e-14)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["identity", "exponentials", "choices"])
def test_compiled(execute_once, name):
    check(execute_once, name, np.float32, 1e-5)


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda x: tj.fma(x, x, x), 2 * POINTS + 1),
        (lambda x: tj.tanh(x, approximate=True), 1 / np.cosh(POINTS) ** 2),
        (lambda x: (x * x).astype(tj.float16) * 3, 6 * POINTS),
        (lambda x: x.astype(tj.int32) * x, np.trunc(POINTS)),
        (lambda x: x * tj.arange(8), np.arange(8)),
        (lambda x: tj.where(x.view(tj.int32) < 0, x, 0), POINTS < 0),
        (lambda x: tj.maximum(0, x - 0.25), POINTS > 0.25),
        (lambda x: tj.differentiate(lambda y: y**3, x)[1], 6 * POINTS),
        (lambda x: tj.differentiate(lambda y: x * y, x)[1], np.ones(8)),
        (lambda x: 2.0, np.zeros(8)),
    ],
)
def test_what_pytorch_spells_otherwise(evaluate, function, wanted):
    def broadcast(x):
        return tj.broadcast_to(function(x), x.shape)

    np.testing.assert_allclose(differentiated(evaluate, broadcast)[1], wanted, 1e-5)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("head", [0, 1, 2])
def test_run_time_branches(execute_once, head):
    def kernel(x, y, head):
        def score(s):
            if head == 0:
                return s * s
            return tj.zeros(8) if head == 1 else 3 * s

        tj.store(y, 0, tj.differentiate(score, tj.load(x, 0, 8))[1])

    y = np.zeros(8, np.float32)
    execute_once(kernel, POINTS, y, head)
    np.testing.assert_array_equal(y, [2 * POINTS, 0, 3][head])


def test_a_derivative_that_is_not_used_leaves_nothing():
    def kernel(x):
        tj.store(x, 0, tj.differentiate(tj.sin, tj.load(x, 0, 8))[0])

    assert "cos" not in ops_of(kernel, POINTS)


@tj.function
def looped(x):
    for _ in range(3):
        x = x * x
    return x


def test_what_has_no_derivative_is_refused():
    def refuses(function, x=POINTS, **expected):
        refused(slopes, x, POINTS, POINTS, function=function, **expected)

    refuses(lambda x: x / x.sum(), match="no derivative.*`reduce`", line="x.sum()")
    refuses(lambda x: x[::-1], match="no derivative.*`slice`")
    refuses(lambda x: (x.view(tj.int32) & 255).view(tj.float32), match="no derivative.*`bitcast`")
    refuses(looped, match="a run-time loop.*tj.unroll")
    refuses(lambda x: x, np.arange(8), match="only a float tile")
