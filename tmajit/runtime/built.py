"""What `kernel.compile` returns."""

from functools import cached_property
from typing import Any

from tmajit.ir.errors import ArgumentError
from tmajit.ir.program import Program
from tmajit.language.signature import Traced
from tmajit.runtime.calls import Call
from tmajit.runtime.compilation import Job


class Built:
    """A kernel compiled for one class of arguments and one target, to inspect or to put in a bundle."""

    def __init__(self, call: Call, traced: Traced, job: Job, program: Program) -> None:
        self._name = call.kernel
        self._names = call.names
        self._classes = call.classes
        self._constants = call.constants
        self._traced = traced
        self._job = job
        self.program = program

    def __repr__(self) -> str:
        return f"<{self._name} built for {self.target}>"

    @property
    def target(self) -> str:
        return self.program.target

    @property
    def ptx(self) -> str:
        return self.program.ptx

    def explain(self) -> str:
        """What the compiler chose, and why."""
        return self.program.explanation

    @cached_property
    def _compilation(self) -> Any:
        return self._job.compile()  # the cache keeps only the program

    @property
    def stages(self) -> tuple[str, ...]:
        """The names that `ir` takes, in order."""
        return tuple(self._compilation.stages)

    def ir(self, after: str = "trace") -> str:
        """The IR as traced, or after the pass of that name."""
        from tmajit.ir.text.printer import print_kernel

        if after == "trace":
            return print_kernel(self._traced.kernel)
        if after not in self.stages:
            raise ArgumentError(f"there is no stage {after!r}", fix=f"use one of {', '.join(self.stages)}")
        return print_kernel(self._compilation.stages[after])

    @property
    def llvm(self) -> str:
        return self._compilation.llvm

    @cached_property
    def sass(self) -> str:
        """The machine code. It needs ptxas and nvdisasm."""
        from tmajit.backends.cuda import toolkit

        return toolkit.disassemble(toolkit.assemble(self.ptx, self.target).cubin)
