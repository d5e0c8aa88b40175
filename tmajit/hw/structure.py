"""The launch shape, roles, thread numbers, barriers over threads, and inline PTX."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, overload

from tmajit.hw.demands import demand
from tmajit.hw.scope import (
    at_top_level,
    choice,
    cluster_size,
    collective,
    constant_within,
    explicit,
    flag,
    grid_op,
    instance,
    scalar_index,
    scope,
)
from tmajit.ir.dtypes import DType, int64
from tmajit.ir.errors import CompileError
from tmajit.ir.hardware.targets import MAX_CLUSTER, MAX_GRID, MAX_THREADS
from tmajit.ir.layouts import WARP, WARPGROUP
from tmajit.ir.types import scalar
from tmajit.language.core.context import tracer, user_frame, user_location
from tmajit.language.core.operands import as_tile, as_tuple, index_value
from tmajit.language.core.promotion import DTypeLike, as_dtype
from tmajit.language.core.tile import Index, Position, Scalar, Tile, TileLike, describe
from tmajit.language.launch_values import known_at_launch

MAX_WARPS = MAX_THREADS // WARP
MAX_ROLES = 15  # each has one of the 16 named barriers, and the block has the first
DEFAULT_WARPS = WARPGROUP // WARP
REGISTER_RANGE = (24, 256)  # PTX ISA, "setmaxnreg"
REGISTER_STEP = 8

_JUMP_FLAG = "_tj_running"


@overload
def grid(blocks: Index, *, cluster: int = 1, warps: int | None = None) -> Scalar: ...
@overload
def grid(blocks: Sequence[Index], *, cluster: int = 1, warps: int | None = None) -> tuple[Scalar, ...]: ...
def grid(blocks: Position, *, cluster: int = 1, warps: int | None = None) -> Scalar | tuple[Scalar, ...]:
    """Sets the launch shape, in place of `tj.tiles`, and returns this block's index.

    `blocks` is a count or a tuple (x, y, z), and the index has the same form. `cluster` blocks along x form a cluster.
    Without `warps` a block has as many as its roles take, or 4 if it has no roles.
    """
    b, state = tracer(), scope()
    if state.grid is not None or b.tiles_block is not None or not b.at_top_level:
        raise CompileError(
            "a kernel has one hw.grid, at its top level, and then no tj.tiles", fix="call it once, before any role"
        )
    counts = [scalar_index(count, "a number of blocks") for count in as_tuple(blocks)]
    if not 1 <= len(counts) <= len(MAX_GRID):
        raise CompileError(f"a grid has 1 to {len(MAX_GRID)} axes, got {len(counts)}", fix="merge some axes")
    cluster = constant_within(cluster, "the number of blocks in a cluster", 1, MAX_CLUSTER)
    for axis, count, limit in zip("xyz", counts, MAX_GRID, strict=False):
        if known_at_launch(count):
            rule = f"a grid has at most {limit} blocks along its {axis} axis"
            demand(count <= limit, rule, "put the large count on the x axis, or loop in each block", got=count)
    if cluster > 1:
        rule = f"the grid's x axis must be a multiple of the cluster's {cluster} blocks"
        fix = f"round it up with tj.cdiv(blocks, {cluster}) * {cluster}"
        whole = counts[0] % cluster == 0
        if known_at_launch(counts[0]):
            demand(whole, rule, fix, got=counts[0])
        else:  # it may depend on the GPU, which only the launcher knows
            b.op("require", [as_tile(whole).value], message=f"{rule}; {fix}")
    state.warps_are_given = warps is not None
    warps = DEFAULT_WARPS if warps is None else constant_within(warps, "the number of warps in a block", 1, MAX_WARPS)
    state.grid = b.op("grid", [index_value(count) for count in (counts + [1, 1])[:3]], cluster=cluster, warps=warps)
    indices = tuple(block_index(axis) for axis in range(len(counts)))
    return indices if isinstance(blocks, tuple | list) else indices[0]


@contextmanager
def _region(kind: str, /, **attrs: object) -> Iterator[None]:
    b, frame, start = tracer(), user_frame(), user_location()
    # The tracer turns `break`, `continue` and `return` into flags, which would here stop every thread, not just these.
    flags = {name: value for name, value in frame.f_locals.items() if name.startswith(_JUMP_FLAG)}
    with b.region(kind, **attrs):
        yield
    b.block.ops[-1].loc = start
    if any(frame.f_locals.get(name) is not value for name, value in flags.items()):
        raise CompileError(
            f"`break`, `continue` and `return` cannot leave hw.{kind}",
            fix="put the rest of the `with` block under an `if`",
            loc=start,
        )


@contextmanager
def role(warps: int = DEFAULT_WARPS, *, registers: int | None = None, name: str | None = None) -> Iterator[None]:
    """The block's next `warps` warps run the body, beside the other roles. Each thread gets `registers` registers."""
    b, state, launch = at_top_level("hw.role"), scope(), grid_op("hw.role")
    warps = constant_within(warps, "the number of warps in a role", 1, MAX_WARPS)
    if registers is not None:
        registers = constant_within(registers, "a role's registers", *REGISTER_RANGE)
        if registers % REGISTER_STEP:
            raise CompileError(
                f"a role's registers are a multiple of {REGISTER_STEP}, got {registers}",
                fix=f"use {registers - registers % REGISTER_STEP}",
            )
    total, available = state.role_warps + warps, launch["warps"] if state.warps_are_given else MAX_WARPS
    if total > available:
        raise CompileError(
            f"the roles take {total} warps, and the block has {available}", fix="give the roles fewer warps"
        )
    if sum(op.name == "role" for op in b.block.ops) == MAX_ROLES:
        raise CompileError(f"a kernel has at most {MAX_ROLES} roles", fix="merge roles, and branch on hw.warp_index()")
    name = f"warps {state.role_warps}-{total - 1}" if name is None else instance(name, str, "a name", "quotes")
    state.role_warps = total
    if not state.warps_are_given:
        launch.attrs["warps"] = total
    state.open_role_warps = warps
    try:
        with _region("role", name=name, warps=warps, registers=registers):
            yield
    finally:
        state.open_role_warps = None


