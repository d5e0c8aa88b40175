"""cp.async: small asynchronous copies that each thread makes from global to shared memory."""

import numpy as np

from tmajit.ir.errors import KernelFault

from ..accesses import resolve, track
from ..decode import Form, decodes, uniform
from ..lanes import Lanes, holds_everywhere
from ..machine import Run, Warp
from ..memory import PIECES, check_alignment
from ..shadow_memory import Access, Kind
from ..vector_clocks import AGENT_BITS, ANY_PROXY, NOTHING, ORDERED, Clock, CommitGroups, advanced
from .mbarriers import find_mbarrier


class ThreadCopies:
    def __init__(self, warp: Warp) -> None:
        self.first_agent = warp.cluster.agents.one_per_lane()
        self.groups = CommitGroups()


@decodes("cp.async.ca", "cp.async.cg")
def _copy(form: Form) -> Run:
    space = form.need("shared", "shared::cta")
    form.need("global")
    form.take("L2::64B", "L2::128B", "L2::256B")
    hints = form.flag("L2::cache_hint")
    operands = form.operands(3 + hints, 4 + hints)
    destination, source = form.address(operands[0], space), form.address(operands[1], "global")
    size = form.constant(operands[2])
    if size not in ((16,) if form.name.endswith("cg") else (4, 8, 16)):
        raise form.error(f"{form.name} cannot copy {size} bytes")
    amount = operands[3] if len(operands) == 4 + hints else size
    is_flag = form.size_of(amount) == 1  # a predicate that says to ignore the source
    read_amount = form.reader(amount, "pred" if is_flag else "u32")
    form.instruction.is_plain_store = True

    def run(warp: Warp, lanes: Lanes) -> None:
        amounts = read_amount(warp.registers)[lanes.index]
        sizes = size * ~amounts if is_flag else amounts
        if not holds_everywhere(sizes <= size):
            raise KernelFault(f"the source size {sizes.max()} is more than the {size} bytes of the copy")
        time, agents = warp.tick(), warp.state(ThreadCopies).first_agent + lanes.ids
        memory, sources = warp.launch.memory, source(warp.registers)[lanes.index]
        check_alignment(sources[sizes != 0], size, "global")

        def access(kind: Kind, agents: np.ndarray) -> Access:
            return Access(kind, time, agents, warp.knowledge.common, warp.knowledge)

        def fetch(addresses: np.ndarray, piece: int, agents: np.ndarray) -> np.ndarray:
            memory.check(addresses, piece, False)
            track(warp, memory, access(Kind.READ, agents), addresses, piece)
            return memory.read(addresses, piece)

        data, whole = np.zeros(len(sources), PIECES[size]), sizes == size
        data[whole] = fetch(sources[whole], size, agents[whole])
        data_bytes = data.view(np.uint8).reshape(-1, size)
        if not holds_everywhere(whole):
            pieces, offsets = np.nonzero((np.arange(size) < sizes[:, None]) & ~whole[:, None])
            data_bytes[pieces, offsets] = fetch(sources[pieces] + offsets, 1, agents[pieces])
        ((shared, places, _, _),) = resolve(warp, space, destination(warp.registers)[lanes.index])
        check_alignment(places, size, "shared")
        shared.check(places, size, True)
        write = access(Kind.WRITE, agents)
        write.changed_bytes = lambda: np.sort(
            (places[:, None] + np.arange(size))[
                shared.read(places, size).view(np.uint8).reshape(-1, size) != data_bytes
            ]
        )
        track(warp, shared, write, places, size)
        shared.write(places, size, data)

    return run


def _with_finished(warp: Warp, clock: Clock, agents: np.ndarray, time: int | np.ndarray) -> Clock:
    """Triton feeds the tensor cores from these copies with no proxy fence, so only `strict` asks for one."""
    return advanced(clock, agents, time, ORDERED if warp.launch.strict else ANY_PROXY)


def _commit(warp: Warp, lanes: Lanes) -> None:
    warp.state(ThreadCopies).groups.commit(lanes, warp.launch.timeline.now)


def _wait(warp: Warp, lanes: Lanes, pending: int) -> None:
    copies = warp.state(ThreadCopies)
    times = copies.groups.finished_until(lanes, pending)
    warp.knowledge.learn(lanes, _with_finished(warp, NOTHING, copies.first_agent + lanes.ids, times))


@decodes("cp.async.commit_group")
def _commit_group(form: Form) -> Run:
    form.operands(0)
    return _commit


@decodes("cp.async.wait_group")
def _wait_group(form: Form) -> Run:
    pending = form.count(form.operands(1)[0])
    return lambda warp, lanes: _wait(warp, lanes, pending)


@decodes("cp.async.wait_all")
def _wait_all(form: Form) -> Run:
    form.operands(0)

    def run(warp: Warp, lanes: Lanes) -> None:
        _commit(warp, lanes)
        _wait(warp, lanes, 0)

    return run


@decodes("cp.async.mbarrier.arrive")
def _arrive_when_done(form: Form) -> Run:
    is_counted, space = form.flag("noinc"), form.take("shared", "shared::cta")
    form.need("b64")
    address = form.address(form.operands(1)[0], space)

    def run(warp: Warp, lanes: Lanes) -> None:
        barrier = find_mbarrier(warp, uniform(address(warp.registers), lanes, "the mbarrier of cp.async"), space)
        time, agents = warp.tick(), warp.state(ThreadCopies).first_agent + lanes.ids
        known, stamp = warp.knowledge.of_any(lanes), time << AGENT_BITS | int(agents[0])
        barrier.check_initialised(known, stamp)
        if not is_counted:
            barrier.pending += len(agents)
        warp.cluster.later(time, lambda: barrier.arrive(len(agents), _with_finished(warp, known, agents, time)))

    return run
