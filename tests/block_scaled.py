"""Operands in the block-scaled formats, and what they stand for according to ml_dtypes."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

DTYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
}
# The elements of A and of B, the scales, and how many elements share one.
FORMATS = {
    "mxfp8": ("e4m3", "e4m3", "e8m0", 32),
    "mxfp8 e5m2": ("e5m2", "e4m3", "e8m0", 32),
    "mxfp4": ("e2m1", "e2m1", "e8m0", 32),
    "nvfp4": ("e2m1", "e2m1", "e4m3", 16),
    "mxfp8 by mxfp4": ("e4m3", "e2m1", "e8m0", 32),
    "mxfp4 by mxfp8": ("e2m1", "e4m3", "e8m0", 32),
}
_SCALES = {"e8m0": (0.5, 1, 2, 4), "e4m3": (0.5, 1, 1.5, 2, 3)}


def aligned(array: np.ndarray) -> np.ndarray:
    """A copy on 32 bytes, as a device's arrays are, and as TMA needs to pad 4-bit values."""
    room = np.empty(array.nbytes + 32, np.uint8)
    copy = room[-room.ctypes.data % 32 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def arranged(scales: np.ndarray) -> np.ndarray:
    """In blocks of 128 rows by 4, as cuBLAS takes them, each as two rows of 256 bytes."""
    scales = np.pad(scales, [(0, -extent % unit) for extent, unit in zip(scales.shape, (128, 4), strict=True)], "edge")
    rows, columns = scales.shape
    blocks = scales.reshape(rows // 128, 4, 32, columns // 4, 4).transpose(0, 3, 2, 1, 4)
    return np.ascontiguousarray(blocks).reshape(rows // 128, columns // 4, 2, 256)


def pitched(scales: np.ndarray) -> np.ndarray:
    """A copy whose rows start on 16 bytes, with NaN between them."""
    codes = np.pad(scales.view(np.uint8), ((0, 0), (0, -scales.shape[1] % 16)), constant_values=0xFF)
    return aligned(codes).view(scales.dtype)[:, : scales.shape[1]]


@dataclass
class Operand:
    """`rows` x K. Every product and every sum of a few thousand is exact in float32."""

    element: str
    scale: str
    block: int
    elements: np.ndarray
    scales: np.ndarray

    @property
    def stored(self) -> np.ndarray:
        """4-bit elements go two to a byte, the first in the low bits."""
        codes = self.elements.view(np.uint8)
        return aligned(codes[:, ::2] | codes[:, 1::2] << 4 if self.element == "e2m1" else self.elements)

    @property
    def values(self) -> np.ndarray:
        scales = self.scales.astype(np.float64).repeat(self.block, axis=1)
        return self.elements.astype(np.float64) * scales[:, : self.elements.shape[1]]


def operands(name: str, m: int, n: int, k: int, seed: int = 0) -> tuple[Operand, Operand]:
    """A of (m, k), and B of (n, k)."""
    *elements, scale, block = FORMATS[name]
    random = np.random.default_rng(seed)

    def operand(element: str, rows: int) -> Operand:
        values = random.integers(0, 16, (rows, k), np.uint8).view(DTYPES["e2m1"]).astype(np.float32)
        scales = random.choice(_SCALES[scale], (rows, -(-k // block))).astype(DTYPES[scale])
        return Operand(element, scale, block, values.astype(DTYPES[element]), pitched(scales))

    return operand(elements[0], m), operand(elements[1], n)
