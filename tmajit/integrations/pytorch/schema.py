"""The signature that PyTorch is given for a kernel."""

import inspect
import math
import sys
from collections.abc import Collection, Sequence
from types import NoneType
from typing import Any, NamedTuple

from tmajit.ir.errors import ArgumentError
from tmajit.language import Scalar
from tmajit.runtime.arguments.parameters import Parameters

_NUMBER_KINDS = {bool: "bool", int: "SymInt", float: "float"}


class Input(NamedTuple):
    """One parameter of an operator."""

    name: str
    kind: str  # in a schema's words
    default: Any  # inspect.Parameter.empty if it has none
    is_optional: bool

    @staticmethod
    def of(parameters: Parameters, name: str) -> "Input":
        if not name.isascii():
            raise ArgumentError(f"PyTorch cannot name a parameter {name!r}", fix="rename it, in ASCII")
        annotated, by_default = parameters.annotated_types(name), parameters.default_type(name)
        unnamed = "Scalar" if Scalar in annotated else "Tensor"
        kind = _number_kind(annotated - {NoneType, Scalar}) or _number_kind({by_default}) or unnamed
        default = parameters.signature.parameters[name].default
        if by_default in _NUMBER_KINDS:
            default = by_default(default)  # numpy's scalars print as calls
        elif by_default not in (object, NoneType):
            raise ArgumentError(f"an operator's {name!r} cannot default to {default!r}", fix="use a number or None")
        made = Input(name, kind, default, NoneType in annotated or default is None)
        if made.is_optional and made.has_hidden_default:
            raise ArgumentError(
                f"PyTorch cannot tell None from the default {default} of {name!r}", fix="make None its default"
            )
        return made

    @staticmethod
    def required(name: str, kind: str) -> "Input":
        return Input(name, kind, inspect.Parameter.empty, is_optional=False)

    @property
    def has_hidden_default(self) -> bool:
        """A schema cannot spell infinities, NaN or subnormal numbers, so there None stands for them."""
        default = self.default
        return isinstance(default, float) and default != 0 and not sys.float_info.min <= abs(default) < math.inf

    def declaration(self, alias: str = "") -> str:
        if self.has_hidden_default:
            return f"{self.kind}? {self.name}=None"
        default = "" if self.default is inspect.Parameter.empty else f"={self.default!r}"
        return f"{self.kind}{alias}{'?' * self.is_optional} {self.name}{default}"


def _number_kind(types: set[type]) -> str | None:
    if not types or not types <= _NUMBER_KINDS.keys():
        return None
    return "Scalar" if len(types) > 1 else _NUMBER_KINDS[next(iter(types))]


def schema(inputs: Sequence[Input], mutated: Collection[str], outputs: int) -> str:
    for each in inputs:
        if each.name in mutated and each.kind != "Tensor":
            raise ArgumentError(f"{each.name!r} is a number, which cannot be mutated", fix="take it out of mutates")
    entries = [each.declaration(f"(a{index}!)" * (each.name in mutated)) for index, each in enumerate(inputs)]
    returned = "Tensor" if outputs == 1 else f"({', '.join(['Tensor'] * outputs)})"
    return f"({', '.join(entries)}) -> {returned}"


def with_defaults(inputs: Sequence[Input], args: Sequence[object]) -> dict[str, Any]:
    """PyTorch leaves out trailing arguments that equal their defaults."""
    values = {each.name: each.default for each in inputs}
    for each, value in zip(inputs, args, strict=False):
        if value is not None or not each.has_hidden_default:
            values[each.name] = value
    return values
