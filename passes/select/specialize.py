"""Slices the program into roles. Each keeps its own effects, and the control flow and arithmetic that they need."""

from dataclasses import replace

from tmajit.ir.builder import Builder
from tmajit.ir.core import Block, Kernel, Op
from tmajit.ir.dtypes import int64
from tmajit.ir.hardware.targets import REGISTERS_PER_SM
from tmajit.ir.layouts import WARP, WARPGROUP
from tmajit.ir.types import scalar
from tmajit.passes.analysis.structure import DECLARATIONS, Structure
from tmajit.passes.choices import COMPUTE, LOAD, MMA, PEER, DoesNotFit, consumer_registers, plan_of, with_plan
from tmajit.passes.rewriter import Rewriter
from tmajit.passes.simplify.dead_code import Pruner, is_root

_WHOLE_KERNEL = (*DECLARATIONS, "grid", "require")


def specialize(kernel: Kernel) -> Kernel:
    plan = plan_of(kernel)
    if plan.prefetches:
        return kernel
    if kernel.find("relayed"):
        kernel = Rewriter(kernel).run()  # each role picks its operands below
    relays = {op: op.operands for op in kernel.find("relayed")}
    roots = [op for op in kernel.walk() if is_root(op)]
    sides = [side for side in (LOAD, MMA) if any(op.get("side") == side for op in roots)]
    if not sides:
        return with_plan(kernel, replace(plan, producer=False, pingpong=False))
    structure = Structure(kernel)
    common = [op for op in roots if op.name in _WHOLE_KERNEL]
    whole = Pruner(kernel, structure.slice(common))
    output = whole.run()
    b = Builder(output.body)

    bodies = {}
    for side in (*sides, *([PEER] if kernel.find("forward") else []), COMPUTE):
        for relay, (computed, told) in relays.items():
            relay.operands = [told if side == LOAD else computed] * 2
        own = [op for op in roots if op not in common and (op.get("side", COMPUTE) == side or _marks_tile(op))]
        live = structure.slice(own)
        live.ops -= set(common)
        if borrowed := sorted(filter(is_root, live.ops.difference(own)), key=structure.position.__getitem__):
            raise DoesNotFit(f"the {side} role depends on a {borrowed[0].name} of another role", loc=borrowed[0].loc)
        role = Pruner(kernel, live)
        role.values = {result: whole[result] for op in common for result in op.results}
        bodies[side] = role.run().body

    if kernel.attrs.get("cta_group") == 2:
        bodies[MMA] = _by_block(bodies[MMA], bodies.get(PEER))

    # A role that only issues copies or MMAs is one thread; the others share what is left of the first warpgroup.
    solo = {side for side in sides if not any(_needs_threads(op) for op in bodies[side].walk())}
    for side in set(sides) - solo:
        _keep_warps_in_step(bodies[side])
    warps = {MMA: 1, LOAD: 1 if LOAD in solo else 2 if MMA in sides else 4, COMPUTE: plan.threads // WARP}
    support, compute = _register_budgets(plan.consumers, copying=LOAD not in solo)
    for side in sides:
        _add_role(b, side, bodies[side], warps[side], support, side in solo)
    if idle := WARPGROUP // WARP - sum(warps[side] for side in sides):
        _add_role(b, "idle", Block(), idle, support, False)
    _add_role(b, COMPUTE, bodies[COMPUTE], warps[COMPUTE], compute, False)
    output.find("grid")[0].attrs["warps"] = (plan.consumers + 1) * WARPGROUP // WARP
    return output


def _by_block(first: Block, second: Block | None) -> Block:
    """One block of a pair issues the MMAs for both. The other may have to tell it of its threads' copies."""
    b = Builder(Block())
    for rank, body in enumerate(filter(None, (first, second))):
        with b.when(b.apply("eq", b.value("cluster_rank", [], scalar(int64)), rank)):
            b.block.ops += body.ops
    return b.block


def _keep_warps_in_step(body: Block) -> None:
    """Where one thread publishes a slot, the other warps could fall a lap of the ring behind and miss a phase."""
    slots = {op.operands[1] for op in body.walk() if op.name == "publish" and op["by"] == "thread"}
    for block in (body, *(inner for op in body.walk() for inner in op.blocks)):
        ops, block.ops = block.ops, []
        for op in ops:
            block.ops.append(op)
            if op.name == "acquire" and op.result in slots:
                Builder(block, op.loc).op("sync", scope="role")


def _marks_tile(op: Op) -> bool:
    return op.name == "marker"


def _needs_threads(op: Op) -> bool:
    return op.name == "thread_copy" or any(value.is_tile for value in (*op.operands, *op.results))


def _register_budgets(consumers: int, copying: bool) -> tuple[int | None, int | None]:
    if consumers == 1:
        return None, None  # two warpgroups have all the registers that a thread can use
    at_launch = REGISTERS_PER_SM // (WARPGROUP * (consumers + 1)) // 8 * 8
    compute = consumer_registers(consumers) - (8 if copying else 0)
    return at_launch * (consumers + 1) - compute * consumers, compute


def _add_role(b: Builder, name: str, body: Block, warps: int, registers: int | None, solo: bool) -> None:
    with b.region("role", name=name, warps=warps, registers=registers):
        if solo:
            for op in body.walk():
                if op.name in ("publish", "release") and op["by"] != "commit":  # any thread copies were folded away
                    op.attrs["by"] = "thread"
            with b.region("elected"):
                b.block.ops += body.ops
        else:
            b.block.ops += body.ops
