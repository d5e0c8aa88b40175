"""Differentiates an elementwise function of a tile: forward mode, over the ops that a call of it emits."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tmajit.backends.reference.evaluator import OBSERVER
from tmajit.ir.builder import Operand as IrOperand
from tmajit.ir.core import Op, Value
from tmajit.ir.errors import CompileError
from tmajit.ir.ops import COMPARISONS
from tmajit.language.core.context import builder, is_tracing, tracer, unobserved
from tmajit.language.core.lazy import making_spares
from tmajit.language.core.operands import as_tile, convert
from tmajit.language.core.promotion import computed_in
from tmajit.language.core.tile import Operand, Tile, TileLike, describe
from tmajit.language.elementwise import cos, exp, sin, where

# The slope of each op with one operand, from that operand and the result.
_SLOPES: dict[str, Callable[[Tile, Tile], Operand]] = {
    "neg": lambda x, y: -1.0,
    "abs": lambda x, y: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
    "exp": lambda x, y: y,
    "exp2": lambda x, y: y * math.log(2),
    "log": lambda x, y: 1 / x,
    "log2": lambda x, y: math.log2(math.e) / x,
    "log1p": lambda x, y: 1 / (1 + x),
    "sqrt": lambda x, y: 0.5 / y,
    "rsqrt": lambda x, y: -0.5 * y * y * y,
    "sin": lambda x, y: cos(x),
    "cos": lambda x, y: -sin(x),
    "tanh": lambda x, y: 1 - y * y,
    "fast_tanh": lambda x, y: 1 - y * y,
    "erf": lambda x, y: 2 / math.sqrt(math.pi) * exp(-(x * x)),
    "sigmoid": lambda x, y: y * (1 - y),
}
_HAVE_POLES = ("log", "log2", "log1p", "sqrt", "rsqrt")
_STEPS = (*COMPARISONS, "floor", "ceil", "rint")


def differentiate(function: Callable[[Tile], TileLike], x: Tile) -> tuple[Tile, Tile]:
    """`function(x)` and, element by element, its derivative, in at least float32. The function is called once."""
    argument = _own_copy(x)
    with _recorded() as ops:
        result = as_tile(function(argument))
    return result, _derivative(ops, argument, result)


@unobserved
def _own_copy(x: Tile) -> Tile:
    """The function may also reach `x` from outside, and there it is a constant."""
    if not isinstance(x, Tile) or not x.dtype.is_float:
        raise CompileError(f"only a float tile has a derivative, got {describe(x)}", fix="cast it with .astype")
    return Tile(builder().value("reshape", [x.value], x.value.type), padding=x.padding)


@contextmanager
def _recorded() -> Iterator[list[Op]]:
    """Afterwards, the list holds the ops that were emitted."""
    ops: list[Op] = []
    if is_tracing():
        block, start = builder().block, len(builder().block.ops)
        yield ops
        ops += block.ops[start:]
        return
    outer = OBSERVER.get()

    def observe(op: Op, operands: Sequence[IrOperand]) -> None:
        ops.append(Op(op.name, [each for each in operands if isinstance(each, Value)], op.attrs, op.results))
        if outer:
            outer(op, operands)

    token = OBSERVER.set(observe)
    try:
        yield ops
    finally:
        OBSERVER.reset(token)


@unobserved
def _derivative(ops: list[Op], argument: Tile, result: Tile) -> Tile:
    tangents = _Tangents(argument.value)
    with making_spares():
        tangents.follow(ops)
        if culprit := tangents.lost_at.get(result.value):
            what = "a run-time loop" if culprit.blocks else f"`{culprit.name}`"
            raise CompileError(
                f"the function has no derivative: its argument goes through {what}",
                fix="work element by element, with operators, tj.where and the math functions; tj.unroll a loop",
                loc=culprit.loc,
            )
        return Tile(convert(tangents.of(result.value), computed_in(argument.dtype), argument.shape))


def _times(tangent: Operand, factor: Operand) -> Operand:
    if isinstance(tangent, Tile) or tangent not in (0, 1):
        return tangent * factor
    return factor if tangent else 0.0


def _total(*terms: Operand) -> Operand:
    first, *rest = [term for term in terms if isinstance(term, Tile) or term] or [0.0]
    return sum(rest, first)


class _Tangents:
    """A tangent is a tile or a number. A value without one does not depend on the argument."""

    def __init__(self, argument: Value) -> None:
        self._known: dict[Value, Operand] = {argument: 1.0}
        self.lost_at: dict[Value, Op] = {}  # an op with no derivative is a fault only if the result needs it

    def of(self, value: Value) -> Operand:
        return self._known.get(value, 0.0)

    def follow(self, ops: Sequence[Op]) -> None:
        for op in ops:
            used = [value for inner in op.walk() for value in inner.operands]
            if op.name in _STEPS or not any(value in self._known or value in self.lost_at for value in used):
                continue
            if op.name == "if":
                self._follow_branches(op)
            elif lost := [self.lost_at[value] for value in used if value in self.lost_at]:
                self.lost_at |= dict.fromkeys(op.results, lost[0])
            elif op.name == "cast" and not op.result.dtype.is_float:
                continue
            elif (tangent := self._of_result(op)) is None:
                self.lost_at |= dict.fromkeys(op.results, op)
            else:
                self._known[op.result] = tangent

    def _follow_branches(self, op: Op) -> None:
        """Each branch also yields the tangents of the results."""
        b, results = tracer(), list(op.results)
        for block in op.blocks:
            with b.inside(block):
                end = block.ops.pop()
                self.follow(list(block.ops))
                for result, value in zip(results, list(end.operands), strict=True):
                    if value in self.lost_at:
                        self.lost_at[result] = self.lost_at[value]
                    if result.dtype.is_float:
                        end.operands.append(convert(self.of(value), computed_in(result.dtype), result.shape))
                block.ops.append(end)
        floats = [result for result in results if result.dtype.is_float]
        for result, yielded in zip(floats, op.blocks[0].yielded[len(results) :], strict=True):
            self._known[result] = Tile(b.add_result(op, yielded.type))

    def _of_result(self, op: Op) -> Operand | None:
        if op.blocks or len(op.results) != 1:
            return None
        operands, tangents, result = map(Tile, op.operands), map(self.of, op.operands), Tile(op.result)
        match op.name, list(operands), list(tangents):
            case name, [x], [dx] if name in _SLOPES:
                tangent = _times(dx, _SLOPES[name](x, result))
                # As in sqrt(maximum(x, 0)): what does not move stays still, however steep the function is there.
                return where(dx == 0, 0, tangent) if name in _HAVE_POLES and isinstance(dx, Tile) else tangent
            case "cast", _, [dx]:
                return dx.astype(computed_in(result.dtype)) if isinstance(dx, Tile) else dx
            case "reshape", [x], [dx] if x.shape == result.shape:
                return dx
            case "add", _, [dx, dy]:
                return _total(dx, dy)
            case "sub", _, [dx, dy]:
                return _total(dx, -dy)
            case (("mul" | "fma"), [x, y, *_], [dx, dy, *addend]):
                return _total(_times(dx, y), _times(dy, x), *addend)
            case "div", [_, y], [dx, dy]:
                return _total(dx, _times(-dy, result)) / y
            case "fmod", [x, y], [dx, dy]:
                return _total(dx, _times(dy, (result - x) / y))
            case "select", [condition, _, _], [_, dx, dy]:
                return where(condition, dx, dy)
            case (("max" | "min"), [x, y], [dx, dy]):
                if op.operands[0] not in self._known:  # a tie goes to the constant, so that relu is flat at 0
                    x, y, dx, dy = y, x, dy, dx
                return where(x <= y if op.name == "max" else y <= x, dy, dx)
        return None
