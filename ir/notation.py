"""How types and layouts are written, in IR text and in messages alike."""

from functools import lru_cache

from tmajit.ir.core import Op
from tmajit.ir.layouts import Digit, Layout, Shape
from tmajit.ir.types import Global, Shared, Tile, Type


def format_op(op: Op) -> str:
    """One op with the types of its operands, for messages."""
    operands = ", ".join(format_type(value.type) for value in op.operands)
    results = ", ".join(format_type(value.type) for value in op.results)
    return f"{op.name}({operands}) {op.plain_attrs} -> ({results})"


@lru_cache(maxsize=4096)
def format_type(type_: Type) -> str:
    if isinstance(type_, Tile):
        layout = "" if type_.layout is None else f"<{format_layout(type_.layout)}>"
        return f"{type_.dtype.short}{_format_shape(type_.shape)}{layout}"
    if isinstance(type_, Shared):
        panels = type_.layout
        return (
            f"shared<{type_.dtype.short}{_format_shape(type_.shape)} "
            f"minor={panels.minor} width={panels.width} pitch={panels.pitch} swizzle={panels.swizzle}"
            f"{' interleaved' * panels.interleaved}>"
        )
    if isinstance(type_, Global):
        return f"{type_.kind}<{type_.dtype.short} rank={type_.rank}>"
    return type_.kind


def format_layout(layout: Layout) -> str:
    """Each digit is `size@axis*stride`. Bits that count on from one another are joined: 2@0*1 2@0*2 is 4@0*1."""
    runs: list[tuple[Digit, bool]] = []  # each with whether it is made of bits
    for digit in layout.digits:
        if runs and runs[-1][1] and digit == Digit(2, runs[-1][0].axis, runs[-1][0].stride * runs[-1][0].size):
            runs[-1] = (runs[-1][0]._replace(size=2 * runs[-1][0].size), True)
        else:
            runs.append((digit, digit.size == 2))
    words = []
    for (size, axis, stride), is_bits in runs:
        unsplit = "!" if not is_bits and size > 2 and size.bit_count() == 1 else ""
        words.append(f"{size}{unsplit}" + ("" if axis is None else f"@{axis}") + (f"*{stride}" if stride else ""))
    return " ".join(words)


def _format_shape(shape: Shape) -> str:
    return f"[{','.join(map(str, shape))}]" if shape else ""
