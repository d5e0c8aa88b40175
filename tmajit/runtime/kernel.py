"""`@tj.kernel`: traces and compiles a function for each class of arguments that it meets."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import cast

from tmajit import tracing
from tmajit.backends.cuda.driver import Device
from tmajit.ir.errors import ArgumentError, Error
from tmajit.ir.hardware.targets import Target
from tmajit.ir.program import Program
from tmajit.ir.schedule import Schedule
from tmajit.language.core.argument_classes import Field
from tmajit.runtime.arguments.call import Call
from tmajit.runtime.arguments.constants import ConstantsKey
from tmajit.runtime.arguments.parameters import Parameters
from tmajit.runtime.arrays import Array
from tmajit.runtime.bounded_table import BoundedTable
from tmajit.runtime.built import Built
from tmajit.runtime.cache.jobs import Job
from tmajit.runtime.forking import ProcessLock
from tmajit.runtime.launch import gpu
from tmajit.runtime.launch.dispatch import Dispatcher, RunTimeValue
from tmajit.runtime.launch.executable import Executable
from tmajit.runtime.launch.host_program import HostProgram
from tmajit.tracing.syntax.source import remember_source
from tmajit.tracing.traced import Traced
from tmajit.tracing.user_errors import without_our_frames

MAX_VARIANTS = 256  # per kernel; a constant or a static size that is new on every call must not fill the memory


@dataclass
class Variant:
    """One trace of a kernel, and what has been compiled from it."""

    traced: Traced
    executables: dict[tuple[str, Schedule], Executable] = field(default_factory=dict)

    def adopt(self, job: Job, program: Program) -> Executable:
        executable = Executable(HostProgram(program), self.traced.written, self.traced.guards, self.traced.log)
        self.executables[job.target.name, job.schedule] = executable
        return executable


class Kernel(Dispatcher):
    """A tile program. Calling it runs it on its arrays' GPU, or in the simulator if they are on the host."""

    __name__: str
    __qualname__: str

    def __init__(self, fn: Callable[..., object]) -> None:
        super().__init__(Parameters.of(fn))
        functools.update_wrapper(self, fn)
        self.fn = fn
        remember_source(cast(FunctionType, fn))
        self._variants = BoundedTable[Variant](MAX_VARIANTS)
        self._static_fields = BoundedTable[set[tuple[Field, ...]]](MAX_VARIANTS)  # what traces have made static
        self._lock = ProcessLock()

    def __repr__(self) -> str:
        return f"<tmajit kernel {self.__name__}{self._parameters.signature}>"

    def __reduce__(self) -> str:
        return self.__qualname__  # pickled by name, like a function

    def reference(
        self, /, *args: RunTimeValue, schedule: Schedule | None = None, target: str | None = None, **keywords: object
    ) -> None:
        """Runs the Python function itself, eagerly, on host arrays. `schedule` and `target` change nothing."""
        call = self._call_of(args, keywords | {"schedule": schedule, "target": target})
        if call.device() is not None:
            raise ArgumentError(f"{call.kernel}.reference runs on host arrays", fix="copy the arrays to the host")
        self._check_constants(call)
        values = [each.as_numpy() if isinstance(each, Array) else each for each in call.arguments]
        unannounced = {name: index for index, name in enumerate(call.names)}

        def before_write(name: str) -> None:
            if name in unannounced:
                for hook in call.write_hooks([unannounced.pop(name)]):
                    hook(call.arguments)

        try:
            tracing.reference(self.fn, values, call.constants, before_write)
        except Error as error:
            raise without_our_frames(error) from error.__cause__

    def compile(
        self, /, *args: RunTimeValue, schedule: Schedule | None = None, target: str | None = None, **keywords: object
    ) -> Built:
        """Compiles for these arguments and runs nothing. It needs no GPU, and a TensorSpec can stand for an array.

        `target` defaults to that of the arrays' GPU, or else to the simulator's.
        """
        try:
            call, chosen = self._compile_request(args, keywords | {"schedule": schedule, "target": target})
            executable, variant = self._executable(call, chosen), self._variant(call)
        except Error as error:
            raise without_our_frames(error) from error.__cause__
        return Built(call, variant.traced, Job(variant.traced.kernel, chosen, call.schedule), executable.host.program)

    def _call_of(self, args: tuple[object, ...], options: dict[str, object], *, specs: bool = False) -> Call:
        return Call.of(self._parameters, *self._parameters.bind(args, options), specs=specs)

    def _compile_request(self, args: tuple[object, ...], options: dict[str, object]) -> tuple[Call, Target]:
        call = self._call_of(args, options, specs=True)
        ordinal = next((array.device for _, array in call.arrays if array.device is not None), None)
        device = None if ordinal is None or call.target else gpu.device_for(call, ordinal)
        target = self._target(call, device)
        return self._settled(call, target), target

    def _select(self, call: Call, target: Target, device: Device | None) -> Executable:
        return self._executable(self._settled(call, target, device), target)

    def _settled(self, call: Call, target: Target, device: Device | None = None) -> Call:
        """The call with the constants and schedule to compile it for. Autotuning fills them in here."""
        return call

    def _executable(self, call: Call, target: Target) -> Executable:
        with self._lock.here():
            variant = self._variant(call)
            executable = variant.executables.get((target.name, call.schedule))
            if executable is None:
                job = Job(variant.traced.kernel, target, call.schedule)
                executable = variant.adopt(job, job.program())
            self._warner.warn(executable.host.program.warnings)
            return executable

    def _variant(self, call: Call) -> Variant:
        constants = ConstantsKey.of(call.constants)
        family = call.classes, constants.key
        with self._lock.here():
            known_fields = self._static_fields.get(family) or set()
            for fields in known_fields:
                variant = self._variants.get((family, tuple((each, call.field(each)) for each in fields)))
                if variant and variant.traced.guards():
                    return variant
            self._check_constants(call)
            variant = Variant(tracing.trace(self.fn, call.classes, call.constants, call.field))
            statics = variant.traced.statics
            self._variants.put((family, statics), variant, constants.held)
            self._static_fields.put(family, known_fields | {tuple(each for each, _ in statics)}, constants.held)
            return variant

    def _check_constants(self, call: Call) -> None:
        for name, default in self._parameters.constants.items():
            if default is inspect.Parameter.empty and name not in call.constants:
                raise self._parameters.mismatch(f"missing the constant {name!r}")


def kernel(fn: Callable[..., object]) -> Kernel:
    """Makes a tile program of a function. Positional parameters are run-time values; keyword-only ones constants."""
    return Kernel(fn)
