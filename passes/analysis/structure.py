"""Who contains what, who uses what, and what a set of ops depends on."""

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.ops import OPS
from tmajit.ir.types import Global

LOOPS = ("for", "while", "tiles")
DECLARATIONS = ("shared", "barrier", "channel", "tmem")
GLOBAL_READS = ("load", "gather", "take")
GLOBAL_WRITES = ("store", "scatter", "put", "atomic")
_MOST_DEPTH = 8


def carried(op: Op) -> list[tuple[list[Value], list[Value]]]:
    """For each result of a control op: the values that flow in, and the values that receive them."""
    if op.name == "if":
        return [([block.yielded[i] for block in op.blocks], [result]) for i, result in enumerate(op.results)]
    if op.name not in ("for", "while") or not op.results:
        return []
    count, body = len(op.results), op.blocks[0]
    flows = zip(op.operands[-count:], body.yielded[-count:], body.args[-count:], op.results, strict=True)
    return [([initial, yielded], [arg, result]) for initial, yielded, arg, result in flows]


def controls(op: Op) -> list[Value]:
    """The values that decide whether, and how often, an op's blocks run."""
    if op.name == "while":
        return [op.operands[0], op.blocks[0].yielded[0]]
    return op.operands[:3] if op.name == "for" else op.operands


def pointer_of(value: Value) -> Op:
    """The `pointer` behind a tensor, a view or a map."""
    while isinstance(value.type, Global) and value.type.kind != "pointer":
        value = value.source.operands[0]
    return value.source


def declaration_of(value: Value) -> Op | None:
    """The `shared` or `tmem` op behind an address, unless a loop or a branch chose it."""
    while (op := value.op) and op.name in ("slot", "advance", "add"):
        value = op.operands[0]
    return value.made_by("shared", "tmem")


def group_of(access: Op) -> int:
    """Accesses in different groups cannot overlap."""
    return pointer_of(next(value for value in access.operands if isinstance(value.type, Global)))["group"]


def has_effect(op: Op) -> bool:
    return any(not OPS[inner.name].removable for inner in op.walk())


def writes_global(op: Op) -> bool:
    return OPS[op.name].writes == "global"


@dataclass
class Slice:
    ops: set[Op] = field(default_factory=set)
    values: set[Value] = field(default_factory=set)


class Structure:
    def __init__(self, kernel: Kernel) -> None:
        self.parent: dict[Op, Op | None] = {}
        self.block: dict[Op, Block] = {}
        self.position: dict[Op, int] = {}  # in program order
        self.users: dict[Value, list[Op]] = defaultdict(list)
        self.owner: dict[Value, Op] = {}  # of block arguments
        self.inflows: dict[Value, list[Value]] = {}  # of carried values
        self._scan(kernel.body, None)

    @cached_property
    def written_groups(self) -> set[int]:
        return {group_of(op) for op in self.position if writes_global(op)}

    @cached_property
    def outflows(self) -> dict[Value, list[Value]]:
        """The carried values that each value flows into."""
        outflows: dict[Value, list[Value]] = defaultdict(list)
        for receiver, sources in self.inflows.items():
            for source in sources:
                outflows[source].append(receiver)
        return outflows

    def _scan(self, block: Block, parent: Op | None) -> None:
        for op in block.ops:
            self.parent[op], self.block[op], self.position[op] = parent, block, len(self.position)
            for operand in op.operands:
                self.users[operand].append(op)
            for inner in op.blocks:
                self.owner.update(dict.fromkeys(inner.args, op))
                self._scan(inner, op)
            for sources, receivers in carried(op) if op.blocks else ():
                self.inflows.update(dict.fromkeys(receivers, sources))

    def ancestors(self, op: Op) -> list[Op]:
        """Innermost first."""
        chain = []
        while parent := self.parent[op]:
            chain.append(op := parent)
        return chain

    def is_inside(self, value: Value, op: Op) -> bool:
        """Whether a value is made in one of the op's blocks."""
        return self.owner.get(value) is op or op in self.ancestors(value.op or self.owner[value])

    def is_fixed(self, value: Value, loop: Op, depth: int = _MOST_DEPTH) -> bool:
        """Whether it is the same in every trip, and could be computed outside the loop."""
        if not self.is_inside(value, loop):
            return True
        op = value.op
        if not op or not depth or op.blocks or not (OPS[op.name].pure or (op.name == "load" and self.is_read_only(op))):
            return False
        return all(self.is_fixed(operand, loop, depth - 1) for operand in op.operands)

    def loops_around(self, op: Op) -> list[Op]:
        return [ancestor for ancestor in self.ancestors(op) if ancestor.name in LOOPS]

    def role_of(self, op: Op) -> Op | None:
        return next((ancestor for ancestor in self.ancestors(op) if ancestor.name == "role"), None)

    def within(self, block: Block, op: Op) -> Op | None:
        """The op of `block` that is or contains `op`."""
        return next((outer for outer in (op, *self.ancestors(op)) if self.block[outer] is block), None)

    def is_read_only(self, access: Op) -> bool:
        """Whether nothing in the kernel can write what this access touches."""
        return group_of(access) not in self.written_groups

    def slice(self, ops: Iterable[Op] = (), values: Iterable[Value] = (), until: Container[Value] = ()) -> Slice:
        """All that these depend on, through data and through control, but not what only `until` depends on."""
        found = Slice()
        pending: list[Op | Value] = [*ops, *values]
        while pending:
            item = pending.pop()
            if isinstance(item, Value):
                if item not in found.values:
                    found.values.add(item)
                    if item not in until:
                        pending += [item.op or self.owner[item], *self.inflows.get(item, ())]
            elif item not in found.ops:
                found.ops.add(item)
                pending += controls(item) if item.blocks else item.operands
                if parent := self.parent[item]:
                    pending.append(parent)
        return found
