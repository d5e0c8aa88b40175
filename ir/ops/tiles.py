"""Making, rearranging, reducing and multiplying tiles."""

import math
from collections.abc import Sequence

from tmajit.ir import dtypes as dt
from tmajit.ir.core import Op, Value
from tmajit.ir.hardware.atoms import scaling_of
from tmajit.ir.layouts import Shape, with_axis
from tmajit.ir.ops.declaration import declare
from tmajit.ir.ops.kinds import (
    COUNT,
    FLAG,
    INT,
    INTEGERS,
    INTS,
    MATRIX,
    NOTHING,
    NUMBER,
    SCALAR,
    TILE,
    list_of,
    many,
    need,
    one_of,
    optional,
    same_types,
)

_REDUCTION = {"op": one_of("add", "min", "max"), "axis": COUNT}

SCALE_BLOCKS = (16, 32)  # elements along K that share a scale
SCALE_TYPES = (dt.float8_e8m0fnu, dt.float8_e4m3fn)
SCALED_TYPES = (dt.float4_e2m1fn, dt.float8_e4m3fn, dt.float8_e5m2, dt.bfloat16)  # of a scaled dot's operands


@declare("const", "a scalar, or a tile full of the value", [], [TILE], attrs={"value": NUMBER})
def _const(op: Op) -> None:
    if not op.result.dtype.is_float:
        (least, most), value = op.result.dtype.limits, op["value"]
        need(isinstance(value, int) and least <= value <= most, "the dtype must be able to hold the value")


declare("undefined", "a tile whose registers hold anything", [], [TILE])


@declare(
    "arange",
    "a tile that counts from 0; with `first`, each of a thread's registers has the number of its first",
    [],
    [INTEGERS],
    attrs={"first": FLAG},
)
def _arange(op: Op) -> None:
    need(len(op.result.shape) == 1, "expected a 1-D integer tile")


def _moved(op: Op) -> tuple[Shape, Shape]:
    """The shapes before and after an op that keeps its operand's dtype."""
    need(op.operands[0].dtype is op.result.dtype, "the result must have the operand's dtype")
    return op.operands[0].shape, op.result.shape


@declare("broadcast", "x, repeated along its axes of extent 1", [TILE], [TILE])
def _broadcast(op: Op) -> None:
    old, new = _moved(op)
    fits = len(old) == len(new) and all(before in (1, after) for before, after in zip(old, new, strict=True))
    need(not old or fits, "the operand is a scalar, or has the result's rank and extents equal or 1")


@declare("reshape", "the same elements in row-major order", [TILE], [TILE])
def _reshape(op: Op) -> None:
    old, new = _moved(op)
    need(math.prod(old) == math.prod(new), "a reshape keeps the number of elements")


@declare("transpose", "a tile whose axis i is axis axes[i] of x", [TILE], [TILE], attrs={"axes": INTS})
def _transpose(op: Op) -> None:
    old, new = _moved(op)
    need(sorted(op["axes"]) == list(range(len(old))), "axes must be a permutation")
    need(new == tuple(old[axis] for axis in op["axes"]), "the result must have the permuted shape")


def check_inside(whole: Sequence[int], part: Sequence[int], start: Sequence[int], step: Sequence[int]) -> None:
    need(len(whole) == len(part) == len(start) == len(step), "a slice has one start, step and extent per axis")
    for size, extent, first, stride in zip(whole, part, start, step, strict=True):
        need(0 <= first < size and 0 <= first + (extent - 1) * stride < size, "the slice must lie inside its source")


@declare("slice", "part of x; steps may be negative", [TILE], [TILE], attrs={"start": INTS, "step": INTS})
def _slice(op: Op) -> None:
    check_inside(*_moved(op), op["start"], op["step"])


@declare("concat", "the parts, end to end", [TILE, many(TILE)], [TILE], attrs={"axis": COUNT})
def _concat(op: Op) -> None:
    result, axis = op.result, op["axis"]
    need(axis < len(result.shape), "the axis must be one of the result's")
    for part in op.operands:
        widened = (*part.shape[:axis], result.shape[axis], *part.shape[axis + 1 :])
        need(widened == result.shape == widened[: len(part.shape)], "parts may differ only along the axis")
        need(part.dtype is result.dtype, "parts must have the result's dtype")
    need(sum(part.shape[axis] for part in op.operands) == result.shape[axis], "the parts must fill the result")


