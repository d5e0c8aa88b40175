"""Calling, simulating and inspecting a kernel."""

import inspect
import runpy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from runtime import programs

import tmajit as tj
from tmajit.backends.cuda import toolkit

SCALE = 3


def scaled(x):
    for i in tj.tiles(x.shape[0], 128):
        tj.store(x, i, tj.full((128,), SCALE, tj.int32))


def test_a_rebound_global_is_noticed(monkeypatch):
    kernel, x = tj.kernel(scaled), np.zeros(4, np.int32)
    kernel(x)
    assert (x == 3).all()
    monkeypatch.setitem(globals(), "SCALE", 5)
    kernel(x)
    assert (x == 5).all()


def test_new_sizes_reuse_a_program_and_new_classes_do_not(cold_cache, compilations):
    kernel, x = tj.kernel(programs.add_one), np.arange(2049, dtype=np.float32)
    for view, expected_compilations in ((x[:2048], 1), (x[:1024], 1), (x[1:], 2), (x[:2048], 2)):
        y = np.zeros_like(view)
        kernel(view, y)
        np.testing.assert_array_equal(y, view + 1)
        assert len(compilations) == expected_compilations


def test_static_values_select_their_own_programs():
    @tj.kernel
    def row_length(x, y):
        for i in tj.tiles(1, 1):
            y[i] = tj.full((tj.static(x.shape[0]),), 1, tj.int32).sum()

    y = np.zeros(1, np.int32)
    for length in (4, 8, 4):
        row_length(np.zeros(length, np.int32), y)
        assert y[0] == length


@pytest.mark.parametrize("strides", [(2, 2), (0, 0)])
def test_empty_operands(strides):
    matmul = tj.kernel(programs.matmul)

    def empty(*shape):
        return np.lib.stride_tricks.as_strided(np.zeros(2, np.float16)[1:], shape, strides)

    c = np.ones((64, 64), np.float16)
    matmul(empty(64, 0), empty(0, 64), c)
    assert not c.any()
    with tj.simulate() as run:
        matmul(empty(0, 64), c, empty(0, 64))
    assert not run.counts


def test_two_threads_on_one_cold_kernel(cold_cache, compilations):
    kernel = tj.kernel(programs.add_one)
    inputs = [np.arange(size, dtype=np.float32) for size in (1024, 4096)]
    outputs = [np.zeros_like(x) for x in inputs]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(kernel, inputs, outputs))
    for x, y in zip(inputs, outputs, strict=True):
        np.testing.assert_array_equal(y, x + 1)
    assert len(compilations) == 1


def test_simulate_counts_the_calls_inside_it():
    matmul, (a, b, c) = tj.kernel(programs.matmul), programs.matmul_operands()
    with tj.simulate(sms=1) as outer:
        matmul(a, b, c)
        once = outer.counts.copy()
        with tj.simulate(seed=1) as inner:
            matmul(a, b, c)
    np.testing.assert_array_equal(c, programs.product(a, b))
    assert outer.counts == once and inner.counts
    assert any(opcode.startswith("wgmma.mma_async") for opcode in once)


def test_the_step_limit_applies():
    with pytest.raises(tj.Error, match="step"), tj.simulate(max_steps=3):
        tj.kernel(programs.double)(np.ones(8, np.float32))


@pytest.mark.parametrize("settings", [{"sms": 0}, {"seed": "x"}, {"max_steps": 0}, {"target": "sm_75"}])
def test_bad_simulation_settings(settings):
    with pytest.raises(tj.ArgumentError), tj.simulate(**settings):
        pass


def test_prints_and_asserts_in_the_simulator(capsys):
    noisy = tj.kernel(programs.noisy)
    noisy(np.array([7], np.int32))
    assert capsys.readouterr().out == "element 0 is 7\n"
    with pytest.raises(tj.KernelFault, match="no element is negative"):
        noisy(np.array([1, -1], np.int32))


def test_reference_runs_the_function_itself(compilations):
    a, b, c = programs.matmul_operands()
    tj.kernel(programs.matmul).reference(a, b, c, BN=32, schedule=tj.Schedule(stages=2))
    np.testing.assert_array_equal(c, programs.product(a, b))
    assert not compilations


def test_built_shows_every_stage():
    spec = tj.TensorSpec((4096,), tj.float32)
    built = tj.kernel(programs.add_one).compile(spec, spec, target="sm_100")
    assert built.target == "sm_100a" and ".target sm_100a" in built.ptx
    assert built.stages[0] == "trace" and "tiles" in built.ir() and built.ir() != built.ir(after=built.stages[-1])
    assert "define" in built.llvm and built.explain()
    with pytest.raises(tj.ArgumentError, match="no stage 'nothing'"):
        built.ir(after="nothing")
    if toolkit.find("ptxas") and toolkit.find("nvdisasm"):
        assert "EXIT" in built.sass


def test_ptxas_errors_are_passed_on():
    if not toolkit.find("ptxas"):
        pytest.skip("needs ptxas")
    with pytest.raises(tj.CompileError, match=r"(?s)ptxas rejected.*line 3"):
        toolkit.assemble(".version 8.3\n.target sm_90a\nnonsense;", "sm_90a")


def test_a_file_edited_after_its_import_still_runs_as_imported(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text(f"import tmajit as tj\n@tj.kernel\n{inspect.getsource(programs.double)}")
    double = runpy.run_path(str(path))["double"]
    path.write_text("")
    x = np.ones(4, np.float32)
    double(x)
    assert (x == 2).all()


def test_tracebacks_leave_out_the_runtime():
    with pytest.raises(tj.CompileError) as caught:
        tj.kernel(programs.double)(np.ones((4, 4), np.float32))
    assert [entry.name for entry in caught.traceback][1:] == ["__call__", "double"]