@contextmanager
def elected(*, per_warp: bool = False) -> Iterator[None]:
    """One thread of the role runs the body, always the same one; with `per_warp`, one thread of each warp."""
    b, state = explicit("hw.elected"), scope()
    outer, among = state.elected, "warp" if flag(per_warp, "per_warp") else "role"
    if (outer, among) == ("warp", "role"):
        raise CompileError("hw.elected() cannot stand inside hw.elected(per_warp=True)", fix="put them side by side")
    state.elected = outer or among
    try:
        with _region("elected", per_warp=per_warp or None):
            yield
    finally:
        state.elected = outer
    for op in b.block.ops[-1].walk():
        if op.name == "atomic":
            raise CompileError(
                "tj.atomic, print and assert take all the role's threads, and only one runs inside hw.elected()",
                fix="move it out of the `with` block; on scalars it still happens once",
                loc=op.loc,
            )
        if any(value.is_tile for value in (*op.operands, *op.results)):
            raise CompileError(
                "a tile is spread over all the role's threads, and only one runs inside hw.elected()",
                fix="keep only scalars, copies and barrier operations in the `with` block",
                loc=op.loc,
            )


def _number(name: str, **attrs: object) -> Scalar:
    return Tile(explicit(f"hw.{name}").value(name, [], scalar(int64), **attrs), weak=True)


def block_index(axis: int = 0) -> Scalar:
    """This block's position along the grid's x (0), y (1) or z (2) axis."""
    return _number("block_index", axis=constant_within(axis, "a grid axis", 0, 2))


def block_count(axis: int = 0) -> Scalar:
    """The grid's size along an axis."""
    return _number("block_count", axis=constant_within(axis, "a grid axis", 0, 2))


def cluster_rank() -> Scalar:
    """This block's position in its cluster."""
    return _number("cluster_rank", size=cluster_size(), stride=1)


def warp_index() -> Scalar:
    """This warp's position in its role. Unlike other scalars, it differs between threads."""
    return _number("warp_index")


def thread_index() -> Scalar:
    """This thread's position in its role. Unlike other scalars, it differs between threads."""
    return _number("thread_index")


def resident_blocks() -> Scalar:
    """How many blocks of this kernel the GPU holds at once, in whole clusters: the grid of a persistent kernel."""
    return Tile(tracer().value("resident_blocks", [], scalar(int64)), weak=True)


def sync(among: Literal["warp", "role", "block", "cluster"] = "role") -> None:
    """Waits for all threads of the "warp", "role", "block" or "cluster". Outside roles, the role is the block."""
    collective("hw.sync").op("sync", scope=choice(among, "the scope of a sync", ("warp", "role", "block", "cluster")))


def fence_proxy(space: Literal["shared", "global", "all"] = "shared") -> None:
    """Orders this thread's ordinary accesses to "shared", "global" or "all" memory with TMA's and wgmma's."""
    explicit("hw.fence_proxy").op("fence_proxy", space=choice(space, "a fence's space", ("shared", "global", "all")))


@overload
def asm(text: str, *operands: TileLike, returns: tuple[()] = ()) -> None: ...  # type: ignore[overload-overlap]
@overload
def asm(text: str, *operands: TileLike, returns: DTypeLike) -> Scalar: ...
@overload
def asm(text: str, *operands: TileLike, returns: tuple[DTypeLike, ...] | list[DTypeLike]) -> tuple[Scalar, ...]: ...
def asm(
    text: str, *operands: TileLike, returns: DTypeLike | Sequence[DTypeLike] = ()
) -> Scalar | tuple[Scalar, ...] | None:
    """Inline PTX on scalars, run by each thread. $0, $1, ... name the results and then the operands.

    `returns` is a dtype or a tuple of them, and the result has the same form.
    """
    text = instance(text, str, "inline PTX", "quotes")
    values = [as_tile(operand) for operand in operands]
    dtypes = [as_dtype(dtype) for dtype in as_tuple(returns)]
    for value in values:
        if value.shape:
            raise CompileError(f"inline PTX takes scalars, got {describe(value)}", fix="pass one element of the tile")
    for dtype in (*dtypes, *(value.dtype for value in values)):
        _check_has_registers(dtype)
    count = len(dtypes) + len(values)
    for mention in re.findall(r"\$\$|\$\d{0,9}", text, re.ASCII):
        if mention != "$$" and (mention == "$" or int(mention[1:]) >= count):
            raise CompileError(
                f"the inline PTX mentions {mention}, but has {len(dtypes)} results and {len(values)} operands",
                fix="number the results and then the operands from $0, and write $$ for a dollar sign",
            )
    op = tracer().op("asm", [value.value for value in values], [scalar(dtype) for dtype in dtypes], text=text)
    results = tuple(map(Tile, op.results))
    return (results or None) if isinstance(returns, tuple | list) else results[0]


def _check_has_registers(dtype: DType) -> None:
    if dtype.bits == 8 and dtype.kind != "bool":
        raise CompileError(f"PTX has no registers for {dtype}", fix="widen the value to 16 or 32 bits")
