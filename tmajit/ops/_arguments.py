"""Checks an op's arguments, and makes its result."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tmajit.backends.cuda import driver
from tmajit.ir import dtypes as dt
from tmajit.ir.errors import ArgumentError
from tmajit.ir.hardware.targets import Target, target_named
from tmajit.runtime import simulation
from tmajit.runtime.arrays import Array, as_dtype
from tmajit.runtime.frameworks import as_result, empty_like, read_array

REAL = (dt.float16, dt.bfloat16, dt.float32)
_OVERLAP_WORK: Any = 10**5  # numpy's bound on the search for a shared element


class Arguments:
    """The arrays of one call of an op."""

    def __init__(self, op: str) -> None:
        self.op = op
        self.arrays: dict[str, Array] = {}
        self.like: Any = None

    def refuse(self, rule: str, fix: str) -> ArgumentError:
        return ArgumentError(f"ops.{self.op}: {rule}", fix=fix)

    def array(self, name: str, value: Any, ranks: Iterable[int] = (), dtypes: Sequence[dt.DType] = ()) -> Array:
        array = read_array(value)
        if array is None:
            raise self.refuse(f"`{name}` must be an array, got {type(value).__name__}", "pass a host or GPU array")
        if (ranks := tuple(ranks)) and len(array.shape) not in ranks:
            wanted = f"{ranks[0]} to {ranks[-1]}" if len(ranks) > 1 else ranks[0]
            raise self.refuse(f"`{name}` must have rank {wanted}, got {array}", "reshape it")
        if dtypes and array.dtype not in dtypes:
            raise self.refuse(f"`{name}` must be {' or '.join(map(str, dtypes))}, got {array}", "convert it")
        for other_name, other in self.arrays.items():
            if other.device != array.device:
                raise self.refuse(f"`{name}` and `{other_name}` are on different devices", "move them to one")
        self.like = value if self.like is None else self.like
        self.arrays[name] = array
        return array

    def shaped(self, name: str, value: Any, shape: Sequence[int], dtypes: Sequence[dt.DType] = ()) -> Array:
        array = self.array(name, value, dtypes=dtypes)
        if array.shape != tuple(shape):
            raise self.refuse(f"`{name}` must have shape {tuple(shape)}, got {array}", "check the arguments' shapes")
        return array

    def output(self, out: Any, shape: Sequence[int], dtype: Any, in_place: str | None = None) -> tuple[Any, Array]:
        """The object to return, and its array. `in_place` names an input that `out` may be."""
        inputs = dict(self.arrays)
        if out is None:
            out = empty_like(self.like, shape, as_dtype(dtype))
            return out, self.array("out", out)
        array = self.shaped("out", out, shape)
        self.check_apart("out", array, inputs, in_place)
        return out, array

    def temporary(self, shape: Sequence[int], dtype: dt.DType) -> Array:
        """An array that is written and read on the call's stream."""
        array = read_array(empty_like(self.like, shape, dtype))
        assert array
        if array.device is None or array.stream:  # a framework frees its memory in stream order
            return array
        stream = next((each.stream for each in self.arrays.values() if each.stream), None)
        return array._replace(stream=stream, needs_wait=True)

    def check_apart(self, name: str, array: Array, inputs: dict[str, Array], in_place: str | None = None) -> None:
        for other_name, other in inputs.items():
            if not (other_name == in_place and other[:4] == array[:4]) and overlaps(array, other):
                raise self.refuse(f"`{name}` overlaps `{other_name}`", "write to an array of its own")

    def result(self, written: Any, out: Any) -> Any:
        return as_result(written, self.like) if out is None else out

    @property
    def machine(self) -> tuple[int, Target]:
        """How many SMs the call will have, and of which kind."""
        ordinal = next(iter(self.arrays.values())).device
        if ordinal is None:
            settings = simulation.active() or simulation.Simulation()
            return settings.sms, target_named(settings.target)
        return driver.device(ordinal).sms, driver.device(ordinal).target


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
    # The owner goes in a tuple, as it no longer describes the view.
    return array._replace(shape=tuple(shape), strides=tuple(strides), owner=(array.owner,))


def plane(tensor: Any, leading: Sequence[Any]) -> Any:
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
