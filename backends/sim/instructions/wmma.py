"""wmma: a warp's loads, stores and products of whole matrices.

The ISA leaves open which lane holds which element. Here a fragment is laid out as for mma.sync: in blocks of 8 rows,
of which four lanes share each row, going down first and then across.
"""

from typing import NamedTuple

import numpy as np

from tmajit.ir.errors import KernelFault

from ..accesses import load, resolve, store
from ..decode import Form, decodes, uniform
from ..formats import STORAGE, UNSIGNED
from ..instruction import Reader, Registers
from ..lanes import ALL_BITS, LANE_IDS, WARP_SIZE, Lanes
from ..machine import Run, Warp
from ..memory import check_alignment
from ..mma_operands import rounded, values_of
from ..shadow_memory import CELL
from ..syntax import Operand

_ORDINARY = {"f16": ("f16", "f32"), "bf16": ("f32",), "s8": ("s32",), "u8": ("s32",)}
# For each (M, N, K): the types of A and B, each with those of its accumulators.
_TYPES: dict[tuple[int, int, int], dict[str, tuple[str, ...]]] = {
    **dict.fromkeys([(16, 16, 16), (8, 32, 16), (32, 8, 16)], _ORDINARY),
    (16, 16, 8): {"tf32": ("f32",)},
    (8, 8, 4): {"f64": ("f64",)},
    (8, 8, 32): {"s4": ("s32",), "u4": ("s32",)},
    (8, 8, 128): {"b1": ("s32",)},
}
_SHAPES = {"m{}n{}k{}".format(*shape): shape for shape in _TYPES}
_SUB_BYTE_BITS = {"s4": 4, "u4": 4, "b1": 1}
_F16_REGISTERS = 8  # an f16 operand has this many in every shape, so a smaller one repeats


class Fragment(NamedTuple):
    """A is M by K, B is N by K, and an accumulator M by N. Sub-byte elements count as the words that hold them."""

    type: str
    size: int  # of an element, in bytes
    rows: np.ndarray  # of each element, as [register, lane, element of the register]
    columns: np.ndarray
    repeats: int

    @property
    def word(self) -> str:
        return "b64" if self.size == 8 else "b32"

    @property
    def extent(self) -> tuple[int, int]:
        return int(self.rows.max()) + 1, int(self.columns.max()) + 1

    def readers(self, form: Form, operand: Operand) -> list[Reader]:
        items = form.items(operand, len(self.rows) * self.repeats)
        return [form.reader(item, self.word) for item in items][: len(self.rows)]


