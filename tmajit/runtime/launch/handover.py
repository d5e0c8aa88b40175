"""Where a call leaves the runtime, because a framework is recording or tracing it."""

import importlib
from functools import cache
from types import ModuleType

from tmajit.runtime.forking import NO_FORK


@cache
def integration(name: str) -> ModuleType:
    """It is found by its name, since it stands on the runtime and imports its framework."""
    with NO_FORK:
        return importlib.import_module(f"tmajit.integrations.{name}")
