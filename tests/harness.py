"""Runs a kernel on host arrays, in the simulator or on the GPU, and checks what ptxas makes of it."""

import re
from collections import Counter
from functools import cache

import numpy as np
import pytest
from accuracy import DOT_ERROR, FLOAT8_DOT_ERROR
from numpy.lib.array_utils import byte_bounds

import tmajit as tj
from tmajit.backends.cuda import toolkit
from tmajit.ir.hardware.targets import TARGETS, forced_target

GPU = "gpu"
SIMULATED = [forced.name] if (forced := forced_target()) else ["sm_90a", "sm_100a"]
BY_WARPS = ["sm_80", "sm_86", "sm_89", "sm_120a", "sm_121a"]  # the targets whose dots run on mma.sync
FEW_SPILLS = 256  # bytes
_ALIGNMENT = 256
_OF_TMA = re.compile("bulk|tensor|im2col|gather4|scatter4|multicast|cta_group|proxy")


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
    """Where the tiles were written for Hopper, fragments of both operands may push a few registers out."""
    for log in ptxas_logs(built):
        if built.target in BY_WARPS:
            assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= FEW_SPILLS, log
        else:
            assert_clean_log(log)


def normal(shape, dtype=tj.bfloat16, seed=0):
    return np.random.default_rng([seed, *np.atleast_1d(shape)]).standard_normal(shape).astype(dtype)


def integers(shape, dtype, seed=0):
    return np.random.default_rng([seed, *np.atleast_1d(shape)]).integers(-3, 4, shape).astype(dtype)


def small_integers(*shape, dtype=tj.bfloat16):
    """Sums of their products are exact in any order."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def wide(array):
    return array.astype(np.float64)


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
        try:
            self.built = kernel.compile(*args, target=self.target, **options)
        except tj.CompileError as error:
            if forced and error.rule.startswith(f"{forced.name} has no "):
                pytest.skip(error.rule)
            raise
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
        """How many instructions had all these parts in their opcode. Ask about TMA last: without it, that skips."""
        if not self.has_tma and any(_OF_TMA.search(part) for part in parts):
            pytest.skip(f"the rest is about TMA, which {self.target} lacks")
        return sum(count for opcode, count in self.counts.items() if all(part in opcode for part in parts))

    def dot_error(self, dtype):
        return FLOAT8_DOT_ERROR if self.on_gpu and dtype in (tj.float8_e4m3fn, tj.float8_e5m2) else DOT_ERROR

    @property
    def mma(self):
        name = TARGETS[self.target].mma.name
        return {"wgmma": "wgmma.mma_async", "tcgen05": "tcgen05.mma"}.get(name, name)

    @property
    def load_ahead(self):
        return "cp.async.bulk.tensor" if self.has_tma else "cp.async.cg"

    @property
    def has_tma(self):
        return TARGETS[self.target].has_tma


@tj.kernel
def _nothing(x):
    x[0] = 0
