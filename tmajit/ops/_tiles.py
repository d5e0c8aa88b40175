from functools import lru_cache
from typing import NamedTuple
import tmajit as tj


class Choice(NamedTuple):
    tile: tuple
    schedule: object


def product_tiles(batch, m, n, k, dtype, sms, pitches, activation=False, ragged=False, taps=1):
    return Choice(
        (128, 256, 64) if dtype.itemsize == 2 else (128, 128, 128) if dtype.itemsize == 1 else (64, 64, 32), None
    )
