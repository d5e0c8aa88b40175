"""What every op offers, and the options that need no framework."""

import numpy as np
import pytest
from accuracy import assert_close, exact, product
from harness import normal, poisoned

import tmajit as tj
from tmajit import ops

ROWS, INDEX, IMAGE = normal((24, 16)), np.arange(24) % 5, normal((2, 6, 16))

# The arguments of an op's kernel, and its constants.
CALLS = {
    "layer_norm": ((ROWS, None, normal(16), 0.5, None), {}),
    "conv_transpose": ((IMAGE, normal((16, 3, 8)), None, None), {"stride": 2}),
    "conv": ((IMAGE, normal((16, 3, 1)), None, None), {"groups": 16}),
    "copy": ((ROWS, poisoned(ROWS.shape)), {}),
    "gather_rows": ((ROWS, INDEX, None), {}),
    "grouped_matmul": ((ROWS, normal((2, 16, 8)), np.array([0, 9, 24]), None, None), {}),
    "linear_cross_entropy": ((ROWS, normal((40, 16)), INDEX, None), {}),
    "matmul": ((ROWS, normal(16), None, None, None, None, None), {}),
    "rms_norm": ((ROWS, None, 0.5, None), {}),
    "scatter_rows": ((np.zeros((5, 16), np.float32), INDEX, ROWS), {"reduce": "max"}),
    "softmax": ((ROWS, None), {}),
}


def fresh(arguments):
    return [each.copy() if isinstance(each, np.ndarray) else each for each in arguments]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", CALLS)
def test_a_bundle_gives_what_the_reference_does(name, tmp_path):
    (arguments, constants), kernel = CALLS[name], getattr(ops, name).kernel
    tj.save_bundle(tmp_path, [kernel.compile(*arguments, **constants)])
    found, expected = tj.load_bundle(tmp_path)(*fresh(arguments)), kernel.reference(*fresh(arguments), **constants)
    np.testing.assert_allclose(found.astype(np.float32), expected.astype(np.float32), 2**-7, 1e-6, equal_nan=False)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", CALLS)
def test_a_schedule_reaches_the_main_kernel(name, builds):
    arguments, constants = CALLS[name]
    given = list(arguments)
    while given[-1] is None:
        given.pop()
    getattr(ops, name)(*given, **constants, schedule=tj.Schedule(plan="plain", warps=16))
    assert "512 threads" in builds[0].explain()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("shapes", [((40,), (40,)), ((32,), (2, 32, 24)), ((2, 24, 32), (32,))])
def test_matmul_of_vectors_into_out(call, shapes):
    a, b = normal(shapes[0]), normal(shapes[1], seed=1)
    expected = product(a, b)
    assert_close(call(ops.matmul, a, b, poisoned(expected.value.shape), names=["out"]), expected)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("parts", [2, 1])
def test_a_residual_may_be_the_result(call, parts):
    a, b, stream = normal((72, 200)), normal((200, 40)), normal((72, 40), tj.float32)
    expected = np.maximum(product(a, b), 0) + stream.copy()
    options = {"names": ["residual", "out"], "activation": "relu", "schedule": tj.Schedule(split=parts)}
    assert_close(call(ops.matmul, a, b, stream, stream, **options), expected)


@pytest.mark.thorough
def test_an_integer_product_keeps_its_residual():
    a = np.full((8, 8), 100, np.int8)
    np.testing.assert_array_equal(ops.matmul(a, a, residual=np.array(2**24 + 1, np.int32)), 80001 + 2**24)
    np.testing.assert_array_equal(ops.matmul(a, a, residual=np.array(0.5, np.float16)), 80000.5)


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(3, 201), (1, 40000)])
def test_layer_norm_in_place(call, shape):
    x = normal(shape, tj.float32)
    centred = x - exact(x).mean(-1, keepdims=True)
    expected = centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
    assert_close(call(ops.layer_norm, x, x, names=["out"]), expected)


@pytest.mark.thorough
def test_losses_into_out(call):
    w, out = normal((40, 16)), poisoned(24)
    call(ops.linear_cross_entropy, ROWS, w, INDEX, out, names=["out"], reduction="none")
    logits = product(ROWS, w.T)
    assert_close(out, np.log(np.exp(logits).sum(1)) - logits[np.arange(24), INDEX])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: ops.matmul(ROWS[0], ROWS[:, 0]), "inner sizes differ"),
        (lambda: ops.matmul(ROWS, ROWS.T, residual=ROWS), r"`residual` must broadcast to \(24, 24\)"),
        (lambda: ops.matmul(ROWS, ROWS.T, residual=(c := poisoned((24, 24))).T, out=c), "`out` overlaps `residual`"),
        (lambda: ops.conv(IMAGE, normal((6, 1, 5)), groups=3), "3 groups do not divide"),
        (lambda: ops.conv(IMAGE, normal((8, 1, 16)), groups=2), r"pass `w` as \[K, \*window, 8\]"),
        (lambda: ops.conv(IMAGE, normal((8, 1, 16)), groups=True), "`groups` is an int of at least 1"),
        (lambda: ops.conv_transpose(IMAGE, normal((8, 1, 16))), r"pass `w` as \[16, \*window, K / groups\]"),
        (lambda: ops.conv_transpose(IMAGE, normal((16, 1, 8)), padding=3), "nothing is left"),
        (lambda: ops.conv_transpose(IMAGE, normal((16, 1, 8)), output_padding=-1), "`output_padding` takes ints"),
        (lambda: ops.layer_norm(ROWS, None, normal(24)), r"`bias` must have shape \(16,\)"),
        (lambda: ops.linear_cross_entropy(ROWS, ROWS.T, INDEX), r"pass `w` as \[vocabulary, 16\]"),
        (lambda: ops.linear_cross_entropy(ROWS, ROWS, INDEX[1:]), r"`targets` must have shape \(24,\)"),
        (lambda: ops.linear_cross_entropy(ROWS, ROWS, INDEX, ignore_index=None), "`ignore_index` is an int64"),
        (lambda: ops.linear_cross_entropy(ROWS, ROWS, INDEX, reduction="max"), "no reduction 'max'"),
    ],
)
def test_bad_arguments(attempt, message):
    with pytest.raises(tj.ArgumentError, match=message):
        attempt()
