"""A dot of operands that were cast up runs on the tensor cores, in a type that holds them exactly.

Tensor cores truncate as they add. So a float32 product starts from zero and an ordinary add takes it to the sum,
unless that is only ever rounded to 16 bits.

Where one operand is a true float32, it is the sum of three bfloat16 pieces. The product of the largest pieces puts
infinities and NaN where the dot would. Those of the others may then hold NaN of their own, which are dropped.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from tmajit.ir.builder import with_dtype
from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.dtypes import DType, bfloat16, float4_e2m1fn, float16, float32, int8, int32, uint32
from tmajit.ir.hardware.atoms import FLOAT8
from tmajit.ir.types import Tile
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.analysis.recasts import PRODUCTS
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.analysis.tolerance import flows_only_into, rounds_to_halves
from tmajit.passes.analysis.views import view_of
from tmajit.passes.choices import note, target_of
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.dead_code import remove_dead_code
from tmajit.passes.simplify.scores import scaling, sharing_axes

_INTEGERS_HELD = {int8: (-128, 127), bfloat16: (-256, 256), float16: (-2048, 2048)}  # the quickest type first
_HOLDERS = {bfloat16: {bfloat16}, float16: {float16}} | {x: {bfloat16, float16} for x in (*FLOAT8, float4_e2m1fn)}
_MOVES = ("transpose", "slice", "reshape", "broadcast", "concat", "select")
_MOST_DEPTH = 8
_LEAST_SIDE, _LEAST_DEPTH = 8, 16
_HIGH_HALF = 0xFFFF0000  # the bits of a float32 that are a bfloat16


def narrow_dots(kernel: Kernel) -> Kernel:
    dots = [dot for dot in kernel.find("dot") if _is_wide(dot)]
    if not dots or kernel.attrs.get("keeps_wide_dots") or kernel.find("grid"):
        return kernel
    narrower = _Narrower(kernel, dots)
    return remove_dead_code(narrower.run()) if narrower.types else kernel


def _is_wide(dot: Op) -> bool:
    left = dot.operands[0]
    is_large = min(dot.result.shape) >= _LEAST_SIDE and left.shape[1] >= _LEAST_DEPTH
    return left.dtype in (float32, int32) and left.dtype is dot.result.dtype and is_large


def _hides_sign_of_zero(op: Op) -> bool:
    return op.name in ("add", "sub", "exp", "exp2")


def _moved(op: Op) -> list[Value]:
    """The operands whose elements one of the `_MOVES` hands on."""
    return op.operands[op.name == "select" :]


class _Operand(NamedTuple):
    """`tile * scales`, and then transposed or not."""

    tile: Value
    transposed: bool
    scales: Value | None = None


class _Narrower(Rewriter):
    def __init__(self, kernel: Kernel, dots: list[Op]) -> None:
        super().__init__(kernel)
        self.facts, self.structure = Facts(kernel), Structure(kernel)
        self.sides = {dot: [self.factored(dot.operands[0], 1), self.factored(dot.operands[1], 0)] for dot in dots}
        self.types = {dot: dtype for dot in dots if (dtype := self.type_for(dot))}
        self.wanted: dict[Value, list[DType]] = defaultdict(list)  # old tiles, to be narrowed where they are made
        self.pieces: dict[tuple[Value, DType], list[Value]] = {}
        for dot, dtype in self.types.items():
            for operand in self.sides[dot]:
                self.want(operand.tile, dtype)

    def holders(self, tile: Value, depth: int = _MOST_DEPTH) -> set[DType]:
        """The narrow types that hold every element exactly."""
        op = tile.op
        if op and op.name in _MOVES and depth:
            return set.intersection(*(self.holders(x, depth - 1) for x in _moved(op)))
        if tile.constant is not None:
            return set(_INTEGERS_HELD) if tile.constant in (-1, 0, 1) else set()
        source = op.operands[0] if op and op.name == "cast" else tile
        if source.dtype.is_float:
            return _HOLDERS.get(source.dtype, set()) if tile.dtype.is_float else set()
        lo, hi, _ = self.facts[source]
        return {dtype for dtype, (least, most) in _INTEGERS_HELD.items() if least <= lo and hi <= most}

    def factored(self, operand: Value, k_axis: int) -> _Operand:
        """A narrow tile's scale is left to the product if it is the same all along K, as that of queries is."""
        source, _, _, transposed = view_of(operand, slices=False)
        if operand.dtype is float32 and (found := scaling(source)) and found[0].name == "mul":
            _, tile, scales = found
            if self.holders(tile) and k_axis ^ transposed in sharing_axes(scales):
                return _Operand(tile, transposed, scales)
        return _Operand(source, transposed)

    def type_for(self, dot: Op) -> DType | None:
        left, right = (self.holders(operand.tile) for operand in self.sides[dot])
        common = [dtype for dtype in _INTEGERS_HELD if dtype in left & right and target_of(self.kernel).atom_for(dtype)]
        if dot.result.dtype is int32:
            return int8 if int8 in common else None
        return next(iter(common), bfloat16 if (left or right) and not dot.get("precision") else None)

    def want(self, tile: Value, dtype: DType) -> None:
        if dtype not in self.wanted[tile]:
            self.wanted[tile].append(dtype)
            op = tile.made_by(*_MOVES)
            for source in _moved(op) if op and dtype in self.holders(tile) else ():
                self.want(source, dtype)

    def bind(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        super().bind(old, new)
        for tile in old:
            for dtype in self.wanted.get(tile, ()):
                self.pieces[tile, dtype] = self.narrowed(tile, dtype)

    def narrowed(self, old: Value, dtype: DType) -> list[Value]:
        """Tiles whose sum it is, the largest first."""
        b, op, holders = self.b, old.op, self.holders(old)
        if dtype not in holders:
            return self.cut(self[old], count=2 if holders else 3)
        if op and op.name in _MOVES:
            operands = self.operands(op)[: op.name == "select"] + [self.pieces[x, dtype][0] for x in _moved(op)]
            return [b.value(op.name, operands, with_dtype(old, dtype), **op.attrs)]
        if old.constant is not None:
            return [b.const(old.constant, with_dtype(old, dtype))]
        return [b.cast(self[op.operands[0] if op and op.name == "cast" else old], dtype)]

    def cut(self, tile: Value, count: int) -> list[Value]:
        """Rounding could overflow, so the first piece is the upper half. Adding 0 gives any NaN a bit there."""
        b = self.b
        tile = b.add(tile, 0)
        first = b.bitcast(b.apply("and", b.bitcast(tile, uint32), _HIGH_HALF), float32)
        rest = b.sub(tile, first)
        second = b.cast(rest, bfloat16)
        return [b.cast(first, bfloat16), second, b.cast(b.sub(rest, b.cast(second, float32)), bfloat16)][:count]

    def turned(self, tile: Value, operand: _Operand) -> Value:
        if not (operand.transposed and tile.is_tile):
            return tile
        return self.b.value("transpose", [tile], Tile(tile.shape[::-1], tile.dtype), axes=(1, 0))

    def scaled(self, product: Value, operand: _Operand) -> Value:
        if operand.scales is None:
            return product
        b, scales = self.b, self[operand.scales]
        if scales.constant is not None:
            return b.mul(product, scales.constant if math.isfinite(scales.constant) else math.nan)
        (scale,) = scales.source.operands
        scale = b.add(scale, b.mul(scale, 0))  # the terms that an infinite scale makes sum to NaN
        return b.mul(product, b.value("broadcast", [self.turned(scale, operand)], product.type))

    def visit_dot(self, op: Op) -> Replacement:
        if op not in self.types:
            return self.copy(op)
        b, dtype, total = self.b, self.types[op], self[op.operands[2]]
        lefts, rights = ([self.turned(x, side) for x in self.pieces[side.tile, dtype]] for side in self.sides[op])
        *lesser, largest = [(lefts[i], rights[j]) for i, j in PRODUCTS if i < len(lefts) and j < len(rights)]
        how = f"{len(lesser) + 1} dots of bfloat16 pieces" if lesser else f"one on {dtype}"
        note(self.output, op, f"a dot on {total.dtype} is {how}, as it was cast up from narrower operands")
        self.output.attrs["narrows_dots"] = True
        product = b.const(0, with_dtype(total, float32 if dtype.is_float else int32))
        for operands in lesser:
            product = b.value("dot", [*operands, product], product.type)
        if lesser:
            product = b.select(b.apply("lt", b.apply("abs", product), math.inf), product, 0)
        may_truncate = op.get("precision") or flows_only_into(op.result, rounds_to_halves, self.structure)
        is_apart = dtype.is_float and not may_truncate
        product = b.cast(b.value("dot", [*largest, product], product.type, apart=is_apart or None), total.dtype)
        product = reduce(self.scaled, self.sides[op], product)
        if op.get("subtracts"):
            return b.sub(total, product)
        # A scale can make a zero negative, which no dot does.
        is_scaled = any(side.scales for side in self.sides[op])
        shows_sign = is_scaled and not flows_only_into(op.result, _hides_sign_of_zero, self.structure)
        return product if total.constant == 0 and not shows_sign else b.add(total, product)
