"""Makes a tile of a wanted shape and type, from the result back to its operands, so that no code is dead."""

import math
from itertools import pairwise

import tmajit as tj
from fuzz import control, integers, lines, memory, scalars
from fuzz.writer import EXACT, SMALL, Var, float_limit, spelled, tupled

FLOAT8 = (tj.float8_e4m3fn, tj.float8_e5m2)
FLOAT8_SUM_LIMIT = 2**13  # the tensor cores keep about 14 bits of a float8 sum
_DEEPEST = 256  # so that one float8 dot stays within that
_DOT_OPERANDS = {
    tj.float32: {tj.float16: 8, tj.bfloat16: 8, tj.float32: 3, FLOAT8[0]: 2, FLOAT8[1]: 1},
    tj.int32: {tj.int8: 6, tj.uint8: 2, tj.int16: 1, tj.int32: 1, tj.uint32: 0.3},
    tj.float64: {tj.float64: 1},
}


def tile(w, shape, dtype):
    known = [var for var in w.tiles if var.shape == shape]
    if known and w.chance(0.3 if w.budget > 0 else 0.6):
        return w.cast(w.pick(*known), dtype)
    w.budget -= 1
    rank, size = len(shape), math.prod(shape)
    leaves = {memory.load: 8, memory.gather: rank == 2, memory.take: 0.4 * (rank > 0), _constant: 0.7}
    leaves |= {memory.patches: 0.6 * (rank == 2), integers.arithmetic: 0.7 if rank > 1 else 2}
    inner = {
        _elementwise: 7,
        product: 7 * (rank == 2),
        control.carried: 7 * (w.depth < 3),
        _reduction: 8 if size <= 128 and rank < 5 else 0.5 * (1 in shape),
        lines.reduce: 2.5 * (size <= 128 and rank < 5),
        _with_write_between: 1.5 * bool(w.iteration),
    }
    if rank:
        inner |= {_scan: 1, _reshape: 2, _slice: 2, _concatenation: 1.5, _broadcast: 1, _reinterpreted: 0.4}
        inner |= {_transpose: 2 * (rank > 1), lines.scan: 1.2, lines.sort: 0.8, lines.topk: 0.6}
    make = w.weighted(leaves | inner if w.budget >= 0 else leaves)
    return w.cast(make(w, shape, dtype if w.chance(0.8) else w.dtype()), dtype)


def _with_write_between(w, shape, dtype):
    value = tile(w, shape, dtype)
    control.effect(w)
    return value


def _constant(w, shape, dtype):
    if not shape or w.chance(0.4):
        number = w.pick(0, 1, scalars.counter(w))
        return w.define(f"tj.full({tupled(shape)}, {number}, {spelled(dtype)})", shape, dtype, SMALL)
    lines = [
        f"tj.arange({extent}).reshape({tupled([-1, *[1] * (len(shape) - 1 - axis)])}) * {w.pick(1, 3, -2)}"
        for axis, extent in enumerate(shape)
    ]
    total = f"({' + '.join(lines)} + {scalars.counter(w)})"
    if w.chance(0.4):
        return w.define(f"{total} < {scalars.coordinate(w, shape[0], shape[0])}", shape, tj.bool_, 1)
    return w.define(f"{total}.astype(tj.int32)", shape, tj.int32, 3 * sum(shape) + SMALL)


def _partner(w, shape, dtype):
    """A second operand, which may broadcast."""
    if w.chance(0.35):
        shape = tuple(w.pick(1, extent) for extent in shape)[w.pick(0, 0, 1) :]
    return tile(w, shape, dtype)


def _elementwise(w, shape, dtype):
    return combined(w, tile(w, shape, dtype))


def combined(w, x):
    """The result of an elementwise operation on `x`."""
    shape, dtype = x.shape, x.dtype
    kind = w.weighted({"unary": 3, "binary": 6, "where": 2, "compare": 1, "lookup": 1.5, "random": 0.4})
    if kind == "random":
        return _random(w, x)
    if kind == "lookup":
        return _looked_up(w, x)
    if kind == "unary":
        return _unary(w, x)
    y = _partner(w, shape, dtype)
    if kind == "compare":
        return w.define(f"{x} {w.pick('<', '<=', '==', '!=', '>', '>=')} {y}", shape, tj.bool_, 1)
    if kind == "where":
        mask = _partner(w, shape, tj.bool_)
        return w.define(f"tj.where({mask}, {x}, {y})", shape, dtype, max(x.bound, y.bound), [x, y])
    return _binary(w, *w.pick((x, y), (y, x)), shape)


