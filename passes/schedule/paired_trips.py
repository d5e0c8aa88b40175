"""Makes one trip of two, where a loop adds a short product to its sum outside the tensor cores, as block scales need.

From such a dot's end to the next one's issue, a warpgroup takes longer than the other's dot lasts. With two dots to a
turn, the other has enough to do meanwhile.
"""

from typing import NamedTuple

from tmajit.ir.builder import Builder
from tmajit.ir.core import Block, Op, Value
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.layout.registers import registers
from tmajit.passes.rewriter import Copier
from tmajit.passes.schedule.estimates import dot_cycles
from tmajit.passes.schedule.listing import Machine
from tmajit.passes.schedule.tasks import is_free

_SHORT_DOT = 512  # cycles
_LEAST_STAGES = 4  # two are held, and the others keep the loads ahead
_SAFE = 2**60  # such bounds do not wrap when they move by two steps
_LOADS = ("load", "shared_load")
_BESIDE_ARITHMETIC = ("wait", "release", "wgmma", "wgmma_wait", "yield", *_LOADS)


def suits_pairs(loop: Op, machine: Machine, depths: dict[Op, int], facts: Facts) -> bool:
    if loop.name != "for" or loop.get("parallel") or machine.warpgroups != 2:
        return False
    body = loop.blocks[0]
    dots = [op for op in body.ops if op.name == "wgmma"]
    if len(dots) != 1 or dots[0].operands[0].is_tile or dots[0].operands[2].constant != 0:
        return False
    if not all(op.name in _BESIDE_ARITHMETIC or OPS[op.name].elementwise or is_free(op) for op in body.ops):
        return False
    of_a_trip = [dots[0].result, *(op.result for op in body.ops if op.name in _LOADS)]
    fits = sum(map(registers, (*body.args, *of_a_trip, *of_a_trip))) <= machine.registers
    is_fed = all(depths[op.operands[0].source] >= _LEAST_STAGES for op in body.ops if op.name == "wait")
    is_near = all(max(-facts[x].lo, facts[x].hi) < _SAFE for x in loop.operands[:3])
    counts_up = (loop.operands[2].constant or 0) > 0
    return fits and is_fed and is_near and counts_up and dot_cycles(dots[0], machine.atom) <= _SHORT_DOT


class Pairs(NamedTuple):
    ops: list[Op]  # they end with a branch for an odd trip, which takes over the old loop's results
    loop: Op
    halfway: list[Value]  # what a pair's first trip yields


def in_pairs(loop: Op) -> Pairs:
    b, (start, stop, _, *initial) = Builder(Block(), loop.loc), loop.operands
    step, types = int(loop.operands[2].constant or 0), [value.type for value in loop.results]
    pairs = b.apply("floordiv", b.cdiv(b.apply("max", b.sub(stop, start), 0), step), 2)
    end = b.add(start, b.mul(pairs, 2 * step))

    def trip(*args: Value) -> list[Value]:
        return Copier(b).inline(loop.blocks[0], args)

    with b.inside(Block([Value(arg.type) for arg in loop.blocks[0].args])) as both:
        halfway = trip(*both.args)
        b.op("yield", trip(b.add(both.args[0], step), *halfway))
    paired = b.op("for", [start, end, 2 * step, *initial], types, [both], **loop.attrs)
    with b.inside(Block()) as odd:
        b.op("yield", trip(end, *paired.results))
    with b.inside(Block()) as even:
        b.op("yield", paired.results)
    last = b.op("if", [b.apply("lt", end, stop)], [], [odd, even])
    last.results = loop.results
    for result in last.results:
        result.op = last
    return Pairs(b.block.ops, paired, halfway)
