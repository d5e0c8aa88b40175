"""Integer arithmetic, bit manipulation, moves and selection."""

from collections.abc import Callable

import numpy as np

from ..decode import Form, Writer, decodes
from ..formats import BITS, FLOATS, INTEGERS, SIGNED, STORAGE, UNSIGNED
from ..lanes import WARP_SIZE, Lanes
from ..machine import Run, Warp
from ..special_registers import TIMERS, Timer
from ..syntax import Group, Name
from .floating import decode_float_arithmetic

Function = Callable[..., np.ndarray]
LOGIC: dict[str, np.ufunc] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_WIDER = {"u16": "u32", "s16": "s32", "u32": "u64", "s32": "s64"}
_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.absolute,
    "neg": np.negative,
}
_PACKED = {"u16x2": "u16", "s16x2": "s16"}


def _width(type_name: str) -> int:
    return 8 * STORAGE[type_name].itemsize


def _per_lane(function: Callable[..., int], type_name: str) -> Function:
    """Lifts a function of Python integers, for the rare instructions that need more than 64 bits."""
    dtype, mask = UNSIGNED[STORAGE[type_name].itemsize], (1 << _width(type_name)) - 1

    def lifted(*operands: np.ndarray) -> np.ndarray:
        results = map(function, *[operand.tolist() for operand in operands])
        return np.array([result & mask for result in results], dtype).view(STORAGE[type_name])

    return lifted


def _saturate_s32(values: np.ndarray) -> np.ndarray:
    return np.clip(values, -(1 << 31), (1 << 31) - 1).astype(np.int32)


