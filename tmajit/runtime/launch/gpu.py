"""Runs calls on a GPU: finds the launcher that admits a call, or makes one."""

import ctypes
import hashlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any

from tmajit.backends.cuda import driver
from tmajit.backends.cuda.driver import Device
from tmajit.backends.cuda.functions import Function
from tmajit.ir.errors import ArgumentError
from tmajit.runtime.arguments.call import Call
from tmajit.runtime.arrays import Argument
from tmajit.runtime.arrays.frames import frame_of
from tmajit.runtime.forking import collect_during_pause
from tmajit.runtime.launch import native_code
from tmajit.runtime.launch.allocations import output_positions
from tmajit.runtime.launch.entrance import Entrance
from tmajit.runtime.launch.evaluation import checked_values
from tmajit.runtime.launch.executable import Executable
from tmajit.runtime.launch.launcher import Launcher, code_for
from tmajit.runtime.launch.queueing import queueing_of
from tmajit.runtime.resources import spill_warnings

MAX_LAUNCHERS = 256  # per kernel and set of constants
_THE_CURRENT_CONTEXT = 0
_HEAD_START = 0.002  # seconds in which to reach the driver, before each step has to wait for the GIL

_functions: dict[Hashable, Function] = {}


def loaded(executable: Executable, device: Device) -> list[Function]:
    """Kernels that come to the same program share one module."""
    functions = []
    for number, program in enumerate(executable.programs):
        code = hashlib.sha256(program.ptx.encode()).digest()
        key = device, code, program.threads, program.cluster, program.shared_bytes, program.dependent_launch
        if key not in _functions:
            _functions[key] = Function(device, program, executable.cubins.get(number))
        functions.append(_functions[key])
    return functions


@contextmanager
def _meanwhile(*jobs: Callable[[], object]) -> Iterator[None]:
    """Tries them in another thread. It is for work that keeps its result, and that is done again if it has none."""

    def attempt() -> None:
        is_over.wait(_HEAD_START)
        with suppress(Exception):
            for job in jobs:
                job()

    is_over = threading.Event()
    helper = threading.Thread(target=attempt, name="tmajit launcher")
    with suppress(RuntimeError):  # no thread starts once Python is exiting
        helper.start()
    try:
        yield
    finally:
        is_over.set()
        if helper.ident:
            helper.join()


class Launchers:
    """Those of one kernel and set of constants. Its tables never change, so threads may add more while one is read."""

    def __init__(self, key: Hashable, newest: Launcher, earlier: "Launchers | None") -> None:
        current = [
            (old, each) for old, each in (earlier.by_key if earlier else {}).items() if old != key and each.guards()
        ]
        self.by_key: dict[Hashable, Launcher] = dict([(key, newest), *current[: MAX_LAUNCHERS - 1]])
        self._listed = list(self.by_key.values())
        self._outputs = ctypes.c_int64 * max(each.output_count for each in self._listed)
        self._select = native_code.selector()
        self._table = native_code.Table([each.entry for each in self._listed], {})
        self._open_the_door()

    def _open_the_door(self) -> None:
        entries = [entry for each in self._listed for entry in list(each.direct_entries.values()) if entry]
        self.entrance = Entrance(entries) if entries else None

    def run(self, args: Sequence[object], arguments: Sequence[Argument]) -> Any:
        """NotImplemented, with nothing done, if none admits the call."""
        frame, hint, places = frame_of(arguments)
        queueing, outputs = queueing_of(places), self._outputs()
        if queueing.device is None:
            return NotImplemented
        number = self._select(self._table.words, frame, hint, _THE_CURRENT_CONTEXT, queueing.device, outputs)
        if not (is_current := number >= 0):
            context = driver.device(queueing.device).partition().context
            if context != driver.current_context():
                number = self._select(self._table.words, frame, hint, context, queueing.device, outputs)
        if number < 0 or not self._listed[number].guards():
            return NotImplemented
        if self._listed[number].offer(args, arguments, queueing, is_current):
            self._open_the_door()
        return self._listed[number].run(args, arguments, frame, queueing, outputs, is_current)


class CheckedCall:
    """A call that Python has checked, with the launcher for it. It raises for a call that must be refused."""

    def __init__(self, executable: Executable, call: Call, device: Device, known: Launchers | None = None) -> None:
        partition = device.partition()
        identity = id(executable.host), *map(id, executable.programs)  # the launcher keeps these alive
        self.key = identity, executable.ranges, call.classes, partition
        found = known.by_key.get(self.key) if known else None
        code = cache(partial(code_for, executable, call, partition.sms))
        with nullcontext() if found else _meanwhile(code, collect_during_pause):
            functions = loaded(executable, device)  # the driver's compiler leaves the GIL free
        resident_blocks = [each.resident_blocks(partition) for each in functions]
        values = checked_values(executable.host, executable.programs, call, resident_blocks)
        self.outputs = [values[position] for position in output_positions(executable.host)]
        self.frame, _, places = frame_of(call.arguments)
        self.queueing, self.is_current = queueing_of(places), partition.context == driver.current_context()
        self.launcher = found or Launcher(executable, call, device, partition, functions, code())
        self.is_new = found is None
        pairs = zip(executable.programs, functions, strict=True)
        self.warnings = [each for program, function in pairs for each in spill_warnings(program, function.spill_bytes)]

    def run(self, args: Sequence[object], call: Call) -> Any:
        return self.launcher.run(args, call.arguments, self.frame, self.queueing, self.outputs, self.is_current)


def device_for(call: Call, ordinal: int) -> Device:
    driver.started()
    device = driver.device(ordinal)
    if call.target is not None and call.target != device.target:
        raise ArgumentError(
            f"{call.kernel}: target={call.target.name!r}, but the arrays are on GPU {ordinal} ({device.name}), "
            f"which runs {device.target.name}",
            fix="leave target out, or pass host arrays to simulate that target",
        )
    return device
