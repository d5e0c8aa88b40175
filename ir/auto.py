"""A constant that the compiler chooses."""

from dataclasses import dataclass
from typing import Any

from tmajit.ir.errors import ArgumentError


@dataclass(frozen=True)
class Auto:
    """As a constant's value, leaves it to the compiler. Call it with the values to choose among, if not any will do."""

    options: tuple[Any, ...] = ()

    def __call__(self, *options: Any) -> Any:
        if not options or not all(isinstance(option, int | float | str | tuple) for option in options):
            raise ArgumentError(
                f"tj.auto takes the numbers, strings or tuples to choose among, got {options!r}",
                fix="write tj.auto(64, 128), or plain tj.auto for any size of tile",
            )
        return Auto(tuple(dict.fromkeys(options)))

    @property
    def usual(self) -> Any:
        """For where no choice has been made."""
        return self.options[0] if self.options else 64

    def __repr__(self) -> str:
        return f"tj.auto({', '.join(map(repr, self.options))})" if self.options else "tj.auto"


auto: Any = Auto()  # of any type, so that it can be the default of an `int` parameter
