"""The disk cache is never stale and never fatal."""

import errno
import os
import stat
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
from runtime import programs

import tmajit as tj
from tmajit.runtime.cache import disk_cache, jobs

SCRIPT = """
import sys, numpy as np, tmajit as tj
SCALE = {scale}

@tj.kernel
def fill(x, *, tags=frozenset("abcdef"), BLOCK=128):
    for i in tj.tiles(x.shape[0], BLOCK):
        tj.store(x, i, tj.full((BLOCK,), SCALE, tj.int32))

x = np.zeros(4, np.int32)
fill(x)
print(x[0], any(name.startswith(("llvmlite", "tmajit.passes", "tmajit.compiler")) for name in sys.modules))
"""


def run_double():
    x = np.ones(8, np.float32)
    tj.kernel(programs.double)(x)
    assert (x == 2).all()


def key(number):
    return f"{number:064x}"


def test_new_processes_reuse_entries_until_the_kernel_changes(cold_cache, tmp_path):
    script = tmp_path / "script.py"
    for hash_seed, (scale, expected) in enumerate([(3, "3 True"), (3, "3 False"), (5, "5 True")]):
        script.write_text(SCRIPT.format(scale=scale))
        assert programs.output_of(programs.start_python(script, PYTHONHASHSEED=str(hash_seed))).strip() == expected


def test_eight_processes_share_a_cold_cache(tmp_path):
    """Set TMAJIT_TEST_ROUNDS for more rounds."""
    script = """
import multiprocessing, os, sys, numpy as np, tmajit as tj, tmajit.compiler, tmajit.backends.sim
from runtime import programs

def work(start):
    start.wait()
    for block in (32, 64, 128, 256):
        x = np.ones(8, np.float32)
        tj.kernel(programs.double)(x, BLOCK=block)
        assert (x == 2).all()

forking = multiprocessing.get_context("fork")
for number in range(int(os.environ.get("TMAJIT_TEST_ROUNDS", 2))):
    folder = os.environ["TMAJIT_CACHE_DIR"] = f"{sys.argv[1]}/{number}"
    start = forking.Barrier(8)
    workers = [forking.Process(target=work, args=(start,)) for _ in range(8)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    print([worker.exitcode for worker in workers], len(os.listdir(folder)))
"""
    rounds = programs.output_of(programs.start_python("-W", "error::RuntimeWarning", "-c", script, tmp_path))
    assert set(rounds.splitlines()) == {f"{[0] * 8} 4"}


def test_readers_never_see_a_partial_entry(cold_cache):
    value, seen = ["x" * 50_000], []

    def churn():
        for step in range(80):
            disk_cache.store("program", key(step % 4), "title", value)
            seen.append(disk_cache.load("program", key((step + 1) % 4)))
            if step % 9 == 0:
                disk_cache.prune(1)

    threads = [threading.Thread(target=churn) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(seen) == 640 and value in seen and all(each in (None, value) for each in seen)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-40]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"ret;", b"exit")),
        lambda path: path.write_bytes(b"\xff\x00[" * 100),
        lambda path: path.write_bytes(b"[]\n[]"),
        lambda path: disk_cache.store("program", path.stem.partition("-")[2], "title", {"steps": 3}),
        lambda path: path.rename(f"{path}.0123456789abcdef.tmp"),
        lambda path: path.chmod(0o666),
        Path.unlink,
    ],
    ids=["empty", "cut", "changed", "noise", "no header", "no program", "killed writer", "world-writable", "deleted"],
)
@pytest.mark.filterwarnings("ignore:.*another user can write it")
def test_a_damaged_entry_is_rebuilt(cold_cache, compilations, damage):
    run_double()
    (entry,) = cold_cache.iterdir()
    damage(entry)
    run_double()
    run_double()
    assert len(compilations) == 2


