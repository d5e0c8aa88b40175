"""What a producer role may compute for itself, and what it must be told (rule 2)."""

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.ops import MATH, OPS
from tmajit.ir.types import Tile
from tmajit.passes.analysis.structure import GLOBAL_READS, Slice, Structure

_MOST_ELEMENTS = 1024  # of a tile; the producer has few registers


class Steering:
    """`private` values exist only in the role that computes. It can relay such a scalar, but not a tile."""

    def __init__(self, kernel: Kernel, structure: Structure) -> None:
        self.structure = structure
        self.private = {result for op in kernel.walk() if not self.can_repeat(op) for result in op.results}
        pending = [value for value in self.private if value.is_tile]
        while pending:
            tile = pending.pop()
            made = [result for user in structure.users[tile] if not user.blocks for result in user.results]
            for value in (*made, *structure.outflows[tile]):
                if value not in self.private:
                    self.private.add(value)
                    pending += [value] * value.is_tile

    def can_repeat(self, op: Op) -> bool:
        if op.blocks:
            return True
        is_small = all(not isinstance(r.type, Tile) or r.type.size <= _MOST_ELEMENTS for r in op.results)
        is_harmless = OPS[op.name].pure or (op.name in GLOBAL_READS and self.structure.is_read_only(op))
        return is_small and is_harmless and op.name != "dot" and not _may_round_differently(op)

    def of(self, ops: list[Op]) -> Slice:
        """What decides whether these ops run, and on what. It ends at private values."""
        parents = filter(None, map(self.structure.parent.get, ops))
        return self.structure.slice(parents, [value for op in ops for value in op.operands], until=self.private)

    def private_inputs(self, ops: list[Op]) -> set[Value]:
        return self.of(ops).values & self.private


def _may_round_differently(op: Op) -> bool:
    """Two roles sum in different orders and fuse different multiplies, so they could take different branches."""
    if op.functions:
        return any(result.dtype.is_float for inner in op["combine"].walk() for result in inner.results)
    sums = op.name in ("add", "sub", "scan", *MATH) or (op.name == "reduce" and op["op"] == "add")
    return sums and op.result.dtype.is_float
