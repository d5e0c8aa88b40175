"""`run_ptx`: checks a launch, binds its arguments and runs its clusters."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from tmajit.ir.errors import ArgumentError

from . import limits
from .arguments import Argument, bind
from .loader import load_program
from .machine import Launch, Shape
from .memory import SHARED_START, GlobalMemory
from .program import Program
from .progress import Progress
from .scheduler import run_grid
from .syntax import MARKER, Variable
from .variables import initialise, size_in_bytes
from .vector_clocks import Timeline

DEFAULT_MAX_STEPS = 2_000_000
MAX_THREADS = 1024
MAX_GRID = ((1 << 31) - 1, 65535, 65535)
MAX_CLUSTER_CTAS = 16


@dataclass(frozen=True)
class Result:
    """What ran in a launch."""

    counts: Counter[str]  # how often a warp ran each opcode, spelled in full
    lines: frozenset[int]  # the PTX lines that ran
    steps: int  # instructions that warps stepped over, those with a false predicate included


def run_ptx(
    ptx: str,
    args: Sequence[Argument],
    grid: int | Sequence[int] = (1, 1, 1),
    block: int | Sequence[int] = (128, 1, 1),
    shared_bytes: int = 0,
    cluster: int | Sequence[int] | None = None,
    entry: str | None = None,
    seed: int = 0,
    strict: bool = False,
    max_steps: int = DEFAULT_MAX_STEPS,
    names: Sequence[str] | None = None,
    unwritten: Mapping[int, np.ndarray] | None = None,
) -> Result:
    """Runs a kernel on the CPU, in place on its numpy arguments, and raises at the first race, deadlock or fault.

    Args:
        ptx: The text of a whole PTX module.
        args: One for each parameter. An array passes its address, a Python number takes the parameter's type, and a
            tensor map, a numpy scalar or `bytes` of the parameter's size pass bit for bit.
        grid: The number of CTAs, as one to three integers.
        block: The number of threads in a CTA, likewise.
        shared_bytes: Dynamic shared memory for each CTA.
        cluster: The number of CTAs in a cluster. By default, the kernel's `.reqnctapercluster`.
        entry: The kernel's name, if the module has several.
        seed: Picks the order in which warps run and copies finish.
        strict: Also demands the fences that the ISA asks for and other compilers leave out.
        max_steps: The most instructions that any one warp may run.
        names: A name for each argument, for reports.
        unwritten: By address, a flag for each byte from there on that nothing has written yet. Reading such a byte
            is a fault, and writing it clears its flag.

    Raises:
        RaceError: Two accesses conflict, and nothing orders them.
        DeadlockError: No thread can go on, or a warp has reached `max_steps`.
        KernelFault: The kernel used a bad address, broke a hardware rule or failed an assertion.
        CompileError: The PTX is malformed, or uses something that is not modelled.
        ArgumentError: The arguments or the launch do not fit the kernel.
    """
    if not isinstance(ptx, str):
        raise ArgumentError(f"ptx must be a str, got {type(ptx).__name__}")
    program, runs = load_program(ptx, entry)
    grid, block = _shape("grid", grid), _shape("block", block)
    required = program.entry.directives.get("reqnctapercluster")
    cluster = _shape("cluster", (required or 1) if cluster is None else cluster)
    _check_launch(program, grid, block, cluster, shared_bytes)
    with np.errstate(all="ignore"):
        parameters, arrays = bind(program, args, names)
        timeline = Timeline()
        memory = GlobalMemory(timeline, arrays, unwritten or {})
        launch = Launch(
            program=program,
            runs=runs,
            grid=grid,
            block=block,
            cluster_shape=cluster,
            shared_bytes=shared_bytes,
            strict=strict,
            max_steps=max_steps,
            random=random.Random(seed),
            timeline=timeline,
            memory=memory,
            parameters=parameters,
            global_addresses=_create_globals(program, memory),
            buffers=program.static_buffers
            + [replace(buffer, start=buffer.start + program.shared_end) for buffer in program.buffers],
            executed=[0] * len(program.code),
            progress=Progress(program.entry.name, prod(grid) // prod(cluster), prod(cluster)),
        )
        try:
            run_grid(launch)
        finally:
            launch.progress.close()
    counts: Counter[str] = Counter()
    lines = set()
    for instruction, count in zip(program.code, launch.executed, strict=True):
        if count and not instruction.opcode.startswith(MARKER):
            counts[instruction.opcode] += count
            lines.add(instruction.line)
    return Result(counts, frozenset(lines), launch.steps)


def _create_globals(program: Program, memory: GlobalMemory) -> dict[Variable, int]:
    """Gives each global and constant variable fresh memory with its initial value. Returns their addresses."""
    arrays = {
        variable: memory.allocate(f"`{variable.name}`", size_in_bytes(variable), variable.space == "global")
        for variable in program.globals
    }
    addresses = {variable.name: data.ctypes.data for variable, data in arrays.items()}
    addresses |= {routine.function.name: routine.address for routine in program.routines}
    for variable, data in arrays.items():
        initialise(variable, data, addresses.get)
    return {variable: data.ctypes.data for variable, data in arrays.items()}


def _shape(name: str, value: int | Sequence[int]) -> Shape:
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
    if prod(cluster) > 1 and not limits.has_clusters(program.module.target):
        raise ArgumentError(f"{program.module.target} has no clusters, got {cluster}")
    if any(ctas % size for ctas, size in zip(grid, cluster, strict=True)):
        raise ArgumentError(f"the grid {grid} is not a whole number of clusters of {cluster}")
    available = limits.shared_bytes(program.module.target) - (program.shared_end - SHARED_START)
    if not isinstance(shared_bytes, int | np.integer) or not 0 <= shared_bytes <= available:
        raise ArgumentError(f"shared_bytes must be between 0 and {available}, got {shared_bytes!r}")
