"""Elementwise ops.

Operands have the result's shape and layout, and one dtype. Floats narrower than 32 bits are only moved (`select`,
`cast`, `bitcast`): arithmetic on them is written in float32. Integers wrap.
"""

from collections.abc import Sequence

from tmajit.ir import dtypes as dt
from tmajit.ir.core import Op
from tmajit.ir.ops.declaration import OPS, Declaration, declare
from tmajit.ir.ops.kinds import FACTS, FLAG, INT, NUMBER, TILE, Invalid, Kind, many, need, one_of
from tmajit.ir.types import Tile

COMPARISONS = ("eq", "ne", "lt", "le")
MATH = ("exp", "exp2", "log", "log2", "log1p", "rsqrt", "sin", "cos", "tanh", "erf", "sigmoid")

_FLOATS = (dt.float32, dt.float64)
_NUMBERS = dt.INTEGERS + _FLOATS
_BITS = (dt.bool_, *dt.INTEGERS)


def _elementwise(names: str, meaning: str, arity: int, **attrs: Kind[object]) -> Declaration:
    declaration = declare(names, meaning, [TILE] * arity, [TILE], attrs=attrs, elementwise=True)
    declaration(_lie_alike)
    return declaration


def _lie_alike(op: Op) -> None:
    result = op.result.type
    assert isinstance(result, Tile)
    for operand in op.operands:
        type_ = operand.type
        assert isinstance(type_, Tile)
        need(type_.shape == result.shape, "operands must have the result's shape")
        need(type_.layout is result.layout or type_.layout == result.layout, "operands must have the result's layout")


def _arithmetic(names: str, meaning: str, arity: int, dtypes: Sequence[dt.DType], **attrs: Kind[object]) -> None:
    allowed = frozenset(dtypes)

    @_elementwise(names, meaning, arity, **attrs)
    def _(op: Op) -> None:
        dtype = op.operands[0].dtype
        if dtype not in allowed:
            raise Invalid(f"expected one of {', '.join(item.name for item in dtypes)}, got {dtype}")
        for operand in op.operands[1:]:
            need(operand.dtype is dtype, "operands must have one dtype")
        need(op.result.dtype is (dt.bool_ if op.name in COMPARISONS else dtype), "the result has the wrong dtype")


_arithmetic("add sub", "x + y; x - y", 2, _NUMBERS)
_arithmetic(
    "mul",
    "x * y, which may be fused into a sum unless it must be `rounded`; `short_factors` both fit 32 bits",
    2,
    _NUMBERS,
    rounded=FLAG,
    short_factors=FLAG,
)
_arithmetic("min max", "the lesser or the greater, passing NaN on", 2, _NUMBERS)
_arithmetic("lt le", "x < y; x <= y", 2, _NUMBERS)
_arithmetic("eq ne", "x == y; x != y, which alone is true of NaN", 2, (dt.bool_, *_NUMBERS))
_arithmetic(
    "floordiv mod",
    "rounding down, and 0 for a divisor of 0; `unsigned` promises x >= 0 and y > 0",
    2,
    dt.INTEGERS,
    unsigned=FLAG,
)
_arithmetic("shl shr", "a count of the width or more, or a negative one, shifts everything out", 2, dt.INTEGERS)
_arithmetic("and or xor", "bit by bit", 2, _BITS)
_arithmetic("not", "bit by bit", 1, _BITS)
_arithmetic("neg abs", "-x; |x|", 1, _NUMBERS)
_arithmetic("assume", "x, an integer of which this much is known", 1, dt.INTEGERS, **FACTS)
_arithmetic("div", "x / y, correctly rounded", 2, _FLOATS)
_arithmetic("fma", "x * y + z, rounded once", 3, _FLOATS)
_arithmetic("floor ceil rint sqrt", "correctly rounded", 1, _FLOATS)
_arithmetic("fast_exp2 fast_log2 fast_rcp fast_rsqrt fast_tanh", "PTX's .approx, flushing subnormals", 1, (dt.float32,))


@_elementwise("select", "x where the condition holds, else y", 3)
def _select(op: Op) -> None:
    condition, x, y = op.operands
    need(condition.dtype is dt.bool_, "the condition must be bool")
    need(x.dtype is y.dtype is op.result.dtype, "both arms must have the result's dtype")


_elementwise(
    "cast", "to any dtype, by the language's rules; to bool is x != 0; LLVM cannot undo an `opaque` one", 1, opaque=FLAG
)


@_elementwise("bitcast", "the same bits as another dtype", 1)
def _bitcast(op: Op) -> None:
    need(op.operands[0].dtype.bits == op.result.dtype.bits, "a bitcast keeps the width")


ARITHMETIC = tuple(name for name, declaration in OPS.items() if declaration.elementwise)

_arithmetic(
    "scaled_exp2",
    "(x, scale, slope, shift): exp2((x * scale - shift) * base); slope is scale * base",
    4,
    (dt.float32,),
    base=NUMBER,
)


@declare(
    "scaled",
    "(x, *scales): x times their product, or times one after another where a product of them is not a normal number",
    [TILE, TILE, many(TILE)],
    [TILE],
    elementwise=True,
)
def _scaled(op: Op) -> None:
    _lie_alike(op)
    need(all(value.dtype is dt.float32 for value in (*op.operands, op.result)), "expected float32")


_arithmetic("philox", "(*counter, *key): that word of Philox 4x32-10", 6, (dt.uint32,), word=one_of(0, 1, 2, 3))
_arithmetic(
    "halves", "that op on 16-bit floats, rounded once", 2, (dt.float16, dt.bfloat16), op=one_of("add", "sub", "mul")
)
_elementwise("small_to_halves", "a cast of integers in this range to a 16-bit float", 1, lo=INT, hi=INT, mantissa=INT)
_elementwise("biased_halves", "x - the least of its 4-bit type + 2 ** the bits of the 16-bit result's mantissa", 1)
_elementwise("bit_field", "(x, shift): the bits of x from `shift` on, as a type of 4 or 8 bits", 2)
_arithmetic("halve", "x / 2; `low_precision` refuses an x that is not known to be even", 1, (dt.int64,))
_arithmetic("fmod", "the exact remainder, with the sign of x; `expand_math` rewrites it", 2, _FLOATS)
_arithmetic(" ".join(MATH), "within the manual's bounds; `expand_math` rewrites it into arithmetic", 1, _FLOATS)
