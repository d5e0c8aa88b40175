"""Makes a kernel whose tiles are as high as the launcher says, up to the height that it was traced with.

Tiles then start every `height` rows, and each store's view ends that many rows on. That alone keeps the result, and
`trim` later finds the work that it saves. So one variant can fill whole waves at many lengths.
"""

from functools import reduce
from typing import NamedTuple

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.hardware.targets import TMA_MAX_SIZE
from tmajit.passes.analysis.access import Access
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.analysis.launch_values import host_values
from tmajit.passes.analysis.lines import Lines, lines_behind
from tmajit.passes.analysis.structure import Structure, has_effect
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.split.parts import INDEX


class Rows(NamedTuple):
    """An axis of `tiles` along which a row's result does not depend on where its tile starts."""

    axis: int
    accesses: dict[Op, int]  # the loads and stores that follow it, each with its tile's axis
    lines: Lines


def independent_rows(kernel: Kernel, structure: Structure, facts: Facts) -> Rows | None:
    """The first such axis. Its origin may serve for nothing but to say where rows are loaded and stored."""
    (tiles,), host = kernel.find("tiles"), host_values(kernel)
    stores = [op for op in tiles.blocks[0].walk() if not op.blocks and has_effect(op)]
    if not stores or any(op.name != "store" for op in stores):
        return None
    for axis, (origin, step) in enumerate(zip(tiles.blocks[0].args, tiles["steps"], strict=True)):
        stored = {op: at for op in stores if (at := _axis_at(Access.of(op), origin, step)) is not None}
        lines = lines_behind(stored, structure) if step > 1 and len(stored) == len(stores) else None
        if lines is None or lines.made_by("arange"):
            continue
        loaded = lines.made_by("load")
        if any(_axis_at(Access.of(op), origin, step) != at for op, at in loaded.items()):
            continue
        accesses = stored | loaded
        others = [value for op, at in accesses.items() for value in _other_places(Access.of(op), at)]
        sizes = [tiles.operands[axis], *(_size_along(Access.of(op), at) for op, at in stored.items())]
        is_known = host.issuperset(sizes) and all(facts[size].hi <= TMA_MAX_SIZE for size in sizes)
        if is_known and origin not in structure.slice(lines.branches, [*lines.whole, *others]).values:
            return Rows(axis, accesses, lines)
    return None


def _axis_at(access: Access, origin: Value, step: int) -> int | None:
    """The axis of the tile that starts at this origin, and is one step long."""
    along = zip(access.axes, access.tile.shape, strict=True)
    return next((at for at, (axis, extent) in enumerate(along) if access.at[axis] is origin and extent == step), None)


def _other_places(access: Access, at: int) -> list[Value]:
    return [access.op.operands[0], *(value for axis, value in enumerate(access.at) if axis != access.axes[at])]


def _size_along(access: Access, at: int) -> Value:
    return access.size(access.axes[at])


def with_heights(kernel: Kernel, rows: Rows, heights: range, argument: int) -> Kernel:
    """The argument of that number is one of these heights."""
    return _Lowering(kernel, rows, heights, argument).run()


class _Lowering(Rewriter):
    def __init__(self, kernel: Kernel, rows: Rows, heights: range, argument: int) -> None:
        super().__init__(kernel)
        self.rows, facts = rows, {"lo": heights[0], "hi": heights[-1], "multiple": heights.step}
        self.height = self.b.value("arg", [], INDEX, index=argument, field="value", **facts)

    def visit_tiles(self, op: Op) -> None:
        b, axis, extents, body = self.b, self.rows.axis, self.operands(op), op.blocks[0]
        step, stores = op["steps"][axis], {op: at for op, at in self.rows.accesses.items() if not op.results}
        sizes = [self.remade(_size_along(Access.of(store), at)) for store, at in stores.items()]
        # The tiles as written also store the rows between their extent and the next whole step.
        largest = reduce(lambda x, y: b.apply("max", x, y), sizes)
        self.end = b.apply("min", b.mul(b.cdiv(b.apply("max", extents[axis], 0), step), step), largest)
        extents[axis] = b.mul(b.cdiv(self.end, self.height), step)
        with b.inside(Block([Value(arg.type) for arg in body.args])) as block:
            origins = list(block.args)
            first = b.mul(b.apply("floordiv", origins[axis], step), self.height)
            origins[axis] = self.origin = b.value("assume", [first], INDEX, lo=0, hi=TMA_MAX_SIZE - 1)
            self.inline(body, origins)
            b.op("yield")
        b.op("tiles", extents, [], [block], **op.attrs)

    def visit_store(self, op: Op) -> Replacement:
        if op not in self.rows.accesses:
            return self.copy(op)
        b, access, view = self.b, Access.of(op), op.operands[0].source
        bounds, place = self.operands(view), 1 + len(access.at) + access.axes[self.rows.accesses[op]]
        bounds[place] = b.apply("min", b.apply("min", bounds[place], self.end), b.add(self.origin, self.height))
        return self.copy(op, [*self.copy(view, bounds), *self.operands(op)[1:]])
