"""The order in which blocks take tiles."""

from typing import NamedTuple

from tmajit.ir.builder import Builder
from tmajit.ir.core import Value
from tmajit.ir.dtypes import int64
from tmajit.ir.hardware.targets import MAX_TILES
from tmajit.ir.types import scalar


def among_tiles(b: Builder, number: Value, least: int = 0) -> Value:
    """A call with more tiles is refused."""
    return b.value("assume", [number], scalar(int64), lo=least, hi=MAX_TILES)


def tiles_along(b: Builder, extent: Value, step: int) -> Value:
    """Where the extent's range is known, the first choice folds away."""
    is_near_end = b.apply("lt", int64.limits[1] - step, extent)
    return b.select(is_near_end, b.add(b.apply("floordiv", b.sub(extent, 1), step), 1), b.cdiv(extent, step))


class TileOrder(NamedTuple):
    """Row-major, but the last two axes go in bands of `group` rows, column by column, to share the L2."""

    b: Builder
    group: int = 1
    is_bounded: bool = True  # the launcher knows the number of tiles, and holds it to MAX_TILES

    def indices(self, number: Value, counts: list[Value]) -> list[Value]:
        b, group = self.b, self.group
        if len(counts) == 1:
            return [number]
        if group == 1:
            rest, last = b.divmod(number, counts[-1])
            return [*self.indices(rest, counts[:-1]), last]
        *leading, rows, columns = counts
        indices: list[Value] = []
        if leading:
            rest, number = b.divmod(number, self.capped(b.mul(rows, columns)))
            indices = TileOrder(b).indices(rest, leading)
        band, within = b.divmod(number, self.capped(b.mul(columns, group)))
        top = b.mul(band, group)
        top = among_tiles(b, top) if self.is_bounded else top
        column, row = self.within_band(within, top, rows)
        return [*indices, b.add(top, row), column]

    def within_band(self, number: Value, top: Value, rows: Value) -> tuple[Value, Value]:
        """The column and the row. The last band may be lower than the others."""
        b, group = self.b, self.group
        if not self.is_bounded:
            return b.divmod(number, b.apply("max", b.apply("min", b.sub(rows, top), group), 1))
        # Two divisors that the launcher knows are cheaper than one that it does not.
        full, last = b.divmod(number, group), b.divmod(number, b.add(b.apply("mod", b.sub(rows, 1), group), 1))
        is_full = b.apply("le", b.add(top, group), rows)
        return b.select(is_full, full[0], last[0]), b.select(is_full, full[1], last[1])

    def capped(self, divisor: Value) -> Value:
        """A divisor above every tile number acts like any other such, and this one fits 32 bits."""
        return self.b.apply("min", divisor, MAX_TILES + 1) if self.is_bounded else divisor
