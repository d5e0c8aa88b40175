"""The configurations that autotuning tries."""

import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from tmajit.ir.errors import ArgumentError
from tmajit.ir.schedule import Schedule
from tmajit.runtime.arguments.constants import ConstantsKey
from tmajit.runtime.arguments.parameters import Parameters

Config = dict[str, Any]  # constants, and perhaps "schedule"

_SCHEDULES_WITH_DOTS = (
    Schedule(),
    *(
        Schedule(cluster=cluster, pingpong=pingpong)
        for cluster in ((1, 1), (2, 1), (1, 2))
        for pingpong in (False, True)
    ),
    *(Schedule(consumers=consumers) for consumers in (1, 2)),
    *(Schedule(stages=stages) for stages in (2, 3, 4)),
    *(Schedule(group=group) for group in (4, 16)),
)
_SCHEDULES_WITHOUT_DOTS = (
    Schedule(),
    *(Schedule(plan="plain", warps=warps) for warps in (1, 2, 4, 8, 16)),
    Schedule(plan="tuned"),
)


class SearchSpace:
    """Each listed configuration, combined with every choice of values."""

    def __init__(
        self, parameters: Parameters, configs: Iterable[Mapping[str, object]] | None, choices: Mapping[str, object]
    ) -> None:
        listed: list[object] = [{}] if configs is None else _as_list("configs", configs)
        self._configs = [dict(config) for config in listed if isinstance(config, Mapping)]
        if len(self._configs) < len(listed):
            raise ArgumentError("each of autotune's configs is a dict", fix="write them like {'BM': 128, 'BN': 256}")
        self.is_default = configs is None and not choices
        if self.is_default:
            # A schedule cannot change what a kernel computes, while a constant may, so none is varied unasked.
            choices = {"schedule": ...}
        for name in itertools.chain(choices, *self._configs):
            if name != "schedule" and name not in parameters.constants:
                raise ArgumentError(
                    f"{parameters.kernel} has no constant {name!r} to tune",
                    fix=f"use {', '.join([*parameters.constants, 'schedule'])}",
                )
        self._has_default_schedules = choices.get("schedule") is ...
        self._choices = {
            name: _near_default(name, parameters.constants[name]) if values is ... else _as_list(name, values)
            for name, values in choices.items()
            if not (name == "schedule" and values is ...)
        }
        for config in self.configs({}, has_dot=False):
            if not isinstance(config.get("schedule"), Schedule | None):
                raise ArgumentError(f"a schedule is a tj.Schedule, got {config['schedule']!r}", fix="pass Schedules")

    def configs(self, pinned: Config, *, has_dot: bool) -> list[Config]:
        """What a call names in `pinned` is not varied."""
        choices = dict(self._choices)
        if self._has_default_schedules:
            choices["schedule"] = list(_SCHEDULES_WITH_DOTS if has_dot else _SCHEDULES_WITHOUT_DOTS)
        distinct: dict[Hashable, Config] = {}
        for listed, values in itertools.product(self._configs, itertools.product(*choices.values())):
            config = dict(zip(choices, values, strict=True)) | listed | pinned
            try:
                key = ConstantsKey.of(config).key
            except TypeError:
                raise ArgumentError(f"constants must be hashable, got {config}", fix="use tuples for lists") from None
            distinct.setdefault(key, config)
        return list(distinct.values())


def _as_list(name: str, values: object) -> list[object]:
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str | Mapping) else []
    if not listed:
        raise ArgumentError(f"autotune's {name} is a list that is not empty, got {values!r}", fix="list what to try")
    return listed


def _near_default(name: str, default: object) -> list[object]:
    if type(default) is not int or default < 1:
        raise ArgumentError(f"{name}=... needs a positive int as the constant's default", fix="list the values to try")
    return [default, default * 2] if default % 2 else [default, default // 2, default * 2]
