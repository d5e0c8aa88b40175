"""The call path that kernels, tuned kernels and bundles share."""

import sys
import threading
from collections.abc import Hashable
from typing import Any

import numpy as np

from tmajit.backends.cuda.driver import Device
from tmajit.ir.errors import ArgumentError, Error
from tmajit.ir.hardware.targets import DEFAULT_TARGET, Target, target_named
from tmajit.language.blame import without_our_frames
from tmajit.runtime import gpu, simulation
from tmajit.runtime.calls import Call, Parameters, constant_key, read_argument
from tmajit.runtime.executable import Executable
from tmajit.runtime.frameworks import Probe, probe_for
from tmajit.runtime.steps import float_bytes

MAX_PREPARED_LAUNCHES = 4096  # per kernel

# By exact type. Array types join when a call with one first succeeds on a GPU.
_probes: dict[type, Probe] = {
    type(None): lambda value: (0, None),
    int: lambda value: (0, value),
    bool: lambda value: (0, (bool, value)),
    float: lambda value: (float_bytes(value), float),
}


def _probe_numpy_scalar(value: np.generic) -> tuple[Any, Hashable]:
    number = read_argument(value)
    return _probes[type(number)](number)


class Dispatcher:
    """Runs a call where its arrays are. A subclass says which program serves it."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._arity = len(parameters.names)
        self._options = parameters.options
        self._prepared: dict[Hashable, gpu.PreparedLaunch] = {}
        self._insertion_lock = threading.Lock()

    def _select(self, call: Call, target: Target, device: Device | None) -> Executable:
        raise NotImplementedError

    def _default_target(self) -> str:
        """What the simulator runs outside `simulate`."""
        return DEFAULT_TARGET

    def __call__(self, /, *args: Any, **options: Any) -> None:
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            # Left alone, torch.compile would trace into the compiler and the simulator. This breaks its graph instead.
            return sys.modules["torch"].compiler.disable(Dispatcher.__call__)(self, *args, **options)
        if len(args) != self._arity or (options and not options.keys() <= self._options):
            args, options = self._parameters.bind(args, options)
        try:
            movable, key = _fingerprint(args, options)
            prepared = self._prepared.get(key)
        except (KeyError, TypeError, RuntimeError, ArgumentError):
            prepared = None  # an unknown type, or a bad argument that the full path explains
        if prepared is None or not (prepared.guards() and prepared.repeat(movable)):
            try:
                self._run_unprepared(args, options)
            except Error as error:
                raise without_our_frames(error) from error.__cause__

    def _run_unprepared(self, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        call = Call.of(self._parameters, args, options)
        ordinal = call.device()
        device = None if ordinal is None else gpu.device_for(call, ordinal)
        executable = self._select(call, self._target(call, device), device)
        call.check_written(executable.written)
        if device is None:
            simulation.run(executable, call)
            return
        prepared = gpu.PreparedLaunch(executable, call, device)
        prepared.run()
        if all(map(_learn_probe, args)):
            key = _fingerprint(args, options)[1]
            with self._insertion_lock:
                self._prepared[key] = prepared
                if len(self._prepared) > MAX_PREPARED_LAUNCHES:
                    del self._prepared[next(iter(self._prepared))]

    def _target(self, call: Call, device: Device | None) -> Target:
        if device is not None:
            return device.target
        settings = simulation.active()
        return call.target or target_named(settings.target if settings else self._default_target())


def _fingerprint(args: tuple[Any, ...], options: dict[str, Any]) -> tuple[list[Any], Hashable]:
    """A call's addresses and floats, and a key for everything else in it."""
    movable, key = [], []
    for value in args:
        part, layout = _probes[type(value)](value)
        movable.append(part)
        key.append(layout)
    for name, value in options.items():
        key.append((name, value if type(value) is int else constant_key(value)))
    return movable, tuple(key)


def _learn_probe(value: Any) -> bool:
    if type(value) not in _probes:
        probe = _probe_numpy_scalar if isinstance(value, np.generic) else probe_for(value)
        if probe is None:
            return False
        _probes[type(value)] = probe
    return True
