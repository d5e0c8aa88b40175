"""Casts to and from the 4-bit types and float8_e8m0fnu.

A 4-bit value is kept as its code, in the low half of a byte. Two are widened at a time, straight from the word that
they were cut from, which is cheapest if they lie 16 bits apart in it.
"""

import ml_dtypes

from tmajit.backends.ptx.code import Code, Reg, integer
from tmajit.backends.ptx.emitter import Emitter, Field, Registers, bits_of, emits, literal
from tmajit.backends.ptx.halves import TWICE, apply_to_pair, pairs_of, twice
from tmajit.ir.core import Op
from tmajit.ir.dtypes import DType, bfloat16, float4_e2m1fn, float32

NIBBLE = 0xF
_SIGN = 8  # of a nibble
_MANTISSA = 23  # bits of float32's
_EXPONENT = 0xFF << _MANTISSA


@emits("bit_field")
def bit_field(e: Emitter, op: Op) -> Registers:
    code, (words, shifts), result = e.code, map(e.registers, op.operands), Registers()
    for at, word in words.items():
        field = code.resize(code.op("lshr", word, shifts[at]), "i8")
        result[at] = code.op("and", field, NIBBLE) if op.result.dtype.bits == 4 else field
        if (shift := shifts[at].number) is not None:
            source, offset = e.field_of(word)
            e.fields[result[at]] = Field(source, offset + shift)
    return result


def _spread(e: Emitter, low: Reg, high: Reg) -> Field:
    """A word with one nibble in its first byte, and the other 16 bits above that. Its other bits may be anything."""
    code, (word, offset), other = e.code, e.field_of(low), e.field_of(high)
    if other == (word, offset + 16):
        within_byte = offset % 8
        return Field(code.resize(code.op("lshr", word, offset - within_byte), "i32", False), within_byte)
    if other == (word, offset + 4):
        byte = code.op("and", code.resize(code.op("lshr", word, offset), "i32", False), 0xFF)
        return Field(_times(code, byte, 1 + (1 << 12)), 0)
    low, high = (code.resize(x, "i32", False) for x in (low, high))
    return Field(code.op("or", low, code.op("shl", high, 16)), 0)


def _times(code: Code, x: Reg, factor: int) -> Reg:
    """Makes two copies of some bits in one instruction, and not on the unit that shifts and masks keep busy."""
    return code.asm("mul.lo.u32 $0, $1, $2;", [x, integer("i32", factor)], ["i32"], pure=True)[0]


@emits("biased_halves")
def biased_halves(e: Emitter, op: Op) -> Registers:
    (source,), dtype, result = op.operands, op.result.dtype, Registers()
    power = 2 ** ml_dtypes.finfo(dtype.dtype).nmant
    # Flipping the sign bit makes an int4 count from its least value.
    flips = integer("i32", (bits_of(power, dtype) | _SIGN * (source.dtype.kind == "int")) * TWICE)
    for pair in pairs_of(op):
        word, offset = _spread(e, *(e[source][at] for at in pair))
        operands = [e.code.op("lshr", word, offset), integer("i32", NIBBLE * TWICE), flips]
        biased = e.code.asm("lop3.b32 $0, $1, $2, $3, 0x6A;", operands, ["i32"], pure=True)  # word & mask ^ flips
        result.update(zip(pair, e.unpack(biased, dtype, 2), strict=True))
    return result


def widened(e: Emitter, elements: list[Reg], source: DType, half: DType) -> list[Reg]:
    """From float4_e2m1fn to a 16-bit float, or from float8_e8m0fnu to bfloat16."""
    result = []
    for first in range(0, len(elements), 2):
        pair = elements[first : first + 2]
        if source is float4_e2m1fn:
            word = _from_e2m1(e, _spread(e, pair[0], pair[-1]), half)
        else:
            word = _from_e8m0(e.code, pair[0], pair[-1])
        result += e.unpack([word], half, len(pair))
    return result


def _from_e2m1(e: Emitter, spread: Field, half: DType) -> Reg:
    """At the foot of a wider exponent, subnormals line up. A product then makes up for the difference of the biases."""
    code, info = e.code, ml_dtypes.finfo(half.dtype)
    magnitude_at, sign_at, offset = int(info.nmant) - 1, 12, spread.offset
    nibbles = code.op("and", spread.word, NIBBLE * TWICE << offset)
    if magnitude_at + 4 <= sign_at:
        copies = _times(code, nibbles, (1 << magnitude_at) + (1 << sign_at) >> offset)
    else:  # the copies overlap, so their sum would carry
        copies = code.op("or", *(code.op("shl", nibbles, at - offset) for at in (magnitude_at, sign_at)))
    tiny = code.op("and", copies, (_SIGN << sign_at | _SIGN - 1 << magnitude_at) * TWICE)
    return apply_to_pair(e, "mul", half, tiny, twice(2.0 ** -int(info.minexp), half))


def _from_e8m0(code: Code, low: Reg, high: Reg) -> Reg:
    """A code is bfloat16's exponent, except that the least is a subnormal and not 0, and the greatest is NaN."""
    low, high = (code.resize(x, "i32", False) for x in (low, high))
    operands = [code.op("or", code.op("shl", low, 7), code.op("shl", high, 23)), twice(2.0**-127, bfloat16)]
    (power,) = code.asm("max.bf16x2 $0, $1, $2;", operands, ["i32"], pure=True)
    return code.asm("fma.rn.bf16x2 $0, $1, $2, $1;", [power, integer("i32", 0)], ["i32"], pure=True)[0]


def narrowed(code: Code, x: Reg, dtype: DType) -> Reg:
    """From float32."""
    return code.resize(_to_e2m1(code, x) if dtype is float4_e2m1fn else _to_e8m0(code, x), "i8")


def _to_e2m1(code: Code, x: Reg) -> Reg:
    """Rounds to nearest even and saturates. NaN gives -0."""
    size = code.call("float", "minnum.f32", code.call("float", "fabs.f32", x), literal(6, float32))
    at_least_one = code.call("float", "maxnum.f32", size, literal(1, float32))
    power = code.op("and", code.convert("bitcast", at_least_one, "i32"), _EXPONENT)
    # The last place of this sum is half of the power, so its low bits count the steps from 0.
    anchor = literal(2.0 ** (_MANTISSA - 1), float32)
    total = code.call("float", "fma.f32", code.convert("bitcast", power, "float"), anchor, size)
    skipped = code.op("sub", code.op("lshr", power, _MANTISSA - 1), bits_of(1, float32) >> _MANTISSA - 1)
    magnitude = code.op("and", code.op("add", code.convert("bitcast", total, "i32"), skipped), _SIGN - 1)
    sign = code.op("and", code.op("lshr", code.convert("bitcast", x, "i32"), 28), _SIGN)
    return code.select(code.op("fcmp uno", x, x), integer("i32", _SIGN), code.op("or", magnitude, sign))


def _to_e8m0(code: Code, x: Reg) -> Reg:
    """A tie rounds up, and so does all that lies above the least value. What is not positive gives NaN."""
    bits, half = code.convert("bitcast", x, "i32"), 1 << _MANTISSA - 1
    rounded = code.op("lshr", code.op("add", bits, half), _MANTISSA)
    exponent = code.select(code.op("icmp eq", bits, half), integer("i32", 0), rounded)
    saturated = code.call("i32", "umin.i32", exponent, integer("i32", 0xFE))
    return code.select(code.op("fcmp ogt", x, literal(0, float32)), saturated, integer("i32", 0xFF))
