"""The geometry of Blackwell's tensor memory. An address is lane << 16 | column."""

from tmajit.ir.layouts import SCALES_PER_WORD, WARP, Index, Shape, round_up

LANES = 128
COLUMNS = 512
COLUMN_BYTES = 4
LANE_SHIFT = 16
BAND = 16  # lanes of each warp's 32 that an MMA of 64 rows fills
M_TILE_ROWS = 64


def m_tile_offset(m_tile: int, width: int) -> int:
    """Two tiles of 64 rows share `width` columns: the second takes the upper band of each warp's lanes."""
    return (m_tile % 2 * BAND << LANE_SHIFT) + m_tile // 2 * width


def place(row: int, height: int, width: int) -> int:
    """The address of a row of a tile that is `width` columns wide."""
    if height % LANES == 0:
        return (row % LANES << LANE_SHIFT) + row // LANES * width
    quarter, within = divmod(row % M_TILE_ROWS, BAND)
    return m_tile_offset(row // M_TILE_ROWS, width) + (2 * BAND * quarter + within << LANE_SHIFT)


def scale_offset(index: Index, rows: int) -> int:
    """The column of a scale, of a tile with that many rows. Each 32 rows have a column for each four scales."""
    return (index[1] // SCALES_PER_WORD * round_up(rows, LANES) + index[0]) // WARP


def scale_columns(shape: Shape) -> int:
    return scale_offset((0, round_up(shape[1], SCALES_PER_WORD)), shape[0])


def columns_of(shape: tuple[int, ...], bits: int) -> int:
    return -(-shape[0] // LANES) * shape[1] * bits // (8 * COLUMN_BYTES)
