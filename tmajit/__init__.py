"""A JIT compiler for NVIDIA tile kernels, with a race-checking simulator."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from tmajit import language as _language
from tmajit.backends.cuda.driver import DriverError
from tmajit.ir.dtypes import (
    DType,
    bfloat16,
    bool_,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from tmajit.ir.errors import ArgumentError, CompileError, DeadlockError, Error, KernelFault, RaceError
from tmajit.ir.schedule import Schedule
from tmajit.language import *  # noqa: F403
from tmajit.runtime.arrays import ArrayLike, GradientError, TensorSpec
from tmajit.runtime.built import Built
from tmajit.runtime.device_array import DeviceArray, from_pointer, to_device
from tmajit.runtime.kernel import Kernel, kernel
from tmajit.runtime.simulation import simulate

if _TYPE_CHECKING:
    from tmajit.runtime.batch import compile_many
    from tmajit.runtime.bundles import load_bundle, save_bundle
    from tmajit.runtime.bundles.manifest import BundleError
    from tmajit.runtime.torch_ops import torch_op
    from tmajit.runtime.tuning import autotune

__version__ = "0.1.0"

# These load on first use, to keep `import tmajit` quick.
_SUBMODULES = ("hw", "ops", "sim")
_DEFERRED = {
    "BundleError": "bundles.manifest",
    "autotune": "tuning",
    "compile_many": "batch",
    "load_bundle": "bundles",
    "save_bundle": "bundles",
    "torch_op": "torch_ops",
}

__all__ = [
    "ArgumentError",
    "ArrayLike",
    "Built",
    "BundleError",
    "CompileError",
    "DType",
    "DeadlockError",
    "DeviceArray",
    "DriverError",
    "Error",
    "GradientError",
    "Kernel",
    "KernelFault",
    "RaceError",
    "Schedule",
    "TensorSpec",
    "autotune",
    "bfloat16",
    "bool_",
    "compile_many",
    "float8_e4m3fn",
    "float8_e5m2",
    "float16",
    "float32",
    "float64",
    "from_pointer",
    "int8",
    "int16",
    "int32",
    "int64",
    "kernel",
    "load_bundle",
    "save_bundle",
    "simulate",
    "to_device",
    "torch_op",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]
__all__ += _language.__all__


def __getattr__(name: str) -> _Any:
    if name in _SUBMODULES:
        return _importlib.import_module(f"tmajit.{name}")
    if name in _DEFERRED:
        return getattr(_importlib.import_module(f"tmajit.runtime.{_DEFERRED[name]}"), name)
    raise AttributeError(f"module 'tmajit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBMODULES])
