"""The compiler's work and memory grow in proportion to the program, up to ten times the usual size."""

import sys

import pytest

import tmajit as tj
from tmajit.backends.ptx.kernel import emit_llvm
from tmajit.ir.hardware.targets import TARGETS
from tmajit.language.core.argument_classes import TensorClass
from tmajit.passes.pipeline import run_passes
from tmajit.tracing import trace

USUAL = 8  # repeats of each program's body
MOST_GROWTH = 13  # for ten times as many


def elementwise_chain(x, y, *, repeats):
    for m in tj.tiles(y.shape[0], 16):
        tile = tj.load(x, (m, 0), (16, 16))
        for number in tj.unroll(2 * repeats):
            tile = tile * tile + number
        tj.store(y, (m, 0), tile)


def index_chain(x, y, *, repeats):
    for m in tj.tiles(y.shape[0], 16):
        row = m
        for _ in tj.unroll(16 * repeats):
            row = row + 1
        tj.store(y, (row, 0), tj.load(x, (m, 0), (1, 16)))
        tj.store(y, (row + 1, 0), tj.load(x, (m, 0), (1, 16)))


def copies(x, y, *, repeats):
    for m in tj.tiles(y.shape[0], 16):
        for column in tj.unroll(0, 32 * repeats, 16):
            tj.store(y, (m, column), tj.load(x, (m, column), (16, 16)))


def exchanges(x, y, *, repeats):
    for m in tj.tiles(y.shape[0], 16):
        tile = tj.load(x, (m, 0), (16, 16)).astype(tj.float32)
        for _ in tj.unroll(repeats):
            tile = tile.T + tile - tile.max()
        tj.store(y, (m, 0), tile)


def loops(x, y, *, repeats):
    for m in tj.tiles(y.shape[0], 16):
        total = tj.zeros((16, 16))
        for number in tj.unroll(repeats):
            for k in range(x.shape[1]):
                if k > number:
                    total += tj.load(x, (m, 16 * k), (16, 16))
        tj.store(y, (m, 0), total)


def dots(x, y, *, repeats):
    for m in tj.tiles(y.shape[0], 64):
        acc = tj.zeros((64, 8))
        for k in tj.unroll(0, 8 * repeats, 16):
            acc = tj.dot(tj.load(x, (m, k), (64, 16)), tj.load(x, (k, 0), (16, 8)), acc)
        tj.store(y, (m, 0), acc)


def cost(function, repeats, plan):
    """Calls made, ops kept and lines emitted. Unlike seconds and bytes, none depends on the machine."""
    classes = [TensorClass(tj.float16, 2, 1, True, True, True, False, "small", group) for group in range(2)]
    traced = trace(function, classes, {"repeats": repeats}, statics=None).kernel
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    tracer = sys.gettrace()
    sys.settrace(count)
    try:
        stages = run_passes(traced, TARGETS["sm_90a"], tj.Schedule(plan=plan))
        lines = emit_llvm(stages["protect_operands"], TARGETS["sm_90a"]).count("\n")
    finally:
        sys.settrace(tracer)
    return calls, sum(len(list(kernel.walk())) for kernel in stages.values()), lines


@pytest.mark.parametrize(
    ("function", "plan"),
    [
        (elementwise_chain, "tuned"),
        (index_chain, "plain"),
        (copies, "plain"),
        (exchanges, "plain"),
        (loops, "plain"),
        (dots, "tuned"),
    ],
)
def test_ten_times_the_program_costs_about_ten_times_as_much(function, plan):
    usual, large = cost(function, USUAL, plan), cost(function, 10 * USUAL, plan)
    growth = [after / before for before, after in zip(usual, large, strict=True)]
    assert max(growth) < MOST_GROWTH, growth
