"""Times the model's candidates for random products on a GPU, and fits `passes/model/rates.py` to the timings.

python tools/fit_model.py measure timings.json --seed 0 --shapes 200     # needs PyTorch and a GPU
python tools/fit_model.py fit timings.json                               # needs SciPy; prints new rates
python tools/fit_model.py check other_timings.json                       # the choice against the quickest
"""

import argparse
import json
import math
import multiprocessing
import statistics
import time
from collections import defaultdict
from itertools import takewhile
from pathlib import Path

import numpy as np

import tmajit as tj
from tmajit.ir.hardware.targets import target_named
from tmajit.passes.model.capacity import Style
from tmajit.passes.model.costs import Pricing
from tmajit.passes.model.cycles import time_of
from tmajit.passes.model.rates import FITTED, RATES
from tmajit.passes.model.sizes import Sizes
from tmajit.passes.model.workload import mapped
from tmajit.runtime.kernel import request_of
from tmajit.runtime.planning.probing import values_of

TARGET = target_named("sm_90a")
CYCLES_PER_MICROSECOND = 1755
NEAREST, OTHERS = 16, 6  # candidates timed for a shape: the model's best, and some that it puts within twice the time
MOST_FLOPS, MOST_BYTES = 4e11, 2**28
PRIOR = 0.1  # the pull towards the present rates, since timings cannot tell some of them apart
ROTATED_BYTES = 2**27  # inputs rotate through this much, to miss the L2


@tj.kernel
def matmul(a, b, c, *, BM=tj.auto, BN=tj.auto, BK=tj.auto):
    for m, n in tj.tiles(c.shape, (BM, BN)):
        acc = tj.zeros((BM, BN))
        for k in range(0, a.shape[1], BK):
            acc += tj.load(a, (m, k), (BM, BK)) @ tj.load(b, (k, n), (BK, BN))
        tj.store(c, (m, n), acc)


def random_shapes(seed, count):
    rng, shapes = np.random.default_rng(seed), []

    def size(least, most, grains):
        value, grain = 2 ** rng.uniform(math.log2(least), math.log2(most)), rng.choice(grains)
        return int(round(value / grain) * grain) if value >= grain else math.ceil(value / min(grains)) * min(grains)

    while len(shapes) < count:
        m, n = size(2, 32768, [1, 1, 16, 256]), size(32, 32768, [8, 64, 256, 256, 1024])
        k = size(128, 32768, [8, 64, 256, 256, 1024, 1024])
        if 2 * m * n * k <= MOST_FLOPS and 2**20 <= 2 * (m * k + n * k + m * n) <= MOST_BYTES:
            shapes.append((m, n, k))
    return shapes


def contest_for(m, n, k):
    specs = [tj.TensorSpec(*each) for each in (((m, k), tj.bfloat16), ((k, n), tj.bfloat16, (1, k)))]
    call, _ = matmul._compile_request((*specs, tj.TensorSpec((m, n), tj.bfloat16)), {"target": TARGET.name})
    return matmul._planner(request_of(call)).contest(0)


