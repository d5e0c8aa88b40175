"""Operators on IR values, so that the formulas of `expand_math` read as formulas."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tmajit.ir import dtypes as dt
from tmajit.ir.builder import Builder
from tmajit.ir.core import Block, Value
from tmajit.ir.layouts import round_up, with_axis
from tmajit.ir.types import Tile, scalar
from tmajit.passes.layout.registers import elements

_BRANCH_ELEMENTS = 16  # of a thread. A branch needs registers for both its operands and its results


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


def by_size(x: Term, bound: float, small: Callable[[Term], Term], general: Callable[[Term], Term]) -> Term:
    """Of a tile, part by part: the first formula in a warp whose elements are all below the bound, else the second."""
    b, shape, layout = x.builder, x.value.shape, x.value.layout
    axis = max(range(len(shape)), key=lambda axis: len(layout.offsets(axis, shape[axis])))
    width = round_up(max(shape[axis] * _BRANCH_ELEMENTS // elements(x.value), 1), layout.span(axis))
    results = []
    for first in range(0, shape[axis], width):
        type_ = Tile(with_axis(shape, axis, min(width, shape[axis] - first)), x.dtype, layout)
        start = with_axis((0,) * len(shape), axis, first)
        part, arms = b.value("slice", [x.value], type_, start=start, step=(1,) * len(shape)), [Block(), Block()]
        for formula, arm in zip((small, general), arms, strict=True):
            with b.inside(arm):
                b.op("yield", [formula(x.wrap(part)).value])
        is_small = b.value("small_in_warp", [part], scalar(dt.bool_), bound=bound)
        results.append(b.op("if", [is_small], [type_], arms).result)
    return x.wrap(b.value("concat", results, x.value.type, axis=axis))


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
