"""What the runtime knows about an array, whichever library made it."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tmajit.ir import dtypes as dt
from tmajit.ir.errors import ArgumentError

_BY_NUMPY_DTYPE = {dtype.dtype: dtype for dtype in dt.ALL}


class Array(NamedTuple):
    address: int  # of the element [0, ..., 0]
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: dt.DType
    device: int | None  # None on the host
    owner: Any  # keeps the memory alive
    read_only: str | None = None  # if it must not be written, how to get an array that may be
    stream: Callable[[], int] | None = None  # gives the stream on which its library now queues work
    needs_wait: bool = False  # its library cannot be told of queued work, so a call must wait for its kernel

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> tuple[int, int]:
        """The offsets from `address` of its first byte and of the byte after its last."""
        if 0 in self.shape:
            return 0, 0
        low, high = 0, 1
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return low * self.dtype.itemsize, high * self.dtype.itemsize

    @property
    def layout(self) -> Hashable:
        """All but the address that a launch depends on."""
        return self.shape, self.strides, self.dtype, self.device, self.read_only, self.stream, self.needs_wait

    def as_numpy(self) -> np.ndarray:
        """A view of a host array."""
        if isinstance(self.owner, np.ndarray):
            return np.asarray(self.owner)
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype.dtype)
        interface = {
            "version": 3,
            "data": (self.address, self.read_only is not None),
            "shape": self.shape,
            "strides": tuple(stride * self.dtype.itemsize for stride in self.strides),
            "typestr": f"<u{self.dtype.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner)).view(self.dtype.dtype)

    def __str__(self) -> str:
        return f"{self.dtype.short}[{','.join(map(str, self.shape))}]"


@lru_cache(maxsize=256)
def fixed_stream(handle: int) -> Callable[[], int]:
    """For `Array.stream`. Equal handles give the same function, so launches can be matched by it."""
    return lambda: handle


def as_dtype(dtype: Any) -> dt.DType:
    """Takes a tmajit, numpy or PyTorch dtype, or a name."""
    if isinstance(dtype, dt.DType):
        return dtype
    found = _BY_NUMPY_DTYPE.get(dtype) if isinstance(dtype, np.dtype) else None
    if found is None and isinstance(dtype, type) and issubclass(dtype, np.generic):
        found = _BY_NUMPY_DTYPE.get(np.dtype(dtype))
    if found is None and not isinstance(dtype, np.dtype):
        found = dt.BY_NAME.get(str(dtype).removeprefix("torch."))
    if found is None:
        raise ArgumentError(
            f"the dtype {dtype} is not supported", fix=f"use one of {', '.join(known.name for known in dt.ALL)}"
        )
    return found


def as_shape(shape: Any) -> tuple[int, ...]:
    sizes = _integers(shape, "a shape")
    if any(size < 0 for size in sizes):
        raise ArgumentError(f"the shape {sizes} has a negative size", fix="use sizes of 0 or more")
    return sizes


def as_strides(strides: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    if strides is None:
        return dense_strides(shape)
    steps = _integers(strides, "a list of strides")
    if len(steps) != len(shape):
        raise ArgumentError(f"the strides {steps} do not match the shape {shape}", fix="give one stride per axis")
    return steps


def _integers(values: Any, what: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values if np.iterable(values) else (values,)))
    except TypeError:
        raise ArgumentError(f"{what} holds integers, got {values!r}", fix="pass a tuple of ints") from None


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def element_strides(byte_strides: Sequence[int], shape: Sequence[int], dtype: dt.DType) -> tuple[int, ...]:
    if any(stride % dtype.itemsize and size > 1 for size, stride in zip(shape, byte_strides, strict=True)):
        raise ArgumentError(
            f"the strides of {tuple(byte_strides)} bytes are not whole {dtype} elements", fix="copy it to a new array"
        )
    return tuple(stride // dtype.itemsize for stride in byte_strides)


@dataclass(frozen=True, init=False)
class TensorSpec:
    """Stands for an array when compiling. It is row-major unless `strides` (in elements) says otherwise.

    `offset` is the number of elements by which it starts past an aligned address.
    """

    shape: tuple[int, ...]
    dtype: dt.DType
    strides: tuple[int, ...]
    offset: int

    def __init__(self, shape: Any, dtype: Any, strides: Sequence[int] | None = None, offset: int = 0) -> None:
        object.__setattr__(self, "shape", as_shape(shape))
        object.__setattr__(self, "dtype", as_dtype(dtype))
        object.__setattr__(self, "strides", as_strides(strides, self.shape))
        object.__setattr__(self, "offset", _integers(offset, "an offset")[0])

    @property
    def T(self) -> "TensorSpec":
        return TensorSpec(self.shape[::-1], self.dtype, self.strides[::-1], self.offset)

    def placed(self, position: int) -> Array:
        """An array at a made-up address, beyond real memory and clear of the other arguments."""
        address = ((position + 1) << 80) + self.offset * self.dtype.itemsize
        return Array(address, self.shape, self.strides, self.dtype, None, self)
