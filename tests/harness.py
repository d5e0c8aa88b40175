"""Runs a kernel on host arrays, in the simulator or on the GPU, and checks what ptxas makes of it."""

import re
from collections import Counter
from functools import cache

import numpy as np
from accuracy import DOT_ERROR, FLOAT8_DOT_ERROR
from numpy.lib.array_utils import byte_bounds

import tmajit as tj
from tmajit.backends.cuda import toolkit

GPU = "gpu"
_ALIGNMENT = 256


@cache
def ptxas_log(ptx, target):
    return toolkit.assemble(ptx, target).log


def ptxas_logs(built):
    return [ptxas_log(launch.ptx, built.target) for launch in built.launches]


def assert_clean_log(log):
    """No spills, and no note that ptxas serialised the wgmmas or dropped setmaxnreg."""
    assert "0 bytes spill stores, 0 bytes spill loads" in log, log
    assert not re.search(r"C75\d\d|Performance Loss|injected", log), log


def assert_clean(built):
    for log in ptxas_logs(built):
        assert_clean_log(log)


def normal(shape, dtype=tj.bfloat16, seed=0):
    return np.random.default_rng([seed, *np.atleast_1d(shape)]).standard_normal(shape).astype(dtype)


def poisoned(shape, dtype=tj.float32):
    return np.full(shape, np.nan, dtype)


def _owner(array):
    while isinstance(base := getattr(array, "base", None), np.ndarray) or hasattr(base, "__array_interface__"):
        array = base
    return array


def run_on_gpu(kernel, *args, **options):
    """Mirrors each array's whole buffer, so that views keep their strides, alignment, overlap and neighbours."""
    mirrors = {}

    def mirrored(array):
        if not isinstance(array, np.ndarray):
            return array
        owner = _owner(array)
        if id(owner) not in mirrors:
            memory = owner.ravel(order="K").view(np.uint8)
            lead = np.zeros(_ALIGNMENT + byte_bounds(owner)[0] % _ALIGNMENT, np.uint8)
            mirrors[id(owner)] = memory, tj.to_device(np.concatenate([lead, memory])), len(lead)
        _, copy, lead = mirrors[id(owner)]
        address = copy.address + lead + (array.ctypes.data - byte_bounds(owner)[0] if array.size else 0)
        strides = [stride // array.itemsize for stride in array.strides]
        return tj.from_pointer(address, array.shape, array.dtype, strides=strides, read_only=not array.flags.writeable)

    kernel(*map(mirrored, args), **options)
    for memory, copy, lead in mirrors.values():
        if memory.flags.writeable:
            memory[:] = copy.to_host()[lead:]


class Runner:
    """`place` is a target to simulate, or GPU. After a call, `built` and `counts` describe it.

    A GPU counts nothing, so there `counts` holds the instructions that the PTX contains.
    """

    def __init__(self, place):
        self.on_gpu = place == GPU
        self.target = "sm_90a" if self.on_gpu else place
        if self.on_gpu:
            self.target = _nothing.compile(tj.to_device(np.zeros(1, np.int32))).target
        self.counts = Counter()
        self.built = None

    def __call__(self, kernel, *args, sms=4, **options):
        self.built = kernel.compile(*args, target=self.target, **options)
        if self.on_gpu:
            run_on_gpu(kernel, *args, **options)
            self.counts = Counter(re.findall(r"^\s*(?:@!?\S+\s+)?([a-z][\w.:]+)[\s;]", self.built.ptx, re.MULTILINE))
        else:
            ptxas_logs(self.built)
            with tj.simulate(target=self.target, sms=sms) as simulation:
                kernel(*args, **options)
            self.counts = simulation.counts
        return self

    def ran(self, *parts):
        """How many instructions had all these parts in their opcode."""
        return sum(count for opcode, count in self.counts.items() if all(part in opcode for part in parts))

    def dot_error(self, dtype):
        return FLOAT8_DOT_ERROR if self.on_gpu and dtype in (tj.float8_e4m3fn, tj.float8_e5m2) else DOT_ERROR

    @property
    def mma(self):
        return "wgmma.mma_async" if self.target == "sm_90a" else "tcgen05.mma"


@tj.kernel
def _nothing(x):
    x[0] = 0
