"""How instructions reach memory: address spaces, bounds, and the race check of each kind of access."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tmajit.ir.errors import KernelFault

from . import reports
from .lanes import all_equal
from .machine import Cta, Warp
from .memory import OFFSET_MASK, RANK_SHIFT, WINDOW_BITS, WINDOWS, LocalMemory, Memory, PlainMemory, cta_name
from .shadow_memory import Access, Conflict, Kind
from .vector_clocks import AGENT_BITS, AGENT_MASK, GLOBAL_PROXY, ORDERED, SHARED_PROXY, Clock

SHARED_SPACES = ("shared", "shared::cta", "shared::cluster")
SPACES = (*SHARED_SPACES, "global", "const", "local", "param", "param::entry")
_SPACE_OF_WINDOW = {WINDOWS["shared"]: "shared::cluster", WINDOWS["local"]: "local", WINDOWS["param"]: "param"}

# A memory, the addresses in it, which of the given addresses those are, and the CTA if it is shared memory.
Target = tuple[Memory, np.ndarray, "slice | np.ndarray", "Cta | None"]
_ALL = slice(None)


def local_memory(warp: Warp) -> LocalMemory:
    return LocalMemory(warp.launch.program.kernel.frame_bytes)


def shared_owner(warp: Warp, address: int, space: str | None) -> tuple[Cta, int]:
    """The CTA that a shared or generic address points into, and the offset there."""
    if space is None:
        if address >> WINDOW_BITS != WINDOWS["shared"]:
            raise KernelFault("this generic address must point into shared memory")
        address &= (1 << WINDOW_BITS) - 1
    rank, ctas = address >> RANK_SHIFT, warp.cluster.ctas
    if rank >= len(ctas):
        raise KernelFault(f"the shared address {address:#x} is outside the shared memory of every CTA of the cluster")
    if rank != warp.cta.rank and space in ("shared", "shared::cta"):
        raise KernelFault(
            f"the shared address {address:#x} belongs to another CTA", fix="use the .shared::cluster state space"
        )
    return ctas[rank], address & OFFSET_MASK


def resolve(warp: Warp, space: str | None, addresses: np.ndarray) -> list[Target]:
    """Sorts addresses by the memory that they point into."""
    if space in ("global", "const"):
        return [(warp.launch.memory, addresses, _ALL, None)]
    if space in SHARED_SPACES:
        targets: list[Target] = []
        for _, chosen in _partition(addresses >> RANK_SHIFT):
            own = addresses[chosen]
            cta, _ = shared_owner(warp, own.item(0), space)
            targets.append((cta.shared, own & OFFSET_MASK if cta.rank else own, chosen, cta))
        return targets
    if space is not None:
        return [(warp.state(local_memory) if space == "local" else warp.launch.parameters, addresses, _ALL, None)]
    targets = []
    for window, chosen in _partition(addresses >> WINDOW_BITS):
        inner = _SPACE_OF_WINDOW.get(window, "global")
        offsets = addresses[chosen] if inner == "global" else addresses[chosen] & (1 << WINDOW_BITS) - 1
        for memory, places, among, owner in resolve(warp, inner, offsets):
            targets.append(
                (memory, places, among if chosen is _ALL else np.arange(len(addresses))[chosen][among], owner)
            )
    return targets


def _partition(keys: np.ndarray) -> Iterator[tuple[int, slice | np.ndarray]]:
    if all_equal(keys):
        yield keys.item(0), _ALL
    else:
        for key in np.unique(keys).tolist():
            yield key, np.flatnonzero(keys == key)


def reach(warp: Warp, cta: Cta, clock: Clock, stamp: int) -> None:
    """Notes an access that `cta` has to be alive for."""
    if cta is not warp.cta:
        if not cta.live_warps:
            raise reports.early_exit(warp.launch.timeline, cta.id, stamp)
        if not clock[ORDERED].take(cta.start_agent, mode="clip"):
            raise KernelFault(
                f"this reaches into CTA {cta_name(cta.id)}, which may not have started yet",
                fix="begin the kernel with a cluster barrier",
            )
    cta.must_outlive[stamp & AGENT_MASK] = stamp


def check_races(warp: Warp, memory: Memory, access: Access, addresses: np.ndarray, size: int) -> np.ndarray | None:
    """Checks an access and leaves its stamps in the shadow. Returns the addresses that nothing had written, if any."""
    try:
        return memory.shadow.apply(access, addresses, size) if len(addresses) else None
    except Conflict as conflict:
        raise reports.race(warp.launch.timeline, memory, conflict) from None


def suspect(warp: Warp, memory: Memory, access: Access, unwritten: np.ndarray) -> None:
    if warp.cluster.suspicion is None:
        stamp = access.time << AGENT_BITS
        warp.cluster.suspicion = reports.unwritten_read(warp.launch.timeline, memory, stamp, unwritten)


def track(warp: Warp, memory: Memory, access: Access, addresses: np.ndarray, size: int) -> None:
    """Checks an access for races and for reading unwritten memory."""
    if (unwritten := check_races(warp, memory, access, addresses, size)) is not None:
        suspect(warp, memory, access, unwritten)


def thread_access(warp: Warp, kind: Kind, lane_ids: np.ndarray, owner: Cta | None = None) -> Access:
    """An ordinary access, whose i-th piece is made by lane `lane_ids[i]`."""
    knowledge = warp.knowledge
    access = Access(kind, warp.tick(), lane_ids + knowledge.first_agent, knowledge.common, knowledge)
    if owner is not None and owner is not warp.cta:
        for lane in set(lane_ids.tolist()):
            reach(warp, owner, knowledge.of_all(1 << lane), access.time << AGENT_BITS | knowledge.first_agent + lane)
    return access


def async_access(warp: Warp, kind: Kind, time: int, agent: int, clock: Clock, space: str) -> Access:
    """An access through the async proxy, which earlier ordinary accesses need a proxy fence to be ordered before.

    Other compilers leave that fence out when the asynchronous access is a write, so that case needs `strict`.
    """
    fenced = np.minimum(clock[ORDERED], clock[SHARED_PROXY if space == "shared" else GLOBAL_PROXY])
    access = Access(kind, time, agent, clock)
    if kind is not Kind.WRITE or warp.launch.strict:
        access.after_writes = fenced
    if warp.launch.strict and space == "shared":
        access.after_reads = fenced
    return access


def load(warp: Warp, target: Target, lane_ids: np.ndarray, size: int, kind: Kind | None = Kind.READ) -> np.ndarray:
    """Reads one piece for each of `lane_ids`. With no `kind` the read is left out of the race check."""
    memory, addresses, _, owner = target
    memory.check(addresses, size, False)
    if isinstance(memory, PlainMemory):
        return memory.read(memory.places(addresses, lane_ids, size), size)
    if kind:
        track(warp, memory, thread_access(warp, kind, lane_ids, owner), addresses, size)
    return memory.read(addresses, size)


def store(warp: Warp, target: Target, lane_ids: np.ndarray, values: np.ndarray, kind: Kind = Kind.WRITE) -> None:
    """Writes one piece of `values` for each of `lane_ids`."""
    memory, addresses, _, owner = target
    size = values.itemsize
    memory.check(addresses, size, True)
    if isinstance(memory, PlainMemory):
        memory.write(memory.places(addresses, lane_ids, size), size, values)
        return

    def differing_bytes() -> np.ndarray:
        return (memory.read(addresses, size).view(np.uint8) != values.view(np.uint8)).reshape(-1, size)

    access = thread_access(warp, kind, lane_ids, owner)
    access.changed_bytes = lambda: np.sort((addresses[:, None] + np.arange(size))[differing_bytes()])
    check_races(warp, memory, access, addresses, size)
    memory.write(addresses, size, values)
    if kind is Kind.WRITE and not warp.actor.unordered and memory.read(addresses, size).tobytes() != values.tobytes():
        loser = int(differing_bytes().any(axis=1).argmax())
        winner = np.flatnonzero(addresses == addresses[loser])[-1]
        first, second = (access.time << AGENT_BITS | int(lane_ids[piece]) for piece in (loser, winner))
        conflict = Conflict(first, kind, second, kind, addresses[[loser]], size)
        raise reports.race(warp.launch.timeline, memory, conflict)
