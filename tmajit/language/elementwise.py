"""Operators and elementwise functions."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar, overload

from tmajit.ir.dtypes import DType, bool_, float64, int64, uint64
from tmajit.ir.errors import CompileError
from tmajit.ir.ops import COMPARISONS
from tmajit.language.core import padding, widening
from tmajit.language.core.context import builder, is_tracing, unobserved
from tmajit.language.core.operands import (
    as_indices,
    as_operand,
    as_tile,
    cast,
    common_kind,
    common_shape,
    convert,
    kind_of,
)
from tmajit.language.core.promotion import BOOL, WEAK_INT, Intent, Kind, as_float_kind, as_numeric_kind, computed_in
from tmajit.language.core.tile import TILE_RULES, Index, Operand, Tile, TileLike, describe

_Constant = TypeVar("_Constant", int, float)
_Integer = TypeVar("_Integer", Tile, int)
_BITWISE = {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1}


def _apply(name: str, kind: Kind, *operands: Operand) -> Tile:
    shape = common_shape(operands)
    result = Tile(builder().apply(name, *(convert(operand, computed_in(kind.dtype), shape) for operand in operands)))
    return result if name in COMPARISONS else _as_kind(result, kind)


def _computed(name: str, compute: Callable[..., Tile], *operands: Operand) -> Tile:
    """The result of an op, with what accompanies it."""
    result = compute(*widening.narrow_operands(operands))
    if any(result is operand for operand in operands):
        return result
    return Tile(
        result.value,
        result.weak,
        wide=widening.wide_result(name, result, operands, compute),
        intent=widening.intent_of_result(name, result, operands),
        padding=padding.of_elementwise(result.shape, operands),
    )


def truth(x: object) -> Tile | bool:
    """`x` as a condition."""
    if not isinstance(x, Tile):
        return bool(x)
    x.check_is_condition()
    return x if x.dtype is bool_ else x.astype(bool_)


@unobserved
def astype(x: Tile, dtype: DType) -> Tile:
    wide = widening.wide_after_cast(x, dtype)
    return Tile(cast(x, dtype), wide=wide, intent=x.intent if wide else Intent.BITS, padding=x.padding)


@unobserved
def operate(name: str, first: object, second: object) -> Tile:
    """A binary operator, by the name of its IR op."""
    x, y = as_operand(first), as_operand(second)
    if name not in COMPARISONS:
        return _computed(name, partial(_binary, name), x, y)
    left, right = widening.as_compared(x, y)
    result = _apply(name, _compared_in(name, left, right), left, right)
    return Tile(result.value, padding=padding.of_elementwise(result.shape, [x, y]))


def _binary(name: str, x: Operand, y: Operand) -> Tile:
    kind = common_kind([x, y])
    if name in _BITWISE and kind.dtype.is_float:
        raise CompileError(
            f"`{_BITWISE[name]}` takes integers or bools, got {describe(x)} and {describe(y)}",
            fix="put comparisons in parentheses, or reach a float's bits with .view",
        )
    if kind == BOOL and name in ("and", "or", "xor", "min", "max"):
        return _apply({"min": "and", "max": "or"}.get(name, name), kind, x, y)
    kind = as_float_kind(kind) if name == "div" else as_numeric_kind(kind)
    if name == "pow":
        return _power(kind, x, y)
    if name in ("floordiv", "mod") and kind.dtype.is_float:
        quotient, remainder = _float_divmod(kind, x, y)
        return _as_kind(quotient if name == "floordiv" else remainder, kind)
    if kind == WEAK_INT and name in _NEUTRAL:
        # Adding an offset of 0 must give the same value, since the passes recognise a whole tensor by identity.
        if isinstance(x, Tile) and x.weak and type(y) is int and y == _NEUTRAL[name]:
            return x
        if isinstance(y, Tile) and y.weak and type(x) is int and x == _NEUTRAL[name] and name in ("add", "mul"):
            return y
    return _apply(name, kind, x, y)


def _compared_in(name: str, x: Operand, y: Operand) -> Kind:
    kind = common_kind([x, y])
    if kind == BOOL:
        return kind if name in ("eq", "ne") else WEAK_INT
    kind = as_numeric_kind(kind)
    # Wrapping a size or an `arange` into a narrow type would make `labels == arange(512)` true twice.
    unbounded = any(kind_of(item).weak and (isinstance(item, Tile) or not is_tracing()) for item in (x, y))
    return WEAK_INT if unbounded and kind.dtype.is_integer and kind.dtype is not uint64 else kind


def _as_kind(x: Tile, kind: Kind) -> Tile:
    return Tile(convert(x, kind.dtype, keep_infinity=True), kind.weak)


def _in_float64(x: Operand, kind: Kind) -> Tile:
    return Tile(convert(x, computed_in(kind.dtype))).astype(float64)


def _float_divmod(kind: Kind, dividend: Operand, divisor: Operand) -> tuple[Tile, Tile]:
    x, y = _in_float64(dividend, kind), _in_float64(divisor, kind)
    left = _apply("fmod", Kind(computed_in(kind.dtype)), dividend, divisor).astype(float64)
    signs_differ = (left != 0) & ((left < 0) != (y < 0))
    remainder = where(left == 0, where(y < 0, -0.0, 0.0), where(signs_differ, left + y, left))
    estimate = (x - left) / y - signs_differ  # an integer, but for rounding
    below = floor(estimate)
    quotient = where(estimate - below > 0.5, below + 1, below)
    return where(y == 0, x / y, where(quotient == 0, x / y * 0, quotient)), remainder


def _power(kind: Kind, base: Operand, exponent: Operand) -> Tile:
    x = Tile(convert(base, computed_in(kind.dtype)))
    if isinstance(exponent, Tile):
        general = _float_power if kind.dtype.is_float else _integer_power
        return _as_kind(general(kind, x, exponent), kind)
    if not kind.dtype.is_float:
        if exponent < 0:
            raise CompileError(f"an integer cannot be raised to {exponent}", fix="cast the base to a float")
        return _as_kind(_repeated_product(x, int(exponent)), kind)
    if exponent in range(-4, 9):
        product = _repeated_product(x, builtins.abs(int(exponent)))
        return _as_kind(1 / product if exponent < 0 else product, kind)
    return _as_kind(sqrt(x) if exponent == 0.5 else _float_power(kind, x, exponent), kind)


def _repeated_product(x: Tile, count: int) -> Tile:
    if count < 2:
        return x if count else Tile(convert(1, x.dtype, x.shape))
    half = _repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


def _integer_power(kind: Kind, x: Tile, exponent: Tile) -> Tile:
    count = _as_kind(exponent, Kind(kind.dtype))
    result = where((count & 1) != 0, x, 1)
    square = x
    for bit in range(1, kind.dtype.bits):
        square = square * square
        result = where(((count >> bit) & 1) != 0, result * square, result)
    return where((count < 0) & (abs(x) != 1), 0, result)


def _float_power(kind: Kind, base: Tile, exponent: Operand) -> Tile:
    """In float32 the logarithm's error would grow with the size of the result."""
    x, y = _in_float64(base, kind), _in_float64(exponent, kind)
    magnitude = where((y == 0) | (x == 1) | ((x == -1) & (abs(y) == math.inf)), 1, exp2(y * log2(abs(x))))
    whole = floor(y) == y
    odd = whole & (floor(y / 2) != y / 2)
    signed_result = where(odd & (x.view(int64) < 0), -magnitude, magnitude)
    return where((x < 0) & (x > -math.inf) & ~whole, math.nan, signed_result)


