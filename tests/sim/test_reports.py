"""What reports and errors say."""

import itertools
import re
from types import SimpleNamespace

import numpy as np
import pytest
from sim import snippets
from sim.cases import cluster_gemm
from sim.snippets import FIRST_BODY_LINE, LOAD, init, kernel, run, wait

from tmajit import sim
from tmajit.backends.sim import progress
from tmajit.ir.errors import ArgumentError, CompileError, DeadlockError, KernelFault, RaceError

RING = f"""// tmajit.shared keys 0 512 float32 2x8x8
// tmajit.shared full {snippets.BARRIER} 16
{init(1, "%bar+8")} @!%low bra consumer;
// tmajit.role producer
.loc 1 1 0
@%first mbarrier.arrive.expect_tx.shared::cta.b64 _, [%bar+8], 256;
@%first cp.async.bulk.shared::cluster.global.{LOAD} [%s+256], [%out], 256, [%bar+8];
ret;
consumer:
// tmajit.role consumer
.loc 1 3 0
.loc 1 2 0, function_name $L__name, inlined_at 1 3 0
{wait(0, "%bar+8")}
ld.shared.u32 %r0, [%s+292];
"""


@pytest.fixture
def source_file(tmp_path):
    path = tmp_path / "kernel.py"
    path.write_text("keys = tj.load(k)\nreturn keys.sum()\ntotal = helper(keys)\n")
    return f'.file 1 "{tmp_path}" "kernel.py"'


def report(error, *args, **options):
    with pytest.raises(error) as caught:
        run(*args, **options)
    return str(caught.value)


def test_a_race_names_lines_roles_elements_and_the_missing_order(source_file):
    text = report(RaceError, RING.replace(wait(0, "%bar+8"), ""), trailer=source_file)
    for expected in (
        "element [1, 1, 1] of shared buffer `keys` (float32[2, 8, 8])",
        "a TMA load by role `producer` (warp 0 of CTA 0) writes it",
        "kernel.py:1: keys = tj.load(k)",
        "a load by role `consumer` (warp 1 of CTA 0) reads it",
        "kernel.py:2: return keys.sum()",
        "kernel.py:3: total = helper(keys)",
        "mbarrier",
    ):
        assert expected in text


def test_a_deadlock_names_the_role_the_barrier_and_what_is_due(source_file):
    text = report(DeadlockError, RING.replace("[%bar+8], 256", "[%bar+8], 512"), trailer=source_file)
    assert "role `consumer` (warp 1 of CTA 0) waits for phase 0 of mbarrier `full[1]` of CTA 0" in text
    assert "0 of 1 arrivals and 256 of 512 bytes are still due" in text
    assert "kernel.py:2" in text
    assert "exited: warp 0 of CTA 0" in text
    assert "256 bytes have landed where 128 were" in report(DeadlockError, RING.replace("8], 256", "8], 128"))


def test_the_seed_alone_decides_the_report():
    case = cluster_gemm(256, 256, 64)
    broken = re.sub(r"bar\.sync[^;]*;", "", case.ptx)

    def text(seed):
        with pytest.raises(RaceError) as caught:
            case.run(broken, seed=seed)
        return str(caught.value)

    texts = [text(seed) for seed in range(4)]
    assert texts == [text(seed) for seed in range(4)]
    assert len(set(texts)) > 1


def test_elements_of_a_strided_view_are_named_by_their_index():
    view = np.zeros((6, 8), np.uint32)[::-2, 1::2].T
    text = report(RaceError, "st.global.u32 [%out+-56], %warp;", out=view, names=["table"])
    assert "element [1, 1] of `table`" in text


