"""Atomic updates of global memory: one instruction where PTX has it, else a compare-and-swap loop."""

import itertools
import math
from collections.abc import Iterable

from tmajit.backends.ptx.addressing import Place
from tmajit.backends.ptx.arithmetic import apply, cast, float_suffix
from tmajit.backends.ptx.code import TRUE, Code, Reg, integer
from tmajit.backends.ptx.emitter import Emitter, cache_policy, literal, operand_list
from tmajit.ir import dtypes as dt
from tmajit.ir.core import Op
from tmajit.ir.layouts import VECTOR_BYTES

Run = tuple[Place, list[Reg]]  # neighbouring elements, and the place of the first

_HALVES = (dt.float16, dt.bfloat16)
_ON_BOOLS = {"add": "or", "max": "or", "min": "and"}
# `red.add.f32` and `atom.add.f32` flush subnormal inputs and results, as TMA does not. An addend of at least this
# size absorbs a subnormal in memory, and can cancel only to 0 or to a normal number.
_SAFE_ADDEND = 2.0**-101
_MINUS_ZERO = 0x80000000
# Runs with any other addend are listed, and one loop then adds them. A loop for each would take ptxas many seconds.
_LISTED_RUNS, _ENTRY_BYTES = 16, 2 * VECTOR_BYTES


def _instruction(e: Emitter, name: str, dtype: dt.DType) -> str | None:
    """The operation and type of a scalar `atom` or `red`."""
    if name == "add" and (dtype is dt.float16 or (dtype is dt.bfloat16 and e.target.has_hopper_instructions)):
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


def _may_flush(name: str, dtype: dt.DType) -> bool:
    return name == "add" and dtype is dt.float32


def _are_safe_addends(code: Code, *values: Reg) -> Reg:
    least = literal(_SAFE_ADDEND, dt.float32)
    return code.all(*(code.op("fcmp uge", code.call("float", "fabs.f32", value), least) for value in values))


def _split(code: Code, place: Place, condition: Reg) -> tuple[Place, Place]:
    """The place where the condition holds, and where it does not."""
    holds, fails = (code.all(place.valid, each) for each in (condition, code.op("xor", condition, 1)))
    return place._replace(valid=holds), place._replace(valid=fails)


def reduce(e: Emitter, op: Op, dtype: dt.DType, runs: Iterable[Run]) -> None:
    if not _may_flush(op["reduce"], dtype):
        for place, elements in runs:
            _reduce_run(e, op, dtype, place, elements)
        return
    waiting = iter(runs)
    while batch := list(itertools.islice(waiting, _LISTED_RUNS)):
        first = end = _list_address(e.code)
        for place, elements in batch:
            safe, unsafe = _split(e.code, place, _are_safe_addends(e.code, *elements))
            _reduce_run(e, op, dtype, safe, elements)
            end = _appended(e.code, end, unsafe, elements)
        _add_listed(e, first, end, len(batch[0][1]))
    e.rejoin()


def _reduce_run(e: Emitter, op: Op, dtype: dt.DType, place: Place, elements: list[Reg]) -> None:
    name, (hint, policy) = op["reduce"], cache_policy(e, op)

    def red(operation: str, shape: str, words: list[Reg], offset: int) -> None:
        verb, _, type_ = operation.rpartition(".")
        operands = "{$1}" if shape and len(words) == 1 else operand_list(1, len(words))
        text = f"red.relaxed.gpu.global.{verb}{hint}{shape}.{type_} [$0+{offset}], {operands}"
        e.code.asm(
            text + (f", ${len(words) + 1};" if policy else ";"), [place.address, *words, *policy], when=place.valid
        )

    count = len(elements) if e.target.has_hopper_instructions else 1  # that one instruction can take
    if dtype in _HALVES and count >= 4:
        red(f"{name}.noftz.{dtype.short}x2", f".v{count // 2}", e.pack(elements), place.offset)
    elif dtype in _HALVES and count == 2:
        red(f"{name}.noftz.{dtype.short}", ".v2", elements, place.offset)
    elif dtype is dt.float32 and name == "add" and count > 1:
        red("add.f32", f".v{count}", elements, place.offset)
    else:
        for position, element in enumerate(elements):
            offset = place.offset + position * dtype.itemsize
            if operation := _instruction(e, name, dtype):
                red(operation, "", [element], offset)
            else:
                _by_swapping(e, name, dtype, place._replace(offset=offset), element)
                e.rejoin()


