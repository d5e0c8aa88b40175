"""Where a tile lies in tensor memory, and which tcgen05.ld or st moves each thread's elements.

A warp reaches only its own 32 of the 128 lanes. An m-tile is 16 of them in each of four warps, so 64 rows; two m-tiles
share their columns (PTX ISA, "Data Path Layout Organization" and "Data Movement Shape").
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tmajit.ir.hardware.tensor_memory import BAND, COLUMN_BYTES, LANES, M_TILE_ROWS, m_tile_offset
from tmajit.ir.layouts import WARP, WARPGROUP, Digit, Index, Layout, fragment

REPEAT = 8  # elements of a row that one repeat of the stmatrix layout covers

_MOST_WORDS = 32  # per instruction; more would tie up registers for no gain
_BYTE_LANES = (Digit(2, 0, 8), Digit(2, 1, 4), Digit(2, 0, 1), Digit(2, 0, 2), Digit(2, 0, 4))  # of 16x64b
_ROW_LANES = (Digit(2, 0, 1), Digit(2, 0, 2), Digit(2, 0, 4), Digit(2, 0, 8))


@dataclass(frozen=True)
class Transfer:
    """One instruction, as the first warp runs it."""

    shape: str
    repeats: int
    offset: int  # from the tile's address
    elements: list[Index]  # the registers, in the instruction's order
    first_group_only: bool  # the tile ends before the second warpgroup's share
    second_half: int | None = None  # for 16x32bx2, the column at which the upper 16 threads start


@dataclass(frozen=True)
class Arrangement:
    """A tile and the threads that hold it: in the stmatrix layout, or with `by_rows` a row in each thread."""

    rows: int
    columns: int
    itemsize: int
    threads: int
    by_rows: bool

    @property
    def layout(self) -> Layout:
        warp_rows = WARP if self._fills_lanes else BAND
        warps = [Digit(2, 0, warp_rows), Digit(2, 0, 2 * warp_rows)]
        if self.threads > WARPGROUP:
            warps.append(Digit(2, 0, self._first_row(self._m_tiles_at_once)))
        return Layout((*self._lanes, *warps))

    @property
    def registers(self) -> list[Index]:
        return self.layout.registers((self.rows, self.columns))

    @property
    def second_group_offset(self) -> int:
        return m_tile_offset(self._m_tiles_at_once, self._width)

    def transfers(self, repeats: range | None = None) -> Iterator[Transfer]:
        """Warpgroups take m-tiles in turn. `repeats` picks columns of the stmatrix layout."""
        m_tiles, at_once = self.rows // M_TILE_ROWS, self._m_tiles_at_once
        for m_tile in range(0, m_tiles, at_once * self.threads // WARPGROUP):
            alone = self.threads > WARPGROUP and m_tile + at_once == m_tiles
            if self.by_rows:
                yield from self._row_transfers(m_tile, alone)
            else:
                yield from self._matrix_transfers(m_tile, alone, repeats or range(self.columns // REPEAT))

    @property
    def _fills_lanes(self) -> bool:
        """Whether row m is in lane m, as after an MMA of 128 rows. An MMA of 64 rows fills one m-tile."""
        return self.rows % LANES == 0

    @property
    def _width(self) -> int:
        return self.columns * self.itemsize // COLUMN_BYTES

    @property
    def _m_tiles_at_once(self) -> int:
        return 2 if self.by_rows and self._fills_lanes else 1

    @property
    def _lanes(self) -> tuple[Digit, ...]:
        if self.by_rows:
            return (*_ROW_LANES, Digit(2, 0, BAND) if self._fills_lanes else Digit(2, 1, self.columns // 2))
        return _BYTE_LANES if self.itemsize == 1 else fragment(WARPGROUP).lanes

    def _first_row(self, m_tile: int) -> int:
        return m_tile // 2 * LANES + m_tile % 2 * BAND if self._fills_lanes else m_tile * M_TILE_ROWS

    def _row_transfers(self, m_tile: int, alone: bool) -> Iterator[Transfer]:
        row, packing = self._first_row(m_tile), COLUMN_BYTES // self.itemsize
        shape, second_half = ("32x32b", None) if self._fills_lanes else ("16x32bx2", self._width // 2)
        for first, count in _powers_of_two(range(second_half or self._width), _MOST_WORDS):
            elements: list[Index] = [(row, column) for column in range(first * packing, (first + count) * packing)]
            yield Transfer(shape, count, m_tile_offset(m_tile, self._width) + first, elements, alone, second_half)

    def _matrix_transfers(self, m_tile: int, alone: bool, repeats: range) -> Iterator[Transfer]:
        row, repeat_bytes = self._first_row(m_tile), REPEAT * self.itemsize
        # A thread's four elements of a repeat: one word of one row for bytes, else two neighbours in each of two rows.
        four = [(0, 0), (0, 1), (0, 2), (0, 3)] if self.itemsize == 1 else [(0, 0), (0, 1), (8, 0), (8, 1)]
        for first, count in _powers_of_two(repeats, _MOST_WORDS // self.itemsize):
            starts = range(first * REPEAT, (first + count) * REPEAT, REPEAT)
            elements: list[Index] = [(row + down, start + across) for start in starts for down, across in four]
            offset = m_tile_offset(m_tile, self._width) + first * repeat_bytes // COLUMN_BYTES
            yield Transfer(f"16x{8 * repeat_bytes}b", count, offset, elements, alone)


def _powers_of_two(whole: range, most: int) -> Iterator[tuple[int, int]]:
    """The start and the length of each piece."""
    first = whole.start
    while first < whole.stop:
        count = min(most, 1 << (whole.stop - first).bit_length() - 1)
        yield first, count
        first += count
