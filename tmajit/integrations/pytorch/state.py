"""Notices, in compiled code, that a Python value changed between a kernel's forward and backward passes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from tmajit.runtime.arguments.constants import ConstantsKey
from tmajit.runtime.launch.dispatch import Dispatcher


class State:
    """The Python values that a kernel read when an operator last ran it with these constants."""

    def __init__(self, kernel: Dispatcher, options: Mapping[str, Any]) -> None:
        self._kernel, self._options = kernel, options
        self.holds: Callable[[], bool] = lambda: False

    def note(self, args: Sequence[object]) -> None:
        if not self.holds():
            self.holds = self._kernel._outline(args, self._options).traced.guards


_states: dict[Hashable, State] = {}  # they last as long as the operators


def state_of(kernel: Dispatcher, options: Mapping[str, Any]) -> State:
    return _states.setdefault((kernel, ConstantsKey.of(options).key), State(kernel, options))
