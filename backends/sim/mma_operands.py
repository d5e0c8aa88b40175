"""The operands of tensor-core instructions: how descriptors lay them out in shared memory, and their values."""

from functools import lru_cache

import ml_dtypes
import numpy as np

from tmajit.ir.errors import KernelFault

from .formats import FLOATS, STORAGE
from .shadow_memory import CELL
from .tensor_map import swizzled

K_BYTES = 32  # the depth of every dense MMA
_ALL_BYTES = np.arange(256, dtype=np.uint8)
_NIBBLE_VALUES = _ALL_BYTES[:16].view(ml_dtypes.float4_e2m1fn).astype(np.float32)
# Three ways to hold e2m1 (PTX ISA, "Packing formats of elements in Tensor and Shared memory").
PACKED_E2M1 = "e2m1"  # two to a byte
PADDED_E2M1 = "e2m1 in half of a cell"  # sixteen in 8 bytes, and then 8 bytes that do not count
WIDENED_E2M1 = "e2m1 in a byte"  # in bits 2 to 5
_BYTE_VALUES = {name: _ALL_BYTES.view(FLOATS[name].dtype).astype(np.float32) for name in ("e4m3", "e5m2")}
_BYTE_VALUES["ue4m3"] = _BYTE_VALUES["e4m3"][_ALL_BYTES & 0x7F]
_BYTE_VALUES["ue8m0"] = _ALL_BYTES.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
_BYTE_VALUES[WIDENED_E2M1] = _NIBBLE_VALUES[_ALL_BYTES >> 2 & 15]


def _field(descriptor: int, low: int) -> int:
    return (descriptor >> low & 0x3FFF) * CELL


@lru_cache(maxsize=2048)
def operand_cells(descriptor: int, span: int, rows: int, element_size: int, is_mn_major: bool) -> np.ndarray:
    """The shared address of each 16 bytes of an operand (PTX ISA, "Shared Memory Matrix Layout").

    K-major operands come row by row, and the others one step of K after another. `span` is the swizzle in bytes.
    """
    start, leading, stride = _field(descriptor, 0), _field(descriptor, 16), _field(descriptor, 32)
    if is_mn_major:
        if rows * element_size % CELL:
            raise KernelFault(f"an MN-major operand must be a multiple of {CELL} bytes wide, got {rows * element_size}")
        k, byte = np.arange(K_BYTES // element_size)[:, None], np.arange(0, rows * element_size, CELL)
        if span:
            offsets = byte % span + byte // span * leading + k % 8 * span + k // 8 * stride
        else:
            offsets = byte // CELL * stride + k % 8 * CELL + k // 8 * leading
    else:
        row, half = np.arange(rows)[:, None], np.arange(2)
        offsets = row % 8 * (span or CELL) + row // 8 * stride + half * (CELL if span else leading)
    return swizzled(start + offsets.ravel(), span, base_offset=descriptor >> 49 & 7)


def wide_atom_cells(descriptor: int, rows: int) -> np.ndarray:
    """The same for MN-major tf32, whose 128-byte swizzle moves atoms of 32 bytes within groups of four rows."""
    k, byte = np.arange(K_BYTES // 4)[:, None], np.arange(0, rows * 4, CELL)
    offsets = byte % 128 + byte // 128 * _field(descriptor, 16) + k % 4 * 128 + k // 4 * _field(descriptor, 32)
    addresses = _field(descriptor, 0) + offsets.ravel()
    return addresses ^ (addresses >> 2 & 0x60)


def size_of(type_name: str) -> int:
    """In bytes, where layouts treat e2m1 as they do the 8-bit types."""
    return 1 if type_name.startswith(PACKED_E2M1) else STORAGE[type_name].itemsize


def values_of(data: np.ndarray, type_name: str) -> np.ndarray:
    """Raw operand data as float64, which holds every input type and every int8 dot product exactly."""
    if type_name in _BYTE_VALUES:
        return _BYTE_VALUES[type_name].take(data.view(np.uint8)).astype(np.float64)
    if type_name in (PACKED_E2M1, PADDED_E2M1):
        pairs = data.view(np.uint8)
        if type_name == PADDED_E2M1:
            pairs = pairs.reshape(-1, CELL)[:, : CELL // 2]
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*data.shape[:-1], -1)
        return _NIBBLE_VALUES.take(codes).astype(np.float64)
    if type_name == "tf32":
        return (data.view(np.uint32) & 0xFFFF_E000).view(np.float32).astype(np.float64)  # the low bits are ignored
    if type_name in FLOATS:
        return FLOATS[type_name].decode(data)
    return data.view(STORAGE[type_name]).astype(np.float64)


def operand_matrix(data: np.ndarray, type_name: str, rows: int, is_mn_major: bool) -> np.ndarray:
    """The cells of `operand_cells` as a matrix of `rows` by K."""
    values = values_of(data, type_name)
    return values.reshape(-1, rows).T if is_mn_major else values.reshape(rows, -1)


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b.T`, in slabs too small for the BLAS to wake its threads for."""
    return (a.reshape(-1, 16, a.shape[1]) @ np.ascontiguousarray(b.T)).reshape(len(a), len(b))


def rounded(total: np.ndarray, type_name: str, saturates: bool = False) -> np.ndarray:
    """A sum in the accumulator's type. Tensor cores truncate one in float32, so the errors of a long sum add up."""
    if type_name == "f32":
        nearest = total.astype(np.float32)
        is_beyond = (np.abs(nearest) > np.abs(total)) & np.isfinite(nearest)
        return (nearest.view(np.uint32) - is_beyond).view(np.float32)
    if type_name != "s32":
        return total.astype(FLOATS[type_name].dtype)
    return (np.clip(total, -(1 << 31), (1 << 31) - 1) if saturates else total).astype(np.int64).astype(np.int32)
