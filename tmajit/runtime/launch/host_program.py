"""Evaluates a program's host steps: from a call's arguments to its grid and parameters."""

from collections.abc import Callable, Sequence
from ctypes import c_double, c_float
from typing import Any, NamedTuple

from tmajit.backends.cuda.tensor_maps import MapFormat, TensorMap
from tmajit.ir.errors import ArgumentError
from tmajit.ir.hardware.targets import MAX_GRID
from tmajit.ir.program import Program, Step
from tmajit.runtime.arguments.call import Call
from tmajit.runtime.arrays import Argument

_WRAP = "({} + 2**63) % 2**64 - 2**63"
_EXPRESSIONS = {
    "num_sms": "num_sms",
    "resident_blocks": "resident_blocks",
    "add": _WRAP.format("{0} + {1}"),
    "sub": _WRAP.format("{0} - {1}"),
    "mul": _WRAP.format("{0} * {1}"),
    "floordiv": _WRAP.format("({0} // {1} if {1} else 0)"),
    "mod": "{0} % {1} if {1} else 0",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "eq": "1 if {0} == {1} else 0",
    "ne": "1 if {0} != {1} else 0",
    "lt": "1 if {0} < {1} else 0",
    "le": "1 if {0} <= {1} else 0",
    "select": "{1} if {0} else {2}",
    "require": "{0}",
    "tensor_map": "None",
}
_ARRAY_FIELDS = {"size": "shape", "stride": "strides"}
_INTEGER_BYTES = {"i32": 4, "i64": 8}
_FLOAT_PARTS = {"f32": slice(0, 4), "f64": slice(4, 12)}  # of `float_bytes`


class Launch(NamedTuple):
    grid: tuple[int, int, int]
    params: list[int | float | TensorMap]  # empty, like the grid, when there is nothing to run

    @property
    def is_empty(self) -> bool:
        return 0 in self.grid


class Evaluator:
    """Runs a list of steps."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._compute = _compile(steps)
        self._requirements = {position: step.attrs for position, step in enumerate(steps) if step.op == "require"}

    def values(
        self, call: Call, hidden: Sequence[Argument] = (), num_sms: int = 0, resident_blocks: int = 0
    ) -> Sequence[Any]:
        """Each step's value. Raises ArgumentError at the first `require` that fails."""
        values = self._compute((*call.arguments, *hidden), num_sms, resident_blocks)
        for position, attrs in self._requirements.items():
            if not values[position]:
                fix = attrs.get("fix") or "pass arguments that meet this condition"
                raise ArgumentError(f"{attrs['message']}\n    in the call {call}", fix=fix)
        return values


class HostProgram:
    """The host part of one program."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._steps = Evaluator(program.steps)
        self._formats = {
            position: MapFormat.of(step.attrs, map_rank(step))
            for position, step in enumerate(program.steps)
            if step.op == "tensor_map"
        }
        self.bases = _bases(program)
        # Steps do no arithmetic on floats, so each float parameter is an argument: (slot, that argument, part).
        self.floats = [
            (slot, program.steps[param.step].attrs["index"], _FLOAT_PARTS[param.kind])
            for slot, param in enumerate(program.params)
            if param.kind in _FLOAT_PARTS
        ]

    def evaluate(self, call: Call, hidden: Sequence[Argument], num_sms: int, resident_blocks: int) -> Launch:
        """Raises ArgumentError for a call that the kernel or the hardware would refuse."""
        program = self.program
        values = self._steps.values(call, hidden, num_sms, resident_blocks)
        x, y, z = (values[position] for position in program.grid)
        if min(x, y, z) <= 0:
            return Launch((0, 0, 0), [])
        _check_grid(call, (x, y, z), program.cluster)
        params = [
            self._tensor_map(call, param.step, values) if param.kind == "map" else values[param.step]
            for param in program.params
        ]
        return Launch((x, y, z), params)

    def _tensor_map(self, call: Call, position: int, values: Sequence[Any]) -> TensorMap:
        step = self.program.steps[position]
        address, *numbers = (values[operand] for operand in step.operands)
        rank = map_rank(step)
        tensor_map = TensorMap(self._formats[position], address, tuple(numbers[:rank]), tuple(numbers[rank:]))
        broken = tensor_map.broken_rule()
        if broken:
            name = call.names[step.attrs["index"]]
            raise ArgumentError(f"{call.kernel}, argument {name!r}: a tensor map needs {broken[0]}", fix=broken[1])
        return tensor_map


def map_rank(step: Step) -> int:
    return len(step.operands) // 2


def float_bytes(value: float) -> bytes:
    """As a float32 and then as a float64: a kernel may take an argument in either width, or in both."""
    return bytes(c_float(value)) + bytes(c_double(value))


def pack(value: int | float, kind: str) -> bytes:
    """A scalar parameter's bytes."""
    if kind in _FLOAT_PARTS:
        return float_bytes(value)[_FLOAT_PARTS[kind]]
    size = _INTEGER_BYTES[kind]
    return (int(value) % 256**size).to_bytes(size, "little")


