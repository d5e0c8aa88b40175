"""What `kernel.compile` returns."""

from functools import cached_property
from typing import TYPE_CHECKING

from tmajit.ir.errors import ArgumentError
from tmajit.ir.program import Program
from tmajit.ir.text.printer import print_kernel
from tmajit.runtime.arguments.call import Call
from tmajit.runtime.cache.jobs import Job
from tmajit.runtime.resources import Resources, resources_of
from tmajit.tracing.traced import Traced

if TYPE_CHECKING:
    from tmajit.compiler import Compilation


class Built:
    """A kernel compiled for one class of arguments and one target, to inspect or to put in a bundle."""

    def __init__(self, call: Call, traced: Traced, job: Job, program: Program) -> None:
        self._name = call.kernel
        self._names = call.names
        self._classes = call.classes
        self._constants = call.constants
        self._traced = traced
        self._job = job
        self._recompiled: Compilation | None = None
        self.program = program

    def __repr__(self) -> str:
        return f"<{self._name} built for {self.target}>"

    @property
    def target(self) -> str:
        """Its name, such as "sm_90a"."""
        return self.program.target

    @property
    def ptx(self) -> str:
        """What the driver or the simulator is given."""
        return self.program.ptx

    @cached_property
    def resources(self) -> Resources:
        """Registers, spills, shared memory and tensor memory."""
        return resources_of(self.program)

    def explain(self) -> str:
        """What the compiler chose, what it refused and why, and what the kernel takes of an SM."""
        return f"{self.program.explanation}\n  {self.resources}"

    @property
    def _compilation(self) -> "Compilation":
        self._recompiled = self._recompiled or self._job.compile()  # the cache keeps only the program
        return self._recompiled

    @property
    def stages(self) -> tuple[str, ...]:
        """The names that `ir` takes, in order."""
        return tuple(self._compilation.stages)

    def ir(self, after: str = "trace") -> str:
        """The IR as traced, or after the pass of that name."""
        if after == "trace":
            return print_kernel(self._traced.kernel)
        if after not in self.stages:
            raise ArgumentError(f"there is no stage {after!r}", fix=f"use one of {', '.join(self.stages)}")
        return print_kernel(self._compilation.stages[after])

    @property
    def llvm(self) -> str:
        """The LLVM IR from which the PTX was made."""
        return self._compilation.llvm

    @property
    def sass(self) -> str:
        """The machine code. It needs ptxas and nvdisasm."""
        from tmajit.backends.cuda import toolkit

        return toolkit.disassemble(toolkit.assemble(self.ptx, self.target).cubin)
