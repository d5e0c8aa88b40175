"""Loops, branches and mutable variables."""

from tmajit.ir.core import Op
from tmajit.ir.ops.declaration import declare
from tmajit.ir.ops.kinds import (
    ANY,
    CONDITION,
    FLAG,
    INT,
    INTEGER,
    INTS,
    TILE,
    VARIABLE,
    expect,
    many,
    need,
    optional,
    same_types,
)

declare("yield", "ends a nested block", [many(ANY)])


@declare(
    "tiles",
    "runs block(*origins) for each tile of these extents; with `parts`, the first axis counts a split loop's parts",
    [many(INTEGER)],
    attrs={"steps": INTS, "parts": FLAG},
    blocks=1,
)
def _tiles(op: Op) -> None:
    (body,) = op.blocks
    for origin in body.args:
        expect(origin, INTEGER)
    need(len(op.operands) == len(op["steps"]) == len(body.args), "expected a step and an origin per extent")
    need(not body.yielded, "nothing is carried between tiles")


@declare(
    "for",
    "(start, stop, step, *initial) runs block(index, *carried), which yields the next carried values; "
    "the trips of a `parallel` one are tiles, an `entered` one makes at least one, the index of one that "
    "`may_pass_end` of int64 saturates, and `spare` counts the "
    "registers that its schedule leaves; one that `combines` makes no trip, and shows how a fold's parts are joined: "
    "its carried values are the left part, and the initial ones the right; in one that is `afresh`, nothing that "
    "follows from the thread's number is hoisted",
    [INTEGER, INTEGER, INTEGER, many(ANY)],
    [many(ANY)],
    attrs={
        "parallel": FLAG,
        "entered": FLAG,
        "may_pass_end": FLAG,
        "spare": optional(INT),
        "combines": FLAG,
        "afresh": FLAG,
    },
    blocks=1,
)
def _for(op: Op) -> None:
    (body,), step, initial = op.blocks, op.operands[2], op.operands[3:]
    need(step.constant is None or step.constant > 0, "the step must be positive")
    need(body.args, "the block takes an index")
    expect(body.args[0], INTEGER)
    same_types(body.args[1:], initial, "block arguments")
    same_types(body.yielded, initial, "a yield")
    same_types(op.results, initial, "results")


@declare(
    "while",
    "(condition, *initial) runs block(*carried), which yields the next condition and carried values",
    [CONDITION, many(ANY)],
    [many(ANY)],
    attrs={"afresh": FLAG},
    blocks=1,
)
def _while(op: Op) -> None:
    same_types(op.blocks[0].args, op.operands[1:], "block arguments")
    same_types(op.blocks[0].yielded, op.operands, "a yield")
    same_types(op.results, op.operands[1:], "results")


@declare("if", "runs one of two blocks, which yields the results", [CONDITION], [many(ANY)], blocks=2)
def check_branches(op: Op) -> None:
    for block in op.blocks:
        need(not block.args, "the block takes no arguments")
        same_types(block.yielded, op.results, "a yield")


declare("variable", "a mutable scalar of each thread, or a tile with a layout", [TILE], [VARIABLE], pinned=True)


@declare("get", "a variable's value", [VARIABLE], [TILE], pinned=True)
@declare("set", "replaces it", [VARIABLE, TILE], pinned=True)
def _variable_access(op: Op) -> None:
    value = op.result if op.results else op.operands[1]
    if made := op.operands[0].made_by("variable"):
        need(value.dtype is made.operands[0].dtype, "a variable keeps its dtype")
