"""Runs PTX on the CPU and reports races, deadlocks and faults. It takes nothing from the compiler but the text."""

from .run import DEFAULT_MAX_STEPS, Result, run_ptx
from .tensor_map import TensorMap, im2col_map, tiled_map

__all__ = ["DEFAULT_MAX_STEPS", "Result", "TensorMap", "im2col_map", "run_ptx", "tiled_map"]
