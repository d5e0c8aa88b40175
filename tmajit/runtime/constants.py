"""A kernel's compile-time constants: which values may be one, and when two are the same."""

import dataclasses
import struct
from collections.abc import Hashable
from typing import Any

import numpy as np

from tmajit.ir.errors import ArgumentError
from tmajit.ir.schedule import Schedule

_float_bits = struct.Struct("<d").pack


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
