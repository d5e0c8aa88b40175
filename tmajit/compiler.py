"""From traced IR to a program that can be launched."""

from dataclasses import dataclass

from tmajit.backends.ptx.kernel import emit_llvm, entry_name
from tmajit.backends.ptx.llvm import to_ptx
from tmajit.ir.core import Kernel
from tmajit.ir.hardware.targets import Target
from tmajit.ir.layouts import WARP
from tmajit.ir.program import Program
from tmajit.ir.schedule import Schedule
from tmajit.passes.analysis.structure import pointer_of, writes_global
from tmajit.passes.explain import explain
from tmajit.passes.pipeline import run_passes, verify_stages


@dataclass(frozen=True)
class Compilation:
    program: Program
    stages: dict[str, Kernel]  # as traced, then after each pass
    llvm: str

    def verify(self) -> None:
        """Every stage; compiling verifies only three."""
        verify_stages(self.stages)


def compile_kernel(kernel: Kernel, target: Target, schedule: Schedule, timeline: int | None = None) -> Compilation:
    """`timeline` is the address of a GPU buffer in which the kernel is to record its waits."""
    stages = run_passes(kernel, target, schedule, timeline)
    final = next(reversed(stages.values()))
    source = emit_llvm(final, target)
    written = {pointer_of(op.operands[0])["index"] for op in kernel.walk() if writes_global(op)}
    program = Program(
        entry=entry_name(final),
        target=target.name,
        ptx=to_ptx(source, target),
        steps=final.attrs["steps"],
        params=final.attrs["params"],
        grid=final.attrs["grid"],
        threads=final.attrs["warps"] * WARP,
        cluster=final.attrs["cluster"],
        shared_bytes=final.attrs["shared_bytes"],
        dependent_launch=target.has_dependent_launch,
        written=tuple(sorted(written)),
        explanation=explain(final),
        tensor_memory_columns=final.attrs.get("tmem_columns") or 0,
        warnings=final.attrs.get("warnings", ()),
    )
    return Compilation(program, stages, source)
