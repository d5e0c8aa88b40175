"""Every mutant of a correct kernel is reported on every seed, unless this file says why it is harmless.

TMAJIT_MUTANT_SEEDS=20 gives the full run, and `-s` prints the counts.
"""

import os
import re

import pytest
from sim import cases, own_cases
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


OWN_KERNELS = {
    "matmul, sm_90a": lambda: own_cases.matmul("sm_90a"),
    "matmul, sm_100a": lambda: own_cases.matmul("sm_100a"),
    "paired matmul, sm_100a": lambda: own_cases.matmul("sm_100a", (512, 384, 192), (128, 128)),
    "chained dots, sm_90a": lambda: own_cases.chained_dots("sm_90a"),
    "chained dots, sm_100a": lambda: own_cases.chained_dots("sm_100a"),
}
# The compiler's output moves as it improves, so its harmless mutants are known by the instructions around them.
BY_OTHER_RING = "the loader has since waited for a later slot of the inner loop's ring, which frees this slot too"
ALWAYS_OPEN = "this barrier is always open: waiting on it only keeps ptxas from hoisting the wgmma wait"
OWN_HARMLESS = {
    r"<barrier.cluster> barrier.cluster tcgen05.alloc": "it waits for the peer; simulated blocks start together",
    r"drop tcgen05 wait 0: .*<tcgen05.wait::ld> cp.async": "the next chunk's wait covers this load too, in time",
    r"drop mbarrier wait .*<mbarrier.try_wait> wgmma.wait_group": ALWAYS_OPEN,
    r"raise arrival count 0:": ALWAYS_OPEN,
    r"drop barrier .* cp.async <bar.sync> mbarrier.try_wait": "it takes up the last turn's arrival, and guards no data",
    r"drop mbarrier wait .*<mbarrier.try_wait> cp.async mbarrier.arrive mbarrier.try_wait": BY_OTHER_RING,
    r"arrive without commit .*tcgen05.commit tcgen05.commit <tcgen05.commit>": BY_OTHER_RING,
    r"<mbarrier.try_wait> tcgen05.fence::before\w+ barrier.cluster": "the last accumulator follows every release",
    r"mbarrier.init <fence.proxy>": "TMA signals an mbarrier through the generic proxy, so the barrier is enough",
    r"<tcgen05.fence::\w+>( \S+){0,3} tcgen05.dealloc": "waits and a barrier put all accesses before the release",
    r"tcgen05.relinquish_alloc_permit <tcgen05.fence::before": "the address travels as ordinary shared data",
    r"(bar.sync|barrier.cluster) <tcgen05.fence::after": "no access to tensor memory comes before this barrier",
    r"<tcgen05.fence::after\w+> mbarrier.try_wait tcgen05.fence::after": "the next fence comes before the next MMA",
    r"<tcgen05.fence::after\w+> tcgen05.mma": "this wait is for TMA's data; an earlier fence covers the accumulator",
    r"<(tcgen05.wait::\w+)>.* \1": "the next wait comes before the arrival, and covers this access too",
    r"wgmma.wait_group mbarrier.arrive <bar.warp>": "the whole warp has just waited for the slot's last reader",
    r"tcgen05.fence::before\w+ <bar.warp>": "the whole warp has just waited for its tensor-memory accesses together",
}


def count_mutants(name, case):
    """The mutants that no seed reports. Every other one must be reported on all seeds.

    The exception is the flipped phase of a wait that guards nothing: it passes or hangs, by which side comes first.
    """
    mutants, survivors = mutants_of(case), []
    for mutant in mutants:
        silent = [seed for seed in SEEDS if report_on(case, mutant, seed) is None]
        if silent == list(SEEDS):
            survivors.append(mutant)
        elif silent:
            guards_nothing = mutant.change == "flip phase" and any(each.line == mutant.line for each in survivors)
            assert guards_nothing, f"{mutant.name} at PTX line {mutant.line} is missed on seeds {silent} only"
            print(f"\n{name}: {mutant.name} is missed on {len(silent)} seeds")
    print(f"\n{name}: {len(mutants) - len(survivors)} reported, {len(survivors)} harmless")
    assert len(mutants) - len(survivors) >= 5
    return survivors


@pytest.mark.parametrize("name", KERNELS)
def test_mutants_of_other_kernels(name):
    build, harmless = KERNELS[name]
    assert {mutant.name for mutant in count_mutants(name, build())} == set(harmless)


@pytest.mark.parametrize("name", OWN_KERNELS)
def test_mutants_of_compiled_kernels(name):
    case = OWN_KERNELS[name]()
    survivors = {f"{mutant.name}: {mutant.neighbours(case.ptx)}" for mutant in count_mutants(name, case)}
    assert not {text for text in survivors if not any(re.search(rule, text) for rule in OWN_HARMLESS)}
