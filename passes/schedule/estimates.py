"""What an op costs one warp."""

from typing import NamedTuple

from tmajit.ir.core import Op
from tmajit.ir.hardware import costs
from tmajit.ir.hardware.atoms import Atom
from tmajit.ir.layouts import VECTOR_BYTES
from tmajit.ir.ops import OPS
from tmajit.passes.layout.registers import elements, registers

_TRIPS = 4  # that a nested loop is taken to make
_MMA_BITS_PER_CYCLE = 64  # of mma.sync, for each lane: multiply-adds times the operands' width
_MOVE_CYCLES = 4  # for a warp to move a vector per thread


class Work(NamedTuple):
    """Cycles of one scheduler."""

    arithmetic: float = 0
    special: float = 0

    @property
    def cycles(self) -> float:
        return max(self.arithmetic, self.special)


def total(works: list[Work]) -> Work:
    return Work(sum(work.arithmetic for work in works), sum(work.special for work in works))


def work_of(op: Op) -> Work:
    if op.blocks:
        arms = [total([work_of(inner) for inner in block.ops]) for block in op.blocks]
        trips = _TRIPS if op.name in ("for", "while") else 1
        return Work(*(cycles * trips for cycles in min(arms)))  # the dearer side of a branch is mostly the rare one
    tiles = [value for value in (*op.results, *op.operands) if value.is_tile]
    declared = OPS[op.name]
    if declared.elementwise:
        ordinary, special = costs.instructions(op.name)
        count = registers(op.result) if op.name == "cast" and op.operands[0].dtype.is_float else elements(op.result)
        return Work(count * ordinary, count * special * costs.SPECIAL_FUNCTION_CYCLES)
    if op.functions:
        return _combining(op)
    if op.name in ("warp_sort", "warp_merge"):
        levels = op.results[0].shape[op["axis"]].bit_length()
        steps = levels * levels // 2 if op.name == "warp_sort" else levels
        return Work(sum(map(elements, op.results)) * steps * costs.SHUFFLE_CYCLES)
    if op.name == "partial_reduce":
        levels = sum(digit.axis == op["axis"] and not op.get("per_lane") for digit in op.operands[0].layout.lanes)
        return Work(elements(op.operands[0]) + elements(op.result) * levels * costs.SHUFFLE_CYCLES)
    if op.name == "shared_lookup":
        return Work(elements(op.result) * _MOVE_CYCLES)
    if op.name == "mma":
        return Work(elements(op.result) * op.operands[0].shape[1] * op.operands[0].dtype.bits / _MMA_BITS_PER_CYCLE)
    if op.name == "fma_dot":
        return Work(elements(op.result) * op.operands[0].shape[1])
    if tiles and (declared.reads or declared.writes) and op.name != "wgmma":
        return Work(
            max(map(registers, tiles)) * 4 / VECTOR_BYTES * _MOVE_CYCLES + costs.BARRIER_LATENCY * (op.name == "send")
        )
    return Work()


def _combining(op: Op) -> Work:
    tile, axis = op.operands[0], op["axis"]
    blocks = (
        elements(op.results[0]) if op.get("commutative") else elements(tile) / tile.layout.run(axis, tile.shape[axis])
    )
    shuffles = blocks * sum(digit.axis == axis for digit in tile.layout.lanes)
    each, calls = total([work_of(inner) for inner in op["combine"].ops]), elements(tile) + shuffles
    return Work(each.arithmetic * calls + shuffles * len(op.results) * costs.SHUFFLE_CYCLES, each.special * calls)


def latency_of(op: Op) -> int:
    """From an op to the use of its result, while the warp can go on."""
    return {"global": costs.GLOBAL_LATENCY, "shared": costs.SHARED_LATENCY}.get(OPS[op.name].reads, 0)


def dot_cycles(issue: Op, atom: Atom) -> int:
    """For all the warpgroups that share it."""
    right = issue.operands[1 if issue.name == "wgmma" else 2]
    rows = issue.get("rows") or issue.result.shape[0]
    return atom.cycles(rows, right.shape[1], right.shape[0], right.dtype)
