"""Python's control flow, on run-time values and on constants."""

import random
from collections import namedtuple

import numpy as np
import pytest
from language.support import interpret, ints, normal, ops_of, run_reference, traced
from numpy.testing import assert_allclose, assert_array_equal

import tmajit as tj

INPUTS = np.array([0, 1, 2, 3, 5, 8, 13, -4], np.int64)


def branches(n):
    if n < 0:
        result = -1
    elif n == 0 or n == 5:
        result = 100
    elif 1 < n <= 3 and not n % 2:
        result = n * n
    else:
        result = n if n > 7 else -n
    return result


def operands_are_the_result(n):
    return (n and 7) + (n - 1 or 50) + min(n, 4, 9) * max([n, 2])


def tuples_compare(n):
    return 10 * ((n, 2) == (3, n - 1)) + ((n, 1) != (5, 1)) + 100 * ((n,) == (n, n))


def break_and_continue(n):
    total = 0
    for i in range(20):
        if i % 3 == 0:
            continue
        if i > n:
            break
        total += i
    return total


def nested_jumps(n):
    total = 0
    for i in range(n):
        for j in range(i):
            if j == 2:
                if i % 2:
                    continue
                total += 1000
            if i + j > 9:
                break
            total += i * j
        total += 1
    return total


def loop_else(n):
    found = 0
    for i in range(2, n):
        if n % i == 0:
            found = i
            break
    else:
        found = -1
    while n > 4:
        n -= 3
        if n == 5:
            break
    else:
        found += 100
    return found


def collatz(n):
    steps = 0
    while n > 1:
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
    return steps


def while_true(n):
    while True:
        half = n // 2
        if half < 2:
            break
        n = half - 1
    return half


def nested_while_true(n):
    total = 0
    while True:
        k = n
        while True:
            width, pair, k = 3, [k, k + 1], k - 2
            if k < 0:
                break
        total += sum((1, 2, 4)[:width]) + pair[1]
        if (n := n - 3) < 0:
            return total


def first_trip_differs(n):
    """The inner loop reads what only its first trip binds."""
    total = 0
    while True:
        trip = 0
        while True:
            if trip == 0:
                first = n
            total, trip = total + first, trip + 1
            if trip > n:
                break
        del first
        if (n := n - 3) < 0:
            return total


def return_from_loops(n):
    for i in range(n):
        for j in range(n):
            if i * j == 6:
                return 10 * i + j
    return -1


def return_from_while_true(n):
    while True:
        if n % 7 == 0:
            return n
        n += 1


def steps(n):
    total = 0
    for i in range(n, -3, -2):
        total = 3 * total + i
    for i in range(4, n, 2 * (n > 4) - 1):
        total = 2 * total + i
    for i in reversed(range(1, n, 3)):
        total = 2 * total + i
    for i in reversed(range(3)):
        total = 2 * total + i
    return total


def unrolled_with_jumps(n):
    total = 0
    for weight, limit in ((1, 2), (10, 4), (100, 6)):
        if n == limit - 1:
            continue
        if n < limit:
            break
        total += weight
    return total


def index_outlives_loop(n):
    i = -1
    for i in range(n):  # noqa: B007
        pass
    return i


def swaps(n):
    pair = (0, 1)
    items = [1, [2, 3]]
    for _ in range(n):
        pair = pair[1], pair[0] + pair[1]
        items[0], items[1][1] = items[1][1], items[0] + items[1][0]
    return pair[0] + 1000 * items[0]


def lists_rebound_then_changed(n):
    front, back = [0, 0], [1, 1]
    for i in range(n):
        front[0] = back[0] + back[1] + i
        front, back = back, front
    back[1] += 5
    return front[0] + 100 * back[0] + back[1]


def closure_changes_a_variable(n):
    count = 0

    def bump(amount):
        nonlocal count
        if amount > 1:
            count += amount

    for i in range(n):
        bump(i)
    return count


def walrus_and_annotations(n):
    total: int = 0
    square = 0
    while (n := n - 2) > 0:
        step: int = n
        if n > 2 and (square := n * n) > 9:
            step = 0
        total += step + square
    return total


