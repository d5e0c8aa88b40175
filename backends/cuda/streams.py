"""Streams, named by their integer handles, and events."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tmajit.backends.cuda.driver import Device, checked

_EVENT_DEFAULT = 0
_EVENT_DISABLE_TIMING = 2


def synchronize(device: Device, stream: int) -> None:
    with device.current() as cu:
        checked(cu.cuStreamSynchronize(stream), "waiting for a stream")


def is_capturing(device: Device, stream: int) -> bool:
    """Whether the stream is recording a CUDA graph."""
    with device.current() as cu:
        status = checked(cu.cuStreamIsCapturing(stream), "asking whether a stream is being captured")
        return status != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE


@contextmanager
def _event(cu: Any, flags: int) -> Iterator[Any]:
    event = checked(cu.cuEventCreate(flags), "creating an event")
    try:
        yield event
    finally:
        cu.cuEventDestroy(event)  # the driver keeps it until it has completed


def order(device: Device, *, first: int, then: int) -> None:
    """Makes later work on stream `then` wait for the work now queued on stream `first`."""
    with device.current() as cu, _event(cu, _EVENT_DISABLE_TIMING) as event:
        checked(cu.cuEventRecord(event, first), "ordering two streams")
        checked(cu.cuStreamWaitEvent(then, event, 0), "ordering two streams")


def elapsed_seconds(device: Device, stream: int, work: Callable[[], object]) -> float:
    """The GPU time of what `work` queues on a stream."""
    with device.current() as cu, _event(cu, _EVENT_DEFAULT) as start, _event(cu, _EVENT_DEFAULT) as end:
        checked(cu.cuEventRecord(start, stream), "timing a kernel")
        work()
        checked(cu.cuEventRecord(end, stream), "timing a kernel")
        checked(cu.cuEventSynchronize(end), "timing a kernel")
        return checked(cu.cuEventElapsedTime(start, end), "timing a kernel") / 1e3
