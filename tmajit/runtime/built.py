"""What `kernel.compile` returns."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from tmajit.ir.errors import ArgumentError
from tmajit.ir.program import Program
from tmajit.ir.text.printer import print_kernel
from tmajit.runtime.arguments.call import Call
from tmajit.runtime.cache.jobs import Job
from tmajit.runtime.launch.evaluation import values_of
from tmajit.runtime.resources import Resources, resources_of
from tmajit.tracing.traced import Traced

if TYPE_CHECKING:
    from tmajit.compiler import Compilation


def _reasoning(traced: Traced, call: Call) -> Iterator[str]:
    if traced.chosen:
        yield f"Chosen: {', '.join(f'{name}={value!r}' for name, value in traced.chosen)}"
    values = values_of(traced.host.steps, call, checks=False) if traced.estimates else []
    if traced.estimates:
        yield "Thousands of cycles at these sizes, by estimate:"
    for label, cycles, parts, height in traced.estimates:
        words = [*[label] * bool(label), *[f"{values[parts]} parts"] * (values[parts] > 1)]
        words += [] if height is None else [f"{values[height]} rows high"]
        yield f"  {values[cycles] / 1000:9.1f}  {', '.join(words) or 'as written'}"


class BuiltLaunch:
    """One device kernel, compiled."""

    def __init__(self, job: Job, program: Program) -> None:
        self._job = job
        self._recompiled: Compilation | None = None
        self.name = job.kernel.name
        self.program = program

    def __repr__(self) -> str:
        return f"<a launch of {self.name} built for {self.target}>"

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
        if self._recompiled is None:  # the cache keeps only the program
            self._recompiled = self._job.compile()
            self._recompiled.verify()
        return self._recompiled

    @property
    def stages(self) -> tuple[str, ...]:
        """The names that `ir` takes, in order."""
        return tuple(self._compilation.stages)

    def ir(self, after: str = "trace") -> str:
        """The IR as traced, or after the pass of that name."""
        if after == "trace":
            return print_kernel(self._job.kernel)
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


class Built:
    """A kernel compiled for one class of arguments and one target, to inspect or to put in a bundle.

    Each text is that of its one launch, or those of all its `launches` under a heading each.
    """

    def __init__(self, call: Call, traced: Traced, jobs: Sequence[Job], programs: Sequence[Program]) -> None:
        self._name = call.kernel
        self._names = call.names
        self._classes = call.classes
        self._constants = call.constants
        self._traced = traced
        self._reasoning = list(_reasoning(traced, call))
        self.constants = {**call.constants, **dict(traced.chosen)}  # with those that the compiler chose
        self.target = call.machine.name
        self.launches = tuple(map(BuiltLaunch, jobs, programs))

    def __repr__(self) -> str:
        return f"<{self._name} built for {self.target}>"

    @property
    def program(self) -> Program:
        """That of its only launch."""
        if len(self.launches) != 1:
            raise ArgumentError(f"{self._name} has {len(self.launches)} launches", fix="take one of its `launches`")
        return self.launches[0].program

    @property
    def _headings(self) -> list[str]:
        count = len(self.launches)
        return [f"Launch {number} of {count}: {launch.name}" for number, launch in enumerate(self.launches, 1)]

    def _joined(self, texts: Iterable[str], comment: str) -> str:
        if len(self.launches) == 1:
            return "".join(texts)
        return "\n\n".join(
            f"{comment}{heading}\n{text.rstrip()}" for heading, text in zip(self._headings, texts, strict=True)
        )

    @property
    def ptx(self) -> str:
        """One module, with an entry for each launch."""
        if len(self.launches) <= 1:
            return "".join(each.ptx for each in self.launches)
        from tmajit.backends.ptx.joining import joined_ptx  # importing tmajit loads none of the backend

        return joined_ptx([each.program for each in self.launches], self._headings)

    @property
    def resources(self) -> Resources:
        """Registers, spills, shared memory and tensor memory: of each, the most that any launch takes."""
        every = [dataclasses.astuple(each.resources) for each in self.launches] or [(0, 0, 0, 0)]
        return Resources(*(None if None in amounts else max(amounts) for amounts in zip(*every, strict=True)))  # type: ignore[arg-type]

    def explain(self) -> str:
        """What it allocates, what the compiler chose, what it refused and why, and what each launch takes of an SM."""
        host = self._traced.host
        lines = [
            f"{'Returns' if view.buffer in host.returned_allocations else 'Workspace:'} the {name}, "
            f"{len(view.sizes)}-D {view.dtype}"
            for name, view in host.allocations
        ]
        return "\n".join([*lines, *self._reasoning, self._joined((each.explain() for each in self.launches), "")])

    @property
    def stages(self) -> tuple[str, ...]:
        """The names that `ir` takes, in order."""
        return self.launches[0].stages if self.launches else ("trace",)

    def ir(self, after: str = "trace") -> str:
        """The IR as traced, or after the pass of that name."""
        return self._joined((each.ir(after) for each in self.launches), "# ")

    @property
    def llvm(self) -> str:
        """The LLVM IR from which the PTX was made."""
        return self._joined((each.llvm for each in self.launches), "; ")

    @property
    def sass(self) -> str:
        """The machine code. It needs ptxas and nvdisasm."""
        return self._joined((each.sass for each in self.launches), "// ")
