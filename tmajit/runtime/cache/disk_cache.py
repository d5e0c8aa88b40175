"""The cache folder. It is never fatal: what cannot be read is a miss, and what cannot be written is one warning.

An entry is one file: a line of JSON with a checksum and a title, then the JSON content. It appears by atomic rename.
"""

import hashlib
import itertools
import json
import os
import re
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tmajit.ir.errors import ArgumentError

DEFAULT_LIMIT = 2**30  # bytes
_ABANDONED_AFTER = 3600  # seconds; a temporary file this old belongs to a writer that was killed
_FILE_NAME = re.compile(r"(program|launcher|tuning)-[0-9a-f]{64}\.json(\.[0-9a-f]{16}\.tmp)?")
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}
_MEASURE_EVERY = 16  # the folder is measured each time that this fraction of the limit has been written
_QUICK_TO_MEASURE = 1000  # files

_warned: set[tuple[Path, str]] = set()
_room: dict[tuple[int, Path, int], int] = {}  # bytes to write before the next measuring, by process, folder and limit


class Entry(NamedTuple):
    path: Path
    size: int
    used: float  # when it was last read or written

    @property
    def kind(self) -> str:
        return self.path.name.partition("-")[0]

    @property
    def is_temporary(self) -> bool:
        return self.path.name.endswith(".tmp")

    def title(self) -> str:
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError), self.path.open("rb") as file:
            return "".join(filter(str.isprintable, json.loads(file.readline())["title"]))
        return "(damaged)"


def folder() -> Path:
    chosen = os.environ.get("TMAJIT_CACHE_DIR")
    if chosen:
        return Path(os.path.expanduser(chosen))
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual), "tmajit")


def parse_size(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([KMG]?)(?:I?B)?", text.strip().upper())
    if found is None:
        raise ArgumentError(f"{text!r} is not a size", fix="write it like 500M or 2G")
    return int(float(found[1]) * _UNITS[found[2]])


def limit() -> int:
    try:
        return parse_size(os.environ.get("TMAJIT_CACHE_SIZE") or str(DEFAULT_LIMIT))
    except ArgumentError as error:
        _warn_once(folder(), "size", f"TMAJIT_CACHE_SIZE is ignored: {error.rule}; {error.fix}")
        return DEFAULT_LIMIT


def _warn_once(root: Path, topic: str, message: str) -> None:
    if (root, topic) not in _warned:
        _warned.add((root, topic))
        warnings.warn(f"tmajit: {message}", RuntimeWarning, stacklevel=2)


def _is_own(status: os.stat_result) -> bool:
    return not hasattr(os, "geteuid") or status.st_uid == os.geteuid()


def _is_private(status: os.stat_result) -> bool:
    """Entries hold code for the GPU and for the host, so only those that nobody else could have written are read."""
    return not hasattr(os, "geteuid") or (_is_own(status) and not status.st_mode & 0o022)


def _checksum(name: str, content: bytes) -> str:
    return hashlib.sha256(name.encode() + content).hexdigest()


def load(kind: str, key: str) -> Any:
    """The stored content, or None."""
    path = folder() / f"{kind}-{key}.json"
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                advice = "set TMAJIT_CACHE_DIR to a folder of your own"
                _warn_once(path.parent, "private", f"{path} is ignored, since another user can write it; {advice}")
                return None
            header, content = json.loads(file.readline()), file.read()
        if header["sha256"] != _checksum(path.name, content):
            return None
        with suppress(OSError):
            os.utime(path)
        return json.loads(content)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def store(kind: str, key: str, title: str, value: object) -> None:
    root = folder()
    name = f"{kind}-{key}.json"
    content = json.dumps(value).encode()
    data = json.dumps({"sha256": _checksum(name, content), "title": title}).encode() + b"\n" + content
    temporary = root / f"{name}.{os.urandom(8).hex()}.tmp"
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(temporary, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(data)
        os.replace(temporary, root / name)
    except OSError as error:
        _remove(temporary)
        _warn_once(
            root,
            "write",
            f"the cache folder {root} cannot be written ({error.strerror}), so new processes will compile again; "
            "set TMAJIT_CACHE_DIR to a writable folder",
        )
        return
    _keep_within_limit(root, len(data))


def _keep_within_limit(root: Path, written: int) -> None:
    """Measuring a full cache takes seconds, so it is done rarely, and then frees room for what comes meanwhile."""
    bound = limit()
    interval, key = bound // _MEASURE_EVERY, (os.getpid(), root, bound)
    if key not in _room:
        # Starting at a random point, many short processes measure as often in all as one long one does.
        _room[key] = 0 if _has_few_files(root) else int.from_bytes(os.urandom(8)) % (interval + 1)
    _room[key] -= written
    if _room[key] < 0:
        prune(bound - 2 * interval)
        _room[key] = interval


def _has_few_files(root: Path) -> bool:
    with suppress(OSError), os.scandir(root) as listing:
        return not any(itertools.islice(listing, _QUICK_TO_MEASURE, None))
    return True


def _files() -> list[Entry]:
    """Only files that the cache named, as the folder may hold others. The most recently used come first."""
    found = []
    with suppress(OSError), os.scandir(folder()) as listing:
        for file in listing:
            if _FILE_NAME.fullmatch(file.name):
                with suppress(OSError):
                    status = file.stat(follow_symlinks=False)
                    if _is_own(status):
                        found.append(Entry(Path(file.path), status.st_size, status.st_mtime))
    return sorted(found, key=lambda entry: (-entry.used, entry.path.name))


def entries() -> list[Entry]:
    """The most recently used first."""
    return [file for file in _files() if not file.is_temporary]


def _remove(path: Path) -> bool:
    with suppress(OSError):
        path.unlink()
        return True
    return False


def prune(max_bytes: int, max_age: float | None = None) -> list[Entry]:
    """Removes the least recently used entries beyond a size, and those unused for `max_age` seconds."""
    now = time.time()
    removed, total = [], 0
    for entry in _files():
        if entry.is_temporary:
            if max_bytes == 0 or now - entry.used > _ABANDONED_AFTER:
                _remove(entry.path)
            continue
        total += entry.size
        is_unwanted = total > max_bytes or max_bytes == 0 or (max_age is not None and now - entry.used > max_age)
        if is_unwanted and _remove(entry.path):
            removed.append(entry)
    return removed
