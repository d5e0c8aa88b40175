"""Drops from a finished trace the values that were made in case they were needed, and were not. See `lazy`.

It does without the passes, which a process that finds its kernels in the cache never imports.
"""

from collections.abc import Iterator

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.ops import OPS


def _carriers(op: Op) -> list[list[Value]]:
    """The lists of a branch or loop that end with one value for each of its results."""
    if op.name == "if":
        return [op.results, *(block.yielded for block in op.blocks)]
    return [op.results, op.operands, op.blocks[0].yielded, op.blocks[0].args] if op.blocks else []


def _is_optional(op: Op, spare: set[Value]) -> bool:
    return bool(op.results) and spare.issuperset(op.results) and not op.blocks and OPS[op.name].removable


def _own_operands(op: Op) -> Iterator[Value]:
    """Those of the op and of its yields, without what they only carry."""
    count = len(op.results) if op.blocks else 0
    yield from op.operands if op.name == "if" else op.operands[: len(op.operands) - count]
    for block in op.blocks:
        yield from block.yielded[: len(block.yielded) - count]


def _needed(kernel: Kernel, spare: set[Value]) -> set[Value]:
    sources: dict[Value, list[Value]] = {}
    waiting: list[Value] = []
    for op in kernel.walk():
        if _is_optional(op, spare):
            sources |= dict.fromkeys(op.results, op.operands)
        elif op.name != "yield":
            waiting += _own_operands(op)
        for position in range(-len(op.results), 0) if op.blocks else ():
            flow = [values[position] for values in _carriers(op)]
            receivers = flow[:1] if op.name == "if" else [flow[0], flow[-1]]
            sources |= dict.fromkeys(receivers, flow)
            waiting += [value for value in receivers if value not in spare]
    needed: set[Value] = set()
    while waiting:
        if (value := waiting.pop()) not in needed:
            needed.add(value)
            waiting += sources.get(value, ())
    return needed


def _sweep(block: Block, spare: set[Value], needed: set[Value]) -> None:
    block.ops = [op for op in block.ops if not (needed.isdisjoint(op.results) and _is_optional(op, spare))]
    for op in block.ops:
        if op.blocks and op.results:
            keep = [result in needed for result in op.results]
            for values in _carriers(op):
                values[-len(keep) :] = [value for value, kept in zip(values[-len(keep) :], keep, strict=True) if kept]
        for inner in op.blocks:
            _sweep(inner, spare, needed)


def drop_unused_spares(kernel: Kernel, spare: set[Value]) -> None:
    if spare:
        _sweep(kernel.body, spare, _needed(kernel, spare))
