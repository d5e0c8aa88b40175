"""Decides what runs next: the clusters of a grid, the warps of a cluster in a seeded order, and each warp's paths."""

import heapq
from collections import deque
from dataclasses import replace
from math import prod

from tmajit.ir.errors import DeadlockError, Error, KernelFault

from . import reports
from .instruction import Instruction
from .instructions.wgmma import check_registers_in_flight
from .lanes import Lanes, bits_of, lanes_of
from .machine import EXIT, SMS, Cluster, Cta, Launch, Path, Wait, Warp
from .special_registers import preset
from .vector_clocks import AGENT_BITS, join, knows

# A poll that fails this often while nothing else happens is taken to wait for ever.
MAX_TIME_OUTS = 100
# A cluster that reads the same values from global memory this often in a row lets another cluster run.
MAX_SPINS = 32


def run_grid(launch: Launch) -> None:
    """Runs clusters one after another. Only one that spins on global memory makes room for the next."""
    count = launch.progress.clusters
    backwards = launch.random.random() < 0.5
    waiting = iter(reversed(range(count)) if backwards else range(count))
    spinning: deque[Cluster] = deque()
    while True:
        has_room = len(spinning) * prod(launch.cluster_shape) < SMS
        number = next(waiting, None) if has_room else None
        if number is None and not spinning:
            return
        cluster = spinning.popleft() if number is None else _start(launch, number)
        if _run_cluster(cluster):
            launch.progress.clusters_done += 1
            cluster.dismantle()
        else:
            spinning.append(cluster)


def _start(launch: Launch, number: int) -> Cluster:
    cluster = Cluster(launch, number)
    for warp in cluster.warps:
        preset(warp)
    return cluster


def _run_cluster(cluster: Cluster) -> bool:
    """Returns True when the cluster has finished, and False if it spins on something that another has to write."""
    try:
        finished = _take_turns(cluster)
    except KernelFault:
        if cluster.suspicion is None:
            raise
        finished = True  # the garbage that was read is the likely cause
    if finished and cluster.suspicion:
        raise cluster.suspicion
    return finished


def _take_turns(cluster: Cluster) -> bool:
    launch, completions = cluster.launch, cluster.completions
    time_outs, last_activity = 0, -1
    cluster.spins = 0
    while cluster.spins < MAX_SPINS:
        cluster.turn += 1
        while completions and completions[0][0] <= cluster.turn:
            _complete_next(cluster)
        if ready := [warp for warp in cluster.warps if _can_run(warp)]:
            _run_turn(launch.random.choice(ready))
            launch.progress.update(launch.steps)
        elif completions:
            cluster.turn = completions[0][0]
        elif not any(warp.live for warp in cluster.warps):
            return True
        else:
            time_outs = time_outs + 1 if launch.timeline.now == last_activity else 0
            last_activity = launch.timeline.now
            if time_outs == MAX_TIME_OUTS or not _time_out(cluster):
                raise reports.deadlock(cluster)
    return False


def _complete_next(cluster: Cluster) -> None:
    _, _, time, action = heapq.heappop(cluster.completions)
    try:
        action()
    except Error as error:
        reports.place(error, *cluster.launch.timeline.event(time << AGENT_BITS))
        raise


def _can_run(warp: Warp) -> bool:
    for path in warp.paths:  # noqa: SIM110  (a generator would double the cost of the scheduler's inner loop)
        if path.wait is None or path.wait.is_over():
            return True
    return False


def _time_out(cluster: Cluster) -> bool:
    """Lets every pending poll fail, since the code after it may be what the others wait for."""
    polls = [(warp, path) for warp in cluster.warps for path in warp.paths if path.wait and path.wait.may_time_out]
    for warp, path in polls:
        _resume(warp, path)
    return bool(polls)


def _resume(warp: Warp, path: Path) -> None:
    assert path.wait is not None
    warp.instruction = warp.launch.program.code[path.pc]
    wait, path.wait = path.wait, None
    if wait.finish:
        wait.finish()
    path.pc += not wait.repeats


def _choose_path(warp: Warp) -> Path | None:
    for path in warp.paths:
        if path.wait and path.wait.is_over():
            _resume(warp, path)
    if len(warp.paths) == 1:
        return None if warp.paths[0].wait else warp.paths[0]
    merged: dict[int, Path] = {}
    for path in list(warp.paths):
        if path.wait is None or path.wait.repeats:
            first = merged.setdefault(path.pc, path)
            if first is not path:
                first.lanes, first.wait = lanes_of(first.lanes.bits | path.lanes.bits), None
                warp.paths.remove(path)
    ready = [path for path in warp.paths if path.wait is None]
    if ready and warp.is_spinning:  # the lane that holds the lock may be on another path
        warp.is_spinning = False
        return warp.launch.random.choice(ready)
    ranks = warp.launch.program.ranks
    # Lanes in a function go first, so that those which did not call it wait for them after the call.
    return min(ready, key=lambda path: (-warp.call_depths[path.lanes.members[0]], ranks[path.pc]), default=None)


