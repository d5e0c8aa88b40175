"""mma.sync: the synchronous MMA of one warp, and movmatrix."""

from collections.abc import Callable

import numpy as np

from tmajit.ir.errors import KernelFault

from ..decode import Form, decodes, uniform
from ..formats import STORAGE
from ..lanes import WARP_SIZE, Lanes
from ..machine import Run, Warp
from ..mma_operands import PACKED_E2M1, WIDENED_E2M1, rounded, size_of, values_of
from ..syntax import Operand
from .block_scales import PACKING_KINDS, SCALED_KINDS, scaled, scales_in, take_scale_count

_INPUTS = ("f16", "bf16", "tf32", "e4m3", "e5m2", "s8", "u8", "f64")
_OUTPUTS = ("f32", "f16", "s32", "f64")
# By the size of an input, the (M, K) of each shape. N is always 8.
_SHAPES = {1: ((8, 16), (16, 16), (16, 32)), 2: ((16, 8), (16, 16)), 4: ((16, 4), (16, 8))}
_SHAPES[8] = ((8, 4), (16, 4), (16, 8), (16, 16))


def _inputs(registers: list[np.ndarray], type_name: str, rows: int) -> np.ndarray:
    """Each register is a block of 8 rows, with row l // 4 in lane l. Blocks go down first, then along K."""
    blocks = values_of(np.concatenate(registers), type_name).reshape(-1, rows // 8, 8, _per_register(type_name) * 4)
    return blocks.transpose(1, 2, 0, 3).reshape(rows, -1)


def _per_register(type_name: str) -> int:
    return 8 if type_name == PACKED_E2M1 else max(4 // size_of(type_name), 1)


def _take_inputs(form: Form, kind: str | None) -> tuple[str, str, int, int]:
    """The types of A and B, and M and K."""
    if kind in PACKING_KINDS:
        form.need("m16n8k64")
        return form.need(PACKED_E2M1), form.need(PACKED_E2M1), 16, 64
    if kind:
        form.need("m16n8k32")
        a_type, b_type = (form.need("e4m3", "e5m2", "e2m1").replace("e2m1", WIDENED_E2M1) for _ in range(2))
        return a_type, b_type, 16, 32
    a_type, b_type = form.need(*_INPUTS), form.need(*_INPUTS)
    shapes = {f"m{m}n8k{k}": (m, k) for m, k in _SHAPES[size_of(a_type)]}
    return a_type, b_type, *shapes[form.need(*shapes)]


def _decode_scales(form: Form, kind: str, operands: list[Operand]) -> Callable[[Warp, Lanes], list[np.ndarray]]:
    """Gives the scales of A's 16 rows and B's 8 columns (PTX ISA, "Block Scaling for mma.sync")."""
    count = take_scale_count(form, kind)
    type_name = form.need(*SCALED_KINDS[kind][count])
    words = [form.reader(operand, "b32") for operand in operands[::2]]
    selectors = [[form.reader(item, "u16") for item in form.items(operand, 2)] for operand in operands[1::2]]

    def read_scales(warp: Warp, lanes: Lanes) -> list[np.ndarray]:
        found = []
        # Of each four lanes, two hold the scales of A's rows r and r + 8, and one holds those of a column of B.
        for read_word, readers, holders in zip(words, selectors, (2, 1), strict=True):
            byte, thread = (uniform(read(warp.registers), lanes, "a selector of scales") for read in readers)
            if byte not in range(0, 4, count) or thread >= 4 // holders:
                raise KernelFault(
                    f"the selector {{{byte}, {thread}}} of an MMA's scales needs a byte among "
                    f"{tuple(range(0, 4, count))} and a thread below {4 // holders}"
                )
            quads = read_word(warp.registers).reshape(8, 4)
            found.append(scales_in(quads[:, thread * holders :][:, :holders].T.ravel(), byte, count, type_name))
        return found

    return read_scales


@decodes("mma")
def _multiply(form: Form) -> Run:
    form.aligned()
    form.need("row")
    form.need("col")
    kind = form.take(*SCALED_KINDS)
    if kind:
        form.needs_target("block-scaled mma.sync", "sm_120a", "sm_120f", "sm_121a", "sm_121f")
    outputs = ("f32",) if kind else _OUTPUTS
    d_type = form.need(*outputs)
    a_type, b_type, m, k = _take_inputs(form, kind)
    c_type = form.need(*outputs)
    operands = form.operands(8 if kind else 4)
    read_scales = _decode_scales(form, kind, operands[4:]) if kind else None
    if size_of(a_type) != size_of(b_type) or (a_type == "f64") != (d_type == c_type == "f64"):
        raise form.error("these operand types do not go together")
    saturates, word = d_type == "s32" and form.flag("satfinite"), "b64" if a_type == "f64" else "b32"
    if a_type == "f64":
        form.flag("rn")
    sizes = ((m * 8, d_type), (m * k, a_type), (8 * k, b_type), (m * 8, c_type))
    d, *sources = (
        form.items(operand, elements // WARP_SIZE // _per_register(type_name))
        for operand, (elements, type_name) in zip(operands[:4], sizes, strict=True)
    )
    writers = [form.writer(item, word) for item in d]
    readers = [[form.reader(item, word) for item in source] for source in sources]

    def run(warp: Warp, lanes: Lanes) -> None:
        a, b, c = ([read(warp.registers) for read in source] for source in readers)
        left, right = _inputs(a, a_type, m), _inputs(b, b_type, 8)
        if read_scales:
            left, right = map(scaled, (left, right), read_scales(warp, lanes))
        # As [block of 8 rows, lane, column of the lane's pair]. Only f16 keeps a pair in one register.
        total = (left @ right.T).reshape(-1, WARP_SIZE, 2)
        addend = values_of(np.concatenate(c), c_type)
        total += addend.reshape(total.shape) if c_type == "f16" else addend.reshape(-1, 2, WARP_SIZE).transpose(0, 2, 1)
        result = rounded(total if d_type == "f16" else total.transpose(0, 2, 1), d_type, saturates)
        for write, value in zip(writers, result.ravel().view(STORAGE[word]).reshape(-1, WARP_SIZE), strict=True):
            write(warp, lanes, value)

    return run


@decodes("movmatrix")
def _transpose(form: Form) -> Run:
    form.aligned()
    for modifier in ("m8n8", "trans", "b16"):
        form.need(modifier)
    return form.elementwise(lambda a: a.view(np.uint16).reshape(8, 8).T.ravel().view(np.uint32), "b32", "b32")
