"""Branches, exits, hints, and the compiler's markers."""

import re
from dataclasses import replace

import numpy as np

from tmajit.ir.errors import KernelFault

from ..decode import Form, decodes, do_nothing, uniform
from ..lanes import WARP_SIZE, Lanes
from ..machine import EXIT, Run, Warp
from ..memory import Buffer
from ..syntax import Name, Scope

_PRIORITIES = ("L2::evict_last", "L2::evict_normal", "L2::evict_first", "L2::evict_unchanged")


@decodes("bra")
def _branch(form: Form) -> Run:
    form.flag("uni")
    target = form.label(form.operands(1)[0])
    form.instruction.targets, form.instruction.falls_through = [target], False
    return lambda warp, lanes: target


@decodes("brx.idx")
def _indexed_branch(form: Form) -> Run:
    form.flag("uni")
    index, table = form.operands(2)
    name = table.text if isinstance(table, Name) else ""
    scope: Scope | None = form.statement.scope
    while scope and name not in scope.branch_targets:
        scope = scope.parent
    if scope is None:
        raise form.error("brx.idx needs the label of a .branchtargets list")
    targets = [form.label(Name(label)) for label in scope.branch_targets[name]]
    form.instruction.targets, form.instruction.falls_through = targets, False
    read = form.reader(index, "u32")

    def run(warp: Warp, lanes: Lanes) -> list[tuple[int, Lanes]]:
        choices = read(warp.registers)
        chosen = sorted(set(choices[lanes.index].tolist()))
        if chosen[-1] >= len(targets):
            raise KernelFault(f"the branch index {chosen[-1]} is outside a list of {len(targets)} targets")
        return [(targets[choice], lanes.where(choices == choice)) for choice in chosen]

    return run


@decodes("exit")
def _exit(form: Form) -> Run:
    form.operands(0)
    form.instruction.falls_through = False
    return lambda warp, lanes: EXIT


@decodes("trap", "brkpt")
def _trap(form: Form) -> Run:
    form.instruction.falls_through = False

    def run(warp: Warp, lanes: Lanes) -> None:
        raise KernelFault(f"the kernel ran `{form.name}`")

    return run


@decodes("griddepcontrol")
def _grid_dependency(form: Form) -> Run:
    form.need("wait", "launch_dependents")  # earlier launches have always finished
    return do_nothing


@decodes("nanosleep")
def _sleep(form: Form) -> Run:
    form.reader(form.operands(1)[0], form.need("u32"))
    return do_nothing


@decodes("prefetch", "prefetchu")
def _prefetch(form: Form) -> Run:
    form.take("global", "local", "const", "param")
    form.need("L1", "L2", "tensormap", *_PRIORITIES)
    form.address(form.operands(1)[0], None)
    return do_nothing


@decodes("applypriority", "discard")
def _cache_line_hint(form: Form) -> Run:
    """A discarded line holds any value, and so may keep its own."""
    form.flag("global")
    form.need("L2", "L2::evict_normal")
    form.address(form.operands(2)[0], None)
    return do_nothing


@decodes("pmevent")
def _profiler_event(form: Form) -> Run:
    form.flag("mask")
    form.count(form.operands(1)[0])
    return do_nothing


@decodes("createpolicy")
def _create_policy(form: Form) -> Run:
    form.need("fractional", "range")
    form.flag("global")
    form.need(*_PRIORITIES)
    form.take(*_PRIORITIES)
    write, policy = form.writer(form.operands(1, 2, 4)[0], form.need("b64")), np.zeros(WARP_SIZE, np.uint64)
    return lambda warp, lanes: write(warp, lanes, policy)


def _words(form: Form) -> list[str]:
    return [operand.text for operand in form.statement.operands if isinstance(operand, Name)]


@decodes("tmajit.role")
def _role(form: Form) -> Run:
    role = " ".join(_words(form))

    def run(warp: Warp, lanes: Lanes) -> None:
        warp.actor = replace(warp.actor, role=role)

    return run


@decodes("tmajit.tile", "tmajit.tiles")
def _tile(form: Form) -> Run:
    (operand,) = form.operands(1)
    read = form.reader(operand, f"s{8 * (form.size_of(operand) or 8)}")

    def run(warp: Warp, lanes: Lanes) -> None:
        tile = uniform(read(warp.registers), lanes, "the number of a tile")
        if form.name == "tmajit.tiles":  # how many there are in all, from which a long run can estimate its time
            warp.launch.progress.total_tiles = tile
        else:
            path = next(path for path in warp.paths if path.lanes.bits & lanes.bits)
            path.unit = warp.cluster.unit(tile)
            warp.actor = replace(warp.actor, unit=path.unit)

    return run


@decodes("tmajit.unordered")
def _unordered(form: Form) -> Run:
    if _words(form) not in (["begin"], ["end"]):
        raise form.error("expected `tmajit.unordered begin` or `tmajit.unordered end`")
    begins = _words(form) == ["begin"]

    def run(warp: Warp, lanes: Lanes) -> None:
        # Diverged lanes pass the markers at different times, so the bracket is open while any lane is inside.
        inside = warp.unordered_lanes = warp.unordered_lanes & ~lanes.bits | lanes.bits * begins
        warp.actor = replace(warp.actor, unordered=bool(inside))

    return run


@decodes("tmajit.shared")
def _name_shared(form: Form) -> Run:
    match = re.fullmatch(r"(\S+) (\d+) (\d+)(?: (\S+)(?: (\d+(?:x\d+)*))?)?", " ".join(_words(form)), re.ASCII)
    if not match:
        raise form.error("expected `tmajit.shared NAME OFFSET BYTES [DTYPE D0xD1x...]`")
    shape = tuple(map(int, match[5].split("x"))) if match[5] else ()
    buffer = Buffer(match[1], int(match[2]), int(match[3]), match[4], shape)
    if buffer not in form.program.buffers:
        form.program.buffers.append(buffer)
    return do_nothing
