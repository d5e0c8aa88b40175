"""atom and red, and the ordering that strong accesses pass from thread to thread."""

from dataclasses import dataclass

import numpy as np

from tmajit.ir.errors import KernelFault

from ..accesses import SHARED_SPACES, Target, resolve, thread_access, track
from ..decode import Form, decodes, interleaved
from ..formats import BITS, FLOATS, INTEGERS, STORAGE, UNSIGNED, combine
from ..lanes import WARP_SIZE, Lanes, lanes_of
from ..machine import Run, Warp
from ..memory import GlobalMemory, Memory, PlainMemory, check_alignment
from ..shadow_memory import Kind
from ..vector_clocks import AGENT_BITS, NOTHING, Clock, Release, join

SCOPES = ("cta", "cluster", "gpu", "sys")
REDUCTIONS = ("add", "min", "max", "inc", "dec", "and", "or", "xor")


@dataclass(frozen=True)
class Ordering:
    """The memory order of a strong access."""

    acquires: bool
    releases: bool
    reaches_gpu: bool


def take_ordering(form: Form, default: str | None = None) -> Ordering | None:
    """None for an ordinary, weak access."""
    semantics = form.take("weak", "volatile", "relaxed", "acquire", "release", "acq_rel") or default
    if semantics in (None, "weak"):
        return None
    reaches_gpu = form.take(*SCOPES) not in ("cta", "cluster")
    return Ordering(semantics in ("acquire", "acq_rel"), semantics in ("release", "acq_rel"), reaches_gpu)


def _releases(warp: Warp, target: Target) -> dict[int, Release]:
    return warp.launch.releases if target[3] is None else target[3].releases


def _in_cluster(warp: Warp, release: Release | None) -> Clock:
    return release.in_cluster if release and release.unit.cluster == warp.cluster.number else NOTHING


def _acquire(warp: Warp, lanes: Lanes, releases: dict[Release, None], reaches_gpu: bool) -> None:
    stamp = warp.tick() << AGENT_BITS | warp.knowledge.first_agent + lanes.members[0]
    clock = NOTHING
    for known in {id(known): known for known in (_in_cluster(warp, release) for release in releases)}.values():
        clock = join(clock, known)
    warp.knowledge.learn(lanes, clock)
    warp.actor.unit.acquired += [(stamp, release, reaches_gpu) for release in releases]


def acquire_observed(warp: Warp, lanes: Lanes, reaches_gpu: bool) -> None:
    """A fence turns the relaxed reads before it into acquires."""
    knowledge = warp.knowledge
    knowledge.learn(lanes, knowledge.observed)
    if knowledge.observed_releases:
        _acquire(warp, lanes, knowledge.observed_releases, reaches_gpu)
        if reaches_gpu:
            knowledge.observed_releases = {}


def observe(warp: Warp, lanes: Lanes, target: Target, values: np.ndarray, ordering: Ordering) -> None:
    """The read half of a strong access."""
    memory, addresses, _, _ = target
    released = _releases(warp, target)
    seen = dict.fromkeys(released[address] for address in addresses.tolist() if address in released)
    if seen and ordering.acquires:
        _acquire(warp, lanes, seen, ordering.reaches_gpu)
    else:
        warp.knowledge.observed_releases.update(seen)
    read = (addresses.tobytes(), values.tobytes())
    if warp.last_polled.get(warp.instruction) == read:
        warp.is_spinning = True
        warp.cluster.spins += memory.space == "global"
    warp.last_polled[warp.instruction] = read


def publish(warp: Warp, lanes: Lanes, target: Target, ordering: Ordering, continues: bool) -> None:
    """The write half. An update `continues` the chain of releases at its address; a store starts a new one."""
    knowledge, released, addresses = warp.knowledge, _releases(warp, target), target[1].tolist()
    if not continues:
        for address in addresses:
            released.pop(address, None)
    clock = knowledge.of_any(lanes) if ordering.releases else knowledge.fenced
    if clock is NOTHING:
        return
    for_gpu = NOTHING if not ordering.reaches_gpu else clock if ordering.releases else knowledge.fenced_for_gpu
    successors: dict[Release | None, Release] = {}
    for address in dict.fromkeys(addresses):
        earlier = released.get(address)
        if earlier not in successors:
            in_cluster = join(clock, _in_cluster(warp, earlier))
            successors[earlier] = Release(warp.actor.unit, clock, earlier, in_cluster, for_gpu)
        released[address] = successors[earlier]


