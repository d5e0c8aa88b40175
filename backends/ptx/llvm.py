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
        module = llvm.parse_assembly(source, llvm.create_context())
        module.data_layout = str(machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
        return machine.emit_assembly(module)
