"""Checks and times the suites on a GPU, each contender beside its peers. Needs PyTorch and Triton.

python benchmarks/run.py [SUITE ...] [--burst] [--json FILE]
"""

import argparse
import importlib.metadata
import json
import statistics
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "examples"))

import library
import programs
import torch
import user_kernels
from cases import measure

SUITES = {suite.__name__: suite for suite in programs.SUITES + library.SUITES + user_kernels.SUITES}


def ratios(row, name, kinds):
    """Speed over the baseline's, which is the row's first contender."""
    return [next(iter(row[kind].values())) / row[kind][name] for kind in kinds]


def table_row(row, kinds):
    baseline, *others = row["chosen"]
    rates = [row["work"] / row[kind][baseline] / 1e6 for kind in kinds]
    cells = [row["label"], " / ".join(f"{rate:.3g}" if rate < 100 else f"{rate:.0f}" for rate in rates)]
    for name in others:
        choice = f" ({row['chosen'][name]})" if row["chosen"][name] else ""
        cells.append(" / ".join(f"{ratio:.3f}" for ratio in ratios(row, name, kinds)) + choice)
    return "| " + " | ".join(cells) + " |"


def run_suite(name, kinds, verbose):
    rows = []
    for case in SUITES[name]():
        rows.append(measure(case, kinds, verbose))
        baseline, *others = case.contenders
        if len(rows) == 1:
            print(f"\n{name}, {' / '.join(kinds)}\n\n| Case | {baseline}, {case.unit} | {' | '.join(others)} |")
            print("|---" * (2 + len(others)) + "|")
        print(table_row(rows[-1], kinds), flush=True)
    columns = [zip(*(ratios(row, name, kinds) for row in rows), strict=True) for name in others]
    means = [" / ".join(f"{statistics.geometric_mean(values):.3f}" for values in column) for column in columns]
    print(f"| Geometric mean | | {' | '.join(means)} |")
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--burst", action="store_true", help="skip the sustained samples, which take most of the time")
    parser.add_argument("--verbose", action="store_true", help="print the microseconds of every configuration tried")
    parser.add_argument("--json", type=Path, help="write all results to this file")
    options = parser.parse_args()
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")
    results = {
        "card": torch.cuda.get_device_name(),
        "versions": {name: importlib.metadata.version(name) for name in ("torch", "triton", "llvmlite")},
        "suites": {},
    }
    print(results["card"], results["versions"], "cuDNN", torch.backends.cudnn.version())
    for name in options.suites or SUITES:
        results["suites"][name] = run_suite(
            name, ["burst"] if options.burst else ["sustained", "burst"], options.verbose
        )
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
