"""Sets of lanes of one warp."""

from functools import lru_cache

import numpy as np

WARP_SIZE = 32
ALL_BITS = (1 << WARP_SIZE) - 1
LANE_IDS = np.arange(WARP_SIZE)


class Lanes:
    """One set in each of the forms that instructions need. Get it from `lanes_of`, which shares equal sets."""

    __slots__ = ("bits", "ids", "index", "mask", "members")

    def __init__(self, bits: int) -> None:
        self.bits = bits
        self.mask = (bits >> LANE_IDS & 1).astype(bool)
        self.ids = np.flatnonzero(self.mask)
        self.members: list[int] = self.ids.tolist()
        self.index = slice(None) if bits == ALL_BITS else self.ids  # a slice copies nothing

    def where(self, condition: np.ndarray) -> "Lanes":
        """The members for which `condition`, one bool for each of the 32 lanes, holds."""
        return lanes_of(self.bits & bits_of(condition.tobytes()))


@lru_cache(maxsize=1 << 13)
def lanes_of(bits: int) -> Lanes:
    return Lanes(bits)


@lru_cache(maxsize=1 << 13)
def bits_of(predicate: bytes) -> int:
    return int.from_bytes(np.packbits(np.frombuffer(predicate, np.uint8), bitorder="little").tobytes(), "little")


def holds_everywhere(condition: np.ndarray) -> bool:
    """`condition.all()` for an array of bools, at a tenth of the cost on short ones."""
    return 0 not in condition.tobytes()


def all_equal(values: np.ndarray) -> bool:
    data = values.tobytes()
    return data[values.itemsize :] == data[: -values.itemsize]
