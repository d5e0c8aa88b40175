"""Blackwell's tensor cores and tensor memory (PTX ISA, "TensorCore 5th Generation Family Instructions")."""

import itertools
import math
from collections.abc import Sequence

from tmajit.backends.ptx.code import TRUE, Reg, integer
from tmajit.backends.ptx.emitter import Emitter, Registers, emits, placeholders
from tmajit.backends.ptx.tiles import registers_of
from tmajit.backends.ptx.wgmma import Descriptors, descriptor_address
from tmajit.ir import dtypes as dt
from tmajit.ir.core import Op, Value
from tmajit.ir.hardware.atoms import E2M1_PAIRS, MOST_COLUMNS, TCGEN05, Scaling, scaling_of
from tmajit.ir.hardware.tensor_memory import COLUMN_BYTES, LANES, M_TILE_ROWS, m_tile_offset, place, scale_offset
from tmajit.ir.layouts import SCALES_PER_WORD, Index

_MOST_REPEATS = 8  # per tcgen05.ld or st; more would tie up registers for no gain
_RUN_BYTES = 256  # of K. A longer dot is a loop, or ptxas makes all its descriptors at once and spills them
_DESCRIPTOR_VERSION = 1 << 46
_KINDS = {  # the instruction's kind, and the type's code in its descriptor
    dt.float16: ("f16", 0),
    dt.bfloat16: ("f16", 1),
    dt.float32: ("tf32", 2),
    dt.float8_e4m3fn: ("f8f6f4", 0),
    dt.float8_e5m2: ("f8f6f4", 1),
    dt.float4_e2m1fn: ("f8f6f4", 5),
    dt.uint8: ("i8", 0),
    dt.int8: ("i8", 1),
}
_FIELDS = {
    "d_type": 4,
    "a_type": 7,
    "b_type": 10,
    "negate_a": 13,
    "a_mn_major": 15,
    "b_mn_major": 16,
    "n_div8": 17,
    "m_div16": 24,
    # With block scales there is no d_type.
    "b_scale_byte": 4,
    "is_e8m0": 23,
    "a_scale_byte": 29,
}
_PACKED_E2M1_CODE = 1
_SCALE_ROWS_STRIDE = 128  # bytes from one 8 rows of a block of scales to the next, as tcgen05.cp sees it


def instruction_descriptor(**fields: int) -> int:
    return sum(value << _FIELDS[name] for name, value in fields.items())


def _group(e: Emitter) -> str:
    return f".cta_group::{e.kernel.attrs.get('cta_group', 1)}"


def _address_word(e: Emitter) -> Reg:
    return e.code.op("add", e.shared_base, e.kernel.attrs["tmem_address_offset"])


@emits("tmem_allocate")
def allocate(e: Emitter, op: Op) -> None:
    e.code.asm(f"tcgen05.alloc{_group(e)}.sync.aligned.shared::cta.b32 [$0], {op['columns']};", [_address_word(e)])
    e.code.asm(f"tcgen05.relinquish_alloc_permit{_group(e)}.sync.aligned;")


@emits("tmem_base")
def base(e: Emitter, op: Op) -> Reg:
    return e.code.asm("ld.shared.b32 $0, [$1];", [_address_word(e)], ["i32"])[0]


def _deallocate(e: Emitter, address: Reg) -> None:
    e.code.asm(f"tcgen05.dealloc{_group(e)}.sync.aligned.b32 $0, {e.kernel.attrs['tmem_columns']};", [address])


@emits("tmem_free")
def free(e: Emitter, op: Op) -> None:
    if not e.kernel.find("tmem_release"):
        _deallocate(e, e[op.operands[0]])


@emits("tmem_release")
def release(e: Emitter, op: Op) -> None:
    _deallocate(e, e[e.kernel.find("tmem_base")[0].result])


@emits("tcgen05_wait")
def wait(e: Emitter, op: Op) -> None:
    e.code.asm(f"tcgen05.wait::{op['what']}.sync.aligned;")


@emits("tcgen05_fence")
def fence(e: Emitter, op: Op) -> None:
    e.code.asm(f"tcgen05.fence::{op['when']}_thread_sync;")


@emits("tcgen05_commit")
def commit(e: Emitter, op: Op) -> None:
    text = f"tcgen05.commit{_group(e)}.mbarrier::arrive::one.shared::cluster"
    if len(op.operands) > 1:
        e.code.asm(text + ".multicast::cluster.b64 [$0], $1;", [e[op.operands[0]], e.index(op.operands[1], "i16")])
    else:
        e.code.asm(text + ".b64 [$0];", [e[op.operands[0]]])


