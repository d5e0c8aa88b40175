"""Tells the user's code from tmajit's own and from that of the libraries."""

import enum
import functools
import os
import sys
from collections.abc import Mapping


class Origin(enum.Enum):
    USER = enum.auto()  # also `tmajit.ops`, and any package that is not named here
    OURS = enum.auto()
    LIBRARY = enum.auto()  # its code reads the user's state, as `os.getenv` and `torch.nn.Module` do
    SEALED = enum.auto()  # it computes on its arguments or gives output, and its own state is no part of a kernel


ARRAY_LIBRARIES = ("numpy", "ml_dtypes", "scipy", "torch", "cupy", "cupyx", "jax", "jaxlib")
OUTPUT_LIBRARIES = ("logging", "warnings", "_py_warnings", "traceback", "pdb", "bdb")
IMPORT_SYSTEM = ("importlib._bootstrap", "importlib._bootstrap_external")

_FOLLOWABLE = (Origin.USER, Origin.LIBRARY)
_KERNEL_PACKAGES = ("tmajit.ops", "tmajit.cli")
_SEALED = (*OUTPUT_LIBRARIES, *IMPORT_SYSTEM, "abc", "contextlib", "linecache", "random", "re", "typing")
_STANDARD_FOLDER = os.path.dirname(os.__file__)


def is_within(module: object, packages: tuple[str, ...]) -> bool:
    return f"{module}.".startswith(tuple(f"{package}." for package in packages))


def is_the_users(value: object) -> bool:
    """Whether it is a function from outside the library of ops, whose own code never changes."""
    is_function = callable(value) and not isinstance(value, type)
    return is_function and not is_within(getattr(value, "__module__", None), ("tmajit.ops",))


@functools.lru_cache(maxsize=4096)
def _origin(name: object, file: object) -> Origin:
    module = str(name)
    if is_within(module, ("tmajit",)):
        return Origin.USER if is_within(module, _KERNEL_PACKAGES) else Origin.OURS
    if is_within(module, ("torch",)) and module != "torch._tensor":
        return Origin.LIBRARY
    if is_within(module, (*ARRAY_LIBRARIES, "_pytest")) or module.startswith("namedtuple_"):
        return Origin.SEALED
    # The user's file may be named like a standard module.
    is_in_standard_folder = not file or str(file).startswith(_STANDARD_FOLDER)
    if module.partition(".")[0] in sys.stdlib_module_names and is_in_standard_folder:
        return Origin.SEALED if is_within(module, _SEALED) else Origin.LIBRARY
    return Origin.USER


def origin_of(variables: Mapping[str, object]) -> Origin:
    """Of the code that has these globals."""
    return _origin(variables.get("__name__"), variables.get("__file__"))


def is_traced(variables: Mapping[str, object]) -> bool:
    """Whether run-time control flow carries the variables of code that has these globals."""
    return origin_of(variables) is Origin.USER or variables.get("__name__") == "tmajit.tracing.folds"


def is_followable(variables: Mapping[str, object]) -> bool:
    """Whether the instructions of code that has these globals can tell what a kernel depends on."""
    return _origin(variables.get("__name__"), variables.get("__file__")) in _FOLLOWABLE


def origin_of_class(class_: type) -> Origin:
    module = sys.modules.get(class_.__module__)
    return origin_of(getattr(module, "__dict__", {"__name__": class_.__module__}))
