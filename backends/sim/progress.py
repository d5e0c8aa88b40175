"""Tells the user about a run that takes long."""

import sys
import time

QUIET_SECONDS = 2.0
REDRAW_SECONDS = 0.25
LONG_RUN_SECONDS = 120.0


class Progress:
    """Keeps one line up to date on a terminal, and warns anywhere, once, if the run will take minutes."""

    def __init__(self, kernel: str, clusters: int, ctas_per_cluster: int) -> None:
        self.kernel = kernel
        self.clusters = clusters
        self.total_tiles = 0  # known once the kernel passes a `tmajit.tiles` marker
        self.clusters_done = 0
        self.tiles_begun = 0
        self.ctas_per_cluster = ctas_per_cluster
        self.start = time.monotonic()
        self.next_look = self.start + QUIET_SECONDS
        self.warned = False
        self.drawn = False

    def fraction_done(self) -> float:
        tiles_done = self.tiles_begun - self.ctas_per_cluster
        by_tiles = tiles_done / self.total_tiles if self.total_tiles > 0 else 0
        return min(max(by_tiles, self.clusters_done / self.clusters), 1)

    def update(self, steps: int) -> None:
        now = time.monotonic()
        if now < self.next_look:
            return
        self.next_look = now + REDRAW_SECONDS
        elapsed, done = now - self.start, self.fraction_done()
        # While the first cluster is still running, all that is known is that each takes at least this long.
        total = elapsed / done if done else elapsed * self.clusters
        if total > LONG_RUN_SECONDS and not self.warned:
            self.warned = True
            self.close()
            print(
                f"tmajit: simulating {self.kernel} will take {'about' if done else 'at least'} {total / 60:.0f} "
                "minutes; smaller arrays check the same code sooner",
                file=sys.stderr,
            )
        if sys.stderr.isatty():
            self.drawn = True
            share = f"{done:.0%}, " if done else ""
            line = f"simulating {self.kernel}: {share}{steps:,} instructions, {elapsed:.0f} s"
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self.drawn:
            self.drawn = False
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
