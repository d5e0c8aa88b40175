"""Where a call leaves the runtime, because a framework is recording or tracing it."""

import importlib
from collections.abc import Mapping, Sequence
from functools import cache
from types import ModuleType
from typing import Any

from tmajit.runtime.arrays.frameworks import outside_the_graph
from tmajit.runtime.forking import NO_FORK


@cache
def integration(name: str) -> ModuleType:
    """It is found by its name, since it stands on the runtime and imports its framework."""
    with NO_FORK:
        return importlib.import_module(f"tmajit.integrations.{name}")


def call_being_compiled(kernel: Any, args: Sequence[object], options: Mapping[str, object]) -> Any:
    """Dynamo traces this, and can follow only an import statement."""
    from tmajit.integrations.pytorch.dynamo import call_in_graph

    result = call_in_graph(kernel, args, options)
    return outside_the_graph(type(kernel).__call__)(kernel, *args, **options) if result is NotImplemented else result
