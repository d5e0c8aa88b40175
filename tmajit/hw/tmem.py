"""Tiles in Blackwell's tensor memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tmajit.hw.scope import (
    at_top_level,
    choice,
    cluster_size,
    collective,
    constant_within,
    declared_name,
    explicit,
    operand_within,
    role_threads,
)
from tmajit.hw.structure import warp_index
from tmajit.hw.tmem_layouts import REPEAT, Arrangement, Transfer
from tmajit.ir import layouts, types
from tmajit.ir.core import Block, Value
from tmajit.ir.dtypes import DType, bool_, int32
from tmajit.ir.errors import CompileError
from tmajit.ir.hardware.tensor_memory import COLUMN_BYTES, COLUMNS, LANE_SHIFT, LANES, M_TILE_ROWS, m_tile_offset
from tmajit.ir.layouts import WARP, WARPGROUP, Shape, round_up
from tmajit.language.core.context import tracer
from tmajit.language.core.operands import as_operand, constant_int, convert, shape_of, tile_type
from tmajit.language.core.promotion import DTypeLike, as_dtype
from tmajit.language.core.tile import Index, Scalar, Tile, TileLike, describe

_COLUMN_ALIGNMENT = 16  # of an allocation, so that an accumulator starts where one of CUTLASS's could
_WARPS_PER_GROUP = WARPGROUP // WARP


def tmem_allocate(columns: int, *, name: str | None = None) -> Scalar:
    """Declares columns of tensor memory, and returns their address. They are allocated when the block starts."""
    b = at_top_level("an allocation of tensor memory")
    columns = constant_within(columns, "the number of tensor-memory columns", 1, COLUMNS)
    attrs = {"name": declared_name(name, "tmem"), "columns": round_up(columns, _COLUMN_ALIGNMENT)}
    return Tile(b.value("tmem", [], types.scalar(int32), **attrs))


def tmem_release() -> None:
    """Frees all the block's tensor memory once every warp has come here. Otherwise that happens at the block's end."""
    b = at_top_level("hw.tmem_release")
    b.op("tcgen05_fence", when="before")
    b.op("sync", scope="cluster" if cluster_size() > 1 else "block")  # the other block of a pair may still use it
    b.op("tcgen05_fence", when="after")
    with b.when((warp_index() == 0).value):
        b.op("tmem_release")


def tmem_wait_load() -> None:
    """Waits until this warp's loads have read tensor memory, which may then be overwritten."""
    collective("hw.tmem_wait_load").op("tcgen05_wait", what="ld")


def tmem_wait_store() -> None:
    """Waits until this warp's stores have reached tensor memory."""
    collective("hw.tmem_wait_store").op("tcgen05_wait", what="st")


