"""A kernel's parameters: binding a call to them, and what their annotations say."""

import inspect
import numbers
import re
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from types import NoneType, SimpleNamespace, UnionType
from typing import Any

import numpy as np

from tmajit.ir.errors import ArgumentError, CompileError, Location
from tmajit.runtime.arrays import Argument
from tmajit.runtime.arrays.frameworks import READERS

RESERVED = ("schedule", "target")

# From Python 3.14, reading a signature evaluates its annotations, and a name imported under TYPE_CHECKING then fails.
_LEAVE_UNKNOWN_NAMES: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    import annotationlib

    _LEAVE_UNKNOWN_NAMES["annotation_format"] = annotationlib.Format.FORWARDREF


class Parameters:
    """A kernel's parameter list."""

    def __init__(
        self, kernel: str, signature: inspect.Signature, namespace: Mapping[str, object] | None = None
    ) -> None:
        """`namespace` holds the names that annotations may use."""
        self._namespace = namespace or {}
        self.kernel = kernel
        self.signature = signature
        every = signature.parameters.values()
        self.names = tuple(each.name for each in every if each.kind != each.KEYWORD_ONLY)
        self.constants = {each.name: each.default for each in every if each.kind == each.KEYWORD_ONLY}
        self.options = frozenset((*self.constants, *RESERVED))
        self._defaults = tuple(signature.parameters[name].default for name in self.names)
        self._required = sum(default is inspect.Parameter.empty for default in self._defaults)

    @staticmethod
    def of(fn: Callable[..., object]) -> "Parameters":
        if not inspect.isfunction(fn):
            raise CompileError(f"a kernel is a plain Python function, got {fn!r}", fix="put @tj.kernel on a def")
        signature = inspect.signature(fn, follow_wrapped=False, **_LEAVE_UNKNOWN_NAMES)
        loc = Location(fn.__code__.co_filename, fn.__code__.co_firstlineno)
        for name, parameter in signature.parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise CompileError(f"a kernel cannot take {parameter}", fix="name each parameter", loc=loc)
            if name in RESERVED and parameter.kind == parameter.KEYWORD_ONLY:
                raise CompileError(f"the keyword {name!r} is reserved for tmajit", fix="rename the constant", loc=loc)
        return Parameters(fn.__name__, signature, fn.__globals__)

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

    def read(self, values: Sequence[object]) -> list[Argument]:
        """Takes what `bind` returns. An argument that has been read already stays as it is."""
        arguments: list[Argument] = []
        try:
            for value in values:
                arguments.append(READERS[type(value)](value))
        except ArgumentError as error:
            raise self.refusal(self.names[len(arguments)], values[len(arguments)], error) from None
        return arguments

    def refusal(self, name: str, value: object, error: ArgumentError) -> ArgumentError:
        """For an argument that cannot be read."""
        return ArgumentError(f"{self.kernel}, argument {name!r}: {error.rule}", fix=error.fix)

    def positions_for(self, backward: "Parameters") -> list[int]:
        """The arguments that a backward function takes after its first two: by their names, or else in order."""
        rest = backward.names[2:]
        if len(backward.names) < 2 or len(rest) > len(self.names):
            raise CompileError(
                f"the gradient of {self.kernel} cannot take {backward.signature}",
                fix=f"declare the result's gradient, the result, then the arguments: (dy, y, {', '.join(self.names)})",
            )
        return [self.names.index(name) if name in self.names else index for index, name in enumerate(rest)]

    def annotated_types(self, name: str) -> set[type]:
        """What a parameter's annotation admits. `object` stands for what it does not say, or what cannot be read."""
        annotation = self.signature.parameters[name].annotation
        if annotation is inspect.Parameter.empty:
            return {object}
        return set(map(_plain_type, _annotated_types(annotation, self._namespace)))

    def default_type(self, name: str) -> type:
        """`object` if the parameter has no default."""
        default = self.signature.parameters[name].default
        return object if default is inspect.Parameter.empty else _plain_type(type(default))

    def mismatch(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{self.kernel}: {problem}", fix=f"call it as {self.kernel}{self.signature}")


def _annotated_types(annotation: object, namespace: Mapping[str, object]) -> set[type]:
    holder = SimpleNamespace(__annotations__={"hint": annotation})
    try:
        return _types_in(typing.get_type_hints(holder, {**vars(typing), **namespace})["hint"])
    except Exception:  # any expression may stand there, and its names need exist only for a type checker
        return {object, NoneType} if re.search(r"\b(None|Optional)\b", str(annotation)) else {object}


def _types_in(hint: object) -> set[type]:
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, UnionType):
        return {kind for member in members for kind in _types_in(member)}
    if origin is typing.Literal:
        return set(map(type, members))
    for underlying in ("__value__", "__supertype__"):  # of a `type` statement, and of a NewType
        if hasattr(hint, underlying):
            return _types_in(getattr(hint, underlying))
    kind = origin or hint
    return {kind if isinstance(kind, type) and kind is not Any else object}


def _plain_type(kind: type) -> type:
    """bool, int or float for any of their relatives."""
    if issubclass(kind, bool | np.bool_) or kind.__name__ == "SymBool":
        return bool
    if issubclass(kind, numbers.Integral) or kind.__name__ in ("SymInt", "SupportsIndex", "SupportsInt"):
        return int
    return float if issubclass(kind, numbers.Number) or kind.__name__ in ("SymFloat", "SupportsFloat") else kind
