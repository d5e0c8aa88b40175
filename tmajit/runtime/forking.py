"""Lets a process fork while its other threads use tmajit. The child has only the thread that forked."""

import os
import threading

# A fork waits for whoever holds this. It is for work that a child could not take up from halfway: an import, LLVM
# with its locks, a pause of the garbage collector. None of the user's code runs under it, as that may wait for a fork.
NO_FORK = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=NO_FORK.acquire, after_in_parent=NO_FORK.release, after_in_child=NO_FORK.release)


class ProcessLock:
    """A reentrant lock that a child finds free, whichever thread held it. Use it as `with lock.here():`."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def here(self) -> "threading.RLock":
        return self._by_process.setdefault(os.getpid(), threading.RLock())
