"""Learns, from a few traces, how one launch's workload follows the constants that are left to the compiler."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tmajit.ir.auto import Auto
from tmajit.ir.core import Op
from tmajit.ir.errors import CompileError
from tmajit.ir.hardware.targets import Target
from tmajit.ir.host_program import View
from tmajit.ir.steps import CONDITIONS, Source, Steps, Term, needed_by, value_of
from tmajit.passes.choices import with_attrs
from tmajit.passes.model.candidates import Family, usual_values
from tmajit.passes.model.sizes import SizeReader
from tmajit.passes.model.workload import Survey, Workload, interpolated, is_alike
from tmajit.passes.rewriter import Rewriter
from tmajit.passes.simplify.accumulate import accumulate
from tmajit.passes.simplify.block_scale import block_scale
from tmajit.passes.simplify.dead_code import remove_dead_code
from tmajit.passes.simplify.factor_sums import factor_sums
from tmajit.passes.simplify.first_trip import first_trip
from tmajit.passes.simplify.fold import simplify
from tmajit.passes.simplify.induction import count_loops
from tmajit.passes.simplify.low_precision import low_precision
from tmajit.passes.simplify.narrow_dots import narrow_dots
from tmajit.passes.simplify.skip_trips import skip_trips
from tmajit.passes.split.loops import Divisible, divisible_loop
from tmajit.tracing.traced import Traced

_OTHER = 128  # beside its usual value, that with which a plain `tj.auto` is traced
_FEW_VALUES = (64, 128, 32)  # for one that changes more than amounts
_MOST_FAMILIES = 32
_LARGE = 2**20

Tracing = Callable[[Mapping[str, Any]], Traced]


def values_of(terms: list[Term], source: Source) -> list[Any]:
    steps = terms[0].steps.steps if terms else []
    values: list[Any] = [None] * len(steps)
    for position in needed_by(steps, (term.position for term in terms)):
        values[position] = value_of(steps[position], values, source)
    return [values[term.position] for term in terms]


class Look:
    """One launch of one trace. Its sizes are terms of `steps`."""

    def __init__(self, traced: Traced, number: int, steps: Steps, target: Target) -> None:
        kernel = traced.kernels[number].kernel
        # Only simplified does a `while` show that it counts. That would drop a fold's combiner, which never runs.
        has_fold = any(loop.get("combines") for loop in kernel.find("for"))
        kernel = simplify(kernel) if kernel.find("while") and not has_fold else remove_dead_code(Rewriter(kernel).run())
        kernel = block_scale(first_trip(count_loops(with_attrs(kernel, target=target.name))))
        kernel = remove_dead_code(accumulate(factor_sums(skip_trips(narrow_dots(low_precision(kernel))))))
        self.kernel = kernel if kernel.find("tiles") else traced.kernels[number].kernel  # its loop may have no effect
        self.arguments = traced.host.launches[number].arguments
        self.terms = steps.include(traced.host.steps, lambda step, given: given[0] if step.op in CONDITIONS else None)
        found = divisible_loop(self.kernel)
        self.divisible = found if isinstance(found, Divisible) else None
        self.why_whole = found if isinstance(found, str) else None
        self.survey = Survey(self.kernel, target, self.divisible)
        self.reader = SizeReader(self.survey, steps, self.argument)
        if self.divisible and self.reader.tile_count() is None:
            self.divisible, self.why_whole = None, "its number of tiles comes from memory"
            self.survey.workload = self.survey.workload._replace(divisible=None, uneven=(), is_uniform=False)

    def argument(self, op: Op) -> Term:
        given = self.arguments[op["index"]]
        if isinstance(given, View):
            given = (given.sizes if op["field"] == "size" else given.strides)[op["axis"]]
        assert isinstance(given, int)
        return self.terms[given]

    def workload_like(self, other: "Look") -> Workload | None:
        """In terms of the other's sizes. A loop that counts tiles, and not elements, gets its step from its length."""
        own, given, workload = self.reader.sizes, other.reader.sizes, self.survey.workload
        if (len(own.extents), len(own.spans)) != (len(given.extents), len(given.spans)):
            return None
        lengths = (values_of([*sizes.extents, *sizes.spans], lambda _: _LARGE) for sizes in (given, own))
        ratios = [x / y if abs(math.log(x / y)) > 0.1 else 1 for x, y in zip(*lengths, strict=True)]
        steps = [step * ratio for step, ratio in zip((*workload.tile_steps, *workload.loop_steps), ratios, strict=True)]
        rank = len(own.extents)
        return workload._replace(tile_steps=tuple(steps[:rank]), loop_steps=tuple(steps[rank:]))


class _Linear(NamedTuple):
    """A constant that changes only amounts."""

    probe: int
    values: tuple[int, ...]


class Prober:
    """`values` has one for every constant that is left to the compiler, and `autos` those still open."""

    def __init__(
        self, look_at: Callable[[Mapping[str, Any]], Look], values: Mapping[str, Any], autos: Mapping[str, Auto]
    ) -> None:
        self.look_at, self.values, self.base = look_at, values, look_at(values)
        self.linear: dict[str, _Linear] = {}
        self.others: dict[str, tuple[Any, ...]] = {}
        base = self.base.survey.workload
        for name, auto in autos.items():
            probe = auto.options[1] if auto.options else _OTHER
            workload = self.workload({name: probe})
            if workload and is_alike(base, workload) and all(type(each) is int for each in auto.options):
                if workload != base:
                    self.linear[name] = _Linear(
                        probe, auto.options or usual_values(base, workload, self.base.survey.target)
                    )
            else:
                self.others[name] = auto.options or _FEW_VALUES

    def workload(self, changes: Mapping[str, Any]) -> Workload | None:
        with suppress(CompileError):  # then that choice is none
            return self.look_at({**self.values, **changes}).workload_like(self.base)
        return None

    def families(self) -> Iterator[Family]:
        rows = list(itertools.product(*(each.values for each in self.linear.values())))
        columns = np.array(rows, float).reshape(len(rows), -1, 1).swapaxes(0, 1)
        distances = [
            (column - self.values[name]) / (each.probe - self.values[name])
            for column, (name, each) in zip(columns, self.linear.items(), strict=True)
        ]
        for fixed in itertools.islice(itertools.product(*self.others.values()), _MOST_FAMILIES):
            given = dict(zip(self.others, fixed, strict=True))
            base = self.workload(given)
            probes = [self.workload(given | {name: each.probe}) for name, each in self.linear.items()]
            if base and all(is_alike(base, probe) for probe in probes):
                choices = [given | dict(zip(self.linear, row, strict=True)) for row in rows]
                yield Family(interpolated(base, probes, distances), choices)
