"""The call path that kernels, tuned kernels and bundles share.

A call is offered to three in turn. The native door takes the usual arrays and numbers. Then Python reads them, and
native code does the rest. Last, Python checks and classifies them itself: it raises, simulates, or makes a launcher.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeAlias

import numpy as np

from tmajit.backends.cuda.driver import Device
from tmajit.ir.errors import ArgumentError, CompileError, Error
from tmajit.ir.hardware.targets import Target, default_target, target_named
from tmajit.ir.schedule import Schedule
from tmajit.language import Tensor, Tile
from tmajit.language.core.context import active
from tmajit.runtime.arguments.call import Call
from tmajit.runtime.arguments.constants import ConstantsKey, constant_key
from tmajit.runtime.arguments.parameters import Parameters
from tmajit.runtime.arrays import Argument, ArrayLike
from tmajit.runtime.arrays.frameworks import (
    framework_of,
    is_autocasting,
    is_being_compiled,
    tracer_among,
)
from tmajit.runtime.bounded_table import BoundedTable
from tmajit.runtime.forking import collector_paused
from tmajit.runtime.launch import gpu, simulation
from tmajit.runtime.launch.allocations import first_array
from tmajit.runtime.launch.executable import Executable
from tmajit.runtime.launch.handover import call_being_compiled, integration
from tmajit.runtime.launch.outline import Outline
from tmajit.runtime.resources import Warner
from tmajit.tracing.traced import Traced
from tmajit.tracing.user_errors import without_our_frames

MAX_SETS_OF_CONSTANTS = 256  # per kernel

RunTimeValue: TypeAlias = ArrayLike | Tensor | Tile | int | float | bool | np.generic | None


class Dispatcher:
    """Runs a call where its arrays are. A subclass says which program serves it."""

    _selects_by_compiling = False  # and does nothing else, such as running trials

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._arity = len(parameters.names)
        self._options = parameters.options
        self._launchers = BoundedTable[gpu.Launchers](MAX_SETS_OF_CONSTANTS)
        self._plain_launchers: gpu.Launchers | None = None  # of the calls with no keywords
        self._warner = Warner()
        self._backward: Callable[..., object] | None = None  # what `Kernel.gradient` registered
        self._autocast: tuple[str, ...] = ()  # the parameters that take the dtype of `torch.autocast`

    def _select(self, call: Call, target: Target, device: Device | None) -> Executable:
        raise NotImplementedError

    def _default_target(self) -> str:
        """What the simulator runs outside `simulate`."""
        return default_target().name

    def _outline(self, arguments: Sequence[object], options: Mapping[str, object]) -> Outline:
        """What this call would do. Its arrays may be stand-ins."""
        call, _ = self._located(arguments, options)
        return Outline(call, self._traced_for(call))

    def _traced_for(self, call: Call) -> Traced | Executable:
        return self._select(call, call.machine, None)

    def _call_in_kernel(self, args: tuple[object, ...], options: dict[str, Any]) -> Any:
        raise CompileError(
            f"a kernel can call only plain kernels, and {self!r} is not one",
            fix="call the @tj.kernel itself; tj.autotune goes on the outermost kernel",
        )

    def __call__(
        self, /, *args: RunTimeValue, schedule: Schedule | None = None, target: str | None = None, **keywords: object
    ) -> Any:
        """Queues the kernel on its arrays' GPU, or runs it in the simulator if they are on the host.

        `keywords` are its constants, and run-time arguments given by name. `target` is the one to simulate.
        """
        if is_being_compiled():
            return call_being_compiled(self, args, {**keywords, "schedule": schedule, "target": target})
        try:
            if len(args) != self._arity or (keywords and not keywords.keys() <= self._options):
                args, keywords = self._parameters.bind(args, keywords)
            if self._autocast and is_autocasting():
                args = integration("pytorch.autocast").with_autocast(self._parameters.names, args, self._autocast)
            key: Any = None
            launchers = self._plain_launchers
            if keywords or schedule is not None or target is not None:
                try:
                    key = schedule, target
                    for name, value in keywords.items():
                        key += name, value if type(value) is int or value is None else constant_key(value)
                    launchers = self._launchers.get(key)
                except TypeError:
                    launchers = None  # a constant that cannot be hashed, as the last path explains
            if launchers is not None and (entrance := launchers.entrance) is not None:
                result = entrance.enter(entrance.table, args)
                if result is not NotImplemented:
                    return result
            if active() is None or not any(isinstance(each, Tensor | Tile) for each in args):
                try:
                    arguments = self._parameters.read(args)
                except ArgumentError:
                    if (tracer := tracer_among(args)) is None:
                        raise
                    return integration(tracer).traced(self, args, keywords | {"schedule": schedule, "target": target})
                if self._backward and framework_of(first_array(arguments)).records_gradients(arguments):
                    options = keywords | {"schedule": schedule, "target": target}
                    result = integration("pytorch.gradients").recorded(self, args, arguments, options)
                    if result is not NotImplemented:
                        return result
                result = NotImplemented if launchers is None else launchers.run(args, arguments)
                if result is not NotImplemented:
                    return result
                return self._check_and_run(args, arguments, keywords | {"schedule": schedule, "target": target}, key)
        except Error as error:
            raise without_our_frames(error) from error.__cause__
        return self._call_in_kernel(args, keywords | {"schedule": schedule, "target": target})

    def _check_and_run(
        self, args: Sequence[object], arguments: Sequence[Argument], options: Mapping[str, object], key: Hashable
    ) -> Any:
        call, device = self._located(arguments, options)
        # With one pause over both, what the passes leave is collected while the driver compiles.
        with collector_paused() if self._selects_by_compiling else nullcontext():
            executable = self._select(call, call.machine, device)
            call.check_written(executable.written)
            launchers = self._plain_launchers if key is None else self._launchers.get(key)
            with collector_paused():
                checked = None if device is None else gpu.CheckedCall(executable, call, device, launchers)
        if checked is None:
            return simulation.run(executable, call, args)
        self._warner.warn(checked.warnings)
        if checked.launcher.offer(args, call.arguments, checked.queueing, checked.is_current) or checked.is_new:
            launchers = gpu.Launchers(checked.key, checked.launcher, launchers)
            if key is None:
                self._plain_launchers = launchers
            else:
                self._launchers.put(key, launchers, ConstantsKey.of(call.constants).held)
        return checked.run(args, call)

    def _located(self, arguments: Sequence[object], options: Mapping[str, object]) -> tuple[Call, Device | None]:
        call = Call.of(self._parameters, arguments, options)
        ordinal = call.device()
        device = None if ordinal is None else gpu.device_for(call, ordinal)
        return self._placed(call, device), device

    def _placed(self, call: Call, device: Device | None, *, is_simulated: bool = True) -> Call:
        """With the machine that it runs on. If it is only compiled, that is its target's usual GPU."""
        if device is not None:
            return dataclasses.replace(call, machine=device.target, sms=device.partition().sms)
        settings = simulation.active()
        target = call.target or target_named(settings.target if settings else self._default_target())
        sms = settings.sms if settings else simulation.Simulation.sms if is_simulated else target.sms
        return dataclasses.replace(call, machine=target, sms=sms)