def _load_words(e: Emitter, shape: str, address: Reg, count: int, second_half: int | None = None) -> list[Reg]:
    place = f"[${count}]" + (f", {second_half}" if second_half else "")
    text = f"tcgen05.ld.sync.aligned.{shape}.b32 {{{placeholders(0, count)}}}, {place};"
    return e.code.asm(text, [address], ["i32"] * count)


def _store_words(e: Emitter, shape: str, address: Reg, words: list[Reg], second_half: int | None = None) -> None:
    place = "[$0]" + (f", {second_half}" if second_half else "")
    e.code.asm(f"tcgen05.st.sync.aligned.{shape}.b32 {place}, {{{placeholders(1, len(words))}}};", [address, *words])


@emits("tcgen05_ld")
def load_once(e: Emitter, op: Op) -> list[Reg]:
    dtype, count = op.results[0].dtype, len(op.results)
    words = _load_words(
        e, op["shape"], e[op.operands[0]], count * dtype.itemsize // COLUMN_BYTES, op.get("second_half")
    )
    return e.unpack(words, dtype, count)


@emits("tcgen05_st")
def store_once(e: Emitter, op: Op) -> None:
    address, *elements = (e[operand] for operand in op.operands)
    _store_words(e, op["shape"], address, e.pack(elements), op.get("second_half"))


