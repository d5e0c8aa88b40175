"""A compiled kernel: its PTX, and the host part from which every launcher is generated.

All fields are plain data, so a program can be stored as JSON and launched without the compiler.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Step(NamedTuple):
    """One host value. `operands` are the positions of earlier steps.

    const {value}; pointer {index} (an address); arg {index, field, axis?}; num_sms; resident_blocks.
    add, sub, mul, floordiv, mod, min, max, and, or, eq, ne, lt, le, select: as in `ops`, on int64, with bools as 0, 1.
    require (condition) {message}: refuse the call if it is 0.
    tensor_map (address, *dims, *strides) {dtype_code, box, element_strides, swizzle, l2_promotion, fill_nan, lower?,
        upper?}: in the driver's terms, innermost first, with strides in bytes for all but the first dimension;
        swizzle and l2_promotion are in bytes; for im2col, box is (channels, pixels).
    """

    op: str
    operands: tuple[int, ...]
    attrs: dict[str, Any]


class Param(NamedTuple):
    step: int
    kind: str  # "map", or the short name of a dtype: "i32", "i64", "f32" or "f64"


@dataclass(frozen=True)
class Program:
    entry: str
    target: str
    ptx: str
    steps: tuple[Step, ...]
    params: tuple[Param, ...]
    grid: tuple[int, int, int]  # positions of steps; nothing is launched if one of them is 0 or less
    threads: int
    cluster: int  # blocks along x; the PTX declares it too
    shared_bytes: int
    dependent_launch: bool  # it runs griddepcontrol.wait, so it may start before the kernel ahead of it ends
    written: tuple[int, ...]  # the arguments that it may write
    explanation: str
    tensor_memory_columns: int = 0
    warnings: tuple[str, ...] = ()  # what makes it far slower than it could be
