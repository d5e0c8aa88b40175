"""Finds the loop that may be cut: a fold, or one that carries only sums."""

from typing import NamedTuple

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.analysis.structure import GLOBAL_READS, Structure, carried, has_effect

_FARTHEST = 2**61  # within this, a part's bounds do not wrap


class Divisible(NamedTuple):
    tiles: Op
    loop: Op
    combiner: Op | None  # a fold's; sums have none
    uneven: tuple[bool, ...]  # for each axis of `tiles`, whether a length from memory differs along it
    is_uniform: bool  # all tiles make equally many trips

    @property
    def prologue(self) -> list[Op]:
        ops = self.tiles.blocks[0].ops
        return ops[: ops.index(self.loop)]

    @property
    def last(self) -> Op:
        """What follows this is the epilogue, which runs once, on the whole state."""
        return self.combiner or self.loop

    @property
    def results(self) -> dict[Value, Value]:
        """For each value that the epilogue takes, the loop's own result. A combiner may read more of those."""
        own = self.combiner.operands[3:] if self.combiner else self.loop.results
        return dict(zip(self.last.results, own, strict=True))


def divisible_loop(kernel: Kernel) -> Divisible | str:
    """The loop, or why there is none."""
    tiles = next(iter(kernel.find("tiles")), None)
    if tiles is None or any(has_effect(op) and op.name != "require" for op in kernel.body.ops if op is not tiles):
        return "the kernel does work outside a `tiles` loop"
    structure, facts, body = Structure(kernel), Facts(kernel), tiles.blocks[0]
    combiners = {op.operands[3].op: op for op in body.ops if op.get("combines") and op.results}
    loops = [op for op in body.ops if op in combiners or (op.name == "for" and _loads_tiles(op))]
    if not loops:
        return "no `for` loop that loads tiles stands directly in the `tiles` loop"
    loop, combiner = loops[0], combiners.get(loops[0])
    if any(map(has_effect, body.ops[: body.ops.index(loop) + 1])):
        return "it writes memory, prints or asserts before its loop ends"
    start, stop, step = loop.operands[:3]
    is_near = all(max(-facts[bound].lo, facts[bound].hi) <= _FARTHEST for bound in (start, stop))
    if step.constant is None or not (is_near or (start.constant, step.constant) == (0, 1)):
        return "its loop's step is no constant, or its bounds may be too far apart"
    if combiner:
        users = [user for result in loop.results for user in structure.users[result]]
        if any(structure.within(body, user) is not combiner for user in users):
            return "the fold's body changes more than its state"
    elif not all(_adds_to(structure, yielded, total) for (_, yielded), (total, _) in carried(loop)):
        return "its loop carries more than sums of 32 bits or more; give it a combiner with tj.fold"
    is_uniform = structure.slice(values=[start, stop]).values.isdisjoint(body.args)
    return Divisible(tiles, loop, combiner, _uneven_axes(tiles, loop, structure), is_uniform)


def _uneven_axes(tiles: Op, loop: Op, structure: Structure) -> tuple[bool, ...]:
    """None is, unless the loop's bounds can be computed for many tiles at once, from memory that no tile writes."""
    origins = tiles.blocks[0].args
    needed = structure.slice(values=loop.operands[:2])
    varying, reads = set(origins), False
    for op in (op for op in tiles.blocks[0].ops if op in needed.ops):
        varies = not varying.isdisjoint(op.operands)
        is_lookup = op.name == "load" and op.operands[0] not in varying
        is_changing = op.name in GLOBAL_READS and not structure.is_read_only(op)
        if (
            op.blocks
            or is_changing
            or (varies and not ((is_lookup or OPS[op.name].elementwise) and not op.result.is_tile))
        ):
            return (False,) * len(origins)
        varying.update(op.results if varies else ())
        reads |= varies and is_lookup
    return tuple(reads and origin in needed.values for origin in origins)


def _loads_tiles(loop: Op) -> bool:
    return any(OPS[op.name].reads == "global" and op.result.is_tile for op in loop.walk()) and bool(loop.results)


def _adds_to(structure: Structure, value: Value, total: Value) -> bool:
    """Whether the value is `total` plus terms, and nothing else sees the sum on the way."""
    pending = [value]
    while pending:
        value = pending.pop()
        if len(structure.users[value]) != 1 or value.dtype.bits < 32 or not (value.op or value is total):
            continue
        if value is total:
            return True
        op = value.source
        if op.name == "for":
            (initial, yielded), (inner, _) = carried(op)[op.results.index(value)]
            pending += [initial] * _adds_to(structure, yielded, inner)
        else:
            pending += {"add": op.operands, "sub": op.operands[:1], "dot": op.operands[2:3]}.get(op.name, [])
    return False
