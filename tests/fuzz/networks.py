"""Loops of one to five dots that depend on each other in any way: what the scheduler has never been tuned on."""

import tmajit as tj
from fuzz import memory, scalars, tiles
from fuzz.writer import EXACT, SMALL, Var, tupled

_ROWS = 16, 32, 64, 64, 64, 128, 128
_EXTENTS = 16, 32, 32, 64, 64, 128


def shape_for(w):
    return w.pick((64, 512), (16, 512), (64, 320)) if w.chance(0.05) else (w.pick(*_ROWS), w.pick(*_EXTENTS))


class Network:
    """`states` are the accumulators that the loop carries, of which the first is the result."""

    def __init__(self, w, shape):
        self.w, self.dtype = w, w.pick(tj.float16, tj.bfloat16)
        self.extents = [min(extent, 128) for extent in shape] + [w.pick(*_EXTENTS[:-1])]
        self.count = w.pick(1, 2, 2, 3, 3, 4, 5)
        self.operands = [self.loaded(self.shape()) for _ in range(w.pick(0, 1, 1, 2))]
        self.states = [self.state(shape)] + [self.state(self.shape()) for _ in range(w.pick(0, 0, 1, 2))]

    def shape(self):
        return self.w.pick(*self.extents), self.w.pick(*self.extents)

    def state(self, shape):
        w = self.w
        var = Var(w.name("acc"), shape, tj.float32, EXACT // 16)
        first = w.cast(w.within(memory.load(w, shape, tj.float32), SMALL), tj.float32) if w.chance(0.2) else None
        w.emit(f"{var} = {first or f'tj.zeros({tupled(shape)})'}")
        return var

    def narrowed(self, var):
        return self.w.cast(self.w.within(var, SMALL), self.dtype)

    def loaded(self, shape):
        return self.narrowed(memory.load(self.w, shape, tj.int8 if self.w.chance(0.1) else self.dtype))

    def operand(self, shape, known):
        """A tile that is at hand, the latest for choice, or else a new one in some disguise."""
        w = self.w
        fitting = [(var, "") for var in known if var.shape == shape]
        fitting += [(var, ".T") for var in known if var.shape == shape[::-1] and w.chance(0.6)]
        if fitting and w.chance(0.85):
            var, suffix = w.pick(*fitting, *fitting[-1:] * 2)
            return f"{self.narrowed(var)}{suffix}"
        axis, kind = w.pick(0, 1), w.weighted({"plain": 5, "transposed": 3, "slice": 1, "halves": 1})
        doubled = tuple(extent * (1 + (each == axis)) for each, extent in enumerate(shape))
        if kind == "halves":
            half = tuple(extent // (1 + (each == axis)) for each, extent in enumerate(shape))
            known.append(self.loaded(half))
            return f"tj.concatenate([{known[-1]}, {self.loaded(half)}], {axis})"
        known.append(self.loaded({"plain": shape, "transposed": shape[::-1], "slice": doubled}[kind]))
        if kind == "slice":
            start = w.pick(0, 8, shape[axis])
            return f"{known[-1]}[{':, ' * axis}{start}:{start + shape[axis]}]"
        return f"{known[-1]}{'.T' * (kind == 'transposed')}"

    def step(self):
        w, known = self.w, [*self.operands, *(state for state in self.states if self.w.chance(0.5))]
        pending = w.rng.sample(self.states, len(self.states))
        for left in range(max(self.count, len(pending)), 0, -1):
            state = pending.pop() if pending and (left <= len(pending) or w.chance(0.2)) else None
            rows, columns = state.shape if state else self.shape()
            unused = [var for var in known[-2:] if var.dtype is tj.float32 and {rows, columns} & set(var.shape)]
            depth = w.pick(*w.pick(*unused).shape) if unused else w.pick(*self.extents)
            depth = min(depth, 128)
            a, b = self.operand((rows, depth), known), self.operand((depth, columns), known)
            if state:
                self.accumulate(state, a, b)
            else:
                known.append(self.edited(w.define(f"{a} @ {b}", (rows, columns), tj.float32, depth * SMALL**2)))
                if w.chance(0.2):
                    memory.write(w, known[-1])

    def accumulate(self, state, a, b):
        w, kept = self.w, state
        if w.chance(0.3):
            signs = w.within(memory.load(w, state.shape[:1], tj.float32), SMALL)
            kept = f"{state} * tj.where({signs} > 0, 1.0, -1.0)[:, None]"
        w.emit(w.pick(f"{state} = tj.dot({a}, {b}, {kept})", *(f"{state} = {kept} {sign} {a} @ {b}" for sign in "+-")))

    def edited(self, var):
        w, (rows, columns) = self.w, var.shape
        kind = w.weighted({"as it is": 3, "masked": 2, "centred": 2, "combined": 1})
        if kind == "masked":
            first = f"{scalars.some_index(w)} + tj.arange({rows})[:, None]"
            second = w.pick(f"{scalars.some_index(w)} + tj.arange({columns})", scalars.some_index(w), rows + 3)
            mask = f"{first} {w.pick('<', '<=', '>', '>=')} {second}"
            return w.define(f"tj.where({mask}, {var}, {w.pick(0, -3)})", var.shape, var.dtype, var.bound, [var])
        if kind == "centred":
            peak = f"{var}.max({w.pick(1, 1, 0)}, keepdims=True)"
            return w.define(f"{var} - {peak}", var.shape, var.dtype, 2 * var.bound, [var])
        return w.cast(tiles.combined(w, var), tj.float32) if kind == "combined" else var
