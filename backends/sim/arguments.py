"""Puts a launch's arguments into the kernel's parameters."""

from collections.abc import Sequence

import numpy as np

from tmajit.ir.errors import ArgumentError

from .formats import FLOATS, STORAGE, UNSIGNED
from .memory import ParameterMemory
from .program import Program
from .syntax import Variable
from .tensor_map import MAP_BYTES, TensorMap
from .variables import size_in_bytes

Argument = np.ndarray | TensorMap | int | float | np.generic | bytes


def bind(
    program: Program, args: Sequence[Argument], names: Sequence[str] | None
) -> tuple[ParameterMemory, list[tuple[str, np.ndarray]]]:
    """The parameter memory, and the arrays that the kernel may touch with their names."""
    declared = program.entry.parameters
    if len(args) != len(declared):
        listed = ", ".join(f"{parameter.name} (.{parameter.type})" for parameter in declared)
        raise ArgumentError(
            f"PTX line {program.entry.line}: {program.entry.name} takes {len(declared)} arguments, got {len(args)}",
            fix=f"pass one for each of: {listed}" if declared else None,
        )
    if names is not None and len(names) != len(args):
        raise ArgumentError(f"names must have one string for each of the {len(args)} arguments, got {len(names)}")
    memory = ParameterMemory(program.parameter_bytes)
    arrays = []
    for index, (parameter, value) in enumerate(zip(declared, args, strict=True)):
        name = f"argument {index}" if names is None else f"`{names[index]}`"
        data = _parameter_bytes(parameter, value)
        if data is None or len(data) != size_in_bytes(parameter):
            got = repr(value) if isinstance(value, int | float | np.generic) else f"a {type(value).__name__}"
            raise ArgumentError(
                f"PTX line {program.entry.line}: {name} is {got}, which does not fit the parameter {parameter.name} "
                f"(.{parameter.type}, {size_in_bytes(parameter)} bytes)",
                fix=f"arrays go to 64-bit parameters, tensor maps to those of {MAP_BYTES} bytes, numbers to any",
            )
        memory.data[program.offsets[parameter] :][: len(data)] = np.frombuffer(data, np.uint8)
        if isinstance(value, np.ndarray | TensorMap):
            arrays.append((name, value.array if isinstance(value, TensorMap) else value))
    return memory, arrays


def _parameter_bytes(parameter: Variable, value: Argument) -> bytes | None:
    size = size_in_bytes(parameter)
    if isinstance(value, TensorMap):
        return value.encode()
    if isinstance(value, np.ndarray):
        is_pointer = parameter.type != "f64" and not value.dtype.hasobject
        return value.ctypes.data.to_bytes(8, "little") if is_pointer else None
    if isinstance(value, bytes):
        return value
    if isinstance(value, np.generic):
        if value.itemsize == size:
            return value.tobytes()
        value = value.item()
    if size not in UNSIGNED or parameter.type not in STORAGE or not isinstance(value, int | float):
        return None
    if parameter.type in FLOATS or (isinstance(value, float) and parameter.type in ("b32", "b64")):
        # LLVM declares a float parameter by its size alone.
        return FLOATS.get(parameter.type, FLOATS[f"f{8 * size}"]).encode(np.array([float(value)])).tobytes()
    if isinstance(value, int) and -(1 << 8 * size - 1) <= value < 1 << 8 * size:
        return (value % (1 << 8 * size)).to_bytes(size, "little")
    return None
