"""The rules of `tmajit.hw` that only a whole kernel can show to be broken."""

from collections.abc import Callable, Iterable

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.errors import CompileError
from tmajit.ir.hardware.targets import REGISTERS_PER_SM, Target
from tmajit.ir.layouts import WARP, WARPGROUP
from tmajit.passes.analysis.structure import Structure, controls
from tmajit.passes.choices import atom_of, uses_tensor_cores

_WARPS_PER_GROUP = WARPGROUP // WARP
_WGMMA_ROWS = 64
_MOST_REGISTERS_AT_LAUNCH = 248
_TMEM_ACCESSES = ("tcgen05_ld", "tcgen05_st")
_MMA_ROWS = 16
_WARPGROUP_OPS = ("wgmma", "wgmma_wait", "release", *_TMEM_ACCESSES)


def check_explicit_rules(kernel: Kernel, target: Target) -> None:
    """Takes a kernel as traced, which has a `grid` only if it is hand-written."""
    grids = kernel.find("grid")
    if not grids:
        return
    structure, warps = Structure(kernel), _warps_of_roles(kernel, grids[0])
    dots = [
        dot
        for dot in kernel.find("dot")
        if _takes_warpgroups(dot, target) and len(warps[structure.role_of(dot)]) % _WARPS_PER_GROUP == 0
    ]
    _check_warpgroups(kernel.find(*_WARPGROUP_OPS) + dots, structure, warps)
    for op in kernel.find("mma"):
        _check_warp_grid(op, len(warps[structure.role_of(op)]))
    _check_tensor_memory(kernel, structure, warps, dots)
    _check_register_budgets(warps)
    _check_channel_ends(kernel, structure)
    _check_tiles_in_flight(kernel, structure)
    _check_uniformity(kernel, structure)


def _takes_warpgroups(dot: Op, target: Target) -> bool:
    if dot.get("scaled"):  # it reaches the tensor cores, with its scales or widened
        return target.mma.scope != "warp"
    return uses_tensor_cores(dot, target) and atom_of(dot, target).scope != "warp"


def _warps_of_roles(kernel: Kernel, grid: Op) -> dict[Op | None, range]:
    """None stands for the code outside roles."""
    warps: dict[Op | None, range] = {None: range(grid["warps"])}
    first = 0
    for role in kernel.find("role"):
        warps[role] = range(first, first + role["warps"])
        first += role["warps"]
    return warps


