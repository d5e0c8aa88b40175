"""Arithmetic on two 16-bit floats at a time."""

from collections.abc import Iterator

from tmajit.backends.ptx.code import Reg, integer
from tmajit.backends.ptx.emitter import Emitter, Registers, bits_of, emits, in_pairs
from tmajit.ir.core import Op
from tmajit.ir.dtypes import DType, bfloat16
from tmajit.ir.layouts import Index

TWICE = 0x10001


def pairs_of(op: Op) -> Iterator[tuple[Index, Index]]:
    order = in_pairs(op.result)
    return zip(order[::2], order[1::2] + order[-1:], strict=False)


def apply_to_pair(e: Emitter, name: str, dtype: DType, x: Reg, y: Reg) -> Reg:
    if dtype is bfloat16 and not e.target.has_hopper_instructions:
        forms = {"add": [x, twice(1, dtype), y], "sub": [y, twice(-1, dtype), x], "mul": [x, y, twice(-0.0, dtype)]}
        return e.code.asm("fma.rn.bf16x2 $0, $1, $2, $3;", forms[name], ["i32"], pure=True)[0]
    return e.code.asm(f"{name}.rn.{dtype.short}x2 $0, $1, $2;", [x, y], ["i32"], pure=True)[0]


def twice(number: float, dtype: DType) -> Reg:
    return integer("i32", bits_of(number, dtype) * TWICE)


@emits("halves")
def halves(e: Emitter, op: Op) -> Registers:
    dtype, result = op.result.dtype, Registers()
    for pair in pairs_of(op):
        x, y = (e.pack([e[operand][at] for at in pair])[0] for operand in op.operands)
        result.update(zip(pair, e.unpack([apply_to_pair(e, op["op"], dtype, x, y)], dtype, 2), strict=True))
    return result


@emits("small_to_halves")
def small_to_halves(e: Emitter, op: Op) -> Registers:
    """An integer in the mantissa of a power of two counts up from that power, which a subtraction takes away."""
    code, (source,), dtype, result = e.code, op.operands, op.result.dtype, Registers()
    power, lo = 2 ** op["mantissa"], op["lo"]
    magic = twice(power, dtype)

    def low_bits(word: Reg, mask: int) -> Reg:
        operands = [word, integer("i32", mask * TWICE), magic]
        return code.asm("lop3.b32 $0, $1, $2, $3, 0xEA;", operands, ["i32"], pure=True)[0]  # word & mask | magic

    for pair in pairs_of(op):
        elements = tuple(e[source][at] for at in pair)
        if source.dtype.bits == 8 and (packed := _spread_bytes(e, elements)) and op["hi"] - lo == 255:
            word = code.op("xor", packed, 0x80 * TWICE * (lo < 0))
        else:
            low, high = (code.resize(x, "i32", source.dtype.kind == "int") for x in elements)
            word = code.op("add", code.op("add", low, code.op("shl", high, 16)), -lo * TWICE)
        if op["hi"] - lo < power:
            counted = low_bits(word, 0xFF) if source.dtype.bits == 8 else code.op("add", word, magic)
            value = apply_to_pair(e, "sub", dtype, counted, twice(power - lo, dtype))
        else:  # one bit too many: without it, the lower half of the range is a further power below
            flipped = code.op("xor", word, power * TWICE)
            value = apply_to_pair(e, "sub", dtype, low_bits(flipped, power - 1), low_bits(flipped, power))
            value = apply_to_pair(e, "add", dtype, value, twice(lo + power, dtype)) if lo + power else value
        result.update(zip(pair, e.unpack([value], dtype, 2), strict=True))
    return result


def _spread_bytes(e: Emitter, elements: tuple[Reg, ...]) -> Reg | None:
    """Two bytes that came in one word, each in the low byte of a half."""
    word = e.packed.get(elements)
    return (
        word and e.code.asm("prmt.b32 $0, $1, 0, 0x4140;", [e.code.resize(word, "i32", False)], ["i32"], pure=True)[0]
    )
