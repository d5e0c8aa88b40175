"""`tmajit doctor`: what is installed, and what to do about what is missing."""

import argparse
import importlib.metadata
import platform
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import tmajit as tj
from tmajit.backends.cuda import driver, toolkit
from tmajit.cli import cache
from tmajit.ir.hardware.targets import default_target
from tmajit.runtime.cache import disk_cache

_REQUIRED_PACKAGES = ("numpy", "ml_dtypes", "llvmlite", "cuda-bindings")
_TOOLS = {"ptxas": "cubins in bundles and SASS", "nvdisasm": "SASS"}


class Finding(NamedTuple):
    subject: str
    state: str
    fix: str | None = None
    is_fault: bool = False  # as opposed to something optional that is absent


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("doctor", help="report the driver, GPUs, tools and cache")
    parser.set_defaults(run=_doctor)


def _doctor(options: argparse.Namespace) -> int:
    healthy = True
    for group in (_packages, _gpus, _tools, _cache):
        for finding in group():
            print(f"{finding.subject:<14} {finding.state}")
            if finding.fix:
                print(f"{'':<14} Fix: {finding.fix}")
            healthy &= not finding.is_fault
    return 0 if healthy else 1


def _packages() -> Iterator[Finding]:
    yield Finding("tmajit", f"{tj.__version__} on Python {platform.python_version()}")
    for name in _REQUIRED_PACKAGES:
        try:
            yield Finding(name, importlib.metadata.version(name))
        except importlib.metadata.PackageNotFoundError:
            yield Finding(name, "missing", f"pip install {name}", is_fault=True)


def _gpus() -> Iterator[Finding]:
    simulated = Finding("target", f"{default_target().name}, in the simulator")
    try:
        installed, count = driver.version(), driver.device_count()
    except tj.DriverError as error:
        yield from (Finding("driver", error.rule, error.fix), Finding("GPU", "none"), simulated)
        return
    yield Finding("driver", f"supports CUDA {installed[0]}.{installed[1]}")
    if count == 0:
        yield from (Finding("GPU", "none", "check CUDA_VISIBLE_DEVICES"), simulated)
    for ordinal in range(count):
        subject = f"GPU {ordinal}"
        try:
            device = driver.device(ordinal)
            description = f"{device.name}, {device.sms} SMs, target {device.target.name}"
        except tj.DriverError as error:
            yield Finding(subject, error.rule, error.fix)
            continue
        needed = driver.cuda_release_for(device.target.ptx_version)
        if installed < needed:
            fix = f"install a driver for CUDA {needed[0]}.{needed[1]} or newer"
            yield Finding(subject, f"{description}; the driver is too old for its PTX", fix, is_fault=True)
        else:
            yield Finding(subject, description)


def _tools() -> Iterator[Finding]:
    for tool, purpose in _TOOLS.items():
        try:
            yield Finding(tool, f"{toolkit.version(tool)} ({toolkit.find(tool)})")
        except tj.Error as error:
            yield Finding(tool, f"{error.rule}; only {purpose} depend on it", error.fix)


def _cache() -> Iterator[Finding]:
    folder = disk_cache.folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"\0")
    except OSError as error:
        fix = "set TMAJIT_CACHE_DIR to a writable folder; until then each process compiles afresh"
        yield Finding("cache", f"{folder} cannot be written: {error.strerror}", fix, is_fault=True)
    else:
        limit = cache.size_text(disk_cache.limit())
        yield Finding("cache", f"{folder}: {cache.totals(disk_cache.entries())} (limit {limit})")
