"""A loop's schedule in words, for `explain()`."""

from collections.abc import Iterator

from tmajit.ir.core import Op
from tmajit.ir.hardware import costs
from tmajit.passes.schedule.estimates import dot_cycles, total
from tmajit.passes.schedule.graph import Node
from tmajit.passes.schedule.listing import Machine
from tmajit.passes.schedule.rotation import CROSSING_REGISTERS, Choice
from tmajit.passes.schedule.tasks import Kind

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
    yield f"the loop's tiles take about {peak} of a thread's {machine.registers} free registers"
    if peak > machine.registers:
        yield "the loop may spill; use smaller tiles"
    elif choice.refused:
        needed = choice.refused.listing.peak + CROSSING_REGISTERS
        yield (
            f"no more overlap, because that needs {needed} registers a thread, and the loop's "
            f"tiles have {machine.registers}; use smaller tiles"
        )
    elif not any(node.trip == 0 for node in order):
        yield "no work is put off to the next trip, because by estimate that is no quicker"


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
