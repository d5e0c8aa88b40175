"""Reads `FILE:KERNEL ARGUMENT... NAME=VALUE...` from a command line."""

import argparse
import dataclasses
import importlib
import re
import sys
import traceback
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import tmajit as tj
from tmajit.cli import values
from tmajit.ir.hardware.targets import DEFAULT_TARGET, TARGETS

_ASSIGNMENT = re.compile(r"([^\W\d]\w*)=(.*)", re.DOTALL)


@dataclass
class Request:
    kernel: tj.Kernel
    args: list[values.Value]  # a TensorSpec, or an array from a file, for each tensor
    options: dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", metavar="FILE:KERNEL", help="a Python file or module, and a kernel in it")
    parser.add_argument(
        "arguments", nargs="*", metavar="ARGUMENT", help=f"{values.ARGUMENT_FORMS}; or NAME=VALUE for a constant"
    )
    parser.add_argument(
        "--schedule", action="append", default=[], metavar="FIELD=VALUE", help="a field of tj.Schedule; repeatable"
    )


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help=f"{', '.join(TARGETS)} (default: $TMAJIT_TARGET, or {DEFAULT_TARGET})")


def add_sms(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sms", type=int, help="of the GPU that tiles are chosen for (default: the target's usual one)"
    )


def machine(options: argparse.Namespace) -> AbstractContextManager[object]:
    """Within it, compiling goes by `--sms`."""
    return nullcontext() if options.sms is None else tj.simulate(sms=options.sms)


def read(options: argparse.Namespace) -> Request:
    return read_each(options, [options.arguments])[0]


def read_each(options: argparse.Namespace, lists: Iterable[Sequence[str]]) -> list[Request]:
    """Requests of one kernel, each with its own words for arguments."""
    module, kernel = _load_kernel(options.kernel)
    return [_request(module, kernel, words, options.schedule) for words in lists]


def _request(module: ModuleType, kernel: tj.Kernel, words: Sequence[str], schedule: list[str]) -> Request:
    parameters = kernel._parameters
    args: list[values.Value] = []
    keywords: dict[str, Any] = {}
    for word in words:
        assignment = _ASSIGNMENT.fullmatch(word)
        if assignment is None:
            args.append(values.argument(word.strip()))
            continue
        name, text = assignment.groups()
        if name in ("target", "schedule"):
            raise tj.ArgumentError(f"{name} is not a constant", fix=f"use --{name}")
        if name in keywords:
            raise tj.ArgumentError(f"{name} is given twice", fix="give it once")
        if name in parameters.constants:
            keywords[name] = values.constant(name, text, parameters, module)
        elif name in parameters.names:
            keywords[name] = values.argument(text)
        else:
            raise parameters.mismatch(f"got an unexpected keyword argument {name!r}")
    if schedule:
        keywords["schedule"] = _schedule(schedule)
    bound, keywords = parameters.bind(tuple(args), keywords)
    return Request(kernel, list(bound), keywords)


def _load_kernel(reference: str) -> tuple[ModuleType, tj.Kernel]:
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise tj.ArgumentError(f"expected FILE:KERNEL, got {reference!r}", fix="write it like kernels.py:matmul")
    module = _load_module(source)
    found = {
        key: vars(value).get("kernel") if isinstance(value, FunctionType) else value
        for key, value in vars(module).items()
    }
    kernels = {key: value for key, value in found.items() if isinstance(value, tj.Kernel)}  # an op's is its `kernel`
    if name not in kernels:
        fix = f"choose one of {', '.join(kernels)}" if kernels else "put @tj.kernel on a function in it"
        raise tj.ArgumentError(f"{source} has no kernel named {name!r}", fix=fix)
    return module, kernels[name]


def _load_module(source: str) -> ModuleType:
    path = Path(source)
    is_module_name = not source.endswith(".py") and all(part.isidentifier() for part in source.split("."))
    if not path.is_file() and not is_module_name:
        raise tj.ArgumentError(f"there is no file {source}", fix="give a Python file or an importable module")
    try:
        if not path.is_file():
            return importlib.import_module(source)
        path = path.absolute()
        sys.path.insert(0, str(path.parent))  # as when it runs as a script
        module = ModuleType(path.stem if path.stem not in sys.modules else f"{path.stem}_kernels")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
        return module
    except tj.Error:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f" at line {frames[-1].lineno}" if frames else ""
        raise tj.ArgumentError(
            f"loading {source} failed{place}: {type(error).__name__}: {error}", fix="make it importable"
        ) from None


def _schedule(words: list[str]) -> tj.Schedule:
    known = [field.name for field in dataclasses.fields(tj.Schedule)]
    fields: dict[str, Any] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if name not in known or not equals:
            raise tj.ArgumentError(
                f"--schedule takes FIELD=VALUE, got {word!r}", fix=f"use one of the fields {', '.join(known)}"
            )
        try:
            fields[name] = values.literal(text)
        except ValueError:
            fields[name] = text
    return tj.Schedule(**fields)
