"""What the block-scaled forms of mma.sync and tcgen05.mma have in common (PTX ISA, "Block Scaling")."""

import numpy as np

from ..decode import Form
from ..mma_operands import values_of

# For each kind, the types that its scales can have, by how many of them a row has in one instruction.
SCALED_KINDS: dict[str, dict[int, tuple[str, ...]]] = {
    "kind::mxf8f6f4": {1: ("ue8m0",)},
    "kind::mxf4": {2: ("ue8m0",)},
    "kind::mxf4nvf4": {2: ("ue8m0",), 4: ("ue8m0", "ue4m3")},
}
PACKING_KINDS = ("kind::mxf4", "kind::mxf4nvf4")  # their elements lie two to a byte, so K is 64


def take_scale_count(form: Form, kind: str) -> int:
    """How many scales a row has in one instruction."""
    form.need("block_scale")
    depth = 64 if kind in PACKING_KINDS else 32
    counts = {
        name: count for count in SCALED_KINDS[kind] for name in (f"scale_vec::{count}X", f"block{depth // count}")
    }
    if len(SCALED_KINDS[kind]) > 1:
        return counts[form.need(*counts)]
    return counts[form.take(*counts) or next(iter(counts))]


def scales_in(words: np.ndarray, first_byte: int, count: int, type_name: str) -> np.ndarray:
    """The scales of each row, from that row's word."""
    return values_of(words.copy().view(np.uint8).reshape(-1, 4)[:, first_byte : first_byte + count], type_name)


def scaled(matrix: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return matrix * scales.repeat(matrix.shape[1] // scales.shape[1], axis=1)
