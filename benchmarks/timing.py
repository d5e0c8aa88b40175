"""Times contenders side by side on one GPU: CUDA graphs, inputs rotated past the L2, mirrored order.

The card is power-bound, so a kernel inherits the clock of the one before it, and the clock rings for most of a second
under a new load. A "sustained" sample follows a warm-up and spans that whole period. A "burst" sample is a few
milliseconds after the card has idled.
"""

import statistics
import time

import torch

WARM_UP_MS, SETTLE_MS, SUSTAINED_MS = 2000, 200, 850
IDLE_MS, BURST_MS = 100, 3
TWICE_THE_L2 = 128 * 2**20


def input_sets(nbytes):
    """How many copies of inputs this large it takes for none to be cached when its turn comes again."""
    return min(32, max(2, -(-TWICE_THE_L2 // nbytes)))


class Recording:
    """A graph that calls `launch(i)` for each input set in turn."""

    def __init__(self, launch, sets):
        self.calls = max(sets, 4)
        for index in range(sets):
            launch(index)
        torch.cuda.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            for call in range(self.calls):
                launch(call % sets)
        self.replay(1)
        self.rough_ms = self.replay(1)

    def replay(self, times):
        """Milliseconds per replay. An untimed one keeps the GPU busy while the first event is queued."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        self.graph.replay()
        events[0].record()
        for _ in range(times):
            self.graph.replay()
        events[1].record()
        events[1].synchronize()
        return events[0].elapsed_time(events[1]) / times

    def microseconds(self, duration_ms):
        return self.replay(int(duration_ms / self.rough_ms) + 1) * 1000 / self.calls


def _mirrored(recordings):
    return [*recordings.items(), *reversed(recordings.items())]


def burst(recordings, rounds=2):
    """Microseconds per call, by name."""
    samples = {name: [] for name in recordings}
    for name, recording in _mirrored(recordings) * rounds:
        time.sleep(IDLE_MS / 1000)
        samples[name].append(recording.microseconds(BURST_MS))
    return {name: statistics.median(times) for name, times in samples.items()}


def sustained(recordings):
    samples = {name: [] for name in recordings}
    next(iter(recordings.values())).microseconds(WARM_UP_MS)
    for name, recording in _mirrored(recordings):
        recording.microseconds(SETTLE_MS)
        samples[name].append(recording.microseconds(SUSTAINED_MS))
    return {name: statistics.median(times) for name, times in samples.items()}
