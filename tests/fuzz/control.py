"""Loops, branches and jumps, and the tiles that are carried through them."""

from contextlib import nullcontext

import tmajit as tj
from fuzz import memory, scalars, tiles
from fuzz.writer import EXACT, SMALL, Index, Var, spelled, tupled

_MOST_TRIPS = 4
_MOST_DEPTH = 3


def structure(w, leaf):
    """A loop or a branch around calls of `leaf`."""
    affordable = w.executions < _MOST_TRIPS**2
    loops = {counted_loop: 7 * affordable, _while: 1.2 * affordable, _unrolled: 0.3 * affordable}
    w.weighted(loops | {_if: 2})(w, leaf)


def _body(w, leaf):
    _maybe_jump(w)
    for _ in range(1 + w.chance(0.12)):
        if w.depth < _MOST_DEPTH and w.chance(0.2):
            structure(w, leaf)
        else:
            leaf()
    if w.iteration and w.budget > 0 and w.chance(0.15):
        effect(w)
    _maybe_jump(w)


def _maybe_jump(w):
    if w.in_loop and w.chance(0.08):
        with w.block(f"if {scalars.condition(w)}:"):
            w.emit(w.pick("break", "continue"))


def counted_loop(w, leaf):
    count = w.pick(0, 1, 2, 2, 3, 3, 4) if w.chance(0.3) else scalars.counter(w)
    step = w.pick(16, 32, 64)
    bounds, reach = w.pick(
        (count, _MOST_TRIPS - 1),
        (count, _MOST_TRIPS - 1),
        (f"0, {count} * {step} - {w.pick(0, 0, 5)}, {step}", (_MOST_TRIPS - 1) * step),
        (f"{count}, {w.pick(2, 4, 4)}", _MOST_TRIPS - 1),
        (f"{count}, 0, -1", _MOST_TRIPS),
        (f"1, 5, {count} + 1", _MOST_TRIPS),
    )
    index = Index(w.name("k"), reach)
    total = _carried_scalar(w)
    with w.block(f"for {index} in range({bounds}):", _MOST_TRIPS):
        w.indices += [index, index]
        _body(w, leaf)
        if total:
            w.emit(f"{total} = ({total} + {scalars.some_index(w)} + 1) % 5")


def _carried_scalar(w):
    if not w.chance(0.15):
        return None
    total = Index(w.name("s"), 4)
    w.emit(f"{total} = {w.pick(0, 1)}")
    w.indices.append(total)
    return total


def _while(w, leaf):
    index = Index(w.name("j"), _MOST_TRIPS)
    w.emit(f"{index} = 0")
    test = f"{index} < {scalars.counter(w)}" + (f" and {scalars.condition(w)}" if w.chance(0.3) else "")
    w.indices.append(index)
    with w.block(f"while {test}:", _MOST_TRIPS):
        w.emit(f"{index} += 1", fixed=True)
        _body(w, leaf)


def _unrolled(w, leaf):
    index = Index(w.name("u"), 1)
    with w.block(f"for {index} in tj.unroll(2):", 2):
        w.indices.append(index)
        _body(w, leaf)


def _if(w, leaf):
    with w.block(f"if {scalars.condition(w)}:"):
        _body(w, leaf)
    if w.chance(0.35):
        with w.block("else:"):
            _body(w, leaf)


def effect(w):
    w.budget -= 1
    if w.depth < _MOST_DEPTH and w.chance(0.3):
        structure(w, lambda: _write_something(w))
    else:
        _write_something(w)


def _write_something(w):
    known = w.tiles and w.chance(0.3)
    memory.write(w, w.pick(*w.tiles) if known else tiles.tile(w, w.shape(), w.dtype()))


def carried(w, shape, dtype):
    if len(shape) == 2 and w.chance(0.7):
        return accumulated(w, shape)
    return _summed(w, shape, dtype, None) if dtype.bits >= 32 and w.chance(0.5) else _replaced(w, shape, dtype)


def accumulated(w, shape):
    dtype = tiles.accumulator_dtype(w)
    return _summed(w, shape, dtype, tiles.operand_dtype(w, dtype))


