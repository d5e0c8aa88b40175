"""Calls the user's combiner, and turns what it emits into a function of the IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tmajit.backends.reference.combining import Combine
from tmajit.ir.builder import Builder
from tmajit.ir.core import Block, Op, Value
from tmajit.ir.errors import CompileError
from tmajit.ir.ops import OPS
from tmajit.ir.types import scalar
from tmajit.language.core.context import builder, unobserved
from tmajit.language.core.operands import as_operand, convert, kind_of, shape_of, tile_type
from tmajit.language.core.promotion import Kind, promote
from tmajit.language.core.tile import Tile, describe

# A combiner is traced on tiles, as the reference calls it, so that both refuse an `if` on its arguments.
_TRACED_SHAPE = (2,)
_SYMMETRIC = ("add", "mul", "min", "max", "and", "or", "xor", "eq", "ne")
_ELEMENTWISE_FIX = "use operators, tj.where and the math functions in it, and do the rest before the call"


@dataclass(frozen=True)
class Combiner:
    """`function` takes and gives tuples of tiles of these kinds or, if it `is_bare`, one tile."""

    function: Callable[[Any, Any], object]
    kinds: Sequence[Kind]
    is_bare: bool

    def __call__(self, left: list[Value], right: list[Value]) -> list[Value]:
        return self._checked(self.function(self._state(left), self._state(right)), left[0].shape)

    def _state(self, values: list[Value]) -> Tile | tuple[Tile, ...]:
        tiles = tuple(Tile(value, kind.weak) for value, kind in zip(values, self.kinds, strict=True))
        return tiles[0] if self.is_bare else tiles

    @unobserved
    def _checked(self, returned: object, shape: tuple[int, ...]) -> list[Value]:
        items = [returned] if self.is_bare else list(returned) if isinstance(returned, tuple | list) else []
        if len(items) != len(self.kinds) or any(item is None or isinstance(item, tuple | list) for item in items):
            wanted = "one tile" if self.is_bare else f"a tuple of {len(self.kinds)} tiles"
            raise CompileError(
                f"the combiner must return {wanted}, got {describe(returned)}",
                fix="return what each of its two arguments is",
            )
        values = []
        for item, kind in zip(map(as_operand, items), self.kinds, strict=True):
            if shape_of(item) not in (shape, ()):
                raise CompileError("a combiner works element by element, and keeps the shape", fix=_ELEMENTWISE_FIX)
            own = kind_of(item)
            if (promote(own, kind) if own.weak else own).dtype is not kind.dtype:
                raise CompileError(
                    f"the combiner takes {kind.dtype} and returns {own.dtype} for it",
                    fix=f"cast the tile with .astype(tj.{own.dtype}) before the call, or the result in the combiner",
                )
            values.append(convert(item, kind.dtype, shape))
        return values


def traced(combine: Combine, tiles: Sequence[Value]) -> tuple[Block, list[Value]]:
    """The function, and the scalars from outside that are its last arguments."""
    block = Block([Value(tile_type(_TRACED_SHAPE, tile.dtype)) for tile in (*tiles, *tiles)])
    with builder().inside(block):
        results = combine(block.args[: len(tiles)], block.args[len(tiles) :])
    return _closed(block, results)


def _needed(block: Block, results: list[Value]) -> list[Op]:
    used, ops = set(results), []
    for op in reversed(block.ops):
        has_effect = not all(OPS[inner.name].removable for inner in op.walk())
        if has_effect or used.intersection(op.results):
            used.update(op.operands)
            ops.append(op)
    return ops[::-1]


@unobserved
def _closed(block: Block, results: list[Value]) -> tuple[Block, list[Value]]:
    function = Block([Value(scalar(arg.dtype)) for arg in block.args])
    b, scalars = Builder(function, builder().loc), dict(zip(block.args, function.args, strict=True))
    captured: list[Value] = []

    def own(value: Value) -> Value:
        if value in scalars:
            return scalars[value]
        if value.is_tile:
            raise CompileError(
                "a combiner may use scalars from outside, but no tile",
                fix="put the tile into the tuple that is combined",
                loc=b.loc,
            )
        captured.append(value)
        function.args.append(scalars.setdefault(value, Value(value.type)))
        return scalars[value]

    for op in _needed(block, results):
        b.loc = op.loc
        if op.name == "assume" or (op.name == "broadcast" and not op.operands[0].is_tile):
            scalars[op.result] = own(op.operands[0])
        elif op.name == "const" or OPS[op.name].elementwise:
            operands = [own(operand) for operand in op.operands]
            scalars[op.result] = b.value(op.name, operands, scalar(op.result.dtype), **op.attrs)
        else:
            raise CompileError(
                "a combiner works element by element: it cannot rearrange or reduce tiles, touch memory, loop or print",
                fix=_ELEMENTWISE_FIX,
                loc=op.loc,
            )
    b.op("yield", [own(result) for result in results])
    return function, captured


@unobserved
def is_symmetric(function: Block) -> bool:
    """Whether swapping left and right gives the same expressions, but for the order of commutative ops' operands."""
    count = len(function.yielded)
    numbers: dict[object, int] = {}

    def numbered(args: list[Value]) -> list[int]:
        known = {arg: -1 - position for position, arg in enumerate(args)}
        for op in function.ops[:-1]:
            operands = [known[operand] for operand in op.operands]
            key = op.name, op.result.type, repr(op.attrs), *(sorted(operands) if op.name in _SYMMETRIC else operands)
            known[op.result] = numbers.setdefault(key, len(numbers))
        return [known[value] for value in function.yielded]

    left, right, captured = function.args[:count], function.args[count : 2 * count], function.args[2 * count :]
    return numbered(function.args) == numbered(right + left + captured)
