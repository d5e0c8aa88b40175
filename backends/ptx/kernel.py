"""A whole kernel as an LLVM module."""

import re

# These modules fill the table of rules.
from tmajit.backends.ptx import (  # noqa: F401
    combining,
    copies,
    division,
    fma_dot,
    global_memory,
    halves,
    mma,
    philox,
    scores,
    sorting,
    tcgen05,
    wgmma,
)
from tmajit.backends.ptx.code import quoted
from tmajit.backends.ptx.control import FIRST_LOCATION, emit_ops, param_type
from tmajit.backends.ptx.emitter import Emitter
from tmajit.ir.core import Kernel
from tmajit.ir.errors import Location
from tmajit.ir.hardware.targets import Target

_MAP_PARAMETER = 'ptr byval([128 x i8]) align 64 "nvvm.grid_constant"'  # without the last, LLVM copies it to the stack
_DEBUG_HEADER = """
!llvm.dbg.cu = !{!0}
!llvm.module.flags = !{!1}
!0 = distinct !DICompileUnit(language: DW_LANG_Python, file: !2, emissionKind: DebugDirectivesOnly)
!1 = !{i32 2, !"Debug Info Version", i32 3}
!3 = distinct !DISubprogram(name: "kernel", file: !2, type: !4, spFlags: DISPFlagDefinition, unit: !0)
!4 = !DISubroutineType(types: !{})
"""


def entry_name(kernel: Kernel) -> str:
    """The prefix keeps a user's name apart from PTX's own words."""
    return "tj_" + re.sub(r"\W", "_", kernel.name, flags=re.ASCII)[:200]


def emit_llvm(kernel: Kernel, target: Target) -> str:
    e = Emitter(kernel, target)
    params = kernel.find("param")
    emit_ops(e, params)
    emit_ops(e, [op for op in kernel.body.ops if op.name != "param"])
    types = [param_type(op.result) for op in params]
    signature = ", ".join(f"{_MAP_PARAMETER if type_ == 'ptr' else type_} %p{i}" for i, type_ in enumerate(types))
    attributes = f'"nvvm.reqntid"="{e.role.threads}"'
    # To fit more blocks, ptxas would drop setmaxnreg, spill, or wait for each load before it starts the next.
    if kernel.find("role", "mma", "wgmma", "tmem_allocate") or kernel.attrs.get("is_brief"):
        attributes += ' "nvvm.minctasm"="1"'
    if kernel.attrs["cluster"] > 1:
        attributes += f' "nvvm.cluster_dim"="{kernel.attrs["cluster"]},1,1"'
    return "\n".join(
        [
            'target triple = "nvptx64-nvidia-cuda"',
            *(f"{name} = type {{{fields}}}" for fields, name in e.code.structures.items()),
            "@shared_memory = external addrspace(3) global [0 x i8], align 1024",
            f"define ptx_kernel void @{entry_name(kernel)}({signature}) {attributes} !dbg !3 {{",
            "entry:",
            *e.code.allocas,
            *e.code.lines,
            "ret void",
            "}",
            _line_information(e.locations),
        ]
    )


def _line_information(locations: dict[Location, int]) -> str:
    def file(path: str) -> str:
        printable = "".join(
            character if character.isprintable() and character not in '"\\' else "_" for character in path
        )
        return f'!DIFile(filename: {quoted(printable.encode("ascii", "replace").decode())}, directory: "")'

    paths = list(dict.fromkeys(location.file for location in locations)) or ["kernel"]
    scopes = {path: FIRST_LOCATION + len(locations) + number for number, path in enumerate(paths)}
    lines = [_DEBUG_HEADER, f"!2 = {file(paths[0])}"]
    lines += [
        f"!{n} = !DILexicalBlockFile(scope: !3, file: {file(path)}, discriminator: 0)" for path, n in scopes.items()
    ]
    lines += [f"!{n} = !DILocation(line: {at.line}, scope: !{scopes[at.file]})" for at, n in locations.items()]
    return "\n".join(lines)
