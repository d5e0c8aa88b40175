"""Writes what a build assumes about its arguments as host steps, so that Python and C check the same things.

A build accepts more than the class that it was compiled for: one for unaligned arrays takes aligned ones too.
"""

import dataclasses
from functools import reduce
from itertools import combinations

from tmajit.ir.program import Param, Program, Step
from tmajit.language.core.argument_classes import (
    ALIGNMENT,
    INT_MULTIPLE,
    MAX_FORWARD_STRIDE,
    SMALL,
    ScalarClass,
    TensorClass,
)
from tmajit.runtime.bundles.manifest import Build

_FIX = "pass arguments like those that the bundle was built for, or build it for these too"


class _Steps:
    """Builds steps. Methods take and return positions."""

    def __init__(self, build: Build) -> None:
        self.classes = build.classes
        self.steps: list[Step] = []
        self._positions: dict[str, int] = {}
        self.zero, self.one = self.number(0), self.number(1)

    def op(self, name: str, *operands: int, **attrs: object) -> int:
        step = Step(name, operands, attrs)
        position = self._positions.setdefault(repr(step), len(self.steps))
        if position == len(self.steps):
            self.steps.append(step)
        return position

    def number(self, value: int) -> int:
        return self.op("const", value=value)

    def fold(self, name: str, positions: list[int], initial: int) -> int:
        return reduce(lambda left, right: self.op(name, left, right), positions, initial)

    def require(self, condition: int, message: str) -> None:
        self.op("require", condition, message=message, fix=_FIX)

    def is_multiple(self, value: int, factor: int) -> int:
        return self.op("eq", self.op("mod", value, self.number(factor)), self.zero)

    def is_within(self, value: int, least: int, most: int) -> int:
        return self.op("and", self.op("le", self.number(least), value), self.op("le", value, self.number(most)))

    def magnitude(self, value: int) -> int:
        return self.op("max", value, self.op("sub", self.zero, value))

    def tensor(self, index: int) -> TensorClass:
        tensor = self.classes[index]
        assert isinstance(tensor, TensorClass)
        return tensor

    def sizes(self, index: int) -> list[int]:
        return [self.op("arg", index=index, field="size", axis=axis) for axis in range(self.tensor(index).rank)]

    def strides(self, index: int) -> list[int]:
        """As `specialization.normalised` gives them, but for the build's unit axis."""
        tensor, sizes = self.tensor(index), self.sizes(index)
        step = self.number(ALIGNMENT // tensor.dtype.itemsize)
        limit = self.number(MAX_FORWARD_STRIDE // tensor.dtype.itemsize)
        inner = self.one if tensor.unit_axis is None else self.op("max", sizes[tensor.unit_axis], self.one)
        strides = []
        for axis in reversed(range(tensor.rank)):
            pitch = self.op("add", inner, self.op("mod", self.op("sub", self.zero, inner), step))
            pitch = self.op("select", self.op("lt", pitch, limit), pitch, step)
            is_free = self.one if tensor.empty else self.op("eq", sizes[axis], self.one)
            given = self.op("arg", index=index, field="stride", axis=axis)
            strides.append(self.op("select", is_free, self.one if axis == tensor.unit_axis else pitch, given))
            inner = self.op("max", inner, self.op("mul", sizes[axis], self.magnitude(strides[-1])))
        return strides[::-1]

    def reaches(self, index: int) -> list[int]:
        """The offset of the last element along each axis."""
        pairs = zip(self.sizes(index), self.strides(index), strict=True)
        return [self.op("mul", self.op("sub", size, self.one), stride) for size, stride in pairs]

    def span(self, index: int) -> tuple[int, int]:
        """The address of the first byte, and of the byte after the last."""
        address, itemsize = self.op("pointer", index=index), self.number(self.tensor(index).dtype.itemsize)
        low = self.fold("add", [self.op("min", reach, self.zero) for reach in self.reaches(index)], self.zero)
        high = self.fold("add", [self.op("max", reach, self.zero) for reach in self.reaches(index)], self.one)
        start, end = (self.op("add", address, self.op("mul", offset, itemsize)) for offset in (low, high))
        return start, end


def checks(build: Build, names: tuple[str, ...]) -> tuple[Step, ...]:
    """Steps whose `require`s all hold if the build can serve a call, given that kinds, dtypes and ranks match."""
    steps = _Steps(build)
    for index, (name, expected) in enumerate(zip(names, build.classes, strict=True)):
        if isinstance(expected, TensorClass):
            _check_sizes(steps, index, name)
            if not expected.empty:
                _check_layout(steps, index, name)
                if index in build.written:
                    _check_distinct_elements(steps, index, name)
        elif isinstance(expected, ScalarClass) and expected.kind == "int":
            value = steps.op("arg", index=index, field="value")
            if expected.small:
                steps.require(steps.is_within(value, -SMALL, SMALL), f"{name!r} must be from -{SMALL} to {SMALL}")
            if expected.aligned:
                steps.require(steps.is_multiple(value, INT_MULTIPLE), f"{name!r} must be a multiple of {INT_MULTIPLE}")
    for field, value in build.statics:
        actual = steps.op("arg", index=field.argument, field=field.field, axis=field.axis)
        what = "" if field.axis is None else f"the {field.field} of axis {field.axis} of "
        steps.require(steps.op("eq", actual, steps.number(value)), f"{what}{names[field.argument]!r} must be {value}")
    _check_overlaps(steps, build, names)
    return _without_unused(steps.steps, [])[0]


def _check_sizes(steps: _Steps, index: int, name: str) -> None:
    tensor, sizes = steps.tensor(index), steps.sizes(index)
    least = steps.fold("min", sizes, steps.one)
    steps.require(steps.op("le", steps.zero, least), f"{name!r} must have no negative size")
    is_as_built = steps.op("eq" if tensor.empty else "ne", least, steps.zero)
    steps.require(is_as_built, f"{name!r} must {'be' if tensor.empty else 'not be'} empty")
    small = steps.number(SMALL)
    if tensor.size_class != "huge":
        steps.require(steps.op("lt", steps.fold("max", sizes, steps.one), small), f"{name!r} needs sizes below {SMALL}")
    if tensor.size_class == "small":
        count = reduce(lambda count, size: steps.op("min", steps.op("mul", count, size), small), sizes, steps.one)
        steps.require(steps.op("lt", count, small), f"{name!r} must have fewer than {SMALL} elements")
    if tensor.rows_aligned and tensor.unit_axis is not None:
        multiple = ALIGNMENT // tensor.dtype.itemsize
        message = (
            f"the size of axis {tensor.unit_axis} of {name!r} must be a multiple of {multiple} ({ALIGNMENT} bytes)"
        )
        steps.require(steps.is_multiple(sizes[tensor.unit_axis], multiple), message)


def _check_layout(steps: _Steps, index: int, name: str) -> None:
    tensor, strides = steps.tensor(index), steps.strides(index)
    itemsize = tensor.dtype.itemsize
    if tensor.unit_axis is not None:
        is_dense = steps.op("eq", strides[tensor.unit_axis], steps.one)
        steps.require(is_dense, f"axis {tensor.unit_axis} of {name!r} must have a stride of one element")
    address, alignment = steps.op("pointer", index=index), ALIGNMENT if tensor.aligned else itemsize
    steps.require(steps.op("ne", address, steps.zero), f"the address of {name!r} must not be null")
    message = f"the address of {name!r} must be a multiple of {alignment} bytes"
    steps.require(steps.is_multiple(address, alignment), message)
    for axis, stride in enumerate(strides):
        subject = f"the stride of axis {axis} of {name!r}"
        if axis != tensor.unit_axis and tensor.aligned:
            message = f"{subject} must be a multiple of {ALIGNMENT} bytes"
            steps.require(steps.is_multiple(stride, ALIGNMENT // itemsize), message)
        if axis != tensor.unit_axis and tensor.forward:
            message = f"{subject} must be positive and below {MAX_FORWARD_STRIDE} bytes"
            steps.require(steps.is_within(stride, 1, MAX_FORWARD_STRIDE // itemsize - 1), message)


def _check_distinct_elements(steps: _Steps, index: int, name: str) -> None:
    """Each axis must step over all that the axes with smaller strides reach."""
    strides = [steps.magnitude(stride) for stride in steps.strides(index)]
    reaches = [steps.magnitude(reach) for reach in steps.reaches(index)]
    for axis, size in enumerate(steps.sizes(index)):
        inner = [
            steps.op("select", steps.op("le", strides[other], strides[axis]), reaches[other], steps.zero)
            for other in range(len(strides))
            if other != axis
        ]
        is_clear = steps.op("lt", steps.fold("add", inner, steps.zero), strides[axis])
        message = f"{name!r} is written, so its elements must not overlap one another"
        steps.require(steps.op("or", steps.op("eq", size, steps.one), is_clear), message)


def _check_overlaps(steps: _Steps, build: Build, names: tuple[str, ...]) -> None:
    filled = [index for index, each in enumerate(build.classes) if isinstance(each, TensorClass) and not each.empty]
    for i, j in combinations(filled, 2):
        if steps.tensor(i).group != steps.tensor(j).group and (i in build.written or j in build.written):
            (i_start, i_end), (j_start, j_end) = steps.span(i), steps.span(j)
            are_apart = steps.op("or", steps.op("le", i_end, j_start), steps.op("le", j_end, i_start))
            steps.require(are_apart, f"{names[i]!r} and {names[j]!r} must not overlap")


def with_normalised_strides(build: Build) -> Program:
    """The build's program, made to ignore the strides that address nothing: a C caller may leave anything there."""
    steps, program = _Steps(build), build.program
    moved: list[int] = []
    for step in program.steps:
        if step.op == "arg" and step.attrs["field"] == "stride":
            moved.append(steps.strides(step.attrs["index"])[step.attrs["axis"]])
        else:
            moved.append(steps.op(step.op, *(moved[operand] for operand in step.operands), **step.attrs))
    roots = [moved[position] for position in (*program.grid, *(param.step for param in program.params))]
    kept, (x, y, z, *positions) = _without_unused(steps.steps, roots)
    params = tuple(Param(position, param.kind) for position, param in zip(positions, program.params, strict=True))
    return dataclasses.replace(program, steps=kept, grid=(x, y, z), params=params)


def _without_unused(steps: list[Step], roots: list[int]) -> tuple[tuple[Step, ...], list[int]]:
    """The steps that `roots` and the requirements need, and where the roots now are."""
    used = set(roots)
    for position, step in reversed(list(enumerate(steps))):
        if step.op == "require" or position in used:
            used.update((position, *step.operands))
    moved = {old: new for new, old in enumerate(sorted(used))}
    kept = tuple(steps[old]._replace(operands=tuple(moved[each] for each in steps[old].operands)) for old in moved)
    return kept, [moved[root] for root in roots]