def rounds_without_repeats(addresses: np.ndarray) -> list[slice] | list[np.ndarray]:
    """Splits pieces, keeping their order, into groups in each of which no address appears twice."""
    order = addresses.argsort(kind="stable")
    ordered = addresses[order]
    if not np.count_nonzero(ordered[1:] == ordered[:-1]):
        return [slice(None)]
    earlier_repeats = np.arange(len(order)) - ordered.searchsorted(ordered)
    return [order[earlier_repeats == count] for count in range(earlier_repeats.max() + 1)]


def _track_swap(warp: Warp, target: Target, lane_ids: np.ndarray, changed: np.ndarray) -> None:
    """Counts only the bytes that a compare-and-swap changes: compilers build narrow atomics from a wide one."""
    memory, addresses, _, owner = target
    pieces, offsets = np.nonzero(changed)
    if len(pieces):
        memory.check(addresses[pieces] + offsets, 1, True)
        access = thread_access(warp, Kind.UPDATE, lane_ids[pieces], owner)
        track(warp, memory, access, addresses[pieces] + offsets, 1)


@decodes("atom", "red")
def _atomic(form: Form) -> Run:
    returns = form.name == "atom"
    ordering = take_ordering(form, "relaxed")
    if ordering is None:
        raise form.error("an atomic cannot be .weak")
    space = form.take("global", *SHARED_SPACES)
    op = form.need(*REDUCTIONS, *(("exch", "cas") if returns else ()))
    type_name = form.need(*BITS, *INTEGERS, "f32", "f64", "f16", "bf16", "f16x2", "bf16x2")
    is_float = type_name.removesuffix("x2") in FLOATS
    if is_float and op not in ("add", "min", "max"):
        raise form.error(f"there is no atomic .{op} on .{type_name}")
    form.flag("noftz")
    count = int((form.take("v2", "v4", "v8") or "v1")[1:])
    operands = form.operands(2 + returns + (op == "cas") + form.flag("L2::cache_hint"))
    size = STORAGE[type_name].itemsize
    writers = [form.writer(item, type_name) for item in form.items(operands[0], count)] if returns else []
    address = form.address(operands[returns], space)
    readers = [form.reader(item, type_name) for item in form.items(operands[returns + 1], count)]
    replacement = form.reader(operands[3], type_name) if op == "cas" else None
    # An acquiring or releasing atomic is there to order things, so it mixes with any other.
    reduction = op if op in REDUCTIONS and not ordering.acquires and not ordering.releases else None

    def update(memory: Memory, addresses: np.ndarray, values: np.ndarray, replacements: np.ndarray) -> np.ndarray:
        old = np.empty_like(values)
        for group in rounds_without_repeats(addresses):
            before = old[group] = memory.read(addresses[group], size)
            if op == "cas":
                after = np.where(before == values[group], replacements[group], before)
            else:
                # Only in global memory does a float32 atomic flush subnormals (PTX ISA, "atom").
                after = combine(op, type_name, before, values[group], type_name == "f32" and memory.space == "global")
            memory.write(addresses[group], size, after)
        return old

    def run(warp: Warp, lanes: Lanes) -> None:
        starts = address(warp.registers)[lanes.index]
        check_alignment(starts, size * count, space or "generic")
        addresses = (starts[:, None] + size * np.arange(count)).ravel()
        lane_ids = lanes.ids.repeat(count)
        values = interleaved([read(warp.registers)[lanes.index] for read in readers]).view(UNSIGNED[size])
        replacements = replacement(warp.registers)[lanes.index].view(values.dtype) if replacement else values
        old = np.empty_like(values)
        for target in resolve(warp, space, addresses):
            memory, places, chosen, owner = target
            if isinstance(memory, PlainMemory):
                raise KernelFault(f"atomics work on global and shared memory, not on {memory.space} memory")
            if op == "cas" and size == 2 and isinstance(memory, GlobalMemory):  # it may stand for either byte alone
                memory.check(places + ~memory.writable.contain(places, 1), 1, True)
            else:
                memory.check(places, size, True)
            team = lanes if isinstance(chosen, slice) else lanes_of(sum({1 << int(i) for i in lane_ids[chosen]}))
            old[chosen] = update(memory, places, values[chosen], replacements[chosen])
            if returns:
                observe(warp, team, target, old[chosen], ordering)
            if op == "cas":
                flipped = (old ^ replacements) * (old == values)
                _track_swap(warp, target, lane_ids[chosen], flipped[chosen].view(np.uint8).reshape(-1, size))
            else:
                access = thread_access(warp, Kind.UPDATE, lane_ids[chosen], owner)
                access.reduction = reduction if warp.actor.unit.tile is not None else None
                track(warp, memory, access, places, size)
            publish(warp, team, target, ordering, continues=True)
        for place, write in enumerate(writers):
            result = np.zeros(WARP_SIZE, old.dtype)
            result[lanes.index] = old[place::count]
            write(warp, lanes, result)

    return run