@declare("pad", "a larger tile of the same rank, with zeros after x", [TILE], [TILE])
def _pad(op: Op) -> None:
    old, new = _moved(op)
    need(len(old) == len(new) and all(map(int.__le__, old, new)), "padding cannot shrink a tile")


def _check_packing(words: Value, nibbles: Value, axis: int) -> None:
    need(words.dtype.kind == "uint" and words.dtype.bits >= 8, "the words must be unsigned integers")
    need(nibbles.dtype in dt.NIBBLES and axis < len(words.shape), "expected a 4-bit type, and an axis of the words")
    extent = words.shape[axis] * words.dtype.bits // nibbles.dtype.bits
    need(nibbles.shape == with_axis(words.shape, axis, extent), "both tiles must hold the same bits")


@declare("unpack", "each word's nibbles, the lowest first, along that axis", [TILE], [TILE], attrs={"axis": COUNT})
def _unpack(op: Op) -> None:
    _check_packing(op.operands[0], op.result, op["axis"])


@declare("pack", "the reverse of unpack, into bytes", [TILE], [TILE], attrs={"axis": COUNT})
def _pack(op: Op) -> None:
    need(op.result.dtype is dt.uint8, "the result must be uint8")
    _check_packing(op.result, op.operands[0], op["axis"])


def _along_axis(op: Op) -> tuple[Shape, Shape]:
    need(op["axis"] < len(op.operands[0].shape), "the axis must be one of the operand's")
    need(op.result.dtype.bits >= 32, "reductions and scans work on 32 or 64 bits")
    return _moved(op)


@declare("reduce", "x with that axis of extent 1", [TILE], [TILE], attrs=_REDUCTION)
def _reduce(op: Op) -> None:
    (old, new), axis = _along_axis(op), op["axis"]
    need(new == (*old[:axis], 1, *old[axis + 1 :]), "the result keeps the axis, with extent 1")


@declare(
    "partial_reduce",
    "x reduced within each warp: one element per warp; with `per_lane`, each lane holds its own part of it",
    [TILE],
    [TILE],
    attrs=_REDUCTION | {"per_lane": FLAG},
)
def _partial_reduce(op: Op) -> None:
    (old, new), axis = _along_axis(op), op["axis"]
    need(new[:axis] + new[axis + 1 :] == old[:axis] + old[axis + 1 :], "the other axes must stay as they are")


@declare(
    "lane_sum",
    "adds up the parts that lanes hold, across these bits of a lane's number",
    [TILE],
    [TILE],
    attrs={"lanes": list_of(COUNT)},
)
def _lane_sum(op: Op) -> None:
    need(op.result.type == op.operands[0].type, "the type must stay as it is")


@declare("scan", "the running sums along that axis", [TILE], [TILE], attrs={"axis": COUNT})
def _scan(op: Op) -> None:
    old, new = _along_axis(op)
    need(new == old, "a scan keeps the shape")


@declare("bincount", "how many elements of x equal each position", [INTEGERS], [INTEGERS])
def _bincount(op: Op) -> None:
    need(len(_moved(op)[1]) == 1 and op.result.dtype is dt.int32, "bincount makes a 1-D int32 tile of an int32 one")


@declare("lookup", "table[indices]; an index outside the table gives its last element", [TILE, INTEGERS], [TILE])
def check_lookup(op: Op) -> None:
    indices = op.operands[1]
    table, result = _moved(op)
    need(len(table) == 1, "the table must be 1-D")
    need(indices.is_tile and indices.dtype is dt.int32, "the indices must be an int32 tile")
    need(result == indices.shape, "the result must have the indices' shape")


