"""Reductions and scans with a combiner, and sorts. Every combiner here is exactly associative."""

import math

import tmajit as tj
from fuzz import scalars, tiles


def _combined(w, source, shape, dtype, call):
    """`call` has a gap for the state, and one for the combiner."""
    x = tiles.tile(w, source, dtype)
    kind = w.pick("affine", "affine", "last marked", "symmetric", "capped")
    if kind == "last marked":
        state = f"({tiles.tile(w, source, tj.bool_)}, {x})"
        combine = "lambda p, q: (p[0] | q[0], tj.where(q[0], q[1], p[1]))"
        return w.define(call.format(state, combine) + "[1]", shape, dtype, x.bound)
    x = x if dtype.is_integer else w.cast(x, tj.int32)
    if kind == "capped":
        cap = w.define(f"tj.full((), {scalars.counter(w)}, tj.int32) % 1000 + 50", (), tj.int32, 1050)
        combine = f"lambda p, q: tj.minimum(p + q, {cap})"
        return w.define(call.format(f"{x}.astype(tj.int32) & 3", combine), shape, tj.int32, 1050)
    second = "p[1] * q[0] + q[1]" if kind == "affine" else "p[1] ^ q[1]"
    text = call.format(f"({x} | 1, {x})", f"lambda p, q: (p[0] * q[0], {second})")
    return w.define(f"{text}[{w.pick(0, 1, 1, 1)}]", shape, x.dtype, 2**64)


def reduce(w, shape, dtype):
    keepdims = 1 in shape and w.chance(0.7)
    axis = shape.index(1) if keepdims else w.rng.randrange(len(shape) + 1)
    source = (*shape[:axis], w.extent(math.prod(shape)), *shape[axis + keepdims :])
    return _combined(w, source, shape, dtype, f"tj.reduce({{}}, {axis}, {{}}, keepdims={keepdims})")


def scan(w, shape, dtype):
    call = f"tj.scan({{}}, {w.rng.randrange(len(shape))}, {{}}, reverse={w.chance(0.5)})"
    return _combined(w, shape, shape, dtype, call)


def sort(w, shape, dtype):
    x, axis = tiles.tile(w, shape, dtype), w.rng.randrange(len(shape))
    arguments = f"{x}, {axis}, descending={w.chance(0.5)}"
    if w.chance(0.5):
        return w.define(f"tj.argsort({arguments}).astype(tj.int32)", shape, tj.int32, shape[axis])
    return w.define(f"tj.sort({arguments})", shape, dtype, x.bound, [x])


def topk(w, shape, dtype):
    length = max(shape[-1], w.extent(math.prod(shape[:-1])))
    x = tiles.tile(w, (*shape[:-1], length), dtype)
    if w.chance(0.5):
        return w.define(f"tj.topk({x}, {shape[-1]})[1].astype(tj.int32)", shape, tj.int32, length)
    return w.define(f"tj.topk({x}, {shape[-1]})[0]", shape, dtype, x.bound)
