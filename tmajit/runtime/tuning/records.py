"""What tuning keeps on disk. Records outlive releases, so nothing in them or in their keys comes from the compiler.

A record only orders the candidates. One that no longer suits its kernel can cost speed, but never a right result.
"""

import dataclasses
import inspect
import json
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from tmajit.backends.cuda.driver import Device
from tmajit.ir.dtypes import DType
from tmajit.ir.hardware.targets import forced_target
from tmajit.ir.schedule import Schedule
from tmajit.runtime.arguments.call import Call
from tmajit.runtime.arrays import Argument, Array
from tmajit.runtime.cache import disk_cache
from tmajit.runtime.cache.jobs import digest_of
from tmajit.runtime.cache.program_json import MALFORMED
from tmajit.runtime.tuning.search_space import Config

VERSION = 1
_ALIGNMENT = 16  # part of the keys, so it must not follow the compiler's

Outcome = tuple[float | None, str | None]  # the seconds, or why the candidate was skipped


def shape_class(call: Call) -> tuple[tuple[int, ...], ...]:
    """Each size and int argument, by the power of two that it rounds up to."""
    numbers = [
        each.shape if isinstance(each, Array) else (each,) if isinstance(each, int) else () for each in call.arguments
    ]
    return tuple(tuple(max(abs(number) - 1, 0).bit_length() for number in each) for each in numbers)


def _plain(value: object) -> object:
    """A constant as JSON that is the same in every process."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, Schedule):
        return {name: setting for name, setting in dataclasses.asdict(value).items() if setting}
    if isinstance(value, DType | np.dtype | np.generic):
        return str(value)
    return getattr(value, "__qualname__", type(value).__qualname__)


def _source(fn: Callable[..., object]) -> list[object]:
    captured = []
    for cell in fn.__closure__ or ():
        with suppress(ValueError):  # not bound yet
            captured.append(_plain(cell.cell_contents))
    try:
        return [inspect.getsource(fn), captured]
    except (OSError, SyntaxError):
        return [fn.__code__.co_code.hex(), captured]


def _layout(argument: Argument) -> object:
    if not isinstance(argument, Array):
        return argument is None
    pitches = [stride * argument.dtype.itemsize for stride in argument.strides if stride != 1]
    is_aligned = all(number % _ALIGNMENT == 0 for number in (argument.address, *pitches))
    return [argument.dtype.name, [stride == 1 for stride in argument.strides], is_aligned]


class Record:
    """The timings of one kernel on one kind of GPU, for one class of shapes."""

    def __init__(self, fn: Callable[..., object], call: Call, device: Device, configs: Sequence[Config]) -> None:
        self._names = [json.dumps({key: _plain(each[key]) for key in each}, sort_keys=True) for each in configs]
        layouts = [_layout(argument) for argument in call.arguments]
        forced = forced_target()  # what suits one target may not even fit another
        card = f"{device.name} as {forced.name}" if forced else device.name
        self._key = digest_of(card, device.sms, _source(fn), layouts, shape_class(call), self._names)
        self._title = f"{call} on {device.name}"

    def load(self) -> list[Outcome] | None:
        """One outcome for each configuration, or None if they have to be timed."""
        stored = disk_cache.load("tuning", self._key)
        with suppress(*MALFORMED):
            if stored["version"] == VERSION and [trial["options"] for trial in stored["trials"]] == self._names:
                outcomes = ((trial["seconds"], trial["skipped"]) for trial in stored["trials"])
                return [(None if seconds is None else float(seconds), why and str(why)) for seconds, why in outcomes]
        return None

    def store(self, outcomes: Sequence[Outcome]) -> None:
        trials = [
            {"options": name, "seconds": seconds, "skipped": skipped}
            for name, (seconds, skipped) in zip(self._names, outcomes, strict=True)
        ]
        disk_cache.store("tuning", self._key, self._title, {"version": VERSION, "trials": trials})
