"""Reads the arrays of numpy, PyTorch, CuPy, JAX and other libraries. It imports none that the caller has not."""

import sys
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from tmajit.ir.dtypes import DType
from tmajit.ir.errors import ArgumentError
from tmajit.runtime import dlpack
from tmajit.runtime.arrays import Array, as_dtype, dense_strides, element_strides, fixed_stream
from tmajit.runtime.device_array import DeviceArray, empty_on_device, locate

# Gives, as cheaply as possible, the part of an argument that a prepared launch can replace (an array's address, a
# float's bytes, else 0), and everything else about it that a launch depends on.
Probe = Callable[[Any], tuple[Any, Hashable]]


def _is_instance(value: Any, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def read_array(value: Any) -> Array | None:
    """None if the value is not an array."""
    if isinstance(value, Array):
        return value
    if isinstance(value, DeviceArray):
        return value._array
    if isinstance(value, np.ndarray):
        return _read_numpy(value)
    if _is_instance(value, "torch", "Tensor"):
        return _read_torch(value)
    if _is_instance(value, "cupy", "ndarray"):
        return _read_cupy(value)
    if _is_instance(value, "jax", "Array"):
        return _read_jax(value)
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is not None:
        return _read_interface(value, interface)
    if hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__"):
        return dlpack.read(value)
    return None


def _read_numpy(array: np.ndarray) -> Array:
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise ArgumentError("a masked array's mask would be ignored", fix="pass its filled()")
    dtype = as_dtype(array.dtype)
    strides = element_strides(array.strides, array.shape, dtype)
    read_only = None if array.flags.writeable else "pass a writable array, such as its copy()"
    return Array(array.ctypes.data, array.shape, strides, dtype, None, array, read_only)


def _read_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ArgumentError(f"it is a tensor on {tensor.device}", fix="move it to 'cuda' or 'cpu'")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ArgumentError("it is a sparse or nested tensor", fix="pass a dense tensor")
    if tensor.is_neg():
        raise ArgumentError("it is a lazily negated view", fix="pass its resolve_neg()")
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        address = 0
    if address == 0 and tensor.numel():
        raise ArgumentError(
            f"this {type(tensor).__name__} has no memory of its own",
            fix="pass a plain tensor; under torch.compile, wrap the kernel with tj.torch_op",
        )
    array = Array(address, tuple(tensor.shape), tensor.stride(), as_dtype(tensor.dtype), None, tensor)
    if tensor.is_cpu:
        return array
    return array._replace(device=tensor.get_device(), stream=_torch_stream(tensor.get_device()))


@cache
def _torch_stream(device: int) -> Callable[[], int]:
    torch = sys.modules["torch"]
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # fifty times quicker than the public call
    return partial(raw, device) if raw else lambda: torch.cuda.current_stream(device).cuda_stream


def _read_cupy(array: Any) -> Array:
    dtype, device = as_dtype(array.dtype), array.device.id
    strides = element_strides(array.strides, array.shape, dtype)
    return Array(array.data.ptr, array.shape, strides, dtype, device, array, stream=_cupy_stream(device))


@cache
def _cupy_stream(device: int) -> Callable[[], int]:
    current = sys.modules["cupy"].cuda.get_current_stream
    return lambda: current(device).ptr


def _read_jax(array: Any) -> Array:
    if isinstance(array, sys.modules["jax"].core.Tracer):
        raise ArgumentError("it is being traced by JAX", fix="call the kernel outside jax.jit, grad and vmap")
    if len(array.devices()) != 1:
        raise ArgumentError("it is spread over several devices", fix="pass one of its addressable_shards")
    immutable = "JAX arrays are immutable: write into a tj.to_device array, and convert it with jnp.from_dlpack"
    return dlpack.read(array)._replace(read_only=immutable)


def _read_interface(owner: Any, interface: dict[str, Any]) -> Array:
    if interface.get("mask") is not None:
        raise ArgumentError("a masked array's mask would be ignored", fix="pass an array with no mask")
    dtype, shape = as_dtype(np.dtype(interface["typestr"])), tuple(map(int, interface["shape"]))
    byte_strides, stream = interface.get("strides"), interface.get("stream")
    address, read_only = interface["data"]
    array = Array(
        address or 0,
        shape,
        dense_strides(shape) if byte_strides is None else element_strides(byte_strides, shape, dtype),
        dtype,
        None,
        owner,
        read_only="pass an array that its library lets others write" if read_only else None,
        stream=None if stream is None else fixed_stream(0 if stream == dlpack.LEGACY_STREAM else stream),
        needs_wait=stream is None,
    )
    return array._replace(device=locate(array))


def probe_for(value: Any) -> Probe | None:
    """How to recognise later arguments of this array's type, if there is a cheap way."""
    if isinstance(value, DeviceArray):
        return _probe_device_array
    if isinstance(value, Array):
        return lambda array: (array.address, array.layout)
    if _is_instance(value, "torch", "Tensor"):
        return _probe_torch
    if _is_instance(value, "cupy", "ndarray"):
        return _probe_cupy
    return None


def _probe_device_array(array: DeviceArray) -> tuple[int, Hashable]:
    return array._array.address, array._layout


def _probe_torch(tensor: Any) -> tuple[int, Hashable]:
    return tensor.data_ptr(), (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_neg())


def _probe_cupy(array: Any) -> tuple[int, Hashable]:
    data = array.data
    return data.ptr, (data.device_id, array.shape, array.strides, array.dtype)


def empty_like(like: Any, shape: Sequence[int], dtype: DType) -> Any:
    """A dense array for a kernel to write, beside `like`. Once it is written, pass it through `as_result`."""
    if _is_instance(like, "torch", "Tensor"):
        torch = sys.modules["torch"]
        return torch.empty(tuple(shape), dtype=getattr(torch, dtype.name), device=like.device)
    if _is_instance(like, "cupy", "ndarray"):
        with like.device:
            return sys.modules["cupy"].empty(tuple(shape), dtype.dtype)
    array = read_array(like)
    if array is None:
        raise ArgumentError(f"expected an array, got {type(like).__name__}", fix="pass a host or GPU array")
    if array.device is None:
        return np.empty(tuple(shape), dtype.dtype)
    return empty_on_device(shape, dtype, array.device)


def as_result(written: Any, like: Any) -> Any:
    """Hands an array from `empty_like` over to JAX, if `like` is JAX's: JAX may have it only once it is final."""
    if not _is_instance(like, "jax", "Array"):
        return written
    jax = sys.modules["jax"]
    if isinstance(written, np.ndarray):
        return jax.device_put(written, next(iter(like.devices())))
    return jax.numpy.from_dlpack(written)
