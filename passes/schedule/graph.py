"""What must come before what, over one trip of a block or two trips of a loop."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tmajit.ir.core import Op, Value
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.accumulators import first_addend
from tmajit.passes.analysis.effects import touches
from tmajit.passes.analysis.structure import GLOBAL_READS, group_of
from tmajit.passes.schedule.tasks import CHANNEL_OPS, COMPLETIONS, ISSUES, Kind, Task, Tasks

Key = tuple[Value, int]  # a value, in a trip

_GLOBAL, _TENSOR_CORES, _CHANNELS = "global memory", "tensor cores", "channels"


class Context(NamedTuple):
    """What the graph needs to know of the whole kernel."""

    depths: dict[Op, int]  # of each channel
    written_groups: set[int]
    loads_ahead_of_stores: bool  # the producer reads a tensor that is written later, so a wait must come first


@dataclass(eq=False)
class Node:
    task: Task
    trip: int
    number: int
    inputs: list[Key]
    before: set["Node"] = field(default_factory=set)
    sources: set["Node"] = field(default_factory=set)  # those of `before` whose data it reads
    partner: "Node | None" = None

    @property
    def kind(self) -> Kind:
        return self.task.kind

    @property
    def results(self) -> list[Key]:
        return [(value, self.trip) for value in self.task.results]


class Graph:
    def __init__(self, tasks: Tasks, context: Context, trips: int = 1) -> None:
        self.tasks, self.context = tasks, context
        block = tasks.block
        self.carried = dict(zip(reversed(block.args), reversed(block.yielded), strict=False)) if trips > 1 else {}
        self.nodes: dict[tuple[Task, int], Node] = {}
        self.writers: dict[Hashable, Node] = {}
        self.readers: dict[Hashable, list[Node]] = defaultdict(list)
        self.slots: dict[Key, set[Key]] = {}  # the slots of channels that each scalar or address is computed from
        self.waits: dict[Op, list[Node]] = defaultdict(list)  # by channel
        self.releases: dict[Key, Node] = {}
        self.due: dict[Op, Node] = {}  # by channel, the release without which the producer cannot have got this far
        for trip in range(trips):
            for task in tasks.all:
                self.add(task, trip)

    def keys(self, roots: list[Value], trip: int) -> list[Key]:
        """A carried value is what the trip before yielded."""
        found: list[Key] = []
        for root in roots:
            is_carried = trip and root in self.carried
            found += self.keys(self.tasks.roots_of([self.carried[root]]), trip - 1) if is_carried else [(root, trip)]
        return list(dict.fromkeys(found))

    def maker(self, key: Key) -> Node | None:
        return self.nodes[self.tasks.makers[key[0]], key[1]] if key[0] in self.tasks.makers else None

    def add(self, task: Task, trip: int) -> None:
        node = self.nodes[task, trip] = Node(task, trip, len(self.nodes), self.keys(task.inputs, trip))
        for maker in filter(None, map(self.maker, node.inputs)):
            node.sources.add(maker.partner if maker.partner and self.accumulates(node, maker) else maker)
        if task.kind in (Kind.COMPLETION, Kind.DRAIN) and task.partner:
            node.partner = self.nodes[task.partner, trip]
            node.partner.partner = node
            node.sources.add(node.partner)
            if task.kind is Kind.COMPLETION and (operand := self.tasks.register_operand(task.partner)):
                node.inputs += self.keys(self.tasks.roots_of([operand]), trip)
        slots = {slot for key in node.inputs for slot in self.slots.get(key, ())}
        own = set(node.results) if task.op.name in ("wait", "acquire") else set()
        self.slots |= {key: slots | own for key in node.results if not key[0].is_tile}
        effects: dict[Hashable, bool] = dict.fromkeys(slots, task.op.name in ("release", "publish"))
        for resource, writes in self.effects(task.partner if node.partner and task.partner else task):
            effects[resource] = effects.get(resource, False) or writes
        if node.partner:  # a dot's accesses last until its completion
            effects |= dict.fromkeys((slot for key in node.partner.inputs for slot in self.slots.get(key, ())), False)
        for resource, writes in effects.items():
            self.access(node, resource, writes)
        self.keep_rings_moving(node)
        node.before |= node.sources

    def accumulates(self, node: Node, completion: Node) -> bool:
        """Whether a dot may follow another into its accumulator while that is in flight."""
        if node.kind is not Kind.ISSUE or completion.kind is not Kind.COMPLETION or not completion.task.partner:
            return False
        issue, earlier = node.task.op, completion.task.partner.op
        if issue.name != "wgmma":
            return (
                issue.operands[0] is earlier.operands[0]
                and issue.operands[2].dtype.bits == earlier.operands[2].dtype.bits
            )
        tasks, result, accumulator = self.tasks, completion.task.op.result, issue.operands[2]
        uses = len(tasks.users[result]) + sum(result in tasks.roots_of([value]) for value in tasks.block.yielded)
        if node.trip != completion.trip:
            is_own = tasks.users[accumulator] == [node.task] and accumulator not in tasks.yielded
            # Sums that trade places would have their registers moved at the back edge.
            is_own = is_own and first_addend(result) is accumulator
            accumulator = self.carried.get(accumulator, accumulator) if is_own else accumulator
        is_operand = issue.operands[2] in tasks.roots_of(issue.operands[:1])
        is_alike = issue.operands[1].dtype is earlier.operands[1].dtype and issue.get("split") == earlier.get("split")
        return accumulator is result and uses == 1 and is_alike and not is_operand

    def effects(self, task: Task) -> Iterator[tuple[Hashable, bool]]:
        """Each resource, and whether it is written."""
        is_nested = task.kind is Kind.NESTED
        for op in task.walk() + (task.partner.walk() if is_nested and task.partner else []):
            declared = OPS[op.name]
            yield from ((touch.memory, touch.writes) for touch in touches(op) if touch.memory.get("temporary"))
            if op.name in (*ISSUES, *COMPLETIONS):
                yield _TENSOR_CORES, is_nested
            elif op.name in CHANNEL_OPS:
                yield _CHANNELS, is_nested
                if op.name == "wait" and self.context.loads_ahead_of_stores:
                    yield _GLOBAL, False
            elif op.name in GLOBAL_READS:
                if group_of(op) in self.context.written_groups:
                    yield _GLOBAL, False
            elif declared.pinned or declared.writes == "global":
                yield _GLOBAL, True
            if op.name == "marker":  # it opens its tile
                yield _TENSOR_CORES, True

    def access(self, node: Node, resource: Hashable, writes: bool) -> None:
        writer, readers = self.writers.get(resource), self.readers[resource]
        if not node.partner:  # a completion only takes its issue's place
            if writer and writer.partner and writes and not readers and self.accumulates(node, writer):
                writer = writer.partner
            if writer:
                (node.before if writes else node.sources).add(writer)
            if writes:
                node.before.update(readers)
        if writes:
            self.writers[resource], self.readers[resource] = node, []
        else:
            readers.append(node)

    def keep_rings_moving(self, node: Node) -> None:
        """The producer fills slots in program order, so a wait may pass only releases that no earlier fill needs."""
        op = node.task.op
        if node.kind is Kind.RELEASE:
            self.releases[op.operands[1], node.trip] = node
        elif node.kind is Kind.COMPLETION and op.name == "tcgen05_await":
            earlier = self.waits[op.operands[1].source]
            node.before.update(earlier[-1:])
            earlier.append(node)
        elif node.kind is Kind.WAIT:
            channel = op.operands[0].source
            earlier, held = self.waits[channel], min(2, self.context.depths[channel])
            node.before.update(earlier[-1:])
            if len(earlier) >= held and (
                release := self.releases.get((earlier[-held].task.op.result, earlier[-held].trip))
            ):
                self.due[channel] = release
            node.before.update(self.due.values())
            earlier.append(node)
