"""Ops that rename a tile's registers, and the plain reductions that stay within a warp."""

import math
from collections import defaultdict
from collections.abc import Sequence

from tmajit.backends.ptx.arithmetic import apply
from tmajit.backends.ptx.code import Reg, integer
from tmajit.backends.ptx.emitter import Emitter, Registers, emits, literal, storage
from tmajit.backends.ptx.shuffles import shuffle
from tmajit.ir.core import Op, Value
from tmajit.ir.dtypes import DType, float32, int32, uint32
from tmajit.ir.layouts import WARP, Index, Layout, with_axis


def registers_of(value: Value) -> list[Index]:
    return value.layout.registers(value.shape) if value.is_tile else [()]


@emits("const")
def const(e: Emitter, op: Op) -> Registers:
    return dict.fromkeys(registers_of(op.result), literal(op["value"], op.result.dtype))


@emits("undefined")
def undefined(e: Emitter, op: Op) -> Registers:
    return dict.fromkeys(registers_of(op.result), Reg(storage(op.result.dtype), "undef"))


@emits("arange")
def arange(e: Emitter, op: Op) -> Registers:
    first, type_ = e.thread_offset(op.result.layout, 0), storage(op.result.dtype)
    step = 0 if op.get("first") else 1
    return {at: e.code.resize(e.code.op("add", first, step * at[0]), type_) for at in registers_of(op.result)}


@emits("broadcast")
def broadcast(e: Emitter, op: Op) -> Registers:
    source, shape = e.registers(op.operands[0]), op.operands[0].shape
    return {
        at: source[tuple(offset if extent > 1 else 0 for offset, extent in zip(at, shape, strict=False))]
        for at in registers_of(op.result)
    }


@emits("reshape")
def reshape(e: Emitter, op: Op) -> Registers:
    def flat(index: Index, shape: Index) -> int:
        return sum(offset * math.prod(shape[axis + 1 :]) for axis, offset in enumerate(index))

    source = {flat(at, op.operands[0].shape): x for at, x in e.registers(op.operands[0]).items()}
    return {at: source[flat(at, op.result.shape)] for at in registers_of(op.result)}


@emits("transpose")
def transpose(e: Emitter, op: Op) -> Registers:
    moved = {tuple(at[axis] for axis in op["axes"]): x for at, x in e[op.operands[0]].items()}
    return {at: moved[at] for at in registers_of(op.result)}


@emits("slice")
def slice_(e: Emitter, op: Op) -> Registers:
    source = e[op.operands[0]]
    return {
        at: source[
            tuple(start + offset * step for start, offset, step in zip(op["start"], at, op["step"], strict=True))
        ]
        for at in registers_of(op.result)
    }


@emits("concat")
def concat(e: Emitter, op: Op) -> Registers:
    joined: Registers = {}
    axis, first = op["axis"], 0
    for part in op.operands:
        joined |= {with_axis(at, axis, at[axis] + first): x for at, x in e[part].items()}
        first += part.shape[axis]
    return {at: joined[at] for at in registers_of(op.result)}


@emits("pad")
def pad(e: Emitter, op: Op) -> Registers:
    (tile,) = op.operands
    source, zero = e[tile], literal(0, tile.dtype)
    grown = [axis for axis, extent in enumerate(tile.shape) if extent != op.result.shape[axis]]
    return {
        at: e.code.select(e.holds(tile.layout, tile.shape, at, grown), source[at], zero) if at in source else zero
        for at in registers_of(op.result)
    }


@emits("assemble")
def assemble(e: Emitter, op: Op) -> Registers:
    return dict(zip(registers_of(op.result), (e[operand] for operand in op.operands), strict=True))


@emits("disassemble")
def disassemble(e: Emitter, op: Op) -> list[Reg]:
    return [e[op.operands[0]][at] for at in registers_of(op.operands[0])]


def _identity(name: str, dtype: DType) -> Reg:
    lo, hi = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return literal({"add": -0.0, "min": hi, "max": lo}[name], dtype)


def _lines(e: Emitter, tile: Value, layout: Layout, axis: int, identity: Reg) -> dict[Index, dict[int, Reg]]:
    """Each line of registers along an axis, with the identity where a register holds nothing."""
    lines: dict[Index, dict[int, Reg]] = defaultdict(dict)
    for at, x in e[tile].items():
        lines[with_axis(at, axis, 0)][at[axis]] = e.code.select(e.holds(layout, tile.shape, at, [axis]), x, identity)
    return lines


def _from_partner(e: Emitter, x: Reg, bit: int) -> Reg:
    """The value in the lane whose number differs in this bit."""
    return shuffle(e, "bfly", x, 1 << bit)


def _combined(e: Emitter, name: str, dtype: DType, x: Reg, y: Reg) -> Reg:
    # Fusing a multiply into one lane's add and not its partner's would leave copies of a sum that disagree.
    return e.code.op("fadd", x, y) if name == "add" and dtype.is_float else apply(e.code, name, dtype, x, y)


def _tree(e: Emitter, name: str, dtype: DType, terms: list[Reg]) -> Reg:
    """It is more accurate than a chain, and has more to run at once."""
    while len(terms) > 1:
        pairs = [apply(e.code, name, dtype, x, y) for x, y in zip(terms[::2], terms[1::2], strict=False)]
        terms = pairs + terms[2 * len(pairs) :]
    return terms[0]


@emits("partial_reduce")
def partial_reduce(e: Emitter, op: Op) -> Registers:
    (tile,), name, axis = op.operands, op["op"], op["axis"]
    (layout, has_elements), identity, result = e.split_at_edge(tile, [axis]), _identity(name, tile.dtype), {}
    for at, line in _lines(e, tile, layout, axis, identity).items():
        result[at] = e.code.select(has_elements, _tree(e, name, tile.dtype, list(line.values())), identity)
    lanes = [bit for bit, digit in enumerate(tile.layout.lanes) if digit.axis == axis and not op.get("per_lane")]
    return _across_lanes(e, name, tile.dtype, result, lanes)


@emits("lane_sum")
def lane_sum(e: Emitter, op: Op) -> Registers:
    return _across_lanes(e, "add", op.result.dtype, e[op.operands[0]], op["lanes"])


def _across_lanes(e: Emitter, name: str, dtype: DType, parts: Registers, lanes: Sequence[int]) -> Registers:
    if dtype in (int32, uint32) and 2 ** len(lanes) == WARP:
        intrinsic = f"nvvm.redux.sync.{'u' * (dtype is uint32 and name != 'add')}{name}"
        return {at: e.code.call("i32", intrinsic, x, integer("i32", -1)) for at, x in parts.items()}
    for bit in lanes:
        parts = {at: _combined(e, name, dtype, x, _from_partner(e, x, bit)) for at, x in parts.items()}
    return parts


@emits("small_in_warp")
def small_in_warp(e: Emitter, op: Op) -> Reg:
    code = e.code
    largest = _tree(e, "max", float32, [apply(code, "abs", float32, x) for x in e[op.operands[0]].values()])
    return code.in_all_lanes(apply(code, "lt", float32, largest, literal(op["bound"], float32)))
