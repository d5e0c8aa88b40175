"""`@tj.kernel`: traces and compiles a function for each class of arguments that it meets."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import TYPE_CHECKING, Any, TypeVar, cast

from tmajit import tracing
from tmajit.backends.cuda.driver import Device
from tmajit.ir import core
from tmajit.ir.auto import Auto
from tmajit.ir.errors import ArgumentError, CompileError, Error
from tmajit.ir.hardware.targets import Target
from tmajit.ir.program import Program
from tmajit.ir.schedule import Schedule
from tmajit.language.core.argument_classes import Field
from tmajit.language.core.context import is_tracing
from tmajit.runtime.arguments.call import Call, checked_options
from tmajit.runtime.arguments.constants import ConstantsKey
from tmajit.runtime.arguments.parameters import Parameters
from tmajit.runtime.arrays import Array
from tmajit.runtime.bounded_table import BoundedTable
from tmajit.runtime.built import Built
from tmajit.runtime.cache.jobs import Job
from tmajit.runtime.forking import NO_FORK, ProcessLock, collector_paused
from tmajit.runtime.launch import gpu
from tmajit.runtime.launch.allocations import announce_writes, from_reference
from tmajit.runtime.launch.dispatch import Dispatcher, RunTimeValue
from tmajit.runtime.launch.evaluation import first_unmet
from tmajit.runtime.launch.executable import Executable
from tmajit.runtime.planning.openness import is_open
from tmajit.tracing import kernel_calls
from tmajit.tracing.syntax.source import remember_source
from tmajit.tracing.traced import Request, Traced
from tmajit.tracing.user_errors import without_our_frames

if TYPE_CHECKING:
    from tmajit.runtime.planning.planner import Planner

_Function = TypeVar("_Function", bound=Callable[..., object])

MAX_VARIANTS = 256  # per kernel; a constant or a static size that is new on every call must not fill the memory


@dataclass(eq=False)
class Variant:
    """One trace of a kernel, and what has been compiled from it."""

    traced: Traced
    executables: dict[tuple[str, Schedule], Executable] = field(default_factory=dict)

    def serves(self, request: Request) -> bool:
        """But for its guards. A call that fails a requirement is served, and then refused."""
        unmet = first_unmet(self.traced.host, request.field)
        return self.traced.target in (None, request.target.name) and (unmet is None or unmet.op == "require")

    def jobs(self, target: Target, schedule: Schedule) -> list[Job]:
        return [
            Job(each.kernel, target, _for_passes(each.schedule or schedule, each.kernel))
            for each in self.traced.kernels
        ]

    def adopt(self, target: Target, schedule: Schedule, programs: Sequence[Program]) -> Executable:
        traced, logs = self.traced, tuple(each.log for each in self.traced.kernels)
        executable = Executable(traced.host, tuple(programs), logs, traced.written, traced.guards)
        self.executables[target.name, schedule] = executable
        return executable


def _for_passes(schedule: Schedule, kernel: core.Kernel) -> Schedule:
    """Loops are split by now. But a split of 1 also says how dots, and the arithmetic beside them, are computed."""
    for tiles in kernel.find("tiles") if schedule.cluster and not kernel.find("meet") else ():
        own = (schedule.cluster or ())[bool(tiles.get("parts")) - len(tiles.operands) :]
        if schedule.cluster == (schedule.split, *own):  # the first axis was for parts, but none meet
            schedule = replace(schedule, cluster=own)
    matters = schedule.split == 1 and bool(kernel.find("dot"))
    return replace(schedule, split=1 if matters else None, stream_k=None)


def request_of(call: Call) -> Request:
    return Request(call.classes, call.constants, call.field, call.machine, call.schedule)


class Kernel(Dispatcher):
    """A tile program. Calling it runs it on its arrays' GPU, or in the simulator if they are on the host."""

    __name__: str
    __qualname__: str

    _selects_by_compiling = True

    def __init__(self, fn: Callable[..., object], parameters: Parameters | None = None) -> None:
        super().__init__(parameters or Parameters.of(fn))
        functools.update_wrapper(self, fn)
        self.fn = fn
        remember_source(cast(FunctionType, fn))
        self._variants = BoundedTable[list[Variant]](MAX_VARIANTS)  # those of one key differ in what they decided
        self._static_fields = BoundedTable[set[tuple[Field, ...]]](MAX_VARIANTS)  # what traces have made static
        self._lock = ProcessLock()

    def __repr__(self) -> str:
        return f"<tmajit kernel {self.__name__}{self._parameters.signature}>"

    def __reduce__(self) -> str:
        return self.__qualname__  # pickled by name, like a function

    def gradient(self, backward: _Function) -> _Function:
        """Registers the kernel's backward function, for PyTorch and JAX. It is traced as a whole function.

        `backward(dy, y, *arguments, **constants)` gets the gradient of the result, the result, and the kernel's own
        arguments and constants. It returns a dict from the names of parameters to their gradients. If it declares them,
        it also gets the constants `wanted`, the names whose gradients are needed, `deterministic` and `is_last`.
        """
        self._parameters.positions_for(Parameters.of(backward))
        remember_source(cast(FunctionType, backward))
        self._backward = backward
        return backward

    def reference(
        self, /, *args: RunTimeValue, schedule: Schedule | None = None, target: str | None = None, **keywords: object
    ) -> Any:
        """Runs the Python function itself, eagerly, on host arrays. `schedule` and `target` change nothing."""
        bound, options = self._parameters.bind(args, keywords | {"schedule": schedule, "target": target})
        call = Call.of(self._parameters, bound, options)
        if call.device() is not None:
            raise ArgumentError(f"{call.kernel}.reference runs on host arrays", fix="copy the arrays to the host")
        self._check_constants(call.constants)
        values = [each.as_numpy() if isinstance(each, Array) else each for each in call.arguments]
        unannounced = {name: index for index, name in enumerate(call.names)}

        def before_write(name: str) -> None:
            if name in unannounced:
                announce_writes(call.kernel, call.names, call.arguments, [unannounced.pop(name)])

        try:
            returned = tracing.reference(self.fn, values, self._for_reference(call.constants), before_write)
            return from_reference(call.kernel, call.names, bound, call.arguments, returned)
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
        return Built(call, variant.traced, variant.jobs(chosen, call.schedule), executable.programs)

    def _call_of(self, args: tuple[object, ...], options: dict[str, object], *, specs: bool = False) -> Call:
        return Call.of(self._parameters, *self._parameters.bind(args, options), specs=specs)

    def _compile_request(self, args: tuple[object, ...], options: dict[str, object]) -> tuple[Call, Target]:
        call = self._call_of(args, options, specs=True)
        ordinal = next((array.device for _, array in call.arrays if array.device is not None), None)
        device = None if ordinal is None or call.target else gpu.device_for(call, ordinal)
        is_simulated = ordinal is None and all(array.owner is not None for _, array in call.arrays)
        call = self._placed(call, device, is_simulated=is_simulated)
        return self._settled(call, call.machine), call.machine

    def _traced_for(self, call: Call) -> Traced:
        return self._variant(self._settled(call, call.machine)).traced

    def _call_in_kernel(self, args: tuple[object, ...], options: dict[str, Any]) -> Any:
        constants, schedule, target = checked_options(self._parameters.kernel, options)
        if target is not None:
            raise CompileError("a kernel that a kernel calls has the caller's target", fix="leave `target` out")
        self._check_constants(constants)
        if not is_tracing():
            return kernel_calls.evaluate_call(cast(FunctionType, self.fn), args, self._for_reference(constants))
        named = dict(zip(self._parameters.names, args, strict=True))
        return kernel_calls.trace_call(
            self._parameters.kernel, named, constants, schedule, lambda request: self._variant_for(request).traced
        )

    def _select(self, call: Call, target: Target, device: Device | None) -> Executable:
        return self._executable(call, target)

    def _settled(self, call: Call, target: Target) -> Call:
        """The call with the constants and schedule to compile it for. Autotuning fills them in here."""
        return call

    def _executable(self, call: Call, target: Target) -> Executable:
        with self._lock.here(), collector_paused():  # until the stages are dropped, so that they die young
            variant = self._variant(call)
            executable = variant.executables.get((target.name, call.schedule))
            if executable is None:
                programs = [job.program() for job in variant.jobs(target, call.schedule)]
                executable = variant.adopt(target, call.schedule, programs)
            self._warner.warn(each for program in executable.programs for each in program.warnings)
            return executable

    def _variant(self, call: Call) -> Variant:
        return self._variant_for(request_of(call))

    def _variant_for(self, request: Request) -> Variant:
        constants = ConstantsKey.of(request.constants)
        family = request.classes, constants.key, request.schedule
        with self._lock.here():
            known_fields = self._static_fields.get(family) or set()
            for fields in known_fields:
                listed = self._variants.get((family, tuple((each, request.field(each)) for each in fields))) or []
                variant = next((each for each in listed if each.serves(request)), None)
                if variant:
                    listed.remove(variant)
                    if variant.traced.guards():
                        listed.insert(0, variant)  # the next call is likely to be like this one
                        return variant
            self._check_constants(request.constants)
            variant = Variant(self._planned(request))
            statics = variant.traced.statics
            listed = [variant, *(self._variants.get((family, statics)) or [])]
            self._variants.put((family, statics), listed[:MAX_VARIANTS], constants.held)
            self._static_fields.put(family, known_fields | {tuple(each for each, _ in statics)}, constants.held)
            return variant

    def _planned(self, request: Request) -> Traced:
        traced = None if self._autos(request.constants) else self._trace(request)
        if traced and not any(is_open(each, has_autos=False) for each in traced.kernels):
            return traced
        with collector_paused():
            return self._planner(request, traced).run()

    def _planner(self, request: Request, traced: Traced | None = None) -> "Planner":
        """`traced` is the one trace of a kernel that leaves no constant to the compiler."""
        with NO_FORK:
            from tmajit.runtime.planning.planner import Planner  # the passes are slow to import

        def trace(values: Mapping[str, object]) -> Traced:
            return traced or self._trace(request._replace(constants={**request.constants, **values}))

        return Planner(trace, request, self._autos(request.constants))

    def _trace(self, request: Request) -> Traced:
        return tracing.trace(self.fn, *request)

    def _autos(self, constants: Mapping[str, object]) -> dict[str, Auto]:
        every = {**self._parameters.constants, **constants}
        return {name: value for name, value in every.items() if isinstance(value, Auto)}

    def _for_reference(self, constants: Mapping[str, object]) -> dict[str, object]:
        return {**constants, **{name: auto.usual for name, auto in self._autos(constants).items()}}

    def _check_constants(self, constants: Mapping[str, object]) -> None:
        for name, default in self._parameters.constants.items():
            if default is inspect.Parameter.empty and name not in constants:
                raise self._parameters.mismatch(f"missing the constant {name!r}")


def kernel(fn: Callable[..., object]) -> Kernel:
    """Makes a tile program of a function. Positional parameters are run-time values; keyword-only ones constants."""
    return Kernel(fn)
