"""Blackwell's asynchronous MMA and copy into tensor memory, and the commit that signals their end."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tmajit.ir.errors import KernelFault

from .. import reports
from ..accesses import async_access, reach, shared_owner, track
from ..decode import Form, decodes
from ..lanes import Lanes, lanes_of
from ..machine import Cta, Run, Warp
from ..mma_operands import (
    K_BYTES,
    PADDED_E2M1,
    WIDENED_E2M1,
    operand_cells,
    operand_matrix,
    product,
    rounded,
    size_of,
    values_of,
    wide_atom_cells,
)
from ..shadow_memory import CELL, Kind
from ..syntax import Address, Group
from ..vector_clocks import AGENT_BITS, EVERY_ROW, NOTHING, ORDERED, Clock, advanced, knows, meet
from .block_scales import SCALED_KINDS, scaled, scales_in, take_scale_count
from .instruction_descriptor import KINDS, Scaling, Shape, decode_shape
from .mbarriers import Mbarrier, mbarrier_in
from .tensor_memory import (
    BAND,
    COLUMNS,
    LANES,
    UNDEFINED_HALF,
    TensorMemory,
    TensorStreams,
    needs_blackwell,
    pair_of,
    take_cta_group,
    tensor_access,
)

_SWIZZLE_SPANS = {0: 0, 2: 128, 4: 64, 6: 32}
_WIDE_ATOM = 1
_QUADRANT = 32  # lanes
_LANE_NUMBERS = np.arange(LANES)


def _cells(descriptor: int, rows: int, element_size: int, transposed: bool) -> np.ndarray:
    if descriptor >> 46 & 7 != 1 or descriptor >> 52 & 0x1FF:
        raise KernelFault(f"the matrix descriptor {descriptor:#018x} must hold 1 in bits 46-48 and 0 in bits 52-60")
    code = descriptor >> 61
    if transposed and element_size == 4 and code == _WIDE_ATOM:
        return wide_atom_cells(descriptor, rows)
    if code not in _SWIZZLE_SPANS or (transposed and element_size == 4):
        raise KernelFault(
            f"the matrix descriptor {descriptor:#018x} has the swizzle code {code}: MN-major tf32 needs {_WIDE_ATOM}, "
            f"and every other operand one of {tuple(_SWIZZLE_SPANS)}"
        )
    return operand_cells(descriptor, _SWIZZLE_SPANS[code], rows, element_size, transposed)


class Pipeline(NamedTuple):
    """What two MMAs must share to write in the order of their issue (PTX ISA, "Pipelined tcgen05 Instructions")."""

    accumulator: int
    m: int
    n: int
    kind: str


def _writers(cta: Cta) -> dict[int, Pipeline | None]:
    """By their time, the MMAs and the copies (None) that have written this CTA's tensor memory."""
    return {}


def _read_as_scales(cta: Cta) -> np.ndarray:
    """For each column, whether an MMA has read it as scales since a copy last wrote it."""
    return np.zeros(COLUMNS, bool)


