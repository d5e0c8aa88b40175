"""Shared buffers, and moving tiles between them and registers: by ldmatrix and stmatrix, or by vectors."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tmajit.backends.ptx.code import TRUE, Reg, integer
from tmajit.backends.ptx.copies import remote_address
from tmajit.backends.ptx.emitter import Emitter, Registers, emits, operand_list, vectors, word_types
from tmajit.backends.ptx.tiles import registers_of
from tmajit.ir.core import Op, Value
from tmajit.ir.layouts import SKEW_CLASSES, VECTOR_BYTES, WARPGROUP, Digit, Index, Layout, fragment, with_axis
from tmajit.ir.types import Shared

_BARRIER_BYTES = 8
_SWIZZLED_BITS = 0x70
_MATRIX = 8  # ldmatrix and stmatrix move 8x8 matrices of 16-bit elements, four at a time


@emits("shared", "barrier")
def declare(e: Emitter, op: Op) -> Reg:
    slots, name = op.get("slots", 1), re.sub(r"[^\w.+]", "_", op["name"], flags=re.ASCII)
    if op.name == "barrier":
        e.code.asm(f"// tmajit.shared {name or 'barrier'} {op['offset']} {slots * _BARRIER_BYTES}")
    else:
        buffer = op.result.shared
        elements = "" if op.get("temporary") else _storage_order(buffer, slots)  # temporaries share their bytes
        e.code.asm(f"// tmajit.shared {name or 'buffer'} {op['offset']} {slots * buffer.nbytes}{elements}")
    return e.code.op("add", e.shared_base, op["offset"])


def _storage_order(buffer: Shared, slots: int) -> str:
    """Lets the simulator name elements, unless they are out of order or padding lies between them."""
    width, columns = buffer.layout.width, buffer.shape[buffer.layout.minor]
    if buffer.layout.interleaved or buffer.nbytes != math.prod(buffer.shape) * buffer.dtype.itemsize:
        return ""
    panels = [columns // width] if columns > width else []
    extents = slots, *panels, math.prod(buffer.shape) // columns, width
    return f" {buffer.dtype.short} {'x'.join(map(str, extents))}"


@emits("slot")
def slot(e: Emitter, op: Op) -> Reg:
    first, index = op.operands
    size = first.type.nbytes if isinstance(first.type, Shared) else _BARRIER_BYTES
    return e.code.op("add", e[first], e.code.op("mul", e.index(index), size))


@emits("advance")
def advance(e: Emitter, op: Op) -> Reg:
    return e.code.op("add", e[op.operands[0]], e.index(op.operands[1]))


def offset_at(e: Emitter, buffer: Shared, index: Sequence[Reg]) -> Reg:
    """`SharedLayout.offset`, of an index known at run time."""
    code, layout, offset = e.code, buffer.layout, integer("i32", 0)
    if layout.interleaved:
        row, column = index
        within = code.op("or", code.op("shl", code.op("and", row, 31), 2), code.op("and", code.op("lshr", row, 5), 3))
        index = code.op("or", code.op("and", row, -WARPGROUP), within), column
    for axis, (at, stride) in enumerate(
        zip(index, layout.row_strides(buffer.shape, buffer.dtype.itemsize), strict=True)
    ):
        if axis == layout.minor and layout.width < buffer.shape[axis]:
            offset = code.op("add", offset, code.op("mul", code.op("udiv", at, layout.width), layout.pitch))
            at = code.op("urem", at, layout.width)
        offset = code.op("add", offset, code.op("mul", at, stride))
    if layout.swizzle:
        offset = code.op("xor", offset, code.op("and", code.op("lshr", offset, 3), layout.swizzle - VECTOR_BYTES))
    return offset


class Shift(NamedTuple):
    """How far along an axis a tile lies in its buffer, where that is known only at run time."""

    axis: int
    amount: Reg
    amounts: range  # that it can be, from 0


def address_of(
    e: Emitter, buffer: Value, layout: Layout, registers: list[Index], op: Op | None = None, shift: Shift | None = None
) -> list[tuple[Reg, int]]:
    """Each register's address and immediate offset. `op` may give the `start` and `step` of a slice.

    Most registers lie at the first one's address, with some swizzle bits flipped, plus a constant. That is checked for
    all threads here, and a register for which it fails gets the whole formula.
    """
    code, type_, rank = e.code, buffer.shared, len(buffer.shape)
    start = np.array((op and op.get("start")) or (0,) * rank)
    step = np.array((op and op.get("step")) or (1,) * rank)
    threads = np.array(list(itertools.product(*map(layout.thread_offsets, range(rank)))))
    if shift:
        threads = np.concatenate([threads + with_axis((0,) * rank, shift.axis, amount) for amount in shift.amounts])
    indices = start + step * (threads[:, None, :] + np.array(registers)[None, :, :])
    table = type_.layout.offset(np.moveaxis(indices, 2, 0), type_.shape, type_.dtype.itemsize)
    flips = (table[0] ^ table[0, 0]) & (_SWIZZLED_BITS & type_.layout.swizzle - 1 if type_.layout.swizzle else 0)
    distances = table - (table[:, :1] ^ flips)
    regular = (distances == distances[0]).all(axis=0) & (indices >= 0).all()
    if type_.layout.width >= type_.shape[type_.layout.minor]:  # `offset_at` then lets a column run past its panel
        regular &= (indices[:, 0, type_.layout.minor] < type_.layout.width).all()

    def offset_of(register: Index) -> Reg:
        index = [
            code.op("add", code.op("mul", e.thread_offset(layout, axis), int(step[axis])), int(first))
            for axis, first in enumerate(start + step * register)
        ]
        if shift:
            index[shift.axis] = code.op("add", index[shift.axis], shift.amount)
        return offset_at(e, type_, index)

    return [
        (code.op("add", e[buffer], code.op("xor", offset_of(registers[0]), int(flip))), int(distance))
        if is_regular
        else (code.op("add", e[buffer], offset_of(register)), 0)
        for register, is_regular, flip, distance in zip(registers, regular, flips, distances[0], strict=True)
    ]


def addresses_from_origin(
    e: Emitter, buffer: Value, layout: Layout, registers: list[Index], start: Index
) -> list[tuple[Reg, int]]:
    """For a part of a matrix. Its addresses follow from the origin's, so all parts share the registers for them."""
    moved = [(row + start[0], column + start[1]) for row, column in registers]
    return address_of(e, buffer, layout, [(0, 0), *moved])[1:]


