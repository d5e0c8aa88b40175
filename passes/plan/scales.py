"""Finds the small tiles that a loop combines with its dot's result on every trip, such as the scales of a float8 block.

A step is too short to hide a load from global memory, so these are worth a ring although no dot reads them.
"""

import math

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.structure import GLOBAL_READS, Structure, controls

_MOST_BYTES = 2048  # a ring of larger tiles would cost the operands their stages


def scale_loads(kernel: Kernel) -> dict[Op, Op]:
    """Each such load, with its dot."""
    structure, found = Structure(kernel), {}
    steering = [value for op in kernel.walk() if op.blocks for value in controls(op)]
    steering += [value for op in kernel.find(*GLOBAL_READS) for value in op.operands]
    steering += [value for dot in kernel.find("dot") for value in dot.operands[:2]]
    needed_elsewhere = structure.slice(values=steering).ops
    for loop in kernel.find("for"):
        ops = loop.blocks[0].ops
        dots = [op for op in ops if op.name == "dot"]
        if loop.get("parallel") or len(dots) != 1 or any(op.blocks for op in ops):
            continue
        combined = _fed_by(dots[0].result, ops)
        for load in ops:
            is_candidate = load.name == "load" and _is_small(load.result) and load not in needed_elsewhere
            if is_candidate and structure.is_read_only(load) and combined & _fed_by(load.result, ops):
                found[load] = dots[0]
    return found


def _is_small(value: Value) -> bool:
    return value.is_tile and math.prod(value.shape) * value.dtype.itemsize <= _MOST_BYTES


def _fed_by(value: Value, ops: list[Op]) -> set[Op]:
    """The arithmetic of one trip that depends on a value."""
    values, fed = {value}, set()
    for op in ops:
        if op.results and OPS[op.name].pure and op.name != "dot" and not values.isdisjoint(op.operands):
            values.update(op.results)
            fed.add(op)
    return fed
