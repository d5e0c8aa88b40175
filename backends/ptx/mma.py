"""mma.sync, and the loads of its fragments (PTX ISA, "Warp Level Matrix Multiply-Accumulate Instructions")."""

from tmajit.backends.ptx.code import Reg
from tmajit.backends.ptx.emitter import MMA_TYPES, Emitter, Registers, emits, placeholders
from tmajit.backends.ptx.shared_memory import addresses_from_origin, load_vectors
from tmajit.backends.ptx.tiles import registers_of
from tmajit.ir import dtypes as dt
from tmajit.ir.core import Op, Value
from tmajit.ir.hardware.atoms import E2M1_PAIRS, scaling_of
from tmajit.ir.layouts import SCALES_PER_WORD, VECTOR_BYTES, Digit, Index, Layout

_MATRIX = 8  # rows, of 16 bytes each


def _words(e: Emitter, tile: Value, position: int, lines: list[int]) -> list[Reg]:
    """The registers of one instruction's operand: these rows of A or columns of B, for each half of K in turn."""
    depths = tile.layout.offsets(1 - position, tile.shape[1 - position])
    halves = depths[: len(depths) // 2], depths[len(depths) // 2 :]
    return [
        word
        for half in halves
        for line in lines
        for word in e.pack([e[tile][(k, line) if position else (line, k)] for k in half])
    ]


def _scale_word(e: Emitter, tile: Value, line: int) -> Reg:
    """Bytes beyond the tile's are not selected."""
    return e.pack([e[tile][line, number % tile.shape[1]] for number in range(SCALES_PER_WORD)])[0]


def _scaled_instruction(e: Emitter, op: Op, left: list[Reg], right: list[Reg], sums: list[Reg], at: Index) -> list[Reg]:
    """`at` is its first row and column."""
    a, b, _, *scales = op.operands
    scaling = scaling_of(a.dtype, b.dtype, scales[0].dtype)
    assert scaling
    types = ".".join("e2m1" if x.dtype is E2M1_PAIRS else x.dtype.short for x in (a, b))
    shape, selector = f"m16n8k{scaling.block * scaling.per_instruction}", f"{{{op.get('first_scale', 0)}, 0}}"
    groups, count = _operand_groups(sums, left, right, sums)
    text = f"mma.sync.aligned.{shape}.row.col.{scaling.qualifiers}.f32.{types}.f32.u{scaling.scale.short} {groups}, "
    words = [_scale_word(e, tile, line) for tile, line in zip(scales, at, strict=True)]
    text += f"${count}, {selector}, ${count + 1}, {selector};"
    return e.code.asm(text, [*left, *right, *sums, *words], [each.type for each in sums])


def _operand_groups(*groups: list[Reg]) -> tuple[str, int]:
    """Their text, and how many registers it names."""
    texts, first = [], 0
    for group in groups:
        texts.append(f"{{{placeholders(first, len(group))}}}")
        first += len(group)
    return ", ".join(texts), first


def _instruction(e: Emitter, op: Op, left: list[Reg], right: list[Reg], sums: list[Reg], shape: str) -> list[Reg]:
    total = "f32" if op.result.dtype is dt.float32 else MMA_TYPES.get(op.result.dtype, "f64")
    a, b = (MMA_TYPES.get(x.dtype, x.dtype.short) for x in op.operands[:2])
    groups, _ = _operand_groups(sums, left, right, sums)
    text = f"mma.sync.aligned.{shape}.row.col.{total}.{a}.{b}.{total} {groups};"
    return e.code.asm(text, [*left, *right, *sums], [each.type for each in sums])


@emits("mma")
def mma(e: Emitter, op: Op) -> Registers:
    a, b, acc, *scales = op.operands
    sums, columns = dict(e[acc]), list(b.layout.offsets(1, b.shape[1]))
    for row in a.layout.offsets(0, a.shape[0])[::2]:
        left = _words(e, a, 0, [row, row + _MATRIX])
        if op.get("subtracts"):
            bits = dt.float4_e2m1fn.bits if scales and a.dtype is E2M1_PAIRS else a.dtype.bits
            signs = sum(1 << bit for bit in range(bits - 1, max(32, bits), bits))
            left = [e.code.op("xor", word, signs) for word in left]
        for column in columns:
            right = _words(e, b, 1, [column])
            places = [(row + down, column + across) for down in (0, _MATRIX) for across in (0, 1)]
            if a.dtype is dt.float64 and (op.get("small") or not e.target.has_hopper_instructions):
                steps = [(left[i : i + 1], [right[i // 2]], places[i % 2 * 2 :][:2], "m8n8k4") for i in range(4)]
            else:
                steps = [(left, right, places, f"m16n8k{a.shape[1]}")]
            for x, y, own, shape in steps:
                before = [sums[at] for at in own]
                if scales:
                    after = _scaled_instruction(e, op, x, y, before, (row, column))
                else:
                    after = _instruction(e, op, x, y, before, shape)
                sums.update(zip(own, after, strict=True))
        columns.reverse()  # the next row starts with the fragment that this one ended on, which the hardware keeps
    return sums


@emits("fragment_load")
def fragment_load(e: Emitter, op: Op) -> Registers:
    """One ldmatrix fetches the registers of one instruction's A, or of two instructions' B."""
    (buffer,), tile, position = op.operands, op.result, op["position"]
    k_axis, half = 1 - position, VECTOR_BYTES // tile.dtype.itemsize
    is_transposed = buffer.shared.layout.minor != k_axis
    if tile.dtype.bits == 64 or (is_transposed and tile.dtype.bits != 16):
        return load_vectors(e, buffer, tile, op)

    def at(line: int, k: int) -> Index:
        return (k, line) if position else (line, k)

    lines, run = tile.layout.offsets(position, tile.shape[position]), half // 4
    rows = [Digit(2, k_axis if is_transposed else position, stride) for stride in (1, 2, 4)]
    groups: dict[int, list[tuple[int, ...]]] = {}  # by how far apart their lines lie
    for first in range(0, len(lines), 2):
        pair = lines[first : first + 2]
        groups.setdefault(pair[-1] - pair[0], []).append(pair)
    loaded: Registers = {}
    for apart, pairs in groups.items():
        matrices = [Digit(2, position, apart) if apart else Digit(2), Digit(2, k_axis, half)][:: -1 if position else 1]
        pointers = Layout((*rows, *matrices, *tile.layout.warps))
        addresses = addresses_from_origin(e, buffer, pointers, [at(pair[0], 0) for pair in pairs], op["start"])
        for pair, (address, offset) in zip(pairs, addresses, strict=True):
            blocks = (
                [(x, k) for x in pair for k in (0, half)] if position else [(x, k) for k in (0, half) for x in pair]
            )
            count = len(blocks)
            text = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * is_transposed}.shared.b16 "
            words = e.code.asm(f"{text}{{{placeholders(0, count)}}}, [${count}+{offset}];", [address], ["i32"] * count)
            places = [at(line, k + step) for line, k in blocks for step in range(run)]
            loaded.update(zip(places, e.unpack(words, tile.dtype, len(places)), strict=True))
    return {place: loaded[place] for place in registers_of(tile)}
