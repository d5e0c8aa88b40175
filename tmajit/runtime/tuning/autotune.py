"""`tj.autotune`: picks constants and a schedule for each class of shapes by timing them."""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from types import EllipsisType
from typing import Any, NamedTuple, overload

from tmajit.backends.cuda import streams
from tmajit.backends.cuda.driver import Device
from tmajit.ir.errors import ArgumentError, CompileError
from tmajit.ir.hardware.targets import Target
from tmajit.ir.schedule import Schedule
from tmajit.language.core.argument_classes import Field
from tmajit.runtime import parallel_compilation
from tmajit.runtime.arguments.call import DEFAULT_SCHEDULE, Call
from tmajit.runtime.arguments.constants import ConstantsKey
from tmajit.runtime.arrays import Array
from tmajit.runtime.bounded_table import BoundedTable
from tmajit.runtime.kernel import MAX_VARIANTS, Kernel, Variant, request_of
from tmajit.runtime.launch import gpu
from tmajit.runtime.launch.dispatch import Dispatcher, RunTimeValue
from tmajit.runtime.launch.evaluation import checked_values
from tmajit.runtime.launch.executable import Executable, Range
from tmajit.runtime.launch.queueing import stream_source
from tmajit.runtime.tuning import trials
from tmajit.runtime.tuning.records import Record, shape_class
from tmajit.runtime.tuning.search_space import Config, SearchSpace

_MODELS_BEST = 8  # candidates that are timed for a kernel with `tj.auto`


class Trial(NamedTuple):
    """One candidate of a tuned kernel, and how it did."""

    options: Config  # pass them to the plain kernel to get the same program
    seconds: float | None  # None if it was not timed
    skipped: str | None = None  # why it does not fit


class _Candidate(NamedTuple):
    options: Config
    variant: Variant
    schedule: Schedule


class TunedKernel(Kernel):
    """A kernel that tunes itself on its first GPU call for each class of shapes."""

    _selects_by_compiling = False

    def __init__(self, kernel: Kernel, space: SearchSpace, executor: Executor | None, progress: bool | None) -> None:
        super().__init__(kernel.fn)
        self._backward = kernel._backward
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
        device = gpu.device_for(call, ordinal)
        return self._ranking(self._placed(call, device), device)

    def reference(
        self, /, *args: RunTimeValue, schedule: Schedule | None = None, target: str | None = None, **keywords: object
    ) -> Any:
        """As a plain kernel's, with the first candidate's constants."""
        first = {name: value for name, value in self._space.configs({}, has_dot=False)[0].items() if name != "schedule"}
        return super().reference(*args, schedule=schedule, target=target, **first | keywords)

    _call_in_kernel = Dispatcher._call_in_kernel  # its arguments would not exist yet, to be timed on

    def _select(self, call: Call, target: Target, device: Device | None) -> Executable:
        configured, is_best = self._first_accepting(call, target, device)
        ranges = _ranges(call, is_exact=not is_best)  # a better one may accept other sizes of the class
        return dataclasses.replace(self._executable(configured, target), ranges=ranges)

    def _settled(self, call: Call, target: Target) -> Call:
        return self._first_accepting(call, target, None)[0]

    def _first_accepting(self, call: Call, target: Target, device: Device | None) -> tuple[Call, bool]:
        """The best configuration that accepts this call, or with no GPU the first; and whether none refused it."""
        configs = [trial.options for trial in self._ranking(call, device)] if device else self._configs(call)
        refusals: list[CompileError | ArgumentError] = []
        for config in configs:
            configured = _configured(call, config)
            try:
                _check_accepts(self._executable(configured, target), configured)
            except (CompileError, ArgumentError) as error:
                refusals.append(error)
            else:
                return configured, not refusals
        raise _none_fits(call, refusals[0], len(configs))

    def _configs(self, call: Call) -> list[Config]:
        pinned = call.constants | ({} if call.schedule is DEFAULT_SCHEDULE else {"schedule": call.schedule})
        if self._space.is_default and self._autos(call.constants):
            quickest = self._planner(request_of(call)).quickest(_MODELS_BEST)
            return [call.constants | config for config in quickest] or [pinned]
        for config in self._space.configs(pinned, has_dot=False):
            with suppress(CompileError, ArgumentError):
                kernels = self._variant(_configured(call, config)).traced.kernels
                has_dot = any(each.kernel.find("dot") for each in kernels)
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
            except (CompileError, ArgumentError) as error:
                untraceable.append(Trial(config, None, error.rule))
            else:
                call.check_written(variant.traced.written)
                candidates.append(_Candidate(config, variant, configured.schedule))
        record = Record(self.fn, call, device, [each.options for each in candidates])
        if stored := record.load():
            found = [Trial(each.options, *outcome) for each, outcome in zip(candidates, stored, strict=True)]
        else:
            found = self._timed_trials(call, device, candidates)
            if any(trial.seconds is not None for trial in found):
                record.store([(trial.seconds, trial.skipped) for trial in found])
        return found + untraceable

    def _timed_trials(self, call: Call, device: Device, candidates: list[_Candidate]) -> list[Trial]:
        if streams.is_capturing(device, stream_source(call.arguments)()):
            raise ArgumentError(
                f"{call} is not tuned yet, and nothing can be timed while a CUDA graph is captured",
                fix="call it once before the capture",
            )
        with self._progress(call, "compiled") as progress:
            jobs = [each.variant.jobs(device.target, each.schedule) for each in candidates]
            outcomes = parallel_compilation.run_job_lists(jobs, self._executor, progress)
        distinct: dict[str, Executable] = {}  # schedules often lead to the same program
        verdicts: list[str | CompileError | ArgumentError] = []
        for candidate, outcome in zip(candidates, outcomes, strict=True):
            try:
                if isinstance(outcome, CompileError):
                    raise outcome
                executable = candidate.variant.adopt(device.target, candidate.schedule, outcome)
                _check_accepts(executable, call)
            except (CompileError, ArgumentError) as error:
                verdicts.append(error)
            else:
                identity = repr([executable.host, *(dataclasses.replace(each, explanation="") for each in outcome)])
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


def _check_accepts(executable: Executable, call: Call) -> None:
    """A configuration may refuse some sizes, by `tj.require` or by the size of its grid."""
    checked_values(executable.host, executable.programs, call, [each.cluster for each in executable.programs])


def _ranges(call: Call, *, is_exact: bool) -> tuple[Range, ...]:
    """The sizes and ints that are of this call's `shape_class`, and of its sign."""
    ranges = []
    for index, (argument, powers) in enumerate(zip(call.arguments, shape_class(call), strict=True)):
        for axis, power in enumerate(powers):
            field = Field(index, "size", axis) if isinstance(argument, Array) else Field(index, "value")
            number = int(call.field(field))
            least, most = (2 ** (power - 1) + 1 if power else 0), 2**power
            least, most = (-most, -least) if number < 0 else (least, min(most, 2**63 - 1))
            ranges.append((field, number, number) if is_exact else (field, least, most))
    return tuple(ranges)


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
