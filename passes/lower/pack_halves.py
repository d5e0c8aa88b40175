"""Computes on 16-bit floats two at a time, where that gives the very bits of a trip through float32.

float32 has more than twice their digits, so rounding a sum or a product twice is rounding it once.
"""

import ml_dtypes

from tmajit.ir.builder import with_dtype
from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.dtypes import NIBBLES, DType, bfloat16, float8_e8m0fnu, float16, float32, int4, uint4
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.rewriter import Replacement, Rewriter

_HALVES = (float16, bfloat16)
_MOVES = ("broadcast", "reshape", "transpose")
_OPERATIONS = ("add", "sub", "mul")
_EXACT = 64  # 16-bit floats hold every integer up to this, and its sum with the bias of a nibble in bfloat16


def pack_halves(kernel: Kernel) -> Kernel:
    casts = [op for op in kernel.find("cast") if op.result.dtype in _HALVES and op.result.is_tile]
    has_work = any(op.operands[0].dtype.is_integer or op.operands[0].made_by(*_OPERATIONS) for op in casts)
    return _Packer(kernel).run() if has_work else kernel


def _unmoved(value: Value) -> Value:
    while value.made_by(*_MOVES):
        value = value.source.operands[0]
    return value


def _nibbles_in(value: Value) -> Value | None:
    """The 4-bit integers of which these are a wider copy."""
    while (cast := value.made_by("cast")) and value.dtype.kind == "int" and value.dtype is not int4:
        value = cast.operands[0]
    return value if value.dtype in (int4, uint4) else None


class _Packer(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.facts = Facts(kernel)

    def levels(self, value: Value) -> tuple[Value, Value | None] | None:
        """If these integers are nibbles less a small zero point, or less nothing: the two."""
        if nibbles := _nibbles_in(value):
            return nibbles, None
        difference = value.made_by("sub")
        if not difference or not (nibbles := _nibbles_in(difference.operands[0])):
            return None
        lo, hi, _ = self.facts[difference.operands[1]]
        return (nibbles, difference.operands[1]) if max(-lo, hi) <= _EXACT else None

    def is_widened(self, value: Value, dtype: DType) -> bool:
        """Whether these float32s come from a type of which `dtype` holds every value."""
        value = _unmoved(value)
        if value.constant is not None:
            return abs(value.constant) < 2**15 and float(dtype.dtype.type(value.constant)) == value.constant
        if not value.made_by("cast"):
            return False
        (source,) = value.source.operands
        if source.dtype is dtype or (source.dtype is float8_e8m0fnu and dtype is bfloat16):
            return True
        return source.is_tile and (source.dtype in NIBBLES or bool(self.levels(source)))

    def operation(self, cast: Op) -> Op | None:
        """The operation on widened halves whose result this rounds again."""
        op, dtype = cast.operands[0].made_by(*_OPERATIONS), cast.result.dtype
        is_narrow = op and op.result.dtype is float32 and all(self.is_widened(x, dtype) for x in op.operands)
        return op if is_narrow else None

    def narrow(self, old: Value, dtype: DType) -> Value:
        op = old.source
        if op.name == "cast":
            return self.converted(op.operands[0], dtype)
        return self.b.value(op.name, [self.narrow(x, dtype) for x in op.operands], with_dtype(old, dtype), **op.attrs)

    def visit_cast(self, op: Op) -> Replacement:
        (source,), result = op.operands, op.result
        if result.dtype not in _HALVES or not result.is_tile:
            return self.copy(op)
        if operation := self.operation(op):
            operands = [self.narrow(x, result.dtype) for x in operation.operands]
            return self.b.value("halves", operands, result.type, op=operation.name)
        return self.converted(source, result.dtype)

    def converted(self, old: Value, dtype: DType) -> Value:
        if not (old.is_tile and old.dtype.is_integer):
            return self.b.cast(self[old], dtype)
        if levels := self.levels(old):
            return self.from_nibbles(*levels, dtype)
        mantissa, (lo, hi, _) = _mantissa(dtype), self.facts[old]
        lo = min(lo, 0)
        if -(2**mantissa) <= lo <= hi < lo + 2 ** (mantissa + 1):
            return self.b.value("small_to_halves", [self[old]], with_dtype(old, dtype), lo=lo, hi=hi, mantissa=mantissa)
        return self.b.cast(self[old], dtype)

    def from_nibbles(self, nibbles: Value, zero: Value | None, dtype: DType) -> Value:
        """One subtraction takes away both the bias and the zero point."""
        b, type_ = self.b, with_dtype(nibbles, dtype)
        known = 0 if zero is None else zero.constant
        bias = b.const(2 ** _mantissa(dtype) - nibbles.dtype.limits[0] + (known or 0), type_)
        if zero is not None and known is None:
            bias = b.value("halves", [self.converted(zero, dtype), bias], type_, op="add")
        return b.value("halves", [b.value("biased_halves", [self[nibbles]], type_), bias], type_, op="sub")


def _mantissa(dtype: DType) -> int:
    return int(ml_dtypes.finfo(dtype.dtype).nmant)
