"""The cost of compiling grows in proportion to the program, and what cannot fit is refused quickly."""

import runpy
import sys
import time
import tracemalloc

import numpy as np
import pytest
from language.support import interpret, traced

import tmajit as tj


def program(x, *, steps):
    for i in tj.tiles(x.shape[0], 128):
        tile = tj.load(x, i, 128)
        for step in tj.unroll(steps):
            tile = (tile * tile + step) * tile - 1
            if x.shape[0] > step + 1000:
                tj.store(x, i, tj.load(x, i, 128) + tile)


def cost(steps):
    """Python calls, which a busy machine does not change as it would a time, and peak bytes."""
    calls = 0

    def count(_frame, event, _argument):
        nonlocal calls
        calls += event == "call"

    tracemalloc.start()
    sys.setprofile(count)
    try:
        tj.kernel(program).compile(np.zeros(128, np.float32), steps=steps, target="sm_90a")
        return np.array([calls, tracemalloc.get_traced_memory()[1]])
    finally:
        sys.setprofile(None)
        tracemalloc.stop()


def test_ten_times_the_program_costs_at_most_about_ten_times_as_much():
    cost(1)  # imports the compiler
    usual, tenfold = cost(3), cost(30)
    assert (usual < tenfold).all() and (tenfold < 13 * usual).all(), tenfold / usual


# What makes each level's body be traced again: a statement before the loop, and one at the end of its body.
RETRACED = {
    "a sum from 0": ("s{k} = 0", "s{k} += s{inner}"),
    "a sum that reads the outer ones": ("s{k} = 0", "s{k} += s{inner} + 0 * s{outer}"),
    "a chain of two": ("s{k} = t{k} = 0", "s{k}, t{k} = s{k} + s{inner}, s{k}"),
    "a late chain": ("s{k} = t{k} = u{k} = 0", "u{k}, t{k}, s{k} = t{k}, s{k}, s{k} + s{inner}"),
    "a list item": ("s{k}, items{k} = x[0] * 0, [0]", "items{k}[0] += s{inner}; s{k} = items{k}[0]"),
    "a temporary": ("s{k}, t{k} = x[0] * 0, 'text'", "s{k} += s{inner}; t{k} = s{k}"),
    "a view": ("s{k}, view{k} = x[0] * 0, x", "s{k} += s{inner}; view{k} = view{k}[1:]"),
}


def nest(path, depth, before, after):
    lines = ["def total(x, visits):", "    s0 = 0"]
    for k in range(1, depth + 1):
        lines += ["    " * k + line for line in (before.format(k=k), "for _ in range(x.shape[0]):")]
        lines.append("    " * (k + 1) + "visits()")
    lines.append("    " * (depth + 1) + f"s{depth + 1} = x[0]")
    for k in range(depth, 0, -1):
        lines.append("    " * (k + 1) + after.format(k=k, inner=k + 1, outer=k - 1))
    path.write_text("\n".join([*lines, "    return s1\n"]))
    return tj.function(runpy.run_path(str(path))["total"])


@pytest.mark.parametrize("cause", RETRACED)
def test_tracing_nested_loops_takes_polynomial_work(tmp_path, capsys, cause):
    def kernel(x, y, *, total):
        y[0] = total(x, report)

    def report():
        print(end=".")

    depth = 7
    x, y = np.full(2, 0.5, np.float32), np.zeros(1, np.float32)
    trace = traced(kernel, x, y, total=nest(tmp_path / "nest.py", depth, *RETRACED[cause]))
    assert depth < len(capsys.readouterr().out) <= 4 * depth**2  # bodies traced; doubling at each level gives 254
    interpret(trace, x, y)
    assert y[0] == 0.5 * 2**depth


def test_nested_loops_that_break_make_ir_of_polynomial_size(tmp_path):
    def size(depth):
        lines = ["def kernel(x):", "    total = 0"]
        for k in range(1, depth + 1):
            lines += ["    " * k + line for line in (f"n{k} = 0", "while True:")]
        for k in range(depth, 0, -1):
            ending = (f"last{k} = n{k} = n{k} + 1", f"total += last{min(k + 1, depth)}", f"if n{k} >= x[0]: break")
            lines += ["    " * (k + 1) + line for line in ending]
        (path := tmp_path / f"nest{depth}.py").write_text("\n".join([*lines, "    x[1] = total\n"]))
        kernel, x, expected = runpy.run_path(str(path))["kernel"], np.array([2, 0]), [2, 0]
        interpret(trace := traced(kernel, x), x)
        kernel(expected)
        assert x.tolist() == expected
        return len(trace.kernel.find("while"))

    assert size(8) <= 8 * 9 / 2  # doubling at each level gives 255


def huge_copy(x):
    tj.store(x, (0, 0), tj.load(x, (0, 0), (1024, 1024)))


def huge_dot(x):
    tile = tj.load(x, (0, 0), (1024, 64))
    tj.store(x, (0, 0), tj.dot(tile, tile.T))


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("fn", [huge_copy, huge_dot])
def test_a_tile_too_large_for_an_sm_is_refused_within_seconds(fn, target):
    start = time.process_time()
    with pytest.raises(tj.CompileError, match=r"needs \d+"):
        tj.kernel(fn).compile(tj.TensorSpec((4096, 4096), tj.float16), target=target)
    assert time.process_time() - start < 5