@dataclass(frozen=True, eq=False, repr=False, init=False)
class TMemTile:
    """A BM x BN tile in tensor memory: at `tmem_addr`, or else newly allocated, with room for `slots` such tiles.

    Narrow types are packed into the 32-bit columns. Nothing orders accesses but the kernel's own waits and barriers.
    """

    dtype: DType
    shape: Shape
    tmem_addr: Scalar
    _slots: int | None  # how many tiles are known to lie side by side from here on

    def __init__(
        self,
        dtype: DTypeLike,
        BM: int,
        BN: int,
        tmem_addr: Index | None = None,
        *,
        slots: int | None = None,
        name: str | None = None,
    ) -> None:
        explicit("a tile in tensor memory")
        object.__setattr__(self, "dtype", _checked_dtype(as_dtype(dtype)))
        object.__setattr__(self, "shape", (_extent(BM, "BM", M_TILE_ROWS), _extent(BN, "BN", REPEAT)))
        if tmem_addr is None or slots is not None:
            slots = constant_int(1 if slots is None else slots, "the number of slots", least=1)
        if (needed := self.columns * (slots or 1)) > COLUMNS:
            raise CompileError(
                f"{slots or 1} x {self!r} takes {needed} columns, and tensor memory has {COLUMNS}",
                fix="use smaller tiles or fewer slots",
            )
        address = tmem_allocate(needed, name=name) if tmem_addr is None else checked_address(tmem_addr)
        object.__setattr__(self, "tmem_addr", address)
        object.__setattr__(self, "_slots", slots)

    @property
    def dtype_size(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def num_m_tiles(self) -> int:
        """How many m-tiles, of 64 rows each, it has."""
        return self.shape[0] // M_TILE_ROWS

    @property
    def columns(self) -> int:
        """How many columns of tensor memory the tile takes."""
        return self._width * -(-self.shape[0] // LANES)

    def __getitem__(self, index: Index) -> TMemTile:
        """The tile of this size that lies `index` tiles further on. The index may be a run-time value."""
        count = self._slots or COLUMNS // self.columns
        position = operand_within(index, f"with {count} slots, an index into tensor memory", 0, count - 1)
        left = None if self._slots is None or position.constant is None else count - position.constant
        address = self.tmem_addr + Tile(position).astype(int32) * self.columns
        return TMemTile(self.dtype, self.shape[0], self.shape[1], address, slots=left)

    __iter__ = None  # Python would otherwise iterate by indexing

    def offset(self, m_mma: int = 0, n_mma: Index = 0) -> Tile:
        """The address of m-tile `m_mma` of `self[n_mma]`."""
        m_tile = constant_within(m_mma, "an m-tile's number", 0, round_up(self.num_m_tiles, 2) - 1)
        return self[n_mma].tmem_addr + m_tile_offset(m_tile, self._width)

    def allocate_register_tile(self, num_threads: int | None = None) -> Tile:
        """A tile of zeros of this dtype and shape, in the stmatrix layout."""
        arrangement = self._arrangement(num_threads, by_rows=False)
        return self._assembled(arrangement, dict.fromkeys(arrangement.registers, convert(0, self.dtype)))

    def store_async(
        self,
        src: TileLike | Sequence[TileLike],
        num_threads: int | None = None,
        *,
        layout: Literal["stmatrix", "rows"] | None = None,
        src_offset: int | None = None,
    ) -> None:
        """Starts writing `src`, cast to this dtype. `hw.tmem_wait_store` waits for it.

        `src` is a tile, which the threads hold in the "stmatrix" layout or by "rows"; or a list of this thread's own
        scalars, which form its row. With `src_offset` it may be longer, and the part from that column on is written.
        """
        is_run = isinstance(src, tuple | list)
        choice(layout, "the layout of a store", ("rows", None) if is_run else ("stmatrix", "rows", None))
        arrangement = self._arrangement(num_threads, by_rows=is_run or layout == "rows")
        if isinstance(src, tuple | list):
            registers = self._run_of(src, arrangement, src_offset)
        else:
            registers = _disassembled(arrangement, self._part_of(src, src_offset))
        b, (first_lane, in_first_group) = tracer(), self._share_of_warp(arrangement)
        for transfer in arrangement.transfers():
            operands = [(first_lane + transfer.offset).value, *(registers[at] for at in transfer.elements)]
            with b.when(in_first_group if transfer.first_group_only else convert(True, bool_)):
                b.op("tcgen05_st", operands, **_attributes(transfer, arrangement))

    def load_async(self, num_threads: int | None = None) -> Tile:
        """Starts reading the tile with a row in each thread, so that reductions along rows need no other thread."""
        arrangement = self._arrangement(num_threads, by_rows=True)
        return self._assembled(arrangement, self._loaded(arrangement))

    def load_async_with_st_matrix_layout(self, num_threads: int | None = None) -> Tile:
        """Starts reading the tile in the layout that stmatrix takes. The result can be used at once."""
        arrangement = self._arrangement(num_threads, by_rows=False)
        return self._assembled(arrangement, self._loaded(arrangement))

    def load_st_matrix_chunk(
        self, dst: Tile, num_threads: int | None = None, start_repeat: int = 0, num_repeats: int = 1
    ) -> Tile:
        """Returns `dst` with `num_repeats` groups of 8 columns, from group `start_repeat` on, read from this tile."""
        arrangement, total = self._arrangement(num_threads, by_rows=False), self.shape[1] // REPEAT
        if not isinstance(dst, Tile) or (dst.dtype, dst.shape) != (self.dtype, self.shape):
            raise CompileError(
                f"a chunk of {self!r} is loaded into a tile of that dtype and shape, got {describe(dst)}",
                fix="make one with allocate_register_tile",
            )
        start = constant_within(start_repeat, "start_repeat", 0, total - 1)
        count = constant_within(num_repeats, f"from repeat {start} of {total}, num_repeats", 1, total - start)
        kept = _disassembled(arrangement, dst.value)
        return self._assembled(arrangement, kept | self._loaded(arrangement, range(start, start + count)), chunk=True)

    def __repr__(self) -> str:
        return f"{self.dtype} tensor-memory tile of shape {self.shape}"

    @property
    def _width(self) -> int:
        return self.shape[1] * self.dtype_size // COLUMN_BYTES

    def _arrangement(self, num_threads: object, by_rows: bool) -> Arrangement:
        collective("an access to tensor memory")
        running = role_threads()
        if running not in (WARPGROUP, 2 * WARPGROUP):
            raise CompileError(
                f"tensor memory is read and written by {WARPGROUP} or {2 * WARPGROUP} threads, and {running} run this",
                fix="do it in a role of 4 or 8 warps",
            )
        if num_threads is not None and constant_int(num_threads, "num_threads") != running:
            raise CompileError(f"num_threads is {num_threads}, and {running} threads run this", fix="make them agree")
        return Arrangement(self.shape[0], self.shape[1], self.dtype_size, running, by_rows)

    def _share_of_warp(self, arrangement: Arrangement) -> tuple[Tile, Value]:
        """The address of this warp's first element, and whether the warp is in the role's first warpgroup."""
        group, quadrant = divmod(warp_index().astype(int32), _WARPS_PER_GROUP)
        address = self.tmem_addr + quadrant * (WARP << LANE_SHIFT)
        if arrangement.threads > WARPGROUP:
            address += group * arrangement.second_group_offset
        return address, (group == 0).value

    def _loaded(self, arrangement: Arrangement, repeats: range | None = None) -> dict[layouts.Index, Value]:
        b, (first_lane, in_first_group) = tracer(), self._share_of_warp(arrangement)
        registers: dict[layouts.Index, Value] = {}
        for transfer in arrangement.transfers(repeats):
            address, results = (first_lane + transfer.offset).value, [types.scalar(self.dtype)] * len(transfer.elements)
            with b.inside(Block()) as reading:
                b.op("yield", b.op("tcgen05_ld", [address], results, **_attributes(transfer, arrangement)).results)
            with b.inside(Block()) as idle:
                b.op("yield", [convert(0, self.dtype)] * len(results))
            takes_part = in_first_group if transfer.first_group_only else convert(True, bool_)
            values = b.op("if", [takes_part], results, [reading, idle]).results
            registers.update(zip(transfer.elements, values, strict=True))
        return registers

    def _assembled(self, arrangement: Arrangement, registers: dict[layouts.Index, Value], chunk: bool = False) -> Tile:
        b, type_ = tracer(), tile_type(self.shape, self.dtype)
        operands = [registers[at] for at in arrangement.registers]
        placed = b.value("assemble", operands, replace(type_, layout=arrangement.layout), chunk=chunk or None)
        return Tile(b.value("reshape", [placed], type_))  # the language's tiles get their layouts later

    def _part_of(self, src: object, src_offset: object) -> Value:
        data, (rows, columns) = as_operand(src), self.shape
        shape = shape_of(data)
        if src_offset is not None and isinstance(data, Tile) and len(shape) == 2 and shape[1] >= columns:
            start = constant_within(src_offset, "src_offset", 0, shape[1] - columns)
            data = data[:, start : start + columns]
        elif src_offset is not None:
            raise CompileError(
                f"src_offset picks {columns} columns of a 2-D tile, got {describe(data)}", fix="pass a wider tile"
            )
        if shape_of(data) not in ((), self.shape):
            raise CompileError(
                f"{describe(data)} does not fill {self!r}",
                fix=f"pass a scalar, a tile of that shape, or one of {rows} rows with src_offset",
            )
        return convert(data, self.dtype, self.shape)

    def _run_of(
        self, src: Sequence[object], arrangement: Arrangement, src_offset: object
    ) -> dict[layouts.Index, Value]:
        places = arrangement.registers
        start = 0 if src_offset is None else constant_int(src_offset, "src_offset", least=0)
        if start + len(places) > len(src) or (src_offset is None and len(src) != len(places)):
            raise CompileError(
                f"each thread writes {len(places)} values of {self!r}, got {len(src)} with src_offset={src_offset}",
                fix="give that many, or more with a src_offset that leaves that many",
            )
        run = [as_operand(item) for item in src[start : start + len(places)]]
        if any(map(shape_of, run)):
            raise CompileError("a run of registers holds scalars, not tiles", fix="pass one 2-D tile in place of it")
        return {at: convert(item, self.dtype) for at, item in zip(places, run, strict=True)}


def _disassembled(arrangement: Arrangement, tile: Value) -> dict[layouts.Index, Value]:
    places, digits = arrangement.registers, tuple(map(tuple, arrangement.layout.digits))
    op = tracer().op("disassemble", [tile], [types.scalar(tile.dtype)] * len(places), digits=digits)
    return dict(zip(places, op.results, strict=True))


def _attributes(transfer: Transfer, arrangement: Arrangement) -> dict[str, object]:
    shape = f"{transfer.shape}.x{transfer.repeats}"
    return {"shape": shape, "second_half": transfer.second_half, "threads": arrangement.threads}


def _checked_dtype(dtype: DType) -> DType:
    if dtype is bool_ or dtype.itemsize > COLUMN_BYTES:
        raise CompileError(
            f"tensor memory holds numbers of 8, 16 or 32 bits, got {dtype}", fix="cast the tile to such a type"
        )
    return dtype


def _extent(size: object, name: str, step: int) -> int:
    extent = constant_int(size, name, least=1)
    if extent % step:
        raise CompileError(
            f"a tensor-memory tile's {name} is a multiple of {step}, got {extent}", fix=f"use {round_up(extent, step)}"
        )
    return extent


def checked_address(address: object) -> Tile:
    value = operand_within(address, "a tensor-memory address", 0, (LANES << LANE_SHIFT) - 1)
    return Tile(value).astype(int32)
