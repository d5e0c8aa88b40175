"""PyTorch's tensors as arguments. It is imported when the first one is passed."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

from tmajit.ir.dtypes import DType
from tmajit.ir.errors import ArgumentError
from tmajit.runtime.arrays import autograd, pytorch_natively
from tmajit.runtime.arrays.array import (
    Argument,
    Array,
    ArrayLike,
    Layout,
    NativeAccess,
    StreamSource,
    as_dtype,
    layout_of,
)


def reader_for(kind: type) -> Callable[[torch.Tensor], Array]:
    return _refuse if issubclass(kind, FakeTensor | FunctionalTensor) else read


def _refuse(tensor: torch.Tensor) -> Array:
    """With no look at its sizes, which would add guards to those of torch.compile."""
    raise _refusal(tensor)


def read(tensor: torch.Tensor) -> Array:
    """Every launch comes through here, so the reason for a refusal is looked for only afterwards."""
    try:
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
        layout = _layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        address, span = tensor.data_ptr(), layout.extent[1]
        if not span or (start and address + span <= start + storage.nbytes() and not tensor.is_neg()):
            return tuple.__new__(Array, (address, layout, tensor))  # in half the time of `Array(...)`
    except (RuntimeError, TypeError, ValueError, UserWarning):
        pass
    raise _refusal(tensor)


@lru_cache(maxsize=1024)
def _layout(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Layout:
    if device.type not in ("cpu", "cuda"):
        raise ArgumentError(f"it is a tensor on {device}", fix="move it to 'cuda' or 'cpu'")
    if torch.jit.is_tracing():  # its sizes are tensors, which are never found in this cache
        raise ArgumentError("torch.jit.trace cannot record a plain call", fix="wrap the kernel with tj.torch_op")
    if device.type == "cpu":
        return layout_of(tuple(shape), strides, as_dtype(dtype), None, _PYTORCH)
    return layout_of(tuple(shape), strides, as_dtype(dtype), device.index, _PYTORCH, stream=_stream(device.index))


@cache
def _device(ordinal: int | None) -> torch.device:
    return torch.device("cpu") if ordinal is None else torch.device("cuda", ordinal)


@cache
def _stream(device: int) -> StreamSource:
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # fifty times quicker than the public call
    return partial(raw, device) if raw else lambda: torch.cuda.current_stream(device).cuda_stream


def _refusal(tensor: torch.Tensor) -> ArgumentError:
    if torch.nn.parameter.is_lazy(tensor):
        return ArgumentError("it is not initialised yet", fix="run its lazy module once")
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return ArgumentError(
            "it is being transformed by torch.func, and a plain call has no derivative and no batching rule",
            fix="call the kernel outside the transform, or in a torch.autograd.Function that supplies them",
        )
    if torch._C._functorch.is_legacy_batchedtensor(tensor):
        return ArgumentError(
            "it is a batch of gradients, and a plain call has no batching rule",
            fix="turn off `is_grads_batched` or `vectorize`",
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        return ArgumentError("it is a sparse or nested tensor", fix="pass a dense tensor")
    if tensor.is_neg():
        return ArgumentError("it is a lazily negated view", fix="pass its resolve_neg()")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor._is_zerotensor():
        return ArgumentError(
            f"this {type(tensor).__name__} has no memory of its own",
            fix="pass a plain tensor, or wrap the kernel with tj.torch_op",
        )
    return ArgumentError(
        f"it has no memory for some of its elements: its storage holds {tensor.untyped_storage().nbytes()} bytes",
        fix="call the kernel before the storage is freed or shrunk, or once it is back (FSDP frees its parameters)",
    )


class _PyTorch:
    frees_in_stream_order = True
    watches_writes = True
    adopts = hides_stream = False

    def empty(self, like: Array, shape: tuple[int, ...], dtype: DType) -> ArrayLike:
        return torch.empty(shape, dtype=getattr(torch, dtype.name), device=_device(like.device))

    def view(self, made: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> ArrayLike:
        if any(stride < 0 and size > 1 for size, stride in zip(shape, strides, strict=True)):
            raise ArgumentError("PyTorch has no reversed views to return", fix="store the elements in that order")
        return made.as_strided(shape, tuple(map(abs, strides)), 0 if 0 in shape else offset)

    def adopt(self, written: ArrayLike, like: Array) -> ArrayLike:
        return written

    def before_write(
        self, kernel: str, names: Sequence[str], arguments: Sequence[Argument], written: Sequence[int]
    ) -> None:
        tensors = {
            index: each.owner
            for index, each in enumerate(arguments)
            if type(each) is Array and each.layout.framework is self
        }
        targets = [index for index in written if index in tensors]

        def named(indices: Iterable[int]) -> dict[str, torch.Tensor]:
            return {names[index]: tensors[index] for index in indices}

        if forward_ad._current_level >= 0:
            autograd.refuse_tangents(kernel, named(tensors), named(targets))
        if torch.is_grad_enabled() and any([each.requires_grad for each in tensors.values()]):
            autograd.refuse_gradients(kernel, named(tensors), named(targets))
        for index in targets:
            increment_version(tensors[index])

    def records_gradients(self, arguments: Sequence[Argument]) -> bool:
        if not torch.is_grad_enabled():
            return False
        return any([type(each) is Array and each[1].framework is self and each[2].requires_grad for each in arguments])

    def native_access(self, value: object, array: Array) -> NativeAccess | None:
        access = pytorch_natively.access(_device(array.device).type)
        return access if access and type(value) in access.types else None


_PYTORCH = _PyTorch()
