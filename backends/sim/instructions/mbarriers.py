"""mbarriers: their counts and phases, and the ordering that each completed phase hands on."""

from collections.abc import Callable

import numpy as np

from tmajit.ir.errors import KernelFault

from .. import reports
from ..accesses import SHARED_SPACES, reach, shared_owner, thread_access, track
from ..decode import Form, decodes
from ..lanes import WARP_SIZE, Lanes, lanes_of
from ..machine import Cta, Run, Wait, Warp
from ..memory import check_alignment, cta_name
from ..shadow_memory import Kind
from ..syntax import SINK
from ..vector_clocks import AGENT_BITS, AGENT_MASK, ANY_PROXY, NOTHING, Clock, advanced, join, knows

MAX_COUNT = (1 << 20) - 1
SIZE = 8
SIGNATURE = 0x7FFD_BA77_7FFD_BA77  # what a live barrier's bytes hold, so that overwriting them shows


class Mbarrier:
    def __init__(self, cta: Cta, address: int, count: int, initialised: int) -> None:
        self.cta = cta
        self.timeline = cta.cluster.launch.timeline
        self.address = address
        self.expected = self.pending = count
        self.initialised = initialised
        self.phase = 0
        self.bytes_expected = self.bytes_landed = 0
        self.agent = cta.cluster.agents.one()  # stands for the copies that signal this barrier
        self.copies: list[int] = []  # the stamps of those under way
        self.gathered: Clock = NOTHING
        self.completed: Clock = NOTHING  # what the latest completed phase hands to its waiters
        self.arrivals: list[int] = []
        self.previous_arrivals: list[int] = []
        self.uses: dict[int, int] = {}  # by agent, the stamp of the latest wait or signal

    @property
    def name(self) -> str:
        return f"mbarrier {self.cta.shared.barrier_name(self.address)} of CTA {cta_name(self.cta.id)}"

    def describe(self) -> str:
        due = self.bytes_expected - self.bytes_landed
        arrivals = f"{self.pending} of {self.expected} arrivals"
        if due < 0:
            return (
                f"{arrivals} are still due, and the byte count is wrong: {self.bytes_landed} bytes have landed where "
                f"{self.bytes_expected} were expected"
            )
        if not self.bytes_expected:
            return f"{arrivals} are still due"
        return f"{arrivals} and {due} of {self.bytes_expected} bytes are still due"

    def check_initialised(self, clock: Clock, stamp: int) -> None:
        if not knows(clock, self.initialised) and (stamp ^ self.initialised) & AGENT_MASK:
            raise reports.unordered_pair(
                self.timeline,
                f"{self.name} may be used before it is initialised",
                self.initialised,
                stamp,
                "put a CTA barrier between them; in a cluster, fence.mbarrier_init and then a cluster barrier",
            )

    def check_phase(self, clock: Clock, stamp: int) -> None:
        """An arrival that is not ordered after those of the phase before could have been counted in that phase."""
        if self.cta.cluster.launch.program.has_relaxed_mbarriers:
            return  # relaxed arrivals and waits keep phases apart without leaving a trace in the clocks
        for earlier in self.previous_arrivals:
            if not knows(clock, earlier) and (stamp ^ earlier) & AGENT_MASK:
                raise reports.unordered_pair(
                    self.timeline,
                    f"two arrivals on {self.name} fell into phases {self.phase - 1} and {self.phase}, but nothing "
                    "orders them, so either could be counted in the other's phase",
                    earlier,
                    stamp,
                    f"check the barrier's count ({self.expected}), and that each phase is waited for before the next",
                )

    def check_idle(self, clock: Clock, stamp: int) -> None:
        """Before the barrier is invalidated or initialised again."""
        for use in [*self.copies, *self.uses.values()]:
            if not knows(clock, use):
                problem = f"{self.name} is invalidated or initialised again while it may still be in use"
                raise reports.unordered_pair(self.timeline, problem, use, stamp, "put a CTA barrier between them")

    def expect(self, size: int) -> None:
        self.bytes_expected += size
        if self.bytes_expected - self.bytes_landed > MAX_COUNT:
            raise KernelFault(f"{self.name} can expect at most {MAX_COUNT} bytes, got {self.bytes_expected}")

    def arrive(self, count: int, clock: Clock, stamp: int | None = None) -> None:
        if not 1 <= count <= self.pending:
            raise KernelFault(
                f"{count} more arrive on {self.name} than phase {self.phase} has room for: {self.describe()}",
                fix="make the barrier's count and bytes match its arrivals and copies, and wait for each phase",
            )
        self.pending -= count
        if stamp is not None:
            self.arrivals.append(stamp)
        self.gather(clock)

    def gather(self, clock: Clock) -> None:
        self.gathered = join(self.gathered, clock)
        if self.pending or self.bytes_landed != self.bytes_expected:
            return
        if self.copies:
            copy = reports.describe_event(self.timeline, self.copies[0])
            raise KernelFault(
                f"wrong byte count or phase: phase {self.phase} of {self.name} completed after {self.bytes_landed} "
                f"bytes, while this copy to it is still under way:{copy}",
                fix="expect the bytes of every copy that signals the phase, and wait for a slot before refilling it",
                loc=self.timeline.event(self.copies[0])[1].location,
            )
        self.phase += 1
        self.pending = self.expected
        self.bytes_expected = self.bytes_landed = 0
        self.completed = self.gathered
        self.previous_arrivals, self.arrivals = self.arrivals, []

    def start_copy(self, warp: Warp, time: int, size: int, clock: Clock) -> None:
        """Signals `size` bytes some time later. The copy's accesses carry this barrier's agent."""
        stamp = time << AGENT_BITS | self.agent
        reach(warp, self.cta, clock, stamp)
        self.check_initialised(clock, stamp)
        self.copies.append(stamp)

        def land() -> None:
            self.copies.remove(stamp)
            self.bytes_landed += size
            self.gather(advanced(clock, self.agent, time, ANY_PROXY))

        warp.cluster.later(time, land)


