"""Blocks, loops, roles and the other structure of a kernel."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from tmajit.backends.ptx.code import Reg, integer
from tmajit.backends.ptx.emitter import RULES, Emitter, Role, emits, in_pairs, storage, vectors
from tmajit.backends.ptx.tiles import registers_of
from tmajit.ir.core import Block, Op, Value
from tmajit.ir.dtypes import bool_
from tmajit.ir.hardware.targets import REGISTERS_PER_SM
from tmajit.ir.layouts import WARP, WARPGROUP, Index
from tmajit.ir.ops import OPS
from tmajit.ir.types import Global, Tile

FIRST_LOCATION = 10  # metadata numbers below this belong to the module's header
_FIRST_TURN_BARRIER = 8
_BY_THREAD = ("arange", "shared_load", "shared_store", "load", "store", "gather", "scatter", "take", "put", "atomic")
_SPECIAL_REGISTERS = {"block_index": "ctaid", "block_count": "nctaid"}


def emit_ops(e: Emitter, ops: Sequence[Op]) -> None:
    roles: list[Op] = []
    for op in ops:
        if op.name == "role":
            roles.append(op)
            continue
        if roles and (op.blocks or not OPS[op.name].pure):
            _dispatch(e, roles)
            roles = []
        if op.name != "yield":
            _emit(e, op)
    _dispatch(e, roles)


def _emit(e: Emitter, op: Op) -> None:
    outer = e.code.debug
    if op.loc:
        e.code.debug = f", !dbg !{e.locations.setdefault(op.loc, FIRST_LOCATION + len(e.locations))}"
    loop, e.loop = e.loop, op if op.name in ("for", "while") else e.loop
    if loop and op.name in _BY_THREAD and loop.get("afresh"):
        with e.afresh():
            results = RULES[op.name](e, op)
    else:
        results = RULES[op.name](e, op)
    e.loop = loop
    if op.results:
        for value, emitted in zip(op.results, results if isinstance(results, list) else [results], strict=True):
            e.define(value, emitted)
    e.code.debug = outer


def _packing(e: Emitter, value: Value) -> tuple[list[Index], int]:
    """Narrow elements cross a loop's back edge in whole registers: their order, and how many share one."""
    if value.is_tile and value.dtype.bits == 8 and value.dtype is not bool_ and e.target.mma.scope == "warp":
        _, axis, run = value.layout.lanes[0]
        if axis is not None and run == 4 and value.shape[axis] % run == 0 and value.layout.run(axis, run) == run:
            return [at for word in vectors(value.layout, value.shape, axis, run) for at in word], run
    is_packed = value.is_tile and value.dtype.bits == 16 and len(registers_of(value)) % 2 == 0
    return in_pairs(value), 1 + is_packed


def _flatten(e: Emitter, values: Sequence[Value]) -> list[Reg]:
    flat = []
    for value in values:
        order, per_word = _packing(e, value)
        registers = [e.registers(value)[at] for at in order]
        flat += e.pack(registers) if per_word > 1 else registers
    return flat


