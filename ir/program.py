"""A compiled kernel: its PTX, and the host part from which every launcher is generated.

All fields are plain data, so a program can be stored as JSON and launched without the compiler.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tmajit.ir.steps import Step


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
