"""`tmajit check`: runs a kernel in the simulator on each target, against its reference."""

import argparse
import math

import numpy as np

import tmajit as tj
from tmajit.backends.reference.error_bounds import ErrorBounds
from tmajit.cli import requests
from tmajit.cli.comparison import compare, default_tolerance
from tmajit.ir.hardware.targets import target_named

DEFAULT_TARGETS = ("sm_90a", "sm_100a")
_BASE_ALIGNMENT = 256
_INTEGER_LIMIT = 8  # small enough to serve as indices, large enough to differ

HostValue = np.ndarray | int | float | None


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("check", help="look for races, deadlocks and wrong results in the simulator")
    requests.add_arguments(parser)
    parser.add_argument("--target", action="append", help=f"repeatable (default: {' and '.join(DEFAULT_TARGETS)})")
    parser.add_argument("--seed", type=int, default=0, help="of the inputs and the first run's order of events")
    parser.add_argument("--runs", type=int, default=1, help="orders of events to try on each target (default: 1)")
    parser.add_argument("--sms", type=int, default=4, help="size of the simulated GPU (default: 4)")
    parser.add_argument("--max-steps", type=int, help="when to give up on a kernel that does not end")
    parser.add_argument("--tolerance", type=float, help="relative error allowed in floats (default: by dtype)")
    parser.set_defaults(run=_check)


def _check(options: argparse.Namespace) -> int:
    if options.runs < 1 or options.seed < 0:
        raise tj.ArgumentError("--runs is at least 1 and --seed at least 0", fix="correct them, or leave them out")
    if options.tolerance is not None and not 0 <= options.tolerance < math.inf:
        raise tj.ArgumentError(f"--tolerance is finite and at least 0, got {options.tolerance}", fix="try 1e-3")
    targets = [target_named(name).name for name in options.target or DEFAULT_TARGETS]
    request = requests.read(options)
    expected = random_inputs(request, options.seed)
    tolerance = options.tolerance
    if tolerance is None:
        tolerance = default_tolerance([value for value in expected if isinstance(value, np.ndarray)])
    bounds = ErrorBounds(tolerance)
    with bounds.following():
        expected += _listed(request.kernel.reference(*expected, **request.options))
    passed = True
    for target in targets:
        for seed in range(options.seed, options.seed + options.runs):
            actual = random_inputs(request, options.seed)
            try:
                with tj.simulate(target, seed=seed, sms=options.sms, max_steps=options.max_steps):
                    actual += _listed(request.kernel(*actual, **request.options))
            except (tj.CompileError, tj.RaceError, tj.DeadlockError, tj.KernelFault) as error:
                agrees, findings = False, f"{type(error).__name__}\n{error}"
            else:
                agrees, findings = _verdict(request, actual, expected, bounds)
            print(f"{target}, seed {seed}: {'ok' if agrees else 'FAILED'}: {findings}", flush=True)
            passed &= agrees
    return 0 if passed else 1


def _listed(returned: np.ndarray | tuple[np.ndarray, ...] | None) -> list[np.ndarray]:
    return list(returned) if isinstance(returned, tuple) else [] if returned is None else [returned]


def _verdict(
    request: requests.Request, actual: list[HostValue], expected: list[HostValue], bounds: ErrorBounds
) -> tuple[bool, str]:
    names = request.kernel._parameters.names
    names += tuple(f"result {number}" for number in range(len(expected) - len(names)))
    if [getattr(each, "shape", ()) for each in actual] != [getattr(each, "shape", ()) for each in expected]:
        return False, "its results have other shapes than the reference's"
    comparisons = {
        name: compare(got, wanted, bounds.of_array(wanted), bounds.tolerance)
        for name, got, wanted in zip(names, actual, expected, strict=True)
        if isinstance(got, np.ndarray) and isinstance(wanted, np.ndarray)
    }
    agrees = all(each.agrees for each in comparisons.values())
    notes = [
        f"{name}: {each.summary}"
        for name, each in comparisons.items()
        if each.agrees == agrees and each.summary != "exact"
    ]
    return agrees, "; ".join(notes) or "equal to the reference"


def random_inputs(request: requests.Request, seed: int) -> list[HostValue]:
    """The same values for the same seed, in new arrays."""
    generator = np.random.default_rng(seed)
    return [_random(value, generator) if isinstance(value, tj.TensorSpec) else _copied(value) for value in request.args]


def _copied(value: HostValue) -> HostValue:
    return value.copy(order="K") if isinstance(value, np.ndarray) else value


def _random(spec: tj.TensorSpec, generator: np.random.Generator) -> np.ndarray:
    """An array with the spec's strides and alignment."""
    dtype = spec.dtype
    low, high = spec.placed(0).extent
    try:
        storage = np.zeros(high - low + _BASE_ALIGNMENT, np.uint8)
        start = -low + (spec.offset * dtype.itemsize + low - storage.ctypes.data) % _BASE_ALIGNMENT
        strides = tuple(stride * dtype.itemsize for stride in spec.strides)
        array = np.ndarray(spec.shape, dtype.dtype, storage.data, start, strides)
        if dtype.is_float:
            array[...] = generator.standard_normal(spec.shape)
        else:
            array[...] = generator.integers(0, min(_INTEGER_LIMIT, dtype.limits[1] + 1), spec.shape)
    except (MemoryError, ValueError):
        raise tj.ArgumentError(f"{spec.placed(0)} does not fit in memory", fix="check on smaller arrays") from None
    return array