def _matrix_moves(e: Emitter, op: Op, tile: Value) -> list[tuple[str, tuple[Reg, int], list[Index]]] | None:
    """If the tile's lanes form 8x8 matrices: each instruction's qualifier, its address, and its eight registers."""
    layout, buffer = tile.layout, op.operands[0].shared
    if tile.dtype.bits != 16 or len(tile.shape) != 2 or op.get("start") or buffer.layout.width % _MATRIX:
        return None
    column = layout.lanes[0].axis
    upright = layout if column == 1 else layout.transposed((1, 0))
    if column is None or upright.lanes != fragment(WARPGROUP).lanes:
        return None
    if any(digit.axis is None or digit.stride % (2 * _MATRIX) for digit in layout.warps):
        return None
    layout, _ = layout.split_at_edge(tile.shape)
    if any(extent % max(2 * _MATRIX, layout.span(axis)) for axis, extent in enumerate(tile.shape)):
        return None
    row, transposed = 1 - column, buffer.layout.minor != column
    lines = [Digit(2, column if transposed else row, stride) for stride in (1, 2, 4)]
    pointers = Layout((*lines, Digit(2, row, _MATRIX), Digit(2, column, _MATRIX), *layout.warps))
    corners = [at for at in registers_of(tile) if not any(offset % (2 * _MATRIX) for offset in at)]
    steps = [(down, across + half) for across in (0, _MATRIX) for down in (0, _MATRIX) for half in (0, 1)]
    return [
        (".trans" if transposed else "", address, [(at[0] + step[row], at[1] + step[column]) for step in steps])
        for at, address in zip(corners, address_of(e, op.operands[0], pointers, corners), strict=True)
    ]


