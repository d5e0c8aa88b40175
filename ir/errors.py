"""The errors that users see, and the source locations that they point at."""

import linecache
from dataclasses import dataclass


@dataclass(frozen=True)
class Location:
    """A line of the user's Python source."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


class Error(Exception):
    """Base of every tmajit error. The message gives the user's line, the rule that was broken and the fix."""

    def __init__(self, rule: str, *, fix: str | None = None, loc: Location | None = None) -> None:
        super().__init__(rule)
        self.rule = rule
        self.fix = fix
        self.loc = loc

    def __str__(self) -> str:
        lines = [f"{self.loc}: {self.rule}" if self.loc else self.rule]
        if self.loc and self.loc.source() and self.loc.source() not in self.rule:
            lines.append(f"    {self.loc.source()}")
        if self.fix:
            lines.append(f"Fix: {self.fix}")
        return "\n".join(lines)


class CompileError(Error):
    """The kernel cannot be traced or compiled."""


class ArgumentError(Error):
    """A call's arguments break a rule."""


class RaceError(Error):
    """The simulator found two accesses that nothing orders."""


class DeadlockError(Error):
    """The simulator found that no thread can make progress."""


class KernelFault(Error):
    """A running kernel used a bad address, broke a hardware rule or failed an assert."""


class PerformanceWarning(RuntimeWarning):
    """A kernel is right, but far slower than a small change would make it."""
