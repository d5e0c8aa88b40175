"""`run_ptx`: checks a launch, binds its arguments and runs its clusters."""

import random
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from tmajit.ir.errors import ArgumentError

from .formats import FLOATS, STORAGE, UNSIGNED
from .machine import Cluster, Launch, Shape
from .memory import SHARED_START, GlobalMemory, PlainMemory
from .program import Program, load_program, size_in_bytes
from .progress import Progress
from .scheduler import run_cluster
from .syntax import MARKER, Variable
from .tensor_map import MAP_BYTES, TensorMap
from .vector_clocks import Timeline

DEFAULT_MAX_STEPS = 2_000_000
MAX_THREADS = 1024
MAX_GRID = ((1 << 31) - 1, 65535, 65535)
MAX_CLUSTER_CTAS = 16
MAX_SHARED_BYTES = 232_448
MAX_RESIDENT_CTAS = 132


@dataclass(frozen=True)
class Result:
    counts: Counter[str]  # how often a warp ran each opcode, spelled in full
    lines: frozenset[int]  # the PTX lines that ran
    steps: int  # instructions that warps stepped over, those with a false predicate included


def run_ptx(
    ptx: str,
    args: Sequence[Any],
    grid: int | Sequence[int] = (1, 1, 1),
    block: int | Sequence[int] = (128, 1, 1),
    shared_bytes: int = 0,
    cluster: int | Sequence[int] | None = None,
    entry: str | None = None,
    seed: int = 0,
    strict: bool = False,
    max_steps: int = DEFAULT_MAX_STEPS,
    names: Sequence[str] | None = None,
) -> Result:
    """Runs a kernel on the CPU, in place on its numpy arguments, and raises at the first race, deadlock or fault.

    `args` are arrays (passed as pointers), numbers and tensor maps; `names` names them in reports. `seed` picks the
    order in which warps run and copies finish. `strict` also demands the fences that only the ISA's letter asks for.
    `max_steps` bounds the instructions of any one warp.
    """
    if not isinstance(ptx, str):
        raise ArgumentError(f"ptx must be a str, got {type(ptx).__name__}")
    program = load_program(ptx, entry)
    grid, block = _shape("grid", grid), _shape("block", block)
    required = program.entry.directives.get("reqnctapercluster")
    cluster = _shape("cluster", (required or 1) if cluster is None else cluster)
    _check_launch(program, grid, block, cluster, shared_bytes)
    with np.errstate(all="ignore"):
        parameters, arrays = _bind(program, args, names)
        variables = {variable: program.initial_bytes(variable) for variable in program.globals}
        arrays += [(f"`{variable.name}`", data) for variable, data in variables.items()]
        timeline = Timeline()
        launch = Launch(
            program=program,
            grid=grid,
            block=block,
            cluster_shape=cluster,
            shared_bytes=shared_bytes,
            strict=strict,
            max_steps=max_steps,
            random=random.Random(seed),
            timeline=timeline,
            memory=GlobalMemory(timeline, arrays),
            parameters=parameters,
            global_addresses={variable: data.ctypes.data for variable, data in variables.items()},
            buffers=program.static_buffers
            + [replace(buffer, start=buffer.start + program.sizes["shared"]) for buffer in program.buffers],
            executed=[0] * len(program.code),
            progress=Progress(program.entry.name, prod(grid) // prod(cluster), prod(cluster)),
        )
        try:
            _run_grid(launch)
        finally:
            launch.progress.close()
    counts: Counter[str] = Counter()
    lines = set()
    for instruction, count in zip(program.code, launch.executed, strict=True):
        if count and not instruction.opcode.startswith(MARKER):
            counts[instruction.opcode] += count
            lines.add(instruction.line)
    return Result(counts, frozenset(lines), launch.steps)


def _run_grid(launch: Launch) -> None:
    """Runs clusters one after another. Only one that spins on global memory makes room for the next."""
    count = launch.progress.clusters
    backwards = launch.random.random() < 0.5
    waiting = iter(reversed(range(count)) if backwards else range(count))
    spinning: deque[Cluster] = deque()
    while True:
        has_room = len(spinning) * prod(launch.cluster_shape) < MAX_RESIDENT_CTAS
        number = next(waiting, None) if has_room else None
        if number is None and not spinning:
            return
        cluster = spinning.popleft() if number is None else Cluster(launch, number)
        if run_cluster(cluster):
            launch.progress.clusters_done += 1
            cluster.dismantle()
        else:
            spinning.append(cluster)


def _shape(name: str, value: Any) -> Shape:
    sizes = list(value) if isinstance(value, Sequence) else [value]
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
        raise ArgumentError(f"{name} must be one to three positive integers, got {value!r}")
    x, y, z = map(int, [*sizes, 1, 1][:3])
    return x, y, z


def _check_launch(program: Program, grid: Shape, block: Shape, cluster: Shape, shared_bytes: int) -> None:
    directives = program.entry.directives
    for name, given, directive in (("block", block, "reqntid"), ("cluster", cluster, "reqnctapercluster")):
        if directive in directives and given != (wanted := _shape(f".{directive}", directives[directive])):
            raise ArgumentError(f"the kernel requires a {name} of {wanted}, got {given}", fix=f"pass {name}={wanted}")
    most_threads = min(prod(directives.get("maxntid", [MAX_THREADS])), MAX_THREADS)
    if prod(block) > most_threads:
        raise ArgumentError(f"a block of this kernel has at most {most_threads} threads, got {prod(block)}")
    if any(size > limit for size, limit in zip(grid, MAX_GRID, strict=True)):
        raise ArgumentError(f"a grid is at most {MAX_GRID}, got {grid}")
    if prod(cluster) > MAX_CLUSTER_CTAS:
        raise ArgumentError(f"a cluster has at most {MAX_CLUSTER_CTAS} CTAs, got {prod(cluster)}")
    if any(ctas % size for ctas, size in zip(grid, cluster, strict=True)):
        raise ArgumentError(f"the grid {grid} is not a whole number of clusters of {cluster}")
    available = MAX_SHARED_BYTES - (program.sizes["shared"] - SHARED_START)
    if not isinstance(shared_bytes, int | np.integer) or not 0 <= shared_bytes <= available:
        raise ArgumentError(f"shared_bytes must be between 0 and {available}, got {shared_bytes!r}")


def _bind(
    program: Program, args: Sequence[Any], names: Sequence[str] | None
) -> tuple[PlainMemory, list[tuple[str, np.ndarray]]]:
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
    memory = PlainMemory("param", program.sizes["param"])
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


def _parameter_bytes(parameter: Variable, value: Any) -> bytes | None:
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
