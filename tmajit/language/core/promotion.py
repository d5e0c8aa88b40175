"""The type rules: what two operands give, and which constants a type can hold."""

import math
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from tmajit.backends.reference import cast
from tmajit.ir import dtypes
from tmajit.ir.dtypes import DType, bool_, float32, float64, int64
from tmajit.ir.errors import CompileError
from tmajit.language.core.context import is_tracing

Number = bool | int | float

_WITHOUT_INFINITY = (dtypes.float4_e2m1fn, dtypes.float8_e4m3fn, dtypes.float8_e8m0fnu)


class _TorchDType(Protocol):
    @property
    def is_floating_point(self) -> bool: ...


DTypeLike = DType | np.dtype | _TorchDType | type[np.generic] | type[float] | type[int] | str


class Kind(NamedTuple):
    """A dtype, and whether it gives way to the other operand's."""

    dtype: DType
    weak: bool = False


BOOL = Kind(bool_)
WEAK_INT = Kind(int64, weak=True)
WEAK_FLOAT = Kind(float32, weak=True)


class Intent(IntEnum):
    """How sure it is that the program means a value's wide form. See `widening`."""

    BITS = 0  # it may be a hash, which is meant to wrap
    COUNT = 1  # a signed sum or product
    EXACT = 2  # a size or a product with one; or a float argument or constant, as it was given


def as_number(x: object) -> Number | None:
    """numpy's scalars count as Python numbers, so that `np.sqrt(2)` does not bring float64 into a kernel."""
    if isinstance(x, np.generic):
        x = x.item()
    return x if isinstance(x, int | float) else None


def kind_of_number(number: Number) -> Kind:
    if isinstance(number, bool):
        return BOOL
    return WEAK_INT if isinstance(number, int) else WEAK_FLOAT


def as_dtype(spelling: object) -> DType:
    """Takes numpy's and PyTorch's dtypes too."""
    if isinstance(spelling, DType):
        return spelling
    if spelling is float:
        return float32
    if isinstance(spelling, type) and (spelling in (bool, int) or issubclass(spelling, np.generic)):
        name = np.dtype(spelling).name
    else:
        name = str(spelling).removeprefix("torch.")
    if name not in dtypes.BY_NAME:
        raise CompileError(
            f"expected a dtype, got {spelling!r}",
            fix=f"use one of {', '.join(f'tj.{each}' for each in (*dtypes.ALL, *dtypes.CODES))}",
        )
    return dtypes.BY_NAME[name]


def promote(first: Kind, second: Kind) -> Kind:
    if first == second or second == BOOL:
        return first
    if first == BOOL:
        return second
    if first.weak and second.weak:
        return WEAK_FLOAT
    if first.weak or second.weak:
        weak, typed = (first, second) if first.weak else (second, first)
        return Kind(float32) if weak.dtype.is_float and not typed.dtype.is_float else typed
    first, second = as_numeric_kind(first), as_numeric_kind(second)
    return first if first == second else Kind(_common_dtype(first.dtype, second.dtype))


def _common_dtype(first: DType, second: DType) -> DType:
    if first.is_float != second.is_float:
        return first if first.is_float else second
    if first.is_float and first.bits == second.bits:
        return float32
    if first.kind == second.kind:
        return first if first.bits > second.bits else second
    signed, unsigned = (first, second) if first.kind == "int" else (second, first)
    if unsigned.bits == 64:
        raise CompileError(f"no integer type holds both {first} and {second}", fix="cast one of them with .astype")
    return dtypes.BY_NAME[f"int{max(signed.bits, 2 * unsigned.bits)}"]


def as_float_kind(kind: Kind) -> Kind:
    return as_numeric_kind(kind) if kind.dtype.is_float else Kind(float32, kind.weak)


def as_numeric_kind(kind: Kind) -> Kind:
    """Arithmetic on bools counts, as Python's does. A type that has none gives way to one that holds its values."""
    if kind.dtype in dtypes.CODES:
        return Kind(dtypes.bfloat16 if kind.dtype.is_float else dtypes.int8)
    return WEAK_INT if kind == BOOL else kind


def computed_in(dtype: DType) -> DType:
    return float32 if dtype.is_float and dtype.bits < 32 else dtype


def fitted(number: Number, dtype: DType) -> Number:
    """The constant as `dtype` holds it."""
    if dtype.is_float:
        return _rounded(number, dtype)
    least, greatest = dtype.limits
    if least <= number <= greatest and number == int(number):
        return bool(number) if dtype is bool_ else int(number)
    if not is_tracing() and isinstance(number, int) and -(2**63) <= number < 2**63:
        # The reference meets Python numbers where a traced kernel has run-time values, and those wrap.
        return cast(np.asarray(number, np.int64), dtype).item()
    raise _does_not_fit(number, dtype)


def cast_number(number: float, dtype: DType) -> Number:
    return cast(np.asarray(number), dtype).item()


def _rounded(number: Number, dtype: DType) -> float:
    if dtype is dtypes.float8_e8m0fnu and number == 0:  # as in numpy's zeros, no bit is set
        return 2.0**-127
    if dtype is float64 or number == 0 or (math.isinf(number) and dtype not in _WITHOUT_INFINITY):
        return float(number)
    double = np.asarray(_sticky(number) if isinstance(number, int) else number)
    if math.isinf(cast(double, float32)) and math.isfinite(number):
        raise _does_not_fit(number, dtype)
    return float(cast(double, dtype))


def _sticky(number: int) -> float:
    """The leading 53 bits, the last of them set if any are lost. This rounds to a narrower float as `number` does."""
    lost = max(number.bit_length() - 53, 0)
    return math.ldexp(number >> lost | (number % 2**lost != 0), lost)


def _does_not_fit(number: Number, dtype: DType) -> CompileError:
    return CompileError(
        f"the constant {number} does not fit {dtype}",
        fix="change it, or cast the other operand to a type that holds it",
    )
