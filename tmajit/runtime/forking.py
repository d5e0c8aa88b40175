"""Lets a process fork while its other threads use tmajit. The child has only the thread that forked."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# A fork waits for whoever holds this. It is for work that a child could not take up from halfway: an import, or
# LLVM with its locks. None of the user's code runs under it, as that may wait for a fork.
NO_FORK = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=NO_FORK.acquire, after_in_parent=NO_FORK.release, after_in_child=NO_FORK.release)


class ProcessLock:
    """A reentrant lock that a child finds free, whichever thread held it. Use it as `with lock.here():`."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def here(self) -> "threading.RLock":
        return self._by_process.setdefault(os.getpid(), threading.RLock())


_PAUSES_LOCK = ProcessLock()
_pauses: dict[object, bool] = {}  # each with whether the collector ran before the first of them


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that keeps most of what it makes. A collection would free little, and scan all of PyTorch's objects."""
    pause = object()
    with _PAUSES_LOCK.here():
        _pauses[pause] = next(iter(_pauses.values()), gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        _end_pause(pause)


def collect_during_pause() -> None:
    """Does now, in a thread that has time for it, what the collector would do as the pause ends."""
    with _PAUSES_LOCK.here():
        is_due = any(_pauses.values())
    if is_due:
        gc.collect(0)


def _end_pause(pause: object) -> None:
    with _PAUSES_LOCK.here():
        if len(_pauses) == 1 and _pauses.get(pause):
            gc.enable()
        _pauses.pop(pause, None)


def _end_pauses() -> None:
    for pause in list(_pauses):
        _end_pause(pause)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_pauses)