def _check_warp_grid(op: Op, warps: int) -> None:
    across = op.get("split", (1,))[0]
    if warps % across or op.result.shape[0] % (_MMA_ROWS * warps // across):
        raise CompileError(
            f"the role's {warps} warps, {across} side by side, cannot each take {_MMA_ROWS} of this mma_sync's "
            f"{op.result.shape[0]} rows in turn",
            fix="change `across`, the role's warps or the rows",
            loc=op.loc,
        )


def _check_warpgroups(ops: list[Op], structure: Structure, warps: dict[Op | None, range]) -> None:
    for op in ops:
        if op.name == "release" and op["by"] != "warpgroup":
            continue
        own = warps[structure.role_of(op)]
        if own.start % _WARPS_PER_GROUP or len(own) % _WARPS_PER_GROUP:
            what = "access to tensor memory" if op.name in _TMEM_ACCESSES else op.name
            raise CompileError(
                f"this {what} needs whole warpgroups of {_WARPS_PER_GROUP} warps that start at a multiple of "
                f"{_WARPS_PER_GROUP}, and runs in warps {own.start} to {own.stop - 1}",
                fix=f"give this role, and those before it, multiples of {_WARPS_PER_GROUP} warps",
                loc=op.loc,
            )
        groups = len(own) // _WARPS_PER_GROUP
        if op.name == "wgmma" and op.result.shape[0] % (_WGMMA_ROWS * groups):
            raise CompileError(
                f"wgmma's M is a multiple of {_WGMMA_ROWS} for each of the role's {groups} warpgroups, "
                f"got {op.result.shape[0]}",
                fix=f"make M a multiple of {_WGMMA_ROWS * groups}, or change the role's warps",
                loc=op.loc,
            )


def _check_tensor_memory(kernel: Kernel, structure: Structure, warps: dict[Op | None, range], dots: list[Op]) -> None:
    """`dots` run on the tensor cores, and so in tensor memory of their own."""
    if dots and kernel.attrs.get("cta_group") == 2:
        raise CompileError(
            "all MMAs of a kernel have one cta_group, and tj.dot's is 1 where this kernel's is 2",
            fix="use hw.tcgen05_mma here too",
            loc=dots[0].loc,
        )
    releases = kernel.find("tmem_release")
    is_allocated = bool(kernel.find("tmem"))
    for op in kernel.find(*_TMEM_ACCESSES, "tcgen05_mma", "tcgen05_cp", "tmem_release") + dots:
        if not is_allocated and op.name != "dot":
            raise CompileError(
                "this uses tensor memory, and the kernel allocates none",
                fix="take the address from hw.tmem_allocate, or make a hw.TMemTile without one",
                loc=op.loc,
            )
        if releases and structure.position[op] > structure.position[releases[0]]:
            raise CompileError(
                "this uses tensor memory after hw.tmem_release", fix="release it once, after its last use", loc=op.loc
            )
        threads = len(warps[structure.role_of(op)]) * WARP
        if op.get("threads", threads) != threads:
            raise CompileError(
                f"this access to tensor memory is for {op['threads']} threads, and later roles bring the block to "
                f"{threads}",
                fix="move it into a role, or give hw.grid its warps",
                loc=op.loc,
            )
    for op in kernel.find("assemble"):
        if op.get("chunk") and not any(structure.users[user.result] for user in structure.users[op.result]):
            raise CompileError(
                "tiles are immutable, so load_st_matrix_chunk returns the new one, and nothing uses it",
                fix="assign it: dst = tile.load_st_matrix_chunk(dst, ...)",
                loc=op.loc,
            )


def _check_register_budgets(warps: dict[Op | None, range]) -> None:
    """Warpgroups trade the registers that the block was launched with (PTX ISA, "setmaxnreg")."""
    asking = [role for role in warps if role and role.get("registers")]
    if not asking:
        return
    asked = {warp: role["registers"] for role in asking for warp in warps[role]}
    for role in asking:
        for warp in warps[role]:
            first = warp - warp % _WARPS_PER_GROUP
            if any(asked.get(first + other) != role["registers"] for other in range(_WARPS_PER_GROUP)):
                raise CompileError(
                    f"registers are set for a whole warpgroup, and warps {first} to {first + 3} do not all ask for "
                    f"{role['registers']}",
                    fix=f"give the role a multiple of {_WARPS_PER_GROUP} warps, or its neighbours the same registers",
                    loc=role.loc,
                )
    threads = len(warps[None]) * WARP
    at_launch = min(REGISTERS_PER_SM // threads // 8 * 8, _MOST_REGISTERS_AT_LAUNCH)
    needed = sum(asked.get(warp, at_launch) for warp in warps[None]) * WARP
    if needed > threads * at_launch:
        raise CompileError(
            f"the roles need {needed} registers, and a block of {threads} threads has {threads * at_launch} "
            f"({at_launch} each, which a role without `registers` keeps)",
            fix="lower a role's registers",
            loc=max(asking, key=lambda role: role["registers"]).loc,
        )


def _electors(structure: Structure, op: Op) -> str:
    regions = [outer for outer in structure.ancestors(op) if outer.name == "elected"]
    return "all" if not regions else "warps" if all(region.get("per_warp") for region in regions) else "one"


def _check_channel_ends(kernel: Kernel, structure: Structure) -> None:
    """Each thread keeps its own place in a ring, so the same threads must take every slot."""
    for channel in kernel.find("channel"):
        takers: dict[str, dict[Op | None, str]] = {"acquire": {}, "wait": {}}
        for op in structure.users[channel.result]:
            role, electors = structure.role_of(op), _electors(structure, op)
            if op.name in takers:
                by_role = takers[op.name]
                if by_role.setdefault(role, electors) != electors or (None in by_role and len(by_role) > 1):
                    raise CompileError(
                        f"the same threads must run every {op.name} of `{channel['name']}`",
                        fix="keep all of them inside hw.elected() or all outside, and all inside roles or all outside",
                        loc=op.loc,
                    )
            elif op.name in ("publish", "release") and electors == "warps":
                raise CompileError(
                    f"a {op.name} elects its own threads", fix='move it out of hw.elected(), with by="warp"', loc=op.loc
                )


def _spread(seeds: Iterable[Value], following: Callable[[Value], Iterable[Value]]) -> set[Value]:
    reached, pending = set(seeds), list(seeds)
    while pending:
        for value in following(pending.pop()):
            if value not in reached:
                reached.add(value)
                pending.append(value)
    return reached


def _check_tiles_in_flight(kernel: Kernel, structure: Structure) -> None:
    outflows = structure.outflows
    flying = _spread([op.result for op in kernel.find("wgmma")], lambda value: outflows.get(value, ()))
    for op in kernel.walk():
        read = op.operands[:2] if op.name == "wgmma" else op.operands
        if op.name not in ("wgmma_wait", "yield", "for", "while") and flying.intersection(read):
            raise CompileError(
                "this uses a result of wgmma that may still be in flight",
                fix="pass it through the wait first: acc = hw.wgmma_wait(acc)",
                loc=op.loc,
            )


def _check_uniformity(kernel: Kernel, structure: Structure) -> None:
    """A tile is spread over the role's threads, and one of them stores a scalar for all, so they must agree."""
    outflows = structure.outflows

    def following(value: Value) -> list[Value]:
        values = list(outflows.get(value, ()))
        for user in structure.users[value]:
            op = structure.parent[user] if user.name == "yield" else user
            if op and op.name != "assemble" and (not op.blocks or value in controls(op)):
                values += [*op.results, *(arg for block in op.blocks for arg in block.args)]
        return values

    varying = _spread([op.result for op in kernel.find("thread_index", "warp_index")], following)
    for op in kernel.walk() if varying else ():
        has_tiles = any(value.is_tile for value in (*op.operands, *op.results))
        writes_once = op.name in ("store", "atomic") and _electors(structure, op) == "all"
        if not (has_tiles or writes_once):
            continue
        inputs = [value for outer in structure.ancestors(op) for value in controls(outer)]
        inputs += op.operands if op.name != "assemble" else []  # which takes each thread's own registers
        if any(value in varying and not value.is_tile for value in inputs):
            raise CompileError(
                "the role's threads run this together, so it cannot depend on a thread's or a warp's index",
                fix="number elements with tj.arange, store scalars inside hw.elected(per_warp=True), or use more roles",
                loc=op.loc,
            )
