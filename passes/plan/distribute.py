"""`tiles` becomes a loop over the grid: persistent in a tuned plan, one trip per block in a plain one."""

import math
from functools import reduce

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import int64
from tmajit.ir.hardware.targets import MAX_TILES
from tmajit.ir.layouts import WARP
from tmajit.ir.types import scalar
from tmajit.passes.analysis.launch_values import host_values
from tmajit.passes.analysis.structure import GLOBAL_READS, Structure, controls, writes_global
from tmajit.passes.choices import note, plan_of
from tmajit.passes.plan.tile_order import TileOrder, among_tiles, tiles_along
from tmajit.passes.rewriter import Replacement, Rewriter

_INDEX = scalar(int64)


def distribute(kernel: Kernel) -> Kernel:
    if kernel.find("grid"):
        return kernel
    distributor = _Distributor(kernel)
    if not kernel.find("tiles"):
        distributor.grid(distributor.b.const(1))
    return distributor.run()


class _Distributor(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.plan = plan_of(kernel)
        host = host_values(kernel)
        # The launcher knows the number of tiles, and so can hold it to MAX_TILES.
        self.is_bounded = all(extent in host for op in kernel.find("tiles") for extent in op.operands)
        self.is_persistent = not self.is_bounded or (self.plan.producer and not self.plan.block_per_tile)
        self.real: Value | None = None  # false in the iterations that only pad a cluster

    def grid(self, blocks: Value) -> None:
        self.b.op("grid", [blocks, 1, 1], cluster=self.plan.cluster_size, warps=self.plan.threads // WARP)

    def visit_tiles(self, op: Op) -> None:
        b, plan = self.b, self.plan
        if op.get("parts") and not self.kernel.find("meet"):
            self.output.attrs["is_joined"] = True
        if plan.block_per_tile and self.is_bounded:
            self.output.attrs["block_per_tile"] = True
        elif plan.block_per_tile:
            note(self.output, op, "no block for each tile, as the number of tiles comes from memory")
        cluster = plan.cluster or (1,) * len(op.operands)
        extents = [b.apply("max", extent, 0) for extent in self.operands(op)]
        tiles = [tiles_along(b, extent, step) for extent, step in zip(extents, op["steps"], strict=True)]
        counts = [b.cdiv(count, size) for count, size in zip(tiles, cluster, strict=True)]
        clusters, _ = b.divmod(b.value("resident_blocks", [], _INDEX), plan.cluster_size)
        if self.is_bounded:
            limit = MAX_TILES // plan.cluster_size
            # Saturating each partial product keeps the check itself from overflowing.
            counts = [b.apply("min", count, limit + 1) for count in counts]
            total = reduce(lambda x, y: b.apply("min", b.mul(x, y), limit + 1), counts)
            b.op("require", [b.apply("le", total, limit)], message=f"one call can have at most {MAX_TILES} tiles")
            clusters = b.apply("min", clusters, total) if self.is_persistent else total
        else:
            total = reduce(b.mul, counts)
        self.grid(b.mul(clusters, plan.cluster_size))
        first, _ = b.divmod(b.value("block_index", [], _INDEX, axis=0, hi=MAX_TILES - 1), plan.cluster_size)
        stride, _ = b.divmod(b.value("block_count", [], _INDEX, axis=0, hi=MAX_TILES), plan.cluster_size)
        b.op("marker", [b.mul(total, plan.cluster_size)], text="tiles")
        with b.inside(Block([Value(_INDEX)])) as body:
            rank = b.value("cluster_rank", [], _INDEX) if plan.cluster else 0
            b.op("marker", [b.add(b.mul(body.args[0], plan.cluster_size), rank)], text="tile")
            sizes = [b.apply("max", count, 1) for count in counts]
            if (axis := self.uneven_axis(op, cluster)) is None:
                indices = TileOrder(b, plan.group, self.is_bounded).indices(body.args[0], sizes)
            else:
                indices = self.mirrored_indices(body.args[0], total, b.apply("max", clusters, 1), sizes, axis)
            if plan.cluster:
                indices = self.spread_over_cluster(indices, tiles)
            origins = [
                b.mul(b.apply("max", b.apply("min", index, b.sub(count, 1)), 0), step)
                for index, count, step in zip(indices, tiles, op["steps"], strict=True)
            ]
            self.inline(op.blocks[0], origins)
            self.real = None
            b.op("yield")
        # Where LLVM sees that there is one trip, it keeps nothing of the epilogue in registers throughout.
        is_single = plan.has_rings and not self.is_persistent
        b.op("for", [first, b.add(first, 1), 1] if is_single else [first, total, stride], [], [body], parallel=True)

    def uneven_axis(self, tiles: Op, cluster: tuple[int, ...]) -> int | None:
        """An axis whose index, with no help from memory, sets the length of a loop of dots, as under a causal mask."""
        if not (self.is_persistent and self.is_bounded):
            return None
        structure = Structure(self.kernel)
        loops = {loop for dot in self.kernel.find("dot") for loop in structure.loops_around(dot) if loop is not tiles}
        lengths = structure.slice(values=[value for loop in loops for value in controls(loop)])
        origins = list(enumerate(tiles.blocks[0].args))[bool(tiles.get("parts")) :]
        axes = [axis for axis, origin in origins if origin in lengths.values]
        if not axes or cluster[axes[-1]] > 1 or any(op.name in GLOBAL_READS for op in lengths.ops):
            return None
        note(
            self.output,
            tiles,
            f"tiles differ in length along axis {axes[-1]}, so a block takes one from each end in turn",
        )
        return axes[-1]

    def mirrored_indices(
        self, number: Value, total: Value, blocks: Value, counts: list[Value], axis: int
    ) -> list[Value]:
        """In each two waves, a block takes two neighbours of an order that alternates between the axis's ends."""
        b = self.b
        within = b.apply("mod", number, b.mul(blocks, 2))
        base, is_second = b.sub(number, within), b.apply("le", blocks, within)
        block = b.select(is_second, b.sub(within, blocks), within)
        pairs = b.apply("max", b.sub(b.sub(total, base), blocks), 0)  # the last two waves may lack some second tiles
        place = b.add(b.add(block, b.apply("min", block, pairs)), b.cast(is_second, int64))
        others = counts[:axis] + counts[axis + 1 :]
        *indices, along = TileOrder(b).indices(among_tiles(b, b.add(base, place)), [*others, counts[axis]])
        step, is_near = b.divmod(along, 2)
        indices.insert(axis, b.select(b.apply("eq", is_near, 1), step, b.sub(b.sub(counts[axis], 1), step)))
        return indices

    def spread_over_cluster(self, indices: list[Value], tiles: list[Value]) -> list[Value]:
        b, cluster = self.b, self.plan.cluster
        spread = []
        for axis, (index, size) in enumerate(zip(indices, cluster, strict=True)):
            digit = b.value("cluster_rank", [], _INDEX, size=size, stride=math.prod(cluster[axis + 1 :]))
            spread.append(b.add(b.mul(index, size), digit))
        padded = zip(spread, tiles, cluster, strict=True)
        self.real = b.all([b.apply("lt", index, count) for index, count, size in padded if size > 1])
        return spread

    def visit(self, op: Op) -> Replacement:
        if self.real is None or not writes_global(op):
            return super().visit(op)
        with self.b.inside(Block()) as then:
            self.b.op("yield", self.copy(op))
        with self.b.inside(Block()) as otherwise:
            self.b.op("yield", [self.b.const(0, result.type) for result in op.results])
        return self.b.op("if", [self.real], [result.type for result in op.results], [then, otherwise]).results
