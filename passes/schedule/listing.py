"""List scheduling: issue the dots in a given order, and fill each wait for one with whatever work is ready.

The clock takes the warpgroups to run in step, sharing the tensor cores and each scheduler.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from tmajit.ir.core import Op
from tmajit.ir.dtypes import bool_
from tmajit.ir.hardware import costs
from tmajit.ir.hardware.atoms import Atom
from tmajit.passes.layout.registers import elements, registers
from tmajit.passes.schedule.estimates import dot_cycles, latency_of
from tmajit.passes.schedule.graph import Key, Node
from tmajit.passes.schedule.tasks import Kind

_MOST_ORDERS = 24
_MOST_REORDERED = 8  # dots; more stay in program order
_WINDOW = 64  # of ready nodes that are considered for a wait
_FEW_REGISTERS = 8


class Machine(NamedTuple):
    atom: Atom
    warpgroups: int
    registers: int  # that the block's own tiles may take


@dataclass
class Problem:
    """Nodes in program order, with the edges among them."""

    nodes: list[Node]
    before: dict[Node, list[Node]]
    live_out: set[Key]
    copies: dict[Node, int] = field(default_factory=dict)  # registers into which an issue copies its operand


class Listing(NamedTuple):
    order: list[Node]
    cycles: float
    peak: int  # registers
    held: dict[Op, float]  # by channel, the cycles from a slot's wait to its release
    is_thrifty: bool  # a dot may wait for registers


def best_listing(problem: Problem, machine: Machine, thrifty: bool = False) -> Listing:
    """The quickest that fits the registers, or else the smallest."""
    listings = [
        _Lister(problem, machine, eager, thrifty).run(issues)
        for issues in _issue_orders(problem)
        for eager in (False, True)
    ]
    return min(listings, key=lambda each: (max(each.peak, machine.registers), each.cycles))


def _issue_orders(problem: Problem) -> list[list[Node]]:
    issues = [node for node in problem.nodes if node.kind in (Kind.ISSUE, Kind.NESTED)]
    if len(issues) > _MOST_REORDERED:
        return [issues]
    above: dict[Node, set[Node]] = {}
    for node in problem.nodes:
        above[node] = {each for other in problem.before[node] for each in (*above[other], other) if each in issues}

    def orders(done: list[Node]) -> Iterator[list[Node]]:
        if len(done) == len(issues):
            yield done
        for issue in issues:
            if issue not in done and above[issue].issubset(done):
                yield from orders([*done, issue])

    return list(islice(orders([]), _MOST_ORDERS))


class _Lister:
    """If `eager`, work that takes registers fills a wait too. If `thrifty`, a dot waits until there are registers."""

    def __init__(self, problem: Problem, machine: Machine, eager: bool, thrifty: bool) -> None:
        self.problem, self.machine, self.eager, self.thrifty = problem, machine, eager, thrifty
        self.after: dict[Node, list[Node]] = defaultdict(list)
        for node in problem.nodes:
            for other in problem.before[node]:
                self.after[other].append(node)
        self.missing = {node: len(problem.before[node]) for node in problem.nodes}
        self.ready = [node for node in problem.nodes if not self.missing[node]]
        self.uses = Counter(key for node in problem.nodes for key in node.inputs) + Counter(problem.live_out)
        made = {key for node in problem.nodes for key in node.results}
        self.live = self.peak = sum(registers(key[0]) for key in self.uses if key not in made)
        self.order: dict[Node, float] = {}  # with the time at which each ends
        self.available: dict[Node, float] = {}
        self.in_flight = [
            node for node in problem.nodes if node.kind is Kind.COMPLETION and node.partner not in self.missing
        ]
        self.now = 0.0
        self.tensor_cores_free = float(sum(self.duration(node.partner) for node in self.in_flight))
        self.start = self.tensor_cores_free
        self.available |= dict.fromkeys(self.in_flight, self.start + costs.MMA_LATENCY)

    def duration(self, issue: Node | None) -> int:
        return dot_cycles(issue.task.op, self.machine.atom) if issue else 0

    def run(self, issues: list[Node]) -> Listing:
        for node in list(filter(self.reads_accumulator, self.ready)):
            self.place(node)
        for issue in issues:
            self.demand(issue, is_urgent=True)
        for node in self.problem.nodes:
            self.demand(node, is_urgent=False)
        cycles = max(self.now - self.start * (self.now > self.tensor_cores_free), self.tensor_cores_free - self.start)
        cycles = max(cycles, self.machine.warpgroups * sum(node.task.work.cycles for node in self.order))
        return Listing(list(self.order), cycles, self.peak, self.held(cycles), self.thrifty)

    def reads_accumulator(self, node: Node) -> bool:
        """ptxas waits for every dot in flight before a read of registers that a later one will add to."""
        dots = [other for other in self.problem.nodes if other.kind is Kind.ISSUE and other.task.op.name == "wgmma"]
        accumulators = {key for dot in dots for key in dot.inputs if key[0].type == dot.task.op.result.type}
        return node.kind is Kind.WORK and not accumulators.isdisjoint(node.inputs)

    def held(self, cycles: float) -> dict[Op, float]:
        held: dict[Op, float] = defaultdict(float)
        for node, time in self.order.items():
            if node.kind in (Kind.WAIT, Kind.RELEASE):
                sign = 1 if node.kind is Kind.RELEASE else -1
                held[node.task.op.operands[0].source] += sign * (time - node.trip * cycles)
        return held

    def demand(self, target: Node, is_urgent: bool) -> None:
        needed, pending = set(), [target]
        while pending:
            if (node := pending.pop()) not in self.order and node not in needed:
                needed.add(node)
                pending += self.problem.before[node]
        for node in sorted(needed, key=lambda node: node.number):
            if node in self.order:
                continue
            if node.kind is Kind.COMPLETION:
                self.complete(node, is_urgent)
                continue
            if node.kind is Kind.DRAIN:
                self.fill(None)
            self.finish_inputs(node)
            self.make_room(node)
            self.place(node)

    def make_room(self, node: Node) -> None:
        """Ends the oldest dots, and runs the work that frees their operands' and results' registers."""
        while self.thrifty and node.kind is Kind.ISSUE and self.live + self.growth(node) > self.machine.registers:
            work = filter(self.can_fill, self.ready)
            freeing = [other for other in work if self.growth(other) <= _FEW_REGISTERS]
            if not (choices := freeing or [other for other in self.in_flight[:1] if other in self.ready]):
                return
            self.place(choices[0])

    def finish_inputs(self, node: Node) -> None:
        """Runs the other users of a node's inputs first, if that lets it overwrite them and so saves registers."""
        for key in node.inputs if self.growth(node) > _FEW_REGISTERS else ():
            if not any(elements(value) >= elements(key[0]) for value in node.task.operands if value.is_tile):
                continue  # it takes a slice, whose registers it can overwrite at once
            others = [other for other in self.ready if other is not node and key in other.inputs]
            are_all = len(others) == self.uses[key] - 1 and all(other.kind is Kind.WORK for other in others)
            if are_all and sum(map(self.growth, others)) < registers(key[0]):
                for other in others:
                    self.place(other)

    def complete(self, node: Node, is_urgent: bool) -> None:
        """Dots finish in the order of their issue. Work that delays the next issue is no gain."""
        while node not in self.order:
            first = self.in_flight[0]
            self.fill(self.available[first] if is_urgent or len(self.in_flight) > 1 else None)
            self.place(first)

    def fill(self, deadline: float | None) -> None:
        while deadline is None or self.now < deadline:
            fitting = (
                node for node in sorted(self.ready[:_WINDOW], key=lambda node: node.number) if self.can_fill(node)
            )
            if not (node := next(fitting, None)):
                return
            self.place(node)

    def can_fill(self, node: Node) -> bool:
        if node.kind is Kind.WAIT:  # only for a slot that threads read
            readers = [other for other in self.after[node] if other.kind is Kind.WORK and other.results]
            return any(self.missing[other] == 1 and self.can_fill(other) for other in readers)
        if any(value.is_tile and value.dtype is bool_ for value in node.task.results):
            return False  # a thread has too few predicates to hold a tile of them
        growth = self.growth(node)
        has_room = growth <= 0 or self.live + growth <= self.machine.registers
        return node.kind is Kind.WORK and has_room and (self.eager or growth <= _FEW_REGISTERS)

    def growth(self, node: Node) -> int:
        """A completion's result may have been used already, by the next dot of a chain, and counts all the same."""
        made = sum(registers(key[0]) for key in node.results if key in self.uses) + self.problem.copies.get(node, 0)
        freed = sum(registers(key[0]) for key in node.inputs if self.uses[key] == 1)
        return (
            made
            - freed
            - (self.problem.copies.get(node.partner, 0) if node.partner and node.kind is Kind.COMPLETION else 0)
        )

    def place(self, node: Node) -> None:
        inside = (
            self.live - sum(registers(key[0]) for key in node.inputs if self.uses[key] == 1) + node.task.inner_registers
        )
        self.live += self.growth(node)
        self.peak = max(self.peak, self.live, inside)
        self.uses.subtract(node.inputs)
        self.advance(node)
        self.order[node] = self.now
        self.ready.remove(node)
        for other in self.after[node]:
            self.missing[other] -= 1
            self.ready += [other] * (not self.missing[other])
        for other in self.after[node]:
            if other.kind is Kind.RELEASE and not self.missing[other] and other not in self.order:
                self.place(other)

    def advance(self, node: Node) -> None:
        waited = [self.available.get(other, 0) for other in (node, *node.sources) if other.kind is not Kind.ISSUE]
        self.now = max(self.now, *waited, 0) + self.machine.warpgroups * (
            node.task.work.cycles + self.problem.copies.get(node, 0)
        )
        if node.kind is Kind.ISSUE:
            self.tensor_cores_free = max(self.now, self.tensor_cores_free) + self.duration(node)
            if node.partner in self.missing:
                assert node.partner
                self.in_flight.append(node.partner)
                self.available[node.partner] = self.tensor_cores_free + costs.MMA_LATENCY
        elif node.kind is Kind.COMPLETION:
            self.in_flight.remove(node)
        elif node.kind is Kind.NESTED and node.partner:
            self.available[node.partner] = self.now + costs.GLOBAL_LATENCY  # about what a last dot takes
        else:
            self.available[node] = self.now + max(map(latency_of, node.task.ops))
