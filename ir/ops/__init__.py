"""Every op, one file per family. `declaration` says how to read them."""

from tmajit.ir.ops import channels, control, copies, lines, memory, storage, tensor_cores, tensor_memory, threads, tiles
from tmajit.ir.ops.arithmetic import ARITHMETIC, COMPARISONS, MATH
from tmajit.ir.ops.declaration import OPS, Declaration
from tmajit.ir.ops.kinds import Invalid
from tmajit.ir.ops.memory import EVICTIONS, L2_PROMOTIONS, REDUCE_OPS

__all__ = [
    "ARITHMETIC",
    "COMPARISONS",
    "EVICTIONS",
    "L2_PROMOTIONS",
    "MATH",
    "OPS",
    "REDUCE_OPS",
    "Declaration",
    "Invalid",
    "channels",
    "control",
    "copies",
    "lines",
    "memory",
    "storage",
    "tensor_cores",
    "tensor_memory",
    "threads",
    "tiles",
]
