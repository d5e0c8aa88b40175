"""cp.async and mma.sync by hand, and what the older targets refuse."""

import numpy as np
import pytest
from harness import Runner, poisoned

import tmajit as tj
from tmajit import hw


@tj.kernel
def pipelined(a, b, c, *, across=2, synced=True, rows=32):
    hw.grid(1, warps=4)
    left, right = (hw.shared((height, 32), a.dtype, swizzle=64, slots=2) for height in (rows, 32))

    def start(k):
        hw.cp_async(a, left[k // 32 % 2], (0, k))
        hw.cp_async(b, right[k // 32 % 2], (k, 0))
        hw.cp_async_commit()

    start(0)
    acc = tj.zeros((rows, 32), c.dtype)
    for k in range(0, a.shape[1], 32):
        hw.cp_async_wait()
        if synced:
            hw.sync()
        start(k + 32)
        acc = hw.mma_sync(left[k // 32 % 2], right[k // 32 % 2], acc, across=across)
    hw.cp_async_wait()
    tj.store(c, (0, 0), acc)


def operands(dtype=tj.float16, rows=32):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-3, 4, (rows - 2, 88)).astype(dtype), rng.integers(-3, 4, (88, 24)).astype(dtype)
    return a, b, poisoned((rows - 2, 24), tj.float64 if dtype is tj.float64 else tj.float32)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("dtype", "across", "rows"), [(tj.float16, 2, 32), (tj.bfloat16, 1, 64), (tj.float64, 4, 16)])
def test_a_pipeline_by_hand(run, dtype, across, rows):
    a, b, c = operands(dtype, rows)
    run(pipelined, a, b, c, across=across, rows=rows)
    np.testing.assert_array_equal(c, a.astype(np.float64) @ b.astype(np.float64))
    assert run.ran("mma.sync") and run.ran("cp.async.cg")


def test_a_missing_barrier_is_reported():
    with pytest.raises(tj.RaceError):
        Runner("sm_80")(pipelined, *operands(), synced=False)


def test_rules():
    a, b, c = operands()
    with pytest.raises(tj.CompileError, match="4 warps, 1 side by side, cannot each take 16"):
        pipelined.compile(a, b, c, across=1, target="sm_80")
    with pytest.raises(tj.CompileError, match="N one of 8 for each warp"):
        pipelined.compile(a, b, c, across=3, target="sm_80")
    with pytest.raises(tj.CompileError, match=r"cp\.async takes rows that are contiguous"):
        pipelined.compile(np.asfortranarray(a), b, c, target="sm_80")


@tj.kernel
def newer(x, *, feature):
    hw.grid(2, cluster=2 if feature == "clusters" else 1)
    if feature == "TMA":
        hw.tma_prefetch(hw.tensor_map(x, (8, 64)), (0, 0))
    elif feature == "mbarriers":
        hw.barrier().wait(1)
    elif feature == "proxy fence":
        hw.fence_proxy()
    elif feature == "wgmma":
        hw.wgmma_wait()
    elif feature == "mma.sync on float8":
        buffer = hw.shared((64, 32), tj.float8_e5m2, swizzle=32)
        tj.store(x, (0, 0), hw.mma_sync(buffer, buffer.T))
    elif feature == "setmaxnreg":
        with hw.role(4, registers=40):
            x[0, 0] = 0


@pytest.mark.parametrize(
    "feature", ["TMA", "mbarriers", "proxy fence", "clusters", "wgmma", "setmaxnreg", "mma.sync on float8"]
)
def test_an_older_target_names_what_it_lacks(feature):
    with pytest.raises(tj.CompileError, match=f"(?s)sm_80 has no {feature}.*compile for .*sm_90a"):
        newer.compile(np.zeros((64, 64), np.float16), feature=feature, target="sm_80")
