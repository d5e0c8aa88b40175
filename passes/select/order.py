"""Rule 1: accesses to global memory that may overlap, unless both read, complete in program order."""

from typing import NamedTuple

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.access import Access
from tmajit.passes.analysis.structure import GLOBAL_READS, GLOBAL_WRITES, LOOPS, group_of, writes_global
from tmajit.passes.rewriter import Replacement, Rewriter

# An access that may still be under way, and the outermost loop whose back edge has been taken since.
Outstanding = frozenset[tuple[Op, Op | None]]

_MOST_OUTSTANDING = 64  # past this a drain is cheap beside the accesses, and it keeps the pass linear


class _Span(NamedTuple):
    """What a tile covers along one axis: from `base + start` up to `base + stop`. No base stands for 0."""

    base: Value | None
    start: int
    stop: int


class _Footprint(NamedTuple):
    """An access, with a span for each axis that no tile of indices addresses."""

    op: Op
    tensor: Op
    spans: dict[int, _Span]


def order(kernel: Kernel) -> Kernel:
    return _Orderer(kernel).run()


class _Orderer(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.drain_before: set[Op] = set()
        written = {group_of(op) for op in kernel.walk() if writes_global(op)}
        accesses = kernel.find(*GLOBAL_READS, *GLOBAL_WRITES)
        self.accesses = {op: _footprint(Access.of(op)) for op in accesses if group_of(op) in written}
        self.has_tma_stores = any(op.get("tma") for op in kernel.find("store", "scatter"))
        self.leftovers: dict[Op, Outstanding] = {}
        # What one round finds at the end of a loop, the next brings to its start.
        while True:
            before = dict(self.leftovers), len(self.drain_before)
            self.scan(kernel.body, frozenset())
            if before == (self.leftovers, len(self.drain_before)):
                break

    def scan(self, block: Block, outstanding: Outstanding) -> Outstanding:
        for op in block.ops:
            if op.name in LOOPS and not op.get("parallel"):
                inside = set(op.walk())
                after = self.scan(op.blocks[0], outstanding | self.leftovers.get(op, frozenset()))
                again = frozenset((access, op) for access, _ in after if access in inside)
                self.leftovers[op] = self.leftovers.get(op, frozenset()) | again
                outstanding |= after
            elif op.name == "role":
                self.scan(op.blocks[0], outstanding)
            elif op.name == "if":
                outstanding = frozenset().union(*(self.scan(inner, outstanding) for inner in op.blocks))
            elif op.name == "for":
                outstanding |= self.scan(op.blocks[0], outstanding)
            elif op in self.accesses:
                if op in self.drain_before or self.must_wait(op, outstanding):
                    self.drain_before.add(op)
                    outstanding = frozenset()
                outstanding |= {(op, None)}
        return outstanding

    def must_wait(self, op: Op, outstanding: Outstanding) -> bool:
        if len(outstanding) > _MOST_OUTSTANDING:
            return True
        return any(_conflict(self.accesses[earlier], loop, self.accesses[op]) for earlier, loop in outstanding)

    def visit(self, op: Op) -> Replacement:
        if op in self.drain_before:
            if self.has_tma_stores:
                self.b.op("bulk_wait", pending=0, read=False)
            self.b.op("sync", scope="role")
        return self.copy(op)


def _conflict(first: _Footprint, loop: Op | None, second: _Footprint) -> bool:
    earlier, later = first.op, second.op
    if any(op.name == "atomic" and not op.get("relaxed") for op in (earlier, later)):
        return True
    if group_of(earlier) != group_of(later) or not (OPS[earlier.name].writes or OPS[later.name].writes):
        return False
    if earlier.get("reduce") in ("add", "min", "max", "and", "or", "xor") and earlier["reduce"] == later.get("reduce"):
        return earlier.operands[0].dtype is not later.operands[0].dtype
    return not _apart(first, second, loop)


def _apart(earlier: _Footprint, later: _Footprint, loop: Op | None) -> bool:
    """Whether two tiles of one tensor provably miss each other along some axis."""
    if earlier.tensor is not later.tensor:
        return False
    for axis, first in earlier.spans.items():
        second = later.spans.get(axis)
        if second is None or first.base is not second.base:
            continue
        if loop is None or first.base is None:
            if first.stop <= second.start or second.stop <= first.start:
                return True
        elif loop.name == "for" and first.base is loop.blocks[0].args[0]:
            step = loop.operands[2].constant
            if step is not None and first.stop <= second.start + step:
                return True
    return False


def _footprint(access: Access) -> _Footprint:
    spans = {}
    if not access.im2col:
        for axis, (coordinate, extent) in enumerate(zip(access.at, access.extents, strict=True)):
            if not coordinate.is_tile:
                base, start = _split(coordinate)
                spans[axis] = _Span(base, start, start + extent)
    return _Footprint(access.op, access.tensor, spans)


def _split(value: Value) -> tuple[Value | None, int]:
    """A coordinate as a value plus a constant."""
    offset = 0
    while (add := value.made_by("add")) and add.operands[1].constant is not None:
        value, offset = add.operands[0], offset + add.operands[1].constant
    return (value, offset) if value.constant is None else (None, offset + value.constant)
