"""Writes what a build assumes about its arguments as host steps, so that Python and C check the same things.

A build accepts more than the class that it was compiled for: one for unaligned arrays takes aligned ones too.
"""

from functools import reduce
from itertools import combinations

from tmajit.ir.host_program import HostProgram
from tmajit.ir.steps import Step, Steps, Term
from tmajit.language.core.argument_classes import (
    ALIGNMENT,
    INT_MULTIPLE,
    MAX_FORWARD_STRIDE,
    SMALL,
    ScalarClass,
    TensorClass,
)
from tmajit.language.core.class_steps import ArrayTerms
from tmajit.runtime.bundles.manifest import Build
from tmajit.runtime.launch.admission import field_term, with_strides

FIX = "pass arguments like those that the bundle was built for, or build it for these too"
_OTHER_VARIANT = "the sizes or strides are wrong for the kernel, or need a variant of it that was not built"


def reason_of(unmet: Step) -> str:
    return unmet.attrs.get("message", _OTHER_VARIANT)


def _expect(condition: Term, message: str) -> None:
    condition.steps.add("expect", condition, message=message)


def admitted(build: Build, names: tuple[str, ...]) -> HostProgram:
    """The build's host program, after all that it expects of a call whose kinds, dtypes and ranks match.

    It ignores the strides that address nothing: a C caller may leave anything there.
    """
    steps, arrays, filled = Steps(), {}, {}
    for index, (name, expected) in enumerate(zip(names, build.classes, strict=True)):
        if isinstance(expected, TensorClass):
            array = arrays[index] = ArrayTerms.of_argument(steps, index, expected).normalised(expected)
            _check_sizes(array, expected, name)
            if not expected.empty:
                filled[index] = expected.group
                _check_layout(array, expected, name)
                if index in build.written:
                    message = f"{name!r} is written, so its elements must not overlap one another"
                    _expect(array.has_distinct_elements, message)
        elif isinstance(expected, ScalarClass) and expected.kind == "int":
            value = steps.add("arg", index=index, field="value")
            if expected.small:
                _expect(value.is_within(-SMALL, SMALL), f"{name!r} must be from -{SMALL} to {SMALL}")
            if expected.aligned:
                _expect(value.is_multiple(INT_MULTIPLE), f"{name!r} must be a multiple of {INT_MULTIPLE}")
    for field, number in build.statics:
        what = "" if field.axis is None else f"the {field.field} of axis {field.axis} of "
        _expect(field_term(steps, field).equals(number), f"{what}{names[field.argument]!r} must be {number}")
    for i, j in combinations(filled, 2):
        if filled[i] != filled[j] and (i in build.written or j in build.written):
            _expect(arrays[i].is_apart_from(arrays[j]), f"{names[i]!r} and {names[j]!r} must not overlap")
    return with_strides(steps, build.host, arrays)


def _check_sizes(array: ArrayTerms, tensor: TensorClass, name: str) -> None:
    least, most = (reduce(extreme, array.sizes, array.steps.term(1)) for extreme in (Term.min, Term.max))
    _expect(least >= 0, f"{name!r} must have no negative size")
    _expect(~least if tensor.empty else least > 0, f"{name!r} must {'be' if tensor.empty else 'not be'} empty")
    if tensor.size_class != "huge":
        _expect(most < SMALL, f"{name!r} needs sizes below {SMALL}")
    if tensor.size_class == "small":
        _expect(array.count_up_to(SMALL) < SMALL, f"{name!r} must have fewer than {SMALL} elements")
    if tensor.rows_aligned and tensor.unit_axis is not None:
        multiple = ALIGNMENT // tensor.dtype.itemsize
        rule = f"must be a multiple of {multiple} ({ALIGNMENT} bytes)"
        _expect(
            array.sizes[tensor.unit_axis].is_multiple(multiple),
            f"the size of axis {tensor.unit_axis} of {name!r} {rule}",
        )


def _check_layout(array: ArrayTerms, tensor: TensorClass, name: str) -> None:
    itemsize, unit = tensor.dtype.itemsize, tensor.unit_axis
    if unit is not None:
        _expect(array.strides[unit].equals(1), f"axis {unit} of {name!r} must have a stride of one element")
    alignment = ALIGNMENT if tensor.aligned else itemsize
    _expect(~~array.address, f"the address of {name!r} must not be null")
    _expect(array.address.is_multiple(alignment), f"the address of {name!r} must be a multiple of {alignment} bytes")
    for axis, stride in enumerate(array.strides):
        subject = f"the stride of axis {axis} of {name!r}"
        if axis != unit and tensor.aligned:
            _expect(stride.is_multiple(ALIGNMENT // itemsize), f"{subject} must be a multiple of {ALIGNMENT} bytes")
        if axis != unit and tensor.forward:
            message = f"{subject} must be positive and below {MAX_FORWARD_STRIDE} bytes"
            _expect(stride.is_within(1, MAX_FORWARD_STRIDE // itemsize - 1), message)
