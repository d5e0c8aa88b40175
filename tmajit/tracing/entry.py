"""The two ways to run a kernel's function: `trace` records IR, and `reference` computes on numpy."""

from collections.abc import Callable, Mapping, Sequence
from types import FunctionType

import numpy as np

from tmajit.backends.reference import Evaluator
from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.dtypes import BY_NAME, float32, float64, int64
from tmajit.ir.errors import ArgumentError, CompileError, Error, KernelFault, Location
from tmajit.ir.ops import OPS
from tmajit.ir.types import Global, scalar
from tmajit.language.core.argument_classes import (
    ALIGNMENT,
    INT_MULTIPLE,
    MAX_FORWARD_STRIDE,
    SMALL,
    ArgumentClass,
    Field,
    ScalarClass,
    TensorClass,
)
from tmajit.language.core.context import Tracer, TracingHooks, activated, builder, unobserved
from tmajit.language.core.lazy import Lazy
from tmajit.language.core.promotion import Intent, as_number
from tmajit.language.core.tile import Index, Tile, describe
from tmajit.language.iteration import left_tiles_early
from tmajit.language.printing import log_reader
from tmajit.language.tensor import Storage, Tensor
from tmajit.tracing.control_flow.loops import watch_variables
from tmajit.tracing.control_flow.outer_state import Regions
from tmajit.tracing.functions import as_plain_function, call
from tmajit.tracing.recording import stepping
from tmajit.tracing.recording.reads import Reads
from tmajit.tracing.recording.recorder import Recorder
from tmajit.tracing.spares import drop_unused_spares
from tmajit.tracing.traced import Traced
from tmajit.tracing.user_errors import blamed, without_our_frames

REFERENCE_SMS = 4


def trace(
    fn: Callable[..., object],
    classes: Sequence[ArgumentClass],
    constants: Mapping[str, object],
    statics: Callable[[Field], int],
) -> Traced:
    """`classes` has one entry for each positional parameter, and `constants` the keyword arguments of the call.

    `statics` gives a field's value in this call.
    """
    function = as_plain_function(fn)
    b = Tracer(function.__name__, classes, statics, TracingHooks(stepping.pause, watch_variables))
    with activated(b):
        recorder = Recorder(Reads(function, constants.values(), b.part(Regions)))
        try:
            arguments = _arguments(function, classes)
            for op in b.kernel.body.ops:
                op.loc = _definition(function)
            _check_returns_nothing(recorder.run(call, function, arguments, constants))
            _check_finished(b)
            guards = recorder.guards()
        except Exception as exception:
            error = without_our_frames(blamed(exception))
            error.loc = error.loc or _definition(function)
            raise error from None
    drop_unused_spares(b.kernel, b.spare)
    written = {_argument_of(op) for op in _writes(b.kernel.body.ops)} - {len(classes)}
    return Traced(
        kernel=b.kernel,
        guards=guards,
        statics=tuple(b.statics.items()),
        written=tuple(sorted(written)),
        log=log_reader(b),
    )


def reference(
    fn: Callable[..., object],
    args: Sequence[object],
    constants: Mapping[str, object],
    before_write: Callable[[str], None] | None = None,
) -> None:
    """Runs the unrewritten function on numpy arrays, one iteration of `tiles` after another."""
    function = as_plain_function(fn)
    classes = [_general_class(argument, _parameter_name(function, index)) for index, argument in enumerate(args)]
    with activated(Evaluator(args, REFERENCE_SMS, before_write)):
        try:
            _check_returns_nothing(call(function, _arguments(function, classes), constants))
        except Error as error:
            raise without_our_frames(blamed(error)) from None
        except AssertionError as failure:
            fault = KernelFault(f"assertion failed: {failure}".removesuffix(": "))
            raise without_our_frames(blamed(fault.with_traceback(failure.__traceback__))) from None


def _definition(function: FunctionType) -> Location:
    return Location(function.__code__.co_filename, function.__code__.co_firstlineno)


def _parameter_name(function: FunctionType, index: int) -> str:
    code = function.__code__
    return code.co_varnames[index] if index < code.co_argcount else f"args{index - code.co_argcount}"


