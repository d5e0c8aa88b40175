"""The geometry of Blackwell's tensor memory. An address is lane << 16 | column."""

LANES = 128
COLUMNS = 512
COLUMN_BYTES = 4
LANE_SHIFT = 16
BAND = 16  # lanes of each warp's 32 that an MMA of 64 rows fills
M_TILE_ROWS = 64


def m_tile_offset(m_tile: int, width: int) -> int:
    """Two tiles of 64 rows share `width` columns: the second takes the upper band of each warp's lanes."""
    return (m_tile % 2 * BAND << LANE_SHIFT) + m_tile // 2 * width