def _looked_up(w, x):
    """The table may come from outside the open loops, and some indices may miss it."""
    known = [var for var in w.tiles if len(var.shape) == 1]
    table = w.pick(*known) if known and w.chance(0.5) else tile(w, (w.extent(),), x.dtype)
    table, indices = w.cast(table, x.dtype), x if x.dtype.is_integer else w.cast(x, tj.int32)
    index = w.pick(f"{indices}", f"{indices} & 7", f"{indices}.astype(tj.int32) * 5 % {table.shape[0]}")
    fill = w.pick("", ", fill=1", f", fill={scalars.counter(w)}")
    return w.define(f"tj.take({table}, {index}{fill})", x.shape, x.dtype, max(table.bound, SMALL), [x])


def _random(w, x):
    counter = w.cast(x, tj.int32)
    counters = w.pick(counter, f"{counter}.astype(tj.int64) << 30", f"({scalars.counter(w)}, {counter}, 7)")
    arguments = f"{w.pick(2**64 - 3, scalars.counter(w))}, {counters}"
    if w.chance(0.3):
        return w.define(f"tj.floor(tj.random.uniform({arguments}) * 4)", x.shape, tj.float32, SMALL)
    call = w.pick(f"bits({arguments})", f"words({arguments})[{w.pick(1, 2, 3)}]")
    return w.define(f"tj.random.{call}", x.shape, tj.uint32, 2**64)


