"""Device memory and copies."""

import weakref
from types import ModuleType

import numpy as np

from tmajit.backends.cuda import driver
from tmajit.backends.cuda.driver import Device, checked


class Allocation:
    """Device memory, aligned to 256 bytes and freed with the last reference to it."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self.device = device
        self.nbytes = nbytes
        self.address = 0
        if nbytes:
            with device.primary() as cu:
                self.address = int(checked(cu.cuMemAlloc(nbytes), f"allocating {nbytes:,} bytes"))
            weakref.finalize(self, _free, cu, device, self.address).atexit = False


def _free(cu: ModuleType, device: Device, address: int) -> None:
    if not driver.is_usable():
        return
    # Statuses are ignored: a finalizer has no caller to tell, and a faulted context refuses everything.
    if not cu.cuCtxPushCurrent(device.context)[0]:
        cu.cuMemFree(address)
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