def _fragment(matrix: str, shape: tuple[int, int, int], type_name: str) -> Fragment:
    m, n, k = shape
    height, width = {"a": (m, k), "b": (n, k)}.get(matrix, (m, n))
    if type_name in _SUB_BYTE_BITS:
        size, width = 4, width * _SUB_BYTE_BITS[type_name] // 32
    else:
        size = STORAGE[type_name].itemsize
    packed = max(4 // size, 1)
    neighbours = packed if matrix in "ab" else 2  # that a lane holds of a row of a block
    count = height * width // WARP_SIZE
    block, place = np.divmod(np.arange(count).reshape(-1, 1, packed), neighbours)
    across, down = np.divmod(block, height // 8)
    lane = LANE_IDS[:, None]
    rows, columns = down * 8 + lane // 4, (across * 4 + lane % 4) * neighbours + place
    repeats = _F16_REGISTERS * packed // count if type_name == "f16" and matrix in "ab" else 1
    return Fragment(type_name, size, rows, columns, repeats)


def _check_whole_warp(lanes: Lanes) -> None:
    if lanes.bits != ALL_BITS:
        raise KernelFault(f"wmma needs all {WARP_SIZE} lanes of the warp")


@decodes("wmma.load", "wmma.store")
def _transfer(form: Form) -> Run:
    form.aligned()
    loads = form.name == "wmma.load"
    matrix, shape = form.need(*("abc" if loads else "d")), _SHAPES[form.need(*_SHAPES)]
    types = _TYPES[shape] if matrix in "ab" else {name: None for names in _TYPES[shape].values() for name in names}
    fragment, space = _fragment(matrix, shape, form.need(*types)), form.take("global", "shared", "shared::cta")
    is_transposed = (form.need("row", "col") == "row") == (matrix == "b")
    if is_transposed and fragment.type in _SUB_BYTE_BITS:
        raise form.error(f"a .{fragment.type} operand must be contiguous along K")
    lines, places = (each.ravel() for each in (fragment.rows, fragment.columns)[:: -1 if is_transposed else 1])
    size, element_bits = fragment.size, _SUB_BYTE_BITS.get(fragment.type, 8 * fragment.size)
    line_bytes = fragment.extent[not is_transposed] * size
    operands = form.operands(2, 3)
    address, registers = form.address(operands[loads], space), operands[not loads]
    read_stride = form.reader(operands[2] if operands[2:] else 8 * line_bytes // element_bits, "u32")
    items = form.items(registers, len(fragment.rows) * fragment.repeats)
    writers = [form.writer(item, fragment.word) for item in items] if loads else []
    readers = [] if loads else fragment.readers(form, registers)
    lane_ids = np.broadcast_to(LANE_IDS[:, None], fragment.rows.shape).ravel()

    def run(warp: Warp, lanes: Lanes) -> None:
        _check_whole_warp(lanes)
        start = uniform(address(warp.registers), lanes, "the address of a wmma matrix")
        pitch = uniform(read_stride(warp.registers), lanes, "the stride of a wmma matrix") * element_bits // 8
        # The ISA asks for a whole fragment's alignment. CUDA's guide allows strides of 16 bytes, and kernels use them.
        check_alignment(np.array([start, start + pitch]), min(CELL, line_bytes), space or "generic")
        target, *others = resolve(warp, space, start + lines * pitch + places * size)
        if others or target[0].space not in ("global", "shared"):
            raise KernelFault("a wmma matrix must lie in global or in shared memory")
        if not loads:
            store(warp, target, lane_ids, _elements(readers, warp.registers, size))
            return
        words = load(warp, target, lane_ids, size).view(STORAGE[fragment.word]).reshape(-1, WARP_SIZE)
        for write, value in zip(writers, [*words] * fragment.repeats, strict=True):
            write(warp, lanes, value)

    return run


def _elements(readers: list[Reader], registers: Registers, size: int) -> np.ndarray:
    return np.concatenate([read(registers) for read in readers]).view(UNSIGNED[size])


def _matrix(fragment: Fragment, readers: list[Reader], registers: Registers) -> np.ndarray:
    stored = np.empty(fragment.extent, UNSIGNED[fragment.size])
    stored[fragment.rows.ravel(), fragment.columns.ravel()] = _elements(readers, registers, fragment.size)
    if fragment.type not in _SUB_BYTE_BITS:
        return values_of(stored, fragment.type)
    bits = _SUB_BYTE_BITS[fragment.type]
    values = (stored[..., None] >> np.arange(0, 32, bits) & (1 << bits) - 1).reshape(len(stored), -1)
    return ((values ^ 8) - 8 if fragment.type == "s4" else values).astype(np.float64)


@decodes("wmma.mma")
def _multiply(form: Form) -> Run:
    form.aligned()
    for _ in "ab":
        form.need("row", "col")  # a fragment is the same whichever way its matrix lay
    shape = _SHAPES[form.need(*_SHAPES)]
    types = _TYPES[shape]
    d_type = form.need("f16", "f32", "s32", "f64")
    # Only f16 operands go unnamed, and so leave just the type of C.
    is_f16 = "f16" in types and len(form.modifiers) == 1
    a_type = "f16" if is_f16 else form.need(form.need(*types))
    c_type = form.need(*types[a_type])
    if d_type not in types[a_type]:
        raise form.error(f"wmma cannot accumulate .{a_type} in .{d_type}")
    saturates, counts_differences = d_type == "s32" and form.flag("satfinite"), False
    if a_type == "b1":
        counts_differences = form.need("xor", "and") == "xor"
        form.need("popc")
    if a_type == "f64":
        form.flag("rn")
    result, *sources = map(_fragment, "dabc", [shape] * 4, (d_type, a_type, a_type, c_type))
    destination, *operands = form.operands(4)
    writers = [form.writer(item, result.word) for item in form.items(destination, len(result.rows))]
    readers = [source.readers(form, operand) for source, operand in zip(sources, operands, strict=True)]

    def run(warp: Warp, lanes: Lanes) -> None:
        _check_whole_warp(lanes)
        a, b, c = map(_matrix, sources, readers, [warp.registers] * 3)
        total = c + (a @ (1 - b).T + (1 - a) @ b.T if counts_differences else a @ b.T)
        words = rounded(total, d_type, saturates)[result.rows, result.columns].ravel().view(STORAGE[result.word])
        for write, value in zip(writers, words.reshape(-1, WARP_SIZE), strict=True):
            write(warp, lanes, value)

    return run