def _transfers(e: Emitter, op: Op, tile: Value) -> list[tuple[str, Reg, list[Index]]]:
    """Each instruction's shape, address and elements. It covers 16 lanes, and repeats in steps of 8 elements."""
    code, layout, (top, left) = e.code, tile.layout, op.get("start", (0, 0))
    height, width = (op.get("rows", LANES), op["width"]) if op.results else tile.shape
    packing = COLUMN_BYTES // tile.dtype.itemsize

    def offset(row: int, column: int) -> int:
        return place(row, height, width // packing) + column // packing

    whole = TCGEN05.fragment(e.role.threads, (height, width))
    own = e.digit_sum(
        whole, lambda d: offset(d.stride * (d.axis == 0), d.stride * (d.axis == 1)) if d in whole.warps else 0
    )
    columns = [column for column in layout.offsets(1, tile.shape[1]) if column % 8 == 0]
    transfers = []
    for row in (row for row in layout.offsets(0, tile.shape[0]) if row % 16 == 0):
        done = 0
        while done < len(columns):
            repeats = min(_MOST_REPEATS, 1 << (len(columns) - done).bit_length() - 1)
            elements: list[Index] = [
                (row + 8 * (x >> 1), first + (x & 1)) for first in columns[done : done + repeats] for x in range(4)
            ]
            address = code.op("add", code.op("add", e[op.operands[0]], own), offset(top + row, left + columns[done]))
            transfers.append((f"16x{256 // packing}b.x{repeats}", address, elements))
            done += repeats
    return transfers


@emits("tmem_load")
def load(e: Emitter, op: Op) -> Registers:
    tile, order, valid = op.result, registers_of(op.result), e[op.operands[1]]

    def fetch() -> list[Reg]:
        words: Registers = {}
        for shape, address, elements in _transfers(e, op, tile):
            words.update(zip(elements, _load_words(e, shape, address, len(elements)), strict=True))
        return e.code.asm("tcgen05.wait::ld.sync.aligned;", tied=[words[at] for at in order])

    landed = fetch() if valid == TRUE else e.code.choose(valid, fetch, lambda: [integer("i32", 0)] * len(order))
    return {at: e.from_bits(word, tile.dtype) for at, word in zip(order, landed, strict=True)}


@emits("tmem_store")
def store(e: Emitter, op: Op) -> None:
    tile = op.operands[1]
    for shape, address, elements in _transfers(e, op, tile):
        _store_words(e, shape, address, e.pack([e[tile][at] for at in elements]))
    e.code.asm("tcgen05.wait::st.sync.aligned;")


@emits("tcgen05_cp")
def copy_scales(e: Emitter, op: Op) -> None:
    """The source is 32 rows of 16 bytes with no swizzle, which every quadrant gets."""
    address, buffer = op.operands
    start = e.code.resize(descriptor_address(e, e[buffer]), "i64", False)
    descriptor = e.code.op("or", start, _SCALE_ROWS_STRIDE >> 4 << 32 | _DESCRIPTOR_VERSION)
    e.code.asm(f"tcgen05.cp{_group(e)}.32x128b.warpx4 [$0], $1;", [e[address], descriptor])


def _type_fields(a: dt.DType, b: dt.DType, scaling: Scaling | None, k: int) -> dict[str, int]:
    """Of the instruction that starts at `k`."""
    a_type, b_type = (_PACKED_E2M1_CODE if scaling and dtype is E2M1_PAIRS else _KINDS[dtype][1] for dtype in (a, b))
    fields = {"a_type": a_type, "b_type": b_type}
    if not scaling:
        return fields | {"d_type": 2 if b.is_integer else 1}
    byte = k // scaling.span % SCALES_PER_WORD
    return fields | {"a_scale_byte": byte, "b_scale_byte": byte, "is_e8m0": scaling.scale is dt.float8_e8m0fnu}


@emits("tcgen05_mma")
def mma(e: Emitter, op: Op) -> None:
    """In a pair, `rows` and A are this block's, and B is this block's half of the columns.

    Instructions of different shapes cover different columns, so all that share an element are pipelined.
    """
    address, a, b, accumulate, *scales = op.operands
    code, blocks = e.code, e.kernel.attrs.get("cta_group", 1)
    (k_extent, own_columns), in_shared = b.shape, bool(a.shape)
    columns, depth, packing = own_columns * blocks, TCGEN05.depth(b.dtype), COLUMN_BYTES // b.dtype.itemsize
    left = Descriptors(e, a, 1, _DESCRIPTOR_VERSION) if in_shared else None
    right = Descriptors(e, b, 0, _DESCRIPTOR_VERSION)
    a_dtype = a.dtype if in_shared else dt.dtype_named(op.get("a_dtype", b.dtype.name))
    scaling = scaling_of(a_dtype, b.dtype, dt.dtype_named(op["scale_dtype"])) if scales else None
    opcode = f"tcgen05.mma{_group(e)}.{scaling.qualifiers if scaling else 'kind::' + _KINDS[b.dtype][0]}"
    rows = M_TILE_ROWS if op["rows"] % LANES else LANES  # of one instruction

    def scales_at(bases: Sequence[Reg], row: int, column: int, k: int) -> list[Reg]:
        if not scaling:
            return []
        sides = zip(bases, (row, column), (op["rows"], columns), strict=True)
        return [code.op("add", base, scale_offset((line, k // scaling.span), lines)) for base, line, lines in sides]

    def issue(k: int, first_base: Reg, right_base: Reg, keeps: Reg, scale_bases: Sequence[Reg]) -> None:
        for row, column in itertools.product(range(0, op["rows"], rows), range(0, columns, MOST_COLUMNS)):
            descriptor = instruction_descriptor(
                **_type_fields(a_dtype, b.dtype, scaling, k),
                negate_a=bool(op.get("subtracts")),
                a_mn_major=bool(left and not left.k_major),
                b_mn_major=not right.k_major,
                n_div8=min(MOST_COLUMNS, columns - column) // 8,
                m_div16=rows * blocks // 16,
            )
            m_tile = row // M_TILE_ROWS
            a_offset = m_tile_offset(m_tile, k_extent // packing) + k // packing
            first = left.at((row, k), first_base) if left else code.op("add", first_base, a_offset)
            target = code.op("add", e[address], m_tile_offset(m_tile, columns) + column)
            code.asm(
                f"{opcode} [$0], {'$1' if left else '[$1]'}, $2, $3, {'[$5], [$6], ' if scaling else ''}$4;",
                [
                    target,
                    first,
                    right.at((k, column), right_base),
                    integer("i32", descriptor),
                    keeps,
                    *scales_at(scale_bases, row, column, k),
                ],
            )

    def issue_run(length: int, first_base: Reg, right_base: Reg, keeps: Reg, *scale_bases: Reg) -> None:
        for k in range(0, length, depth):
            issue(k, first_base, right_base, TRUE if k else keeps, scale_bases)

    start = [left.low if left else e[a], right.low, e[accumulate], *(e[each] for each in scales)]
    run = math.gcd(k_extent, _RUN_BYTES // b.dtype.itemsize)
    is_periodic = all(run % side.buffer.layout.width == 0 for side in (left, right) if side and side.k_major)
    is_periodic &= not scaling or run % (scaling.span * SCALES_PER_WORD) == 0
    if k_extent * b.dtype.itemsize <= _RUN_BYTES or not is_periodic:
        issue_run(k_extent, *start)
        return

    def trip(state: list[Reg]) -> list[Reg]:
        k, first_base, right_base, keeps, *scale_bases = state
        code.asm('.pragma "nounroll";')
        issue_run(run, first_base, right_base, keeps, *scale_bases)
        first_base = code.op("add", first_base, left.offset((0, run)) if left else run // packing)
        following = [code.op("add", k, run), first_base, code.op("add", right_base, right.offset((run, 0))), TRUE]
        return following + scales_at(scale_bases, 0, 0, run)

    code.loop([integer("i32", 0), *start], lambda state: code.op("icmp slt", state[0], k_extent), trip)