def sizes_of(shapes):
    m, n, k = np.array(shapes, float).T[..., None]
    return Sizes([m, n], [k], 2 * (m * k + n * k + m * n) // 1024, np.full_like(m, TARGET.sms))


def setting_of(candidate, shape):
    """The tile, the cluster, whether ping-pong, and the number of parts."""
    style = candidate.style
    _, parts = time_of(candidate.workload, candidate.costs, sizes_of([shape]), None if style.is_split else 1)
    return tuple(candidate.constants.values()), style.cluster, style.pingpong, int(np.squeeze(parts))


def settings_for(shape):
    contest, rng = contest_for(*shape), np.random.default_rng(shape)
    times = contest.field.times(sizes_of([shape]))[:, 0]
    order = np.argsort(times)
    further = rng.permutation(order[NEAREST : np.searchsorted(times[order], 2 * times.min())])[:OTHERS]
    chosen = contest.ranking[0]
    (parts,) = values_of([chosen.parts], contest.source)
    first = (*setting_of(chosen.candidate, shape)[:3], parts)
    others = (setting_of(contest.field[number], shape) for number in (*order[:NEAREST], *further))
    return [(shape, setting) for setting in dict.fromkeys([first, *others])]


def launch(setting, a, b, c):
    if setting is None:
        return c.addmm_(a, b, beta=0)
    (BM, BN, BK), cluster, pingpong, parts = setting
    return matmul(a, b, c, BM=BM, BN=BN, BK=BK, schedule=tj.Schedule(cluster=cluster, pingpong=pingpong, split=parts))


def elements_of(shape):
    m, n, k = shape
    return (m * k + n * k + m * n) // 512 * 512 + 1024


def operand_sets(shape, pool, results):
    (m, n, k), apart = shape, elements_of(shape)
    count = min(max(2, ROTATED_BYTES // (2 * apart) + 1), 32)
    second = m * k // 512 * 512 + 512
    return [
        (pool[at:][: m * k].view(m, k), pool[at + second :][: n * k].view(n, k).T, results[at:][: m * n].view(m, n))
        for at in range(0, count * apart, apart)
    ]


def is_right(shape, setting, a, b, c):
    try:
        launch(setting, a, b, c.zero_())
    except tj.Error as error:
        print(f"{setting} is refused for {shape}: {error.rule}", flush=True)
        return False
    want = a[-64:].float() @ b[:, -64:].float()
    if not (is_close := bool((c[-64:, -64:] - want).norm() < 0.01 * want.norm())):
        print(f"{setting} is wrong for {shape}", flush=True)
    return is_close


def timed(jobs, deadline, ready, turn):
    """Runs in a process of its own. All compile at once, and then each has the GPU to itself."""
    import torch

    try:
        elements = max(ROTATED_BYTES, *(2 * elements_of(shape) for shape, _ in jobs))
        pool, results = (torch.randn(elements, device="cuda", dtype=torch.bfloat16) for _ in range(2))
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())
        memory, graphs = torch.cuda.graph_pool_handle(), []
        for shape, setting in takewhile(lambda _: time.time() < deadline, jobs):
            operands = operand_sets(shape, pool, results)
            if not is_right(shape, setting, *operands[0]):
                continue
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(memory)
            for each in operands:
                launch(setting, *each)
            graph.capture_end()
            graphs.append((shape, setting, graph, len(operands)))
        torch.cuda.synchronize()
    finally:
        ready.wait()  # or the others would wait for ever
    rows = []
    with turn:
        for shape, setting, graph, sets in graphs:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()
            start.record()
            graph.replay()
            graph.replay()
            end.record()
            end.synchronize()
            rows.append({"shape": shape, "setting": setting, "us": start.elapsed_time(end) * 500 / sets})
            time.sleep(start.elapsed_time(end) / 1000)  # or the card, which is power-bound, lowers its clock
    return rows


def measure(shapes, workers, seconds):
    """A shape's first row is the model's choice, and one without a setting is cuBLAS."""
    deadline = time.time() + seconds
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(workers) as pool:
        jobs = [job for some in pool.map(settings_for, shapes) for job in some]
        shares = defaultdict(list)  # by what is compiled
        for shape, setting in jobs:
            shares[*setting[:3], setting[3] > 1].append((shape, setting))
        groups = sorted([*shares.values(), [(shape, None) for shape in shapes]], key=len, reverse=True)
        ready, turn = manager.Barrier(workers), manager.Lock()
        shared_out = ([job for group in groups[each::workers] for job in group] for each in range(workers))
        parts = [(own, deadline, ready, turn) for own in shared_out]
        print(f"{len(jobs)} timings of {len(shares)} kernels", flush=True)
        outcomes = [pool.apply_async(timed, each) for each in parts]
        rows = []
        for outcome in outcomes:
            try:
                rows += outcome.get()
            except RuntimeError as error:  # PyTorch's; the other workers' timings still count
                print(f"a worker failed: {error}", flush=True)
    order = {job: place for place, job in enumerate(jobs)}
    return sorted(rows, key=lambda row: order.get((row["shape"], row["setting"]), len(order)))


class Fit:
    def __init__(self, rows):
        self.rows = [row for row in rows if row["setting"]]
        prober = contest_for(4096, 4096, 4096).prober
        (family,) = prober.families()
        places = {tuple(choice.values()): place for place, choice in enumerate(family.choices)}
        members = defaultdict(list)
        for number, row in enumerate(self.rows):
            _, cluster, pingpong, parts = row["setting"]
            members[Style(tuple(cluster), pingpong, parts > 1), row["shape"][2] % 64 != 0].append(number)
        self.groups = []
        for (style, straddles), numbers in members.items():
            rows = [self.rows[number] for number in numbers]
            chosen = [places[tuple(row["setting"][0])] for row in rows]
            workload = mapped(family.workload, lambda amounts: amounts[chosen])
            parts = np.array([[row["setting"][3]] for row in rows]) if style.is_split else 1
            flags = [straddles and each.is_load for each in workload.transfers]
            self.groups.append((numbers, workload, style, flags, sizes_of([row["shape"] for row in rows]), parts))
        self.measured = np.array([row["us"] for row in self.rows]) * CYCLES_PER_MICROSECOND
        self.shapes = np.unique([row["shape"] for row in self.rows], axis=0, return_inverse=True)[1].ravel()

    def errors(self, rates):
        """Logarithms of the estimate over the timing."""
        cycles = np.empty(len(self.rows))
        for numbers, workload, style, flags, sizes, parts in self.groups:
            costs = Pricing(workload, style, TARGET, rates).costs(flags)
            cycles[numbers] = time_of(workload, costs, sizes, parts)[0][:, 0]
        return np.log(cycles / self.measured)

    def losses(self, rates):
        """For each shape, the time of the timed candidate with the least estimate, over that of the quickest."""
        estimates = self.errors(rates) + np.log(self.measured)
        groups = (np.flatnonzero(self.shapes == shape) for shape in range(self.shapes.max() + 1))
        return np.array([self.measured[x[estimates[x].argmin()]] / self.measured[x].min() for x in groups])

    def best(self):
        """Only the order within a shape matters, and most of all that of its quickest candidates."""
        from scipy.optimize import least_squares

        start, counts = np.array([getattr(RATES, name) for name in FITTED]), np.bincount(self.shapes)
        quickest = np.array([self.measured[self.shapes == shape].min() for shape in range(len(counts))])
        weights = (quickest[self.shapes] / self.measured) ** 2

        def rates_at(logarithms):
            return RATES._replace(**dict(zip(FITTED, start * np.exp(logarithms - 1), strict=True)))

        def residuals(logarithms):
            errors = self.errors(rates_at(logarithms))
            means = np.bincount(self.shapes, errors * weights) / np.bincount(self.shapes, weights)
            return np.concatenate([(errors - 0.8 * means[self.shapes]) * weights, PRIOR * (logarithms - 1)])

        found = least_squares(residuals, np.ones(len(start)), loss="soft_l1", f_scale=0.04, diff_step=0.02, max_nfev=40)
        return RATES._make(float(f"{rate:.3g}") for rate in rates_at(found.x))


def report(rows):
    by_shape = defaultdict(list)
    for row in rows:
        by_shape[tuple(row["shape"])].append(row)
    losses, speeds = [], []
    for timings in by_shape.values():
        ours = [row["us"] for row in timings if row["setting"]]
        losses += [ours[0] / min(ours)] if ours else []
        speeds += [row["us"] / ours[0] for row in timings if ours and not row["setting"]]
    print(f"{len(losses)} shapes: the choice takes {statistics.mean(losses):.3f} of the quickest candidate's time")
    print(f"speed over cuBLAS: geometric mean {statistics.geometric_mean(speeds):.3f}, worst {min(speeds):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["measure", "fit", "check"])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shapes", type=int, default=200)
    parser.add_argument("--also", type=json.loads, default=[], help="more shapes, as [[M, N, K], ...]")
    parser.add_argument("--seconds", type=float, default=math.inf, help="compile no more after this long")
    parser.add_argument("--workers", type=int, default=multiprocessing.cpu_count())
    options = parser.parse_args()
    if options.action == "measure":
        shapes = [*random_shapes(options.seed, options.shapes), *map(tuple, options.also)]
        options.files[0].write_text(json.dumps(measure(list(dict.fromkeys(shapes)), options.workers, options.seconds)))
    rows = [row for file in options.files for row in json.loads(file.read_text())]
    report(rows)
    if options.action == "fit":
        fit = Fit(rows)
        for rates in (RATES, fit.best()):
            print(f"{rates}\nmean error {np.abs(fit.errors(rates)).mean():.3f}, loss {fit.losses(rates).mean():.3f}")


if __name__ == "__main__":
    main()
