"""The command: `PYTHONPATH=tests python -m fuzz --help`."""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter, defaultdict

from harness import GPU

from fuzz.campaign import SIMULATED, case_for, run_campaign
from fuzz.check import check
from fuzz.generator import is_pipeline
from fuzz.shrink import shrink
from tmajit.ir.hardware.targets import TARGETS

_REPORT_EVERY = 500


def _seeds(text):
    first, _, stop = text.partition(":")
    return range(int(first), int(stop) if stop else int(first) + 1)


def _parser():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description="Checks random tile programs.")
    parser.add_argument("seeds", type=_seeds, nargs="+", help="seeds, or ranges as FIRST:STOP")
    parser.add_argument("--on", nargs="+", choices=[*TARGETS, GPU], default=SIMULATED, help="seeds take these in turn")
    parser.add_argument("--pipelines", action="store_true", help="take only the seeds that make loops of dots")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    parser.add_argument("--seconds", type=float, help="start no program after this long")
    parser.add_argument("--patience", type=float, default=120, help="seconds after which one program counts as a hang")
    parser.add_argument("--assemble", type=int, default=0, metavar="N", help="also run ptxas on every Nth program")
    parser.add_argument("--show", action="store_true", help="print each program and its outcome")
    parser.add_argument("--shrink", action="store_true", help="like --show, but make a failing program smaller first")
    return parser


def _inspect(seed, options):
    case, place = case_for(seed, options.on)
    outcome = check(case, place, assemble=bool(options.assemble))
    if outcome.kind and options.shrink:
        case, outcome = shrink(case, place, outcome)
    verdict = f"{outcome.kind} ({outcome.plan})\n{outcome.detail}" if outcome.kind else f"passed {outcome.features}"
    print(f"seed {seed} on {place}\n{case}\n{verdict}\n", flush=True)
    return not outcome.kind


def _campaign(seeds, options):
    started, counts, failures = time.monotonic(), Counter(), defaultdict(list)

    def report():
        features = ", ".join(f"{name} {count}" for name, count in counts.most_common())
        failed = sum(map(len, failures.values()))
        print(f"{time.monotonic() - started:.0f} s: {features}; failed {failed}", flush=True)

    settings = options.on, options.jobs, options.seconds, options.patience, options.assemble
    for seed, outcome in run_campaign(seeds, *settings):
        counts.update(["programs", options.on[seed % len(options.on)], *outcome.features])
        if outcome.kind:
            failures[outcome.kind].append(seed)
            print(f"seed {seed}: {outcome.kind} ({outcome.plan})\n{outcome.detail}", flush=True)
        if counts["programs"] % _REPORT_EVERY == 0:
            report()
    for kind, failed in failures.items():
        print(f"{kind}: {' '.join(map(str, sorted(failed)))}")
    report()
    return not failures


def main():
    options = _parser().parse_args()
    seeds = [seed for each in options.seeds for seed in each if is_pipeline(seed) or not options.pipelines]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TMAJIT_CACHE_DIR"] = cache
        if options.show or options.shrink:
            verdicts = [_inspect(seed, options) for seed in seeds]
            return all(verdicts)
        return _campaign(seeds, options)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
