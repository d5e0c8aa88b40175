"""TMA, and the mbarriers and fences that order it."""

from tmajit.backends.ptx.code import TRUE, Reg, integer
from tmajit.backends.ptx.emitter import Emitter, cache_policy, emits, placeholders
from tmajit.ir.core import Op, Value
from tmajit.ir.types import Global

_MODES = {"tile": ".tile", "im2col": ".im2col", "gather4": ".tile::gather4", "scatter4": ".tile::scatter4"}
_ROWS = 4


def remote_address(e: Emitter, address: Reg, rank: Value) -> Reg:
    return e.code.asm("mapa.shared::cluster.u32 $0, $1, $2;", [address, e.index(rank)], ["i32"], pure=True)[0]


@emits("remote")
def remote(e: Emitter, op: Op) -> Reg:
    return remote_address(e, e[op.operands[0]], op.operands[1])


def _barrier(e: Emitter, op: Op, rank_position: int) -> tuple[str, Reg]:
    """The state space and address of an op's barrier, which is another block's if the op names a rank."""
    address = e[op.operands[0]]
    if len(op.operands) > rank_position:
        ordering = ".release.cluster" if op.get("cluster") else ""
        return f"{ordering}.shared::cluster", remote_address(e, address, op.operands[rank_position])
    return ".shared::cta", address


@emits("barrier_init")
def barrier_init(e: Emitter, op: Op) -> None:
    e.code.asm(f"mbarrier.init.shared::cta.b64 [$0], {op['count']};", [e[op.operands[0]]])


@emits("barrier_arrive")
def barrier_arrive(e: Emitter, op: Op) -> None:
    space, address = _barrier(e, op, 1)
    e.code.asm(f"mbarrier.arrive{space}.b64 _, [$0];", [address])


@emits("barrier_expect")
def barrier_expect(e: Emitter, op: Op) -> None:
    space, address = _barrier(e, op, 2)
    text = "mbarrier.arrive.expect_tx{}.b64 _, [$0], $1;" if op.get("arrive") else "mbarrier.expect_tx{}.b64 [$0], $1;"
    e.code.asm(text.format(space), [address, e.index(op.operands[1])])


@emits("barrier_wait")
def barrier_wait(e: Emitter, op: Op) -> None:
    ordering = ".acquire.cluster" if op.get("cluster") else ""
    wait = f"mbarrier.try_wait.parity{ordering}.shared::cta.b64 done, [$0], $1;"
    e.code.asm(
        f"{{\n.reg .pred done;\nagain:\n{wait}\n@!done bra again;\n}}", [e[op.operands[0]], e.index(op.operands[1])]
    )


@emits("copies_arrive")
def copies_arrive(e: Emitter, op: Op) -> None:
    e.code.asm(f"cp.async.mbarrier.arrive{'.noinc' if op['counted'] else ''}.shared.b64 [$0];", [e[op.operands[0]]])


@emits("copies_commit")
def copies_commit(e: Emitter, op: Op) -> None:
    e.code.asm("cp.async.commit_group;")


@emits("copies_wait")
def copies_wait(e: Emitter, op: Op) -> None:
    e.code.asm(f"cp.async.wait_group {op['pending']};")


@emits("fence_proxy")
def fence_proxy(e: Emitter, op: Op) -> None:
    e.code.asm("fence.proxy.async" + {"shared": ".shared::cta", "global": ".global"}.get(op.get("space"), "") + ";")


@emits("bulk_commit")
def bulk_commit(e: Emitter, op: Op) -> None:
    e.code.asm("cp.async.bulk.commit_group;")


@emits("bulk_wait")
def bulk_wait(e: Emitter, op: Op) -> None:
    e.code.asm(f"cp.async.bulk.wait_group{'.read' if op.get('read') else ''} {op['pending']};")


@emits("map_prefetch")
def map_prefetch(e: Emitter, op: Op) -> None:
    params = [param.result for param in e.kernel.find("param")]
    for tensor_map in op.operands or [p for p in params if isinstance(p.type, Global) and p.type.kind == "map"]:
        e.code.asm("prefetch.tensormap [$0];", [e[tensor_map]])


def _coordinates(e: Emitter, op: Op, values: list[Value]) -> tuple[str, list[Reg], list[Reg]]:
    """The rank's qualifier, the coordinates and the im2col offsets, innermost first."""
    assert isinstance(op.operands[0].type, Global)
    rank = op.operands[0].type.rank
    if op["mode"] in ("gather4", "scatter4"):
        return ".2d", [e.index(value) for value in (values[-1], *values[:-1])], []
    offsets = [e.index(value, "i16") for value in reversed(values[rank:])]
    return f".{rank}d", [e.index(value) for value in reversed(values[:rank])], offsets


def _tensor_operand(first: int, coordinates: list[Reg]) -> str:
    return f"[${first}, {{{placeholders(first + 1, len(coordinates))}}}]"


