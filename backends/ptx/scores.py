"""Scalings of a dot's result, in one instruction an element, or as written in a warp where that would lose range."""

import math
from functools import reduce

from tmajit.backends.ptx.arithmetic import apply
from tmajit.backends.ptx.code import Reg
from tmajit.backends.ptx.emitter import Emitter, Registers, emits, literal
from tmajit.ir.core import Op
from tmajit.ir.dtypes import float32

_MODEST = 1024.0  # of a shift, in powers of two. Its rounding then moves a result by under 2^-13.
_LEAST_SHARING = 4  # elements to a shift, for the test to pay


@emits("scaled_exp2")
def scaled_exp2(e: Emitter, op: Op) -> Registers:
    """One multiply-add rounds the shift and not the product, so the two no longer cancel exactly where they are equal.

    A warp with a large shift therefore takes the difference as it was written.
    """
    code, (tile, scales, slopes, shifts) = e.code, (e[operand] for operand in op.operands)
    base, distinct = literal(op["base"], float32), list(dict.fromkeys(shifts.values()))

    def on_floats(name: str, *args: Reg) -> Reg:
        return apply(code, name, float32, *args)

    def difference(at: tuple[int, ...]) -> Reg:
        return on_floats("sub", on_floats("rounded_mul", tile[at], scales[at]), shifts[at])

    if len(tile) < _LEAST_SHARING * len(distinct):
        return {at: on_floats("fast_exp2", on_floats("mul", difference(at), base)) for at in tile}
    offsets = [on_floats("rounded_mul", shift, literal(-op["base"], float32)) for shift in distinct]
    largest = reduce(lambda x, y: on_floats("max", x, y), (on_floats("abs", offset) for offset in offsets))
    is_modest = on_floats("lt", largest, literal(_MODEST, float32))
    slope, *rest = code.choose(
        code.in_all_lanes(is_modest),
        lambda: [next(iter(slopes.values())), *offsets, *tile.values()],
        lambda: [base, *[literal(0, float32)] * len(offsets), *map(difference, tile)],
    )
    addends = dict(zip(distinct, rest, strict=False))
    terms = zip(tile, rest[len(offsets) :], strict=True)
    return {at: on_floats("fast_exp2", on_floats("fma", x, slope, addends[shifts[at]])) for at, x in terms}


@emits("scaled_twice")
def scaled_twice(e: Emitter, op: Op) -> Registers:
    code, (tile, firsts, seconds) = e.code, (e[operand] for operand in op.operands)

    def on_floats(name: str, *args: Reg) -> Reg:
        return apply(code, name, float32, *args)

    pairs = list(dict.fromkeys((firsts[at], seconds[at]) for at in tile))
    products = [on_floats("rounded_mul", *pair) for pair in pairs]
    sizes = [on_floats("abs", product) for product in products]
    tests = [on_floats("le", literal(2.0**-126, float32), size) for size in sizes]
    tests += [on_floats("lt", size, literal(math.inf, float32)) for size in sizes]
    chosen = code.choose(
        code.in_all_lanes(code.all(*tests)),
        lambda: [*products, *tile.values()],
        lambda: [*(second for _, second in pairs), *(on_floats("rounded_mul", tile[at], firsts[at]) for at in tile)],
    )
    scales = dict(zip(pairs, chosen, strict=False))
    terms = zip(tile, chosen[len(pairs) :], strict=True)
    return {at: on_floats("mul", x, scales[firsts[at], seconds[at]]) for at, x in terms}
