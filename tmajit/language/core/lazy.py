"""Values that accompany a tile, and are computed only if something asks for them. See `widening` and `padding`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

from tmajit.ir.core import Value
from tmajit.language.core.context import Tracer, builder

_LONGEST_CHAIN = 16  # bounds the recursion, and what a loop of the reference keeps alive


class Accompanied(Protocol):
    """A tile."""

    wide: Lazy | None
    padding: Lazy | None


class Lazy:
    """`compute` emits the value from `sources`, and from what accompanies them."""

    __slots__ = ("_compute", "_value", "depth")

    def __init__(self, compute: Callable[[], Value], sources: Iterable[Accompanied | float] = ()) -> None:
        self._compute = compute
        self._value: Value | None = None
        earlier = (lazy for x in sources if not isinstance(x, int | float) for lazy in (x.wide, x.padding) if lazy)
        self.depth: int = 1 + max((lazy.depth for lazy in earlier), default=0)
        if self.depth > _LONGEST_CHAIN:
            value = self.get()
            self._compute, self.depth = lambda: value, 0

    @staticmethod
    def of(value: Value) -> Lazy:
        """For a value that had to be made in advance. It is dropped from the trace if nothing uses it."""
        if isinstance(b := builder(), Tracer):
            b.spare.add(value)
        return Lazy(lambda: value)

    def get(self) -> Value:
        b = builder()
        if self._value is None or (isinstance(b, Tracer) and not b.is_visible(self._value)):
            with making_spares():
                self._value = self._compute()
        return self._value


@contextmanager
def making_spares() -> Iterator[None]:
    """What is emitted here is dropped from the trace if nothing uses it."""
    b = builder()
    if not isinstance(b, Tracer):
        yield
        return
    outer, b.makes_spares = b.makes_spares, True
    try:
        yield
    finally:
        b.makes_spares = outer