def _general_class(argument: object, name: str) -> ArgumentClass:
    """The class that assumes nothing."""
    if argument is None:
        return None
    if isinstance(argument, np.ndarray) and argument.dtype.name in BY_NAME:
        if any(stride % argument.itemsize for stride in argument.strides):
            raise ArgumentError(f"the strides of `{name}` are not multiples of its item size", fix="pass a copy")
        return TensorClass(BY_NAME[argument.dtype.name], argument.ndim, None, False, False, False, True, "huge", 0)
    if (number := as_number(argument)) is None:
        raise ArgumentError(
            f"`{name}` cannot be a {type(argument).__name__}", fix="pass a numpy array, a number or None"
        )
    return ScalarClass("bool" if isinstance(number, bool) else "int" if isinstance(number, int) else "float")


@unobserved
def _arguments(function: FunctionType, classes: Sequence[ArgumentClass]) -> list[Tensor | Tile | None]:
    arguments: list[Tensor | Tile | None] = []
    for index, class_ in enumerate(classes):
        if isinstance(class_, TensorClass):
            arguments.append(_tensor(index, _parameter_name(function, index), class_))
        else:
            arguments.append(class_ and _scalar(index, class_))
    return arguments


def _integer(index: int, field: str, **facts: int | None) -> Tile:
    value = builder().value("arg", [], scalar(int64), index=index, field=field, **facts)
    return Tile(value, weak=True, intent=Intent.EXACT if field == "size" else Intent.BITS)


def _scalar(index: int, class_: ScalarClass) -> Tile:
    if class_.kind == "float":
        value, wide = (builder().value("arg", [], scalar(t), index=index, field="value") for t in (float32, float64))
        return Tile(value, weak=True, wide=Lazy.of(wide), intent=Intent.EXACT)
    if class_.kind == "bool":
        return _integer(index, "value", lo=0, hi=1) != 0
    lo, hi = (-SMALL, SMALL) if class_.small else (None, None)
    return _integer(index, "value", lo=lo, hi=hi, multiple=INT_MULTIPLE if class_.aligned else None)


def _tensor(index: int, name: str, class_: TensorClass) -> Tensor:
    itemsize = class_.dtype.itemsize
    align = ALIGNMENT if class_.aligned else itemsize
    pointer = builder().value(
        "pointer", [], Global("pointer", class_.dtype), index=index, name=name, align=align, group=class_.group
    )
    # An empty tensor has few elements however long its other axes are.
    longest = None if class_.empty or class_.size_class == "huge" else SMALL
    lo, hi = (1, MAX_FORWARD_STRIDE // itemsize) if class_.forward else (None, None)
    sizes: list[Index] = []
    strides: list[Index] = []
    for axis in range(class_.rank):
        is_unit = axis == class_.unit_axis
        multiple = ALIGNMENT // itemsize if (class_.rows_aligned if is_unit else class_.aligned) else None
        least = 0 if class_.empty else 1
        sizes.append(_integer(index, "size", axis=axis, lo=least, hi=longest, multiple=multiple if is_unit else None))
        strides.append(1 if is_unit else _integer(index, "stride", axis=axis, lo=lo, hi=hi, multiple=multiple))
    small = class_.size_class == "small" and not class_.empty
    return Tensor.whole(Storage.strided(name, pointer, 0, sizes, strides, small=small, nonempty=not class_.empty))


def _check_returns_nothing(result: object) -> None:
    if result is not None:
        raise CompileError(f"a kernel returns nothing, got {describe(result)}", fix="store it into a tensor argument")


def _writes(ops: Sequence[Op]) -> list[Op]:
    return [inner for op in ops for inner in op.walk() if OPS[inner.name].writes == "global"]


def _argument_of(write: Op) -> int:
    """The first operand leads from a write to its view or map, and on to the tensor and the pointer."""
    value: Value = write.operands[0]
    while value.source.name != "pointer":
        value = value.source.operands[0]
    return value.source["index"]


def _check_finished(b: Tracer) -> None:
    if failure := b.part(Regions).failure:
        raise failure
    b.part(Regions).frozen.check()
    if b.tiles_block is None:
        return
    if not b.at_top_level:
        raise left_tiles_early()
    _check_writes_are_in_tiles(b.kernel, len(b.classes))


def _check_writes_are_in_tiles(kernel: Kernel, log_index: int) -> None:
    for write in _writes([op for op in kernel.body.ops if op.name != "tiles"]):
        if _argument_of(write) != log_index:
            raise CompileError(
                "code before or after tj.tiles may read memory but not write it",
                fix="move the write into the loop, under a condition on the origin, or into another kernel",
                loc=write.loc,
            )
