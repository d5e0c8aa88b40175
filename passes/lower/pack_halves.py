"""Computes on 16-bit floats two at a time, where that gives the very bits of a trip through float32.

float32 has more than twice their digits, so rounding a sum or a product twice is rounding it once.
"""

import ml_dtypes

from tmajit.ir.builder import with_dtype
from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.dtypes import DType, bfloat16, float16, float32
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.rewriter import Replacement, Rewriter

_HALVES = (float16, bfloat16)
_MOVES = ("broadcast", "reshape", "transpose")


def pack_halves(kernel: Kernel) -> Kernel:
    casts = [op for op in kernel.find("cast") if op.result.dtype in _HALVES and op.result.is_tile]
    has_work = any(op.operands[0].dtype.is_integer or _operation(op) for op in casts)
    return _Packer(kernel).run() if has_work else kernel


def _operation(cast: Op) -> Op | None:
    """The operation on widened halves whose result this rounds again."""
    op = cast.operands[0].made_by("add", "sub", "mul")
    is_narrow = op and op.result.dtype is float32 and all(_is_widened(x, cast.result.dtype) for x in op.operands)
    return op if is_narrow else None


def _is_widened(value: Value, dtype: DType) -> bool:
    while value.made_by(*_MOVES):
        value = value.source.operands[0]
    if value.constant is not None:
        return abs(value.constant) < 2**15 and float(dtype.dtype.type(value.constant)) == value.constant
    return bool(value.made_by("cast")) and value.source.operands[0].dtype is dtype


class _Packer(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.facts = Facts(kernel)

    def narrow(self, old: Value, dtype: DType) -> Value:
        op = old.source
        if op.name == "cast":
            return self[op.operands[0]]
        return self.b.value(op.name, [self.narrow(x, dtype) for x in op.operands], with_dtype(old, dtype), **op.attrs)

    def visit_cast(self, op: Op) -> Replacement:
        (source,), result = op.operands, op.result
        if result.dtype not in _HALVES or not result.is_tile:
            return self.copy(op)
        if operation := _operation(op):
            operands = [self.narrow(x, result.dtype) for x in operation.operands]
            return self.b.value("halves", operands, result.type, op=operation.name)
        mantissa = ml_dtypes.finfo(result.dtype.dtype).nmant
        lo, hi, _ = self.facts[source] if source.dtype.is_integer else (1, 0, 0)
        lo = min(lo, 0) if lo <= hi else lo
        if -(2**mantissa) <= lo <= hi < lo + 2 ** (mantissa + 1):
            return self.b.value("small_to_halves", [self[source]], result.type, lo=lo, hi=hi, mantissa=int(mantissa))
        return self.copy(op)
