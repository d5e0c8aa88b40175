"""How a Python function becomes IR."""

from tmajit.tracing.entry import reference, trace
from tmajit.tracing.functions import function

__all__ = ["function", "reference", "trace"]
