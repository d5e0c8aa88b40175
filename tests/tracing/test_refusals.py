"""What the tracer cannot express is one CompileError at the user's line."""

import dataclasses
import fractions
import itertools
import math
import time
import traceback
from types import SimpleNamespace

import numpy as np
import pytest
from language.support import ints, normal, refused

import tmajit as tj
from tmajit.language.core import context


def appends(x, y):
    items = []
    for i in range(x.shape[0]):
        items.append(i)  # here


def appends_in_a_helper(x, y):
    items = []
    push = items.append
    if x[0, 0] > 0:
        push(1)  # here


def sets_an_attribute(x, y):
    box = SimpleNamespace(count=0)
    if x[0, 0] > 0:
        box.count = 1  # here


def adds_an_attribute(x, y):
    box = SimpleNamespace()
    for i in tj.tiles(4, 1):
        box.last = i  # here


def sets_a_key(x, y):
    table = {"a": 0}
    while x[0, 0] > 0:
        table["a"] += 1  # here


def sets_an_element(x, y):
    counts = np.zeros((2, 2))
    if x[0, 0] > 0:
        counts[0][1] = 1  # here


COUNT = 0


def sets_a_global(x, y):
    global COUNT
    if x[0, 0] > 0:
        COUNT += 1  # here


def advances_an_iterator(x, y):
    numbers = iter([1, 2, 3])
    for i in range(x.shape[0]):
        y[i] = next(numbers)  # here


def advances_a_generator_in_a_helper(x, y):
    ones = (1 for _ in range(9))

    def following():
        return next(ones)  # here

    if x[0, 0] > 0:
        y[0] = following()


def breaks_out_of_a_named_iterator(x, y):
    numbers = iter(range(4))
    for _, i in enumerate(numbers):  # here
        if x[0, i] > 1:
            break
    y[0] = next(numbers)


def matches_a_run_time_value(x, y):
    match x[0, 0] > 0:  # here
        case True:
            y[0] = 1


def bound_in_one_branch(x, y):
    if x[0, 0] > 0:
        value = 1
    y[0] = value  # here


def bound_in_a_loop(x, y):
    for i in range(x.shape[0]):
        value = i
    y[0] = value  # here


def changes_shape(x, y):
    tile = tj.zeros(4)
    for _ in range(x.shape[0]):
        tile = tj.concatenate([tile, tile])  # here


def changes_dtype(x, y):
    total = tj.zeros(4, tj.float16)
    for _ in range(x.shape[0]):
        total += tj.zeros(4, tj.float32)  # here


def chooses_a_tensor(x, y):
    chosen = x[0] if x[0, 0] > 0 else y  # here
    chosen[0] = 1


def chooses_a_string(x, y):
    mode = "add"
    if x[0, 0] > 0:
        mode = "max"
    tj.store(y, 0, tj.zeros(4), reduce=mode)  # here


def changes_an_aliased_list(x, y):
    first, second = [0], [1]
    chosen = first if x[0, 0] > 0 else second
    chosen[0] = 5  # here
    y[0] = first[0]


def carries_across_tiles(x, y):
    count = 0
    for i in tj.tiles(4, 1):
        count += i  # here
        y[i] = count


def breaks_from_tiles(x, y):
    for i in tj.tiles(4, 1):  # here
        if i > 1:
            break


def returns_from_tiles(x, y):
    for _ in tj.tiles(4, 1):  # here
        return


def two_tiles_loops(x, y):
    for i in tj.tiles(4, 1):
        for j in tj.tiles(4, 1):  # here
            x[i, j] = 0


def conditional_tiles(x, y):
    if x[0, 0] > 0:
        for i in tj.tiles(4, 1):  # here
            y[i] = 0


def enumerates_tiles(x, y):
    for number, i in enumerate(tj.tiles(4, 1)):  # here
        y[i] = number


def enumerates_a_run_time_range(x, y):
    for number, i in enumerate(range(x.shape[0])):  # here
        y[i] = number