def test_another_compiler_target_or_schedule_misses(cold_cache, compilations, monkeypatch):
    spec = tj.TensorSpec(64, tj.float32)
    for options in ({}, {}, {"target": "sm_100a"}, {"schedule": tj.Schedule(warps=2)}):
        tj.kernel(programs.double).compile(spec, **options)
    assert len(compilations) == 3
    monkeypatch.setattr(jobs, "compiler_digest", lambda: "another")
    tj.kernel(programs.double).compile(spec)
    assert len(compilations) == 4


def test_the_digest_covers_all_that_the_compiler_imports():
    script = "import sys, tmajit; old = set(sys.modules); import tmajit.compiler; print(*set(sys.modules) - old)"
    added = [name for name in programs.output_of(programs.start_python("-c", script)).split() if "tmajit" in name]
    covered = tuple(f"tmajit.{name.replace('/', '.')}" for name in jobs._COMPILER_SOURCES)
    assert added and all(name.startswith(covered) for name in added)


@pytest.mark.parametrize(
    ("function", "code"), [("replace", errno.EBUSY), ("open", errno.ENOSPC), ("open", errno.EROFS)]
)
def test_a_folder_that_cannot_be_written_gives_one_warning(cold_cache, monkeypatch, function, code):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    with warnings.catch_warnings(record=True) as caught, monkeypatch.context() as patch:
        warnings.simplefilter("always")
        patch.setattr(os, function, refuse)
        patch.setattr(Path, "unlink", refuse)
        run_double()
        run_double()
    (warning,) = caught
    assert os.strerror(code) in str(warning.message) and "TMAJIT_CACHE_DIR" in str(warning.message)


def test_a_file_in_place_of_the_folder(cold_cache):
    cold_cache.write_text("")
    with pytest.warns(RuntimeWarning, match="cannot be written"):
        run_double()


def test_the_folder_is_private(cold_cache):
    run_double()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cold_cache, *cold_cache.iterdir())] == [0o700, 0o600]


def test_size_is_bounded_and_recent_entries_stay(cold_cache, monkeypatch):
    monkeypatch.setenv("TMAJIT_CACHE_SIZE", "10K")
    cold_cache.mkdir()
    (cold_cache / "notes.txt").write_text("not the cache's")
    abandoned = cold_cache / f"program-{key(0)}.json.0123456789abcdef.tmp"
    abandoned.write_text("")
    os.utime(abandoned, (0, 0))
    for number in range(30):
        disk_cache.store("program", key(number), "title", "x" * 1000)
        os.utime(cold_cache / f"program-{key(number)}.json", (0, time.time() - 100 + number))
        assert disk_cache.load("program", key(0))
        assert sum(entry.size for entry in disk_cache.entries()) <= 10 * 1024
    assert disk_cache.load("program", key(29)) and not disk_cache.load("program", key(1))
    assert (cold_cache / "notes.txt").exists() and not abandoned.exists()


def test_import_loads_no_compiler_simulator_or_driver():
    script = "import sys, tmajit; print(*sys.modules)"
    heavy = ("llvmlite", "cuda", "torch", "tmajit.passes", "tmajit.backends.sim", "tmajit.backends.ptx", "subprocess")
    assert not [
        name for name in programs.output_of(programs.start_python("-c", script)).split() if name.startswith(heavy)
    ]


def test_a_full_cache_is_seldom_measured(cold_cache, monkeypatch):
    """Each store is made as if by a new process, which is the worst case."""
    monkeypatch.setenv("TMAJIT_CACHE_SIZE", "400K")
    scans, files = [], disk_cache._files
    for number in range(2200):
        disk_cache.store("program", key(number), "title", "x" * 100)
    monkeypatch.setattr(disk_cache, "_files", lambda: scans.append(1) or files())
    for is_new_process in (False, True):
        scans.clear()
        for number in range(300):  # 60 KB, or between two and three sixteenths of the limit
            if is_new_process:
                disk_cache._room.clear()
            disk_cache.store("program", key(3000 + number), "title", "x" * 100)
        assert len(scans) <= 20 and (is_new_process or scans)
    assert 300 * 1024 < sum(entry.size for entry in disk_cache.entries()) <= 400 * 1024
