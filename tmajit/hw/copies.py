"""TMA copies. Each thread that runs one issues it, so they usually stand inside `elected`."""

import math
from collections.abc import Sequence

from tmajit.hw.barriers import Barrier
from tmajit.hw.buffers import SharedTile
from tmajit.hw.demands import demand
from tmajit.hw.maps import MAX_SIZE, ROWS_PER_GATHER, Gather4Map, Im2colMap, Map, TensorMap
from tmajit.hw.scope import (
    choice,
    cluster_size,
    collective,
    constant_within,
    explicit,
    flag,
    instance,
    multicast_mask,
    operand_within,
    scalar_index,
)
from tmajit.ir import dtypes as dt
from tmajit.ir.core import Value
from tmajit.ir.errors import CompileError
from tmajit.ir.hardware.targets import (
    IM2COL_CORNER_BITS,
    PADDING_MAP_ROW,
    TMA_ALIGN,
    TMA_REDUCE_TYPES,
    TMA_SHARED_ALIGN,
)
from tmajit.ir.ops import EVICTIONS, REDUCE_OPS
from tmajit.ir.types import BARRIER, Global
from tmajit.language.core.context import tracer, unobserved
from tmajit.language.core.operands import as_indices, as_tuple, convert, index_value
from tmajit.language.core.tile import Index, Position, Tile, describe
from tmajit.language.elementwise import clip
from tmajit.language.memory import Eviction, Reduction

MAX_PENDING_GROUPS = 63


def tma_load(
    tensor_map: TensorMap,
    dst: SharedTile,
    barrier: Barrier,
    coords: Position,
    *,
    multicast: Index | None = None,
    cta_group: int = 1,
    evict: Eviction | None = None,
) -> None:
    """Starts filling `dst` from the box at `coords`. `barrier` receives `dst.nbytes` bytes.

    With the mask `multicast`, each block whose rank's bit is set receives the data and the bytes, at the same places.
    With `cta_group=2` the barrier may be the other block's of a pair.
    """
    instance(tensor_map, TensorMap, "tma_load's map", "hw.tensor_map")
    _load(tensor_map, dst, barrier, _origin(tensor_map, coords), [], "tile", multicast, cta_group, evict)


def tma_load_im2col(
    tensor_map: Im2colMap,
    dst: SharedTile,
    barrier: Barrier,
    coords: Position,
    filter_offsets: Position,
    *,
    multicast: Index | None = None,
    cta_group: int = 1,
    evict: Eviction | None = None,
) -> None:
    """As `tma_load`. `coords` is (n, *spatial, c) of the first window's corner in the input.

    `filter_offsets` picks the element of each window: along each spatial axis, the tap times the dilation.
    """
    instance(tensor_map, Im2colMap, "tma_load_im2col's map", "hw.tensor_map_im2col")
    origin, offsets = _im2col_origin(tensor_map, coords, filter_offsets)
    _load(tensor_map, dst, barrier, origin, offsets, "im2col", multicast, cta_group, evict)


def tma_gather4(
    tensor_map: Gather4Map,
    dst: SharedTile,
    barrier: Barrier,
    rows: Sequence[Index],
    col: Index = 0,
    *,
    multicast: Index | None = None,
    cta_group: int = 1,
    evict: Eviction | None = None,
) -> None:
    """As `tma_load`, for four rows from column `col` on. A row outside the matrix reads zeros."""
    instance(tensor_map, Gather4Map, "tma_gather4's map", "hw.tensor_map_gather4")
    origin = [*_rows(rows, ROWS_PER_GATHER), _column(tensor_map, col)]
    _load(tensor_map, dst, barrier, origin, [], "gather4", multicast, cta_group, evict)


