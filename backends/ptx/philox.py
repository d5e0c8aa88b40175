"""Random words. One op, so that an element's rounds stand together and take few registers."""

from tmajit.backends.ptx.code import Code, Reg
from tmajit.backends.ptx.emitter import Emitter, Registers, emits
from tmajit.ir.core import Op
from tmajit.ir.philox import KEY_STEPS, MULTIPLIERS, ROUNDS


@emits("philox")
def philox(e: Emitter, op: Op) -> Registers:
    """The ops for the other words spell out the same rounds, which are then emitted once."""
    operands = [e.registers(operand) for operand in op.operands]
    return {at: _block(e.code, *(tile[at] for tile in operands))[op["word"]] for at in operands[0]}


def _block(code: Code, *operands: Reg) -> list[Reg]:
    words, key = list(operands[:4]), operands[4:]
    for number in range(ROUNDS):
        keys = [code.op("add", half, number * step) for half, step in zip(key, KEY_STEPS, strict=True)]
        high_0, low_0 = _product(code, words[0], MULTIPLIERS[0])
        high_2, low_2 = _product(code, words[2], MULTIPLIERS[1])
        first = code.op("xor", high_2, code.op("xor", words[1], keys[0]))
        third = code.op("xor", high_0, code.op("xor", words[3], keys[1]))
        words = [first, low_2, third, low_0]
    return words


def _product(code: Code, x: Reg, factor: int) -> list[Reg]:
    """The high and the low word. LLVM would carry the rounds in 64 bits, and mask them."""
    text = f"{{ .reg .b64 wide; mul.wide.u32 wide, $2, {factor}; mov.b64 {{$1, $0}}, wide; }}"
    return code.asm(text, [x], ["i32", "i32"], pure=True)
