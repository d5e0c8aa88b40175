"""A loop whose state has a combiner, so that the compiler may cut it into parts."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from tmajit.ir.core import Block, Value
from tmajit.ir.dtypes import int64
from tmajit.ir.errors import CompileError
from tmajit.ir.types import scalar
from tmajit.language.core.context import is_tracing, tracer, unobserved
from tmajit.language.core.operands import as_operand, convert, shape_of
from tmajit.language.core.promotion import as_number
from tmajit.language.core.tile import Index, Scalar, Tile, describe
from tmajit.tracing.functions import function

_State = TypeVar("_State")


def fold(
    body: Callable[[Scalar, _State], _State],
    init: _State,
    start: Index,
    stop: Index,
    step: Index = 1,
    *,
    combine: Callable[[_State, _State], _State],
) -> _State:
    """`state = body(i, state)` for each `i` in `range(start, stop, step)`, from `init`.

    `combine(left, right)` gives the state of two ranges in a row from their own, and has `init` as its identity. The
    compiler may then run parts of the range on different blocks.
    """
    for name, given in (("body", body), ("combine", combine)):
        if not callable(given):
            raise CompileError(f"tj.fold's `{name}` must be a function, got {describe(given)}", fix="pass one")
    if not is_tracing():
        return cast(_State, _loop(body, init, start, stop, step))
    b = tracer()
    first = len(b.block.ops)
    state = _loop(body, init, start, stop, step)
    carried = {result for op in b.block.ops[first:] if op.name == "for" for result in op.results}
    tiles = [leaf for leaf in _leaves(state) if isinstance(leaf, Tile) and leaf.value in carried]
    with b.inside(Block([Value(scalar(int64)), *(Value(tile.value.type) for tile in tiles)])) as block:
        left = [Tile(argument, tile.weak) for argument, tile in zip(block.args[1:], tiles, strict=True)]
        right = [Tile(tile.value, tile.weak) for tile in tiles]
        joined = combine(_replaced(state, tiles, left), _replaced(state, tiles, right))
        b.op("yield", _values_like(state, tiles, joined))
    initial = [tile.value for tile in tiles]
    results = b.op("for", [0, 0, 1, *initial], [value.type for value in initial], [block], combines=True).results
    whole = [
        Tile(value, old.weak, wide=old.wide, intent=old.intent, padding=old.padding)
        for value, old in zip(results, tiles, strict=True)
    ]
    return cast(_State, _replaced(state, tiles, whole))


@function
def _loop(body: Callable[[Any, Any], Any], state: Any, start: Any, stop: Any, step: Any) -> Any:
    for index in range(start, stop, step):
        state = body(index, state)
    return state


def _leaves(state: object) -> Iterator[object]:
    if isinstance(state, tuple | list):
        for part in state:
            yield from _leaves(part)
    else:
        yield state


@unobserved
def _replaced(state: Any, old: list[Tile], new: list[Tile]) -> Any:
    if not isinstance(state, tuple | list):
        return next((other for tile, other in zip(old, new, strict=True) if tile is state), state)
    parts = [_replaced(part, old, new) for part in state]
    return state._make(parts) if hasattr(state, "_make") else type(state)(parts)


@unobserved
def _values_like(state: object, tiles: list[Tile], joined: object) -> list[Value]:
    """What the combiner gave for each of the tiles, in that tile's type."""
    wanted, given = list(_leaves(state)), list(_leaves(joined))
    if len(wanted) != len(given):
        raise CompileError(
            f"tj.fold's state has {len(wanted)} parts, but `combine` returns {len(given)}",
            fix="return a state like the two that it takes",
        )
    values = []
    for tile in tiles:
        result = next(other for leaf, other in zip(wanted, given, strict=True) if leaf is tile)
        is_operand = isinstance(result, Tile) or as_number(result) is not None
        if not is_operand or shape_of(as_operand(result)) not in ((), tile.shape):
            raise CompileError(
                f"tj.fold's `combine` returns {describe(result)} where the state has {describe(tile)}",
                fix="return a state like the two that it takes",
            )
        values.append(convert(as_operand(result), tile.dtype, tile.shape))
    return values
