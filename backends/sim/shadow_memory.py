"""Shadow memory: the stamps of the latest accesses to each piece of a memory, and the search for races in them.

An entry stands for an aligned cell of 16 bytes. A narrower access splits it into four words, and a word into four
bytes. Entries exist only for the pages that a kernel touches.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum

import numpy as np

from .lanes import all_equal, holds_everywhere, lanes_of
from .vector_clocks import AGENT_BITS, AGENT_MASK, GLOBAL_PROXY, ORDERED, Clock, Knowledge, Timeline, covers

CELL = 16
PAGE_BITS = 10
PAGE_CELLS = (1 << PAGE_BITS) // CELL
_FOUR = np.arange(4)


class Kind(Enum):
    READ = "reads"
    WRITE = "writes"
    UPDATE = "updates"  # an atomic, a reduction or a strong store
    POLL = "polls"  # a strong load, which may overlap updates


@dataclass(slots=True)
class Access:
    """One instruction's access to equally sized, aligned pieces of one memory."""

    kind: Kind
    time: int
    agents: int | np.ndarray  # one for all pieces, or one for each
    clock: Clock
    threads: Knowledge | None = None  # set when piece i is accessed by lane `agents[i] % 32` of this warp
    after_writes: np.ndarray | None = None  # where earlier writes need a fence too, the row that shows it
    after_reads: np.ndarray | None = None
    changed_bytes: Callable[[], np.ndarray] | None = None  # of an ordinary store: the sorted addresses it alters
    reduction: str | None = None  # the op of an update that commutes only with its like


@dataclass
class Conflict(Exception):
    """Two accesses that nothing orders. The memory that owns the shadow turns it into a report."""

    earlier: int
    earlier_kind: Kind
    later: int
    later_kind: Kind
    addresses: np.ndarray
    size: int
    lacks_only_fence: bool = False