def signed(name: str, x: Tile) -> Tile:
    """`neg` or `abs`."""
    if name == "abs" and x.dtype.kind in ("bool", "uint"):
        return x
    return _computed(name, lambda x: _apply(name, as_numeric_kind(x.kind), x), x)


def invert(x: Tile) -> Tile:
    if x.dtype.is_float:
        raise CompileError(f"`~` takes integers or bools, got {describe(x)}", fix="reach a float's bits with .view")
    return _computed("not", partial(_apply, "not", x.kind if x.dtype is bool_ else as_numeric_kind(x.kind)), x)


@unobserved
def where(condition: TileLike, x: TileLike, y: TileLike) -> Tile:
    """`x` where the condition is true or non-zero, and `y` elsewhere."""
    mask, arms = as_tile(condition), [as_operand(x), as_operand(y)]
    shape = common_shape([mask, *arms])
    holds = convert(mask, bool_, shape)

    def choose(*arms: Operand) -> Tile:
        kind = common_kind(arms)
        return Tile(builder().select(holds, *(convert(arm, kind.dtype, shape) for arm in arms)), kind.weak)

    chosen = _computed("select", choose, *arms)
    state = padding.of_choice(shape, mask, *arms)
    return Tile(chosen.value, chosen.weak, wide=chosen.wide, intent=chosen.intent, padding=state)


