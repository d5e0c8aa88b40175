"""`c = a @ w.T` in bfloat16 for Blackwell, scheduled by hand with tmajit.hw.

The kernel is persistent, and its blocks work in pairs on 256 rows. Each loads its own rows of `a` and half of the tile
of `w`; one thread of the first block multiplies for both; each stores its own rows from tensor memory.

    python examples/hw_matmul_blackwell.py
"""

import ml_dtypes
import numpy as np

import tmajit as tj
from tmajit import hw

BM, BK = 128, 64
CHUNK = 64  # columns that leave at a time


@tj.kernel
def pair_matmul(a, w, c, *, BN=256, STAGES=6):
    columns = tj.cdiv(c.shape[1], BN)
    tiles = tj.cdiv(c.shape[0], 2 * BM) * columns
    block = hw.grid(min(hw.resident_blocks(), 2 * tiles), cluster=2)
    rank, first, pairs = hw.cluster_rank(), block // 2, hw.block_count() // 2

    a_map = hw.tensor_map(a, (BM, BK), swizzle=128)
    w_map = hw.tensor_map(w, (BN // 2, BK), swizzle=128)
    c_map = hw.tensor_map(c, (BM, CHUNK), swizzle=128)

    operands = hw.channel(STAGES, pair="operands")
    a_tiles = operands.shared((BM, BK), a.dtype, swizzle=128)
    w_halves = operands.shared((BN // 2, BK), w.dtype, swizzle=128)
    results = hw.channel(2, pair="results")  # one tile is stored while the next is multiplied
    sums = results.tmem(tj.float32, BM, BN)
    staging = hw.shared((BM, CHUNK), c.dtype, swizzle=128)

    def origin(tile):
        return (tile // columns * 2 + rank) * BM, tile % columns * BN

    # A warp's place in the block decides which lanes of tensor memory it reaches, so these four come first.
    with hw.role(4, name="store"):
        for tile in range(first, tiles, pairs):
            m, n = origin(tile)
            slot = results.wait()
            hw.tcgen05_fence("after")
            chunks = hw.TMemTile(tj.float32, BM, CHUNK, sums[slot].tmem_addr)
            for chunk in range(BN // CHUNK):
                values = chunks[chunk].load_async_with_st_matrix_layout()
                hw.tma_wait(read=True)
                hw.sync()
                staging.store(values)
                hw.fence_proxy()
                hw.sync()
                with hw.elected():
                    hw.tma_store(c_map, staging, (m, n + chunk * CHUNK))
                    hw.tma_commit()
            hw.tmem_wait_load()
            hw.tcgen05_fence("before")
            results.release(slot)
        hw.tma_wait(read=True)  # shared memory must outlive the copies

    with hw.role(1, name="load"), hw.elected():
        for tile in range(first, tiles, pairs):
            m, n = origin(tile)
            for k in range(0, a.shape[1], BK):
                slot = operands.acquire()
                full = operands.barrier(slot)  # the first block's
                hw.tma_load(a_map, a_tiles[slot], full, (m, k), cta_group=2)
                hw.tma_load(w_map, w_halves[slot], full, (n + rank * (BN // 2), k), cta_group=2)
                operands.publish(slot, a_map.nbytes + w_map.nbytes)

    with hw.role(1, name="multiply"), hw.elected():
        if rank == 0:
            for _ in range(first, tiles, pairs):
                result = results.acquire()
                for k in range(0, a.shape[1], BK):
                    slot = operands.wait()
                    hw.tcgen05_fence("after")
                    hw.tcgen05_mma(a_tiles[slot], w_halves[slot].T, sums[result], accumulate=k > 0, cta_group=2)
                    operands.release(slot, by="commit")
                results.publish(result, by="commit")


def main():
    rng = np.random.default_rng(0)
    a, w = (rng.standard_normal((rows, 200)).astype(ml_dtypes.bfloat16) for rows in (300, 264))
    c = np.empty((300, 264), ml_dtypes.bfloat16)
    with tj.simulate(target="sm_100a"):
        pair_matmul(a, w, c)
    np.testing.assert_allclose(
        c.astype(np.float32), a.astype(np.float32) @ w.astype(np.float32).T, rtol=1e-2, atol=1e-2
    )
    print("pair_matmul matches numpy")


if __name__ == "__main__":
    main()
