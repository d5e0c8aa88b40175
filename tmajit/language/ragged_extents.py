"""Ragged extents: groups of rows whose bounds are in memory, lowered onto a plain extent of `tiles`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tmajit.ir.core import Block, Value
from tmajit.ir.dtypes import int64
from tmajit.ir.errors import CompileError
from tmajit.ir.types import scalar
from tmajit.language.core.context import tracer
from tmajit.language.core.operands import as_index, as_tile, index_value
from tmajit.language.core.tile import Index, Tile
from tmajit.language.elementwise import cdiv, maximum, minimum, where
from tmajit.language.launch_values import assume
from tmajit.language.tensor import Tensor, as_tensor

# A tile finds its group by scanning one run of groups. More runs shorten the scan, but each costs a register.
RUNS = 4


@dataclass(frozen=True, eq=False)
class Ragged:
    """The extent that `ragged` returns."""

    offsets: Tensor

    def offset(self, group: Index) -> Index:
        return as_index(self.offsets[group], "an offset")

    def origins(self, step: int) -> list[tuple[Tile, Tile]]:
        """For the reference."""
        return [
            (as_tile(group), as_tile(origin))
            for group in range(self.offsets.shape[0] - 1)
            for origin in range(0, self.offset(group + 1) - self.offset(group), step)
        ]


def ragged(offsets: Tensor) -> Ragged:
    """An extent for `tiles` that covers each group `offsets[g]:offsets[g + 1]` and yields `(g, origin within it)`."""
    offsets = as_tensor(offsets, "ragged")
    if offsets.ndim != 1 or not offsets.dtype.is_integer:
        raise CompileError(
            f"ragged takes a 1-D integer tensor, got {offsets!r}", fix="pass the G + 1 offsets that bound G groups"
        )
    return Ragged(offsets)


class RaggedAxis:
    """Numbers the tiles of all groups consecutively, so that no iteration is empty."""

    def __init__(self, extent: Ragged, step: int) -> None:
        self._offset = extent.offset
        self._step = step
        self._groups = maximum(extent.offsets.shape[0] - 1, 0)
        self._run_length = cdiv(self._groups, RUNS)
        self._tiles_before: list[Index] = [0]  # for each run
        for run in range(RUNS):
            (count,) = self._scan(run, self._tiles_before[-1], [], lambda _group, _before: [])
            self._tiles_before.append(count)
        self.extent = self._tiles_before.pop() * step

    def _scan(
        self, run: Index, before: Index, initial: Sequence[Index], update: Callable[..., Sequence[Index]]
    ) -> list[Tile]:
        """Counts on through a run's tiles. `update(group, tiles before it, *carried)` gives the next carried values."""
        b = tracer()
        first = run * self._run_length
        stop = minimum(first + self._run_length, self._groups)
        operands = [index_value(each) for each in (first, stop, 1, self._offset(first), before, *initial)]
        with b.inside(Block([Value(scalar(int64)) for _ in operands[2:]])) as block:
            group, start, count, *carried = (Tile(argument, weak=True) for argument in block.args)
            end = self._offset(group + 1)
            following = count + (maximum(end - start, 0) + (self._step - 1)) // self._step
            b.op("yield", [index_value(each) for each in (end, following, *update(group, count, *carried))])
        results = b.op("for", operands, [value.type for value in block.yielded], [block]).results
        return [Tile(result, weak=True) for result in results[1:]]

    def locate(self, origin: Tile) -> tuple[Index, Index]:
        number = origin // self._step
        run: Index = 0
        before: Index = 0
        for later, count in enumerate(self._tiles_before[1:], 1):
            run, before = where(count <= number, later, run), where(count <= number, count, before)

        def last_reached(group: Tile, count: Tile, found: Tile, found_count: Tile) -> list[Index]:
            return [where(count <= number, group, found), where(count <= number, count, found_count)]

        _, group, first_tile = self._scan(run, before, [0, 0], last_reached)
        return assume(group, 0, None), assume(number - first_tile, 0, None) * self._step
