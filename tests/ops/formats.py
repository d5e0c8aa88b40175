"""The quantised formats in numpy, from their definitions."""

import ml_dtypes
import numpy as np

E2M1, E4M3 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn
GROUPS = {"int4": 128, "fp8": 128, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
AWQ_COLUMNS = [0, 2, 4, 6, 1, 3, 5, 7]  # of each nibble of a word


def saturated(x, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return x.clip(-largest, largest).astype(dtype).astype(np.float32)


def rounded(w, format, group=None):
    """What a matrix becomes, in float32. A group with an infinity or a NaN becomes NaN."""
    rows, size = 128 if format == "fp8" and group is None else 1, group or GROUPS[format]
    padded = np.pad(w.astype(np.float32), ((0, -len(w) % rows), (0, -w.shape[1] % size)))
    blocks = padded.reshape(len(padded) // rows, rows, -1, size)
    largest = np.abs(blocks).max((1, 3), keepdims=True)
    with np.errstate(all="ignore"):
        if format == "int4":
            scales = (largest / np.float32(7.5)).astype(w.dtype).astype(np.float32)
            values = np.rint(blocks.astype(np.float64) * (1 / scales)).clip(-8, 7) * scales
        elif format == "fp8":
            values = saturated(blocks * (1 / (largest / 448)), E4M3) * (largest / 448)
        elif format == "nvfp4":
            overall = np.abs(blocks[np.isfinite(blocks)]).max() / np.float32(6 * 448)
            scales = saturated(largest / 6 / overall, E4M3)
            values = np.where(scales == 0, 0, saturated(blocks * (1 / (scales * overall)), E2M1) * scales * overall)
        else:
            element, highest = (E4M3, 8) if format == "mxfp8" else (E2M1, 2)
            scales = np.ldexp(np.float32(1), np.maximum(np.frexp(largest)[1] - 1 - highest, -127))
            values = saturated(blocks / scales, element) * scales
    values = np.where(largest == 0, 0, np.where(np.isfinite(largest), values, np.nan))
    return values.reshape(padded.shape)[: len(w), : w.shape[1]].astype(np.float32)


def words(nibbles):
    """Eight along the last axis to an int32, the first lowest."""
    eights = nibbles.reshape(*nibbles.shape[:-1], -1, 8).astype(np.uint32)
    return (eights << np.arange(0, 32, 4, np.uint32)).sum(-1, np.uint32).view(np.int32)


def awq_words(nibbles):
    return words(nibbles.reshape(len(nibbles), -1, 8)[:, :, AWQ_COLUMNS].reshape(nibbles.shape))
