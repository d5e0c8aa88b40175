"""Floating-point arithmetic and comparison.

Instructions that the ISA defines exactly are exact here, in every rounding mode. The approximate ones return the
correctly rounded result, which is within their error bound but not always the hardware's bits.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import reduce

import numpy as np

from ..decode import Form, decodes
from ..formats import (
    BITS,
    FLOATS,
    INTEGERS,
    ROUNDINGS,
    STORAGE,
    float_extreme,
    round_fraction,
    sum_rounded_to_odd,
)
from ..lanes import WARP_SIZE, Lanes, holds_everywhere
from ..machine import Run, Warp
from ..syntax import Group

Function = Callable[..., np.ndarray]
FLOAT_TYPES = ("f32", "f64", "f16", "bf16", "f16x2", "bf16x2", "f32x2")
F32 = FLOATS["f32"]
_BELOW_HALFWAY = np.full(WARP_SIZE, (1 << 28) - 1)  # the bits of a float64 below half of a float32's last place

# For each operation: its operand count and its value, for numpy arrays and exact fractions alike.
_OPERATIONS: dict[str, tuple[int, Callable]] = {
    "add": (2, lambda a, b: a + b),
    "sub": (2, lambda a, b: a - b),
    "mul": (2, lambda a, b: a * b),
    "div": (2, lambda a, b: a / b),
    "fma": (3, lambda a, b, c: a * b + c),
    "rcp": (1, lambda a: 1 / a),
    "sqrt": (1, np.sqrt),
    "rsqrt": (1, lambda a: 1 / np.sqrt(a)),
    "ex2": (1, np.exp2),
    "lg2": (1, np.log2),
    "sin": (1, np.sin),
    "cos": (1, np.cos),
    "tanh": (1, np.tanh),
}
_ALWAYS_APPROXIMATE = ("rsqrt", "ex2", "lg2", "sin", "cos", "tanh")


def _canonical_f32(values: np.ndarray) -> np.ndarray:
    if not math.isnan(values.dot(values)):  # the cheapest way to ask whether any is NaN
        return values
    return F32.with_canonical_nans(values.view(np.uint32), np.isnan(values))


def _flushed_f32(values: np.ndarray) -> np.ndarray:
    return values * (np.abs(values) >= np.float32(2.0**F32.min_exponent))


def _fma_f32(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    product, addend = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)
    total = product + addend
    result = total.astype(np.float32)
    # Rounding twice errs only if the first rounding lands halfway between two float32, where the low bits are zero.
    if not holds_everywhere(np.logical_or(total.view(np.int64) & _BELOW_HALFWAY, result == total)):
        result = sum_rounded_to_odd(product, addend).astype(np.float32)
    return _canonical_f32(result)


def _for_narrow_formats(name: str, rounding: str) -> Function:
    """The operation on float64, precise enough that rounding its result to a narrower format is exact."""
    if name == "add":
        return lambda a, b: sum_rounded_to_odd(a, b, rounding)
    if name == "sub":
        return lambda a, b: sum_rounded_to_odd(a, -b, rounding)
    if name == "fma":
        return lambda a, b, c: sum_rounded_to_odd(a * b, c, rounding)
    return _OPERATIONS[name][1]


def _exact_square_root(value: Fraction) -> Fraction:
    """A fraction that rounds to float64 as the root does."""
    scale = 1 << 1200
    square = value * scale * scale
    root = math.isqrt(int(square))
    return Fraction(2 * root + (root * root != square), 2 * scale)


def _for_float64(name: str, rounding: str) -> Function:
    operation = _OPERATIONS[name][1]
    if rounding == "rn" and name != "fma":
        return operation

    def exactly(*operands: np.ndarray) -> np.ndarray:
        results = operation(*operands)
        if name == "fma":  # a product that overflows by itself must not meet an infinite addend
            finite_product = np.isfinite(operands[0]) & np.isfinite(operands[1])
            results = np.where(finite_product & np.isinf(operands[2]), operands[2], results)
        for lane, values in enumerate(zip(*[operand.tolist() for operand in operands], strict=True)):
            undefined = (name in ("div", "rcp") and not values[-1]) or (name == "sqrt" and values[0] < 0)
            if undefined or not all(map(math.isfinite, values)):
                continue
            exact = (_exact_square_root if name == "sqrt" else operation)(*map(Fraction, values))
            if exact:
                results[lane] = round_fraction(exact, rounding)
            elif rounding == "rm" and name in ("add", "sub", "fma"):
                negated = (-values[0], values[1], -values[2]) if name == "fma" else (-values[0], -values[1])
                results[lane] = -operation(*negated)
        return results

    return exactly


def _through_float64(form: Form, function: Function, type_name: str, arity: int, rounding: str, flush: bool) -> Run:
    number, stored = FLOATS[type_name.removesuffix("x2")], STORAGE[type_name]
    saturates, rectifies = form.flag("sat"), form.flag("relu")
    flush = flush and type_name != "f64"

    def compute(*operands: np.ndarray) -> np.ndarray:
        values = [number.decode(operand) for operand in operands]
        result = function(*map(number.flush, values)) if flush else function(*values)
        if saturates:
            result = np.where(result > 0, np.minimum(result, 1), 0.0)
        if rectifies:
            result = np.where(result <= 0, 0.0, result)
        bits = number.encode(result, rounding)
        if flush:
            bits = number.encode(number.flush(number.decode(bits)))
        return bits.view(stored)

    return form.elementwise(compute, *[type_name] * (1 + arity))


def _mixed_precision(form: Form, name: str, narrow: str, rounding: str) -> Run:
    """All operands but the last have 16 bits (PTX ISA, "Mixed Precision Floating Point Instructions")."""
    form.needs_target(f"`{name}` in mixed precision", "sm_10", "sm_11", "sm_12")
    function, saturates = _for_narrow_formats(name, rounding), form.flag("sat")

    def compute(*operands: np.ndarray) -> np.ndarray:
        result = function(*map(FLOATS[narrow].decode, operands[:-1]), F32.decode(operands[-1]))
        if saturates:
            result = np.where(result > 0, np.minimum(result, 1), 0.0)
        return F32.encode(result, rounding).view(np.float32)

    return form.elementwise(compute, "f32", *[narrow] * (_OPERATIONS[name][0] - 1), "f32")


@decodes("fma", "rcp", "sqrt", *_ALWAYS_APPROXIMATE)
def decode_float_arithmetic(form: Form) -> Run:
    name = "fma" if form.name == "mad" else form.name
    type_name, flush = form.need(*FLOAT_TYPES), form.flag("ftz")
    if name in ("abs", "neg"):
        return _change_sign(form, type_name, flush)
    if name in ("min", "max"):
        return _extreme(form, type_name, flush)
    if name in _ALWAYS_APPROXIMATE:
        mode: str | None = form.need("approx")
    else:
        mode = form.take(*ROUNDINGS, *(("approx", "full") if name in ("div", "rcp", "sqrt") else ()))
    rounding = mode if mode in ROUNDINGS else "rn"
    arity, operation = _OPERATIONS[name]
    if type_name == "f32" and name in ("add", "sub", "fma") and not flush and (narrow := form.take("f16", "bf16")):
        return _mixed_precision(form, name, narrow, rounding)
    if type_name == "f64":
        return _through_float64(form, _for_float64(name, rounding), type_name, arity, rounding, flush)
    if name == "div" and mode == "approx":  # a times the reciprocal of b, which flushes to zero
        return _through_float64(form, lambda a, b: a * F32.flush(1 / b), type_name, arity, rounding, flush)
    if type_name != "f32" or rounding != "rn" or form.modifiers or (flush and name == "fma"):
        return _through_float64(form, _for_narrow_formats(name, rounding), type_name, arity, rounding, flush)
    if name == "fma":
        return form.elementwise(_fma_f32, *["f32"] * 4)

    def widened(a: np.ndarray) -> np.ndarray:
        return operation(a.astype(np.float64)).astype(np.float32)

    native = widened if name in _ALWAYS_APPROXIMATE else operation
    types = ["f32"] * (1 + arity)
    if flush:
        return form.elementwise(lambda *args: _canonical_f32(_flushed_f32(native(*map(_flushed_f32, args)))), *types)
    return form.elementwise(lambda *args: _canonical_f32(native(*args)), *types)


def _change_sign(form: Form, type_name: str, flush: bool) -> Run:
    if flush:
        return _through_float64(form, np.abs if form.name == "abs" else np.negative, type_name, 1, "rn", flush)
    number, stored = FLOATS[type_name.removesuffix("x2")], STORAGE[type_name]
    sign = number.bits.type(1 << 8 * number.bits.itemsize - 1)
    if form.name == "abs":
        return form.elementwise(lambda a: (a.view(number.bits) & ~sign).view(stored), type_name, type_name)
    return form.elementwise(lambda a: (a.view(number.bits) ^ sign).view(stored), type_name, type_name)


def _extreme(form: Form, type_name: str, flush: bool) -> Run:
    keep_nan, xor_sign, magnitude = form.flag("NaN"), form.flag("xorsign"), form.flag("abs")
    arity = len(form.operands(3, 4)) - 1

    def extreme(*operands: np.ndarray) -> np.ndarray:
        values = map(np.abs, operands) if magnitude else operands
        result = reduce(lambda a, b: float_extreme(a, b, form.name == "max", keep_nan), values)
        return np.where(np.signbit(operands[0]) != np.signbit(operands[1]), -result, result) if xor_sign else result

    if type_name == "f32" and not flush:
        return form.elementwise(lambda *operands: _canonical_f32(extreme(*operands)), *["f32"] * (1 + arity))
    return _through_float64(form, extreme, type_name, arity, "rn", flush)


@decodes("copysign")
def _copy_sign(form: Form) -> Run:
    return form.elementwise(lambda sign, magnitude: np.copysign(magnitude, sign), *[form.need("f32", "f64")] * 3)


@decodes("testp")
def _classify(form: Form) -> Run:
    type_name = form.need("f32", "f64")
    smallest_normal = 2.0 ** FLOATS[type_name].min_exponent

    def subnormal(a: np.ndarray) -> np.ndarray:
        return (a != 0) & (np.abs(a) < smallest_normal)

    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda a: ~np.isnan(a),
        "notanumber": np.isnan,
        "normal": lambda a: np.isfinite(a) & ~subnormal(a),  # the ISA counts zeros as normal
        "subnormal": subnormal,
    }
    return form.elementwise(tests[form.need(*tests)], "pred", type_name)


_ORDERED: dict[str, Function] = {
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_INTEGER_TESTS: dict[str, Function] = {
    **_ORDERED,
    "ne": np.not_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
_FLOAT_TESTS: dict[str, Function] = {
    **_ORDERED,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_COMBINERS: dict[str, np.ufunc] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


def _comparison(form: Form, type_name: str) -> Function:
    """Compares two operands; a packed type gives two results for each lane."""
    number = FLOATS.get(type_name.removesuffix("x2"))
    if number is None:
        return _INTEGER_TESTS[form.need(*_INTEGER_TESTS)]
    test = _FLOAT_TESTS[form.need(*_FLOAT_TESTS)]
    if form.flag("ftz"):
        return lambda a, b: test(number.flush(number.decode(a)), number.flush(number.decode(b)))
    return test if type_name in ("f32", "f64") else lambda a, b: test(number.decode(a), number.decode(b))


@decodes("setp")
def _set_predicate(form: Form) -> Run:
    type_name = form.need(*BITS, *INTEGERS, *FLOAT_TYPES)
    compare, combiner = _comparison(form, type_name), form.take(*_COMBINERS)
    destination, *operands = form.operands(4 if combiner else 3)
    is_packed = type_name.endswith("x2")
    if not combiner and not is_packed and not isinstance(destination, Group):
        return form.elementwise(compare, "pred", type_name, type_name)
    targets = form.items(destination, 2 if is_packed or isinstance(destination, Group) else 1)
    writers = [form.writer(target, "pred") for target in targets]
    a, b = (form.reader(operand, type_name) for operand in operands[:2])
    other = form.reader(operands[2], "pred") if combiner else None

    def run(warp: Warp, lanes: Lanes) -> None:
        outcome = compare(a(warp.registers), b(warp.registers))
        results = [outcome[0::2].copy(), outcome[1::2].copy()] if is_packed else [outcome, ~outcome]
        if combiner and other:
            results = [_COMBINERS[combiner](result, other(warp.registers)) for result in results]
        for write, result in zip(writers, results, strict=False):
            write(warp, lanes, result)

    return run


@decodes("set")
def _set_value(form: Form) -> Run:
    result_type = form.need("u16", "s16", "u32", "s32", *FLOAT_TYPES)
    type_name = form.need(*BITS, *INTEGERS, *FLOAT_TYPES)
    compare, combiner = _comparison(form, type_name), form.take(*_COMBINERS)
    halves = 2 if type_name.endswith("x2") else 1
    if number := FLOATS.get(result_type.removesuffix("x2")):
        truth = number.encode(np.ones(1))
    else:
        truth = ~np.zeros(1, f"u{STORAGE[result_type].itemsize // halves}")
    if truth.itemsize * halves != STORAGE[result_type].itemsize:
        raise form.error(f"a .{type_name} comparison cannot give a .{result_type} result")

    def evaluate(a: np.ndarray, b: np.ndarray, *other: np.ndarray) -> np.ndarray:
        outcome = compare(a, b)
        if combiner:
            outcome = _COMBINERS[combiner](outcome, other[0].repeat(halves))
        return (outcome * truth).view(STORAGE[result_type])

    return form.elementwise(evaluate, result_type, type_name, type_name, *(["pred"] if combiner else []))
