"""The views that the ops hand to their device kernels."""

from collections.abc import Sequence

import tmajit as tj
from tmajit.language.core.context import is_tracing
from tmajit.language.core.host_values import host_values
from tmajit.language.reshaped_views import standalone
from tmajit.language.tensor import Storage, product
from tmajit.tracing.kernel_calls import array_of

_LINE_BYTES = 128


def plane(tensor: tj.Tensor, leading: Sequence[tj.Index]) -> tj.Tensor:
    """The tensor at these leading indices, of which there may be none."""
    return tensor[tuple(leading)] if leading else tensor


def strided(tensor: tj.Tensor, shape: Sequence[tj.Index], strides: Sequence[tj.Index]) -> tj.Tensor:
    """Any view from the same first element. Nothing checks that it stays within the tensor."""
    old = standalone(tensor, "other strides")
    return tj.Tensor.whole(
        Storage.strided(old.name, old.pointer, old.offset, shape, strides, small=False, nonempty=False)
    )


def runs_up_to(tensor: tj.Tensor, axis: int, count: int) -> tj.Tensor:
    """For each element along an axis, the `count` that end with it. Those before the first must not be touched."""
    old, size, stride = standalone(tensor, "other strides"), tensor.shape[axis], tensor.strides[axis]
    shape: list[tj.Index] = [size, *tensor.shape[:axis], count, *tensor.shape[axis + 1 :]]
    offset, strides = old.offset - (count - 1) * stride, (stride, *tensor.strides)
    return tj.Tensor.whole(Storage.strided(old.name, old.pointer, offset, shape, strides, small=False, nonempty=False))


def stretched(tensor: tj.Tensor, shape: Sequence[tj.Index]) -> tj.Tensor:
    """Broadcast to a shape that it is known to fit."""
    if tensor.ndim == len(shape) and all(x == y for x, y in zip(tensor.shape, shape, strict=True)):
        return tensor
    own = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.strides, strict=True)]
    return strided(tensor, shape, [*[0] * (len(shape) - tensor.ndim), *own])


def swapped(tensor: tj.Tensor) -> tj.Tensor:
    """With its last two axes exchanged."""
    return tensor.transpose(*range(tensor.ndim - 2), tensor.ndim - 1, tensor.ndim - 2)


def is_column_major(tensor: tj.Tensor) -> bool:
    """In its last two axes."""
    return bool(abs(tensor.strides[-2]) < abs(tensor.strides[-1]))


def merged(tensors: Sequence[tj.Tensor], keep: int = 0) -> list[tj.Tensor]:
    """Tensors of one shape with as few axes as all their strides allow, but at least one. The last `keep` stay."""
    shape, free = tensors[0].shape, tensors[0].ndim - keep
    if free == 1:
        return list(tensors)
    groups: list[list[int]] = []
    for axis in (axis for axis in range(free) if shape[axis] != 1):
        if groups and all(each.strides[groups[-1][-1]] == each.strides[axis] * shape[axis] for each in tensors):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    sizes = [product([shape[axis] for axis in group]) for group in groups] or [1]

    def view(tensor: tj.Tensor) -> tj.Tensor:
        leading: list[tj.Index] = [tensor.strides[group[-1]] for group in groups] or [1]
        return strided(tensor, [*sizes, *shape[free:]], [*leading, *tensor.strides[free:]])

    return list(map(view, tensors))


def power_of_2(size: tj.Index, least: int, most: int) -> int:
    """The first that is no less than `size`, within these bounds. Each that occurs is traced for."""
    return tj.static(tj.next_power_of_2(tj.clip(size, least, most)))


def real(number: tj.Index) -> tj.Scalar:
    return tj.full((), number, tj.int64).astype(tj.float64)


def starts_alike(first: tj.Tensor, second: tj.Tensor) -> bool:
    """Whether two tensors of one rank have the same elements wherever both have any."""
    if not is_tracing() or first.dtype is not second.dtype:
        return False
    host = host_values()
    x, y = (array_of(host, each, "an overlap") for each in (first, second))
    axes = zip(y.sizes, x.strides, y.strides, strict=True)
    same_strides = (size.equals(1) | one.equals(other) for size, one, other in axes)
    return bool(host.decide(host.steps.all([x.address.equals(y.address), *same_strides])))


def with_aligned_rows(tensor: tj.Tensor) -> tj.Tensor:
    """An uninitialised tensor of this shape that TMA can read. It lies alike, unless its rows are very short."""
    is_transposed = is_column_major(tensor)
    height, width = (swapped(tensor) if is_transposed else tensor).shape[-2:]
    if (width * tensor.dtype.itemsize < _LINE_BYTES // 2) & (width < height):
        is_transposed = not is_transposed
    rows = allocate_aligned((swapped(tensor) if is_transposed else tensor).shape, tensor.dtype)
    return swapped(rows) if is_transposed else rows


def allocate_aligned(shape: Sequence[tj.Index], dtype: tj.DType) -> tj.Tensor:
    """Each of its rows starts on a line of the cache."""
    line = _LINE_BYTES // dtype.itemsize
    padded = tj.allocate((*shape[:-1], tj.cdiv(shape[-1], line) * line), dtype)
    return strided(padded, shape, padded.strides)
