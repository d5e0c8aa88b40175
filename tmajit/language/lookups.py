"""A 1-D tile as a lookup table."""

from tmajit.ir.core import Value
from tmajit.ir.dtypes import bool_, int32
from tmajit.ir.errors import CompileError
from tmajit.language.core import padding, widening
from tmajit.language.core.context import builder, unobserved
from tmajit.language.core.lazy import Lazy
from tmajit.language.core.operands import as_indices, as_operand, as_tile, as_tuple, convert, tile_type
from tmajit.language.core.tile import Operand, Tile, describe
from tmajit.language.elementwise import where


@unobserved
def look_up(table: Tile, indices: object, fill: object) -> Tile:
    """`tj.take` on a tile."""
    index = _checked_index(table, indices)
    shape, is_inside = index.shape, (index >= 0) & (index < table.size)
    positions = convert(index, int32, shape or (1,))

    def entries(tile: Tile) -> Tile:
        b = builder()
        found = b.value("lookup", [tile.value, positions], tile_type(positions.shape, tile.dtype))
        return Tile(found if shape else b.value("reshape", [found], tile_type((), tile.dtype)), tile.weak)

    def states_of_entries() -> Value:
        states = entries(Tile(padding.states(table, table.shape))).value
        return builder().select(convert(is_inside, bool_), states, 0)

    plain = entries(table)
    found = Tile(
        plain.value,
        plain.weak,
        wide=widening.wide_result("move", plain, [table], entries),
        intent=widening.intent_of_result("move", plain, [table]),
        padding=Lazy(states_of_entries, [table, index]) if table.padding else None,
    )
    result = where(is_inside, found, _filler(table, fill, shape))
    # As from a tensor, the 0 that a scalar reads outside is a real one.
    own = padding.of_load("a tile", shape, lambda: is_inside, [index]) if fill is None and shape else None
    state = padding.of_read(shape, own, [index, found])
    return Tile(result.value, result.weak, wide=result.wide, intent=result.intent, padding=state)


def _checked_index(table: Tile, indices: object) -> Tile:
    if table.ndim != 1:
        raise CompileError(
            f"take looks up in a tensor or a 1-D tile, got {describe(table)}",
            fix="flatten the tile with .reshape(-1), and index it by row * columns + column",
        )
    per_axis = as_tuple(indices)
    if len(per_axis) != 1:
        raise CompileError(
            f"the index has {len(per_axis)} axes, but it is for {describe(table)}",
            fix="give one integer tile or scalar; tj.stack makes a tile of several",
        )
    return as_tile(as_indices(per_axis[0], "an index"))


def _filler(table: Tile, fill: object, shape: tuple[int, ...]) -> Operand:
    """A weak table gives way to its fill, as in `where`."""
    filler = as_operand(0 if fill is None else fill)
    return filler if table.weak else Tile(convert(filler, table.dtype, shape, keep_infinity=True))
