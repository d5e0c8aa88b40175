"""NVIDIA's assembler and disassembler, which are optional: launches hand PTX to the driver."""

import importlib.util
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from tmajit.ir.errors import CompileError, Error
from tmajit.ir.hardware.targets import Target, target_named

INSTALL_HINT = "pip install 'nvidia-cuda-nvcc==13.0.*' nvidia-cuda-nvdisasm, or put a CUDA toolkit's bin folder on PATH"
_PACKAGE_FOLDERS = ("cu13/bin", "cuda_nvcc/bin")  # under the `nvidia` namespace package


@dataclass(frozen=True)
class Assembled:
    cubin: bytes
    log: str  # what `ptxas -v` says: registers, spills and performance notes


def find(tool: str) -> str | None:
    """The path of "ptxas" or "nvdisasm": from NVIDIA's pip packages, or else from PATH."""
    spec = importlib.util.find_spec("nvidia")
    roots = spec.submodule_search_locations if spec else None
    folders = [os.path.join(root, folder) for root in roots or () for folder in _PACKAGE_FOLDERS]
    return shutil.which(tool, path=os.pathsep.join(folders)) or shutil.which(tool)


def version(tool: str) -> str:
    """The line in which a tool states its release."""
    lines = _run(tool, "--version").stdout.splitlines()
    return next((line for line in lines if "release" in line), "unknown release")


def _run(tool: str, *arguments: str, folder: str | None = None) -> subprocess.CompletedProcess[str]:
    path = find(tool)
    if path is None:
        raise Error(f"{tool} is not installed", fix=INSTALL_HINT)
    try:
        command = [os.path.abspath(path), *arguments]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise Error(f"{path} cannot be run: {error.strerror}", fix=INSTALL_HINT) from None


@lru_cache(maxsize=8)
def assemble(ptx: str, target: Target | str) -> Assembled:
    name = target_named(target).name if isinstance(target, str) else target.name
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx, encoding="utf-8")
        done = _run("ptxas", "-v", "-lineinfo", f"-arch={name}", "kernel.ptx", "-o", "kernel.cubin", folder=folder)
        log = done.stdout + done.stderr
        if done.returncode:
            raise CompileError(
                f"ptxas rejected the PTX for {name}:\n{log.strip()}",
                fix="check any inline PTX, and that this ptxas knows the target",
            )
        return Assembled(Path(folder, "kernel.cubin").read_bytes(), log)


def disassemble(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(cubin)
        done = _run("nvdisasm", "--print-code", "kernel.cubin", folder=folder)
    if done.returncode:
        raise Error(f"nvdisasm rejected the cubin:\n{done.stderr.strip()}", fix="use an nvdisasm as new as ptxas")
    return done.stdout