Point = namedtuple("Point", "x y")


def named_tuple(n):
    point = Point(0, 1)
    for i in range(n):
        point = point._replace(x=point.x + i) if i % 2 else Point(point.y, point.x)
    return 10 * point.x + point.y


def match_on_constants(n, mode="double"):
    match mode:
        case "double" if True:
            if n > 2:
                return 2 * n
        case _:
            return 0
    return n


PROGRAMS = [
    branches,
    operands_are_the_result,
    tuples_compare,
    break_and_continue,
    nested_jumps,
    loop_else,
    collatz,
    while_true,
    nested_while_true,
    first_trip_differs,
    return_from_loops,
    return_from_while_true,
    steps,
    unrolled_with_jumps,
    index_outlives_loop,
    swaps,
    lists_rebound_then_changed,
    closure_changes_a_variable,
    walrus_and_annotations,
    named_tuple,
    match_on_constants,
]


def apply_to_each(x, y, *, function):
    for i in tj.tiles(x.shape[0], 1):
        y[i] = function(x[i])


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_kernel_computes_what_python_does(execute, program):
    y = np.zeros_like(INPUTS)
    execute(apply_to_each, INPUTS, y, function=tj.function(program))
    assert y.tolist() == [program(int(n)) for n in INPUTS]


def random_block(rng, depth, in_loop):
    def name():
        return rng.choice(["a", "b", "c", "items[0]", "items[1]"])

    def condition():
        simple = [f"{name()} % 3 == {rng.randrange(3)}", f"{name()} < {name()}", "True", "False"]
        first, second = rng.choices(simple, [4, 4, 1, 1], k=2)
        return rng.choice([first, f"not {first}", f"{first} and {second}", f"{first} or {second}"])

    def nested(header, loop):
        return [header, *(f"    {line}" for line in random_block(rng, depth - 1, loop))]

    lines = []
    for _ in range(rng.randint(1, 3)):
        kind = rng.choice(["assign", "assign", "jump", *(["if", "if", "for", "tuple", "while"] if depth else [])])
        if kind == "assign":
            lines.append(f"{name()} = " + rng.choice([f"(3 * {name()} + {name()} + 1) % 101", "7", name()]))
        elif kind == "jump":
            jump = rng.choice([f"return {name()}", *(["break", "continue"] * 2 if in_loop else [])])
            lines += [f"if {condition()}:", f"    {jump}"]
        elif kind == "if":
            lines += nested(f"if {condition()}:", in_loop)
        elif kind == "while" and rng.random() < 0.5:
            header, *body = nested("while True:", True)
            lines += [
                f"fuel{depth} = {name()} % 3",
                header,
                f"    if (fuel{depth} := fuel{depth} - 1) < 0: break",
                *body,
            ]
        elif kind == "while":
            lines += [f"fuel{depth} = {name()} % 3", *nested(f"while (fuel{depth} := fuel{depth} - 1) >= 0:", True)]
        else:
            lines += nested(f"for c in {'(4, 9)' if kind == 'tuple' else f'range({name()} % 4)'}:", True)
        if kind not in ("assign", "jump") and rng.random() < 0.4:
            lines += nested("else:", in_loop)
    return lines


@pytest.mark.parametrize("seed", range(40))
def test_random_control_flow_computes_what_python_does(tmp_path, seed):
    body = ["b, c, items = 1, 2, [3, a]", *random_block(random.Random(seed), 3, False)]
    source = "\n    ".join(["def program(a):", *body, "return a + 7 * b + 11 * c + 13 * items[0] + 17 * items[1]\n"])
    (tmp_path / "program.py").write_text(source)
    namespace = {}
    exec(compile(source, str(tmp_path / "program.py"), "exec"), namespace)
    expected = [namespace["program"](int(n)) for n in INPUTS]
    function = tj.function(namespace["program"])
    from_ir, from_reference = np.zeros_like(INPUTS), np.zeros_like(INPUTS)
    interpret(traced(apply_to_each, INPUTS, from_ir, function=function), INPUTS, from_ir)
    run_reference(apply_to_each, INPUTS, from_reference, function=function)
    assert from_ir.tolist() == from_reference.tolist() == expected, source


