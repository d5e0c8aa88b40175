"""Hopper's tensor cores, and the shared-memory descriptors that Blackwell's use too."""

from tmajit.backends.ptx.code import Reg
from tmajit.backends.ptx.emitter import MMA_TYPES, Emitter, Registers, emits, placeholders, storage
from tmajit.ir.core import Op, Value
from tmajit.ir.hardware.atoms import WGMMA
from tmajit.ir.layouts import UNSPLIT, WARP, WARPGROUP, Index, is_left_to_the_first

_SWIZZLE_CODES = {0: 0, 128: 1, 64: 2, 32: 3}
_UNIT = 16  # bytes, of a descriptor's address and offsets


def descriptor_address(e: Emitter, address: Reg) -> Reg:
    """In a cluster, a shared address has the block's rank in its high bits."""
    return e.code.op("lshr", e.code.op("and", address, 0x3FFFF), 4)


def _start_of(e: Emitter, buffer: Value) -> tuple[Reg, int]:
    """Its `descriptor_address`, as a sum, so that only one step lies between a slot's number and its dot."""
    if op := buffer.made_by("shared"):
        return descriptor_address(e, e.shared_base), op["offset"] // _UNIT
    if op := buffer.made_by("slot", "advance"):
        first, index = op.operands
        if op.name == "slot" and first.shared.nbytes % _UNIT == 0:
            start, more = _start_of(e, first)
            return e.code.op("add", start, e.code.op("mul", e.index(index), first.shared.nbytes // _UNIT)), more
        if op.name == "advance" and index.constant is not None and index.constant % _UNIT == 0:
            start, more = _start_of(e, first)
            return start, more + int(index.constant) // _UNIT
    return descriptor_address(e, e[buffer]), 0


class Descriptors:
    """The matrix descriptors of one operand (PTX ISA, "Matrix Descriptor Format"). `k_axis` is 1 for A, 0 for B.

    An instruction reads every `skip`th panel of a swizzled operand that is not contiguous along K.
    """

    def __init__(self, e: Emitter, operand: Value, k_axis: int, extra_bits: int = 0, skip: int = 1) -> None:
        self.code, self.buffer = e.code, operand.shared
        layout = self.buffer.layout
        self.k_major = layout.minor == k_axis
        if layout.swizzle:
            leading, stride = 16 if self.k_major else skip * layout.pitch, 8 * layout.swizzle
        else:
            leading, stride = (layout.pitch, 128) if self.k_major else (128, layout.pitch)
        self.high = stride >> 4 << 32 | _SWIZZLE_CODES[layout.swizzle] << 62 | extra_bits
        self.low, start = _start_of(e, operand)
        self.fixed = start + (leading >> 4 << 16)  # what the low word has beside `low`

    def move_to_part(self, step: Index, number: Reg) -> None:
        """A warpgroup's, where each lies `step` from the one before."""
        self.low = self.code.op("add", self.low, self.code.op("mul", number, self.offset(step)))

    def offset(self, index: Index) -> int:
        return self.buffer.layout.linear(index, self.buffer.shape, self.buffer.dtype.itemsize) >> 4

    def define(self, name: str, position: int, index: Index) -> str:
        """PTX that makes the descriptor from `low`, which is that operand of the asm. LLVM would hoist every one."""
        low = f".reg .b32 {name}_low;\nadd.u32 {name}_low, ${position}, {self.fixed + self.offset(index)};"
        return f".reg .b64 {name};\n{low}\nmov.b64 {name}, {{{name}_low, {self.high >> 32:#x}}};\n"

    def at(self, index: Index, low: Reg) -> Reg:
        """The descriptor of the part that lies at `index` from the one whose low word is given."""
        moved = self.code.op("add", low, self.fixed + self.offset(index))
        return self.code.op("or", self.code.resize(moved, "i64", False), self.high)


def _through(e: Emitter, text: str, registers: Registers) -> Registers:
    """Makes the registers flow through an instruction, so that LLVM moves no arithmetic on them across it."""
    return dict(zip(registers, e.code.asm(text, tied=list(registers.values())), strict=True))


def _a_words(e: Emitter, a: Value, row: int, k: int) -> list[Reg]:
    run = 4 // a.dtype.itemsize
    corners = [(row + down, k + across) for across in (0, 4 * run) for down in (0, 8)]
    return e.pack([e[a][down, across + step] for down, across in corners for step in range(run)])


def _copied(e: Emitter, words: Registers) -> Registers:
    """Copies that ptxas can neither drop nor move out of a loop: the clock picks each byte from two equal sources."""
    (clock,) = e.code.asm("mov.u32 $0, %clock;", outputs=["i32"])
    selector = e.code.op("or", e.code.op("and", clock, 0x4444), 0x3210)
    return {at: e.code.asm("prmt.b32 $0, $1, $1, $2;", [word, selector], ["i32"])[0] for at, word in words.items()}


def _most_columns(e: Emitter) -> int:
    """ptxas holds each instruction to the registers that a thread has at launch, whatever setmaxnreg adds."""
    warpgroups = e.kernel.attrs["warps"] * WARP / WARPGROUP
    return 256 if warpgroups <= 3 else 192 if warpgroups <= 4 else 128


def _column_groups(e: Emitter, op: Op, skips_panels: bool) -> list[list[int]]:
    """For each instruction, the first of each 8 columns that it computes, in the first warpgroup."""
    (ways, stride), n = op.get("split", UNSPLIT), op.get("columns", op.result.shape[1])
    own = [column for column in range(0, n, 8) if ways == 1 or column // stride % ways == 0]
    run = len(own) if ways == 1 or skips_panels else stride // 8
    most = _most_columns(e) // 8
    return [
        own[first : first + run][part : part + most]
        for first in range(0, len(own), run)
        for part in range(0, run, most)
    ]


@emits("wgmma")
def wgmma(e: Emitter, op: Op) -> Registers:
    acc, split = op.operands[2], op.get("split", UNSPLIT)
    if not is_left_to_the_first(split, acc.shape[1]):
        return _issue(e, op)

    def compute() -> list[Reg]:  # ptxas serialises wgmmas that are in flight where branches join
        return list(_through(e, "wgmma.wait_group.sync.aligned 0;", _issue(e, op)).values())

    def skip() -> list[Reg]:
        return list(_through(e, "wgmma.wait_group.sync.aligned 0;", e[acc]).values())

    has_columns = e.code.op("icmp ult", e.role.warp, e.role.threads // WARP // split[0])
    return dict(zip(e[acc], e.code.choose(has_columns, compute, skip), strict=True))


def _issue(e: Emitter, op: Op) -> Registers:
    a, b, acc, *accumulate = op.operands
    code, (ways, stride), panels = e.code, op.get("split", UNSPLIT), b.shared.layout
    down, warpgroup = e.role.threads // WARPGROUP // ways, code.op("lshr", e.role.warp, 2)
    slabs, depth = range(0, acc.shape[0], WGMMA.rows * down), WGMMA.depth(a.dtype)
    steps = range(0, a.shape[1], depth)
    skips_panels = ways > 1 and panels.minor == 1 and panels.swizzle > 0 and panels.width == stride
    right = Descriptors(e, b, 0, skip=ways if skips_panels else 1)
    if ways > 1:
        right.move_to_part((0, stride), code.op("udiv", warpgroup, down))
    left = None
    if a.is_tile:
        corners = [(row, k) for row in slabs for k in steps]
        words: Registers = {(*at, i): word for at in corners for i, word in enumerate(_a_words(e, a, *at))}
        words = _through(e, "", _copied(e, words) if op.get("refresh") else words)
    else:
        slab = warpgroup if ways == 1 else code.op("urem", warpgroup, down)
        left = Descriptors(e, a, 1)
        left.move_to_part((WGMMA.rows, 0), slab)
    # B takes the sign: where a register of A is a constant, ptxas negates A's words as if they were integers.
    options = "" if a.dtype.is_integer else f", 1, {-1 if op.get('subtracts') else 1}"
    if a.dtype.bits == 16:
        options += "".join(f", {int(not side.k_major)}" for side in (left, right) if side)
    types = ".".join(
        ["s32" if acc.dtype.is_integer else "f32", *(MMA_TYPES.get(x.dtype, x.dtype.short) for x in (a, b))]
    )

    groups = _column_groups(e, op, skips_panels)
    from_zero = acc.constant == 0
    sums = {} if from_zero else e[acc]
    if op.get("detach"):
        sums = {at: code.asm("mov.b32 $0, $1;", [x], [x.type])[0] for at, x in sums.items()}
    orders = {
        (row, group[0]): [(row + 8 * (x >> 1), first + (x & 1)) for first in group for x in range(4)]
        for row in slabs
        for group in groups
    }
    places = [at for order in orders.values() for at in order]
    args: list[Reg] = []

    def operand(value: Reg) -> int:
        args.append(value)
        return len(places) + len(args) - 1

    # They all make one statement, as LLVM's time grows with each register that a statement returns.
    texts = ["wgmma.fence.sync.aligned;"]
    for k in steps:
        for (row, column), order in orders.items():
            text = right.define("right", operand(right.low), (k, column))
            text += left.define("left", operand(left.low), (row, k)) if left else ""
            first = "left" if left else f"{{{', '.join(f'${operand(words[row, k, i])}' for i in range(4))}}}"
            keeps = f"${operand(e[accumulate[0]])}" if k == 0 and accumulate else int(k > 0 or not from_zero)
            sums_in = placeholders(places.index(order[0]), len(order))
            text += f"wgmma.mma_async.sync.aligned.m64n{2 * len(order)}k{depth}.{types} {{{sums_in}}}, "
            texts.append(f"{{\n{text}{first}, right, {keeps}{options};\n}}")
    if from_zero:
        updated = code.asm("\n".join(texts), args, [storage(acc.dtype)] * len(places))
    else:
        updated = code.asm("\n".join(texts), args, tied=[sums[at] for at in places])
    sums = dict(zip(places, updated, strict=True))
    code.asm("wgmma.commit_group.sync.aligned;")
    return e[acc] | sums


@emits("wgmma_wait")
def wgmma_wait(e: Emitter, op: Op) -> list[Registers]:
    tiles = [e[tile] for tile in op.operands]
    flying = [register for tile in tiles for register in tile.values()]
    landed = iter(e.code.asm(f"wgmma.wait_group.sync.aligned {op['pending']};", tied=flying))
    return [{at: next(landed) for at in tile} for tile in tiles]


@emits("renew")
def renew(e: Emitter, op: Op) -> Registers:
    """A product with a 1 that ptxas cannot see, which takes half the time of `_copied`."""
    code, sums = e.code, e[op.operands[0]]
    (clock,) = code.asm("mov.u32 $0, %clock;", outputs=["i32"])
    (one,) = code.asm("bfind.u32 $0, $1;", [code.op("or", code.op("and", clock, 1), 2)], ["i32"])
    is_integer = op.result.dtype.is_integer
    one = one if is_integer else code.asm("cvt.rn.f32.u32 $0, $1;", [one], ["float"])[0]
    text = f"mul.{'lo.s32' if is_integer else 'rn.f32'} $0, $1, $2;"
    return {at: code.asm(text, [x, one], [x.type])[0] if at[1] < op["columns"] else x for at, x in sums.items()}


@emits("settle")
def settle(e: Emitter, op: Op) -> None:
    """LLVM must have the registers here, and ptxas moves no arithmetic past a branch that it cannot decide."""
    text = "{\n.reg .pred stays;\n.reg .b32 now;\nagain:\nmov.u32 now, %clock;\nsetp.eq.u32 stays, now, 1;\n"
    e.code.asm(text + "@stays bra.uni again;\n}", [x for tile in op.operands for x in e[tile].values()])
