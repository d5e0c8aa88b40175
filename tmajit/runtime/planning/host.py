"""Adds the planner's terms, launches and workspaces to a trace's host program."""

import dataclasses
import math
from collections.abc import Sequence

from tmajit.ir.dtypes import DType, uint8
from tmajit.ir.host_program import Allocation, HostProgram, Launch, View
from tmajit.ir.steps import Step, Steps, Term, needed_by
from tmajit.ir.types import Tile


class Host:
    """A trace's host program, to which the terms that the planner made in `scratch` are added as they are needed."""

    def __init__(self, program: HostProgram, scratch: Steps) -> None:
        self.scratch, self.steps = scratch, Steps()
        self.program = program.over(self.steps, self.steps.include(program.steps, lambda *_: None))
        self.allocations = list(self.program.allocations)
        self.launches: list[Launch] = []
        self.copies: dict[int, Term] = {}

    def term(self, term: Term) -> Term:
        for position in needed_by(self.scratch.steps, [term.position]):
            if position not in self.copies:
                step: Step = self.scratch.steps[position]
                self.copies[position] = self.steps.add(step.op, *(self.copies[x] for x in step.operands), **step.attrs)
        return self.copies[term.position]

    def workspace(self, rows: Term, records: Term, state: Sequence[Tile], offsets: Sequence[int]) -> list[View]:
        buffer, record = self.program.arity + len(self.allocations), offsets[-1]

        def positions(numbers: Sequence[Term | int]) -> tuple[int, ...]:
            return tuple(self.steps.term(number).position for number in numbers)

        def view(dtype: DType, offset: int, shape: Sequence[int]) -> View:
            apart, inner = record // dtype.itemsize, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            (first,) = positions([offset // dtype.itemsize])
            sizes, strides = positions([rows, records, *shape]), positions([records * apart, apart, *inner])
            return View(buffer, dtype.name, first, sizes, strides)

        self.allocations.append(Allocation("parts of a split loop", view(uint8, 0, [record])))
        return [view(each.dtype, offset, each.shape) for each, offset in zip(state, offsets, strict=False)]

    def finished(self) -> HostProgram:
        steps, launches, allocations = tuple(self.steps.steps), tuple(self.launches), tuple(self.allocations)
        return dataclasses.replace(self.program, steps=steps, launches=launches, allocations=allocations)