def writes_before_tiles(x, y):
    y[0] = 1  # here
    for i in tj.tiles(4, 1):
        y[i] = 0


def writes_after_tiles(x, y):
    for i in tj.tiles(4, 1):
        y[i] = 0
    if x[0, 0] > 0:
        tj.atomic(y, 0, "add", 1)  # here


def plain_helper(value):
    if value > 0:  # here
        return value
    return 0


def branches_in_a_plain_helper(x, y):
    y[0] = plain_helper(x[0, 0])


def prints_in_a_plain_helper(x, y):
    text = f"{x[0, 0]}"  # here
    print(text)


def catches_a_run_time_raise(x, y):
    try:
        if x[0, 0] > 0:
            raise ValueError("positive")  # here
    except Exception:
        y[0] = 1


@tj.function
def sometimes_returns(value):  # here
    if value > 0:
        return value


def uses_a_missing_result(x, y):
    y[0] = sometimes_returns(x[0, 0])


def asserts_a_false_constant(x, y, *, width=24):
    for _ in tj.tiles(4, 1):
        assert width % 16 == 0, f"width is {width}"  # here


def assigns_into_a_tile(x, y):
    tile = tj.zeros(4)
    tile[0] = 1  # here


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (appends, "list `items` changes length"),
        (appends_in_a_helper, "changes length"),
        (sets_an_attribute, "attribute `count` is set"),
        (adds_an_attribute, "attribute `last` is set"),
        (sets_a_key, "dict `table` changes"),
        (sets_an_element, "ndarray `counts` changes"),
        (sets_a_global, "global `COUNT` is set"),
        (advances_an_iterator, "iterator `numbers`"),
        (advances_a_generator_in_a_helper, "iterator `ones`"),
        (breaks_out_of_a_named_iterator, "iterator `numbers`"),
        (matches_a_run_time_value, "`match` cannot test"),
        (bound_in_one_branch, "`value` is bound on only some paths"),
        (bound_in_a_loop, "`value` is bound on only some paths"),
        (changes_shape, r"`tile` is .*\(4,\) on one path and .*\(8,\) on another"),
        (changes_dtype, "`total` is .*float16.*float32"),
        (chooses_a_tensor, "different tensors"),
        (chooses_a_string, "`mode` is 'max' on one path and 'add' on another"),
        (changes_an_aliased_list, "list changes in place"),
        (carries_across_tiles, "`count` would be carried"),
        (breaks_from_tiles, "cannot leave tj.tiles"),
        (returns_from_tiles, "cannot leave tj.tiles"),
        (two_tiles_loops, "cannot stand within tj.tiles"),
        (conditional_tiles, "under a condition that the GPU computes"),
        (enumerates_tiles, "directly in a `for`"),
        (enumerates_a_run_time_range, "directly in a `for`"),
        (writes_before_tiles, "may read memory but not write"),
        (writes_after_tiles, "may read memory but not write"),
        (branches_in_a_plain_helper, "Python bool.*@tj.function"),
        (prints_in_a_plain_helper, "Python string"),
        (catches_a_run_time_raise, "ValueError while tracing: positive"),
        (uses_a_missing_result, "the returned value is .* and None"),
        (asserts_a_false_constant, "assertion failed: width is 24"),
        (assigns_into_a_tile, "immutable"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_untraceable_python(kernel, message):
    refused(kernel, ints(4, 4), ints(4), match=message, line="# here")


MISUSES = [
    ("[1, 2][n]", "Python index"),
    ("{1: 2}[n]", "Python key"),
    ("n in (1, 2)", "Python bool"),
    ("(n > 0) is True", "`is` cannot test"),
    ("int(n)", "Python int"),
    ("math.sqrt(n)", "Python float"),
    ("np.exp(tile)", "TypeError"),
    ("tile + np.ones(8)", "expected a tile or a number, got ndarray"),
    ("1 if tile > 0 else 2", "condition must be a scalar"),
    ("x + 1", "is in memory"),
    ("tile + x", "tj.load"),
    ("len(x)", r"t.shape\[0\]"),
    ("x[-1]", "does not wrap"),
    ("x[:, :-1]", "does not wrap"),
    ("x[0, 0, 0]", "3 indices are too many"),
    ("x[tj.arange(4)]", "tj.gather"),
    ("x[0.5]", "must be an integer"),
    ("x[1::-1]", "positive step"),
    ("tile[n]", "compile-time constant"),
    ("tile[4]", "selects nothing"),
    ("tile + tile.T", r"\(4, 8\) and \(8, 4\) do not broadcast"),
    ("tile.reshape(5, -1)", "cannot be reshaped"),
    ("tile.sum(2)", "axis 2 does not exist"),
    ("tile.transpose(0, 0)", "not an order"),
    ("tile & 1", "integers or bools"),
    ("tile.astype('complex64')", "expected a dtype"),
    ("tile.astype(tj.int8) + 128", "128 does not fit int8"),
    ("tile.astype(tj.uint8) < -1", "-1 does not fit uint8"),
    ("tile * 1e300", "does not fit float32"),
    ("tile.astype(tj.uint64) + tile.astype(tj.int8)", "no integer type holds both"),
    ("tile.astype(tj.int8)[:, :3].view(tj.int16)", "whole number"),
    ("tj.zeros((4, n))", "compile-time constant.*tj.static"),
    ("tj.zeros((4, 0))", "at least 1"),
    ("tj.zeros(4.0)", "must be an int"),
    ("tj.zeros((2,) * 6)", "at most 5 axes"),
    ("tj.zeros((2048, 1024))", "at most 1048576 elements"),
    ("tj.full(4, 0.5, tj.int32)", "does not fit int32"),
    ("tj.arange(n, n + 4)", r"start \+ tj.arange"),
    ("tj.load(x, 0, (4, 4))", "position has 1 axis, but it is for 2-D float32 tensor `x`"),
    ("tj.load(x, (0, 0), 4)", "one extent per axis"),
    ("tj.load(tile, (0, 0), (4, 4))", "takes a tensor"),
    ("tj.load(x, (0, 0), (4, 4), evict='never')", "'first', 'normal', 'last'"),
    ("tj.store(x, (0, 0), tile[0])", "match the ranks"),
    ("tj.store(x, (0, 0), tile, reduce='xor')", "does not apply"),
    ("tj.atomic(x, (0, 0), None, 1)", "'exchange'"),
    ("tj.scatter(x, tj.arange(3), 0, tile)", "one row for each"),
    ("tj.gather(x, tile[0], 0, 4)", "must be an integer"),
    ("tj.dot(tile, tile)", r"got \(4, 8\) and \(4, 8\)"),
    ("tj.dot(tile, tile.T.astype(tj.float16))", "one dtype"),
    ("tj.dot(tile, tile.T, tj.zeros((4, 4), tj.float16))", r"tj.zeros\(\(4, 4\), tj.float32\)"),
    ("tj.dot(tile, tile.T, tj.zeros((4, 8)))", "accumulates into"),
    ("tj.bincount(tile, 4)", "counts integers"),
    ("tj.bincount(tj.arange(4), n)", "compile-time constant"),
    ("tj.bincount(tj.arange(4), 0)", "at least 1"),
    ("tj.concatenate([tile, tile.T])", "cannot be joined"),
    ("tj.im2col(x, 3)", "rank 3, 4 or 5"),
    ("tj.im2col(x[None], (3, 3))", "2 entries for 1 spatial axes"),
    ("tj.store(tj.im2col(x[None], 1)[0], (0, 0), tile)", "does not support writing"),
    ("tj.tiles(x.shape, 4)", "2 extents and 1 steps"),
    ("tj.tiles(4, n)", "compile-time constant"),
    ("tj.ragged(x)", "1-D integer tensor"),
    ("tj.static(x[0, 0])", "tj.static takes sizes"),
    ("x[x[0, 0].astype(tj.int32) :].reshape(-1, 3)", "slice the result"),
    ("tj.require(x[0, 0] > 0, 'positive')", "use `assert`"),
    ("n > 0 and tj.require(n < 9, 'small')", "use `assert`"),
    ("tj.unroll(10**9)", "unrolls more than"),
    ("undefined_name", "NameError"),
    ("tiel", "NameError.*did you mean `tile`"),
    ("tj.laod(x, 0, 4)", "no attribute 'laod'.*did you mean `load`"),
    ("tj.sum(tile)", "no attribute 'sum'.*`tile.sum`"),
    ("tj.wgmma", "`tj.hw.wgmma`"),
    ("tj.hw.barier", "did you mean `barrier`"),
    ("tile.astpye", "did you mean `astype`"),
    ("np.linspace(0, 1, -1)", "ValueError"),
    ("fractions.Fraction(1, 0)", "ZeroDivisionError"),
    ("dataclasses.make_dataclass('Fixed', ['a'], frozen=True)(1).__setattr__('a', 2)", "FrozenInstanceError"),
]


@pytest.mark.parametrize(("expression", "message"), MISUSES, ids=[expression for expression, _ in MISUSES])
def test_misuse(tmp_path, expression, message):
    source = f"def kernel(x, n):\n    tile = tj.load(x, (0, 0), (4, 8))\n    _ = {expression}\n"
    (tmp_path / "kernel.py").write_text(source)
    namespace = {"tj": tj, "np": np, "math": math, "fractions": fractions, "dataclasses": dataclasses}
    exec(compile(source, str(tmp_path / "kernel.py"), "exec"), namespace)
    refused(namespace["kernel"], normal(8, 8), 1, match=message, line=expression)


def test_a_kernel_returns_nothing():
    refused(lambda x: x[0], ints(4), match="returns nothing")


def test_the_language_needs_a_kernel():
    with pytest.raises(tj.CompileError, match="only inside a kernel"):
        tj.zeros(4)


def test_a_value_cannot_outlive_its_trace():
    kept = []

    def kernel(x):
        kept.append(x[0])
        x[1] = kept[0]

    refused(lambda x: (kernel(x), kernel(x), 1 / 0), ints(4), match="ZeroDivisionError")
    refused(kernel, ints(4), match="another trace", line="x[1] = kept[0]")


def test_the_traceback_shows_only_the_users_frames():
    def kernel(x):
        for i in tj.tiles(4, 1):
            if i > 1:
                x[i] = plain_helper(i)

    error = refused(kernel, ints(4), match="Python bool")
    names = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    assert names[names.index("trace") + 1 :] == ["kernel", "plain_helper"]
    assert error.__suppress_context__


def unrolls_forever(x):
    for _ in itertools.count():
        pass


def loops_forever(x):
    while True:
        x[0] = 1


@tj.function
def countdown(n):
    return countdown(n - 1) + 1 if n > 0 else 0


def recurses_at_run_time(x):
    x[0] = countdown(x[1])


@pytest.mark.parametrize(
    ("kernel", "message"),
    [(unrolls_forever, "1000 loop iterations"), (loops_forever, "1000 operations"), (recurses_at_run_time, "deep")],
)
def test_a_trace_ends_at_its_limits(monkeypatch, kernel, message):
    monkeypatch.setattr(context, "MAX_OPS", 1000)
    monkeypatch.setattr(context, "MAX_UNROLLED", 1000)
    refused(kernel, ints(4), match=message)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kernel", "message"), [(unrolls_forever, "65536 loop iterations"), (loops_forever, "100000 operations")]
)
def test_limits_are_refused_within_seconds(kernel, message):
    start = time.process_time()
    refused(kernel, ints(4), match=message)
    assert time.process_time() - start < 30