@unobserved
def _extreme(name: str, first: object, second: object) -> Operand:
    x, y = as_operand(first), as_operand(second)
    if isinstance(x, Tile) or isinstance(y, Tile):
        return operate(name, x, y)
    if x != x or y != y:
        return math.nan
    in_order = sorted([x, y], key=lambda number: (number, number == 0 and math.copysign(1, number)))
    result = in_order[name == "max"]
    return float(result) if isinstance(x, float) or isinstance(y, float) else result


@overload
def maximum(x: Tile, y: TileLike) -> Tile: ...
@overload
def maximum(x: TileLike, y: Tile) -> Tile: ...
@overload
def maximum(x: _Constant, y: _Constant) -> _Constant: ...
def maximum(x: TileLike, y: TileLike) -> Operand:
    """The greater of each pair, or NaN if either is. Constants give a constant."""
    return _extreme("max", x, y)


@overload
def minimum(x: Tile, y: TileLike) -> Tile: ...
@overload
def minimum(x: TileLike, y: Tile) -> Tile: ...
@overload
def minimum(x: _Constant, y: _Constant) -> _Constant: ...
def minimum(x: TileLike, y: TileLike) -> Operand:
    """The lesser of each pair, or NaN if either is. Constants give a constant."""
    return _extreme("min", x, y)


@overload
def clip(x: Tile, lo: TileLike | None = None, hi: TileLike | None = None) -> Tile: ...
@overload
def clip(x: TileLike, lo: Tile, hi: TileLike | None = None) -> Tile: ...
@overload
def clip(x: TileLike, lo: TileLike | None, hi: Tile) -> Tile: ...
@overload
def clip(x: TileLike, *, hi: Tile) -> Tile: ...
@overload
def clip(x: _Constant, lo: _Constant | None = None, hi: _Constant | None = None) -> _Constant: ...
def clip(x: TileLike, lo: TileLike | None = None, hi: TileLike | None = None) -> Operand:
    """`minimum(maximum(x, lo), hi)`; a bound may be None."""
    raised = as_operand(x) if lo is None else _extreme("max", x, lo)
    return raised if hi is None else _extreme("min", raised, hi)


@overload
def abs(x: Tile) -> Tile: ...
@overload
def abs(x: _Constant) -> _Constant: ...
def abs(x: TileLike) -> Operand:
    """The absolute value."""
    return as_operand(x).__abs__()


def isnan(x: TileLike) -> Tile:
    """True where `x` is NaN."""
    return operate("ne", x, x)


def fma(x: TileLike, y: TileLike, z: TileLike) -> Tile:
    """`x * y + z`, rounded once."""
    return _math("fma", x, y, z)


def _rounding(name: str, x: object) -> Tile:
    tile = as_tile(x)
    return _math(name, tile) if tile.dtype.is_float else tile


def floor(x: TileLike) -> Tile:
    """Rounds down, keeping the dtype."""
    return _rounding("floor", x)


def ceil(x: TileLike) -> Tile:
    """Rounds up, keeping the dtype."""
    return _rounding("ceil", x)


def rint(x: TileLike) -> Tile:
    """Rounds to the nearest integer, ties to even, keeping the dtype."""
    return _rounding("rint", x)


