"""Scalings of a dot's result, in one instruction an element, or as written in a warp where that would lose range."""

import math
from functools import reduce
from itertools import accumulate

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

    if len(tile) < _LEAST_SHARING * len(distinct) and not e.kernel.attrs.get("promises_bits"):
        return {at: on_floats("fast_exp2", on_floats("mul", difference(at), base)) for at in tile}
    offsets = {shift: on_floats("rounded_mul", shift, literal(-op["base"], float32)) for shift in distinct}

    def are_modest(*some: Reg) -> Reg:
        largest = reduce(lambda x, y: on_floats("max", x, y), (on_floats("abs", offset) for offset in some))
        return on_floats("lt", largest, literal(_MODEST, float32))

    def exponent(at: tuple[int, ...]) -> Reg:
        offset = offsets[shifts[at]]
        fused, written = on_floats("fma", tile[at], slopes[at], offset), on_floats("rounded_mul", difference(at), base)
        return code.select(are_modest(offset), fused, written)

    def as_written() -> list[Reg]:
        """Where bits are promised, the warp's other rows still take their multiply-add."""
        zeros = [literal(0, float32)] * len(offsets)
        if e.kernel.attrs.get("promises_bits"):
            return [literal(1, float32), *zeros, *map(exponent, tile)]
        return [base, *zeros, *map(difference, tile)]

    slope, *rest = code.choose(
        code.in_all_lanes(are_modest(*offsets.values())),
        lambda: [next(iter(slopes.values())), *offsets.values(), *tile.values()],
        as_written,
    )
    addends = dict(zip(distinct, rest, strict=False))
    terms = zip(tile, rest[len(offsets) :], strict=True)
    return {at: on_floats("fast_exp2", on_floats("fma", x, slope, addends[shifts[at]])) for at, x in terms}


@emits("scaled")
def scaled(e: Emitter, op: Op) -> Registers:
    code, (tile, *scales) = e.code, (e[operand] for operand in op.operands)

    def times(x: Reg, y: Reg) -> Reg:
        return apply(code, "rounded_mul", float32, x, y)

    def are_normal(partials: list[list[Reg]]) -> Reg:
        """Takes running products, of which one that has overflowed stays so, or becomes NaN."""
        sizes = [[apply(code, "abs", float32, product) for product in partial] for partial in partials]
        tests = [apply(code, "le", float32, literal(2.0**-126, float32), size) for each in sizes for size in each]
        tests += [apply(code, "lt", float32, each[-1], literal(math.inf, float32)) for each in sizes]
        return code.all(*tests)

    factors = {at: tuple(scale[at] for scale in scales) for at in tile}
    products = {each: list(accumulate(each, times))[1:] for each in dict.fromkeys(factors.values())}

    def steps_of(each: tuple[Reg, ...]) -> list[Reg]:
        """A warp takes the slow way if any row must. Where bits are promised, the others still take their product."""
        if not e.kernel.attrs.get("promises_bits"):
            return list(each)
        is_normal, joined = are_normal([products[each]]), [literal(1, float32)] * (len(each) - 1) + products[each][-1:]
        return [code.select(is_normal, x, y) for x, y in zip(joined, each, strict=True)]

    def one_after_another() -> list[Reg]:
        steps = {each: steps_of(each) for each in products}
        all_but_last = [reduce(times, steps[factors[at]][:-1], tile[at]) for at in tile]
        return [*(each[-1] for each in steps.values()), *all_but_last]

    chosen = code.choose(
        code.in_all_lanes(are_normal(list(products.values()))),
        lambda: [*(partial[-1] for partial in products.values()), *tile.values()],
        one_after_another,
    )
    lasts = dict(zip(products, chosen, strict=False))
    terms = zip(tile, chosen[len(products) :], strict=True)
    return {at: apply(code, "mul", float32, x, lasts[factors[at]]) for at, x in terms}
