"""The classes of arguments, as host steps: the same rules as in `argument_classes`, for sizes not yet known."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from tmajit.ir.dtypes import DType
from tmajit.ir.host_program import HostProgram, Launch, View
from tmajit.ir.steps import Steps, Term
from tmajit.language.core.argument_classes import (
    ALIGNMENT,
    INT_MULTIPLE,
    MAX_FORWARD_STRIDE,
    SMALL,
    ArgumentClass,
    ScalarClass,
    TensorClass,
)


class ArrayTerms(NamedTuple):
    """A `View` while its steps are being built."""

    buffer: int
    dtype: DType
    offset: Term
    sizes: tuple[Term, ...]
    strides: tuple[Term, ...]

    @staticmethod
    def of_argument(steps: Steps, index: int, class_: TensorClass) -> "ArrayTerms":
        sizes, strides = (
            tuple(steps.add("arg", index=index, field=field, axis=axis) for axis in range(class_.rank))
            for field in ("size", "stride")
        )
        return ArrayTerms(index, class_.dtype, steps.term(0), sizes, strides)

    @property
    def steps(self) -> Steps:
        return self.offset.steps

    @property
    def address(self) -> Term:
        return self.steps.add("pointer", index=self.buffer) + self.offset * self.dtype.itemsize

    @property
    def view(self) -> View:
        sizes, strides = (tuple(each.position for each in terms) for terms in (self.sizes, self.strides))
        return View(self.buffer, self.dtype.name, self.offset.position, sizes, strides)

    @property
    def is_empty(self) -> Term:
        return self.steps.any(~size for size in self.sizes)

    @property
    def unit_axis(self) -> Term:
        """Of an array that has elements. It is -1 if there is none."""
        found = self.steps.term(-1)
        for axis, size in enumerate(self.sizes):
            found = size.equals(1).select(axis, found)
        for axis, (size, stride) in enumerate(zip(self.sizes, self.strides, strict=True)):
            found = ((size > 1) & stride.equals(1)).select(axis, found)
        return found

    def count_up_to(self, limit: int) -> Term:
        """The number of elements, or `limit` if there are more. Its square must fit an int64."""
        return reduce(lambda count, size: (count * size.min(limit)).min(limit), self.sizes, self.steps.term(1))

    def normalised(self, class_: TensorClass) -> "ArrayTerms":
        """With each stride that addresses nothing replaced, for the class's unit axis."""
        steps, itemsize, unit = self.steps, self.dtype.itemsize, class_.unit_axis
        step = ALIGNMENT // itemsize
        inner = steps.term(1) if unit is None else self.sizes[unit].max(1)
        strides: list[Term] = []
        for axis, size in reversed(list(enumerate(self.sizes))):
            pitch = inner + -inner % step
            free = 1 if axis == unit else (pitch < MAX_FORWARD_STRIDE // itemsize).select(pitch, step)
            strides.append((steps.term(1) if class_.empty else size.equals(1)).select(free, self.strides[axis]))
            inner = inner.max(size * abs(strides[-1]))
        return self._replace(strides=tuple(strides[::-1]))

    @property
    def reaches(self) -> list[Term]:
        """The offset of the last element along each axis."""
        return [(size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True)]

    @property
    def span(self) -> tuple[Term, Term]:
        """The address of the first byte, and of the byte after the last."""
        low = self.steps.sum(reach.min(0) for reach in self.reaches)
        high = self.steps.sum(reach.max(0) for reach in self.reaches) + 1
        return self.address + low * self.dtype.itemsize, self.address + high * self.dtype.itemsize

    def is_apart_from(self, other: "ArrayTerms") -> Term:
        (start, end), (other_start, other_end) = self.span, other.span
        return (end <= other_start) | (other_end <= start)

    @property
    def has_distinct_elements(self) -> Term:
        """True if each axis steps over all that the axes with smaller strides reach."""
        strides, reaches = list(map(abs, self.strides)), list(map(abs, self.reaches))
        conditions = []
        for axis, size in enumerate(self.sizes):
            others = (other for other in range(len(strides)) if other != axis)
            inner = self.steps.sum((strides[other] <= strides[axis]).select(reaches[other], 0) for other in others)
            conditions.append(size.equals(1) | (inner < strides[axis]))
        return self.steps.all(conditions)

    def is_of(self, class_: TensorClass) -> Term:
        """Whether this is its class, but for the group."""
        steps, itemsize, unit = self.steps, self.dtype.itemsize, class_.unit_axis
        longest = reduce(Term.max, self.sizes, steps.term(0))
        facts = [(self.is_empty, class_.empty), (longest >= SMALL, class_.size_class == "huge")]
        if class_.size_class != "huge":
            facts.append((self.count_up_to(SMALL) < SMALL, class_.size_class == "small"))
        if unit is not None:
            facts.append((self.sizes[unit].is_multiple(ALIGNMENT // itemsize), class_.rows_aligned))
        if not class_.empty:
            pitches = [stride for axis, stride in enumerate(self.normalised(class_).strides) if axis != unit]
            low_bits = self.address | steps.any(pitches) * itemsize
            is_forward = steps.all(each.is_within(1, MAX_FORWARD_STRIDE // itemsize - 1) for each in pitches)
            facts += [
                (self.unit_axis.equals(-1 if unit is None else unit), True),
                (self.address.is_multiple(itemsize), True),
                (low_bits.is_multiple(ALIGNMENT), class_.aligned),
                (is_forward, class_.forward),
            ]
        return _as_stated(steps, facts)


def int_is_of(value: Term, class_: ScalarClass) -> Term:
    facts = [(value.is_within(-SMALL, SMALL), class_.small), (value.is_multiple(INT_MULTIPLE), class_.aligned)]
    return _as_stated(value.steps, facts)


def _as_stated(steps: Steps, facts: Sequence[tuple[Term, bool]]) -> Term:
    return steps.all(condition if holds else ~condition for condition, holds in facts)


def passed_on(steps: Steps, classes: Sequence[ArgumentClass]) -> list[View | int | str | None]:
    """A call's arguments, as those of a launch."""
    arguments: list[View | int | str | None] = []
    for index, class_ in enumerate(classes):
        if isinstance(class_, TensorClass):
            arguments.append(ArrayTerms.of_argument(steps, index, class_).view)
        else:
            arguments.append(None if class_ is None else steps.add("arg", index=index, field="value").position)
    return arguments


def one_launch(names: Sequence[str], classes: Sequence[ArgumentClass]) -> HostProgram:
    steps = Steps()
    launch = Launch(tuple(names), tuple(passed_on(steps, classes)))
    return HostProgram(len(classes), tuple(steps.steps), (launch,))