def _list_address(code: Code) -> Reg:
    """In local memory. A kernel's lists all use the same."""
    declaration = f"%runs = alloca [{_LISTED_RUNS * _ENTRY_BYTES} x i8], align {VECTOR_BYTES}"
    if declaration not in code.allocas:
        code.allocas.append(declaration)
    local = code.pure("ptr addrspace(5)", "addrspacecast ptr %runs to ptr addrspace(5)")
    return code.convert("ptrtoint", local, "i32")


def _appended(code: Code, end: Reg, place: Place, elements: list[Reg]) -> Reg:
    """An entry has up to four values, and then their address."""
    shape = f".v{len(elements)}" if len(elements) > 1 else ""
    text = f"@P st.local{shape}.f32 [$0], {operand_list(2, len(elements))};\n@P st.local.u64 [$0+{VECTOR_BYTES}], $1;"
    code.asm(text, [end, code.op("add", place.address, place.offset), *elements], when=place.valid)
    return code.select(place.valid, code.op("add", end, _ENTRY_BYTES), end)


def _add_listed(e: Emitter, first: Reg, end: Reg, width: int) -> None:
    """These runs hold a tiny number or, far more often, a zero. Only a tiny one waits for memory."""
    code, itemsize = e.code, dt.float32.itemsize

    def add_next(state: list[Reg]) -> list[Reg]:
        entry, offset = state
        text = f"ld.local.f32 $0, [$2];\nld.local.u64 $1, [$3+{VECTOR_BYTES}];"
        value, start = code.asm(text, [code.op("add", entry, offset), entry], ["float", "i64"])
        place = Place(code.op("add", start, code.resize(offset, "i64", False)), 0, TRUE)
        safe, unsafe = _split(code, place, _are_safe_addends(code, value))
        code.asm("red.relaxed.gpu.global.add.f32 [$0], $1;", [place.address, value], when=safe.valid)
        # Adding -0 changes nothing, and adding 0 changes only a -0.
        text = f"atom.relaxed.gpu.global.cas.b32 $0, [$1], {_MINUS_ZERO:#x}, 0;"
        code.asm(text, [place.address], ["i32"], when=code.op("icmp eq", e.as_bits(value), 0))
        tiny, _ = _split(code, unsafe, code.op("fcmp one", value, literal(0, dt.float32)))
        _by_swapping(e, "add", dt.float32, tiny, value)
        following = code.op("urem", code.op("add", offset, itemsize), width * itemsize)
        return [code.select(code.op("icmp eq", following, 0), code.op("add", entry, _ENTRY_BYTES), entry), following]

    code.loop([first, integer("i32", 0)], lambda state: code.op("icmp ne", state[0], end), add_next)


def update(e: Emitter, name: str, dtype: dt.DType, place: Place, value: Reg) -> Reg:
    """Returns the old value, or 0 outside the view."""
    operation = _instruction(e, name, dtype)
    if operation is None:
        old = _by_swapping(e, name, dtype, place, value)
    elif _may_flush(name, dtype):
        safe, unsafe = _split(e.code, place, _are_safe_addends(e.code, value))
        quick = _by_instruction(e, operation, dtype, safe, value)
        old = e.code.select(safe.valid, quick, _by_swapping(e, name, dtype, unsafe, value))
    else:
        return _by_instruction(e, operation, dtype, place, value)
    e.rejoin()
    return old


def _by_instruction(e: Emitter, operation: str, dtype: dt.DType, place: Place, value: Reg) -> Reg:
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
        (narrow,) = cast(e, [result], wide, dtype)
        if dtype is not dt.float8_e5m2:
            return narrow
        is_infinite = code.op("fcmp oeq", code.call("float", "fabs.f32", result), literal(math.inf, wide))
        return code.op("add", narrow, code.resize(is_infinite, "i8"))  # the cast gave the largest number, one below
    if name == "inc":
        return code.select(code.op("icmp uge", old, value), integer(old.type, 0), code.op("add", old, 1))
    if name == "dec":
        wraps = code.op("or", code.op("icmp eq", old, 0), code.op("icmp ugt", old, value))
        return code.select(wraps, value, code.op("sub", old, 1))
    return apply(code, name, dtype, old, value)


def _by_swapping(e: Emitter, name: str, dtype: dt.DType, place: Place, value: Reg) -> Reg:
    """The narrowest swap has 16 bits, so a byte is updated inside the aligned pair that holds it.

    Lanes part ways here, and the caller rejoins them.
    """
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
    return element_of(word)
