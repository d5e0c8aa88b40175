"""Reads `FILE:KERNEL ARGUMENT... NAME=VALUE...` from a command line."""

import argparse
import ast
import dataclasses
import importlib
import importlib.util
import re
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import tmajit as tj
from tmajit.ir import dtypes as dt
from tmajit.ir.hardware.targets import DEFAULT_TARGET, TARGETS

_TENSOR = re.compile(r"(?P<dtype>\w+)\[(?P<shape>[\d,]*)\](?::(?P<strides>[-\d,]+))?(?:\+(?P<offset>\d+))?(?P<t>\.T)?")
_ASSIGNMENT = re.compile(r"([^\W\d]\w*)=(.*)", re.DOTALL)
_ARGUMENT_FORMS = "'bf16[4096,4096]', 'f32[64,32].T', a .npy file, a number, True, False or None"


@dataclass
class Request:
    kernel: tj.Kernel
    args: list[Any]  # a TensorSpec, or an array from a file, for each tensor
    options: dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", metavar="FILE:KERNEL", help="a Python file or module, and a kernel in it")
    parser.add_argument(
        "arguments", nargs="*", metavar="ARGUMENT", help=f"{_ARGUMENT_FORMS}; or NAME=VALUE for a constant"
    )
    parser.add_argument(
        "--schedule", action="append", default=[], metavar="FIELD=VALUE", help="a field of tj.Schedule; repeatable"
    )


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", default=DEFAULT_TARGET, help=f"{', '.join(TARGETS)} (default: %(default)s)")


def read(options: argparse.Namespace) -> Request:
    module, kernel = _load_kernel(options.kernel)
    args: list[Any] = []
    keywords: dict[str, Any] = {}
    for word in options.arguments:
        assignment = _ASSIGNMENT.fullmatch(word)
        if assignment is None:
            args.append(_argument(word))
            continue
        name, text = assignment.groups()
        if name in ("target", "schedule"):
            raise tj.ArgumentError(f"{name} is not a constant", fix=f"use --{name}")
        if name in keywords:
            raise tj.ArgumentError(f"{name} is given twice", fix="give it once")
        keywords[name] = _argument(text) if name in kernel._parameters.names else _constant(text, module)
    if options.schedule:
        keywords["schedule"] = _schedule(options.schedule)
    bound, keywords = kernel._parameters.bind(tuple(args), keywords)
    return Request(kernel, list(bound), keywords)


def _load_kernel(reference: str) -> tuple[ModuleType, tj.Kernel]:
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise tj.ArgumentError(f"expected FILE:KERNEL, got {reference!r}", fix="write it like kernels.py:matmul")
    module = _load_module(source)
    kernels = {key: value for key, value in vars(module).items() if isinstance(value, tj.Kernel)}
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


def _literal(text: str) -> Any:
    """Raises ValueError if the text is not a Python literal."""
    if text.lstrip("+-") in ("inf", "nan"):
        return float(text)
    try:
        return ast.literal_eval(text)
    except (SyntaxError, TypeError, MemoryError, RecursionError):
        raise ValueError(text) from None


def _argument(word: str) -> Any:
    if word.endswith(".npy"):
        try:
            return np.load(word, allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise tj.ArgumentError(f"{word} cannot be read: {error}", fix="write it with numpy.save") from None
    tensor = _TENSOR.fullmatch(word.replace(" ", ""))
    try:
        if tensor is not None:
            strides = _numbers(tensor["strides"]) if tensor["strides"] else None
            spec = tj.TensorSpec(_numbers(tensor["shape"]), tensor["dtype"], strides, int(tensor["offset"] or 0))
            return spec.T if tensor["t"] else spec
        value = _literal(word)
        if isinstance(value, int | float | None):
            return value
    except ValueError:
        pass
    raise tj.ArgumentError(f"{word!r} is not an argument", fix=f"write it like {_ARGUMENT_FORMS}")


def _numbers(text: str) -> list[int]:
    return [int(number) for number in text.removesuffix(",").split(",")] if text else []


def _constant(text: str, module: ModuleType) -> Any:
    """A literal, a dtype, a name from the kernel's file or from tmajit (as `tj.exp`), or else the text itself."""
    try:
        return _literal(text)
    except ValueError:
        if text.startswith("tj.") and text[3:] in tj.__all__:
            return getattr(tj, text[3:])
        return dt.BY_NAME.get(text) or vars(module).get(text, text)


def _schedule(words: list[str]) -> tj.Schedule:
    known = [field.name for field in dataclasses.fields(tj.Schedule)]
    fields = {}
    for word in words:
        name, equals, text = word.partition("=")
        if name not in known or not equals:
            raise tj.ArgumentError(
                f"--schedule takes FIELD=VALUE, got {word!r}", fix=f"use one of the fields {', '.join(known)}"
            )
        try:
            fields[name] = _literal(text)
        except ValueError:
            fields[name] = text
    return tj.Schedule(**fields)
