"""Instructions by which the lanes of a warp exchange values. None orders the lanes' accesses."""

import numpy as np

from tmajit.ir.errors import KernelFault

from ..decode import Form, decodes
from ..formats import INTEGER_REDUCTIONS, float_extreme
from ..instruction import Reader
from ..lanes import ALL_BITS, LANE_IDS, WARP_SIZE, Lanes, bits_of, holds_everywhere, lanes_of
from ..machine import Run, Warp
from ..syntax import SINK, Group, Operand

_LANE_BITS = (1 << LANE_IDS).astype(np.uint32)


def _members(form: Form, operand: Operand) -> Reader:
    form.need("sync")
    form.instruction.members = form.reader(operand, "b32")
    return form.instruction.members


def teams(masks: np.ndarray, lanes: Lanes) -> list[Lanes]:
    """The groups that the running lanes form by their member masks."""
    found = []
    for mask in set(masks[lanes.index].tolist()):
        team = lanes if mask == ALL_BITS and holds_everywhere(masks == mask) else lanes.where(masks == mask)
        if team.bits != lanes.bits & mask:
            raise KernelFault(f"the member mask {mask:#010x} must name exactly the lanes that pass it")
        found.append(team)
    return found


def _value_and_predicate(form: Form, destination: Operand) -> tuple[Operand, ...]:
    return form.items(destination, 2) if isinstance(destination, Group) else (destination, SINK)


@decodes("shfl")
def _shuffle(form: Form) -> Run:
    mode = form.need("up", "down", "bfly", "idx")
    destination, source, lane, bounds, mask = form.operands(5)
    _members(form, mask)
    value_target, valid_target = _value_and_predicate(form, destination)
    write, write_valid = form.writer(value_target, form.need("b32")), form.writer(valid_target, "pred")
    read, read_lane, read_bounds = (form.reader(operand, "b32") for operand in (source, lane, bounds))

    def route(amount: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        amount, segment = amount & 31, bounds >> 8 & 31
        limit = LANE_IDS & segment | bounds & 31 & ~segment
        if mode == "idx":
            origin = LANE_IDS & segment | amount & ~segment
        else:
            origin = {"up": np.subtract, "down": np.add, "bfly": np.bitwise_xor}[mode](LANE_IDS, amount)
        valid = origin >= limit if mode == "up" else origin <= limit
        return np.where(valid, origin, LANE_IDS), valid

    fixed = route(read_lane([]), read_bounds([])) if isinstance(lane, int) and isinstance(bounds, int) else None

    def run(warp: Warp, lanes: Lanes) -> None:
        origin, valid = fixed or route(read_lane(warp.registers), read_bounds(warp.registers))
        values = read(warp.registers)[origin]
        if lanes.bits != ALL_BITS:  # a lane that takes no part gives an undefined value
            values[~lanes.mask[origin]] = 0x7FFD_7FFD
        write(warp, lanes, values)
        write_valid(warp, lanes, valid)
        # Cooperative groups let one lane acquire and pass the news on by a shuffle, for which the ISA wants a barrier.
        if warp.knowledge.private and not warp.launch.strict:
            warp.knowledge.learn(lanes, warp.knowledge.learnt_by_any(lanes))

    return run


@decodes("vote")
def _vote(form: Form) -> Run:
    mode = form.need("all", "any", "uni", "ballot")
    destination, source, mask = form.operands(3)
    members, read = _members(form, mask), form.reader(source, "pred")
    write = form.writer(destination, form.need("b32" if mode == "ballot" else "pred"))

    def run(warp: Warp, lanes: Lanes) -> None:
        ballot = bits_of(read(warp.registers).tobytes())
        for team in teams(members(warp.registers), lanes):
            ayes = ballot & team.bits
            outcomes = {"all": ayes == team.bits, "any": ayes != 0, "uni": ayes in (0, team.bits)}
            write(warp, team, np.full(WARP_SIZE, outcomes.get(mode, np.uint32(ayes))))

    return run


@decodes("elect")
def _elect(form: Form) -> Run:
    destination, mask = form.operands(2)
    members = _members(form, mask)
    lane_target, predicate_target = form.items(destination, 2)
    write_lane, write_predicate = form.writer(lane_target, "u32"), form.writer(predicate_target, "pred")

    def run(warp: Warp, lanes: Lanes) -> None:
        for team in teams(members(warp.registers), lanes):
            leader = team.members[0]
            write_lane(warp, team, np.full(WARP_SIZE, leader, np.uint32))
            write_predicate(warp, team, lanes_of(1 << leader).mask)

    return run


@decodes("redux")
def _reduce(form: Form) -> Run:
    op, type_name = form.need(*INTEGER_REDUCTIONS), form.need("u32", "s32", "b32", "f32")
    destination, source, mask = form.operands(3)
    members, read, write = _members(form, mask), form.reader(source, type_name), form.writer(destination, type_name)
    magnitude, keep_nan = (type_name == "f32" and form.flag(modifier) for modifier in ("abs", "NaN"))
    if type_name == "f32" and op not in ("min", "max"):
        raise form.error("redux takes only .min and .max on .f32")

    def reduce(values: np.ndarray) -> np.generic:
        if type_name != "f32":
            return INTEGER_REDUCTIONS[op].reduce(values, dtype=values.dtype)
        values = np.resize(np.abs(values) if magnitude else values, WARP_SIZE)
        while len(values) > 1:
            values = float_extreme(values[0::2], values[1::2], op == "max", keep_nan)
        return values[0]

    def run(warp: Warp, lanes: Lanes) -> None:
        values = read(warp.registers)
        for team in teams(members(warp.registers), lanes):
            write(warp, team, np.full(WARP_SIZE, reduce(values[team.index])))

    return run


@decodes("match")
def _match(form: Form) -> Run:
    needs_all = form.need("any", "all") == "all"
    destination, source, mask = form.operands(3)
    members, read = _members(form, mask), form.reader(source, form.need("b32", "b64"))
    mask_target, predicate_target = _value_and_predicate(form, destination)
    write, write_predicate = form.writer(mask_target, "b32"), form.writer(predicate_target, "pred")

    def run(warp: Warp, lanes: Lanes) -> None:
        values = read(warp.registers)
        for team in teams(members(warp.registers), lanes):
            alike = (((values[:, None] == values) & team.mask) * _LANE_BITS).sum(axis=1, dtype=np.uint32)
            write(warp, team, alike * (alike == team.bits) if needs_all else alike)
            write_predicate(warp, team, alike == team.bits)

    return run


@decodes("activemask")
def _active_mask(form: Form) -> Run:
    write = form.writer(form.operands(1)[0], form.need("b32"))
    return lambda warp, lanes: write(warp, lanes, np.full(WARP_SIZE, lanes.bits, np.uint32))
