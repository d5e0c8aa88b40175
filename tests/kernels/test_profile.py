import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from harness import GPU, Runner, assert_clean_log, ptxas_log
from matmul import matmul

import tmajit as tj
from tmajit.cli import main, timeline
from tmajit.compiler import compile_kernel
from tmajit.ir.hardware.targets import TARGETS
from tmajit.ir.text.parser import parse_kernel
from tmajit.runtime.profiling import Wait, lanes_of

SITES = (("load", None, None), ("load", "<a>.empty", 7), ("compute", None, None))


def test_records_become_lanes_a_picture_and_a_trace():
    records = np.zeros((8, 16, 4), np.uint32)
    times = np.array([[10, 12], [20, 95], [109, 110], [0, 1], [199, 200]]) + 2**32 - 50  # the clock wraps
    records[[0, 0, 0, 4, 4], [0, 1, 2, 0, 1], :3] = np.column_stack([[1, 2, 1, 3, 3], times % 2**32])
    load, compute = lanes = lanes_of(records, SITES)
    assert (load.begin, load.end, load.waits, compute.end) == (10, 110, [Wait("<a>.empty", 7, 20, 95)], 200)
    assert "load (warp 0): 100 cycles: work 25%, <a>.empty 75%" in timeline.summary(lanes)
    assert "waits for <a>.empty" in "".join(ElementTree.fromstring(timeline.picture(lanes, "k")).itertext())
    events = json.loads(timeline.trace(lanes))["traceEvents"]
    assert [event["dur"] for event in events if event["name"] == "wait for <a>.empty"] == [0.075]


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_recording_does_not_disturb_the_tensor_cores(target):
    square = tj.TensorSpec((512, 512), tj.bfloat16)
    traced = parse_kernel(matmul.compile(square, square, square, schedule=tj.Schedule(split=1)).ir())
    compilation = compile_kernel(traced, TARGETS[target], tj.Schedule(), timeline=2**40)
    assert {"a+b.full", "a+b.empty"} <= {awaited for _, awaited, _ in compilation.stages["timeline"].attrs["sites"]}
    assert_clean_log(ptxas_log(compilation.program.ptx, target))


@pytest.mark.gpu
def test_command(tmp_path, capsys):
    kernel = f"{Path(matmul.fn.__code__.co_filename)}:matmul"
    assert (
        main(["profile", kernel, *["bf16[1024,1024]"] * 3, "--schedule", "split=1", "-o", str(tmp_path / "out")]) == 0
    )
    awaited, waiters = ("a+b.empty", 1) if Runner(GPU).has_tma else ("cp.async", 2)
    assert awaited in capsys.readouterr().out
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    assert sum(event["name"] == f"wait for {awaited}" for event in events) == 1024 // 64 * waiters
