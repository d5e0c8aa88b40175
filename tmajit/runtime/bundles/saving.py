"""`tj.save_bundle`."""

import dataclasses
import os
import re
from collections.abc import Iterable, Sequence
from enum import Enum
from pathlib import Path
from typing import TypeVar

import numpy as np

from tmajit.backends.cuda import toolkit
from tmajit.ir.dtypes import DType
from tmajit.ir.errors import ArgumentError
from tmajit.ir.host_program import HostProgram, View
from tmajit.ir.program import Program
from tmajit.language.core.argument_classes import TensorClass
from tmajit.runtime.built import Built
from tmajit.runtime.bundles import c_launcher, folders, manifest
from tmajit.runtime.bundles.c_templates import MAX_RANK
from tmajit.runtime.bundles.manifest import Build, Manifest

_HasSteps = TypeVar("_HasSteps", Program, HostProgram)
_FOLDER_IN_MESSAGE = re.compile(r"\((?:[A-Za-z]:)?[/\\][^(]*[/\\](?=[^/\\]+:\d+\)$)")
_C_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_FOLDER_IN_PTX = re.compile(r'^(\s*\.file\s+\d+\s+")[^"]*/', re.MULTILINE)


def save_bundle(folder: str | os.PathLike[str], builds: Built | Iterable[Built], *, name: str | None = None) -> None:
    """Writes results of one kernel's `compile` as a bundle. At a call, the first that accepts the arguments runs.

    `name` prefixes the C functions and names the files; it defaults to the kernel's name.
    """
    listed = list(builds) if isinstance(builds, Iterable) else [builds]
    if not listed or not all(isinstance(built, Built) for built in listed):
        raise ArgumentError("a bundle holds one or more results of compile()", fix="pass [kernel.compile(...), ...]")
    name = listed[0]._name.rpartition(".")[2] if name is None else name
    if not isinstance(name, str) or not _C_NAME.fullmatch(name):
        raise ArgumentError(f"{name!r} cannot name C functions", fix="give the bundle a name of ASCII letters and _")
    for built in listed:
        _check(built, listed[0])
    contents = Manifest(name, listed[0]._names, tuple(map(_build, listed)))
    sources = {f"{name}.h": c_launcher.header(contents).encode(), f"{name}.c": c_launcher.source(contents).encode()}
    folders.write(Path(folder), manifest.to_files(contents, sources))


def _check(built: Built, first: Built) -> None:
    def interface(each: Built) -> object:
        return (
            each._name,
            each._names,
            list(map(c_launcher.parameter_type, each._classes)),
            len(each._traced.host.results),
        )

    if interface(built) != interface(first):
        raise ArgumentError(
            "the builds of a bundle share one C function, so they must be of one kernel, and each parameter must be "
            "an array in all of them, or an int, a float, a bool or None in all, with as many results",
            fix="save them as separate bundles",
        )
    if any(each.log for each in built._traced.kernels):
        raise ArgumentError(
            f"{built._name} has a print or a run-time assert, which a bundle cannot report",
            fix="remove it; tj.require checks sizes and int arguments at launch",
        )
    host = built._traced.host
    ranks = [each.rank for each in built._classes if isinstance(each, TensorClass)]
    ranks += [
        len(each.sizes) for each in (*host.results, *(view for _, view in host.allocations)) if isinstance(each, View)
    ]
    if max(ranks, default=0) > MAX_RANK:
        raise ArgumentError(f"a bundle's arrays have at most {MAX_RANK} axes", fix="merge some axes")


def _build(built: Built) -> Build:
    traced = built._traced
    kernels = (traced.kernel, *(each.kernel for each in traced.kernels))
    paths = sorted({op.loc.file for kernel in kernels for op in kernel.walk() if op.loc}, key=len, reverse=True)
    programs = tuple(_without_folders(each.program, paths) for each in built.launches)
    has_ptxas = toolkit.find("ptxas")
    cubins = {index: toolkit.assemble(each.ptx, built.target).cubin for index, each in enumerate(programs) if has_ptxas}
    constants = {name: _described(value) for name, value in built._constants.items()}
    host = _with_short_messages(traced.host, paths)
    return Build(built.target, host, programs, built._classes, traced.statics, traced.written, constants, cubins)


def _shortened(text: str, paths: Sequence[str]) -> str:
    for path in paths:
        text = text.replace(path, os.path.basename(path))
    return text


def _with_short_messages(program: _HasSteps, paths: Sequence[str]) -> _HasSteps:
    def short(message: str) -> str:
        return _FOLDER_IN_MESSAGE.sub("(", _shortened(message, paths))  # a callee's file may have no op of its own

    steps = tuple(
        step._replace(attrs=step.attrs | {"message": short(step.attrs["message"])}) if step.op == "require" else step
        for step in program.steps
    )
    return dataclasses.replace(program, steps=steps)


def _without_folders(program: Program, paths: Sequence[str]) -> Program:
    """A bundle is shipped, so it names source files but not where its builder keeps them."""
    ptx, explanation = _FOLDER_IN_PTX.sub(r"\1", program.ptx), _shortened(program.explanation, paths)
    return dataclasses.replace(_with_short_messages(program, paths), ptx=ptx, explanation=explanation, warnings=())


def _described(constant: object) -> str:
    """Not any `repr`, which may hold a path or an address."""
    if isinstance(constant, tuple):
        return f"({', '.join(map(_described, constant))}{',' * (len(constant) == 1)})"
    if isinstance(constant, int | float | str | DType | np.dtype | np.generic | Enum | None):
        return repr(constant)
    return getattr(constant, "__name__", type(constant).__name__)
