"""A loop's schedule in words, for `explain()`."""

from collections import defaultdict
from collections.abc import Iterator

from tmajit.ir.core import Op, Value
from tmajit.ir.errors import Location
from tmajit.ir.hardware import costs
from tmajit.passes.schedule.estimates import dot_cycles, total, work_of
from tmajit.passes.schedule.graph import Node
from tmajit.passes.schedule.listing import Machine
from tmajit.passes.schedule.rotation import CROSSING_REGISTERS, Choice
from tmajit.passes.schedule.tasks import Kind
from tmajit.passes.simplify.scales import Scaling, scaling

_NOTABLE_CYCLES = 16


def describe_loop(
    choice: Choice, machine: Machine, slot_bytes: dict[Op, int], depths: dict[Op, int], turns: int
) -> Iterator[str]:
    order, peak = choice.rotation.listing.order, choice.rotation.listing.peak
    yield f"each trip: {', '.join(_steps(order))}"
    is_rotated = any(node.trip == 0 and node.kind not in (Kind.COMPLETION, Kind.RELEASE) for node in order)
    if is_rotated:
        yield "the loop is rotated: what is marked ' belongs to the trip before"
    if turns:
        yield "warpgroups take turns at the tensor cores"
    work = total([node.task.work for node in order])
    channels = [node.task.op.operands[0].source for node in order if node.kind is Kind.WAIT]
    units = {
        "tensor cores": sum(dot_cycles(node.task.op, machine.atom) for node in order if node.kind is Kind.ISSUE),
        "arithmetic": work.arithmetic * machine.warpgroups,
        "special functions": work.special * machine.warpgroups,
        "loads from the L2": sum(slot_bytes[channel] for channel in channels) / costs.L2_BYTES_PER_CYCLE,
    }
    ranked = sorted((unit for unit in units if units[unit] >= 1), key=units.__getitem__, reverse=True)
    times = ", ".join(f"{unit} {units[unit]:.0f}" for unit in ranked)
    yield f"bound by {ranked[0]}; cycles a trip, by estimate: {times}"
    if ranked[0] in ("arithmetic", "special functions") and (line := _busiest_line(order)):
        yield f"more of that is on line {line} than on any other; do less there for each element"
    yield f"the loop's tiles take about {peak} of a thread's {machine.registers} free registers"
    if peak > machine.registers:
        yield "the loop may spill; use smaller tiles"
    elif choice.refused:
        needed = choice.refused.listing.peak + CROSSING_REGISTERS
        yield (
            f"no more overlap, because that needs {needed} registers a thread, and the loop's "
            f"tiles have {machine.registers}; use smaller tiles"
        )
        for dot in _added_apart(order):
            yield (
                f"the product on line {dot.line} takes registers of its own until it is added to its sum; "
                "if you can, scale only the sum, as in `acc * scale + a @ b`"
            )
    elif not any(node.trip == 0 for node in order):
        yield "no work is put off to the next trip, because by estimate that is no quicker"


def _busiest_line(order: list[Node]) -> int | None:
    cycles: dict[int, float] = defaultdict(float)
    for op in (op for node in order for op in node.task.ops):
        if op.loc:
            cycles[op.loc.line] += work_of(op).cycles
    return max(cycles, key=cycles.__getitem__, default=None)


def _added_apart(order: list[Node]) -> list[Location]:
    """The dots whose result threads scale, and then add to a tile from the trip before."""
    found = []
    for op in (op for node in order for op in node.task.ops if op.name == "add" and op.result.is_tile):
        terms = [_unscaled(term) for term in op.operands]
        waits = [term.source for term in terms if term.made_by("wgmma_wait")]
        if any(term.op is None for term in terms):
            found += [wait.loc for wait in waits if wait.loc]
    return found


def _unscaled(tile: Value) -> Value:
    while found := scaling(tile) or tile.made_by("scaled"):
        tile = found.tile if isinstance(found, Scaling) else found.operands[0]
    return tile


def _steps(order: list[Node]) -> Iterator[str]:
    """Dots are numbered as they are written. Work too slight to matter is left out."""
    dots = [node.task for node in sorted(order, key=lambda node: node.number % len(order)) if node.kind is Kind.ISSUE]
    cycles = 0.0
    for node in order:
        task, mark = node.task, "'" * (node.trip == 0)
        if node.kind is Kind.WORK and task.op.name != "send":
            cycles += task.work.cycles
            continue
        if node.kind is Kind.WAIT:
            continue
        if cycles >= _NOTABLE_CYCLES:
            yield "compute"
        cycles = 0
        if node.kind is Kind.ISSUE:
            yield f"issue dot {dots.index(task) + 1}{mark}"
        elif node.kind is Kind.COMPLETION and task.partner:
            yield f"await dot {dots.index(task.partner) + 1}{mark}"
        elif node.kind is Kind.RELEASE:
            yield f"release {task.op.operands[0].source['name']}{mark}"
        elif node.kind is Kind.WORK:
            yield f"store{mark}"
    if cycles >= _NOTABLE_CYCLES:
        yield "compute"
