"""`tj.compile_many`."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from runtime import programs

import tmajit as tj
from tmajit.runtime import parallel_compilation
from tmajit.runtime.cache import jobs

SPEC = tj.TensorSpec(1024, tj.float32)


def check_batch(executor):
    kernel = tj.kernel(programs.double)
    requests = [(kernel, [SPEC], {"BLOCK": block}) for block in (32, 64, 128, 256, 32)]
    builds = tj.compile_many(requests, executor=executor)
    for built, (_, args, options) in zip(builds, requests, strict=True):
        assert built.program == tj.kernel(programs.double).compile(*args, **options).program
    return builds


def test_a_batch_compiles_in_worker_processes(cold_cache, compilations, monkeypatch):
    monkeypatch.setattr(parallel_compilation, "_usable_cores", lambda: 2)
    builds = check_batch(None)
    assert not compilations
    assert builds[0].program == builds[0].launches[0]._job.compile().program


def test_a_batch_takes_any_executor(cold_cache, compilations):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        check_batch(executor)
        with pytest.raises(tj.CompileError, match=r"programs\.py:\d+"):
            tj.compile_many([(tj.kernel(programs.matmul), programs.matmul_operands(), {"BK": 4096})], executor=executor)
    assert not compilations


def test_batches_and_tuning_on_a_dask_cluster(stub, cold_cache):
    distributed = pytest.importorskip("distributed")
    with distributed.Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        check_batch(client.get_executor())
        x = tj.to_device(np.ones(64, np.float32))
        tj.autotune(tj.kernel(programs.double), BLOCK=[512, 1024], executor=client.get_executor())(x)
    assert (x.to_host() == 2).all()


def test_a_worker_with_another_compiler_is_refused(cold_cache, monkeypatch):
    digests = iter([jobs.compiler_digest(), "another"])
    monkeypatch.setattr(parallel_compilation, "compiler_digest", lambda: next(digests))
    with ThreadPoolExecutor(1) as executor, pytest.raises(tj.Error, match="another version"):
        tj.compile_many([(tj.kernel(programs.double), [SPEC], {})], executor=executor)


def test_a_worker_that_dies_is_an_error(cold_cache, monkeypatch):
    monkeypatch.setattr(parallel_compilation, "_usable_cores", lambda: 2)
    monkeypatch.setattr(parallel_compilation, "_WORKER", "raise SystemExit(9)")
    with pytest.raises(tj.CompileError, match="ended with status 9"):
        check_batch(None)