def tma_gather4_tile(
    tensor_map: Gather4Map,
    dst: SharedTile,
    barrier: Barrier,
    rows: Tile | Sequence[Index],
    col: Index = 0,
    *,
    multicast: Index | None = None,
    cta_group: int = 1,
    evict: Eviction | None = None,
) -> None:
    """Gathers a whole tile, of the map's `tile_shape`. `barrier` receives `dst.nbytes` bytes.

    `rows` is a list of scalars, and then each thread that runs this issues all the copies. Or it is a 1-D tile, and
    then the whole role runs this and shares the copies out.
    """
    instance(tensor_map, Gather4Map, "tma_gather4_tile's map", "hw.tensor_map_gather4")
    if instance(dst, SharedTile, "a copy's buffer", "hw.shared").shape != tensor_map.tile_shape:
        raise CompileError(
            f"the map gathers tiles of shape {tensor_map.tile_shape}, got {dst!r}",
            fix="declare the buffer with the map's tile_shape",
        )
    quads = list(dst.split(tensor_map.tile_height // ROWS_PER_GATHER))
    if not isinstance(rows, Tile):
        indices = _rows(rows, tensor_map.tile_height)
        for number, quad in enumerate(quads):
            four = indices[number * ROWS_PER_GATHER :][:ROWS_PER_GATHER]
            tma_gather4(tensor_map, quad, barrier, four, col, multicast=multicast, cta_group=cta_group, evict=evict)
        return
    b = collective("a gather with a tile of rows")
    if rows.shape != (tensor_map.tile_height,):
        raise CompileError(f"the map gathers {tensor_map.tile_height} rows, got {describe(rows)}", fix="give that many")
    if multicast is not None or cta_group != 1:
        raise CompileError("multicast and cta_group need the rows as scalars", fix="pass a list of scalars")
    _panels(tensor_map, quads[0])
    clamped = convert(clip(as_indices(rows, "a row"), -MAX_SIZE, MAX_SIZE), dt.int32)
    column = _coordinate(_column(tensor_map, col))
    b.op("tma_gather", [tensor_map._value, dst._value, clamped, column, _signalled(barrier, 1)], evict=_evict(evict))


def tma_store(tensor_map: TensorMap, src: SharedTile, coords: Position, *, evict: Eviction | None = None) -> None:
    """Starts writing `src` to the box at `coords`, clipped to the tensor. It joins this thread's open group."""
    instance(tensor_map, TensorMap, "tma_store's map", "hw.tensor_map")
    _store(tensor_map, src, _origin(tensor_map, coords), "tile", None, evict)


def tma_reduce(
    tensor_map: TensorMap, src: SharedTile, coords: Position, op: Reduction, *, evict: Eviction | None = None
) -> None:
    """As `tma_store`, but combines each element atomically with the one in memory."""
    instance(tensor_map, TensorMap, "tma_reduce's map", "hw.tensor_map")
    allowed = TMA_REDUCE_TYPES[choice(op, "tma_reduce's op", REDUCE_OPS)]
    if tensor_map.dtype not in allowed:
        raise CompileError(
            f"TMA has no {op} on {tensor_map.dtype}, only on {', '.join(map(str, allowed))}",
            fix=f"use one of those types, or tj.store(..., reduce={op!r}), which takes any",
        )
    _store(tensor_map, src, _origin(tensor_map, coords), "tile", op, evict)


def tma_scatter4(
    tensor_map: Gather4Map, src: SharedTile, rows: Sequence[Index], col: Index = 0, *, evict: Eviction | None = None
) -> None:
    """As `tma_store`, to four rows from column `col` on. Rows past the end are skipped; none may be negative."""
    instance(tensor_map, Gather4Map, "tma_scatter4's map", "hw.tensor_map_gather4")
    _store(tensor_map, src, [*_rows(rows, ROWS_PER_GATHER), _column(tensor_map, col)], "scatter4", None, evict)


def tma_prefetch(tensor_map: Map, coords: Position, filter_offsets: Position | None = None) -> None:
    """Asks for one box to be brought into the L2 cache. For a gather4 map, `coords` is four rows and the column."""
    offsets: list[Value] = []
    if isinstance(tensor_map, Im2colMap):
        mode, (origin, offsets) = "im2col", _im2col_origin(tensor_map, coords, filter_offsets)
    elif filter_offsets is not None:
        raise CompileError("only an im2col map takes filter offsets", fix="leave them out")
    elif isinstance(tensor_map, Gather4Map):
        *rows, col = _rows(coords, ROWS_PER_GATHER + 1)
        mode, origin = "gather4", [*rows, _column(tensor_map, col)]
    else:
        mode, origin = "tile", _origin(instance(tensor_map, TensorMap, "tma_prefetch's map", "hw.tensor_map"), coords)
    explicit("a prefetch").op("tma_prefetch", [tensor_map._value, *map(_coordinate, origin), *offsets], mode=mode)


def tma_commit() -> None:
    """Closes this thread's open group of stores."""
    explicit("hw.tma_commit").op("bulk_commit")


def tma_wait(pending: int = 0, *, read: bool = False) -> None:
    """Waits for all but this thread's newest `pending` groups; with `read`, only until their buffers are free."""
    pending = constant_within(pending, "the number of pending groups", 0, MAX_PENDING_GROUPS)
    explicit("hw.tma_wait").op("bulk_wait", pending=pending, read=flag(read, "read"))


@unobserved
def _load(
    tensor_map: Map,
    dst: SharedTile,
    barrier: Barrier,
    origin: Sequence[Index],
    offsets: Sequence[Value],
    mode: str,
    multicast: Index | None,
    cta_group: int,
    evict: object,
) -> None:
    b, signalled = explicit("a copy"), _signalled(barrier, cta_group)
    mask = index_value(0) if multicast is None else multicast_mask(multicast)
    for panel, column in _panels(tensor_map, dst):
        coordinates = map(_coordinate, [*origin[:-1], origin[-1] + column])
        b.op(
            "tma_load",
            [tensor_map._value, panel, signalled, mask, *coordinates, *offsets],
            mode=mode,
            multicast=multicast is not None or None,
            cta_group=2 if cta_group == 2 else None,
            evict=_evict(evict),
        )


@unobserved
def _store(tensor_map: Map, src: SharedTile, origin: Sequence[Index], mode: str, op: str | None, evict: object) -> None:
    b, storage, value = explicit("a copy"), tensor_map._storage, tensor_map._value
    if tensor_map.dtype.bits < 8:
        raise CompileError(f"{tensor_map!r} pads 4-bit values, so it serves only loads", fix="map the bytes")
    for coordinate in origin:
        if isinstance(coordinate, int) and coordinate < 0:
            raise CompileError(
                f"a TMA store cannot start at a negative coordinate, got {coordinate}", fix="use tj.store or tj.scatter"
            )
    row_bytes = storage.sizes[-1] * tensor_map.dtype.itemsize
    rule = f"a TMA store clips in units of {TMA_ALIGN} bytes, so a row of `{storage.name}` must be a multiple of that"
    demand(row_bytes % TMA_ALIGN == 0, rule, "pad the rows, or use tj.store, which writes any edge", got=row_bytes)
    if op in ("and", "or", "xor") and tensor_map.dtype.kind == "int":
        # The hardware is known to do bitwise reductions through unsigned maps only.
        unsigned = Global("map", dt.dtype_named(f"uint{tensor_map.dtype.bits}"), tensor_map.ndim)
        value = b.value("tensor_map", [storage.value], unsigned, **value.source.attrs)
    for panel, column in _panels(tensor_map, src):
        coordinates = map(_coordinate, [*origin[:-1], origin[-1] + column])
        b.op("tma_store", [value, panel, *coordinates], mode=mode, reduce=op, evict=_evict(evict))


def _panels(tensor_map: Map, buffer: SharedTile) -> list[tuple[Value, int]]:
    """Each panel of the buffer, which takes one box, with its first column."""
    layout = instance(buffer, SharedTile, "a copy's buffer", "hw.shared, and index it if it has slots")._layout
    if (buffer.dtype, buffer.swizzle) != (tensor_map.dtype, tensor_map.swizzle):
        raise CompileError(
            f"{tensor_map!r} has dtype {tensor_map.dtype} and swizzle {tensor_map.swizzle}, "
            f"but `{buffer.name}` has {buffer.dtype} and {buffer.swizzle}",
            fix="declare both alike",
        )
    if layout.minor != len(buffer.shape) - 1:
        raise CompileError(f"TMA cannot transpose, and this is a transpose of `{buffer.name}`", fix="leave out the .T")
    if (math.prod(buffer.shape[:-1]), layout.width) != (math.prod(tensor_map.box[:-1]), tensor_map.box[-1]):
        raise CompileError(
            f"{tensor_map!r} moves boxes of shape {tensor_map.box}, which do not fit {buffer!r}",
            fix="give the buffer the box's shape; a swizzled one may be several boxes wide",
        )
    buffer._check_aligned(TMA_SHARED_ALIGN, "the buffer of a TMA copy")
    columns = range(0, buffer.shape[-1], layout.width)
    return [(buffer[..., column : column + layout.width]._value, column) for column in columns]


def _origin(tensor_map: Map, coords: object) -> list[Index]:
    given = as_tuple(coords)
    if len(given) != tensor_map.ndim:
        raise CompileError(
            f"{tensor_map!r} has rank {tensor_map.ndim}, got {len(given)} coordinates", fix="give one per axis"
        )
    return [*(scalar_index(item, "a coordinate") for item in given[:-1]), _column(tensor_map, given[-1])]


def _column(tensor_map: Map, coordinate: object) -> Index:
    column, itemsize = scalar_index(coordinate, "a coordinate"), tensor_map.dtype.itemsize
    if isinstance(column, int) and tensor_map.dtype.bits < 8 and column % PADDING_MAP_ROW:
        raise CompileError(
            f"a load that pads 4-bit values starts on a multiple of {PADDING_MAP_ROW}, got {column}", fix="use one"
        )
    if isinstance(column, int) and column * itemsize % TMA_ALIGN:
        raise CompileError(
            f"TMA needs the innermost coordinate on a multiple of {TMA_ALIGN} bytes, "
            f"got {column}, which is byte {column * itemsize}",
            fix=f"use a multiple of {TMA_ALIGN // itemsize}, or tj.load and tj.store, which take any",
        )
    return column


def _im2col_origin(tensor_map: Im2colMap, coords: object, filter_offsets: object) -> tuple[list[Index], list[Value]]:
    origin, offsets, rank = _origin(tensor_map, coords), as_tuple(filter_offsets), tensor_map.ndim
    if len(offsets) != rank - 2:
        raise CompileError(
            f"a map of rank {rank} takes {rank - 2} filter offsets, got {len(offsets)}", fix="give one per spatial axis"
        )
    for axis, (lower, upper) in enumerate(zip(tensor_map.lower, tensor_map.upper, strict=True), start=1):
        if isinstance(start := origin[axis], int):
            rule = f"an im2col load starts between the corners, from {lower} to size - 1 + {upper} on axis {axis}"
            inside = (lower <= start) & (start < tensor_map._storage.sizes[axis] + upper)
            demand(inside, rule, "take the coordinates from the map's coordinates(pixel)", got=start)
    most = 2 ** IM2COL_CORNER_BITS[rank] - 1
    return origin, [operand_within(offset, f"at rank {rank}, a filter offset", 0, most) for offset in offsets]


def _rows(rows: object, count: int) -> list[Index]:
    if not isinstance(rows, tuple | list) or len(rows) != count:
        raise CompileError(f"expected a list of {count} integer scalars, got {describe(rows)}", fix="give that many")
    return [scalar_index(row, "a row") for row in rows]


def _coordinate(index: Index) -> Value:
    if isinstance(index, Tile):
        return index_value(clip(index, -MAX_SIZE, MAX_SIZE))  # cut to 32 bits, it could come to lie inside the tensor
    return operand_within(index, "a TMA coordinate", *dt.int32.limits)


def _signalled(barrier: Barrier, cta_group: object) -> Value:
    instance(barrier, Barrier, "a load's barrier", "hw.barrier or a channel's .barrier(slot)")
    if choice(cta_group, "cta_group", (1, 2)) == 2 and cluster_size() % 2:
        raise CompileError(
            f"cta_group=2 needs pairs of blocks, and the cluster has {cluster_size()}", fix="use an even cluster"
        )
    if barrier._rank is None:
        return barrier._value
    if cta_group == 1:
        raise CompileError(
            "a load signals a barrier in the block that receives its data",
            fix="pass this block's barrier, with a multicast mask to reach others; or use cta_group=2 within a pair",
        )
    return tracer().value("remote", [barrier._value, barrier._rank], BARRIER)


def _evict(evict: object) -> str | None:
    return choice(evict, "evict", (*EVICTIONS, None))
