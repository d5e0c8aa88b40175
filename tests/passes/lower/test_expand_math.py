"""The expansions of the MATH ops keep the error bounds of docs/math.md."""

import math
import re
from pathlib import Path

import numpy as np
import pytest

import tmajit as tj
from tmajit.ir import dtypes as dt
from tmajit.ir.builder import Builder
from tmajit.ir.core import Kernel
from tmajit.ir.ops import ARITHMETIC, MATH
from tmajit.ir.text.printer import print_kernel
from tmajit.ir.types import Tile
from tmajit.ir.verifier import verify
from tmajit.passes.lower.expand_math import expand_math

WIDE = np.longdouble
DTYPES = [dt.float32, dt.float64]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def wide_erf(x):
    """The series of positive terms, 2 / sqrt(pi) * exp(-x^2) * sum(2^n x^(2n+1) / (2n+1)!!)."""
    x = np.clip(x, -7, 7)
    term, total = x.copy(), x.copy()
    for n in range(1, 170):
        term = term * 2 * x * x / (2 * n + 1)
        total += term
    return total * np.exp(-x * x) / np.sqrt(np.arctan(WIDE(1)))


EXACT = {name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "log1p", "sin", "cos", "tanh")} | {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": wide_erf,
}


def documented_bound(name, dtype, x):
    """Reads a cell such as `2.5` or `3 + 1.3 abs(x)` from the manual's table."""
    page = (Path(__file__).parents[3] / "docs" / "math.md").read_text()
    cell = re.search(rf"^\| `{name}` \|(.*?)\|(.*?)\|", page, re.MULTILINE)[1 + DTYPES.index(dtype)]
    constant, *slope = map(float, re.findall(r"[\d.]+", cell))
    return constant + (slope[0] * np.minimum(np.abs(x), 104) if slope else 0)


def fused(x, y, z):
    if x.dtype == np.float32:
        return x.astype(WIDE) * y + z
    # Halves of at most 27 bits multiply exactly.
    x_high, y_high = ((item.view(np.int64) & -(2**27)).view(np.float64).astype(WIDE) for item in (x, y))
    x_low, y_low = x - x_high, y - y_high
    exact = (x_high * y_high + z) + (x_high * y_low + x_low * y_high) + x_low * y_low
    return np.where(np.isfinite(exact) & (exact != 0), exact, x.astype(WIDE) * y + z)


def approximate(function, ulps):
    """A flushing PTX approximation, off by as many whole floats as `ulps` allows in the direction of `skew`."""

    def flush(x):
        return np.where(np.abs(x) < 2.0**-126, np.copysign(0, x), x)

    def run(x, skew):
        exact = function(flush(x).astype(np.float64))
        ulp = np.exp2(np.floor(np.log2(np.abs(exact))) - 23)
        inexact = np.isfinite(exact) & (exact != exact.astype(np.float32))
        return flush(np.where(inexact, exact + skew * (ulps - 0.5) * ulp, exact))

    return run


FAST = {
    "fast_exp2": approximate(np.exp2, 2.5),
    "fast_rcp": approximate(np.reciprocal, 1),
    "fast_rsqrt": approximate(lambda x: 1 / np.sqrt(x), 2),
}
NUMPY_NAMES = {
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "min": "minimum", "max": "maximum", "neg": "negative"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "not": "invert", "select": "where"},
    **{"shl": "left_shift", "shr": "right_shift", "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"},
}


def evaluate(kernel, x, skew):
    """Runs straight-line IR on numpy. The first op stands for x, and the last op's operand is the answer."""
    values = {kernel.body.ops[0].result: x}
    for op in kernel.body.ops[1:-1]:
        operands, dtype = [values[operand] for operand in op.operands], op.result.dtype.dtype
        if op.name == "const":
            result = np.full(x.shape, op["value"], dtype)
        elif op.name == "cast":
            result = np.nan_to_num(operands[0])
        elif op.name == "bitcast":
            result = operands[0].view(dtype)
        elif op.name == "fma":
            result = fused(*operands)
        elif op.name in FAST:
            result = FAST[op.name](*operands, skew)
        else:
            result = getattr(np, NUMPY_NAMES.get(op.name, op.name))(*operands)
        values[op.result] = result.astype(dtype)
    return values[kernel.body.ops[-1].operands[0]]


def kernel_of(name, dtype, shape=(8,)):
    kernel = Kernel(name)
    b = Builder(kernel.body)
    b.op("marker", [b.apply(name, b.const(0, Tile(shape, dtype)))], text="answer")
    return kernel


