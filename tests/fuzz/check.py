"""Runs a case through `reference`, the plain plan and the tuned plan, and compares every byte of every buffer."""

import re
import traceback
import warnings
from functools import cache
from typing import NamedTuple

import numpy as np
from harness import BY_WARPS, GPU, Runner, run_on_gpu

import tmajit as tj
from tmajit.backends.cuda import toolkit

PLANS = ("plain", "tuned")
_MAX_STEPS = 400_000  # per warp: far above any generated program, so only a hang reaches it
_DOES_NOT_FIT = re.compile(r"needs \d+ (bytes of shared memory|registers|columns of tensor memory)")


class Outcome(NamedTuple):
    """`kind` names a failure without its particulars, so that the shrinker can tell whether it is still the same."""

    kind: str | None = None
    plan: str | None = None
    detail: str = ""
    features: tuple[str, ...] = ()  # what the tuned plan used


_FEATURES = {
    "split loop": "the loop is split",
    "stream-K": r"\(stream-K\)",
    "parts in a cluster": "meet in their cluster",
    "producer role": "role load",
    "tensor cores": r"wgmma|tcgen05|mma.sync",
    "cp.async ahead": "copies start",
    "bfloat16 pieces": "pieces",
    "TMA load": r"(load|gather) of \w+: TMA",
    "skewed operand": r"TMA \(skewed",
    "TMA store": r"(store|scatter) of \w+: TMA",
    "cluster": "clusters of",
    "multicast or pair": r"multicast to|pair of blocks",
    "ping-pong": "ping-pong:",
    "deferred store": "during the next tile's dots",
    "rotated loop": "loop is rotated",
    "three dots or more": "issue dot 3",
    "swapped operands": "as its transpose",
}


def check(case, place, plans=PLANS, assemble=False):
    """`place` is a target to simulate, or GPU."""
    try:
        kernel = case.kernel()
        expected, arguments = case.arguments()
        kernel.reference(*arguments)
    except Exception as error:
        return _failure("reference", error)
    features = ()
    for plan in plans:
        memories, arguments = case.arguments()
        schedule = tj.Schedule(plan=plan, **getattr(case, plan))
        try:
            with warnings.catch_warnings(action="ignore", category=tj.PerformanceWarning):
                built = _run(kernel, arguments, schedule, case, place)
            if assemble:
                for launch in built.launches:
                    toolkit.assemble(launch.ptx, built.target)
                    assert launch.stages  # looking at them verifies each
        except Exception as error:
            may_not_fit = plan == "tuned" or (_gpu_target() if place == GPU else place) in BY_WARPS
            if may_not_fit and isinstance(error, tj.CompileError) and _DOES_NOT_FIT.search(error.rule):
                return Outcome(features=("schedule does not fit",))
            return _failure(plan, error)
        if difference := _difference(case, memories, expected):
            return Outcome("wrong result", plan, f"{difference}\n{built.explain()}")
        explanation = "\n".join(launch.program.explanation for launch in built.launches)
        features = tuple(name for name, pattern in _FEATURES.items() if re.search(pattern, explanation))
    return Outcome(features=features)


def _run(kernel, arguments, schedule, case, place):
    if place == GPU:
        run_on_gpu(kernel, *arguments, schedule=schedule)
        return kernel.compile(*arguments, schedule=schedule, target=_gpu_target())
    with tj.simulate(target=place, seed=case.seed, sms=case.sms, max_steps=_MAX_STEPS):
        kernel(*arguments, schedule=schedule)
    return kernel.compile(*arguments, schedule=schedule, target=place)


@cache
def _gpu_target():
    return Runner(GPU).target


def _failure(plan, error):
    if isinstance(error, tj.Error):
        summary = re.sub(r"`\w+`|\d+", "_", error.rule)[:40]
        return Outcome(f"{type(error).__name__}: {summary}", plan, str(error))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return Outcome(
        f"{type(error).__name__} in {frame.name}", plan, "".join(traceback.format_exception(error, limit=-6))
    )


def _difference(case, memories, expected):
    """Guards and gaps hold numbers too, so comparing values covers them. Only the sign of a zero is free."""
    for number, (actual, wanted) in enumerate(zip(memories, expected, strict=True)):
        if len(wrong := np.flatnonzero(actual != wanted)):
            names = [name for name, view in case.parameters.items() if getattr(view, "buffer", None) == number]
            first = wrong[:8]
            return f"{len(wrong)} elements differ around {names}: at {first}, {actual[first]} for {wanted[first]}"
    return None
