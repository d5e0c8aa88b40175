"""Operators on IR values, so that the formulas of `expand_math` read as formulas."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tmajit.ir import dtypes as dt
from tmajit.ir.builder import Builder
from tmajit.ir.core import Value


@dataclass(frozen=True, eq=False)
class Term:
    """Each operator emits one op. A Python number takes the term's type."""

    builder: Builder
    value: Value

    @property
    def dtype(self) -> dt.DType:
        return self.value.dtype

    def wrap(self, value: Value) -> Term:
        return Term(self.builder, value)

    def constant(self, number: float) -> Term:
        held = float(np.float32(number)) if self.dtype is dt.float32 else number
        return self.wrap(self.builder.const(held, self.value.type))

    def operand(self, other: Term | float) -> Value:
        return (other if isinstance(other, Term) else self.constant(other)).value

    def apply(self, name: str, *others: Term | float) -> Term:
        return self.wrap(self.builder.apply(name, self.value, *map(self.operand, others)))

    def cast(self, dtype: dt.DType) -> Term:
        return self.wrap(self.builder.cast(self.value, dtype))

    def bitcast(self, dtype: dt.DType) -> Term:
        return self.wrap(self.builder.bitcast(self.value, dtype))

    def clip(self, least: float, most: float) -> Term:
        return self.apply("max", least).apply("min", most)

    def reciprocal(self) -> Term:
        return self.apply("fast_rcp") if self.dtype is dt.float32 else self.constant(1) / self

    def has_bit(self, position: int) -> Term:
        return (self & (1 << position)).apply("ne", 0)

    def __add__(self, other: Term | float) -> Term:
        return self.apply("add", other)

    def __sub__(self, other: Term | float) -> Term:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Term:
        return self.constant(other) - self

    def __mul__(self, other: Term | float) -> Term:
        return self.apply("mul", other)

    def __truediv__(self, other: Term | float) -> Term:
        return self.apply("div", other)

    def __and__(self, other: Term | int) -> Term:
        return self.apply("and", other)

    def __or__(self, other: Term | int) -> Term:
        return self.apply("or", other)

    def __lshift__(self, other: Term | int) -> Term:
        return self.apply("shl", other)

    def __rshift__(self, other: Term | int) -> Term:
        return self.apply("shr", other)

    def __lt__(self, other: Term | float) -> Term:
        return self.apply("lt", other)

    def __le__(self, other: Term | float) -> Term:
        return self.apply("le", other)

    def __neg__(self) -> Term:
        return self.apply("neg")

    def __abs__(self) -> Term:
        return self.apply("abs")


def fma(x: Term, y: Term | float, z: Term | float) -> Term:
    return x.apply("fma", y, z)


def select(condition: Term, x: Term, y: Term | float) -> Term:
    return x.wrap(x.builder.select(condition.value, x.value, x.operand(y)))


def polynomial(x: Term, coefficients_by_width: Mapping[int, Sequence[float]]) -> Term:
    *lower, highest = coefficients_by_width[x.dtype.bits]
    result = x.constant(highest)
    for coefficient in reversed(lower):
        result = fma(result, x, coefficient)
    return result


def power_of_two(exponent: Term, dtype: dt.DType) -> Term:
    info = np.finfo(dtype.dtype)
    biased = (exponent + (info.maxexp - 1)).cast(dt.dtype_named(f"int{dtype.bits}"))
    return (biased << info.nmant).bitcast(dtype)


def with_sign_of(x: Term, value: Term) -> Term:
    """`value`, negated where the sign bit of x is set."""
    unsigned = dt.dtype_named(f"uint{x.dtype.bits}")
    sign = x.bitcast(unsigned) & (1 << (x.dtype.bits - 1))
    return value.bitcast(unsigned).apply("xor", sign).bitcast(x.dtype)
