"""Puts what the simulator found into words that need no knowledge of PTX."""

from collections.abc import Iterable

import numpy as np

from tmajit.ir.errors import DeadlockError, Error, KernelFault, RaceError

from .instruction import Instruction
from .machine import Cluster
from .memory import Memory, cta_name
from .shadow_memory import Conflict, Kind
from .vector_clocks import AGENT_BITS, Actor, Timeline

_BY_MBARRIER = "wait on the mbarrier that the copy signals, for the phase that counts its bytes"
_BY_COMMIT = "run tcgen05.commit after it, and wait on the mbarrier that the commit signals"
_BY_BULK_GROUP = (
    "the thread that issued the store must commit it and wait for it (cp.async.bulk.wait_group, where `.read` only "
    "frees the shared source), and then pass a barrier with the other thread"
)
_BY_BARRIER = (
    "put a barrier between them: a CTA or named barrier, or an mbarrier that the first thread arrives on after its "
    "access and the second waits on before its own"
)

# By the start of the opcode: what to call the operation, and how to wait for it if it is asynchronous.
_OPERATIONS: list[tuple[str, str, str | None]] = [
    ("cp.reduce.async.bulk", "a TMA reduction", _BY_BULK_GROUP),
    ("cp.async.bulk", "a TMA store", _BY_BULK_GROUP),
    ("cp.async.mbarrier", "an mbarrier arrival", None),
    ("cp.async", "an asynchronous copy", "wait for it (cp.async.wait_group or an mbarrier), then pass a barrier"),
    ("wgmma", "a tensor-core MMA", "wait for the MMA (wgmma.wait_group) before the arrival that frees its operands"),
    ("tcgen05.mma", "a tensor-core MMA", _BY_COMMIT),
    ("tcgen05.cp", "a copy to tensor memory", _BY_COMMIT),
    ("tcgen05.ld", "a tensor-memory load", "run tcgen05.wait::ld after the load, then pass a barrier"),
    ("tcgen05.st", "a tensor-memory store", "run tcgen05.wait::st after the store, then pass a barrier"),
    ("tcgen05.commit", "the signal of finished MMAs", None),
    ("tcgen05.alloc", "a tensor-memory allocation", None),
    ("tcgen05.dealloc", "a tensor-memory release", None),
    ("mbarrier.init", "an mbarrier's initialisation", None),
    ("mbarrier.inval", "an mbarrier's invalidation", None),
    ("mbarrier.arrive", "an mbarrier arrival", None),
    ("mbarrier.t", "an mbarrier wait", None),
    ("mbarrier", "an mbarrier operation", None),
    ("atom", "an atomic", None),
    ("red.", "a reduction", None),
    ("ld", "a load", None),
    ("st", "a store", None),
]


def _operation(instruction: Instruction) -> tuple[str, str | None]:
    opcode = instruction.opcode
    if opcode.startswith(("cp.async.bulk", "cp.reduce.async.bulk")) and "mbarrier" in opcode:
        return "a TMA load" if ".global" in opcode else "a copy between CTAs", _BY_MBARRIER
    for prefix, noun, remedy in _OPERATIONS:
        if opcode.startswith(prefix):
            return noun, remedy
    return "an instruction", None


