"""Runs many seeds in worker processes, so that a hang or a crash costs one program and not the campaign."""

import gc
import multiprocessing
import time
from multiprocessing.connection import wait

from harness import GPU

from fuzz.check import Outcome, check
from fuzz.generator import generate, is_pipeline

SIMULATED = ("sm_90a", "sm_100a")
_CROWDED_EVERY, _PIPELINES_CROWDED_EVERY = 25, 3  # on a GPU


def case_for(seed, places):
    """The case of a seed, and where it runs."""
    place = places[seed % len(places)]
    every = _PIPELINES_CROWDED_EVERY if is_pipeline(seed) else _CROWDED_EVERY
    return generate(seed, crowded=place == GPU and seed % every == 0), place


def _serve(connection, places, assemble_every):
    gc.set_threshold(200_000)  # the IR is cyclic, and collecting it at the usual pace takes a sixth of the time
    while connection in wait([connection, multiprocessing.parent_process().sentinel]):
        seed = connection.recv()
        assemble = bool(assemble_every) and seed // len(places) % assemble_every == 0
        outcome = check(*case_for(seed, places), assemble=assemble)
        connection.send(outcome._replace(features=outcome.features + ("assembled by ptxas",) * assemble))


class _Worker:
    def __init__(self, *settings):
        self.connection, far_end = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(far_end, *settings), daemon=True
        )
        self.process.start()
        far_end.close()
        self.seed = self.started = None

    def start(self, seed):
        self.seed, self.started = seed, time.monotonic()
        self.connection.send(seed)

    def outcome(self, patience):
        """None while the program is still running and has time left."""
        try:
            if self.connection.poll():
                return self.connection.recv()
        except (EOFError, ConnectionResetError):
            self.process.join()
            return Outcome("crash", detail=f"the process ended with status {self.process.exitcode}")
        return (
            Outcome("hang", detail=f"no result in {patience} s") if time.monotonic() > self.started + patience else None
        )

    def stop(self):
        self.process.kill()
        self.process.join()
        self.connection.close()


def run_campaign(seeds, places, jobs=1, seconds=None, patience=120, assemble_every=0):
    """Yields each seed with its outcome. After `seconds` no more are started."""
    deadline = time.monotonic() + seconds if seconds else float("inf")
    seeds, idle, busy = iter(seeds), [], []
    try:
        while True:
            while len(busy) < jobs and time.monotonic() < deadline and (seed := next(seeds, None)) is not None:
                busy.append(idle.pop() if idle else _Worker(places, assemble_every))
                busy[-1].start(seed)
            if not busy:
                return
            wait([worker.connection for worker in busy], timeout=1)
            for worker in list(busy):
                if outcome := worker.outcome(patience):
                    busy.remove(worker)
                    # A fault leaves a CUDA context unusable.
                    if outcome.kind in ("crash", "hang") or (outcome.kind and GPU in places):
                        worker.stop()
                    else:
                        idle.append(worker)
                    yield worker.seed, outcome
    finally:
        for worker in idle + busy:
            worker.stop()