def _trailing(first: int, offsets: list[Reg], others: list[Reg]) -> str:
    text = f", {{{placeholders(first, len(offsets))}}}" if offsets else ""
    return text + (f", {placeholders(first + len(offsets), len(others))};" if others else ";")


def _load(
    e: Emitter,
    op: Op,
    rank: str,
    mode: str,
    places: list[Reg],
    coordinates: list[Reg],
    offsets: list[Reg],
    when: Reg = TRUE,
) -> None:
    """`places` are the destination, the barrier and the map."""
    hint, policy = cache_policy(e, op)
    mask = [e.index(op.operands[3], "i16")] if op.get("multicast") else []
    qualifiers = ".multicast::cluster" * len(mask) + ".cta_group::2" * (op.get("cta_group") == 2) + hint
    space = "cluster" if e.target.has_cluster_loads else "cta"
    text = f"cp.async.bulk.tensor{rank}.shared::{space}.global{_MODES[mode]}.mbarrier::complete_tx::bytes{qualifiers} "
    text += f"[$0], {_tensor_operand(2, coordinates)}, [$1]{_trailing(3 + len(coordinates), offsets, mask + policy)}"
    e.code.asm(text, [*places, *coordinates, *offsets, *mask, *policy], when=when)


def _store(
    e: Emitter, op: Op, rank: str, mode: str, places: list[Reg], coordinates: list[Reg], when: Reg = TRUE
) -> None:
    """`places` are the source and the map."""
    hint, policy = cache_policy(e, op)
    verb, operation = ("cp.reduce", f".{op['reduce']}") if op.get("reduce") else ("cp", "")
    text = f"{verb}.async.bulk.tensor{rank}.global.shared::cta{operation}{mode}.bulk_group{hint} "
    text += f"{_tensor_operand(1, coordinates)}, [$0]{_trailing(2 + len(coordinates), [], policy)}"
    e.code.asm(text, [*places, *coordinates, *policy], when=when)


@emits("tma_load")
def tma_load(e: Emitter, op: Op) -> None:
    tensor_map, buffer, barrier, _, *values = op.operands
    rank, coordinates, offsets = _coordinates(e, op, values[:-1] if op.get("streams") else values)
    _load(e, op, rank, op["mode"], [e[buffer], e[barrier], e[tensor_map]], coordinates, offsets)


@emits("tma_store")
def tma_store(e: Emitter, op: Op) -> None:
    tensor_map, buffer, *values = op.operands
    rank, coordinates, _ = _coordinates(e, op, values)
    mode = ".im2col_no_offs" if op["mode"] == "im2col" else _MODES[op["mode"]]
    _store(e, op, rank, mode, [e[buffer], e[tensor_map]], coordinates)


@emits("tma_prefetch")
def tma_prefetch(e: Emitter, op: Op) -> None:
    rank, coordinates, offsets = _coordinates(e, op, op.operands[1:])
    text = f"cp.async.bulk.prefetch.tensor{rank}.L2.global{_MODES[op['mode']]} {_tensor_operand(0, coordinates)}"
    e.code.asm(text + _trailing(1 + len(coordinates), offsets, []), [e[op.operands[0]], *coordinates, *offsets])


@emits("tma_gather", "tma_scatter")
def tma_rows(e: Emitter, op: Op) -> None:
    tensor_map, buffer, rows, column, *barrier = op.operands
    code, layout = e.code, buffer.shared.layout
    row_bytes = layout.width * buffer.dtype.itemsize
    base = code.op("add", e[buffer], code.op("mul", e.thread_offset(rows.layout, 0), row_bytes))
    if not barrier:
        code.asm("// tmajit.unordered begin")
    for first in rows.layout.offsets(0, rows.shape[0])[::_ROWS]:
        when = code.all(e.holds(rows.layout, rows.shape, (first,)), e.is_first_copy(rows))
        for panel in range(buffer.shape[1] // layout.width):
            address = code.op("add", base, integer("i32", first * row_bytes + panel * layout.pitch))
            coordinates = [code.op("add", e.index(column), panel * layout.width)]
            coordinates += [e[rows][first + step,] for step in range(_ROWS)]
            if barrier:
                _load(e, op, ".2d", "gather4", [address, e[barrier[0]], e[tensor_map]], coordinates, [], when)
            elif op.get("reduce"):  # the ISA has no reducing scatter4
                for step, row in enumerate(coordinates[1:]):
                    # The L2 fetches a line faster for this than for a reduction.
                    text = "cp.async.bulk.prefetch.tensor.2d.L2.global.tile [$0, {$1, $2}];"
                    code.asm(text, [e[tensor_map], coordinates[0], row], when=when)
                    places = [code.op("add", address, step * row_bytes), e[tensor_map]]
                    _store(e, op, ".2d", _MODES["tile"], places, [coordinates[0], row], when)
            else:
                _store(e, op, ".2d", _MODES["scatter4"], [address, e[tensor_map]], coordinates, when)
    if not barrier:
        code.asm("// tmajit.unordered end")