@declare(
    "dot",
    "acc + a @ b, or acc - a @ b if it `subtracts`; once it has a shape for the `tensor_cores`, `split` is the "
    "accumulator's, `staged` keeps a computed `a` out of registers, and `by_warps` asks for an `mma`; "
    "`scaled` names the operands whose scales follow, as [M, K / block] and [N, K / block]; `block_scaled` asks for "
    "that MMA, and names the types that it takes the bytes of a, of b and of the scales for",
    [MATRIX, MATRIX, MATRIX, many(MATRIX)],
    [MATRIX],
    attrs={
        "precision": optional(one_of("tf32")),
        "tensor_cores": FLAG,
        "split": optional(INTS),
        "staged": FLAG,
        "by_warps": FLAG,
        "rare": FLAG,  # it runs only where a quicker form of it fails
        "apart": FLAG,  # a sum that it is added to must be rounded, so it may not accumulate there
        "subtracts": FLAG,
        "trimmed": optional(one_of(0, 1)),  # along this axis, no more of the result is used than the kernel's `height`
        "scaled": optional(one_of("a", "b", "ab")),
        "block_scaled": optional(list_of(one_of(*dt.BY_NAME))),
    },
)
def check_dot(op: Op) -> None:
    a, b, acc = op.operands[:3]
    fits = len(a.shape) == len(b.shape) == 2 and a.shape[1] == b.shape[0] and acc.shape == (a.shape[0], b.shape[1])
    need(fits, "expected shapes (M, K), (K, N) and (M, N)")
    if op.name == "dot":
        need(len(op.operands) == 3 + len(op.get("scaled", "")), "expected a tile of scales for each `scaled` operand")
    if op.get("block_scaled"):
        _check_block_scaled(op)
    elif op.get("scaled"):
        _check_scales(op)
    else:
        need(a.dtype is b.dtype or a.dtype.bits == b.dtype.bits == 8, "operands must have one dtype")
        need(a.dtype not in dt.CODES and b.dtype not in dt.CODES, "operands of these types need scales, or a cast")
    same_types(op.results, [acc], "a result")


def scales_of(dot: Op) -> tuple[Value | None, Value | None]:
    """Those of its left and of its right operand."""
    given = dict(zip(dot.get("scaled", ""), dot.operands[3:], strict=True))
    return given.get("a"), given.get("b")


def block_scaled_types(dot: Op) -> list[dt.DType]:
    """Those that the MMA takes the bytes of a, of b and of the scales for."""
    return [dt.dtype_named(name) for name in dot["block_scaled"]]


def swapped_attrs(dot: Op) -> dict[str, object]:
    """The attributes that change when a dot's operands trade places."""
    attrs: dict[str, object] = {"trimmed": 1 - dot["trimmed"]} if "trimmed" in dot.attrs else {}
    if dot.get("block_scaled"):
        a, b, scales = dot["block_scaled"]
        attrs["block_scaled"] = (b, a, scales)
    return attrs


def _check_block_scaled(op: Op) -> None:
    a, b, acc, *scales = op.operands
    need(len(op["block_scaled"]) == 3 and scaling_of(*block_scaled_types(op)), "no block-scaled MMA has these types")
    need(len(scales) == 2 and acc.dtype is dt.float32, "expected scales for both operands, and a sum in float32")
    need(all(each.dtype.bits == 8 for each in (a, b, *scales)), "operands and scales must be bytes")


def _check_scales(op: Op) -> None:
    a, b, acc = op.operands[:3]
    need(a.dtype in SCALED_TYPES and b.dtype in SCALED_TYPES, "a scaled dot takes floats of 4 or 8 bits, or bfloat16")
    need(acc.dtype is dt.float32, "a scaled dot sums in float32")
    for operand, scales, lines in zip((a, b), scales_of(op), acc.shape, strict=True):
        if scales:
            need(operand.dtype.bits <= 8, "an operand with scales has 4 or 8 bits")
            need(scales.dtype in SCALE_TYPES, "scales are float8_e8m0fnu or float8_e4m3fn")
            fits = scales.shape[0] == lines and any(scales.shape[1] * block == a.shape[1] for block in SCALE_BLOCKS)
            need(fits, "expected a scale for each 16 or 32 elements along K")


@declare(
    "assemble",
    "a tile of each thread's registers, in the order of its layout; `chunk` marks one that replaces part of another",
    [many(SCALAR)],
    [TILE],
    attrs={"chunk": FLAG},
)
def _assemble(op: Op) -> None:
    need(op.result.has_layout, "the result must have a layout")
    need(len(op.operands) == op.result.layout.register_count(op.result.shape), "expected one scalar per register")


declare(
    "disassemble",
    "each thread's registers in the layout with these digits",
    [TILE],
    [many(SCALAR)],
    attrs={"digits": list_of(list_of(INT | NOTHING))},
)