def _vector_moves(
    e: Emitter, buffer: Value, tile: Value, op: Op | None, shift: Shift | None = None
) -> list[tuple[list[Index], tuple[Reg, int], Reg]]:
    """Each access's registers, its address, and whether this thread makes it."""
    layout, panels, rank = tile.layout, buffer.shared.layout, len(tile.shape)
    minor, attrs = panels.minor, op.attrs if op else {}
    start, step = attrs.get("start", (0,) * rank)[minor], attrs.get("step", (1,) * rank)[minor]
    limits = VECTOR_BYTES // tile.dtype.itemsize, panels.width, start, tile.shape[minor]
    runs = vectors(
        layout, tile.shape, minor, math.gcd(layout.run(minor, tile.shape[minor]), *limits) if step == 1 else 1
    )
    firsts = [run[0] for run in runs]
    if op and op.name == "fragment_load":
        addresses = addresses_from_origin(e, buffer, layout, firsts, op["start"])
    else:
        addresses = address_of(e, buffer, layout, firsts, op, shift)
    return [(run, address, e.holds(layout, tile.shape, run[0])) for run, address in zip(runs, addresses, strict=True)]


def load_vectors(e: Emitter, buffer: Value, tile: Value, op: Op | None, shift: Shift | None = None) -> Registers:
    loaded: Registers = {}
    for run, (address, offset), valid in _vector_moves(e, buffer, tile, op, shift):
        loaded.update(zip(run, _load(e, buffer, address, offset, len(run), valid), strict=True))
    return loaded


@emits("peer_load")
def peer_load(e: Emitter, op: Op) -> Registers:
    (buffer, rank, band), tile, axis = op.operands, op.result, op["axis"]
    extent = tile.shape[axis]
    shift = Shift(axis, e.code.op("mul", e.index(band), extent), range(0, buffer.shape[axis], extent))
    loaded: Registers = {}
    for run, (address, offset), valid in _vector_moves(e, buffer, tile, None, shift):
        elements = _load(e, buffer, remote_address(e, address, rank), offset, len(run), valid, "shared::cluster")
        loaded.update(zip(run, elements, strict=True))
    return {at: loaded[at] for at in registers_of(tile)}


def _load(
    e: Emitter, buffer: Value, address: Reg, offset: int, count: int, valid: Reg = TRUE, space: str = "shared"
) -> list[Reg]:
    dtype = buffer.dtype
    suffix, types = word_types(count * dtype.itemsize, dtype.itemsize)
    size = len(types)
    clear = "" if valid == TRUE else "".join(f"mov.b{types[0][1:]} ${position}, 0;\n" for position in range(size))
    text = f"{clear}@P ld.{space}{suffix} {operand_list(0, size)}, [${size}+{offset}];"
    return e.unpack(e.code.asm(text, [address], types, when=valid), dtype, count)


def _store(e: Emitter, buffer: Value, address: Reg, offset: int, elements: list[Reg], valid: Reg = TRUE) -> None:
    suffix, types = word_types(len(elements) * buffer.dtype.itemsize, buffer.dtype.itemsize)
    e.code.asm(
        f"st.shared{suffix} [$0+{offset}], {operand_list(1, len(types))};", [address, *e.pack(elements)], when=valid
    )


def store_shared(e: Emitter, buffer: Value, index: list[Reg], element: Reg) -> None:
    _store(e, buffer, e.code.op("add", e[buffer], offset_at(e, buffer.shared, index)), 0, [element])


@emits("shared_load")
def shared_load(e: Emitter, op: Op) -> Registers:
    tile = op.result
    loaded: Registers = {}
    if moves := _matrix_moves(e, op, tile):
        for qualifier, (address, offset), registers in moves:
            text = f"ldmatrix.sync.aligned.m8n8.x4{qualifier}.shared.b16 {{$0, $1, $2, $3}}, [$4+{offset}];"
            words = e.code.asm(text, [address], ["i32"] * 4)
            loaded.update(zip(registers, e.unpack(words, tile.dtype, len(registers)), strict=True))
    else:
        loaded = load_vectors(e, op.operands[0], tile, op)
    return {at: loaded[at] for at in registers_of(tile)}


