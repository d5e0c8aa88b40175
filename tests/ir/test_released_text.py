"""IR text that release 0.1.0 printed still opens.

The archive holds `TARGET/KERNEL.STAGE.ir`: a matmul at every stage, and enough other kernels to use each op and
attribute that the release's tests did. Only folders were cut from its paths. It is never regenerated.
"""

import tarfile
from pathlib import Path

import pytest
from pass_harness import MATRIX, matmul

from tmajit.compiler import compile_kernel
from tmajit.ir.hardware.targets import target_named
from tmajit.ir.schedule import Schedule
from tmajit.ir.text.parser import parse_kernel
from tmajit.ir.text.printer import print_kernel
from tmajit.ir.verifier import verify

with tarfile.open(Path(__file__).parent / "stages.v1.tar.xz") as archive:
    TEXTS = {member.name: archive.extractfile(member).read().decode() for member in archive}

pytestmark = pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])


def test_every_text_parses_verifies_and_prints_as_it_was(target):
    names = [name for name in TEXTS if name.startswith(target)]
    assert len(names) > 20
    for name in names:
        kernel = parse_kernel(TEXTS[name], name)
        verify(kernel, name)
        assert print_kernel(kernel) == TEXTS[name], name


def test_a_released_trace_compiles(target):
    traced = parse_kernel(TEXTS[f"{target}/matmul.trace.ir"])
    ptx = compile_kernel(traced, target_named(target), Schedule()).program.ptx
    assert "cp.async.bulk.tensor" in ptx and ("wgmma" if target == "sm_90a" else "tcgen05.mma") in ptx


def test_every_released_stage_keeps_its_name(target):
    released = [name.split(".")[1] for name in TEXTS if name.startswith(f"{target}/matmul.")]
    built = matmul.compile(MATRIX, MATRIX, MATRIX, target=target)
    assert len(released) == 15
    for stage in released:
        assert parse_kernel(built.ir(after=stage)).name == "matmul"
