"""A tile's `wide` value: the same expression, computed in 64 bits.

An integer that may have wrapped has one, which is what an index takes. So has a float32 that no typed float went
into, such as `0.1 * n`, and that is what a float64 takes. Each costs nothing until it is taken.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tmajit.ir.dtypes import DType, float32, float64, int64, uint32
from tmajit.language.core.context import has_float64_array
from tmajit.language.core.lazy import Lazy
from tmajit.language.core.operands import convert, kind_of, overflowed
from tmajit.language.core.promotion import Intent
from tmajit.language.core.tile import Operand, Tile

_MAY_OVERFLOW = ("add", "sub", "mul", "neg", "abs", "pow", "shl", "sum")
_ON_BITS = ("xor", "not")


def wide_dtype(dtype: DType) -> DType:
    if dtype.is_float:
        return float64
    return dtype if dtype.bits == 64 else int64


def widened(x: Operand, dtype: DType) -> Tile:
    """`x` as a plain tile of a 64-bit type. An integer that becomes a float is not an index, so it stays wrapped."""
    if isinstance(x, Tile) and x.wide and x.dtype.is_integer and dtype.is_integer:
        x = Tile(x.wide.get())
    return Tile(convert(x, dtype))


def keeps_digits(operands: Sequence[Operand]) -> bool:
    """Whether none is a typed float, or comes from one."""
    return all(not isinstance(x, Tile) or not x.dtype.is_float or x.wide for x in operands)


def narrow_operands(operands: Sequence[Operand]) -> list[Operand]:
    return list(map(overflowed, operands) if keeps_digits(operands) else operands)


def wide_result(name: str, result: Tile, operands: Sequence[Operand], again: Callable[..., Tile]) -> Lazy | None:
    """`again` repeats the op on other operands."""
    if result.dtype is float32 and keeps_digits(operands):
        taken = list(operands)
    elif result.dtype.is_integer and not result.weak and name not in _ON_BITS:
        needed = _needed_intent(name, result.dtype, operands)
        taken = [Tile(x.value) if isinstance(x, Tile) and x.wide and x.intent < needed else x for x in operands]
        # Sizes and int arguments wrap on their way into a narrow type.
        may_wrap = name in _MAY_OVERFLOW or (name not in ("and", "shr") and any(map(_is_weak_tile, taken)))
        if not (may_wrap and result.dtype.bits < 64) and not any(isinstance(x, Tile) and x.wide for x in taken):
            return None
    else:
        return None
    dtype, (first, *rest) = wide_dtype(result.dtype), taken
    return Lazy(
        lambda: again(widened(first, dtype), *(widened(x, dtype) if isinstance(x, Tile) else x for x in rest)).value,
        taken,
    )


def _needed_intent(name: str, dtype: DType, operands: Sequence[Operand]) -> Intent:
    """Hashes rely on some ops seeing the wrapped value. Those take the wide one only from an operand of this intent."""
    if name == "floordiv" or (name == "and" and any(isinstance(x, int) and x < 0 for x in operands)):
        return Intent.COUNT if dtype is uint32 or dtype.bits == 64 else Intent.BITS
    return {"shr": Intent.COUNT, "and": Intent.EXACT, "mod": Intent.EXACT}.get(name, Intent.BITS)


def _is_weak_tile(x: Operand) -> bool:
    return isinstance(x, Tile) and x.weak


def intent_of_result(name: str, result: Tile, operands: Sequence[Operand]) -> Intent:
    if not result.dtype.is_integer or name in ("mod", *_ON_BITS):
        return Intent.BITS
    tiles = [x for x in operands if isinstance(x, Tile)]
    has_size = any(x.weak and x.intent is Intent.EXACT for x in tiles)
    if has_size and (result.weak or name == "mul" or (result.dtype.kind == "int" and name != "and")):
        return Intent.EXACT
    inherited = max((x.intent for x in tiles if not x.weak), default=Intent.BITS)
    counts = Intent.COUNT if result.dtype.kind == "int" and result.dtype.bits < 64 else Intent.BITS
    if name in ("mul", "pow"):  # this is how a position becomes a hash
        return counts
    if name == "shl":  # and this is how a field's sign is extended
        return Intent.BITS
    return max(inherited, counts) if name in _MAY_OVERFLOW else inherited


def as_compared(x: Operand, y: Operand) -> tuple[Operand, Operand]:
    """The operands of a comparison, in 64 bits if it should take their wide values."""
    kinds, tiles = [kind_of(x), kind_of(y)], [each for each in (x, y) if isinstance(each, Tile)]
    if any(kind.dtype.is_float for kind in kinds):
        is_wide = keeps_digits(tiles) and has_float64_array()
        return (widened(x, float64), widened(y, float64)) if is_wide else (x, y)
    has_size = any(tile.intent is Intent.EXACT for tile in tiles)

    def compared(operand: Operand) -> Operand:
        if not (has_size and isinstance(operand, Tile) and operand.wide):
            return operand
        is_position = operand.dtype.kind == "int" or operand.intent is Intent.EXACT
        return Tile(operand.wide.get(), weak=operand.dtype.bits < 64) if is_position else operand

    return compared(x), compared(y)


def as_ordered(x: Tile) -> Tile:
    """`x` as a plain tile, with the digits that a comparison would take."""
    return widened(x, float64) if x.dtype.is_float and x.wide and has_float64_array() else Tile(x.value, x.weak)


def wide_after_cast(x: Tile, dtype: DType) -> Lazy | None:
    """Any other cast takes the wrapped value, which is how a program asks for it."""
    grows = x.dtype.is_integer and dtype.is_integer and dtype.bits > x.dtype.bits
    if not (grows and x.wide and x.intent >= Intent.COUNT):
        return None
    return Lazy(lambda: widened(x, wide_dtype(dtype)).value, [x])