def special_values(dtype):
    info = np.finfo(dtype.dtype)
    sizes = [0, info.smallest_subnormal, info.smallest_normal / 3, info.smallest_normal, 1, 2, 4, info.max, np.inf]
    return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype.dtype)


def samples(dtype, count):
    rng = np.random.default_rng(0)
    hardest_angles = [16367173 * 2.0**72, 6381956970095103 * 2.0**797]  # the nearest to a multiple of pi / 2
    near_one = 1 + rng.uniform(-1, 1, count) * np.exp2(-rng.uniform(0, 50, count))
    parts = [
        rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype.dtype),
        *(rng.uniform(-reach, reach, count) for reach in (1.5, 7, 110, 1100)),
        near_one,
        -near_one,
        np.arange(1, 200) * math.pi / 2,
        np.array(hardest_angles),
        special_values(dtype),
    ]
    return np.concatenate([part.astype(dtype.dtype) for part in parts])


def errors_in_ulps(name, x, got):
    info = np.finfo(x.dtype)
    exact = EXACT[name](x.astype(WIDE))
    ulp = np.exp2(np.maximum(np.floor(np.log2(np.abs(exact))), info.minexp) - info.nmant)
    errors = np.abs(got - exact) / ulp
    errors[(got == exact.astype(x.dtype)) & np.isinf(got) | np.isnan(got) & np.isnan(exact)] = 0
    if x.dtype == np.float32 and name in ("exp", "exp2", "sigmoid"):
        errors[(got == 0) & (exact < 1.0001 * info.smallest_normal)] = 0
    return np.nan_to_num(errors, nan=np.inf)


def assert_within_bound(name, dtype, x, got):
    if np.finfo(WIDE).nmant <= 52 and dtype is dt.float64:
        pytest.skip("this platform has no float wider than float64 to compare with")
    errors = errors_in_ulps(name, x, got)
    worst = np.nanargmax(errors - documented_bound(name, dtype, np.nan_to_num(x)))
    assert errors[worst] <= documented_bound(name, dtype, np.nan_to_num(x[worst])), (x[worst], got[worst])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", MATH)
def test_error_bound_holds_with_the_fast_ops_at_their_worst(name, dtype):
    kernel, x = expand_math(kernel_of(name, dtype)), samples(dtype, 2000)
    for skew in (-1, 1) if kernel.find(*FAST) else (0,):
        assert_within_bound(name, dtype, x, evaluate(kernel, x, skew))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", MATH)
def test_zeros_infinities_and_nan_are_exact(name, dtype):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan], dtype.dtype)
    got, expected = evaluate(expand_math(kernel_of(name, dtype)), x, 0), EXACT[name](x.astype(WIDE)).astype(x.dtype)
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_powers_of_two_are_exact(dtype):
    whole = np.arange(-126, 128).astype(dtype.dtype)
    powers = np.ldexp(np.ones_like(whole), whole.astype(int))
    np.testing.assert_array_equal(evaluate(expand_math(kernel_of("exp2", dtype)), whole, 0), powers)
    np.testing.assert_array_equal(evaluate(expand_math(kernel_of("log2", dtype)), powers, 0), whole)


@pytest.mark.parametrize("shape", [(), (3, 5)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_only_valid_arithmetic_remains_and_the_input_is_untouched(dtype, shape):
    for name in MATH:
        kernel = kernel_of(name, dtype, shape)
        before = print_kernel(kernel)
        expanded = expand_math(kernel)
        assert expanded.body.ops.pop().name == "marker"  # which may hold only integers in a valid kernel
        verify(expanded, "expand_math")
        assert {op.name for op in expanded.walk()} <= {*ARITHMETIC, "const"}
        assert print_kernel(kernel) == before


@pytest.mark.parametrize(("name", "most"), [("exp2", 1), ("exp", 2), ("sigmoid", 4), ("tanh", 16), ("erf", 23)])
def test_epilogue_functions_stay_short(name, most):
    ops = expand_math(kernel_of(name, dt.float32)).walk()
    assert sum(op.name not in ("const", "bitcast", "marker") for op in ops) <= most


@tj.kernel
def every_function(x, y):
    for i in tj.tiles(x.shape[0], 128):
        values = tj.load(x, i, 128)
        for row, name in enumerate(tuple(MATH)):
            tj.store(y[row], i, getattr(tj, name)(values))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_compiled_kernels_keep_the_bounds(hopper, dtype):
    x = samples(dtype, 3000 if hopper.on_gpu else 100)
    y = np.empty((len(MATH), len(x)), x.dtype)
    hopper(every_function, x, y)
    for name, got in zip(MATH, y, strict=True):
        assert_within_bound(name, dtype, x, got)
    assert not hopper.ran("call")
