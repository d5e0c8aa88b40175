"""`tj.autotune`: picks constants and a schedule for each class of shapes by timing them."""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from types import EllipsisType
from typing import NamedTuple, overload

from tmajit.backends.cuda import streams
from tmajit.backends.cuda.driver import Device
from tmajit.ir import dtypes as dt
from tmajit.ir.errors import ArgumentError, CompileError
from tmajit.ir.hardware.targets import Target
from tmajit.ir.schedule import Schedule
from tmajit.runtime import parallel_compilation
from tmajit.runtime.arguments.call import DEFAULT_SCHEDULE, Call
from tmajit.runtime.arguments.constants import ConstantsKey
from tmajit.runtime.arrays import Array, layout_of
from tmajit.runtime.bounded_table import BoundedTable
from tmajit.runtime.cache.jobs import Job
from tmajit.runtime.kernel import MAX_VARIANTS, Kernel, Variant
from tmajit.runtime.launch import gpu
from tmajit.runtime.launch.dispatch import RunTimeValue
from tmajit.runtime.launch.executable import Executable
from tmajit.runtime.tuning import trials
from tmajit.runtime.tuning.records import Record, shape_class
from tmajit.runtime.tuning.search_space import Config, SearchSpace


class Trial(NamedTuple):
    """One candidate of a tuned kernel, and how it did."""

    options: Config  # pass them to the plain kernel to get the same program
    seconds: float | None  # None if it was not timed
    skipped: str | None = None  # why it does not fit


class _Candidate(NamedTuple):
    options: Config
    variant: Variant
    job: Job


class TunedKernel(Kernel):
    """A kernel that tunes itself on its first GPU call for each class of shapes."""

    def __init__(self, kernel: Kernel, space: SearchSpace, executor: Executor | None, progress: bool | None) -> None:
        super().__init__(kernel.fn)
        self._space = space
        self._executor = executor
        self._shows_progress = progress
        self._rankings = BoundedTable[list[Trial]](MAX_VARIANTS)

    def tune(
        self, /, *args: RunTimeValue, schedule: Schedule | None = None, target: str | None = None, **keywords: object
    ) -> list[Trial]:
        """The trials for these GPU arguments, fastest first. It tunes if need be, and changes no array."""
        call = self._call_of(args, keywords | {"schedule": schedule, "target": target})
        ordinal = call.device()
        if ordinal is None:
            raise ArgumentError(f"{call.kernel}.tune times kernels on a GPU", fix="pass GPU arrays")
        return self._ranking(call, gpu.device_for(call, ordinal))

    def reference(
        self, /, *args: RunTimeValue, schedule: Schedule | None = None, target: str | None = None, **keywords: object
    ) -> None:
        """As a plain kernel's, with the first candidate's constants."""
        first = {name: value for name, value in self._space.configs({}, has_dot=False)[0].items() if name != "schedule"}
        super().reference(*args, schedule=schedule, target=target, **first | keywords)

    def _settled(self, call: Call, target: Target, device: Device | None = None) -> Call:
        """The best configuration that accepts this call. With no GPU to time them on, the first."""
        configs = [trial.options for trial in self._ranking(call, device)] if device else self._configs(call)
        refusals: list[CompileError | ArgumentError] = []
        for config in configs:
            configured = _configured(call, config)
            try:
                _check_accepts(self._executable(configured, target), configured, device)
            except (CompileError, ArgumentError) as error:
                refusals.append(error)
            else:
                return configured
        raise _none_fits(call, refusals[0], len(configs))

    def _configs(self, call: Call) -> list[Config]:
        pinned = call.constants | ({} if call.schedule is DEFAULT_SCHEDULE else {"schedule": call.schedule})
        for config in self._space.configs(pinned, has_dot=False):
            with suppress(CompileError):
                has_dot = bool(self._variant(_configured(call, config)).traced.kernel.find("dot"))
                return self._space.configs(pinned, has_dot=has_dot)
        return self._space.configs(pinned, has_dot=False)

    def _ranking(self, call: Call, device: Device) -> list[Trial]:
        constants = ConstantsKey.of(call.constants)
        pinned_schedule = None if call.schedule is DEFAULT_SCHEDULE else call.schedule
        key = device.name, call.classes, shape_class(call), constants.key, pinned_schedule
        with self._lock.here():
            ranking = self._rankings.get(key)
            if ranking is None:
                # The call's own constants are left out, or the table would keep them alive.
                ranking = [
                    trial._replace(options={k: v for k, v in trial.options.items() if k not in call.constants})
                    for trial in sorted(self._trials(call, device), key=_slowness)
                ]
                self._rankings.put(key, ranking, constants.held)
        return [trial._replace(options=trial.options | call.constants) for trial in ranking]

    def _trials(self, call: Call, device: Device) -> list[Trial]:
        candidates, untraceable = [], []
        for config in self._configs(call):
            configured = _configured(call, config)
            try:
                variant = self._variant(configured)
            except CompileError as error:
                untraceable.append(Trial(config, None, error.rule))
            else:
                call.check_written(variant.traced.written)
                job = Job(variant.traced.kernel, device.target, configured.schedule)
                candidates.append(_Candidate(config, variant, job))
        record = Record(self.fn, call, device, [each.options for each in candidates])
        if stored := record.load():
            found = [Trial(each.options, *outcome) for each, outcome in zip(candidates, stored, strict=True)]
        else:
            found = self._timed_trials(call, device, candidates)
            if any(trial.seconds is not None for trial in found):
                record.store([(trial.seconds, trial.skipped) for trial in found])
        return found + untraceable

    def _timed_trials(self, call: Call, device: Device, candidates: list[_Candidate]) -> list[Trial]:
        if streams.is_capturing(device, gpu.stream_sources(call)[0]()):
            raise ArgumentError(
                f"{call} is not tuned yet, and nothing can be timed while a CUDA graph is captured",
                fix="call it once before the capture",
            )
        with self._progress(call, "compiled") as progress:
            outcomes = parallel_compilation.run_jobs([each.job for each in candidates], self._executor, progress)
        distinct: dict[str, Executable] = {}  # schedules often lead to the same program
        verdicts: list[str | CompileError | ArgumentError] = []
        for candidate, outcome in zip(candidates, outcomes, strict=True):
            try:
                if isinstance(outcome, CompileError):
                    raise outcome
                executable = candidate.variant.adopt(candidate.job, outcome)
                _check_accepts(executable, call, device)
            except (CompileError, ArgumentError) as error:
                verdicts.append(error)
            else:
                identity = repr(dataclasses.replace(outcome, explanation=""))
                distinct.setdefault(identity, executable)
                verdicts.append(identity)
        with self._progress(call, "loaded") as progress:
            times = trials.measure(list(distinct.values()), call, device, progress) if distinct else []
        seconds = dict(zip(distinct, times, strict=True))
        return [
            Trial(each.options, seconds[verdict])
            if isinstance(verdict, str)
            else Trial(each.options, None, verdict.rule)
            for each, verdict in zip(candidates, verdicts, strict=True)
        ]

    @contextmanager
    def _progress(self, call: Call, verb: str) -> Iterator[Callable[[int, int], None]]:
        is_shown = self._shows_progress
        if is_shown is None:
            is_shown = sys.stderr is not None and sys.stderr.isatty()
        lines = []

        def show(done: int, total: int) -> None:
            if is_shown:
                lines.append(f"tmajit: tuning {call.kernel}: {verb} {done} of {total}")
                print(f"\r{lines[-1]}", end="", file=sys.stderr, flush=True)

        try:
            yield show
        finally:
            if lines:
                print(file=sys.stderr)


