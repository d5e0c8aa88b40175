"""Blackwell's tensor memory: its allocator, tcgen05.ld and st, and their waits and fences."""

from functools import lru_cache

import numpy as np

from tmajit.ir.errors import KernelFault

from .. import reports
from ..accesses import check_races, resolve, store, suspect
from ..decode import Form, decodes, uniform
from ..lanes import LANE_IDS, WARP_SIZE, Lanes
from ..machine import Cta, Run, Wait, Warp
from ..memory import Memory, check_alignment, cta_name
from ..shadow_memory import CELL, Access, Kind, Shadow
from ..vector_clocks import AGENT_BITS, ANY_PROXY, NOTHING, ORDERED, TENSOR_FENCED, Clock, advanced, join, meet

LANES = 128
COLUMNS = 512
BAND = 16  # no instruction reaches fewer lanes than this, so one shadow entry stands for a column of a band
UNDEFINED_HALF = 0x7FFD_0000  # what a 16-bit value leaves in the top of its cell
ALLOCATION_SIZES = (32, 64, 128, 256, 512)


class TensorMemory(Memory):
    space = "tensor"

    def __init__(self, cta: Cta) -> None:
        super().__init__(np.full(LANES * COLUMNS * 4, 0xFF, np.uint8))
        self.cta = cta
        self.cells = self.pieces[4].reshape(LANES, COLUMNS)
        self.shadow = Shadow(cta.cluster.launch.timeline, LANES // BAND * COLUMNS * CELL)
        self.allocations: dict[int, tuple[int, int]] = {}  # by first column: the size and the allocation's stamp
        self.is_allocated = np.zeros(COLUMNS, bool)
        self.last_size = COLUMNS
        self.may_allocate = True
        self.pair_requests: list[tuple[str, int]] = []  # the paired allocations and releases that this CTA has begun
        self.pair_columns: list[int] = []  # in the even CTA: where the pair's allocations went
        self.pair_allocations = 0
        cta.on_exit.append(self._check_for_leaks)

    def _check_for_leaks(self) -> None:
        timeline = self.cta.cluster.launch.timeline
        for size, stamp in self.allocations.values():
            raise KernelFault(
                f"CTA {cta_name(self.cta.id)} exits with {size} columns of tensor memory still allocated by:"
                f"{reports.describe_event(timeline, stamp)}",
                fix="release them with tcgen05.dealloc once every access has finished",
                loc=timeline.event(stamp)[1].location,
            )

    def entries(self, bands: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The shadow's addresses for the given columns of the given bands, which must be allocated."""
        if columns.max() >= COLUMNS or not self.is_allocated[columns].all():
            held = ", ".join(f"{first} to {first + size - 1}" for first, (size, _) in self.allocations.items())
            raise KernelFault(
                f"columns {columns.min()} to {columns.max()} of tensor memory are not all allocated in CTA "
                f"{cta_name(self.cta.id)}, which holds {held or 'none'}",
                fix="address tensor memory from what tcgen05.alloc returned, and allocate enough columns",
            )
        return ((bands[:, None] * COLUMNS + columns) * CELL).ravel()

    def describe(self, addresses: np.ndarray, size: int) -> str:
        bands, columns = np.divmod(addresses // CELL, COLUMNS)
        first = max((first for first in self.allocations if first <= columns.min()), default=0)
        return (
            f"lanes {bands.min() * BAND} to {bands.max() * BAND + BAND - 1}, columns {columns.min() - first} to "
            f"{columns.max() - first} of the tensor memory allocated in CTA {cta_name(self.cta.id)}"
        )

    def free_places(self, size: int) -> list[int]:
        return [first for first in range(0, COLUMNS, size) if not self.is_allocated[first : first + size].any()]


class TensorStreams:
    """The agents of a warp's tcgen05 operations."""

    def __init__(self, warp: Warp) -> None:
        agents = warp.cluster.agents
        self.transfers = {"ld": agents.one(), "st": agents.one()}
        self.first_mma = agents.one_per_lane()
        self.first_copy = agents.one_per_lane()
        self.last_issue = 0
        self.last_commit_due = 0
        self.fenced: Clock = NOTHING  # in its first row, what tcgen05 operations are ordered after by the ISA's letter
        self.finished: Clock = NOTHING  # the warp's own loads and stores that it has waited for


def tensor_access(warp: Warp, kind: Kind, time: int, agent: int, known: Clock, queued: Clock | None = None) -> Access:
    """An access to tensor memory. An MMA or a copy gives as `queued` the unfinished work that it runs after."""
    streams = warp.state(TensorStreams)
    fenced = join(streams.fenced, streams.finished)
    if queued is None:
        fenced = meet(fenced, known)
    else:
        fenced = join(fenced, queued)
        known = join(known, fenced)
    row = fenced[ORDERED] if warp.launch.strict else None
    return Access(kind, time, agent, known, after_writes=row, after_reads=row)


def take_cta_group(form: Form) -> bool:
    """Whether the instruction works on a CTA pair."""
    group = form.need("cta_group::1", "cta_group::2")
    if form.program.cta_group not in (None, group):
        raise form.error("every tcgen05 instruction of a kernel must use the same .cta_group")
    form.program.cta_group = group
    return group == "cta_group::2"


def needs_blackwell(form: Form) -> None:
    form.needs_target("tcgen05", "sm_100a", "sm_100f", "sm_103a", "sm_103f", "sm_110a", "sm_110f")


def pair_of(cta: Cta) -> list[Cta]:
    pair = cta.cluster.ctas[cta.rank & ~1 :][:2]
    if len(cta.cluster.ctas) % 2:
        raise KernelFault(".cta_group::2 needs a cluster with an even number of CTAs")
    return pair


def _column_count(values: np.ndarray, lanes: Lanes) -> int:
    size = uniform(values, lanes, "the number of tensor-memory columns")
    if size not in ALLOCATION_SIZES:
        raise KernelFault(f"tensor memory comes in a power of two from 32 to {COLUMNS} columns, got {size}")
    return size


def _meet_peer(warp: Warp, is_paired: bool, request: tuple[str, int]) -> Wait:
    """Each CTA of a pair may block until the other makes the same request. The meeting orders no accesses."""
    if not is_paired:
        return Wait(lambda: True, str)
    own, peer = warp.cta.state(TensorMemory), pair_of(warp.cta)[~warp.cta.rank & 1].state(TensorMemory)
    place = len(own.pair_requests)
    own.pair_requests.append(request)
    if peer.pair_requests[place : place + 1] not in ([], [request]):
        raise KernelFault("both CTAs of a pair must allocate and release tensor memory alike")
    return Wait(lambda: len(peer.pair_requests) > place, lambda: f"for the other CTA of its pair to {request[0]} too")


@decodes("tcgen05.alloc")
def _allocate(form: Form) -> Run:
    needs_blackwell(form)
    form.aligned()
    is_paired, space = take_cta_group(form), form.take("shared::cta")
    destination, count = form.operands(2)
    address, read_count = form.address(destination, space), form.reader(count, form.need("b32"))

    def run(warp: Warp, lanes: Lanes) -> Wait:
        memory, size = warp.cta.state(TensorMemory), _column_count(read_count(warp.registers), lanes)
        if not memory.may_allocate:
            raise KernelFault("a CTA cannot allocate tensor memory after tcgen05.relinquish_alloc_permit")
        if size > memory.last_size:
            raise KernelFault(f"an allocation of {size} columns cannot follow a smaller one of {memory.last_size}")
        memory.last_size = size
        peer = _meet_peer(warp, is_paired, ("allocate", size))
        place = np.array([uniform(address(warp.registers), lanes, "the destination of tcgen05.alloc")])
        check_alignment(place, 4, "shared")

        def finish() -> None:
            first = warp.launch.random.choice(memory.free_places(size))  # so that no kernel can count on column 0
            if is_paired:
                agreed = pair_of(warp.cta)[0].state(TensorMemory).pair_columns
                if len(agreed) == memory.pair_allocations:
                    agreed.append(first)
                first = agreed[memory.pair_allocations]
                memory.pair_allocations += 1
            memory.allocations[first] = (size, warp.tick() << AGENT_BITS)
            memory.is_allocated[first : first + size] = True
            store(warp, resolve(warp, space, place)[0], lanes.ids[:1], np.array([first], np.uint32))

        def describe() -> str:
            free = COLUMNS - int(memory.is_allocated.sum())
            return (
                f"for {size} columns of tensor memory, of which {free} are free" if peer.is_over() else peer.describe()
            )

        return Wait(lambda: peer.is_over() and bool(memory.free_places(size)), describe, finish)

    return run


@decodes("tcgen05.dealloc")
def _release(form: Form) -> Run:
    needs_blackwell(form)
    form.aligned()
    is_paired, type_name = take_cta_group(form), form.need("b32")
    read_address, read_count = (form.reader(operand, type_name) for operand in form.operands(2))

    def run(warp: Warp, lanes: Lanes) -> Wait:
        memory, size = warp.cta.state(TensorMemory), _column_count(read_count(warp.registers), lanes)
        first = uniform(read_address(warp.registers), lanes, "a tensor-memory address")
        if memory.allocations.get(first, (0, 0))[0] != size:
            raise KernelFault(f"no allocation of {size} columns of tensor memory starts at address {first:#x}")
        entries = memory.entries(np.arange(LANES // BAND), np.arange(first, first + size))
        access = Access(Kind.WRITE, warp.tick(), warp.knowledge.first_agent, warp.knowledge.of_any(lanes))
        check_races(warp, memory, access, entries, CELL)
        memory.shadow.forget(entries)
        del memory.allocations[first]
        memory.is_allocated[first : first + size] = False
        return _meet_peer(warp, is_paired, ("release", size))

    return run


@decodes("tcgen05.relinquish_alloc_permit")
def _stop_allocating(form: Form) -> Run:
    needs_blackwell(form)
    form.aligned()
    take_cta_group(form)
    form.operands(0)

    def run(warp: Warp, lanes: Lanes) -> None:
        warp.cta.state(TensorMemory).may_allocate = False

    return run


_REGISTERS_PER_REPEAT = {"32x32b": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4, "16x32bx2": 1}


@lru_cache(maxsize=256)
def _fragment(shape: str, registers: int, packs: bool, second_half: int) -> tuple[np.ndarray, np.ndarray]:
    """The lane and column of [register, thread], from the address (PTX ISA, "Data Movement Shape")."""
    r, t = np.arange(registers)[:, None], LANE_IDS
    lane, column = {
        "32x32b": (t, r),
        "16x64b": (t // 4 + t % 2 * 8, 2 * r + t // 2 % 2),
        "16x128b": (t // 4 + r % 2 * 8, r // 2 * 4 + t % 4),
        "16x256b": (t // 4 + r // 2 % 2 * 8, r // 4 * 8 + t % 4 * 2 + r % 2),
        "16x32bx2": (t % 16, r),
    }[shape]
    lane, column = np.broadcast_arrays(lane, column * (1 + packs) + t // 16 * second_half)
    return lane.copy(), column.copy()


@decodes("tcgen05.ld", "tcgen05.st")
def _transfer(form: Form) -> Run:
    needs_blackwell(form)
    form.aligned()
    form.need("b32")
    direction, shape = form.name[-2:], form.need(*_REGISTERS_PER_REPEAT)
    loads, count = direction == "ld", _REGISTERS_PER_REPEAT[shape]
    count *= int(form.need(*(f"x{1 << power}" for power in range(8) if count << power <= 128))[1:])
    packs = form.flag("pack::16b" if loads else "unpack::16b")
    operands = list(form.operands(3 if shape == "16x32bx2" else 2))
    fragments = form.items(operands.pop(0 if loads else -1), count)
    address = form.address(operands[0], "tensor")
    lane_offsets, column_offsets = _fragment(shape, count, packs, form.count(operands[1]) if operands[1:] else 0)
    touched = np.unique(column_offsets[..., None] + np.arange(1 + packs))
    height = WARP_SIZE if shape == "32x32b" else BAND
    writers = [form.writer(item, "b32") for item in fragments] if loads else []
    readers = [] if loads else [form.reader(item, "b32") for item in fragments]

    def run(warp: Warp, lanes: Lanes) -> None:
        lane, column = divmod(uniform(address(warp.registers), lanes, "a tensor-memory address"), 1 << 16)
        quadrant = warp.index % 4 * WARP_SIZE
        if lane not in range(quadrant, quadrant + WARP_SIZE, height):
            raise KernelFault(
                f"wrong quadrant: warp {warp.index} reaches only lanes {quadrant} to {quadrant + WARP_SIZE - 1} of "
                f"tensor memory, in steps of {height}, but the address names lanes {lane} to {lane + height - 1}",
                fix="add (32 * (warp % 4)) << 16 to the address",
            )
        memory, agent = warp.cta.state(TensorMemory), warp.state(TensorStreams).transfers[direction]
        bands = np.arange(lane // BAND, (lane + height) // BAND)
        entries = memory.entries(bands, column + touched)
        access = tensor_access(warp, Kind.READ if loads else Kind.WRITE, warp.tick(), agent, warp.knowledge.of_warp())
        unwritten = check_races(warp, memory, access, entries, CELL)
        # An MMA of 64 rows fills half of each quadrant, and loading the other half along with it is harmless.
        if unwritten is not None and np.bincount(unwritten // CELL % COLUMNS).max() == len(bands):
            suspect(warp, memory, access, unwritten)
        rows, columns, cells = lane + lane_offsets, column + column_offsets, memory.cells
        if loads:
            values = cells[rows, columns] & 0xFFFF | cells[rows, columns + 1] << 16 if packs else cells[rows, columns]
            for write, value in zip(writers, values, strict=True):
                write(warp, lanes, value)
            return
        values = np.array([read(warp.registers) for read in readers])
        if packs:
            cells[rows, columns + 1] = values >> 16 | UNDEFINED_HALF
        cells[rows, columns] = values & 0xFFFF | UNDEFINED_HALF if packs else values

    return run


@decodes("tcgen05.wait::ld", "tcgen05.wait::st")
def _wait(form: Form) -> Run:
    needs_blackwell(form)
    form.aligned()
    form.operands(0)

    def run(warp: Warp, lanes: Lanes) -> None:
        streams = warp.state(TensorStreams)
        agent = streams.transfers[form.name[-2:]]
        streams.finished = advanced(streams.finished, agent, warp.launch.timeline.now, ANY_PROXY)
        warp.knowledge.learn(lanes, streams.finished)

    return run


@decodes("tcgen05.fence::before_thread_sync")
def _fence_before(form: Form) -> Run:
    needs_blackwell(form)
    form.operands(0)

    def run(warp: Warp, lanes: Lanes) -> None:
        streams = warp.state(TensorStreams)
        published = np.zeros_like(streams.finished)
        published[TENSOR_FENCED] = streams.finished[ORDERED]
        # MMAs and copies need not have finished for another thread's MMAs to queue up behind them.
        issuers = np.concatenate([streams.first_mma + lanes.ids, streams.first_copy + lanes.ids])
        warp.knowledge.learn(lanes, advanced(published, issuers, streams.last_issue, TENSOR_FENCED))

    return run


@decodes("tcgen05.fence::after_thread_sync")
def _fence_after(form: Form) -> Run:
    needs_blackwell(form)
    form.operands(0)

    def run(warp: Warp, lanes: Lanes) -> None:
        known = warp.knowledge.of_any(lanes)
        fenced = np.zeros_like(known)
        fenced[ORDERED] = known[TENSOR_FENCED]
        streams = warp.state(TensorStreams)
        streams.fenced = join(streams.fenced, fenced)

    return run
