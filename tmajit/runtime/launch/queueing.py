"""Where the launches of a call are queued, as its arrays' libraries decide it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tmajit.runtime.arrays import Argument, StreamSource, fixed_stream
from tmajit.runtime.arrays.frames import Place, frame_of


class Queueing(NamedTuple):
    device: int | None  # None unless all the arrays are on one GPU
    stream: StreamSource  # the first library's, on which the kernels run
    other_streams: tuple[StreamSource, ...]
    needs_wait: bool
    tells_of_writes: bool  # whether a library may need to hear of them


@lru_cache(maxsize=256)
def queueing_of(places: tuple[Place, ...]) -> Queueing:
    devices = {each.device for each in places}
    first, *others = list({each.stream: None for each in places if each.stream}) or [fixed_stream(0)]
    return Queueing(
        devices.pop() if len(devices) == 1 else None,
        first,
        tuple(others),
        any(each.needs_wait for each in places),
        any(each.framework and each.framework.watches_writes for each in places),
    )


def stream_source(arguments: Sequence[Argument]) -> StreamSource:
    return queueing_of(frame_of(arguments)[2]).stream
