"""Autotuning."""

from pathlib import Path

import numpy as np
import pytest
from runtime import programs

import tmajit as tj
from tmajit.runtime import parallel_compilation
from tmajit.runtime.cache import jobs

TOO_LARGE = 2**24


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    monkeypatch.setattr(parallel_compilation, "_usable_cores", lambda: 1)


def ones(size=1024):
    return tj.to_device(np.ones(size, np.float32))


def tuned(fn, **settings):
    return tj.autotune(**settings)(tj.kernel(fn))


def test_trials_leave_no_trace(any_gpu):
    x, total = ones(256), tj.to_device(np.full(256, 10, np.float32))
    tuned(programs.accumulate, BLOCK=[128, 256, 512])(x, total)
    assert (total.to_host() == 11).all()
    tuned(programs.double, BLOCK=[128, 256, 512])(x)
    assert (x.to_host() == 2).all()


def test_trials_keep_overlap_and_alignment_and_print_nothing(stub, cold_cache, capsys):
    x = ones(40)
    tuned(programs.add_one, BLOCK=[64, 128])(x[1:33], x[3:35])
    assert x.to_host().tolist() == [1] * 3 + [2] * 32 + [1] * 5
    tuned(programs.noisy, schedule=[tj.Schedule(warps=1), tj.Schedule(warps=2)])(tj.to_device(np.ones(1, np.int32)))
    assert capsys.readouterr().out == "element 0 is 1\n"


def test_the_fastest_wins_and_is_kept_by_shape_class(stub, cold_cache, capsys):
    stub.state.executes = False
    stub.state.duration = lambda launch: 1 + abs(launch.grid[0] - 4)
    settings = {"BLOCK": [128, TOO_LARGE, 256, 512], "schedule": [tj.Schedule(plan="plain")], "progress": True}
    double = tuned(programs.double, **settings)
    double(ones())
    assert stub.state.launches[-1].grid[0] == 4
    assert "tuning double: compiled 3 of " in capsys.readouterr().err
    trials = double.tune(ones())
    assert [trial.options["BLOCK"] for trial in trials] == [256, 512, 128, TOO_LARGE]
    assert trials[0].seconds == pytest.approx(1e-3) and trials[-1].seconds is None and trials[-1].skipped

    stub.state.launches.clear()
    tuned(programs.double, **settings)(ones(1000))  # from disk
    double(ones(800))
    assert [launch.grid[0] for launch in stub.state.launches] == [4, 4]
    assert double.tune(ones(2048))[0].options["BLOCK"] == 512
    assert [trial.options["BLOCK"] for trial in double.tune(ones(), BLOCK=128)] == [128]


def recorded(x, *, BLOCK):
    for i in tj.tiles(x.shape[0], BLOCK):
        tj.store(x, i, tj.load(x, i, BLOCK) * 2)


def test_a_record_of_version_1_is_used_by_any_compiler(stub, cold_cache, monkeypatch):
    """The record's name depends on the text of `recorded`, which must stay as it is."""
    stub.state.executes = False
    cold_cache.mkdir(mode=0o700)
    (fixture,) = (Path(__file__).parents[1] / "tuning_v1").iterdir()
    (cold_cache / fixture.name).touch(mode=0o600)
    (cold_cache / fixture.name).write_bytes(fixture.read_bytes())
    monkeypatch.setattr(jobs, "compiler_digest", lambda: "a later release")
    trials = tuned(recorded, BLOCK=[128, 256, 512], schedule=[tj.Schedule(warps=2)]).tune(ones())
    assert [trial.options["BLOCK"] for trial in trials] == [256, 512, 128] and not stub.state.launches


def test_a_winner_that_refuses_a_size_gives_way(stub, cold_cache):
    def whole_tiles(x, *, BLOCK):
        tj.require(x.shape[0] % BLOCK == 0, "the tiles must be whole")
        for i in tj.tiles(x.shape[0], BLOCK):
            tj.store(x, i, tj.load(x, i, BLOCK) * 2)

    stub.state.executes, stub.state.duration = False, lambda launch: launch.grid[0]
    kernel = tuned(whole_tiles, BLOCK=[128, 512])
    for size, blocks in ((1024, 2), (640, 5)):
        kernel(ones(size))
        assert stub.state.launches[-1].grid[0] == blocks
    with pytest.raises(tj.ArgumentError, match="none of the 2 configurations"):
        kernel(ones(1000))


def test_tuning_is_refused_during_capture(stub, cold_cache):
    x = ones()
    stub.state.capturing.add(0x70)
    with pytest.raises(tj.ArgumentError, match="not tuned yet"):
        tuned(programs.double, BLOCK=...)(tj.from_pointer(x.address, 1024, "f32", stream=0x70))


def test_the_default_space_varies_only_schedules(stub):
    stub.state.executes = False
    trials = tj.autotune(tj.kernel(programs.double)).tune(ones())
    assert all(set(trial.options) == {"schedule"} for trial in trials)
    assert sum(trial.seconds is not None for trial in trials) > 2


@pytest.mark.gpu
def test_tuning_a_matmul(cold_cache, monkeypatch):
    monkeypatch.setattr(parallel_compilation, "_usable_cores", lambda: 8)
    a, b, c = programs.matmul_operands(2048, 2048, 512)
    arrays = [tj.to_device(each) for each in (a, b, c)]
    for matmul in (tuned(programs.matmul, BM=[64, 128], BN=...), tuned(programs.matmul)):
        trials = matmul.tune(*arrays)
        assert 1e-6 < trials[0].seconds < trials[2].seconds * 1.0001 < 1e-3
    assert np.isnan(arrays[2].to_host()).all()
    matmul(*arrays)
    np.testing.assert_array_equal(arrays[2].to_host(), programs.product(a, b))


def test_host_arrays_get_the_first_configuration_that_fits():
    double, x = tuned(programs.double, configs=[{"BLOCK": TOO_LARGE}, {"BLOCK": 64}]), np.ones(8, np.float32)
    double(x)
    assert (x == 2).all()
    assert double.compile(x).ptx == tj.kernel(programs.double).compile(x, BLOCK=64).ptx
    with pytest.raises(tj.CompileError, match="none of the 1 configurations"):
        double(x, BLOCK=TOO_LARGE)


@pytest.mark.parametrize(
    "settings", [{"BLOK": [1]}, {"BLOCK": []}, {"BLOCK": 64}, {"schedule": [3]}, {"configs": [3]}, {"BLOCK": [[1]]}]
)
def test_bad_search_spaces(settings):
    with pytest.raises(tj.ArgumentError):
        tuned(programs.double, **settings)
