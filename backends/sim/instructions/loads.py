"""Loads and stores by threads, and the instructions that make their addresses."""

import numpy as np

from tmajit.ir.errors import KernelFault

from ..accesses import SHARED_SPACES, SPACES, load, resolve, store
from ..decode import Form, decodes, interleaved
from ..formats import BITS, INTEGERS, STORAGE, UNSIGNED
from ..lanes import ALL_BITS, LANE_IDS, WARP_SIZE, Lanes
from ..machine import Run, Warp
from ..memory import OFFSET_MASK, PIECES, RANK_SHIFT, WINDOW_BITS, WINDOWS, PlainMemory, check_alignment
from ..shadow_memory import CELL, Kind
from ..syntax import Address, Operand
from .atomics import observe, publish, take_ordering

_TYPES = ("b8", "u8", "s8", *BITS, *INTEGERS, "f32", "f64")
_EVICTIONS = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")
_HINTS = (
    "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L2::64B", "L2::128B", "L2::256B",
    *(f"{level}::{eviction}" for level in ("L1", "L2") for eviction in _EVICTIONS),
)  # fmt: skip
SWAP_LOOP_REACH = 64


def _shape(form: Form) -> tuple[str | None, str, int, list[Operand]]:
    """The space, element type, element count and operands of a load or a store."""
    while form.take(*_HINTS):
        pass
    space, type_name = form.take(*SPACES, "param::func"), form.need(*_TYPES)
    count = int((form.take("v2", "v4", "v8") or "v1")[1:])
    operands = form.operands(2 + form.flag("L2::cache_hint"))
    if space == "param::func" or (space == "param" and _names_the_stack(form, operands[form.name != "st"])):
        space = "local"
    return space, type_name, count, operands


def _names_the_stack(form: Form, address: Operand) -> bool:
    """Only a kernel's own parameters are in the parameter space. Those of calls lie in stack frames."""
    if form.routine is not form.program.kernel:
        return True
    name = address.base.text if isinstance(address, Address) and address.base else ""
    return form.statement.scope.variable(name) in form.routine.frame


