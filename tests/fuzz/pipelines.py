"""Loops of dots as users write them. They reach the passes that only a tidy loop takes, which chance seldom makes."""

from contextlib import nullcontext

import tmajit as tj
from fuzz import control, memory, networks, scalars, tiles
from fuzz.writer import EXACT, SMALL, Var, spelled, tupled

_WIDE_TILES = (128, 256), (128, 256), (128, 192), (128, 192), (256, 128), (192, 128), (64, 256), (256, 160)
_MOST_SCORE = 2**12


def choose(w):
    """The tile of a case, and what computes it."""
    w.tidiness = w.pick(0.95, 0.98, 1, 1)
    if w.chance(0.5):
        w.budget, w.widest_bits = w.pick(0, 0, 1), 32
        return networks.shape_for(w), _dependent_products
    if w.chance(0.25):
        w.budget, w.widest_bits = w.pick(0, 0, 1, 2), 32
        return w.pick(*_WIDE_TILES), _long_product
    w.budget = w.pick(0, 1, 2, 4)
    shape = w.pick(64, 64, 128, 128, 192), w.pick(16, 32, 32, 48, 64)
    return shape, w.weighted({_long_product: 3, _scaled_products: 2, _chained_products: 3})


def _repeat(w, step):
    """A loop, or a branch, whose course may follow from a tile: every role then has to compute that."""
    if w.chance(0.25):
        keys = memory.load(w, w.shape(w.pick(1, 2)), tj.int32)
        counted = w.pick(f"{keys}.astype(tj.int32).max()", f"tj.bincount({keys}.astype(tj.int32), 3)[1]")
        w.indices += [scalars.named(w, f"({counted} & 3) + 1", 4)] * 3
    w.weighted({control.counted_loop: 4, control.structure: 1})(w, step)


def _zeros(w, prefix, shape, bound):
    var = Var(w.name(prefix), shape, tj.float32, bound)
    w.emit(f"{var} = tj.zeros({tupled(shape)}, {spelled(var.dtype)})")
    return var


def _operand(w, shape, dtype, computed=0.03):
    """`computed` is the chance that it passes through registers."""
    transposed = w.chance(0.3)
    make = w.weighted({memory.load: 20, memory.gather: 1, memory.patches: 1})
    x = w.cast(make(w, shape[::-1] if transposed else shape, dtype), dtype)
    x = w.within(w.cast(tiles.combined(w, x), dtype) if w.chance(computed) else x, SMALL)
    return f"{x}.T" if transposed else x.name


def _long_product(w, shape):
    dtype, depth = w.pick(tj.float16, tj.bfloat16), w.pick(16, 16, 32)
    total = _zeros(w, "acc", shape, EXACT // 16)

    held = _operand(w, (shape[0], depth), dtype, computed=0.5) if w.chance(0.2) else None
    spare = _zeros(w, "spare", shape, total.bound) if shape not in _WIDE_TILES and w.chance(0.25) else None

    def step():
        left, right = held or _operand(w, (shape[0], depth), dtype), _operand(w, (depth, shape[1]), dtype)
        is_gated = w.chance(0.15)
        with w.block(f"if ({w.pick(left, right)} > 2).any():") if is_gated else nullcontext():
            right = _operand(w, (depth, shape[1]), dtype) if is_gated and w.chance(0.4) else right
            w.emit(f"{total} = tj.dot({left}, {right}, {total})")
        if spare:
            control.shuffle(w, [total, spare])

    for _ in range(w.pick(1, 1, 1, 2)):
        _repeat(w, step)
    if shape in _WIDE_TILES or w.chance(0.85):
        return total
    counts = f"tj.bincount({total}.astype(tj.int32), {shape[1]})"
    return w.define(f"{total} + {counts}", shape, total.dtype, 2 * total.bound, [total])


def _scaled_products(w, shape):
    """As with block scales: each step's product is multiplied by rows, columns or scalars of that step."""
    dtype, total = w.pick(tj.float16, tj.bfloat16, tj.float8_e4m3fn), _zeros(w, "acc", shape, EXACT // 2)

    def scale():
        extents, subscript = w.pick((shape[:1], "[:, None]"), (shape[1:], ""), ((), ""), ((1, shape[1]), ""))
        loaded = w.within(memory.load(w, extents, w.pick(tj.float32, tj.float32, tj.float16)), SMALL)
        return f"{loaded if loaded.dtype is tj.float16 else w.cast(loaded, tj.float32)}{subscript}"

    def step():
        factors = [scale() for _ in range(w.pick(0, 1, 1))]
        call = f"tj.dot({_operand(w, (shape[0], 32), dtype)}, {_operand(w, (32, shape[1]), dtype)})"
        factors.insert(0, w.define(call, shape, tj.float32, 32 * SMALL**2).name)
        factors += [scale() for _ in range(w.pick(2, 3) - len(factors))]
        w.emit(f"{total} += {' * '.join(factors)}")

    _repeat(w, step)
    return total


def _chained_products(w, shape):
    """Shaped like attention: a row's running maximum changes both the second dot's operand and its accumulator."""
    rows, dtype = shape[0], w.pick(tj.float16, tj.bfloat16)
    depth, keys = w.pick(16, 32), w.pick(16, 32, 48)
    queries = _operand(w, (rows, depth), dtype, computed=0.5) if w.chance(0.8) else None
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
        _repeat(w, step)
    return w.define(f"{total} + {peak}", shape, total.dtype, total.bound + peak.bound, [total])


def _dependent_products(w, shape):
    network = networks.Network(w, shape)
    _repeat(w, network.step)
    for state in network.states[1:]:
        memory.write(w, state)
    return network.states[0]
