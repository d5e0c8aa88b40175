"""The state of emission, and the table of each op's rule."""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tmajit.backends.ptx.code import TRUE, Code, Reg, integer
from tmajit.ir import dtypes as dt
from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.errors import Location
from tmajit.ir.hardware.targets import Target
from tmajit.ir.layouts import LANE_BITS, WARP, Digit, Index, Layout, Shape, with_axis

Registers = dict[Index, Reg]  # a tile, by register offset; a scalar has the one key ()
State = tuple[Reg, ...]  # the elements at one place of several tiles
Rule = Callable[["Emitter", Op], Any]
RULES: dict[str, Rule] = {}
MMA_TYPES = {dt.float32: "tf32", dt.int8: "s8", dt.int32: "s32"}  # where an MMA does not use the short name

# The values of createpolicy for each eviction priority, with a fraction of 1, from Hopper on.
_POLICIES = {"normal": 0x1000000000000000, "first": 0x12F0000000000000, "last": 0x14F0000000000000}


def emits(*names: str) -> Callable[[Rule], Rule]:
    """A rule returns its op's result, or a list if the op can have several. A scalar may be a bare `Reg`."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def storage(dtype: dt.DType) -> str:
    """Floats narrower than 32 bits are kept as their bits, and a nibble takes a byte."""
    return {dt.bool_: "i1", dt.float32: "float", dt.float64: "double"}.get(dtype, f"i{8 * dtype.itemsize}")


def bits_of(number: float, dtype: dt.DType) -> int:
    with np.errstate(over="ignore"):
        return int(np.array(number, dtype.dtype).view(f"u{dtype.itemsize}"))


def literal(number: float, dtype: dt.DType) -> Reg:
    type_ = storage(dtype)
    if type_[0] == "i":
        return integer(type_, bits_of(number, dtype) if dtype.is_float or dtype in dt.NIBBLES else int(number))
    with np.errstate(over="ignore"):
        return Reg(type_, "0x" + struct.pack(">d", float(dtype.dtype.type(number))).hex())


def cache_policy(e: "Emitter", op: Op) -> tuple[str, list[Reg]]:
    """An instruction's qualifier and last operand for the op's `evict`."""
    if op.get("streams"):
        first, normal = (integer("i64", _POLICIES[name]) for name in ("first", "normal"))
        return ".L2::cache_hint", [e.code.select(e[op.operands[-1]], first, normal)]
    if not op.get("evict"):
        return "", []
    if e.target.has_tma:
        return ".L2::cache_hint", [integer("i64", _POLICIES[op["evict"]])]
    text = f"createpolicy.fractional.L2::evict_{op['evict']}.b64 $0, 1.0;"
    return ".L2::cache_hint", e.code.asm(text, outputs=["i64"], pure=True)


def placeholders(first: int, count: int) -> str:
    return ", ".join(f"${position}" for position in range(first, first + count))


class Field(NamedTuple):
    """Where in a word some bits lie."""

    word: Reg
    offset: int


@dataclass
class Role:
    """The threads that run the code being emitted."""

    thread: Reg
    warp: Reg
    threads: int
    barrier: Reg
    elected: bool = False
    turn: Reg | None = None  # this warpgroup's number within the role


class Emitter:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel = kernel
        self.target = target
        self.code = code = Code()
        self.values: dict[Value, Any] = {}
        self.locations: dict[Location, int] = {}
        self.packed: dict[tuple[Reg, ...], Reg] = {}
        self.loop: Op | None = None  # the innermost around the code being emitted
        self.fields: dict[Reg, Field] = {}  # the bytes and nibbles that were cut from words
        thread = code.call("i32", "nvvm.read.ptx.sreg.tid.x")
        # The shuffle tells ptxas that the warp's number is uniform, which keeps descriptors in uniform registers.
        shuffle = f"i32 -1, {code.op('lshr', thread, LANE_BITS)}, i32 0, i32 31"
        warp = code.effect("i32", f"call i32 @llvm.nvvm.shfl.sync.idx.i32({shuffle})")
        self.lane = code.op("and", thread, WARP - 1)
        self.shared_base = code.pure("i32", "ptrtoint ptr addrspace(3) @shared_memory to i32")
        self.role = Role(thread, warp, kernel.attrs["warps"] * WARP, barrier=integer("i32", 0))

    def __getitem__(self, value: Value) -> Any:
        return self.values[value]

    def define(self, value: Value, emitted: Any) -> None:
        self.values[value] = emitted[()] if isinstance(emitted, dict) and not value.is_tile else emitted

    def registers(self, value: Value) -> Registers:
        return self[value] if value.is_tile else {(): self[value]}

    def index(self, value: Value, type_: str = "i32") -> Reg:
        return self.code.resize(self[value], type_, value.dtype.kind == "int")

    @contextmanager
    def afresh(self, wanted: bool = True) -> Iterator[None]:
        """What follows from the thread's number is computed here. LLVM would hoist it out of all loops."""
        lane, role = self.lane, self.role
        if wanted:
            copies = (self.code.asm("mov.b32 $0, $1;", [x], ["i32"])[0] for x in (lane, role.warp))
            self.lane, self.role = self.code.op("and", next(copies), WARP - 1), replace(role, warp=next(copies))
        yield
        self.lane, self.role = lane, role

    def digit_sum(self, layout: Layout, weight: Callable[[Digit], int]) -> Reg:
        """The sum over this thread's digits of their values times their weights."""
        code, total = self.code, integer("i32", 0)
        for number, digits in ((self.lane, layout.lanes), (self.role.warp, layout.warps)):
            fields: list[tuple[int, int, int]] = []  # place, size, weight; neighbours that count on are merged
            place = 1
            for digit in digits:
                if fields and fields[-1][1] * fields[-1][2] == weight(digit):
                    fields[-1] = fields[-1][0], fields[-1][1] * digit.size, fields[-1][2]
                else:
                    fields.append((place, digit.size, weight(digit)))
                place *= digit.size
            for place, size, factor in fields:
                if factor:
                    value = code.op("urem", code.op("udiv", number, place), size)
                    total = code.op("add", total, code.op("mul", value, factor))
        return total

    def thread_offset(self, layout: Layout, axis: int) -> Reg:
        return self.digit_sum(layout, lambda digit: digit.stride if digit.axis == axis else 0)

    def holds(self, layout: Layout, shape: Shape, register: Index, axes: Sequence[int] | None = None) -> Reg:
        """Whether this register of this thread holds an element of the tile."""
        conditions = [
            self.code.op("icmp ult", self.thread_offset(layout, axis), shape[axis] - register[axis])
            for axis in (range(len(shape)) if axes is None else axes)
            if register[axis] + layout.reach(axis) >= shape[axis]
        ]
        return self.code.all(*conditions)

    def split_at_edge(self, tile: Value, axes: Sequence[int] | None = None) -> tuple[Layout, Reg]:
        """The layout without the digits that lead past the tile's edge, and whether those are 0 in this thread."""
        inside, outside = tile.layout.split_at_edge(tile.shape)
        return inside, self.holds(outside, tile.shape, (0,) * len(tile.shape), axes)

    def is_first_copy(self, tile: Value) -> Reg:
        """True in one of the threads that hold the same elements."""
        if not tile.is_tile:
            return TRUE if self.role.elected else self.code.op("icmp eq", self.role.thread, 0)
        if all(digit.axis is not None for digit in tile.layout.digits):
            return TRUE
        return self.code.op("icmp eq", self.digit_sum(tile.layout, lambda digit: digit.axis is None), 0)

    def rejoin(self) -> None:
        """Ends a loop in which lanes part ways: the aligned instructions that follow need a whole warp.

        The mask is constant. One from `activemask` may be part of a warp, and an H100 has deadlocked on such parts.
        """
        if not self.role.elected:
            self.code.asm("bar.warp.sync 0xffffffff;")

    def as_bits(self, element: Reg) -> Reg:
        if element.type == "i1":
            return self.code.resize(element, "i8")
        return self.code.convert("bitcast", element, {"float": "i32", "double": "i64"}.get(element.type, element.type))

    def from_bits(self, bits: Reg, dtype: dt.DType) -> Reg:
        if dtype is dt.bool_:
            return self.code.op("icmp ne", bits, 0)
        return self.code.convert("bitcast", bits, storage(dtype))

    def pack(self, elements: Sequence[Reg]) -> list[Reg]:
        """Neighbours in memory as the registers of one access: 32- or 64-bit words, or a single 16-bit one."""
        code, parts = self.code, [self.as_bits(element) for element in elements]
        bits = int(parts[0].type[1:])
        if bits >= 32:
            return parts
        word_type = "i32" if bits * len(parts) >= 32 else "i16"
        words = []
        for first in range(0, len(parts), 32 // bits):
            group = tuple(parts[first : first + 32 // bits])
            word = self.packed.get(group)
            if word is None:
                word = integer(word_type, 0)
                for position, part in enumerate(group):
                    word = code.op("or", word, code.op("shl", code.resize(part, word_type, False), position * bits))
            words.append(word)
        return words

    def unpack(self, words: Sequence[Reg], dtype: dt.DType, count: int) -> list[Reg]:
        code, bits, elements = self.code, 8 * dtype.itemsize, []
        for word in words:
            shifts = range(0, min(int(word.type[1:]), count * bits), bits)
            parts = tuple(code.resize(code.op("lshr", word, shift), f"i{bits}") for shift in shifts)
            if len(parts) > 1:
                self.packed[parts] = word
            if bits == 8:
                self.fields.update((part, Field(word, shift)) for part, shift in zip(parts, shifts, strict=True))
            elements += [self.from_bits(part, dtype) for part in parts]
        return elements

    def field_of(self, element: Reg) -> Field:
        return self.fields.get(element) or Field(element, 0)


def lines_of(e: Emitter, tiles: Sequence[Value], axis: int) -> dict[Index, dict[int, State]]:
    """The registers of tiles that lie alike, line by line, and within a line by their offset along the axis."""
    lines: dict[Index, dict[int, State]] = {}
    for at in tiles[0].layout.registers(tiles[0].shape):
        lines.setdefault(with_axis(at, axis, 0), {})[at[axis]] = tuple(e[tile][at] for tile in tiles)
    return lines


def tiles_from(lines: dict[Index, dict[int, State]], tiles: Sequence[Value], axis: int) -> list[Registers]:
    """The reverse of `lines_of`."""
    states = {at: lines[with_axis(at, axis, 0)][at[axis]] for at in tiles[0].layout.registers(tiles[0].shape)}
    return [{at: state[position] for at, state in states.items()} for position in range(len(tiles))]


def word_types(nbytes: int, itemsize: int) -> tuple[str, list[str]]:
    """The type suffix of an access of this size, and the LLVM types of its registers."""
    if nbytes < 4:
        return f".u{8 * nbytes}", ["i16"]
    word = max(4, itemsize)
    count = nbytes // word
    return (f".v{count}" if count > 1 else "") + f".b{8 * word}", [f"i{8 * word}"] * count


def operand_list(first: int, count: int) -> str:
    return f"${first}" if count == 1 else "{" + placeholders(first, count) + "}"


def vectors(layout: Layout, shape: Shape, minor: int | None, width: int) -> list[list[Index]]:
    """A tile's registers, in runs of `width` neighbours along `minor`."""
    if minor is None or width == 1:
        return [[register] for register in layout.registers(shape)]
    return [
        [(*first[:minor], first[minor] + step, *first[minor + 1 :]) for step in range(width)]
        for first in layout.registers(shape)
        if first[minor] % width == 0
    ]


def in_pairs(value: Value) -> list[Index]:
    """A value's registers, with each two neighbours together, since narrow ones share a word."""
    if not value.is_tile:
        return [()]
    layout, shape = value.layout, value.shape
    axes = [
        axis
        for axis, extent in enumerate(shape)
        if layout.on(axis) and math.gcd(layout.run(axis, extent), extent) % 2 == 0
    ]
    is_last = not axes or (layout.run(len(shape) - 1, shape[-1]) > 1 and shape[-1] > 1)
    return layout.registers(shape) if is_last else [at for run in vectors(layout, shape, axes[-1], 2) for at in run]
