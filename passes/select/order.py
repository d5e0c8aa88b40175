"""Rule 1: accesses to global memory that may overlap, unless both read, complete in program order."""

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.access import Access
from tmajit.passes.analysis.structure import GLOBAL_READS, GLOBAL_WRITES, LOOPS, group_of, writes_global
from tmajit.passes.rewriter import Replacement, Rewriter

# An access that may still be under way, and the outermost loop whose back edge has been taken since.
Outstanding = frozenset[tuple[Op, Op | None]]

_MOST_OUTSTANDING = 64  # past this a drain is cheap beside the accesses, and it keeps the pass linear


def order(kernel: Kernel) -> Kernel:
    return _Orderer(kernel).run()


class _Orderer(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.drain_before: set[Op] = set()
        written = {group_of(op) for op in kernel.walk() if writes_global(op)}
        accesses = kernel.find(*GLOBAL_READS, *GLOBAL_WRITES)
        self.accesses = {op: Access.of(op) for op in accesses if group_of(op) in written}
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


def _conflict(first: Access, loop: Op | None, second: Access) -> bool:
    earlier, later = first.op, second.op
    if any(op.name == "atomic" and not op.get("relaxed") for op in (earlier, later)):
        return True
    if group_of(earlier) != group_of(later) or not (OPS[earlier.name].writes or OPS[later.name].writes):
        return False
    if earlier.get("reduce") in ("add", "min", "max", "and", "or", "xor") and earlier["reduce"] == later.get("reduce"):
        return earlier.operands[0].dtype is not later.operands[0].dtype
    return not _apart(first, second, loop)


def _apart(earlier: Access, later: Access, loop: Op | None) -> bool:
    """Whether two tiles of one tensor provably miss each other along some axis."""
    if earlier.tensor is not later.tensor or earlier.im2col or later.im2col:
        return False
    for first, first_extent, second, second_extent in zip(
        earlier.at, earlier.extents, later.at, later.extents, strict=True
    ):
        (base, start), (other_base, other_start) = _split(first), _split(second)
        if first.is_tile or second.is_tile or base is not other_base:
            continue
        if loop is None or base is None:
            if start + first_extent <= other_start or other_start + second_extent <= start:
                return True
        elif loop.name == "for" and base is loop.blocks[0].args[0]:
            step = loop.operands[2].constant
            if step is not None and start + first_extent <= other_start + step:
                return True
    return False


def _split(value: Value) -> tuple[Value | None, int]:
    """A coordinate as a value plus a constant."""
    offset = 0
    while (add := value.made_by("add")) and add.operands[1].constant is not None:
        value, offset = add.operands[0], offset + add.operands[1].constant
    return (value, offset) if value.constant is None else (None, offset + value.constant)