class Shadow:
    """The shadow of a memory that one cluster owns. It keeps the latest read of every warp and engine."""

    def __init__(self, timeline: Timeline, size: int, filled: int = 0) -> None:
        self.timeline = timeline
        self.filled = filled  # the bytes below this count as written from the start
        self.used = max(-(-size // CELL), 1)  # entry 0 is never a child, so 0 can mean "not split"
        self.children = np.zeros(self.used, np.int64)
        self.addresses = np.arange(self.used) * CELL
        self.sizes = np.full(self.used, CELL, np.int8)
        self.any_split = False
        # "write": the latest write. "twin": an unordered write of the same value that it replaced.
        self.tables: dict[str, np.ndarray] = {"write": np.zeros((self.used, 1), np.int64)}
        self.columns: dict[str, dict[int, int]] = {"read": {}, "update": {}}
        self.reductions: dict[int, str] = {}
        self.reduction_ops: set[str] = set()

    def apply(self, access: Access, addresses: np.ndarray, size: int) -> np.ndarray | None:
        """Checks and records an access. Returns the addresses that it reads and nothing has written, if any."""
        entries, pieces = self._entries(addresses, size)
        stamps = access.time << AGENT_BITS | access.agents
        if pieces is not None and isinstance(stamps, np.ndarray):
            stamps = stamps[pieces]
        kind = access.kind
        written = self.tables["write"].take(entries, axis=0)
        unordered = self._unordered(access, written, stamps, access.after_writes)
        if kind is Kind.WRITE:
            self._write(access, entries, stamps, written, unordered)
            return None
        if unordered is not None:
            self._excuse_by_twin(access, entries, stamps, unordered)
            self._report(access, entries, stamps, written, unordered, Kind.WRITE)
        if kind is Kind.READ:
            self._check(access, entries, stamps, "update", access.after_writes)
        unwritten = None if np.count_nonzero(written) == written.size else self._unwritten(entries, written)
        if kind is Kind.READ:
            self._record("read", access, entries, stamps)
        elif kind is Kind.UPDATE:
            self._check(access, entries, stamps, "read", access.after_reads)
            self._check_reductions(access, entries, stamps)
            self._record("update", access, entries, stamps)
        return unwritten

    def last_write(self, address: int, size: int) -> int:
        entries, _ = self._entries(np.array([address]), size)
        return max(int(self.tables[name][entries].max()) for name in ("write", "update") if name in self.tables)

    def writes_outside(self, row: np.ndarray, addresses: np.ndarray) -> list[int]:
        """The stamps of the latest writes to these cells that a clock's `row` does not cover."""
        written = self.tables["write"].take(self._cells(addresses))
        if all_equal(written):
            written = written[:1]
        return sorted(set(written[~covers(row, written)].tolist()))

    def forget(self, addresses: np.ndarray) -> None:
        """Makes whole cells count as never written."""
        entries, _ = self._entries(addresses, CELL)
        for table in self.tables.values():
            table[entries] = 0

    def _unwritten(self, entries: np.ndarray, written: np.ndarray) -> np.ndarray | None:
        missing = (written[:, 0] == 0) & (self.addresses[entries] >= self.filled)
        if "update" in self.tables:
            missing &= ~self.tables["update"][entries].any(axis=1)
        return self.addresses[entries[missing]] if missing.any() else None

    def _write(
        self,
        access: Access,
        entries: np.ndarray,
        stamps: int | np.ndarray,
        written: np.ndarray,
        unordered: np.ndarray | None,
    ) -> None:
        self._check(access, entries, stamps, "read", access.after_reads)
        self._check(access, entries, stamps, "update", access.after_writes)
        if "twin" in self.tables:
            twins = self.tables["twin"][entries]
            if (racing := self._unordered(access, twins, stamps, access.after_writes)) is not None:
                self._report(access, entries, stamps, twins, self._harmful(access, entries, twins, racing), Kind.WRITE)
            self.tables["twin"][entries] = 0
        if unordered is not None:
            harmful = self._harmful(access, entries, written, unordered)
            self._report(access, entries, stamps, written, harmful, Kind.WRITE)
            self._table("twin", 1)[entries] = written * unordered
        self.tables["write"][entries, 0] = stamps

    def _harmful(self, access: Access, entries: np.ndarray, earlier: np.ndarray, racing: np.ndarray) -> np.ndarray:
        """Of the unordered earlier writes, those that are neither of the same value nor declared unordered."""
        actor, _ = self.timeline.event(access.time << AGENT_BITS)
        same_value = np.zeros_like(racing)
        if access.changed_bytes:
            changed, starts = access.changed_bytes(), self.addresses[entries]
            same_value[:, 0] = changed.searchsorted(starts) == changed.searchsorted(starts + self.sizes[entries])
        harmful = racing.copy()
        times = earlier >> AGENT_BITS
        for time in set(times[racing].tolist()):
            other, instruction = self.timeline.event(time << AGENT_BITS)
            if other.unit is actor.unit and other.unordered and actor.unordered:
                harmful &= times != time
            elif instruction.is_plain_store and (
                other.unit is actor.unit or None in (other.unit.tile, actor.unit.tile)
            ):
                harmful &= (times != time) | ~same_value
        return harmful

    def _excuse_by_twin(
        self, access: Access, entries: np.ndarray, stamps: int | np.ndarray, unordered: np.ndarray
    ) -> None:
        """A read is safe after either of two stores of one value."""
        if "twin" not in self.tables:
            return
        twins = self.tables["twin"][entries]
        also_unordered = self._unordered(access, twins, stamps, access.after_writes)
        excused = unordered & (twins != 0) & (True if also_unordered is None else ~also_unordered)
        if not any(self.timeline.event(stamp)[0].unordered for stamp in set(twins[excused].tolist())):
            unordered &= ~excused

    def _check(
        self, access: Access, entries: np.ndarray, stamps: int | np.ndarray, table: str, row: np.ndarray | None
    ) -> None:
        if table in self.tables:
            earlier = self.tables[table].take(entries, axis=0)
            if (unordered := self._unordered(access, earlier, stamps, row)) is not None:
                self._report(access, entries, stamps, earlier, unordered, Kind[table.upper()])

    def _check_reductions(self, access: Access, entries: np.ndarray, stamps: int | np.ndarray) -> None:
        if access.reduction is None:
            return
        self.reductions[access.time] = access.reduction
        self.reduction_ops.add(access.reduction)
        if len(self.reduction_ops) == 1 or "update" not in self.tables:
            return
        earlier = self.tables["update"][entries]
        if (unordered := self._unordered(access, earlier, stamps, None)) is not None:
            times = earlier >> AGENT_BITS
            for time in set(times[unordered].tolist()):
                if self.reductions.get(time, access.reduction) == access.reduction:
                    unordered &= times != time
            self._report(access, entries, stamps, earlier, unordered, Kind.UPDATE)

    def _unordered(
        self, access: Access, earlier: np.ndarray, stamps: int | np.ndarray, row: np.ndarray | None
    ) -> np.ndarray | None:
        """Which of the `earlier` stamps, a row for each entry, the access is not ordered after; None for none."""
        ordered = covers(access.clock[ORDERED] if row is None else row, earlier)
        if holds_everywhere(ordered):
            return None
        if threads := access.threads:
            lanes = np.reshape(stamps, (-1, 1)) & 31
            ordered |= earlier & AGENT_MASK == lanes + threads.first_agent
            for group, clock in threads.private.items():
                ordered |= covers(clock[ORDERED], earlier) & (group >> lanes & 1 == 1)
        return None if holds_everywhere(ordered) else ~ordered

    def _report(
        self,
        access: Access,
        entries: np.ndarray,
        stamps: int | np.ndarray,
        earlier: np.ndarray,
        unordered: np.ndarray,
        earlier_kind: Kind,
    ) -> None:
        if not np.count_nonzero(unordered):
            return
        row, column = np.argwhere(unordered)[0]
        stamp = int(earlier[row, column])
        later = stamps if isinstance(stamps, int) else int(stamps[row])
        shared = entries[(unordered & (earlier >> AGENT_BITS == stamp >> AGENT_BITS)).any(axis=1)]
        lacks_only_fence = self._unordered(access, np.array([[stamp]]), later, None) is None
        size = int(self.sizes[shared].min())
        raise Conflict(stamp, earlier_kind, later, access.kind, self.addresses[shared], size, lacks_only_fence)

    def _record(self, table: str, access: Access, entries: np.ndarray, stamps: int | np.ndarray) -> None:
        reader = access.agents if isinstance(access.agents, int) else int(access.agents[0]) & ~31
        columns = self.columns[table]
        column = columns.setdefault(reader, len(columns))
        self._table(table, column + 1)[entries, column] = stamps

    def _table(self, name: str, width: int) -> np.ndarray:
        table = self.tables.get(name)
        if table is None or table.shape[1] < width:
            wider = np.zeros((len(self.children), width if table is None else 2 * table.shape[1]), np.int64)
            if table is not None:
                wider[:, : table.shape[1]] = table
            table = self.tables[name] = wider
        return table

    def _cells(self, addresses: np.ndarray) -> np.ndarray:
        return addresses >> 4

    def _entries(self, addresses: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The entries that the pieces cover, and the piece of each entry (None if they match one to one)."""
        entries, pieces = self._cells(addresses), None
        if size < CELL:
            entries = self._split(entries) + (addresses >> 2 & 3)
        if size < 4:
            entries = self._split(entries) + (addresses & 3)
        if size in (2, 8):
            pieces = np.arange(2 * len(entries)) >> 1
            entries = entries.repeat(2)
            entries[1::2] += 1
        while self.any_split and size >= 4 and np.count_nonzero(children := self.children[entries]):
            split = children != 0
            pieces = np.arange(len(entries)) if pieces is None else pieces
            entries = np.concatenate([entries[~split], (children[split, None] + _FOUR).ravel()])
            pieces = np.concatenate([pieces[~split], pieces[split].repeat(4)])
        return entries, pieces

    def _split(self, entries: np.ndarray) -> np.ndarray:
        """The first of each entry's four children, which inherit its history when they are made."""
        children = self.children[entries]
        if np.count_nonzero(children) == children.size:
            return children
        parents = np.unique(entries[children == 0])
        new = self._allocate(4 * len(parents))
        inherited = parents.repeat(4)
        self.children[parents] = np.arange(new.start, new.stop, 4)
        self.sizes[new] = self.sizes[inherited] // 4
        self.addresses[new] = self.addresses[inherited] + (np.arange(len(inherited)) & 3) * self.sizes[new]
        for table in self.tables.values():
            table[new] = table[inherited]
        self.any_split = True
        return self.children[entries]

    def _allocate(self, count: int) -> slice:
        start = self.used
        self.used += count
        if self.used > len(self.children):

            def grown(array: np.ndarray) -> np.ndarray:
                larger = np.zeros((self.used * 3 // 2, *array.shape[1:]), array.dtype)
                larger[:start] = array[:start]
                return larger

            self.children, self.addresses, self.sizes = grown(self.children), grown(self.addresses), grown(self.sizes)
            self.tables = {name: grown(table) for name, table in self.tables.items()}
        return slice(start, self.used)


class GlobalShadow(Shadow):
    """The shadow of global memory, where accesses of different units are ordered by atomics alone.

    Any number of warps may read an element, so three reads are kept: the latest, the latest of another warp of the
    same unit, and the latest of another unit.
    """

    def __init__(self, timeline: Timeline, unwritten: Mapping[int, np.ndarray]) -> None:
        super().__init__(timeline, 0)
        self.unwritten = [(start, flags) for start, flags in unwritten.items() if flags.any()]
        self.pages = np.array([np.iinfo(np.int64).max])  # sorted, with a sentinel so that every search lands
        self.first_entries = np.zeros(1, np.int64)

    def _cells(self, addresses: np.ndarray) -> np.ndarray:
        pages = addresses >> PAGE_BITS
        places = self.pages.searchsorted(pages)
        present = self.pages[places] == pages
        if not holds_everywhere(present):
            missing = np.unique(pages[~present])
            new = self._allocate(len(missing) * PAGE_CELLS)
            self.addresses[new] = ((missing << PAGE_BITS)[:, None] + CELL * np.arange(PAGE_CELLS)).ravel()
            self.sizes[new] = CELL
            gaps = self.pages.searchsorted(missing)
            self.pages = np.insert(self.pages, gaps, missing)
            self.first_entries = np.insert(self.first_entries, gaps, np.arange(new.start, new.stop, PAGE_CELLS))
            places = self.pages.searchsorted(pages)
        return self.first_entries[places] + (addresses >> 4 & PAGE_CELLS - 1)

    def _unwritten(self, entries: np.ndarray, written: np.ndarray) -> None:
        return None  # it may have been written before the launch, so `apply` goes by the caller's flags

    def apply(self, access: Access, addresses: np.ndarray, size: int) -> np.ndarray | None:
        super().apply(access, addresses, size)
        found, is_store = None, access.changed_bytes is not None  # a strong store is an update that reads nothing
        for start, flags in self.unwritten:
            places = (addresses[(addresses >= start) & (addresses < start + len(flags))] - start)[:, None] + np.arange(
                size
            )
            places = places[places < len(flags)]
            if access.kind is not Kind.WRITE and not is_store and flags[places].any():
                found = start + places[flags[places]]
            if access.kind in (Kind.WRITE, Kind.UPDATE):
                flags[places] = False
        return found

    def _unordered(
        self, access: Access, earlier: np.ndarray, stamps: int | np.ndarray, row: np.ndarray | None
    ) -> np.ndarray | None:
        if not np.count_nonzero(earlier):
            return None
        unordered = super()._unordered(access, earlier, stamps, row)
        units = self.timeline.unit_at[earlier >> AGENT_BITS]
        own = self.timeline.units[self.timeline.unit_at[access.time]]
        foreign = (units != own.number) & (earlier != 0)
        if not np.count_nonzero(foreign):
            return unordered
        if unordered is None:
            unordered = np.zeros_like(foreign)
        plain = access.clock[ORDERED]
        if access.threads:
            plain = access.threads.of_any(lanes_of(int(np.bitwise_or.reduce(1 << (np.ravel(stamps) & 31)))))[ORDERED]
        for number in set(units[foreign].tolist()):
            other = self.timeline.units[number]
            if other.cluster == own.cluster and None in (other.tile, own.tile):
                continue  # code outside the loop over tiles is ordered against it by barriers
            theirs = units == number
            # The proxy fence may stand before the release or after the acquire.
            released = own.released_by(other, plain)
            ordered = covers(released[ORDERED if row is None else GLOBAL_PROXY], earlier[theirs])
            if row is not None:
                ordered |= covers(own.released_by(other, row)[ORDERED], earlier[theirs])
            unordered[theirs] = ~ordered
        return unordered if np.count_nonzero(unordered) else None

    def _record(self, table: str, access: Access, entries: np.ndarray, stamps: int | np.ndarray) -> None:
        history = self._table(table, 3)
        latest = history[entries, 0]
        if np.count_nonzero(latest):
            foreign = self.timeline.unit_at[latest >> AGENT_BITS] != self.timeline.unit_at[access.time]
            kept = (latest != 0) & (foreign | ((latest ^ stamps) & AGENT_MASK > 31))
            history[entries[kept], 1 + foreign[kept]] = latest[kept]
        history[entries, 0] = stamps
