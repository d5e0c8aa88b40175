"""Runs PTX on the CPU and reports races, deadlocks and faults. It takes nothing from the compiler but the text.

The modules form layers, which pyproject.toml lists from the top: `run` starts a launch, `loader` decodes the text with
the help of `instructions`, and `scheduler` steps the warps of `machine`. Below them lie the memories, and the
`shadow_memory` and `vector_clocks` that find races.
"""

from .arguments import Argument
from .run import Result, run_ptx
from .tensor_map import TensorMap, im2col_map, tiled_map

__all__ = ["Argument", "Result", "TensorMap", "im2col_map", "run_ptx", "tiled_map"]
