"""Follows an axis of a tile back to the tiles that it is computed from, as long as its lines stay independent."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from tmajit.ir.core import Op, Value
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.structure import Structure

Cuts = dict[Value, int]  # an axis of each tile


def sources_along(value: Value, axis: int, structure: Structure) -> list[tuple[Value, int]] | None:
    """The operands that are cut with a tile, and along which axes. None if a part of it needs all of one."""
    op = value.source
    if OPS[op.name].elementwise:
        return [(operand, axis) for operand in op.operands]
    if op.name in ("const", "arange") or (op.name == "load" and structure.is_read_only(op)):
        return []
    source = op.operands[0] if op.operands else value
    if op.name == "broadcast":
        return [(source, axis)] if source.shape and source.shape[axis] == value.shape[axis] else []
    if op.name == "transpose":
        return [(source, op["axes"][axis])]
    if op.name == "reduce" and op["axis"] != axis:
        return [(source, axis)]
    if op.name == "reshape":  # a count of parts that divides both axes leaves the same elements in each
        before = math.prod(value.shape[:axis])
        alike = [at for at in range(len(source.shape)) if math.prod(source.shape[:at]) == before]
        return [(source, alike[-1])] if alike else None
    return None


class Lines(NamedTuple):
    """Line `i` of each of these tiles needs only line `i` of the others, and what the stores and loads name."""

    cuts: Cuts
    whole: list[Value]  # the other operands of their ops, but for those of loads
    branches: list[Op]  # the loops and `if`s that carry them or hold the stores

    def made_by(self, name: str) -> dict[Op, int]:
        return {value.source: axis for value, axis in self.cuts.items() if value.made_by(name)}


def lines_behind(stores: Mapping[Op, int], structure: Structure) -> Lines | None:
    """For these axes of the stored tiles, through loops and dots too. None if some line needs another."""
    found = Lines({}, [], [parent for store in stores if (parent := structure.parent[store])])
    pending = [(store.operands[1], axis) for store, axis in stores.items()]
    while pending:
        value, axis = pending.pop()
        if value in found.cuts:
            if found.cuts[value] != axis:
                return None
            continue
        found.cuts[value] = axis
        if value in structure.inflows:
            pending += [(source, axis) for source in structure.inflows[value]]
            found.branches.append(value.op or structure.owner[value])
        elif (dot := value.made_by("dot")) and len(dot.operands) == 3:
            pending += [(dot.operands[axis], axis), (dot.operands[2], axis)]
            found.whole.append(dot.operands[1 - axis])
        else:
            sources = sources_along(value, axis, structure)
            if sources is None or any(source.shape[at] != value.shape[axis] for source, at in sources):
                return None
            pending += sources
            found.whole.extend([] if sources or value.made_by("load") else value.source.operands)
    accesses = [*stores, *found.made_by("load")]
    places = [operand for access in accesses for operand in access.operands if not operand.is_tile]
    return found if structure.slice(found.branches, [*found.whole, *places]).values.isdisjoint(found.cuts) else None
