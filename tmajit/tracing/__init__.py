"""How a Python function becomes IR."""

from tmajit.tracing.entry import reference, trace
from tmajit.tracing.folds import fold
from tmajit.tracing.functions import function

__all__ = ["fold", "function", "reference", "trace"]
