"""Views, reads and writes. Iterations share an element only to read it, or to reduce into it with one op."""

import math
from typing import NamedTuple

import tmajit as tj
from fuzz import arrays, scalars, tiles
from fuzz.writer import HALF_LIMIT, SMALL, Index, Var, spelled, tupled

_MOST_ELEMENTS = 2**15  # of a tensor, or of one iteration's part of it
_SUMMED_BOUND = 2**20  # small addends cannot take an element from HALF_LIMIT past this


class Iteration(NamedTuple):
    """What one iteration of `tiles` owns: slab `number` of `count`, and the tile at `origins` of `extents`."""

    number: str
    count: int
    origins: tuple[Index, ...] = ()
    steps: tuple[int, ...] = ()
    extents: tuple[int, ...] = ()
    rows: str = ""  # the subscript that selects a ragged group


class Region(NamedTuple):
    """A view in which an iteration may access any element."""

    text: str
    sizes: tuple[int, ...]
    dtype: tj.DType
    bound: int | None  # None if it is never read
    reduce: str | None = None  # set if all iterations share it
    whole: str | None = None  # the tensor, if the region is the iteration's own tile of it


def _size_for(w, reach, extent):
    if not w.tidy() and w.chance(0.12):
        return w.pick(0, 1, 1)
    cut = w.pick(0, 0, 0, 16, -16, 8) if w.tidy() else w.pick(0, 1, 3, -1, -7, extent // 2)
    return max(reach + extent - cut, extent // 2, 1)


def _affordable(sizes):
    sizes = list(sizes)
    while math.prod(sizes) > _MOST_ELEMENTS:
        sizes[sizes.index(max(sizes))] //= 2
    return tuple(sizes)


def _subscript(axis, item):
    return f"[{':, ' * axis}{item}]"


def _new_input(w, sizes, dtype):
    sizes = _affordable(sizes)
    kind = w.weighted({"whole": 12, "indexed": 3, "transposed": 2 * (len(sizes) > 1), "reshaped": 0 not in sizes})
    if kind == "reshaped" and len(sizes) > 1:
        flat = w.parameter("x", arrays.new_view(w, (math.prod(sizes),), dtype))
        return Region(f"{flat}.reshape({', '.join(map(str, (-1, *sizes[1:])))})", sizes, dtype, SMALL)
    if kind == "transposed":
        return Region(w.parameter("x", arrays.new_view(w, sizes[::-1], dtype)) + ".T", sizes, dtype, SMALL)
    axis = w.rng.randrange(max(len(sizes), 1) if w.tidy() else len(sizes) + 1)
    stored = (*sizes[:axis], 4, *sizes[axis:]) if kind == "indexed" or not sizes else sizes
    name = w.parameter("x", arrays.new_view(w, stored, dtype))
    w.inputs.append(Region(name, stored, dtype, SMALL))
    return Region(name + _subscript(axis, scalars.counter(w)) if stored != sizes else name, sizes, dtype, SMALL)


def _with_rank(w, region, rank):
    text, sizes = region.text, list(region.sizes)
    while len(sizes) > rank:
        axis = w.rng.randrange(len(sizes))
        text += _subscript(axis, f"{scalars.some_index(w)} % {sizes.pop(axis) + w.chance(0.2) or 1}")
    while len(sizes) < rank:
        text, sizes = text + "[None]", [1, *sizes]
    return region._replace(text=text, sizes=tuple(sizes))


def _narrowed(w, region):
    """Perhaps a part of the view, with run-time bounds, a step or its axes reversed."""
    if not region.sizes or w.chance(0.75 if w.tidy() else 0.4):
        return region
    axis = w.rng.randrange(len(region.sizes))
    size = region.sizes[axis]
    lo = w.pick("", "", f"{scalars.counter(w)} * {16 if w.tidy() and size > 32 else 1}", w.pick(1, 8, 16) % (size + 1))
    hi = w.pick(
        "", f"{size} - {scalars.counter(w)} * {w.pick(1, 3, 8) if size > 32 else 1} % {size + 1}", size // 2 + 1
    )
    item = f"{lo}:{hi}" if w.tidy() else w.pick(f"{lo}:{hi}", f"{lo}:{hi}", f"{lo}:{hi}:2", "::-1", "::3")
    return _narrowed(w, region._replace(text=region.text + _subscript(axis, item)))


def _reused(w, region, rank):
    if len(region.sizes) == 2 and w.chance(0.15):
        region = region._replace(text=region.text + ".T", sizes=region.sizes[::-1])
    return _narrowed(w, _with_rank(w, region, rank))


def _origin(w, region, shape):
    return [scalars.coordinate(w, extent, size) for extent, size in zip(shape, region.sizes, strict=True)]


def _own_tile(w, region, shape):
    """The tensor and an origin, if a tile of this shape fits in the iteration's own tile without a view."""
    steps = w.iteration.steps if region.whole else ()
    if not steps or len(shape) != len(steps) or any(extent > step for extent, step in zip(shape, steps, strict=True)):
        return None
    shifts = [w.pick(0, step - extent) for extent, step in zip(shape, steps, strict=True)]
    at = [f"{origin} + {shift}" if shift else origin for origin, shift in zip(w.iteration.origins, shifts, strict=True)]
    return region._replace(text=region.whole), at


def _source(w, shape, dtype):
    """A view to read a tile from, and where. Its dtype may be another."""
    written = [region for region in w.outputs if region.bound and not region.reduce]
    if w.iteration and w.chance(0.45 if written else 0.1):
        region = w.pick(*written) if written else _new_output(w, shape, dtype, readable=True)
        if w.chance(0.8) and (direct := _own_tile(w, region, shape)):
            return direct
    elif known := [region for region in w.inputs if region.dtype is dtype and w.chance(0.2)]:
        region = w.pick(*known)
    else:
        at = [scalars.coordinate(w, extent) for extent in shape]
        sizes = [_size_for(w, start.reach, extent) for start, extent in zip(at, shape, strict=True)]
        return _narrowed(w, _new_input(w, sizes, dtype)), at
    region = _reused(w, region, len(shape))
    return region, _origin(w, region, shape)


def _load_options(w, dtype, hints=True, run_time_fill=True):
    options = ""
    if not w.tidy() and w.chance(0.5):
        options += f", fill={True if dtype is tj.bool_ else w.pick(1, 2, -1 if dtype.kind != 'uint' else 3)}"
    elif dtype is not tj.bool_ and w.chance(0.02) and run_time_fill:
        options += f", fill={scalars.counter(w)}"
    if hints and w.chance(0.06):
        options += w.pick(", evict='first'", ", evict='last'", ", l2_promotion=128", ", l2_promotion=0")
    return options


def load(w, shape, dtype):
    region, at = _source(w, shape, dtype)
    if not shape:
        return w.define(region.text, (), region.dtype, region.bound)
    call = f"tj.load({region.text}, {tupled(at)}, {tupled(shape)}{_load_options(w, region.dtype)})"
    return w.define(call, shape, region.dtype, region.bound)


def _rows(w, count, size, distinct):
    """A 1-D tile of indices, some of them outside the axis."""
    if w.chance(0.4):
        step = w.pick(1, 1, 2, -1, 3)
        line = f"tj.arange({count}) * {step} + {scalars.counter(w)} + {count - 2 if step < 0 else w.pick(0, -2)}"
        return line if distinct or w.chance(0.5) else f"({line}) % {max(size, 1)}"
    if not distinct and w.budget > 0 and w.chance(0.2):
        return f"{tiles.tile(w, (count,), w.pick(tj.int32, tj.int8, tj.uint16))}"
    candidates = range(-2, max(size + 2, count + 4))
    numbers = w.rng.sample(candidates, count + 4) if distinct else w.rng.choices(candidates, k=count + 4)
    table = w.parameter("rows", arrays.listed(w, numbers[: w.pick(count + 4, count + 4, count)]))
    return f"tj.load({table}, {w.pick(0, scalars.counter(w))}, {count}, fill=-1)"


def gather(w, shape, dtype):
    region, at = _source(w, shape, dtype)
    if region.whole == region.text:  # other rows belong to other iterations
        return load(w, shape, dtype)
    rows = _rows(w, shape[0], region.sizes[0], distinct=False)
    call = f"tj.gather({region.text}, {rows}, {at[1]}, {shape[1]}{_load_options(w, region.dtype)})"
    return w.define(call, shape, region.dtype, region.bound)


def _element_indices(w, region, shape, distinct):
    lines = []
    for axis, (extent, size) in enumerate(zip(shape, region.sizes, strict=True)):
        line = f"({_rows(w, extent, size, distinct)}).reshape({tupled([-1, *[1] * (len(shape) - 1 - axis)])})"
        lines.append(scalars.counter(w) if extent == 1 < math.prod(shape) and axis else line)
    return tupled(lines)


def take(w, shape, dtype):
    region, _ = _source(w, shape, dtype)
    if region.whole == region.text:
        return load(w, shape, dtype)
    indices = _element_indices(w, region, shape, distinct=False)
    call = f"tj.take({region.text}, {indices}{_load_options(w, region.dtype, hints=False)})"
    return w.define(call, shape, region.dtype, region.bound)


def patches(w, shape, dtype):
    rank = w.pick(1, 2, 2, 3)
    spatial = [w.rng.randint(5, {1: 40, 2: 9, 3: 6}[rank]) for _ in range(rank)]
    channel = scalars.coordinate(w, shape[1], 2 * shape[1])
    sizes = (w.pick(1, 2, 3), *spatial, _size_for(w, min(channel.reach, shape[1]), shape[1]))
    image = w.parameter("image", arrays.new_view(w, sizes, dtype))
    window, stride, dilation = (tupled(w.pick(*each) for _ in spatial) for each in ((1, 2, 3), (1, 1, 2), (1, 1, 2)))
    padding = tupled(w.pick(0, 1, 1, (0, 2), (2, 1)) for _ in spatial)
    view = f"tj.im2col({image}, {window}, {stride}, {padding}, {dilation})[{scalars.counter(w)}]"
    at = scalars.coordinate(w, shape[0], math.prod(sizes[:-1]) // 2), channel
    options = _load_options(w, dtype, run_time_fill=False)  # the language refuses one here
    return w.define(f"tj.load({view}, {tupled(at)}, {tupled(shape)}{options})", shape, dtype, SMALL)


def _reduce_ops(dtype):
    if dtype is tj.bool_:
        return "and", "or", "xor"
    return ("add", "add", "min", "max") + (() if dtype.is_float else ("and", "or", "xor", "inc", "dec"))


def _new_output(w, shape, dtype, readable):
    iteration = w.iteration
    bound = w.pick(SMALL, _SUMMED_BOUND) if readable else None
    sizes = _affordable(_size_for(w, w.pick(0, 0, 16, extent), extent) for extent in shape or (5,))
    fits_tile = len(shape) == len(iteration.steps) > 0
    kind = w.weighted({"tile": 8 * fits_tile, "slab": 5, "overlapping": 3 * readable, "shared": 2 * (not readable)})
    if kind == "shared":
        name = w.parameter("sums", arrays.new_view(w, sizes, dtype, writable=True))
        regions = [Region(name, sizes, dtype, None, reduce=w.pick(*_reduce_ops(dtype)))]
    elif kind == "tile":
        view = arrays.new_view(w, iteration.extents, dtype, writable=True)
        own = ", ".join(f"{at}:{at} + {step}" for at, step in zip(iteration.origins, iteration.steps, strict=True))
        names = [w.parameter("y", view) + iteration.rows for _ in range(1 + (readable and w.chance(0.3)))]
        regions = [Region(f"{name}[{own}]", iteration.steps, dtype, bound, whole=name) for name in names]
    else:
        shapes = [sizes, w.pick(sizes, sizes[::-1])] if kind == "overlapping" else [sizes]
        if kind == "overlapping":
            views = arrays.overlapping_slabs(w, iteration.count, shapes, dtype)
        else:
            views = [arrays.new_view(w, (iteration.count, *sizes), dtype, writable=True)]
        regions = [
            Region(f"{w.parameter('y', view)}[{iteration.number}]", view.shape[1:], dtype, bound) for view in views
        ]
    w.outputs += regions
    return regions[0]


def _value_for(w, region, value, reduce):
    """What may be written so that the region keeps its bound, and the order of reductions does not matter."""
    if reduce in ("inc", "dec"):
        return Var(f"tj.full({tupled(value.shape)}, 5, {spelled(region.dtype)})", value.shape, region.dtype, 5)
    if reduce == "add" and region.dtype.is_float and region.dtype.bits < 32:
        return w.define(f"{value} > 0", value.shape, tj.bool_, 1)  # equal addends round alike in any order
    if reduce == "add" and (region.dtype.is_float or region.bound):
        return w.within(w.cast(value, region.dtype), SMALL)
    if region.bound:
        return w.within(w.cast(value, region.dtype), min(region.bound, HALF_LIMIT))
    return value


def _reduction_for(w, region):
    if region.reduce or w.chance(0.8):
        return region.reduce
    ops = _reduce_ops(region.dtype)
    if region.bound and region.dtype is not tj.bool_:
        ops = ("min", "max", "add") if region.bound > SMALL else ("min", "max")
    elif region.dtype.is_float:
        ops = ("min", "max")  # what other stores left there may be too large to add to exactly
    return w.pick(*ops)


def write(w, value):
    shape = value.shape
    alike = [region for region in w.outputs if len(region.sizes) == len(shape) or w.chance(0.3)]
    if alike and w.chance(0.5):
        region = w.pick(*alike)
    else:
        region = _new_output(w, shape, value.dtype if w.chance(0.6) else w.dtype(), readable=w.chance(0.35))
    reduce = _reduction_for(w, region)
    value = _value_for(w, region, value, reduce)
    options = f", reduce={reduce!r}" if reduce else ""
    kind = w.weighted({"store": 14, "scatter": 3 * (len(shape) == 2), "put": 1, "atomic": 0.7})
    if kind == "store" and w.chance(0.85) and (direct := _own_tile(w, region, shape)):
        region, at = direct
    elif not shape:
        region = _reused(w, region, 1)
        return _write_scalar(w, region, value, reduce, kind)
    else:
        region = _reused(w, region, len(shape))
        at = _origin(w, region, shape)
    if kind == "store":
        hint = ", evict='first'" if w.chance(0.06) else ""
        w.emit(f"tj.store({region.text}, {tupled(at)}, {value}{options}{hint})")
    elif kind == "scatter":
        rows = _rows(w, shape[0], region.sizes[0], distinct=not reduce)
        w.emit(f"tj.scatter({region.text}, {rows}, {at[1]}, {value}{options})")
    elif kind == "put":
        w.emit(f"tj.put({region.text}, {_element_indices(w, region, shape, not reduce)}, {value}{options})")
    else:
        _atomic(w, region, _element_indices(w, region, shape, distinct=not region.reduce), value, reduce)


def _write_scalar(w, region, value, reduce, kind):
    index = scalars.counter(w)
    if kind == "atomic" or (reduce and w.chance(0.5)):
        _atomic(w, region, index, value, reduce)
    elif reduce:
        w.emit(f"tj.put({region.text}, {index}, {value}, reduce={reduce!r})")
    else:
        w.emit(f"{region.text}[{index}] = {value}")


def _atomic(w, region, indices, value, reduce):
    call = f"tj.atomic({region.text}, {indices}, {reduce or 'exchange'!r}, {value})"
    if not region.bound:
        return w.emit(call)
    write(w, w.define(call, value.shape, region.dtype, region.bound))