def _ranges(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def _who(actor: Actor, warps: Iterable[int] = (), lane: int | None = None) -> str:
    numbers = set(warps) or {actor.warp}
    place = f"warp{'s' * (len(numbers) > 1)} {_ranges(numbers)} of CTA {cta_name(actor.cta)}"
    if lane is not None:
        place = f"lane {lane} of {place}"
    if actor.unit.tile is not None:
        place += f", in tile {actor.unit.tile}"
    return f"role `{actor.role}` ({place})" if actor.role else place


def _where(instruction: Instruction) -> str:
    lines = []
    for depth, location in enumerate(instruction.locations):
        source = location.source()
        lines.append(f"{'called from' if depth else 'at'} {location}" + (f": {source}" if source else ""))
    lines.append(f"PTX line {instruction.line}: {instruction.opcode}")
    return "".join(f"\n      {line}" for line in lines)


def describe_event(timeline: Timeline, stamp: int, verb: str = "", lane: int | None = None) -> str:
    actor, instruction = timeline.event(stamp)
    return f"\n  {_operation(instruction)[0]} by {_who(actor, lane=lane)}{verb and ' ' + verb}{_where(instruction)}"


def race(timeline: Timeline, memory: Memory, conflict: Conflict) -> RaceError:
    first_actor, first = timeline.event(conflict.earlier)
    second_actor, second = timeline.event(conflict.later)
    remedy = _operation(first)[1]
    one_warp = (first_actor.cta, first_actor.warp) == (second_actor.cta, second_actor.warp)
    between_lanes = one_warp and remedy is None and _operation(second)[1] is None
    tiles = (first_actor.unit.tile, second_actor.unit.tile)
    missing = "nothing orders the two"
    if conflict.lacks_only_fence and memory.space == "tensor":
        missing = "a barrier orders the two threads, but a tcgen05 fence is missing"
        fix = "run tcgen05.fence::before_thread_sync before the barrier and tcgen05.fence::after_thread_sync after it"
    elif conflict.lacks_only_fence:
        missing = "the two are in order, but a proxy fence is missing: TMA and the tensor cores bypass that order"
        fix = f"run fence.proxy.async (for {memory.space} memory) after the first access and before the barrier"
    elif memory.space == "global" and None not in tiles and tiles[0] != tiles[1]:
        missing, between_lanes = "they belong to different iterations of `tiles`, which may run in any order", False
        fix = (
            "iterations may share an element only if all read it, all reduce into it with one op, or atomics order them"
        )
    elif first_actor.unit.cluster != second_actor.unit.cluster:
        fix = "give each CTA its own elements, or order the two with atomics that release and acquire at GPU scope"
    elif conflict.earlier >> AGENT_BITS == conflict.later >> AGENT_BITS:
        missing = "one instruction stores different values to one place"
        fix = "give each thread its own address, or use a reduction"
    elif remedy:
        missing = "the first is asynchronous, and nothing shows that it has finished before the second starts"
        fix = remedy
    else:
        fix = "put bar.warp.sync between them: lanes of a warp are not ordered" if between_lanes else _BY_BARRIER

    def side(stamp: int, kind: Kind) -> str:
        return describe_event(timeline, stamp, f"{kind.value} it", stamp & 31 if between_lanes else None)

    return RaceError(
        f"race on {memory.describe(conflict.addresses, conflict.size)}:"
        f"{side(conflict.earlier, conflict.earlier_kind)}{side(conflict.later, conflict.later_kind)}"
        f"\n  and {missing}",
        fix=fix,
        loc=second.location,
    )


def unordered_pair(timeline: Timeline, problem: str, earlier: int, later: int, fix: str) -> RaceError:
    events = describe_event(timeline, earlier) + describe_event(timeline, later)
    return RaceError(f"{problem}:{events}", fix=fix, loc=timeline.event(later)[1].location)


def unwritten_read(timeline: Timeline, memory: Memory, stamp: int, addresses: np.ndarray) -> KernelFault:
    return KernelFault(
        f"read of unwritten memory: {memory.describe(addresses, 1)}:{describe_event(timeline, stamp, 'reads it')}",
        fix="write it first, or wait for whoever does",
        loc=timeline.event(stamp)[1].location,
    )


def early_exit(timeline: Timeline, cta: tuple[int, int, int], stamp: int) -> RaceError:
    actor, instruction = timeline.event(stamp)
    fix = _operation(instruction)[1] if actor.cta == cta else None
    return RaceError(
        f"CTA {cta_name(cta)} can exit, and give up its shared memory, while this may still reach it:"
        f"{describe_event(timeline, stamp)}",
        fix=fix or "end the kernel with a cluster barrier, so that no CTA exits while a peer can reach it",
        loc=instruction.location,
    )


def place(error: Error, actor: Actor, instruction: Instruction) -> None:
    """Adds to a fault the instruction that raised it, unless it already names one."""
    if "PTX line" not in error.rule:
        error.rule += f"\n  in {_who(actor)}{_where(instruction)}"
        error.args = (error.rule,)
        error.loc = instruction.location


def deadlock(cluster: Cluster) -> DeadlockError:
    groups: dict[tuple[object, ...], tuple[Actor, Instruction, str, list[int]]] = {}
    for warp in cluster.warps:
        for path in warp.paths:
            assert path.wait is not None
            # Lanes that only wait for the rest of their warp say nothing new if the rest is stuck too.
            if path.wait.repeats and any(other.wait and not other.wait.repeats for other in warp.paths):
                continue
            instruction, reason = cluster.launch.program.code[path.pc], path.wait.describe()
            key = (warp.cta.id, warp.actor.role, instruction, reason)
            groups.setdefault(key, (warp.actor, instruction, reason, []))[3].append(warp.index)
    lines = [
        f"\n  {_who(actor, warps)} waits {reason}{_where(instruction)}"
        for actor, instruction, reason, warps in groups.values()
    ]
    for cta in cluster.ctas:
        if exited := [warp.index for warp in cta.warps if not warp.live]:
            lines.append(f"\n  exited: warp{'s' * (len(exited) > 1)} {_ranges(exited)} of CTA {cta_name(cta.id)}")
    return DeadlockError(
        "deadlock: every thread that is left waits, and no copy is under way:" + "".join(lines),
        fix="make each barrier's count, expected bytes and phase match the arrivals and copies that it gets",
        loc=next(iter(groups.values()))[1].location,
    )
