"""From LLVM IR to machine code that can be stored, and from that to functions in this process.

Only the first step needs LLVM, whose import alone would double the time to a first result from a warm cache.
"""

import ctypes
import mmap
import platform
import struct
import sys
import threading
from functools import cache
from typing import Any, NamedTuple

from tmajit.ir.errors import Error

_LOCK = threading.Lock()  # a target machine serves one module at a time
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_SYMBOL_TABLE, _RELOCATIONS, _EXECUTABLE, _FUNCTION = 2, (4, 9), 4, 2
_PAGE_EXECUTE_READ = 0x20


class MachineCode(NamedTuple):
    text: bytes
    offsets: dict[str, int]  # of each function


@cache
def triple() -> str:
    """The object file is ELF on every system. It uses no instruction beyond the architecture's first set."""
    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(platform.machine().lower(), platform.machine())
    return f"{machine}-pc-windows-elf" if sys.platform == "win32" else f"{machine}-unknown-linux-gnu"


@cache
def _machine(name: str) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # Optimising would cost a first call far more than it could save all later ones.
    return llvm.Target.from_triple(name).create_target_machine(opt=0, reloc="pic", codemodel="small")


def compiled(source: str, for_triple: str | None = None) -> MachineCode:
    import llvmlite.binding as llvm

    with _LOCK, llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        machine = _machine(for_triple or triple())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        return _from_elf(machine.emit_object(module))


def _from_elf(image: bytes) -> MachineCode:
    (start,), (size, count) = struct.unpack_from("<Q", image, 0x28), struct.unpack_from("<HH", image, 0x3A)
    sections = [_SECTION.unpack_from(image, start + size * number) for number in range(count)]
    contents = [image[offset : offset + length] for _, _, _, _, offset, length, *_ in sections]
    (text,) = (number for number, (_, _, flags, *_) in enumerate(sections) if flags & _EXECUTABLE)
    offsets = {}
    for (_, kind, _, _, _, _, link, applies_to, _, _), content in zip(sections, contents, strict=True):
        assert not (kind in _RELOCATIONS and applies_to == text), "the launcher's code must need no linker"
        for name, info, _, _, offset, _ in _SYMBOL.iter_unpack(content) if kind == _SYMBOL_TABLE else ():
            if info & 0xF == _FUNCTION:
                offsets[contents[link][name:].partition(b"\0")[0].decode()] = offset
    return MachineCode(contents[text], offsets)


class Loaded:
    """Machine code in executable memory, which goes with the last reference to this."""

    def __init__(self, code: MachineCode) -> None:
        private = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE}
        self._memory = mmap.mmap(-1, len(code.text), **private)
        self._memory.write(code.text)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        if not _make_executable(ctypes.c_void_p(start), ctypes.c_size_t(len(code.text))):
            raise Error(
                "the system refuses to run the launcher, which is machine code made by this process",
                fix="allow the process executable memory (SELinux's execmem, systemd's MemoryDenyWriteExecute)",
            )
        self.addresses = {name: start + offset for name, offset in code.offsets.items()}


def _make_executable(start: ctypes.c_void_p, size: ctypes.c_size_t) -> bool:
    if sys.platform == "win32":
        return ctypes.windll.kernel32.VirtualProtect(start, size, _PAGE_EXECUTE_READ, ctypes.byref(ctypes.c_uint32()))
    return not _libc().mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
