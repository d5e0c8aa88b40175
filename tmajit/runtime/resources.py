"""What a compiled kernel takes of an SM, and the warnings about kernels that will be slow."""

import re
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

from tmajit.backends.cuda import driver
from tmajit.backends.cuda.functions import Function
from tmajit.ir.errors import PerformanceWarning
from tmajit.ir.program import Program

_HARMLESS_SPILL_BYTES = 256  # ptxas puts this much aside around a loop, and keeps the loop itself in registers


@dataclass(frozen=True)
class Resources:
    """`registers` and `spill_bytes` are per thread, and None if neither ptxas nor a GPU of the target is at hand."""

    registers: int | None
    spill_bytes: int | None
    shared_bytes: int
    tensor_memory_columns: int

    def __str__(self) -> str:
        parts = [f"{self.shared_bytes} bytes of shared memory"]
        if self.tensor_memory_columns:
            parts.append(f"{self.tensor_memory_columns} columns of tensor memory")
        if self.registers is None:
            return f"{', '.join(parts)}; registers and spills are known only with ptxas or a GPU"
        return ", ".join(
            [f"{self.registers} registers a thread at launch", f"{self.spill_bytes} bytes spilled", *parts]
        )


def resources_of(program: Program) -> Resources:
    from tmajit.backends.cuda import toolkit  # it loads subprocess, which `import tmajit` should not

    registers = spill_bytes = None
    if toolkit.find("ptxas"):
        log = toolkit.assemble(program.ptx, program.target).log
        registers = int(re.findall(r"Used (\d+) registers", log)[0])
        spill_bytes = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    elif driver.available():
        devices = map(driver.device, range(driver.device_count()))
        if device := next((each for each in devices if each.target.name == program.target), None):
            function = Function(device, program)
            registers, spill_bytes = function.registers, function.spill_bytes
    return Resources(registers, spill_bytes, program.shared_bytes, program.tensor_memory_columns)


def spill_warnings(program: Program, spill_bytes: int) -> list[str]:
    """For spills that the compiler did not foresee."""
    if spill_bytes <= _HARMLESS_SPILL_BYTES or program.warnings:
        return []
    return [f"{program.entry} spills {spill_bytes} bytes a thread from registers to memory; use smaller tiles"]


class Warner:
    """Gives each of one kernel's warnings once, whatever Python's filters would repeat."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message not in self._given:
                self._given.add(message)
                warnings.warn(f"tmajit: {message}", PerformanceWarning, stacklevel=_level_of_caller())


def _level_of_caller() -> int:
    """Makes a warning point at the user's call."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "tmajit":
        level, frame = level + 1, frame.f_back
    return level
