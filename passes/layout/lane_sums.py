"""Lets each lane keep its own part of a running sum, so that the lanes exchange parts once, after a loop of dots."""

from tmajit.ir.core import Kernel, Op, Value
from tmajit.passes.analysis.structure import Structure, carried
from tmajit.passes.rewriter import Replacement, Rewriter

DOTS = ("mma", "wgmma", "tcgen05_issue")


def lane_sums(kernel: Kernel) -> Kernel:
    return _LaneSums(kernel).run() if kernel.find("partial_reduce") and kernel.find(*DOTS) else kernel


def _lanes_of(reduction: Op) -> tuple[int, ...]:
    """The bits of a lane's number across which a `partial_reduce` combines."""
    return tuple(bit for bit, digit in enumerate(reduction.operands[0].layout.lanes) if digit.axis == reduction["axis"])


class _LaneSums(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.structure = Structure(kernel)
        self.kept_apart: set[Op] = set()

    def visit_for(self, op: Op) -> Replacement:
        put_off: dict[Value, tuple[int, ...]] = {}
        for (initial, yielded), (total, result) in carried(op) if any(x.name in DOTS for x in op.walk()) else ():
            terms = self.terms(yielded, total) if initial.constant == 0 else None
            if terms and len(set(map(_lanes_of, terms))) == 1:
                self.kept_apart.update(terms)
                put_off[result] = _lanes_of(terms[0])
        return [
            self.b.value("lane_sum", [new], new.type, lanes=put_off[old]) if old in put_off else new
            for old, new in zip(op.results, self.copy(op), strict=True)
        ]

    visit_while = visit_for

    def terms(self, value: Value, total: Value) -> list[Op] | None:
        """The reductions that are added to a multiple of `total` to make the value, if nothing else sees the sum."""
        if len(self.structure.users[value]) != 1:
            return None
        if value is total:
            return []
        step = value.made_by("add", "mul")
        for running, other in (step.operands, step.operands[::-1]) if step else ():
            assert step
            term = self.reduction(other, total) if step.name == "add" else None
            if (term or step.name == "mul") and (earlier := self.terms(running, total)) is not None:
                return [*earlier, term] if term else earlier
        return None

    def reduction(self, value: Value, total: Value) -> Op | None:
        while len(self.structure.users[value]) == 1 and value.made_by("reshape"):
            value = value.source.operands[0]
        op = value.made_by("partial_reduce")
        if op is None or op["op"] != "add" or len(self.structure.users[value]) != 1:
            return None
        return op if self.structure.parent[op] is self.structure.owner[total] else None

    def visit_partial_reduce(self, op: Op) -> Replacement:
        return self.copy(op, per_lane=True) if op in self.kept_apart else self.copy(op)
