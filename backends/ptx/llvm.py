"""Runs LLVM: a few clean-up passes, then the NVPTX code generator."""

import threading
from functools import cache

import llvmlite.binding as llvm

from tmajit.ir.hardware.targets import Target

_LOCK = threading.Lock()  # a target machine serves one module at a time


@cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    nvptx = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    return nvptx.create_target_machine(cpu=target.name, features=f"+ptx{target.ptx_version}", opt=2)


def to_ptx(source: str, target: Target) -> str:
    with _LOCK:
        machine = _machine(target)
        with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
            module.data_layout = str(machine.target_data)
            module.verify()
            _optimise(module, machine)
            return _keeping_negative_zeros(machine.emit_assembly(module))


def _keeping_negative_zeros(ptx: str) -> str:
    """ptxas turns a float selection between -0 and 1 or -1 into a conversion of the predicate, which gives +0."""
    return ptx.replace("selp.f32", "selp.b32") if "0f80000000" in ptx else ptx


def _optimise(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    with llvm.create_pipeline_tuning_options(speed_level=2) as options:
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        with llvm.create_pass_builder(machine, options) as builder:
            passes = builder.getModulePassManager()
            try:
                passes.run(module, builder)
            finally:
                # Its `close` frees nothing: of its two base classes, the one with an empty `_dispose` comes first.
                llvm.NewPassManager._dispose(passes)
                passes.detach()