def _unflatten(e: Emitter, values: Sequence[Value], flat: Iterator[Reg]) -> list[object]:
    emitted: list[object] = []
    for value in values:
        order, per_word = _packing(e, value)
        registers = list(itertools.islice(flat, len(order) // per_word))
        if per_word > 1:
            registers = e.unpack(registers, value.dtype, len(order))
        emitted.append(dict(zip(order, registers, strict=True)))
    return emitted


def _run(e: Emitter, block: Block, args: Sequence[Reg] = ()) -> list[Reg]:
    for arg, emitted in zip(block.args, _unflatten(e, block.args, iter(args)), strict=True):
        e.define(arg, emitted)
    emit_ops(e, block.ops)
    return _flatten(e, block.yielded)


@emits("for")
def for_(e: Emitter, op: Op) -> list[object]:
    start, stop, step, *initial = op.operands
    if op.get("entered"):  # or else the initial values are made twice, once for a loop of no trips
        e.code.statement(f"call void @llvm.assume({e.code.op('icmp slt', e[start], e[stop])})")

    def body(state: list[Reg]) -> list[Reg]:
        carried = _run(e, op.blocks[0], state)
        if op.get("may_pass_end"):
            return [e.code.call("i64", "sadd.sat.i64", state[0], e[step]), *carried]
        return [e.code.op("add nsw", state[0], e[step]), *carried]

    _, *final = e.code.loop(
        _flatten(e, [start, *initial]), lambda state: e.code.op("icmp slt", state[0], e[stop]), body
    )
    return _unflatten(e, op.results, iter(final))


@emits("while")
def while_(e: Emitter, op: Op) -> list[object]:
    _, *final = e.code.loop(
        _flatten(e, op.operands), lambda state: state[0], lambda state: _run(e, op.blocks[0], state[1:])
    )
    return _unflatten(e, op.results, iter(final))


@emits("if")
def if_(e: Emitter, op: Op) -> list[object]:
    merged = e.code.choose(e[op.operands[0]], lambda: _run(e, op.blocks[0]), lambda: _run(e, op.blocks[1]))
    return _unflatten(e, op.results, iter(merged))


def _warps(role: Op) -> int:
    return role["warps"] * role.get("teams", 1)


def _dispatch(e: Emitter, roles: list[Op]) -> None:
    """One branch per role. setmaxnreg needs the branches to exclude each other, and a whole warpgroup to run it."""
    if not roles:
        return
    code, block = e.code, e.role
    every_role = e.kernel.find("role")
    ends = dict(zip(every_role, itertools.accumulate(map(_warps, every_role)), strict=True))
    at_launch = REGISTERS_PER_SM // block.threads // 8 * 8

    def enter(role: Op) -> None:
        first, threads = ends[role] - _warps(role), role["warps"] * WARP
        thread, warp = code.op("sub", block.thread, first * WARP), code.op("sub", block.warp, first)
        barrier = integer("i32", 1 + every_role.index(role))
        turn = code.op("udiv", warp, WARPGROUP // WARP)
        if role.get("teams"):  # such a role comes last, so the barriers after its own are free
            thread, warp = code.op("urem", thread, threads), code.op("urem", warp, role["warps"])
            barrier = code.op("add", turn, barrier)
        e.role = Role(thread, warp, threads, barrier, turn=turn)
        code.asm("// tmajit.role " + (re.sub(r"\W", "_", role["name"], flags=re.ASCII) or "role"))
        emit_ops(e, role.blocks[0].ops)
        e.role = block

    def among(groups: list[list[Op]], outermost: bool) -> None:
        def first_group() -> None:
            if not outermost:
                return enter(groups[0][0])
            if registers := groups[0][0].get("registers"):
                code.asm(f"setmaxnreg.{'inc' if registers > at_launch else 'dec'}.sync.aligned.u32 {registers};")
            among([[role] for role in groups[0]], False)

        if not groups:
            return
        end = ends[groups[0][-1]]
        if len(groups) == 1 and end * WARP % (block.threads if outermost else WARPGROUP) == 0:
            return first_group()
        code.choose(code.op("icmp ult", block.warp, end), first_group, lambda: among(groups[1:], outermost))

    warpgroups: list[list[Op]] = []
    for role in roles:
        if not warpgroups or (ends[role] - _warps(role)) * WARP % WARPGROUP == 0:
            warpgroups.append([])
        warpgroups[-1].append(role)
    if roles and (first := ends[roles[0]] - _warps(roles[0])):
        with code.when(code.op("icmp uge", block.warp, first)):
            among(warpgroups, True)
    else:
        among(warpgroups, True)


@emits("elected")
def elected(e: Emitter, op: Op) -> None:
    code, role = e.code, e.role
    with ExitStack() as branches:
        if not role.elected:
            if role.threads > WARP and not op.get("per_warp"):
                branches.enter_context(code.when(code.op("icmp eq", role.warp, 0)))
            if e.target.has_hopper_instructions:
                branches.enter_context(code.when(code.asm("elect.sync _|$0, 0xffffffff;", outputs=["i1"])[0]))
            else:
                branches.callback(e.rejoin)
                branches.enter_context(code.when(code.op("icmp eq", e.lane, 0)))
        e.role = replace(role, elected=True)
        emit_ops(e, op.blocks[0].ops)
        e.role = role


@emits("sync")
def sync(e: Emitter, op: Op) -> None:
    scope = op["scope"]
    if scope == "cluster" and e.kernel.attrs["cluster"] > 1:
        e.code.asm(f"barrier.cluster.arrive{'.relaxed' if op.get('relaxed') else ''};\nbarrier.cluster.wait;")
    elif scope == "warp" or (scope == "role" and e.role.threads == WARP):
        e.code.asm("bar.warp.sync 0xffffffff;")
    elif scope == "role":
        e.code.asm(f"bar.sync $0, {e.role.threads};", [e.role.barrier])
    else:
        e.code.asm("bar.sync 0;")


@emits("any")
def any_(e: Emitter, op: Op) -> Reg:
    code, found = e.code, integer("i1", 0)
    for tile in op.operands:
        (layout, has_elements), own = e.split_at_edge(tile), integer("i1", 0)
        for at, is_true in e[tile].items():
            own = code.op("or", own, code.all(is_true, e.holds(layout, tile.shape, at)))
        found = code.op("or", found, code.all(own, has_elements))
    return code.asm(f"bar.red.or.pred $0, $1, {e.role.threads}, $2;", [e.role.barrier, found], ["i1"])[0]


@emits("turn_index")
def turn_index(e: Emitter, op: Op) -> Reg:
    assert e.role.turn
    return e.code.resize(e.role.turn, "i64", False)


@emits("take_turn", "pass_turn")
def turn(e: Emitter, op: Op) -> None:
    """Each warpgroup has a named barrier, on which it waits and the one before it arrives."""
    code, whose = e.code, e.role.turn
    assert whose
    if op.name == "pass_turn":
        whose = code.select(
            code.op("icmp eq", whose, op["warpgroups"] - 1), integer("i32", 0), code.op("add", whose, 1)
        )
    verb = "sync" if op.name == "take_turn" else "arrive"
    code.asm(f"bar.{verb} $0, {2 * WARPGROUP};", [code.op("add", whose, _FIRST_TURN_BARRIER)])


@emits("block_index", "block_count", "cluster_rank", "warp_index", "thread_index")
def position(e: Emitter, op: Op) -> Reg:
    code = e.code
    if op.name in _SPECIAL_REGISTERS:
        number = code.call("i32", f"nvvm.read.ptx.sreg.{_SPECIAL_REGISTERS[op.name]}.{'xyz'[op['axis']]}")
    elif op.name == "cluster_rank":
        size = e.kernel.attrs["cluster"]  # clusters lie along x
        number = code.op("urem", code.call("i32", "nvvm.read.ptx.sreg.ctaid.x"), size)
        number = code.op("urem", code.op("udiv", number, op.get("stride", 1)), op.get("size", size))
    else:
        number = e.role.warp if op.name == "warp_index" else e.role.thread
    return code.resize(number, storage(op.result.dtype), False)


@emits("param")
def param(e: Emitter, op: Op) -> Reg:
    return Reg(param_type(op.result), f"%p{op['index']}")


def param_type(value: Value) -> str:
    if isinstance(value.type, Global):
        return "ptr" if value.type.kind == "map" else "i64"
    return storage(value.dtype)


@emits("variable")
def variable(e: Emitter, op: Op) -> tuple[tuple[str, str], ...]:
    """The type and the stack slot of each register. LLVM turns the slots back into registers."""
    initial = _flatten(e, op.operands)
    places = tuple((word.type, e.code.fresh()) for word in initial)
    for word, (type_, place) in zip(initial, places, strict=True):
        e.code.allocas.append(f"{place} = alloca {type_}")
        e.code.statement(f"store {word}, ptr {place}")
    return places


@emits("get")
def get(e: Emitter, op: Op) -> list[object]:
    words = [e.code.effect(type_, f"load {type_}, ptr {place}") for type_, place in e[op.operands[0]]]
    return _unflatten(e, op.results, iter(words))


@emits("set")
def set_(e: Emitter, op: Op) -> None:
    for word, (_, place) in zip(_flatten(e, op.operands[1:]), e[op.operands[0]], strict=True):
        e.code.statement(f"store {word}, ptr {place}")


@emits("marker")
def marker(e: Emitter, op: Op) -> None:
    e.code.asm(f"// tmajit.{op['text']}" + " $0" * len(op.operands), [e.index(value) for value in op.operands])


@emits("asm")
def inline_ptx(e: Emitter, op: Op) -> list[Reg]:
    """PTX has no 8-bit registers, so bytes travel in 16 bits."""

    def register_type(value: Value) -> str:
        return "i16" if storage(value.dtype) == "i8" else storage(value.dtype)

    args = [
        e.code.resize(e[x], "i16", x.dtype.kind == "int") if isinstance(x.type, Tile) and e[x].type == "i8" else e[x]
        for x in op.operands
    ]
    outputs = e.code.asm(op["text"].replace("@P ", "@P\t"), args, [register_type(result) for result in op.results])
    return [
        e.code.resize(output, "i8") if output.type != storage(result.dtype) else output
        for output, result in zip(outputs, op.results, strict=True)
    ]