class _Sum:
    """A running sum of dots on that type of operand, or of plain tiles."""

    def __init__(self, w, shape, dtype, operands, sharers):
        self.w, self.operands, self.outside = w, operands, w.executions
        self.limit = tiles.FLOAT8_SUM_LIMIT if operands in tiles.FLOAT8 else EXACT // 4
        self.total = Var(w.name("acc"), shape, dtype, self.limit)
        self.limit //= sharers  # if sums change places, one may end up with every term
        start = w.within(tiles.tile(w, shape, dtype), self.limit // 4) if w.chance(0.2) else None
        self.bound = start.bound if start else 0
        w.emit(f"{self.total} = {start or f'tj.zeros({tupled(shape)}, {spelled(dtype)})'}")
        if w.chance(0.25):
            w.tiles.append(self.total)

    def add_term(self):
        w, total = self.w, self.total
        if self.operands and w.chance(0.9):
            call, bound = tiles.dot_call(w, total.shape, self.operands)
            kept = total if w.chance(0.88) else f"tj.where({tiles.tile(w, (total.shape[0], 1), tj.bool_)}, {total}, 0)"
            update = call.format(f", {kept}") if w.chance(0.9) else f"{kept} + {call.format('')}"
        else:
            term = w.within(tiles.tile(w, total.shape, total.dtype), self.limit // 256)
            update, bound = f"{total} + {term}", term.bound
        if w.depth < _MOST_DEPTH and w.chance(0.15):  # the operands are loaded whether or not they are used
            structure(w, lambda: self.assign(update, bound))
        else:
            self.assign(update, bound)

    def assign(self, update, bound):
        growth = bound * self.w.executions // self.outside
        if self.bound + growth <= self.limit:
            self.bound += growth
            self.w.emit(f"{self.total} = {update}")


def _summed(w, shape, dtype, operands):
    if operands and w.chance(0.15):  # one that the loop may use on every trip
        memory.load(w, (shape[0], tiles.dot_depth(w, shape, operands)), operands)
    count = w.weighted({1: 8, 2: 1.6, 3: 0.4})
    is_shuffled = count > 1 and w.chance(0.6)
    sums = [_Sum(w, shape, dtype, operands, count if is_shuffled else 1) for _ in range(count)]

    def add_terms():
        for each in sums:
            each.add_term()
        if is_shuffled:
            shuffle(w, [each.total for each in sums])

    structure(w, add_terms)
    if w.chance(0.12):
        w.pick(add_terms, lambda: structure(w, add_terms))()
    together = sum(each.bound for each in sums)
    totals = [each.total._replace(bound=together if is_shuffled else each.bound) for each in sums]
    w.tiles += totals
    if len(totals) == 1:
        return totals[0]
    return w.define(f"{totals[0]} - {totals[-1]}", shape, dtype, totals[0].bound + totals[-1].bound, totals)


def shuffle(w, names):
    """Carried tiles change places, or one takes another's value and its own is dropped."""
    count = len(names)
    values = w.rng.sample(names, count) if w.chance(0.6) else w.rng.choices(names, k=count)
    with w.block(f"if {scalars.condition(w)}:") if w.chance(0.25) else nullcontext():
        w.emit(f"{', '.join(map(str, names))} = {', '.join(map(str, values))}")


def _replaced(w, shape, dtype):
    """One or two tiles that the body overwrites, with new ones or with each other."""
    bound = 1 if dtype is tj.bool_ else SMALL
    names = [Var(w.name("held"), shape, dtype, bound) for _ in range(w.pick(1, 1, 2))]
    for name in names:
        w.emit(f"{name} = {w.within(tiles.tile(w, shape, dtype), bound)}")
    w.tiles += names * 2

    def overwrite():
        values = [*names[1:], w.within(tiles.tile(w, shape, dtype), bound)]
        w.emit(f"{', '.join(map(str, names))} = {', '.join(map(str, values))}")

    structure(w, overwrite)
    return names[0]
