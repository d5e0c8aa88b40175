"""Integer arithmetic on indices and extreme numbers, for the passes that reason about ranges and multiples."""

import tmajit as tj
from fuzz import scalars
from fuzz.writer import spelled, tupled
from tmajit.ir import dtypes

_NUMBERS = (0, 1, 2, 3, 4, 5, 7, 8, 16, 31, 32, 48, 64, 100, 255, 2**15, 2**29, 2**30, 2**31 - 1, 2**31, 2**32, 2**62)
_FORMS = (
    *(
        f"({{}} {operator} {{}})"
        for operator in ("+", "+", "-", "*", "*", "//", "//", "%", "%", "&", "|", "^", "<<", ">>")
    ),
    "tj.minimum({}, {})",
    "tj.maximum({}, {})",
)


def _number(w, dtype):
    least, most = dtype.limits
    fitting = [sign * number for number in _NUMBERS for sign in (1, 1, -1) if least <= sign * number <= most]
    return w.pick(*fitting, least, most) if w.chance(0.5) else w.pick(1, 2, 3, 4, 8, 16)


def _affordable(w, dtype):
    return dtype if dtype.bits <= w.widest_bits else tj.int32


def _atom(w, shape, dtype):
    kind = w.weighted({"line": 4 * bool(shape), "index": 4, "argument": 2})
    if kind == "line":
        axis = w.rng.randrange(len(shape))
        line = f"tj.arange({shape[axis]}).reshape({tupled([-1, *[1] * (len(shape) - 1 - axis)])})"
        return f"{line}.astype({spelled(dtype)})"
    scalar = scalars.some_index(w) if kind == "index" else w.parameter("number", _number(w, tj.int64))
    return f"tj.full((), {scalar}, tj.int64).astype({spelled(dtype)})"


def _expression(w, shape, dtype, depth):
    if not depth:
        return _atom(w, shape, dtype)

    def operand(dtype=dtype):
        return _expression(w, shape, dtype, w.pick(depth - 1, depth - 1, 0))

    def partner():
        return _number(w, dtype) if w.chance(0.6) else operand()

    kind = w.weighted({"binary": 12, "unary": 1, "cast": 2, "where": 2})
    if kind == "unary":
        return w.pick("(-{})", "(~{})", "abs({})").format(operand())
    if kind == "cast":
        return f"{operand(_affordable(w, w.pick(*dtypes.INTEGERS)))}.astype({spelled(dtype)})"
    if kind == "where":
        test = f"{operand()} {w.pick('<', '<=', '==', '!=', '>', '>=')} {partner()}"
        return f"tj.where({test}, {operand()}, {partner()})"
    return w.pick(*_FORMS).format(*[operand(), partner()][:: w.pick(1, 1, 1, -1)])


def arithmetic(w, shape, _dtype):
    dtype = _affordable(w, w.pick(tj.int64, tj.int64, tj.int32, w.pick(*dtypes.INTEGERS)))
    expression = _expression(w, shape, dtype, w.pick(2, 3, 4) if len(shape) < 2 else 2)
    return w.define(f"tj.broadcast_to({expression}, {tupled(shape)})", shape, dtype, 2**64)
