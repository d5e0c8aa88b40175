"""Times some of the model's candidates for each problem, beside the vendor's library. Needs PyTorch and a GPU."""

import math
import multiprocessing
import time
from collections import defaultdict
from functools import cache, partial
from itertools import takewhile
from typing import NamedTuple
from unittest import mock

import numpy as np
from problems import WINDOWS

import tmajit as tj
from tmajit.passes.model.capacity import Style
from tmajit.runtime.planning.probing import values_of

NEAREST, OTHERS = 12, 3  # candidates timed for a problem: the model's best, and some that it puts within twice the time
ROTATED_BYTES = 2**27  # inputs rotate through this much, to miss the L2
ALIGNMENT = 1024
ROUNDS = 2


class Setting(NamedTuple):
    constants: tuple[tuple[str, int], ...]
    style: Style
    parts: int


def jobs_for(problem):
    """The first is the model's choice, and the last, which has no setting, the vendor's."""
    contest, rng = problem.contest(), np.random.default_rng(problem.sizes)
    times = contest.field.times(contest.numbers())[:, 0]
    order = np.argsort(times)
    further = rng.permutation(order[NEAREST : np.searchsorted(times[order], 2 * times.min())])[:OTHERS]
    settings = []
    for (constants, style, *_), _, parts, *_ in (
        contest.ranking[0],
        *(contest.entrant(contest.field[number]) for number in (*order[:NEAREST], *further)),
    ):
        (count,) = values_of([parts], contest.source)
        settings.append(Setting(tuple(constants.items()), style, count))
    return [(problem, setting) for setting in (*dict.fromkeys(settings), None)]


@cache
def copy_of(kernel, style):
    """A kernel remembers its plans, so each style gets its own."""
    return tj.kernel(kernel.fn)


def launch(problem, setting, a, b, c, bias):
    """No schedule asks for heights, or for a stream that may stay whole, so the planner is left no other style."""
    kernel, arguments, constants = problem.call(a, b, c, bias)
    with mock.patch("tmajit.runtime.planning.contest.styles", return_value=[setting.style]):
        copy_of(kernel, setting.style)(*arguments, **constants | dict(setting.constants))
    return c


def by_vendor(problem, one, a, b, c, bias):
    import torch

    if problem.kind in WINDOWS:
        images, filters = a.permute(0, 3, 1, 2), b.permute(0, 3, 1, 2)
        result = torch.nn.functional.conv2d(images, filters, padding=WINDOWS[problem.kind] // 2)
        return result.permute(0, 2, 3, 1).reshape(c.shape)
    if problem.kind == "float8":
        return torch._scaled_mm(a, b, one, one, out_dtype=c.dtype)
    return torch._addmm_activation(bias, a, b, use_gelu=True) if problem.kind == "gelu" else a @ b


class Pools:
    """Every problem's arrays are views of these."""

    def __init__(self, problems):
        import torch

        nbytes = max(max(ROTATED_BYTES + each.nbytes, 2 * each.nbytes) for each in problems) + 256 * ALIGNMENT
        self.inputs = {tj.bfloat16: torch.randn(nbytes // 2, device="cuda", dtype=torch.bfloat16)}
        if any(each.kind == "float8" for each in problems):
            self.inputs[tj.float8_e4m3fn] = self.inputs[tj.bfloat16].to(torch.float8_e4m3fn).repeat(2)
        self.results, self.one = torch.empty_like(self.inputs[tj.bfloat16]), torch.ones((), device="cuda")

    def sets(self, problem):
        """All have one result, as an allocator gives the vendor's library the same block on each call."""
        *operands, result = problem.specs()
        found, start, target = [], 0, self.results.as_strided(result.shape, result.strides)
        for _ in range(min(max(2, ROTATED_BYTES // problem.nbytes + 1), 32)):
            arrays = []
            for spec in operands:
                pool = self.inputs[spec.dtype]
                arrays.append(pool.as_strided(spec.shape, spec.strides, start // spec.dtype.itemsize))
                start += math.ceil(arrays[-1].nbytes / ALIGNMENT) * ALIGNMENT
            found.append((*arrays, target, self.inputs[tj.bfloat16][: result.shape[1]]))
        return found


def is_right(problem, setting, run, arrays, one):
    import torch

    arrays[2].zero_()
    try:
        got = run(*arrays)
        if problem.kind == "float8" and problem.sizes[1] % 16:  # which cuBLAS refuses
            want = arrays[0].to(torch.bfloat16) @ arrays[1].to(torch.bfloat16)
        else:
            want = by_vendor(problem, one, *arrays)
    except (tj.Error, RuntimeError) as error:
        print(f"{setting} is refused for {problem}: {error!r:.200}", flush=True)
        return False
    if not (is_close := bool((got - want).norm(dtype=torch.float32) < 0.01 * want.norm(dtype=torch.float32))):
        print(f"{setting} is wrong for {problem}", flush=True)
    return is_close


def microseconds(graph):
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    graph.replay()
    graph.replay()
    end.record()
    end.synchronize()
    time.sleep(start.elapsed_time(end) / 1000)  # or the card, which is power-bound, lowers its clock
    return start.elapsed_time(end) * 500


def timed(jobs, deadline, ready, turn):
    """Runs in a process of its own. All compile at once, and then each has the GPU to itself."""
    import torch

    try:
        pools = Pools([problem for problem, _ in jobs])
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())
        memory, graphs = torch.cuda.graph_pool_handle(), []
        for problem, setting in takewhile(lambda _: time.time() < deadline, jobs):
            run = partial(launch, problem, setting) if setting else partial(by_vendor, problem, pools.one)
            sets = pools.sets(problem)
            if not is_right(problem, setting, run, sets[0], pools.one):
                continue
            if problem.nbytes > ROTATED_BYTES:
                torch.cuda.empty_cache()  # the workers share the card's memory
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(memory)
            for arrays in sets:
                run(*arrays)
            graph.capture_end()
            graphs.append((problem, setting, graph, len(sets)))
        torch.cuda.synchronize()
    finally:
        ready.wait()  # or the others would wait for ever
    with turn:
        rounds = [[microseconds(graph) / count for *_, graph, count in graphs] for _ in range(ROUNDS)]
    return [(problem, setting, min(times)) for (problem, setting, *_), *times in zip(graphs, *rounds, strict=True)]


def measure(problems, workers, seconds):
    """Gives each job with its microseconds, in the order of `jobs_for`."""
    deadline = time.time() + seconds
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(workers) as pool:
        listed = pool.map(jobs_for, problems, 1)
        jobs, place = [job for some in listed for job in some], {x: n for some in listed for n, x in enumerate(some)}
        shares = defaultdict(list)  # by what is compiled
        for problem, setting in jobs:
            shares[problem.kind, setting and setting._replace(parts=None)].append((problem, setting))
        # Should time run out, what is lost is what the model likes least.
        groups = sorted(shares.values(), key=lambda group: min(place[job] * bool(job[1]) for job in group))
        ready, turn = manager.Barrier(workers), manager.Lock()
        shared_out = ([job for group in groups[each::workers] for job in group] for each in range(workers))
        print(f"{len(jobs)} timings of {len(shares)} kernels", flush=True)
        outcomes = [pool.apply_async(timed, (own, deadline, ready, turn)) for own in shared_out]
        rows = []
        for outcome in outcomes:
            try:
                rows += outcome.get()
            except RuntimeError as error:  # PyTorch's; the other workers' timings still count
                print(f"a worker failed: {error}", flush=True)
    order = {job: number for number, job in enumerate(jobs)}
    return sorted(rows, key=lambda row: order[row[:2]])
