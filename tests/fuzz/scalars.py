"""Integer scalars, conditions and coordinates."""

from fuzz import arrays, tiles
from fuzz.writer import Index, spelled

_COUNTER_REACH = 8
_LONGEST_AXIS = 192
_FAR = (2**31 - 8, 2**31, 2**32, 2**32 + 16, 2**40, -(2**31), -(2**32), -(2**40), 2**63 - 1, 5 - 2**63)


def counter(w):
    """A run-time number from 0 to 4."""
    known = [index for index in w.indices if index.reach == 4]
    if known and w.chance(0.5):
        return w.pick(*known)
    kind = w.weighted({"argument": 3, "table": 3, "derived": 4 * bool(w.indices), "size": 1, "tile": w.budget > 0})
    if kind == "argument":
        return Index(w.parameter("count", w.pick(0, 1, 2, 2, 3, 3, 4)), 4)
    if kind == "size":
        return Index(w.parameter("sized", arrays.new_view(w, (w.rng.randrange(5),), w.index_dtype)) + ".shape[0]", 4)
    if kind == "table":
        table = w.parameter("table", arrays.new_view(w, (7,), w.index_dtype, least=0, most=4))
        return named(w, f"{table}[{f'{w.pick(*w.indices)} % 7' if w.indices else w.rng.randrange(8)}]", 4)
    if kind == "tile":
        return named(w, f"{tiles.tile(w, (), w.dtype())}.astype({spelled(w.index_dtype)}) & 3", 3)
    return named(w, f"{_arithmetic(w)} % {w.pick(3, 5)}", 4)


def named(w, expression, reach):
    index = Index(w.name("s"), reach)
    w.emit(f"{index} = {expression}", [f"{index} = {number}" for number in (0, 2)])
    w.indices.append(index)
    return index


def _arithmetic(w):
    x, y, number = w.pick(*w.indices), w.pick(*w.indices), w.pick(1, 2, 3, 7, 16)
    return w.pick(
        f"({x} + {number})",
        f"({x} + {y})",
        f"({x} - {y} * {number})",
        f"(({x} - {number}) // {w.pick(2, 3, 8, -3)})",
        f"({x} * {y} + 1)",
        f"min({x}, {y} + {number})",
        f"max({x} - {number}, -{y})",
        f"({x} if {y} > {number} else {number})",
        f"(({x} ^ {y}) >> 1)",
        f"({x} // ({y} % 3 + 1))",
        f"abs({x} - {number})",
    )


def some_index(w):
    return w.pick(*w.indices) if w.indices and w.chance(0.7) else counter(w)


def condition(w):
    kind = w.weighted({"compare": 10, "flag": 1, "both": 2, "tile": w.budget > 0})
    if kind == "flag":
        return w.parameter("flag", w.chance(0.6))
    if kind == "both":
        return f"({condition(w)} {w.pick('and', 'or', 'and not')} {condition(w)})"
    if kind == "tile":
        return f"({tiles.tile(w, w.shape(), w.dtype())} > {w.pick(0, 2)}).{w.pick('any', 'all')}()"
    index = some_index(w)
    if index.reach > _COUNTER_REACH:
        return f"{index} % 3 {w.pick('==', '!=')} {w.pick(0, 1)}"
    return f"{index} {w.pick('<', '<=', '>', '>=', '==', '!=', '!=')} {w.pick(0, 1, 2, 2, some_index(w))}"


def coordinate(w, extent, size=None):
    """Where a tile of this extent starts. It mostly falls inside an axis of that size, but need not."""
    if w.chance(0.3 if size is None or size > extent else 0.75):
        return Index("0", 0) if w.tidy() else Index(str(w.pick(-3, -1, 1, 2, 3, 8, -16)), 8)
    if not w.tidy() and w.chance(0.05):
        return Index(w.parameter("far", w.pick(*_FAR)), 0)
    index = some_index(w)
    if index.reach <= _COUNTER_REACH:
        step = w.pick(extent, extent, 16) if w.tidy() else w.pick(1, 3, 4, extent)
        index = Index(f"{index} * {step}", index.reach * step)
    limit = _LONGEST_AXIS if size is None else max(size + -size % 16, 16)
    if index.reach >= limit:
        index = Index(f"{index} % {limit}", limit - 16)
    shift = w.pick(0, 0, 0, 0, 16, -16) if w.tidy() else w.pick(0, 1, -1, -5, 8)
    return Index(f"{index} + {shift}", max(index.reach + shift, 0)) if shift else index
