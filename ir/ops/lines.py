"""Ops on each line of a tile along one axis: reductions and scans with a combiner, and sorts.

A combiner is a function of scalars, `combine(*left, *right, *captured)`, that is associative. The op's operands are
one tile for each result, and then the captured scalars.
"""

from tmajit.ir import dtypes as dt
from tmajit.ir.core import Block, Op, Value
from tmajit.ir.layouts import Shape
from tmajit.ir.ops.declaration import OPS, Declaration, declare
from tmajit.ir.ops.kinds import COUNT, FLAG, INTEGERS, TILE, Kind, many, need, same_types
from tmajit.ir.types import Tile, scalar

_FUNCTION: Kind[object] = Kind("a function", lambda value: isinstance(value, Block))


def tiles_of(op: Op) -> list[Value]:
    return [operand for operand in op.operands if operand.is_tile]


def captured_by(op: Op) -> list[Value]:
    return [operand for operand in op.operands if not operand.is_tile]


def _check_lines(op: Op) -> tuple[Shape, Shape]:
    """The shape of the first operands, one for each result, and that of the results."""
    tiles, axis = op.operands[: len(op.results)], op["axis"]
    need([x.dtype for x in tiles] == [x.dtype for x in op.results], "expected one tile for each result, of its dtype")
    for values in (tiles, op.results):
        forms = {(x.shape, x.type.layout) for x in values if isinstance(x.type, Tile)}
        need(len(forms) == 1, "the tiles must have one shape and layout")
    old, new = tiles[0].shape, op.results[0].shape
    need(axis < len(old) == len(new), "the axis must be one of the operands'")
    need(new[:axis] + new[axis + 1 :] == old[:axis] + old[axis + 1 :], "the other axes must stay as they are")
    return old, new


def _check_combiner(op: Op) -> None:
    function, state = op["combine"], [Value(scalar(result.dtype)) for result in op.results]
    _check_lines(op)
    same_types(function.args, [*state, *state, *captured_by(op)], "the combiner's arguments")
    same_types(function.yielded, state, "a yield")
    for inner in function.walk():
        is_arithmetic = OPS[inner.name].elementwise or inner.name in ("const", "yield")
        need(is_arithmetic and not any(x.is_tile for x in inner.results), "a combiner holds only scalar arithmetic")
    allowed = (1, 2) if op.name == "partial_scan_with" else (1,)
    need(len(tiles_of(op)) / len(state) in allowed, "only scalars may follow the tiles")


def _combining(name: str, meaning: str, flag: str) -> Declaration:
    attrs = {"axis": COUNT, "combine": _FUNCTION, flag: FLAG}
    declaration = declare(name, meaning, [TILE, many(TILE)], [TILE, many(TILE)], attrs=attrs)
    declaration(_check_combiner)
    return declaration


@_combining("reduce_with", "each line, combined in order unless the combiner is `commutative`", "commutative")
def _reduce_with(op: Op) -> None:
    need(op.results[0].shape[op["axis"]] == 1, "the results keep the axis, with extent 1")


_combining(
    "partial_reduce_with",
    "one element for each piece that a warp holds; if `commutative`, for each warp",
    "commutative",
)
_combining("scan_totals", "one element for each piece that a warp holds, by the steps of a scan", "reverse")


@_combining("scan_with", "each element combined with all before it, or in `reverse` with all after it", "reverse")
@_combining(
    "partial_scan_with", "scan_with, given after the tiles their `scan_totals` if there are several pieces", "reverse"
)
def _scan_with(op: Op) -> None:
    need(op.results[0].shape == op.operands[0].shape, "a scan keeps the shape")


def _sorting(name: str, meaning: str, **attrs: Kind[object]) -> Declaration:
    words = [INTEGERS, many(INTEGERS)]
    declaration = declare(name, meaning, words, words, attrs={"axis": COUNT, **attrs})
    declaration(_check_words)
    return declaration


def _check_words(op: Op) -> None:
    _check_lines(op)
    need(all(word.dtype in (dt.uint32, dt.uint64) for word in op.operands), "keys are words of uint32 or uint64")


@_sorting("sort", "keys of one or more words, the most significant first, from the greatest key to the least")
def _sort(op: Op) -> None:
    same_types(op.results, op.operands, "results")


@_sorting("warp_sort", "each warp's keys and enough zeros, sorted into the piece that it holds of the results")
def _warp_sort(op: Op) -> None:
    need(len(op.operands) == len(op.results), "expected a result for each word")


@_sorting(
    "warp_merge",
    "(*keys, *partners) is a step of a bitonic merge, between warps `stride` apart. If `mirrored`, the partners' "
    "registers count backwards. The step between neighbouring pieces goes on to sort each piece",
    stride=COUNT,
    mirrored=FLAG,
)
def _warp_merge(op: Op) -> None:
    same_types(op.operands, op.results * 2, "operands")