@emits("skewed_load")
def skewed_load(e: Emitter, op: Op) -> Registers:
    """Registers of one class share an address."""
    (buffer, shift, step), tile, code, minor = op.operands, op.result, e.code, op["minor"]
    panels, layout, itemsize = buffer.shared.layout, tile.layout, tile.dtype.itemsize
    span = panels.width - SKEW_CLASSES
    loaded: Registers = {}
    for run in vectors(layout, tile.shape, minor, _skewed_run(tile, minor)):
        at = run[0]
        (groups, down), (parts, across) = divmod(at[1 - minor], SKEW_CLASSES), divmod(at[minor], span)
        row = code.op("add", e.thread_offset(layout, 1 - minor), down)
        panel, column = code.op("urem", row, SKEW_CLASSES), e.thread_offset(layout, minor)
        if span < tile.shape[minor] and across + layout.reach(minor) >= span:
            column, across = code.op("add", column, across), 0
            panel = code.op("add", panel, code.op("mul", code.op("udiv", column, span), SKEW_CLASSES))
            column = code.op("urem", column, span)
        moved = code.op("urem", code.op("add", e.index(shift), code.op("mul", row, e.index(step))), SKEW_CLASSES)
        element = code.op("add", code.op("mul", code.op("udiv", row, SKEW_CLASSES), panels.width), column)
        place = code.op(
            "add", code.op("mul", panel, panels.pitch), code.op("mul", code.op("add", element, moved), itemsize)
        )
        offset = parts * SKEW_CLASSES * panels.pitch + (groups * panels.width + across) * itemsize
        elements = _load_unaligned(e, buffer, place, offset, len(run), e.holds(layout, tile.shape, at))
        loaded.update(zip(run, elements, strict=True))
    return {at: loaded[at] for at in registers_of(tile)}


def _skewed_run(tile: Value, minor: int) -> int:
    return math.gcd(tile.layout.run(minor, tile.shape[minor]), SKEW_CLASSES)


def _load_unaligned(e: Emitter, buffer: Value, place: Reg, offset: int, count: int, valid: Reg) -> list[Reg]:
    """16-bit neighbours, by whole words. Only those that start within a word need one more."""
    code = e.code
    if count == 1:
        return _load(e, buffer, code.op("add", e[buffer], place), offset, 1, valid)
    address, within = code.op("add", e[buffer], code.op("and", place, -4)), code.op("and", place, 2)
    wanted = [*[valid] * (count // 2), code.all(valid, code.op("icmp ne", within, 0))]
    words = [e.pack(_load(e, buffer, address, offset + 4 * at, 2, when))[0] for at, when in enumerate(wanted)]
    bits = code.op("shl", within, 3)
    shifted = [code.call("i32", "fshr.i32", high, low, bits) for low, high in itertools.pairwise(words)]
    return e.unpack(shifted, buffer.dtype, count)


@emits("relay_load")
def relay_load(e: Emitter, op: Op) -> Reg:
    return _load(e, op.operands[0], e[op.operands[0]], 0, 1)[0]


@emits("shared_store")
def shared_store(e: Emitter, op: Op) -> None:
    buffer, tile = op.operands
    if not tile.is_tile:
        return _store(e, buffer, e[buffer], 0, [e[tile]], e.is_first_copy(tile))
    if e.target.has_hopper_instructions and (moves := _matrix_moves(e, op, tile)):
        _, has_elements = e.split_at_edge(tile)
        for qualifier, (address, offset), registers in moves:
            text = f"stmatrix.sync.aligned.m8n8.x4{qualifier}.shared.b16 [$0+{offset}], {{$1, $2, $3, $4}};"
            e.code.asm(text, [address, *e.pack([e[tile][at] for at in registers])], when=has_elements)
        return
    for run, (address, offset), valid in _vector_moves(e, buffer, tile, op):
        _store(e, buffer, address, offset, [e[tile][at] for at in run], e.code.all(valid, e.is_first_copy(tile)))


@emits("shared_count")
def shared_count(e: Emitter, op: Op) -> None:
    (buffer, tile), code = op.operands, e.code
    for at, position in e[tile].items():
        inside = code.op("icmp ult", position, buffer.shape[0])
        counted = code.all(inside, e.holds(tile.layout, tile.shape, at), e.is_first_copy(tile))
        address = code.op("add", e[buffer], offset_at(e, buffer.shared, [position]))
        code.asm("red.relaxed.cta.shared.add.u32 [$0], 1;", [address], when=counted)


@emits("shared_lookup")
def shared_lookup(e: Emitter, op: Op) -> Registers:
    """A register that holds no element may hold any index, so even those known to be inside are clamped."""
    (buffer, indices), code = op.operands, e.code
    found: Registers = {}
    for at, index in e[indices].items():
        position = code.call("i32", "umin.i32", index, integer("i32", buffer.shape[0] - 1))
        address = code.op("add", e[buffer], offset_at(e, buffer.shared, [position]))
        (found[at],) = _load(e, buffer, address, 0, 1)
    return found
