"""Spells out packing, and the scales of dots, in ops that every target has.

Nibbles are cut from their words in registers. A scaled operand is widened to bfloat16, which holds each product of an
element and its scale exactly, and is multiplied there. So what reaches the tensor cores is the operand's true value.
"""

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.dtypes import DType, bfloat16, float8_e4m3fn, float32, uint4, uint8
from tmajit.ir.errors import CompileError
from tmajit.ir.layouts import Shape, with_axis
from tmajit.ir.ops.tiles import scales_of
from tmajit.ir.types import Tile
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.choices import note
from tmajit.passes.rewriter import Replacement, Rewriter


def low_precision(kernel: Kernel) -> Kernel:
    has_work = any(op.name in ("unpack", "pack", "halve") or _is_widened(op) for op in kernel.walk())
    return _Speller(kernel).run() if has_work else kernel


def _is_widened(op: Op) -> bool:
    return bool(op.get("scaled")) and not op.get("block_scaled")


def _with_axis_after(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[: axis + 1], extent, *shape[axis + 1 :])


class _Speller(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.facts = Facts(kernel)

    def moved(self, name: str, x: Value, shape: Shape, **attrs: object) -> Value:
        return self.b.value(name, [x], Tile(shape, x.dtype), **attrs)

    def repeated(self, x: Value, axis: int, count: int) -> Value:
        """With a new axis after this one."""
        column = self.moved("reshape", x, _with_axis_after(x.shape, axis, 1))
        return self.moved("broadcast", column, _with_axis_after(x.shape, axis, count))

    def fields(self, words: Value, axis: int, dtype: DType) -> Value:
        """Each word cut into values of a narrower type, the lowest first."""
        b, count = self.b, words.dtype.bits // dtype.bits
        copies = self.repeated(words, axis, count)
        shifts = b.mul(b.value("arange", [], Tile((count,), words.dtype)), dtype.bits)
        line = self.moved("reshape", shifts, _with_axis_after((1,) * len(words.shape), axis, count))
        cut = b.value("bit_field", [copies, self.moved("broadcast", line, copies.shape)], Tile(copies.shape, dtype))
        return self.moved("reshape", cut, with_axis(words.shape, axis, words.shape[axis] * count))

    def visit_unpack(self, op: Op) -> Value:
        """By way of bytes: lanes may share a word, and each then still knows that its two nibbles are neighbours."""
        words, axis = self[op.operands[0]], op["axis"]
        return self.fields(words if words.dtype is uint8 else self.fields(words, axis, uint8), axis, op.result.dtype)

    def visit_pack(self, op: Op) -> Value:
        b, axis, shape = self.b, op["axis"], op.result.shape
        codes = b.cast(b.bitcast(self[op.operands[0]], uint4), uint8)
        origin, step = (0,) * len(shape), with_axis((1,) * len(shape), axis, 2)
        low, high = (self.moved("slice", codes, shape, start=with_axis(origin, axis, at), step=step) for at in (0, 1))
        return b.apply("or", low, b.apply("shl", high, 4))

    def visit_halve(self, op: Op) -> Value:
        if not self.facts[op.operands[0]].divisible(2):
            raise CompileError(
                "a tile of 4-bit values must start on a byte, and this position is not known to be even",
                fix="write it as 2 * i, or read single elements with tj.take",
                loc=op.loc,
            )
        return self.b.apply("floordiv", self[op.operands[0]], 2)

    def visit_dot(self, op: Op) -> Replacement:
        if not _is_widened(op):
            return self.copy(op)
        note(self.output, op, "the dot's operands are widened to bfloat16 and scaled in registers")
        (left, right, total), (left_scales, right_scales) = self.operands(op)[:3], scales_of(op)
        if left_scales:
            left = self.scaled(left, self[left_scales], 1)
        if right_scales:
            columns = self.moved("transpose", self[right_scales], right_scales.shape[::-1], axes=(1, 0))
            right = self.scaled(right, columns, 0)
        return self.copy(op, [self.b.cast(left, bfloat16), self.b.cast(right, bfloat16), total], scaled=None)

    def scaled(self, operand: Value, scales: Value, k_axis: int) -> Value:
        """In float32, as all arithmetic is written. `pack_halves` then computes it two at a time."""
        b = self.b
        factors = b.cast(b.cast(scales, bfloat16), float32)
        if scales.dtype is float8_e4m3fn:  # block-scaled MMAs read it as unsigned, and all targets must agree
            factors = b.apply("abs", factors)
        blocks = self.repeated(factors, k_axis, operand.shape[k_axis] // scales.shape[k_axis])
        return b.mul(b.cast(b.cast(operand, bfloat16), float32), self.moved("reshape", blocks, operand.shape))
