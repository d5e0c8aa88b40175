"""Runs calls on host arrays in the simulator."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from tmajit.backends.cuda.tensor_maps import TensorMap
from tmajit.ir import dtypes as dt
from tmajit.ir.errors import ArgumentError
from tmajit.ir.hardware.targets import DEFAULT_TARGET, target_named
from tmajit.language.core.argument_classes import ALIGNMENT
from tmajit.runtime.arguments.call import Call
from tmajit.runtime.arrays import Array, layout_of
from tmajit.runtime.forking import NO_FORK
from tmajit.runtime.launch.executable import Executable
from tmajit.runtime.launch.host_program import pack


@dataclass
class Simulation:
    """The settings of a `simulate` block, and what has run in it."""

    target: str = DEFAULT_TARGET
    seed: int = 0
    sms: int = 4
    max_steps: int | None = None
    counts: Counter[str] = field(default_factory=Counter)  # executed PTX opcodes, spelled in full


_active: ContextVar[Simulation | None] = ContextVar("simulation", default=None)


@contextmanager
def simulate(
    target: str = DEFAULT_TARGET, *, seed: int = 0, sms: int = 4, max_steps: int | None = None
) -> Iterator[Simulation]:
    """Sets up the simulator for the calls on host arrays inside the block.

    `seed` picks the order in which warps run and copies land, `sms` is the size of the simulated GPU, and `max_steps`
    stops a kernel that never ends. What it yields counts the instructions that ran.
    """
    for name, value, least in (("seed", seed, 0), ("sms", sms, 1), ("max_steps", max_steps, 1)):
        is_valid = isinstance(value, int | np.integer) and value >= least
        if not is_valid and not (name == "max_steps" and value is None):
            raise ArgumentError(f"{name} is an int of at least {least}, got {value!r}", fix="pass one, or leave it out")
    simulation = Simulation(target_named(target).name, int(seed), int(sms), max_steps)
    token = _active.set(simulation)
    try:
        yield simulation
    finally:
        _active.reset(token)


def active() -> Simulation | None:
    return _active.get()


@cache
def _announce() -> None:
    message = "tmajit: host arrays run in the simulator; pass GPU arrays for speed, or use tj.simulate() to hide this"
    print(message, file=sys.stderr)


def run(executable: Executable, call: Call, before_launch: Callable[[], None]) -> None:
    with NO_FORK:
        import numpy.ma  # noqa: F401  (or np.unique imports it in the middle of a run)

        from tmajit.backends import sim

    simulation = active() or Simulation()
    program, log = executable.host.program, executable.log
    hidden = [_zeroed_words(log.words)] if log else []
    resident_blocks = max(simulation.sms // program.cluster, 1) * program.cluster
    launch = executable.host.evaluate(call, hidden, simulation.sms, resident_blocks)
    before_launch()
    if launch.is_empty:
        return
    if active() is None:
        _announce()
    arguments, names = (*call.arguments, *hidden), (*call.names, "the print and assert log")
    args: list[Any] = []
    labels = []
    for param, value in zip(program.params, launch.params, strict=True):
        step = program.steps[param.step]
        index = step.attrs.get("index")
        labels.append(f"parameter {len(args)}" if index is None else names[index])
        if step.op in ("pointer", "tensor_map"):
            array = arguments[step.attrs["index"]]
            assert isinstance(array, Array)
            args.append(_simulated_map(value, array) if isinstance(value, TensorMap) else array.as_numpy())
        else:
            assert not isinstance(value, TensorMap)
            args.append(np.frombuffer(pack(value, param.kind), dt.BY_NAME[param.kind].dtype)[0])
    limit: dict[str, Any] = {} if simulation.max_steps is None else {"max_steps": simulation.max_steps}
    try:
        result = sim.run_ptx(
            program.ptx,
            args,
            grid=launch.grid,
            block=(program.threads, 1, 1),
            shared_bytes=program.shared_bytes,
            cluster=(program.cluster, 1, 1) if program.cluster > 1 else None,
            entry=program.entry,
            seed=simulation.seed,
            strict=True,
            names=labels,
            **limit,
        )
        simulation.counts.update(result.counts)
    finally:
        # What was printed before a race or a deadlock helps to find it, and a failed assert is the likelier cause.
        if log:
            log.report(hidden[0].as_numpy())


def _zeroed_words(count: int) -> Array:
    storage = np.zeros(count + ALIGNMENT // 8, np.int64)
    words = storage[-storage.ctypes.data % ALIGNMENT // 8 :][:count]
    return Array(words.ctypes.data, layout_of((count,), (1,), dt.int64), words)


def _simulated_map(tensor_map: TensorMap, array: Array) -> object:
    from tmajit.backends import sim

    form = tensor_map.format
    return sim.TensorMap(
        array.as_numpy(),
        form.dtype_code,
        tensor_map.address,
        tensor_map.dims,
        tensor_map.strides,
        form.box,
        form.element_strides,
        form.swizzle,
        fill_nan=form.fill_nan,
        lower=form.lower,
        upper=form.upper,
    )