@dataclass
class Issue:
    """One thread's issue of an MMA or a copy."""

    warp: Warp
    pipeline: Pipeline | None  # None for a copy
    time: int
    agent: int
    known: Clock
    queued: Clock
    replaces_scales: bool = False

    def read_shared(self, cta: Cta, cells: np.ndarray) -> np.ndarray:
        reach(self.warp, cta, self.known, self.time << AGENT_BITS | self.agent)
        cta.shared.check(cells, CELL, False)
        access = async_access(self.warp, Kind.READ, self.time, self.agent, self.known, "shared")
        track(self.warp, cta.shared, access, cells, CELL)
        return cta.shared.read(cells, CELL)

    def touch(self, cta: Cta, lanes: np.ndarray, column: int, width: int, *kinds: Kind) -> TensorMemory:
        memory = cta.state(TensorMemory)
        entries = memory.entries(lanes[::BAND] // BAND, np.arange(column, column + width))
        self._check_pipeline(memory, entries, Kind.WRITE in kinds)
        for kind in kinds:
            access = tensor_access(self.warp, kind, self.time, self.agent, self.known, self.queued)
            track(self.warp, memory, access, entries, CELL)
        return memory

    def read_scales(self, cta: Cta, address: int, rows: int, scaling: Scaling, position: int) -> np.ndarray:
        """Row r has its word in column r // 32, in lane r % 32 of every quadrant (PTX ISA, "Scale Factor A ID")."""
        if address >> 16:
            raise KernelFault(f"an MMA's scales must start at lane 0, got lane {address >> 16}")
        width = -(-rows // _QUADRANT)
        cells = self.touch(cta, _LANE_NUMBERS, address, width, Kind.READ).cells[:, address : address + width]
        cta.state(_read_as_scales)[address : address + width] = True
        words = cells.reshape(-1, _QUADRANT, width).transpose(0, 2, 1).reshape(-1, _QUADRANT * width)[:, :rows]
        if (words != words[0]).any():
            raise KernelFault(
                f"the scales of an MMA's {'AB'[position]} differ between the four quadrants of tensor memory",
                fix="copy them with tcgen05.cp.32x128b.warpx4, or store them from all four warps",
            )
        return scales_in(words[0], scaling.first_bytes[position], scaling.per_row, scaling.type_name)

    def _check_pipeline(self, memory: TensorMemory, entries: np.ndarray, writes: bool) -> None:
        """Of the unfinished writers, an MMA runs after any copy, and after the MMAs that it is pipelined with."""
        launch, writers = self.warp.launch, memory.cta.state(_writers)
        finished = meet(self.known, self.warp.state(TensorStreams).fenced) if launch.strict else self.known
        for stamp in memory.shadow.writes_outside(finished[ORDERED], entries):
            if stamp >> AGENT_BITS not in writers:
                continue
            earlier = writers[stamp >> AGENT_BITS]
            if self.pipeline and (earlier is None or (writes and earlier == self.pipeline)):
                continue
            if self.replaces_scales and earlier is None:
                continue
            waited = knows(self.known, stamp)
            raise reports.unordered_pair(
                launch.timeline,
                f"race on {memory.describe(entries, CELL)}, between two operations that are not pipelined "
                "(MMAs keep their order only if they have one accumulator, shape and kind)",
                stamp,
                self.time << AGENT_BITS,
                "run tcgen05.fence::after_thread_sync between the wait for the first and the second"
                if waited
                else "run tcgen05.commit after the first, and wait on its mbarrier before the second",
            )
        if writes:
            writers[self.time] = self.pipeline


def _issue(warp: Warp, lane: int, pipeline: Pipeline | None, replaces_scales: bool = False) -> Issue:
    """An MMA queues behind the thread's earlier MMAs and copies, as far as `Issue` finds them pipelined.

    So does a copy over scales that an MMA has read. The ISA does not list that pair, but CUTLASS relies on it.
    """
    streams = warp.state(TensorStreams)
    time = streams.last_issue = warp.tick()
    own = (streams.first_mma if pipeline else streams.first_copy) + lane
    agents = np.array([streams.first_mma, streams.first_copy]) + lane if pipeline or replaces_scales else own
    known = warp.knowledge.of_any(lanes_of(1 << lane))
    return Issue(warp, pipeline, time, own, known, advanced(NOTHING, agents, time), replaces_scales)


def _blocks(shape: Shape, is_paired: bool, first_lane: int) -> list[tuple[np.ndarray, slice]]:
    """The lanes that hold one CTA's rows, for each range of N (PTX ISA, "Data Path Layout Organization")."""
    rows = np.arange(shape.m >> is_paired)
    is_sparse = len(rows) == 64 and not is_paired
    if first_lane not in ((0, BAND) if is_sparse else (0,)):
        raise KernelFault(f"an MMA of {shape.m} rows cannot have an operand that starts at lane {first_lane}")
    if is_sparse:
        return [(first_lane + rows // BAND * 32 + rows % BAND, slice(0, shape.n))]
    if len(rows) == LANES:
        return [(rows, slice(0, shape.n))]
    return [(rows, slice(0, shape.n // 2)), (rows + 64, slice(shape.n // 2, shape.n))]


def _multiply(
    issue: Issue,
    shape: Shape,
    is_paired: bool,
    d: int,
    a: int,
    a_in_tensor_memory: bool,
    b: int,
    keep: float,
    scales: list[int],
) -> None:
    ctas = pair_of(issue.warp.cta) if is_paired else [issue.warp.cta]
    size = size_of(shape.a_type)

    def operand(cta: Cta, descriptor: int, type_name: str, rows: int, transposed: bool) -> np.ndarray:
        data = issue.read_shared(cta, _cells(descriptor, rows, size, transposed))
        return operand_matrix(data, type_name, rows, transposed)

    if a_in_tensor_memory and (shape.a_transposed or a >> 16 != d >> 16):
        raise KernelFault("an A operand in tensor memory must be K-major, and in the same lanes as the accumulator")
    right = np.concatenate([operand(cta, b, shape.b_type, shape.n // len(ctas), shape.b_transposed) for cta in ctas])
    for cta in ctas:
        for lanes, columns in _blocks(shape, is_paired, d >> 16):
            if a_in_tensor_memory:
                cells = issue.touch(cta, lanes, a & 0xFFFF, K_BYTES // 4, Kind.READ).cells
                held_as = WIDENED_E2M1 if shape.a_type == PADDED_E2M1 else shape.a_type
                left = values_of(cells[lanes, a & 0xFFFF : (a & 0xFFFF) + K_BYTES // 4].copy(), held_as)
            else:
                left = operand(cta, a, shape.a_type, len(lanes), shape.a_transposed)
            own_right = right[columns]
            if shape.scaling:  # each CTA of a pair has the scales of its own rows, and of all columns
                left = scaled(left, issue.read_scales(cta, scales[0], len(left), shape.scaling, 0))
                own_right = scaled(own_right, issue.read_scales(cta, scales[1], shape.n, shape.scaling, 1))
            total = product(-left if shape.negates else left, own_right)
            kinds = (Kind.READ, Kind.WRITE) if keep else (Kind.WRITE,)
            cells = issue.touch(cta, lanes, d & 0xFFFF, total.shape[1], *kinds).cells
            place = (lanes, slice(d & 0xFFFF, (d & 0xFFFF) + total.shape[1]))
            is_half = shape.d_type == "f16"
            if keep:
                total += keep * values_of(cells[place].astype(np.uint16) if is_half else cells[place], shape.d_type)
            result = rounded(total, shape.d_type, shape.saturates)
            cells[place] = result.view(np.uint16) | np.uint32(UNDEFINED_HALF) if is_half else result.view(np.uint32)


@decodes("tcgen05.mma")
def _mma(form: Form) -> Run:
    needs_blackwell(form)
    is_paired, kind = take_cta_group(form), form.need(*KINDS)
    scale_count = take_scale_count(form, kind) if kind in SCALED_KINDS else 0
    d, a, b, shape, *rest = form.operands(7) if scale_count else form.operands(5, 6, 7)
    scale_addresses = [form.address(rest.pop(0), "tensor") for _ in range(2 if scale_count else 0)]
    masks = form.items(rest.pop(0), 4 << is_paired) if isinstance(rest[0], Group) and not scale_count else ()
    if len(rest) not in ((1, 2) if kind in ("kind::f16", "kind::tf32") else (1,)):
        raise form.error("tcgen05.mma ends with a predicate and, for f16 and tf32, an optional scale")
    scale = 2.0 ** -min(form.count(rest[1]), 15) if rest[1:] else 1.0
    a_in_tensor_memory = isinstance(a, Address)
    readers = [
        form.address(d, "tensor"),
        form.address(a, "tensor") if a_in_tensor_memory else form.reader(a, "b64"),
        form.reader(b, "b64"),
        form.reader(shape, "b32"),
        form.reader(rest[0], "pred"),
        *(form.reader(mask, "b32") for mask in masks),
    ]

    def run(warp: Warp, lanes: Lanes) -> None:
        for lane in lanes.members:
            d, a, b, descriptor, accumulates, *disabled = (read(warp.registers).item(lane) for read in readers)
            if any(disabled):
                raise KernelFault("the simulator does not model tcgen05.mma with disabled output lanes")
            shape, keep = decode_shape(descriptor, kind, is_paired, scale_count), scale * accumulates
            issue = _issue(warp, lane, Pipeline(d, shape.m, shape.n, kind))
            scales = [read(warp.registers).item(lane) for read in scale_addresses]
            _multiply(issue, shape, is_paired, d, a, a_in_tensor_memory, b, keep, scales)

    return run


# For each shape of tcgen05.cp: the source row of each lane, by the modifier that says how rows are repeated.
_COPY_ROWS: dict[str, dict[str, np.ndarray]] = {
    "128x256b": {},
    "128x128b": {},
    "64x128b": {"warpx2::02_13": _LANE_NUMBERS % 64, "warpx2::01_23": _LANE_NUMBERS // 64 * 32 + _LANE_NUMBERS % 32},
    "32x128b": {"warpx4": _LANE_NUMBERS % 32},
}


@decodes("tcgen05.cp")
def _copy(form: Form) -> Run:
    needs_blackwell(form)
    is_paired, shape = take_cta_group(form), form.need(*_COPY_ROWS)
    rows = _COPY_ROWS[shape][form.need(*_COPY_ROWS[shape])] if _COPY_ROWS[shape] else _LANE_NUMBERS
    height, width = int(rows.max()) + 1, 8 if shape.endswith("256b") else 4
    destination, source = form.operands(2)
    address, read_descriptor = form.address(destination, "tensor"), form.reader(source, "b64")

    def run(warp: Warp, lanes: Lanes) -> None:
        for lane in lanes.members:
            column = address(warp.registers).item(lane)
            columns = slice(column, column + width)
            issue = _issue(warp, lane, None, replaces_scales=bool(warp.cta.state(_read_as_scales)[columns].any()))
            cells = _cells(read_descriptor(warp.registers).item(lane), height, 1, False).reshape(height, 2)
            for cta in pair_of(warp.cta) if is_paired else [warp.cta]:
                data = issue.read_shared(cta, cells[:, : width // 4].ravel()).view(np.uint32).reshape(height, width)
                issue.touch(cta, _LANE_NUMBERS, column, width, Kind.WRITE).cells[:, columns] = data[rows]
                cta.state(_read_as_scales)[columns] = False

    return run


def _signal(warp: Warp, lane: int, barriers: list[Mbarrier]) -> None:
    streams, time = warp.state(TensorStreams), warp.tick()
    agents = np.array([streams.first_mma, streams.first_copy]) + lane
    known = warp.knowledge.of_any(lanes_of(1 << lane))
    finished, stamp = advanced(known, agents, time, EVERY_ROW), time << AGENT_BITS | int(agents[0])
    for barrier in barriers:
        barrier.check_initialised(known, stamp)
        if barrier.cta is not warp.cta:  # the signal follows hard on the last MMA, so that is what the peer must await
            reach(warp, barrier.cta, known, (streams.last_issue or time) << AGENT_BITS | int(agents[0]))

    def arrive() -> None:
        for barrier in barriers:
            barrier.check_phase(finished, stamp)
            barrier.arrive(1, finished, stamp)

    streams.last_commit_due = warp.cluster.later(time, arrive, not_before=streams.last_commit_due)


@decodes("tcgen05.commit")
def _commit(form: Form) -> Run:
    needs_blackwell(form)
    take_cta_group(form)
    form.need("mbarrier::arrive::one")
    form.need("b64")
    space, multicasts = form.take("shared::cluster"), form.flag("multicast::cluster")
    location, *mask = form.operands(1 + multicasts)
    # Triton passes a shared address where the ISA asks for a generic one; only its low 32 bits matter.
    address = form.address(location, space or "shared::cluster")
    read_mask = form.reader(mask[0], "b16") if mask else None

    def run(warp: Warp, lanes: Lanes) -> None:
        ctas = warp.cluster.ctas
        for lane in lanes.members:
            owner, offset = shared_owner(warp, address(warp.registers).item(lane), "shared::cluster")
            chosen = read_mask(warp.registers).item(lane) if read_mask else 1 << owner.rank
            if not chosen or chosen >> len(ctas):
                raise KernelFault(f"the multicast mask {chosen:#b} must pick among the cluster's {len(ctas)} CTAs")
            _signal(warp, lane, [mbarrier_in(cta, offset) for cta in ctas if chosen >> cta.rank & 1])

    return run
