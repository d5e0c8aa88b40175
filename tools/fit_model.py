"""Times the model's candidates for random problems on a GPU, and fits `passes/model/rates.py` to the timings.

python tools/fit_model.py measure timings.json --seed 0 --problems 200   # needs PyTorch and a GPU
python tools/fit_model.py fit timings.json                               # needs SciPy; prints new rates
python tools/fit_model.py check other_timings.json                       # the choice against the quickest
"""

import argparse
import json
import math
import multiprocessing
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from measuring import Setting, measure
from problems import TARGET, Problem, random_problems

from tmajit.passes.model.capacity import Style
from tmajit.passes.model.costs import Pricing
from tmajit.passes.model.cycles import time_of
from tmajit.passes.model.rates import FITTED, RATES
from tmajit.passes.model.sizes import Sizes
from tmajit.passes.model.workload import mapped

CYCLES_PER_MICROSECOND = 1755
LONG_WEIGHT, LONG_CYCLES = 3, 200_000  # long runs count more, as they are timed more closely and are closer to a tie
OUTLIER = 0.04  # past this, a misfit counts less than its square
REGRET, TIE = 0.8, 0.015  # the weight of a wrong choice beside a wrong estimate; how near two estimates are to tie
PRIOR = 0.2  # the pull towards the present rates, since timings cannot tell some of them apart


class Row(NamedTuple):
    problem: Problem
    setting: Setting | None  # None for the vendor's library
    microseconds: float


def rows_in(file):
    def frozen(value):
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    def setting_of(constants, style, parts):
        return Setting(constants, Style(*style), parts)

    return [Row(Problem(*x), own and setting_of(*own), us) for x, own, us in frozen(json.loads(file.read_text()))]


class Fit:
    def __init__(self, rows):
        self.rows = [row for row in rows if row.setting]
        contests = {problem: problem.contest() for problem in dict.fromkeys(row.problem for row in self.rows)}
        sizes = {problem: contest.numbers() for problem, contest in contests.items()}
        members = defaultdict(list)  # rows that one workload prices
        for number, (problem, (_, style, _), _) in enumerate(self.rows):
            contest = contests[problem]
            # Square tiles look alike however their operands lie, so the workload alone does not tell the kind.
            members[problem.kind, contest.workload, style, tuple(contest.straddles)].append(number)
        self.groups = []
        for (*_, style, straddles), numbers in members.items():
            rows = [self.rows[number] for number in numbers]
            (family,) = contests[rows[0].problem].prober.families()
            chosen = [family.choices.index(dict(row.setting.constants)) for row in rows]
            workload = mapped(family.workload, lambda amounts: amounts[chosen])
            parts = np.array([[row.setting.parts] for row in rows])
            fields = zip(*(sizes[row.problem] for row in rows), strict=True)
            extents, spans, *rest = (np.array(field, float).T[..., None] for field in fields)
            self.groups.append((numbers, workload, style, straddles, Sizes(list(extents), list(spans), *rest), parts))
        self.measured = np.array([row.microseconds for row in self.rows]) * CYCLES_PER_MICROSECOND
        places = {problem: place for place, problem in enumerate(contests)}
        self.problems = np.array([places[row.problem] for row in self.rows])
        quickest = np.array([self.measured[self.problems == each].min() for each in places.values()])
        self.behind = np.log(self.measured / quickest[self.problems])
        self.stakes = 1 + LONG_WEIGHT * quickest / (quickest + LONG_CYCLES)

    def errors(self, rates):
        """Logarithms of the estimate over the timing."""
        cycles = np.empty(len(self.rows))
        for numbers, workload, style, straddles, sizes, parts in self.groups:
            costs = Pricing(workload, style, TARGET, rates).costs(straddles)
            cycles[numbers] = time_of(workload, costs, sizes, style, parts).cycles[:, 0]
        return np.log(cycles / self.measured)

    def losses(self, rates):
        """For each problem, the time of the timed candidate with the least estimate, over that of the quickest."""
        estimates = self.errors(rates) + np.log(self.measured)
        groups = (np.flatnonzero(self.problems == each) for each in range(self.problems.max() + 1))
        return np.array([self.measured[x[estimates[x].argmin()]] / self.measured[x].min() for x in groups])

    def regrets(self, errors):
        """For each problem, what the choice would lose, were near ties left to chance."""
        estimates, least = errors + self.behind, np.full(len(self.stakes), np.inf)
        np.minimum.at(least, self.problems, estimates)
        chances = np.exp((least[self.problems] - estimates) / TIE)
        return np.bincount(self.problems, chances * self.behind) / np.bincount(self.problems, chances)

    def misfits(self, errors):
        """The order within a problem matters most, and above all that of its quickest candidates."""
        weights = np.exp(-4 * self.behind) * self.stakes[self.problems]
        means = np.bincount(self.problems, errors * weights) / np.bincount(self.problems, weights)
        misfits = (errors - 0.8 * means[self.problems]) * weights
        return misfits * np.sqrt(2 / (1 + np.hypot(1, misfits / OUTLIER)))

    def best(self):
        from scipy.optimize import least_squares

        start = np.array([getattr(RATES, name) for name in FITTED])

        def rates_at(logarithms):
            return RATES._replace(**dict(zip(FITTED, start * np.exp(logarithms - 1), strict=True)))

        def residuals(logarithms):
            errors = self.errors(rates_at(logarithms))
            regrets = REGRET * np.sqrt((self.regrets(errors) + 1e-3) * self.stakes)
            return np.concatenate([self.misfits(errors), regrets, PRIOR * (logarithms - 1)])

        found = least_squares(residuals, np.ones(len(start)), diff_step=0.02, max_nfev=12)
        return RATES._make(float(f"{rate:.3g}") for rate in rates_at(found.x))


def report(rows):
    by_problem = defaultdict(list)
    for row in rows:
        by_problem[row.problem].append(row)
    losses, speeds = [], []
    for timings in by_problem.values():
        ours = [row.microseconds for row in timings if row.setting]
        losses += [ours[0] / min(ours)] if ours else []
        speeds += [row.microseconds / ours[0] for row in timings if ours and not row.setting]
    print(f"{len(losses)} problems: the choice takes {statistics.mean(losses):.3f} of the quickest candidate's time")
    print(f"speed over the vendor's: geometric mean {statistics.geometric_mean(speeds):.3f}, worst {min(speeds):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["measure", "fit", "check"])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--problems", type=int, default=200)
    parser.add_argument("--also", type=json.loads, default=[], help='more problems, as [["nt", [M, N, K]], ...]')
    parser.add_argument("--seconds", type=float, default=math.inf, help="compile no more after this long")
    parser.add_argument("--workers", type=int, default=multiprocessing.cpu_count())
    options = parser.parse_args()
    if options.action == "measure":
        problems = [*random_problems(options.seed, options.problems), *(Problem(x, tuple(y)) for x, y in options.also)]
        rows = measure(list(dict.fromkeys(problems)), options.workers, options.seconds)
        options.files[0].write_text(json.dumps(rows))
    rows = [row for file in options.files for row in rows_in(file)]
    report(rows)
    if options.action == "fit":
        fit = Fit(rows)
        for rates in (RATES, fit.best()):
            print(f"{rates}\nmean error {np.abs(fit.errors(rates)).mean():.3f}, loss {fit.losses(rates).mean():.3f}")


if __name__ == "__main__":
    main()
