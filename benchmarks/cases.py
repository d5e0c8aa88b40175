"""What a benchmark case is, and how one is checked and timed."""

from collections.abc import Callable
from dataclasses import dataclass, field

import timing
import torch

TOLERANCE = 6e-3  # of the norm: bfloat16 rounding of the output alone gives 2e-3
ROUNDING = 2**-6  # of an element: both sides may have rounded it to bfloat16, twice
SUMMATION = 2**-4  # of its row's root mean square, which stands for its terms, since the inputs are random


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


@dataclass
class Case:
    """A contender is a function of the input set's number that returns its result. The first one is the baseline.

    A dict in a contender's place holds its configurations: a short round picks the quickest.
    """

    label: str
    work: float  # floating-point operations or bytes, per call
    unit: str
    sets: int
    expected: Callable[[], torch.Tensor]  # for set 0, in float32
    contenders: dict
    reset: Callable[[], object] = lambda: None  # poisons the output, or restores what a call updates in place
    tolerance: float = TOLERANCE
    terms_cancel: bool = True  # if not, even the smallest element must be right to its own rounding
    unchecked: tuple = field(default_factory=tuple)  # contenders that do other work, as a ceiling does
    then: dict = field(default_factory=dict)  # by contender, what it does to the expected result besides


def checked_error(label, result, expected, tolerance=TOLERANCE, terms_cancel=True):
    """The norm shows a slight error that is everywhere, and the elements a gross one that is in few places."""
    difference = (result.float().reshape(expected.shape) - expected).abs()
    allowed = ROUNDING * expected.abs()
    if terms_cancel:
        allowed += SUMMATION * expected.square().mean(-1, keepdim=True).sqrt()
    error, wrong = (difference.norm() / expected.norm()).item(), (~(difference <= allowed)).sum().item()
    if wrong or not error < tolerance:
        raise SystemExit(f"{label} is wrong in {wrong} of {expected.numel()} elements, and by {error:.2g} of the norm")
    return error


def measure(case, kinds, verbose=False):
    """Checks every contender, then times them. Returns plain data."""
    case.reset()
    expected = case.expected()
    recordings, chosen, errors = {}, {}, {}
    for name, contender in case.contenders.items():
        configurations = contender if isinstance(contender, dict) else {"": contender}
        for configuration, launch in configurations.items():
            if name not in case.unchecked:
                case.reset()
                label, wanted = f"{case.label}: {name} {configuration}", case.then.get(name, torch.clone)(expected)
                errors[name] = checked_error(label, launch(0), wanted, case.tolerance, case.terms_cancel)
        tried = {key: timing.Recording(launch, case.sets) for key, launch in configurations.items()}
        times = timing.burst(tried, rounds=1) if len(tried) > 1 else dict.fromkeys(tried, 0)
        if verbose and len(tried) > 1:
            print("   ", name, "  ".join(f"{key}: {times[key]:.1f}" for key in sorted(times, key=times.get)))
        chosen[name] = min(times, key=times.get)
        recordings[name] = tried[chosen[name]]
    microseconds = {kind: getattr(timing, kind)(recordings) for kind in kinds}
    return {
        "label": case.label,
        "work": case.work,
        "unit": case.unit,
        "chosen": chosen,
        "errors": errors,
        **microseconds,
    }
