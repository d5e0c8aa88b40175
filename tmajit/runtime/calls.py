"""Binds a call to a kernel's parameters, and checks its arguments."""

import dataclasses
import inspect
import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tmajit.ir.errors import ArgumentError, CompileError, Location
from tmajit.ir.hardware.targets import Target, target_named
from tmajit.ir.schedule import Schedule
from tmajit.language.signature import ArgumentClass, Field
from tmajit.runtime.arrays import Array, TensorSpec
from tmajit.runtime.classes import Argument, classify, normalised, overlaps_itself
from tmajit.runtime.frameworks import read_array

RESERVED = ("schedule", "target")
DEFAULT_SCHEDULE = Schedule()
_float_bits = struct.Struct("<d").pack


class Parameters:
    """A kernel's parameter list."""

    def __init__(self, kernel: str, signature: inspect.Signature) -> None:
        self.kernel = kernel
        self.signature = signature
        every = signature.parameters.values()
        self.names = tuple(each.name for each in every if each.kind != each.KEYWORD_ONLY)
        self.constants = {each.name: each.default for each in every if each.kind == each.KEYWORD_ONLY}
        self.options = frozenset((*self.constants, *RESERVED))
        self._defaults = tuple(signature.parameters[name].default for name in self.names)
        self._required = sum(default is inspect.Parameter.empty for default in self._defaults)

    @staticmethod
    def of(fn: Callable[..., Any]) -> "Parameters":
        if not inspect.isfunction(fn):
            raise CompileError(f"a kernel is a plain Python function, got {fn!r}", fix="put @tj.kernel on a def")
        signature = inspect.signature(fn, follow_wrapped=False)
        loc = Location(fn.__code__.co_filename, fn.__code__.co_firstlineno)
        for name, parameter in signature.parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise CompileError(f"a kernel cannot take {parameter}", fix="name each parameter", loc=loc)
            if name in RESERVED and parameter.kind == parameter.KEYWORD_ONLY:
                raise CompileError(f"the keyword {name!r} is reserved for tmajit", fix="rename the constant", loc=loc)
        return Parameters(fn.__name__, signature)

    def bind(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """One value per positional parameter, and the remaining keywords."""
        if self._required <= len(args) <= len(self.names) and keywords.keys() <= self.options:
            return args + self._defaults[len(args) :], keywords
        named = {name: value for name, value in keywords.items() if name not in self.options}
        try:
            bound = self.signature.bind_partial(*args, **named).arguments
        except TypeError as error:
            raise self.mismatch(str(error)) from None
        values = tuple(bound.get(name, default) for name, default in zip(self.names, self._defaults, strict=True))
        for name, value in zip(self.names, values, strict=True):
            if value is inspect.Parameter.empty:
                raise self.mismatch(f"missing the argument {name!r}")
        return values, {name: value for name, value in keywords.items() if name in self.options}

    def mismatch(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{self.kernel}: {problem}", fix=f"call it as {self.kernel}{self.signature}")


def constant_key(value: Any) -> Any:
    """Equal only for constants of one type and the same bits, so that 1, 1.0 and True, or 0.0 and -0.0, differ."""
    kind = type(value)
    if kind is int or kind is str or kind is Schedule or value is None:
        return value
    if isinstance(value, np.generic):
        return kind, value.tobytes()
    if isinstance(value, float):
        return kind, _float_bits(value)
    if isinstance(value, tuple):
        return kind, *map(constant_key, value)
    if isinstance(value, frozenset):
        return kind, frozenset(map(constant_key, value))
    if hasattr(kind, "__dataclass_fields__"):
        compared = [getattr(value, field.name) for field in dataclasses.fields(value) if field.hash is not False]
        return kind, value, *[constant_key(each) for each in compared if isinstance(each, Hashable)]
    return kind, value


@dataclass
class Call:
    """One call's arguments, read and classified."""

    kernel: str
    names: tuple[str, ...]
    arguments: tuple[Argument, ...]
    classes: tuple[ArgumentClass, ...]
    constants: dict[str, Any]
    schedule: Schedule
    target: Target | None  # if the caller named one

    @staticmethod
    def of(parameters: Parameters, args: Sequence[Any], options: dict[str, Any], *, specs: bool = False) -> "Call":
        """Takes what `Parameters.bind` returns. With `specs`, a TensorSpec may stand for an array."""
        arguments = []
        for position, (name, value) in enumerate(zip(parameters.names, args, strict=True)):
            is_spec = specs and isinstance(value, TensorSpec)
            try:
                arguments.append(read_argument(value.placed(position) if is_spec else value))
            except ArgumentError as error:
                raise ArgumentError(f"{parameters.kernel}, argument {name!r}: {error.rule}", fix=error.fix) from None
        constants = {name: value for name, value in options.items() if name not in RESERVED}
        for name, value in constants.items():
            _check_constant(parameters.kernel, name, value)
        schedule, target = options.get("schedule"), options.get("target")
        if not isinstance(schedule, Schedule | None):
            raise ArgumentError(f"schedule is a tj.Schedule, got {schedule!r}", fix="pass tj.Schedule(...) or None")
        return Call(
            parameters.kernel,
            parameters.names,
            tuple(arguments),
            classify(arguments),
            constants,
            schedule or DEFAULT_SCHEDULE,
            None if target is None else target_named(target),
        )

    @property
    def arrays(self) -> list[tuple[str, Array]]:
        return [(name, each) for name, each in zip(self.names, self.arguments, strict=True) if isinstance(each, Array)]

    def array(self, index: int) -> Array:
        array = self.arguments[index]
        assert isinstance(array, Array)
        return array

    def field(self, field: Field) -> int:
        value = self.arguments[field.argument]
        if isinstance(value, Array):
            assert field.axis is not None
            return (value.shape if field.field == "size" else value.strides)[field.axis]
        assert value is not None
        return int(value)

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
            if array.read_only is not None:
                raise ArgumentError(f"{self.kernel} writes {name!r}, which is read-only", fix=array.read_only)
            if overlaps_itself(array):
                raise ArgumentError(
                    f"{self.kernel} writes {name!r}, whose elements overlap one another "
                    f"(shape {array.shape}, strides {array.strides})",
                    fix="pass an array that is not broadcast, such as a dense copy",
                )

    def __str__(self) -> str:
        pairs = zip(self.names, self.arguments, strict=True)
        return f"{self.kernel}({', '.join(f'{name}={value}' for name, value in pairs)})"


def _place(array: Array) -> str:
    return "the host" if array.device is None else f"GPU {array.device}"


def read_argument(value: Any) -> Argument:
    if value is None:
        return None
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, int | np.integer):
        if not -(2**63) <= int(value) < 2**63:
            raise ArgumentError(f"{value} does not fit an int64", fix="pass it in a uint64 array, or in two halves")
        return int(value)
    if isinstance(value, float | np.floating) or (isinstance(value, np.generic) and "float" in value.dtype.name):
        return float(value)
    if isinstance(value, TensorSpec):
        raise ArgumentError("a TensorSpec holds no data", fix="pass an array, or call the kernel's compile()")
    array = read_array(value)
    if array is None:
        raise ArgumentError(
            f"expected an array, int, float, bool or None, got {type(value).__name__}",
            fix="make it an array, or a constant by putting its parameter after a * in the kernel's definition",
        )
    array = normalised(array)
    if array.address % array.dtype.itemsize:
        raise ArgumentError(
            f"its address {array.address:#x} is not a multiple of the {array.dtype.itemsize} bytes of a {array.dtype}",
            fix="copy it to a new array",
        )
    return array


def _check_constant(kernel: str, name: str, value: Any) -> None:
    if type(value) is int:
        return
    if not isinstance(value, type | np.generic) and hasattr(value, "__dlpack__"):
        raise ArgumentError(
            f"{kernel}: the constant {name!r} is an array", fix="put its parameter before the * in the definition"
        )
    try:
        hash(value)
    except TypeError:
        raise ArgumentError(
            f"{kernel}: the constant {name!r} must be hashable, got {value!r}", fix="use a tuple in place of a list"
        ) from None
