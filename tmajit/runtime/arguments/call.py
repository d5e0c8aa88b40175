"""One call of a kernel, with its arguments checked and classified."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tmajit.ir.errors import ArgumentError
from tmajit.ir.hardware.targets import DEFAULT_TARGET, Target, target_named
from tmajit.ir.schedule import Schedule
from tmajit.language.core.argument_classes import ArgumentClass, Field
from tmajit.runtime.arguments.constants import check_constant
from tmajit.runtime.arguments.parameters import RESERVED, Parameters
from tmajit.runtime.arguments.specialization import are_disjoint, classify, normalised, overlaps_itself
from tmajit.runtime.arrays import Argument, Array, TensorSpec

DEFAULT_SCHEDULE = Schedule()
_DEFAULT_MACHINE = target_named(DEFAULT_TARGET)


@dataclass
class Call:
    """One call's arguments, read and classified."""

    kernel: str
    names: tuple[str, ...]
    arguments: tuple[Argument, ...]
    classes: tuple[ArgumentClass, ...]
    constants: dict[str, object]
    schedule: Schedule
    target: Target | None  # if the caller named one
    # Where it runs, once the dispatcher has said.
    machine: Target = _DEFAULT_MACHINE
    sms: int = 1

    @staticmethod
    def of(
        parameters: Parameters, args: Sequence[object], options: Mapping[str, Any], *, specs: bool = False
    ) -> "Call":
        """Takes what `Parameters.bind` returns. With `specs`, a TensorSpec may stand for an array."""
        if specs:
            args = [each.placed(index) if isinstance(each, TensorSpec) else each for index, each in enumerate(args)]
        arguments = [
            _checked_array(parameters.kernel, name, each) if isinstance(each, Array) else each
            for name, each in zip(parameters.names, parameters.read(args), strict=True)
        ]
        constants, schedule, target = checked_options(parameters.kernel, options)
        return Call(
            parameters.kernel,
            parameters.names,
            tuple(arguments),
            classify(arguments),
            constants,
            schedule or DEFAULT_SCHEDULE,
            target,
        )

    @property
    def arrays(self) -> list[tuple[str, Array]]:
        return [(name, each) for name, each in zip(self.names, self.arguments, strict=True) if isinstance(each, Array)]

    def array(self, index: int) -> Array:
        array = self.arguments[index]
        assert isinstance(array, Array)
        return array

    def field(self, field: Field) -> int | float:
        return self.sms if field.field == "num_sms" else field_of(self.arguments, field)

    def device(self) -> int | None:
        """The GPU that holds every array, or None for the host."""
        arrays = self.arrays
        for name, array in arrays[1:]:
            first_name, first = arrays[0]
            if array.device != first.device:
                raise ArgumentError(
                    f"{self.kernel}: {first_name!r} is on {_place(first)} and {name!r} is on {_place(array)}",
                    fix="put all the arrays of a call in one place",
                )
        return arrays[0][1].device if arrays else None

    def check_written(self, written: Sequence[int]) -> None:
        for index in written:
            name, array = self.names[index], self.array(index)
            if array.layout.read_only is not None:
                raise ArgumentError(f"{self.kernel} writes {name!r}, which is read-only", fix=array.layout.read_only)
            if overlaps_itself(array):
                raise ArgumentError(
                    f"{self.kernel} writes {name!r}, whose elements overlap one another "
                    f"(shape {array.shape}, strides {array.strides})",
                    fix="pass an array that is not broadcast, such as a dense copy",
                )

    def __str__(self) -> str:
        pairs = zip(self.names, self.arguments, strict=True)
        return f"{self.kernel}({', '.join(f'{name}={value}' for name, value in pairs)})"


def checked_options(
    kernel: str, options: Mapping[str, Any]
) -> tuple[dict[str, object], Schedule | None, Target | None]:
    """The constants, and what the two reserved keywords name."""
    constants = {name: value for name, value in options.items() if name not in RESERVED}
    for name, value in constants.items():
        check_constant(kernel, name, value)
    schedule, target = options.get("schedule"), options.get("target")
    if not isinstance(schedule, Schedule | None):
        raise ArgumentError(f"schedule is a tj.Schedule, got {schedule!r}", fix="pass tj.Schedule(...) or None")
    return constants, schedule, None if target is None else target_named(target)


def field_of(arguments: Sequence[Argument], field: Field) -> int | float:
    value = arguments[field.argument]
    if not isinstance(value, Array):
        assert value is not None
        return value if isinstance(value, float) else int(value)
    if field.axis is None:
        return value.address
    if field.field != "disjoint":
        return (value.shape if field.field == "size" else value.strides)[field.axis]
    other = arguments[field.axis]
    assert isinstance(other, Array)
    return int(are_disjoint(value, other))


def _place(array: Array) -> str:
    return "the host" if array.device is None else f"GPU {array.device}"


def _checked_array(kernel: str, name: str, array: Array) -> Array:
    array = normalised(array)
    if array.address % array.dtype.itemsize:
        raise ArgumentError(
            f"{kernel}, argument {name!r}: its address {array.address:#x} is not a multiple of the "
            f"{array.dtype.itemsize} bytes of a {array.dtype}",
            fix="copy it to a new array",
        )
    return array
