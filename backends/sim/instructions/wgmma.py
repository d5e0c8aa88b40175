"""wgmma: Hopper's asynchronous MMA of a warpgroup.

The four warps meet at each MMA, and the last to come computes it. The meeting orders none of their accesses.
"""

import re
from dataclasses import dataclass
from functools import reduce

import numpy as np

from tmajit.ir.errors import KernelFault

from .. import reports
from ..accesses import async_access, track
from ..decode import Form, decodes, uniform
from ..formats import STORAGE
from ..instruction import Instruction
from ..lanes import ALL_BITS, WARP_SIZE, Lanes
from ..machine import Cta, Run, Wait, Warp
from ..mma_operands import K_BYTES, operand_cells, operand_matrix, product, rounded, values_of
from ..shadow_memory import CELL, Kind
from ..syntax import Group
from ..vector_clocks import AGENT_BITS, ANY_PROXY, NOTHING, advanced, meet

WARPS = 4
M = 64
_SWIZZLE_SPANS = (0, 128, 64, 32)
# For each input type: the types that the other input may have, and those of the accumulator.
_TYPES = {
    "f16": (("f16",), ("f32", "f16")),
    "bf16": (("bf16",), ("f32",)),
    "tf32": (("tf32",), ("f32",)),
    **dict.fromkeys(("e4m3", "e5m2"), (("e4m3", "e5m2"), ("f32", "f16"))),
    **dict.fromkeys(("s8", "u8"), (("s8", "u8"), ("s32",))),
}


class Warpgroup:
    def __init__(self, cta: Cta, first_warp: int) -> None:
        self.warps = cta.warps[first_warp : first_warp + WARPS]
        self.agent = cta.cluster.agents.one()
        self.waiting: list[tuple[Instruction, tuple[int, ...]]] = []  # what each warp that has come wants to run
        self.last_issued = 0


def _warpgroups(cta: Cta) -> list[Warpgroup]:
    return [Warpgroup(cta, first) for first in range(0, len(cta.warps), WARPS)]


