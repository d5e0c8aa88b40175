"""What a target lacks is refused."""

import pytest

import tmajit as tj
from tmajit import sim


def module(target, body=""):
    return (
        f".version 8.7\n.target {target}\n.address_size 64\n.entry k() {{\n.reg .b32 r;\n.reg .b16 h;\n{body}\nret;\n}}"
    )


@pytest.mark.parametrize(("target", "most"), [("sm_80", 166912), ("sm_89", 101376), ("sm_120a", 101376)])
def test_shared_memory(target, most):
    sim.run_ptx(module(target), [], grid=1, block=32, shared_bytes=most)
    with pytest.raises(tj.ArgumentError, match=f"between 0 and {most}"):
        sim.run_ptx(module(target), [], grid=1, block=32, shared_bytes=most + 1)


@pytest.mark.parametrize(
    ("without", "first", "body"),
    [
        ("sm_86", "sm_89", "cvt.rn.f16x2.e4m3x2 r, h;"),
        ("sm_89", "sm_90", "mul.rn.bf16x2 r, r, r;"),
        ("sm_89", "sm_90", "griddepcontrol.wait;"),
    ],
)
def test_instructions(without, first, body):
    assert body.split()[0].rstrip(";") in sim.run_ptx(module(first, body), [], grid=1, block=32).counts
    with pytest.raises(tj.CompileError, match=f"does not exist on {without}"):
        sim.run_ptx(module(without, body), [], grid=1, block=32)


def test_clusters():
    with pytest.raises(tj.ArgumentError, match="sm_80 has no clusters"):
        sim.run_ptx(module("sm_80"), [], grid=2, block=32, cluster=2)
