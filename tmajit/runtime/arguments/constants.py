"""A kernel's compile-time constants: which values may be one, and when two are the same."""

import dataclasses
import struct
from collections.abc import Hashable, Mapping
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from tmajit.ir.errors import ArgumentError
from tmajit.ir.schedule import Schedule

_float_bits = struct.Struct("<d").pack


def constant_key(value: Any, held: list[object] | None = None) -> Hashable:
    """Equal only for constants of one type and the same bits, so that 1, 1.0 and True, or 0.0 and -0.0, differ.

    Of an object that equals only itself, such as a function or a method's layer, the key has just the id, so as not to
    keep it alive. Those objects are added to `held`: a key that is stored must go when one of them does.
    """
    kind: Any = type(value)
    if kind is int or kind is str or kind is Schedule or value is None:
        return value
    if kind is bool:
        return kind, value
    if isinstance(value, np.generic):
        return kind, value.tobytes()
    if isinstance(value, float):
        return kind, _float_bits(value)
    if isinstance(value, tuple):
        return kind, *[constant_key(each, held) for each in value]
    if isinstance(value, frozenset):
        return kind, frozenset(constant_key(each, held) for each in value)
    if kind is MethodType and type(value.__self__).__weakrefoffset__:
        return kind, _identity(value.__self__, held), constant_key(value.__func__, held)
    has_identity = kind.__eq__ is object.__eq__ and kind.__hash__ is object.__hash__ and kind.__weakrefoffset__
    key = (object, _identity(value, held)) if has_identity else (kind, value)
    if hasattr(kind, "__dataclass_fields__"):
        compared = [getattr(value, field.name) for field in dataclasses.fields(value) if field.hash is not False]
        return *key, *[constant_key(each, held) for each in compared if isinstance(each, Hashable)]
    return key


def _identity(value: object, held: list[object] | None) -> int:
    if held is not None:
        held.append(value)
    return id(value)


class ConstantsKey(NamedTuple):
    key: Hashable
    held: list[object]  # as in `constant_key`

    @staticmethod
    def of(constants: Mapping[str, object]) -> "ConstantsKey":
        held: list[object] = []
        return ConstantsKey(frozenset((name, constant_key(value, held)) for name, value in constants.items()), held)


def check_constant(kernel: str, name: str, value: object) -> None:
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