def _unary(w, x):
    if x.dtype is tj.bool_:
        return w.define(f"~{x}", x.shape, x.dtype, 1, [x])
    if x.dtype.is_float:
        x = w.within(x, float_limit(x.dtype) // 8)
        forms = ["-{}", "abs({})", "{} * 2", "tj.maximum({}, 0)", "tj.floor({} / 3)", "tj.rint(tj.sqrt(abs({})))"]
        forms += ["tj.clip({}, -2, 3)", "{} - " + str(scalars.counter(w)), "{} * " + w.parameter("scale", 2.0)]
        return w.define(w.pick(*forms).format(x), x.shape, x.dtype, 2 * x.bound + SMALL, [x])
    forms = ["-{}", "abs({})", "~{}", "{} * 37", "{} // 3", "{} % 5", "{} << 5", "{} >> 1", "{} ** 3"]
    return w.define(w.pick(*forms).format(x), x.shape, x.dtype, 2**64, [x])


def _binary(w, x, y, shape):
    dtype = x.dtype
    if dtype is tj.bool_:
        return w.define(f"{x} {w.pick('&', '|', '^')} {y}", shape, dtype, 1, [x, y])
    operator = w.pick("+", "+", "-", "*", "tj.minimum", "tj.maximum")
    if dtype.is_integer and w.chance(0.4):
        return w.define(f"{x} {w.pick('//', '%', '&', '|', '^', '<<', '>>')} {y}", shape, dtype, 2**64, [x, y])
    if operator.startswith("tj"):
        return w.define(f"{operator}({x}, {y})", shape, dtype, max(x.bound, y.bound), [x, y])
    if dtype.is_float:
        limit = math.isqrt(float_limit(dtype)) if operator == "*" else float_limit(dtype) // 2
        x, y = w.within(x, limit), w.within(y, limit)
    bound = x.bound * y.bound if operator == "*" else x.bound + y.bound
    wraps = dtype.kind == "uint" and operator == "-"
    return w.define(f"{x} {operator} {y}", shape, dtype, 2**64 if wraps else bound, [x, y])


def _summed_dtype(dtype):
    return dtype if dtype.bits >= 32 else {"float": tj.float32, "uint": tj.uint32}.get(dtype.kind, tj.int32)


def _reduction(w, shape, dtype):
    size, keepdims = math.prod(shape), 1 in shape and w.chance(0.7)
    axis = shape.index(1) if keepdims else w.rng.randrange(len(shape) + 1)
    if not shape and w.chance(0.6):
        source, arguments = w.shape(w.pick(1, 2, 2, 3)), ""
    elif keepdims or len(shape) < 5:
        source = (*shape[:axis], w.extent(size), *shape[axis + keepdims :])
        arguments = f"{axis}, keepdims=True" if keepdims else axis
    else:
        return memory.load(w, shape, dtype)
    x, count = tile(w, source, dtype), math.prod(source) // size
    name = w.weighted({"sum": 5, "max": 2, "min": 1, "argmax": 0.5, "argmin": 0.5, "any": 0.3, "all": 0.3})
    if name == "sum" and w.chance(0.15):
        return _mean_or_product(w, x, arguments, shape, count)
    if name == "sum":
        x = w.within(x, EXACT // count) if dtype.is_float else x
        return w.define(f"{x}.sum({arguments})", shape, _summed_dtype(dtype), x.bound * count)
    if name in ("argmax", "argmin"):
        return w.define(f"{x}.{name}({arguments}).astype(tj.int32)", shape, tj.int32, count)
    return w.define(f"{x}.{name}({arguments})", shape, dtype if name in ("max", "min") else tj.bool_, x.bound)


def _mean_or_product(w, x, arguments, shape, count):
    """Only a mean of a power of two of elements is exact."""
    if count.bit_count() == 1 and x.dtype.is_float:
        x = w.within(x, EXACT // count)
        return w.define(f"{x}.mean({arguments}) * {count}", shape, _summed_dtype(x.dtype), x.bound * count)
    return w.define(f"({w.cast(x, tj.int32)} | 1).prod({arguments})", shape, tj.int32, 2**64)


def _scan(w, shape, dtype):
    axis = w.rng.randrange(len(shape))
    x = tile(w, shape, dtype)
    if w.chance(0.15):
        return w.define(f"({w.cast(x, tj.int32)} | 1).cumprod({axis})", shape, tj.int32, 2**64)
    x = w.within(x, EXACT // shape[axis]) if dtype.is_float else x
    return w.define(f"{x}.cumsum({axis})", shape, _summed_dtype(dtype), x.bound * shape[axis], [x])


def _rearranged(w, x, expression, shape):
    return w.define(expression, shape, x.dtype, x.bound, [x])


def _transpose(w, shape, dtype):
    axes = w.rng.sample(range(len(shape)), len(shape)) if len(shape) > 2 else [1, 0]
    x = tile(w, tuple(shape[axes.index(axis)] for axis in range(len(shape))), dtype)
    return _rearranged(w, x, f"{x}.transpose({', '.join(map(str, axes))})", shape)


def _reshape(w, shape, dtype):
    source, rest = [], math.prod(shape)
    for _ in range(w.pick(0, 1, 1, 1, 2, 3)):
        source.append(w.pick(*(factor for factor in range(1, rest + 1) if rest % factor == 0)))
        rest //= source[-1]
    x = tile(w, (*source, rest), dtype)
    return _rearranged(w, x, f"{x}.reshape({tupled(shape)})", shape)


def _slice(w, shape, dtype):
    source, items = list(shape), [":"] * len(shape)
    for axis in w.rng.sample(range(len(shape)), min(len(shape), w.pick(1, 1, 2))):
        extent = shape[axis]
        roomy = 2 * math.prod(source) <= w.most_elements
        start, step = w.pick(0, 1, 3, extent if roomy else 0), w.pick(1, 1, -1, 2 if roomy else 1, -2 if roomy else 1)
        last = start + (extent - 1) * abs(step)
        source[axis] = last + 1 + w.pick(0, 0, 1, -(last + 1) % 8)
        items[axis] = f"{start}:{last + 1}:{step}" if step > 0 else f"{last}:{start - 1 if start else ''}:{step}"
    if len(shape) < 5 and math.prod(source) * 3 <= w.most_elements and w.chance(0.3):
        axis = w.rng.randrange(len(shape) + 1)
        source.insert(axis, w.pick(2, 3))
        items.insert(axis, w.pick("0", "1", "-1"))
    x = tile(w, tuple(source), dtype)
    return _rearranged(w, x, f"{x}[{', '.join(items)}]", shape)


def _concatenation(w, shape, dtype):
    axis = w.rng.randrange(len(shape))
    extent = shape[axis]
    if extent <= 3:
        function, shapes = "stack", [(*shape[:axis], *shape[axis + 1 :])] * extent
    else:
        cuts = sorted({0, extent, *(w.pick(extent // 2, extent // 4, w.rng.randrange(extent)) for _ in range(2))})
        function = "concatenate"
        shapes = [(*shape[:axis], end - start, *shape[axis + 1 :]) for start, end in pairwise(cuts)]
    parts = [tile(w, each, dtype) for each in shapes]
    return w.define(f"tj.{function}({tupled(parts)}, {axis})", shape, dtype, max(part.bound for part in parts))


def _broadcast(w, shape, dtype):
    x = tile(w, tuple(w.pick(1, extent) for extent in shape)[w.pick(0, 0, 1) :], dtype)
    return _rearranged(w, x, f"tj.broadcast_to({x}, {tupled(shape)})", shape)


def _reinterpreted(w, shape, _dtype):
    """Integers only: the sign of a float zero may depend on the order of a minimum."""
    source, dtype = (w.pick(tj.int8, tj.uint16, tj.int32) for _ in range(2))
    if shape[-1] * dtype.bits % source.bits or math.prod(shape) * dtype.bits > w.most_elements * source.bits:
        source = dtype
    x = tile(w, (*shape[:-1], shape[-1] * dtype.bits // source.bits), source)
    return w.define(f"{x}.view({spelled(dtype)})", shape, dtype, 2**64)


def accumulator_dtype(w):
    return w.weighted({tj.float32: 16, tj.int32: 3, tj.float64: 0.5 * (w.widest_bits == 64)})


def operand_dtype(w, dtype):
    return w.weighted(_DOT_OPERANDS[dtype])


def _operand(w, shape, dtype):
    transposed = w.chance(0.3)
    shape = shape[::-1] if transposed else shape
    known = [var for var in w.tiles if (var.shape, var.dtype) == (shape, dtype)]
    make = w.weighted({memory.load: 12, memory.gather: 1.5, memory.patches: 1, tile: 6})
    x = w.pick(*known) if known and w.chance(0.4) else w.cast(make(w, shape, dtype), dtype)
    x = w.within(x, SMALL)
    return x._replace(name=f"{x}.T", shape=shape[::-1]) if transposed else x


def _earlier_product(w, shape, dtype):
    """The left operand of attention's second dot."""
    call, bound = dot_call(w, shape, dtype, chained=False)
    first = w.define(call.format(""), shape, next(key for key in _DOT_OPERANDS if dtype in _DOT_OPERANDS[key]), bound)
    if w.chance(0.4):
        first = w.define(f"{first} - {first}.max(1, keepdims=True)", shape, first.dtype, 2 * bound, [first])
    return w.within(w.cast(w.within(first, SMALL), dtype), SMALL)


def dot_depth(w, shape, operands):
    depth = min(w.extent(max(shape) // 2), _DEEPEST)
    return max(depth - depth % 16, 32 // operands.itemsize) if w.tidy() else depth


def dot_call(w, shape, operands, chained=True):
    """The text of a dot, with a gap for the accumulator, and the bound of the product."""
    known = [var for var in w.tiles if len(var.shape) == 2 and var.dtype is operands and var.shape[1] <= _DEEPEST]
    known = [var for var in known if var.shape[0] == shape[0] and var.shape[1] * shape[1] <= 2 * w.most_elements]
    if known and w.chance(0.5):
        left = w.within(known[-1], SMALL)
    else:
        make = _earlier_product if chained and w.chance(0.13) else _operand
        left = make(w, (shape[0], dot_depth(w, shape, operands)), operands)
    depth = left.shape[1]
    right = _operand(w, (depth, shape[1]), w.pick(*FLOAT8) if operands in FLOAT8 else operands)
    precision = ", precision='tf32'" if operands is tj.float32 and w.chance(0.6) else ""
    return f"tj.dot({left}, {right}{{}}{precision})", left.bound * right.bound * depth


def product(w, shape, _dtype):
    dtype = accumulator_dtype(w)
    operands = operand_dtype(w, dtype)
    start = Var("", shape, dtype, 0)
    if w.chance(0.3):
        start = w.within(tile(w, shape, dtype), SMALL if operands in FLOAT8 else EXACT // 2)
    call, bound = dot_call(w, shape, operands)
    return w.define(call.format(f", {start}" if start.name else ""), shape, dtype, start.bound + bound)
