"""`tj.save_bundle`."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tmajit.backends.cuda import toolkit
from tmajit.ir.errors import ArgumentError
from tmajit.language.signature import TensorClass
from tmajit.runtime.built import Built
from tmajit.runtime.bundles import c_launcher, manifest
from tmajit.runtime.bundles.c_templates import MAX_RANK
from tmajit.runtime.bundles.manifest import Build, BundleError, Manifest

_C_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def save_bundle(folder: str | os.PathLike[str], builds: Built | Iterable[Built], *, name: str | None = None) -> None:
    """Writes results of one kernel's `compile` as a bundle. At a call, the first that accepts the arguments runs.

    `name` prefixes the C functions and names the files; it defaults to the kernel's name.
    """
    listed = list(builds) if isinstance(builds, Iterable) else [builds]
    if not listed or not all(isinstance(built, Built) for built in listed):
        raise ArgumentError("a bundle holds one or more results of compile()", fix="pass [kernel.compile(...), ...]")
    name = listed[0]._name if name is None else name
    if not isinstance(name, str) or not _C_NAME.fullmatch(name):
        raise ArgumentError(f"{name!r} cannot name C functions", fix="give the bundle a name of ASCII letters and _")
    for built in listed:
        _check(built, listed[0])
    contents = Manifest(name, listed[0]._names, tuple(map(_build, listed)))
    sources = {f"{name}.h": c_launcher.header(contents).encode(), f"{name}.c": c_launcher.source(contents).encode()}
    _write(Path(folder), manifest.to_files(contents, sources))


def _check(built: Built, first: Built) -> None:
    def interface(each: Built) -> Any:
        return each._name, each._names, list(map(c_launcher.parameter_type, each._classes))

    if interface(built) != interface(first):
        raise ArgumentError(
            "the builds of a bundle share one C function, so they must be of one kernel, and each parameter must be "
            "an array in all of them, or an int, a float, a bool or None in all",
            fix="save them as separate bundles",
        )
    if built._traced.log is not None:
        raise ArgumentError(
            f"{built._name} has a print or a run-time assert, which a bundle cannot report",
            fix="remove it; tj.require checks sizes and int arguments at launch",
        )
    if any(isinstance(each, TensorClass) and each.rank > MAX_RANK for each in built._classes):
        raise ArgumentError(f"a bundle's arrays have at most {MAX_RANK} axes", fix="merge some axes")


def _build(built: Built) -> Build:
    cubin = toolkit.assemble(built.ptx, built.target).cubin if toolkit.find("ptxas") else None
    constants = {name: getattr(value, "__name__", None) or repr(value) for name, value in built._constants.items()}
    return Build(built.program, built._classes, built._traced.statics, built._traced.written, constants, cubin)


def _write(folder: Path, files: dict[str, bytes]) -> None:
    """Replaces an earlier bundle's files and no others."""
    staged: dict[Path, Path] = {}
    try:
        earlier = _earlier_files(folder, files)
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            temporary = folder / f".{name}.{os.urandom(8).hex()}.tmp"
            staged[temporary] = folder / name
            temporary.write_bytes(data)
        for temporary, path in staged.items():
            os.replace(temporary, path)
        for name in earlier - files.keys():
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        for temporary in staged:
            with suppress(OSError):
                temporary.unlink()
        raise BundleError(
            f"the bundle {folder} cannot be written: {error.strerror}", fix="choose another folder"
        ) from None


def _earlier_files(folder: Path, files: dict[str, bytes]) -> set[str]:
    earlier: set[str] = set()
    with suppress(BundleError):
        earlier = {manifest.FILE_NAME, *manifest.listed_files(folder)}
    for name in files:
        if name not in earlier and os.path.lexists(folder / name):
            raise BundleError(
                f"{folder / name} exists, and is not part of a bundle that can be replaced",
                fix="remove it, or choose another folder",
            )
    return earlier