@decodes("add", "sub", "mul", "mad", "div", "min", "max", "abs", "neg")
def _arithmetic(form: Form) -> Run:
    if any(modifier.removesuffix("x2") in FLOATS for modifier in form.modifiers):
        return decode_float_arithmetic(form)
    if "cc" in form.modifiers:
        return _with_carry(form)
    if form.name in ("mul", "mad"):
        return _multiply(form)
    if form.name == "div":
        return _divide(form)
    type_name = form.need(*INTEGERS, *_PACKED)
    ufunc = _UFUNCS[form.name]
    function: Function = ufunc
    if form.name in ("add", "sub") and type_name == "s32" and form.flag("sat"):
        return form.elementwise(lambda a, b: _saturate_s32(ufunc(a, b, dtype=np.int64)), "s32", "s32", "s32")
    if form.name in ("min", "max") and form.flag("relu"):

        def function(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            return np.maximum(ufunc(a, b), 0)

    if type_name in _PACKED:
        half = STORAGE[_PACKED[type_name]]
        return form.elementwise(
            lambda *operands: function(*[operand.view(half) for operand in operands]).view(np.uint32),
            *[type_name] * (1 + ufunc.nin),
        )
    return form.elementwise(function, *[type_name] * (1 + ufunc.nin))


def _product(half: str, type_name: str) -> Function:
    width = _width(type_name)
    if half == "lo":
        return np.multiply
    if width == 64:
        return _per_lane(lambda a, b: a * b >> 64, type_name)
    wide = STORAGE[_WIDER[type_name]]
    if half == "wide":
        return lambda a, b: np.multiply(a, b, dtype=wide)
    return lambda a, b: (np.multiply(a, b, dtype=wide) >> width).astype(a.dtype)


def _multiply(form: Form) -> Run:
    half = form.need("lo", "hi", "wide")
    type_name = form.need(*(_WIDER if half == "wide" else INTEGERS))
    result = _WIDER[type_name] if half == "wide" else type_name
    product = _product(half, type_name)
    if form.name == "mul":
        return form.elementwise(product, result, type_name, type_name)
    return form.elementwise(lambda a, b, c: product(a, b) + c, result, type_name, type_name, result)


@decodes("mul24", "mad24")
def _multiply_24_bits(form: Form) -> Run:
    shift, type_name = 16 if form.need("lo", "hi") == "hi" else 0, form.need("u32", "s32")

    def multiply(a: np.ndarray, b: np.ndarray, *addend: np.ndarray) -> np.ndarray:
        return sum(addend, (np.multiply(a << 8 >> 8, b << 8 >> 8, dtype=np.int64) >> shift).astype(a.dtype))

    return form.elementwise(multiply, *[type_name] * (3 if form.name == "mul24" else 4))


@decodes("rem")
def _divide(form: Form) -> Run:
    type_name = form.need(*INTEGERS)

    def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        remainder = np.fmod(a, b)
        result = remainder if form.name == "rem" else (a - remainder) // b
        # The ISA leaves division by zero open; the hardware sets every bit.
        return result if np.count_nonzero(b) == WARP_SIZE else np.where(b == 0, ~np.zeros_like(a), result)

    return form.elementwise(divide, type_name, type_name, type_name)


def _carry_flags(warp: Warp) -> np.ndarray:
    return np.zeros(WARP_SIZE, np.uint8)


@decodes("addc", "subc", "madc")
def _with_carry(form: Form) -> Run:
    type_name = form.need("u32", "s32", "u64", "s64")
    bits, width = f"b{_width(type_name)}", _width(type_name)
    reads_carry, writes_carry = form.name.endswith("c"), form.flag("cc")
    product = _product(form.need("lo", "hi"), type_name) if form.name.startswith("mad") else None
    destination, *operands = form.operands(4 if product else 3)
    write, readers = form.writer(destination, bits), [form.reader(operand, type_name) for operand in operands]
    subtracts = form.name.startswith("sub")

    def run(warp: Warp, lanes: Lanes) -> None:
        values = [read(warp.registers) for read in readers]
        if product:
            values = [product(values[0], values[1]), values[2]]
        a, b = (value.view(STORAGE[bits]).astype(object) for value in values)
        carry = warp.state(_carry_flags)
        # The hardware subtracts by adding the complement, so its flag is set where there is no borrow. The ISA has it
        # the other way round, which shows only in chains that mix the two, as nvcc's 128-bit division does.
        total = a + ((1 << width) - 1 - b if subtracts else b) + (carry.astype(object) if reads_carry else subtracts)
        if writes_carry:
            carry[lanes.ids] = (total >> width != 0)[lanes.ids]
        write(warp, lanes, (total % (1 << width)).astype(STORAGE[bits]))

    return run


@decodes("sad")
def _sum_of_differences(form: Form) -> Run:
    return form.elementwise(lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, *[form.need(*INTEGERS)] * 4)


@decodes("vabsdiff2", "vabsdiff4")
def _differences_of_parts(form: Form) -> Run:
    """The forms behind __vabsdiffu4 and __vsadu4. nvcc builds the other video intrinsics from ordinary instructions."""
    part, sums = UNSIGNED[4 // int(form.name[-1])], form.flag("add")

    def differ(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        parts = np.maximum(a.view(part), b.view(part)) - np.minimum(a.view(part), b.view(part))
        return c + parts.reshape(WARP_SIZE, -1).sum(axis=1, dtype=np.uint32) if sums else parts.view(np.uint32)

    return form.elementwise(differ, *[form.need("u32") for _ in range(3)], "u32")


@decodes("dp4a", "dp2a")
def _dot_of_parts(form: Form) -> Run:
    count = int(form.name[2])
    first = 2 if count == 2 and form.need("lo", "hi") == "hi" else 0
    a_type, b_type = ((SIGNED if form.need("u32", "s32") == "s32" else UNSIGNED)[size] for size in (4 // count, 1))

    def dot(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        left, right = a.view(a_type).reshape(WARP_SIZE, count), b.view(b_type).reshape(WARP_SIZE, 4)
        return c + np.multiply(left, right[:, first : first + count], dtype=np.int32).sum(axis=1, dtype=np.int32)

    return form.elementwise(dot, "s32", "b32", "b32", "s32")


@decodes(*LOGIC)
def _logic(form: Form) -> Run:
    return form.elementwise(LOGIC[form.name], *[form.need("pred", *BITS)] * 3)


@decodes("not")
def _not(form: Form) -> Run:
    return form.elementwise(np.invert, *[form.need("pred", *BITS)] * 2)


@decodes("cnot")
def _logical_not(form: Form) -> Run:
    return form.elementwise(lambda a: (a == 0).astype(a.dtype), *[form.need(*BITS)] * 2)


@decodes("lop3")
def _truth_table(form: Form) -> Run:
    table = form.constant(form.operands(5)[4])

    def evaluate(a: np.ndarray, b: np.ndarray, c: np.ndarray, _: np.ndarray) -> np.ndarray:
        result = np.zeros_like(a)
        for row in range(8):
            if table >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return form.elementwise(evaluate, *[form.need("b32")] * 5)


@decodes("shl", "shr")
def _shift(form: Form) -> Run:
    type_name = form.need(*BITS, *(INTEGERS if form.name == "shr" else ()))
    shift = np.left_shift if form.name == "shl" else np.right_shift
    dtype, width = STORAGE[type_name], _width(type_name)
    # numpy, like PTX, shifts everything out when the amount reaches the width.
    if isinstance(amount := form.operands(3)[2], int):
        amounts = np.full(WARP_SIZE, min(amount % (1 << 32), width), dtype)
        return form.elementwise(lambda a, _: shift(a, amounts), type_name, type_name, "u32")
    return form.elementwise(lambda a, b: shift(a, np.minimum(b, width).astype(dtype)), type_name, type_name, "u32")


@decodes("shf")
def _funnel_shift(form: Form) -> Run:
    left, clamps = form.need("l", "r") == "l", form.need("clamp", "wrap") == "clamp"

    def funnel(low: np.ndarray, high: np.ndarray, amount: np.ndarray) -> np.ndarray:
        amount = np.minimum(amount, 32) if clamps else amount & 31
        return high << amount | low >> 32 - amount if left else low >> amount | high << 32 - amount

    return form.elementwise(funnel, *[form.need("b32")] * 4)


def _low_bits(count: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return ~(~np.zeros(WARP_SIZE, dtype) << count.astype(dtype))


@decodes("bfe")
def _extract_field(form: Form) -> Run:
    type_name = form.need("u32", "s32", "u64", "s64")
    dtype, width = STORAGE[type_name], _width(type_name)

    def extract(a: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        spare = (width - np.minimum(length & 255, width)).astype(dtype)
        return (a >> (start & 255).astype(dtype)) << spare >> spare

    return form.elementwise(extract, type_name, type_name, "u32", "u32")


@decodes("bfi")
def _insert_field(form: Form) -> Run:
    type_name = form.need("b32", "b64")

    def insert(field: np.ndarray, base: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        mask = _low_bits(length & 255, base.dtype) << (start & 255)
        return base & ~mask | field << (start & 255) & mask

    return form.elementwise(insert, type_name, type_name, type_name, "u32", "u32")


@decodes("bmsk", "szext")
def _mask_or_extend(form: Form) -> Run:
    clamps = form.need("clamp", "wrap") == "clamp"

    def limited(count: np.ndarray) -> np.ndarray:
        return np.minimum(count, 32) if clamps else count & 31

    def extend(a: np.ndarray, count: np.ndarray) -> np.ndarray:
        spare = (32 - limited(count)).astype(a.dtype)
        return a << spare >> spare

    if form.name == "szext":
        return form.elementwise(extend, *[form.need("u32", "s32")] * 2, "u32")
    return form.elementwise(lambda a, b: _low_bits(limited(b), a.dtype) << limited(a), *[form.need("b32")] * 3)


@decodes("popc", "clz", "brev")
def _count_or_reverse(form: Form) -> Run:
    type_name = form.need("b32", "b64")
    width = _width(type_name)
    if form.name == "popc":
        return form.elementwise(lambda a: np.bitwise_count(a).astype(np.uint32), "u32", type_name)
    if form.name == "clz":
        return form.elementwise(_per_lane(lambda a: width - a.bit_length(), "u32"), "u32", type_name)
    return form.elementwise(_per_lane(lambda a: int(f"{a:0{width}b}"[::-1], 2), type_name), type_name, type_name)


@decodes("bfind")
def _find_highest_bit(form: Form) -> Run:
    as_shift, type_name = form.flag("shiftamt"), form.need("u32", "s32", "u64", "s64")

    def find(a: int) -> int:
        place = (~a if a < 0 else a).bit_length() - 1
        return _width(type_name) - 1 - place if as_shift and place >= 0 else place

    return form.elementwise(_per_lane(find, "u32"), "u32", type_name)


@decodes("fns")
def _find_set_bit(form: Form) -> Run:
    def find(mask: int, base: int, count: int) -> int:
        base &= 31
        places = range(base, 32) if count > 0 else range(base, -1, -1) if count else [base]
        found = [place for place in places if mask >> place & 1][max(abs(count) - 1, 0) :]
        return found[0] if found else -1

    return form.elementwise(_per_lane(find, "u32"), form.need("b32"), "b32", "b32", "s32")


# For each mode of prmt, the ordinary selector that each value of the control's low two bits stands for.
_PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}
_NIBBLES = np.arange(0, 16, 4, dtype=np.uint32)
_LANE_STARTS = 8 * np.arange(WARP_SIZE)[:, None]


@decodes("prmt")
def _permute(form: Form) -> Run:
    mode = form.take(*_PERMUTE_MODES)

    def permute(a: np.ndarray, b: np.ndarray, control: np.ndarray) -> np.ndarray:
        if mode:
            control = np.array(_PERMUTE_MODES[mode], np.uint32)[control & 3]
        selectors = control[:, None] >> _NIBBLES
        picked = (b.astype(np.uint64) << 32 | a).view(np.int8)[_LANE_STARTS + (selectors & 7)]
        return np.where(selectors & 8, picked >> 7, picked).view(np.uint32).ravel()

    return form.elementwise(permute, *[form.need("b32")] * 4)


def _choose(a: np.ndarray, b: np.ndarray, takes_a: np.ndarray) -> np.ndarray:
    return np.where(takes_a, a, b)


@decodes("selp")
def _select(form: Form) -> Run:
    type_name = form.need(*BITS, *INTEGERS, "f32", "f64")
    return form.elementwise(_choose, type_name, type_name, type_name, "pred")


@decodes("slct")
def _select_by_sign(form: Form) -> Run:
    type_name, tested = form.need(*BITS, *INTEGERS, "f32", "f64"), form.need("s32", "f32")
    return form.elementwise(lambda a, b, c: _choose(a, b, c >= 0), type_name, type_name, type_name, tested)


def _read_timer(write: Writer, first_bit: int, dtype: np.dtype) -> Run:
    return lambda warp, lanes: write(
        warp, lanes, np.full(WARP_SIZE, warp.launch.state(Timer).read() >> first_bit).astype(dtype)
    )


@decodes("mov")
def _move(form: Form) -> Run:
    type_name = form.need("pred", *BITS, *INTEGERS, "f32", "f64")
    destination, source = form.operands(2)
    if isinstance(source, Name) and source.text in TIMERS:
        return _read_timer(form.writer(destination, type_name), TIMERS[source.text], STORAGE[type_name])
    read = form.reader(source, type_name)
    if not isinstance(destination, Group):
        write = form.writer(destination, type_name)
        return lambda warp, lanes: write(warp, lanes, read(warp.registers))
    count = len(destination.items)
    if count not in (1, 2, 4) or _width(type_name) < 8 * count:
        raise form.error(f"a .{type_name} value cannot be split into {count} parts")
    part = f"b{_width(type_name) // count}"
    writers = [form.writer(item, part) for item in destination.items]

    def unpack(warp: Warp, lanes: Lanes) -> None:
        parts = read(warp.registers).view(STORAGE[part])
        for place, write in enumerate(writers):
            write(warp, lanes, parts[place::count].copy())

    return unpack
