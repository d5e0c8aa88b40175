"""`tmajit cache`: lists, prunes and clears the cache."""

import argparse
import time
from collections.abc import Sequence

import tmajit as tj
from tmajit.runtime.cache import disk_cache

_SECONDS_PER_DAY = 86400


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("cache", help="list, prune or clear compiled kernels and tuning results")
    parser.add_argument("action", nargs="?", default="list", choices=("list", "prune", "clear"))
    parser.add_argument("--max-size", metavar="SIZE", help="prune to this size, such as 200M (default: the limit)")
    parser.add_argument("--older-than", type=float, metavar="DAYS", help="prune what has not been used for so long")
    parser.set_defaults(run=_cache)


def size_text(size: float) -> str:
    for unit in ("KiB", "MiB", "GiB"):
        size /= 1024
        if size < 1024 or unit == "GiB":
            break
    return f"{size:.1f} {unit}"


def totals(entries: Sequence[disk_cache.Entry]) -> str:
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {size_text(sum(e.size for e in entries))}"


def _cache(options: argparse.Namespace) -> int:
    if options.action != "prune" and (options.max_size is not None or options.older_than is not None):
        raise tj.ArgumentError("--max-size and --older-than belong to prune", fix="run `tmajit cache prune` with them")
    if options.older_than is not None and not options.older_than >= 0:
        raise tj.ArgumentError(f"--older-than is a number of days, got {options.older_than}", fix="give 0 or more")
    if options.action == "list":
        for entry in disk_cache.entries():
            used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
            print(f"{used}  {size_text(entry.size):>10}  {entry.kind:<8} {entry.title()}")
    elif options.action == "prune":
        size = disk_cache.limit() if options.max_size is None else disk_cache.parse_size(options.max_size)
        age = None if options.older_than is None else options.older_than * _SECONDS_PER_DAY
        print(f"Removed {totals(disk_cache.prune(size, age))}.")
    else:
        print(f"Removed {totals(disk_cache.prune(0))}.")
    left = disk_cache.entries()
    print(f"{disk_cache.folder()}: {totals(left)} (limit {size_text(disk_cache.limit())})")
    if options.action == "clear" and left:
        raise tj.Error("some entries could not be removed", fix="check the folder's permissions")
    return 0