def _run_turn(warp: Warp) -> None:
    launch = warp.launch
    budget = launch.random.randint(1, warp.pace)
    try:
        while budget > 0 and (path := _choose_path(warp)):
            steps = _run_path(warp, path, budget)
            budget -= steps
            warp.steps += steps
            launch.steps += steps
    except Error as error:
        reports.place(error, warp.actor, warp.instruction)
        raise
    if warp.steps > launch.max_steps and warp.live:
        endless = DeadlockError(
            f"a warp ran more than the step limit of {launch.max_steps:,} instructions, so a loop may never end",
            fix="make the loop end, or raise the limit with max_steps",
        )
        reports.place(endless, warp.actor, warp.instruction)
        raise endless


def _run_path(warp: Warp, path: Path, budget: int) -> int:
    """Runs until the path blocks, splits or could meet another one. Returns the number of instructions."""
    launch, registers = warp.launch, warp.registers
    code, runs, executed = launch.program.code, launch.runs, launch.executed
    pc, active = path.pc, path.lanes
    diverged = len(warp.paths) > 1
    if warp.actor.unit is not path.unit:
        warp.actor = replace(warp.actor, unit=path.unit)
    steps = 0
    while steps < budget:
        instruction = code[pc]
        if diverged and steps and instruction.is_meeting_point:
            break
        steps += 1
        lanes = active
        if instruction.guard is not None:
            bits = active.bits & (bits_of(registers[instruction.guard].tobytes()) ^ instruction.guard_flip)
            if not bits:
                pc += 1
                continue
            lanes = lanes_of(bits)
        warp.instruction = instruction
        if lanes.bits != warp.live and (wait := _wait_for_members(warp, path, instruction, lanes)):
            path.wait = wait
            break
        if warp.in_flight and not warp.in_flight.keys().isdisjoint(instruction.registers):
            check_registers_in_flight(warp, instruction)
        executed[pc] += 1
        outcome = runs[pc](warp, lanes)
        if outcome is None:
            pc += 1
        elif type(outcome) is int and outcome != EXIT and lanes.bits == active.bits:
            pc = outcome
        elif isinstance(outcome, Wait):
            path.wait = outcome
            break
        else:
            path.pc = pc + 1
            _split(warp, path, outcome if isinstance(outcome, list) else [(outcome, lanes)])
            return steps
    path.pc = pc
    return steps


def _wait_for_members(warp: Warp, path: Path, instruction: Instruction, lanes: Lanes) -> Wait | None:
    """Holds a collective instruction until all the lanes that it names have reached it."""
    if instruction.is_aligned:
        members = warp.live
    elif instruction.members:
        members = 0
        for mask in set(instruction.members(warp.registers)[lanes.index].tolist()):
            members |= mask
    else:
        return None
    if members & path.lanes.bits & ~lanes.bits:
        raise KernelFault("only some lanes of the warp run this instruction, which needs them all")

    def absent() -> int:
        return members & warp.live & ~path.lanes.bits

    if not absent():
        return None
    return Wait(lambda: not absent(), lambda: f"for lanes {absent():#010x} of the same warp to join in", repeats=True)


def _split(warp: Warp, path: Path, jumps: list[tuple[int, Lanes]]) -> None:
    for target, lanes in jumps:
        path.lanes = lanes_of(path.lanes.bits & ~lanes.bits)
        if target == EXIT:
            _exit(warp, lanes)
        else:
            warp.paths.append(Path(target, lanes, path.unit))
    if not path.lanes.bits:
        warp.paths.remove(path)


def _exit(warp: Warp, lanes: Lanes) -> None:
    cta = warp.cta
    cta.exited = join(cta.exited, warp.knowledge.of_any(lanes))
    warp.live = warp.knowledge.live = warp.live & ~lanes.bits
    cta.live_warps -= not warp.live
    for notify in cta.on_thread_exit:
        notify()
    if not cta.live_warps:
        _check_exit(cta)


def _check_exit(cta: Cta) -> None:
    for stamp in cta.must_outlive.values():
        if not knows(cta.exited, stamp):
            raise reports.early_exit(cta.cluster.launch.timeline, cta.id, stamp)
    for check in cta.on_exit:
        check()
