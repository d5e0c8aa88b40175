"""Makes `exp(s * c - m)` on a dot's result one multiply-add and one `exp2` an element.

The scaling is put off: a maximum of scaled scores is the scaled maximum, and a branch that changes the scores applies
it itself. Whatever else needs the scaled tile computes it.
"""

import math
from typing import NamedTuple

from tmajit.ir.builder import Builder
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import float32
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.scales import MODERATE, is_moderate
from tmajit.passes.simplify.scores import scores_of

_BASES = {"exp": math.log2(math.e), "exp2": 1.0}


class _Scaled(NamedTuple):
    raw: Value
    scale: Value  # a positive scalar


def exponentials(kernel: Kernel) -> Kernel:
    scores = scores_of(kernel)
    return _Exponentials(kernel, scores).run() if any(value.made_by(*_BASES) for value in scores) else kernel


def _spread(b: Builder, number: Value, like: Value) -> Value:
    return b.value("broadcast", [number], like.type)


class _Exponentials(Rewriter):
    def __init__(self, kernel: Kernel, scores: set[Value]) -> None:
        super().__init__(kernel)
        self.scores, self.structure = scores, Structure(kernel)
        self.scaled: dict[Value, _Scaled] = {}
        self.fused: dict[Op, tuple[Value, Value, float]] = {}  # for exp((x - shift) * base)
        for op in kernel.find(*_BASES):
            if op.result in scores and (parts := self.parts_of(op)):
                self.fused[op] = parts
        self.minuends = {x for x, _, _ in self.fused.values()}
        for op in reversed(list(kernel.walk())):  # and what reaches them through branches and masks
            for result in self.minuends.intersection(op.results):
                self.minuends.update(self.structure.inflows[result] if op.name == "if" else ())
                self.minuends.update(op.operands[1:] if op.name == "select" else ())

    @staticmethod
    def parts_of(op: Op) -> tuple[Value, Value, float] | None:
        argument, base = op.operands[0], _BASES[op.name]
        if (scaling := argument.made_by("mul", "div")) and is_moderate(number := scaling.operands[1].constant):
            argument, base = scaling.operands[0], base * number if scaling.name == "mul" else base / number
        difference = argument.made_by("sub")
        if not difference or not difference.operands[1].made_by("broadcast"):
            return None
        return difference.operands[0], difference.operands[1], base

    def __getitem__(self, old: Value) -> Value:
        if old not in self.scaled:
            return self.values[old]
        raw, scale = self.scaled[old]
        return self.b.mul(raw, _spread(self.b, scale, raw))

    def factors(self, old: Value) -> _Scaled:
        return self.scaled.get(old) or _Scaled(self[old], self.b.const(1, float32))

    def visit_mul(self, op: Op) -> Replacement:
        if op.result in self.minuends:
            for tile, other in (op.operands, op.operands[::-1])[: 1 + (op.name == "mul")]:
                if tile in self.scores and (scaled := self.put_off(op.name, self[tile], other)):
                    self.scaled[op.result] = scaled
                    return None
        return self.copy(op)

    visit_div = visit_mul

    def put_off(self, name: str, tile: Value, other: Value) -> _Scaled | None:
        b, number = self.b, other.constant
        if is_moderate(number):
            return _Scaled(tile, b.const(number if name == "mul" else 1 / number, float32))
        if not other.made_by("broadcast") or other.source.operands[0].is_tile:
            return None
        scale = self[other.source.operands[0]]
        is_usual = b.apply("and", b.apply("lt", 1 / MODERATE, scale), b.apply("lt", scale, MODERATE))
        with b.inside(Block()) as later:
            b.op("yield", [tile])
        with b.inside(Block()) as now:
            b.op("yield", [b.apply(name, tile, self[other])])
        raw = b.op("if", [is_usual], [tile.type], [later, now]).result
        scale = b.select(is_usual, scale, 1)
        return _Scaled(raw, scale if name == "mul" else b.apply("div", 1, scale))

    def visit_select(self, op: Op) -> Replacement:
        condition, *arms = op.operands
        found = [self.scaled[arm] for arm in arms if arm in self.scaled]
        if len(found) != 1 or not any(arm.constant in (math.inf, -math.inf) for arm in arms):
            return self.copy(op)
        raws = [found[0].raw if arm in self.scaled else self[arm] for arm in arms]
        self.scaled[op.result] = found[0]._replace(raw=self.copy(op, [self[condition], *raws])[0])
        return None

    def visit_if(self, op: Op) -> Replacement:
        if len(op.results) != 1 or not any(block.yielded[0] in self.scaled for block in op.blocks):
            return self.copy(op)
        b, blocks = self.b, []
        for block in op.blocks:
            with b.inside(Block()) as arm:
                self.emit_all(block.ops[:-1])
                b.op("yield", self.factors(block.yielded[0]))
            blocks.append(arm)
        branch = b.op("if", self.operands(op), [x.type for x in blocks[0].yielded], blocks)
        self.scaled[op.result] = _Scaled(*branch.results)
        return None

    def visit_reduce(self, op: Op) -> Replacement:
        scaled = self.scaled.get(op.operands[0])
        if scaled is None or op["op"] == "add":
            return self.copy(op)
        (extreme,) = self.copy(op, [scaled.raw])
        return self.b.mul(extreme, _spread(self.b, scaled.scale, extreme))

    def visit_exp(self, op: Op) -> Replacement:
        if op not in self.fused:
            return self.copy(op)
        b, (x, shift, base) = self.b, self.fused[op]
        raw, scale = self.factors(x)
        operands = [raw, _spread(b, scale, raw), _spread(b, b.mul(scale, base), raw), self[shift]]
        return b.value("scaled_exp2", operands, raw.type, base=base)

    visit_exp2 = visit_exp
