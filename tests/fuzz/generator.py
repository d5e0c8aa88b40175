"""From a seed to a case: the loop over tiles, what it computes, and two schedules."""

import math

import tmajit as tj
from fuzz import arrays, control, memory, pipelines, scalars, tiles
from fuzz.case import Case
from fuzz.memory import Iteration
from fuzz.writer import Index, Writer, tupled


def is_pipeline(seed):
    """One seed in four, in runs, so that each target gets its share."""
    return seed % 32 >= 24


def generate(seed, crowded=False):
    """A `crowded` case has more tiles than a real GPU has SMs, so that a persistent block takes several there too."""
    w = Writer(seed)
    if is_pipeline(seed):
        w.skews = seed // 32 % 4 == 3
        return _pipeline(w, seed, crowded)
    if w.chance(0.12):
        tiles.tile(w, w.shape(), w.pick(tj.float16, tj.bfloat16, w.dtype()))
    kind = w.weighted({_dense_loop: 16, _ragged_loop: 2, None: 0 if crowded else 2})
    if kind is None:
        w.iteration = Iteration("0", 1)
        _iteration(w)
    else:
        header, w.iteration, indices = kind(w, crowded)
        with w.block(header, fixed=True):
            w.indices += indices
            if w.chance(0.05):
                with w.block(f"if {scalars.condition(w)}:"):
                    w.emit("continue")
            _iteration(w)
    plain, tuned = _schedules(w, len(w.iteration.steps))
    return Case(seed, w.statements, w.parameters, w.buffers, plain, tuned, sms=w.pick(1, 1, 2, 4))


def _pipeline(w, seed, crowded):
    steps, compute = pipelines.choose(w)
    header, w.iteration, indices = w.weighted({_dense_loop: 8, _ragged_loop: 1})(w, crowded, steps)
    with w.block(header, fixed=True):
        w.indices += indices
        if w.chance(0.1):
            control.effect(w)
        value = compute(w, steps)
        for _ in range(w.pick(1, 1, 1, 2)):
            memory.write(w, tiles.combined(w, value) if w.chance(0.3) else value)
    _, tuned = _schedules(w, len(steps))
    tuned = {name: choice for name, choice in tuned.items() if name not in ("consumers", "pingpong") or w.chance(0.6)}
    return Case(seed, w.statements, w.parameters, w.buffers, {}, tuned, sms=w.pick(1, 1, 2))


def _steps(w, rank):
    if rank == 2 and w.chance(0.012):
        return w.pick((128, 128), (192, 32), (256, 16), (64, 176), (128, 64))
    return w.shape(rank)


def _tile_counts(w, rank, crowded):
    counts = [1] * rank
    for _ in range(w.pick(0, 1, 1, 2, 2)):
        counts[w.rng.randrange(rank)] += 1
    if crowded:
        counts[0] *= 280 // math.prod(counts)
    return counts


def _extent(w, count, step):
    if not w.tidy() and w.chance(0.03):
        return 0
    return count * step - (w.pick(0, 0, 8) if w.tidy() else w.rng.randrange(step)) % step


def _dense_loop(w, crowded, steps=None):
    steps = steps or _steps(w, w.weighted({1: 2, 2: 10, 3: 1}))
    counts = _tile_counts(w, len(steps), crowded)
    extents = [_extent(w, count, step) for count, step in zip(counts, steps, strict=True)]
    origins = [Index(w.name("o"), (count - 1) * step) for count, step in zip(counts, steps, strict=True)]
    texts = w.weighted({_from_shape: 6, _from_numbers: 2, _from_memory: 1})(w, extents)
    number = _tile_number(origins, steps, counts)
    iteration = Iteration(number, math.prod(counts), tuple(origins), steps, tuple(extents))
    return f"for {tupled(origins)} in tj.tiles({texts}, {tupled(steps)}):", iteration, origins


def _from_shape(w, extents):
    return w.parameter("like", arrays.placed(w, extents, [0] * len(extents), tj.int8)) + ".shape"


def _from_numbers(w, extents):
    return tupled(w.parameter("extent", extent) if w.chance(0.7) else extent for extent in extents)


def _from_memory(w, extents):
    table = w.parameter("extents", arrays.listed(w, extents))
    return tupled(f"{table}[{axis}]" for axis in range(len(extents)))


def _tile_number(origins, steps, counts):
    terms = zip(origins, steps, range(1, len(counts) + 1), strict=True)
    return " + ".join(f"{origin} // {step} * {math.prod(counts[rest:])}" for origin, step, rest in terms)


def _ragged_loop(w, crowded, steps=None):
    steps = steps or _steps(w, 2)
    lengths = [w.pick(0, 1, steps[0], w.rng.randint(1, 2 * steps[0])) for _ in range(140 if crowded else w.pick(2, 3))]
    offsets = w.parameter("offsets", arrays.listed(w, [sum(lengths[:end]) for end in range(len(lengths) + 1)]))
    columns = w.pick(1, 1, 2)
    extents = sum(lengths), _extent(w, columns, steps[1])
    group, row, column = Index(w.name("g"), 2), Index(w.name("o"), steps[0]), Index(w.name("o"), steps[1])
    counts = [len(lengths), 2, columns]
    number = _tile_number([group, row, column], [1, *steps], counts)
    rows = f"[{offsets}[{group}]:{offsets}[{group} + 1]]"
    header = f"for ({group}, {row}), {column} in tj.tiles((tj.ragged({offsets}), {extents[1]}), {tupled(steps)}):"
    return header, Iteration(number, math.prod(counts), (row, column), steps, extents, rows), [group, row, column]


def _iteration(w):
    for _ in range(w.weighted({0: 7, 1: 2, 2: 0.6})):
        control.effect(w)
    shape = w.iteration.steps if w.iteration.steps and w.chance(0.8) else w.shape()
    if len(shape) == 2 and w.chance(0.3):
        w.budget -= 2
        value = control.accumulated(w, shape)
        value = value if w.chance(0.6) else tiles.combined(w, value)
    else:
        w.budget = max(w.budget, 2)
        value = tiles.tile(w, shape, w.dtype())
    memory.write(w, value)
    if w.chance(0.1):
        control.effect(w)


def _schedules(w, rank):
    clusters = {0: [(1,)], 1: [(2,), (2,), (4,)]}.get(rank, [(2, 1), (2, 1), (1, 2), (2, 2), (4, 1)])
    choices = {
        "stages": (0.5, (1, 2, 2, 3, 4, 5)),
        "consumers": (0.2, (1, 1, 2, 2, 2, 3, 4)),
        "cluster": (0.3, clusters),
        "group": (0.2, (1, 2, 3, 8)),
        "split": (0.3, (2, 2, 3, 4, 7)),
        "pingpong": (0.25 if rank else 0, (True, True, False)),
    }
    tuned = {name: w.pick(*values) for name, (chance, values) in choices.items() if w.chance(chance)}
    if tuned.get("pingpong"):
        tuned.pop("consumers", None)  # it always has two
    if tuned.get("split") in (2, 4) and rank and w.chance(0.6):
        along = tuned.get("cluster", (1,)) if tuned["split"] == 2 else (1,)
        tuned["cluster"] = (tuned["split"], *((1,) * rank + along)[-rank:])
    plain = {"warps": w.pick(1, 2, 2, 3, 4, 5, 8)} if w.chance(0.35) else {}
    if "split" not in tuned and rank and w.chance(0.25):
        tuned["stream_k"] = True
    return plain | ({"group": 2} if w.chance(0.15) else {}), tuned
