"""Casts to and from float8 in integer arithmetic, for targets that have no instruction for them."""

import ml_dtypes

from tmajit.backends.ptx.code import Code, Reg, integer
from tmajit.backends.ptx.emitter import bits_of, literal
from tmajit.ir.dtypes import DType, float8_e5m2, float32

_MANTISSA, _BIAS = 23, 127  # of float32
_NAN = 0x7F


def widened(code: Code, byte: Reg, dtype: DType) -> Reg:
    """By way of float16, whose subnormals line up with float8's."""

    def as_float(half: Reg) -> Reg:
        return code.convert("fpext", code.convert("bitcast", half, "half"), "float")

    high = code.op("shl", code.resize(byte, "i16", False), 8)
    if dtype is float8_e5m2:
        return as_float(high)
    magnitude = code.op("and", high, _NAN << 8)
    half = code.op("or", code.op("xor", high, magnitude), code.op("lshr", magnitude, 1))
    half = code.select(code.op("icmp eq", magnitude, _NAN << 8), integer("i16", 0x7FFF), half)
    return code.op("fmul", as_float(half), literal(2.0**8, float32))  # the difference of the biases


def narrowed(code: Code, x: Reg, dtype: DType) -> Reg:
    """Rounds to nearest even and saturates, as `cvt.rn.satfinite` does."""
    info = ml_dtypes.finfo(dtype.dtype)
    mantissa, least_exponent = int(info.nmant), int(info.minexp)
    dropped, bits = _MANTISSA - mantissa, code.convert("bitcast", x, "i32")
    largest = integer("i32", bits_of(float(info.max), float32))
    magnitude = code.call("i32", "umin.i32", code.op("and", bits, 0x7FFFFFFF), largest)

    is_odd = code.op("and", code.op("lshr", magnitude, dropped), 1)
    rounded = code.op("lshr", code.op("add", code.op("add", magnitude, is_odd), 2 ** (dropped - 1) - 1), dropped)
    normal = code.op("sub", rounded, _BIAS + least_exponent - 1 << mantissa)

    # In a sum with this number, the last place is that of a subnormal.
    anchor = 2.0 ** (least_exponent + dropped)
    total = code.op("fadd", code.convert("bitcast", magnitude, "float"), literal(anchor, float32))
    subnormal = code.op("sub", code.convert("bitcast", total, "i32"), bits_of(anchor, float32))

    is_normal = code.op("icmp uge", magnitude, bits_of(2.0**least_exponent, float32))
    signed = code.op("or", code.select(is_normal, normal, subnormal), code.op("and", code.op("lshr", bits, 24), 0x80))
    return code.resize(code.select(code.op("fcmp uno", x, x), integer("i32", _NAN), signed), "i8")