def _configured(call: Call, config: Config) -> Call:
    constants = {name: value for name, value in config.items() if name != "schedule"}
    return dataclasses.replace(call, constants=constants, schedule=config.get("schedule") or DEFAULT_SCHEDULE)


def _check_accepts(executable: Executable, call: Call, device: Device | None) -> None:
    """A configuration may refuse some sizes, by `tj.require` or by the size of its grid."""
    log = [Array(0, layout_of((executable.log.words,), (1,), dt.int64))] if executable.log else []
    executable.host.evaluate(call, log, device.sms if device else 1, executable.host.program.cluster)


def _slowness(trial: Trial) -> float:
    return math.inf if trial.seconds is None else trial.seconds


def _none_fits(call: Call, first: CompileError | ArgumentError, count: int) -> CompileError | ArgumentError:
    rule = f"none of the {count} configurations of {call.kernel} fits; the first: {first.rule}"
    return type(first)(rule, fix=first.fix, loc=first.loc)


@overload
def autotune(
    kernel: Kernel,
    /,
    *,
    configs: Iterable[Mapping[str, object]] | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
    **choices: Iterable[object] | EllipsisType,
) -> TunedKernel: ...
@overload
def autotune(
    *,
    configs: Iterable[Mapping[str, object]] | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
    **choices: Iterable[object] | EllipsisType,
) -> Callable[[Kernel], TunedKernel]: ...


def autotune(
    kernel: Kernel | None = None,
    /,
    *,
    configs: Iterable[Mapping[str, object]] | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
    **choices: Iterable[object] | EllipsisType,
) -> TunedKernel | Callable[[Kernel], TunedKernel]:
    """Makes a kernel time its candidates on its first GPU call for each class of shapes. Also works as a decorator.

    `choices` lists the values to try for a constant or for `schedule`; `...` leaves the list to the tuner. `configs`
    lists whole combinations, as dicts. With neither, the default schedules are tried. `executor` compiles the
    candidates. `progress` is shown on a terminal unless it says otherwise.
    """

    def tuned(kernel: Kernel) -> TunedKernel:
        if not isinstance(kernel, Kernel):
            raise ArgumentError(
                f"autotune takes a kernel, got {kernel!r}",
                fix="put @tj.autotune(...) above @tj.kernel, and pass candidates by keyword, as BM=[64, 128]",
            )
        return TunedKernel(kernel, SearchSpace(kernel._parameters, configs, choices), executor, progress)

    return tuned if kernel is None else tuned(kernel)
