"""Loops of dots on full-sized tiles. These reach rotated loops and deferred stores, which chance seldom does."""

import tmajit as tj
from fuzz import control, memory, tiles
from fuzz.writer import EXACT, SMALL, Var, spelled, tupled

_WIDE_TILES = (128, 256), (128, 256), (128, 192), (128, 192), (256, 128), (192, 128), (64, 256), (256, 160)
_MOST_SCORE = 2**12


def choose(w):
    """The tile of a case, and what computes it."""
    w.tidiness = w.pick(0.95, 0.98, 1, 1)
    w.budget = w.pick(0, 0, 1, 2)
    if w.chance(0.5):
        return w.pick(*_WIDE_TILES), _long_product
    return (w.pick(64, 64, 128, 128, 192), w.pick(16, 32, 48, 64)), _chained_products


def _zeros(w, prefix, shape, bound):
    var = Var(w.name(prefix), shape, tj.float32, bound)
    w.emit(f"{var} = tj.zeros({tupled(shape)}, {spelled(var.dtype)})")
    return var


def _operand(w, shape, dtype):
    transposed = w.chance(0.3)
    make = w.weighted({memory.load: 20, memory.gather: 1, memory.patches: 1})
    x = w.within(w.cast(make(w, shape[::-1] if transposed else shape, dtype), dtype), SMALL)
    return f"{x}.T" if transposed else x.name


def _long_product(w, shape):
    dtype, depth = w.pick(tj.float16, tj.bfloat16), w.pick(16, 16, 32)
    total = _zeros(w, "acc", shape, EXACT // 16)

    def step():
        left, right = _operand(w, (shape[0], depth), dtype), _operand(w, (depth, shape[1]), dtype)
        w.emit(f"{total} = tj.dot({left}, {right}, {total})")

    control.counted_loop(w, step)
    return total


def _chained_products(w, shape):
    """Shaped like attention: a row's running maximum changes both the second dot's operand and its accumulator."""
    rows, dtype = shape[0], w.pick(tj.float16, tj.bfloat16)
    depth, keys = w.pick(16, 32), w.pick(16, 32, 48)
    queries = _operand(w, (rows, depth), dtype) if w.chance(0.8) else None
    total, peak = _zeros(w, "acc", shape, EXACT // 16), _zeros(w, "peak", (rows, 1), _MOST_SCORE)

    def step():
        call = f"tj.dot({queries or _operand(w, (rows, depth), dtype)}, {_operand(w, (depth, keys), dtype)})"
        scores, kept = w.define(call, (rows, keys), tj.float32, depth * SMALL**2), total
        if w.chance(0.4):
            scores = w.within(w.cast(tiles.combined(w, scores), tj.float32), _MOST_SCORE)
        if w.chance(0.7):
            higher = w.define(f"tj.maximum({peak}, {scores}.max(1, keepdims=True))", peak.shape, peak.dtype, peak.bound)
            sign = w.define(f"tj.where({higher} > {peak}, -1.0, 1.0)", peak.shape, peak.dtype, 1)
            scores = w.define(f"{scores} - {higher}", scores.shape, scores.dtype, 2 * _MOST_SCORE)
            kept = w.pick(total, f"{total} * {sign}", f"{total} * {sign}", f"tj.where({sign} > 0, {total}, 0)")
            w.emit(f"{peak} = {higher}")
        weights = w.cast(w.within(scores, SMALL), dtype)
        w.emit(f"{total} = tj.dot({weights}, {_operand(w, (keys, shape[1]), dtype)}, {kept})")

    for _ in range(w.pick(1, 1, 2)):
        control.counted_loop(w, step)
    return w.define(f"{total} + {peak}", shape, total.dtype, total.bound + peak.bound, [total])