def test_an_endless_loop_hits_the_step_limit():
    text = report(DeadlockError, "forever: bra forever;", max_steps=5000)
    assert "step limit of 5,000" in text
    assert f"PTX line {FIRST_BODY_LINE}" in text
    assert "max_steps" in text


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("frobnicate.b32 %r0, %r1;", CompileError, "unknown instruction `frobnicate.b32`"),
        ("add.fast.u32 %r0, %r1, 1;", CompileError, "unknown modifier `.fast`"),
        ("add.u32 %r0, %r1;", CompileError, "takes 3 operands, got 2"),
        ("add.u32 %r0, %r999, 1;", CompileError, "`%r999` is not declared"),
        ("add.u64 %d0, %r1, 1;", CompileError, "wrong type or size"),
        ("add.u32 %r0 %r1, 1;", CompileError, "expected `,` or `;`"),
        ("bra nowhere;", CompileError, "label `nowhere` is not defined"),
        ("tcgen05.wait::ld.sync.aligned;", CompileError, "does not exist on sm_90a"),
        ("ld.global.u32 %r0, [%out+1024];", KernelFault, "offset 1024 of argument 0, which spans 1024 bytes"),
        ("st.global.u32 [%out+-4], 0;", KernelFault, "offset -4 of argument 0"),
        ("ld.global.u32 %r0, [%d5];", KernelFault, "global address"),
        ("mov.b64 %d0, 0; ld.u32 %r0, [%d0];", KernelFault, "address 0x0 is outside every argument"),
        ("ld.global.u32 %r0, [%out+2];", KernelFault, "not a multiple of 4"),
        ("st.shared.u32 [%bar+64], 0;", KernelFault, "outside the CTA's 65600 bytes"),
        ("st.shared.u32 [%s+-4], 0;", KernelFault, "offset -4"),
        ("ld.param.u32 %r0, [out+8];", KernelFault, "outside the 8 bytes"),
        ("mbarrier.arrive.shared.b64 _, [%bar];", KernelFault, "not initialised"),
        ("bar.sync 16;", KernelFault, "barriers 0 to 15"),
        ("trap;", KernelFault, "trap"),
    ],
)
def test_errors_give_the_line(body, error, message):
    text = report(error, body)
    assert message in text
    assert f"PTX line {FIRST_BODY_LINE}" in text


def test_read_only_arrays_are_never_written():
    frozen = np.broadcast_to(np.uint32(3), (8,))
    run("ld.global.u32 %r0, [%out];", out=frozen)
    assert "read-only" in report(KernelFault, "st.global.u32 [%out], 1;", out=frozen)
    assert frozen[0] == 3


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ([], {}, "PTX line 5: snippet takes 2 arguments, got 1"),
        ([1 << 32], {}, "argument 1 is 4294967296, which does not fit the parameter n"),
        ([1.5], {}, "does not fit"),
        (["1"], {}, "is a str"),
        ([np.zeros(1)], {}, "is a ndarray"),
        ([1], {"grid": (0, 1)}, "grid must be"),
        ([1], {"block": 2048}, "at most 1024 threads"),
        ([1], {"grid": 3, "cluster": 2}, "whole number of clusters"),
        ([1], {"shared_bytes": 1 << 20}, "shared_bytes must be"),
        ([1], {"entry": "other"}, "no kernel named 'other'"),
        ([1], {"names": ["one"]}, "one string for each"),
    ],
)
def test_bad_launches(args, options, message):
    assert message in report(ArgumentError, "", *args, parameters=", .param .u32 n", **options)


def test_scalars_take_the_parameters_type():
    body = """ld.param.b32 %r0, [a]; ld.param.b32 %r1, [b]; ld.param.b32 %r2, [c]; ld.param.s8 %r3, [d];
        st.global.v4.u32 [%out], {%r0, %r1, %r2, %r3};"""
    parameters = ", .param .f32 a, .param .b32 b, .param .u32 c, .param .u8 d"
    out = run(body, 2, 0.5, np.float32(-1), np.int64(-2), parameters=parameters)
    assert out[:4].tolist() == [0x4000_0000, 0x3F00_0000, 0xBF80_0000, 0xFFFF_FFFE]


def test_counts_are_of_warps_and_leave_out_markers():
    ptx = kernel("// tmajit.role all\n@%low neg.s32 %r0, %t; not.b32 %r0, %t;")
    counts = sim.run_ptx(ptx, [np.zeros(1)], grid=3, block=64).counts
    assert (counts["neg.s32"], counts["not.b32"]) == (3, 6)
    assert not any("tmajit" in opcode for opcode in counts)


def test_a_long_run_says_so_and_shows_progress_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    run("", grid=4)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "LONG_RUN_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    run("", grid=4)
    shown = capsys.readouterr().err
    assert shown.count("tmajit: simulating snippet will take") == 1
    assert "instructions" in shown
    assert shown.endswith("\r\x1b[K")


def test_a_persistent_kernel_that_states_its_tiles_gets_an_estimate_early(monkeypatch, capsys):
    seconds = itertools.count()
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    loop = "mov.u32 %r0, 0;\nnext:\n// tmajit.tile %r0\nadd.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 2000; @%p0 bra next;"
    run("// tmajit.tiles 1000000000\n" + loop, block=32)
    assert re.search(r"will take about \d+ minutes", capsys.readouterr().err)
