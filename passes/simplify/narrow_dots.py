"""A dot of operands that were cast up runs on the tensor cores, in a type that holds them exactly.

Tensor cores truncate as they add. So a float32 product starts from zero and an ordinary add takes it to the sum,
unless that is only ever rounded to 16 bits. An operand that the type does not hold is cut into bfloat16 pieces.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tmajit.ir.builder import with_dtype
from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.dtypes import DType, bfloat16, float4_e2m1fn, float16, float32, int8, int32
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
from tmajit.passes.simplify.pieces import LEAST_NORMAL, Pair, Piece, constant_factors, cut, factors, lesser_sum
from tmajit.passes.simplify.scales import Scaling, multiplication, sharing_axes

_INTEGERS_HELD = {int8: (-128, 127), bfloat16: (-256, 256), float16: (-2048, 2048)}  # the quickest type first
_HOLDERS = {bfloat16: {bfloat16}, float16: {float16}} | {x: {bfloat16, float16} for x in (*FLOAT8, float4_e2m1fn)}
_MOVES = ("transpose", "slice", "reshape", "broadcast", "concat", "select")
_MOST_DEPTH = 8
_LEAST_SIDE, _LEAST_DEPTH = 8, 16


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
    return op.operands[1:] if op.name == "select" else op.operands


class _Form(NamedTuple):
    """How a tile is narrowed. `factored` is set if its scale is the same all along K, as that of queries is."""

    dtype: DType
    factored: Scaling | None = None


class _Operand(NamedTuple):
    tile: Value
    transposed: bool
    factored: Scaling | None = None


class _Narrower(Rewriter):
    def __init__(self, kernel: Kernel, dots: list[Op]) -> None:
        super().__init__(kernel)
        self.facts, self.structure = Facts(kernel), Structure(kernel)
        self.sides = {dot: [self.operand(dot, 0), self.operand(dot, 1)] for dot in dots}
        self.types = {dot: dtype for dot in dots if (dtype := self.type_for(dot))}
        # Old tiles are narrowed where they are made, which may be outside the dot's loop.
        self.wanted: dict[Value, list[_Form]] = defaultdict(list)
        self.pieces: dict[tuple[Value, _Form], list[Piece]] = {}
        self.left_over: dict[_Form, Value | float] = {}  # of a scale, for the product
        for dot in self.types:
            for side in self.sides[dot]:
                self.want(side.tile, self.form_of(dot, side))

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

    def operand(self, dot: Op, position: int) -> _Operand:
        tile, _, _, transposed = view_of(dot.operands[position], slices=False)
        found = multiplication(tile)
        if not found or tile.dtype is not float32 or not self.holders(found.tile):
            return _Operand(tile, transposed)
        number, k_axis = found.scales.constant, (1 - position) ^ transposed
        is_usual = number is None or LEAST_NORMAL <= abs(number) < math.inf
        return _Operand(tile, transposed, found if is_usual and k_axis in sharing_axes(found.scales) else None)

    def types_for(self, side: _Operand) -> set[DType]:
        if not side.factored:
            return self.holders(side.tile)
        holders, may_be_infinite = self.holders(side.factored.tile), side.factored.scales.constant is None
        return holders - {int8} if may_be_infinite else holders

    def type_for(self, dot: Op) -> DType | None:
        left, right = map(self.types_for, self.sides[dot])
        common = [dtype for dtype in _INTEGERS_HELD if dtype in left & right and target_of(self.kernel).atom_for(dtype)]
        if dot.result.dtype is int32:
            return int8 if int8 in common else None
        if common:
            return common[0]
        return bfloat16 if (left or right) and not dot.get("precision") else None

    def want(self, tile: Value, form: _Form) -> None:
        if form in self.wanted[tile]:
            return
        self.wanted[tile].append(form)
        if form.factored:
            self.want(form.factored.tile, _Form(form.dtype))
        elif (op := tile.made_by(*_MOVES)) and form.dtype in self.holders(tile):
            for source in _moved(op):
                self.want(source, form)

    def bind(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        super().bind(old, new)
        for tile in old:
            for form in self.wanted.get(tile, ()):
                self.pieces[tile, form] = self.narrowed(tile, form)

    def narrowed(self, old: Value, form: _Form) -> list[Piece]:
        b, op, holders, dtype = self.b, old.op, self.holders(old), form.dtype
        if form.factored:
            return self.scaled(form.factored, dtype)
        if dtype not in holders:
            if holders:
                return cut(b, self[old], 2, may_be_tiny=False)
            # An exponential's own error, where it drops to 0, covers what the pieces of a tiny one lose.
            return cut(b, self[old], 3, may_be_tiny=not old.made_by("exp", "exp2"))
        if op and op.name in _MOVES:
            operands = [self.pieces[x, form][0].tile if x in _moved(op) else self[x] for x in op.operands]
            return [Piece(b.value(op.name, operands, with_dtype(old, dtype), **op.attrs))]
        if old.constant is not None:
            return [Piece(b.const(old.constant, with_dtype(old, dtype)))]
        return [Piece(b.cast(self[op.operands[0] if op and op.name == "cast" else old], dtype))]

    def scaled(self, factored: Scaling, dtype: DType) -> list[Piece]:
        """The narrow tile takes what it must of the scale, and the rest is left over."""
        b, scales, form = self.b, factored.scales, _Form(dtype, factored)
        pieces = self.pieces[factored.tile, _Form(dtype)]
        if scales.constant is None:
            factor, self.left_over[form] = factors(b, self[scales.source.operands[0]], dtype)
            taken = b.value("broadcast", [factor], scales.type)
        else:
            power, self.left_over[form] = constant_factors(scales.constant, dtype)
            if power == 1:
                return pieces
            taken = b.const(power, scales.type)
        return [Piece(b.cast(b.mul(b.cast(tile, float32), taken), dtype), gain) for tile, gain in pieces]

    def turned(self, tile: Value, side: _Operand) -> Value:
        if not (side.transposed and tile.is_tile):
            return tile
        return self.b.value("transpose", [tile], Tile(tile.shape[::-1], tile.dtype), axes=(1, 0))

    def pairs(self, dot: Op) -> list[Pair]:
        """Smallest first."""
        lefts, rights = (
            [Piece(self.turned(tile, side), gain) for tile, gain in self.pieces[side.tile, self.form_of(dot, side)]]
            for side in self.sides[dot]
        )
        kept = [(lefts[i], rights[j]) for i, j in PRODUCTS if i < len(lefts) and j < len(rights)]
        return [Pair(left.tile, right.tile, left.gain * right.gain) for left, right in kept]

    def form_of(self, dot: Op, side: _Operand) -> _Form:
        return _Form(self.types[dot], side.factored)

    def product(self, dot: Op) -> Value:
        b, dtype, (*lesser, largest) = self.b, self.types[dot], self.pairs(dot)
        how = f"{len(lesser) + 1} dots of bfloat16 pieces" if lesser else f"one on {dtype}"
        note(self.output, dot, f"a dot on {dot.result.dtype} is {how}, as it was cast up from narrower operands")
        start = lesser_sum(b, lesser, with_dtype(dot.result, float32 if dtype.is_float else int32))
        may_truncate = dot.get("precision") or flows_only_into(dot.result, rounds_to_halves, self.structure)
        is_apart = dtype.is_float and not may_truncate
        product = b.value("dot", [largest.left, largest.right, start], start.type, apart=is_apart or None)
        product = b.cast(product, dot.result.dtype)
        for side in self.sides[dot]:
            scale = self.left_over.get(self.form_of(dot, side), 1)
            if isinstance(scale, Value):
                product = b.mul(product, b.value("broadcast", [self.turned(scale, side)], product.type))
            elif scale != 1:
                product = b.mul(product, scale)
        return product

    def visit_dot(self, op: Op) -> Replacement:
        if op not in self.types:
            return self.copy(op)
        self.output.attrs["narrows_dots"] = True
        product, total = self.product(op), self[op.operands[2]]
        if op.get("subtracts"):
            return self.b.sub(total, product)
        # A scale can make a zero negative, which no dot does.
        is_scaled = any(side.factored for side in self.sides[op])
        shows_sign = is_scaled and not flows_only_into(op.result, _hides_sign_of_zero, self.structure)
        return product if total.constant == 0 and not shows_sign else self.b.add(total, product)
