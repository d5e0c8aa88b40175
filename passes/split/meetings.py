"""Makes one kernel of a split loop, whose parts run in one cluster and meet in its shared memory.

Each block then joins one band of the tile. It takes the parts in order, so the bits are those of a second launch.
"""

from tmajit.ir.core import Kernel, Op, Value
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.simplify.dead_code import remove_dead_code
from tmajit.passes.split.bands import Bands, cuts_of
from tmajit.passes.split.loops import Divisible
from tmajit.passes.split.parts import Parted


def in_one_cluster(kernel: Kernel, found: Divisible, parts: int) -> Kernel:
    return remove_dead_code(_Meeting(kernel, found, parts).run())


class _Meeting(Parted):
    def __init__(self, kernel: Kernel, found: Divisible, parts: int) -> None:
        super().__init__(kernel, found)
        self.parts, self.count = parts, self.b.const(parts)
        self.cuts = cuts_of(found, Structure(kernel)) or {}

    def visit_tiles(self, op: Op) -> None:
        with self.for_each_part(op) as part:
            self.join(self.run_equal_part(part), Bands(self, self.found, self.cuts, self.parts, part))

    def join(self, own: list[Value], tiles: Bands) -> None:
        b, loop = self.b, self.found.loop
        b.loc = loop.loc
        whole = {field: value for field, value in zip(loop.results, own, strict=True) if tiles.has(field)}
        types = list(map(tiles.type_of, whole)) * self.parts
        axes = tuple(self.cuts[field] for field in whole)
        bands = iter(b.op("meet", list(whole.values()), types, axes=axes, parts=self.parts).results)
        state = self.first_state(tiles)
        for number in range(self.parts):
            state = self.combined(tiles, state, [next(bands) for _ in whole], b.const(number))
        self.run_epilogue(tiles, state)