def _pieces(addresses: np.ndarray, lanes: Lanes, size: int, space: str | None) -> tuple[np.ndarray, np.ndarray]:
    """The address and the lane of each piece of at most 16 bytes."""
    addresses = addresses[lanes.index]
    check_alignment(addresses, size, space or "generic")
    if size <= CELL:
        return addresses, lanes.ids
    return (addresses[:, None] + np.arange(0, size, CELL)).ravel(), lanes.ids.repeat(size // CELL)


def _seeds_a_swap_loop(form: Form, address: Operand) -> bool:
    """LLVM starts a compare-and-swap loop with an ordinary load, whose value the swap then verifies."""
    for statement in form.routine.function.statements[form.index + 1 : form.index + SWAP_LOOP_REACH]:
        if isinstance(address, Address) and address in statement.operands:
            return statement.opcode.startswith("atom") and ".cas" in statement.opcode
    return False


@decodes("ld", "ldu")
def _load(form: Form) -> Run:
    ordering = take_ordering(form)
    space, type_name, count, operands = _shape(form)
    writers = [form.writer(item, type_name) for item in form.items(operands[0], count)]
    address = form.address(operands[1], space)
    element = UNSIGNED[STORAGE[type_name].itemsize]
    size = element.itemsize * count
    piece = min(size, CELL)
    kind = None if _seeds_a_swap_loop(form, operands[1]) else Kind.POLL if ordering else Kind.READ

    def run(warp: Warp, lanes: Lanes) -> None:
        addresses, lane_ids = _pieces(address(warp.registers), lanes, size, space)
        data = np.empty(len(addresses), PIECES[piece])
        for target in resolve(warp, space, addresses):
            if ordering and not isinstance(target[0], PlainMemory):
                target[0].check(target[1], piece, False)
                observe(warp, lanes, target, target[0].read(target[1], piece), ordering)
            data[target[2]] = load(warp, target, lane_ids[target[2]], piece, kind)
        if count == 1 and lanes.bits == ALL_BITS:
            writers[0](warp, lanes, data)
            return
        columns = np.zeros((count, WARP_SIZE), element)
        columns[:, lanes.index] = data.view(element).reshape(-1, count).T
        for write, column in zip(writers, columns, strict=True):
            write(warp, lanes, column)

    return run


@decodes("st")
def _store(form: Form) -> Run:
    ordering = take_ordering(form)
    space, type_name, count, operands = _shape(form)
    address = form.address(operands[0], space)
    readers = [form.reader(item, type_name) for item in form.items(operands[1], count)]
    size = STORAGE[type_name].itemsize * count
    piece = PIECES[min(size, CELL)]
    form.instruction.is_plain_store = True

    def run(warp: Warp, lanes: Lanes) -> None:
        addresses, lane_ids = _pieces(address(warp.registers), lanes, size, space)
        columns = [read(warp.registers)[lanes.index] for read in readers]
        data = (columns[0] if count == 1 else interleaved(columns)).view(piece)
        for target in resolve(warp, space, addresses):
            store(warp, target, lane_ids[target[2]], data[target[2]], Kind.UPDATE if ordering else Kind.WRITE)
            if ordering:
                publish(warp, lanes, target, ordering, continues=False)

    return run


@decodes("ldmatrix", "stmatrix")
def _matrix_access(form: Form) -> Run:
    """Lane 8j + r gives the address of row r of matrix j. Register j of lane l holds two elements of row l // 4."""
    form.aligned()
    form.need("m8n8")
    form.need("b16")
    count, transposes = int(form.need("x1", "x2", "x4")[1:]), form.flag("trans")
    space, loads = form.take("shared", "shared::cta"), form.name == "ldmatrix"
    operands = form.operands(2)
    address, fragments = form.address(operands[loads], space), form.items(operands[not loads], count)
    writers = [form.writer(item, "b32") for item in fragments] if loads else []
    readers = [] if loads else [form.reader(item, "b32") for item in fragments]
    lane_ids = LANE_IDS[: 8 * count]
    form.instruction.is_plain_store = not loads

    def arranged(data: np.ndarray) -> np.ndarray:
        return data.view(np.uint16).reshape(count, 8, 8).transpose(0, 2, 1).ravel() if transposes else data

    def run(warp: Warp, lanes: Lanes) -> None:
        if lanes.bits != ALL_BITS:
            raise KernelFault(f"{form.name} needs all {WARP_SIZE} lanes of the warp")
        addresses = address(warp.registers)[: 8 * count]
        check_alignment(addresses, CELL, "shared")
        target, *others = resolve(warp, space, addresses)
        if others or target[3] is not warp.cta:
            raise KernelFault(f"{form.name} works only on the CTA's own shared memory")
        if loads:
            matrices = arranged(load(warp, target, lane_ids, CELL)).view(np.uint32).reshape(count, WARP_SIZE)
            for write, matrix in zip(writers, matrices, strict=True):
                write(warp, lanes, matrix)
        else:
            data = arranged(np.concatenate([read(warp.registers) for read in readers]))
            store(warp, target, lane_ids, data.view(PIECES[CELL]))

    return run


def _window(form: Form) -> int:
    return WINDOWS[form.need(*SPACES).split("::")[0]] << WINDOW_BITS


@decodes("cvta")
def _convert_address(form: Form) -> Run:
    to_space, window = form.flag("to"), np.uint64(_window(form))
    return form.elementwise((lambda a: a - window) if to_space else (lambda a: a + window), *[form.need("u64")] * 2)


@decodes("isspacep")
def _test_space(form: Form) -> Run:
    own_only = "shared" in form.modifiers or "shared::cta" in form.modifiers
    window = _window(form)
    destination, source = form.operands(2)
    write, read = form.writer(destination, "pred"), form.reader(source, "u64")
    shift = RANK_SHIFT if own_only else WINDOW_BITS
    return lambda warp, lanes: write(
        warp, lanes, read(warp.registers) >> shift == (window | warp.cta.rank << RANK_SHIFT) >> shift
    )


@decodes("mapa")
def _map_to_peer(form: Form) -> Run:
    form.flag("shared::cluster")
    type_name = form.need("u32", "u64")
    ranks = STORAGE[type_name].type(0xFFFF_FFFF ^ OFFSET_MASK)
    return form.elementwise(
        lambda address, rank: address & ~ranks | rank.astype(address.dtype) << RANK_SHIFT, type_name, type_name, "u32"
    )


@decodes("getctarank")
def _rank_of_address(form: Form) -> Run:
    form.take(*SHARED_SPACES)
    return form.elementwise(lambda address: address.astype(np.uint32) >> RANK_SHIFT, "u32", form.need("u32", "u64"))