@unobserved
def _math(name: str, *arguments: object) -> Tile:
    def compute(*operands: Operand) -> Tile:
        kind = as_float_kind(common_kind(operands))
        return _apply("tanh" if name == "fast_tanh" and kind.dtype is float64 else name, kind, *operands)

    return _computed(name, compute, *map(as_operand, arguments))


def exp(x: TileLike) -> Tile:
    """e to the power of `x`."""
    return _math("exp", x)


def exp2(x: TileLike) -> Tile:
    """2 to the power of `x`."""
    return _math("exp2", x)


def log(x: TileLike) -> Tile:
    """The natural logarithm."""
    return _math("log", x)


def log2(x: TileLike) -> Tile:
    """The logarithm to base 2."""
    return _math("log2", x)


def log1p(x: TileLike) -> Tile:
    """`log(1 + x)`, accurate near 0."""
    return _math("log1p", x)


def sqrt(x: TileLike) -> Tile:
    """The square root, correctly rounded."""
    return _math("sqrt", x)


def rsqrt(x: TileLike) -> Tile:
    """`1 / sqrt(x)`."""
    return _math("rsqrt", x)


def sin(x: TileLike) -> Tile:
    """The sine of an angle in radians."""
    return _math("sin", x)


def cos(x: TileLike) -> Tile:
    """The cosine of an angle in radians."""
    return _math("cos", x)


def tanh(x: TileLike, *, approximate: bool = False) -> Tile:
    """The hyperbolic tangent. If `approximate`, it takes one instruction, and is right to 11 bits."""
    return _math("fast_tanh" if approximate else "tanh", x)


def erf(x: TileLike) -> Tile:
    """The error function."""
    return _math("erf", x)


def sigmoid(x: TileLike) -> Tile:
    """`1 / (1 + exp(-x))`."""
    return _math("sigmoid", x)


@overload
def cdiv(x: int, y: int) -> int: ...
@overload
def cdiv(x: Tile, y: Index) -> Tile: ...
@overload
def cdiv(x: Index, y: Tile) -> Tile: ...
@unobserved
def cdiv(x: Index, y: Index) -> Index:
    """`x / y` rounded up, for integers. On constants it gives a constant, outside a kernel too."""
    dividend, divisor = as_operand(x), as_operand(y)
    kind = common_kind([dividend, divisor])
    if not kind.dtype.is_integer:
        raise CompileError(f"cdiv takes integers, got {describe(x)} and {describe(y)}", fix="use tj.ceil(x / y)")
    if isinstance(dividend, Tile) and kind.weak and not isinstance(divisor, Tile) and divisor > 0:
        is_near_end = dividend > int64.limits[1] - divisor  # decided while compiling, wherever the range is known
        return where(is_near_end, (dividend - 1) // divisor + 1, (dividend + (divisor - 1)) // divisor)
    if isinstance(dividend, Tile) or isinstance(divisor, Tile):
        return _computed("floordiv", _rounded_up, dividend, divisor)
    return _rounded_up(int(dividend), int(divisor))


def _rounded_up(dividend: _Integer, divisor: _Integer) -> _Integer:
    return dividend // divisor + (dividend % divisor != 0)  # this form cannot overflow a narrow type


@overload
def next_power_of_2(x: int) -> int: ...
@overload
def next_power_of_2(x: Tile) -> Tile: ...
def next_power_of_2(x: Index) -> Index:
    """The least power of two that is at least `x`. On a constant it gives a constant, outside a kernel too."""
    if not isinstance(x, Tile):
        return 1 << max(int(as_indices(x, "next_power_of_2's argument")) - 1, 0).bit_length()
    below = maximum(as_tile(as_indices(x, "next_power_of_2's argument")), 1) - 1
    for distance in (1, 2, 4, 8, 16, 32):
        below = below | (below >> distance)
    return _as_kind(below + 1, x.kind)


TILE_RULES.operate = operate
TILE_RULES.signed = signed
TILE_RULES.invert = invert
TILE_RULES.astype = astype
