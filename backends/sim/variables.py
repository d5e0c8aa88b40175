"""The sizes, places and initial values of PTX variables."""

from collections.abc import Callable, Iterable

import numpy as np

from tmajit.ir.errors import CompileError

from .formats import STORAGE, UNSIGNED
from .syntax import AddressByte, FloatBits, Name, Number, Variable

MAX_VARIABLE_BYTES = 1 << 30


def size_in_bytes(variable: Variable) -> int:
    element = 16 if variable.type == "b128" else STORAGE[variable.type].itemsize
    size = element * (variable.count or 0)
    if size > MAX_VARIABLE_BYTES:
        raise CompileError(f"the PTX variable `{variable.name}` takes more than {MAX_VARIABLE_BYTES} bytes")
    return size


def lay_out(variables: Iterable[Variable], start: int = 0) -> tuple[dict[Variable, int], int]:
    """The offset of each variable, and the end of the last. Arrays with no size go there."""
    offsets, end = {}, start
    for variable in sorted(variables, key=lambda variable: variable.count is None):
        align = variable.align or size_in_bytes(variable) // (variable.count or 1) or 16
        offsets[variable] = -(-end // align) * align
        end = offsets[variable] + size_in_bytes(variable)
    return offsets, end


def literal_value(operand: Number, dtype: np.dtype) -> np.ndarray | None:
    """A literal as an array of one element, or None if it cannot have the type."""
    if isinstance(operand, FloatBits):
        bits = np.array([operand.bits], UNSIGNED[operand.size])
        if operand.size == dtype.itemsize:
            return bits.view(dtype)
        operand = float(bits.view(f"f{operand.size}")[0])
    if dtype.kind == "f":
        return np.array([operand], dtype)
    return None if isinstance(operand, float) else np.array([operand % (1 << 64)], np.uint64).astype(dtype)


def names_in(variable: Variable) -> list[str]:
    """The variables and functions that its initial value points to."""
    items = (item.name if isinstance(item, AddressByte) else item for item in variable.initial)
    return [item.text for item in items if isinstance(item, Name)]


def initialise(variable: Variable, data: np.ndarray, address_of: Callable[[str], int | None]) -> None:
    """Writes the variable's initial value into its bytes."""
    dtype = STORAGE.get(variable.type, UNSIGNED[1])
    for place, item in enumerate(variable.initial):
        name = item.name if isinstance(item, AddressByte) else item
        if isinstance(name, Name) and (address := address_of(name.text)) is not None:
            mask = item.mask if isinstance(item, AddressByte) else -1
            item = (address + name.offset & mask) // (mask & -mask or 1)
        value = literal_value(item, dtype) if isinstance(item, Number) else None
        if value is None or place >= (variable.count or 0):
            raise CompileError(f"the simulator cannot evaluate the initial value of `{variable.name}`")
        data.view(dtype)[place] = value[0]
