"""Device memory and copies."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType

import numpy as np

from tmajit.backends.cuda import driver
from tmajit.backends.cuda.driver import Device, checked
from tmajit.backends.cuda.streams import DEFAULT_STREAMS

_KEPT_IN_POOL = 2**28  # bytes; the driver's own pool keeps none, and maps them again after every wait


class Allocation:
    """Device memory, aligned to 256 bytes and freed with the last reference to it.

    Freeing waits for the GPU. But memory that is used only in the order of one `stream` is taken and freed in it.
    """

    def __init__(self, device: Device, nbytes: int, stream: int | None = None) -> None:
        self.device = device
        self.nbytes = nbytes
        self.address = 0
        if not nbytes:
            return
        doing, pool = f"allocating {nbytes:,} bytes", None if stream is None else _pool(device)
        context = device.partition().context if pool is not None and stream in DEFAULT_STREAMS else device.context
        with device.entered(context) as cu:
            made = cu.cuMemAlloc(nbytes) if pool is None else cu.cuMemAllocFromPoolAsync(nbytes, pool, stream)
            self.address = int(checked(made, doing))
        weakref.finalize(self, _free, cu, context, self.address, None if pool is None else stream).atexit = False


@contextmanager
def _beside_captures(cu: ModuleType) -> Iterator[None]:
    """A graph may be being captured. Managing memory spoils it, unless the thread says that it is no part of it."""
    _, mode = cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)


@cache
def _pool(device: Device) -> object:
    """None on a GPU that has no pools."""
    with device.primary() as cu, _beside_captures(cu):
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = device.ordinal
        status, pool = cu.cuMemPoolCreate(properties)
        if not status:
            threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(_KEPT_IN_POOL))
        return None if status else pool


def _free(cu: ModuleType, context: int, address: int, stream: int | None) -> None:
    # Statuses are ignored: a finalizer has no caller to tell, and a faulted context refuses everything.
    if not driver.is_usable() or cu.cuCtxPushCurrent(context)[0]:
        return
    with _beside_captures(cu):  # the garbage collector may run at any time
        if stream is None:
            cu.cuMemFree(address)
        else:
            cu.cuMemFreeAsync(address, stream)
    cu.cuCtxPopCurrent()


def upload(device: Device, address: int, source: np.ndarray) -> None:
    """Copies a dense host array. When this returns, every stream sees the data."""
    if source.nbytes:
        with device.current() as cu:
            checked(cu.cuMemcpyHtoD(address, source.ctypes.data, source.nbytes), "copying to the GPU")
            # From pageable memory the copy may return before the transfer ends ("API synchronization behavior").
            checked(cu.cuStreamSynchronize(0), "copying to the GPU")


def download(device: Device, address: int, nbytes: int, stream: int = 0) -> np.ndarray:
    """The bytes at an address, once the work queued on `stream` has ended."""
    result = np.empty(nbytes, np.uint8)
    if nbytes:
        with device.current() as cu:
            checked(cu.cuMemcpyDtoHAsync(result.ctypes.data, address, nbytes, stream), "copying from the GPU")
            checked(cu.cuStreamSynchronize(stream), "copying from the GPU")
    return result


def copy(device: Device, destination: int, source: int, nbytes: int, stream: int) -> None:
    if nbytes:
        with device.current() as cu:
            checked(cu.cuMemcpyDtoDAsync(destination, source, nbytes, stream), "copying on the GPU")


def zero(device: Device, address: int, nbytes: int, stream: int) -> None:
    if nbytes:
        with device.current() as cu:
            checked(cu.cuMemsetD8Async(address, 0, nbytes, stream), "clearing GPU memory")
