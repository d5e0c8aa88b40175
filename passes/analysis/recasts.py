"""What serves a dot that the tensor cores do not take as it is: another type, or well-tiled multiply-adds."""

from typing import Any

from tmajit.ir.core import Kernel, Op
from tmajit.ir.dtypes import DType, bfloat16, float16, float32
from tmajit.ir.hardware.atoms import FLOAT8
from tmajit.ir.hardware.targets import Target

PRODUCTS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))  # of the pieces of two float32 operands, smallest first
_LEAST_TILED = 64 * 64
_LEAST_GAIN = 2  # in the nominal rate, as cutting the pieces takes time too
_LEAST_SIDE, _LEAST_DEPTH = 32, 16
_RESULTS = (32 * 64, 128 * 128)  # elements: fewer do not pay, and more leave no registers for a second sum
_MOST_OPERANDS = 256 * 64


def stand_in(dot: Op, target: Target) -> DType | None:
    """The type in which the tensor cores can compute a dot that they do not take as it is."""
    dtype = dot.operands[0].dtype
    if dtype in FLOAT8 and target.atom_for(dtype) is None:
        return float16
    rate = target.mma.bits_per_cycle / bfloat16.bits / len(PRODUCTS)
    pays = dtype is float32 and not dot.get("precision") and rate >= _LEAST_GAIN * target.fmas_per_cycle
    return bfloat16 if pays else None


def suits_pieces(m: Any, n: Any, k: Any) -> Any:
    """Takes numbers or arrays."""
    is_large = (m >= _LEAST_SIDE) & (n >= _LEAST_SIDE) & (k >= _LEAST_DEPTH) & (m * n >= _RESULTS[0])
    return is_large & (m * n <= _RESULTS[1]) & ((m + n) * k <= _MOST_OPERANDS)


def recast_in(kernel: Kernel, target: Target) -> list[Op]:
    """If one float32 dot stays with multiply-adds, it sets the pace, and needs the warps of many blocks."""
    stand_ins = {dot: stand_in(dot, target) for dot in kernel.find("dot")}
    cut = [dot for dot, dtype in stand_ins.items() if dtype is bfloat16]
    all_suit = all(suits_pieces(dot.result.shape[0], dot.result.shape[1], dot.operands[0].shape[1]) for dot in cut)
    return [dot for dot, dtype in stand_ins.items() if dtype is float16 or (dtype is bfloat16 and all_suit)]


def suits_tiling(m: Any, n: Any) -> Any:
    """Whether a dot by multiply-adds is large enough for rings, and for a square block of the result in each thread."""
    return (m >= _LEAST_SIDE) & (n >= _LEAST_SIDE) & (m * n >= _LEAST_TILED)


def is_tiled(dot: Op) -> bool:
    return dot.operands[0].dtype is float32 and suits_tiling(*dot.result.shape) and not dot.get("rare")
