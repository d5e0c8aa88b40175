"""Every mutant of a correct kernel is reported on every seed, unless this file says why it is harmless.

TMAJIT_MUTANT_SEEDS=20 gives the full run, and `-s` prints the counts.
"""

import os
from collections import Counter

import pytest
from sim import cases
from sim.mutants import mutants_of, report_on

SEEDS = range(int(os.environ.get("TMAJIT_MUTANT_SEEDS", "1")))

ONE_THREAD = "one thread initialises, arms, feeds and invalidates the mbarriers, so program order holds these steps"
ANOTHER_BARRIER = "the barrier before or after it orders the same accesses, since no other thread acts in between"
BY_MBARRIER = "the mbarrier wait that follows orders the copy, or the MMA, before its readers"
BY_WGMMA_WAIT = "one warpgroup reads the slot, and its wgmma wait covers all four warps"
AT_EXIT = "the thread that issued the store waits for it itself, and nothing else touches its source afterwards"
NEVER_AWAITED = "with this many steps nobody waits for that phase, since the slot is not used again"


def triton(name, *args, **options):
    pytest.importorskip("triton")
    from sim import triton_cases

    return getattr(triton_cases, name)(*args, **options)


def barriers(reason, *ordinals):
    return {f"drop barrier {ordinal}": reason for ordinal in ordinals}


# For each kernel: how to build it, and its harmless mutants with the ordering that makes each so.
KERNELS = {
    "cluster gemm": (lambda: cases.cluster_gemm(256, 512, 256), {}),
    "cluster convolution": (cases.cluster_conv, {}),
    "pair gemm": (cases.pair_gemm, {}),
    "triton matmul, sm_90a": (
        lambda: triton("matmul", 90, "fp16", (128, 64, 32), num_warps=8),
        barriers(ONE_THREAD, 0, 1, 2, 3, 4, 5, 6, 7, 13, 14)
        | barriers(BY_MBARRIER, 8)
        | barriers(ANOTHER_BARRIER, 9, 10, 11, 12)
        | barriers(AT_EXIT, 16),
    ),
    "triton attention, sm_90a": (
        lambda: triton("attention", 90),
        barriers(ONE_THREAD, 0, 1, 4, 5, 6, 7, 12, 13)
        | barriers(BY_MBARRIER, 2, 8)
        | barriers(BY_WGMMA_WAIT, 9, 10)
        | barriers(ANOTHER_BARRIER, 11)
        | barriers(AT_EXIT, 15)
        | {"drop proxy fence 0": "the copies after it overwrite nothing that a thread has read or written"},
    ),
    "triton matmul on cp.async, sm_90a": (
        lambda: triton("pointer_matmul", 90, "fp16", (64, 64, 32)),
        barriers("the copies on its two sides fill different slots", 0)
        | barriers(BY_WGMMA_WAIT, 2)
        | barriers("the epilogue's bytes were last copied to by groups that the loop's barrier has covered", 3),
    ),
    "triton softmax, sm_90a": (lambda: triton("softmax", 90), {}),
    "triton matmul, sm_100a": (
        lambda: triton("matmul", 100, "fp16", (128, 32, 32)),
        barriers(ANOTHER_BARRIER, 1, 2, 20, 21, 25, 26)
        | barriers(ONE_THREAD, 3, 4, 5, 6, 7, 8, 9, 10, 11, 13, 14, 15, 16, 17, 18, 22, 23)
        | barriers(BY_MBARRIER, 12, 19),
    ),
    "triton warp-specialised matmul, sm_100a": (
        lambda: triton("matmul", 100, "fp16", (128, 32, 32), specialize=True),
        barriers(ANOTHER_BARRIER, 1, 3, 15, 16, 18, 19)
        | barriers(ONE_THREAD, 4, 5, 6, 7, 11, 12, 13, 14, 27, 28, 29)
        | barriers("exiting releases the workers from this barrier just as arriving does", 20)
        | dict.fromkeys(
            ["drop mbarrier wait 0", "raise arrival count 0", "drop arrival 0"],
            "the accumulator's `empty` barrier serves one tile here, and its only wait passes on a fresh barrier",
        )
        | {"raise arrival count 4": NEVER_AWAITED}
        | dict.fromkeys(["drop warp barrier 0", "drop warp barrier 1"], "one lane issues every MMA and commit"),
    ),
    "triton gather and scatter, sm_100a": (
        lambda: triton("gather_and_scatter"),
        barriers(ANOTHER_BARRIER, 0, 1)
        | barriers(BY_MBARRIER, 2)
        | barriers(AT_EXIT, 4)
        | {"drop proxy fence 0": "TMA both wrote and reads the rows, so they never leave the async proxy"},
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_mutants_are_reported_or_harmless(name):
    build, harmless = KERNELS[name]
    case, verdicts, surprises = build(), Counter(), []
    for mutant in mutants_of(case):
        reports = [report_on(case, mutant, seed) for seed in SEEDS]
        verdicts["harmless" if reports[0] is None else "reported"] += 1
        for seed, report in zip(SEEDS, reports, strict=True):
            if (report is None) != (mutant.name in harmless):
                surprises.append(f"{mutant.name}, PTX line {mutant.line}, seed {seed}: {report or 'not reported'}")
                break
    print(f"\n{name}: {verdicts['reported']} reported, {verdicts['harmless']} harmless")
    assert not surprises, "\n".join(surprises)
    assert verdicts["harmless"] == len(harmless)
    assert verdicts["reported"] >= 5
