"""Atomic updates of global memory: one instruction where PTX has it, else a compare-and-swap loop."""

from tmajit.backends.ptx.addressing import Place
from tmajit.backends.ptx.arithmetic import apply, cast, float_suffix
from tmajit.backends.ptx.code import Reg, integer
from tmajit.backends.ptx.emitter import Emitter, cache_policy, operand_list
from tmajit.ir import dtypes as dt
from tmajit.ir.core import Op

_HALVES = (dt.float16, dt.bfloat16)
_ON_BOOLS = {"add": "or", "max": "or", "min": "and"}


def _instruction(name: str, dtype: dt.DType) -> str | None:
    """The operation and type of a scalar `atom` or `red`."""
    if name == "add" and dtype in _HALVES:
        return f"add.noftz.{dtype.short}"
    if dtype.bits < 32:
        return None
    if name in ("and", "or", "xor", "exchange"):
        return f"{name[:4]}.b{dtype.bits}"
    if name == "add":
        return f"add.{dtype.short}" if dtype.is_float else f"add.u{dtype.bits}"
    if name in ("min", "max") and dtype.is_integer:
        return f"{name}.{'s' if dtype.kind == 'int' else 'u'}{dtype.bits}"
    return f"{name}.u32" if name in ("inc", "dec") and dtype.bits == 32 else None


def reduce(e: Emitter, op: Op, dtype: dt.DType, place: Place, elements: list[Reg]) -> None:
    name, (hint, policy) = op["reduce"], cache_policy(op)

    def red(operation: str, shape: str, words: list[Reg], offset: int) -> None:
        verb, _, type_ = operation.rpartition(".")
        operands = "{$1}" if shape and len(words) == 1 else operand_list(1, len(words))
        text = f"red.relaxed.gpu.global.{verb}{hint}{shape}.{type_} [$0+{offset}], {operands}"
        e.code.asm(
            text + (f", ${len(words) + 1};" if policy else ";"), [place.address, *words, *policy], when=place.valid
        )

    count = len(elements)
    if dtype in _HALVES and count >= 4:
        red(f"{name}.noftz.{dtype.short}x2", f".v{count // 2}", e.pack(elements), place.offset)
    elif dtype in _HALVES and count == 2:
        red(f"{name}.noftz.{dtype.short}", ".v2", elements, place.offset)
    elif dtype is dt.float32 and name == "add" and count > 1:
        red("add.f32", f".v{count}", elements, place.offset)
    else:
        for position, element in enumerate(elements):
            offset = place.offset + position * dtype.itemsize
            if operation := _instruction(name, dtype):
                red(operation, "", [element], offset)
            else:
                _by_swapping(e, name, dtype, place._replace(offset=offset), element)


def update(e: Emitter, name: str, dtype: dt.DType, place: Place, value: Reg) -> Reg:
    """Returns the old value, or 0 outside the view."""
    operation = _instruction(name, dtype)
    if operation is None:
        return _by_swapping(e, name, dtype, place, value)
    text = f"mov.b{dtype.bits} $0, 0;\n@P atom.relaxed.gpu.global.{operation} $0, [$1+{place.offset}], $2;"
    (old,) = e.code.asm(text, [place.address, e.as_bits(value)], [f"i{dtype.bits}"], when=place.valid)
    return e.from_bits(old, dtype)


def _combined(e: Emitter, name: str, dtype: dt.DType, old: Reg, value: Reg) -> Reg:
    code = e.code
    if name == "exchange":
        return value
    if dtype is dt.bool_:
        return code.op(_ON_BOOLS.get(name, name), old, value)
    if dtype.is_float:
        wide = dt.float64 if dtype is dt.float64 else dt.float32
        x, y = cast(e, [old, value], dtype, wide)
        # As in TMA's reductions, min and max drop a NaN.
        result = code.op("fadd", x, y) if name == "add" else code.call(x.type, f"{name}num.{float_suffix(x)}", x, y)
        return cast(e, [result], wide, dtype)[0]
    if name == "inc":
        return code.select(code.op("icmp uge", old, value), integer(old.type, 0), code.op("add", old, 1))
    if name == "dec":
        wraps = code.op("or", code.op("icmp eq", old, 0), code.op("icmp ugt", old, value))
        return code.select(wraps, value, code.op("sub", old, 1))
    return apply(code, name, dtype, old, value)


def _by_swapping(e: Emitter, name: str, dtype: dt.DType, place: Place, value: Reg) -> Reg:
    """The narrowest swap has 16 bits, so a byte is updated inside the aligned pair that holds it."""
    code, bits = e.code, max(16, dtype.bits)
    word_type = f"i{bits}"
    address = code.op("add", place.address, place.offset)
    shift = integer(word_type, 0)
    if dtype.bits == 8:
        shift = code.op("mul", code.op("and", code.resize(address, word_type), 1), 8)
        address = code.op("and", address, -2)

    def element_of(word: Reg) -> Reg:
        return e.from_bits(code.resize(code.op("lshr", word, shift), f"i{dtype.bits}"), dtype)

    def attempt(state: list[Reg]) -> list[Reg]:
        expected, old = state[0], element_of(state[0])
        change = code.op("xor", e.as_bits(old), e.as_bits(_combined(e, name, dtype, old, value)))
        wanted = code.op("xor", expected, code.op("shl", code.resize(change, word_type, False), shift))
        text = f"atom.relaxed.gpu.global.cas.b{bits} $0, [$1], $2, $3;"
        (found,) = code.asm(text, [address, expected, wanted], [word_type])
        return [found, code.op("icmp ne", found, expected)]

    # The first attempt guesses zero, and a wrong guess returns what is there.
    word, _ = code.loop([integer(word_type, 0), place.valid], lambda state: state[1], attempt)
    e.rejoin()
    return element_of(word)
