"""hw.TMemTile against raw lanes and columns.

Inline PTX writes cells one at a time, which pins the loads. The simplest of those loads then pins the stores.
"""

import numpy as np
import pytest

import tmajit as tj
from tmajit import hw

pytestmark = pytest.mark.sampled

MARK = 0x5A5A5A5A
MATRIX_SHAPES = {4: "16x256b", 2: "16x128b", 1: "16x64b"}


def numbered(rows, columns, dtype):
    """Finite and, as far as the type allows, distinct."""
    itemsize = np.dtype(dtype).itemsize
    numbers = np.random.default_rng(0).permutation(rows * columns) % min(2 ** (8 * itemsize - 2), 2**20)
    return numbers.astype(f"u{itemsize}").view(dtype).reshape(rows, columns)


def image_of(tile, columns):
    """Tensor memory with the tile at column 0, by the ISA's "Data Path Layout Organization".

    Layout D (M = 128) has row m in lane m. Layout F (M = 64) has it in lane 32 * (m / 16) + m % 16, or 16 above that.
    """
    image = np.full((128, columns), MARK, np.uint32)
    for row, words in enumerate(np.ascontiguousarray(tile).view(np.uint32)):
        slab, within = divmod(row, 128)
        lane = within if len(tile) % 128 == 0 else within % 64 // 16 * 32 + within % 16 + within // 64 * 16
        image[lane, slab * len(words) : (slab + 1) * len(words)] = words
    return image


def hand_over():
    hw.tmem_wait_load()
    hw.tmem_wait_store()
    hw.tcgen05_fence("before")
    hw.sync()
    hw.tcgen05_fence("after")


@tj.function
def write_cells(address, image):
    if hw.warp_index() < 4:
        for column in range(image.shape[1]):
            place = (address + (32 * hw.warp_index() << 16) + column).astype(tj.int32)
            hw.asm("tcgen05.st.sync.aligned.32x32b.x1.b32 [$0], {$1};", place, image[hw.thread_index(), column])
    hand_over()


def read_cells(address, image):
    hand_over()
    tj.store(image, (0, 0), hw.TMemTile(tj.uint32, 128, tj.static(image.shape[1]), address).load_async())
    hand_over()