def test_a_python_number_takes_the_type_that_the_body_gives_it(execute):
    def column_sums(x, y):
        total, peak = 0, -np.inf
        for row in range(x.shape[0]):
            values = tj.load(x[row], 0, 16)
            total += values
            peak = tj.maximum(peak, values.max())
        assert (total.shape, total.dtype, peak.dtype) == ((16,), tj.float64, tj.float64)
        tj.store(y, 0, total - peak)

    x, y = normal(5, 16, dtype=np.float64), np.zeros(16)
    execute(column_sums, x, y)
    assert_allclose(y, x.sum(0) - x.max(), rtol=1e-12)


def test_a_list_of_tiles_is_carried(execute):
    def two_sums(x, y):
        sums = [tj.zeros(8, tj.int32) for _ in range(2)]
        for row in range(x.shape[0]):
            for half in tj.unroll(2):
                sums[half] += tj.load(x[row], 8 * half, 8)
        tj.store(y, 0, tj.concatenate(sums))

    x, y = ints(3, 16), np.zeros(16, np.int32)
    execute(two_sums, x, y)
    assert_array_equal(y, x.sum(0))


def test_a_view_is_carried(execute):
    def walk(x, y, n):
        rest = x[0] if n > 2 else x[1]
        for _ in range(n):
            rest = rest[2:]
        tj.store(y, 0, tj.load(rest, 0, 8, fill=-1))

    x, y = ints(2, 10), np.zeros(8, np.int32)
    execute(walk, x, y, 3)
    assert y.tolist() == [7, 8, 9, 10, -1, -1, -1, -1]


def test_a_temporary_may_change_shape_if_nothing_reads_the_old_value(evaluate):
    def reuse(x, y):
        t = tj.load(x, 0, 4)
        for i in tj.tiles(2, 1):
            t = tj.load(x, 0, 2)
            for _ in range(i + 1):
                t = tj.load(x, 0, 8).astype(tj.float32)
                y[i] += t.sum()

    y = np.zeros(2, np.float32)
    evaluate(reuse, ints(8), y)
    assert y.tolist() == [36, 72]


def test_the_right_operand_runs_only_if_needed(execute):
    def count(x, hits):
        for i in tj.tiles(x.shape[0], 1):
            _ = x[i] > 2 and tj.atomic(hits, 0, "add", 1) >= 0

    hits = np.zeros(1, np.int32)
    execute(count, ints(6), hits)
    assert hits[0] == 4


def test_continue_ends_one_iteration_of_tiles(execute):
    def odd_only(y):
        for i in tj.tiles(y.shape[0], 1):
            if i % 2 == 0:
                continue
            y[i] = i

    y = np.full(5, -1, np.int32)
    execute(odd_only, y)
    assert y.tolist() == [-1, 1, -1, 3, -1]


def test_only_a_break_that_can_run_makes_a_while():
    def loop(x, *, stop_early):
        for i in range(x.shape[0]):
            if x[i] == 0:
                continue
            if stop_early and x[i] < 0:
                break
            x[i] = 0

    assert {"for", "while"} & set(ops_of(loop, ints(4), stop_early=False)) == {"for"}
    assert {"for", "while"} & set(ops_of(loop, ints(4), stop_early=True)) == {"while"}


def test_constants_fold_and_unroll():
    def folded(x, bias, *, width):
        tile = tj.load(x, 0, width)
        if bias is not None:
            width = bias.no_such_attribute
        while width > 1:
            width //= 2
            tile = tile[:width] + tile[width:]
        for i in tj.unroll(1, 6, 2):
            tj.store(x, i, tile)

    ops = ops_of(folded, ints(8), None, width=8)
    assert (ops.count("store"), ops.count("slice")) == (3, 6)
    assert not {"if", "for", "while"} & set(ops)


def test_a_name_assigned_only_under_a_false_constant_stays_constant(evaluate):
    def kernel(x, *, grow):
        width = 4
        for i in range(x.shape[0]):
            if grow:
                width = 8
            x[i] = 1
        tj.store(x, 0, tj.zeros(width))

    x = ints(6)
    evaluate(kernel, x, grow=False)
    assert x.tolist() == [0, 0, 0, 0, 1, 1]


