"""mma.sync: the synchronous MMA of one warp, and movmatrix."""

import numpy as np

from ..decode import Form, decodes
from ..formats import STORAGE
from ..lanes import WARP_SIZE, Lanes
from ..machine import Run, Warp
from ..mma_operands import rounded, values_of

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
    return max(4 // STORAGE[type_name].itemsize, 1)


@decodes("mma")
def _multiply(form: Form) -> Run:
    form.aligned()
    form.need("row")
    form.need("col")
    d_type, a_type, b_type, c_type = (
        form.need(*_OUTPUTS),
        form.need(*_INPUTS),
        form.need(*_INPUTS),
        form.need(*_OUTPUTS),
    )
    shapes = {f"m{m}n8k{k}": (m, k) for m, k in _SHAPES[STORAGE[a_type].itemsize]}
    m, k = shapes[form.need(*shapes)]
    if STORAGE[a_type].itemsize != STORAGE[b_type].itemsize or (a_type == "f64") != (d_type == c_type == "f64"):
        raise form.error("these operand types do not go together")
    saturates, word = d_type == "s32" and form.flag("satfinite"), "b64" if a_type == "f64" else "b32"
    if a_type == "f64":
        form.flag("rn")
    sizes = ((m * 8, d_type), (m * k, a_type), (8 * k, b_type), (m * 8, c_type))
    d, *sources = (
        form.items(operand, elements // WARP_SIZE // _per_register(type_name))
        for operand, (elements, type_name) in zip(form.operands(4), sizes, strict=True)
    )
    writers = [form.writer(item, word) for item in d]
    readers = [[form.reader(item, word) for item in source] for source in sources]

    def run(warp: Warp, lanes: Lanes) -> None:
        a, b, c = ([read(warp.registers) for read in source] for source in readers)
        # As [block of 8 rows, lane, column of the lane's pair]. Only f16 keeps a pair in one register.
        total = (_inputs(a, a_type, m) @ _inputs(b, b_type, 8).T).reshape(-1, WARP_SIZE, 2)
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
