"""`tj.save_bundle`."""

import dataclasses
import os
import re
from collections.abc import Iterable
from enum import Enum
from pathlib import Path

import numpy as np

from tmajit.backends.cuda import toolkit
from tmajit.ir.dtypes import DType
from tmajit.ir.errors import ArgumentError
from tmajit.ir.program import Program
from tmajit.language.core.argument_classes import TensorClass
from tmajit.runtime.built import Built
from tmajit.runtime.bundles import c_launcher, folders, manifest
from tmajit.runtime.bundles.c_templates import MAX_RANK
from tmajit.runtime.bundles.manifest import Build, Manifest

_C_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_FOLDER_IN_PTX = re.compile(r'^(\s*\.file\s+\d+\s+")[^"]*/', re.MULTILINE)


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
    folders.write(Path(folder), manifest.to_files(contents, sources))


def _check(built: Built, first: Built) -> None:
    def interface(each: Built) -> object:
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
    program = _without_folders(built)
    cubin = toolkit.assemble(program.ptx, built.target).cubin if toolkit.find("ptxas") else None
    constants = {name: _described(value) for name, value in built._constants.items()}
    return Build(program, built._classes, built._traced.statics, built._traced.written, constants, cubin)


def _without_folders(built: Built) -> Program:
    """A bundle is shipped, so it names source files but not where its builder keeps them."""
    paths = sorted({op.loc.file for op in built._traced.kernel.walk() if op.loc}, key=len, reverse=True)

    def shortened(text: str) -> str:
        for path in paths:
            text = text.replace(path, os.path.basename(path))
        return text

    program = built.program
    steps = tuple(
        step._replace(attrs=step.attrs | {"message": shortened(step.attrs["message"])})
        if step.op == "require"
        else step
        for step in program.steps
    )
    ptx = _FOLDER_IN_PTX.sub(r"\1", program.ptx)
    return dataclasses.replace(program, ptx=ptx, steps=steps, explanation=shortened(program.explanation), warnings=())


def _described(constant: object) -> str:
    """Not any `repr`, which may hold a path or an address."""
    if isinstance(constant, tuple):
        return f"({', '.join(map(_described, constant))}{',' * (len(constant) == 1)})"
    if isinstance(constant, int | float | str | DType | np.dtype | np.generic | Enum | None):
        return repr(constant)
    return getattr(constant, "__name__", type(constant).__name__)
