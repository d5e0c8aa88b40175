"""The meaning of each tile op, on numpy. It shares no code with the passes, whose oracle it is."""

from tmajit.backends.reference.arithmetic import cast
from tmajit.backends.reference.evaluator import Concrete, Evaluator, evaluate

__all__ = ["Concrete", "Evaluator", "cast", "evaluate"]
