"""Compares each register's own offset, a constant, with a bound that the whole thread shares.

As written, `arange(n) < bound` has one index per register. LLVM hoists those out of loops, and they crowd out the
accumulators.
"""

from collections import Counter, defaultdict

from tmajit.ir.builder import with_dtype
from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.dtypes import int32, int64
from tmajit.ir.ops import COMPARISONS
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.rewriter import Replacement, Rewriter

_WORTHWHILE_REGISTERS = 8
_SAFE = 2**60  # the subtractions below cannot overflow


def masks(kernel: Kernel) -> Kernel:
    return _Rebaser(kernel).run() if kernel.find("arange") else kernel


class _Rebaser(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.facts = Facts(kernel)
        compared = [op.operands for op in kernel.find("lt", "le")]
        self.bounds = Counter(x for pair in compared for x, y in (pair, pair[::-1]) if y.constant is not None)
        # By axis, 1 if a term counts up along it, or -1 if down. A carried value has none.
        self.counts_along: dict[Value, dict[int, int]] = defaultdict(dict)

    def visit(self, op: Op) -> Replacement:
        if len(op.results) == 1 and op.result.is_tile:
            self.counts_along[op.result] = self.counting_axes(op)
        if op.name in COMPARISONS and op.result.is_tile and op.operands[0].dtype is int64:
            registers, position, axis = max(
                (
                    (len(x.layout.offsets(axis, x.shape[axis])), position, axis)
                    for position, x in enumerate(op.operands)
                    for axis in self.counts_along[x]
                ),
                default=(0, 0, 0),
            )
            index, fact = op.operands[position], self.facts[op.operands[position]]
            is_band = self.bounds[index] > 1 and len(self.counts_along[index]) > 1  # LLVM tests each diagonal once
            if max(-fact.lo, fact.hi) < _SAFE and registers >= _WORTHWHILE_REGISTERS and not is_band:
                return self.rebased(op, position, axis)
        return self.copy(op)

    def counting_axes(self, op: Op) -> dict[int, int]:
        if op.name == "arange":
            return {0: 1} if op.result.shape[0] > 1 else {}
        sources = [self.counts_along[operand] for operand in op.operands]
        if op.name == "reshape" and sources[0] and len(line := op.operands[0].shape) == 1:
            return {axis: sources[0][0] for axis, extent in enumerate(op.result.shape) if extent == line[0]}
        if op.name in ("sub", "neg"):
            sources[-1] = {axis: -step for axis, step in sources[-1].items()}
        return sources[-1] | sources[0] if op.name in ("broadcast", "add", "sub", "neg") else {}

    def without_offsets(self, index: Value, axis: int) -> Value:
        """With the thread's first number in all registers of the term that counts along the axis."""
        op = index.source
        if op.name == "arange":
            return self.copy(op, first=True)[0]
        operands, axis = self.operands(op), 0 if op.name == "reshape" else axis
        position = next(at for at, x in enumerate(op.operands) if axis in self.counts_along[x])
        operands[position] = self.without_offsets(op.operands[position], axis)
        return self.copy(op, operands)[0]

    def rebased(self, op: Op, position: int, axis: int) -> Value:
        b, operands = self.b, self.operands(op)
        index, bound = operands[position], operands[1 - position]
        step = self.counts_along[op.operands[position]][axis]
        lo, hi = sorted((0, step * index.shape[axis]))
        numbers = {offset: b.const(step * offset) for offset in index.layout.offsets(axis, index.shape[axis])}
        offsets = b.value("assemble", [numbers[at[axis]] for at in index.layout.registers(index.shape)], index.type)
        offsets = b.value("assume", [offsets], index.type, lo=lo, hi=hi)
        first = self.without_offsets(op.operands[position], axis)
        if all(max(-self.facts[x].lo, self.facts[x].hi) <= 2**30 for x in op.operands):
            moved = b.sub(bound, first)
        else:  # clamped, so that 32 bits hold it
            moved = b.sub(b.apply("max", b.apply("min", bound, 2 * _SAFE), -2 * _SAFE), first)
            moved = b.apply("max", b.apply("min", moved, hi + (step < 0)), lo - (step > 0))
            moved = b.cast(b.value("cast", [moved], with_dtype(moved, int32), opaque=True), int64)
        return b.apply(op.name, *((moved, offsets) if position else (offsets, moved)))