def _check_grid(call: Call, grid: tuple[int, int, int], cluster: int) -> None:
    for axis, blocks, limit in zip("xyz", grid, MAX_GRID, strict=True):
        if blocks > limit:
            raise ArgumentError(
                f"{call}: the grid has {blocks} blocks along {axis}, and the limit is {limit}",
                fix="use larger tiles, or fold that axis into x" if axis != "x" else "use larger tiles",
            )
    if grid[0] % cluster:
        raise ArgumentError(
            f"{call}: a grid of {grid[0]} blocks along x is not a multiple of the cluster size {cluster}",
            fix=f"round the grid up to {grid[0] + -grid[0] % cluster} and let the extra blocks skip their stores",
        )


def _compile(steps: Sequence[Step]) -> Callable[[Sequence[Argument], int, int], Sequence[Any]]:
    """Straight-line Python for the steps. They may come from disk, so only integers from them enter the source."""
    lines = ["def values(arguments, num_sms, resident_blocks):"]
    lines += [f"    v{position} = {_expression(step, position)}" for position, step in enumerate(steps)]
    lines.append(f"    return [{', '.join(f'v{position}' for position in range(len(steps)))}]")
    namespace: dict[str, Any] = {"__builtins__": {}, "constants": [step.attrs.get("value") for step in steps]}
    exec(compile("\n".join(lines), "<tmajit launch>", "exec"), namespace)
    return namespace["values"]


def _expression(step: Step, position: int) -> str:
    if step.op == "const":
        return f"constants[{position}]"
    if step.op not in ("pointer", "arg"):
        return _EXPRESSIONS[step.op].format(*(f"v{int(operand)}" for operand in step.operands))
    argument = f"arguments[{int(step.attrs['index'])}]"
    if step.op == "pointer":
        return f"{argument}.address"
    if step.attrs["field"] == "value":
        return argument
    return f"{argument}.{_ARRAY_FIELDS[step.attrs['field']]}[{int(step.attrs['axis'])}]"


def _bases(program: Program) -> list[int | None] | None:
    """For each parameter, the argument whose address it moves with, if any.

    None if an address is used in any other way than by adding an offset: then no launch can be reused for new arrays.
    """
    bases: list[int | None] = []
    for step in program.steps:
        moving = [place for place, operand in enumerate(step.operands) if bases[operand] is not None]
        if step.op == "pointer":
            bases.append(step.attrs["index"])
        elif not moving:
            bases.append(None)
        elif (step.op == "add" and len(moving) == 1) or (step.op in ("sub", "tensor_map") and moving == [0]):
            bases.append(bases[step.operands[moving[0]]])
        else:
            return None
    narrowed = any(bases[param.step] is not None and param.kind not in ("map", "i64") for param in program.params)
    if narrowed or any(bases[position] is not None for position in program.grid):
        return None
    return [bases[param.step] for param in program.params]
