"""Values of any type from another lane of the warp."""

from typing import Literal

from tmajit.backends.ptx.code import Reg, integer
from tmajit.backends.ptx.emitter import Emitter
from tmajit.ir.layouts import WARP

Mode = Literal["bfly", "idx"]


def shuffle(e: Emitter, mode: Mode, x: Reg, lane: Reg | int) -> Reg:
    """`lane` is a mask to flip or a lane's number, as the mode has it. Equal shuffles are emitted once."""
    code, bits = e.code, e.as_bits(x)
    source = integer("i32", lane) if isinstance(lane, int) else lane
    bound = integer("i32", WARP - 1)

    def word(shift: int) -> Reg:
        own = code.resize(code.op("lshr", bits, shift), "i32", False)
        moved = code.call("i32", f"nvvm.shfl.sync.{mode}.i32", integer("i32", -1), own, source, bound)
        return code.op("shl", code.resize(moved, bits.type, False), shift)

    whole = code.op("or", word(0), word(32)) if bits.type == "i64" else word(0)
    return code.resize(whole, "i1") if x.type == "i1" else code.convert("bitcast", whole, x.type)
