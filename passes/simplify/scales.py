"""Recognises a tile that is another times a scale."""

from typing import NamedTuple

from tmajit.ir.core import Op, Value

MODERATE = 2.0**60


class Scaling(NamedTuple):
    """`op` multiplies or divides `tile` by `scales`, which is a broadcast or constant tile."""

    op: Op
    tile: Value
    scales: Value


def scaling(value: Value) -> Scaling | None:
    op = value.made_by("mul", "div")
    if op is None:
        return None
    orders = [op.operands, op.operands[::-1]] if op.name == "mul" else [op.operands]
    for tile, scales in orders:
        if scales.made_by("broadcast", "const") and not tile.made_by("broadcast", "const"):
            return Scaling(op, tile, scales)
    return None


def multiplication(value: Value) -> Scaling | None:
    return scaling(value) if value.made_by("mul") else None


def sharing_axes(scales: Value) -> set[int]:
    """Along which all elements of a broadcast or constant tile are the same."""
    source = scales.source.operands[0].shape if scales.source.operands else ()
    padded = (1,) * (len(scales.shape) - len(source)) + source
    return {axis for axis, (few, many) in enumerate(zip(padded, scales.shape, strict=True)) if few < many}


def is_moderate(number: float | None) -> bool:
    """Whether a scale can be multiplied and inverted freely."""
    return number is not None and 1 / MODERATE < number < MODERATE
