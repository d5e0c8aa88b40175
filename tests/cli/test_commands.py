"""The `tmajit` command."""

import argparse
import inspect
import math
import re
from pathlib import Path

import numpy as np
import pytest
from runtime import programs, whole_programs

import tmajit as tj
from tmajit.backends.cuda import toolkit
from tmajit.cli import demo, main, requests
from tmajit.cli.comparison import compare
from tmajit.runtime.launch.allocations import Allocations

KERNELS = """
import tmajit as tj

def negate(x):
    return -x

@tj.kernel
def apply(x, y, shift=0, *, f=negate, dtype=tj.float32, BLOCK=64):
    for i in tj.tiles(x.shape[0], BLOCK):
        tj.store(y, i, f(tj.load(x, i, BLOCK).astype(dtype)) + shift)

@tj.kernel
def settings(x=0.0, *, flag=True, size=4, mode="sum", f=negate, anything=None, hinted: "bool | None" = None):
    pass

@tj.kernel
def racy(x, y):
    for i in tj.tiles(x.shape[0], 64):
        tj.store(y, 0, tj.load(x, i, 64))
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my kernels.py").write_text(KERNELS)
    (tmp_path / "broken.py").write_text("x = 1\nraise KeyError('oops')\n")

    def run(*words, status=0):
        returned = main(words)
        output = capsys.readouterr()
        assert returned == status, output
        return output.out + output.err

    return run


APPLY = ("my kernels.py:apply", "f32[100]", "f32[100]")


def test_dump_and_explain(run):
    assert ".target sm_100a" in run("dump", APPLY[0], "--target", "sm_100a", *APPLY[1:], "BLOCK=128")
    assert "exp(" in run("dump", *APPLY, "f=tj.exp", "dtype=f64", "shift=-3", "--stage", "trace")
    assert "tiles" in run("dump", *APPLY, "f=negate", "--stage", "simplify")
    assert "define" in run("dump", *APPLY, "--stage", "llvm")
    assert run("explain", *APPLY, "--schedule", "warps=2") != run("explain", *APPLY, "--schedule", "warps=1")


def test_opt_runs_passes_on_what_dump_printed(run, tmp_path):
    (tmp_path / "traced.ir").write_text("\ufeff" + run("dump", *APPLY, "--stage", "trace"))
    assert run("opt", "traced.ir", "--passes", "simplify") == run("dump", *APPLY, "--stage", "simplify")
    distributed = run("opt", "traced.ir", "--passes", "simplify, plan,distribute", "--target", "sm_100a")
    assert "tiles(" in run("opt", "traced.ir") and "tiles(" not in distributed and "sm_100a" in distributed


def test_opt_names_what_is_wrong(run, tmp_path):
    traced = run("dump", *APPLY, "--stage", "trace")
    (tmp_path / "traced.ir").write_text(traced)
    (tmp_path / "damaged.ir").write_text(traced.replace("pointer(", "pinter(", 1))
    (tmp_path / "invalid.ir").write_text(traced.replace('"align"', '"aligned"'))
    assert "cannot read missing.ir" in run("opt", "missing.ir", status=1)
    assert "damaged.ir:4: damaged IR text" in run("opt", "damaged.ir", status=1)
    assert "no attribute 'aligned'" in run("opt", "invalid.ir", status=1)
    assert "no pass 'fast'" in run("opt", "traced.ir", "--passes", "fast", status=1)
    assert "first run those before it" in run("opt", "traced.ir", "--passes", "select", status=1)


def read_setting(word):
    options = argparse.Namespace(kernel="my kernels.py:settings", arguments=[word], schedule=["strict=FALSE"])
    request = requests.read(options)
    return request.options.get(word.partition("=")[0], request.args[0])


def test_typed_values(run):
    expected = {
        "flag=false": False, "flag=FALSE": False, "flag=tRue": True, "flag=0": 0, "hinted=none": None,
        "anything=false": False, "anything=NONE": None, "anything=(true, -INF)": (True, -math.inf),
        "anything=relu": "relu", "anything='no'": "no", "anything=f16": tj.float16, "size=0x10": 16,
        "mode=negate": "negate", "mode=f32": "f32", "mode=no": "no", "mode=None": None, "f=tj.exp": tj.exp,
        "x=false": False, "none": None, "-Inf": -math.inf,
    }  # fmt: skip
    assert {word: repr(read_setting(word)) for word in expected} == {word: repr(v) for word, v in expected.items()}


MISTYPED = {
    "flag": ["flase", "no", "2", "'false'", "", "negate"],
    "hinted": ["off"],
    "size": ["12x", "large"],
    "mode": ["none"],
    "f": ["negat", "tj.expp"],
    "anything": ["no", "Flase", "1,2)", "1e-"],
}


@pytest.mark.parametrize("name", MISTYPED)
def test_a_mistyped_value_is_not_taken_for_text(run, name):
    for text in MISTYPED[name]:
        with pytest.raises(tj.ArgumentError, match=f"{name} takes"):
            read_setting(f"{name}={text}")


@pytest.mark.parametrize("number", ["-1e-3", "-.5E+1", "-inf", "-1_000"])
def test_negative_numbers_are_not_options(run, number):
    assert "equal to the reference" in run("check", *APPLY, number, "--target", "sm_90a")


def test_check_passes_a_correct_kernel(run, tmp_path):
    assert run("check", *APPLY, "--runs", "2").count("ok") == 4
    np.save(tmp_path / "x.npy", np.arange(10, dtype=np.int16))
    assert "equal to the reference" in run("check", APPLY[0], "x.npy", "bf16[10]:-3+1", "2.5", "--target", "sm_90a")


def test_check_reports_a_race(run):
    assert re.search(
        r"(?s)FAILED: RaceError.*my kernels\.py:\d+", run("check", "my kernels.py:racy", *APPLY[1:], status=1)
    )


def test_check_reports_a_wrong_result(run, monkeypatch):
    monkeypatch.setattr(tj.Kernel, "reference", lambda self, x, y, shift: y.__setitem__(slice(None), [*-x[:-1], 9]))
    assert "y: 1 of 100 elements differ; the first, at [99]" in run("check", *APPLY, status=1)


def test_check_and_demo_see_an_error_in_the_smallest_element(run, monkeypatch, tmp_path):
    launch = tj.Kernel.__call__

    def spoiling(kernel, x, y, **options):
        launch(kernel, x, y, **options)
        y.flat[y.argmin()] *= 1.01

    monkeypatch.setattr(tj.Kernel, "__call__", spoiling)
    np.save(tmp_path / "x.npy", np.linspace(-20, 20, 100, dtype=np.float32)[None])
    words = "check", "tmajit.cli.demo_kernels:softmax", "x.npy", "f32[1,100]", "--target", "sm_90a"
    assert "y: 1 of 100 elements differ; the first, at [0, 0]" in run(*words, status=1)
    softmaxes = [case for case in demo._cases(scale=1) if "softmax" in case.title]
    monkeypatch.setattr(demo, "_cases", lambda scale: softmaxes)
    assert "1 of 10000 elements differ" in run("demo", "--simulate", status=1)


def test_comparison_of_special_values():
    expected, unbounded = np.array([np.nan, np.inf, 1.0, 0.0], np.float32), np.full(4, np.inf)
    assert compare(expected + np.float32(1e-7), expected, unbounded, 1e-4).agrees
    for position, value in ((0, 1.0), (1, -np.inf), (1, 1e38), (2, np.nan), (2, 1.001), (3, np.inf)):
        actual = expected.copy()
        actual[position] = value
        assert not compare(actual, expected, unbounded, 1e-4).agrees


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["dump", "nothing.py:k"], "no file nothing.py"),
        (["dump", "my kernels.py"], "expected FILE:KERNEL"),
        (["dump", "my kernels.py:negate"], "choose one of apply, settings, racy"),
        (["dump", "broken.py:k"], "failed at line 2: KeyError"),
        (["dump", "no.such.module:k"], "No module named"),
        (["dump", APPLY[0], "f32[1"], "is not an argument"),
        (["dump", APPLY[0], "f31[1]"], "dtype f31 is not supported"),
        (["dump", APPLY[0], "x.npy"], "x.npy cannot be read"),
        (["dump", *APPLY[:2]], "missing the argument 'y'"),
        (["dump", *APPLY, "BLOK=3"], "unexpected keyword"),
        (["dump", *APPLY, "--stage", "late"], "no stage 'late'"),
        (["dump", *APPLY, "--target", "sm_1"], "no target 'sm_1'"),
        (["explain", *APPLY, "--schedule", "depth=2"], "FIELD=VALUE"),
        (["check", *APPLY, "--runs", "0"], "--runs is at least 1"),
        (["check", *APPLY, "--tolerance", "-1e-3"], "--tolerance is finite and at least 0"),
        (["cache", "prune", "--max-size", "lots"], "not a size"),
        (["cache", "clear", "--older-than", "3"], "belong to prune"),
        (["build", *APPLY, "-o", "broken.py"], "cannot be written"),
    ],
)
def test_bad_command_lines_get_one_message(run, words, message):
    output = run(*words, status=1)
    assert message in output and output.startswith("tmajit: ") and "Fix: " in output


def test_build_reuses_the_cache(run, cold_cache, compilations, monkeypatch):
    monkeypatch.setattr(toolkit, "find", lambda tool: None)
    for _ in range(2):
        assert "no cubins" in run("build", *APPLY, "--target", "sm_90a", "--target", "sm_100", "-o", "out")
    assert len(compilations) == 2
    x, y = np.arange(8, dtype=np.float32), np.zeros(8, np.float32)
    tj.load_bundle("out")(x, y, 16)
    np.testing.assert_array_equal(y, 16 - x)


def test_cache_lists_prunes_and_clears(run, cold_cache):
    assert "0 entries" in run("cache")
    run("dump", *APPLY)
    run("dump", *APPLY, "BLOCK=32")
    assert run("cache", "list").count("apply sm_90a") == 2
    assert "Removed 0 entries" in run("cache", "prune", "--older-than", "1")
    largest = max(path.stat().st_size for path in cold_cache.iterdir())
    assert "Removed 1 entry" in run("cache", "prune", "--max-size", str(largest))
    assert "Removed 1 entry" in run("cache", "clear") and not list(cold_cache.iterdir())


def test_doctor(run, stub, cold_cache, monkeypatch):
    stub.state.capabilities = [(9, 0), (7, 5)]
    assert re.search(
        r"(?s)CUDA 12\.3.*GPU 0 +Stub GPU, 4 SMs, target sm_90a.*capability 7\.5.*ptxas.*0 entries", run("doctor")
    )
    stub.state.version = 12000
    monkeypatch.setattr(toolkit, "find", lambda tool: None)
    monkeypatch.setenv("TMAJIT_CACHE_DIR", "broken.py/cache")
    assert re.search(r"(?s)too old.*12\.3 or newer.*nvidia-cuda-nvcc.*cannot be written", run("doctor", status=1))


def test_the_module_runs_as_a_command_with_no_gpu():
    output = programs.output_of(programs.start_python("-m", "tmajit", "doctor", CUDA_VISIBLE_DEVICES=""))
    assert re.search(r"(?s)driver .*Fix: .*GPU +none.*in the simulator", output)


@pytest.mark.parametrize("words", [["--simulate"], pytest.param([], marks=pytest.mark.gpu)])
def test_demo(run, words):
    output = run("demo", *words)
    assert output.count(" ok ") == 5 and re.search("TMA|cp.async", output) and ("simulator" in output) == bool(words)


def test_whole_functions_and_ops_on_the_command_line(run, monkeypatch):
    centred = "whole.py"
    Path(centred).write_text(f"{inspect.getsource(whole_programs)}\ncentred = tj.kernel(centred)")
    assert run("dump", f"{centred}:centred", "f32[500]").count(".entry") == 4
    assert "Workspace" in run("explain", f"{centred}:centred", "f32[500]")
    assert run("check", f"{centred}:centred", "f32[500]", "--target", "sm_90a").count(": ok") == 1
    matmul = ["tmajit.ops:matmul", "bf16[40,64]", "bf16[24,64].T", "bias=bf16[24]", "activation=gelu"]
    assert run("check", *matmul, "--target", "sm_90a").count(": ok") == 1

    results = Allocations.results
    monkeypatch.setattr(Allocations, "results", lambda *args: results(*args) * 2)
    assert "FAILED: result 0" in run("check", *matmul, "--target", "sm_90a", status=1)


def test_build_ships_an_op_with_its_variants(run, compilations, monkeypatch):
    monkeypatch.setattr(toolkit, "find", lambda tool: None)
    words = ["tmajit.ops:matmul", "f16[M,512]", "f16[64,512].T", "--sms", "2", "-o", "shipped"]
    assert int(re.search(r"with (\d+) builds", run("build", *words, "--vary", "M=4..300"))[1]) >= 2
    matmul = tj.load_bundle("shipped")
    compilations.clear()
    for rows in (24, 100, 300):
        a, b, _ = programs.matmul_operands(rows, 64, 512)
        c = matmul(a, np.ascontiguousarray(b.T).T, None, None, None, None)
        np.testing.assert_array_equal(c, programs.product(a, b))
    assert not compilations
    assert "no shape has the size N" in run("build", *words, "--vary", "N=1..4", status=1)
