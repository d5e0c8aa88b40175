"""`c = a @ w.T` in bfloat16, scheduled by hand with tmajit.hw: what the compiler makes of a six-line tile program.

The kernel is persistent. One thread loads, and two warpgroups multiply and store. The blocks of a cluster work on tiles
that lie one above the other, so each loads a share of their common tile of `w` and multicasts it to the rest.

    python examples/hw_matmul.py
"""

import ml_dtypes
import numpy as np

import tmajit as tj
from tmajit import hw

BM, BK = 128, 64
CONSUMER_WARPS = 8
WARP_ROWS = BM // CONSUMER_WARPS  # wgmma leaves each warp a band of 16 rows
CHUNK = 64  # columns that leave at a time; staging the whole tile would cost a stage of the ring
PROMPT_COLUMNS = 2 * CHUNK  # what the staging slots hold; the rest waits in registers, and leaves during the next tile


@tj.kernel
def hw_matmul(a, w, c, *, BN=256, STAGES=4, CLUSTER=2, GROUP=8):
    rows = tj.cdiv(c.shape[0], BM * CLUSTER)
    columns = tj.cdiv(c.shape[1], BN)
    block = hw.grid(min(hw.resident_blocks(), rows * columns * CLUSTER), cluster=CLUSTER)
    rank, share = hw.cluster_rank(), BN // CLUSTER

    a_map = hw.tensor_map(a, (BM, BK), swizzle=128, l2_promotion=256)
    w_map = hw.tensor_map(w, (share, BK), swizzle=128, l2_promotion=256)
    c_map = hw.tensor_map(c, (WARP_ROWS, CHUNK), swizzle=128)

    ring = hw.channel(STAGES, cluster=True)
    a_tiles = ring.shared((BM, BK), a.dtype, swizzle=128)
    w_tiles = ring.shared((BN, BK), w.dtype, swizzle=128)
    staging = hw.shared((BM, CHUNK), c.dtype, swizzle=128, slots=2)
    late_columns = list(range(PROMPT_COLUMNS, BN, CHUNK))

    # Unsigned 32-bit numbers divide fastest.
    rows, columns = rows.astype(tj.uint32), columns.astype(tj.uint32)
    first, clusters = (block // CLUSTER).astype(tj.uint32), (hw.block_count() // CLUSTER).astype(tj.uint32)

    def origin(tile):
        """Tiles go in bands of GROUP rows, column by column, so that blocks which run together share the L2."""
        band, within = divmod(tile, columns * GROUP)
        column, row = divmod(within, tj.minimum(rows - band * GROUP, GROUP))
        m, n = ((band * GROUP + row) * CLUSTER + rank) * BM, column * BN
        return m.astype(tj.uint32), n.astype(tj.uint32)  # or else a coordinate is worked out in 64 bits

    with hw.role(4, registers=40, name="load"), hw.elected():
        tile = first
        while tile < rows * columns:
            m, n = origin(tile)
            tile += clusters
            for k in range(0, a.shape[1], BK):
                slot = ring.acquire()
                full = ring.barrier(slot)
                hw.tma_load(a_map, a_tiles[slot], full, (m, k))
                own_share = w_tiles[slot].split(CLUSTER)[rank]
                everyone = 2**CLUSTER - 1 if CLUSTER > 1 else None
                hw.tma_load(w_map, own_share, full, (n + rank * share, k), multicast=everyone)
                # A block expects all that lands in it, whoever sends it.
                ring.publish(slot, a_tiles[slot].nbytes + w_tiles[slot].nbytes)

    @tj.function
    def send(chunk, m, n, turn):
        """Each warp stores its own rows, so none waits for another. Returns the staging slot to use next."""
        warp = hw.warp_index()
        hw.tma_wait(1, read=True)  # the store before last has left this slot
        hw.sync("warp")
        staging[turn].store(chunk)
        hw.fence_proxy()  # TMA reads through the async proxy, and could miss these ordinary writes
        hw.sync("warp")
        with hw.elected(per_warp=True):
            hw.tma_store(c_map, staging[turn].split(CONSUMER_WARPS)[warp], (m + warp * WARP_ROWS, n))
            hw.tma_commit()
        return turn ^ 1

    @tj.function
    def send_late(late, m, n, turn, start, stop):
        """Of the chunks that were held back, those in this range of columns."""
        for column, chunk in zip(late_columns, late, strict=True):
            if start <= column < stop:
                turn = send(chunk, m, n + column, turn)
        return turn

    with hw.role(CONSUMER_WARPS, registers=232, name="multiply"):
        tile, m, n, turn = first, 0, 0, 0
        late, sent = [tj.zeros((BM, CHUNK), c.dtype) for _ in late_columns], BN  # the columns before `sent` have left
        while tile < rows * columns:
            acc, held = tj.zeros((BM, BN), tj.float32), 0
            for k in range(0, a.shape[1], BK):
                slot = ring.wait()
                acc = hw.wgmma(a_tiles[slot], w_tiles[slot].T, acc)
                hw.wgmma_wait(pending=1)  # the step before is done, and this one keeps the tensor cores busy
                if k > 0:
                    ring.release(held, by="warpgroup")
                held = slot
                if sent < BN:
                    turn, sent = send_late(late, m, n, turn, sent, sent + CHUNK), sent + CHUNK
            turn = send_late(late, m, n, turn, sent, BN)  # a short loop leaves some
            m, n = origin(tile)  # before the loop, its divisions would delay the first dot
            tile += clusters
            acc = hw.wgmma_wait(acc)
            ring.release(held, by="warpgroup")

            for column in tj.unroll(0, min(PROMPT_COLUMNS, BN), CHUNK):
                turn = send(acc[:, column : column + CHUNK], m, n + column, turn)
            late, sent = [acc[:, column : column + CHUNK].astype(c.dtype) for column in late_columns], PROMPT_COLUMNS
        send_late(late, m, n, turn, sent, BN)
        hw.tma_wait(read=True)  # shared memory must outlive the copies


def main():
    rng = np.random.default_rng(0)
    a, w = (rng.standard_normal((rows, 200)).astype(ml_dtypes.bfloat16) for rows in (300, 264))
    c = np.empty((300, 264), ml_dtypes.bfloat16)
    hw_matmul(a, w, c)
    np.testing.assert_allclose(
        c.astype(np.float32), a.astype(np.float32) @ w.astype(np.float32).T, rtol=1e-2, atol=1e-2
    )
    print("hw_matmul matches numpy")


if __name__ == "__main__":
    main()
