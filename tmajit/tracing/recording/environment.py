"""What the native functions read that look past their arguments: at settings, at files, or out of the process."""

import builtins
import os
import re
import sys
from types import MethodType
from typing import Any

from tmajit.ir.errors import CompileError
from tmajit.language.core.code_origin import OUTPUT_LIBRARIES, is_within
from tmajit.language.core.context import user_location
from tmajit.tracing.python_objects import (
    ABSENT,
    CACHED_FUNCTION,
    Nature,
    attempt,
    module_of,
    name_of,
    native_base,
    nature_of,
    owner_of,
)
from tmajit.tracing.recording import files
from tmajit.tracing.recording.accesses import Accesses, Keywords, Operand, Returns, known

PASS_IT_IN = "read it outside the kernel, and pass the value as an argument or as a keyword-only constant"

_GETTER = re.compile(r"(^|_)(get(?!frame)|is_|isEnabled|has_)")
_WITHOUT_SETTINGS = ("builtins", "_operator", "_thread", "random", "numpy.random", "tmajit")

_FILE_MODULES = ("io", "_io", "posix", "nt", "numpy", "jax", "cupy")
_OPENERS = {"open", "open_code", "FileIO", "load", "loadtxt", "genfromtxt", "fromfile", "memmap"}
_FOLDER_READERS = {"listdir", "scandir"}
_TAKE_A_PATH = {*_OPENERS, *_FOLDER_READERS, "stat", "lstat", "access", "readlink"}
_PATH_KEYWORDS = ("file", "filename", "fname", "path")
_WRITING_MODE = re.compile(r"[wx][bt+]*|a[bt]?")

_OUTSIDE_MODULES = ("_socket", "_posixsubprocess", "_sqlite3", "sqlite3", "_dbm", "_gdbm")
_OUTSIDE_FUNCTIONS = {
    "builtins": ("input",),
    "posix": ("read", "pread", "system", "fork", "posix_spawn", "posix_spawnp"),
    "_thread": ("start_new_thread", "start_joinable_thread"),
}


def _leaves_the_thread(function: Any) -> bool:
    module = module_of(function)
    base = native_base(function if issubclass(type(function), type) else type(function))
    if base.__name__ == "CFuncPtr" or is_within(base.__module__, _OUTSIDE_MODULES):
        return True
    return is_within(module, _OUTSIDE_MODULES) or name_of(function) in _OUTSIDE_FUNCTIONS.get(module, ())


class Environment:
    def __init__(self, accesses: Accesses) -> None:
        self.refusal: CompileError | None = None  # raised when the trace has ended, where no `except` can hide it
        self._accesses = accesses
        self._reads = accesses.reads

    def call(self, function: object, arguments: list[Operand], keywords: Keywords) -> Operand | None:
        """Its result, unless it consumes its arguments as well."""
        module, name, owner = module_of(function), name_of(function), owner_of(function)
        if type(function.__func__ if type(function) is MethodType else function) is CACHED_FUNCTION:
            return self._accesses.asked(function, arguments, keywords)
        if _leaves_the_thread(function):
            self._refuse(f"tracing calls `{name or type(function).__name__}`, whose result comes from outside")
            return None
        if _GETTER.search(name) and not is_within(module, _WITHOUT_SETTINGS):
            if owner is ABSENT:
                self._reads.add_root(function)
            # A native method may be a queue's `get`, which has an effect.
            if owner is ABSENT or (type(function) is MethodType and nature_of(owner) is not Nature.DATA):
                return self._accesses.asked(function, arguments, keywords)
        if is_within(module, ("torch",)):  # a tensor that it makes may take the default dtype
            self._reads.add_root(default_dtype := sys.modules["torch"].get_default_dtype)
            self._accesses.asked(default_dtype, [], {})
        if is_within(module, (*OUTPUT_LIBRARIES, "_warnings")):
            return Operand(returns=Returns.IS_OUTPUT)
        if owner is ABSENT and name in _TAKE_A_PATH and is_within(module, _FILE_MODULES):
            self._use_path(name, arguments, keywords)
        elif owner is ABSENT and vars(builtins).get(name) is not function:
            for path in filter(None, map(_path, [*arguments, *keywords.values()])):
                if os.path.isfile(path):  # it may be a library's own reader
                    self._watch(files.file_state, path)
        return None

    def _use_path(self, name: str, arguments: list[Operand], keywords: Keywords) -> None:
        named = [keywords[keyword] for keyword in _PATH_KEYWORDS if keyword in keywords]
        target = [*arguments, *named, known(os.curdir)][0]
        modes = [each.value for each in (*arguments[1:], *keywords.values()) if type(each.value) is str]
        if name in _OPENERS and any(map(_WRITING_MODE.fullmatch, modes)):
            self._reads.may_change(files.file_state)
        elif not target.is_known or type(target.value) is int:
            self._refuse(f"`{name}` is given a file whose name cannot be followed", "put the name in a variable first")
        elif path := _path(target):
            if name in _OPENERS and files.is_stream(path):
                self._refuse(f"tracing reads {path!r}, which is a device or a pipe")
            self._watch(files.folder_state if name in _FOLDER_READERS else files.file_state, path)

    def _watch(self, state: object, path: str) -> None:
        files.wait_until_changes_show(path)
        self._reads.add_root(state)
        self._accesses.asked(state, [known(path)], {})

    def _refuse(self, what: str, first: str | None = None) -> None:
        rule = f"{what}, so the kernel could not notice a change"
        fix = f"{first}, or {PASS_IT_IN}" if first else PASS_IT_IN
        self.refusal = self.refusal or CompileError(rule, fix=fix, loc=user_location())


def _path(operand: Operand) -> str | None:
    path = attempt(os.fsdecode, operand.value) if issubclass(type(operand.value), str | bytes | os.PathLike) else None
    return None if path is ABSENT else path