class WarpMmas:
    def __init__(self, warp: Warp) -> None:
        self.group = warp.cta.state(_warpgroups)[warp.index // WARPS]
        self.has_fenced = False
        self.commits: list[int] = []  # for each unfinished group, the time of its last MMA


def check_registers_in_flight(warp: Warp, instruction: Instruction) -> None:
    """Called when an instruction names a register of an unfinished MMA."""
    in_flight = warp.in_flight
    if instruction.opcode.startswith("wgmma"):
        # An MMA may go on accumulating in place, but its inputs and outputs must not be another's outputs and inputs.
        culprits = [slot for slot in instruction.reads - instruction.writes if in_flight.get(slot, 0) > 0]
        culprits += [slot for slot in instruction.writes & in_flight.keys() if in_flight[slot] < 0]
    elif instruction.opcode.startswith("mov") and len(instruction.reads) == 1 and instruction.reads <= in_flight.keys():
        # LLVM renames tied operands with moves, which ptxas coalesces: the new name is in flight too.
        (source,) = instruction.reads
        if in_flight[source] > 0:
            in_flight.update(dict.fromkeys(instruction.writes, in_flight[source]))
        return
    else:
        culprits = [slot for slot in instruction.reads if in_flight.get(slot, 0) > 0]
        culprits += [slot for slot in instruction.writes if slot in in_flight]
    if culprits:
        slot = min(culprits)
        raise reports.unordered_pair(
            warp.launch.timeline,
            f"race on register {warp.launch.program.register_names[slot]}, "
            f"{'the accumulator' if in_flight[slot] > 0 else 'an input'} of an MMA that may still be running",
            abs(in_flight[slot]) << AGENT_BITS,
            warp.tick() << AGENT_BITS,
            "commit the MMA and wait for it (wgmma.wait_group) before touching its registers",
        )


def _collective(form: Form) -> None:
    form.needs_target("wgmma", "sm_90a")
    form.aligned()


@decodes("wgmma.fence")
def _fence(form: Form) -> Run:
    _collective(form)
    form.operands(0)

    def run(warp: Warp, lanes: Lanes) -> None:
        warp.state(WarpMmas).has_fenced = True

    return run


@decodes("wgmma.commit_group")
def _commit(form: Form) -> Run:
    _collective(form)
    form.operands(0)

    def run(warp: Warp, lanes: Lanes) -> None:
        mmas = warp.state(WarpMmas)
        mmas.commits.append(mmas.group.last_issued)

    return run


@decodes("wgmma.wait_group")
def _wait(form: Form) -> Run:
    _collective(form)
    pending = form.count(form.operands(1)[0])

    def run(warp: Warp, lanes: Lanes) -> None:
        mmas = warp.state(WarpMmas)
        finished = len(mmas.commits) - pending
        if finished > 0:
            time = mmas.commits[finished - 1]
            del mmas.commits[:finished]
            warp.knowledge.learn(lanes, advanced(NOTHING, mmas.group.agent, time, ANY_PROXY))
            warp.in_flight = {slot: issued for slot, issued in warp.in_flight.items() if abs(issued) > time}

    return run


@dataclass
class Mma:
    """One wgmma instruction. Register fragments are arrays of [warp, register, lane, element]."""

    n: int
    a_type: str
    b_type: str
    d_type: str
    accumulator: list[int]
    a_registers: list[int]  # empty if A is in shared memory
    sign: int = 1
    a_transposed: bool = False
    b_transposed: bool = False
    saturates: bool = False

    def issue(self, warp: Warp, group: Warpgroup, accumulates: bool, descriptors: list[int]) -> None:
        time = group.last_issued = warp.tick()
        clock = reduce(meet, [member.knowledge.of_warp() for member in group.warps])
        access = async_access(warp, Kind.READ, time, group.agent, clock, "shared")
        shared, size = warp.cta.shared, STORAGE[self.a_type].itemsize

        def operand(descriptor: int, type_name: str, rows: int, transposed: bool) -> np.ndarray:
            cells = operand_cells(descriptor, _SWIZZLE_SPANS[descriptor >> 62], rows, size, transposed)
            shared.check(cells, CELL, False)
            track(warp, shared, access, cells, CELL)
            return operand_matrix(shared.read(cells, CELL), type_name, rows, transposed)

        if self.a_registers:
            # Registers 0 and 1 hold rows 0-7 and 8-15 of the first half of K; lane l has row l // 4.
            fragments = values_of(_gather(group, self.a_registers), self.a_type).reshape(WARPS, 2, 2, 8, -1)
            a = fragments.transpose(0, 2, 3, 1, 4).reshape(M, -1)
        else:
            a = operand(descriptors[0], self.a_type, M, self.a_transposed)
        b = operand(descriptors[-1], self.b_type, self.n, self.b_transposed)
        total = self._as_fragments(product(a if self.sign > 0 else -a, b))
        if accumulates:
            total = total + values_of(_gather(group, self.accumulator), self.d_type).reshape(total.shape)
        results = np.ascontiguousarray(rounded(total, self.d_type, self.saturates)).reshape(-1)
        if self.d_type == "f16":
            results = results.view(np.uint32)
        in_flight = dict.fromkeys(self.a_registers, -time) | dict.fromkeys(self.accumulator, time)
        for member, fragment in zip(group.warps, results.reshape(WARPS, -1, WARP_SIZE), strict=True):
            registers = member.registers
            for slot, value in zip(self.accumulator, fragment, strict=True):
                registers[slot] = value
            member.in_flight.update(in_flight)

    def _as_fragments(self, matrix: np.ndarray) -> np.ndarray:
        # Axes: warp, half of its 16 rows, row, block of 8 columns, pair of columns, column.
        blocks = matrix.reshape(WARPS, 2, 8, self.n // 8, 4, 2)
        return blocks.transpose((0, 3, 1, 2, 4, 5) if self.d_type == "f16" else (0, 3, 1, 5, 2, 4))


def _gather(group: Warpgroup, slots: list[int]) -> np.ndarray:
    return np.frombuffer(
        b"".join([warp.registers[slot].tobytes() for warp in group.warps for slot in slots]), np.uint32
    )


def _take_shape(form: Form, a_type: str) -> int:
    depth = K_BYTES // STORAGE[a_type].itemsize
    for modifier in form.modifiers:
        if match := re.fullmatch(rf"m{M}n(\d+)k{depth}", modifier):
            form.take(modifier)
            n = int(match[1])
            if n in range(8, 257, 8) and not (a_type in ("s8", "u8") and n > 24 and n % 16):
                return n
    raise form.error(f"wgmma on .{a_type} has shapes m{M}nNk{depth}, with N up to 256 in steps of 8 (integers: 16)")


@decodes("wgmma.mma_async")
def _multiply(form: Form) -> Run:
    _collective(form)
    d_type, a_type = form.need("f32", "f16", "s32"), form.need(*_TYPES)
    b_type, n = form.need(*_TYPES[a_type][0]), _take_shape(form, a_type)
    if d_type not in _TYPES[a_type][1]:
        raise form.error(f"wgmma cannot accumulate .{a_type} in .{d_type}")
    from_registers = any(isinstance(operand, Group) for operand in form.statement.operands[1:2])
    scales = 0 if d_type == "s32" else 2
    transposes = 2 - from_registers if a_type in ("f16", "bf16") else 0
    d, a, b, scale_d, *immediates = form.operands(4 + scales + transposes)
    options = [form.constant(operand) for operand in immediates]
    if not set(options[:scales]) <= {1, -1} or not set(options[scales:]) <= {0, 1}:
        raise form.error("wgmma takes scales of 1 or -1, and transposition flags of 0 or 1")
    mma = Mma(
        n,
        a_type,
        b_type,
        d_type,
        accumulator=[
            form.register(item, "b32", written=True) for item in form.items(d, n // (4 if d_type == "f16" else 2))
        ],
        a_registers=[form.register(item, "b32") for item in form.items(a, 4)] if from_registers else [],
        sign=options[0] * options[1] if scales else 1,
        a_transposed=transposes == 2 and bool(options[-2]),
        b_transposed=transposes > 0 and bool(options[-1]),
        saturates=d_type == "s32" and form.flag("satfinite"),
    )
    readers = [form.reader(scale_d, "pred"), *(form.reader(operand, "b64") for operand in [a, b][from_registers:])]

    def run(warp: Warp, lanes: Lanes) -> Wait | None:
        mmas = warp.state(WarpMmas)
        group = mmas.group
        if len(group.warps) < WARPS or lanes.bits != ALL_BITS:
            raise KernelFault(f"wgmma needs a whole warpgroup of {WARPS * WARP_SIZE} threads")
        if not mmas.has_fenced:
            raise KernelFault("a warp must run wgmma.fence before its first wgmma")
        values = tuple(uniform(read(warp.registers), lanes, "each descriptor of a wgmma") for read in readers)
        group.waiting.append((form.instruction, values))
        if group.waiting[0] != group.waiting[-1]:
            raise KernelFault("the four warps of a warpgroup must run the same wgmma with the same descriptors")
        if len(group.waiting) == WARPS:
            group.waiting = []
            mma.issue(warp, group, bool(values[0]), list(values[1:]))
            return None
        before = group.last_issued
        return Wait(lambda: group.last_issued != before, lambda: "for the other warps of the warpgroup to issue an MMA")

    return run
