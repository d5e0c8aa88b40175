"""The call path that kernels, tuned kernels and bundles share."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tmajit.backends.cuda.driver import Device
from tmajit.ir.errors import Error
from tmajit.ir.hardware.targets import DEFAULT_TARGET, Target, target_named
from tmajit.ir.schedule import Schedule
from tmajit.runtime.arguments.call import Call
from tmajit.runtime.arguments.constants import ConstantsKey, constant_key
from tmajit.runtime.arguments.parameters import Parameters
from tmajit.runtime.arrays import Argument, Array, ArrayLike, WriteHook
from tmajit.runtime.arrays.frameworks import is_being_compiled, outside_the_graph
from tmajit.runtime.bounded_table import BoundedTable
from tmajit.runtime.launch import gpu, simulation
from tmajit.runtime.launch.executable import Executable
from tmajit.runtime.launch.host_program import float_bytes
from tmajit.runtime.resources import Warner, spill_warnings
from tmajit.tracing.user_errors import without_our_frames

MAX_PREPARED_LAUNCHES = 4096  # per kernel

RunTimeValue: TypeAlias = ArrayLike | int | float | bool | np.generic | None


class _Warm(NamedTuple):
    launch: gpu.PreparedLaunch
    write_hooks: list[WriteHook]


class Dispatcher:
    """Runs a call where its arrays are. A subclass says which program serves it."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._arity = len(parameters.names)
        self._options = parameters.options
        self._prepared = BoundedTable[_Warm](MAX_PREPARED_LAUNCHES)
        self._warner = Warner()

    def _select(self, call: Call, target: Target, device: Device | None) -> Executable:
        raise NotImplementedError

    def _default_target(self) -> str:
        """What the simulator runs outside `simulate`."""
        return DEFAULT_TARGET

    def __call__(
        self, /, *args: RunTimeValue, schedule: Schedule | None = None, target: str | None = None, **keywords: object
    ) -> None:
        """Queues the kernel on its arrays' GPU, or runs it in the simulator if they are on the host.

        `keywords` are its constants, and run-time arguments given by name. `target` is the one to simulate.
        """
        if is_being_compiled():
            return outside_the_graph(Dispatcher.__call__)(self, *args, schedule=schedule, target=target, **keywords)
        try:
            if len(args) != self._arity or (keywords and not keywords.keys() <= self._options):
                args, keywords = self._parameters.bind(args, keywords)
            arguments = self._parameters.read(args)
            try:
                movable, key = _fingerprint(arguments, keywords, schedule, target)
                warm = self._prepared.get(key)
            except TypeError:
                key = warm = None  # a constant that cannot be hashed, as the full path explains
            if warm is not None and warm.launch.guards():
                for hook in warm.write_hooks:
                    hook(arguments)
                if warm.launch.repeat(movable):
                    return
            self._run_unprepared(arguments, keywords | {"schedule": schedule, "target": target}, key)
        except Error as error:
            raise without_our_frames(error) from error.__cause__

    def _run_unprepared(self, arguments: Sequence[Argument], options: dict[str, object], key: Hashable) -> None:
        call = Call.of(self._parameters, arguments, options)
        ordinal = call.device()
        device = None if ordinal is None else gpu.device_for(call, ordinal)
        executable = self._select(call, self._target(call, device), device)
        call.check_written(executable.written)
        write_hooks = call.write_hooks(executable.written)

        def before_launch() -> None:
            for hook in write_hooks:
                hook(arguments)

        if device is None:
            simulation.run(executable, call, before_launch)
            return
        launch = gpu.PreparedLaunch(executable, call, device)
        self._warner.warn(spill_warnings(executable.host.program, launch.spill_bytes))
        before_launch()
        launch.run()
        self._prepared.put(key, _Warm(launch, write_hooks), ConstantsKey.of(call.constants).held)

    def _target(self, call: Call, device: Device | None) -> Target:
        if device is not None:
            return device.target
        settings = simulation.active()
        return call.target or target_named(settings.target if settings else self._default_target())


def _fingerprint(
    arguments: Sequence[Argument], constants: Mapping[str, object], schedule: Schedule | None, target: str | None
) -> tuple[list[int | bytes], Hashable]:
    """What a prepared launch can replace (each array's address, each float's bytes), and a key for all the rest."""
    movable: list[int | bytes] = []
    key: list[Hashable] = [schedule, target]
    for argument in arguments:
        if type(argument) is Array:
            movable.append(argument.address)
            key.append(argument.layout)
        elif type(argument) is float:
            movable.append(float_bytes(argument))
            key.append(float)
        else:
            movable.append(0)
            key.append((bool, argument) if type(argument) is bool else argument)
    for name, value in constants.items():
        key.append((name, value if type(value) is int else constant_key(value)))
    return movable, tuple(key)
