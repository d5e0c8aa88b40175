"""How a file that tracing reads is watched."""

import os
import stat
import time
from pathlib import Path

# Two changes within one tick of the file system's clock get the same time stamp.
_TICK_SECONDS = 0.02
_COARSE_TICK_SECONDS = 2.0


def file_state(path: str) -> tuple[object, ...]:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        return (status.st_mode,)
    if getattr(status, "st_blocks", None) == 0:  # the files of /proc and /sys change with no sign of it
        return (Path(path).read_bytes(),)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def folder_state(path: str) -> tuple[object, ...]:
    return tuple(os.listdir(path))


def is_stream(path: str) -> bool:
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def wait_until_changes_show(path: str) -> None:
    if os.path.isfile(path):
        status = os.stat(path)
        changed = max(status.st_mtime, status.st_ctime)
        tick = _COARSE_TICK_SECONDS if changed.is_integer() else _TICK_SECONDS
        time.sleep(min(max(changed + tick - time.time(), 0), tick))