def test_a_run_time_step_of_zero_gives_no_iterations(evaluate):
    def kernel(x, step):
        for i in range(0, 4, step):
            x[i] = 0

    x = ints(4)
    evaluate(kernel, x, 0)
    assert x.tolist() == [1, 2, 3, 4]


def test_the_loop_index_follows_the_type_rules_in_the_reference_too(evaluate):
    def kernel(y):
        for i in range(3):
            y[i] = (~(i > 0)).astype(tj.int32) + 6 // i

    y = np.zeros(3, np.int32)
    evaluate(kernel, y)
    assert y.tolist() == [1, 6, 3]


def test_a_step_that_is_known_to_be_positive_needs_no_division(execute):
    def kernel(x):
        for first in tj.tiles(tj.num_sms(), 1):
            for i in range(first, x.shape[0], tj.num_sms()):
                x[i] += i

    x = np.ones(11, np.int32)
    execute(kernel, x)
    assert x.tolist() == list(range(1, 12))
    assert "floordiv" not in ops_of(kernel, x)


class Base:
    def step(self, n):
        return n + 1

    @classmethod
    def offset(cls):
        return 10

    @property
    def unit(self):
        return 2


class _Methods(Base):
    """Each method leans on the class around it, inside run-time control flow."""

    __shared = 7

    def __init__(self):
        self.__gain = 3

    @tj.function
    def step(self, n):
        for _ in range(n):
            if n > 2 and super().step(n) % 2:
                n = super().step(n) * super().unit
        return super().step(n) if 0 < n < super().step(4) else n

    @tj.function
    def nested_functions(self, n):
        def inner(me, value):
            return super().step(value) if value > 1 else me.__gain

        other = lambda me: super().step(n) if n > 2 else __class__.__shared  # noqa: E731
        return inner(self, n) + other(self) + sum(self.__gain * k for k in (1, 2))

    @classmethod
    @tj.function
    def of_class(cls, n):
        return super().offset() if n > 2 else cls.__shared

    @tj.function
    @classmethod
    def decorated_the_other_way(cls, n):
        return super().offset() if n > 2 else cls.__shared

    @tj.function
    @staticmethod
    def private_variables(__n, *, __step=2):
        __total = 0
        for __i in range(__n):
            if __i == 6:
                break
            __total += __step * __i + _Methods.__shared
        return __total

    def made_in_a_method(self):
        @tj.function
        def function(n):
            return self.__gain if n > 2 else n

        return function

    class Inner:
        __shared = 1

        @tj.function
        def __call__(self, n):
            return self.__shared if n > 2 else n

    @tj.function
    def reads_its_variables_by_name(self, n):
        width, result = 5, 0
        if n > 2:
            result = eval("width + n") + locals()["width"]
        return result


METHODS = ("step", "nested_functions", "of_class", "decorated_the_other_way", "private_variables")


@pytest.mark.parametrize(
    "method",
    [
        *(getattr(_Methods(), name) for name in (*METHODS, "reads_its_variables_by_name")),
        _Methods().made_in_a_method(),
        _Methods.Inner(),
    ],
)
def test_a_method_computes_what_python_does(evaluate, method):
    y = np.zeros_like(INPUTS)
    evaluate(apply_to_each, INPUTS, y, function=method)
    assert y.tolist() == [method(int(n)) for n in INPUTS]


def test_an_inner_loop_has_the_types_that_its_final_surroundings_give_it(evaluate):
    def kernel(x, y):
        outer = 0
        for i in range(2):
            narrowed, widened = 0, 0
            for _ in range(2):
                narrowed += outer / x[0].astype(tj.int8)  # float32 while `outer` is still an integer
                widened += outer + x[0].astype(tj.float8_e5m2)
            y[i] = 10 * narrowed.dtype.itemsize + widened.dtype.itemsize
            outer += x[0]

    y = np.zeros(2, np.int32)
    evaluate(kernel, np.ones(1, np.float16), y)
    assert y[1] == 22
