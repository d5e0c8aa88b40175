"""Keeps the cost of tracing nested loops polynomial in their depth.

A loop's body is traced again when the types that it carries widen, and each such pass traces the loops inside it anew.
Those therefore start from the types at which they last settled. That is a guess, since their surroundings may have
changed, so a pass that holds one is never kept: it is repeated, with the loops directly inside it starting afresh.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class History:
    """How one loop last settled, and the loops inside it."""

    patterns: dict[Hashable, Any] = field(default_factory=dict)
    inner: defaultdict[Hashable, "History"] = field(default_factory=lambda: defaultdict(History))
    # For the trip of a `while` after which its condition was no longer a constant:
    bound_after: set[str] | None = None  # the names that had a value once the loop had ended
    must_unroll: bool = False  # it has failed as the first trip of a run-time loop


@dataclass
class Pass:
    """One trace of a loop's body."""

    history: History
    allows_guesses: bool
    holds_guess: bool = False
    _met: Counter[Hashable] = field(default_factory=Counter)

    def history_of(self, loop: Hashable) -> History:
        """A helper's loop, or one in an unrolled loop, has a history for each time that the pass meets it."""
        self._met[loop] += 1
        return self.history.inner[loop, self._met[loop]]


class OpenPasses(list[Pass]):
    """Over the kernel, and over the body of each loop that is being traced."""

    def __init__(self) -> None:
        super().__init__([Pass(History(), allows_guesses=False)])

    @contextmanager
    def unrolling(self, history: History) -> Iterator[None]:
        """A trip that is part of the current pass, but whose inner loops have that history."""
        self.append(trip := Pass(history, self[-1].allows_guesses))
        try:
            yield
        finally:
            self.pop()
            self[-1].holds_guess |= trip.holds_guess