def mbarriers_of(cta: Cta) -> dict[int, Mbarrier]:
    return {}


def mbarrier_in(cta: Cta, offset: int) -> Mbarrier:
    barrier = cta.state(mbarriers_of).get(offset)
    if barrier is None:
        raise KernelFault(
            f"the mbarrier {cta.shared.barrier_name(offset)} of CTA {cta_name(cta.id)} is not initialised",
            fix="run mbarrier.init first, then a CTA barrier (a cluster barrier if other CTAs use it)",
        )
    if cta.shared.pieces[SIZE].item(offset // SIZE) != SIGNATURE:
        writer = reports.describe_event(barrier.timeline, cta.shared.shadow.last_write(offset, SIZE))
        raise KernelFault(f"{barrier.name} is used after this has overwritten it:{writer}", fix="keep data off it")
    return barrier


def find_mbarrier(warp: Warp, address: int, space: str | None) -> Mbarrier:
    return mbarrier_in(*shared_owner(warp, address, space))


def _own_mbarrier(warp: Warp, address: int, space: str | None) -> Mbarrier:
    barrier = find_mbarrier(warp, address, space)
    if barrier.cta is not warp.cta:
        raise KernelFault(f"{barrier.name} belongs to another CTA, so this one can only signal it")
    return barrier


def _reset(warp: Warp, lane: int, address: int, space: str | None) -> tuple[int, int]:
    """Removes any barrier at the address and writes its bytes. Returns their offset and the write's stamp."""
    cta, offset = shared_owner(warp, address, space)
    if cta is not warp.cta:
        raise KernelFault("only its own CTA can initialise or invalidate an mbarrier")
    place = np.array([offset])
    check_alignment(place, SIZE, "mbarrier")
    cta.shared.check(place, SIZE, True)
    access = thread_access(warp, Kind.WRITE, np.array([lane]))
    track(warp, cta.shared, access, place, SIZE)
    cta.shared.pieces[SIZE][offset // SIZE] = SIGNATURE
    stamp = access.time << AGENT_BITS | warp.knowledge.first_agent + lane
    if old := cta.state(mbarriers_of).pop(offset, None):
        old.check_idle(warp.knowledge.of_any(lanes_of(1 << lane)), stamp)
    return offset, stamp


@decodes("mbarrier.init")
def _initialise(form: Form) -> Run:
    space = form.take("shared", "shared::cta")
    form.need("b64")
    location, count = form.operands(2)
    address, read_count = form.address(location, space), form.reader(count, "u32")

    def run(warp: Warp, lanes: Lanes) -> None:
        addresses, counts = address(warp.registers), read_count(warp.registers)
        for lane in lanes.members:
            if not 1 <= counts.item(lane) <= MAX_COUNT:
                raise KernelFault(f"an mbarrier's count must be from 1 to {MAX_COUNT}, got {counts.item(lane)}")
            offset, stamp = _reset(warp, lane, addresses.item(lane), space)
            warp.cta.state(mbarriers_of)[offset] = Mbarrier(warp.cta, offset, counts.item(lane), stamp)

    return run


@decodes("mbarrier.inval")
def _invalidate(form: Form) -> Run:
    space = form.take("shared", "shared::cta")
    form.need("b64")
    address = form.address(form.operands(1)[0], space)

    def run(warp: Warp, lanes: Lanes) -> None:
        for lane in lanes.members:
            _own_mbarrier(warp, address(warp.registers).item(lane), space)
            _reset(warp, lane, address(warp.registers).item(lane), space)

    return run


def _is_relaxed(form: Form, default: str) -> bool:
    form.take("cta", "cluster")
    is_relaxed = form.take(default, "relaxed") == "relaxed"
    form.program.has_relaxed_mbarriers |= is_relaxed
    return is_relaxed


def _by_address(addresses: np.ndarray, lanes: Lanes) -> list[tuple[int, Lanes]]:
    distinct = dict.fromkeys(addresses[lanes.index].tolist())
    return [(address, lanes if len(distinct) == 1 else lanes.where(addresses == address)) for address in distinct]


def _use(warp: Warp, barrier: Mbarrier, lanes: Lanes) -> tuple[Clock, int]:
    """Checks that `lanes` may signal the barrier. Returns what they know, and the stamp of their signal."""
    stamp = warp.tick() << AGENT_BITS | warp.knowledge.first_agent + lanes.members[0]
    clock = warp.knowledge.of_any(lanes)
    if barrier.cta is not warp.cta:
        reach(warp, barrier.cta, clock, stamp)
    barrier.check_initialised(clock, stamp)
    barrier.uses[stamp & AGENT_MASK] = stamp
    return clock, stamp


@decodes("mbarrier.arrive", "mbarrier.arrive_drop")
def _arrive(form: Form) -> Run:
    expects, must_not_complete = form.flag("expect_tx"), form.flag("noComplete")
    is_relaxed, space = _is_relaxed(form, "release"), form.take(*SHARED_SPACES)
    form.need("b64")
    state, location, *amount = form.operands(*((3,) if expects else (2, 3)))
    write, address = form.writer(state, "b64"), form.address(location, space)
    read_amount = form.reader(amount[0] if amount else 1, "u32")
    drops, wants_state = form.name.endswith("drop"), state != SINK

    def run(warp: Warp, lanes: Lanes) -> None:
        amounts, phases = read_amount(warp.registers), np.zeros(WARP_SIZE, np.uint64)
        for place, team in _by_address(address(warp.registers), lanes):
            barrier = (_own_mbarrier if wants_state else find_mbarrier)(warp, place, space)
            clock, stamp = _use(warp, barrier, team)
            published, checked_phase = warp.knowledge.fenced if is_relaxed else clock, None
            for lane in team.members:
                phase = phases[lane] = barrier.phase
                count = 1 if expects else amounts.item(lane)
                if expects:
                    barrier.expect(amounts.item(lane))
                barrier.expected -= count * drops
                if phase == checked_phase:
                    barrier.arrive(count, NOTHING)
                else:
                    barrier.check_phase(clock, stamp)
                    barrier.arrive(count, published, stamp)
                    checked_phase = phase
                if must_not_complete and barrier.phase != phase:
                    raise KernelFault(f"a .noComplete arrival completed a phase of {barrier.name}")
        write(warp, lanes, phases)

    return run


@decodes("mbarrier.expect_tx", "mbarrier.complete_tx")
def _count_bytes(form: Form) -> Run:
    form.flag("relaxed")
    form.take("cta", "cluster")
    space = form.take(*SHARED_SPACES)
    form.need("b64")
    location, size = form.operands(2)
    address, read_size = form.address(location, space), form.reader(size, "u32")

    def run(warp: Warp, lanes: Lanes) -> None:
        for lane in lanes.members:
            barrier = find_mbarrier(warp, address(warp.registers).item(lane), space)
            _use(warp, barrier, lanes_of(1 << lane))
            if form.name == "mbarrier.expect_tx":
                barrier.expect(read_size(warp.registers).item(lane))
            else:
                barrier.bytes_landed += read_size(warp.registers).item(lane)
            barrier.gather(NOTHING)

    return run


@decodes("mbarrier.try_wait", "mbarrier.test_wait")
def _wait(form: Form) -> Run:
    """Both forms block, as a thread may always be slow. They fail only when nothing else can run."""
    by_parity, is_relaxed, space = form.flag("parity"), _is_relaxed(form, "acquire"), form.take("shared", "shared::cta")
    form.need("b64")
    outcome, location, phase, *_ = form.operands(3, 4)
    write, address = form.writer(outcome, "pred"), form.address(location, space)
    read_phase = form.reader(phase, "u32" if by_parity else "u64")

    def run(warp: Warp, lanes: Lanes) -> Wait | None:
        knowledge = warp.knowledge
        waits: list[tuple[Mbarrier, int, Lanes]] = []
        parities = (read_phase(warp.registers) & 1).astype(np.int64)
        for key, team in _by_address(address(warp.registers) << 1 | parities, lanes):
            barrier = _own_mbarrier(warp, key >> 1, space)
            if not knows(knowledge.common, barrier.initialised):
                stamp = warp.tick() << AGENT_BITS | knowledge.first_agent + team.members[-1]
                barrier.check_initialised(knowledge.of_all(team.bits), stamp)
            waits.append((barrier, key & 1, team))

        def finish() -> None:
            passed = 0
            for barrier, parity, team in waits:
                if mbarrier_in(barrier.cta, barrier.address) is not barrier:
                    raise KernelFault(f"{barrier.name} was initialised again while this thread waited on it")
                if barrier.phase & 1 != parity:
                    passed |= team.bits
                    waiter = knowledge.first_agent + team.members[0]
                    barrier.uses[waiter] = warp.tick() << AGENT_BITS | waiter
                    if is_relaxed:
                        knowledge.observed = join(knowledge.observed, barrier.completed)
                    else:
                        knowledge.learn(team, barrier.completed)
            write(warp, lanes, lanes_of(passed).mask)

        def describe() -> str:
            return "; ".join(f"for phase {each.phase} of {each.name}: {each.describe()}" for each, _, _ in waits)

        is_over = _any_passes(waits)
        if is_over():
            finish()
            return None
        return Wait(is_over, describe, finish, may_time_out=True)

    return run


def _any_passes(waits: list[tuple[Mbarrier, int, Lanes]]) -> Callable[[], bool]:
    if len(waits) > 1:
        return lambda: any(barrier.phase & 1 != parity for barrier, parity, _ in waits)
    barrier, parity, _ = waits[0]
    return lambda: barrier.phase & 1 != parity
