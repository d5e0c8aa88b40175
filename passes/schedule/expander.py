"""Writes a schedule out: peels a rotated loop's ends, and counts the dots that each wait leaves in flight.

Trips are peeled, not predicated, since ptxas serialises wgmmas that are predicated.
"""

from collections.abc import Sequence

from tmajit.ir.builder import Builder
from tmajit.ir.core import Block, Op, Value
from tmajit.ir.ops import OPS
from tmajit.passes.rewriter import Copier
from tmajit.passes.schedule.estimates import work_of
from tmajit.passes.schedule.tasks import Kind, Task, Tasks

Step = tuple[Task, int]  # a task, and 0 for the earlier of two trips or 1 for the later


class Trip(Copier):
    """The new values for one trip's old ones. Those from outside the block stay as they are."""

    def __init__(self, b: Builder, tasks: Tasks, previous: "Trip | None" = None) -> None:
        super().__init__(b)
        self.tasks, self.previous = tasks, previous
        self.carried = dict(zip(reversed(tasks.block.args), reversed(tasks.block.yielded), strict=False))

    def __getitem__(self, old: Value) -> Value:
        if old in self.values or old not in self.tasks.roots:
            return super().__getitem__(old)
        if old.op in self.tasks.free:
            self.emit(old.source)
            return self.values[old]
        if old.op:  # a dot accumulates into the result of one that has not been waited for
            assert old.op.name == "wgmma_wait"
            return self[old.op.operands[0]]
        assert self.previous
        return self.previous[self.carried[old]]

    def run_task(self, task: Task) -> None:
        for operand in task.operands:  # made here, as what a nested block makes does not outlive it
            self[operand]
        self.emit_all(task.ops)


def emit_steps(b: Builder, steps: Sequence[Step], trips: Sequence[Trip], turns: int = 0) -> None:
    """With `turns`, that many warpgroups issue their dots one after another."""
    issued: list[Step] = []
    issues = [step for step in steps if step[0].kind is Kind.ISSUE]
    consumed: set[Value] = set()
    for step in steps:
        task, trip = step[0], trips[step[1]]
        if task.op.name == "wgmma_wait" and task.kind is Kind.COMPLETION:
            assert task.partner
            own = (task.partner, step[1])
            pending = len(issued) - 1 - issued.index(own) if own in issued else len(issued)
            outer, b.loc = b.loc, task.op.loc
            _complete(b, task.op, trip, pending, is_consumed=trip[task.op.operands[0]] in consumed)
            b.loc = outer
            continue
        if turns and step == issues[0]:
            b.op("take_turn", warpgroups=turns)
        trip.run_task(task)
        if task.kind is Kind.ISSUE:
            issued.append(step)
            consumed.update(trip[task.op.result].source.operands)
        if turns and step == issues[-1]:
            b.op("pass_turn", warpgroups=turns)


def _complete(b: Builder, wait: Op, trip: Trip, pending: int, is_consumed: bool) -> None:
    if not is_consumed:
        trip.bind(wait.results, trip.copy(wait, pending=pending))
        return
    last = b.block.ops[-1] if b.block.ops else None
    if last and last.name == "wgmma_wait" and not last.operands:
        last.attrs["pending"] = min(pending, last["pending"])
    else:
        b.op("wgmma_wait", pending=pending)


def settle_sums(block: Block) -> None:
    """ptxas would put off the arithmetic on one dot's result until the next is in flight, and so need room for both."""
    ops, block.ops = block.ops, []
    unused: list[Value] = []  # that arithmetic has made since the last wait
    for op in ops:
        for inner in op.blocks:
            settle_sums(inner)
        unused = [] if op.name == "wgmma_wait" else [tile for tile in unused if tile not in op.operands]
        if op.name == "wgmma" and (sums := [tile for tile in unused if tile.shape == op.result.shape]):
            Builder(block, op.loc).op("settle", sums)
            unused = []
        block.ops.append(op)
        unused += op.results if OPS[op.name].elementwise else ()


def settle_chunks(block: Block) -> None:
    """ptxas would start on the special functions of a store's later chunks, until it had taken too many registers."""
    ops, block.ops, is_slow = block.ops, [], False
    for op in ops:
        for inner in op.blocks:
            settle_chunks(inner)
        is_slow |= OPS[op.name].elementwise and op.result.is_tile and bool(work_of(op).special)
        if op.name == "send" and is_slow and len(op.operands[1].shape) == 2:
            Builder(block, op.loc).op("settle", [op.operands[1]])
            is_slow = False
        block.ops.append(op)


def reorder(tasks: Tasks, order: Sequence[Task], turns: int = 0) -> None:
    """Puts a block's ops in this order."""
    block = tasks.block
    b = Builder(Block())
    trip = Trip(b, tasks)
    trip.bind(block.args, block.args)
    emit_steps(b, [(task, 0) for task in order], [trip], turns)
    trip.emit(block.ops[-1])
    block.ops = b.block.ops


def rotated(b: Builder, loop: Op, tasks: Tasks, steady: Sequence[Step], turns: int, **attrs: object) -> list[Value]:
    """Emits a loop that makes at least one trip, and returns its results. `steady` has the late tasks as trip 0."""
    body, is_counted = loop.blocks[0], loop.name == "for"
    early, late = ([task for task, trip in steady if trip == each] for each in (1, 0))
    made_late = {value for task in late for op in task.ops for value in op.results}
    needed = [*(value for task in late for value in task.inputs), *tasks.roots_of(body.yielded)]
    crossing = [value for value in dict.fromkeys(needed) if value not in made_late]

    def resumed(state: Sequence[Value]) -> Trip:
        trip = Trip(b, tasks)
        trip.bind(crossing, state)
        return trip

    first = Trip(b, tasks)
    first.bind(body.args, [loop.operands[0], *loop.operands[3:]] if is_counted else loop.operands[1:])
    emit_steps(b, [(task, 0) for task in early], [first])
    initial = [first[value] for value in crossing]
    if is_counted:
        start, stop, step = loop.operands[:3]
        second = b.add(b.apply("min", start, b.sub(start.dtype.limits[1], step)), step)  # it must not wrap
        controls = [second, stop, step]
    else:
        controls = [first[body.yielded[0]]]
    with b.inside(Block([Value(value.type) for value in (*body.args[: int(is_counted)], *initial)])) as block:
        previous = resumed(block.args[is_counted:])
        current = Trip(b, tasks, previous)
        current.bind(body.args[: int(is_counted)], block.args[: int(is_counted)])
        emit_steps(b, steady, [previous, current], turns)
        b.op("yield", [current[value] for value in (*body.yielded[: int(not is_counted)], *crossing)])
    state = b.op(loop.name, [*controls, *initial], [value.type for value in initial], [block], **attrs).results
    last = resumed(state)
    emit_steps(b, [(task, 0) for task in late], [last])
    return [last[value] for value in body.yielded[not is_counted :]]
