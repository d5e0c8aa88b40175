"""Dots without tensor cores."""

import math

from tmajit.backends.ptx.arithmetic import apply, cast
from tmajit.backends.ptx.code import Reg, integer
from tmajit.backends.ptx.emitter import Emitter, Registers, emits
from tmajit.backends.ptx.shared_memory import Shift, load_vectors
from tmajit.backends.ptx.tiles import registers_of
from tmajit.ir.core import Op, Value
from tmajit.ir.layouts import with_axis
from tmajit.ir.types import Tile

_DEPTH = 4  # of a step along K, so that an operand that is contiguous along it is read in vectors too
_MOST_LINES = 24  # rows and columns of one thread, for which such a step's operands fit the registers


@emits("fma_dot")
def fma_dot(e: Emitter, op: Op) -> Registers:
    a, b, acc = op.operands
    code, dtype, order = e.code, acc.dtype, registers_of(acc)
    lines = sum(len(acc.layout.offsets(axis, extent)) for axis, extent in enumerate(acc.shape))
    depth = math.gcd(a.shape[1], _DEPTH) if lines <= _MOST_LINES and dtype.bits <= 32 else 1

    def operand(buffer: Value, k_axis: int, k: Reg) -> Registers:
        """This thread's rows of A or columns of B, for one step."""
        part = Value(Tile(with_axis(buffer.shape, k_axis, depth), buffer.dtype, acc.layout.without(k_axis)))
        loaded = load_vectors(e, buffer, part, None, Shift(k_axis, k, range(0, a.shape[1], depth)))
        return dict(zip(loaded, cast(e, list(loaded.values()), buffer.dtype, dtype), strict=True))

    def multiply_add(x: Reg, y: Reg, total: Reg) -> Reg:
        return apply(code, "fma", dtype, x, y, total) if dtype.is_float else code.op("add", code.op("mul", x, y), total)

    def step(state: list[Reg]) -> list[Reg]:
        k, *sums = state
        left, right = operand(a, 1, k), operand(b, 0, k)
        for i in range(depth):
            sums = [multiply_add(left[m, i], right[i, n], total) for (m, n), total in zip(order, sums, strict=True)]
        return [code.op("add", k, depth), *sums]

    initial = [integer("i32", 0), *(e[acc][at] for at in order)]
    _, *sums = code.loop(initial, lambda state: code.op("icmp ult", state[0], a.shape[1]), step)
    return dict(zip(order, sums, strict=True))
