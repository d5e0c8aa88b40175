"""Cuts a block into the tasks that the scheduler moves."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from tmajit.ir.core import Block, Op, Value
from tmajit.ir.ops import OPS
from tmajit.ir.types import Tile
from tmajit.passes.layout.registers import registers
from tmajit.passes.schedule.estimates import Work, total, work_of

ISSUES = ("wgmma", "tcgen05_issue")
COMPLETIONS = ("wgmma_wait", "tcgen05_await")
CHANNEL_OPS = ("wait", "release", "acquire", "publish")

_RENAMINGS = ("const", "undefined", "broadcast", "reshape", "transpose", "slice", "concat")


class Kind(Enum):
    WORK = "work"
    ISSUE = "issue"
    COMPLETION = "completion"
    WAIT = "wait"
    RELEASE = "release"
    NESTED = "nested"  # has dots or channels of its own, and its ops keep their order
    DRAIN = "drain"  # the end of such ops, from their last wait for a dot


@dataclass(eq=False)
class Task:
    ops: list[Op]
    kind: Kind
    operands: list[Value] = field(default_factory=list)  # that its ops take from elsewhere
    inputs: list[Value] = field(default_factory=list)  # the block's own values that those are made of
    results: list[Value] = field(default_factory=list)  # that others use
    partner: "Task | None" = None  # an issue's completion and the reverse, or the task that a drain ends
    inner_registers: int = 0  # that it needs while it runs, beside its inputs

    @property
    def op(self) -> Op:
        return self.ops[-1]

    @cached_property
    def work(self) -> Work:
        return total([work_of(op) for op in self.ops])

    def walk(self) -> list[Op]:
        return [inner for op in self.ops for inner in op.walk()]


def is_free(op: Op) -> bool:
    """Whether an op only names registers or an address, so that it is repeated wherever it is needed."""
    if op.blocks or not OPS[op.name].pure or len(op.results) != 1:
        return False
    return op.name in _RENAMINGS or not isinstance(op.result.type, Tile)


def outer_operands(ops: Sequence[Op]) -> list[Value]:
    every = [inner for op in ops for inner in op.walk()]
    own = {value for op in every for value in (*op.results, *(arg for block in op.blocks for arg in block.args))}
    return list(dict.fromkeys(value for op in every for value in op.operands if value not in own))


class Tasks:
    """`groups` are runs of ops that are already scheduled, by their first op. Each of `ends` ends a task."""

    def __init__(self, block: Block, groups: Mapping[Op, Task], ends: Sequence[Value] = ()) -> None:
        self.block, self.ends = block, ends
        self.all: list[Task] = []
        self.free: set[Op] = set()
        self.roots: dict[Value, list[Value]] = {arg: [arg] for arg in block.args}
        position = 0
        while position < len(block.ops) - 1:
            op = block.ops[position]
            task = groups.get(op) or Task([op], _kind_of(op))
            position += len(task.ops)
            if op not in groups and is_free(op):
                self.free.add(op)
                self.roots[op.result] = self.roots_of(op.operands)
                continue
            task.operands = outer_operands(task.ops)
            task.inputs = self.roots_of(task.operands)
            self.roots |= {result: [result] for each in task.ops for result in each.results}
            self.all.append(task)
        self.yielded = set(self.roots_of(block.yielded))
        self.link()
        self.join_runs()

    def roots_of(self, values: Sequence[Value]) -> list[Value]:
        return list(dict.fromkeys(root for value in values for root in self.roots.get(value, ())))

    def link(self) -> None:
        self.makers = {result: task for task in self.all for op in task.ops for result in op.results}
        self.users: dict[Value, list[Task]] = defaultdict(list)
        for task in self.all:
            if task.kind is Kind.COMPLETION:
                task.partner = self.makers[task.op.operands[0]]
                task.partner.partner = task
            for value in task.inputs:
                self.users[value].append(task)
        for task in self.all:
            made = (result for op in task.ops for result in op.results)
            task.results = [result for result in made if self.users[result] or result in self.yielded]

    def register_operand(self, issue: Task) -> Value | None:
        return issue.op.operands[0] if issue.op.name == "wgmma" and issue.op.operands[0].is_tile else None

    def is_handover(self, task: Task) -> bool:
        """Whether it only writes a dot's register operand, with an instruction per register."""
        operands = [x for value in task.results for user in self.users[value] if (x := self.register_operand(user))]
        is_operand = not set(task.results).isdisjoint(self.roots_of(operands))
        return is_operand and work_of(task.op).cycles <= registers(task.op.result)

    def join_runs(self) -> None:
        """Arithmetic that only one task uses joins it: ptxas interleaves such a run, which then needs no registers."""
        joined: dict[Task, Task] = {}
        renamed = {operand for op in self.free for operand in op.operands}
        for task in reversed(self.all):
            if not OPS[task.op.name].elementwise or len(task.ops) > 1 or not task.op.result.is_tile:
                continue
            value = task.op.result
            users = {joined.get(user, user) for user in self.users[value]}
            if len(users) != 1 or value in self.yielded or value in renamed or value in self.ends:
                continue
            (user,) = users
            is_arithmetic = user.kind is Kind.WORK and (
                OPS[user.op.name].elementwise or user.op.name == "partial_reduce"
            )
            if is_arithmetic and not self.is_handover(user):
                joined[task] = user
        for task in self.all:
            if task in joined:
                joined[task].ops.insert(-1, task.op)
        self.all = [task for task in self.all if task not in joined]
        for task in set(joined.values()):
            task.operands = outer_operands(task.ops)
            task.inputs = self.roots_of(task.operands)
        self.link()


def _kind_of(op: Op) -> Kind:
    if op.name in ISSUES:
        return Kind.ISSUE
    if op.name in COMPLETIONS:
        return Kind.COMPLETION
    if op.name in ("wait", "release"):
        return Kind(op.name)
    return Kind.NESTED if any(inner.name in (*ISSUES, *CHANNEL_OPS) for inner in op.walk()) else Kind.WORK
