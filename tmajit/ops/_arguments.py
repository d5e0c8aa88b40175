"""Checks an op's arguments, and makes its result."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, SupportsFloat, TypeVar

import numpy as np

from tmajit.backends.cuda import driver
from tmajit.ir import dtypes as dt
from tmajit.ir.errors import ArgumentError
from tmajit.ir.hardware.targets import Target, target_named
from tmajit.language import Index, Tensor
from tmajit.runtime.arrays import Array, ArrayLike, as_dtype
from tmajit.runtime.arrays.frameworks import framework_of, is_being_compiled, outside_the_graph, read_array
from tmajit.runtime.launch import simulation

REAL = (dt.float16, dt.bfloat16, dt.float32)
_OVERLAP_WORK: Any = 10**5  # numpy's bound on the search for a shared element

ArrayT = TypeVar("ArrayT", bound=ArrayLike)  # an op's result is of its first argument's framework
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def public_op(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Keeps torch.compile out of an op, as out of a kernel."""

    @functools.wraps(function)
    def op(*args: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        return (outside_the_graph(function) if is_being_compiled() else function)(*args, **keywords)

    return op


class Arguments:
    """The arrays of one call of an op."""

    _first: Array  # its place and its framework are the result's

    def __init__(self, op: str) -> None:
        self.op = op
        self.arrays: dict[str, Array] = {}
        self._numbers: dict[str, Array] = {}

    def refuse(self, rule: str, fix: str) -> ArgumentError:
        return ArgumentError(f"ops.{self.op}: {rule}", fix=fix)

    def _read(self, name: str, value: object) -> Array | None:
        try:
            return read_array(value)
        except ArgumentError as error:
            raise ArgumentError(f"ops.{self.op}, argument `{name}`: {error.rule}", fix=error.fix) from None

    def array(self, name: str, value: object, ranks: Sequence[int] = (), dtypes: Sequence[dt.DType] = ()) -> Array:
        array = self._read(name, value)
        if array is None:
            raise self.refuse(f"`{name}` must be an array, got {type(value).__name__}", "pass a host or GPU array")
        if ranks and len(array.shape) not in ranks:
            wanted = f"{ranks[0]} to {ranks[-1]}" if len(ranks) > 1 else ranks[0]
            raise self.refuse(f"`{name}` must have rank {wanted}, got {array}", "reshape it")
        if dtypes and array.dtype not in dtypes:
            raise self.refuse(f"`{name}` must be {' or '.join(map(str, dtypes))}, got {array}", "convert it")
        if not self.arrays:
            self._first = array
        elif array.layout.device != self._first.layout.device:
            raise self.refuse(f"`{name}` and `{next(iter(self.arrays))}` are on different devices", "move them to one")
        self.arrays[name] = array
        return array

    def number(self, name: str, value: SupportsFloat) -> float:
        """An array of one element passes for a number, and the result then depends on that array too."""
        if array := self._read(name, value):
            self._numbers[name] = array
        return float(value)

    def shaped(self, name: str, value: object, shape: Sequence[int], dtypes: Sequence[dt.DType] = ()) -> Array:
        array = self.array(name, value, dtypes=dtypes)
        if array.shape != tuple(shape):
            raise self.refuse(f"`{name}` must have shape {tuple(shape)}, got {array}", "check the arguments' shapes")
        return array

    def output(
        self, out: ArrayLike | None, shape: Sequence[int], dtype: object, in_place: str | None = None
    ) -> tuple[ArrayLike, Array]:
        """The object to return, and its array. `in_place` names an input that `out` may be."""
        if out is None:
            out = self._empty(shape, as_dtype(dtype))
            return out, self.array("out", out)
        inputs = dict(self.arrays)
        array = self.shaped("out", out, shape)
        self.check_apart("out", array, inputs, in_place)
        return out, array

    def temporary(self, shape: Sequence[int], dtype: dt.DType) -> Array:
        """An array that is written and read on the call's stream."""
        array = read_array(self._empty(shape, dtype))
        assert array
        if array.device is None or array.layout.stream:  # a framework frees its memory in stream order
            return array
        stream = next((each.layout.stream for each in self.arrays.values() if each.layout.stream), None)
        return array.on_stream(stream, needs_wait=True)

    def _empty(self, shape: Sequence[int], dtype: dt.DType) -> ArrayLike:
        return framework_of(self._first).empty(self._first, tuple(shape), dtype)

    def check_apart(self, name: str, array: Array, inputs: dict[str, Array], in_place: str | None = None) -> None:
        for other_name, other in inputs.items():
            if not (other_name == in_place and _elements(other) == _elements(array)) and overlaps(array, other):
                raise self.refuse(f"`{name}` overlaps `{other_name}`", "write to an array of its own")

    def result(self, written: ArrayLike, out: ArrayLike | None) -> Any:
        """What the op returns: an array of the first argument's framework, or `out`."""
        if self._numbers:  # no kernel has seen these arrays
            arrays = {"out": self.arrays["out"]} | self._numbers
            listed = list(arrays.values())
            framework_of(listed[0]).before_write(f"ops.{self.op}", list(arrays), listed, [0])
        return framework_of(self._first).adopt(written, self._first) if out is None else out

    @property
    def machine(self) -> tuple[int, Target]:
        """How many SMs the call will have, and of which kind."""
        ordinal = self._first.device
        if ordinal is None:
            settings = simulation.active() or simulation.Simulation()
            return settings.sms, target_named(settings.target)
        return driver.device(ordinal).sms, driver.device(ordinal).target


def _elements(array: Array) -> tuple[object, ...]:
    return array.address, array.shape, array.strides, array.dtype


def overlaps(first: Array, second: Array) -> bool:
    (low, high), (other_low, other_high) = first.extent, second.extent
    if first.address + high <= second.address + other_low or second.address + other_high <= first.address + low:
        return False
    try:  # only addresses are compared, so GPU memory can pose as the host's
        left, right = (array._replace(owner=None).as_numpy() for array in (first, second))
        return bool(np.shares_memory(left, right, max_work=_OVERLAP_WORK))
    except np.exceptions.TooHardError:
        return True


def view(array: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
    return array.view(shape, strides)


def plane(tensor: Tensor, leading: Sequence[Index]) -> Tensor:
    """In a kernel: the tensor at these leading indices, of which there may be none."""
    return tensor[tuple(leading)] if leading else tensor


def permuted(array: Array, axes: Sequence[int]) -> Array:
    return view(array, [array.shape[axis] for axis in axes], [array.strides[axis] for axis in axes])


def merged(arrays: Sequence[Array], keep: int = 0) -> list[Array]:
    """Arrays of one shape with as few axes as all their strides allow, but at least one. The last `keep` stay."""
    shape, free = arrays[0].shape, len(arrays[0].shape) - keep
    groups: list[list[int]] = []
    for axis in (axis for axis in range(free) if shape[axis] != 1):
        if groups and all(a.strides[groups[-1][-1]] == a.strides[axis] * shape[axis] for a in arrays):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    sizes = [math.prod(shape[axis] for axis in group) for group in groups] or [1]
    return [
        view(a, [*sizes, *shape[free:]], [*([a.strides[group[-1]] for group in groups] or [1]), *a.strides[free:]])
        for a in arrays
    ]