@tj.kernel
def load_and_store(image, as_matrix, as_rows, stored, *, threads):
    """Reads the image in both layouts, and writes each result over a copy of `stored`."""
    hw.grid(1, warps=threads // 32)
    address = hw.tmem_allocate(tj.static(image.shape[1]))
    tile = hw.TMemTile(as_rows.dtype, tj.static(as_rows.shape[0]), tj.static(as_rows.shape[1]), address)
    write_cells(address, image)
    loaded = {"stmatrix": tile.load_async_with_st_matrix_layout(threads), "rows": tile.load_async(threads)}
    for index, (layout, output) in enumerate([("stmatrix", as_matrix), ("rows", as_rows)]):
        tj.store(output, (0, 0), loaded[layout])
        hand_over()
        write_cells(address, stored[index])
        tile.store_async(loaded[layout], threads, layout=layout)
        read_cells(address, stored[index])


# Every height with each number of threads, and with each width of type.
@pytest.mark.parametrize(
    ("dtype", "rows", "threads"),
    [
        *[(tj.float32, rows, threads) for rows, threads in [(64, 128), (128, 256), (192, 256), (256, 128)]],
        *[(tj.bfloat16, rows, threads) for rows, threads in [(64, 256), (128, 128), (192, 128), (256, 256)]],
        *[(tj.float8_e4m3fn, rows, threads) for rows, threads in [(64, 128), (128, 256), (192, 256), (256, 128)]],
    ],
)
def test_loads_and_stores_reach_the_lanes_and_columns_of_the_isa(blackwell, dtype, rows, threads):
    values = numbered(rows, 24, dtype)
    image = image_of(values, 16 * dtype.itemsize)
    as_matrix, as_rows, stored = np.zeros_like(values), np.zeros_like(values), np.full((2, *image.shape), MARK, "u4")
    blackwell(load_and_store, image, as_matrix, as_rows, stored, threads=threads)
    assert as_matrix.tobytes() == as_rows.tobytes() == values.tobytes()
    np.testing.assert_array_equal(stored, [image, image])
    for shape in (MATRIX_SHAPES[dtype.itemsize], "16x32bx2" if rows % 128 else "32x32b"):
        assert blackwell.ran("tcgen05.ld", shape) and blackwell.ran("tcgen05.st", shape)


@tj.kernel
def store_part(x, image, *, dtype, run):
    hw.grid(1)
    tile = hw.TMemTile(dtype, 128, 32)
    source = [x[hw.thread_index(), column] for column in tj.unroll(48)] if run else tj.load(x, (0, 0), (128, 48))
    tile.store_async(source, src_offset=11)
    read_cells(tile.tmem_addr, image)


@pytest.mark.parametrize(("dtype", "run"), [(tj.float32, True), (tj.float16, True), (tj.int8, True), (tj.int8, False)])
def test_src_offset_picks_a_run_and_narrower_types_are_packed(blackwell, dtype, run):
    x = np.random.default_rng(0).integers(-100, 100, (128, 48)).astype(np.float32)
    image = np.zeros((128, 8 * dtype.itemsize), np.uint32)
    blackwell(store_part, x, image, dtype=dtype, run=run)
    np.testing.assert_array_equal(image, x[:, 11:43].astype(dtype).view(np.uint32))
    assert blackwell.ran("tcgen05.st", "32x32b" if run else "16x64b")


@tj.kernel
def load_chunks(image, y, *, threads):
    hw.grid(1, warps=threads // 32)
    tile = hw.TMemTile(y.dtype, tj.static(y.shape[0]), 64)
    write_cells(tile.tmem_addr, image)
    values = tile.allocate_register_tile(threads)
    values = tile.load_st_matrix_chunk(values, threads, 1, 3)
    for _ in range(image.shape[0] // 128):  # the tile can be carried
        values = tile.load_st_matrix_chunk(values, threads, start_repeat=7, num_repeats=1)
    hw.tmem_wait_load()
    tj.store(y, (0, 0), values)


@pytest.mark.parametrize(
    ("dtype", "rows", "threads"), [(tj.int32, 128, 128), (tj.float16, 192, 256), (tj.uint8, 64, 128)]
)
def test_a_chunk_replaces_only_its_columns(blackwell, dtype, rows, threads):
    values = numbered(rows, 64, dtype)
    y = np.ones_like(values)
    blackwell(load_chunks, image_of(values, 16 * dtype.itemsize * -(-rows // 128)), y, threads=threads)
    values[:, :8] = values[:, 32:56] = 0
    np.testing.assert_array_equal(y, values)
    assert blackwell.ran("tcgen05.ld", MATRIX_SHAPES[dtype.itemsize], ".x2") and not blackwell.ran("tcgen05.ld", ".x8")


def test_indices_and_offsets(blackwell):
    @tj.kernel
    def addresses(offsets, image, which):
        hw.grid(1)
        tiles = hw.TMemTile(tj.float16, 256, 32, slots=3)
        assert (tiles.dtype, tiles.dtype_size, tiles.num_m_tiles, tiles.columns) == (tj.float16, 2, 4, 32)
        places = [tiles[2].tmem_addr, tiles[which].tmem_addr, tiles.offset(1), tiles.offset(2), tiles.offset(3, 2)]
        for index, place in enumerate(places):
            offsets[index] = place - tiles.tmem_addr
        write_cells(tiles.tmem_addr, image)
        hw.TMemTile(tj.float16, 64, 32, tiles.offset(3, which)).store_async(1.0)
        read_cells(tiles.tmem_addr, image)

    offsets, image = np.zeros(5, np.int32), np.zeros((128, 96), np.uint32)
    blackwell(addresses, offsets, image, 1)
    assert offsets.tolist() == [64, 32, 16 << 16, 16, (16 << 16) + 80]
    expected = np.zeros_like(image)
    expected[np.arange(128) % 32 >= 16, 48:64] = 0x3C003C00
    np.testing.assert_array_equal(image, expected)


def test_the_layouts_need_no_exchange_for_stmatrix_or_a_row_sum(blackwell):
    @tj.kernel
    def read_twice(image, y, sums):
        hw.grid(1)
        tile, staging = hw.TMemTile(tj.float32, 128, 64), hw.shared((128, 64), tj.bfloat16, swizzle=128)
        write_cells(tile.tmem_addr, image)
        staging.store(tile.load_async_with_st_matrix_layout())
        tj.store(sums, 0, tile.load_async().sum(1))
        hw.fence_proxy()
        hand_over()
        with hw.elected():
            hw.tma_store(hw.tensor_map(y, (128, 64), swizzle=128), staging, (0, 0))
            hw.tma_commit()
            hw.tma_wait()

    x = np.random.default_rng(0).integers(0, 200, (128, 64)).astype(np.float32)
    y, sums = np.zeros((128, 64), tj.bfloat16), np.zeros(128, np.float32)
    blackwell(read_twice, x.view(np.uint32), y, sums)
    assert (y == x).all() and (sums == x.sum(1)).all()
    assert blackwell.ran("stmatrix") and not blackwell.ran("st.shared") and not blackwell.ran("shfl.sync.bfly")


@pytest.mark.parametrize("early", [False, True])
def test_one_allocation_holds_every_declaration_and_is_released_once(blackwell, early):
    @tj.kernel
    def fill(y):
        block = hw.grid(2, cluster=2)
        first, second = hw.TMemTile(tj.int32, 128, 40), hw.TMemTile(tj.int32, 128, 24)
        first.store_async(1)
        second.store_async(block + 2)
        hw.tmem_wait_store()
        total = first.load_async().sum(1) + second.load_async().sum(1)
        hw.tmem_wait_load()
        if early:
            hw.tmem_release()
        tj.store(y[block], 0, total)

    y = np.zeros((2, 128), np.int32)
    ptx = blackwell(fill, y).built.ptx
    assert (y == [[88], [112]]).all()
    assert blackwell.ran("tcgen05.alloc") == blackwell.ran("tcgen05.dealloc") > 0
    assert "], 128;" in ptx and (ptx.index("tcgen05.dealloc") < ptx.index("st.global")) == early
