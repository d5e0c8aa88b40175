"""The two ways to run a kernel's function: `trace` records IR, and `reference` computes on numpy."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np

from tmajit.backends.reference import Evaluator
from tmajit.ir.core import Kernel
from tmajit.ir.dtypes import BY_NAME, OF_ARRAYS, float32, float64
from tmajit.ir.errors import ArgumentError, CompileError, Error, KernelFault, Location
from tmajit.ir.hardware.targets import Target, default_target
from tmajit.ir.host_program import LOG, HostProgram, Launch
from tmajit.ir.schedule import Schedule
from tmajit.ir.types import scalar
from tmajit.language.allocation import argument_tensor, integer_field
from tmajit.language.core.argument_classes import (
    INT_MULTIPLE,
    SMALL,
    ArgumentClass,
    Field,
    ScalarClass,
    TensorClass,
    general_class,
)
from tmajit.language.core.class_steps import passed_on
from tmajit.language.core.context import Tracer, TracingHooks, activated, builder, unobserved
from tmajit.language.core.host_values import HostValues, TraceAsWhole
from tmajit.language.core.lazy import Lazy
from tmajit.language.core.promotion import Intent, as_number
from tmajit.language.core.tile import Tile
from tmajit.language.iteration import left_tiles_early
from tmajit.language.printing import log_reader
from tmajit.language.tensor import Tensor
from tmajit.tracing import results
from tmajit.tracing.control_flow.loops import watch_variables
from tmajit.tracing.control_flow.outer_state import Regions
from tmajit.tracing.cutting import Cutter, accessed
from tmajit.tracing.functions import as_plain_function, call
from tmajit.tracing.kernel_calls import KernelCall, KernelCalls
from tmajit.tracing.recording import stepping
from tmajit.tracing.recording.reads import Reads
from tmajit.tracing.recording.recorder import Recorder
from tmajit.tracing.spares import drop_unused_spares
from tmajit.tracing.traced import Convention, DeviceKernel, Request, Traced, always
from tmajit.tracing.user_errors import blamed, without_our_frames

REFERENCE_SMS = 4


def trace(
    fn: Callable[..., object],
    classes: Sequence[ArgumentClass],
    constants: Mapping[str, object],
    statics: Callable[[Field], Any],
    target: Target | None = None,
    schedule: Schedule | None = None,
    *,
    is_watched: bool = True,
    convention: Convention | None = None,
) -> Traced:
    """`classes` has one entry for each positional parameter, and `constants` the keyword arguments of the call.

    `statics` gives a field's value in this call. Without `is_watched`, nothing that the function reads may change.
    """
    function = as_plain_function(fn)
    request = Request(tuple(classes), constants, statics, target or default_target(), schedule or Schedule())
    try:
        with suppress(TraceAsWhole):
            return _trace(function, request, convention, is_watched=is_watched, is_whole=convention is not None)
        return _trace(function, request, convention, is_watched=is_watched, is_whole=True)
    except Error as error:
        raise without_our_frames(error) from None


def _trace(
    function: FunctionType, request: Request, convention: Convention | None, *, is_watched: bool, is_whole: bool
) -> Traced:
    classes, constants, read_field, target, schedule = request
    names = list(convention.names) if convention else _parameter_names(function, len(classes))
    b = Tracer(function.__name__, classes, read_field, target, TracingHooks(stepping.pause, watch_variables))
    with activated(b):
        host = b.part(HostValues)
        host.is_whole, b.part(KernelCalls).schedule = is_whole, schedule
        recorder = Recorder(Reads(function, constants.values(), b.part(Regions))) if is_watched else None
        try:
            arguments = _arguments(names, classes)
            for op in b.kernel.body.ops:
                op.loc = _definition(function)
            given = convention.arranged(arguments) if convention else arguments
            returned = recorder.run(call, function, given, constants) if recorder else call(function, given, constants)
            _check_finished(b)
            returned = convention.flattened(returned, arguments) if convention else returned
            described = results.described(host, returned, arguments)
            guards = _with_callees(recorder.guards() if recorder else always, b.part(KernelCalls), constants)
            parts = _launches(b, names)
        except Exception as exception:
            error = blamed(exception)
            error.loc = error.loc or _definition(function)
            raise error from None
        finally:
            b.finish()
    launches = tuple(launch for part in parts for launch in part.launches)
    steps, allocations = tuple(host.steps.steps), tuple(host.allocations)
    return Traced(
        kernel=b.kernel,
        host=HostProgram(host.arity, steps, launches, allocations, described, isinstance(returned, tuple)),
        kernels=tuple(kernel for part in parts for kernel in part.kernels),
        guards=guards,
        statics=tuple(b.statics.items()),
        written=tuple(sorted({buffer for part in parts for buffer in part.written if buffer < host.arity})),
        target=target.name if host.reads_target else None,
    )


def _launches(b: Tracer, names: list[str]) -> list[KernelCall]:
    host, log = b.part(HostValues), log_reader(b)
    if host.is_whole:
        host.lift_requirements()
    drop_unused_spares(b.kernel, b.spare)
    if host.is_whole:
        return Cutter(b, names, log).cut()
    if b.tiles_block is not None:
        _check_writes_are_in_tiles(b.kernel, host.arity)
    launch = Launch((*names, LOG), (*passed_on(host.steps, b.classes), LOG if log else None))
    written = {index for _, index in accessed(b.kernel.body.ops, "writes")}
    return [KernelCall([DeviceKernel(b.kernel, None, log)], [launch], written)]


def _with_callees(own: Callable[[], bool], calls: KernelCalls, given: Mapping[str, object]) -> Callable[[], bool]:
    every = [each for each in dict.fromkeys((own, *calls.guards)) if each is not always]
    if every in ([], [own]):
        return own
    made = [each for each in calls.constants if not any(each is constant for constant in given.values())]

    def guards(_kept_alive: object = made) -> bool:
        return all(each() for each in every)

    return guards


def reference(
    fn: Callable[..., object],
    args: Sequence[object],
    constants: Mapping[str, object],
    before_write: Callable[[str], None] | None = None,
) -> results.Evaluated | tuple[results.Evaluated, ...] | None:
    """Runs the unrewritten function on numpy arrays, one iteration of `tiles` after another."""
    function = as_plain_function(fn)
    names = _parameter_names(function, len(args))
    classes = list(map(_general_class, args, names))
    evaluator = Evaluator(args, REFERENCE_SMS, before_write)
    with activated(evaluator):
        try:
            arguments = _arguments(names, classes)
            return results.evaluated(evaluator, call(function, arguments, constants), arguments)
        except Error as error:
            raise without_our_frames(blamed(error)) from None
        except AssertionError as failure:
            fault = KernelFault(f"assertion failed: {failure}".removesuffix(": "))
            raise without_our_frames(blamed(fault.with_traceback(failure.__traceback__))) from None


def _definition(function: FunctionType) -> Location:
    return Location(function.__code__.co_filename, function.__code__.co_firstlineno)


def _parameter_names(function: FunctionType, count: int) -> list[str]:
    named = function.__code__.co_varnames[: function.__code__.co_argcount]
    return [*named[:count], *(f"args{index}" for index in range(count - len(named)))]


def _general_class(argument: object, name: str) -> ArgumentClass:
    if argument is None:
        return None
    if isinstance(argument, np.ndarray) and BY_NAME.get(argument.dtype.name) in OF_ARRAYS:
        if any(stride % argument.itemsize for stride in argument.strides):
            raise ArgumentError(f"the strides of `{name}` are not multiples of its item size", fix="pass a copy")
        return general_class(BY_NAME[argument.dtype.name], argument.ndim)
    if (number := as_number(argument)) is None:
        raise ArgumentError(
            f"`{name}` cannot be a {type(argument).__name__}", fix="pass a numpy array, a number or None"
        )
    return ScalarClass("bool" if isinstance(number, bool) else "int" if isinstance(number, int) else "float")


@unobserved
def _arguments(names: Sequence[str], classes: Sequence[ArgumentClass]) -> list[Tensor | Tile | None]:
    arguments: list[Tensor | Tile | None] = []
    for index, class_ in enumerate(classes):
        if isinstance(class_, TensorClass):
            arguments.append(argument_tensor(index, names[index], class_))
        else:
            arguments.append(class_ and _scalar(index, class_))
    return arguments


def _scalar(index: int, class_: ScalarClass) -> Tile:
    if class_.kind == "float":
        value, wide = (builder().value("arg", [], scalar(t), index=index, field="value") for t in (float32, float64))
        return Tile(value, weak=True, wide=Lazy.of(wide), intent=Intent.EXACT)
    if class_.kind == "bool":
        return integer_field(index, "value", lo=0, hi=1) != 0
    lo, hi = (-SMALL, SMALL) if class_.small else (None, None)
    return integer_field(index, "value", lo=lo, hi=hi, multiple=INT_MULTIPLE if class_.aligned else None)


def _check_finished(b: Tracer) -> None:
    if failure := b.part(Regions).failure:
        raise failure
    b.part(Regions).frozen.check()
    if b.tiles_block is not None and not b.at_top_level:
        raise left_tiles_early()


def _check_writes_are_in_tiles(kernel: Kernel, log_index: int) -> None:
    for write, index in accessed([op for op in kernel.body.ops if op.name != "tiles"], "writes"):
        if index != log_index:
            raise CompileError(
                "code before or after tj.tiles may read memory but not write it",
                fix="move the write into the loop, under a condition on the origin, or into another kernel",
                loc=write.loc,
            )
