"""Every mutant of a correct kernel is reported on every seed, unless this file says why it is harmless.

The quick run samples each kind of change. The thorough run takes every mutant, on TMAJIT_MUTANT_SEEDS seeds, and
prints its counts under `-s`.
"""

import os
import random
import re
from functools import cache

import pytest
from sim import cases, own_cases
from sim.mutants import CHANGES, mutants_of, report_on

from tmajit.backends.sim.shadow_memory import Shadow

# A fault that is reported only when the order of the warps exposes it passes on some seeds, so one seed shows nothing.
QUICK_SEEDS = 4
THOROUGH_SEEDS = max(int(os.environ.get("TMAJIT_MUTANT_SEEDS", QUICK_SEEDS)), QUICK_SEEDS)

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
    "paired block-scaled matmul, sm_100a": own_cases.paired_scaled_matmul,
    "chained dots, sm_90a": lambda: own_cases.chained_dots("sm_90a"),
    "chained dots, sm_100a": lambda: own_cases.chained_dots("sm_100a"),
}
# The compiler's output moves as it improves, so its harmless mutants are known by the instructions around them.
BY_OTHER_RING = "the loader has since waited for a later slot of the inner loop's ring, which frees this slot too"
ALWAYS_OPEN = "this barrier is always open: waiting on it only keeps ptxas from hoisting the wgmma wait"
BY_NEXT_CHUNK = "the next chunk's wait covers this load too, in time"
OWN_HARMLESS = {
    r"<barrier.cluster> barrier.cluster tcgen05.alloc": "it waits for the peer; simulated blocks start together",
    r"drop tcgen05 wait 0: .*<tcgen05.wait::ld> cp.async": BY_NEXT_CHUNK,
    r"mbarrier.arrive tcgen05.ld <tcgen05.wait::ld> cp.async": BY_NEXT_CHUNK,
    r"bar.sync tcgen05.fence::after\w+ <mbarrier.try_wait> \S+ tcgen05.mma": "all releases precede the barrier",
    r"try_wait tcgen05.fence::after\w+ (bar.warp mbarrier.arrive )?<bar.warp>": "only the finished MMA read the slot",
    r"drop mbarrier wait .*<mbarrier.try_wait> wgmma.wait_group": ALWAYS_OPEN,
    r"raise arrival count 0:": ALWAYS_OPEN,
    r"drop barrier .* cp.async <bar.sync> mbarrier.try_wait": "it takes up the last turn's arrival, and guards no data",
    r"drop mbarrier wait .*<mbarrier.try_wait> cp.async mbarrier.arrive mbarrier.try_wait": BY_OTHER_RING,
    r"arrive without commit .*tcgen05.commit tcgen05.commit <tcgen05.commit>": BY_OTHER_RING,
    r"<mbarrier.try_wait> tcgen05.fence::before\w+ barrier.cluster": "the last accumulator follows every release",
    r"try_wait <fence.proxy> mbarrier.arrive": "the first block's fence is taken to cover its peer's copies too",
    r"mbarrier.init <fence.proxy>": "TMA signals an mbarrier through the generic proxy, so the barrier is enough",
    r"<tcgen05.fence::\w+>( \S+){0,3} tcgen05.dealloc": "waits and a barrier put all accesses before the release",
    r"fence.mbarrier_init <tcgen05.fence::before": "the address travels as ordinary shared data",
    r"(bar.sync|barrier.cluster) <tcgen05.fence::after": "no access to tensor memory comes before this barrier",
    r"<tcgen05.fence::after\w+> mbarrier.try_wait tcgen05.fence::after": "the next fence comes before the next MMA",
    r"<tcgen05.fence::after\w+> tcgen05.mma": "this wait is for TMA's data; an earlier fence covers the accumulator",
    r"<(tcgen05.wait::\w+)>.* \1": "the next wait comes before the arrival, and covers this access too",
    r"wgmma.wait_group mbarrier.arrive <bar.warp>": "the whole warp has just waited for the slot's last reader",
    r"tcgen05.fence::before\w+ <bar.warp>": "the whole warp has just waited for its tensor-memory accesses together",
}


# The quick run takes each change from the first kernel of each list that it applies to.
SAMPLED = [
    ["pair gemm", "cluster gemm", "triton matmul on cp.async, sm_90a"],
    ["matmul, sm_90a", "matmul, sm_100a"],
]


@cache
def mutated(name):
    case = OWN_KERNELS[name]() if name in OWN_KERNELS else KERNELS[name][0]()
    return case, mutants_of(case)


def is_excused(name, mutant):
    if name in KERNELS:
        return mutant.name in KERNELS[name][1]
    text = f"{mutant.name}: {mutant.neighbours(mutated(name)[0].ptx)}"
    return any(re.search(rule, text) for rule in OWN_HARMLESS)


def missed_on(name, mutant, seeds):
    """The seeds on which the mutant goes unreported, and gives the right result."""
    return [seed for seed in seeds if report_on(mutated(name)[0], mutant, seed) is None]


def assert_always_reported(name, mutant, seeds):
    missed = missed_on(name, mutant, seeds)
    assert not missed, f"{name}: {mutant.name}, at PTX line {mutant.line}, is missed on seeds {missed}"


def sample(change, names, chance):
    for name in names:
        if harmful := [each for each in mutated(name)[1] if each.change == change and not is_excused(name, each)]:
            return name, chance.choice(harmful)
    return None


@pytest.mark.parametrize("change", [change for change, _, _ in CHANGES])
def test_each_kind_of_change_is_reported_on_every_seed(change):
    chance = random.Random(change)
    picks = [pick for names in SAMPLED if (pick := sample(change, names, chance))]
    assert picks
    for name, mutant in picks:
        assert_always_reported(name, mutant, chance.sample(range(1000), QUICK_SEEDS))


def test_the_check_fails_if_races_go_unseen_on_one_seed(monkeypatch):
    name, mutant = sample("drop tcgen05 fence", SAMPLED[0], random.Random(0))

    def seeds():
        yield from (0, 1)
        monkeypatch.setattr(Shadow, "_report", lambda *_: None)
        yield 2

    with pytest.raises(AssertionError, match=r"is missed on seeds \[2\]"):
        assert_always_reported(name, mutant, seeds())


@pytest.mark.thorough
@pytest.mark.parametrize("name", [*KERNELS, *OWN_KERNELS])
def test_every_mutant(name):
    seeds, mutants, harmless = range(THOROUGH_SEEDS), mutated(name)[1], []
    for mutant in mutants:
        if not is_excused(name, mutant):
            assert_always_reported(name, mutant, seeds)
        elif len(missed := missed_on(name, mutant, seeds)) == len(seeds):
            harmless.append(mutant)
        elif missed:  # the flipped phase of a wait that guards nothing passes or hangs, by which side comes first
            guards_nothing = mutant.change == "flip phase" and any(each.line == mutant.line for each in harmless)
            assert guards_nothing, f"{mutant.name}, at PTX line {mutant.line}, is missed on seeds {missed} only"
    print(f"\n{name}: {len(mutants) - len(harmless)} reported, {len(harmless)} harmless")
    assert len(harmless) < len(mutants) / 2
    if name in KERNELS:
        assert {mutant.name for mutant in harmless} == set(KERNELS[name][1])
