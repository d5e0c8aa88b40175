"""`print`, `assert` and `tj.require` inside kernels."""

import numpy as np
import pytest
from accuracy import assert_close, product
from harness import assert_clean, normal, poisoned
from language.support import ints, run_traced, traced

import tmajit as tj


def test_print_shows_values_in_order(execute, capsys):
    def kernel(x, scale):
        tile = tj.load(x, (0, 0), (2, 3))
        print("tile", tile, sep=":\n")
        for i in range(2):
            print(f"row {i}: {x[i, 0] * scale:.2f} {tile[0].astype(tj.bfloat16)}", (i > 0, "text"), end=";\n")
        print(tile[0, 0].astype(tj.uint64) - 2)

    execute(kernel, ints(2, 3), 0.5)
    assert capsys.readouterr().out.splitlines() == [
        "tile:",
        "[[1 2 3]",
        " [4 5 6]]",
        "row 0: 0.50 [1. 2. 3.] (False, 'text');",
        "row 1: 2.00 [1. 2. 3.] (True, 'text');",
        str(2**64 - 1),
    ]


def test_code_outside_tiles_prints_once(execute, capsys):
    def kernel(x):
        print("size", x.shape[0])
        for i in tj.tiles(x.shape[0], 1):
            print(x[i])

    execute(kernel, ints(3))
    assert sorted(capsys.readouterr().out.splitlines()) == ["1", "2", "3", "size 3"]


def test_a_failed_assert_names_its_line_and_values(execute):
    def kernel(x):
        for i in tj.tiles(x.shape[0], 1):
            assert x[i] != 3, f"bad value at {i}"

    execute(kernel, ints(2))
    with pytest.raises(tj.KernelFault, match="assertion failed: bad value at 2") as caught:
        execute(kernel, ints(4))
    assert caught.value.loc.source().startswith("assert x[i] != 3")


def test_assert_false_under_a_run_time_branch_is_a_run_time_fault():
    def kernel(x):
        if x[0] > 1:
            assert False  # noqa: B011

    run_traced(kernel, ints(2))
    with pytest.raises(tj.KernelFault):
        run_traced(kernel, ints(2) + 1)


def test_require_refuses_the_call_before_it_writes(execute):
    def kernel(x, y):
        tj.require(x.shape == y.shape and x.shape[0] % 2 == 0, "x and y need one even length")
        tj.store(y, 0, tj.load(x, 0, 8))

    y = np.zeros(4, np.int32)
    for x in (ints(6), ints(2, 2)[0]):
        with pytest.raises(tj.ArgumentError, match="one even length"):
            execute(kernel, x, y)
    assert not y.any()
    execute(kernel, ints(4), y)
    assert y.tolist() == [1, 2, 3, 4]


def test_a_full_buffer_is_noted_and_does_not_hide_a_failure(capsys):
    def kernel(x):
        for i in range(5):
            print(i, tj.zeros(2**16, tj.int8))
        assert x[0] == 0

    with pytest.raises(tj.KernelFault):
        run_traced(kernel, ints(1))
    output = capsys.readouterr()
    assert [line[0] for line in output.out.splitlines()] == ["0", "1", "2"]
    assert "buffer is full" in output.err


def test_the_log_is_not_among_the_written_arguments():
    trace = traced(lambda x: print(x[0]), np.ones(1))
    assert trace.written == ()
    assert [op["group"] for op in trace.kernel.find("pointer")] == [0, 1]
    assert traced(lambda x: None, np.ones(1)).kernels[0].log is None


def test_an_assert_on_sizes_is_checked_by_the_launcher():
    def kernel(x, y):
        assert x.shape == y.shape, f"{x.shape[0]} values do not fill y"
        tj.store(y, 0, tj.load(x, 0, 8))

    y = np.zeros(4, np.int32)
    with pytest.raises(tj.ArgumentError, match=r"assertion failed: \? values do not fill y"):
        tj.kernel(kernel)(ints(6), y)
    assert not y.any() and traced(kernel, ints(6), y).kernels[0].log is None
    tj.kernel(kernel)(ints(4), y)
    assert y.tolist() == [1, 2, 3, 4]


@tj.kernel
def watched_matmul(a, b, c, limit):
    for m, n in tj.tiles(c.shape, (128, 256)):
        acc = tj.zeros((128, 256), tj.float32)
        for k in range(0, a.shape[1], 64):
            assert k < limit, f"step {k} is past the limit"
            if m == 128 and n == 0:
                print("step", k)
            acc = tj.dot(tj.load(a, (m, k), (128, 64)), tj.load(b, (k, n), (64, 256)), acc)
        assert not tj.isnan(acc).any(), f"NaN in the tile at {m}, {n}"
        tj.store(c, (m, n), acc)


def test_print_and_assert_leave_a_matmul_pipelined_and_its_context_alive(run, capsys):
    a, b, c = normal((136, 128)), normal((128, 256)), poisoned((136, 256), tj.bfloat16)
    spoiled, strict = a.copy(), tj.Schedule(strict=True)
    spoiled[130, 5] = np.nan
    with pytest.raises(tj.KernelFault, match="NaN in the tile at 128, 0"):
        run(watched_matmul, spoiled, b, c, 128, schedule=strict)
    with pytest.raises(tj.KernelFault, match="step 64 is past the limit"):
        run(watched_matmul, a, b, c, 64, schedule=strict)
    run(watched_matmul, a, b, c, 128, schedule=strict)
    assert_close(c, product(a, b))
    assert capsys.readouterr().out.splitlines() == ["step 0", "step 64"] * 3
    assert run.ran(run.mma) and not run.ran("call") and not run.ran("trap")
    assert_clean(run.built)
