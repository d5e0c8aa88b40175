"""Elementwise ops and casts, one register at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from tmajit.backends.ptx import codes, float8
from tmajit.backends.ptx.code import TRUE, Code, Reg, integer
from tmajit.backends.ptx.emitter import Emitter, Registers, emits, in_pairs, literal, storage
from tmajit.ir import dtypes as dt
from tmajit.ir.core import Op
from tmajit.ir.layouts import Index
from tmajit.ir.ops import ARITHMETIC

_MOST_PREDICATE_DEPTH = 4
_FLOAT_OPS = {
    "add": "fadd contract",
    "sub": "fsub contract",
    "mul": "fmul contract",
    "rounded_mul": "fmul",
    "div": "fdiv",
    "eq": "fcmp oeq",
    "ne": "fcmp une",
    "lt": "fcmp olt",
    "le": "fcmp ole",
}
_FLOAT_INTRINSICS = {"abs": "fabs", "rint": "roundeven", "floor": "floor", "ceil": "ceil", "sqrt": "sqrt", "fma": "fma"}
_APPROXIMATIONS = {
    "fast_exp2": "ex2.approx.ftz.f32",
    "fast_log2": "lg2.approx.ftz.f32",
    "fast_rcp": "rcp.approx.ftz.f32",
    "fast_rsqrt": "rsqrt.approx.ftz.f32",
    "fast_tanh": "tanh.approx.f32",
}
_PAIR_CONVERSIONS = {
    dt.float16: "cvt.rn.f16x2.f32",
    dt.bfloat16: "cvt.rn.bf16x2.f32",
    dt.float8_e4m3fn: "cvt.rn.satfinite.e4m3x2.f32",
    dt.float8_e5m2: "cvt.rn.satfinite.e5m2x2.f32",
}
_BEYOND_FLOAT32 = (dt.int32, dt.uint32, dt.int64, dt.uint64, dt.float64)


def float_suffix(value: Reg) -> str:
    return "f32" if value.type == "float" else "f64"


def apply(code: Code, name: str, dtype: dt.DType, *args: Reg, unsigned: bool = False) -> Reg:
    """`dtype` is that of the operands. `unsigned` promises a dividend that is not negative and a positive divisor."""
    if name == "select":
        return code.select(*args)
    return _on_floats(code, name, *args) if dtype.is_float else _on_integers(code, name, dtype, args, unsigned)


def _on_floats(code: Code, name: str, x: Reg, *rest: Reg) -> Reg:
    if name in _FLOAT_OPS:
        return code.op(_FLOAT_OPS[name], x, *rest)
    if name == "neg":
        return code.pure(x.type, f"fneg {x}")
    if name in _APPROXIMATIONS:
        return code.asm(f"{_APPROXIMATIONS[name]} $0, $1;", [x], ["float"], pure=True)[0]
    intrinsic = name + "imum" if name in ("min", "max") else _FLOAT_INTRINSICS[name]
    return code.call(x.type, f"{intrinsic}.{float_suffix(x)}", x, *rest)


def _on_integers(code: Code, name: str, dtype: dt.DType, args: tuple[Reg, ...], unsigned: bool) -> Reg:
    x, y = args[0], args[-1]
    sign = "s" if dtype.kind == "int" else "u"
    zero = integer(x.type, 0)
    if name in ("add", "sub", "mul", "and", "or", "xor"):
        return code.op(name, x, y)
    if name in ("eq", "ne", "lt", "le"):
        return code.op(f"icmp {name}" if name in ("eq", "ne") else f"icmp {sign}{name}", x, y)
    if name in ("min", "max"):
        return code.call(x.type, f"{sign}{name}.{x.type}", x, y)
    if name == "not":
        return code.op("xor", x, -1)
    if name == "neg":
        return code.op("sub", zero, x)
    if name == "abs":
        return code.call(x.type, f"abs.{x.type}", x, integer("i1", 0)) if sign == "s" else x
    if name in ("shl", "shr"):
        in_range = code.op("icmp ult", y, dtype.bits)
        count = code.select(in_range, y, integer(y.type, dtype.bits - 1))
        if name == "shr" and sign == "s":
            return code.op("ashr", x, count)
        return code.select(in_range, code.op("shl" if name == "shl" else "lshr", x, count), zero)
    if unsigned:
        return code.op("udiv" if name == "floordiv" else "urem", x, y)
    return _floor_division(code, name, sign, x, y)


def _floor_division(code: Code, name: str, sign: str, x: Reg, y: Reg) -> Reg:
    """LLVM leaves x / 0 and the overflow of x / -1 undefined, and rounds towards zero."""
    zero, one = integer(x.type, 0), integer(x.type, 1)
    by_zero = code.op("icmp eq", y, 0)
    by_minus_one = code.op("icmp eq", y, -1) if sign == "s" else by_zero
    divisor = code.select(code.op("or", by_zero, by_minus_one), one, y)
    quotient, remainder = code.op(f"{sign}div", x, divisor), code.op(f"{sign}rem", x, divisor)
    if sign == "s":
        signs_differ = code.op("icmp slt", code.op("xor", remainder, divisor), 0)
        rounded_up = code.op("and", code.op("icmp ne", remainder, 0), signs_differ)
        remainder = code.select(rounded_up, code.op("add", remainder, divisor), remainder)
        quotient = code.select(rounded_up, code.op("sub", quotient, 1), quotient)
        quotient = code.select(by_minus_one, code.op("sub", zero, x), quotient)
    return remainder if name == "mod" else code.select(by_zero, zero, quotient)


def _wide_product(code: Code, x: Reg, y: Reg) -> Reg:
    return code.asm("mul.wide.s32 $0, $1, $2;", [code.resize(x, "i32"), code.resize(y, "i32")], ["i64"], pure=True)[0]


@emits(*(name for name in ARITHMETIC if name not in ("cast", "bitcast", "assume", "div")))
def elementwise(e: Emitter, op: Op) -> Mapping[Index, Reg]:
    operands = [e.registers(operand) for operand in op.operands]
    if op.get("short_factors"):
        return {at: _wide_product(e.code, *(tile[at] for tile in operands)) for at in operands[0]}
    dtype, unsigned = op.operands[-1].dtype, bool(op.get("unsigned"))
    name = "rounded_mul" if op.get("rounded") else op.name

    def element(at: Index) -> Reg:
        return apply(e.code, name, dtype, *(tile[at] for tile in operands), unsigned=unsigned)

    depth = 1 + max((tile.depth for tile in operands if isinstance(tile, _Predicates)), default=0)
    if op.result.is_tile and op.result.dtype is dt.bool_ and depth <= _MOST_PREDICATE_DEPTH:
        return _Predicates(list(operands[0]), element, depth)
    return {at: element(at) for at in operands[0]}


@dataclass
class _Predicates(Mapping[Index, Reg]):
    """Each is emitted where it is used. A thread has seven, and ptxas packs a whole tile of them into bits."""

    order: list[Index]
    element: Callable[[Index], Reg]
    depth: int

    def __post_init__(self) -> None:
        self.members = set(self.order)

    def __getitem__(self, at: Index) -> Reg:
        if at not in self.members:
            raise KeyError(at)
        return self.element(at)

    def __iter__(self) -> Iterator[Index]:
        return iter(self.order)

    def __len__(self) -> int:
        return len(self.order)


@emits("bitcast")
def bitcast(e: Emitter, op: Op) -> Registers:
    return {at: e.from_bits(e.as_bits(x), op.result.dtype) for at, x in e.registers(op.operands[0]).items()}


@emits("cast")
def cast_tile(e: Emitter, op: Op) -> Registers:
    source = e.registers(op.operands[0])
    if op.get("opaque"):
        return {at: e.code.asm("cvt.u32.u64 $0, $1;", [x], ["i32"], pure=True)[0] for at, x in source.items()}
    distinct = list(dict.fromkeys(source[at] for at in in_pairs(op.result)))
    converted = dict(zip(distinct, cast(e, distinct, op.operands[0].dtype, op.result.dtype), strict=True))
    return {at: converted[x] for at, x in source.items()}


def cast(e: Emitter, elements: list[Reg], source: dt.DType, target: dt.DType) -> list[Reg]:
    code = e.code
    if source is target:
        return elements
    if source in dt.CODES:
        return _from_codes(e, elements, source, target)
    if target in dt.CODES:
        return [_to_code(e, x, source, target) for x in elements]
    if source in _PAIR_CONVERSIONS:
        widened = _widened if source.bits == 16 or e.target.has_float8_casts else float8.widened
        return cast(e, [widened(code, x, source) for x in elements], dt.float32, target)
    if source in _BEYOND_FLOAT32 and target is dt.bfloat16 and not e.target.has_hopper_instructions:
        return cast(e, [_sticky_float32(code, x, source) for x in elements], dt.float32, target)
    # An integer that float32 would round is far beyond the range of the other narrow floats.
    if (source is dt.float64 and target is dt.float16) or (source in _BEYOND_FLOAT32 and target is dt.bfloat16):
        text = f"cvt.rn.{target.short}.{source.short.replace('i', 's')} $0, $1;"
        return [code.asm(text, [x], ["i16"], pure=True)[0] for x in elements]
    if target not in _PAIR_CONVERSIONS:
        return [_cast_one(code, x, source, target) for x in elements]
    if source is dt.float64:
        return cast(e, [_sticky_float32(code, x, source) for x in elements], dt.float32, target)
    floats, narrow = cast(e, elements, source, dt.float32), []
    if target.bits == 8 and not e.target.has_float8_casts:
        return [float8.narrowed(code, x, target) for x in floats]
    for first in range(0, len(floats), 2):
        pair = floats[first : first + 2]
        text = f"{_PAIR_CONVERSIONS[target]} $0, $2, $1;"
        word = code.asm(text, [pair[0], pair[-1]], [f"i{2 * target.bits}"], pure=True)
        narrow += e.unpack(word, target, len(pair))
    return narrow


def _from_codes(e: Emitter, elements: list[Reg], source: dt.DType, target: dt.DType) -> list[Reg]:
    if source.is_float:
        half = target if target is dt.float16 and source is dt.float4_e2m1fn else dt.bfloat16
        return cast(e, codes.widened(e, elements, source, half), half, target)
    if source.kind == "int":
        elements = [e.code.op("ashr", e.code.op("shl", x, 4), 4) for x in elements]
    return cast(e, elements, dt.int8, target)


def _to_code(e: Emitter, x: Reg, source: dt.DType, target: dt.DType) -> Reg:
    code = e.code
    if target.is_float:
        single = _sticky_float32(code, x, source) if source in _BEYOND_FLOAT32 else cast(e, [x], source, dt.float32)[0]
        return codes.narrowed(code, single, target)
    (whole,) = cast(e, [x], source, dt.int32)
    if source.is_float:
        for name, limit in zip(("max", "min"), target.limits, strict=True):
            whole = apply(code, name, dt.int32, whole, integer("i32", limit))
    return code.op("and", code.resize(whole, "i8"), codes.NIBBLE)


def _sticky_float32(code: Code, x: Reg, source: dt.DType) -> Reg:
    """Truncated, with the last bit set if any were lost. Rounding that to fewer bits rounds x once."""
    (short,) = code.asm(f"cvt.rz.f32.{source.short.replace('i', 's')} $0, $1;", [x], ["float"], pure=True)
    is_inexact = code.op("fcmp one" if source.is_float else "icmp ne", _cast_one(code, short, dt.float32, source), x)
    bits = code.op("or", code.convert("bitcast", short, "i32"), code.resize(is_inexact, "i32"))
    return code.convert("bitcast", bits, "float")


def _widened(code: Code, bits: Reg, dtype: dt.DType) -> Reg:
    if dtype is dt.bfloat16:
        return code.convert("bitcast", code.op("shl", code.resize(bits, "i32", False), 16), "float")
    if dtype is not dt.float16:
        text = f"cvt.rn.f16x2.{dtype.short}x2 $0, $1;"
        bits = code.resize(code.asm(text, [code.resize(bits, "i16", False)], ["i32"], pure=True)[0], "i16")
    return code.convert("fpext", code.convert("bitcast", bits, "half"), "float")


def _cast_one(code: Code, x: Reg, source: dt.DType, target: dt.DType) -> Reg:
    type_ = storage(target)
    if target is dt.bool_:
        return apply(code, "ne", source, x, literal(0, source))
    if source is dt.bool_:
        return literal(1, target) if x == TRUE else code.select(x, literal(1, target), literal(0, target))
    if source.is_float and target.is_float:
        return code.convert("fpext" if target.bits > source.bits else "fptrunc", x, type_)
    if source.is_float:
        return code.call(type_, f"fpto{'s' if target.kind == 'int' else 'u'}i.sat.{type_}.{float_suffix(x)}", x)
    if target.is_float:
        return code.convert("sitofp" if source.kind == "int" else "uitofp", x, type_)
    return code.resize(x, type_, source.kind == "int")
