"""The sizes and initial values of PTX variables."""

import numpy as np

from tmajit.ir.errors import CompileError

from .formats import STORAGE, UNSIGNED
from .syntax import FloatBits, Variable


def size_in_bytes(variable: Variable) -> int:
    element = 16 if variable.type == "b128" else STORAGE[variable.type].itemsize
    return element * (variable.count or 0)


def literal_value(operand: int | float | FloatBits, dtype: np.dtype) -> np.ndarray | None:
    """A literal as an array of one element, or None if it cannot have the type."""
    if isinstance(operand, FloatBits):
        bits = np.array([operand.bits], UNSIGNED[operand.size])
        if operand.size == dtype.itemsize:
            return bits.view(dtype)
        operand = float(bits.view(f"f{operand.size}")[0])
    if dtype.kind == "f":
        return np.array([operand], dtype)
    return None if isinstance(operand, float) else np.array([operand % (1 << 64)], np.uint64).astype(dtype)


def initial_bytes(variable: Variable) -> np.ndarray:
    """A fresh copy of a global or constant variable."""
    size = size_in_bytes(variable)
    backing = np.zeros(size + 256, np.uint8)
    data = backing[-backing.ctypes.data % 256 :][:size]
    for place, item in enumerate(variable.initial):
        dtype = STORAGE.get(variable.type, UNSIGNED[1])
        value = literal_value(item, dtype) if isinstance(item, int | float | FloatBits) else None
        if value is None or place >= (variable.count or 0):
            raise CompileError(f"the simulator cannot evaluate the initial value of `{variable.name}`")
        data.view(dtype)[place] = value[0]
    data.flags.writeable = variable.space == "global"
    return data
