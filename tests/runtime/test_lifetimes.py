"""What a kernel keeps alive, and what a forked child inherits."""

import gc
import sys
import weakref
from functools import partial

import numpy as np
import pytest
from runtime import programs

import tmajit as tj
from tmajit.runtime import kernel as kernel_module

pytestmark = pytest.mark.sampled


def apply(x, *, function, BLOCK=8):
    function = function[0] if isinstance(function, tuple) else function
    tj.store(x, 0, function(tj.load(x, 0, BLOCK)))


class Doubling:
    def __call__(self, tile):
        return 2 * tile

    def finish(self, tile):
        return 2 * tile


@pytest.mark.usefixtures("quick_collections")
@pytest.mark.parametrize(
    "constant_of",
    [lambda layer: layer.finish, lambda layer: layer, lambda layer: (layer.finish, 1), partial],
    ids=["method", "object", "tuple", "partial"],
)
@pytest.mark.parametrize("tuned", [False, True])
def test_a_kernel_does_not_keep_a_layer_alive(any_gpu, constant_of, tuned):
    kernel = tj.autotune(tj.kernel(apply), BLOCK=[8]) if tuned else tj.kernel(apply)
    layer, x = Doubling(), tj.to_device(np.ones(8, np.float32))
    for _ in range(2):
        kernel(x, function=constant_of(layer))
    assert (x.to_host() == 4).all()
    kept, layer = weakref.ref(layer), None
    gc.collect()
    assert kept() is None


def test_a_new_function_at_an_old_ones_address_is_traced_anew():
    kernel = tj.kernel(apply)
    for factor in (2, 3, 5):
        x = np.ones(8, np.float32)
        kernel(x, function=partial(lambda factor, tile: factor * tile, factor))
        assert (x == factor).all()


def test_static_sizes_are_kept_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(kernel_module, "MAX_VARIANTS", 2)

    @tj.kernel
    def size(x, y):
        y[0] = tj.static(x.shape[0])

    def trace_for(length):
        return weakref.ref(size.compile(tj.TensorSpec(length, tj.int32), tj.TensorSpec(1, tj.int32))._traced)

    traces = [trace_for(length) for length in (4, 8, 12, 16)]
    gc.collect()
    assert [trace() is not None for trace in traces] == [False, False, True, True]
    assert trace_for(12)() is traces[2]()


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of resident memory")
def test_llvm_gives_its_memory_back():
    script = """
import mmap, tmajit as tj
from runtime import programs
from tmajit.backends.ptx.llvm import to_ptx
from tmajit.ir.hardware.targets import TARGETS

source = tj.kernel(programs.double).compile(tj.TensorSpec(1000, tj.float32), BLOCK=2048).llvm

def resident_after(rounds):
    for _ in range(rounds):
        to_ptx(source, TARGETS["sm_90a"])
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE

warm = resident_after(10)
print((resident_after(50) - warm) // 50)
"""
    assert int(programs.output_of(programs.start_python("-c", script))) < 20_000


@pytest.mark.parametrize("stage", ["trace", "import", "passes", "llvm"])
def test_a_child_forked_while_another_thread_compiles(cold_cache, stage):
    script = """
import gc, os, signal, sys, threading, time, numpy as np, tmajit as tj

stage, parent, reached, forked = sys.argv[1], os.getpid(), threading.Event(), threading.Event()
places = {"trace": "trace", "import": "<module>", "passes": "run_passes", "llvm": "parse_assembly"}

def pause(frame, event, argument):
    if frame.f_code.co_name == places[stage] and "tmajit" in frame.f_back.f_code.co_filename + frame.f_code.co_filename:
        sys.setprofile(None)
        reached.set()
        forked.wait(30 if stage == "trace" else 0.2)  # only a trace runs the user's code, which no fork may wait for

@tj.kernel
def double(x):
    tj.store(x, 0, 2 * tj.load(x, 0, 8))

def run():
    x = np.ones(8, np.float32)
    double(x)
    return x[0]

thread = threading.Thread(target=lambda: (sys.setprofile(pause), run()))
thread.start()
assert reached.wait(30)
started = time.monotonic()
if os.fork() == 0:
    signal.alarm(30)
    print(run(), gc.isenabled(), flush=True)
    os._exit(0)
print(os.wait()[1], time.monotonic() - started < 30)
forked.set()
"""
    assert programs.output_of(programs.start_python("-c", script, stage)).split() == ["2.0", "True", "0", "True"]
