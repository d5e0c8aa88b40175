"""Runs calls on a GPU, and repeats them cheaply on other arrays of the same layout."""

import hashlib
import threading
from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np

from tmajit.backends.cuda import driver, memory, streams
from tmajit.backends.cuda.driver import Device
from tmajit.backends.cuda.functions import Function, Packet
from tmajit.backends.cuda.tensor_maps import TensorMap
from tmajit.ir import dtypes as dt
from tmajit.ir.errors import ArgumentError
from tmajit.language.core.argument_classes import ALIGNMENT
from tmajit.runtime.arguments.call import Call
from tmajit.runtime.arguments.specialization import overlap_windows
from tmajit.runtime.arrays import Array, StreamSource, fixed_stream, layout_of
from tmajit.runtime.launch.executable import Executable
from tmajit.runtime.launch.host_program import float_bytes, pack
from tmajit.tracing.traced import Log

_WORD_BYTES = dt.int64.itemsize
_functions: dict[Hashable, Function] = {}


def _loaded(executable: Executable, device: Device) -> Function:
    """Kernels that come to the same program share one module."""
    if device not in executable.loaded:
        program = executable.host.program
        code = hashlib.sha256(program.ptx.encode()).digest()
        key = device, code, program.threads, program.cluster, program.shared_bytes, program.dependent_launch
        if key not in _functions:
            _functions[key] = Function(device, program, executable.cubin)
        executable.loaded[device] = _functions[key]
    return executable.loaded[device]


@cache
def _log_buffer(device: Device, words: int) -> tuple[memory.Allocation, threading.Lock]:
    """One serves every kernel on a GPU: a call that uses it holds the lock until it has read its records."""
    return memory.Allocation(device, words * _WORD_BYTES), threading.Lock()


def stream_sources(call: Call) -> list[StreamSource]:
    """What gives the current stream of each library in a call. The kernel runs on the first."""
    sources = dict.fromkeys(array.layout.stream for _, array in call.arrays)
    return [source for source in sources if source] or [fixed_stream(0)]


class PreparedLaunch:
    """A checked call with its parameters packed. It holds no reference to the call's arrays."""

    def __init__(self, executable: Executable, call: Call, device: Device) -> None:
        self.guards = executable.guards
        self._kernel = call.kernel
        self._device = device
        self._log = executable.log
        self._stream, *self._other_streams = stream_sources(call)
        self._needs_wait = any(array.layout.needs_wait for _, array in call.arrays)
        self._is_plain = not (self._log or self._other_streams or self._needs_wait)
        self._lock = threading.Lock()

        hidden = []
        if self._log:
            self._refuse_capture()
            self._log_memory, self._lock = _log_buffer(device, self._log.words)
            hidden.append(Array(self._log_memory.address, layout_of((self._log.words,), (1,), dt.int64)))
        host = executable.host
        function, partition = _loaded(executable, device), device.partition()
        self.spill_bytes = function.spill_bytes
        launch = host.evaluate(call, hidden, partition.sms, function.resident_blocks(partition))
        kinds = [param.kind for param in host.program.params]
        params = [
            value if isinstance(value, TensorMap) else pack(value, kind)
            for value, kind in zip(launch.params, kinds, strict=not launch.is_empty)
        ]
        self._packet = None if launch.is_empty else Packet(function, partition, launch.grid, params)

        # What `repeat` needs in order to tell that new addresses keep the arguments in their classes.
        first = [each.address if isinstance(each, Array) else 0 for each in call.arguments]
        self._first = [
            float_bytes(each) if isinstance(each, float) else address
            for each, address in zip(call.arguments, first, strict=True)
        ]
        self._last: list[Any] | None = self._first
        self._floats = [] if launch.is_empty else host.floats
        self._is_movable = host.bases is not None
        self._residues = [(index, address % ALIGNMENT) for index, address in enumerate(first) if address]
        self._windows = [
            (i, j, low, high, low < first[j] - first[i] < high) for i, j, low, high in overlap_windows(call.arguments)
        ]
        self._offsets = [
            (slot, base, (value.address if isinstance(value, TensorMap) else int(value)) - first[base])
            for slot, (value, base) in enumerate(zip(launch.params, host.bases or (), strict=False))
            if base is not None and base < len(first) and first[base]
        ]

    def run(self) -> None:
        """Launches the call that it was prepared for."""
        self.repeat(self._first)

    def repeat(self, movable: list[Any]) -> bool:
        """Launches a call that differs from the first only in `movable`: each array's address and each float's bytes.

        Returns False, and launches nothing, if the arrays' alignment or overlap differs too, or the green context.
        """
        if self._lock.locked():
            driver.started()  # raises in a forked child, where nobody would release it
        with self._lock:
            moves = []
            if movable != self._last:
                if not self._is_movable:
                    return False
                for index, residue in self._residues:
                    if movable[index] % ALIGNMENT != residue or not movable[index]:
                        return False
                for i, j, low, high, overlapped in self._windows:
                    if (low < movable[j] - movable[i] < high) is not overlapped:
                        return False
                moves = [(slot, movable[base] + offset) for slot, base, offset in self._offsets]
                self._last = None  # until every move is made: the launch may be interrupted
                for slot, index, part in self._floats:
                    assert self._packet is not None
                    self._packet.write(slot, movable[index][part])
            if self._packet is not None:
                is_sent = self._packet.send(self._stream(), moves) if self._is_plain else self._send_with_care(moves)
                if not is_sent:
                    return False
            self._last = movable
        return True

    def _send_with_care(self, moves: list[tuple[int, int]]) -> bool:
        assert self._packet is not None
        device, stream = self._device, self._stream()
        others = {source() for source in self._other_streams} - {stream}
        if self._log or self._needs_wait:
            self._refuse_capture()
        for other in others:
            streams.order(device, first=other, then=stream)
        if self._log:
            memory.zero(device, self._log_memory.address, self._log.header_words * _WORD_BYTES, stream)
        if not self._packet.send(stream, moves):
            return False
        for other in others:
            streams.order(device, first=stream, then=other)
        if self._needs_wait:
            streams.synchronize(device, stream)
        if self._log:
            self._report(self._log, stream)
        return True

    def _refuse_capture(self) -> None:
        if not streams.is_capturing(self._device, self._stream()):
            return
        if self._log:
            reason, fix = "it has a print or a run-time assert", "remove them; tj.require can check sizes"
        else:
            reason, fix = "an array's library does not name its stream", "wrap that array with tj.from_pointer"
        raise ArgumentError(
            f"{self._kernel} cannot be captured in a CUDA graph: {reason}, so the call waits for the kernel", fix=fix
        )

    def _report(self, log: Log, stream: int) -> None:
        def first_words(count: int) -> np.ndarray:
            return memory.download(self._device, self._log_memory.address, count * _WORD_BYTES, stream).view(np.int64)

        header = first_words(log.header_words)
        used = log.used_words(header)
        log.report(first_words(used) if used > len(header) else header)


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
