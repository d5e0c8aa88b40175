"""Loops with tests of their index make the trips that Python makes, and keep no branch."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from pass_harness import counts, find, observe
from spellings import function_from

import tmajit as tj
from tmajit.ir.text.parser import parse_kernel
from tmajit.ir.text.printer import print_kernel
from tmajit.language.core.argument_classes import general_class, int_class
from tmajit.passes.pipeline import optimize_text
from tmajit.tracing import trace

PASSES = ["simplify", "count_loops", "skip_trips", "simplify"]
CLASSES = [general_class(tj.float16, 2), general_class(tj.float32, 2)._replace(group=1), int_class(5), int_class(7)]
DOT = "acc = tj.dot(tj.load(x, (k, 0), (64, 16)), held, acc)"


def program(lines):
    start = ["held, acc = tj.zeros((16, 16), tj.float16), tj.zeros((64, 16))"]
    body = [*start, *lines, "tj.store(y, (0, 0), acc)"]
    return "\n".join(["def spelled(x, y, a, b):", *(f"    {line}" for line in body), ""])


def rows_in_python(source, a, b):
    rows = []
    nothing = dict.fromkeys(("dot", "zeros", "store", "float16"), lambda *_: None)
    exec(source, namespace := {"tj": SimpleNamespace(load=lambda _, at, shape: rows.append(at[0]), **nothing)})
    namespace["spelled"](None, None, a, b)
    return rows


def simplified(source):
    traced = trace(function_from(source), CLASSES, {}, statics=None).kernel
    return parse_kernel(optimize_text(print_kernel(traced), PASSES, "sm_90a"))


def assert_same_trips(source, kernel):
    for a, b in np.random.default_rng(0).integers(-12, 40, (40, 2)).tolist():
        loads = observe(kernel, "load", lambda op: {2: a, 3: b}.get(op["index"], 64))
        assert [at[0] for at in loads] == rows_in_python(source, a, b), f"{source}\nwith {a} and {b}"


def comparison(rng, signs):
    moving = rng.choice(["k", "k + 3", "2 * k", "3 * k - b"])
    return f"{moving} {rng.choice(signs)} {rng.choice(['a', 'b - 2', 'a + b', '9', '-a'])}"


def random_loop(rng):
    step, start, below, above = rng.choice([1, 2, 5]), rng.choice(["0", "-3", "a"]), ["<", "<="], [">", ">="]
    header = f"for k in range({start}, b, {step}):"
    first, second = (comparison(rng, below + above) for _ in range(2))
    ending, going = comparison(rng, above), [comparison(rng, below) for _ in range(2)]
    return rng.choice(
        [
            [header, f"    if {first}:", f"        {DOT}"],
            [header, f"    if {first} and {second}:", f"        {DOT}"],
            [header, f"    if {first} or {second}: continue", f"    {DOT}"],
            [header, f"    if not {first}: continue", f"    if {second}: continue", f"    {DOT}"],
            [header, f"    if k // 4 {rng.choice(below + above)} a: continue", f"    {DOT}"],
            [header, f"    if {ending}: break", f"    {DOT}"],
            [header, f"    {DOT}", f"    if {ending}: break"],
            [header, f"    if {ending}: break", f"    if {first}: continue", f"    {DOT}"],
            [f"k = {start}", f"while {going[0]} and {going[1]}:", f"    {DOT}", f"    k += {step}"],
            [f"k = {start}", f"while {ending}:", f"    {DOT}", f"    k -= {step}"],
        ]
    )


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(x, marks=pytest.mark.thorough) for x in range(2, 20))])
def test_random_tests_of_the_index_become_the_loops_bounds(seed):
    rng = random.Random(seed)
    for _ in range(20):
        source = program(random_loop(rng))
        kernel = simplified(source)
        assert not counts(kernel)["while"], source
        assert not any(counts(branch)["dot"] for loop in kernel.find("for") for branch in find(loop, "if")), source
        assert_same_trips(source, kernel)


@pytest.mark.parametrize(
    "lines",
    [
        ["for k in range(b):", "    if k % 3 < 2 and k < a:", f"        {DOT}"],
        ["for k in range(b):", "    if k < 4 or k > a:", f"        {DOT}"],
        ["for k in range(b):", "    if k < a:", f"        {DOT}", "    else:", f"        {DOT.replace('k,', '-k,')}"],
        ["j = 0", "for i in range(b):", "    j += i", "    k = j", "    if i > a:", f"        {DOT}"],
        ["for k in range(b):", "    if k < a: break", f"    {DOT}"],
    ],
)
def test_a_branch_that_bounds_cannot_stand_for_stays(lines):
    source = program(lines)
    kernel = simplified(source)
    assert any(counts(branch)["dot"] for branch in kernel.find("if"))
    assert_same_trips(source, kernel)
